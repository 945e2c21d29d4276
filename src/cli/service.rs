//! `vsup status NAME`: prints one service's state, last failures, core dumps and last output.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use vsup_host::cli::out::{Cell, cell, table};
use vsup_host::cli::{Exit, Session, out};
use vsup_host::process::Reaper;
use vsup_host::sys;
use vsup_model::journal::{Entry, Kind};
use vsup_model::name::ServiceName;
use vsup_model::status::{ServiceState, ServiceStatus, Status};
use vsup_model::text::printable;

use super::logs::{Line, Source};
use super::{logs, status};
use crate::systemd::core_dumps::CoreDump;
use crate::systemd::{core_dumps, journal};

const FAILURES: usize = 5;
const CORE_DUMPS: usize = 3;
const LINES: usize = 10;

#[derive(Serialize)]
struct ServiceReport {
    #[serde(flatten)]
    service: ServiceStatus,
    last_failures: Vec<Entry>,
    last_lines: Vec<Line>,
    core_dumps: Vec<CoreDump>,
}

pub fn show(session: &Session, name: &ServiceName, wait: Duration) -> Result<Exit> {
    let find =
        |status: &Status| status.services.iter().find(|service| service.name == *name).cloned();
    let is_ready_or_unknown =
        |status: &Status| find(status).is_none_or(|service| is_ready(&service));
    let status = status::await_status(session, wait, is_ready_or_unknown)?;
    let service = find(&status).with_context(|| logs::no_service(name))?;

    let dirs = session.dirs();
    let is_failure =
        |entry: &Entry| entry.kind == Kind::Failure && entry.service.as_ref() == Some(name);
    let failures = logs::new_entries(&mut logs::journal(&dirs));
    let failures = failures.map(|all| all.into_iter().filter(is_failure).collect());
    let lines = Source::of_service(&dirs, name, service.unit.as_ref(), Some(LINES)).new_lines();
    let report = ServiceReport {
        last_failures: last(FAILURES, failures),
        last_lines: last(LINES, lines),
        core_dumps: last(CORE_DUMPS, sys::run_daemon(core_dumps_of(&service))),
        service,
    };
    session.report(&report, screen)?;
    Ok(if is_ready(&report.service) { Exit::Success } else { Exit::Failure })
}

pub fn core_dumps_text(dumps: &[CoreDump]) -> String {
    let mut text = String::new();
    for dump in dumps {
        text += &format!("{}\n", printable(&dump.headline()));
        text.extend(dump.backtrace.iter().map(|frame| format!("    {}\n", printable(frame))));
    }
    text
}

async fn core_dumps_of(service: &ServiceStatus) -> Result<Vec<CoreDump>> {
    let mut dumps = core_dumps::latest(&Reaper::start()?).await;
    let unit = match &service.unit {
        Some(unit) if !dumps.is_empty() => Some(journal::real_name(unit).await),
        Some(_) | None => None,
    };
    dumps.retain(|dump| dump.is_of(&service.name, unit.as_deref()));
    Ok(dumps)
}

fn is_ready(service: &ServiceStatus) -> bool {
    matches!(service.state, ServiceState::Running | ServiceState::Done)
}

/// Returns the last `count` items that were read. If the read failed, prints a warning and returns
/// none, so that a user who may not read the logs still sees the service's state.
fn last<T>(count: usize, read: Result<Vec<T>>) -> Vec<T> {
    let mut items = match read {
        Ok(items) => items,
        Err(error) => {
            out::warnings(&[format!("{error:#}")]);
            return Vec::new();
        }
    };
    items.split_off(items.len().saturating_sub(count))
}

fn screen(
    ServiceReport { service, last_failures, last_lines, core_dumps }: &ServiceReport,
) -> String {
    let remarks = status::remarks(service);
    let why = if service.state == ServiceState::Stopped && service.note.is_none() {
        format!(", on request; `vsup start {}` starts it", service.name)
    } else if remarks.is_empty() {
        String::new()
    } else {
        format!(", {remarks}")
    };
    let state = Cell::toned(format!("{}{why}", service.state), status::tone(service.state));
    let mut rows = vec![[cell("Service"), cell(&service.name)], [cell("State"), state]];
    rows.extend(service.unit.iter().map(|unit| [cell("Unit"), cell(unit)]));
    rows.extend(service.pid.map(|pid| [cell("PID"), cell(pid)]));
    let last_exit = service.last_exit.as_ref().map(|exit| format!("; the last: {exit}"));
    let restarts = format!("{}{}", service.restarts, last_exit.unwrap_or_default());
    rows.push([cell("Restarts"), cell(restarts)]);
    rows.extend(service.probes.iter().map(|probe| {
        let result = probe.result.as_deref().unwrap_or("no result yet");
        [cell("Probe"), cell(format!("{}, {}: {result}", probe.key, probe.probe))]
    }));
    let mut text = table(rows);
    if !last_failures.is_empty() {
        text += "\nLast failures\n";
        text.extend(last_failures.iter().map(logs::entry_text));
    }
    if !core_dumps.is_empty() {
        text += "\nCore dumps\n";
        text += &core_dumps_text(core_dumps);
    }
    if !last_lines.is_empty() {
        text += "\nLast lines\n";
        text.extend(last_lines.iter().map(Line::plain));
    }
    text
}
