//! The first screen: what needs someone, what could not be rescued, and every branch.

use std::collections::HashMap;

use askama::Template;
use hyper::StatusCode;
use vsup_model::label::Assignment;

use super::page::{Frame, Problem, number, render};
use super::state;
use super::state::{FILTERS, Filter, State};
use super::view::{View, version_order};
use crate::http::Response;
use crate::report::{BranchReport, Fleet, Listed};

const PAGE_ROWS: usize = 50;
const SUMMARY_ROWS: usize = 4;
const LABELS_SHOWN: usize = 3;
/// The most choices in a menu. A search finds the others.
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
    versions: Vec<&'a str>,
    matches: usize,
    rows: Vec<Row>,
    /// Counted from 0, as is `page`.
    first_row: usize,
    page: usize,
    pages: usize,
}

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

pub fn page(frame: &Frame, fleet: &Fleet, view: &View) -> Result<Response, Problem> {
    let all: Vec<_> = fleet.listed().collect();
    let matching = |filter: &Filter| {
        let holds = filter.holds;
        all.iter().filter(move |branch| holds(fleet, branch))
    };
    let summary = |filter: &Filter| {
        let mut branches: Vec<_> = matching(filter).collect();
        branches.sort_by_cached_key(|branch| branch.urgency());
        Summary {
            count: branches.len(),
            rows: branches
                .iter()
                .take(SUMMARY_ROWS)
                .map(|branch| row(fleet, view, branch))
                .collect(),
        }
    };
    let labels =
        all.iter().flat_map(|branch| branch.labels).map(|(name, value)| (&**name, &**value));
    let labels = commonest(labels).into_iter().map(|(name, value)| format!("{name}={value}"));
    let mut versions = commonest(all.iter().filter_map(Listed::version));
    if !view.version.is_empty() && !versions.contains(&&*view.version) {
        versions.push(&view.version);
    }
    versions.sort_by_key(|version| version_order(version));
    let selected = view.select(fleet, all.clone());
    let pages = selected.len().div_ceil(PAGE_ROWS).max(1);
    let page = view.page.min(pages - 1);
    let overview = Overview {
        frame,
        view,
        filters: FILTERS,
        known: all.len(),
        attention: summary(&state::ATTENTION),
        not_rescuable: summary(&state::NOT_RESCUABLE),
        in_maintenance: matching(&state::MAINTENANCE).count(),
        acknowledged: matching(&state::ACKNOWLEDGED).count(),
        unproven: matching(&state::UNPROVEN).count(),
        labels: labels.collect(),
        chosen_labels: view
            .labels
            .iter()
            .map(|Assignment(name, value)| format!("{name}={value}"))
            .collect(),
        versions,
        matches: selected.len(),
        rows: selected
            .iter()
            .skip(page * PAGE_ROWS)
            .take(PAGE_ROWS)
            .map(|branch| row(fleet, view, branch))
            .collect(),
        first_row: page * PAGE_ROWS,
        page,
        pages,
    };
    Ok(render(StatusCode::OK, &overview))
}

fn row(fleet: &Fleet, view: &View, branch: &Listed) -> Row {
    let report = fleet.report(branch);
    let why = report
        .cause
        .as_ref()
        .or(report.rescuable_reason.as_ref())
        .or(report.update_problem.as_ref());
    let why = why.map_or("", String::as_str);
    let labels = branch.labels.iter().take(LABELS_SHOWN).map(|(name, value)| {
        (name.to_string(), value.clone(), view.with_label(Assignment(name.clone(), value.clone())))
    });
    Row {
        state: State::of(fleet, branch),
        why: format!("{why:.CAUSE_CHARS$}{}", why.chars().nth(CAUSE_CHARS).map_or("", |_| "…")),
        labels: labels.collect(),
        report,
    }
}

/// The [`MAX_CHOICES`] commonest values, sorted by value.
fn commonest<T: Ord + std::hash::Hash + Copy>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut counts = HashMap::<T, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    let mut counts: Vec<_> =
        counts.into_iter().map(|(value, count)| (usize::MAX - count, value)).collect();
    if counts.len() > MAX_CHOICES {
        counts.select_nth_unstable(MAX_CHOICES);
    }
    let mut values: Vec<_> = counts.into_iter().take(MAX_CHOICES).map(|(_, value)| value).collect();
    values.sort_unstable();
    values
}
