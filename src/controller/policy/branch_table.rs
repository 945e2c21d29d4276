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
        self.tunnels.contains_key(&branch.id.to_lowercase())
    }

    pub fn opened(&mut self, id: &str, sa: u32) {
        self.tunnels.entry(id.to_lowercase()).or_default().insert(sa);
    }

    /// Says whether it was open.
    pub fn closed(&mut self, id: &str, sa: u32) -> bool {
        let mut open = self.take_tunnels(id);
        let was_open = open.remove(&sa);
        open.into_iter().for_each(|sa| self.opened(id, sa));
        was_open
    }

    pub fn take_tunnels(&mut self, id: &str) -> BTreeSet<u32> {
        self.tunnels.remove(&id.to_lowercase()).unwrap_or_default()
    }

    pub fn forget_tunnels(&mut self) {
        self.tunnels.clear();
    }
}
