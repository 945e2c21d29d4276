//! The console's list of incidents, and the row that shows one.

use askama::Template;
use hyper::StatusCode;
use vsup_model::alarm::Alarm;

use super::link;
use super::page::{Frame, Problem, number, render};
use super::state::State;
use crate::http::Response;
use crate::operations::incidents::{Incident, ListIncidents};
use crate::operations::{Actor, Operations};
use crate::store::incidents::{Trait, TraitKind};

const PAGE_ROWS: usize = 50;
/// The height of the chart's tallest bar, in the units of its SVG.
const CHART_HEIGHT: usize = 40;

#[derive(Template)]
#[template(path = "incidents.html")]
struct IncidentsPage<'a> {
    frame: &'a Frame,
    rows: Vec<IncidentRow>,
    next: Option<String>,
}

pub struct IncidentRow {
    pub incident: Incident,
    pub state: State,
}

pub fn page(
    operations: &Operations,
    actor: &Actor,
    frame: &Frame,
    cursor: Option<String>,
) -> Result<Response, Problem> {
    let page = operations.run(actor, ListIncidents { limit: Some(PAGE_ROWS), cursor })?.output;
    let rows = page.items.into_iter().map(IncidentRow::new).collect();
    Ok(render(StatusCode::OK, &IncidentsPage { frame, rows, next: page.next }))
}

impl IncidentRow {
    pub fn new(incident: Incident) -> Self {
        Self { state: State::of_alarm(&incident.alarm), incident }
    }

    pub fn is_about_branches(&self) -> bool {
        self.incident.alarm != Alarm::ControllerDown
    }

    /// Each bar of the chart, as its top edge and its height.
    pub fn bars(&self) -> Vec<(usize, usize)> {
        let most = self.incident.fell.iter().copied().max().unwrap_or_default().max(1);
        let heights = self.incident.fell.iter().map(|count| (count * CHART_HEIGHT).div_ceil(most));
        heights.map(|height| (CHART_HEIGHT - height, height)).collect()
    }

    /// A trait's title, and the list of all branches that have it, if one can be asked for.
    pub fn title_and_link(&self, shared: &Trait) -> (String, Option<String>) {
        let value = &shared.value;
        let list_by = |filter| Some(link("./", &[(filter, value)]));
        match shared.kind {
            TraitKind::Release => (format!("release {value}"), list_by("release")),
            TraitKind::Version => (format!("vsup {value}"), list_by("version")),
            TraitKind::Label => (value.replacen('=', " ", 1), list_by("label")),
            TraitKind::Network => (format!("network {value}"), None),
        }
    }
}
