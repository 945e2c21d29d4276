//! Decides whether a branch passes the *gate* between two rings of a rollout.

use std::time::Duration;

use vsup_model::alarm::Alarm;
use vsup_model::check_in::HealthReport;
use vsup_model::time::{Interval, Now, WallTime};

use super::ledger::Ledger;
use super::pulses::Pulse;

/// A branch that has checked in and does not pass is called again after so long.
const CALL_AGAIN_AFTER: Duration = Duration::from_secs(10);

pub struct Gate {
    /// What a branch reported before this time does not count.
    pub since: WallTime,
    pub now: Now,
    /// The check-in interval in the controller's config.
    pub interval: Option<Interval>,
}

impl Gate {
    /// Returns why the branch does not pass. Only a check-in tries the tunnel and the login, so a
    /// beat can speak against a branch, but not for it.
    pub fn objection(&self, ledger: &Ledger, pulse: Option<Pulse>) -> Option<String> {
        let Ledger { subject, record, .. } = ledger;
        if subject.revoked_at.is_some() {
            return Some("it is revoked".into());
        }
        let failures = [Alarm::CutOff, Alarm::Maintenance, Alarm::Silent, Alarm::RolledBack];
        if let Some(latest) = failures.into_iter().find_map(|alarm| record.raised(alarm)) {
            return Some(format!("{}: {}", latest.event.alarm, latest.event.cause.summary()));
        }
        let Some((checked_in_at, report)) = &record.check_in else {
            return Some("it has never checked in".into());
        };
        // For a hub's branch, `checked_in_at` is only when the hub has reported.
        let heard_at = if subject.via.is_some() { record.got_in_at } else { *checked_in_at };
        if subject.via.is_some() && heard_at == WallTime::default() {
            return Some(
                "its hub reports no check-in of it; does the hub run an earlier release?".into(),
            );
        }
        if heard_at <= self.since {
            return Some("it has not checked in since the gate began".into());
        }
        let beat = pulse.filter(|pulse| pulse.is_beat() && record.heartbeat().is_some());
        if beat.is_some_and(|beat| beat.is_overdue(self.now.at)) {
            return Some("its heartbeat has stopped".into());
        }
        let mut unready = report.services.iter().filter(|(_, state)| !is_well(state));
        if !is_healthy(report) || beat.and_then(Pulse::is_healthy) == Some(false) {
            let service = unready.next().map(|(name, state)| format!(": {name} is {state}"));
            let why =
                service.unwrap_or(": a service is not ready, or has failed twice lately".into());
            return Some(format!("it is not healthy{why}"));
        }
        let (rescuable, reason) = record.rescuable(self.now.wall, self.interval);
        let reason = reason.unwrap_or("its login is not proven".into());
        // A hub has no rescue login.
        (rescuable != Some(true) && !subject.is_hub)
            .then(|| format!("it is not rescuable: {reason}"))
    }

    /// Whether a branch that does not pass should be asked to check in now.
    pub fn is_worth_calling(&self, Ledger { record, .. }: &Ledger) -> bool {
        let is_due = |time: WallTime| time <= self.since || self.now.wall > time + CALL_AGAIN_AFTER;
        record.heartbeat().is_some()
            && record.summons.is_none()
            && record.lost().is_none()
            && record.raised(Alarm::Maintenance).is_none()
            && record.check_in.as_ref().is_some_and(|(time, _)| is_due(*time))
    }
}

/// A box that does not judge its own health is judged by its services.
pub fn is_healthy(report: &HealthReport) -> bool {
    report.is_healthy.unwrap_or_else(|| report.services.iter().all(|(_, state)| is_well(state)))
}

pub fn is_well(service_state: &str) -> bool {
    matches!(service_state, "running" | "done")
}
