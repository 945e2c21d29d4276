//! One run of one service, from its guards to its last process. The policy decides when a run
//! starts and stops; this reports what happens in between.

mod guard;
mod record;
mod stop;
mod watcher;

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::Shared;
use crate::branch::policy::{Event, ServiceEvent};
use crate::config::service::{Kind, Service};
use crate::logging::output;
use crate::model::failure::{Exit, Failure};
use crate::process::notify::Listener;
use crate::process::{Child, Launch, Tree};
use crate::store::off_loop;
use crate::sys::clock;
pub use guard::keep_guarded;
pub use record::adopt_all;
use record::{Adopted, Stage};
use watcher::Watcher;

/// Dropping the sender stops the run.
pub fn start(
    shared: Rc<Shared>,
    service: Arc<Service>,
    adopted: Option<Adopted>,
) -> oneshot::Sender<()> {
    let (stop, stopped) = oneshot::channel();
    let (tree, main, stage) = match adopted {
        Some(Adopted { tree, main, stage }) => (tree, main, Some(stage)),
        None => (Tree::new(shared.cgroups.as_ref(), &shared.dirs.run, &service.name), None, None),
    };
    let mut run = Run { shared, service, tree, main, stage, launch: None };
    tokio::task::spawn_local(async move {
        let ending = tokio::select! {
            biased;
            _ = stopped => Ending::Stopped,
            Err(ending) = run.live() => ending,
        };
        if let Ending::Failed(failure) = &ending {
            if let Some(fifo) = run.launch.as_ref().and_then(|launch| launch.output.as_ref()) {
                output::await_read(fifo).await;
            }
            run.report(ServiceEvent::Failed { failure: failure.clone(), need_was_down: false })
                .await;
        }
        Box::pin(run.shut_down(&ending)).await;
        run.report(ServiceEvent::Gone).await;
    });
    stop
}

struct Run {
    shared: Rc<Shared>,
    service: Arc<Service>,
    tree: Tree,
    main: Option<Child>,
    /// How far the run has got, as last recorded.
    stage: Option<Stage>,
    launch: Option<Launch>,
}

enum Ending {
    Stopped,
    Failed(Failure),
    /// It ended while vsup was down, so it restarts and no failure is counted.
    Unseen,
}

impl Run {
    async fn live(&mut self) -> Result<Infallible, Ending> {
        let service = self.service.clone();
        let adopted = self.stage.is_some();
        match self.prepare().await {
            // A file may have gone since the start. That is no reason to kill an adopted service.
            Err(error) if adopted => tracing::warn!("{}: {error:#}", service.name),
            prepared => prepared.map_err(spawn_failed)?,
        }
        let notify = service.run.notifies().then(|| self.listen()).transpose()?;
        match (self.stage, &self.main) {
            (None, _) => self.begin().await?,
            (Some(Stage::Stopping), _) => return Err(Ending::Stopped),
            (Some(Stage::Ready { .. } | Stage::Answered), None)
                if service.run.kind == Kind::Oneshot => {}
            (Some(_), None) => return Err(Ending::Unseen),
            (Some(_), Some(main)) => self.report(ServiceEvent::Spawned(main.pid())).await,
        }
        if let (Kind::Oneshot, Some(main)) = (&service.run.kind, &mut self.main) {
            match main.wait().await {
                Exit::Code(0) => self.main = None,
                Exit::Unknown => return Err(Ending::Unseen),
                exit => return Err(Ending::Failed(Failure::Exited(exit))),
            }
        }
        let ended = async |main: &mut Option<Child>| match main {
            Some(main) => main.wait().await,
            None => std::future::pending().await,
        };
        let watcher = Watcher::new(self);
        let (main, stage) = (&mut self.main, &mut self.stage);
        tokio::select! {
            biased;
            exit = ended(main) => Err(Ending::Failed(Failure::Exited(exit))),
            failed = watcher.watch(stage, notify) => failed,
        }
    }

    async fn prepare(&mut self) -> anyhow::Result<()> {
        let (shared, service) = (self.shared.clone(), self.service.clone());
        let output = shared.output.for_service(&service.name);
        let limits = &service.run.context.limits.per_tree;
        let limited = match (&shared.cgroups, &self.tree) {
            (Some(cgroups), Tree::Cgroup(_)) => cgroups.limit(&service.name, limits),
            _ if limits.is_empty() => Ok(()),
            _ => Err(anyhow::anyhow!("there is no cgroup2 hierarchy that vsup may write to")),
        };
        let unlimited =
            |error| format!("{} runs without its cgroup limits: {error:#}", service.name);
        shared.warn(&format!("limits {}", service.name), limited.err().map(unlimited));

        let mut launch = if Launch::reads_files(&service.run.context) {
            off_loop(move || Launch::prepare(&service.run.context)).await?
        } else {
            Launch::prepare(&service.run.context)?
        };
        (launch.tree, launch.output) = (Some(self.tree.clone()), output);
        self.launch = Some(launch);
        Ok(())
    }

    fn listen(&mut self) -> Result<Listener, Ending> {
        let path = self.shared.dirs.run.join("notify").join(&*self.service.name);
        if let Some(launch) = &mut self.launch {
            launch.set("NOTIFY_SOCKET", &path.to_string_lossy());
        }
        Listener::bind(&path).map_err(spawn_failed)
    }

    async fn begin(&mut self) -> Result<(), Ending> {
        let (shared, service) = (self.shared.clone(), self.service.clone());
        if !service.run.guards.is_empty() || service.run.pre_start.is_some() {
            self.record(Stage::Preparing);
            let watcher = Watcher::new(self);
            if let Some(launch) = &watcher.launch {
                Box::pin(guard::repair(&shared, &service, launch)).await;
            }
            Box::pin(watcher.hook("pre_start", &service.run.pre_start)).await?;
        }
        let launch = self.launch.as_ref().ok_or(Ending::Unseen)?;
        let spawned = launch.spawn(&shared.reaper, &service.run.command);
        let (main, executed) = spawned.map_err(spawn_failed)?;
        let pid = self.main.insert(main).pid();
        let plain = matches!(service.run.kind, Kind::Daemon { ready: None, .. });
        self.record(match plain && service.run.post_start.is_none() {
            true => Stage::Ready { since_boot: clock::since_boot() },
            false => Stage::Starting,
        });
        executed.await.map_err(spawn_failed)?;
        self.report(ServiceEvent::Spawned(pid)).await;
        Ok(())
    }

    fn record(&mut self, stage: Stage) {
        self.stage = Some(stage);
        let main = self.main.as_ref().and_then(Child::identity);
        record::write(&self.shared, &self.service.name, &self.tree, main, stage);
    }

    async fn report(&self, event: ServiceEvent) {
        self.shared.tell(Event::Service(self.service.name.clone(), event)).await;
    }
}

fn spawn_failed(error: anyhow::Error) -> Ending {
    Ending::Failed(Failure::Spawn(format!("{error:#}")))
}
