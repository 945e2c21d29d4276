//! The ledger: one branch's alarms, held in memory while a database transaction changes them. It
//! also collects the events to publish and the history lines that those changes produce.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Cause, Via};
use vsup_model::check_in::HealthReport;
use vsup_model::label::Labels;
use vsup_model::time::WallTime;
use vsup_policy::context::Context;

use super::incident::LastSilence;
use super::mute::Mute;
use super::publishing::Published;
use super::record::{BranchRecord, Latest};
use crate::enrolment::BranchId;
use crate::enrolment::old_keys::OldKey;

/// How many of a branch's latest event ids are kept, to recognise an event that is sent again. A
/// branch sends its events in order, so a repeat is never further behind than this.
const REMEMBERED_IDS: usize = 8;
/// How long a branch must keep re-sending the raise of a cleared alarm before the controller raises
/// the alarm again. This is shorter than the time between two such re-sends.
const RERAISE_AFTER: Duration = Duration::from_secs(45);

pub struct Ledger {
    pub subject: Subject,
    pub record: BranchRecord,
    /// The record as it was loaded from the store, kept to detect what has changed since.
    stored: BranchRecord,
    pub published: Vec<Published>,
    pub history: Vec<Past>,
    pub surroundings: Arc<Surroundings>,
}

/// What the rules for one branch need to know of the rest of the fleet.
#[derive(Default)]
pub struct Surroundings {
    pub mutes: Vec<Mute>,
    pub last_silence: Option<LastSilence>,
}

/// The branch, or the group of branches, whose alarms a `Ledger` holds.
#[derive(Clone, Default)]
pub struct Subject {
    pub id: BranchId,
    pub kind: Kind,
    pub name: String,
    pub chassis_id: String,
    pub management_ip: Option<IpAddr>,
    pub labels: Labels,
    pub hub_id: Option<BranchId>,
    pub is_hub: bool,
    pub via: Option<Via>,
    pub old_keys: Vec<OldKey>,
    pub replaced_at: Option<WallTime>,
    pub revoked_at: Option<WallTime>,
    /// What the box should report about its snapshot. `None` unless the branch is enrolled.
    pub expected: Option<Expected>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Enrolled,
    /// A branch that is enrolled with a hub, which relays the branch's alarms to this controller.
    Relayed,
    /// No branch, but many that have fallen silent together, or a member of the fleet.
    Group,
}

/// The digests that a branch's box reports once it has stored the snapshot that the controller
/// offers it. They show whether the box is up to date.
#[derive(Clone)]
pub struct Expected {
    pub identity: u64,
    pub wans: Option<u64>,
    pub is_rotating: bool,
    /// Whether the branch is listed, and its box has yet to join.
    pub is_awaited: bool,
}

/// Whether a message from a branch is applied as it arrives (`Fresh`), or is replayed from the
/// outbox after a database outage (`Late`), when newer messages may already have been applied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    Fresh,
    Late,
}

/// One line of a branch's history. Field names are a contract: add, never rename.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Past {
    /// When this happened, by the controller's clock.
    #[schemars(with = "String")]
    pub time: WallTime,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
    pub event: Option<AlarmEvent>,
    /// The last lines of output of the service whose failure raised the alarm.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
}

/// How much an incoming alarm event has changed in the branch's record.
#[derive(Debug, PartialEq, Eq)]
pub enum Update {
    None,
    /// The record has changed, but there is no news for consumers.
    Record,
    Alarm,
}

impl Kind {
    pub fn is_enrolled(self) -> bool {
        self == Self::Enrolled
    }
}

impl Ledger {
    pub fn new(subject: Subject, record: BranchRecord, surroundings: Arc<Surroundings>) -> Self {
        let stored = record.clone();
        Self { subject, stored, record, published: Vec::new(), history: Vec::new(), surroundings }
    }

    pub fn has_changed(&self) -> bool {
        self.record != self.stored || !self.history.is_empty() || !self.published.is_empty()
    }

    pub fn changed_alarms(&self) -> impl Iterator<Item = &Latest> {
        let alarms = self.record.alarms.values();
        alarms.filter(|latest| self.stored.alarms.get(&latest.event.alarm) != Some(latest))
    }

    /// Whether the record has changed in a way that a controller needs to know to rescue the branch
    /// while the database is down. Each controller must copy such a change to its local cache.
    pub fn matters_to_a_rescue(&self) -> bool {
        let essence = |record: &BranchRecord| {
            // The WANs' figures differ at each check-in.
            let report = record
                .check_in
                .clone()
                .map(|(_, report)| HealthReport { wans: Vec::new(), ..report });
            let orders = (record.summons, record.dismissed.len(), record.mutes.clone());
            (record.login.clone(), orders, record.carrier, record.networks.len(), report)
        };
        self.changed_alarms().next().is_some() || essence(&self.record) != essence(&self.stored)
    }

    pub fn take(&mut self, cx: &mut Context, mut event: AlarmEvent, timing: Timing) -> Update {
        let record = &mut self.record;
        let latest = record.alarms.get(&event.alarm);
        // Sequence numbers cannot order events from different boots of the branch. So an event that
        // is replayed from the outbox is outdated if it arrived before the stored event did.
        let is_outdated = |latest: &Latest| {
            timing == Timing::Late && latest.taken > cx.wall && !event.overtakes(&latest.event)
        };
        let overtaken =
            latest.is_some_and(|latest| latest.event.overtakes(&event) || is_outdated(latest));
        let is_latest = latest.is_some_and(|latest| latest.event.id == event.id);
        let is_known = is_latest || record.seen.contains(&event.id);
        let stale = overtaken || is_known;
        let state = latest.map_or(AlarmState::Cleared, |latest| latest.event.state);
        // When an operator clears an alarm, the clear keeps the epoch and sequence number of the
        // raise. An incoming event with the same numbers is that raise, sent again.
        let overruled = latest.is_some_and(|Latest { event: clear, .. }| {
            clear.state == AlarmState::Cleared
                && (&clear.epoch, clear.seq) == (&event.epoch, event.seq)
        });
        // A one-off alarm that an operator has cleared stays so, though its raise is sent again.
        if overruled && event.alarm.is_one_off() {
            return Update::None;
        }
        if timing == Timing::Late && stale {
            if !is_known && !overruled && !event.drill {
                self.remember(&event);
                self.pass_on_outdated(cx, event);
            }
            return Update::None;
        }
        // Take the rescue login's details from the event only if they are current: the event is
        // new, or it is a re-sent raise that no later event has superseded.
        let is_current = !stale || (!overtaken && event.state == AlarmState::Raised);
        let has_new_login = is_current && record.login != event.login;
        if has_new_login {
            record.login.clone_from(&event.login);
            for latest in record.alarms.values_mut() {
                latest.event.login.clone_from(&event.login);
            }
        }
        // An old raise of a cleared alarm may be a mere replay, or the branch may have failed to
        // store its clear and booted with the alarm raised again. A replay would bring the clear
        // too, so accept the raise if it keeps coming for `RERAISE_AFTER` with no clear.
        let contradicts =
            stale && (state, event.state) == (AlarmState::Cleared, AlarmState::Raised);
        let mut still_raised = false;
        if let Some(latest) = record.alarms.get_mut(&event.alarm) {
            let first = latest.repeated_since.unwrap_or(cx.wall).min(cx.wall);
            latest.repeated_since = contradicts.then_some(first);
            still_raised = contradicts && cx.wall.since(first) >= RERAISE_AFTER;
        }
        if still_raised {
            record.seen.clear();
        } else if stale {
            return if has_new_login { Update::Record } else { Update::None };
        }
        self.remember(&event);
        self.record.last_seen = Some(cx.wall);
        self.note_release(cx.wall, event.release.as_ref());
        if event.drill {
            self.record.last_drill = Some(cx.wall);
            self.note(cx.wall, "a drill got through");
            if event.state == state {
                return Update::Record;
            }
        }
        // Consumers have already seen this event's id and would drop it as a duplicate, so give the
        // event a new id.
        if overruled || still_raised {
            event.id = cx.new_event_id();
        }
        self.publish(event, cx.wall, false);
        Update::Alarm
    }

    /// Clears the active alarms that `is_chosen` selects, and returns them. If the branch keeps
    /// sending the raise of a cleared alarm, that alarm is raised again.
    pub fn clear(
        &mut self,
        cx: &mut Context,
        is_chosen: impl Fn(&Latest) -> bool,
        why: &str,
    ) -> Vec<Alarm> {
        let raised: Vec<_> =
            self.record.active().filter(|latest| is_chosen(latest)).cloned().collect();
        // If the branch itself raised any of these alarms, forget the ids of its recent events. A
        // re-sent raise is then accepted again, and not dropped as a duplicate.
        if raised.iter().any(|latest| !latest.event.alarm.is_raised_by_controller()) {
            self.record.seen.clear();
        }
        for Latest { event, is_withheld, .. } in &raised {
            let kind = if event.alarm == Alarm::ControllerDown { "controller" } else { "branch" };
            let clear = AlarmEvent {
                id: cx.new_event_id(),
                state: AlarmState::Cleared,
                time: cx.wall,
                text: format!("The alarm of {kind} {} was cleared: {why}", event.branch),
                cause: Cause::because(why),
                ..event.clone()
            };
            self.publish(clear, cx.wall, *is_withheld);
        }
        raised.iter().map(|latest| latest.event.alarm).collect()
    }

    pub fn clear_one(&mut self, cx: &mut Context, alarm: Alarm, why: &str) {
        self.clear(cx, |raise| raise.event.alarm == alarm, why);
    }

    /// Clears every alarm, and forgets all that the branch's former box has reported.
    pub fn forget_box(&mut self, cx: &mut Context, why: &str) {
        self.clear(cx, |_| true, why);
        self.forget_reports(cx, why);
    }

    /// Like [`Self::forget_box`], but a site that has had a box counts as silent until its new one calls.
    pub fn await_new_box(&mut self, cx: &mut Context, why: &str) {
        let has_had_box = self.record.last_seen.is_some();
        if has_had_box && self.record.raised(Alarm::Silent).is_none() {
            self.raise(
                cx,
                Alarm::Silent,
                format!("{why}, and the new box has not checked in"),
                false,
            );
        }
        self.clear(cx, |raise| raise.event.alarm != Alarm::Silent, why);
        self.forget_reports(cx, why);
    }

    fn forget_reports(&mut self, cx: &mut Context, why: &str) {
        let mut alarms = std::mem::take(&mut self.record.alarms);
        // The next box starts its sequence numbers again. Erase the epoch of the old box's events,
        // so that they never count as newer than the new box's.
        for latest in alarms.values_mut().filter(|latest| latest.event.state == AlarmState::Cleared)
        {
            latest.event.epoch.clear();
        }
        let mutes = std::mem::take(&mut self.record.mutes);
        self.record = BranchRecord { alarms, mutes, ..BranchRecord::default() };
        self.note(cx.wall, why);
    }

    /// Raises an alarm that the controller detects itself, such as a silent branch. If
    /// `is_withheld`, the alarm is logged but not sent to consumers.
    pub fn raise(&mut self, cx: &mut Context, alarm: Alarm, reason: String, is_withheld: bool) {
        let event = self.own_event(cx, alarm, AlarmState::Raised, reason);
        self.publish(event, cx.wall, is_withheld);
    }

    pub fn note(&mut self, now: WallTime, text: impl Into<String>) {
        self.history.push(Past { time: now, text: text.into(), event: None, output: Vec::new() });
    }

    pub fn note_release(&mut self, now: WallTime, reported: Option<&String>) {
        let Some(release) = reported else { return };
        let earlier = self.record.release.replace(release.clone());
        if let Some(earlier) = earlier.filter(|earlier| earlier != release) {
            self.note(now, format!("runs the release {release}, after {earlier}"));
        }
    }

    /// When the trouble behind an active alarm began. A branch that has stopped calling fell at its
    /// last contact, some time before its alarm.
    pub fn fell_at(&self, latest: &Latest) -> WallTime {
        let record = &self.record;
        // For a hub's branch, `heard_at` is when the hub has reported.
        let own_calls = self.subject.via.is_none().then_some(record.heard_at.max(record.got_in_at));
        let last_contact = record.last_seen.max(own_calls).filter(|time| *time > WallTime(0));
        let is_lost = matches!(latest.event.alarm, Alarm::Silent | Alarm::CutOff);
        last_contact.filter(|_| is_lost).map_or(latest.since, |time| time.min(latest.since))
    }

    fn remember(&mut self, event: &AlarmEvent) {
        if self.record.seen.len() == REMEMBERED_IDS {
            self.record.seen.pop_front();
        }
        self.record.seen.push_back(event.id.clone());
    }

    pub(super) fn own_event(
        &self,
        cx: &mut Context,
        alarm: Alarm,
        state: AlarmState,
        reason: String,
    ) -> AlarmEvent {
        let about = &self.subject;
        // A revoked branch's address may belong to another branch by now, so leave it out.
        let management_ip = about.management_ip.filter(|_| about.revoked_at.is_none());
        AlarmEvent {
            id: cx.new_event_id(),
            epoch: "controller".into(),
            seq: cx.wall.0.unsigned_abs(),
            alarm,
            state,
            severity: alarm.severity(),
            branch: about.name.clone(),
            chassis_id: about.chassis_id.clone(),
            management_ip,
            time: cx.wall,
            text: if management_ip.is_some() {
                alarm.text(state, &about.name)
            } else {
                reason.clone()
            },
            cause: Cause::because(reason),
            drill: false,
            via: None,
            login: self.record.login.clone(),
            labels: about.labels.clone(),
            ssh: None,
            release: self.record.release.clone(),
            ack: None,
        }
    }
}
