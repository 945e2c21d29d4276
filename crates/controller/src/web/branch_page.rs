//! One branch: why it is in trouble, how to get in, and its past.

use askama::Template;
use hyper::StatusCode;
use vsup_host::store::off_loop;
use vsup_model::label::Assignment;
use vsup_model::text::shell_word;

use super::page::{Frame, Problem, render};
use super::state::State;
use super::strip::{Mark, Strip};
use crate::Shared;
use crate::enrolment::audit::Audit;
use crate::http::Response;
use crate::orders::MAX_NOTE_CHARS;
use crate::policy::alarm_table::Past;
use crate::policy::record::Latest;
use crate::report::BranchReport;

const HISTORY_ROWS: usize = 50;
const AUDIT_ROWS: u64 = 20;
/// Only this many of the history's rows show their output.
const OUTPUTS_SHOWN: usize = 5;

#[derive(Template)]
#[template(path = "branch.html")]
struct BranchPage<'a> {
    frame: &'a Frame,
    report: BranchReport,
    state: State,
    /// The active alarms, each with the output that came with it.
    alarms: Vec<(&'a Latest, Vec<String>)>,
    /// The query that names this branch.
    query: String,
    /// The name as a shell and `vsup controller` take it.
    argument: String,
    labels: Vec<(String, String)>,
    strip: Option<Strip>,
    history: Vec<Past>,
    audit: Vec<Audit>,
}

pub async fn page(shared: &Shared, frame: &Frame, name: &str) -> Result<Response, Problem> {
    let unknown = || {
        let text = format!(
            "There is no branch “{name:.255}”. It may have been renamed or revoked; search for its chassis id, or see the audit log."
        );
        Problem::new(StatusCode::NOT_FOUND, text)
    };
    let name =
        shared.with_fleet(|fleet| Some(fleet.find(name)?.name.to_owned())).ok_or_else(unknown)?;
    let store = shared.readable_store();
    let listed = name.clone();
    let past =
        off_loop(move || Ok((store.history(&listed)?, store.audit(Some(&listed), AUDIT_ROWS)?)))
            .await;
    let (mut history, audit) = past.map_err(Problem::of_store)?;
    history.reverse();
    shared.with_fleet(|fleet| {
        let branch = fleet.find(&name).ok_or_else(unknown)?;
        // A raise is found in the history by its epoch and number, which a rename leaves as they
        // are.
        let output = |latest: &Latest| {
            let is_raise = |past: &&Past| {
                past.event.as_ref().is_some_and(|event| {
                    (&event.epoch, event.seq) == (&latest.event.epoch, latest.event.seq)
                })
            };
            history.iter().filter(is_raise).flat_map(|past| past.output.clone()).collect()
        };
        let alarms = branch.record.active().map(|latest| (latest, output(latest))).collect();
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
            report: fleet.report(&branch),
            state: State::of(fleet, &branch),
            alarms,
            query: frame.link(&name).replacen("branch", "", 1),
            argument: format!(
                "{}{}",
                if name.starts_with('-') { "-- " } else { "" },
                shell_word(&name)
            ),
            labels: branch.labels.iter().map(label).collect(),
            strip: Strip::of(branch.record, fleet.now),
            history,
            audit,
        };
        Ok(render(StatusCode::OK, &page))
    })
}
