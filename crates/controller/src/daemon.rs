//! `vsup controller run`: starts the controller's parts, and reloads or stops them.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::task::spawn_local;
use tokio::time::timeout;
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
use vsup_model::failure::Exit;
use vsup_rescue::ipsec::program::Program;

use crate::cli::check::validate;
use crate::config::ControllerConfig;
use crate::link::Link;
use crate::operations::Operations;
use crate::responder::{Gateway, Responder, addresses, tls};
use crate::review::Reviewer;
use crate::roster::Roster;
use crate::store::delta::Delta;
use crate::store::{Store, Verify, delta};
use crate::terms::Verdict;
use crate::{
    audit_syslog, blocking, control, courier, disk_watch, intake, logins, udp_port, upstream, web,
};

/// The pause between reads of charon's output. charon writes twenty separate lines for each
/// handshake, and the pause lets them be read in batches.
const OUTPUT_INTERVAL: Duration = Duration::from_millis(10);
const HELP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a reload or a stop waits for the commands that are under way.
const FINISH_TIMEOUT: Duration = Duration::from_secs(10);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub fn run(config_path: &Path) -> Result<()> {
    let config = ControllerConfig::load(config_path)?;
    Program::find(&config.tunnel)?;
    sys::run_daemon(serve(config_path, config))
}

async fn serve(config_path: &Path, config: ControllerConfig) -> Result<()> {
    let mut signals = Signals::install()?;
    let executable = program_to_reload()?;
    let init = Init::from_environment();
    lock::sole_daemon(&config.dirs.run)?;
    let logs = Logs::start(&config.dirs)?;
    let diagnostics = Diagnostics::install(logs.clone(), logs::own_log(&config.dirs.log, "vsup"))?;
    // Listen on the control socket before reading the store. Otherwise a command run in between
    // would find no controller, and change the store without this controller noticing. Requests
    // wait until this function first awaits.
    let operations = Rc::new(OnceCell::<Operations>::new());
    let answering = operations.clone();
    let under_way = Rc::new(control::UnderWay::default());
    let operations_under_way = under_way.clone();
    let _listening = server::listen(&config.dirs.run, async move |request, caller, reply| {
        if let Some(operations) = answering.get() {
            control::answer(operations, &operations_under_way, request, caller, reply).await;
        }
    })?;
    // Opening the store blocks, so it runs on another thread. Join that thread instead of awaiting
    // it, because no other task may run before the controller has taken over a running charon.
    let warnings = Warnings::default();
    let opened = std::thread::scope(|scope| {
        scope.spawn(|| open_store(config_path, &config, &warnings)).join()
    });
    let (store, enrolled) = opened.ok().context("cannot open the store")??;
    let config = store.config.clone();
    let roster = Rc::new(Roster::default());
    roster.apply(enrolled);
    let link = Link::start(store.clone(), roster.clone(), warnings.clone())?;
    let operations = operations.get_or_init(|| Operations::in_controller(config_path, &link));
    let output = Output::start(&config.dirs.run, &config.dirs.log, logs, OUTPUT_INTERVAL)?;
    let gateway = Rc::new(Gateway::new(link.clone(), roster.clone(), output)?);
    held::watch(&config.dirs, async move || {
        let store = store.clone();
        off_loop(move || store.write_back()).await
    });
    let responder = Responder::adopt(&gateway);
    let upstream = spawn_local(upstream::start(gateway.clone())?);
    addresses::claim_management_address(&gateway).await?;
    intake::start(&gateway)?;
    if let Some(address) = config.web {
        web::start(operations.clone(), warnings.clone(), address)?;
    }
    if let Some(port) = config.own.tls_port {
        spawn_local(tls::serve(gateway.clone(), port.get()));
    }
    if config.database.is_some() {
        spawn_local(logins::member::serve(link.clone(), roster.clone()));
    }
    if let Some(server) = &config.audit_syslog {
        spawn_local(audit_syslog::run(link.clone(), server.clone()));
    }
    spawn_local(logins::upkeep::run(link.clone()));
    spawn_local(disk_watch::run(config.dirs.clone(), warnings.clone()));
    courier::start_all(&link, &roster);
    let reviewer = Reviewer::start(&gateway, udp_port::start(&gateway));
    let responder = spawn_local(responder.serve());
    tracing::info!("vsup {} is controller {}", vsup_model::VERSION, config.own.id);
    init.tell("READY=1");

    let flush = async || {
        crate::logins::attended::note_all_ended(&link);
        let _ = timeout(FLUSH_TIMEOUT, flush_store(&link)).await;
        gateway.output.pause(FLUSH_TIMEOUT);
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
        // A reload re-executes the program, which picks up the new config or binary and takes over
        // the running charon with its tunnels. The match yields a value only if the reload fails.
        let refusal = match signal {
            SignalRequest::Stop => break,
            SignalRequest::Reload => {
                match reloaded(config_path, &gateway.reaper, &executable).await {
                    Ok(new) if new.dirs != config.dirs => {
                        anyhow!("the directories change only at a restart")
                    }
                    Ok(_) => {
                        let _no_operation = timeout(FINISH_TIMEOUT, under_way.write()).await;
                        reviewer.hand_over().await;
                        flush().await;
                        let error = process::re_execute(&executable).await;
                        gateway.output.resume();
                        error
                    }
                    Err(error) => error,
                }
            }
        };
        warnings.set("reload", Some(format!("the last reload was refused: {refusal:#}")));
    }
    init.tell("STOPPING=1");
    let _no_operation = timeout(FINISH_TIMEOUT, under_way.write()).await;
    gateway.stopping.send_replace(true);
    let _ = tokio::join!(responder, upstream);
    flush().await;
    Ok(())
}

/// Checks the config for changes that would cut branches off, opens the store, and reads the
/// enrolled branches. Can read them from the local copy, so that the controller starts even if the
/// database is down or the disk cannot be written.
fn open_store(
    path: &Path,
    written: &ControllerConfig,
    warnings: &Warnings,
) -> Result<(Arc<Store>, Delta)> {
    let verdict = Verdict::if_readable(path, written);
    let store = Arc::new(Store::new(verdict.in_force.clone().into())?);
    let read = |tx: &crate::store::sql::Tx| delta::since(tx, None);
    let from_database = |verify| {
        for warning in store.connect(verify)? {
            tracing::warn!("{warning}");
        }
        store.database.read(read)
    };
    let enrolled = match &store.config.database {
        Some(_) => store.read_local(read).or_else(|_| from_database(Verify::Everything)),
        None => from_database(Verify::WhatIsUsed)
            .or_else(|_| from_database(Verify::Everything))
            .or_else(|error| store.local_copy().and_then(|copy| copy.read(read)).or(Err(error))),
    };
    verdict.take_on(warnings);
    Ok((store, enrolled?))
}

/// Writes all pending events to disk, and updates the cache that the next start reads.
async fn flush_store(link: &Link) -> Result<()> {
    // Flush twice. The first flush writes the last lines of the alarm log, and the second stores
    // the receipts which record that those lines were logged.
    for _ in 0..2 {
        link.flush().await?.ticket.on_disk(FLUSH_TIMEOUT).await?;
    }
    let store = link.store.clone();
    let has_database = link.standing.borrow().has_database();
    if has_database { blocking(move || store.fill_cache()).await } else { Ok(()) }
}

/// Returns the program that a reload executes. If `vsup` started this process, it passed its own
/// path as `argv[0]`, and running it again finds the `vsup-controller` of the installed release.
/// Otherwise, returns this program's own installed path.
fn program_to_reload() -> Result<PathBuf> {
    let started_as = std::env::args_os().next().map(PathBuf::from);
    started_as
        .filter(|path| path.is_absolute() && path.is_file())
        .map_or_else(process::installed_path, Ok)
}

/// Checks that a reload would succeed, and returns the config that it would use. Fails if the
/// program does not start or the config is refused.
async fn reloaded(path: &Path, reaper: &Reaper, program: &Path) -> Result<ControllerConfig> {
    // Try the program in a child process first. A reload replaces this process with `vsup`, which
    // exits if it finds no `vsup-controller`, and then no controller would be running.
    let command = Command::new(program.to_string_lossy(), &["controller", "--help"]);
    let mut launch = Launch::default();
    if let Ok(search_path) = std::env::var("PATH") {
        launch.set("PATH", &search_path);
    }
    let (exit, said) = launch.output_of(reaper, &command, HELP_TIMEOUT, 4096).await?;
    ensure!(exit == Exit::Code(0), "{} does not start: {}", program.display(), said.trim());
    let path = path.to_owned();
    blocking(move || {
        let config = ControllerConfig::load(&path)?;
        Program::find(&config.tunnel)?;
        validate(&path, &config).map(|_| config)
    })
    .await
}
