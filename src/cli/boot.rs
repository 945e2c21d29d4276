//! `vsup boot …`, and the `vsup initramfs …` that the initramfs runs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use vsup_host::cli::out::{self, Cell, Tone, cell, table};
use vsup_host::cli::{Exit, Session};
use vsup_host::ipc::Refusal;
use vsup_host::ipc::client::Unanswered;
use vsup_host::sys::watchdog;
use vsup_model::config::Config;
use vsup_model::fallback::{Fallbacks, Upkeep};
use vsup_model::status::{DrillReport, Status};
use vsup_policy::branch::Order;
use vsup_rescue::snapshot::Store;

use super::args::{BootCommand, Console, InitramfsCommand};
use super::status::REPLY_TIMEOUT;
use crate::boot::early::{self, Handover};
use crate::boot::safeguards::{self, Watchdog};
use crate::boot::{self, count, payload, setup, verdict};
use crate::branch::protocol::Request;
use crate::branch::upkeep::job;

const BUILD_TIMEOUT: Duration = Duration::from_secs(1200);

/// Programs rely on the field names, so add fields but never rename one.
#[derive(Serialize)]
struct BootStatus {
    enabled: bool,
    #[serde(flatten)]
    fallbacks: Fallbacks,
    watchdog: Watchdog,
    panic_reboots: bool,
    warnings: Vec<String>,
}

pub fn run(session: &Session, command: BootCommand) -> Result<Exit> {
    if !matches!(command, BootCommand::Status) {
        ensure!(nix::unistd::geteuid().is_root(), Refusal::Denied);
    }
    let is_early = early::config().exists();
    match command {
        BootCommand::Continue => {
            early::go_on()?;
            session.report(&serde_json::json!({}), |_| {
                "The boot goes on. If it works, this login ends".into()
            })?;
        }
        _ if is_early => bail!("this is the initramfs; `vsup status` says why the boot waits"),
        BootCommand::Enable => enable(session)?,
        BootCommand::Disable => disable(session)?,
        BootCommand::Status => return show(session),
        BootCommand::Check { wait, reboot } => {
            verdict::check(session, wait.map(|span| span.0).unwrap_or_default(), reboot)?;
            session.report(&serde_json::json!({"sound": true}), |_| "This boot is sound".into())?;
        }
    }
    Ok(Exit::Success)
}

pub fn run_early(command: InitramfsCommand) -> Result<Exit> {
    ensure!(early::config().exists(), "this is not an initramfs");
    fn shell(console: &Console) -> Option<&str> {
        Some(&*console.shell).filter(|shell| !shell.is_empty())
    }
    match command {
        InitramfsCommand::Start => early::start()?,
        InitramfsCommand::Watch => early::watch()?,
        InitramfsCommand::Arm => watchdog::arm(safeguards::WATCHDOG_TIMEOUT)?,
        InitramfsCommand::Failed { console, reason } => early::failed(&reason, shell(&console))?,
        InitramfsCommand::Leave { console, root, init } => {
            return early::leave(&root, &init, shell(&console));
        }
    }
    Ok(Exit::Success)
}

fn enable(session: &Session) -> Result<()> {
    let path = std::path::absolute(&session.config)?;
    let config = Config::load(&path)?;
    ensure!(config.rescue_kit, "the initramfs needs the rescue kit; remove `rescue_kit: false`");
    let stored = Store::new(&config.dirs.state, &path).load()?;
    let has_snapshot = stored.own().next().is_some();
    if has_snapshot {
        let base = payload::base_snapshot(&config.dirs, &path, config.login)?;
        ensure!(
            base.login.is_some(),
            "nobody could log in to the initramfs, since the box has no rescue login"
        );
    }
    setup::add_safeguards(&path)?;
    setup::add_hook(&path, &config.dirs).context("the initramfs has no rescue; the watchdog, the reboot after a panic and the boot check stay on until `vsup boot disable`")?;
    let is_running = tell_supervisor(session)?;
    if !is_running || !has_snapshot {
        let later = "vsup puts the rescue in the initramfs after its first check-in";
        return session
            .report(&serde_json::json!({"enabled": true}), |_| format!("Enabled. {later}"));
    }
    count::reset(&config.dirs.state)?;
    let later = "it is enabled, but the initramfs has no rescue until a check-in has passed";
    let drill: DrillReport =
        session.ask(Request::Order(Order::Drill), BUILD_TIMEOUT).context(later)?;
    if let Some(failure) = drill.failure {
        bail!("{later}: the drill failed at step {}: {}", failure.step, failure.cause);
    }
    let status: Status = session.ask(Request::Order(Order::CheckIn), REPLY_TIMEOUT)?;
    if let Some(why) = status.on_kit {
        bail!("{later} with the box's own programs: {why}");
    }
    ensure!(status.countdowns.change.is_none(), "{later}, with no change open");
    out::problem("Building the initramfs. That can take a few minutes.");
    let status = await_initramfs(session)?;
    show(session)?;
    ensure!(
        status.fallbacks.initramfs == Upkeep::Current,
        "the initramfs is {}",
        status.fallbacks.initramfs
    );
    Ok(())
}

fn await_initramfs(session: &Session) -> Result<Status> {
    let deadline = Instant::now() + BUILD_TIMEOUT;
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let status: Status = session.ask(Request::Status, REPLY_TIMEOUT)?;
        if status.fallbacks.initramfs != Upkeep::Unchecked || Instant::now() >= deadline {
            return Ok(status);
        }
    }
}

fn disable(session: &Session) -> Result<()> {
    let dirs = session.dirs();
    let _turn = job::take_turn(&dirs)?;
    setup::remove_all(&std::path::absolute(&session.config)?, &dirs)?;
    if tell_supervisor(session)? {
        // That check-in ends the boot key at the controllers.
        session.ask::<Status>(Request::Order(Order::CheckIn), REPLY_TIMEOUT)?;
    }
    setup::take_keys_out(&dirs).context("run `vsup boot disable` again")?;
    session.report(&serde_json::json!({"enabled": false}), |_| {
        "Disabled. Until the next boot, a panic still reboots the box".into()
    })
}

/// Returns whether a supervisor runs.
fn tell_supervisor(session: &Session) -> Result<bool> {
    match session.ask::<()>(Request::ReadBootSettings, REPLY_TIMEOUT) {
        Err(error) if error.is::<Unanswered>() => Ok(false),
        told => told.map(|()| true),
    }
}

fn show(session: &Session) -> Result<Exit> {
    let status: Status = session.ask(Request::Status, REPLY_TIMEOUT)?;
    let uncounted = Handover::read().and_then(|handover| handover.deaths?.err());
    let uncounted = uncounted.map(|why| format!("the initramfs could not count this boot: {why}"));
    let on_kit = status.on_kit.map(|why| format!("the rescue works only from the kit: {why}"));
    let report = BootStatus {
        enabled: boot::is_enabled(&session.config),
        fallbacks: status.fallbacks,
        watchdog: safeguards::watchdog(),
        panic_reboots: safeguards::panic_reboots(),
        warnings: uncounted.into_iter().chain(on_kit).collect(),
    };
    out::warnings(&report.warnings);
    let watchdog = match report.watchdog {
        Watchdog::Fed => "fed",
        Watchdog::Unfed => "not fed",
        Watchdog::Absent => "there is none",
    };
    let Fallbacks { kit, initramfs } = &report.fallbacks;
    let rows = [
        ("Rescue kit", kit.to_string(), *kit == Upkeep::Current),
        ("Initramfs", initramfs.to_string(), *initramfs == Upkeep::Current),
        ("Watchdog", watchdog.into(), report.watchdog == Watchdog::Fed),
        (
            "A panic",
            if report.panic_reboots { "reboots the box" } else { "hangs the box" }.into(),
            report.panic_reboots,
        ),
    ];
    let is_in_order = rows.iter().all(|(.., is_good)| *is_good) && report.warnings.is_empty();
    let row = |(label, text, is_good)| {
        [cell(label), Cell::toned(text, if is_good { Tone::Good } else { Tone::Wary })]
    };
    session.report(&report, |_| table(rows.map(row)))?;
    if !report.enabled {
        out::problem("`vsup boot enable` turns on all but the kit.");
    }
    Ok(if is_in_order { Exit::Success } else { Exit::Failure })
}
