//! Runs a service once: checks its guarded files, starts it, and follows it until its last process
//! exits. The policy decides when a run starts and stops, and this module reports the events in
//! between.

mod guard;
mod notices;
mod record;
mod reload;
mod stop;
mod watcher;

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

pub use guard::{keep_guarded, repair_guarded};
pub use record::adopt_all;
use record::{Adopted, Stage};
pub use reload::reload;
use tokio::sync::oneshot;
use vsup_host::logging::output;
use vsup_host::process::notify::Listener;
use vsup_host::process::{Child, Launch, Tree};
use vsup_host::store::blocking::one_at_a_time;
use vsup_host::sys::{clock, oom};
use vsup_model::config::service;
use vsup_model::config::service::{Kind, Service};
use vsup_model::failure::{Exit, Failure};
use vsup_policy::branch::{Event, ServiceEvent};
use watcher::Watcher;

use super::Shared;

/// Starts a run of the service. Dropping the returned sender stops the run.
pub fn start(
    shared: Rc<Shared>,
    service: Arc<Service>,
    spec: Arc<service::Run>,
    adopted: Option<Adopted>,
) -> oneshot::Sender<()> {
    let (stop, stopped) = oneshot::channel();
    let (tree, main, stage) = match adopted {
        Some(Adopted { tree, main, stage }) => (tree, main, Some(stage)),
        None => (Tree::new(shared.cgroups.as_ref(), &shared.dirs.run, &service.name), None, None),
    };
    let mut run = Run { shared, service, spec, tree, main, stage, launch: None, notify: None };
    tokio::task::spawn_local(async move {
        let ending = tokio::select! {
            biased;
            _ = stopped => Ending::Stopped,
            Err(ending) = run.live() => ending,
        };
        if let Ending::Failed(failure) = &ending {
            run.await_output().await;
            run.report(ServiceEvent::Failed { failure: failure.clone(), need_was_down: false })
                .await;
        }
        Box::pin(run.shut_down(&ending)).await;
        run.await_output().await;
        run.report(ServiceEvent::Gone).await;
    });
    stop
}

struct Run {
    shared: Rc<Shared>,
    service: Arc<Service>,
    spec: Arc<service::Run>,
    tree: Tree,
    main: Option<Child>,
    /// How far this run of the service has got, as last written to its record in `RUN_DIR`.
    stage: Option<Stage>,
    launch: Option<Rc<Launch>>,
    notify: Option<Listener>,
}

enum Ending {
    Stopped,
    Failed(Failure),
    /// The run ended while vsup was down, so the service restarts and no failure is counted.
    Unseen,
}

impl Run {
    async fn live(&mut self) -> Result<Infallible, Ending> {
        let service = self.service.clone();
        let spec = self.spec.clone();
        let adopted = self.stage.is_some();
        match self.prepare().await {
            // If an earlier vsup started the service, only warn that its launch settings cannot be
            // prepared. The service is already running, and a file that has gone missing since its
            // start is no reason to kill it.
            Err(error) if adopted => tracing::warn!("{}: {error:#}", service.name),
            prepared => prepared.map_err(spawn_failed)?,
        }
        if spec.notifies() || spec.watchdog().is_some() {
            self.listen()?;
        }
        match (self.stage, &self.main) {
            (None, _) => self.begin().await?,
            (Some(Stage::Stopping), _) => return Err(Ending::Stopped),
            (Some(Stage::Ready { .. } | Stage::Answered), None) if spec.kind == Kind::Oneshot => {}
            (Some(_), None) => return Err(Ending::Unseen),
            (Some(_), Some(main)) => self.report(ServiceEvent::Spawned(main.pid())).await,
        }
        let oom_kills = oom::kills();
        if let (Kind::Oneshot, Some(main)) = (&spec.kind, &mut self.main) {
            match main.wait().await {
                Exit::Code(0) => self.main = None,
                Exit::Unknown => return Err(Ending::Unseen),
                exit => return Err(exited(main.pid(), exit, oom_kills)),
            }
        }
        let watcher = Watcher::new(self);
        let stage = Cell::from_mut(&mut self.stage);
        let ended = async {
            let Some(main) = &mut self.main else { return std::future::pending().await };
            let exit = match &self.notify {
                Some(listener) => Box::pin(watcher.follow_notices(listener, main, stage)).await?,
                None => main.wait().await,
            };
            Err(exited(main.pid(), exit, oom_kills))
        };
        tokio::select! {
            biased;
            ended = ended => ended,
            failed = watcher.watch(stage) => failed,
        }
    }

    async fn prepare(&mut self) -> anyhow::Result<()> {
        let shared = self.shared.clone();
        let service = self.service.clone();
        let spec = self.spec.clone();
        let output = shared.output.for_service(&service.name);
        let limits = &spec.context.limits.per_tree;
        let limited = match (&shared.cgroups, &self.tree) {
            (Some(cgroups), Tree::Cgroup(_)) => cgroups.limit(&service.name, limits),
            _ if limits.is_empty() => Ok(()),
            _ => Err(anyhow::anyhow!("there is no cgroup2 hierarchy that vsup may write to")),
        };
        let unlimited =
            |error| format!("{} runs without its cgroup limits: {error:#}", service.name);
        shared.warn(&format!("limits {}", service.name), limited.err().map(unlimited));

        let mut launch = if Launch::reads_files(&spec.context) {
            let name = format!("prepare {}", service.name);
            one_at_a_time(name, move || Launch::prepare(&spec.context)).await?
        } else {
            Launch::prepare(&spec.context)?
        };
        let values = std::mem::take(&mut launch.env_values);
        shared.env_values.borrow_mut().insert(service.name.clone(), values);
        launch.tree = Some(self.tree.clone());
        launch.output = output;
        self.launch = Some(launch.into());
        Ok(())
    }

    fn listen(&mut self) -> Result<(), Ending> {
        let path = self.shared.dirs.run.join("notify").join(&*self.service.name);
        if let Some(launch) = self.launch.as_mut().map(Rc::make_mut) {
            launch.set("NOTIFY_SOCKET", &path.to_string_lossy());
            if let Some(period) = self.spec.watchdog() {
                launch.set("WATCHDOG_USEC", &period.as_micros().to_string());
            }
        }
        self.notify = Some(Listener::bind(&path).map_err(spawn_failed)?);
        Ok(())
    }

    async fn begin(&mut self) -> Result<(), Ending> {
        let shared = self.shared.clone();
        let service = self.service.clone();
        let spec = self.spec.clone();
        if !spec.guards.is_empty() || spec.pre_start.is_some() {
            self.record(Stage::Preparing);
            let watcher = Watcher::new(self);
            if let Some(launch) = &watcher.launch() {
                Box::pin(repair_guarded(&shared, &service, launch)).await;
            }
            Box::pin(watcher.hook("pre_start", &spec.pre_start)).await?;
        }
        let launch = self.launch.as_ref().ok_or(Ending::Unseen)?;
        let spawned = launch.spawn(&shared.reaper, &spec.command);
        let (main, executed) = spawned.map_err(spawn_failed)?;
        let pid = self.main.insert(main).pid();
        let has_no_ready_check = matches!(spec.kind, Kind::Daemon { ready: None, .. });
        if has_no_ready_check && spec.post_start.is_none() {
            self.record(Stage::Ready { since_boot: clock::since_boot() });
        } else {
            self.record(Stage::Starting);
        }
        executed.await.map_err(spawn_failed)?;
        self.report(ServiceEvent::Spawned(pid)).await;
        Ok(())
    }

    fn record(&mut self, stage: Stage) {
        self.stage = Some(stage);
        let main = self.main.as_ref().and_then(Child::identity);
        record::write(&self.shared, &self.service.name, &self.tree, main, stage);
    }

    async fn await_output(&self) {
        if let Some(fifo) = self.launch.as_ref().and_then(|launch| launch.output.as_ref()) {
            output::await_read(fifo).await;
        }
    }

    async fn report(&self, event: ServiceEvent) {
        self.shared.tell(Event::Service(self.service.name.clone(), event)).await;
    }
}

/// Turns an exit status into a failure, and detects whether the OOM killer caused it. `oom_kills`
/// is the system's count of OOM kills when the run began.
fn exited(pid: i32, exit: Exit, oom_kills: u64) -> Ending {
    let is_kill = matches!(exit, Exit::Signal(libc::SIGKILL) | Exit::Code(137));
    let count = if is_kill { oom::kills().saturating_sub(oom_kills) } else { 0 };
    let mut victims = oom::last_victims(count);
    if victims.iter().any(|victim| victim.pid == pid) {
        return Ending::Failed(Failure::OutOfMemory);
    }
    Ending::Failed(match (victims.pop(), exit) {
        (Some(victim), Exit::Code(_)) => Failure::ChildOutOfMemory(victim.name),
        _ => Failure::Exited(exit),
    })
}

fn spawn_failed(error: anyhow::Error) -> Ending {
    Ending::Failed(Failure::Spawn(format!("{error:#}")))
}
