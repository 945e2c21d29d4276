//! The whole state machine. Events change facts; `rules` draws the consequences.

mod alarm_rules;
mod orders;
mod report;
mod rules;
mod tunnel_rules;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Pass;
use super::alarms::Alarms;
use super::connections::Connections;
use super::drill::Drills;
use super::maintenance::Maintenance;
use super::services::{History, Services};
use super::turns::Turn;
use super::{Access, Action, AttemptId, Equipment, Event, Order, TunnelEvent};
use crate::config::{Config, Maintenance as Settings};
use crate::ipsec::rounds::Attempts;
use crate::model::alarm::Cause;
use crate::model::failure::Health;
use crate::model::name::ServiceName;
use crate::model::retry_limiter::Nudges;
use crate::model::route::Route;
use crate::model::status::Mode;
use crate::model::time::{Moment, Now};

/// What outlasts a reboot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    maintenance: Maintenance,
    alarms: Alarms,
    drills: Drills,
}

impl Memory {
    /// Whether the disk's copy still serves after a power cut.
    pub fn is_stored_as(&self, stored: &Self) -> bool {
        self.maintenance.is_stored_as(&stored.maintenance)
            && self.alarms.is_stored_as(&stored.alarms)
            && self.drills.is_stored_as(&stored.drills)
    }

    pub fn has_same_window(&self, other: &Self) -> bool {
        self.maintenance.window == other.maintenance.window
    }

    /// Whether the clock should be stored now and then, so that a power cut loses little of it.
    pub fn is_timing(&self) -> bool {
        self.maintenance.is_timing()
    }
}

#[derive(Debug)]
pub struct Supervisor {
    memory: Memory,
    settings: Settings,
    /// Why there is no config, while there is none.
    unconfigured: Option<String>,
    equipment: Equipment,
    services: Services,
    attempts: Attempts,
    turn: Turn,
    connections: Connections,
    nudges: Nudges,
    reach: Reach,
    /// Since when the branch has been in maintenance without a tunnel.
    cut_off_since: Option<Moment>,
    life: Life,
    rng: fastrand::Rng,
    deadline: Option<Moment>,
}

/// What the `reachable` probe has found.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Reach {
    Unknown { misses: u32 },
    Passing { misses: u32 },
    Failing { cause: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Running,
    ShuttingDown,
    Over,
}

impl Supervisor {
    /// Nothing happens until the first event, so that processes can be adopted before it.
    pub fn new(config: &Config, memory: Memory, seed: u64) -> Self {
        let mut services = Services::default();
        services.configure(&config.services);
        Self {
            memory,
            settings: config.maintenance.clone(),
            unconfigured: None,
            equipment: Equipment::default(),
            services,
            attempts: Attempts::default(),
            turn: Turn::default(),
            connections: Connections::default(),
            nudges: Nudges::default(),
            reach: Reach::Unknown { misses: 0 },
            cut_off_since: None,
            life: Life::Running,
            rng: fastrand::Rng::with_seed(seed),
            deadline: None,
        }
    }

    pub fn restore_history(&mut self, name: &ServiceName, history: History) {
        self.services.restore(name, history);
    }

    pub fn adopt_service(
        &mut self,
        now: Moment,
        name: &ServiceName,
        ready_since: Option<Moment>,
        pid: Option<i32>,
    ) {
        self.services.adopt(now, name, ready_since, pid);
    }

    pub fn adopt_tunnel(&mut self, now: Moment, route: Route, access: Access) -> AttemptId {
        self.attempts.adopt(now, route, access)
    }

    /// Takes in all of `events` before it acts on any.
    pub fn handle(&mut self, now: Now, events: impl IntoIterator<Item = Event>) -> Vec<Action> {
        self.with_pass(now, |this, pass| {
            events.into_iter().for_each(|event| this.take_in(pass, event));
        })
        .1
    }

    /// Returns the refusal, if the order is refused.
    pub fn order(&mut self, now: Now, order: Order) -> (Result<(), String>, Vec<Action>) {
        self.with_pass(now, |this, pass| this.obey(pass, order))
    }

    /// When to send the next [`Event::Tick`].
    pub fn deadline(&self) -> Option<Moment> {
        self.deadline
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn mode(&self) -> Mode {
        if self.memory.maintenance.is_on() { Mode::Maintenance } else { Mode::Normal }
    }

    pub fn is_shutting_down(&self) -> bool {
        self.life != Life::Running
    }

    pub fn histories(&self) -> BTreeMap<ServiceName, History> {
        self.services.histories()
    }

    pub fn is_changing(&self, name: &ServiceName) -> bool {
        self.services.is_changing(name)
    }

    pub fn needed_pids(&self, name: &ServiceName) -> Vec<i32> {
        self.services.needed_pids(name)
    }

    pub fn tunnel(&self) -> Option<(&Route, std::net::IpAddr)> {
        self.attempts.up().map(|tunnel| (&tunnel.route, tunnel.address))
    }

    fn with_pass<T>(
        &mut self,
        now: Now,
        change: impl FnOnce(&mut Self, &mut Pass) -> T,
    ) -> (T, Vec<Action>) {
        let mut rng = self.rng.fork();
        let mut pass = Pass::new(now, &mut rng);
        let result = change(self, &mut pass);
        self.settle(&mut pass);
        self.deadline = pass.deadline;
        (result, pass.actions)
    }

    fn take_in(&mut self, pass: &mut Pass, event: Event) {
        match event {
            Event::Tick => {}
            Event::Configured(config) => {
                if self.settings.reachable != config.maintenance.reachable {
                    self.reach = Reach::Unknown { misses: 0 };
                }
                self.services.configure(&config.services);
                (self.settings, self.unconfigured) = (config.maintenance, None);
            }
            Event::Unconfigured(why) => {
                let reason = format!("the config is invalid: {why}");
                self.memory.maintenance.enter(pass, Cause::because(&reason));
                self.unconfigured = Some(reason);
            }
            Event::Equipped(mut equipment) => {
                equipment.snapshots.sort_by_key(|(name, _)| name.rank());
                self.attempts.equip(pass.now, &equipment.snapshots);
                self.memory.alarms.list_controllers(self.attempts.controllers());
                // With no config, consumers are unknown rather than removed.
                if self.unconfigured.is_none() {
                    self.memory.alarms.list_consumers(&equipment.consumers);
                }
                self.equipment = equipment;
            }
            Event::Service(name, event) => {
                if let Some(counted) = self.services.handle(pass, &name, event) {
                    self.memory.maintenance.count(pass, &self.settings, counted);
                }
            }
            Event::Tunnel(_, TunnelEvent::Heard) => self.memory.alarms.heard(),
            Event::Tunnel(id, event) => self.attempts.handle(pass, id, event),
            Event::Disconnected => self.attempts.disconnected(),
            Event::Delivered { to, id, outcome } => {
                self.memory.drills.delivered(&id, &outcome);
                self.memory.alarms.delivered(pass, &to, &id, outcome);
            }
            Event::NetworkGrew => self.nudges.ask(),
            Event::WanReady(wan) => self.attempts.wan_ready(pass.now, wan),
            Event::Reachable(health) => self.probed(health),
            Event::Connections(open) => self.connections.counted(pass.now, open),
            Event::Shutdown if self.life == Life::Running => self.life = Life::ShuttingDown,
            Event::Shutdown => {}
        }
    }

    fn probed(&mut self, health: Health) {
        let Some(check) = &self.settings.reachable else { return };
        self.reach = match (health, &self.reach) {
            (Health::Good | Health::Degraded(_), _) => Reach::Passing { misses: 0 },
            (Health::Miss(_), Reach::Unknown { misses }) if misses + 1 < check.failures => {
                Reach::Unknown { misses: misses + 1 }
            }
            (Health::Miss(_), Reach::Passing { misses }) if misses + 1 < check.failures => {
                Reach::Passing { misses: misses + 1 }
            }
            (Health::Miss(cause), _) => Reach::Failing { cause },
        };
    }
}
