//! The keys that have been withdrawn, so that a box which still calls with one can be named.
//!
//! Only a key's identity is kept. No identity is given out twice while it is remembered here.

use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::name::Label;
use vsup_model::snapshot::Identity;
use vsup_model::time::WallTime;

use super::{Branch, Common};

const MAX_KEYS_OF_A_BRANCH: usize = 4;
/// Every change of the enrolment reads and writes the whole list.
const MAX_REVOKED_BRANCHES: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldKey {
    pub id: Identity,
    /// The box that the key was made for.
    pub chassis_id: Label,
    pub withdrawn_at: WallTime,
    pub withdrawn_by: Withdrawal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Withdrawal {
    Revoke,
    Replace,
    Rotate,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RevokedBranch {
    pub name: Label,
    pub chassis_id: Label,
    pub revoked_at: WallTime,
    pub keys: Vec<OldKey>,
}

impl Branch {
    /// Remembers the present key, and the next one if a rotation is under way.
    pub(super) fn remember_keys(&mut self, withdrawn_by: Withdrawal) {
        let old_key = |id: &Identity| OldKey {
            id: id.clone(),
            chassis_id: self.key_holder().clone(),
            withdrawn_at: clock::wall(),
            withdrawn_by,
        };
        let withdrawn: Vec<_> = self.ids().map(old_key).collect();
        self.old_keys.extend(withdrawn);
        keep_last(&mut self.old_keys, MAX_KEYS_OF_A_BRANCH);
    }
}

impl Common {
    pub fn last_revocation_of(&self, name: &str) -> Option<&RevokedBranch> {
        self.revoked_branches.iter().rfind(|revoked| *revoked.name == *name)
    }

    pub(super) fn remember_revoked(&mut self, mut branch: Branch) {
        branch.remember_keys(Withdrawal::Revoke);
        self.add_revoked(vec![RevokedBranch {
            name: branch.name,
            chassis_id: branch.chassis_id,
            revoked_at: clock::wall(),
            keys: branch.old_keys,
        }]);
    }

    pub(super) fn add_revoked(&mut self, more: Vec<RevokedBranch>) {
        for revoked in more {
            let known = &mut self.revoked_branches;
            if !known.contains(&revoked) {
                let place = known.partition_point(|other| other.revoked_at <= revoked.revoked_at);
                known.insert(place, revoked);
            }
        }
        keep_last(&mut self.revoked_branches, MAX_REVOKED_BRANCHES);
    }
}

fn keep_last<T>(items: &mut Vec<T>, count: usize) {
    items.drain(..items.len().saturating_sub(count));
}
