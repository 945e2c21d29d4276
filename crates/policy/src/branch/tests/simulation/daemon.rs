//! A simulated daemon. It feeds events to the supervisor and performs its actions, while the test's
//! rules check each step.

use vsup_model::config::Config;
use vsup_model::failure::Health;
use vsup_model::login::Trial;
use vsup_model::status::Status;
use vsup_model::time::{Moment, Now, WallTime};

use super::change::ChangeDisk;
use super::network::Network;
use super::rules::{Rule, Rules, Verdict, require};
use super::runs::Runs;
use super::sabotage::Sabotage;
use super::schedule::{Due, Part, SECOND, Schedule};
use super::state_store::StateStore;
use super::{sabotage, scenario};
use crate::branch::{Action, Event, Order, Prerequisites, State, Supervisor, TunnelEvent};
use crate::rounds::{Attempt, Command};

/// The step limit for one simulation, far more than any seed needs.
const MOST_STEPS: u32 = 50_000;

pub struct Simulation {
    pub schedule: Schedule,
    pub runs: Runs,
    pub network: Network,
    pub state_store: StateStore,
    pub change: ChangeDisk,
    pub rules: Rules,
    pub config: Config,
    /// Whether vsup could read `config`, or an earlier one.
    pub configured: bool,
    pub prerequisites: Prerequisites,
    /// Broken prerequisites that temporarily replace `prerequisites`.
    pub damaged: Option<Prerequisites>,
    pub supervisor: Supervisor,
    /// The supervisor's status as of the last step.
    pub status: Status,
    pub exited: bool,
    pub trace: Option<Vec<String>>,
    /// How far the supervisor's clock is behind true time.
    lag: u64,
    steps: u32,
    sabotage: Option<Sabotage>,
}

impl Simulation {
    pub fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let config = scenario::draw_config(&mut rng);
        let supervisor = Supervisor::new(&config, State::default(), seed);
        Self {
            prerequisites: scenario::draw_prerequisites(&mut rng),
            schedule: Schedule::new(rng),
            runs: Runs::default(),
            network: Network::default(),
            state_store: StateStore::default(),
            change: ChangeDisk::default(),
            rules: Rules::default(),
            config,
            configured: true,
            damaged: None,
            status: supervisor.status(Now { at: Moment(0), wall: WallTime(0) }),
            supervisor,
            exited: false,
            trace: None,
            lag: 0,
            steps: 0,
            sabotage,
        }
    }

    pub fn now(&self) -> Moment {
        Moment(self.schedule.now - self.lag)
    }

    pub fn disk_works(&self) -> bool {
        !self.schedule.is_out(Part::Disk)
    }

    pub fn note(&mut self, line: impl FnOnce() -> String) {
        let seconds = self.now().0 as f64 / 1000.;
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{seconds:9.3} {}", line()));
        }
    }

    /// Starts vsup with the state that an earlier vsup process left during this boot.
    pub fn start(&mut self) -> Verdict {
        self.schedule.cancel(|_| true);
        self.state_store.vsup_ended();
        self.exited = false;
        let config = if self.configured {
            self.config.clone()
        } else {
            Config::without_services(self.config.dirs.clone())
        };
        let stored = serde_json::to_string(&self.state_store.in_run_dir).unwrap();
        let state = serde_json::from_str(&sabotage::stored(self.sabotage, stored)).unwrap();
        self.supervisor = Supervisor::new(&config, state, self.schedule.rng.u64(..));
        for (name, history) in &self.state_store.histories {
            self.supervisor.restore_history(name, history.clone());
        }
        let now = self.now();
        self.rules.vsup_started(now, &config);
        self.rules.changes.vsup_started(now, self.change.record.clone());
        if let Some((change, is_undoing)) =
            sabotage::change(self.sabotage, self.change.record.clone())
        {
            self.supervisor.adopt_change(now, change, is_undoing);
        }
        for (name, ready_since) in self.runs.adopt(&mut self.schedule) {
            // Skip a process whose service is not in the config. The real daemon ends such a
            // process itself.
            if config.services.iter().any(|service| service.name == name) {
                self.supervisor.adopt_service(now, &name, ready_since, None);
                self.rules.services.adopted(now, &name, ready_since);
            } else {
                self.runs.stop_unknown(&mut self.schedule, &name);
            }
        }
        if let Some(attempt) = &mut self.network.attempt {
            attempt.id = self.supervisor.adopt_tunnel(now, attempt.route.clone(), attempt.access);
            self.rules.tunnel.adopted(now, attempt.id, &attempt.route, attempt.access);
            match attempt.address.take() {
                Some(address) => self.schedule.after(20, Due::Tunnel(TunnelEvent::Up(address))),
                None => self.network.lose_tunnel(&mut self.schedule, 20),
            }
            self.network.notice_outages(&mut self.schedule);
        }
        self.schedule.after(10, Due::ProbeReachable);
        let configured = if self.configured {
            Event::Configured(Box::new(config))
        } else {
            Event::Unconfigured("it is empty".into())
        };
        self.tell(vec![configured, self.prerequisites()])
    }

    /// The power goes and comes back, and vsup has not started yet.
    pub fn reboot(&mut self) -> Verdict {
        let cut_at = self.now();
        let reading = self.state_store.reboot();
        self.runs = Runs::default();
        self.network.attempt = None;
        self.schedule.now += 30 * SECOND;
        self.lag = self.schedule.now - reading.0;
        self.rules.rebooted(cut_at, reading)
    }

    pub fn prerequisites(&self) -> Event {
        let mut prerequisites = self.damaged.as_ref().unwrap_or(&self.prerequisites).clone();
        // Consumers come from the config.
        if !self.configured {
            prerequisites.consumers.clear();
        }
        Event::Prerequisites(prerequisites)
    }

    pub fn tell(&mut self, events: Vec<Event>) -> Verdict {
        let actions = self.handle(events);
        self.conclude(actions)
    }

    pub fn order(&mut self, order: Order) -> Verdict {
        self.note(|| format!("<- {order:?}"));
        let allowed = self.rules.apply_order(self.now(), &order);
        let (accepted, actions) =
            self.supervisor.order(self.clock(), sabotage::order(self.sabotage, order));
        require!(accepted.is_ok() == allowed, Rule::Orders, "the answer is {accepted:?}");
        self.conclude(actions)
    }

    /// Runs for up to `limit`, and returns whether `done` became true in that time. The supervisor
    /// wakes only for events and for its own deadline.
    pub fn run_until(&mut self, limit: u64, done: impl Fn(&Self) -> bool) -> Verdict<bool> {
        let end = self.schedule.now + limit;
        while !done(self) {
            let true_time = |moment: Moment| moment.0 + self.lag;
            let deadline = sabotage::deadline(self.sabotage, self.supervisor.deadline());
            let deadline = deadline.map(true_time);
            let checkpoint = self.state_store.checkpoint_at.map(true_time);
            let next = [deadline, checkpoint, self.schedule.next_at()].into_iter().flatten().min();
            let next = next.unwrap_or(u64::MAX).max(self.schedule.now);
            if next.min(end) > self.schedule.now && self.schedule.one_in(6) {
                self.schedule.now = next.min(end) - 1;
                self.tick_early()?;
            }
            if next > end {
                self.schedule.now = end;
                return Ok(false);
            }
            self.schedule.now = next;
            let mut events = Vec::new();
            while let Some(due) = self.schedule.pop_due() {
                events.extend(self.happen(due));
            }
            if deadline.is_some_and(|at| at <= next) {
                events.push(Event::Tick);
            }
            if events.is_empty() { self.keep() } else { self.tell(events)? }
        }
        Ok(true)
    }

    pub fn keep(&mut self) {
        let now = self.now();
        let disk_works = self.disk_works();
        self.state_store.keep(&self.supervisor, now, disk_works);
        if disk_works {
            self.rules.all_is_stored();
        }
    }

    fn clock(&self) -> Now {
        Now { at: self.now(), wall: WallTime(self.schedule.now as i64) }
    }

    fn handle(&mut self, mut events: Vec<Event>) -> Vec<Action> {
        for event in &mut events {
            self.note(|| format!("<- {}", describe_event(event)));
            self.rules.hear(self.now(), event);
            sabotage::event(self.sabotage, event);
        }
        self.supervisor.handle(self.clock(), events)
    }

    fn tick_early(&mut self) -> Verdict {
        let deadline = self.supervisor.deadline();
        let before = self.status.window.restarts;
        let actions = self.supervisor.handle(self.clock(), [Event::Tick]);
        if let Some(action) = actions.first() {
            let action = describe_action(action);
            require!(false, Rule::NoMissedDeadline, "a tick before {deadline:?} gave {action}");
        }
        let after = self.supervisor.deadline();
        let sooner = after.is_some_and(|after| deadline.is_none_or(|at| after < at));
        require!(!sooner, Rule::NoMissedDeadline, "{deadline:?} became {after:?}");
        self.conclude(actions)?;
        let slid = self.status.window.restarts != before;
        require!(!slid, Rule::NoMissedDeadline, "a tick before {deadline:?} slid the window");
        Ok(())
    }

    fn conclude(&mut self, mut actions: Vec<Action>) -> Verdict {
        let now = self.now();
        self.rules.advance(now);
        sabotage::actions(self.sabotage, &mut actions, &mut self.schedule);
        for action in actions {
            self.note(|| format!("     {}", describe_action(&action)));
            self.rules.see(now, &action)?;
            self.perform(action);
        }
        self.status = self.supervisor.status(self.clock());
        sabotage::status(self.sabotage, &mut self.status);
        self.rules.review(now, &self.status)?;
        self.keep();
        self.steps += 1;
        let deadline = self.supervisor.deadline();
        require!(deadline.is_none_or(|at| at > now), Rule::NoSpinning, "it waits for {deadline:?}");
        require!(self.steps < MOST_STEPS, Rule::NoSpinning, "it never comes to rest");
        Ok(())
    }

    fn happen(&mut self, due: Due) -> Option<Event> {
        let now = self.now();
        match due {
            Due::Service(name, event) => {
                self.runs.happen(&mut self.schedule, now, &name, &event);
                Some(Event::Service(name, event))
            }
            Due::Tunnel(event) => self.network.happen(&mut self.schedule, event),
            // Most probes only repeat what is known, and are skipped.
            Due::ProbeReachable => {
                if !self.configured || self.config.maintenance.reachable.is_none() {
                    return None;
                }
                let Some(left) = self.schedule.outage(&Part::Reachable) else {
                    return Some(Event::Reachable(Health::Good));
                };
                let skipped = if self.schedule.one_in(2) { 0 } else { left / 2 };
                self.schedule.cancel(|due| matches!(due, Due::ProbeReachable));
                self.schedule.after(10 * SECOND + skipped, Due::ProbeReachable);
                Some(Event::Reachable(Health::Miss("refused".into())))
            }
            Due::Change(job) => Some(self.change.finish(&mut self.schedule, job)),
            Due::Plain(event) => Some(event),
        }
    }

    fn perform(&mut self, action: Action) {
        let schedule = &mut self.schedule;
        match action {
            Action::Start { service, .. } => self.runs.start(schedule, &service.name),
            Action::Stop(name) => self.runs.stop(schedule, &name),
            Action::Tunnel(Command::Connect(attempt)) => self.network.connect(schedule, *attempt),
            Action::Tunnel(Command::Backoff) => self.network.end_attempt(schedule),
            Action::Tunnel(Command::Disconnect) => self.network.disconnect(schedule),
            Action::Send { to, event } => {
                if self.network.send(schedule, &to, &event.id) {
                    self.rules.alarms.received(&to, &event);
                }
            }
            Action::ListConnections(_) => {
                let open = Vec::from_iter(schedule.is_out(Part::Login).then_some(1));
                schedule.after(2, Due::Plain(Event::Connections(open)));
            }
            Action::TryLogin(id) => {
                schedule.after(40, Due::Plain(Event::LoginTried(id, Trial::Shell)))
            }
            Action::CheckIn(..)
            | Action::Beat(_)
            | Action::StoreSnapshot(_)
            | Action::EndLoginsExcept(_)
            | Action::KitTried(_)
            | Action::LoadJoinKey(_)
            | Action::AskToJoin(..)
            | Action::StoreJoined(_) => {
                panic!("no snapshot has check_in or is for joining, and no kit is drafted")
            }
            Action::Change(job) => self.change.start(schedule, job),
            Action::Exit => self.exited = true,
            Action::KeepGuarded(_)
            | Action::CheckFallbacks
            | Action::Record(_)
            | Action::DrillEnded(_) => {}
        }
    }
}

fn describe_event(event: &Event) -> String {
    match event {
        Event::Configured(config) => {
            let services = config.services.iter().map(|service| {
                let critical = service.critical;
                let owns_wan = service.owns_wan;
                format!(
                    "{} (critical {critical}, owns_wan {owns_wan}, {:?})",
                    service.name, service.needs
                )
            });
            format!("Configured {:?} {:?}", services.collect::<Vec<_>>(), config.maintenance)
        }
        Event::Prerequisites(Prerequisites { snapshots, missing, consumers, .. }) => {
            let snapshots = snapshots.iter().map(|(_, snapshot)| {
                let controllers: Vec<_> =
                    snapshot.controllers.iter().map(|controller| controller.key().0).collect();
                (controllers, snapshot.wans.len())
            });
            let consumers: Vec<_> = consumers.iter().map(|consumer| &consumer.label).collect();
            format!("Prerequisites {:?} {consumers:?} {missing:?}", snapshots.collect::<Vec<_>>())
        }
        Event::Tunnel(id, TunnelEvent::Overtaken(route, _)) => format!("{id:?} moves to {route}"),
        other => format!("{other:?}"),
    }
}

fn describe_action(action: &Action) -> String {
    match action {
        Action::Start { service, .. } => format!("Start {}", service.name),
        Action::Tunnel(Command::Connect(attempt)) => {
            let Attempt { id, route, access, rivals, .. } = &**attempt;
            format!("Connect {} {}, {:?}, {} rivals", id.0, route, access, rivals.len())
        }
        Action::Send { to, event } => {
            format!("Send {to:?} {} {} {} {}", event.seq, event.branch, event.alarm, event.state)
        }
        Action::Record(entry) => format!("# {}", entry.text),
        other => format!("{other:?}"),
    }
}
