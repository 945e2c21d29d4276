//! What a check-in, or a drill, changes in the alarm table.

use vsup_model::alarm::{Alarm, AlarmEvent};
use vsup_model::check_in::{CheckIn, HealthReport, Summons};
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;

use super::alarm_table::AlarmTable;
use crate::enrolment::Branch;

const NOT_ACTIVE: &str = "the branch reports that it is not active";

/// Returns the summons to hand over. `alertmanagers` keep an alert until its clear comes.
pub fn take(
    cx: &mut Context,
    table: &mut AlarmTable,
    branch: &Branch,
    check_in: CheckIn,
    alertmanagers: &[ConsumerKey],
) -> Option<Summons> {
    let CheckIn { report, login, failed_drill, alarms, epoch, seq, summons, .. } = check_in;
    // A raise may overtake the check-in that was put together before it.
    let is_over = |raise: &AlarmEvent| {
        let is_later = raise.epoch == epoch && raise.seq > seq;
        !(is_later || raise.alarm.is_raised_by_controller() || alarms.contains(&raise.alarm))
    };
    table.clear(cx, &branch.name, is_over, NOT_ACTIVE);

    let record = table.record_mut(&branch.name);
    record.last_seen = Some(cx.wall);
    record.login = login;
    record.last_drill = Some(cx.wall);
    let before = record.note_check_in(cx.wall, report.clone());
    let is_taken = record.summons.take_if(|pending| Some(pending.id) == summons).is_some();
    if is_taken {
        record.order(cx.wall);
    }
    let summons = record.summons;
    let is_unsure = record.is_restored || before.is_none();
    if is_unsure {
        table.resend_clears(cx, branch, alertmanagers);
    }
    let is_news = before.as_ref().map(summary) != Some(summary(&report));
    let lines = [
        failed_drill.map(|how| format!("a drill had failed {how}")),
        is_news.then(|| summary(&report)),
        is_taken.then(|| "took the summons".into()),
    ];
    for text in lines.into_iter().flatten() {
        table.note(cx.wall, &branch.name, text);
    }
    summons
}

/// Clears the outdated alarms of a restored record. A drill shows them to be over, since a branch
/// drills only outside maintenance, once its other events are delivered.
pub fn after_drill(
    cx: &mut Context,
    table: &mut AlarmTable,
    branch: &Branch,
    drill: &AlarmEvent,
    alertmanagers: &[ConsumerKey],
) {
    let is_over = |raise: &AlarmEvent| {
        let is_later = raise.epoch == drill.epoch && raise.seq > drill.seq;
        !is_later && matches!(raise.alarm, Alarm::Maintenance | Alarm::RescueFailed)
    };
    if table.branches().get(&*branch.name).is_some_and(|record| record.is_restored) {
        table.clear(cx, &branch.name, is_over, NOT_ACTIVE);
        table.resend_clears(cx, branch, alertmanagers);
    }
}

fn summary(report: &HealthReport) -> String {
    let mut text = format!("checked in with vsup {}", report.version);
    let unready =
        report.services.iter().filter(|(_, state)| !matches!(state.as_str(), "running" | "done"));
    text.extend(unready.map(|(name, state)| format!("; {name} is {state}")));
    text.extend(report.problem.iter().map(|problem| format!("; {problem}")));
    text.extend(
        report
            .update_problem
            .iter()
            .map(|why| format!("; the offered snapshot was not kept: {why}")),
    );
    text
}
