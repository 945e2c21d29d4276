//! Who is enrolled, and who has a tunnel now.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use crate::controller::enrolment::{Branch, Enrolment};
use crate::model::name::Label;

#[derive(Default)]
pub struct BranchTable {
    enrolment: Enrolment,
    by_id: HashMap<String, Label>,
    by_address: HashMap<IpAddr, Label>,
    /// By authenticated identity: charon's numbers for the IKE SAs that carry a tunnel, each with
    /// where it comes from.
    tunnels: HashMap<String, BTreeMap<u32, Option<SocketAddr>>>,
    /// The number of tunnels from each.
    origins: HashMap<SocketAddr, usize>,
}

impl BranchTable {
    pub fn apply(&mut self, enrolment: Enrolment) {
        self.by_id =
            enrolment.branches().map(|it| (it.id.to_lowercase(), it.name.clone())).collect();
        self.by_address =
            enrolment.branches().map(|it| (it.management_ip, it.name.clone())).collect();
        self.enrolment = enrolment;
    }

    pub fn enrolment(&self) -> &Enrolment {
        &self.enrolment
    }

    pub fn with_id(&self, id: &str) -> Option<&Branch> {
        self.enrolment.get(self.by_id.get(&id.to_lowercase())?)
    }

    pub fn with_address(&self, address: IpAddr) -> Option<&Branch> {
        self.enrolment.get(self.by_address.get(&address)?)
    }

    pub fn is_connected(&self, branch: &Branch) -> bool {
        self.tunnels.get(&branch.id.to_lowercase()).is_some_and(|open| !open.is_empty())
    }

    /// Where its newest tunnel comes from.
    pub fn origin(&self, branch: &Branch) -> Option<SocketAddr> {
        *self.tunnels.get(&branch.id.to_lowercase())?.last_key_value()?.1
    }

    pub fn has_tunnel_from(&self, origin: SocketAddr) -> bool {
        self.origins.contains_key(&origin)
    }

    pub fn opened(&mut self, id: &str, sa: u32, origin: Option<SocketAddr>) {
        self.closed(id, sa);
        self.tunnels.entry(id.to_lowercase()).or_default().insert(sa, origin);
        origin.into_iter().for_each(|origin| *self.origins.entry(origin).or_default() += 1);
    }

    /// Says whether it was open.
    pub fn closed(&mut self, id: &str, sa: u32) -> bool {
        let closed = self.tunnels.get_mut(&id.to_lowercase()).and_then(|open| open.remove(&sa));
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
