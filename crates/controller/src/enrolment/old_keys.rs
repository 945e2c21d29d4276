//! The keys that have been withdrawn, so that a box which still calls with one can be named.
//!
//! Only a key's identity is kept. No identity is given out twice while it is remembered here.

use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::name::Label;
use vsup_model::snapshot::Identity;
use vsup_model::time::WallTime;

use super::Branch;

const MAX_KEYS_OF_A_BRANCH: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldKey {
    pub id: Identity,
    /// The chassis id of the box that the key was made for.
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

impl Branch {
    /// Adds the identity of the present key to the branch's list of withdrawn keys, and also that
    /// of the next key if a rotation is under way. The boot key ends too, except in a rotation.
    pub(super) fn remember_keys(&mut self, withdrawn_by: Withdrawal) {
        let old_key = |id: &Identity| OldKey {
            id: id.clone(),
            chassis_id: self.key_holder().clone(),
            withdrawn_at: clock::wall(),
            withdrawn_by,
        };
        let boot = self.boot_identity().filter(|_| withdrawn_by != Withdrawal::Rotate);
        let withdrawn: Vec<_> = boot.into_iter().chain(self.identities()).map(old_key).collect();
        self.old_keys.extend(withdrawn);
        self.old_keys.drain(..self.old_keys.len().saturating_sub(MAX_KEYS_OF_A_BRANCH));
    }
}
