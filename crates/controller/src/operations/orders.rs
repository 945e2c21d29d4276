//! The operations with which an operator handles a branch's trouble: acknowledging and clearing
//! alarms, and summoning the branch to open its tunnel.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;
use vsup_model::time::Span;

use super::call::Keys;
use super::{Actor, Call, Error, Method, Operation, Reach, Role};
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::enrolment::audit::AuditEntry;
use crate::policy::orders::{AlarmChoice, Order};
use crate::store::sql::Tx;
use crate::store::{audit, ledgers};

pub const MAX_NOTE_CHARS: usize = 500;
const NO_SUCH_ALARM: &str = "has no such active alarm; `vsup controller branches` lists them";

/// Marks a branch's active alarms as being handled by the caller. Each mark lasts until its alarm
/// ends.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acknowledge {
    pub name: String,
    /// A note to show with the acknowledgement, such as a ticket number. Without one, an earlier
    /// note stays.
    #[serde(default)]
    #[schemars(length(max = 500))]
    pub note: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Acknowledged {
    #[schemars(with = "Vec<String>")]
    pub acknowledged: Vec<Alarm>,
}

/// Clears alarms that a branch will not clear itself. If the branch sends an alarm again, that
/// alarm is raised again.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Clear {
    pub name: String,
    /// The alarm to clear. By default, all of the branch's alarms are cleared.
    #[schemars(with = "Option<String>")]
    pub alarm: Option<Alarm>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Cleared {
    #[schemars(with = "Vec<String>")]
    pub cleared: Vec<Alarm>,
}

/// Has a branch open its tunnel at its next heartbeat or check-in, and keep the tunnel open.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Summon {
    pub name: String,
    /// How long the branch keeps its tunnel open, such as `30m`. The default is `1h`, and `0s`
    /// cancels an earlier summons.
    #[serde(rename = "for")]
    pub length: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Summoned {
    pub summoned: String,
}

impl Operation for Acknowledge {
    type Output = Acknowledged;
    const NAME: &str = "acknowledge";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/ack");

    fn run(self, call: &mut Call) -> Result<Acknowledged, Error> {
        let order =
            Order::Acknowledge { alarms: AlarmChoice::default(), note: checked_note(&self.note)? };
        let (_, acknowledged) = give(call, &self.name, NO_SUCH_ALARM, &order)?;
        Ok(Acknowledged { acknowledged })
    }
}

impl Operation for Clear {
    type Output = Cleared;
    const NAME: &str = "clear";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/clear");

    fn run(self, call: &mut Call) -> Result<Cleared, Error> {
        let order = Order::Clear(AlarmChoice { alarm: self.alarm, ..AlarmChoice::default() });
        let (_, cleared) = give(call, &self.name, NO_SUCH_ALARM, &order)?;
        Ok(Cleared { cleared })
    }
}

impl Operation for Summon {
    type Output = Summoned;
    const NAME: &str = "summon";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/summon");

    fn run(self, call: &mut Call) -> Result<Summoned, Error> {
        let order = Order::Summon(summons_length(self.length.as_deref())?);
        let deaf = "has never checked in, so it would not hear the summons; see `check_in`";
        let (summoned, _) = give(call, &self.name, deaf, &order)?;
        Ok(Summoned { summoned })
    }
}

pub(super) fn checked_note(note: &str) -> Result<String, Error> {
    if note.chars().count() > MAX_NOTE_CHARS {
        return Err(Error::invalid(format!("a note may have {MAX_NOTE_CHARS} characters")));
    }
    Ok(note.trim().to_owned())
}

pub(super) fn summons_length(written: Option<&str>) -> Result<Duration, Error> {
    let Span(length) = written.unwrap_or("1h").parse().map_err(Error::invalid)?;
    Ok(length)
}

/// Applies `order` to each of these branches that `actor` operates, and writes the audit entries.
/// Returns each branch that it applied to, with the alarms that it changed.
pub(super) fn carry_out(
    tx: &Tx,
    config: &ControllerConfig,
    actor: &Actor,
    ids: &[BranchId],
    order: &Order,
) -> anyhow::Result<Vec<(String, Vec<Alarm>)>> {
    let scope = actor.scope(Role::Operator);
    let applied = ledgers::change(tx, config, ids, |cx, ledger| {
        // A branch's labels may have changed since it was chosen.
        let is_operated = scope.includes(&ledger.subject.labels);
        let done = is_operated.then(|| order.apply(cx, ledger, &actor.who))??;
        let name = ledger.subject.name.clone();
        let entry = AuditEntry::about_branch(&actor.who, ledger.subject.id, &name, done.what);
        Some(((name, done.alarms), entry))
    })?;
    let (results, entries) = applied.into_iter().flatten().unzip();
    audit::add(tx, entries).map(|()| results)
}

/// Applies `order` to every branch with this name: a revoked branch may share the name and still
/// have an alarm. Returns the name as it is enrolled, and the alarms that changed. If the order
/// applies to no branch, `refusal` is the error's text.
fn give(
    call: &mut Call,
    name: &str,
    refusal: &str,
    order: &Order,
) -> Result<(String, Vec<Alarm>), Error> {
    let actor = call.actor;
    let config = call.running_config();
    let done = call.write(|tx| {
        carry_out(tx, config, actor, &actor.branches_named(tx, name, Role::Operator)?, order)
    })?;
    let (names, alarms): (Vec<_>, Vec<_>) = done.into_iter().unzip();
    let first =
        names.into_iter().next().ok_or_else(|| Error::conflict(format!("{name} {refusal}")))?;
    call.settle(Keys::Unchanged).map(|()| (first, alarms.concat()))
}
