//! Who is enrolled, and who has a tunnel now.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use vsup_model::name::Label;

use crate::enrolment::old_keys::OldKey;
use crate::enrolment::{Branch, Common, Enrolment};

#[derive(Default)]
pub struct BranchTable {
    /// The enrolment, without the fingerprints of its revoked keys.
    enrolment: Enrolment,
    changed: Vec<(String, Option<Branch>)>,
    by_id: HashMap<String, Label>,
    by_old_id: HashMap<String, Label>,
    by_address: HashMap<IpAddr, Label>,
    /// By authenticated identity: charon's numbers for the IKE SAs that carry a tunnel, each with
    /// where it comes from.
    tunnels: HashMap<String, BTreeMap<u32, Option<SocketAddr>>>,
    /// The number of tunnels from each address and port.
    origins: HashMap<SocketAddr, usize>,
}

impl BranchTable {
    pub fn replace(&mut self, enrolment: Enrolment) {
        let gone =
            self.enrolment.branches.keys().filter(|name| !enrolment.branches.contains_key(*name));
        let mut changes: Vec<_> = gone.map(|name| (name.clone(), None)).collect();
        changes.extend(enrolment.branches.into_iter().map(|(name, branch)| (name, Some(branch))));
        self.update(changes, enrolment.common);
    }

    /// Applies `changes`, each under its branch's name in lower case. `None` removes the branch.
    pub fn update(&mut self, mut changes: Vec<(String, Option<Branch>)>, common: Common) {
        self.enrolment.common = common;
        changes.retain(|(name, branch)| self.enrolment.branches.get(name) != branch.as_ref());
        // Remove all the old entries first, since one branch may have taken over another's address.
        for (name, _) in &changes {
            let before = self.enrolment.branches.remove(name);
            if let Some(branch) = &before {
                for id in branch.ids() {
                    self.by_id.remove(&id.to_lowercase());
                }
                for key in &branch.old_keys {
                    self.by_old_id.remove(&key.id.to_lowercase());
                }
                self.by_address.remove(&branch.management_ip);
            }
            self.changed.push((name.clone(), before));
        }
        for (name, branch) in changes.into_iter().filter_map(|(name, branch)| Some((name, branch?)))
        {
            self.by_id.extend(branch.ids().map(|id| (id.to_lowercase(), branch.name.clone())));
            for key in &branch.old_keys {
                self.by_old_id.insert(key.id.to_lowercase(), branch.name.clone());
            }
            self.by_address.insert(branch.management_ip, branch.name.clone());
            self.enrolment.branches.insert(name, branch);
        }
    }

    /// The branches that have changed since this was last called, each as it was before.
    pub fn take_changes(&mut self) -> Vec<(String, Option<Branch>)> {
        std::mem::take(&mut self.changed)
    }

    pub fn enrolment(&self) -> &Enrolment {
        &self.enrolment
    }

    /// The branch that has this identity, with the key that belongs to the identity.
    pub fn with_id(&self, id: &str) -> Option<Branch> {
        let branch = self.enrolment.get(self.by_id.get(&id.to_lowercase())?)?;
        branch.current_and_next_credentials().find(|caller| caller.id.eq_ignore_ascii_case(id))
    }

    /// The withdrawn key that had this identity, paired with the name of its branch.
    pub fn old_key(&self, id: &str) -> Option<(&Label, &OldKey)> {
        let id = id.to_lowercase();
        if self.by_id.contains_key(&id) {
            return None;
        }
        let enrolled = self.by_old_id.get(&id).and_then(|name| self.enrolment.get(name));
        let enrolled = enrolled.map(|branch| (&branch.name, &branch.old_keys));
        let revoked = self.enrolment.common.revoked_branches.iter().rev();
        let mut owners = enrolled.into_iter().chain(revoked.map(|gone| (&gone.name, &gone.keys)));
        owners.find_map(|(name, keys)| {
            Some((name, keys.iter().find(|key| key.id.eq_ignore_ascii_case(&id))?))
        })
    }

    pub fn with_address(&self, address: IpAddr) -> Option<&Branch> {
        self.enrolment.get(self.by_address.get(&address)?)
    }

    pub fn is_connected(&self, branch: &Branch) -> bool {
        self.newest_tunnel(branch).is_some()
    }

    pub fn tunnels_of(&self, id: &str) -> impl Iterator<Item = (u32, Option<SocketAddr>)> {
        self.tunnels.get(&id.to_lowercase()).into_iter().flatten().map(|(sa, from)| (*sa, *from))
    }

    /// The number of the branch's newest tunnel, and where that comes from.
    pub fn newest_tunnel(&self, branch: &Branch) -> Option<(u32, Option<SocketAddr>)> {
        branch.ids().flat_map(|id| self.tunnels_of(id)).max()
    }

    pub fn connected(&self) -> impl Iterator<Item = &Branch> {
        self.tunnels.keys().filter_map(|id| self.enrolment.get(self.by_id.get(id)?))
    }

    pub fn has_tunnel_from(&self, origin: SocketAddr) -> bool {
        self.origins.contains_key(&origin)
    }

    pub fn opened(&mut self, id: &str, sa: u32, origin: Option<SocketAddr>) {
        self.closed(id, sa);
        self.tunnels.entry(id.to_lowercase()).or_default().insert(sa, origin);
        if let Some(origin) = origin {
            *self.origins.entry(origin).or_default() += 1;
        }
    }

    /// Says whether it was open.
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
        closed.is_some()
    }

    pub fn forget_tunnels(&mut self) {
        self.tunnels.clear();
        self.origins.clear();
    }
}
