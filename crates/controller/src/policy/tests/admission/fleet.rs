//! A controller, its charon, and the branches that call, revoked ones among them.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::context::Context;

use super::charon::Charon;
use crate::config::{Auth, ControllerConfig};
use crate::enrolment::{Applicant, Branch, Enrolment};
use crate::policy::admission::shared_connection::SharedConnectionRecord;
use crate::policy::admission::{Action, Admission, Event, IkeSa, Inventory, Request};
use crate::policy::branch_table::BranchTable;

const CONFIG: &str = "id: staging@example.net\naddress: 192.0.2.1\n\
                      management: {address: 10.255.0.1, pool: 10.255.64.0/18}\n";
/// Most faults fall on this many branches, so that they meet.
const BUSY: usize = 5;

pub struct Fleet {
    rng: fastrand::Rng,
    now: Moment,
    config: ControllerConfig,
    table: BranchTable,
    /// Every key that was ever given out.
    callers: Vec<Branch>,
    charon: Charon,
    policy: Option<Admission>,
    /// What a slow charon has yet to carry out.
    actions: VecDeque<Action>,
    answers: VecDeque<Event>,
    is_due: bool,
    /// The serial numbers of the enrolment: in the table, told to the policy, and confirmed.
    serials: [u64; 3],
    record: SharedConnectionRecord,
    /// How many changes in four enrol with certificates.
    certificates: u8,
    serves_dhcp: bool,
    has_dhcp_plugin: bool,
    is_dhcp_port_taken: bool,
    is_lost: fn(&Request) -> bool,
}

impl Fleet {
    pub fn new(seed: u64, is_lost: fn(&Request) -> bool) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        // A large fleet takes fifty times as long.
        let size = if rng.u8(..20) == 0 { *rng.choice(&[127, 140, 300]).unwrap() } else { BUSY };
        let mut fleet = Self {
            certificates: *rng.choice(&[0, 0, 1, 4]).unwrap(),
            has_dhcp_plugin: rng.u8(..4) > 0,
            is_dhcp_port_taken: rng.u8(..5) == 0,
            rng,
            now: Moment(0),
            config: ControllerConfig::parse("test.yaml".as_ref(), CONFIG).unwrap(),
            table: BranchTable::default(),
            callers: Vec::new(),
            charon: Charon::default(),
            policy: None,
            actions: VecDeque::new(),
            answers: VecDeque::new(),
            is_due: false,
            serials: [0; 3],
            record: SharedConnectionRecord::default(),
            serves_dhcp: false,
            is_lost,
        };
        fleet.change(None, 0..size);
        fleet
    }

    pub fn act_at_random(&mut self) {
        let busy = self.rng.usize(..BUSY);
        let tunnels = self.charon.tunnels.len();
        match self.rng.u8(..20) {
            0 => {
                self.charon = Charon::default();
                self.detach();
            }
            1 => self.detach(),
            2 => {
                self.record = SharedConnectionRecord::default();
                self.detach();
            }
            3 | 4 => self.change(Some(busy), 0..0),
            5 | 6 => self.change(Some(busy), busy..busy + 1),
            7 => self.change(Some(busy), self.callers.len()..self.callers.len() + 2),
            8 => {
                for caller in 0..self.callers.len() {
                    self.call(caller);
                }
            }
            9 if tunnels > 0 => self.charon.rekey(self.rng.usize(..tunnels)),
            10 => self.now = self.now + Duration::from_secs(self.rng.u64(..100)),
            _ => {
                let newest = self.callers.len() - 1 - busy;
                self.call(busy);
                self.call(newest);
            }
        }
        for _ in 0..*self.rng.choice(&[0, 1, 3, 10, 600]).unwrap() {
            let _ = if self.rng.u8(..4) == 0 { self.finish_a_handshake() } else { self.step() };
        }
    }

    pub fn come_to_rest(&mut self) {
        let is_at_rest = (0..100_000).any(|_| !(self.step() | self.finish_a_handshake()));
        assert!(is_at_rest, "the policy never comes to rest");
        assert_eq!(self.serials[2], self.serials[0], "an enrolment was never confirmed");
    }

    pub fn no_address_is_held_twice(&self) -> Result<(), String> {
        let mut seen = BTreeSet::new();
        let mut held = self.charon.tunnels.iter().flat_map(|(_, sa)| &sa.addresses);
        held.find(|address| !seen.insert(*address))
            .map_or(Ok(()), |address| Err(format!("{address} is held twice")))
    }

    pub fn no_revoked_key_holds_a_tunnel(&self) -> Result<(), String> {
        let revoked = self
            .charon
            .tunnels
            .iter()
            .find(|(caller, _)| self.table.with_id(&caller.identity).as_ref() != Some(caller));
        revoked.map_or(Ok(()), |(_, sa)| Err(format!("a revoked key holds {sa:?}")))
    }

    /// The branches call all at once, from behind one NAT. Each has the four tries of one attempt.
    pub fn every_enrolled_branch_gets_in(&mut self) -> Result<(), String> {
        self.now = self.now + Duration::from_secs(11);
        let is_out = |fleet: &Self, caller: &usize| {
            let branch = &fleet.callers[*caller];
            let has_its_address = |(caller, sa): &(Branch, IkeSa)| {
                caller.identity == branch.identity && sa.addresses == [branch.management_ip]
            };
            fleet.table.with_id(&branch.identity).as_ref() == Some(branch)
                && !(fleet.table.is_connected(branch)
                    && fleet.charon.tunnels.iter().any(has_its_address))
        };
        let mut out: Vec<_> = (0..self.callers.len()).collect();
        // A crowd takes turns at the connections that one address may have loaded.
        for _ in 0..4 + self.callers.len() / 128 * 2 {
            out.retain(|caller| is_out(self, caller));
            for caller in &out {
                self.call(*caller);
            }
            self.come_to_rest();
        }
        let left = out.into_iter().find(|caller| is_out(self, caller));
        left.map_or(Ok(()), |caller| Err(format!("{} does not get in", self.callers[caller].name)))
    }

    /// Revokes one branch and enrols others, in one step. A new branch gets the address that is set
    /// free.
    fn change(&mut self, revoked: Option<usize>, enrolled: std::ops::Range<usize>) {
        let mut enrolment: Enrolment = self.table.to_enrolment();
        if let Some(number) = revoked {
            let _ = enrolment.revoke(&format!("B{number}"));
        }
        // The harder case: the revocation is forgotten, so its identity is given out again.
        enrolment.revoked_branches.clear();
        self.config.auth =
            if self.rng.u8(..4) < self.certificates { Auth::Certificate } else { Auth::Psk };
        let mut free = enrolment.free(&self.config);
        for number in enrolled {
            let name = format!("B{number}").parse().unwrap();
            let chassis_id = Some("SN".parse().unwrap());
            let applicant = Applicant::new(name, chassis_id);
            self.callers.push(enrolment.enrol(&self.config, &mut free, applicant).unwrap().clone());
        }
        // Sometimes the newest branch was enrolled on another controller, and calls before this one
        // has heard of it.
        if self.rng.u8(..4) == 0 {
            self.call(self.callers.len() - 1);
            for _ in 0..20 {
                self.finish_a_handshake();
                self.step();
            }
        }
        self.table.replace(enrolment);
        self.serials[0] += 1;
    }

    fn call(&mut self, caller: usize) {
        let from = Ipv4Addr::new(198, 51, 100, 1).into();
        self.charon.authenticate(&self.callers[caller], from, &mut self.rng);
    }

    fn finish_a_handshake(&mut self) -> bool {
        let Some(which) = self.rng.choice(0..self.charon.handshakes.len()) else { return false };
        let lease =
            |id: &str| Some(self.table.with_id(id).filter(|_| self.serves_dhcp)?.management_ip);
        self.charon.establish(which, lease);
        true
    }

    /// The controller has crashed, or has lost its connection to charon.
    fn detach(&mut self) {
        self.policy = None;
        self.serves_dhcp = false;
        self.actions.clear();
        self.answers.clear();
        self.table.forget_tunnels();
        self.now = self.now + Duration::from_secs(1);
    }

    /// One action, or else one event. Says whether there was any.
    fn step(&mut self) -> bool {
        if let Some(action) = self.actions.pop_front() {
            self.carry_out(action);
            return true;
        }
        let mut rng = self.rng.fork();
        let mut cx = Context::new(Now { at: self.now, wall: WallTime(0) }, &mut rng);
        let [serial, told, _] = &mut self.serials;
        if let Some(policy) = &mut self.policy {
            let event = (self.answers.pop_front())
                .or_else(|| {
                    (std::mem::replace(told, *serial) != *serial)
                        .then_some(Event::Enrolled(*serial))
                })
                .or_else(|| self.charon.events.pop_front())
                .or(self.is_due.then_some(Event::Tick));
            let Some(event) = event else { return false };
            policy.handle(&mut cx, &mut self.table, event);
        } else {
            self.charon.events.clear();
            let found = Inventory {
                version: "5.9.8".into(),
                has_dhcp_plugin: self.has_dhcp_plugin,
                connections: self.charon.connections(),
                key_checksum: self.charon.key_checksum,
                record: self.record.clone(),
            };
            *told = *serial;
            let pool: IpAddr = self.config.pool.addr();
            self.policy = Some(Admission::attach(&mut cx, &mut self.table, *serial, pool, found));
        }
        self.actions = cx.actions.into();
        self.is_due = cx.deadline == Some(self.now);
        true
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::JoinerConnected => panic!("this fleet has no join key"),
            Action::Charon(request) if (self.is_lost)(&request) => {}
            Action::Charon(request) => self.charon.request(request),
            Action::ListSas => {
                let sas = self.charon.tunnels.iter().map(|(_, sa)| sa.clone());
                self.answers.push_back(Event::Listed(sas.collect()));
            }
            Action::Store(record) => self.record = record,
            Action::ServeDhcp(true) if self.is_dhcp_port_taken => {
                self.answers.push_back(Event::DhcpFailed("taken".into()));
            }
            Action::ServeDhcp(serves) => self.serves_dhcp = serves,
            Action::Confirm(serial) => self.serials[2] = serial,
            Action::Connected(_) | Action::Info(_) | Action::Warn(_) => {}
        }
    }
}
