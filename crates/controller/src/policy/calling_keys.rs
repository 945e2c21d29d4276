//! The part of a branch's record that says which of its withdrawn keys still call.

use serde::{Deserialize, Serialize};
use vsup_model::snapshot::Identity;
use vsup_model::time::WallTime;

use crate::enrolment::Enrolment;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OldKeyCalls {
    /// When this was last changed. Of two controllers' copies, the later is kept.
    pub(super) changed: WallTime,
    /// The keys, in the order in which they began to call.
    pub(super) keys: Vec<CallingKey>,
    pub(super) stage: Stage,
    /// For a record that exists only for these calls: when its branch was revoked.
    pub(super) revoked_at: Option<WallTime>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CallingKey {
    pub(super) id: Identity,
    pub(super) cause: String,
    pub(super) first_call: WallTime,
    pub(super) last_call: WallTime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    #[default]
    Calling,
    /// The branch has got in since, and the alarm has ended.
    Mended,
    /// The key has called again after that, so another box has it. Only silence ends the alarm now.
    SecondBox,
}

impl OldKeyCalls {
    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the record was begun after the last revocation of that name.
    pub fn outlast_revocation(&self, enrolment: &Enrolment, name: &str) -> bool {
        let revocation = enrolment.common.last_revocation_of(name);
        revocation.is_some_and(|revoked| self.revoked_at == Some(revoked.revoked_at))
    }
}
