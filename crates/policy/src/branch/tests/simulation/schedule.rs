//! The simulation's true time, its scheduled events, and the end time of each outage.

use std::collections::BTreeMap;

use vsup_model::name::ServiceName;

use crate::branch::change::Job;
use crate::branch::{Event, ServiceEvent, TunnelEvent};

/// True time is in milliseconds. Unlike the supervisor's clock, it runs on through a power cut.
pub const SECOND: u64 = 1000;
pub const MINUTE: u64 = 60 * SECOND;
pub const HOUR: u64 = 60 * MINUTE;

#[derive(Debug)]
pub enum Due {
    Service(ServiceName, ServiceEvent),
    Tunnel(TunnelEvent),
    ProbeReachable,
    Change(Job),
    Plain(Event),
}

/// Something that can be out of order for a while.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// Each run of the service crashes.
    Program(ServiceName),
    /// The service never gets ready.
    Startup(ServiceName),
    Controller(String),
    /// IKE works, but nothing comes through the tunnel.
    Esp(String),
    /// A controller's intake, or a consumer.
    Receiver(String),
    Wan(String),
    Reachable,
    Disk,
    /// Someone is logged in over the tunnel.
    Login,
}

pub struct Schedule {
    pub now: u64,
    pub rng: fastrand::Rng,
    pub outages: BTreeMap<Part, u64>,
    due: BTreeMap<(u64, u64), Due>,
    added: u64,
}

impl Schedule {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self { now: 0, rng, outages: BTreeMap::new(), due: BTreeMap::new(), added: 0 }
    }

    pub fn after(&mut self, delay: u64, due: Due) {
        self.added += 1;
        self.due.insert((self.now + delay, self.added), due);
    }

    pub fn next_at(&self) -> Option<u64> {
        self.due.keys().next().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self) -> Option<Due> {
        self.due.first_entry().filter(|first| first.key().0 <= self.now).map(|first| first.remove())
    }

    pub fn cancel(&mut self, unwanted: impl Fn(&Due) -> bool) -> Vec<Due> {
        self.due.extract_if(.., |_, due| unwanted(due)).map(|(_, due)| due).collect()
    }

    /// How much longer `part` is out of order, if it is.
    pub fn outage(&self, part: &Part) -> Option<u64> {
        self.outages.get(part)?.checked_sub(self.now).filter(|left| *left > 0)
    }

    pub fn is_out(&self, part: Part) -> bool {
        self.outage(&part).is_some()
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    /// A random delay. Most are short, to provoke races, and a few are near `longest`.
    pub fn delay(&mut self, longest: u64) -> u64 {
        let scale = [1000, 30, 4, 1][self.rng.usize(..4)];
        self.rng.u64(..=longest / scale)
    }
}
