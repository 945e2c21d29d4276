//! What a check-in or a drill (a trial of the rescue path) changes in a branch's record and alarms.

use std::time::Duration;

use vsup_model::alarm::{Alarm, AlarmEvent};
use vsup_model::check_in::{CheckIn, HealthReport, Summons};
use vsup_model::fallback::Fallbacks;
use vsup_model::hub::Verdict;
use vsup_model::login::LoginState;
use vsup_model::route::Step;
use vsup_model::time::{Interval, WallTime};
use vsup_policy::context::Context;

use super::gate::is_well;
use super::ledger::{Ledger, Timing};
use super::record::Latest;

const NOT_ACTIVE: &str = "the branch reports that it is not active";

/// Applies a check-in to the branch's record, and clears the alarms that the branch no longer
/// reports. Returns any pending summons (an operator's request for a tunnel) to send in the reply.
pub fn take(
    cx: &mut Context,
    ledger: &mut Ledger,
    check_in: CheckIn,
    timing: Timing,
) -> Option<Summons> {
    let CheckIn { report, login, failed_drill, alarms, epoch, seq, summons, .. } = check_in;
    let now = cx.wall;
    let is_after_this = |time| timing == Timing::Late && time >= now;
    if ledger.record.check_in.as_ref().is_some_and(|(time, _)| is_after_this(*time)) {
        return None;
    }
    // An alarm that the check-in does not list is over, unless the controller raised it or it is
    // newer than the check-in. A raise can arrive ahead of a check-in that was composed earlier.
    let is_over = |Latest { event: raise, taken, .. }: &Latest| {
        let is_later = (raise.epoch == epoch && raise.seq > seq) || is_after_this(*taken);
        !(is_later || raise.alarm.is_raised_by_controller() || alarms.contains(&raise.alarm))
    };
    ledger.clear(cx, is_over, NOT_ACTIVE);
    ledger.confirm_restored(cx);
    ledger.note_release(now, report.release.as_ref());

    let record = &mut ledger.record;
    if !record.last_seen.is_some_and(is_after_this) {
        record.last_seen = Some(now);
        record.last_drill = Some(now);
        record.login = login;
    }
    let before = record.note_check_in(now, report.clone());
    let taken = record.summons.take_if(|pending| Some(pending.id) == summons);
    if let Some(summons) = record.summons {
        record.summoned_until = Some(now + Duration::from_secs(summons.seconds));
    }
    let is_news = before.as_ref().map(summary) != Some(summary(&report));
    let lines = [
        failed_drill.map(|how| format!("a drill had failed {how}")),
        is_news.then(|| summary(&report)),
        taken.filter(|summons| summons.seconds > 0).map(|_| "took the summons".into()),
    ];
    for text in lines.into_iter().flatten() {
        ledger.note(now, text);
    }
    ledger.record.summons
}

/// Takes a beat's word that the branch gets no tunnel, which no check-in could bring. The next
/// check-in ends the alarm.
pub fn cannot_call(cx: &mut Context, ledger: &mut Ledger, step: Step, timing: Timing) {
    let is_explained = [Alarm::Maintenance, Alarm::RescueNotReady]
        .into_iter()
        .any(|alarm| ledger.record.raised(alarm).is_some());
    let Some((checked_in_at, report)) = &mut ledger.record.check_in else { return };
    if timing == Timing::Late && *checked_in_at >= cx.wall {
        return;
    }
    let reason = format!("its heartbeat says that it gets no tunnel, and fails at step {step}");
    report.login = LoginState::Blocked;
    report.problem = Some(reason.clone());
    if !is_explained {
        ledger.raise(cx, Alarm::RescueNotReady, reason, false);
    }
}

/// Takes a hub's word on whether one of its branches is rescuable. It is kept as a check-in, which
/// lasts for the hub's `interval`.
pub fn take_verdict(cx: &mut Context, ledger: &mut Ledger, verdict: Verdict, interval: Interval) {
    let (login, word) = match verdict.rescuable {
        Some(true) => (LoginState::Proven, "is"),
        Some(false) => (LoginState::Blocked, "is not"),
        None => (LoginState::Unproven, "may not be"),
    };
    let record = &mut ledger.record;
    let bare = HealthReport::bare(verdict.version, interval, login);
    let Verdict { reason: problem, is_healthy, .. } = verdict;
    let report = HealthReport { is_stretched: true, problem, is_healthy, ..bare };
    let before = record.check_in.replace((cx.wall, report));
    record.heard_at = cx.wall;
    record.last_seen = record.last_seen.max(verdict.last_seen);
    let age = verdict.checked_in_ms_ago.map(Duration::from_millis);
    record.got_in_at =
        age.map(|age| cx.wall.minus(age.min(cx.wall.since(WallTime(0))))).unwrap_or_default();
    ledger.note_release(cx.wall, verdict.release.as_ref());
    if before.is_none_or(|(_, before)| before.login != login) {
        ledger.note(cx.wall, format!("its hub says that it {word} rescuable"));
    }
}

/// If the record was restored from a backup, clears the maintenance and failed-rescue alarms that
/// predate this drill. They must be over, since a branch drills only outside maintenance, and only
/// once its other events are delivered.
pub fn after_drill(cx: &mut Context, ledger: &mut Ledger, drill: &AlarmEvent) {
    let is_over = |Latest { event: raise, .. }: &Latest| {
        let is_later = raise.epoch == drill.epoch && raise.seq > drill.seq;
        !is_later && matches!(raise.alarm, Alarm::Maintenance | Alarm::RescueFailed)
    };
    if ledger.record.is_restored {
        ledger.clear(cx, is_over, NOT_ACTIVE);
        ledger.confirm_restored(cx);
    }
}

fn summary(report: &HealthReport) -> String {
    let mut text = format!("checked in with vsup {}", report.version);
    let unready = report.services.iter().filter(|(_, state)| !is_well(state));
    text.extend(unready.map(|(name, state)| format!("; {name} is {state}")));
    text.extend(report.problem.iter().map(|problem| format!("; {problem}")));
    text.extend(report.heartbeat_problem.iter().map(|why| format!("; it has no heartbeat: {why}")));
    let Fallbacks { kit, initramfs } = &report.fallbacks;
    text.extend(kit.problem().map(|why| format!("; its rescue kit is not current: {why}")));
    text.extend(initramfs.problem().map(|why| format!("; its initramfs is not current: {why}")));
    text.extend(
        report
            .update_problem
            .iter()
            .map(|why| format!("; the offered snapshot was not kept: {why}")),
    );
    text
}
