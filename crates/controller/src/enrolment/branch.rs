//! One branch of the enrolment, and what is kept of it once it is revoked.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::check_in::CheckIn;
use vsup_model::label::Labels;
use vsup_model::name::Label;
use vsup_model::snapshot::{Identity, Psk};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_model::wan::Wan;

use super::old_keys::OldKey;
use super::{BranchId, box_fingerprint};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    /// The branch's permanent id. An export of an earlier release has no ids, so
    /// [`Enrolment::give_ids`] derives them from the keys.
    #[serde(default, rename = "branch_id")]
    pub id: BranchId,
    pub name: Label,
    pub chassis_id: Label,
    /// The IKE identity that belongs to `key`.
    #[serde(rename = "id")]
    pub identity: Identity,
    pub key: Psk,
    pub management_ip: IpAddr,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wans: Vec<Wan>,
    /// Whether the branch may relay the alarms of branches that are not enrolled here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hub: bool,
    /// When the name, chassis id, WANs or labels last changed. An import keeps the later ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<WallTime>,
    /// When the branch's box was last swapped. Nothing known of an earlier box holds for this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced_at: Option<WallTime>,
    /// The new key of a rotation. It works beside the present key, until the branch has stored it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<NamedKey>,
    /// The key of the box's initramfs, once the box has asked for one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<NamedKey>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The names before any rename. The box may still call itself by one of them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_names: BTreeSet<Label>,
    /// The chassis id of the box that the branch's key was made for, if `chassis_id` has been
    /// edited since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_made_for: Option<Label>,
    /// The branch's latest withdrawn keys, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub old_keys: Vec<OldKey>,
}

/// A further key of a branch. It has its own IKE identity, because charon picks a key by identity,
/// and could not otherwise tell it from the present key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedKey {
    #[serde(rename = "id")]
    pub identity: Identity,
    pub key: Psk,
}

/// What is kept of a branch after it has been revoked, and so has no valid key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RevokedBranch {
    pub id: BranchId,
    pub name: Label,
    pub chassis_id: Label,
    /// The address that the branch had. It is reused only once the pool has no unused address left.
    pub management_ip: IpAddr,
    pub wans: Vec<Wan>,
    pub hub: bool,
    pub labels: Labels,
    pub former_names: BTreeSet<Label>,
    pub old_keys: Vec<OldKey>,
    pub revoked_at: WallTime,
}

impl Branch {
    pub(super) fn new(
        name: Label,
        chassis_id: Label,
        (identity, key): (Identity, Psk),
        address: IpAddr,
    ) -> Self {
        Self {
            id: BranchId::of_first_key(&key),
            name,
            chassis_id,
            identity,
            key,
            management_ip: address,
            wans: Vec::new(),
            hub: false,
            changed: None,
            replaced_at: None,
            next: None,
            boot: None,
            labels: Labels::new(),
            former_names: BTreeSet::new(),
            key_made_for: None,
            old_keys: Vec::new(),
        }
    }

    /// Yields a copy of the branch for each credential that it may call with: the present identity
    /// and key, and during a rotation also the next.
    pub fn current_and_next_credentials(&self) -> impl Iterator<Item = Self> + use<> {
        let present = Self { next: None, ..self.clone() };
        let next = self.next.clone().map(|NamedKey { identity, key }| Self {
            identity,
            key,
            ..present.clone()
        });
        std::iter::once(present).chain(next)
    }

    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        std::iter::once(&self.identity).chain(self.next.as_ref().map(|next| &next.identity))
    }

    /// The fingerprints of the branch's present key and, during a rotation, of its next key.
    pub fn key_fingerprints(&self) -> impl Iterator<Item = u64> {
        let keys = std::iter::once(&self.key).chain(self.next.as_ref().map(|next| &next.key));
        keys.map(|key| fingerprint(key.reveal()))
    }

    /// During a key rotation, returns the new identity if the branch has switched to it: the
    /// check-in says that the new key is stored, and a tunnel is open under the new identity.
    pub fn moved_to(
        &self,
        check_in: &CheckIn,
        has_tunnel: impl Fn(&str) -> bool,
    ) -> Option<&Identity> {
        let next = self.next.as_ref().map(|next| &next.identity);
        next.filter(|id| check_in.stored_id.as_ref() == Some(id) && has_tunnel(id))
    }

    pub fn is_replaced_by(&self, chassis_id: &Label) -> bool {
        self.chassis_id != *chassis_id || self.key_made_for.is_some()
    }

    pub(super) fn key_holder(&self) -> &Label {
        self.key_made_for.as_ref().unwrap_or(&self.chassis_id)
    }

    pub(super) fn fingerprints(&self) -> impl Iterator<Item = u64> {
        let names = self.former_names.iter().chain([&self.name]);
        self.key_fingerprints().chain(names.map(|name| box_fingerprint(name, &self.chassis_id)))
    }

    /// Sets `changed` to a time later than the last change, even if the clock has gone back.
    pub(super) fn touch(&mut self) {
        self.changed = Some(clock::wall().after(self.changed.unwrap_or_default()));
    }

    /// A form of the name that is unique, and safe in a file name or an identity.
    pub fn slug(name: &str) -> String {
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        if name.len() <= 64 && name.starts_with(char::is_alphanumeric) && name.chars().all(plain) {
            return name.to_owned();
        }
        let stem: String = name.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
        format!("{stem}+{:016x}", fingerprint(name.to_lowercase()))
    }
}
