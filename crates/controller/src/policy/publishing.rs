//! Decides who is told of each event in a ledger: the alarm log, and which of the consumers.

use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState};
use vsup_model::time::WallTime;
use vsup_policy::context::Context;

use super::ledger::{Ledger, Past};
use super::record::Latest;

pub struct Published {
    pub event: AlarmEvent,
    pub audience: Audience,
    pub time: WallTime,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// The alarm log and every consumer.
    Everyone,
    Log,
    Consumers,
    /// The consumers that get only some branches' alarms.
    Scoped,
    LogAndScoped,
    Alertmanagers,
    /// The consumers that are told of acknowledgements.
    AckTakers {
        only_scoped: bool,
    },
}

impl Audience {
    fn of(is_muted: bool, is_withheld: bool) -> Self {
        match (is_muted, is_withheld) {
            (true, _) => Self::Log,
            (false, true) => Self::LogAndScoped,
            (false, false) => Self::Everyone,
        }
    }
}

impl Ledger {
    /// After a rename, publishes a clear of each active alarm under the branch's former name.
    /// Consumers identify an alarm by its branch's name, so the old alarm would otherwise stay
    /// open. `raise_under_present_name` then raises it under the new name.
    pub fn clear_under_former_name(&mut self, cx: &mut Context) {
        for old in self.raised_under_former_name() {
            let text = format!("Branch {} is now called {}", old.event.branch, self.subject.name);
            let id = cx.new_event_id();
            let event =
                AlarmEvent { id, state: AlarmState::Cleared, time: cx.wall, text, ..old.event };
            let audience = Audience::of(old.is_muted, old.is_withheld);
            self.published.push(Published { event, audience, time: cx.wall });
        }
    }

    pub fn raise_under_present_name(&mut self, cx: &mut Context) {
        for old in self.raised_under_former_name() {
            let branch = self.subject.name.clone();
            let text = old.event.alarm.text(AlarmState::Raised, &branch);
            let raise = AlarmEvent { id: cx.new_event_id(), branch, text, ..old.event };
            self.publish(raise, cx.wall, old.is_withheld);
        }
    }

    /// Sends consumers an active alarm that had been logged but withheld from them.
    pub fn release(&mut self, now: WallTime, alarm: Alarm) {
        let latest = self.record.alarms.get_mut(&alarm);
        let is_due =
            |latest: &&mut Latest| latest.is_withheld && latest.event.state == AlarmState::Raised;
        if let Some(latest) = latest.filter(is_due) {
            latest.is_withheld = false;
            let event = latest.event.clone();
            self.published.push(Published { event, audience: Audience::Consumers, time: now });
        }
    }

    /// Publishes a replayed event that a newer event has superseded, since the branch was told that
    /// it was accepted. Then repeats the alarm's present state, so that consumers end up with that.
    pub(super) fn pass_on_outdated(&mut self, cx: &mut Context, event: AlarmEvent) {
        let is_muted = self.holds_back(&event, Some(&self.incident_of(&event, cx.wall)), cx.wall);
        self.announce(event.clone(), cx.wall, Audience::of(is_muted, false));
        let latest = self.record.alarms.get_mut(&event.alarm);
        if let Some(latest) = latest.filter(|latest| !(latest.is_muted && is_muted)) {
            latest.is_muted = false;
            let event = AlarmEvent { id: cx.new_event_id(), ..latest.event.clone() };
            self.published.push(Published { event, audience: Audience::Consumers, time: cx.wall });
        }
    }

    fn raised_under_former_name(&self) -> Vec<Latest> {
        self.record
            .active()
            .filter(|latest| latest.event.branch != self.subject.name)
            .cloned()
            .collect()
    }

    pub(super) fn publish(&mut self, mut event: AlarmEvent, now: WallTime, is_withheld: bool) {
        // Consumers identify an alert partly by its labels, so a clear must carry the same labels
        // as the raise that it ends.
        if let Some(raise) = self.record.raised(event.alarm) {
            event.labels.clone_from(&raise.event.labels);
        }
        event.via.clone_from(&self.subject.via);
        let incident = (event.state == AlarmState::Raised).then(|| self.incident_of(&event, now));
        let is_covered = incident.is_some() && self.holds_back(&event, incident.as_ref(), now);
        // The consumers that have got a raise must get its clear, even during a mute.
        let raise = self.record.raised(event.alarm);
        let was_sent = raise.is_some_and(|raise| !raise.is_muted);
        // After a rename they have got a clear under the former name, which this raise takes back.
        let renamed = raise.filter(|raise| raise.event.branch != event.branch);
        let is_muted = match event.state {
            AlarmState::Raised => is_covered && !was_sent,
            AlarmState::Cleared => raise.is_some_and(|raise| raise.is_muted),
        };
        let audience = Audience::of(is_muted || (is_covered && renamed.is_none()), is_withheld);
        let ack = renamed.and_then(|raise| raise.ack.clone()).or(event.ack.clone());
        self.announce(AlarmEvent { ack, ..event.clone() }, now, audience);

        let alarms = &mut self.record.alarms;
        let unchanged = alarms.get(&event.alarm).filter(|latest| latest.event.state == event.state);
        let since = unchanged.map_or(now, |latest| latest.since);
        let ack = unchanged.and_then(|latest| latest.ack.clone());
        let taken = alarms.get(&event.alarm).map_or(now, |latest| now.after(latest.taken));
        alarms.insert(
            event.alarm,
            Latest {
                event,
                since,
                taken,
                is_withheld,
                is_muted,
                incident,
                repeated_since: None,
                ack,
            },
        );
    }

    fn announce(&mut self, event: AlarmEvent, time: WallTime, audience: Audience) {
        let mut text = format!("{} {}", event.state, event.alarm);
        if event.state == AlarmState::Raised {
            text += &format!(": {}", event.cause.summary());
        }
        self.history.push(Past { time, text, event: Some(event.clone()), output: Vec::new() });
        self.published.push(Published { event, audience, time });
    }
}
