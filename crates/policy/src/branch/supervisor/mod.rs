//! The branch supervisor's state machine. Events update the state, and the `rules` module then
//! decides what to do.

mod alarm_rules;
mod auto_confirm;
mod beat_rules;
mod change_rules;
mod check_in_rules;
mod join_rules;
mod kit_rules;
mod offer_rules;
mod orders;
mod report;
mod rules;
mod tunnel_rules;
mod wan_rules;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Cause;
use vsup_model::config::service::Service;
use vsup_model::config::{Config, LoginKeys, Maintenance as Settings};
use vsup_model::failure::Health;
use vsup_model::journal::{Entry, Kind};
use vsup_model::name::ServiceName;
use vsup_model::route::{Carrier, Route};
use vsup_model::status::Mode;
use vsup_model::time::{Moment, Now};

use self::join_rules::Joining;
use super::alarms::Alarms;
use super::call::Call;
use super::change::Changes;
use super::check_in::CheckIns;
use super::connections::Connections;
use super::drill::Drills;
use super::maintenance::Maintenance;
use super::services::{History, Services};
use super::turns::Turn;
use super::wans::Wans;
use super::{Access, Action, AttemptId, Boot, Context, Event, Order, Prerequisites, TunnelEvent};
use crate::beats::Beats;
use crate::branch::LastBoot;
use crate::retry_limiter::RetryLimiter;
use crate::rounds::{Rounds, Tunnel};

/// The supervisor's state that is stored on disk and survives a reboot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    maintenance: Maintenance,
    alarms: Alarms,
    drills: Drills,
    check_ins: CheckIns,
    changes: Changes,
    wans: Wans,
}

impl State {
    /// Whether `stored`, the copy on disk, matches this state in everything that must survive a
    /// reboot.
    pub fn is_stored_as(&self, stored: &Self) -> bool {
        self.maintenance.is_stored_as(&stored.maintenance)
            && self.alarms.is_stored_as(&stored.alarms)
            && self.drills.is_stored_as(&stored.drills)
            && self.check_ins.is_stored_as(&stored.check_ins)
            && self.changes.is_stored_as(&stored.changes)
            && self.wans.is_stored_as(&stored.wans)
    }

    /// Whether the two states agree in the counts that change too often to be kept on flash.
    pub fn has_same_counts(&self, other: &Self) -> bool {
        self.maintenance.window == other.maintenance.window && self.wans.has_same_bytes(&other.wans)
    }

    /// Whether a timer is running that must survive a power cut. If so, the daemon should store
    /// vsup's clock periodically.
    pub fn is_timing(&self) -> bool {
        self.maintenance.is_timing()
            || self.check_ins.summoner().is_some()
            || self.changes.deadline().is_some()
    }
}

#[derive(Debug)]
pub struct Supervisor {
    state: State,
    settings: Settings,
    any_port: bool,
    login_keys: LoginKeys,
    /// Why no valid config could be loaded. `None` if there is a config.
    unconfigured: Option<String>,
    boot: Boot,
    prerequisites: Prerequisites,
    services: Services,
    rounds: Rounds,
    beats: Beats,
    joining: Joining,
    kit: kit_rules::Kit,
    carrier: Option<Carrier>,
    /// The WAN links that were down until vsup brought them up for the last tunnel.
    raised_links: Vec<String>,
    turn: Turn,
    retry_limiter: RetryLimiter,
    connections: Connections,
    reachability: Reachability,
    /// Since when the branch has been in maintenance without a tunnel.
    cut_off_since: Option<Moment>,
    /// Whether the initramfs has raised the maintenance alarm since vsup last did.
    is_alarm_superseded: bool,
    lifecycle: Lifecycle,
    rng: fastrand::Rng,
    deadline: Option<Moment>,
}

/// What the `reachable` probe has found.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Reachability {
    Unknown { misses: u32 },
    Passing { misses: u32 },
    Failing { cause: String },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Lifecycle {
    Running,
    ShuttingDown,
    Over,
}

impl Supervisor {
    /// Creates the supervisor. It does nothing until the first event, so the caller can first tell
    /// it of the services and the tunnel that an earlier vsup left running.
    pub fn new(config: &Config, state: State, seed: u64) -> Self {
        let mut services = Services::default();
        services.configure(&config.services);
        Self {
            state,
            settings: config.maintenance.clone(),
            any_port: config.tunnel.any_port,
            login_keys: config.login,
            unconfigured: None,
            boot: Boot::Finished,
            prerequisites: Prerequisites::default(),
            services,
            rounds: Rounds::default(),
            beats: Beats::default(),
            joining: Joining::default(),
            kit: Default::default(),
            carrier: None,
            raised_links: Vec::new(),
            turn: Turn::default(),
            connections: Connections::default(),
            reachability: Reachability::Unknown { misses: 0 },
            cut_off_since: None,
            is_alarm_superseded: false,
            retry_limiter: RetryLimiter::default(),
            lifecycle: Lifecycle::Running,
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
        let is_for_joining = route.snapshot.is_for_joining();
        let rounds = if is_for_joining { &mut self.joining.rounds } else { &mut self.rounds };
        rounds.adopt(now, route, access)
    }

    /// Applies all of `events` to the state, then runs the rules and returns their actions.
    pub fn handle(&mut self, now: Now, events: impl IntoIterator<Item = Event>) -> Vec<Action> {
        let ((), actions) = self.with_context(now, |this, cx| {
            for event in events {
                this.take_in(cx, event);
            }
        });
        actions
    }

    /// Applies an operator's order. Returns the reason if it is refused, and the actions to
    /// perform.
    pub fn order(&mut self, now: Now, order: Order) -> (Result<(), String>, Vec<Action>) {
        self.with_context(now, |this, cx| this.apply_order(cx, order))
    }

    /// When to send the next [`Event::Tick`].
    pub fn deadline(&self) -> Option<Moment> {
        self.deadline
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn mode(&self) -> Mode {
        if self.state.maintenance.is_on() { Mode::Maintenance } else { Mode::Normal }
    }

    pub fn is_shutting_down(&self) -> bool {
        self.lifecycle != Lifecycle::Running
    }

    pub fn histories(&self) -> BTreeMap<ServiceName, History> {
        self.services.histories()
    }

    pub fn is_changing(&self, name: &ServiceName) -> bool {
        self.services.is_changing(name)
    }

    pub fn running(&self, name: &ServiceName) -> Result<(Arc<Service>, Option<i32>), String> {
        self.services.running(name)
    }

    pub fn needed_pids(&self, name: &ServiceName) -> Vec<i32> {
        self.services.needed_pids(name)
    }

    /// The tunnel that is up, which may be one for joining.
    pub fn tunnel(&self) -> Option<&Tunnel> {
        self.rounds.up().or(self.joining.rounds.up())
    }

    /// Whether the tunnel was opened only for a routine check-in. vsup writes nothing to flash
    /// storage about such a tunnel.
    pub fn is_quiet(&self) -> bool {
        self.rounds.is_quiet() && !self.joining.rounds.is_up()
    }

    fn with_context<T>(
        &mut self,
        now: Now,
        change: impl FnOnce(&mut Self, &mut Context) -> T,
    ) -> (T, Vec<Action>) {
        let mut rng = self.rng.fork();
        let mut cx = Context::new(now, &mut rng);
        let result = change(self, &mut cx);
        self.settle(&mut cx);
        self.deadline = cx.deadline;
        (result, cx.actions)
    }

    fn take_in(&mut self, cx: &mut Context, event: Event) {
        match event {
            Event::Tick => {}
            Event::Configured(config) => {
                if self.settings.reachable != config.maintenance.reachable {
                    self.reachability = Reachability::Unknown { misses: 0 };
                }
                self.services.configure(&config.services);
                self.any_port = config.tunnel.any_port;
                self.login_keys = config.login;
                self.settings = config.maintenance;
                self.unconfigured = None;
            }
            Event::Unconfigured(why) => {
                let reason = format!("the config is invalid: {why}");
                self.state.maintenance.enter(cx, Cause::because(&reason));
                self.unconfigured = Some(reason);
            }
            Event::Boot(boot) => {
                let maintenance = &mut self.state.maintenance;
                match &boot {
                    Boot::Stalled(reason) => maintenance.enter(cx, Cause::because(reason)),
                    Boot::InInitramfs(reason) => {
                        maintenance.enter_or_explain(cx, Cause::because(reason))
                    }
                    Boot::Waiting | Boot::Finished => {}
                }
                self.services.wait_for_boot(boot != Boot::Finished);
                self.boot = boot;
            }
            Event::Prerequisites(mut prerequisites) => {
                prerequisites.snapshots.sort_by_key(|(name, _)| name.rank());
                self.snapshots_read(&prerequisites.snapshots);
                self.rounds.set_snapshots(cx.now, &prerequisites.snapshots);
                self.state.alarms.list_controllers(self.rounds.controllers());
                self.state.wans.list(cx.now, &prerequisites.snapshots);
                // Without a config the alarm consumers are unknown rather than removed, so keep
                // their queues.
                if self.unconfigured.is_none() {
                    self.state.alarms.list_consumers(&prerequisites.consumers);
                }
                self.prerequisites = prerequisites;
            }
            Event::Service(name, event) => {
                if let Some(counted) = self.services.handle(cx, &name, event) {
                    self.state.maintenance.count(cx, &self.settings, counted);
                }
            }
            Event::Tunnel(id, event) if Joining::owns(id) => {
                self.joining.rounds.handle(cx, id, event)
            }
            Event::Tunnel(_, TunnelEvent::Heard) => {
                self.state.alarms.heard();
                self.note_tunnel_heard();
            }
            Event::Tunnel(id, event) => self.rounds.handle(cx, id, event),
            Event::Disconnected => self.all_rounds().for_each(Rounds::disconnected),
            Event::Delivered { to, id, outcome } => {
                for call in self.calls() {
                    call.delivered(&id, &outcome);
                }
                self.state.alarms.delivered(cx, &to, &id, outcome);
            }
            Event::NetworkGrew => self.retry_limiter.ask(),
            Event::WanReady => self.all_rounds().for_each(|rounds| rounds.wan_ready(cx.now)),
            Event::Ports(ports) => {
                self.all_rounds().for_each(|rounds| rounds.set_ports(cx.now, (*ports).clone()))
            }
            Event::Traffic(wan, bytes) => {
                let wan = self.rounds.ports().name_in_snapshot(wan);
                self.state.wans.count(cx, &wan, bytes, self.beats.is_on())
            }
            Event::Beaten(outcome) => self.beaten(cx, *outcome),
            Event::AlarmKept(is_kept) => self.state.alarms.note_kept(is_kept),
            Event::Reachable(health) => self.reachable_probed(health),
            Event::Connections(open) => self.connections.listed(cx.now, open),
            Event::LoginTried(id, trial) => {
                if self.state.drills.wants_tunnel() && trial.failure().is_none() {
                    self.drill_reached(cx, &trial);
                }
                for call in self.calls() {
                    call.login_tried(id, &trial);
                }
            }
            Event::CheckedIn(id, answer) => {
                for call in self.calls() {
                    call.answered(id, answer.clone());
                }
            }
            Event::SnapshotStored(outcome) => self.snapshot_stored(cx, outcome),
            Event::Carrier(carrier) => self.carrier = Some(carrier),
            Event::RaisedLinks(links) => self.note_raised_links(links),
            // A link that is mended under a tunnel is up already when the next tunnel needs it.
            Event::LinksRaised(links) if self.rounds.is_up() || self.rounds.is_closing() => {
                self.note_raised_links(links)
            }
            Event::LinksRaised(_) => {}
            Event::Change(done) => self.change_job_done(cx, done),
            Event::GuardRestored(cause) => self.guard_restored(cx.now, cause),
            Event::Join(event) => self.take_join_event(cx, event),
            Event::Kit(event) => self.take_kit_event(cx, event),
            Event::LastBoot(end) => self.note_last_boot(cx, end),
            Event::Shutdown if self.lifecycle == Lifecycle::Running => {
                self.lifecycle = Lifecycle::ShuttingDown
            }
            Event::Shutdown => {}
        }
    }

    /// The calls to a controller that a drill, a check-in, joining or a new kit has in progress.
    fn calls(&mut self) -> impl Iterator<Item = &mut Call> {
        [
            self.state.drills.call(),
            self.state.check_ins.call(),
            self.joining.call(),
            self.kit.call(),
        ]
        .into_iter()
        .flatten()
    }

    fn all_rounds(&mut self) -> impl Iterator<Item = &mut Rounds> {
        [&mut self.rounds, &mut self.joining.rounds].into_iter()
    }

    fn note_last_boot(&mut self, cx: &mut Context, end: LastBoot) {
        match end {
            LastBoot::Crashed { cause, last_lines } => {
                let text = format!("the last boot ended with {cause}");
                cx.act(Entry { last_lines, ..Entry::new(cx.wall, Kind::Failure, text) });
                self.state.maintenance.count_crash(cx, &self.settings, cause);
            }
            LastBoot::PowerCut => {
                cx.record(Kind::Boot, "the last boot ended with no shutdown, as at a power cut");
            }
            LastBoot::Held(reason) => {
                cx.record(Kind::Boot, format!("this boot has waited in the initramfs: {reason}"));
                // The controller has the initramfs's alarm now. A check-in clears it, and a raise
                // replaces it.
                self.state.check_ins.due = Some(cx.now);
                self.is_alarm_superseded = true;
            }
        }
    }

    fn reachable_probed(&mut self, health: Health) {
        if !matches!(health, Health::Miss(_)) {
            self.note_reachable_passed();
        }
        let Some(check) = &self.settings.reachable else { return };
        self.reachability = match (health, &self.reachability) {
            (Health::Good | Health::Degraded(_), _) => Reachability::Passing { misses: 0 },
            (Health::Miss(_), Reachability::Unknown { misses }) if misses + 1 < check.failures => {
                Reachability::Unknown { misses: misses + 1 }
            }
            (Health::Miss(_), Reachability::Passing { misses }) if misses + 1 < check.failures => {
                Reachability::Passing { misses: misses + 1 }
            }
            (Health::Miss(cause), _) => Reachability::Failing { cause },
        };
    }
}
