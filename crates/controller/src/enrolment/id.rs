//! The id that a branch keeps for good, whatever becomes of its name, box, address and keys.

use std::fmt;

use serde::{Deserialize, Serialize};
use vsup_model::snapshot::Psk;
use vsup_model::text::fingerprint;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct BranchId(i64);

impl BranchId {
    /// Derives a branch's id from its first key, so that every controller that migrates a store
    /// without ids gives the branch the same id.
    pub fn of_first_key(key: &Psk) -> Self {
        Self::of(&[b"branch ", key.reveal()].concat())
    }

    /// Derives an id for a branch that is not enrolled here, or for a group of branches. The id
    /// comes from the name and the relaying hub, if any, since a hub identifies its branches only
    /// by name.
    pub fn of_unenrolled(hub: Option<Self>, name: &str) -> Self {
        Self::of(format!("{} {name}", hub.unwrap_or_default()).as_bytes())
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        i64::from_str_radix(text, 16).ok().map(Self)
    }

    /// Reads an id that stands in place of a name, exactly as lists show it.
    pub fn written_as(text: &str) -> Option<Self> {
        Self::from_hex(text).filter(|id| id.to_string() == text)
    }

    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_be_bytes()
    }

    pub fn from_bytes(bytes: [u8; 8]) -> Self {
        Self(i64::from_be_bytes(bytes))
    }

    fn of(seed: &[u8]) -> Self {
        Self((fingerprint(seed) >> 1).cast_signed())
    }
}

impl fmt::Display for BranchId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}
