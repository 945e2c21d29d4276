//! `vsup change`: asks the supervisor to begin, confirm or undo a change that is rolled back unless
//! confirmed in time, and prints the change's status.

use std::time::Duration;

use anyhow::Result;
use vsup_host::cli::out::{Cell, Tone, cell, table};
use vsup_host::cli::{Exit, Session, out};
use vsup_model::change::{ChangeState, ChangeStatus, Plan};
use vsup_model::status::Status;
use vsup_policy::branch::{ChangeOrder, Order};

use super::args::ChangeCommand;
use super::status::{await_status, change_headline};
use crate::branch::protocol::{Changed, Request};

/// How long to wait for the supervisor's reply. Before it replies, the supervisor may test the
/// rescue tunnel or run the undo command, so this is longer than either may take.
const TIMEOUT: Duration = Duration::from_secs(15 * 60);

pub fn run(session: &Session, command: ChangeCommand) -> Result<Exit> {
    let order = match command {
        ChangeCommand::Begin { within, undo, auto, paths } => {
            let paths = paths.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
            ChangeOrder::Begin(Plan { paths, within: within.0, undo, auto })
        }
        ChangeCommand::Confirm => ChangeOrder::Confirm,
        ChangeCommand::Undo => ChangeOrder::Undo,
        ChangeCommand::Status { wait } => return status(session, wait.map(|span| span.0)),
    };
    let Changed { change, warnings } =
        session.ask(Request::Order(Order::Change(order)), TIMEOUT)?;
    out::warnings(&warnings);
    session.report(&change, screen)?;
    let has_problem = change.is_some_and(|change| change.problem.is_some());
    Ok(if has_problem { Exit::Failure } else { Exit::Success })
}

fn status(session: &Session, wait: Option<Duration>) -> Result<Exit> {
    let state = |status: &Status| status.change.as_ref().map(|change| change.state);
    let has_ended =
        |status: &Status| !matches!(state(status), Some(ChangeState::Open | ChangeState::Undoing));
    let status = await_status(session, wait.unwrap_or_default(), has_ended)?;
    session.report(&status.change, screen)?;
    let is_met = wait.is_none() || state(&status) == Some(ChangeState::Confirmed);
    Ok(if is_met { Exit::Success } else { Exit::Failure })
}

fn screen(change: &Option<ChangeStatus>) -> String {
    let Some(change) = change else { return "No change is open".into() };
    let mut lines =
        vec![("Change", change_headline(change)), ("Began", cell(change.began.plain()))];
    lines.extend(change.paths.iter().map(|path| ("Path", cell(path.display()))));
    let label = if change.state == ChangeState::Open { "Not yet" } else { "Why" };
    lines.extend(change.reason.iter().map(|reason| (label, cell(reason))));
    lines.extend(change.problem.iter().map(|problem| ("Problem", Cell::toned(problem, Tone::Bad))));
    table(lines.into_iter().map(|(label, value)| [cell(label), value]))
}
