//! `vsup run`: the supervisor's event loop. It passes each event to the policy, a state machine
//! that makes the decisions, and carries out the actions that the policy returns.

mod actions;
mod boot;
mod change_store;
mod changes;
mod clock;
mod configs;
mod hardware;
mod joining;
mod last_boot;
mod owner;
mod prerequisites;
pub mod protocol;
mod recorder;
mod release;
mod requests;
mod runner;
mod secrets;
mod startup;
mod state_store;
mod units;
mod upgrade;
pub mod upkeep;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use change_store::ChangeStore;
use clock::Clock;
pub use configs::last_used_texts;
use configs::{Configs, Loaded};
pub use owner::BoxFiles;
use prerequisites::Found;
use state_store::StateStore;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use vsup_host::ipc::server::{Caller, Reply};
use vsup_host::logging::diagnostics::Diagnostics;
use vsup_host::logging::logs::Logs;
use vsup_host::logging::output::Output;
use vsup_host::logging::warnings::Warnings;
use vsup_host::process::notify::Init;
use vsup_host::process::{Cgroups, Reaper};
use vsup_host::store::writer::Writer;
use vsup_host::sys;
use vsup_model::config::Config;
use vsup_model::config::dirs::Dirs;
use vsup_model::name::ServiceName;
use vsup_model::status::Mode;
use vsup_policy::branch::{Action, Boot, Event, Supervisor, TunnelEvent};
use vsup_rescue::ipsec::initiator::Initiator;
use vsup_rescue::login::RescueLogin;
use vsup_rescue::snapshot::Store;

use crate::branch::protocol::Request;

const QUEUED_INPUTS: usize = 1024;
/// How long vsup waits for its state to reach the disk before it sends an alarm anyway. If the
/// write fails, the alarm is sent at once.
const STORE_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// When the supervisor is first started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Started {
    AtAnyTime,
    /// With the system, so each boot has a supervisor from its start to its end.
    AtBoot,
    /// Likewise, and before systemd is ready. No service starts until it is, and a boot that takes
    /// longer than this limit counts as stalled.
    EarlyInBoot(Duration),
}

pub fn run(config_path: &Path, started: Started) -> Result<()> {
    sys::run_daemon(async {
        let (daemon, inputs, _listening) = startup::start(config_path, started)?;
        daemon.serve(inputs).await
    })
}

enum Input {
    Policy(Event),
    Request(Request, Caller, Reply),
    HangUp,
    /// The result of reading the config in the background. This variant and `Found` carry the time
    /// at which the read began, so that a slow read cannot overwrite the result of a later one.
    Loaded(Instant, Result<Box<Loaded>, String>, Option<Reply>),
    Found(Instant, Box<Found>, Option<Reply>),
    UpgradeChecked(Result<()>, Reply),
    Boot(Boot),
    StateDirMounted,
    StateDirDeleted,
}

/// The resources that the event loop shares with its background tasks.
struct Shared {
    dirs: Dirs,
    inputs: mpsc::Sender<Input>,
    reaper: Reaper,
    output: Rc<Output>,
    cgroups: Option<Cgroups>,
    /// Writes to `STATE_DIR` in the background.
    writer: Writer,
    warnings: Rc<Warnings>,
    /// The values of the environment variables with which each service was last started. They may
    /// be secrets, so vsup masks them in the text that it shows or sends.
    env_values: RefCell<HashMap<ServiceName, Vec<String>>>,
}

impl Shared {
    async fn send(&self, input: Input) {
        // Ignore the error: sending fails only after the event loop has ended.
        let _ = self.inputs.send(input).await;
    }

    async fn tell(&self, event: Event) {
        self.send(Input::Policy(event)).await;
    }

    fn warn(&self, topic: &str, warning: Option<String>) {
        self.warnings.set(topic, warning);
    }
}

/// Joins `warnings` into one text. Returns `None` if there are none.
fn joined(warnings: &[String]) -> Option<String> {
    let text = warnings.join("; ");
    if text.is_empty() { None } else { Some(text) }
}

struct Daemon {
    shared: Rc<Shared>,
    supervisor: Supervisor,
    config: Config,
    configs: Configs,
    executable: PathBuf,
    clock: Clock,
    state_store: StateStore,
    snapshot_store: Arc<Store>,
    /// Whether vsup may re-execute itself to delete stored files that belong to another box, such
    /// as the one that this disk was cloned from. False if that deletion already failed at startup,
    /// because it would only fail again.
    can_start_afresh: bool,
    initiator: Initiator,
    login: RescueLogin,
    keeper: Rc<upkeep::Keeper>,
    /// Whether vsup keeps track of how each boot ends, as it does when it starts with the system.
    tracks_boots: bool,
    checked: prerequisites::Checked,
    logs: Logs,
    diagnostics: Diagnostics,
    init: Init,
    /// The last `STATUS=` text sent to the init system.
    headline: String,
    runners: HashMap<ServiceName, oneshot::Sender<()>>,
    units: units::Units,
    recorder: recorder::Recorder,
    reachable: Option<JoinHandle<()>>,
    awaiting_service: Vec<(ServiceName, Reply)>,
    awaiting_drill: Vec<Reply>,
    changes: Rc<changes::Changes>,
    awaiting_change: Vec<Reply>,
    should_exit: bool,
}

impl Daemon {
    async fn serve(mut self, mut inputs: mpsc::Receiver<Input>) -> Result<()> {
        let timer = sys::clock::Timer::new()?;
        let mut watchdog = self.init.watchdog_period().map(tokio::time::interval);
        self.init.tell("READY=1");
        while !self.should_exit {
            let mut batch = Vec::new();
            let deadlines =
                [self.supervisor.deadline(), self.state_store.deadline(), self.checked.deadline];
            let deadline = deadlines.into_iter().flatten().min();
            let watchdog_due = async {
                match &mut watchdog {
                    Some(ticks) => ticks.tick().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                _ = inputs.recv_many(&mut batch, QUEUED_INPUTS) => {}
                slept = timer.sleep_until(deadline.map(|at| self.clock.since_boot(at))) => {
                    slept?;
                    batch.push(Input::Policy(Event::Tick));
                }
                _ = watchdog_due => self.init.tell("WATCHDOG=1"),
            }
            self.take_in(batch).await;
        }
        self.finish().await;
        Ok(())
    }

    async fn take_in(&mut self, batch: Vec<Input>) {
        let mut events = Vec::new();
        for input in batch {
            if !matches!(input, Input::Policy(_)) {
                self.handle(std::mem::take(&mut events));
                self.answer_change_orders();
            }
            match input {
                Input::Policy(event) => {
                    if matches!(event, Event::Tunnel(_, TunnelEvent::Up(_))) {
                        events.extend(self.initiator.carrier().map(Event::Carrier));
                        events.push(Event::RaisedLinks(self.initiator.raised_links()));
                    }
                    events.push(self.without_secrets(self.with_need_state(event)));
                }
                Input::Request(request, caller, reply) => self.answer(request, caller, reply),
                Input::HangUp => self.reload(None),
                Input::Loaded(began, loaded, reply) => self.reloaded(began, loaded, reply),
                Input::Found(began, found, reply) => {
                    if self.checked.began <= Some(began) {
                        self.checked.began = Some(began);
                        if found.is_another_box && self.can_start_afresh {
                            self.start_afresh().await;
                        }
                        let prerequisites = self.apply_prerequisites(*found);
                        self.handle(prerequisites.into());
                    }
                    if let Some(reply) = reply {
                        reply.send(Ok(()));
                    }
                }
                Input::UpgradeChecked(checked, reply) => self.upgrade(checked, reply).await,
                Input::Boot(boot) => self.boot_changed(boot),
                Input::StateDirMounted => self.use_mounted_state_dir().await,
                Input::StateDirDeleted => self.check_prerequisites(None),
            }
        }
        self.handle(events);
        // Let the other tasks run, so that a service that is being restarted is forked before
        // `after_batch` spends time on comparing and storing the state.
        tokio::task::yield_now().await;
        self.after_batch();
    }

    fn handle(&mut self, events: Vec<Event>) {
        if events.is_empty() {
            return;
        }
        if events.iter().any(|event| matches!(event, Event::Shutdown)) {
            self.init.tell("STOPPING=1");
        }
        let actions = self.supervisor.handle(self.clock.now(), events);
        self.perform_all(actions);
    }

    fn perform_all(&mut self, actions: Vec<Action>) {
        self.choose_programs();
        self.update_login();
        // Store a raised alarm before it is sent. Otherwise a power cut could make vsup forget the
        // alarm, and never clear it.
        if actions.iter().any(|action| matches!(action, Action::Send { .. } | Action::Change(_))) {
            self.state_store.keep(&self.supervisor, &self.clock);
        }
        for action in actions {
            self.perform(action);
        }
    }

    fn after_batch(&mut self) {
        self.state_store.keep(&self.supervisor, &self.clock);
        self.answer_settled();
        self.answer_change_orders();
        self.recheck_prerequisites();
        self.keep_proven_snapshot();
        if self.init.listens() {
            let headline = match (self.supervisor.mode(), self.supervisor.tunnel()) {
                (Mode::Normal, _) => "STATUS=normal".to_owned(),
                (Mode::Maintenance, None) => "STATUS=maintenance mode, no tunnel".to_owned(),
                (Mode::Maintenance, Some(tunnel)) => {
                    format!("STATUS=maintenance mode at {}", tunnel.address)
                }
            };
            if headline != self.headline {
                self.init.tell(&headline);
                self.headline = headline;
            }
        }
    }

    async fn finish(&mut self) {
        tracing::info!("all is stopped; exiting");
        self.release_units(FLUSH_TIMEOUT).await;
        self.login.finish().await;
        self.state_store.forget_backoff();
        if self.tracks_boots {
            last_boot::note_stop(&self.shared, self.keeper.is_boot_enabled());
        }
        self.flush().await;
        if let Some(cgroups) = &self.shared.cgroups {
            cgroups.remove();
        }
    }

    /// Writes out all buffered state and output, before an exit or an exec.
    async fn flush(&mut self) {
        self.state_store.flush(&self.supervisor, &self.clock, FLUSH_TIMEOUT).await;
        self.recorder.flush().await;
        self.shared.output.pause(FLUSH_TIMEOUT);
        self.diagnostics.flush(FLUSH_TIMEOUT);
    }
}
