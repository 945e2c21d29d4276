//! `vsup status`: prints the branch's state on one screen.

use std::time::{Duration, Instant};

use anyhow::Result;
use vsup_host::cli::out::{Cell, Tone, cell, or_dash, seconds, table};
use vsup_host::cli::{Exit, Session};
use vsup_host::ipc::client::Unanswered;
use vsup_model::change::{ChangeState, ChangeStatus};
use vsup_model::status::{
    HeartbeatStatus, Mode, ServiceState, ServiceStatus, Status, TunnelState, TunnelStatus,
};
use vsup_model::wan::{WanReport, usage};

use crate::branch::protocol::Request;

pub const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

pub fn show(session: &Session, wait: Duration) -> Result<Exit> {
    let status = await_status(session, wait, |status| exit_for(status) == Exit::Success)?;
    session.report(&status, screen)?;
    Ok(exit_for(&status))
}

/// Polls the supervisor until its status satisfies `wanted`. Returns that status, or the last one
/// if time runs out.
pub fn await_status(
    session: &Session,
    wait: Duration,
    wanted: impl Fn(&Status) -> bool,
) -> Result<Status> {
    let deadline = Instant::now() + wait;
    loop {
        let status = session.ask::<Status>(Request::Status, REPLY_TIMEOUT);
        let settled = match &status {
            Ok(status) => wanted(status),
            Err(error) => !error.is::<Unanswered>(),
        };
        if settled || Instant::now() >= deadline {
            return status;
        }
        std::thread::sleep(Duration::from_millis(25));
    }
}

fn exit_for(status: &Status) -> Exit {
    match status.mode {
        Mode::Maintenance => Exit::Maintenance,
        Mode::Normal if status.degraded => Exit::Failure,
        Mode::Normal => Exit::Success,
    }
}

pub fn change_headline(change: &ChangeStatus) -> Cell {
    let by = if change.auto { "it proves good" } else { "`vsup change confirm` comes" };
    match (change.state, change.seconds_left) {
        (ChangeState::Open, left) => {
            let left = seconds(left.unwrap_or_default());
            Cell::toned(format!("open; undone in {left}, unless {by}"), Tone::Wary)
        }
        (ChangeState::Confirmed, _) => Cell::toned(change.state, Tone::Good),
        (ChangeState::Undoing | ChangeState::Undone | ChangeState::UndoFailed, _) => {
            Cell::toned(change.state, Tone::Bad)
        }
    }
}

pub fn screen(status: &Status) -> String {
    let mut text = table(summary(status).into_iter().map(|(label, value)| [cell(label), value]));
    if !status.services.is_empty() {
        let heading = ["SERVICE", "STATE", "PID", "RESTARTS", "LAST EXIT", "NOTE"].map(cell);
        let rows = status.services.iter().map(service_row);
        text = format!("{text}\n{}", table(std::iter::once(heading).chain(rows)));
    }
    if !status.warnings.is_empty() {
        let row = |warning| [Cell::toned("Warning", Tone::Wary), cell(warning)];
        text = format!("{text}\n{}", table(status.warnings.iter().map(row)));
    }
    text
}

fn summary(status: &Status) -> Vec<(&'static str, Cell)> {
    let Status { window, alarms, countdowns, .. } = status;
    let mode = match (status.mode, status.since.zip(status.since_seconds)) {
        (Mode::Normal, _) if status.degraded => Cell::toned("normal, degraded", Tone::Wary),
        (Mode::Normal, _) => Cell::toned("normal, healthy", Tone::Good),
        (Mode::Maintenance, None) => Cell::toned("maintenance", Tone::Bad),
        (Mode::Maintenance, Some((time, age))) => Cell::toned(
            format!("maintenance for {}, since {}", seconds(age), time.plain()),
            Tone::Bad,
        ),
    };
    let mut lines = vec![("Mode", mode)];
    lines.extend(status.reason.as_ref().map(|reason| ("Why", cell(reason))));
    if let Some(join) = &status.join {
        lines.push(("Joining", Cell::toned(format!("waits for {}", join.waiting_for), Tone::Wary)));
        lines.extend(join.chassis_id.as_ref().map(|id| ("Chassis id", cell(id))));
        lines.extend(
            join.fingerprint.as_ref().map(|fingerprint| ("Fingerprint", cell(fingerprint))),
        );
        let moved = |branch| format!("holds the snapshot of {branch}");
        lines.extend(join.disk_of.as_ref().map(|branch| ("Disk", cell(moved(branch)))));
    }
    let count = window.restarts;
    let limit = window.limit;
    let span = seconds(window.seconds);
    let failures = if count > limit {
        format!("{count} in {span}, past the limit of {limit}")
    } else {
        format!("{count} of {limit} in {span}")
    };
    lines.push(("Failures", cell(failures)));
    lines.extend(tunnel_lines(&status.tunnel));
    let wans = status.wans.iter().filter(|wan| status.wans.len() > 1 || wan.budget_bytes.is_some());
    lines.extend(wans.map(|wan| ("WAN", wan_line(wan))));
    lines.extend(status.heartbeat.iter().map(|beats| ("Heartbeat", heartbeat_line(beats))));

    let active: Vec<_> = alarms.active.iter().map(ToString::to_string).collect();
    lines.push(("Alarms", cell(if active.is_empty() { "none".into() } else { active.join(", ") })));
    for queue in &alarms.queues {
        let mut text = format!("{} undelivered to {}", queue.undelivered, queue.consumer);
        text.extend(queue.error.iter().map(|error| format!(": {error}")));
        text.extend(queue.retry_in_seconds.map(|wait| format!("; retry in {}", seconds(wait))));
        lines.push(("Delivery", Cell::toned(text, Tone::Wary)));
    }
    if alarms.queues.is_empty() && !active.is_empty() && status.tunnel.state == TunnelState::Up {
        lines.push(("Delivery", cell("nothing undelivered")));
    }
    if let Some(drill) = &status.last_drill {
        let outcome = if drill.failure.is_some() { "failed" } else { "passed" };
        lines.push(("Last drill", cell(format!("{outcome}, {}", drill.time.plain()))));
    }
    for (label, upkeep) in
        [("Rescue kit", &status.fallbacks.kit), ("Initramfs", &status.fallbacks.initramfs)]
    {
        if upkeep.problem().is_some() {
            lines.push((label, Cell::toned(upkeep, Tone::Wary)));
        }
    }
    if let Some(why) = &status.on_kit {
        let text = format!("{why}; the box's programs get another try with the next tunnel");
        lines.push(("On the kit", Cell::toned(text, Tone::Bad)));
    }
    if let Some(change) = &status.change
        && matches!(change.state, ChangeState::Open | ChangeState::Undoing)
    {
        lines.push(("Change", change_headline(change)));
    }
    for (label, left, before, after) in [
        ("Unready", countdowns.enter, "maintenance in ", ", unless the branch gets healthy"),
        ("Recovery", countdowns.leave, "leaving in ", ", if all stays ready"),
        ("Hold", countdowns.hold, "", " left; retries of critical services are paused"),
        ("WAN turn", countdowns.wan_turn, "the tunnel has ", " more"),
        ("Logged in", countdowns.connection, "an open connection keeps the tunnel, for up to ", ""),
        ("Next drill", countdowns.drill, "in ", ""),
        ("Next check-in", countdowns.check_in, "in ", ""),
        ("Summoned", countdowns.summons, "the tunnel stays open for ", " more"),
    ] {
        if let Some(left) = left {
            lines.push((label, cell(format!("{before}{}{after}", seconds(left)))));
        }
    }
    lines
}

fn heartbeat_line(beats: &HeartbeatStatus) -> Cell {
    if let Some(problem) = &beats.problem {
        return Cell::toned(format!("{problem}; check-ins stand in for it"), Tone::Wary);
    }
    let mut text = format!("every {}", seconds(beats.every_seconds));
    if let (Some(controller), Some(carrier), Some(age)) =
        (&beats.controller, beats.carrier, beats.answered_seconds_ago)
    {
        text += &format!("; {controller} answered {} ago, by {carrier}", seconds(age));
    }
    if beats.holds_check_ins {
        text += "; it is busy, so check-ins wait";
    }
    cell(text)
}

fn wan_line(wan: &WanReport) -> Cell {
    let mut text = match wan.shell_seconds_ago {
        Some(age) => format!("{} gave a shell {} ago", wan.wan, seconds(age)),
        None => format!("{} has given no shell since vsup started", wan.wan),
    };
    text.extend(usage(wan.month_bytes, wan.budget_bytes).map(|usage| format!("; {usage}")));
    match &wan.problem {
        Some(problem) => {
            Cell::toned(format!("{text}; its last turn failed: {problem}"), Tone::Wary)
        }
        None => cell(text),
    }
}

pub fn tunnel_lines(tunnel: &TunnelStatus) -> Vec<(&'static str, Cell)> {
    let mut state = tunnel.state.to_string();
    state.extend(tunnel.controller.iter().map(|controller| format!(" to {controller}")));
    state.extend(tunnel.wan.iter().map(|wan| format!(" over {wan}")));
    state.extend(tunnel.retry_in_seconds.map(|wait| format!("; next round in {}", seconds(wait))));
    let mut lines = vec![("Tunnel", cell(state))];
    if let Some((carrier, address)) = tunnel.carrier.zip(tunnel.address) {
        let proxy = tunnel.proxy.as_ref().map(|proxy| format!(", through the proxy {proxy}"));
        lines.push((
            "Carrier",
            cell(format!("{carrier}, from {address}{}", proxy.unwrap_or_default())),
        ));
    }
    lines.extend(tunnel.management_ip.map(|ip| ("Management IP", Cell::toned(ip, Tone::Good))));
    lines.extend(tunnel.error.iter().map(|error| ("Blocked by", Cell::toned(error, Tone::Bad))));
    lines
}

pub fn tone(state: ServiceState) -> Tone {
    match state {
        ServiceState::Running | ServiceState::Done => Tone::Good,
        ServiceState::Waiting | ServiceState::Starting | ServiceState::Stopping => Tone::Wary,
        ServiceState::Backoff | ServiceState::Stopped => Tone::Bad,
    }
}

fn service_row(service: &ServiceStatus) -> [Cell; 6] {
    [
        cell(&service.name),
        Cell::toned(service.state, tone(service.state)),
        or_dash(service.pid),
        cell(service.restarts),
        or_dash(service.last_exit.as_ref()),
        cell(remarks(service)),
    ]
}

pub fn remarks(service: &ServiceStatus) -> String {
    let remarks = [
        service.ready_seconds.map(|age| format!("ready for {}", seconds(age))),
        service.retry_in_seconds.map(|wait| format!("retry in {}", seconds(wait))),
        service.note.clone(),
        service.status_text.as_ref().map(|text| format!("says \"{text}\"")),
        (!service.critical).then(|| "not critical".into()),
        (service.dropped_lines > 0).then(|| format!("{} log lines dropped", service.dropped_lines)),
    ];
    remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
