//! The orders for many branches at once. A dry run of each counts the branches first.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::alarm::Alarm;
use vsup_model::time::WallTime;

use super::call::Keys;
use super::orders::{carry_out, checked_note, summons_length};
use super::target::Target;
use super::{Call, Error, Method, Operation, Reach, Role};
use crate::branch_state::State;
use crate::enrolment::BranchId;
use crate::policy::orders::{AlarmChoice, Order};
use crate::policy::presence::MANY_BRANCHES;
use crate::store::{incidents, ledgers};

/// No alarm is stored while a transaction writes, so each takes only so many branches.
pub const BRANCHES_AT_ONCE: usize = 200;

/// Acknowledges the active alarms of many branches. For an incident, that is only its own alarms.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AcknowledgeMany {
    pub target: Target,
    #[serde(default)]
    #[schemars(length(max = 500))]
    pub note: String,
    #[serde(default)]
    pub dry_run: bool,
    /// The `as_of` of a dry run. An alarm that was raised after it is left alone.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub as_of: Option<WallTime>,
}

/// Clears the active alarms of many branches. For an incident, that is only its own alarms.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClearMany {
    pub target: Target,
    /// The only alarm to clear.
    #[schemars(with = "Option<String>")]
    pub alarm: Option<Alarm>,
    #[serde(default)]
    pub dry_run: bool,
    /// The `as_of` of a dry run. An alarm that was raised after it is left alone.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub as_of: Option<WallTime>,
}

/// Summons many branches. Those that would not hear of it are left out.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SummonMany {
    pub target: Target,
    /// The default is `1h`, and `0s` ends an earlier summons.
    #[serde(rename = "for")]
    pub length: Option<String>,
    #[serde(default)]
    pub dry_run: bool,
}

/// The branches that an order has changed, or in a dry run would.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Counted {
    pub count: usize,
    /// The names of the first few.
    pub examples: Vec<String>,
    #[schemars(with = "String")]
    pub as_of: WallTime,
}

impl Counted {
    pub(super) const EXAMPLES: usize = 5;

    pub(super) fn of(mut names: Vec<String>, as_of: WallTime) -> Self {
        names.retain(|name| !name.starts_with(MANY_BRANCHES));
        let count = names.len();
        names.truncate(Self::EXAMPLES);
        Self { count, examples: names, as_of }
    }

    /// Such as `A, B and 7 more`.
    pub fn names(&self) -> String {
        let rest = self.count.saturating_sub(self.examples.len());
        let more = if rest == 0 { String::new() } else { format!(" and {rest} more") };
        self.examples.join(", ") + &more
    }
}

impl Operation for AcknowledgeMany {
    type Output = Counted;
    const NAME: &str = "acknowledge_many";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "ack");

    fn run(self, call: &mut Call) -> Result<Counted, Error> {
        let incident = self.target.chosen()?.incident;
        let alarms = AlarmChoice { alarm: None, incident, as_of: self.as_of };
        let order = Order::Acknowledge { alarms, note: checked_note(&self.note)? };
        give(call, &self.target, &order, self.dry_run)
    }
}

impl Operation for ClearMany {
    type Output = Counted;
    const NAME: &str = "clear_many";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "clear");

    fn run(self, call: &mut Call) -> Result<Counted, Error> {
        let incident = self.target.chosen()?.incident;
        let order = Order::Clear(AlarmChoice { alarm: self.alarm, incident, as_of: self.as_of });
        give(call, &self.target, &order, self.dry_run)
    }
}

impl Operation for SummonMany {
    type Output = Counted;
    const NAME: &str = "summon_many";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "summon");

    fn run(self, call: &mut Call) -> Result<Counted, Error> {
        let length = summons_length(self.length.as_deref())?;
        let order = if length.is_zero() { Order::EndSummons } else { Order::Summon(length) };
        give(call, &self.target, &order, self.dry_run)
    }
}

fn give(
    call: &mut Call,
    target: &Target,
    order: &Order,
    is_dry_run: bool,
) -> Result<Counted, Error> {
    let as_of = clock::wall();
    let actor = call.actor;
    let is_about_alarms = !matches!(order, Order::Summon(_) | Order::EndSummons);
    let mut selection = target.chosen()?;
    // An incident's alarm about many branches, or about a member, is in no list and in no scope.
    let is_whole_incident = Target { incident: None, ..target.clone() }.selection()?
        == Default::default()
        && actor.scope(Role::Operator).is_whole_fleet();
    if is_about_alarms {
        selection.state.get_or_insert(State::Alarm);
    }
    let ids = call.view(|tx, vantage| {
        let mut ids = target.resolve(tx, vantage, (actor, Role::Operator), &selection)?;
        if let Some(incident) = selection.incident.as_ref().filter(|_| is_whole_incident) {
            ids.extend(incidents::unlisted(tx, incident)?);
        }
        Ok(ids)
    })?;
    let names =
        if is_dry_run { rehearse(call, &ids, order)? } else { carry_out_all(call, &ids, order)? };
    if names.is_empty() && !is_dry_run {
        let why = match order {
            Order::Summon(_) => "would hear a summons",
            Order::EndSummons => "is summoned",
            _ => "has such an active alarm",
        };
        let hint = "`vsup controller branches` shows what the filters match";
        return Err(Error::conflict(format!("no branch that matches {why}; {hint}")));
    }
    Ok(Counted::of(names, as_of))
}

/// Returns the names of the branches that `order` would change.
fn rehearse(call: &mut Call, ids: &[BranchId], order: &Order) -> Result<Vec<String>, Error> {
    call.view(|tx, _| {
        let mut names = Vec::new();
        for page in ids.chunks(ledgers::PAGE) {
            for mut ledger in ledgers::load(tx, page)? {
                let (done, ..) = crate::decide(|cx| order.apply(cx, &mut ledger, ""));
                names.extend(done.map(|_| ledger.subject.name));
            }
        }
        Ok(names)
    })
}

/// Returns the names of the branches that `order` has changed.
pub(super) fn carry_out_all(
    call: &mut Call,
    ids: &[BranchId],
    order: &Order,
) -> Result<Vec<String>, Error> {
    let actor = call.actor;
    let config = call.running_config();
    let mut names = Vec::new();
    for page in ids.chunks(BRANCHES_AT_ONCE) {
        match call.write(|tx| carry_out(tx, config, actor, page, order)) {
            Ok(done) => names.extend(done.into_iter().map(|(name, _)| name)),
            Err(error) if names.is_empty() => return Err(error),
            Err(error) => {
                let why =
                    format!("{error}; only {} branches are done, so repeat the order", names.len());
                return Err(error.kind.because(why));
            }
        }
    }
    call.settle(Keys::Unchanged).map(|()| names)
}
