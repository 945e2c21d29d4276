//! The operations that only read the branches, their history and the audit log.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::text::shell_word;
use vsup_model::time::WallTime;

use super::target::Target;
use super::{Actor, Call, Error, List, Method, Operation, Reach, Role};
use crate::branch_state::State;
use crate::enrolment::BranchId;
use crate::enrolment::audit::Audit;
use crate::policy::agreement;
use crate::policy::ledger::{Kind, Ledger, Past};
use crate::report::BranchReport;
use crate::store::lists::Vantage;
use crate::store::sql::Tx;
use crate::store::{audit, enrolment, history, ledgers, lists};
use crate::{report, terminal_output};

const DEFAULT_PAGE: usize = 100;
pub const MAX_PAGE: usize = 1000;
const MAX_REVOKED_CALLERS_SHOWN: usize = 10;

/// Returns the address and version of the controller that answers, and that controller's own
/// faults.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetStatus {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// The `address` in the controller's config, which branches call.
    pub address: String,
    pub version: String,
    /// False if no controller is running, in which case the command has read the store directly.
    pub is_running: bool,
    /// Whether the controller's config names a `database`, through which it can share a fleet with
    /// other controllers.
    pub is_member: bool,
    /// The port of the rescue login in the snapshots that the controller gives out.
    pub login_port: Option<u16>,
    /// Whether the controller lets operators in to the branches that take them, with no key.
    pub lets_operators_in: bool,
    pub faults: Vec<String>,
}

/// Lists the branches in the order of their names.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListBranches {
    /// Only the branches that have each of these labels, written `NAME=VALUE`.
    #[serde(default)]
    pub label: Vec<String>,
    pub state: Option<State>,
    /// Only the branches of the incident with this id.
    pub incident: Option<String>,
    /// Words to search for, as in the console.
    pub q: Option<String>,
    pub release: Option<String>,
    /// Only the branches with this version of vsup.
    pub version: Option<String>,
    /// List the revoked branches in place of the enrolled ones.
    #[serde(default)]
    pub revoked: bool,
    /// The size of a page: 100 by default, and at most 1,000.
    #[schemars(range(min = 1, max = 1000))]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

/// Shows one branch, which may be revoked.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetBranch {
    pub name: String,
}

/// Lists a branch's last 200 events and changes, the oldest first.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListHistory {
    pub name: String,
}

/// Lists the audit log, the latest entry first.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListAudit {
    /// Only the entries about the branches of this name, enrolled or revoked.
    pub branch: Option<String>,
    /// Only the entries that have each of these words.
    pub q: Option<String>,
    /// Only the entries from this time on.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub since: Option<WallTime>,
    /// The size of a page: 100 by default, and at most 1,000.
    #[schemars(range(min = 1, max = 1000))]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

impl Operation for GetStatus {
    type Output = Status;
    const NAME: &str = "get_status";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "status");

    fn run(self, call: &mut Call) -> Result<Status, Error> {
        let config = call.running_config();
        let (revoked_callers, members_down, common) = call.view(|tx, vantage| {
            Ok((revoked_callers(tx, vantage)?, lists::members_down(tx)?, enrolment::common(tx)?))
        })?;
        // The controller's own faults may name any branch.
        let mut faults = match call.link() {
            _ if !call.actor.sees_whole_fleet() => Vec::new(),
            Some(link) => link.warnings.all(),
            None => agreement::warnings(config, &common),
        };
        let members_down = members_down.iter().filter(|_| call.actor.sees_whole_fleet());
        faults.extend(members_down.map(|raise| format!("{}: {}", raise.alarm, raise.cause.reason)));
        faults.extend(revoked_callers);
        Ok(Status {
            address: config.own.address.to_string(),
            version: vsup_model::VERSION.into(),
            is_running: call.link().is_some(),
            is_member: config.database.is_some(),
            login_port: config.login.as_ref().map(|login| login.port.get()),
            lets_operators_in: config.lets_operators_in(),
            faults,
        })
    }
}

impl Operation for ListBranches {
    type Output = List<BranchReport>;
    const NAME: &str = "list_branches";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "branches");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let Self { label, state, incident, q, release, version, revoked, .. } = self;
        if revoked && state.is_some_and(|state| state != State::Revoked) {
            return Err(Error::invalid("a revoked branch is in no other state"));
        }
        let state = revoked.then_some(State::Revoked).or(state);
        let selection = Target { label, state, incident, q, release, version, ..Target::default() }
            .selection()?;
        let count = page_size(self.limit)?;
        let after = self.cursor.as_deref().map(|cursor| {
            let (id, name) = cursor.split_once('-')?;
            Some((String::from_utf8(hex::decode(name).ok()?).ok()?, BranchId::from_hex(id)?))
        });
        let after = after.map(|after| after.ok_or_else(bad_cursor)).transpose()?;
        let config = call.running_config();
        let mut items = call.view(|tx, vantage| {
            let ids = lists::after(tx, vantage, &selection, after.as_ref(), count + 1)?;
            report::of(tx, config, vantage, &ids)
        })?;
        let has_more = items.len() > count;
        items.truncate(count);
        let last = items.last().filter(|_| has_more);
        let next =
            last.map(|last| format!("{}-{}", last.id, hex::encode(last.branch.to_lowercase())));
        Ok(List { items, next })
    }
}

impl Operation for GetBranch {
    type Output = BranchReport;
    const NAME: &str = "get_branch";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "branches/{name}");

    fn run(self, call: &mut Call) -> Result<BranchReport, Error> {
        let config = call.running_config();
        let actor = call.actor;
        call.view(|tx, vantage| {
            let ledger = find(tx, actor, &self.name, Self::ROLE)?;
            let mut reports = report::of_ledgers(tx, config, vantage, &[ledger])?;
            reports.pop().ok_or_else(|| tx.unreadable())
        })
    }
}

impl Operation for ListHistory {
    type Output = List<Past>;
    const NAME: &str = "list_history";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "branches/{name}/history");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let actor = call.actor;
        let mut items = call.read(|tx| {
            let id = actor.branches_named(tx, &self.name, Self::ROLE)?.into_iter().next();
            history::of(tx, id.ok_or_else(|| Error::not_enrolled(&self.name))?)
        })?;
        for past in &mut items {
            past.output = terminal_output::plain(&past.output);
        }
        // The branch's hub may be outside the actor's scope.
        if !actor.sees_whole_fleet() {
            items.iter_mut().flat_map(|past| &mut past.event).for_each(|event| event.via = None);
        }
        Ok(List { items, next: None })
    }
}

impl Operation for ListAudit {
    type Output = List<Audit>;
    const NAME: &str = "list_audit";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "audit");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let count = page_size(self.limit)?;
        let before =
            self.cursor.map(|cursor| cursor.parse().map_err(|_| bad_cursor())).transpose()?;
        let filter = audit::Filter {
            branch: self.branch.as_deref(),
            search: self.q.as_deref().unwrap_or_default(),
            since: self.since,
            before,
        };
        let actor = call.actor;
        let mut rows = call.read(|tx| {
            let rows = audit::latest(tx, &actor.scope(Self::ROLE), &filter, count + 1)?;
            if let Some(name) = filter.branch.filter(|_| rows.is_empty()) {
                actor.branches_named(tx, name, Self::ROLE)?;
            }
            Ok(rows)
        })?;
        let has_more = rows.len() > count;
        rows.truncate(count);
        let next = rows.last().filter(|_| has_more).map(|last| last.id.to_string());
        Ok(List { items: rows.into_iter().map(|row| row.entry.audit).collect(), next })
    }
}

/// Loads the branch with this name, together with its alarms and last check-in. If several branches
/// have the name, prefers the enrolled one, then one behind a hub, then the one revoked last.
/// Only the branches on which `actor` has `role` count.
pub fn find(tx: &Tx, actor: &Actor, name: &str, role: Role) -> anyhow::Result<Ledger> {
    let mut named = ledgers::load(tx, &actor.branches_named(tx, name, role)?)?.into_iter();
    Ok(named
        .find(|ledger| ledger.subject.kind != Kind::Group)
        .ok_or_else(|| Error::not_enrolled(name))?)
}

/// Describes the alarms about boxes that still call with a revoked branch's key. The usual lists
/// leave out revoked branches, so the controller's status shows these alarms among its own faults.
fn revoked_callers(tx: &Tx, vantage: &Vantage) -> anyhow::Result<Option<String>> {
    let raises = lists::revoked_callers(tx, vantage)?;
    let shown = raises.iter().take(MAX_REVOKED_CALLERS_SHOWN).map(|raise| {
        let name = shell_word(&raise.branch);
        format!(
            "{}: {} (`vsup controller clear {name}` ends this)",
            raise.alarm, raise.cause.reason
        )
    });
    let mut shown: Vec<_> = shown.collect();
    if raises.len() > shown.len() {
        shown.push(format!("and {} more in the alarm log", raises.len() - shown.len()));
    }
    Ok((!shown.is_empty()).then(|| shown.join("; ")))
}

pub(super) fn page_size(limit: Option<usize>) -> Result<usize, Error> {
    match limit.unwrap_or(DEFAULT_PAGE) {
        size @ 1..=MAX_PAGE => Ok(size),
        _ => Err(Error::invalid(format!("`limit` must be from 1 to {MAX_PAGE}"))),
    }
}

pub(super) fn bad_cursor() -> Error {
    Error::invalid("`cursor` must be the `next` of an earlier page")
}
