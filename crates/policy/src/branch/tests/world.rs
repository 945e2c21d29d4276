//! A test harness: a supervisor with a fake clock, whose actions are performed immediately.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::check_in::{Answer, HealthReport};
use vsup_model::config::Config;
use vsup_model::failure::{Exit, Failure};
use vsup_model::heartbeat::{self, Advice};
use vsup_model::login::Trial;
use vsup_model::offer::{Offer, OfferTag};
use vsup_model::route::{Carrier, Route, Step};
use vsup_model::snapshot::Snapshot;
use vsup_model::status::{Mode, Status};
use vsup_model::time::{Moment, Now, WallTime};

use crate::beats::{Heard, Origin, Outcome};
use crate::branch::alarms::Destination;
use crate::branch::change::{Done, Job, Restoration};
use crate::branch::*;
use crate::rounds::{Attempt, Command};

pub const APP: &str = "services:\n  app: {command: x}\n";
pub const MANAGEMENT_IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 255, 1, 1));

pub struct World {
    pub supervisor: Supervisor,
    pub now: Moment,
    /// Services that start, but do not get ready.
    pub slow: Vec<&'static str>,
    /// Says whether a route's controller answers.
    pub answers: fn(&Route) -> bool,
    /// Attempts never end.
    pub charon_hangs: bool,
    /// A close is never answered.
    pub close_hangs: bool,
    pub delivery: Delivery,
    /// Controllers whose daemon is down, while their charon still accepts tunnels.
    pub dead_intakes: Vec<&'static str>,
    /// Events get no answer.
    pub delivery_hangs: bool,
    pub connections: Vec<u64>,
    /// The fingerprint that a check of a change's files returns.
    pub files: Option<u64>,
    /// What a drill finds when it logs in. `None` means that the login gets no answer.
    pub login: Option<Trial>,
    /// What the supervisor has asked for, each with its time: `start NAME`, `stop NAME`, `connect
    /// ROUTE`, `disconnect`, `log in`, `check in at ADDRESS`, `confirm` and `undo`.
    pub log: Vec<(Moment, String)>,
    /// What a check-in is answered with.
    pub offer: Option<Offer>,
    /// While this is `Some`, the disk stores no update, and keeps it here.
    pub unstored: Option<Vec<Action>>,
    pub sent: Vec<(Destination, AlarmEvent)>,
    /// Each check-in that was sent: its time, its WAN and its report.
    pub check_ins: Vec<(Moment, String, HealthReport)>,
    /// What each attempt costs on its WAN.
    pub attempt_bytes: u64,
    pub keeps_alarms: bool,
    /// What a beat is answered with, and where it leaves the box. `None` means no answer.
    pub beat_answer: Option<(heartbeat::Answer, IpAddr)>,
    pub beats: Vec<(Moment, heartbeat::Beat)>,
    /// The tag of the offer that a check-in fetches.
    pub fetched: Option<OfferTag>,
    /// The WAN of an attempt whose bytes are yet to be reported.
    unbilled: Option<String>,
    attempt: AttemptId,
}

pub fn config(yaml: &str) -> Config {
    Config::parse(Path::new("test.yaml"), yaml).unwrap()
}

pub fn snapshot(controllers: &[&str], wans: &[&str]) -> Arc<Snapshot> {
    let controller = |address| {
        serde_json::json!({"address": address, "id": "staging@example.net",
            "subnets": ["10.255.0.0/24"], "alarm_url": "http://10.255.0.1/"})
    };
    let snapshot = serde_json::json!({
        "branch": "BRANCH1", "chassis_id": "SN-0042", "id": "branch1@example.net",
        "credential": {"psk": "00"}, "proposals": {},
        "controllers": controllers.iter().map(controller).collect::<Vec<_>>(),
        "wans": wans.iter().map(|wan| serde_json::json!({"interface": wan})).collect::<Vec<_>>(),
    });
    serde_json::from_value(snapshot).unwrap()
}

pub fn prerequisites(controllers: &[&str], wans: &[&str]) -> Prerequisites {
    let snapshots = vec![("BRANCH-POSTSTAGING".parse().unwrap(), snapshot(controllers, wans))];
    Prerequisites { snapshots, ..Prerequisites::default() }
}

pub fn span(text: &str) -> Duration {
    humantime::parse_duration(text).unwrap()
}

impl World {
    pub fn new(yaml: &str) -> Self {
        let mut world = Self::unstarted(yaml);
        world.tell(Event::Prerequisites(prerequisites(&["192.0.2.1"], &[])));
        world
    }

    /// Creates a test world whose supervisor does nothing until its first event.
    pub fn unstarted(yaml: &str) -> Self {
        Self {
            supervisor: Supervisor::new(&config(yaml), State::default(), 1),
            now: Moment(0),
            slow: Vec::new(),
            answers: |_| true,
            charon_hangs: false,
            close_hangs: false,
            delivery: Delivery::Accepted,
            dead_intakes: Vec::new(),
            delivery_hangs: false,
            connections: Vec::new(),
            files: None,
            login: Some(Trial::Shell),
            log: Vec::new(),
            offer: None,
            unstored: None,
            sent: Vec::new(),
            check_ins: Vec::new(),
            attempt_bytes: 0,
            keeps_alarms: false,
            beat_answer: None,
            beats: Vec::new(),
            fetched: Some(OfferTag::of(&1)),
            unbilled: None,
            attempt: AttemptId::default(),
        }
    }

    pub fn clock(&self) -> Now {
        Now { at: self.now, wall: WallTime(self.now.0 as i64) }
    }

    pub fn status(&self) -> Status {
        self.supervisor.status(self.clock())
    }

    pub fn in_maintenance(&self) -> bool {
        self.supervisor.mode() == Mode::Maintenance
    }

    pub fn tell(&mut self, event: Event) {
        let actions = self.supervisor.handle(self.clock(), [event]);
        self.carry_out(actions);
    }

    #[track_caller]
    pub fn order(&mut self, order: Order) {
        let (accepted, actions) = self.supervisor.order(self.clock(), order);
        accepted.unwrap();
        self.carry_out(actions);
    }

    /// The times, in seconds, of the log entries that start with `entry`.
    pub fn times(&self, entry: &str) -> Vec<f64> {
        let entries = self.log.iter().filter(|(_, text)| text.starts_with(entry));
        entries.map(|(at, _)| at.0 as f64 / 1000.).collect()
    }

    pub fn lose_tunnel(&mut self) {
        let lost = TunnelEvent::Down(Step::Tunnel.failed("lost"));
        self.tell(Event::Tunnel(self.attempt, lost));
    }

    /// Ends the login that got no answer.
    pub fn end_login(&mut self, trial: Trial) {
        self.tell(Event::LoginTried(self.attempt, trial));
    }

    pub fn crash(&mut self, service: &str) {
        let failure = Failure::Exited(Exit::Signal(9));
        let failed = ServiceEvent::Failed { failure, need_was_down: false };
        self.tell(Event::Service(service.parse().unwrap(), failed));
    }

    /// Moves the clock on, waking the supervisor only at the deadlines that it names.
    pub fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while let Some(deadline) = self.supervisor.deadline().filter(|at| *at <= end) {
            assert!(deadline > self.now, "the supervisor spins at {deadline:?}");
            self.now = deadline;
            self.tell(Event::Tick);
        }
        self.now = end;
    }

    pub fn carry_out(&mut self, actions: Vec<Action>) {
        let mut pending = VecDeque::from(actions);
        for _ in 0..10_000 {
            let Some(action) = pending.pop_front() else { return };
            let events = self.outcome(action);
            if !events.is_empty() {
                pending.extend(self.supervisor.handle(self.clock(), events));
            }
        }
        panic!("the supervisor never comes to rest");
    }

    fn outcome(&mut self, action: Action) -> Vec<Event> {
        let traffic = if matches!(action, Action::Tunnel(_)) { self.unbilled.take() } else { None };
        let traffic = traffic.map(|wan| Event::Traffic(wan, self.attempt_bytes));
        traffic.into_iter().chain(self.result(action)).collect()
    }

    fn result(&mut self, action: Action) -> Option<Event> {
        let mut log = |text| self.log.push((self.now, text));
        match action {
            Action::Start { service, .. } => {
                log(format!("start {}", service.name));
                let ready = Event::Service(service.name.clone(), ServiceEvent::Ready);
                (!self.slow.contains(&&*service.name)).then_some(ready)
            }
            Action::Stop(name) => {
                log(format!("stop {name}"));
                Some(Event::Service(name, ServiceEvent::Gone))
            }
            Action::Tunnel(Command::Connect(attempt)) => {
                let Attempt { id, route, .. } = *attempt;
                log(format!("connect {route}"));
                self.attempt = id;
                self.unbilled =
                    route.wan.as_ref().map(ToString::to_string).filter(|_| self.attempt_bytes > 0);
                let silence = TunnelEvent::Down(Step::Ike.failed(vsup_model::route::NO_ANSWER));
                let up = (self.answers)(&route).then_some(TunnelEvent::Up(MANAGEMENT_IP));
                (!self.charon_hangs).then(|| Event::Tunnel(id, up.unwrap_or(silence)))
            }
            Action::Tunnel(Command::Disconnect) => {
                log("disconnect".into());
                (!self.close_hangs).then_some(Event::Disconnected)
            }
            Action::Send { to, event } => {
                let id = event.id.clone();
                self.sent.push((to.clone(), *event));
                if self.keeps_alarms {
                    self.tell(Event::AlarmKept(true));
                }
                let mut outcome = self.delivery.clone();
                if let Destination::Controller(key) = &to
                    && self.dead_intakes.contains(&&*key.0)
                {
                    self.tell(Event::Tunnel(self.attempt, TunnelEvent::Heard));
                    outcome = Delivery::Failed("refused".into());
                }
                (!self.delivery_hangs).then_some(Event::Delivered { to, id, outcome })
            }
            Action::ListConnections(_) => Some(Event::Connections(self.connections.clone())),
            Action::TryLogin(id) => {
                log("log in".into());
                self.login.clone().map(|trial| Event::LoginTried(id, trial))
            }
            Action::Change(job) => Some(Event::Change(match job {
                Job::Save(_) => Done::Save(Ok(())),
                Job::Look => Done::Look(self.files),
                Job::Confirm => {
                    log("confirm".into());
                    Done::Confirm(Ok(()))
                }
                Job::Restore => {
                    log("undo".into());
                    Done::Restore(Restoration { is_whole: true, problem: None })
                }
                Job::RunUndo => Done::RunUndo(None),
                Job::Close => Done::Close,
            })),
            Action::CheckIn(id, check_in) => {
                let wan = self.supervisor.tunnel()?.route.wan.as_ref().map(ToString::to_string);
                self.check_ins.push((self.now, wan.unwrap_or_default(), check_in.report));
                let controller = self.supervisor.tunnel()?.route.controller.key().0;
                log(format!("check in at {controller}"));
                let is_alive = !self.dead_intakes.contains(&&*controller);
                let snapshot = self.offer.as_ref().map(|offer| serde_json::json!(offer));
                let answer = is_alive.then_some(Answer {
                    snapshot,
                    fetched: self.fetched,
                    ..Answer::default()
                });
                Some(Event::CheckedIn(id, answer.ok_or("refused".into())))
            }
            Action::Beat(order) => {
                self.beats.push((self.now, order.beat));
                let wan = order.snapshot.wans.first().map(ToString::to_string).unwrap_or_default();
                let is_called = |answer: &heartbeat::Answer| {
                    answer.advice == Some(Advice::WhenDue)
                        && (order.beat.wants_check_in || order.beat.offer != answer.offer)
                };
                let advised = self.beat_answer.map(|(answer, address)| {
                    let advice = if is_called(&answer) { Some(Advice::Now) } else { answer.advice };
                    (heartbeat::Answer { advice, ..answer }, address)
                });
                let heard = advised.map(|(answer, address)| Heard {
                    controller: order.snapshot.controllers.last().unwrap().key(),
                    carrier: Carrier::Udp,
                    origin: Origin { address, gateway: None },
                    every: order.every(&wan, false),
                    answer,
                });
                let heard = heard.ok_or("no answer".into());
                Some(Event::Beaten(Outcome { heard, bytes: vec![(wan, 175)] }.into()))
            }
            Action::StoreSnapshot(update) if self.unstored.is_some() => {
                self.unstored = Some(vec![Action::StoreSnapshot(update)]);
                None
            }
            Action::StoreSnapshot(Update { name, snapshot, .. }) => {
                let snapshots = vec![(name, snapshot)];
                self.tell(Event::Prerequisites(Prerequisites { snapshots, ..Default::default() }));
                Some(Event::SnapshotStored(Ok(())))
            }
            Action::Tunnel(Command::Backoff)
            | Action::EndLoginsExcept(_)
            | Action::CheckFallbacks
            | Action::KitTried(_)
            | Action::LoadJoinKey(_)
            | Action::AskToJoin(..)
            | Action::StoreJoined(_)
            | Action::KeepGuarded(_)
            | Action::Record(_)
            | Action::DrillEnded(_)
            | Action::Exit => None,
        }
    }
}
