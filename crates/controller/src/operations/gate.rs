//! The gate that an updater asks between two rings of a rollout.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::store::locked;
use vsup_model::time::WallTime;

use super::bulk::BRANCHES_AT_ONCE;
use super::call::Keys;
use super::target::Target;
use super::{Call, Error, Method, Operation, Reach, Role};
use crate::enrolment::BranchId;
use crate::enrolment::audit::AuditEntry;
use crate::policy::gate::Gate;
use crate::policy::orders::summon;
use crate::policy::terms::counted;
use crate::store::lists::Selection;
use crate::store::{audit, ledgers};

/// Says which branches have checked in anew, healthy and rescuable. Ask without `since` first, and
/// then again with the answer's `since`, until `is_open` is true or your time is up. For an
/// operator, the branches that have a heartbeat are also called to check in.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckGate {
    pub target: Target,
    /// What a branch reported before this time does not count. By default, that is now.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub since: Option<WallTime>,
    /// How many branches may fail. At least one must pass.
    #[serde(default)]
    pub allow: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GateReport {
    pub is_open: bool,
    #[schemars(with = "String")]
    pub since: WallTime,
    pub passed: usize,
    /// The branches that have not passed so far.
    pub failed: Vec<Objection>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Objection {
    pub branch: String,
    pub why: String,
}

impl Operation for CheckGate {
    type Output = GateReport;
    const NAME: &str = "check_gate";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "gate");

    fn run(self, call: &mut Call) -> Result<GateReport, Error> {
        let selection = self.target.chosen()?;
        if selection != (Selection { labels: selection.labels.clone(), ..Selection::default() }) {
            let why = "a branch that fails could leave that selection; choose by label or by name";
            return Err(Error::invalid(why));
        }
        let interval = call.running_config().check_in;
        if interval.is_none() {
            return Err(Error::conflict("a gate needs `check_in` in the controller's config"));
        }
        let now = crate::now();
        let gate = Gate { since: self.since.unwrap_or(now.wall), now, interval };
        let actor = call.actor;
        let (passed, failed, due) = call.view(|tx, vantage| {
            let ids = self.target.resolve(tx, vantage, (actor, Role::Viewer), &selection)?;
            let mut failed = Vec::new();
            let mut due = Vec::new();
            for page in ids.chunks(ledgers::PAGE) {
                for ledger in ledgers::load(tx, page)? {
                    let pulse = locked(&vantage.pulses).get(ledger.subject.id);
                    let Some(why) = gate.objection(&ledger, pulse) else { continue };
                    if gate.is_worth_calling(&ledger) {
                        due.push((
                            ledger.subject.id,
                            actor.may(Role::Operator, &ledger.subject.labels),
                        ));
                    }
                    failed.push(Objection { branch: ledger.subject.name, why });
                }
            }
            Ok((ids.len() - failed.len(), failed, due))
        })?;
        if due.iter().any(|(_, may_call)| !may_call) {
            let advice =
                "only an operator can call a branch, so the gate waits for its routine check-in";
            call.warnings.push(advice.into());
        }
        let callable = Vec::from_iter(due.into_iter().filter_map(|(id, may)| may.then_some(id)));
        if let Err(error) = call_in(call, &gate, &callable) {
            call.warnings.push(format!("the branches cannot be called to check in: {error}"));
        }
        let is_open = passed > 0 && failed.len() <= self.allow;
        Ok(GateReport { is_open, since: gate.since, passed, failed })
    }
}

/// Has the branches check in at their next beats. A summons that is in force keeps its end.
fn call_in(call: &mut Call, gate: &Gate, ids: &[BranchId]) -> Result<(), Error> {
    let who = &call.actor.who;
    let config = call.running_config();
    for page in ids.chunks(BRANCHES_AT_ONCE) {
        call.write(|tx| {
            let called = ledgers::change(tx, config, page, |cx, ledger| {
                let rest = ledger.record.summoned_until.unwrap_or_default().since(cx.wall);
                gate.is_worth_calling(ledger).then(|| summon(cx, ledger, rest))?
            })?;
            let count = counted(called.iter().flatten().count());
            let what = format!("called {count} to check in, for a gate");
            audit::add(tx, vec![AuditEntry::about_fleet(who, what)])
        })?;
    }
    if ids.is_empty() { Ok(()) } else { call.settle(Keys::Unchanged) }
}
