//! The operation that lists the incidents: the active alarms, grouped by their cause.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;
use vsup_model::time::WallTime;

use super::lists::{bad_cursor, page_size};
use super::{Call, Error, List, Method, Operation, Reach, Role};
use crate::store::incidents::{self, Counts, Fall, Trait};
use crate::store::lists::Vantage;
use crate::store::sql::Tx;

const CHART_STEPS: u64 = 24;
const EXAMPLES: usize = 5;

/// Lists the incidents. Those that someone has yet to acknowledge come first, and among them the
/// gravest and largest.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListIncidents {
    /// The size of a page: 100 by default, and at most 1,000.
    #[schemars(range(min = 1, max = 1000))]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

/// Field names are a contract: add, never rename.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub id: String,
    #[schemars(with = "String")]
    pub alarm: Alarm,
    pub cause: String,
    pub service: Option<String>,
    pub exit: Option<String>,
    /// How many branches have the alarm, and on how many of those it is acknowledged, or muted.
    pub branches: usize,
    pub acknowledged: usize,
    pub muted: usize,
    /// The first branches that fell.
    pub examples: Vec<String>,
    pub shared: Vec<Trait>,
    /// When the first and the last branch fell. A silent branch fell at its last contact.
    #[schemars(with = "String")]
    pub first: WallTime,
    #[schemars(with = "String")]
    pub last: WallTime,
    /// How many branches fell in each `step_seconds` from `first` on.
    pub fell: Vec<usize>,
    pub step_seconds: u64,
}

impl Operation for ListIncidents {
    type Output = List<Incident>;
    const NAME: &str = "list_incidents";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "incidents");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let count = page_size(self.limit)?;
        let start: usize =
            self.cursor.map_or(Ok(0), |cursor| cursor.parse()).map_err(|_| bad_cursor())?;
        let end = start.saturating_add(count);
        call.view(|tx, vantage| {
            let all = incidents::all(tx, vantage)?;
            let page =
                all.iter().skip(start).take(count).map(|counts| describe(tx, vantage, counts));
            let next = (all.len() > end).then(|| end.to_string());
            Ok(List { items: page.collect::<Result<_, _>>()?, next })
        })
    }
}

pub fn describe(tx: &Tx, vantage: &Vantage, counts: &Counts) -> anyhow::Result<Incident> {
    let work_out = || {
        let cause = incidents::first_event(tx, vantage, &counts.incident)?.cause;
        let falls = incidents::falls(tx, vantage, &counts.incident)?;
        let first = falls.first().map(|fall| fall.fell_at).unwrap_or_default();
        let last = falls.last().map(|fall| fall.fell_at).unwrap_or_default();
        let step_seconds = last.seconds_since(first) / CHART_STEPS + 1;
        let in_words = match (&cause.service, &cause.exit) {
            _ if counts.branches == 1 => cause.summary(),
            _ if counts.alarm == Alarm::Silent => {
                "they stopped calling at about the same time".into()
            }
            (Some(service), Some(exit)) => format!("{service}, {exit}"),
            _ => cause.summary(),
        };
        let incident = Incident {
            id: counts.incident.to_string(),
            alarm: counts.alarm,
            cause: in_words,
            service: cause.service,
            exit: cause.exit,
            branches: counts.branches,
            acknowledged: counts.acknowledged,
            muted: counts.muted,
            shared: incidents::traits(tx, vantage, counts)?,
            first,
            last,
            fell: histogram(&falls, first, Duration::from_secs(step_seconds)),
            step_seconds,
            examples: falls.into_iter().take(EXAMPLES).map(|fall| fall.name).collect(),
        };
        Ok((incident, counts.branches))
    };
    vantage.tallies.get(format!("incident {} {:?}", counts.incident, vantage.scope), work_out)
}

fn histogram(falls: &[Fall], first: WallTime, step: Duration) -> Vec<usize> {
    let mut steps = Vec::new();
    for fall in falls {
        let index = fall.fell_at.since(first).div_duration_f64(step) as usize;
        steps.resize(steps.len().max(index + 1), 0);
        steps[index] += 1;
    }
    steps
}
