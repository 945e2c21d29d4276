//! The console's page for one branch: its alarms, how to log in to it, and its history.

use askama::Template;
use hyper::StatusCode;
use vsup_model::label::Assignment;

use super::page::{Frame, Problem, render};
use super::state::State;
use super::strip::{Mark, Strip};
use crate::config::as_argument;
use crate::enrolment::audit::Audit;
use crate::http::Response;
use crate::operations::lists::find;
use crate::operations::orders::MAX_NOTE_CHARS;
use crate::operations::sessions::Session;
use crate::operations::{Call, ErrorKind, Role, sessions};
use crate::policy::ledger::Past;
use crate::policy::record::Latest;
use crate::report;
use crate::report::BranchReport;
use crate::store::{audit, history, logins};

const HISTORY_ROWS: usize = 50;
const AUDIT_ROWS: usize = 20;
const SESSION_ROWS: usize = 5;
/// How many of the newest history rows that have captured output show that output on the page.
const OUTPUTS_SHOWN: usize = 5;

#[derive(Template)]
#[template(path = "branch.html")]
struct BranchPage<'a> {
    frame: &'a Frame,
    report: BranchReport,
    state: State,
    /// The active alarms, each with the lines of output that the branch sent when it raised the
    /// alarm.
    alarms: Vec<(&'a Latest, Vec<String>)>,
    /// The URL query that selects this branch, such as `?name=north`.
    query: String,
    /// The branch's name, quoted for pasting into a `vsup controller` command in a shell.
    argument: String,
    labels: Vec<(String, String)>,
    strip: Option<Strip>,
    history: Vec<Past>,
    audit: Vec<Audit>,
    sessions: Vec<Session>,
    /// Whether the visitor is an operator of this branch.
    may_act: bool,
}

pub fn page(call: &mut Call, frame: &Frame, name: &str) -> Result<Response, Problem> {
    let unknown = || {
        let text = format!(
            "There is no branch “{name:.255}”. It may have been renamed; search for its chassis id, or see the audit log."
        );
        Problem::new(StatusCode::NOT_FOUND, text)
    };
    let config = call.running_config();
    let actor = call.actor;
    let found = call.view(|tx, vantage| {
        let ledger = find(tx, actor, name, Role::Viewer)?;
        let logins = logins::Filter { branch: Some(name), ..Default::default() };
        let report = report::of_ledgers(tx, config, vantage, std::slice::from_ref(&ledger))?.pop();
        let entries = audit::latest(
            tx,
            &vantage.scope,
            &audit::Filter { branch: Some(name), ..Default::default() },
            AUDIT_ROWS,
        )?;
        Ok((
            history::of(tx, ledger.subject.id)?,
            entries,
            sessions::latest(tx, actor, &logins, SESSION_ROWS)?,
            report.ok_or_else(|| tx.unreadable())?,
            ledger,
        ))
    });
    let found = found
        .map_err(|error| if error.kind == ErrorKind::NotFound { unknown() } else { error.into() });
    let (mut history, entries, sessions, report, ledger) = found?;
    let name = &ledger.subject.name;
    history.reverse();
    // Find the output of an active alarm in the history entry of the event that raised it. Match
    // the event by its epoch and sequence number, which do not change when the branch is renamed.
    let output = |latest: &Latest| {
        let is_raise = |past: &&Past| {
            past.event.as_ref().is_some_and(|event| {
                (&event.epoch, event.seq) == (&latest.event.epoch, latest.event.seq)
            })
        };
        history.iter().filter(is_raise).flat_map(|past| past.output.clone()).collect()
    };
    let alarms = ledger.record.active().map(|latest| (latest, output(latest))).collect();
    history.truncate(HISTORY_ROWS);
    let with_output = history.iter_mut().filter(|past| !past.output.is_empty());
    for past in with_output.skip(OUTPUTS_SHOWN) {
        past.output.clear();
    }
    let label = |(name, value): (&vsup_model::label::LabelName, &String)| {
        let query =
            super::view::View::default().with_label(Assignment(name.clone(), value.clone()));
        (format!("{name}: {value}"), query)
    };
    let page = BranchPage {
        frame,
        state: State::of(&report),
        report,
        alarms,
        query: frame.link(name).replacen("branch", "", 1),
        argument: as_argument(name),
        sessions,
        may_act: actor.may(Role::Operator, &ledger.subject.labels),
        labels: ledger.subject.labels.iter().map(label).collect(),
        strip: Strip::of(&ledger.record, frame.now),
        history,
        audit: entries.into_iter().map(|row| row.entry.audit).collect(),
    };
    Ok(render(StatusCode::OK, &page))
}
