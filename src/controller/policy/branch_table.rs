//! Who is enrolled, and who has a tunnel now.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use crate::controller::enrolment::{Branch, Enrolment};
use crate::model::name::Label;

#[derive(Default)]
pub struct BranchTable {
    enrolment: Enrolment,
    by_id: HashMap<String, Label>,
    by_address: HashMap<IpAddr, Label>,
    /// By authenticated identity: charon's numbers for the IKE SAs that carry a tunnel.
    tunnels: HashMap<String, BTreeSet<u32>>,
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

    pub fn opened(&mut self, id: &str, sa: u32) {
        self.tunnels.entry(id.to_lowercase()).or_default().insert(sa);
    }

    /// Says whether it was open.
    pub fn closed(&mut self, id: &str, sa: u32) -> bool {
        self.tunnels.get_mut(&id.to_lowercase()).is_some_and(|open| open.remove(&sa))
    }

    pub fn forget_tunnels(&mut self) {
        self.tunnels.clear();
    }
}
