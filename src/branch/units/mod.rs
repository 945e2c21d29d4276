//! The services that systemd runs: reports what happens to them, and asks for their starts and
//! stops. One task talks to systemd, and nothing waits for it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_local};

use super::{Daemon, Shared, runner};
use crate::branch::policy::{Event, ServiceEvent};
use crate::config::service::Service;
use crate::model::failure::Failure;
use crate::model::name::ServiceName;
use crate::model::unit::{UnitName, UnitState};
use crate::probe::Prober;
use crate::process::Launch;
use crate::sys::clock;
use crate::systemd::bus::{Bus, Refused, Signal};
use crate::systemd::tracker::{Change, Job, Tracker};

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

enum Request {
    /// The units to watch from now on, and those that an operator wants to stay stopped.
    Watch(Vec<Arc<Service>>, HashSet<ServiceName>),
    Job(ServiceName, Job),
}

/// Ends its task when dropped.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct Units {
    shared: Rc<Shared>,
    /// None until the config names a unit.
    watcher: Option<(mpsc::UnboundedSender<Request>, Task)>,
    /// The guards that run before a start.
    guarding: HashMap<ServiceName, Task>,
}

impl Daemon {
    pub(super) fn watch_units(&mut self) {
        let units = self.config.services.iter().filter(|it| it.unit().is_some());
        self.units.watch(units.cloned().collect(), self.stopped_by_operator());
    }

    /// Starts again the units that vsup had stopped for reasons of its own.
    pub(super) async fn release_units(&mut self, limit: Duration) {
        self.units.watch(Vec::new(), self.stopped_by_operator());
        if let Some((requests, mut task)) = self.units.watcher.take() {
            drop(requests);
            let _ = tokio::time::timeout(limit, &mut task.0).await;
        }
    }

    fn stopped_by_operator(&self) -> HashSet<ServiceName> {
        let histories = self.supervisor.histories().into_iter();
        histories.filter(|(_, it)| it.stopped_by_operator).map(|(name, _)| name).collect()
    }
}

impl Units {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, watcher: None, guarding: HashMap::new() }
    }

    pub fn start(&mut self, service: Arc<Service>) {
        let Some((requests, _)) = &self.watcher else { return };
        let (shared, requests) = (self.shared.clone(), requests.clone());
        let name = service.name.clone();
        let guarding = spawn_local(async move {
            runner::repair_guarded(&shared, &service, &Launch::default()).await;
            let _ = requests.send(Request::Job(service.name.clone(), Job::Start));
        });
        self.guarding.insert(name, Task(guarding));
    }

    pub fn stop(&mut self, name: ServiceName) {
        self.guarding.remove(&name);
        self.ask(Request::Job(name, Job::Stop));
    }

    fn watch(&mut self, services: Vec<Arc<Service>>, stopped: HashSet<ServiceName>) {
        if self.watcher.is_none() && !services.is_empty() {
            let (requests, inbox) = mpsc::unbounded_channel();
            let watcher = Watcher {
                shared: self.shared.clone(),
                inbox,
                units: BTreeMap::new(),
                released: Vec::new(),
            };
            self.watcher = Some((requests, Task(spawn_local(watcher.run()))));
        }
        self.guarding.retain(|name, _| services.iter().any(|it| it.name == *name));
        self.ask(Request::Watch(services, stopped));
    }

    fn ask(&self, request: Request) {
        if let Some((requests, _)) = &self.watcher {
            let _ = requests.send(request);
        }
    }
}

struct Watched {
    service: Arc<Service>,
    unit: UnitName,
    /// Known once this connection has read the unit.
    path: Option<String>,
    tracker: Tracker,
    /// Kept until systemd has answered.
    wanted: Option<Job>,
    stopped_by_vsup: bool,
    is_active: bool,
    probing: Option<Task>,
}

struct Watcher {
    shared: Rc<Shared>,
    inbox: mpsc::UnboundedReceiver<Request>,
    units: BTreeMap<ServiceName, Watched>,
    /// No longer watched, and still to be started again.
    released: Vec<UnitName>,
}

impl Watcher {
    async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            while let Ok(request) = self.inbox.try_recv() {
                self.take(request);
            }
            if self.is_idle() {
                self.shared.warn("systemd", None);
                let Some(request) = self.inbox.recv().await else { return };
                self.take(request);
                continue;
            }
            let served = async { self.serve(Bus::connect().await?, &mut pause).await };
            if let Err(error) = served.await {
                let warning = format!("cannot follow the units, since systemd is away: {error:#}");
                self.shared.warn("systemd", Some(warning));
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
            for watched in self.units.values_mut() {
                watched.path = None;
                watched.tracker.lose_signals();
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.units.is_empty() && self.released.is_empty()
    }

    /// Returns when there is nothing left to watch.
    async fn serve(&mut self, mut bus: Bus, pause: &mut Duration) -> Result<()> {
        loop {
            while let Some(unit) = self.released.last() {
                refusal(bus.start(unit).await)?;
                self.released.pop();
            }
            let due = self.units.iter().filter(|(_, it)| it.path.is_none() || it.wanted.is_some());
            for name in due.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                self.attend(&mut bus, &name).await?;
            }
            *pause = SHORTEST_PAUSE;
            self.shared.warn("systemd", None);
            if self.is_idle() {
                return Ok(());
            }
            tokio::select! {
                Some(request) = self.inbox.recv() => self.take(request),
                signal = bus.next_signal() => self.hear(&signal?).await?,
            }
        }
    }

    fn take(&mut self, request: Request) {
        let (services, stopped) = match request {
            Request::Job(name, job) => {
                return self.units.get_mut(&name).map_or((), |it| it.wanted = Some(job));
            }
            Request::Watch(services, stopped) => (services, stopped),
        };
        let mut old = std::mem::take(&mut self.units);
        for service in services {
            let Some(unit) = service.unit().cloned() else { continue };
            let name = service.name.clone();
            let known = old.extract_if(&name..=&name, |_, it| it.unit == unit).next();
            let mut watched = known.map(|(_, it)| it).unwrap_or_else(|| Watched {
                service: service.clone(),
                unit,
                path: None,
                tracker: Tracker::default(),
                wanted: None,
                stopped_by_vsup: false,
                is_active: false,
                probing: None,
            });
            if std::mem::replace(&mut watched.service, service).health() != watched.service.health()
            {
                watched.probe(&self.shared);
            }
            self.units.insert(name, watched);
        }
        let left =
            old.into_iter().filter(|(name, it)| it.stopped_by_vsup && !stopped.contains(name));
        self.released.extend(left.map(|(_, it)| it.unit));
    }

    /// Reads the unit afresh, and queues the job that is wanted for it.
    async fn attend(&mut self, bus: &mut Bus, name: &ServiceName) -> Result<()> {
        self.read(bus, name, None).await?;
        let Some(watched) = self.units.get_mut(name) else { return Ok(()) };
        let Some(job) = watched.wanted else { return Ok(()) };
        let refused = match job {
            // systemd restarts it, or someone else was quicker.
            Job::Start if !watched.tracker.is_down() => {
                watched.wanted = None;
                watched.tracker.tell_again();
                watched.judge(&self.shared).await;
                return Ok(());
            }
            Job::Start => refusal(bus.start(&watched.unit).await)?,
            Job::Stop => {
                watched.stopped_by_vsup = true;
                refusal(bus.stop(&watched.unit).await)?
            }
        };
        watched.wanted = None;
        match (job, refused) {
            (Job::Start, Some(Refused(why))) => {
                watched.fail(&self.shared, Failure::Spawn(why)).await;
                watched.tracker.tell_again();
                self.read(bus, name, None).await
            }
            (Job::Start, None) | (Job::Stop, _) => self.read(bus, name, Some(job)).await,
        }
    }

    /// `queued` is the job that systemd has just accepted.
    async fn read(&mut self, bus: &mut Bus, name: &ServiceName, queued: Option<Job>) -> Result<()> {
        if let Some(job) = queued {
            self.catch_up(bus).await?;
            if let Some(watched) = self.units.get_mut(name) {
                watched.tracker.queued(job);
            }
        }
        let Some(watched) = self.units.get(name) else { return Ok(()) };
        let path = match &watched.path {
            Some(path) => path.clone(),
            None => bus.load(&watched.unit).await?,
        };
        let update = bus.properties(&path).await?;
        self.catch_up(bus).await?;
        if let Some(watched) = self.units.get_mut(name) {
            watched.path = Some(path);
            watched.tracker.update(update);
            watched.judge(&self.shared).await;
        }
        Ok(())
    }

    async fn catch_up(&mut self, bus: &mut Bus) -> Result<()> {
        while let Some(signal) = bus.earlier.pop_front() {
            self.hear(&signal).await?;
        }
        Ok(())
    }

    async fn hear(&mut self, signal: &Signal) -> Result<()> {
        let path = Some(signal.path());
        for watched in self.units.values_mut().filter(|it| it.path.as_deref() == path) {
            let (update, is_whole) = signal.update()?;
            watched.tracker.update(update);
            if is_whole {
                watched.judge(&self.shared).await;
            }
        }
        Ok(())
    }
}

impl Watched {
    async fn judge(&mut self, shared: &Rc<Shared>) {
        for change in self.tracker.judge(clock::monotonic()) {
            let report = match change {
                Change::State(report) => report,
                Change::Failed(failure) => {
                    self.fail(shared, failure).await;
                    continue;
                }
            };
            self.stopped_by_vsup &= report.state != UnitState::Activating;
            let is_active = matches!(report.state, UnitState::Active { .. });
            if std::mem::replace(&mut self.is_active, is_active) != is_active {
                self.probe(shared);
            }
            shared
                .tell(Event::Service(self.service.name.clone(), ServiceEvent::Unit(report)))
                .await;
        }
    }

    async fn fail(&self, shared: &Shared, failure: Failure) {
        let failed = ServiceEvent::Failed { failure, need_was_down: false };
        shared.tell(Event::Service(self.service.name.clone(), failed)).await;
    }

    /// Starts the health check over, if the unit is active.
    fn probe(&mut self, shared: &Rc<Shared>) {
        let (shared, name) = (shared.clone(), self.service.name.clone());
        self.probing = self.service.health().filter(|_| self.is_active).cloned().map(|check| {
            Task(spawn_local(async move {
                let prober = Prober { reaper: &shared.reaper, launch: &Launch::default() };
                let probed = |health| Event::Service(name.clone(), ServiceEvent::Probed(health));
                // An active unit may not be listening yet.
                tokio::time::sleep(check.every).await;
                prober.repeat(&check, async |health| shared.tell(probed(health)).await).await;
            }))
        });
    }
}

/// Tells a refusal from a lost connection.
fn refusal(outcome: Result<()>) -> Result<Option<Refused>> {
    outcome.err().map(anyhow::Error::downcast).transpose()
}
