//! Follows a run beside its main process: readiness, hooks and health.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::UnixCredentials;

use super::record::{self, Stage};
use super::{Ending, Run};
use crate::branch::Shared;
use crate::branch::policy::{Event, ServiceEvent};
use crate::config::command::Command;
use crate::config::probe::{Probe, Ready};
use crate::config::service::{Kind, Service};
use crate::model::failure::{Failure, Health};
use crate::probe::Prober;
use crate::process::notify::Listener;
use crate::process::{Child, Identity, Launch, Tree};
use crate::sys::clock;

pub struct Watcher {
    shared: Rc<Shared>,
    service: Arc<Service>,
    tree: Tree,
    main: Option<i32>,
    /// `None` if it could not be resolved. Hooks and exec probes then cannot run.
    pub launch: Option<Launch>,
}

impl Watcher {
    pub fn new(run: &Run) -> Self {
        let (mut launch, main) = (run.launch.clone(), run.main.as_ref().map(Child::pid));
        if let (Some(launch), Some(main)) = (&mut launch, main) {
            launch.set("MAINPID", &main.to_string());
        }
        Self {
            shared: run.shared.clone(),
            service: run.service.clone(),
            tree: run.tree.clone(),
            main,
            launch,
        }
    }

    pub async fn watch(
        &self,
        stage: &mut Option<Stage>,
        notify: Option<Listener>,
    ) -> Result<Infallible, Ending> {
        let run = &self.service.run;
        let starting = matches!(*stage, Some(Stage::Starting));
        let unfinished = !matches!(*stage, Some(Stage::Ready { .. }));
        let mut advance = |next: Stage| {
            *stage = Some(next);
            let main = self.main.and_then(Identity::of);
            record::write(&self.shared, &self.service.name, &self.tree, main, next);
        };
        if starting {
            Box::pin(self.await_answer(notify.as_ref())).await;
            if run.post_start.is_some() {
                advance(Stage::Answered);
            }
        }
        if unfinished {
            Box::pin(self.hook("post_start", &run.post_start)).await?;
            advance(Stage::Ready { since_boot: clock::since_boot() });
        }
        self.report(ServiceEvent::Ready).await;
        let draining = async {
            if let Some(notify) = &notify {
                Box::pin(notify.drain()).await;
            }
        };
        tokio::join!(draining, Box::pin(self.check_health()));
        std::future::pending().await
    }

    async fn await_answer(&self, notify: Option<&Listener>) {
        if let Some(notify) = notify {
            let own = [
                Some(0),
                Some(nix::unistd::geteuid().as_raw()),
                self.launch.as_ref().and_then(Launch::uid),
            ];
            let trusted = |sender: UnixCredentials| {
                own.contains(&Some(sender.uid())) || self.tree.members().contains(&sender.pid())
            };
            return notify.ready(trusted).await;
        }
        let Kind::Daemon { ready: Some(Ready::Probe { probe, every, timeout }), .. } =
            &self.service.run.kind
        else {
            return;
        };
        let launch = self.launch.clone().unwrap_or_default();
        let prober = Prober { reaper: &self.shared.reaper, launch: &launch };
        let mut pause = Duration::from_millis(10);
        // The policy's start_timeout ends this.
        while prober.probe(probe, *timeout).await != Health::Good {
            tokio::time::sleep(every.unwrap_or(pause)).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    async fn check_health(&self) {
        let Some(check) = self.service.run.health() else { return };
        let needs_launch = matches!(check.probe, Probe::Exec(_));
        if needs_launch && self.launch.is_none() {
            return;
        }
        let launch = self.launch.clone().unwrap_or_default();
        let prober = Prober { reaper: &self.shared.reaper, launch: &launch };
        // A daemon with no `ready` may not be listening yet.
        tokio::time::sleep(check.every).await;
        prober.repeat(check, async |health| self.report(ServiceEvent::Probed(health)).await).await;
    }

    /// The policy's start_timeout covers the start as a whole, and comes first.
    pub async fn hook(&self, hook: &'static str, command: &Option<Command>) -> Result<(), Ending> {
        let (Some(command), Some(launch)) = (command, &self.launch) else { return Ok(()) };
        let limit = self.service.start_timeout + Duration::from_secs(1);
        let ran = launch.succeed(&self.shared.reaper, command, limit).await;
        ran.map_err(|error| Ending::Failed(Failure::Hook { hook, cause: format!("{error:#}") }))
    }

    async fn report(&self, event: ServiceEvent) {
        self.shared.tell(Event::Service(self.service.name.clone(), event)).await;
    }
}
