//! `vsup controller run`: a strongSwan responder, the alarm intake, and their consumers.

mod alarm_endpoint;
mod alarm_intake;
pub mod enrolment;
mod http;
mod policy;
pub mod report;
mod responder;
pub mod store;
mod upstream;
mod web;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};

use tokio::sync::watch;
use tokio::task::spawn_local;

use crate::config::controller::ControllerConfig;
use crate::ipc::server::{self, Caller, Reply};
use crate::ipc::{Privileged, Refusal};
use crate::ipsec::charon;
use crate::logging::diagnostics::Diagnostics;
use crate::logging::logs::{self, Logs};
use crate::logging::output::Output;
use crate::logging::warnings::Warnings;
use crate::model::alarm::Alarm;
use crate::model::policy::Context;
use crate::model::route::Carrier;
use crate::model::time::{Moment, Now};
use crate::process::notify::Init;
use crate::process::{self, Reaper, SignalRequest, Signals};
use crate::store::{lock, off_loop};
use crate::sys;
use crate::wan::netlink::Netlink;
use alarm_intake::AlarmIntake;
use enrolment::Enrolment;
use policy::branch_table::BranchTable;
use responder::{Responder, tls};
use store::enrolment::Store;
pub use upstream::read_snapshot as upstream_snapshot;

const RESPONDER: &str = "responder";
/// charon writes twenty lines for each handshake, one by one.
const OUTPUT_INTERVAL: Duration = Duration::from_millis(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// What a controller answers on its control socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    ReadEnrolment,
    Branches,
    #[serde(rename = "troubles")]
    Warnings,
    Clear {
        branch: String,
        alarm: Option<Alarm>,
    },
}

impl Privileged for Request {
    fn is_public(&self) -> bool {
        false
    }
}

/// What the controller's tasks share.
struct Shared {
    config: ControllerConfig,
    reaper: Reaper,
    output: Rc<Output>,
    netlink: Netlink,
    branches: RefCell<BranchTable>,
    /// Counts enrolments: the one in `branches`, and the one that charon has.
    enrolled: watch::Sender<u64>,
    loaded: watch::Sender<u64>,
    /// Ticks when a branch connects.
    connects: watch::Sender<()>,
    stopping: watch::Sender<bool>,
    /// What keeps the controller from its work now, by topic.
    warnings: Rc<Warnings>,
    alarms: AlarmIntake,
    tls_callers: tls::Callers,
}

pub fn run(config_path: &Path) -> Result<()> {
    let config = ControllerConfig::load(config_path)?;
    charon::find(&config.tunnel)?;
    sys::run_daemon(serve(config_path, config))
}

/// Validates what the config refers to, and returns warnings.
pub fn check(config: &ControllerConfig) -> Result<Vec<String>> {
    upstream::read_snapshot(config)?;
    Ok(Store::read(config)?.warnings)
}

async fn serve(config_path: &Path, config: ControllerConfig) -> Result<()> {
    let (mut signals, executable) = (Signals::install()?, process::installed_path()?);
    let (dirs, init) = (config.dirs.clone(), Init::from_environment());
    let _lock = lock::sole_daemon(&dirs.run)?;
    let logs = Logs::start()?;
    let diagnostics = Diagnostics::install(logs.clone(), logs::own_log(&dirs.log, "vsup"))?;
    let shared = Rc::new(Shared {
        reaper: Reaper::start()?,
        output: Output::start(&dirs.run, &dirs.log, logs, OUTPUT_INTERVAL)?.into(),
        netlink: Netlink::open()?,
        branches: RefCell::default(),
        enrolled: watch::channel(0).0,
        loaded: watch::channel(0).0,
        connects: watch::channel(()).0,
        stopping: watch::channel(false).0,
        warnings: Rc::default(),
        alarms: AlarmIntake::open(&config)?,
        tls_callers: Default::default(),
        config,
    });
    // Listening comes first: an `enroll` that finds nobody to tell has then stored its change.
    let asked = shared.clone();
    let _listening = server::listen(&dirs.run, async move |request, caller, reply| {
        asked.answer(request, caller, reply).await
    })?;
    shared.apply(read_enrolment(&shared.config)?);
    let responder = Responder::adopt(&shared);
    let upstream = spawn_local(upstream::start(shared.clone())?);
    responder::claim_address(&shared).await?;
    alarm_endpoint::start(&shared).await?;
    web::start(&shared).await;
    if let Some(port) = shared.config.own.tls_port {
        spawn_local(tls::serve(shared.clone(), port.get()));
    }
    alarm_intake::start(&shared);
    let responder = spawn_local(responder.serve());
    tracing::info!("vsup {} is controller {}", env!("CARGO_PKG_VERSION"), shared.config.own.id);
    init.tell("READY=1");

    let flush = async || {
        shared.alarms.flush(FLUSH_TIMEOUT).await;
        shared.output.pause(FLUSH_TIMEOUT);
        diagnostics.flush(FLUSH_TIMEOUT);
    };
    let watchdog = init.watchdog_period();
    loop {
        let signal = tokio::select! {
            signal = signals.next() => signal,
            () = tokio::time::sleep(watchdog.unwrap_or_default()), if watchdog.is_some() => {
                init.tell("WATCHDOG=1");
                continue;
            }
        };
        // A new process takes on the new config or binary, and adopts charon with its tunnels.
        let refusal = match signal {
            SignalRequest::Stop => break,
            SignalRequest::Reload => match reloaded(config_path) {
                Ok(new) if new.dirs != dirs => {
                    anyhow::anyhow!("the directories change only at a restart")
                }
                Ok(_) => {
                    flush().await;
                    let error = process::re_execute(&executable).await;
                    shared.output.resume();
                    error
                }
                Err(error) => error,
            },
        };
        shared.warnings.set("reload", Some(format!("the last reload was refused: {refusal:#}")));
    }
    init.tell("STOPPING=1");
    shared.stopping.send_replace(true);
    let _ = tokio::join!(responder, upstream);
    flush().await;
    Ok(())
}

/// Runs a policy at the present time. Also returns its actions, and how long it may sleep.
fn decide<Action, T>(rules: impl FnOnce(&mut Context<Action>) -> T) -> (T, Vec<Action>, Duration) {
    let now = Now { at: Moment(0) + sys::clock::since_boot(), wall: sys::clock::wall() };
    let mut rng = fastrand::Rng::new();
    let mut cx = Context::new(now, &mut rng);
    (rules(&mut cx), cx.actions, cx.deadline.map_or(Duration::MAX, |at| at.since(now.at)))
}

fn reloaded(path: &Path) -> Result<ControllerConfig> {
    let config = ControllerConfig::load(path)?;
    check(&config).map(|_| config)
}

fn read_enrolment(config: &ControllerConfig) -> Result<Enrolment> {
    let store = Store::read(config)?;
    store.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if let Err(error) = store.save() {
        tracing::warn!("{error:#}");
    }
    Ok(store.enrolment)
}

impl Shared {
    fn apply(&self, enrolment: Enrolment) {
        self.alarms.forget_all_but(&enrolment);
        self.branches.borrow_mut().apply(enrolment);
        self.enrolled.send_modify(|count| *count += 1);
    }

    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    async fn answer(&self, request: Request, caller: Caller, reply: Reply) {
        let failed = |error: anyhow::Error| Refusal::Failed(format!("{error:#}"));
        if !matches!(request, Request::Branches | Request::Warnings) {
            tracing::info!("uid {} (pid {}) asked for {request:?}", caller.uid, caller.pid);
        }
        match request {
            Request::Branches => reply.send(Ok(self.report())),
            Request::Warnings => reply.send(Ok(self.warnings.all())),
            Request::ReadEnrolment => reply.send(self.reread().await.map_err(failed)),
            Request::Clear { branch, alarm } => {
                reply.send(self.alarms.clear(&branch, alarm).await.map_err(failed))
            }
        }
    }

    /// Returns once charon has the new keys, and a revoked branch's tunnel is gone.
    async fn reread(&self) -> Result<()> {
        // One at a time, so that an older reading never replaces a newer one.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_turn, config) = (TURN.lock().await, self.config.clone());
        self.apply(off_loop(move || Ok(Store::read(&config)?.into_stored())).await?);
        if let Some(warning) = self.warnings.first_on(|topic| topic == RESPONDER) {
            anyhow::bail!("{warning}");
        }
        let (wanted, mut loaded) = (*self.enrolled.borrow(), self.loaded.subscribe());
        let caught_up =
            tokio::time::timeout(Duration::from_secs(60), loaded.wait_for(|it| *it >= wanted));
        caught_up.await.ok().context("charon is not running; see charon.log")??;
        Ok(())
    }

    fn report(&self) -> Vec<report::BranchReport> {
        let branches = self.branches.borrow();
        let mut reports =
            report::of(&self.config, branches.enrolment(), &self.alarms.table(), |branch| {
                branches.is_connected(branch)
            });
        for report in reports.iter_mut().filter(|it| it.connected) {
            let origin =
                branches.enrolment().get(&report.branch).and_then(|it| branches.origin(it));
            (report.carrier, report.address) = match origin {
                Some(origin) if tls::is_stand_in(origin.ip()) => {
                    (Some(Carrier::Tls), self.tls_callers.real_address(origin))
                }
                Some(origin) => (Some(Carrier::Udp), Some(origin.ip())),
                None => (None, None),
            };
        }
        reports
    }
}
