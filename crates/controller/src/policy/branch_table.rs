//! An in-memory table of the enrolled branches, and of the tunnels that each has open now.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use vsup_model::heartbeat::Handle;

use super::admission::IkeSa;
use super::packed::{Lookups, Packed, key_of, unpack};
use crate::enrolment::{Branch, BranchId, Common, Enrolment};

/// A branch that has changed, and what it was before. That is `None` if it is new.
pub type Change = (BranchId, Option<Box<Branch>>);

#[derive(Default)]
pub struct BranchTable {
    common: Common,
    /// Each branch that is not revoked, as [`Packed::json`].
    branches: HashMap<BranchId, Box<[u8]>>,
    changed: Vec<Change>,
    /// These three maps are keyed by [`key_of`]. The old identities are those of withdrawn keys.
    by_name: HashMap<u64, BranchId>,
    by_identity: HashMap<u64, BranchId>,
    by_old_identity: HashMap<u64, BranchId>,
    by_address: HashMap<IpAddr, BranchId>,
    by_handle: HashMap<Handle, BranchId>,
    with_pre_shared_key: BTreeSet<BranchId>,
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
        let branches = enrolment.branches().map(|branch| Packed::of(branch, &enrolment.common));
        self.update(branches.collect(), self.ids().collect(), enrolment.common);
    }

    /// Puts `branches` in the table, and removes each of `removed` that is not among them.
    pub fn update(
        &mut self,
        mut branches: Vec<Packed>,
        mut removed: HashSet<BranchId>,
        common: Common,
    ) {
        self.common = common;
        branches.retain(|branch| {
            removed.remove(&branch.id);
            self.branches.get(&branch.id) != Some(&branch.json)
        });
        // Remove all old entries first, since a branch may have taken another's name or address.
        for id in branches.iter().map(|branch| branch.id).chain(removed) {
            let before = self.remove(id).map(Box::new);
            self.changed.push((id, before));
        }
        self.branches.reserve(branches.len());
        self.by_name.reserve(branches.len());
        self.by_identity.reserve(branches.len());
        self.by_address.reserve(branches.len());
        self.by_handle.reserve(branches.len());
        for Packed { id, json, lookups } in branches {
            self.branches.insert(id, json);
            self.by_name.insert(lookups.name, id);
            self.by_address.insert(lookups.address, id);
            self.by_identity.extend(lookups.identities.iter().flatten().map(|key| (*key, id)));
            self.by_handle.extend(lookups.handles.iter().flatten().map(|handle| (*handle, id)));
            self.with_pre_shared_key.extend(lookups.has_pre_shared_key.then_some(id));
        }
    }

    fn remove(&mut self, id: BranchId) -> Option<Branch> {
        let old = unpack(&self.branches.remove(&id)?)?;
        let lookups = Lookups::of(&old, &self.common);
        self.by_name.remove(&lookups.name);
        self.by_address.remove(&lookups.address);
        for identity in lookups.identities.iter().flatten() {
            self.by_identity.remove(identity);
        }
        for handle in lookups.handles.iter().flatten() {
            self.by_handle.remove(handle);
        }
        self.with_pre_shared_key.remove(&id);
        self.moved.insert(id);
        Some(old)
    }

    /// Notes the identities of withdrawn keys, each as [`key_of`] gives it.
    pub fn note_old_keys(&mut self, keys: Vec<(u64, BranchId)>) {
        self.by_old_identity.extend(keys);
    }

    pub fn get(&self, id: BranchId) -> Option<Branch> {
        unpack(self.branches.get(&id)?)
    }

    pub fn named(&self, name: &str) -> Option<Branch> {
        self.get(*self.by_name.get(&key_of(name))?)
    }

    pub fn with_handle(&self, handle: Handle) -> Option<Branch> {
        self.get(*self.by_handle.get(&handle)?)
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = BranchId> {
        self.branches.keys().copied()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.by_address.keys().copied()
    }

    pub fn with_pre_shared_keys(&self) -> impl Iterator<Item = Branch> {
        self.with_pre_shared_key.iter().filter_map(|id| self.get(*id))
    }

    pub fn take_moved(&mut self) -> HashSet<BranchId> {
        std::mem::take(&mut self.moved)
    }

    /// Returns the branches that have changed since the last call.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changed)
    }

    pub fn common(&self) -> &Common {
        &self.common
    }

    /// Unpacks every branch.
    pub fn to_enrolment(&self) -> Enrolment {
        let mut enrolment = Enrolment { common: self.common.clone(), ..Enrolment::default() };
        self.ids().filter_map(|id| self.get(id)).for_each(|branch| enrolment.insert(branch));
        enrolment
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

    pub fn with_address(&self, address: IpAddr) -> Option<Branch> {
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
        self.common.join_keys.contains(identity)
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
