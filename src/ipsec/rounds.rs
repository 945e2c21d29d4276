//! Rounds of tunnel attempts: one at a time, over every snapshot, controller and WAN, for ever.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::backoff;
use crate::model::endpoint::HttpUrl;
use crate::model::journal::{Entry, Kind};
use crate::model::name::SnapshotName;
use crate::model::policy::Context;
use crate::model::route::{Route, Step, StepError};
use crate::model::snapshot::{ControllerKey, Snapshot, Wan};
use crate::model::status::{TunnelState, TunnelStatus};
use crate::model::time::Moment;

/// The initiator ends an attempt, or a close, sooner than this by itself, unless it hangs.
const HUNG_AFTER: Duration = Duration::from_secs(20);
/// A working path needs less, so an attempt this old may yield to a better hope.
const MIN_ATTEMPT: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A tunnel that dies younger than this counts as a failed attempt, and so backs off.
const STABLE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttemptId(pub u64);

#[derive(Clone, Debug)]
pub enum TunnelEvent {
    Up(IpAddr),
    /// The attempt failed, or its tunnel was lost.
    Down(StepError),
    /// Something shows that the tunnel carries packets both ways.
    Heard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// The tunnel may set up the snapshot's WANs.
    Wans,
    /// A service may own the WAN, so only the host's routes are used.
    HostRoutes,
}

/// What the initiator has to tell.
#[derive(Clone, Debug)]
pub enum Report {
    Tunnel(AttemptId, TunnelEvent),
    /// The answer to [`Command::Disconnect`].
    Disconnected,
    /// Something other than vsup added a link, an address or a default route.
    NetworkGrew,
    /// A WAN that vsup is bringing up has become usable.
    WanReady(Wan),
}

/// What the initiator is to do next.
#[derive(Clone, Debug)]
pub enum Command {
    /// Ends the attempt or tunnel before it, and tries this route.
    Connect { id: AttemptId, route: Box<Route>, access: Access },
    /// Ends the attempt or tunnel, but keeps the WANs up for the next round.
    Backoff,
    /// Ends the attempt or tunnel, and undoes every change to the network.
    Disconnect,
}

/// The actions of a policy that keeps a tunnel.
pub trait Action: From<Command> + From<Entry> {}
impl<T: From<Command> + From<Entry>> Action for T {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    pub access: Access,
    /// With none, any controller will do.
    pub only: Option<Vec<ControllerKey>>,
}

impl Want {
    pub fn any(access: Access) -> Self {
        Self { access, only: None }
    }
}

#[derive(Debug, Default)]
pub struct Rounds {
    routes: Vec<Route>,
    /// The same without WANs.
    host_routes: Vec<Route>,
    state: State,
    last_id: AttemptId,
    /// Where the round goes on.
    next: usize,
    /// Where a round that had to give way goes on, since it may be longer than any one turn.
    interrupted: BTreeMap<Access, usize>,
    failed_rounds: u32,
    /// The network changed during this round, so its early failures may no longer hold.
    skip_backoff: bool,
    fresh_wan: Option<Wan>,
    /// The attempt that stands for a tunnel being taken over.
    adoption: Option<AttemptId>,
    failures: Vec<(String, StepError)>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Off,
    /// Between two attempts of one round.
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
    /// The controller's `alarm_url`, and the address to post from.
    pub fn intake(&self) -> Option<(HttpUrl, IpAddr)> {
        Some((self.route.controller.alarm_url.clone()?, self.address))
    }
}

impl Rounds {
    /// A live tunnel stays even if its snapshot went: someone may be logged in through it.
    pub fn set_snapshots(&mut self, now: Moment, snapshots: &[(SnapshotName, Arc<Snapshot>)]) {
        let (mut routes, mut host_routes) = (Vec::new(), Vec::new());
        for (name, snapshot) in snapshots {
            for controller in &snapshot.controllers {
                let route = |wan: Option<&Wan>| Route {
                    name: name.clone(),
                    snapshot: snapshot.clone(),
                    controller: controller.clone(),
                    wan: wan.cloned(),
                };
                routes.extend(snapshot.wans.iter().map(Some).map(route));
                routes.extend(snapshot.wans.is_empty().then(|| route(None)));
                host_routes.push(route(None));
            }
        }
        if routes != self.routes {
            (self.routes, self.host_routes) = (routes, host_routes);
            (self.next, self.failed_rounds) = (0, 0);
            self.forget_failures();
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
        self.access().filter(|_| trying && self.adoption == Some(self.last_id))
    }

    /// Leaves a working tunnel for the next route. The round goes on, and so backs off.
    pub fn move_on(&mut self, cx: &mut Context<impl Action>) {
        if let State::Up { access, .. } = self.state {
            cx.record(Kind::Tunnel, "tunnel closed, to reach another controller");
            self.state = State::Due { access };
        }
    }

    pub fn handle(&mut self, cx: &mut Context<impl Action>, id: AttemptId, event: TunnelEvent) {
        match (event, &self.state) {
            _ if id != self.last_id => {}
            (TunnelEvent::Up(address), State::Trying { access, route, .. }) => {
                cx.record(Kind::Tunnel, format!("tunnel up to {route}, as {address}"));
                let tunnel = Tunnel { route: route.clone(), address, since: cx.now, id };
                self.state = State::Up { access: *access, tunnel };
                self.forget_failures();
                self.fresh_wan = None;
            }
            (TunnelEvent::Down(error), _) => self.give_up(cx, error),
            (TunnelEvent::Up(_) | TunnelEvent::Heard, _) => {}
        }
    }

    /// Ends the attempt or the tunnel as failed, and moves on.
    pub fn give_up(&mut self, cx: &mut Context<impl Action>, error: StepError) {
        let (access, route) = match &self.state {
            State::Trying { access, route, .. } => (*access, route.to_string()),
            State::Up { access, tunnel } => {
                cx.record(Kind::Tunnel, format!("tunnel lost: {}", error.cause));
                if cx.now.since(tunnel.since) >= STABLE {
                    (self.failed_rounds, self.skip_backoff) = (0, true);
                    // One that carries nothing would come up again, so the others go first.
                    if error.step != Step::Alarm {
                        self.next = 0;
                    }
                }
                (*access, tunnel.route.to_string())
            }
            State::Off | State::Due { .. } | State::Backoff { .. } | State::Closing { .. } => {
                return;
            }
        };
        match self.failures.iter_mut().find(|(other, _)| *other == route) {
            Some((_, known)) if *known == error => {}
            Some((_, known)) => *known = error,
            None => {
                if matches!(self.state, State::Trying { .. }) {
                    cx.record(Kind::Tunnel, format!("cannot reach {route}: {}", error.cause));
                }
                self.failures.push((route, error));
            }
        }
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

    pub fn wan_ready(&mut self, now: Moment, wan: Wan) {
        let waited_for = matches!(&self.state, State::Trying { route, .. }
            if route.wan.as_ref() == Some(&wan));
        let failed_for_it = self.failures.iter().any(|(_, error)| error.step == Step::Wan);
        if !waited_for && failed_for_it {
            self.fresh_wan = Some(wan);
            self.end_backoff(now);
        }
    }

    /// Forgets the failures so far, so that a drill sees a whole round of its own.
    pub fn restart_round(&mut self, now: Moment) {
        self.interrupted.clear();
        (self.next, self.failed_rounds) = (0, 0);
        self.end_backoff(now);
    }

    pub fn settle(&mut self, cx: &mut Context<impl Action>, want: Option<&Want>) {
        let live = self.is_up() || self.is_adopting().is_some();
        let Some(want) = want.filter(|want| live || self.pick(want, 0).is_some()) else {
            return self.close(cx);
        };
        match &self.state {
            State::Closing { .. } => return self.close(cx),
            State::Off => {
                let next = self.interrupted.remove(&want.access);
                self.next = next.filter(|at| self.pick(want, *at).is_some()).unwrap_or_default();
                self.state = State::Due { access: want.access };
            }
            // A tunnel that works is not given up for the right to set up WANs.
            State::Up { access, .. } if *access == want.access || want.access == Access::Wans => {
                return;
            }
            State::Due { access }
            | State::Trying { access, .. }
            | State::Backoff { access, .. }
            | State::Up { access, .. }
                if *access != want.access =>
            {
                return self.close(cx);
            }
            State::Trying { since, .. } => {
                let since = *since;
                if cx.reached(since + HUNG_AFTER) {
                    self.give_up(cx, Step::Charon.failed("the attempt hung"));
                } else if !(self.fresh_wan.is_some() && cx.reached(since + MIN_ATTEMPT)) {
                    return;
                }
            }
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

    pub fn is_up(&self) -> bool {
        self.up().is_some()
    }

    /// What it holds of the network, until that is given back.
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
        let with_intake = self.host_routes.iter().filter(|it| it.controller.alarm_url.is_some());
        with_intake.map(|route| route.controller.key()).collect()
    }

    /// After a failed round: the failure that got furthest.
    pub fn round_failure(&self) -> Option<StepError> {
        let (route, error) = self.failures.iter().rev().max_by_key(|(_, it)| it.step)?;
        (self.failed_rounds > 0).then(|| error.step.failed(format!("{route}: {}", error.cause)))
    }

    pub fn error(&self) -> Option<String> {
        let each = self.failures.iter().map(|(route, it)| format!("{route}: {}", it.cause));
        (!self.failures.is_empty()).then(|| each.collect::<Vec<_>>().join("; "))
    }

    pub fn status(&self, now: Moment) -> TunnelStatus {
        let (state, route, retry_at) = match &self.state {
            State::Off => (TunnelState::Off, None, None),
            // Not off yet: what it added to the network is still there.
            State::Due { .. } | State::Closing { .. } => (TunnelState::Connecting, None, None),
            State::Trying { route, .. } => (TunnelState::Connecting, Some(route), None),
            State::Backoff { until, .. } => (TunnelState::Connecting, None, Some(*until)),
            State::Up { tunnel, .. } => (TunnelState::Up, Some(&tunnel.route), None),
        };
        TunnelStatus {
            state,
            management_ip: self.up().map(|tunnel| tunnel.address),
            controller: route.map(|route| route.controller.address.to_string()),
            error: self.error(),
            snapshot: route.map(|route| route.name.to_string()),
            wan: route.and_then(|route| route.wan.as_ref()).map(Wan::to_string),
            retry_in_seconds: retry_at.map(|at| now.seconds_until(at)),
        }
    }

    pub fn close(&mut self, cx: &mut Context<impl Action>) {
        if matches!(self.state, State::Closing { since, .. } if cx.reached(since + HUNG_AFTER)) {
            cx.record(Kind::Tunnel, "closing the tunnel hung; going on");
            self.state = State::Off;
        }
        if let Some(access) = self.access()
            && !matches!(self.state, State::Closing { .. })
        {
            if self.is_up() {
                cx.record(Kind::Tunnel, "tunnel closed");
            } else {
                self.interrupted.insert(access, self.next);
            }
            cx.act(Command::Disconnect);
            self.state = State::Closing { access, since: cx.now };
            cx.wake_at(cx.now + HUNG_AFTER);
            (self.next, self.failed_rounds, self.skip_backoff) = (0, 0, false);
            self.fresh_wan = None;
        }
    }

    /// Past failures stay on show while the tunnel merely waits for its turn.
    pub fn forget_failures(&mut self) {
        self.interrupted.clear();
        self.failures.clear();
    }

    fn try_next(&mut self, cx: &mut Context<impl Action>, want: &Want) {
        let access = want.access;
        if let Some(wan) = self.fresh_wan.take() {
            let first = self.routes.iter().position(|route| route.wan.as_ref() == Some(&wan));
            self.next = first.filter(|_| access == Access::Wans).unwrap_or(self.next);
        }
        let mut picked = self.pick(want, self.next);
        if picked.is_none() && std::mem::take(&mut self.skip_backoff) {
            picked = self.pick(want, 0);
        }
        if let Some((at, route)) = picked {
            self.next = at + 1;
            self.last_id.0 += 1;
            cx.act(Command::Connect { id: self.last_id, route: Box::new(route.clone()), access });
            self.state = State::Trying { access, route, since: cx.now };
        } else {
            let wait = backoff::wait(FIRST_BACKOFF, self.failed_rounds, MAX_BACKOFF, cx.rng);
            (self.next, self.failed_rounds) = (0, self.failed_rounds.saturating_add(1));
            cx.act(Command::Backoff);
            self.state = State::Backoff { access, until: cx.now + wait };
        }
    }

    fn pick(&self, want: &Want, from: usize) -> Option<(usize, Route)> {
        let routes = match want.access {
            Access::Wans => &self.routes,
            Access::HostRoutes => &self.host_routes,
        };
        let wanted = |route: &Route| {
            want.only.as_ref().is_none_or(|only| {
                route.controller.alarm_url.is_some() && only.contains(&route.controller.key())
            })
        };
        let found = routes.iter().enumerate().skip(from).find(|(_, route)| wanted(route));
        found.map(|(at, route)| (at, route.clone()))
    }
}
