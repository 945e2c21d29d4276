//! The one alarm that stands for many silent branches.

use vsup_model::alarm::Alarm;
use vsup_model::label::{Assignment, Labels};
use vsup_policy::context::Context;

use super::ledger::Ledger;
use super::presence::Conclusion;

/// The labels that all of `branches` have. `None` if there is no branch.
pub fn shared_labels<'a>(mut branches: impl Iterator<Item = &'a Labels>) -> Option<Labels> {
    let mut shared = branches.next()?.clone();
    for labels in branches {
        shared.retain(|name, value| Assignment(name.clone(), value.clone()).holds_for(labels));
    }
    Some(shared)
}

/// Raises, relabels or clears the alarm in `group`, the ledger that stands for the many branches.
///
/// The alarm has the labels that its branches share, and a consumer may silence it by those. So when
/// a branch without one of them joins, the alarm is cleared, and raised anew without that label.
pub fn follow(cx: &mut Context, group: &mut Ledger, conclusion: &Conclusion) {
    if conclusion.ends_many && conclusion.reason_for_many.is_none() {
        return group.clear_one(cx, Alarm::Silent, "few or none are still silent");
    }
    let raised = group.record.raised(Alarm::Silent).map(|latest| latest.event.clone());
    let present = raised.as_ref().map(|raise| &raise.labels);
    let labels = shared_labels(present.into_iter().chain(&conclusion.labels)).unwrap_or_default();
    let mut reason = conclusion.reason_for_many.clone();
    if let Some(raise) = raised.filter(|raise| raise.labels != labels) {
        group.clear_one(cx, Alarm::Silent, "branches with other labels are silent too");
        reason.get_or_insert(raise.cause.reason);
    }
    let Some(reason) = reason else { return };
    // A further outage is not the one that was acknowledged.
    group.record.alarms.entry(Alarm::Silent).and_modify(|latest| {
        latest.since = cx.wall;
        latest.ack = None;
    });
    group.subject.labels = labels;
    group.raise(cx, Alarm::Silent, reason, false);
    if let Some(latest) = group.record.alarms.get_mut(&Alarm::Silent) {
        latest.incident = conclusion.incident.clone().or(latest.incident.take());
    }
}
