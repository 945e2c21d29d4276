//! Decides which *incident* an alarm belongs to. An incident is the active alarms with one cause.

use serde::Deserialize;
use vsup_model::alarm::{Alarm, AlarmEvent, Cause};
use vsup_model::text::{checked_text, fingerprint};
use vsup_model::time::WallTime;

use super::ledger::Ledger;
use super::presence::GRACE;

checked_text!(IncidentId, |text| {
    if is_short_id(text) {
        return Ok(());
    }
    Err("an incident's id has 8 of 0-9 and a-f; `vsup controller incidents` lists them".into())
});

/// The latest `branch-silent` alarm of the fleet that is still raised.
#[derive(Clone, Deserialize)]
pub struct LastSilence {
    since: WallTime,
    incident: IncidentId,
}

pub fn is_short_id(text: &str) -> bool {
    text.len() == 8 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl IncidentId {
    fn of(cause: &str) -> Self {
        Self(format!("{:08x}", fingerprint(cause) >> 32).into())
    }
}

impl Ledger {
    /// The incident of the raise `event`, if this branch has it at the time `now`.
    pub fn incident_of(&self, event: &AlarmEvent, now: WallTime) -> IncidentId {
        let Cause { service, exit, reason, .. } = &event.cause;
        match (event.alarm, service) {
            (Alarm::Silent, _) => self.incident_of_silence(now),
            (alarm, Some(service)) => {
                IncidentId::of(&format!("{alarm}\n{service}\n{}", exit.as_deref().unwrap_or("")))
            }
            // Times, counts and addresses differ from box to box, though the cause is the same.
            (alarm, None) => {
                IncidentId::of(&format!("{alarm}\n{}", reason.replace(char::is_numeric, "")))
            }
        }
    }

    /// Branches call at different times within their interval, so one outage silences them over
    /// the length of that interval.
    pub fn incident_of_silence(&self, now: WallTime) -> IncidentId {
        let own = self.record.raised(Alarm::Silent).and_then(|latest| latest.incident.clone());
        let reported = self.record.check_in.as_ref().map(|(_, report)| report.interval);
        let interval = self.record.heartbeat().or(reported).map(|interval| interval.0);
        let is_near = |last: &&LastSilence| {
            now.since(last.since).max(last.since.since(now)) <= interval.unwrap_or_default() + GRACE
        };
        let last = self.surroundings.last_silence.as_ref().filter(is_near);
        own.or(last.map(|last| last.incident.clone())).unwrap_or_else(|| {
            // The alarms of one transaction do not see each other, so they agree through the time.
            IncidentId::of(&(now.unix_seconds() / GRACE.as_secs().cast_signed()).to_string())
        })
    }

    /// Gives an incident to each active alarm that an earlier release has stored without one.
    pub fn fill_in_incidents(&mut self) {
        let lacking = self.record.active().filter(|latest| latest.incident.is_none());
        let found = lacking
            .map(|latest| (latest.event.alarm, self.incident_of(&latest.event, latest.since)));
        for (alarm, incident) in Vec::from_iter(found) {
            self.record.alarms.entry(alarm).and_modify(|latest| latest.incident = Some(incident));
        }
    }
}
