//! The documented behaviour, as a model that sees only what crosses the supervisor's boundary.
//!
//! In each step it hears the events or the order, advances its timers, sees each action, and
//! then reviews the status. It shares no logic with the policy.

mod alarms;
mod change;
mod mode;
mod services;
mod tunnel;

use std::time::Duration;

use vsup_model::config::{Config, Maintenance as Settings};
use vsup_model::failure::Health;
use vsup_model::status::Status;
use vsup_model::time::Moment;

use crate::branch::change::Done;
use crate::branch::{Action, Event, Order};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Window,
    Entering,
    Leaving,
    Hold,
    Orders,
    ClockKept,
    OneRun,
    NeedsFirst,
    StoppedForAReason,
    DependentsStopFirst,
    Backoff,
    RetriedInTime,
    Shutdown,
    OneAttempt,
    NoWanBesideOwner,
    WanTurn,
    TunnelKept,
    TunnelRetried,
    OneWayTunnelRebuilt,
    ManagementIp,
    ActiveAlarms,
    StableIds,
    EventOrder,
    UndoneInTime,
    UndoneForAReason,
    ConfirmedForAReason,
    RollbackTold,
    NoMissedDeadline,
    NoSpinning,
    NoPanic,
    Rescue,
    Recovery,
    AllCleared,
}

#[derive(Debug)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

pub type Verdict<T = ()> = Result<T, Violation>;

macro_rules! require {
    ($holds:expr, $rule:expr, $($detail:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            let detail = format!($($detail)+);
            return Err($crate::branch::tests::simulation::rules::Violation { rule: $rule, detail });
        }
    };
}
pub(super) use require;

pub const MINUTE: Duration = Duration::from_secs(60);

/// What the rules of one part need to know of the others.
#[derive(Clone, Copy)]
pub struct Facts {
    pub now: Moment,
    pub in_maintenance: bool,
    pub entered_at: Option<Moment>,
    pub held: bool,
    pub shutting_down: bool,
    /// There is a snapshot and a charon.
    pub can_connect: bool,
    pub reachable_fails: bool,
    pub wan_turn: Duration,
}

#[derive(Default)]
pub struct Rules {
    pub services: services::Services,
    pub tunnel: tunnel::Tunnel,
    pub alarms: alarms::Alarms,
    pub changes: change::Changes,
    mode: mode::Mode,
    /// While disk writes fail: the last state that was stored, which a reboot would load.
    before_disk_failed: Option<(mode::Mode, alarms::Conditions)>,
    started_at: Moment,
    settings: Settings,
    configured: bool,
    can_connect: bool,
    shutting_down: bool,
    reachable_passed: bool,
    reachable_misses: u32,
}

impl Rules {
    pub fn vsup_started(&mut self, now: Moment, config: &Config) {
        self.started_at = now;
        self.services.vsup_started(&config.services, self.shutting_down);
        self.tunnel = tunnel::Tunnel::default();
        self.alarms.vsup_started();
        self.mode.vsup_started();
        self.settings = config.maintenance.clone();
        self.shutting_down = false;
        self.reachable_passed = false;
        self.reachable_misses = 0;
    }

    pub fn disk_failed(&mut self) {
        self.before_disk_failed.get_or_insert((self.mode.clone(), self.alarms.conditions));
        self.alarms.disk_failed();
    }

    pub fn all_is_stored(&mut self) {
        if self.before_disk_failed.take().is_some() {
            self.alarms.all_is_stored();
        }
    }

    /// Checks the clock after a reboot. A running vsup must have stored it once a minute.
    pub fn rebooted(&mut self, cut_at: Moment, stored_clock: Moment) -> Verdict {
        self.services = services::Services::default();
        match &self.before_disk_failed {
            Some((mode, conditions)) => {
                self.mode = mode.clone();
                self.alarms.conditions = *conditions;
                self.alarms.writes_were_lost();
            }
            None => {
                let lost = cut_at.since(stored_clock.max(self.started_at));
                require!(
                    lost <= MINUTE || !(self.mode.is_timing() || self.changes.is_open()),
                    Rule::ClockKept,
                    "lost {lost:?}"
                );
            }
        }
        Ok(())
    }

    pub fn hear(&mut self, now: Moment, event: &Event) {
        match event {
            Event::Configured(config) => {
                if config.maintenance.reachable != self.settings.reachable {
                    self.reachable_passed = false;
                    self.reachable_misses = 0;
                }
                self.settings = config.maintenance.clone();
                self.configured = true;
                self.services.configure(&config.services);
            }
            Event::Unconfigured(_) => {
                self.configured = false;
                self.mode.enter(now);
            }
            Event::Prerequisites(prerequisites) => {
                self.can_connect = prerequisites.missing.is_none();
                self.alarms.set_receivers(prerequisites, self.configured);
            }
            Event::Service(name, event) => {
                let counts = self.services.hear(now, name, event);
                if counts {
                    self.mode.count(now, &self.settings);
                }
            }
            Event::NetworkGrew => self.services.network_grew(now),
            Event::Reachable(Health::Miss(_)) => self.reachable_misses += 1,
            Event::Reachable(_) => {
                self.reachable_passed = true;
                self.reachable_misses = 0;
            }
            Event::Delivered { to, id, outcome } => self.alarms.answered(to, id, outcome),
            Event::Change(done) => {
                self.changes.hear(done);
                match done {
                    Done::Restore(_) => self.alarms.rolled_back(now),
                    Done::RunUndo(_) if !self.shutting_down => self.services.restart_failing(),
                    _ => {}
                }
            }
            Event::Shutdown => {
                self.shutting_down = true;
                self.services.shut_down();
            }
            _ => {}
        }
        self.tunnel.hear(now, event);
    }

    /// Says whether the order must be accepted.
    pub fn apply_order(&mut self, now: Moment, order: &Order) -> bool {
        match order {
            Order::Start(name) => return self.services.order_start(name),
            Order::Stop(name) => return self.services.order_stop(name),
            Order::Restart(name) => {
                return self.services.order_stop(name) && self.services.order_start(name);
            }
            Order::Enter => {
                self.mode.enter(now);
                self.mode.hold_until = self.mode.hold_until.max(Some(now + 60 * MINUTE));
            }
            Order::Leave { .. } if !self.mode.is_on() => self.mode.hold_until = None,
            Order::Leave { force: false } if !self.is_healthy() => return false,
            Order::Leave { .. } => self.mode.leave(now),
            Order::Hold(duration) => self.mode.hold_until = Some(now + *duration),
            Order::Release => self.mode.hold_until = None,
            Order::CheckIn => {}
            Order::Change(order) => return self.changes.order(order),
            Order::Drill => return !self.mode.is_on(),
        }
        true
    }

    pub fn advance(&mut self, now: Moment) {
        if self.shutting_down {
            return;
        }
        for _ in 0..self.services.advance(now) {
            self.mode.count(now, &self.settings);
        }
        self.mode.advance(now, &self.settings, self.is_healthy());
        let facts = self.facts(now);
        self.tunnel.advance(facts, self.services.owners());
        self.alarms.advance(facts, self.tunnel.up().is_some());
    }

    pub fn see(&mut self, now: Moment, action: &Action) -> Verdict {
        let facts = self.facts(now);
        self.tunnel.see(facts, &self.services, action)?;
        self.services.see(facts, action)?;
        if let Action::Change(job) = action {
            self.changes.see(facts, self.services.unready_critical(), job)?;
        }
        self.alarms.see(facts, self.tunnel.up(), action)
    }

    pub fn review(&mut self, now: Moment, status: &Status) -> Verdict {
        let facts = self.facts(now);
        self.mode.review(status)?;
        self.changes.review(facts)?;
        self.services.review(facts, self.tunnel.is_off())?;
        self.tunnel.review(facts, self.services.owners(), status)?;
        self.alarms.review(facts, self.tunnel.up().is_some(), status)
    }

    fn facts(&self, now: Moment) -> Facts {
        Facts {
            now,
            in_maintenance: self.mode.is_on(),
            entered_at: self.mode.entered_at,
            held: self.mode.hold_until.is_some(),
            shutting_down: self.shutting_down,
            can_connect: self.can_connect,
            reachable_fails: self.reachable_fails(),
            wan_turn: self.settings.wan_turn,
        }
    }

    fn reachable_fails(&self) -> bool {
        self.settings
            .reachable
            .as_ref()
            .is_some_and(|check| self.reachable_misses >= check.failures)
    }

    fn is_healthy(&self) -> bool {
        let reachable = self.reachable_passed && !self.reachable_fails();
        self.configured
            && self.services.unready_critical().is_empty()
            && (reachable || self.settings.reachable.is_none())
    }
}
