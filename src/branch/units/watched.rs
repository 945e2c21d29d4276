//! Holds what vsup knows about one systemd unit that it watches, and turns the unit's state changes
//! and failures into events for the policy.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use vsup_host::process::Launch;
use vsup_host::sys::clock;
use vsup_model::config::service::Service;
use vsup_model::failure::Failure;
use vsup_model::unit::{Off, UnitName, UnitReport, UnitState};
use vsup_policy::branch::{Event, ServiceEvent};

use super::{Order, Task};
use crate::branch::Shared;
use crate::probe::Prober;
use crate::systemd::standing::Standing;
use crate::systemd::tracker::{Change, Tracker};

pub struct Watched {
    pub service: Arc<Service>,
    pub unit: UnitName,
    pub standing: Standing,
    /// Whether `standing`, the unit's systemd configuration, is up to date. False until it has been
    /// read over the current connection to systemd, and again after systemd has reloaded.
    pub is_read: bool,
    pub tracker: Tracker,
    /// The start or stop that vsup has yet to ask systemd for. It is kept until systemd has
    /// answered, so that it is asked for again if the connection is lost.
    pub wanted: Option<Order>,
    pub stopped_by_vsup: bool,
    /// The unwatched services that systemd also stopped when vsup stopped this unit. vsup starts
    /// them again once this unit is back up.
    pub taken_down: Vec<String>,
    /// The name of another watched unit that went down and made systemd stop this one. This unit
    /// waits for that one, because starting this unit would make systemd start both.
    partner: Option<String>,
    /// The unit's state as the tracker last reported it. `told`, below, is the state last sent to
    /// the policy.
    seen: Option<UnitReport>,
    told: Option<UnitReport>,
    /// True if a trigger, such as a socket or timer, began the current run while the unit was idle.
    is_on_demand: bool,
    probing: Option<Task>,
}

impl Watched {
    pub fn new(service: Arc<Service>, unit: UnitName) -> Self {
        Self {
            service,
            unit,
            standing: Standing::default(),
            is_read: false,
            tracker: Tracker::default(),
            wanted: None,
            stopped_by_vsup: false,
            taken_down: Vec::new(),
            partner: None,
            seen: None,
            told: None,
            is_on_demand: false,
            probing: None,
        }
    }

    pub fn take_standing(&mut self, standing: Standing) {
        // If the D-Bus object path has changed, the unit's name is now an alias of another unit.
        // Forget what was tracked about the old unit.
        if standing.path != self.standing.path {
            self.tracker = Tracker::default();
        }
        self.standing = standing;
        self.is_read = true;
    }

    /// Whether the units that depend on this one must wait before they start, because vsup has
    /// stopped this unit or it is not known to be healthy.
    pub fn is_awaited(&self) -> bool {
        let state = self.told.as_ref().map(|report| &report.state);
        self.stopped_by_vsup || !state.is_some_and(UnitState::is_well)
    }

    /// Whether vsup should still ask systemd to start the unit. The policy may have decided on the
    /// start before it learned that the unit is, say, masked or stopped on purpose. `is_ordered` is
    /// true if an operator asked for the start.
    pub fn may_start(&self, is_ordered: bool) -> bool {
        match self.told.as_ref().map(|report| &report.state) {
            _ if !self.tracker.is_down() => false,
            Some(UnitState::Off(Off::Masked)) => false,
            Some(UnitState::Off(Off::Disabled)) => true,
            Some(UnitState::Off(_) | UnitState::Stopped | UnitState::Idle { .. }) => is_ordered,
            Some(_) | None => true,
        }
    }

    /// Forces the next report to be sent to the policy, even if it equals the last one.
    pub fn tell_again(&mut self) {
        self.told = None;
    }

    /// Reports to the policy the unit's state changes and failures since the last call. `watched`
    /// has the names of all the units that vsup watches.
    pub async fn judge(&mut self, shared: &Rc<Shared>, watched: &HashSet<String>) {
        let may_exit = self.standing.armed_trigger().is_some();
        for change in self.tracker.judge(clock::monotonic(), may_exit) {
            match change {
                Change::State(report) => self.see(shared, report).await,
                Change::Failed(failure) => self.fail(shared, failure, false).await,
                Change::FellWith(partner) => {
                    // If the unit that took this one down is also watched, only that unit's failure
                    // is counted.
                    let is_watched = watched.contains(&partner);
                    let failure = Failure::Unit(format!("systemd stopped it with {partner}"));
                    self.partner = is_watched.then_some(partner);
                    self.fail(shared, failure, is_watched).await;
                }
            }
        }
    }

    /// Reports the unit's state to the policy again if it has changed because of another unit, as
    /// when a unit that it waited for is back up. `awaited` has the names of the watched units that
    /// are down.
    pub async fn review(&mut self, shared: &Shared, awaited: &HashSet<String>) {
        self.partner.take_if(|partner| !awaited.contains(partner));
        if self.tracker.is_settled() {
            self.tell(shared).await;
        }
    }

    pub async fn fail(&mut self, shared: &Shared, failure: Failure, need_was_down: bool) {
        self.told = None;
        self.is_on_demand = false;
        self.send(shared, ServiceEvent::Failed { failure, need_was_down }).await;
    }

    /// Restarts the task that probes the unit's health. If the unit is not active or has no health
    /// check, only stops that task.
    pub fn probe(&mut self, shared: &Rc<Shared>) {
        let check = match self.service.health() {
            Some(check) if self.is_active() => check.clone(),
            Some(_) | None => {
                self.probing = None;
                return;
            }
        };
        let shared = shared.clone();
        let name = self.service.name.clone();
        self.probing = Some(Task(spawn_local(async move {
            let prober = Prober { reaper: &shared.reaper, launch: &Launch::default() };
            let probed = |health| Event::Service(name.clone(), ServiceEvent::Probed(health));
            // Wait before the first probe, because an active unit may not be listening yet.
            tokio::time::sleep(check.every).await;
            prober.repeat(&check, async |health| shared.tell(probed(health)).await).await;
        })));
    }

    async fn see(&mut self, shared: &Rc<Shared>, report: UnitReport) {
        if report.state == UnitState::Activating {
            let was_idle =
                self.told.as_ref().is_some_and(|told| matches!(told.state, UnitState::Idle { .. }));
            let has_trigger = self.standing.armed_trigger().is_some();
            self.is_on_demand |= was_idle || (has_trigger && !self.standing.is_resident());
            self.stopped_by_vsup = false;
        }
        let was_active = self.is_active();
        self.seen = Some(report);
        if self.is_active() != was_active {
            self.probe(shared);
        }
        self.told = None;
        self.tell(shared).await;
    }

    async fn tell(&mut self, shared: &Shared) {
        let Some(mut report) = self.seen.clone() else { return };
        report.state = match (self.standing.interpret(report.state), &self.partner) {
            // A unit that a timer or socket has started may stay `activating` for hours while it
            // does its work. That is not a stuck start, so report the unit as active.
            (UnitState::Activating, _) if self.is_on_demand => {
                UnitState::Active { age: Duration::ZERO, has_exited: false }
            }
            (UnitState::Inactive | UnitState::Off(Off::Disabled), Some(partner)) => {
                UnitState::Off(Off::Awaits(partner.clone()))
            }
            (state, _) => state,
        };
        if self.told.as_ref() == Some(&report) {
            return;
        }
        if let Some(trigger) = self.standing.failed_trigger()
            && report.state == UnitState::Inactive
        {
            self.fail(shared, Failure::Unit(format!("{trigger} has failed")), false).await;
        }
        self.told = Some(report.clone());
        self.send(shared, ServiceEvent::Unit(report)).await;
    }

    fn is_active(&self) -> bool {
        self.seen.as_ref().is_some_and(|report| matches!(report.state, UnitState::Active { .. }))
    }

    async fn send(&self, shared: &Shared, event: ServiceEvent) {
        shared.tell(Event::Service(self.service.name.clone(), event)).await;
    }
}
