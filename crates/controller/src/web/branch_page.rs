//! The console's page for one branch: its alarms, how to log in to it, and its history.

use askama::Template;
use hyper::StatusCode;
use vsup_model::label::{Assignment, LabelName};

use super::page::{Frame, Problem, render};
use super::state::State;
use super::strip::{Mark, Strip};
use super::view::View;
use super::{bulk, field, link};
use crate::branch_state;
use crate::config::{ControllerConfig, as_argument};
use crate::enrolment::audit::Audit;
use crate::http::Response;
use crate::operations::lists::find;
use crate::operations::orders::MAX_NOTE_CHARS;
use crate::operations::sessions::Session;
use crate::operations::{Actor, Call, Error, ErrorKind, Role, sessions};
use crate::policy::ledger::{Ledger, Past};
use crate::policy::mute::Mute;
use crate::policy::record::Latest;
use crate::report::{self, BranchReport};
use crate::store::lists::{Selection, Sort, Vantage};
use crate::store::sql::Tx;
use crate::store::{audit, branches, downtimes, history, ledgers, lists, logins};
use crate::terminal_output;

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
    ledger: &'a Ledger,
    state: State,
    /// What has changed about the branch since the visitor first asked for it, or what an order did.
    notices: Vec<String>,
    /// The address from which the open page is refreshed. It has the branch's id, so that the page
    /// stays with the branch, and the name and the box that the visitor began with.
    source: String,
    /// The active alarms, each with the lines of output that the branch sent with it.
    alarms: Vec<(&'a Latest, Vec<String>)>,
    /// The mute that is in force, if the visitor may see it.
    mute: Option<&'a Mute>,
    /// The URL query that selects this branch by its id.
    query: String,
    /// The branch's name, quoted for pasting into a `vsup controller` command in a shell.
    argument: String,
    labels: Vec<(String, String)>,
    strip: Option<Strip>,
    /// Why there is no strip.
    lack_of_check_ins: &'static str,
    history: Vec<Past>,
    audit: Vec<Audit>,
    sessions: Vec<Session>,
    /// Whether the visitor is an operator of this branch.
    may_act: bool,
}

pub fn page(call: &mut Call, frame: &Frame, query: &str) -> Result<Response, Problem> {
    let parameter = |name| field(query.as_bytes(), name);
    let wanted = parameter("name").unwrap_or_default();
    let unknown = || {
        let text = format!(
            "There is no branch “{wanted:.255}”. Search for its chassis id, or see the audit log."
        );
        Problem::new(StatusCode::NOT_FOUND, text)
    };
    let config = call.running_config();
    let actor = call.actor;
    let found = call.view(|tx, vantage| {
        let ledger = find_even_renamed(tx, vantage, actor, &wanted)?;
        let id = ledger.subject.id.to_string();
        let logins = logins::Filter { branch: Some(&id), ..Default::default() };
        let report = report::of_ledgers(tx, config, vantage, std::slice::from_ref(&ledger))?.pop();
        let entries = audit::Filter { branch: Some(&id), ..Default::default() };
        Ok((
            history::of(tx, ledger.subject.id)?,
            audit::latest(tx, &vantage.scope, &entries, AUDIT_ROWS)?,
            sessions::latest(tx, actor, &logins, SESSION_ROWS)?,
            Strip::of(&ledger.record, &downtimes::all(tx)?, frame.now),
            report.ok_or_else(|| tx.unreadable())?,
            ledger,
        ))
    });
    let found = found
        .map_err(|error| if error.kind == ErrorKind::NotFound { unknown() } else { error.into() });
    let (mut history, entries, sessions, strip, report, ledger) = found?;
    history.reverse();
    let alarms =
        ledger.record.active().map(|latest| (latest, take_output(&mut history, latest))).collect();
    history.truncate(HISTORY_ROWS);
    for (index, past) in history.iter_mut().filter(|past| !past.output.is_empty()).enumerate() {
        past.output =
            if index < OUTPUTS_SHOWN { terminal_output::plain(&past.output) } else { Vec::new() };
    }
    let label = |(name, value): (&LabelName, &String)| {
        (
            format!("{name}: {value}"),
            View::default().with_label(Assignment(name.clone(), value.clone())),
        )
    };
    let asked_as = Some(wanted).filter(|wanted| *wanted != report.id);
    let first_name = parameter("was").or(asked_as).unwrap_or(report.branch.clone());
    let first_box = parameter("box").unwrap_or(report.chassis_id.clone());
    let mute = ledger.longest_mute(frame.now);
    let page = BranchPage {
        frame,
        state: State::of(&report),
        notices: changes(&report, &first_name, &first_box).chain(bulk::outcome(query)).collect(),
        source: link("branch", &[("name", &report.id), ("was", &first_name), ("box", &first_box)]),
        query: link("", &[("name", &report.id)]),
        argument: as_argument(&report.branch),
        lack_of_check_ins: lack_of_check_ins(config, &report),
        report,
        ledger: &ledger,
        alarms,
        mute: mute.filter(|mute| actor.scope(Role::Viewer).contains_all(&mute.reach)),
        sessions,
        may_act: actor.may(Role::Operator, &ledger.subject.labels),
        labels: ledger.subject.labels.iter().map(label).collect(),
        strip,
        history,
        audit: entries.into_iter().map(|row| row.entry.audit).collect(),
    };
    Ok(render(StatusCode::OK, &page))
}

/// Finds the branch of this name or id, or else one that has had this name.
fn find_even_renamed(
    tx: &Tx,
    vantage: &Vantage,
    actor: &Actor,
    name: &str,
) -> anyhow::Result<Ledger> {
    let error = match find(tx, actor, name, Role::Viewer) {
        Err(error) if error.is::<Error>() && !name.trim().is_empty() => error,
        outcome => return outcome,
    };
    for state in [None, Some(branch_state::State::Revoked)] {
        let selection = Selection { search: name.into(), state, ..Selection::default() };
        let ids = lists::page(tx, vantage, &selection, (Sort::Name, false), 0..ledgers::PAGE)?;
        if let Some(row) = branches::load(tx, &ids)?.iter().find(|row| row.was_called(name)) {
            return find(tx, actor, &row.id.to_string(), Role::Viewer);
        }
    }
    Err(error)
}

fn changes(
    report: &BranchReport,
    first_name: &str,
    first_box: &str,
) -> impl Iterator<Item = String> + use<> {
    let is_renamed = first_name.to_lowercase() != report.branch.to_lowercase();
    let renamed = format!(
        "“{first_name:.255}” has been renamed. This is the same branch, under its new name."
    );
    let replaced =
        format!("The chassis id has changed from “{first_box:.255}” since this page was opened.");
    is_renamed
        .then_some(renamed)
        .into_iter()
        .chain((first_box != report.chassis_id).then_some(replaced))
}

/// Takes the output of an active alarm out of `history`, which has the latest line first. An event
/// keeps its epoch and sequence number when its branch is renamed, and when it is raised again.
fn take_output(history: &mut [Past], latest: &Latest) -> Vec<String> {
    let is_raise = |past: &&mut Past| {
        let event = past.event.as_ref();
        event.is_some_and(|event| {
            (&event.epoch, event.seq) == (&latest.event.epoch, latest.event.seq)
        })
    };
    let outputs = history.iter_mut().filter(is_raise).map(|past| std::mem::take(&mut past.output));
    let newest = Vec::from_iter(outputs).into_iter().find(|output| !output.is_empty());
    terminal_output::plain(&newest.unwrap_or_default())
}

fn lack_of_check_ins(config: &ControllerConfig, report: &BranchReport) -> &'static str {
    if report.revoked_at.is_some() {
        "A revoked branch cannot check in."
    } else if report.via.is_some() {
        "This branch checks in with its hub."
    } else if config.check_in.is_none() {
        "The controller's config has no check_in, so no branch checks in."
    } else if report.awaited {
        "Its box has not joined yet."
    } else if report.last_seen.is_none() {
        "None has come yet. The box checks in within a minute, once it has its snapshot and vsup runs."
    } else {
        "It has called, but has not checked in. If its snapshot is from before check_in was set, import a new one."
    }
}
