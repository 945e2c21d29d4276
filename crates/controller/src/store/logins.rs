//! The `logins` table, with a row for each rescue login. Its start and its end also go into the
//! audit log and the branch's history.

use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::login_report::LoginId;
use vsup_model::text::fingerprint;
use vsup_model::time::{WallTime, brief};

use super::scope::Scope;
use super::sql::{Bindings, Tx};
use super::{audit, ledgers};
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::enrolment::audit::AuditEntry;
use crate::policy::ledger::Ledger;

/// How many logins are kept, for the whole fleet.
const KEPT: i64 = 200_000;
/// How long an open login may go without a report before it counts as ended. It is longer than a
/// login survives without its tunnel.
const UNHEARD_LIMIT: Duration = Duration::from_secs(15 * 60);

/// How someone got in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Entrance {
    /// A controller let an operator in.
    Operator,
    /// The box took a listed key.
    Key,
    /// A controller only passed an operator's connection on, and the box then asked for a key.
    Connection,
}

/// Who logged in, and from where.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Visitor {
    pub entrance: Entrance,
    pub who: String,
    pub origin: String,
}

/// News of one login. It says all that its sender knows, so it may be applied late or twice.
#[derive(Clone, Serialize, Deserialize)]
pub struct LoginNews {
    pub id: LoginId,
    pub branch: BranchId,
    /// `None` in a box's report of an operator's login. Only the controller that let the operator
    /// in may say who that was and how long it lasted, so such news tells only of the recording.
    pub visitor: Option<Visitor>,
    pub started_at: WallTime,
    pub lasted_ms: u64,
    pub has_ended: bool,
    pub recording_problem: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoginRow {
    pub id: LoginId,
    pub branch_id: BranchId,
    #[serde(flatten)]
    pub visitor: Visitor,
    pub started_at: WallTime,
    pub open_until: WallTime,
    pub has_ended: bool,
    pub recording_problem: Option<String>,
}

#[derive(Default)]
pub struct Filter<'a> {
    pub id: Option<&'a LoginId>,
    /// Only the logins to the branches whose present name is this one.
    pub branch: Option<&'a str>,
    /// The start and the id of the previous page's last login.
    pub before: Option<(WallTime, LoginId)>,
}

/// Stores `news` of a login to the branch of `ledger`. Returns whether it added an audit entry.
pub fn apply(tx: &Tx, ledger: &mut Ledger, news: &LoginNews) -> Result<bool> {
    let select = "SELECT * FROM logins WHERE id = $1 AND branch_id = $2";
    let mut entries = Vec::new();
    let mut login = match (tx.first::<LoginRow>(select, (&news.id, news.branch))?, &news.visitor) {
        (Some(login), _) => login,
        (None, None) => return Ok(false),
        // A box chooses the id of a login with a key, and must not take another box's.
        (None, Some(_))
            if tx.one::<i64>("SELECT count(*) FROM logins WHERE id = $1", &news.id)? > 0 =>
        {
            return Ok(false);
        }
        (None, Some(visitor)) => {
            let login = LoginRow {
                id: news.id.clone(),
                branch_id: news.branch,
                visitor: visitor.clone(),
                started_at: news.started_at,
                open_until: news.started_at,
                has_ended: false,
                recording_problem: None,
            };
            entries.push(login.start(ledger));
            login
        }
    };
    let entrance = news.visitor.as_ref().map(|visitor| visitor.entrance);
    let is_witness = entrance == Some(login.visitor.entrance);
    if is_witness {
        let open_until = login.started_at + Duration::from_millis(news.lasted_ms);
        login.open_until = login.open_until.max(open_until);
    }
    if let (None, Some(problem)) = (&login.recording_problem, &news.recording_problem) {
        login.recording_problem = Some(problem.clone());
        let what = format!("the recording is incomplete: {problem}");
        entries.push(login.entry(ledger, "problem", login.open_until, what));
    }
    if is_witness && news.has_ended && !login.has_ended {
        entries.push(login.end(ledger, ""));
    }
    tx.upsert("logins", "id, branch_id", [login])?;
    let is_news = !entries.is_empty();
    audit::add(tx, entries).map(|()| is_news)
}

/// Returns the latest `count` logins in `scope` that match `filter`, the latest first.
pub fn latest(tx: &Tx, scope: &Scope, filter: &Filter, count: usize) -> Result<Vec<LoginRow>> {
    let mut bindings = Bindings::default();
    let mut conditions = vec![scope.condition("branch_id", &mut bindings)];
    if let Some(id) = filter.id {
        conditions.push(format!("id = {}", bindings.bind(id)));
    }
    if let Some(name) = filter.branch {
        let name_key = bindings.bind(name.to_lowercase());
        let id = bindings.bind(BranchId::written_as(name));
        let named = format!("SELECT id FROM branches WHERE name_key = {name_key} OR id = {id}");
        conditions.push(format!("branch_id IN ({named})"));
    }
    if let Some((time, id)) = &filter.before {
        conditions.push(format!(
            "(started_at, id) < ({}, {})",
            bindings.bind(time),
            bindings.bind(id)
        ));
    }
    let select = format!(
        "SELECT * FROM logins WHERE {} ORDER BY started_at DESC, id DESC LIMIT {}",
        conditions.join(" AND "),
        bindings.bind(count)
    );
    tx.select(&select, bindings)
}

/// Returns the open logins of which nothing has been heard for too long, as after a power cut.
pub fn unheard(tx: &Tx, now: WallTime) -> Result<Vec<LoginRow>> {
    let select = "SELECT * FROM logins WHERE NOT has_ended AND open_until < $1";
    tx.select(select, now.minus(UNHEARD_LIMIT))
}

pub fn end_unheard(tx: &Tx, config: &ControllerConfig, now: WallTime) -> Result<()> {
    for mut login in unheard(tx, now)? {
        let branch = [login.branch_id];
        let remark = " or more; its end was not reported";
        audit::add(
            tx,
            ledgers::change(tx, config, &branch, |_, ledger| login.end(ledger, remark))?,
        )?;
        tx.upsert("logins", "id, branch_id", [login])?;
    }
    Ok(())
}

pub fn delete_oldest(tx: &Tx) -> Result<()> {
    let first_surplus = "SELECT started_at FROM logins ORDER BY started_at DESC LIMIT 1 OFFSET $1";
    tx.execute(&format!("DELETE FROM logins WHERE started_at <= ({first_surplus})"), KEPT)
}

impl LoginRow {
    pub fn lasted(&self) -> Duration {
        self.open_until.since(self.started_at)
    }

    fn start(&self, ledger: &mut Ledger) -> AuditEntry {
        let Visitor { entrance, origin, .. } = &self.visitor;
        let what = match entrance {
            Entrance::Operator | Entrance::Key => format!("logged in from {origin}"),
            Entrance::Connection => format!("connected from {origin}, to log in with a key"),
        };
        self.entry(ledger, "start", self.started_at, what)
    }

    fn end(&mut self, ledger: &mut Ledger, remark: &str) -> AuditEntry {
        self.has_ended = true;
        let lasted = brief(Duration::from_secs(self.lasted().as_secs()));
        let what = match self.visitor.entrance {
            Entrance::Operator | Entrance::Key => format!("logged out after {lasted}{remark}"),
            Entrance::Connection => format!("disconnected after {lasted}{remark}"),
        };
        self.entry(ledger, "end", self.open_until, what)
    }

    /// Adds a line to the branch's history, and returns the audit entry that says the same. The
    /// entry's key comes from the login and the `step`, so that no copy of the store adds it twice.
    fn entry(&self, ledger: &mut Ledger, step: &str, time: WallTime, what: String) -> AuditEntry {
        let who = &self.visitor.who;
        let what = format!("{what} (session {})", self.id);
        ledger.note(time, format!("{who}: {what}"));
        let mut entry = AuditEntry::about_branch(who, self.branch_id, &ledger.subject.name, what);
        entry.key = fingerprint(format!("{} {} {step}", self.branch_id, self.id)).cast_signed();
        entry.audit.time = time;
        entry
    }
}
