//! Reports the state of systemd-managed services to the policy, and asks systemd to start and stop
//! them. One background task talks to systemd, so the event loop never waits for systemd.

mod watched;
mod watcher;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_local};
use vsup_host::process::Launch;
use vsup_model::config::service::Service;
use vsup_model::name::ServiceName;
use watcher::Watcher;

use super::{Daemon, Shared, runner};

#[derive(Clone, Copy)]
enum Order {
    /// Start the unit. `is_ordered` is true if an operator requested the start.
    Start {
        is_ordered: bool,
    },
    Stop,
}

enum Request {
    /// Replaces the list of services whose units are watched. The set names the services that an
    /// operator has stopped, which vsup must not start again when it stops watching them.
    Watch(Vec<Arc<Service>>, HashSet<ServiceName>),
    Order(ServiceName, Order),
}

/// A task handle that aborts the task when dropped.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct Units {
    shared: Rc<Shared>,
    /// The task that talks to systemd, and its request channel. `None` until the config names a
    /// unit.
    watcher: Option<(mpsc::UnboundedSender<Request>, Task)>,
    /// The tasks that check a unit's guarded files before the unit is started.
    guarding: HashMap<ServiceName, Task>,
}

impl Daemon {
    pub(super) fn watch_units(&mut self) {
        let units = self.config.services.iter().filter(|service| service.unit().is_some());
        self.units.watch(units.cloned().collect(), self.stopped_by_operator());
    }

    /// Stops watching all units, and restarts those that vsup stopped without an operator's
    /// request.
    pub(super) async fn release_units(&mut self, limit: Duration) {
        self.units.watch(Vec::new(), self.stopped_by_operator());
        if let Some((requests, mut task)) = self.units.watcher.take() {
            drop(requests);
            let _ = tokio::time::timeout(limit, &mut task.0).await;
        }
    }

    fn stopped_by_operator(&self) -> HashSet<ServiceName> {
        let histories = self.supervisor.histories().into_iter();
        histories.filter(|(_, history)| history.stopped_by_operator).map(|(name, _)| name).collect()
    }
}

impl Units {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, watcher: None, guarding: HashMap::new() }
    }

    pub fn start(&mut self, service: Arc<Service>, is_ordered: bool) {
        let Some((requests, _)) = &self.watcher else { return };
        let shared = self.shared.clone();
        let requests = requests.clone();
        let name = service.name.clone();
        let guarding = spawn_local(async move {
            runner::repair_guarded(&shared, &service, &Launch::default()).await;
            let _ =
                requests.send(Request::Order(service.name.clone(), Order::Start { is_ordered }));
        });
        self.guarding.insert(name, Task(guarding));
    }

    pub fn stop(&mut self, name: ServiceName) {
        self.guarding.remove(&name);
        self.ask(Request::Order(name, Order::Stop));
    }

    fn watch(&mut self, services: Vec<Arc<Service>>, stopped: HashSet<ServiceName>) {
        if self.watcher.is_none() && !services.is_empty() {
            let (requests, inbox) = mpsc::unbounded_channel();
            let watcher = Watcher::new(self.shared.clone(), inbox);
            self.watcher = Some((requests, Task(spawn_local(watcher.run()))));
        }
        self.guarding.retain(|name, _| services.iter().any(|service| service.name == *name));
        self.ask(Request::Watch(services, stopped));
    }

    fn ask(&self, request: Request) {
        if let Some((requests, _)) = &self.watcher {
            let _ = requests.send(request);
        }
    }
}
