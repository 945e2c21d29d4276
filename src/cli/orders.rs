//! Commands that the running supervisor carries out.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;
use vsup_host::cli::out::{Cell, Tone, cell, seconds, table};
use vsup_host::cli::{Exit, Session, out};
use vsup_host::ipc::client;
use vsup_host::ipc::client::{Hung, Unanswered};
use vsup_host::process::Identity;
use vsup_model::login::LoginState;
use vsup_model::name::ServiceName;
use vsup_model::route::Step;
use vsup_model::status::{DrillReport, ServiceStatus, Status};
use vsup_model::text::printable;
use vsup_policy::branch::Order;
use vsup_rescue::ipsec::charon::EspIn;

use super::args::MaintenanceCommand;
use super::status;
use super::status::REPLY_TIMEOUT;
use crate::branch::protocol::{Reloaded, Request, TunnelReport};

/// How long to wait for the reply to a slow request, such as starting a service. It is generous,
/// because the supervisor already limits each request with the timeouts in the config.
const LONG_TIMEOUT: Duration = Duration::from_secs(3600);
/// An init goes on with its shutdown after so long.
const QUIT_TIMEOUT: Duration = Duration::from_secs(600);
/// A supervisor that stays hung must not hold up the shutdown of the box.
const HUNG_QUIT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn service(session: &Session, order: Order) -> Result<()> {
    let service: Option<ServiceStatus> = session.ask(Request::Order(order), LONG_TIMEOUT)?;
    session.report(&service.context("a reload has removed the service")?, |service| {
        let note = service.note.as_ref().map(|note| format!(" ({})", printable(note)));
        format!("{}: {}{}", service.name, service.state, note.unwrap_or_default())
    })
}

pub fn maintenance(session: &Session, command: MaintenanceCommand) -> Result<()> {
    let order = match command {
        MaintenanceCommand::Enter => Order::Enter,
        MaintenanceCommand::Leave { force } => Order::Leave { force },
        MaintenanceCommand::Hold { duration } => Order::Hold(duration.0),
        MaintenanceCommand::Release => Order::Release,
    };
    session.report(&session.ask::<Status>(Request::Order(order), REPLY_TIMEOUT)?, status::screen)
}

pub fn reload(session: &Session) -> Result<()> {
    let reloaded: Reloaded = session.ask(Request::Reload, LONG_TIMEOUT)?;
    out::warnings(&reloaded.warnings);
    session.report(&reloaded, |Reloaded { added, restarted, removed, .. }| {
        let changes = [("added", added), ("restarting", restarted), ("removed", removed)];
        let changes = changes.iter().filter(|(_, names)| !names.is_empty());
        let changes: String =
            changes.map(|(verb, names)| format!("; {verb} {}", names.join(", "))).collect();
        format!("Reloaded{}", if changes.is_empty() { "; no service changed" } else { &changes })
    })
}

pub fn reload_service(session: &Session, name: ServiceName) -> Result<()> {
    session.ask::<()>(Request::ReloadService(name.clone()), LONG_TIMEOUT)?;
    session.report(&serde_json::json!({"reloaded": name}), |_| format!("{name}: told to reload"))
}

pub fn upgrade(session: &Session) -> Result<()> {
    match session.ask::<()>(Request::Upgrade, LONG_TIMEOUT) {
        // A closed connection is expected, because the supervisor re-executes itself.
        Err(error) if matches!(error.downcast_ref(), Some(Unanswered::HungUp { .. })) => {}
        other => other?,
    }
    let status = status::await_status(session, Duration::from_secs(30), |_| true);
    session.report(&status.context("the new binary did not come up")?, |_| "Upgraded".into())
}

pub fn quit(session: &Session) -> Result<()> {
    let answer = session.ask::<Status>(Request::Status, REPLY_TIMEOUT);
    let hang = answer.err().filter(|error| error.is::<Hung>());
    let run_dir = session.dirs().run;
    let socket = client::connect(&run_dir).map_err(|error| client::explain(error, &run_dir))?;
    let pid = getsockopt(&socket, sockopt::PeerCredentials)?.pid();
    let supervisor = Identity::of(pid).context("cannot find the supervisor's process")?;
    drop(socket);
    kill(Pid::from_raw(pid), Signal::SIGTERM)
        .map_err(std::io::Error::from)
        .context("cannot signal the supervisor")?;
    let deadline = Instant::now() + if hang.is_some() { HUNG_QUIT_TIMEOUT } else { QUIT_TIMEOUT };
    while supervisor.is_alive() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(25));
    }
    // Even if it has ended, its init may have killed it, which leaves the services running.
    if let Some(hang) = hang {
        return Err(hang.context("the supervisor may not have stopped the services"));
    }
    ensure!(!supervisor.is_alive(), "the supervisor is still stopping");
    session.report(&(), |()| "Stopped".into())
}

pub fn tunnel(session: &Session) -> Result<()> {
    session.report(&session.ask::<TunnelReport>(Request::Tunnel, LONG_TIMEOUT)?, |report| {
        let mut lines = status::tunnel_lines(&report.status);
        lines.extend(report.status.snapshot.iter().map(|name| ("Snapshot", cell(name))));
        lines.extend(report.charon_pid.map(|pid| ("Charon", cell(format!("pid {pid}")))));
        if let Some(sa) = &report.sa {
            let place = if report.esp == Some(EspIn::Kernel) { "the kernel" } else { "userspace" };
            lines.extend([
                ("Local", cell(format!("{} at {}", sa.local_id, sa.local))),
                ("Remote", cell(format!("{} at {}", sa.remote_id, sa.remote))),
                ("IKE", cell(format!("{}, for {}", sa.ike, seconds(sa.established_seconds)))),
                ("ESP", cell(format!("{}, in {place}", sa.esp))),
                ("Subnets", cell(sa.subnets.join(", "))),
                ("Traffic", cell(format!("{} bytes in, {} out", sa.bytes_in, sa.bytes_out))),
            ]);
        }
        table(lines.into_iter().map(|(label, value)| [cell(label), value]))
    })
}

pub fn drill(session: &Session) -> Result<Exit> {
    // Have the supervisor re-read the snapshots first, so that the drill tests what is on the disk.
    session.ask::<()>(Request::ReadSnapshots, LONG_TIMEOUT)?;
    let report: DrillReport = session.ask(Request::Order(Order::Drill), LONG_TIMEOUT)?;
    out::warnings(report.warning.as_slice());
    let on_kit =
        session.ask::<Status>(Request::Status, REPLY_TIMEOUT).ok().and_then(|it| it.on_kit);
    out::warnings(
        on_kit.map(|why| format!("the rescue works only from the kit: {why}")).as_slice(),
    );
    session.report(&report, drill_steps)?;
    Ok(if report.failure.is_some() { Exit::Failure } else { Exit::Success })
}

fn drill_steps(report: &DrillReport) -> String {
    let reached = Step::ALL
        .into_iter()
        .filter(|step| report.failure.as_ref().is_none_or(|failure| *step <= failure.step));
    let rows = reached.map(|step| {
        let (outcome, detail) = match (&report.failure, step) {
            (Some(failure), _) if failure.step == step => {
                (Cell::toned("FAILED", Tone::Bad), cell(&failure.cause))
            }
            (_, Step::Alarm) if !report.alarm_tested => {
                (Cell::toned("not tried", Tone::Wary), cell("the controller has no alarm_url"))
            }
            (_, Step::Login) => match report.login {
                Some(LoginState::Proven) => {
                    (Cell::toned("ok", Tone::Good), cell("a root shell answered"))
                }
                Some(LoginState::Unproven) => {
                    (Cell::toned("unproven", Tone::Wary), cell("the box's own SSH server answers"))
                }
                Some(LoginState::Blocked) | None => {
                    (Cell::toned("blocked", Tone::Wary), cell("nobody could log in"))
                }
            },
            _ => {
                let detail = match (step, &report.route, report.management_ip) {
                    (Step::Tunnel, Some(route), Some(ip)) => format!("to {route}, as {ip}"),
                    _ => String::new(),
                };
                (Cell::toned("ok", Tone::Good), cell(detail))
            }
        };
        [cell(step), outcome, detail]
    });
    let verdict = report.failure.as_ref().map(|failure| format!("failed at step {}", failure.step));
    format!("{}The drill {}", table(rows), verdict.as_deref().unwrap_or("passed"))
}
