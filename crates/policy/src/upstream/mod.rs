//! Decides which main controller a hub connects to, and when. A hub keeps a tunnel to one main
//! controller at all times.

mod check_ins;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Delivery};
use vsup_model::check_in::{Answer, CheckIn};
use vsup_model::endpoint::Subnet;
use vsup_model::journal::Entry;
use vsup_model::name::SnapshotName;
use vsup_model::route::Step;
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::time::Moment;

use self::check_ins::CheckIns;
pub use self::check_ins::for_hub;
use crate::beats::{self, Beats};
use crate::context::Context;
use crate::retry_limiter::RetryLimiter;
use crate::rounds::{Access, AttemptId, Command, InitiatorReport, Rounds, TunnelEvent, Want};

/// If alarm deliveries through the tunnel have been failing for this long, the hub closes the
/// tunnel and opens a new one.
const ONE_WAY_AFTER: Duration = Duration::from_secs(180);
/// How long the hub keeps a tunnel before it switches controllers, to deliver an alarm's clear
/// event to a controller that missed it.
const RETURN_AFTER: Duration = Duration::from_secs(300);

pub enum Event {
    Tick,
    Initiator(InitiatorReport),
    Relayed(Box<AlarmEvent>, Delivery),
    CheckedIn(AttemptId, Result<Answer, String>),
    /// Whether the snapshot of [`Action::Store`] is on the disk.
    Stored(Result<(), String>),
}

#[derive(Debug)]
pub enum Action {
    Tunnel(Command),
    Record(Entry),
    /// Sends the active alarms again to the newly connected controller, along with the enclosed
    /// clear events, which that controller has missed.
    Resend(Vec<AlarmEvent>),
    Beat(Box<beats::Order>),
    CheckIn(AttemptId, Box<CheckIn>),
    Store(Arc<Snapshot>),
}

#[derive(Default)]
pub struct Upstream {
    pub rounds: Rounds,
    /// Whether branches can connect to the hub, which its beats report.
    pub is_healthy: bool,
    /// The hub's own management networks, to which no tunnel of its own may lead.
    own_networks: Vec<Subnet>,
    snapshot: Option<(SnapshotName, Arc<Snapshot>)>,
    beats: Beats,
    check_ins: CheckIns,
    retry_limiter: RetryLimiter,
    unanswered_since: Option<Moment>,
    /// The alarms that each main controller knows as raised, keyed by controller, branch and alarm.
    /// The value is `None` while the alarm is active. If the alarm was cleared at another
    /// controller, the value is the clear event that this controller still has to get.
    raised: BTreeMap<(ControllerKey, String, Alarm), Option<AlarmEvent>>,
}

impl Upstream {
    pub fn configure(
        &mut self,
        name: SnapshotName,
        snapshot: Arc<Snapshot>,
        own_networks: Vec<Subnet>,
    ) {
        self.snapshot = Some((name, snapshot));
        self.own_networks = own_networks;
        self.rounds.set_snapshots(Moment::default(), self.snapshot.as_slice());
    }

    pub fn handle(&mut self, cx: &mut Context<Action>, event: Event) {
        match event {
            Event::Tick
            | Event::Initiator(
                InitiatorReport::WanReady
                | InitiatorReport::LinksRaised(_)
                | InitiatorReport::Traffic(..),
            ) => {}
            Event::Initiator(InitiatorReport::Ports(ports)) => {
                self.rounds.set_ports(cx.now, *ports)
            }
            Event::Initiator(InitiatorReport::Beaten(outcome)) => {
                self.beats.ended(cx.now, *outcome, false)
            }
            Event::CheckedIn(id, answer) => self.answered(cx, id, answer),
            Event::Stored(outcome) => self.stored(cx, outcome),
            Event::Initiator(InitiatorReport::NetworkGrew) => self.retry_limiter.ask(),
            Event::Initiator(InitiatorReport::Disconnected) => self.rounds.disconnected(),
            Event::Initiator(InitiatorReport::Tunnel(id, event)) => {
                let came_up = matches!(event, TunnelEvent::Up(_));
                self.rounds.handle(cx, id, event);
                self.unanswered_since = None;
                if came_up && let Some(current) = self.controller() {
                    let held = self.raised.iter().filter(|((key, ..), _)| *key == current);
                    let missed_clears = held.filter_map(|(_, clear)| clear.clone()).collect();
                    cx.act(Action::Resend(missed_clears));
                    self.check_ins.due = cx.now;
                }
            }
            Event::Relayed(_, Delivery::Failed(_) | Delivery::Deferred(..)) => {
                self.unanswered_since.get_or_insert(cx.now);
            }
            Event::Relayed(_, Delivery::Refused(_)) => self.unanswered_since = None,
            Event::Relayed(event, Delivery::Accepted) => self.accepted(*event),
        }
        if self.retry_limiter.take(cx) {
            self.rounds.end_backoff(cx.now);
        }
        if self.unanswered_since.is_some_and(|since| cx.reached(since + ONE_WAY_AFTER)) {
            self.unanswered_since = None;
            self.rounds.give_up(cx, Step::Alarm.failed("nothing gets through it"));
        }
        // Switch controllers to deliver the clear events that another controller has missed, but
        // only once every alarm is cleared. While an alarm is raised, an engineer may be logged in
        // through this tunnel.
        let only_clears = !self.raised.is_empty() && self.raised.values().all(Option::is_some);
        if only_clears
            && self.check_ins.controller_on_trial().is_none()
            && self.rounds.up().is_some_and(|tunnel| cx.reached(tunnel.since + RETURN_AFTER))
        {
            self.rounds.move_on(cx);
            self.rounds.end_backoff(cx.now);
        }
        // Run `settle` twice: the first pass may start an attempt or a backoff, and the second pass
        // registers its deadline.
        for _ in 0..2 {
            self.beat(cx);
            self.check_in(cx);
            let only = self.check_ins.controller_on_trial().map(|key| vec![key.clone()]);
            self.rounds.settle(cx, Some(&Want { only, ..Want::any(Access::HostRoutes) }));
        }
    }

    fn accepted(&mut self, event: AlarmEvent) {
        self.unanswered_since = None;
        let Some(current) = self.controller() else { return };
        let clear = (event.state == AlarmState::Cleared).then(|| event.clone());
        for controller in self.rounds.controllers() {
            let key = (controller, event.branch.clone(), event.alarm);
            if key.0 != current {
                if let Some(missed_clear) = self.raised.get_mut(&key) {
                    missed_clear.clone_from(&clear);
                }
            } else if clear.is_some() {
                self.raised.remove(&key);
            } else {
                self.raised.insert(key, None);
            }
        }
    }

    fn controller(&self) -> Option<ControllerKey> {
        Some(self.rounds.up()?.route.controller.key())
    }
}

impl From<Command> for Action {
    fn from(command: Command) -> Self {
        Self::Tunnel(command)
    }
}

impl From<Entry> for Action {
    fn from(entry: Entry) -> Self {
        Self::Record(entry)
    }
}

#[cfg(test)]
mod tests;
