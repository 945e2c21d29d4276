//! The console's front page: the incidents, the branches that need attention, those that could not
//! be rescued, and the list of all branches.

use askama::Template;
use hyper::StatusCode;
use vsup_model::alarm::Alarm;
use vsup_model::label::Assignment;

use super::bulk::{Kind, branches};
use super::incidents::IncidentRow;
use super::menus::{self, Menu};
use super::page::{Frame, Problem, number, render};
use super::state::State as Badge;
use super::view::View;
use crate::branch_state::State;
use crate::config::ControllerConfig;
use crate::http::Response;
use crate::operations::incidents::describe;
use crate::operations::{Call, mutes};
use crate::report::{self, BranchReport};
use crate::store::lists::{Selection, Sort, Vantage};
use crate::store::sql::Tx;
use crate::store::{incidents, lists, search};

const PAGE_ROWS: usize = 50;
const SUMMARY_ROWS: usize = 4;
const INCIDENT_ROWS: usize = 3;
const LABELS_SHOWN: usize = 3;
const CAUSE_CHARS: usize = 160;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    frame: &'a Frame,
    view: &'a View,
    /// What the order has done that led here.
    outcome: Option<String>,
    known: usize,
    need_someone: usize,
    /// Only on the first page of the unfiltered list.
    summaries: Option<Summaries>,
    /// The incident that the list is filtered by, unless it is over.
    incident: Option<IncidentRow>,
    menus: Vec<Menu>,
    matches: usize,
    /// How many revoked branches the search would find.
    revoked_matches: usize,
    rows: Vec<Row>,
    /// The position in the whole list of this page's first row. Both it and `page` count from 0.
    first_row: usize,
    page: usize,
    pages: usize,
}

struct Summaries {
    /// The first incidents of several branches, and how many there are.
    incidents: Vec<IncidentRow>,
    incident_count: usize,
    attention: Summary,
    not_rescuable: Summary,
    in_maintenance: usize,
    acknowledged: usize,
    unproven: usize,
    /// What to do if no branch has proven its rescue.
    advice: Option<&'static str>,
    mutes: usize,
}

struct Summary {
    count: usize,
    /// How many of those are in the incidents that the page shows. `rows` leaves them out.
    in_incidents: usize,
    rows: Vec<Row>,
}

struct Row {
    report: BranchReport,
    state: Badge,
    why: String,
    /// Each label's name, its value, and the query that filters by it.
    labels: Vec<(String, String, String)>,
}

struct Reader<'a> {
    tx: &'a Tx<'a>,
    vantage: &'a Vantage,
    config: &'a ControllerConfig,
    view: &'a View,
}

pub fn page(
    call: &mut Call,
    frame: &Frame,
    view: &View,
    outcome: Option<String>,
) -> Result<Response, Problem> {
    let config = call.running_config();
    let selection = &view.selection;
    let overview = call.view(|tx, vantage| {
        let reader = Reader { tx, vantage, config, view };
        let known = reader.count(&Selection::default())?;
        let matches = if view.is_filtered() { reader.count(selection)? } else { known };
        let pages = matches.div_ceil(PAGE_ROWS).max(1);
        let page = view.page.min(pages - 1);
        let first_row = page * PAGE_ROWS;
        let need_someone = reader.count(&Selection::in_state(State::Attention))?;
        let is_first_screen = !view.is_filtered() && page == 0;
        let is_plain_search = !selection.search.is_empty() && selection.state.is_none();
        let revoked = Selection { state: Some(State::Revoked), ..selection.clone() };
        Ok(Overview {
            frame,
            view,
            outcome: outcome.clone(),
            known,
            need_someone,
            summaries: is_first_screen.then(|| reader.summaries(known)).transpose()?,
            incident: reader.chosen_incident()?,
            menus: menus::all(tx, vantage, selection)?,
            matches,
            revoked_matches: if is_plain_search { reader.count(&revoked)? } else { 0 },
            rows: reader.rows(
                selection,
                view.order(),
                first_row..matches.min(first_row + PAGE_ROWS),
            )?,
            first_row,
            page,
            pages,
        })
    })?;
    Ok(render(StatusCode::OK, &overview))
}

impl Reader<'_> {
    fn count(&self, selection: &Selection) -> anyhow::Result<usize> {
        lists::count(self.tx, self.vantage, selection)
    }

    fn rows(
        &self,
        selection: &Selection,
        order: (Sort, bool),
        range: std::ops::Range<usize>,
    ) -> anyhow::Result<Vec<Row>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let ids = lists::page(self.tx, self.vantage, selection, order, range)?;
        let reports = report::of(self.tx, self.config, self.vantage, &ids)?;
        Ok(reports.into_iter().map(|report| row(self.view, report)).collect())
    }

    fn chosen_incident(&self) -> anyhow::Result<Option<IncidentRow>> {
        let Some(id) = &self.view.selection.incident else { return Ok(None) };
        let chosen =
            incidents::all(self.tx, self.vantage)?.into_iter().find(|it| it.incident == *id);
        chosen
            .map(|counts| describe(self.tx, self.vantage, &counts).map(IncidentRow::new))
            .transpose()
    }

    fn summaries(&self, known: usize) -> anyhow::Result<Summaries> {
        let Self { tx, vantage, config, .. } = *self;
        let mut several = incidents::all(tx, vantage)?;
        several.retain(|counts| counts.branches > 1 && counts.alarm != Alarm::ControllerDown);
        let shown = several.iter().take(INCIDENT_ROWS);
        let apart_from = Vec::from_iter(shown.clone().map(|counts| counts.incident.clone()));
        let summary = |state| -> anyhow::Result<Summary> {
            let count = self.count(&Selection::in_state(state))?;
            let others = Selection { apart_from: apart_from.clone(), ..Selection::in_state(state) };
            let apart = if apart_from.is_empty() { count } else { self.count(&others)? };
            let rows = self.rows(&others, (Sort::State, false), 0..apart.min(SUMMARY_ROWS))?;
            Ok(Summary { count, in_incidents: count.saturating_sub(apart), rows })
        };
        let not_rescuable = summary(State::NotRescuable)?;
        let rescuable = self.count(&Selection::in_state(State::Rescuable))?;
        let unproven = match known.saturating_sub(not_rescuable.count + rescuable) {
            0 => 0,
            _ => self.count(&Selection::in_state(State::Unproven))?,
        };
        let described = shown.map(|counts| describe(tx, vantage, counts).map(IncidentRow::new));
        Ok(Summaries {
            incidents: described.collect::<Result<_, _>>()?,
            incident_count: several.len(),
            attention: summary(State::Attention)?,
            not_rescuable,
            in_maintenance: self.count(&Selection::in_state(State::Maintenance))?,
            acknowledged: self.count(&Selection::in_state(State::Acknowledged))?,
            unproven,
            advice: (rescuable == 0).then(|| advice_on_proof(config)),
            mutes: mutes::visible(tx, vantage)?.iter().filter(|mute| mute.in_force).count(),
        })
    }
}

fn advice_on_proof(config: &ControllerConfig) -> &'static str {
    match (config.check_in, &config.login) {
        (None, _) => {
            "A branch proves its rescue at a check-in, so set check_in in the controller's config."
        }
        (Some(_), None) => {
            "A check-in proves a rescue by logging in, so set login in the controller's config."
        }
        (Some(_), Some(_)) => {
            "A box proves its rescue at its first check-in, once it has its snapshot and vsup runs."
        }
    }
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
        state: Badge::of(&report),
        why: format!("{why:.CAUSE_CHARS$}{}", why.chars().nth(CAUSE_CHARS).map_or("", |_| "…")),
        labels: labels.collect(),
        report,
    }
}
