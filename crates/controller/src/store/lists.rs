//! The queries behind every list of branches: the command's, the API's and the console's.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent};
use vsup_model::label::{Assignment, LabelName};
use vsup_model::time::{Interval, WallTime};

use super::scope::{Scope, has_label};
use super::search;
use super::sql::{Bindings, Tx};
use super::summary::{URGENCY_BLOCKED, URGENCY_NONE, version_key};
use super::tallies::Tallies;
use crate::branch_state::State;
use crate::enrolment::BranchId;
use crate::policy::incident::IncidentId;
use crate::policy::pulses::Pulses;
use crate::policy::record::INTERVALS;

/// The facts that a query for a list of branches needs, and that are not in the database.
#[derive(Clone)]
pub struct Vantage {
    pub now: WallTime,
    /// How often branches should check in, according to the controller's config.
    pub interval: Option<Interval>,
    /// The addresses of the controllers that are running. A branch counts as connected only if its
    /// tunnel ends at one of these.
    pub running: Vec<String>,
    /// The branches that the actor may see. Every query here keeps to them.
    pub scope: Scope,
    /// The latest beats. Only a running controller has any.
    pub pulses: Arc<Mutex<Pulses>>,
    pub tallies: Tallies,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// Search words, separated by spaces. A branch matches if each word occurs in its columns
    /// `search_text` or `cause_text`.
    pub search: String,
    /// Revoked branches are selected only by their own state.
    pub state: Option<State>,
    pub labels: Vec<Assignment>,
    pub version: String,
    pub release: String,
    pub incident: Option<IncidentId>,
    /// Leaves out the branches that have an alarm of one of these incidents.
    pub apart_from: Vec<IncidentId>,
}

impl Selection {
    pub fn in_state(state: State) -> Self {
        Self { state: Some(state), ..Self::default() }
    }

    /// Names each filter, for people to read.
    pub fn in_words(&self) -> Vec<String> {
        let mut words = Vec::from_iter(self.incident.iter().map(|id| format!("incident {id}")));
        words.extend(self.state.map(|state| state.title().to_lowercase()));
        words.extend(self.labels.iter().map(|Assignment(name, value)| format!("{name}={value}")));
        let texts = [("release", &self.release), ("vsup", &self.version), ("search", &self.search)];
        let given = texts.into_iter().filter(|(_, text)| !text.is_empty());
        words.extend(given.map(|(title, text)| format!("{title} “{text:.128}”")));
        words
    }
}

/// One value of a label, as some branch spells it.
#[derive(Serialize, Deserialize)]
pub struct LabelValue {
    pub name: String,
    pub value: String,
    pub branches: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Sort {
    #[default]
    State,
    Name,
    Address,
    Version,
    Seen,
}

/// The values that the metrics endpoint reports for one branch.
#[derive(Deserialize)]
pub struct Gauges {
    pub name: String,
    pub version: String,
    pub last_seen: Option<WallTime>,
    pub last_drill: Option<WallTime>,
    /// Whether an operator could log in to rescue the branch: 1 for yes, 0 for no, and `None` if
    /// that is not known.
    pub rescuable: Option<i64>,
}

#[derive(Deserialize)]
pub struct Raised {
    pub name: String,
    pub alarm: Alarm,
}

#[derive(Deserialize)]
pub struct RaisedCount {
    pub alarm: Alarm,
    pub branches: usize,
}

/// Builds the SQL conditions of a query for branches, and collects their parameters.
struct Query<'a> {
    vantage: &'a Vantage,
    parameters: Bindings,
}

pub fn count(tx: &Tx, vantage: &Vantage, selection: &Selection) -> Result<usize> {
    let mut query = Query::new(vantage);
    let condition = query.condition(selection);
    query.count(tx, &format!("{selection:?}"), &condition)
}

pub fn page(
    tx: &Tx,
    vantage: &Vantage,
    selection: &Selection,
    (sort, is_reversed): (Sort, bool),
    rows: std::ops::Range<usize>,
) -> Result<Vec<BranchId>> {
    let columns: &[&str] = match sort {
        Sort::State => &["urgency", "alarm_since", "name_key"],
        Sort::Name => &["name_key"],
        Sort::Address => &["address_key", "name_key"],
        Sort::Version => &["version_key", "name_key"],
        Sort::Seen => &["seen_at", "name_key"],
    };
    let direction = if is_reversed { " DESC" } else { "" };
    let mut order = columns.join(&format!("{direction}, ")) + direction;
    let mut query = Query::new(vantage);
    let condition = query.condition(selection);
    if !selection.search.is_empty() && sort == Sort::State && !is_reversed {
        order = format!("{} DESC, {order}", query.is_exactly(&selection.search));
    }
    let limit = format!("LIMIT {} OFFSET {}", query.bind(rows.len()), query.bind(rows.start));
    tx.select(
        &format!("SELECT id FROM branches WHERE {condition} ORDER BY {order} {limit}"),
        query.parameters,
    )
}

/// Returns up to `count` of the selected branches, in the order of their names. `after` is the
/// lower-case name and the id of the previous page's last branch, or `None` for the first page.
pub fn after(
    tx: &Tx,
    vantage: &Vantage,
    selection: &Selection,
    after: Option<&(String, BranchId)>,
    count: usize,
) -> Result<Vec<BranchId>> {
    let mut query = Query::new(vantage);
    let mut condition = query.condition(selection);
    if let Some((name_key, id)) = after {
        condition +=
            &format!(" AND (name_key, id) > ({}, {})", query.bind(name_key), query.bind(id));
    }
    let limit = query.bind(count);
    let select =
        format!("SELECT id FROM branches WHERE {condition} ORDER BY name_key, id LIMIT {limit}");
    tx.select(&select, query.parameters)
}

/// Returns up to `count` values of each label, in the order of the labels' names and the values.
/// Values that differ only in case or spacing count as one.
pub fn label_values(tx: &Tx, vantage: &Vantage, count: usize) -> Result<Vec<LabelValue>> {
    let mut query = Query::new(vantage);
    let select = format!(
        "SELECT name, value, branches FROM (
            SELECT name, min(value) AS value, count(*) AS branches,
                row_number() OVER (PARTITION BY name ORDER BY value_key) AS place
            FROM labels WHERE is_listed AND {} GROUP BY name, value_key
         ) AS numbered WHERE place <= {} ORDER BY name, place",
        query.is_visible("branch_id"),
        query.bind(count)
    );
    let listed = self::count(tx, vantage, &Selection::default())?;
    let key = format!("{count} labels {:?}", vantage.scope);
    vantage.tallies.get(key, || Ok((tx.select(&select, query.parameters)?, listed)))
}

/// Returns the `count` commonest releases that branches report, in alphabetical order.
pub fn releases(tx: &Tx, vantage: &Vantage, count: usize) -> Result<Vec<String>> {
    let mut query = Query::new(vantage);
    let select = format!(
        "SELECT release FROM (SELECT release FROM branches WHERE is_listed AND release <> '' AND {}
         GROUP BY release ORDER BY count(*) DESC LIMIT {}) AS commonest ORDER BY release",
        query.is_visible("id"),
        query.bind(count)
    );
    let listed = self::count(tx, vantage, &Selection::default())?;
    let key = format!("{count} releases {:?}", vantage.scope);
    vantage.tallies.get(key, || Ok((tx.select(&select, query.parameters)?, listed)))
}

/// Returns up to `count` of the distinct versions that branches report, the lowest first.
pub fn versions(tx: &Tx, vantage: &Vantage, count: usize) -> Result<Vec<String>> {
    let next_after = |version: &str| {
        let mut query = Query::new(vantage);
        let select = format!(
            "SELECT version FROM branches WHERE is_listed AND version_key > {} AND {}
             ORDER BY version_key LIMIT 1",
            query.bind(version_key(version)),
            query.is_visible("id")
        );
        tx.first(&select, query.parameters)
    };
    let mut versions: Vec<String> = Vec::new();
    while versions.len() < count
        && let Some(version) = next_after(versions.last().map_or("", String::as_str))?
    {
        versions.push(version);
    }
    Ok(versions)
}

pub fn label_names(tx: &Tx, vantage: &Vantage, selection: &Selection) -> Result<Vec<LabelName>> {
    let mut query = Query::new(vantage);
    let selected = format!("SELECT id FROM branches WHERE {}", query.condition(selection));
    let select = format!("SELECT DISTINCT name FROM labels WHERE branch_id IN ({selected})");
    tx.select(&select, query.parameters)
}

pub fn gauges(tx: &Tx, vantage: &Vantage) -> Result<Vec<Gauges>> {
    let mut query = Query::new(vantage);
    let select = format!(
        "SELECT name, version, last_seen, last_drill,
            CASE WHEN {} THEN 0 WHEN {} THEN 1 END AS rescuable
         FROM branches JOIN statuses ON branch_id = id WHERE is_listed AND {} ORDER BY name_key",
        query.not_rescuable(),
        query.recently("proven"),
        query.is_visible("id")
    );
    tx.select(&select, query.parameters)
}

pub fn count_enrolled(tx: &Tx) -> Result<usize> {
    count_enrolled_in(tx, &Scope::whole_fleet())
}

pub fn count_enrolled_in(tx: &Tx, scope: &Scope) -> Result<usize> {
    let mut bindings = Bindings::default();
    let is_visible = scope.condition("id", &mut bindings);
    tx.one(
        &format!("SELECT count(*) FROM branches WHERE secret IS NOT NULL AND {is_visible}"),
        bindings,
    )
}

pub fn count_tunnels(tx: &Tx, vantage: &Vantage, member: &str) -> Result<usize> {
    let mut query = Query::new(vantage);
    let condition =
        format!("member = {} AND {}", query.bind(member), query.is_visible("branch_id"));
    tx.one(&format!("SELECT count(*) FROM tunnels WHERE {condition}"), query.parameters)
}

/// Returns up to `count` raised alarms, each with its branch's name. The most urgent branches come
/// first. Revoked branches, and the alarms that stand for a group of branches, are left out.
pub fn raised(tx: &Tx, vantage: &Vantage, count: usize) -> Result<Vec<Raised>> {
    let mut query = Query::new(vantage);
    let select = format!(
        "SELECT name, alarm FROM alarms JOIN branches ON id = branch_id
         WHERE is_raised AND is_listed AND {} ORDER BY urgency, name_key, alarm LIMIT {}",
        query.is_visible("id"),
        query.bind(count)
    );
    tx.select(&select, query.parameters)
}

/// Counts the alarms of [`raised`], by their kind.
pub fn count_raised(tx: &Tx, vantage: &Vantage) -> Result<Vec<RaisedCount>> {
    let mut query = Query::new(vantage);
    let select = format!(
        "SELECT alarm, count(*) AS branches FROM alarms JOIN branches ON id = branch_id
         WHERE is_raised AND (is_listed OR alarm = '{}') AND {} GROUP BY alarm",
        Alarm::ControllerDown,
        query.is_visible("id")
    );
    tx.select(&select, query.parameters)
}

/// Returns the raised alarms that say that a box still calls with a revoked branch's key, the
/// latest first.
pub fn revoked_callers(tx: &Tx, vantage: &Vantage) -> Result<Vec<AlarmEvent>> {
    let mut query = Query::new(vantage);
    let select = format!(
        "SELECT event FROM alarms CROSS JOIN branches WHERE is_raised AND alarm = {} AND id = branch_id
         AND revoked_at IS NOT NULL AND {} ORDER BY since DESC",
        query.bind(Alarm::AuthFailed),
        query.is_visible("id")
    );
    tx.select(&select, query.parameters)
}

/// Returns the raised alarms about members of the fleet.
pub fn members_down(tx: &Tx) -> Result<Vec<AlarmEvent>> {
    let select = "SELECT event FROM alarms WHERE is_raised AND alarm = $1 ORDER BY since";
    tx.select(select, Alarm::ControllerDown)
}

impl<'a> Query<'a> {
    fn new(vantage: &'a Vantage) -> Self {
        Self { vantage, parameters: Bindings::default() }
    }

    fn bind(&mut self, value: impl serde::Serialize) -> String {
        self.parameters.bind(value)
    }

    /// Counts the branches that meet `condition`. `meaning` must tell it from any other, but for
    /// the time and the scope.
    fn count(self, tx: &Tx, meaning: &str, condition: &str) -> Result<usize> {
        let select = format!("SELECT count(*) FROM branches WHERE {condition}");
        let key = format!("{meaning} {:?}", self.vantage.scope);
        self.vantage.tallies.count(key, || tx.one(&select, self.parameters))
    }

    /// The SQL condition that the actor may see the branch whose id is in `column`.
    fn is_visible(&mut self, column: &str) -> String {
        self.vantage.scope.condition(column, &mut self.parameters)
    }

    fn condition(&mut self, selection: &Selection) -> String {
        let kind = if selection.state == Some(State::Revoked) {
            "revoked_at IS NOT NULL AND kind = 'enrolled'"
        } else {
            "is_listed"
        };
        let mut conditions = vec![kind.to_owned(), self.is_visible("id")];
        conditions.extend(selection.state.map(|state| self.state(state)));
        if !selection.version.is_empty() {
            conditions
                .push(format!("version_key = {}", self.bind(version_key(&selection.version))));
        }
        for label in &selection.labels {
            conditions.push(has_label("id", label, &mut self.parameters));
        }
        if !selection.release.is_empty() {
            conditions.push(format!("release = {}", self.bind(&selection.release)));
        }
        conditions.extend(selection.incident.iter().map(|id| self.has_alarm("incident", id)));
        let apart = selection.apart_from.iter();
        conditions.extend(apart.map(|id| format!("NOT {}", self.has_alarm("incident", id))));
        let likes = search::likes(&selection.search, &mut self.parameters);
        let words = Vec::from_iter(
            likes.iter().map(|like| format!("(search_text {like} OR cause_text {like})")),
        );
        if !words.is_empty() {
            // Left to itself, PostgreSQL would walk the sorted list and look each branch up again.
            conditions.push(format!(
                "id IN (WITH found AS MATERIALIZED (SELECT id FROM branches WHERE {kind} AND {})
                 SELECT id FROM found)",
                words.join(" AND ")
            ));
        }
        conditions.join(" AND ")
    }

    fn state(&mut self, state: State) -> String {
        let has_alarm = format!("urgency < {URGENCY_BLOCKED}");
        match state {
            State::Attention => format!("{has_alarm} AND needs_someone"),
            State::Acknowledged => format!("{has_alarm} AND is_acknowledged"),
            State::Maintenance => "urgency = 0".into(),
            State::CutOff => self.has_alarm("alarm", Alarm::CutOff),
            State::Silent => self.has_alarm("alarm", Alarm::Silent),
            State::Revoked => "TRUE".into(),
            State::Alarm => has_alarm,
            State::NotRescuable => format!("urgency < {URGENCY_NONE} AND {}", self.not_rescuable()),
            State::Unproven => {
                format!(
                    "NOT is_hub AND NOT {} AND NOT {}",
                    self.not_rescuable(),
                    self.recently("proven")
                )
            }
            State::Rescuable => format!("is_not_ready = FALSE AND {}", self.recently("proven")),
            State::Connected => {
                let running = self.vantage.running.iter();
                let mut members: Vec<_> = running.map(|member| self.bind(member)).collect();
                members.push("''".into());
                let tunnels = format!(
                    "SELECT branch_id FROM tunnels WHERE member IN ({})",
                    members.join(", ")
                );
                format!("(id IN ({tunnels}) OR hub_id IN ({tunnels}))")
            }
        }
    }

    /// The SQL condition that a branch has an active alarm with `value` in this column of `alarms`.
    fn has_alarm(&mut self, column: &str, value: impl Serialize) -> String {
        let value = self.bind(value);
        format!("id IN (SELECT branch_id FROM alarms WHERE is_raised AND {column} = {value})")
    }

    /// The SQL condition that `search` is a branch's whole name, chassis id or management IP.
    fn is_exactly(&mut self, search: &str) -> String {
        let address = search.parse::<IpAddr>().map(|address| address.to_string());
        let key = self.bind(address.unwrap_or(search.to_lowercase()));
        format!("({key} IN (name_key, chassis_key, coalesce(management_ip, '')))")
    }

    fn not_rescuable(&mut self) -> String {
        format!("(verdict = 'lost' OR is_not_ready OR {})", self.recently("blocked"))
    }

    /// Returns the SQL condition that a branch's last check-in had this `verdict` on the login, and
    /// is recent. Recent means at most `INTERVALS` check-in intervals old, both by the interval
    /// that the branch reported and by the one in the controller's config.
    fn recently(&mut self, verdict: &str) -> String {
        let Vantage { now, interval, .. } = *self.vantage;
        let earliest = interval.map_or(WallTime(0), |interval| now.minus(interval.0 * INTERVALS));
        format!(
            "(verdict = '{verdict}' AND proven_at >= {} AND proof_ends_at >= {})",
            self.bind(earliest),
            self.bind(now)
        )
    }
}
