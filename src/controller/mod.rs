//! `vsup controller run`: a strongSwan responder, the alarm intake, and their consumers.

mod desk;
pub mod enrolment;
mod http;
mod intake;
mod policy;
pub mod report;
mod responder;
mod roster;
pub mod store;
mod upstream;
mod web;

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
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
use crate::process::notify::Init;
use crate::process::{self, Asked, Reaper, Signals};
use crate::store::{lock, off_loop};
use crate::sys;
use crate::wan::netlink::Netlink;
use desk::Desk;
use enrolment::Enrolment;
use responder::Responder;
use roster::Roster;
use store::enrolment::Store;

const RESPONDER: &str = "responder";
/// charon writes twenty lines for each handshake, one by one.
const OUTPUT_REST: Duration = Duration::from_millis(10);
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);

/// What a controller answers on its control socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    ReadEnrolment,
    Branches,
    Troubles,
    Clear { branch: String, alarm: Option<Alarm> },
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
    output: Output,
    netlink: Netlink,
    roster: RefCell<Roster>,
    /// Counts enrolments: the one in `roster`, and the one that charon has.
    enrolled: watch::Sender<u64>,
    loaded: watch::Sender<u64>,
    /// Ticks when a branch connects.
    arrivals: watch::Sender<()>,
    stopping: watch::Sender<bool>,
    /// What keeps the controller from its work now, by topic.
    troubles: Warnings,
    desk: Desk,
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
        output: Output::start(&dirs.run, &dirs.log, logs, OUTPUT_REST)?,
        netlink: Netlink::open()?,
        roster: RefCell::default(),
        enrolled: watch::channel(0).0,
        loaded: watch::channel(0).0,
        arrivals: watch::channel(()).0,
        stopping: watch::channel(false).0,
        troubles: Warnings::default(),
        desk: Desk::open(&config)?,
        config,
    });
    // Listening comes first: an `enroll` that finds nobody to tell has then stored its change.
    let asked = shared.clone();
    let _listening = server::listen(&dirs.run, async move |request, caller, reply| {
        asked.answer(request, caller, reply).await
    })?;
    shared.take_on(read_enrolment(&shared.config)?);
    let responder = Responder::adopt(&shared);
    let upstream = upstream::start(&shared);
    responder::claim_address(&shared).await?;
    intake::start(&shared).await?;
    web::start(&shared).await;
    desk::start(&shared);
    let responder = spawn_local(responder.serve());
    tracing::info!("vsup {} is controller {}", env!("CARGO_PKG_VERSION"), shared.config.own.id);
    init.tell("READY=1");

    let flush = async || {
        shared.desk.flush(FLUSH_PATIENCE).await;
        shared.output.pause(FLUSH_PATIENCE);
        diagnostics.flush(FLUSH_PATIENCE);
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
            Asked::Stop => break,
            Asked::Reload => match reloaded(config_path) {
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
        shared.troubles.set("reload", Some(format!("the last reload was refused: {refusal:#}")));
    }
    init.tell("STOPPING=1");
    shared.stopping.send_replace(true);
    let _ = tokio::join!(responder, upstream);
    flush().await;
    Ok(())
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
    fn take_on(&self, enrolment: Enrolment) {
        self.desk.forget_all_but(&enrolment);
        self.roster.borrow_mut().take_on(enrolment);
        self.enrolled.send_modify(|count| *count += 1);
    }

    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    async fn answer(&self, request: Request, caller: Caller, reply: Reply) {
        let failed = |error: anyhow::Error| Refusal::Failed(format!("{error:#}"));
        if !matches!(request, Request::Branches | Request::Troubles) {
            tracing::info!("uid {} (pid {}) asked for {request:?}", caller.uid, caller.pid);
        }
        match request {
            Request::Branches => reply.send(Ok(self.report())),
            Request::Troubles => reply.send(Ok(self.troubles.all())),
            Request::ReadEnrolment => reply.send(self.reread().await.map_err(failed)),
            Request::Clear { branch, alarm } => {
                reply.send(self.desk.clear(&branch, alarm).await.map_err(failed))
            }
        }
    }

    /// Returns once charon has the new keys, and a revoked branch's tunnel is gone.
    async fn reread(&self) -> Result<()> {
        // One at a time, so that an older reading never replaces a newer one.
        static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let (_turn, config) = (TURN.lock().await, self.config.clone());
        self.take_on(off_loop(move || Ok(Store::read(&config)?.into_stored())).await?);
        if let Some(trouble) = self.troubles.first_on(|topic| topic == RESPONDER) {
            anyhow::bail!("{trouble}");
        }
        let (wanted, mut loaded) = (*self.enrolled.borrow(), self.loaded.subscribe());
        let caught_up =
            tokio::time::timeout(Duration::from_secs(60), loaded.wait_for(|it| *it >= wanted));
        caught_up.await.ok().context("charon is not running; see charon.log")??;
        Ok(())
    }

    fn report(&self) -> Vec<report::BranchReport> {
        let roster = self.roster.borrow();
        report::of(roster.enrolment(), &self.desk.board(), |branch| roster.is_connected(branch))
    }
}
