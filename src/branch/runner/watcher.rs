//! Tracks a running service's readiness, runs its start hooks, and checks its health.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::UnixCredentials;
use tokio::sync::Notify;
use vsup_host::process::{Child, Identity, Launch, Tree};
use vsup_host::sys::clock;
use vsup_model::config::command::Command;
use vsup_model::config::probe::{Probe, Ready};
use vsup_model::config::service;
use vsup_model::config::service::{Kind, Service};
use vsup_model::failure::{Failure, Health};
use vsup_policy::branch::{Event, ServiceEvent};

use super::record::Stage;
use super::{Ending, Run, record};
use crate::branch::Shared;
use crate::probe::Prober;

pub struct Watcher {
    pub shared: Rc<Shared>,
    service: Arc<Service>,
    pub spec: Arc<service::Run>,
    pub tree: Tree,
    /// The pid of the main process, which the daemon can change with `MAINPID=`.
    pub main: Cell<Option<i32>>,
    /// Notified when the daemon sends `READY=1` through sd_notify.
    pub answered: Notify,
    launch: Option<Rc<Launch>>,
}

impl Watcher {
    pub fn new(run: &Run) -> Self {
        Self {
            shared: run.shared.clone(),
            service: run.service.clone(),
            spec: run.spec.clone(),
            tree: run.tree.clone(),
            main: run.main.as_ref().map(Child::pid).into(),
            answered: Notify::new(),
            launch: run.launch.clone(),
        }
    }

    /// Returns the settings, such as the user and environment, with which to run the service's
    /// hooks and exec probes. `None` if those settings could not be prepared, in which case these
    /// commands cannot run.
    pub fn launch(&self) -> Option<Launch> {
        let mut launch = self.launch.as_deref()?.clone();
        if let Some(main) = self.main.get() {
            launch.set("MAINPID", &main.to_string());
        }
        Some(launch)
    }

    pub fn trusts(&self, sender: UnixCredentials) -> bool {
        let own = [
            Some(0),
            Some(nix::unistd::geteuid().as_raw()),
            self.launch.as_deref().and_then(Launch::uid),
        ];
        own.contains(&Some(sender.uid())) || self.tree.members().contains(&sender.pid())
    }

    pub fn record(&self, stage: Stage) {
        let main = self.main.get().and_then(Identity::of);
        record::write(&self.shared, &self.service.name, &self.tree, main, stage);
    }

    pub async fn watch(&self, stage: &Cell<Option<Stage>>) -> Result<Infallible, Ending> {
        let run = &self.spec;
        let starting = matches!(stage.get(), Some(Stage::Starting));
        let unfinished = !matches!(stage.get(), Some(Stage::Ready { .. }));
        let advance = |next: Stage| {
            stage.set(Some(next));
            self.record(next);
        };
        if starting {
            Box::pin(self.await_answer()).await;
            if run.post_start.is_some() {
                advance(Stage::Answered);
            }
        }
        if unfinished {
            Box::pin(self.hook("post_start", &run.post_start)).await?;
            advance(Stage::Ready { since_boot: clock::since_boot() });
        }
        self.report(ServiceEvent::Ready).await;
        Box::pin(self.check_health()).await;
        std::future::pending().await
    }

    async fn await_answer(&self) {
        let (probe, every, timeout) = match &self.spec.kind {
            Kind::Daemon { ready: Some(Ready::Probe { probe, every, timeout }), .. } => {
                (probe, every, timeout)
            }
            Kind::Daemon { ready: Some(Ready::Notify), .. } => {
                return self.answered.notified().await;
            }
            Kind::Daemon { ready: None, .. } | Kind::Oneshot => return,
        };
        let launch = self.launch().unwrap_or_default();
        let prober = Prober { reaper: &self.shared.reaper, launch: &launch };
        let mut pause = Duration::from_millis(10);
        let mut told = Health::Good;
        // This loop needs no limit, because the policy stops the run after `start_timeout`.
        loop {
            match prober.probe(probe, *timeout).await {
                Health::Good => return,
                health if health == told => {}
                health => {
                    told = health.clone();
                    self.report(ServiceEvent::Probed(health)).await;
                }
            }
            tokio::time::sleep(every.unwrap_or(pause)).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    async fn check_health(&self) {
        let Some(check) = self.spec.health() else { return };
        let needs_launch = matches!(check.probe, Probe::Exec(_));
        if needs_launch && self.launch.is_none() {
            return;
        }
        let launch = self.launch().unwrap_or_default();
        let prober = Prober { reaper: &self.shared.reaper, launch: &launch };
        // Wait before the first probe, because a daemon with no `ready` probe may not be listening
        // yet.
        tokio::time::sleep(check.every).await;
        prober.repeat(check, async |health| self.report(ServiceEvent::Probed(health)).await).await;
    }

    /// Runs a `pre_start` or `post_start` command. Its time limit here is only a fallback: the
    /// policy applies `start_timeout` to the whole start, and that runs out first unless the daemon
    /// extends it.
    pub async fn hook(&self, hook: &'static str, command: &Option<Command>) -> Result<(), Ending> {
        let Some(command) = command else { return Ok(()) };
        let Some(launch) = self.launch() else { return Ok(()) };
        let limit = self.service.start_timeout + Duration::from_secs(1);
        let ran = launch.succeed(&self.shared.reaper, command, limit).await;
        ran.map_err(|error| Ending::Failed(Failure::Hook { hook, cause: format!("{error:#}") }))
    }

    pub async fn report(&self, event: ServiceEvent) {
        self.shared.tell(Event::Service(self.service.name.clone(), event)).await;
    }
}
