//! An in-memory table of the enrolled branches, and of the tunnels that each has open now.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use vsup_model::name::Label;
use vsup_model::text::fingerprint;

use super::admission::IkeSa;
use crate::enrolment::old_keys::OldKey;
use crate::enrolment::{Branch, BranchId, Common, Enrolment};

#[derive(Default)]
pub struct BranchTable {
    /// The enrolment, without its revoked branches and keys.
    enrolment: Enrolment,
    changed: Vec<(String, Option<Branch>)>,
    names: HashMap<BranchId, Label>,
    /// The branch that has each IKE identity. This map and `by_old_identity`, which is for
    /// withdrawn keys, are keyed by the identity's hash from [`key_of`].
    by_identity: HashMap<u64, BranchId>,
    by_old_identity: HashMap<u64, BranchId>,
    by_address: HashMap<IpAddr, BranchId>,
    /// The branches whose tunnels have changed since the last call of [`Self::take_moved`].
    moved: HashSet<BranchId>,
    /// The open tunnels of each authenticated identity. The inner map goes from charon's number for
    /// the tunnel's IKE SA to the remote address and port.
    tunnels: HashMap<String, BTreeMap<u32, Option<SocketAddr>>>,
    /// The number of tunnels from each address and port.
    origins: HashMap<SocketAddr, usize>,
    /// The open join tunnels, by the address that each has inside.
    joiners: HashMap<IpAddr, JoinTunnel>,
    /// The join tunnels' remote addresses and ports.
    join_origins: HashSet<SocketAddr>,
}

#[derive(Clone)]
pub struct JoinTunnel {
    number: u32,
    /// The identity of the join key.
    pub identity: String,
    pub origin: Option<SocketAddr>,
}

impl BranchTable {
    pub fn replace(&mut self, mut enrolment: Enrolment) {
        enrolment.give_ids();
        let branches = enrolment.branches.into_values().collect();
        self.update(branches, self.names.keys().copied().collect(), enrolment.common);
    }

    /// Puts `branches` in the table, and removes each of `removed` that is not among them.
    pub fn update(
        &mut self,
        mut branches: Vec<Branch>,
        mut removed: HashSet<BranchId>,
        common: Common,
    ) {
        self.enrolment.common = common;
        branches.retain(|branch| {
            removed.remove(&branch.id);
            self.get(branch.id) != Some(branch)
        });
        // Remove all old entries first, since a branch may have taken another's name or address.
        let mut before = BTreeMap::new();
        for id in branches.iter().map(|branch| branch.id).chain(removed) {
            let Some(name) = self.names.remove(&id).map(|name| name.to_lowercase()) else {
                continue;
            };
            let Some(old) = self.enrolment.branches.remove(&name) else { continue };
            for identity in old.all_identities() {
                self.by_identity.remove(&key_of(identity));
            }
            self.by_address.remove(&old.management_ip);
            self.moved.insert(id);
            before.insert(name, Some(old));
        }
        for branch in branches {
            self.by_identity
                .extend(branch.all_identities().map(|identity| (key_of(identity), branch.id)));
            self.note_old_keys(branch.id, &branch.old_keys);
            self.by_address.insert(branch.management_ip, branch.id);
            self.names.insert(branch.id, branch.name.clone());
            before.entry(branch.name.to_lowercase()).or_default();
            self.enrolment.insert(branch);
        }
        self.changed.extend(before);
    }

    pub fn note_old_keys(&mut self, branch: BranchId, keys: &[OldKey]) {
        self.by_old_identity.extend(keys.iter().map(|key| (key_of(&key.id), branch)));
    }

    pub fn get(&self, id: BranchId) -> Option<&Branch> {
        self.enrolment.get(self.names.get(&id)?)
    }

    pub fn take_moved(&mut self) -> HashSet<BranchId> {
        std::mem::take(&mut self.moved)
    }

    /// Returns the branches that have changed since the last call: each one's name in lower case,
    /// and its entry before the change, which is `None` if the name is new.
    pub fn take_changes(&mut self) -> Vec<(String, Option<Branch>)> {
        std::mem::take(&mut self.changed)
    }

    pub fn enrolment(&self) -> &Enrolment {
        &self.enrolment
    }

    /// Finds the branch that has the IKE identity `id`. A branch can have several
    /// identities, and the returned copy holds the identity and key that match `id`.
    pub fn with_id(&self, id: &str) -> Option<Branch> {
        let branch = self.get(*self.by_identity.get(&key_of(id))?)?;
        branch.all_credentials().find(|caller| caller.identity.eq_ignore_ascii_case(id))
    }

    /// Finds the branch whose withdrawn key had this identity, unless the identity is in use now.
    pub fn former_owner(&self, identity: &str) -> Option<BranchId> {
        let key = key_of(identity);
        self.by_old_identity.get(&key).filter(|_| !self.by_identity.contains_key(&key)).copied()
    }

    pub fn with_address(&self, address: IpAddr) -> Option<&Branch> {
        self.get(*self.by_address.get(&address)?)
    }

    pub fn is_connected(&self, branch: &Branch) -> bool {
        self.newest_tunnel(branch).is_some()
    }

    /// Whether the branch's address may lead to whoever has its boot key.
    pub fn has_boot_tunnel(&self, branch: &Branch) -> bool {
        branch.boot_identity().is_some_and(|id| self.tunnels_of(id).next().is_some())
    }

    pub fn tunnels_of(&self, id: &str) -> impl Iterator<Item = (u32, Option<SocketAddr>)> {
        self.tunnels.get(&id.to_lowercase()).into_iter().flatten().map(|(sa, from)| (*sa, *from))
    }

    /// charon's number for the branch's newest tunnel, and the tunnel's remote address and port.
    pub fn newest_tunnel(&self, branch: &Branch) -> Option<(u32, Option<SocketAddr>)> {
        branch.all_identities().flat_map(|id| self.tunnels_of(id)).max()
    }

    pub fn has_tunnel_from(&self, origin: SocketAddr) -> bool {
        self.origins.contains_key(&origin) || self.join_origins.contains(&origin)
    }

    pub fn is_join_key(&self, identity: &str) -> bool {
        self.enrolment.common.join_keys.contains(identity)
    }

    /// The join tunnel that has this address, unless its key has been revoked.
    pub fn joiner_at(&self, address: IpAddr) -> Option<&JoinTunnel> {
        self.joiners.get(&address).filter(|tunnel| self.is_join_key(&tunnel.identity))
    }

    pub fn joiner_came(&mut self, sa: &IkeSa) {
        let tunnel =
            JoinTunnel { number: sa.number, identity: sa.remote_id.clone(), origin: sa.remote };
        self.join_origins.extend(sa.remote);
        self.joiners.extend(sa.addresses.first().map(|address| (*address, tunnel)));
    }

    /// If there are more than `most` join tunnels, forgets the oldest and returns its number.
    pub fn take_joiner_beyond(&mut self, most: usize) -> Option<u32> {
        let all = Some(&self.joiners).filter(|all| all.len() > most)?;
        let oldest = *all.iter().min_by_key(|(_, tunnel)| tunnel.number)?.0;
        let tunnel = self.joiners.remove(&oldest)?;
        if let Some(origin) = tunnel.origin {
            self.join_origins.remove(&origin);
        }
        Some(tunnel.number)
    }

    pub fn joiner_left(&mut self, sa: &IkeSa) {
        for address in &sa.addresses {
            if let Entry::Occupied(open) = self.joiners.entry(*address)
                && open.get().number == sa.number
                && let Some(origin) = open.remove().origin
            {
                self.join_origins.remove(&origin);
            }
        }
    }

    pub fn opened(&mut self, id: &str, sa: u32, origin: Option<SocketAddr>) {
        self.closed(id, sa);
        self.moved.extend(self.by_identity.get(&key_of(id)));
        self.tunnels.entry(id.to_lowercase()).or_default().insert(sa, origin);
        if let Some(origin) = origin {
            *self.origins.entry(origin).or_default() += 1;
        }
    }

    /// Records that tunnel `sa` of the identity `id` has closed. Returns whether it had been open.
    pub fn closed(&mut self, id: &str, sa: u32) -> bool {
        let Entry::Occupied(mut open) = self.tunnels.entry(id.to_lowercase()) else { return false };
        let closed = open.get_mut().remove(&sa);
        if open.get().is_empty() {
            open.remove();
        }
        if let Some(origin) = closed.flatten()
            && let Some(count @ 2..) = self.origins.remove(&origin)
        {
            self.origins.insert(origin, count - 1);
        }
        self.moved.extend(self.by_identity.get(&key_of(id)));
        closed.is_some()
    }

    pub fn forget_tunnels(&mut self) {
        let identities = self.tunnels.drain().map(|(identity, _)| key_of(&identity));
        self.moved.extend(identities.filter_map(|key| self.by_identity.get(&key)));
        self.origins.clear();
        self.joiners.clear();
        self.join_origins.clear();
    }
}

/// Hashes an identity for use as a map key. Case is ignored, as charon ignores it too.
fn key_of(identity: &str) -> u64 {
    fingerprint(identity.to_lowercase())
}
