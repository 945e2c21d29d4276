//! Retries the tunnel for ever, in rounds. A round makes one attempt for each route (a controller
//! and a WAN). While an attempt's first route gets no answer, the other routes are tried in
//! parallel.

mod failures;
mod messages;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use messages::*;
use vsup_model::endpoint::HttpUrl;
use vsup_model::journal::Kind;
use vsup_model::name::SnapshotName;
use vsup_model::route::{Ports, Route, Step, StepError};
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::time::Moment;
use vsup_model::wan::Budget;

use super::route_list::{Origin, RouteList, Snapshots, is_as_written};
use crate::backoff;
use crate::context::Context;

/// An attempt to open or close a tunnel counts as hung after this long. A working tunnel initiator
/// finishes or gives up sooner.
const HUNG_AFTER: Duration = Duration::from_secs(20);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A tunnel that is lost sooner than this counts as a failed attempt, so the retry backs off.
const STABLE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Rounds {
    snapshots: Vec<(SnapshotName, Arc<Snapshot>)>,
    ports: Ports,
    routes: RouteList,
    state: State,
    last_id: AttemptId,
    round: Round,
    /// Rounds of attempts that were interrupted, for example when a service took the WAN back. Each
    /// resumes with its untried routes, because the tunnel may never hold the WAN long enough for a
    /// whole round.
    interrupted: BTreeMap<Access, Round>,
    /// When the current search for a working tunnel began. Less reliable routes are tried only once
    /// the search has lasted a few seconds.
    searching_since: Moment,
    failed_rounds: u32,
    /// Whether to start the next round without a backoff, for example because the network changed
    /// and routes that failed earlier may work.
    skip_backoff: bool,
    /// Whether vsup may have configured network ports that no snapshot names, since the tunnel was
    /// last closed.
    asked_any_port: bool,
    was_one_way: bool,
    /// Whether the last attempt was a routine one that must write nothing to flash. Copied from
    /// [`Want::is_quiet`].
    is_quiet: bool,
    /// The controllers that the last attempt was limited to, or `None` for any. Copied from
    /// [`Want::only`].
    called_controllers: Option<Vec<ControllerKey>>,
    called_wans: WanChoice,
    /// The WAN that the last tunnel on the host's routes went over.
    host_wan: Option<String>,
    /// The attempt id given to a tunnel that is being adopted from an earlier vsup process.
    adoption: Option<AttemptId>,
    failures: Vec<(Route, StepError)>,
}

#[derive(Debug, Default)]
struct Round {
    /// The routes that have had their attempt in this round, or are to be skipped. The next attempt
    /// dials a route that is not in this list.
    tried: Vec<Route>,
    /// The routes on which a controller has answered in this round. Later attempts of the round do
    /// not try them in parallel. Otherwise a route that answers fast but then fails would always
    /// win the race against a slower one that works.
    answered: Vec<Route>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Off,
    /// No attempt is running, and the next one should start at once.
    Due {
        access: Access,
    },
    Trying {
        access: Access,
        route: Route,
        since: Moment,
    },
    Backoff {
        access: Access,
        until: Moment,
    },
    Up {
        access: Access,
        tunnel: Tunnel,
    },
    Closing {
        access: Access,
        since: Moment,
    },
}

#[derive(Debug)]
pub struct Tunnel {
    pub route: Route,
    pub address: IpAddr,
    pub since: Moment,
    pub id: AttemptId,
}

impl Tunnel {
    /// Where to post alarms through this tunnel: the controller's `alarm_url`, and the branch's own
    /// tunnel address to post from. `None` if the controller has no `alarm_url`.
    pub fn intake(&self) -> Option<(HttpUrl, IpAddr)> {
        Some((self.route.controller.alarm_url.clone()?, self.address))
    }
}

impl Rounds {
    /// Rounds whose attempts have ids above `last_id`, to share an initiator with other rounds.
    pub fn numbered_from(last_id: AttemptId) -> Self {
        Self { last_id, ..Self::default() }
    }

    /// Closes a working tunnel for one with other snapshots, and leaves the WANs set up.
    pub fn give_way(&mut self, cx: &mut Context<impl Action>) {
        if let State::Up { access, .. } = self.state {
            self.state = State::Due { access };
            self.searching_since = cx.now;
        }
    }

    /// Rebuilds the routes if the snapshots changed. A live tunnel stays up even if its snapshot
    /// was removed, because someone may be logged in through it.
    pub fn set_snapshots(&mut self, now: Moment, snapshots: &Snapshots) {
        if self.snapshots != snapshots {
            self.snapshots = snapshots.to_vec();
            self.routes = RouteList::new(snapshots, &self.ports);
            self.forget_failures();
            self.restart_round(now);
        }
    }

    pub fn set_ports(&mut self, now: Moment, ports: Ports) {
        let before = std::mem::replace(&mut self.routes, RouteList::new(&self.snapshots, &ports));
        self.ports = ports;
        self.failures.retain(|(route, _)| self.routes.origin(route).is_some());
        let is_new = |(origin, route): &(Origin, Route)| {
            (*origin != Origin::AnyPort || self.asked_any_port) && before.origin(route).is_none()
        };
        if self.routes.over_wans.iter().any(is_new) {
            self.end_backoff(now);
        }
    }

    /// Takes over a tunnel that was up when vsup last ran.
    pub fn adopt(&mut self, now: Moment, route: Route, access: Access) -> AttemptId {
        self.last_id.0 += 1;
        self.state = State::Trying { access, route, since: now };
        self.adoption = Some(self.last_id);
        self.last_id
    }

    pub fn is_adopting(&self) -> Option<Access> {
        let trying = matches!(self.state, State::Trying { .. });
        if trying && self.adoption == Some(self.last_id) { self.access() } else { None }
    }

    /// Closes a tunnel that is on a metered WAN only because that WAN had its turn. Call this when
    /// the tunnel is wanted for longer than a check-in.
    pub fn end_metered_turn(&mut self, cx: &mut Context<impl Action>) {
        let is_metered = self.up().is_some_and(|tunnel| tunnel.route.is_metered());
        if is_metered && matches!(self.called_wans, WanChoice::Only(_)) {
            self.give_way(cx);
            self.restart_round(cx.now);
        }
    }

    /// The name that the snapshots give the route's WAN, whose port may have been renamed since.
    pub fn wan_of(&self, route: &Route) -> Option<String> {
        let name = route.wan.as_ref().map(ToString::to_string).or_else(|| self.host_wan.clone());
        name.map(|name| self.ports.name_in_snapshot(name))
    }

    /// The WAN that a tunnel over `route` proves. Remembered or guessed settings prove none.
    pub fn wan_proven_by(&self, route: &Route) -> Option<String> {
        self.wan_of(route).filter(|_| is_as_written(route, &self.ports))
    }

    pub fn ports(&self) -> &Ports {
        &self.ports
    }

    /// The budgets of the metered WANs, by each name that their ports may have.
    pub fn budgets(&self) -> BTreeMap<String, Budget> {
        let wans = self.routes.over_wans.iter().filter_map(|(_, route)| route.wan.as_ref());
        wans.filter_map(|wan| Some((wan.to_string(), wan.metered?))).collect()
    }

    pub fn has_route_for(&self, want: &Want) -> bool {
        self.wanted_routes(want).next().is_some()
    }

    /// Closes a working tunnel to try the next route. The current round of attempts continues, so
    /// the usual backoff follows its last route.
    pub fn move_on(&mut self, cx: &mut Context<impl Action>) {
        if self.is_up() {
            record(cx, self.is_quiet, "tunnel closed, to reach another controller");
            self.give_way(cx);
        }
    }

    /// Closes the tunnel as [`Rounds::move_on`] does, and starts a new round of attempts. The round
    /// skips the controllers in `left`, which failed to accept alarms, and those without an
    /// `alarm_url`.
    pub fn pass_over(&mut self, cx: &mut Context<impl Action>, left: &BTreeSet<ControllerKey>) {
        let all = self.routes.all().map(|(_, route)| route);
        let is_passed = |route: &&Route| {
            route.controller.alarm_url.is_none() || left.contains(&route.controller.key())
        };
        let passed: Vec<_> = all.filter(is_passed).cloned().collect();
        self.round = Round { tried: passed.clone(), answered: passed };
        self.failed_rounds = 0;
        self.move_on(cx);
    }

    /// Whether the snapshots still hold this tunnel's route, so that it could be opened again.
    pub fn has_route_of(&self, tunnel: &Tunnel) -> bool {
        self.routes.origin(&tunnel.route).is_some()
    }

    pub fn handle(&mut self, cx: &mut Context<impl Action>, id: AttemptId, event: TunnelEvent) {
        match (event, &mut self.state) {
            _ if id != self.last_id => {}
            (TunnelEvent::Overtaken(winner, error), State::Trying { route, since, .. }) => {
                let led = std::mem::replace(route, (*winner).clone());
                *since = cx.now;
                if led != *winner {
                    // The original route was abandoned before its timeout, so mark it untried. It
                    // gets another attempt if the faster route fails.
                    self.round.tried.retain(|route| *route != led);
                    self.round.tried.push((*winner).clone());
                    self.round.answered.push(*winner);
                    self.note_failure(cx, led, error);
                }
            }
            (TunnelEvent::Overtaken(winner, error), State::Up { access, .. }) => {
                record(
                    cx,
                    self.is_quiet,
                    format!("tunnel closed, for another path: {}", error.cause),
                );
                self.round.tried.push((*winner).clone());
                self.state = State::Trying { access: *access, route: *winner, since: cx.now };
                self.searching_since = cx.now;
                self.adoption = None;
            }
            (TunnelEvent::Up(address), State::Trying { access, route, .. }) => {
                record(cx, self.is_quiet, format!("tunnel up to {route}, as {address}"));
                self.round.answered.push(route.clone());
                let tunnel = Tunnel { route: route.clone(), address, since: cx.now, id };
                self.state = State::Up { access: *access, tunnel };
                self.forget_failures();
            }
            (TunnelEvent::Busy, State::Trying { since, .. }) => *since = cx.now,
            (TunnelEvent::HostWan(wan), _) => self.host_wan = Some(wan),
            (TunnelEvent::Down(error), _) => self.give_up(cx, error),
            (
                TunnelEvent::Overtaken(..)
                | TunnelEvent::Up(_)
                | TunnelEvent::Busy
                | TunnelEvent::Heard,
                _,
            ) => {}
        }
    }

    /// Records that the current attempt or tunnel has failed with `error`, and makes the next
    /// attempt due.
    pub fn give_up(&mut self, cx: &mut Context<impl Action>, error: StepError) {
        let (access, route) = match &self.state {
            State::Trying { access, route, .. } => {
                if error.step > Step::Ike {
                    self.round.answered.push(route.clone());
                }
                (*access, route.clone())
            }
            State::Up { access, tunnel } => {
                record(cx, self.is_quiet, format!("tunnel lost: {}", error.cause));
                self.searching_since = cx.now;
                self.was_one_way = error.step == Step::Alarm;
                if !self.was_one_way {
                    // The lost tunnel shows that a working path exists, so guessing at WANs is not
                    // needed. For the rest of this round, skip the routes over WANs that no
                    // snapshot names.
                    let guesses = self
                        .routes
                        .over_wans
                        .iter()
                        .filter(|(origin, _)| *origin != Origin::Snapshot);
                    self.round.tried.extend(guesses.map(|(_, route)| route.clone()));
                }
                if cx.now.since(tunnel.since) >= STABLE {
                    self.failed_rounds = 0;
                    self.skip_backoff = true;
                    // Start a new round from the first route, unless the tunnel brought no answers.
                    // In that case a new round would open the same useless tunnel again, so go on
                    // with the untried routes.
                    if !self.was_one_way {
                        self.round = Round::default();
                    }
                }
                (*access, tunnel.route.clone())
            }
            State::Off | State::Due { .. } | State::Backoff { .. } | State::Closing { .. } => {
                return;
            }
        };
        self.note_failure(cx, route, error);
        self.state = State::Due { access };
    }

    pub fn disconnected(&mut self) {
        if matches!(self.state, State::Closing { .. }) {
            self.state = State::Off;
        }
    }

    pub fn end_backoff(&mut self, now: Moment) {
        match &mut self.state {
            State::Backoff { until, .. } => *until = now,
            State::Trying { .. } | State::Due { .. } => self.skip_backoff = true,
            State::Off | State::Up { .. } | State::Closing { .. } => {}
        }
    }

    /// Handles a WAN becoming usable: ends the backoff, and skips the next one if a route failed at
    /// WAN setup. A running attempt needs no restart, because it already tries that WAN in parallel.
    pub fn wan_ready(&mut self, now: Moment) {
        if matches!(self.state, State::Backoff { .. })
            || self.failures.iter().any(|(_, error)| error.step == Step::Wan)
        {
            self.end_backoff(now);
        }
    }

    /// Starts a new round of attempts without backoff, so that a drill, for example, tries every
    /// route.
    pub fn restart_round(&mut self, now: Moment) {
        self.interrupted.clear();
        self.round = Round::default();
        self.failed_rounds = 0;
        self.end_backoff(now);
    }

    pub fn settle(&mut self, cx: &mut Context<impl Action>, want: Option<&Want>) {
        let live = self.is_up() || self.is_adopting().is_some();
        let Some(want) = want.filter(|want| live || self.has_route_for(want)) else {
            return self.close(cx);
        };
        match &self.state {
            State::Closing { .. } => return self.close(cx),
            State::Off => {
                let interrupted = self.interrupted.remove(&want.access);
                let unfinished =
                    interrupted.filter(|round| self.next_leader(want, round).is_some());
                self.round = unfinished.unwrap_or_default();
                self.state = State::Due { access: want.access };
                self.searching_since = cx.now;
            }
            // Keep a working tunnel. Gaining permission to configure WANs is no reason to reopen
            // it.
            State::Up { access, .. } if *access == want.access || want.access == Access::Wans => {
                return;
            }
            State::Due { access }
            | State::Trying { access, .. }
            | State::Backoff { access, .. }
            | State::Up { access, .. }
                if *access != want.access || (self.asked_any_port && !want.any_port) =>
            {
                return self.close(cx);
            }
            // Abort a check-in's attempt when a rescue or another controller needs the tunnel, so
            // that a dead controller delays neither.
            State::Trying { .. } | State::Backoff { .. }
                if !live
                    && self.is_quiet
                    && (!want.is_quiet
                        || want.only != self.called_controllers
                        || want.wans != self.called_wans) =>
            {
                self.round = Round::default();
                return self.close(cx);
            }
            State::Trying { since, .. } if !cx.reached(*since + HUNG_AFTER) => return,
            State::Trying { .. } => self.give_up(cx, Step::Charon.failed("the attempt hung")),
            State::Backoff { until, .. } if !cx.reached(*until) => return,
            State::Due { .. } | State::Backoff { .. } | State::Up { .. } => {}
        }
        self.try_next(cx, want);
    }

    pub fn up(&self) -> Option<&Tunnel> {
        match &self.state {
            State::Up { tunnel, .. } => Some(tunnel),
            State::Off
            | State::Due { .. }
            | State::Trying { .. }
            | State::Backoff { .. }
            | State::Closing { .. } => None,
        }
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.state, State::Closing { .. })
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    /// Stops treating an open tunnel as a routine check-in's, about which nothing is written to
    /// flash. Call this when something other than a check-in needs the tunnel.
    pub fn end_quiet(&mut self) {
        if self.is_up() {
            self.is_quiet = false;
        }
    }

    pub fn is_up(&self) -> bool {
        self.up().is_some()
    }

    /// How the tunnel is using the network. `None` only once the tunnel has finished closing.
    pub fn access(&self) -> Option<Access> {
        match self.state {
            State::Off => None,
            State::Due { access }
            | State::Trying { access, .. }
            | State::Backoff { access, .. }
            | State::Up { access, .. }
            | State::Closing { access, .. } => Some(access),
        }
    }

    pub fn controllers(&self) -> Vec<ControllerKey> {
        let controllers = self.snapshots.iter().flat_map(|(_, snapshot)| &snapshot.controllers);
        controllers
            .filter(|controller| controller.alarm_url.is_some())
            .map(|controller| controller.key())
            .collect()
    }

    pub fn close(&mut self, cx: &mut Context<impl Action>) {
        if matches!(self.state, State::Closing { since, .. } if cx.reached(since + HUNG_AFTER)) {
            record(cx, self.is_quiet, "closing the tunnel hung; going on");
            self.state = State::Off;
        }
        if let Some(access) = self.access()
            && !matches!(self.state, State::Closing { .. })
        {
            let round = std::mem::take(&mut self.round);
            if self.is_up() {
                record(cx, self.is_quiet, "tunnel closed");
            } else {
                self.interrupted.insert(access, round);
            }
            cx.act(Command::Disconnect);
            self.state = State::Closing { access, since: cx.now };
            cx.wake_at(cx.now + HUNG_AFTER);
            self.failed_rounds = 0;
            self.skip_backoff = false;
            self.asked_any_port = false;
        }
    }

    /// Clears the recorded failures and interrupted rounds. Closing the tunnel does not call this,
    /// so the status still shows past failures while the tunnel waits to get the WAN back.
    pub fn forget_failures(&mut self) {
        self.interrupted.clear();
        self.failures.clear();
    }

    fn try_next(&mut self, cx: &mut Context<impl Action>, want: &Want) {
        let access = want.access;
        if self.next_leader(want, &self.round).is_none() && std::mem::take(&mut self.skip_backoff) {
            self.round = Round::default();
        }
        let Some((origin, route)) = self.next_leader(want, &self.round).cloned() else {
            let wait = backoff::wait(FIRST_BACKOFF, self.failed_rounds, MAX_BACKOFF, cx.rng);
            self.round = Round::default();
            self.failed_rounds = self.failed_rounds.saturating_add(1);
            cx.act(Command::Backoff);
            self.state = State::Backoff { access, until: cx.now + wait };
            return;
        };
        let searched = cx.now.since(self.searching_since).max(origin.delay(&route));
        let rivals = self
            .wanted_routes(want)
            .filter(|(_, rival)| *rival != route && !self.round.answered.contains(rival));
        let rivals = rivals
            .map(|(origin, rival)| (origin.delay(rival).saturating_sub(searched), rival.clone()))
            .collect();
        self.last_id.0 += 1;
        self.round.tried.push(route.clone());
        self.asked_any_port |= want.any_port;
        self.is_quiet = want.is_quiet;
        self.called_controllers = want.only.clone();
        self.called_wans = want.wans.clone();
        let id = self.last_id;
        let follows_one_way = std::mem::take(&mut self.was_one_way);
        cx.act(Command::Connect(Box::new(Attempt {
            id,
            access,
            route: route.clone(),
            rivals,
            follows_one_way,
            is_quiet: want.is_quiet,
            proves_path_first: want.proves_path_first,
            is_turn: matches!(want.wans, WanChoice::Only(_)),
            is_rescue: want.is_rescue,
        })));
        self.state = State::Trying { access, route, since: cx.now };
    }

    fn next_leader(&self, want: &Want, round: &Round) -> Option<&(Origin, Route)> {
        self.wanted_routes(want).find(|(_, route)| !round.tried.contains(route))
    }

    fn wanted_routes(&self, want: &Want) -> impl Iterator<Item = &(Origin, Route)> {
        let routes = match want.access {
            Access::Wans => &self.routes.over_wans,
            Access::HostRoutes => &self.routes.over_host_routes,
        };
        routes.iter().filter(|(origin, route @ Route { controller, .. })| {
            let is_asked_for =
                |only: &Vec<_>| controller.alarm_url.is_some() && only.contains(&controller.key());
            (want.any_port || *origin != Origin::AnyPort)
                && (want.is_rescue || *origin != Origin::LeaseOfBox)
                && want.only.as_ref().is_none_or(is_asked_for)
                && want.wans.allows(*origin, route, self.wan_of(route))
        })
    }
}

fn record(cx: &mut Context<impl Action>, is_quiet: bool, text: impl Into<String>) {
    if !is_quiet {
        cx.record(Kind::Tunnel, text);
    }
}
