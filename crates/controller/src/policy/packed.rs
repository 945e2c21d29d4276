//! A branch as a running controller keeps it: as its JSON, which takes a third of the memory, and
//! with the keys by which it is looked up.

use std::net::IpAddr;

use vsup_model::heartbeat::Handle;
use vsup_model::text::fingerprint;

use crate::enrolment::keys::KeyKind;
use crate::enrolment::{Branch, BranchId, Common};

pub struct Packed {
    pub id: BranchId,
    pub json: Box<[u8]>,
    pub lookups: Lookups,
}

/// Names and identities are hashed with [`key_of`].
pub struct Lookups {
    pub name: u64,
    pub address: IpAddr,
    /// The present identity, the next one and the boot key's.
    pub identities: [Option<u64>; 3],
    /// The handles of the present key and of the next.
    pub handles: [Option<Handle>; 2],
    pub has_pre_shared_key: bool,
}

impl Packed {
    pub fn of(branch: &Branch, common: &Common) -> Self {
        // Shrinking the buffer in place would leave a hole after each branch.
        let json = serde_json::to_vec(branch).unwrap_or_default()[..].into();
        Self { id: branch.id, json, lookups: Lookups::of(branch, common) }
    }
}

impl Lookups {
    pub fn of(branch: &Branch, common: &Common) -> Self {
        let mut identities = branch.all_identities().map(|identity| key_of(identity));
        let mut handles = branch.beat_keys(common).map(|key| key.handle());
        let further = branch.next.iter().chain(&branch.boot).map(|named| &named.key);
        Self {
            name: key_of(&branch.name),
            address: branch.management_ip,
            identities: std::array::from_fn(|_| identities.next()),
            handles: std::array::from_fn(|_| handles.next()),
            has_pre_shared_key: further
                .chain([&branch.key])
                .any(|key| KeyKind::of(key) == KeyKind::PreShared),
        }
    }
}

pub fn unpack(json: &[u8]) -> Option<Branch> {
    serde_json::from_slice(json).ok()
}

/// Hashes a name or an identity for use as a map key. Case is ignored, as charon ignores it too.
pub fn key_of(text: &str) -> u64 {
    fingerprint(text.to_lowercase())
}
