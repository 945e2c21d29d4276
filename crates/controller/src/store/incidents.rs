//! The queries that group the active alarms into incidents, and find what their branches share.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent};
use vsup_model::label::folded;
use vsup_model::time::WallTime;

use super::lists::{self, Selection, Vantage};
use super::sql::{Bindings, Tx};
use crate::enrolment::BranchId;
use crate::policy::incident::IncidentId;

/// A trait counts if so many percent of the incident's branches have it, and that is so many points
/// more than among the other branches.
const LEAST_PERCENT: usize = 80;
const LEAST_LEAD: usize = 25;
const MOST_TRAITS: usize = 3;

#[derive(Deserialize)]
pub struct Counts {
    pub incident: IncidentId,
    pub alarm: Alarm,
    pub branches: usize,
    pub acknowledged: usize,
    pub muted: usize,
}

#[derive(Deserialize)]
pub struct Fall {
    pub name: String,
    pub fell_at: WallTime,
}

/// What most branches of an incident have, and fewer of the other branches.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Trait {
    pub kind: TraitKind,
    /// A label is written `NAME=VALUE`.
    pub value: String,
    /// How many of the incident's branches have it.
    pub branches: usize,
    /// How many of the other branches have it, and how many those are in all.
    pub others: usize,
    pub of_others: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TraitKind {
    Release,
    /// The version of vsup.
    Version,
    Network,
    Label,
}

vsup_model::text::display_as_serialized!(TraitKind);

#[derive(Deserialize)]
struct Common {
    value: String,
    branches: usize,
}

/// Returns every incident. Those that someone has yet to acknowledge come first, and among them
/// the gravest and largest.
pub fn all(tx: &Tx, vantage: &Vantage) -> Result<Vec<Counts>> {
    let mut bindings = Bindings::default();
    let select = format!(
        "SELECT incident, alarm, count(*) AS branches, count(ack) AS acknowledged,
            count(*) FILTER (WHERE is_muted) AS muted {} GROUP BY incident, alarm",
        visible_alarms(vantage, None, &mut bindings)
    );
    let mut all: Vec<Counts> = tx.select(&select, bindings)?;
    all.sort_by_key(|counts| {
        let is_handled = counts.acknowledged == counts.branches;
        (is_handled, counts.alarm, std::cmp::Reverse(counts.branches), counts.incident.clone())
    });
    Ok(all)
}

/// Returns when each branch of the incident fell, the earliest first.
pub fn falls(tx: &Tx, vantage: &Vantage, incident: &IncidentId) -> Result<Vec<Fall>> {
    let mut bindings = Bindings::default();
    let alarms = visible_alarms(vantage, Some(incident), &mut bindings);
    tx.select(&format!("SELECT name, fell_at {alarms} ORDER BY fell_at, name_key"), bindings)
}

pub fn first_event(tx: &Tx, vantage: &Vantage, incident: &IncidentId) -> Result<AlarmEvent> {
    let mut bindings = Bindings::default();
    let alarms = visible_alarms(vantage, Some(incident), &mut bindings);
    tx.one(&format!("SELECT event {alarms} ORDER BY fell_at, name_key LIMIT 1"), bindings)
}

/// Returns what has an alarm of this incident, but is in no list of branches: a member of the
/// fleet, or the group of many silent branches.
pub fn unlisted(tx: &Tx, incident: &IncidentId) -> Result<Vec<BranchId>> {
    let select = "SELECT id FROM alarms JOIN branches ON id = branch_id
        WHERE is_raised AND incident = $1 AND kind = 'group'";
    tx.select(select, incident)
}

/// Returns what sets the incident's branches apart, the most telling first.
pub fn traits(tx: &Tx, vantage: &Vantage, counts: &Counts) -> Result<Vec<Trait>> {
    let listed = lists::count(tx, vantage, &Selection::default())?;
    let of_others = listed.saturating_sub(counts.branches);
    if counts.branches < 2 || of_others == 0 {
        return Ok(Vec::new());
    }
    let mut traits = Vec::new();
    for kind in [TraitKind::Release, TraitKind::Network, TraitKind::Label, TraitKind::Version] {
        for Common { value, branches } in common_values(tx, vantage, counts, kind)? {
            let in_all =
                vantage.tallies.get(format!("{kind} {value:?} {:?}", vantage.scope), || {
                    Ok((count_with(tx, vantage, kind, &value)?, listed))
                })?;
            let others = in_all.saturating_sub(branches);
            traits.push(Trait { kind, value, branches, others, of_others });
        }
    }
    let lead = |it: &Trait| {
        (100 * it.branches / counts.branches).saturating_sub(100 * it.others / of_others)
    };
    traits.retain(|it| lead(it) >= LEAST_LEAD);
    traits.sort_by_key(|it| std::cmp::Reverse(lead(it)));
    traits.truncate(MOST_TRAITS);
    Ok(traits)
}

fn common_values(
    tx: &Tx,
    vantage: &Vantage,
    counts: &Counts,
    kind: TraitKind,
) -> Result<Vec<Common>> {
    let mut bindings = Bindings::default();
    let members =
        format!("SELECT id {}", visible_alarms(vantage, Some(&counts.incident), &mut bindings));
    let grouped = match kind {
        TraitKind::Label => format!(
            "SELECT name || '=' || min(value) AS value, count(*) AS branches FROM labels
             WHERE branch_id IN ({members}) GROUP BY name, value_key"
        ),
        TraitKind::Release | TraitKind::Version | TraitKind::Network => format!(
            "SELECT {kind} AS value, count(*) AS branches FROM branches
             WHERE id IN ({members}) AND {kind} <> '' GROUP BY {kind}"
        ),
    };
    let least = bindings.bind((counts.branches * LEAST_PERCENT).div_ceil(100));
    tx.select(&format!("{grouped} HAVING count(*) >= {least} ORDER BY 1"), bindings)
}

fn count_with(tx: &Tx, vantage: &Vantage, kind: TraitKind, value: &str) -> Result<usize> {
    let mut bindings = Bindings::default();
    let (table, id, has_it) = match value.split_once('=').filter(|_| kind == TraitKind::Label) {
        Some((name, value)) => {
            let has_it = format!(
                "name = {} AND value_key = {}",
                bindings.bind(name),
                bindings.bind(folded(value))
            );
            ("labels", "branch_id", has_it)
        }
        None => ("branches", "id", format!("{kind} = {}", bindings.bind(value))),
    };
    let is_visible = vantage.scope.condition(id, &mut bindings);
    let select =
        format!("SELECT count(*) FROM {table} WHERE is_listed AND {has_it} AND {is_visible}");
    tx.one(&select, bindings)
}

/// The `FROM` and `WHERE` of a query for the active alarms that the actor may see.
fn visible_alarms(
    vantage: &Vantage,
    incident: Option<&IncidentId>,
    bindings: &mut Bindings,
) -> String {
    let of_incident = incident.map(|id| format!("AND incident = {}", bindings.bind(id)));
    format!(
        "FROM alarms CROSS JOIN branches WHERE id = branch_id AND is_raised
         AND (is_listed OR alarm = '{}') AND {} {}",
        Alarm::ControllerDown,
        vantage.scope.condition("id", bindings),
        of_incident.unwrap_or_default()
    )
}
