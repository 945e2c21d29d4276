//! The staging controller: a strongSwan responder, the alarm intake, and their consumers.
#![forbid(unsafe_code)]

mod alarm_endpoint;
mod alarm_intake;
mod check_ins;
pub mod cli;
pub mod config;
mod control;
pub mod enrolment;
mod enrolment_reader;
pub mod fence;
pub mod fleet;
mod http;
mod old_key_calls;
mod orders;
mod peers;
pub mod policy;
pub mod report;
mod responder;
pub mod store;
pub mod terms;
mod upstream;
pub mod web;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use alarm_intake::AlarmIntake;
use anyhow::{Context as _, Result};
pub use control::Request;
use fleet::{Membership, Role};
use policy::branch_table::BranchTable;
use policy::presence::Presence;
use policy::rate_limit::RateLimit;
pub use responder::dhcp::fuzz as fuzz_dhcp;
use responder::{Responder, tls};
use store::postgres::Postgres;
use store::{Cursor, Store};
use terms::Verdict;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use vsup_host::ipc::server;
use vsup_host::logging::diagnostics::Diagnostics;
use vsup_host::logging::logs;
use vsup_host::logging::logs::Logs;
use vsup_host::logging::output::Output;
use vsup_host::logging::warnings::Warnings;
use vsup_host::process::notify::Init;
use vsup_host::process::{Launch, Reaper, SignalRequest, Signals};
use vsup_host::store::{held, lock, off_loop};
use vsup_host::{process, sys};
use vsup_model::config::command::Command;
use vsup_model::config::input::InvalidFile;
use vsup_model::failure::Exit;
use vsup_model::name::Label;
use vsup_model::route::Carrier;
use vsup_model::snapshot::Identity;
use vsup_model::time::{Moment, Now};
use vsup_policy::context::Context;
use vsup_rescue::ipsec::charon;
use vsup_rescue::wan::netlink::Netlink;

use crate::config::ControllerConfig;

/// The name under which the controller's own changes appear in the audit log.
const ITSELF: &str = "the controller";
const RESPONDER: &str = "responder";
/// charon writes twenty lines for each handshake, one by one.
const OUTPUT_INTERVAL: Duration = Duration::from_millis(10);
const HELP_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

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
    rate_limit: RefCell<RateLimit>,
    presence: RefCell<Presence>,
    /// Branches whose old key is to end, each with its new identity.
    rotated: RefCell<BTreeMap<Label, Identity>>,
    has_rotated: Notify,
    store: Arc<dyn Store>,
    /// How much of the stored enrolment is in `branches`.
    cursor: tokio::sync::Mutex<Option<Cursor>>,
    tls_callers: tls::Callers,
    membership: Rc<Membership>,
}

pub fn run(config_path: &Path) -> Result<()> {
    let config = ControllerConfig::load(config_path)?;
    charon::find(&config.tunnel)?;
    sys::run_daemon(serve(config_path, config))
}

/// Checks a config, and returns its warnings. What a reload would refuse is an error.
pub fn check(path: &Path, config: &ControllerConfig) -> Result<Vec<String>> {
    let mut warnings = validate(path, config)?;
    let Some(database) = Postgres::new(config) else { return Ok(warnings) };
    let local = database.replica.whole()?;
    let shared = database.peek().unwrap_or_else(|error| {
        warnings.push(format!("the members are compared as they last were: {error:#}"));
        local.clone()
    });
    warnings.extend(fleet::agreement::warnings(config, &shared.common));
    let unknown = terms::count_unknown(&local, &shared);
    if unknown > 0 {
        warnings.push(format!(
            "the database lacks {} of `state_dir`, which no other member would admit; run `vsup controller migrate`",
            policy::terms::counted(unknown)
        ));
    }
    Ok(warnings)
}

/// Validates what the config refers to, and what it would do to the enrolled branches.
fn validate(path: &Path, config: &ControllerConfig) -> Result<Vec<String>> {
    upstream::read_snapshot(config)?;
    for server in config.database.iter().flat_map(|database| &database.servers) {
        store::postgres::tls::connector(server)?;
    }
    let verdict = Verdict::on(path, config)?;
    if let Some(refusal) = verdict.refusal() {
        return Err(InvalidFile::new(path, None, refusal).into());
    }
    let accepted = verdict.cut_offs.iter().map(|change| format!("as accepted, changing {change}"));
    let moved = store::open(config).enrolment(config)?.1;
    Ok(accepted.chain(verdict.warnings).chain(moved).collect())
}

async fn serve(config_path: &Path, config: ControllerConfig) -> Result<()> {
    let mut signals = Signals::install()?;
    let executable = program_to_reload()?;
    let dirs = config.dirs.clone();
    let init = Init::from_environment();
    lock::sole_daemon(&dirs.run)?;
    let logs = Logs::start(&dirs)?;
    let diagnostics = Diagnostics::install(logs.clone(), logs::own_log(&dirs.log, "vsup"))?;
    // Listen before the store is read, or an `enroll` in between would find nobody to tell.
    // Requests are answered from the first `await` on.
    let asked = Rc::new(OnceCell::<Rc<Shared>>::new());
    let answering = asked.clone();
    let _listening = server::listen(&dirs.run, async move |request, caller, reply| {
        if let Some(shared) = answering.get() {
            shared.answer(request, caller, reply).await;
        }
    })?;
    // The config is judged on a thread, since asking a database takes a runtime of its own. Nothing
    // may be awaited yet.
    let verdict = std::thread::scope(|scope| {
        scope.spawn(|| Verdict::if_readable(config_path, &config)).join()
    });
    let verdict = verdict.ok().context("cannot judge the config")?;
    let config = verdict.in_force.clone();
    let dirs = config.dirs.clone();
    let (store, delta, cursor) = enrolment_reader::open_store(&config)?;
    let membership = Rc::new(Membership::new(&config));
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
        alarms: AlarmIntake::open(&config, store.clone(), membership.clone())?,
        membership,
        rate_limit: RefCell::default(),
        presence: check_ins::presence(&config).into(),
        rotated: RefCell::default(),
        has_rotated: Notify::new(),
        store,
        cursor: cursor.into(),
        tls_callers: Default::default(),
        config,
    });
    shared.take_on(&verdict);
    shared.apply(delta);
    asked.get_or_init(|| shared.clone());
    let watching = shared.clone();
    held::watch(&dirs, async move || {
        // Any use of the store writes it back.
        let store = watching.store.clone();
        let seen = *watching.cursor.lock().await;
        off_loop(move || store.enrolment_since(seen).map(drop)).await
    });
    let responder = Responder::adopt(&shared);
    let upstream = spawn_local(upstream::start(shared.clone())?);
    responder::addresses::claim_management_address(&shared).await?;
    alarm_endpoint::start(&shared).await?;
    if let Some(address) = shared.config.web {
        spawn_local(web::serve(shared.clone(), address));
    }
    if let Some(port) = shared.config.own.tls_port {
        spawn_local(tls::serve(shared.clone(), port.get()));
    }
    alarm_intake::start(&shared);
    check_ins::start(&shared);
    old_key_calls::start(&shared);
    fleet::start(&shared);
    let responder = spawn_local(responder.serve());
    tracing::info!("vsup {} is controller {}", vsup_model::VERSION, shared.config.own.id);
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
            SignalRequest::Reload => match reloaded(config_path, &shared.reaper, &executable).await
            {
                Ok(new) if new.dirs != dirs => {
                    anyhow::anyhow!("the directories change only at a restart")
                }
                Ok(_) => {
                    flush().await;
                    check_ins::hand_over(&shared);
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

/// `vsup` passes its own path as the first argument, and then finds the controller of its release.
fn program_to_reload() -> Result<PathBuf> {
    let started_as = std::env::args_os().next().map(PathBuf::from);
    started_as
        .filter(|path| path.is_absolute() && path.is_file())
        .map_or_else(process::installed_path, Ok)
}

fn now() -> Now {
    Now { at: Moment(0) + sys::clock::since_boot(), wall: sys::clock::wall() }
}

/// Runs a policy at the present time. Also returns its actions, and how long it may sleep.
fn decide<Action, T>(rules: impl FnOnce(&mut Context<Action>) -> T) -> (T, Vec<Action>, Duration) {
    let now = now();
    let mut rng = fastrand::Rng::new();
    let mut cx = Context::new(now, &mut rng);
    let outcome = rules(&mut cx);
    let wait = cx.deadline.map_or(Duration::MAX, |at| at.since(now.at));
    (outcome, cx.actions, wait)
}

/// The config that a reload would run on. Fails if the config or the program would not start.
async fn reloaded(path: &Path, reaper: &Reaper, program: &Path) -> Result<ControllerConfig> {
    // `vsup` exits if it finds no `vsup-controller`, and by then this process would be gone.
    let command = Command::new(program.to_string_lossy(), &["controller", "--help"]);
    let mut launch = Launch::default();
    if let Ok(search_path) = std::env::var("PATH") {
        launch.set("PATH", &search_path);
    }
    let (exit, said) = launch.output_of(reaper, &command, HELP_TIMEOUT, 4096).await?;
    anyhow::ensure!(exit == Exit::Code(0), "{} does not start: {}", program.display(), said.trim());
    let path = path.to_owned();
    let loading = tokio::task::spawn_blocking(move || {
        let config = ControllerConfig::load(&path)?;
        charon::find(&config.tunnel)?;
        validate(&path, &config).map(|_| config)
    });
    loading.await?
}

impl Shared {
    /// Says what has become of the config at this start, and records it.
    fn take_on(&self, verdict: &Verdict) {
        let refusal = verdict.refusal_as_warning();
        if refusal.is_none() {
            for change in &verdict.cut_offs {
                tracing::warn!("as accepted, changing {change}");
            }
        }
        self.warnings.set("config", refusal);
        for warning in &verdict.warnings {
            tracing::warn!("{warning}");
        }
        if let Err(error) = verdict.remember_served() {
            tracing::warn!("cannot record what the branches are given: {error:#}");
        }
    }

    /// Records the carrier of the branch's tunnel, so that a change of `tls_port` can be judged
    /// while the branch has no tunnel.
    fn note_carrier(&self, name: &str) {
        let branches = self.branches.borrow();
        let origin =
            branches.enrolment().get(name).and_then(|branch| self.origin_here(&branches, branch));
        let Some(carrier) = origin.and_then(|origin| origin.carrier) else { return };
        let known = self.alarms.table().branches().get(name).and_then(|record| record.carrier);
        if known != Some(carrier) {
            self.alarms.change(|_, table| table.record_mut(name).carrier = Some(carrier));
        }
    }

    async fn stopped(&self) {
        let _ = self.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    /// The store to read for a page. While the database is down that is the local copy, since a
    /// page must not wait.
    fn readable_store(&self) -> Arc<dyn Store> {
        match *self.membership.role.borrow() {
            Role::Offline => store::open_local(&self.config),
            Role::Alone | Role::Joining | Role::Member { .. } => self.store.clone(),
        }
    }

    fn report(&self) -> Vec<report::BranchReport> {
        self.with_fleet(|fleet| fleet.reports())
    }

    fn origin_here(
        &self,
        branches: &BranchTable,
        branch: &enrolment::Branch,
    ) -> Option<report::Origin> {
        Some(match branches.newest_tunnel(branch)?.1 {
            Some(origin) if tls::is_synthetic_address(origin.ip()) => report::Origin {
                carrier: Some(Carrier::Tls),
                address: self.tls_callers.real_address(origin),
            },
            origin => report::Origin {
                carrier: origin.map(|_| Carrier::Udp),
                address: origin.map(|socket| socket.ip()),
            },
        })
    }

    fn with_fleet<T>(&self, read: impl FnOnce(&report::Fleet) -> T) -> T {
        let branches = self.branches.borrow();
        let tunnel = |branch: &enrolment::Branch| {
            let here = self.origin_here(&branches, branch);
            let elsewhere = self.membership.tunnel_elsewhere(branch.management_ip, here.is_some());
            elsewhere.or_else(|| here.map(|origin| (self.config.own.address.to_string(), origin)))
        };
        let config = &self.config;
        let enrolment = branches.enrolment();
        let table = &self.alarms.table();
        read(&report::Fleet { config, enrolment, table, tunnel: &tunnel, now: sys::clock::wall() })
    }
}
