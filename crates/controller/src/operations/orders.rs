//! The operations with which an operator handles a branch's trouble: acknowledging and clearing
//! alarms, and summoning the branch to open its tunnel.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;
use vsup_model::check_in::Summons;
use vsup_model::time::{Span, brief};
use vsup_policy::context::Context;

use super::call::Keys;
use super::{Call, Error, Method, Operation, Reach, Role};
use crate::enrolment::audit::AuditEntry;
use crate::policy::ledger::Ledger;
use crate::policy::record::Ack;
use crate::store::{audit, ledgers};

pub const MAX_NOTE_CHARS: usize = 500;
const NO_SUCH_ALARM: &str = "has no such active alarm; `vsup controller branches` lists them";

/// Marks a branch's active alarms as being handled by the caller. Each mark lasts until its alarm
/// ends.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Acknowledge {
    pub name: String,
    /// A note to show with the acknowledgement, such as a ticket number.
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
        if self.note.chars().count() > MAX_NOTE_CHARS {
            return Err(Error::invalid(format!("a note may have {MAX_NOTE_CHARS} characters")));
        }
        let note = self.note.trim();
        let who = &call.actor.who;
        let colon = if note.is_empty() { "" } else { ": " };
        let acknowledged = order(call, &self.name, NO_SUCH_ALARM, |cx, ledger| {
            let alarms =
                ledger.acknowledge(cx, &Ack { who: who.clone(), time: cx.wall, note: note.into() });
            let what = format!("acknowledged {}{colon}{note}", names(&alarms)?);
            Some((alarms, what))
        })?;
        Ok(Acknowledged { acknowledged: acknowledged.concat() })
    }
}

impl Operation for Clear {
    type Output = Cleared;
    const NAME: &str = "clear";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/clear");

    fn run(self, call: &mut Call) -> Result<Cleared, Error> {
        let cleared = order(call, &self.name, NO_SUCH_ALARM, |cx, ledger| {
            let alarms = ledger.dismiss(cx, self.alarm);
            let what = format!("cleared {}", names(&alarms)?);
            Some((alarms, what))
        })?;
        Ok(Cleared { cleared: cleared.concat() })
    }
}

impl Operation for Summon {
    type Output = Summoned;
    const NAME: &str = "summon";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "branches/{name}/summon");

    fn run(self, call: &mut Call) -> Result<Summoned, Error> {
        let Span(length) =
            self.length.as_deref().unwrap_or("1h").parse().map_err(Error::invalid)?;
        let deaf = "has never checked in, so it would not hear the summons; see `check_in`";
        let names = order(call, &self.name, deaf, |cx, ledger| {
            ledger.record.check_in.as_ref().filter(|_| ledger.subject.via.is_none())?;
            ledger.record.summons =
                Some(Summons { id: cx.rng.u32(1..).into(), seconds: length.as_secs() });
            Some((ledger.subject.name.clone(), format!("summoned for {}", brief(length))))
        })?;
        Ok(Summoned { summoned: names.concat() })
    }
}

/// Applies an operator's order, such as a clear, to every branch with this name: a revoked branch
/// may share the name and still have an alarm. `apply` returns its result and the text of an audit
/// entry, or `None` if the order does not apply to that branch. If the order applies to no branch,
/// `refusal` is the error's text.
fn order<T>(
    call: &mut Call,
    name: &str,
    refusal: &str,
    apply: impl Fn(&mut Context, &mut Ledger) -> Option<(T, String)>,
) -> Result<Vec<T>, Error> {
    let actor = call.actor;
    let who = &actor.who;
    let config = call.running_config();
    let results = call.write(|tx| {
        let ids = actor.branches_named(tx, name, Role::Operator)?;
        let applied = ledgers::change(tx, config, &ids, |cx, ledger| {
            let (result, what) = apply(cx, ledger)?;
            ledger.note(cx.wall, format!("{what} (by {who})"));
            Some((
                result,
                AuditEntry::about_branch(who, ledger.subject.id, &ledger.subject.name, what),
            ))
        })?;
        let (results, entries): (Vec<_>, Vec<_>) = applied.into_iter().flatten().unzip();
        anyhow::ensure!(!results.is_empty(), Error::conflict(format!("{name} {refusal}")));
        audit::add(tx, entries).map(|()| results)
    })?;
    call.settle(Keys::Unchanged).map(|()| results)
}

fn names(alarms: &[Alarm]) -> Option<String> {
    (!alarms.is_empty()).then(|| alarms.iter().map(Alarm::name).collect::<Vec<_>>().join(", "))
}
