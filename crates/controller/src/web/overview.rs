//! The console's front page: the branches that need attention, those that could not be rescued, and
//! the list of all branches.

use askama::Template;
use hyper::StatusCode;
use vsup_model::label::Assignment;

use super::page::{Frame, Problem, number, render};
use super::state::{FILTERS, Filter, State};
use super::view::View;
use crate::http::Response;
use crate::operations::Call;
use crate::report;
use crate::report::BranchReport;
use crate::store::lists;
use crate::store::lists::{Selection, Sort};

const PAGE_ROWS: usize = 50;
const SUMMARY_ROWS: usize = 4;
const LABELS_SHOWN: usize = 3;
/// The most labels or versions that a filter menu offers. The user can find the others by
/// searching.
const MAX_CHOICES: usize = 200;
const CAUSE_CHARS: usize = 160;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    frame: &'a Frame,
    view: &'a View,
    filters: &'static [Filter],
    known: usize,
    attention: Summary,
    not_rescuable: Summary,
    in_maintenance: usize,
    acknowledged: usize,
    unproven: usize,
    labels: Vec<String>,
    chosen_labels: Vec<String>,
    versions: Vec<String>,
    matches: usize,
    rows: Vec<Row>,
    /// The position in the whole list of this page's first row. Both it and `page` count from 0.
    first_row: usize,
    page: usize,
    pages: usize,
}

#[derive(Default)]
struct Summary {
    count: usize,
    rows: Vec<Row>,
}

struct Row {
    report: BranchReport,
    state: State,
    why: String,
    /// Each label's name, its value, and the query that filters by it.
    labels: Vec<(String, String, String)>,
}

pub fn page(call: &mut Call, frame: &Frame, view: &View) -> Result<Response, Problem> {
    let config = call.running_config();
    let overview = call.view(|tx, vantage| {
        let rows = |selection: &Selection, order, range| -> anyhow::Result<Vec<Row>> {
            let reports = report::of(
                tx,
                config,
                vantage,
                &lists::page(tx, vantage, selection, order, range)?,
            )?;
            Ok(reports.into_iter().map(|report| row(view, report)).collect())
        };
        let known = lists::count(tx, vantage, &Selection::default())?;
        let matches =
            if view.is_filtered() { lists::count(tx, vantage, &view.selection)? } else { known };
        let pages = matches.div_ceil(PAGE_ROWS).max(1);
        let page = view.page.min(pages - 1);
        let first_row = page * PAGE_ROWS;
        let mut labels = lists::commonest_labels(tx, vantage, MAX_CHOICES)?;
        labels.sort();
        let mut versions = lists::versions(tx, vantage, MAX_CHOICES)?;
        let chosen_version = &view.selection.version;
        if !chosen_version.is_empty() && !versions.contains(chosen_version) {
            versions.push(chosen_version.clone());
        }
        let chosen_labels = view.selection.labels.iter();
        let mut overview = Overview {
            frame,
            view,
            filters: FILTERS,
            known,
            attention: Summary::default(),
            not_rescuable: Summary::default(),
            in_maintenance: 0,
            acknowledged: 0,
            unproven: 0,
            labels,
            chosen_labels: chosen_labels
                .map(|Assignment(name, value)| format!("{name}={value}"))
                .collect(),
            versions,
            matches,
            rows: rows(
                &view.selection,
                view.order(),
                first_row..matches.min(first_row + PAGE_ROWS),
            )?,
            first_row,
            page,
            pages,
        };
        let in_state = |state| Selection { state: Some(state), ..Selection::default() };
        let count = |state| lists::count(tx, vantage, &in_state(state));
        let summary = |state| -> anyhow::Result<Summary> {
            Ok(Summary {
                count: count(state)?,
                rows: rows(&in_state(state), (Sort::State, false), 0..SUMMARY_ROWS)?,
            })
        };
        // Every page of the list shows in its title how many branches need attention. The other
        // summaries appear only on the first page of the unfiltered list.
        overview.attention = summary(lists::State::Attention)?;
        if !view.is_filtered() && page == 0 {
            overview.not_rescuable = summary(lists::State::NotRescuable)?;
            overview.in_maintenance = count(lists::State::Maintenance)?;
            overview.acknowledged = count(lists::State::Acknowledged)?;
            overview.unproven = known
                .saturating_sub(overview.not_rescuable.count + lists::count_ready(tx, vantage)?);
        }
        Ok(overview)
    })?;
    Ok(render(StatusCode::OK, &overview))
}

fn row(view: &View, report: BranchReport) -> Row {
    let why = report
        .cause
        .as_ref()
        .or(report.rescuable_reason.as_ref())
        .or(report.update_problem.as_ref());
    let why = why.map_or("", String::as_str);
    let labels = report.labels.iter().take(LABELS_SHOWN).map(|(name, value)| {
        (name.to_string(), value.clone(), view.with_label(Assignment(name.clone(), value.clone())))
    });
    Row {
        state: State::of(&report),
        why: format!("{why:.CAUSE_CHARS$}{}", why.chars().nth(CAUSE_CHARS).map_or("", |_| "…")),
        labels: labels.collect(),
        report,
    }
}
