//! The latest state of each branch's alarms, and which consumers have yet to receive it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Cause, Delivery, Posted};
use vsup_model::label::Labels;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::{ConsumerKey, Queue};
use vsup_policy::context::Context;

use super::correction::BranchAlarms;
use super::record::{Ack, BranchRecord, Latest};
use crate::enrolment::Branch;
use crate::enrolment::audit::Audit;

/// A branch sends in order, so a re-send is never further behind than this.
const REMEMBERED_IDS: usize = 8;
/// Shorter than the time between two re-sends of an active alarm.
const RERAISE_AFTER: Duration = Duration::from_secs(45);
const SPARE_CAPACITY: usize = 1000;

#[derive(Debug, Default)]
pub struct AlarmTable {
    pub(super) branches: BTreeMap<String, BranchRecord>,
    pub(super) queues: BTreeMap<ConsumerKey, Queue>,
    /// The branches whose records belong in the next [`Changes`]: changed here, and changed by
    /// another controller.
    pub(super) changed: BTreeSet<String>,
    pub(super) merged: BTreeSet<String>,
    /// The branches whose records were changed here, and that the other controllers have yet to
    /// get.
    pub(super) unshared: BTreeSet<String>,
    /// The alarms that a merge has changed, which may need a correction.
    pub(super) unchecked: BranchAlarms,
    history: Vec<(String, Past)>,
    audit: Vec<Audit>,
    published: Vec<AlarmEvent>,
}

/// The branch, or the many branches, that one of the controller's own alarms is about.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: &'a str,
    pub chassis_id: &'a str,
    /// `None` if the alarm is about many branches, or about a revoked one.
    pub management_ip: Option<IpAddr>,
    pub labels: &'a Labels,
}

impl<'a> From<&'a Branch> for Subject<'a> {
    fn from(branch: &'a Branch) -> Self {
        Self {
            name: &branch.name,
            chassis_id: &branch.chassis_id,
            management_ip: Some(branch.management_ip),
            labels: &branch.labels,
        }
    }
}

/// What brings the stored table up to date.
#[derive(Debug, Default)]
pub struct Changes {
    /// `None` for a branch that is forgotten.
    pub records: BTreeMap<String, Option<BranchRecord>>,
    /// Every consumer, with the places in its queue that have changed.
    pub queues: BTreeMap<ConsumerKey, Vec<(u64, Option<AlarmEvent>)>>,
    pub history: Vec<(String, Past)>,
    pub audit: Vec<Audit>,
}

/// One line of a branch's history. Field names are a contract: add, never rename.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Past {
    /// When this happened, by the controller's clock.
    pub time: WallTime,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event: Option<AlarmEvent>,
    /// The failing service's last lines.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
}

/// What an incoming event changes.
#[derive(Debug)]
pub enum Update {
    None,
    /// The record is to be stored, but there is no news for consumers.
    Record,
    Alarm,
}

impl AlarmTable {
    pub fn new(
        branches: BTreeMap<String, BranchRecord>,
        queues: BTreeMap<ConsumerKey, Queue>,
    ) -> Self {
        Self { branches, queues, ..Self::default() }
    }

    /// Gives each consumer a queue, and drops those of removed consumers. A new consumer in `own`
    /// gets the active alarms. `others` are the consumers of the controllers that share the
    /// database.
    pub fn set_consumers(&mut self, own: &[ConsumerKey], others: &[ConsumerKey]) {
        self.queues.retain(|key, _| own.contains(key) || others.contains(key));
        for key in own.iter().chain(others) {
            self.queues.entry(key.clone()).or_insert_with(|| {
                let mut queue = Queue::tracked(BTreeMap::new());
                if own.contains(key) {
                    for event in active(&self.branches) {
                        queue.push(event.clone(), usize::MAX);
                    }
                }
                queue
            });
        }
    }

    pub fn branches(&self) -> &BTreeMap<String, BranchRecord> {
        &self.branches
    }

    pub fn queues(&self) -> &BTreeMap<ConsumerKey, Queue> {
        &self.queues
    }

    pub fn take(&mut self, cx: &mut Context, mut event: AlarmEvent) -> Update {
        let record = self.branches.entry(event.branch.clone()).or_default();
        let latest = record.alarms.get(&event.alarm);
        let overtaken = latest.is_some_and(|latest| latest.event.overtakes(&event));
        let is_latest = latest.is_some_and(|latest| latest.event.id == event.id);
        let stale = overtaken || is_latest || record.seen.contains(&event.id);
        let state = latest.map_or(AlarmState::Cleared, |latest| latest.event.state);
        // An operator's clear carries the number of the raise that it overrules.
        let overruled = latest.is_some_and(|Latest { event: clear, .. }| {
            clear.state == AlarmState::Cleared
                && (&clear.epoch, clear.seq) == (&event.epoch, event.seq)
        });
        // A rollback is in the past, so an operator's clear stands though the branch re-sends the
        // raise for a day.
        if overruled && event.alarm == Alarm::RolledBack {
            return Update::None;
        }
        // Of old events, only the re-sent raise of an active alarm tells of the present login.
        let is_current = !stale || (!overtaken && event.state == AlarmState::Raised);
        let has_new_login = is_current && record.login != event.login;
        if has_new_login {
            record.login.clone_from(&event.login);
            for latest in record.alarms.values_mut() {
                latest.event.login.clone_from(&event.login);
            }
            self.changed.insert(event.branch.clone());
        }
        // A branch that could not store its clear boots with the alarm raised again. A mere replay
        // would bring the clear too, so a raise that keeps coming alone is accepted.
        let first = record.repeated_since.remove(&event.alarm).unwrap_or(cx.now);
        let contradicts =
            stale && (state, event.state) == (AlarmState::Cleared, AlarmState::Raised);
        let still_raised = contradicts && cx.now.since(first) >= RERAISE_AFTER;
        if still_raised {
            record.seen.clear();
        } else if stale {
            if contradicts {
                record.repeated_since.insert(event.alarm, first);
            }
            return if has_new_login { Update::Record } else { Update::None };
        }
        if record.seen.len() == REMEMBERED_IDS {
            record.seen.pop_front();
        }
        record.seen.push_back(event.id.clone());
        record.last_seen = Some(cx.wall);
        self.changed.insert(event.branch.clone());
        if event.drill {
            record.last_drill = Some(cx.wall);
            let text = "a drill got through";
            self.note(cx.wall, &event.branch, text);
            if event.state == state {
                return Update::Record;
            }
        }
        // Consumers have seen this id and would ignore the event, so it gets a new one.
        if overruled || still_raised {
            event.id = cx.new_event_id();
        }
        self.publish(event, cx.wall, false);
        Update::Alarm
    }

    /// Takes an event that comes with a service's output. Only the history gets the output.
    pub fn take_posted(&mut self, cx: &mut Context, posted: Posted) -> Update {
        let update = self.take(cx, posted.event);
        if let (Update::Alarm, Some((_, past))) = (&update, self.history.last_mut()) {
            past.output = posted.output;
        }
        update
    }

    /// Clears the chosen alarms, and says which. An alarm that the branch still sends comes back.
    pub fn clear(
        &mut self,
        cx: &mut Context,
        branch: &str,
        is_chosen: impl Fn(&AlarmEvent) -> bool,
        why: &str,
    ) -> Vec<Alarm> {
        let Some(record) = self.branches.get_mut(branch) else { return Vec::new() };
        let raised: Vec<_> =
            record.active().filter(|latest| is_chosen(&latest.event)).cloned().collect();
        // Forget the seen ids if any of these alarms is the branch's own, so that its re-sent raise
        // is taken again.
        if raised.iter().any(|latest| !latest.event.alarm.is_raised_by_controller()) {
            record.seen.clear();
        }
        for Latest { event, is_withheld, .. } in &raised {
            let clear = AlarmEvent {
                id: cx.new_event_id(),
                state: AlarmState::Cleared,
                time: cx.wall,
                text: format!("The alarm of branch {branch} was cleared: {why}"),
                cause: Cause::because(why),
                ..event.clone()
            };
            self.publish(clear, cx.wall, *is_withheld);
        }
        raised.iter().map(|latest| latest.event.alarm).collect()
    }

    /// An operator's clear, of one alarm or of all.
    pub fn dismiss(&mut self, cx: &mut Context, branch: &str, alarm: Option<Alarm>) -> Vec<Alarm> {
        let is_chosen = |raise: &AlarmEvent| alarm.is_none_or(|chosen| chosen == raise.alarm);
        let cleared = self.clear(cx, branch, is_chosen, "an operator cleared it");
        for alarm in cleared.iter().filter(|alarm| alarm.is_raised_by_controller()) {
            self.record_mut(branch).order(cx.wall).dismissed.insert(*alarm);
        }
        cleared
    }

    /// Acknowledges the branch's active alarms, and returns them. A rollback needs nothing more, so
    /// its alarm ends.
    pub fn acknowledge(&mut self, cx: &mut Context, branch: &str, ack: &Ack) -> Vec<Alarm> {
        let active: Vec<_> = self
            .branches
            .get(branch)
            .iter()
            .flat_map(|record| record.active())
            .map(|latest| latest.event.alarm)
            .collect();
        for alarm in &active {
            self.record_mut(branch)
                .alarms
                .entry(*alarm)
                .and_modify(|latest| latest.ack = Some(ack.clone()));
        }
        self.clear(cx, branch, |raise| raise.alarm == Alarm::RolledBack, "it was acknowledged");
        active
    }

    /// Adds an entry to the audit log, and to the branch's history.
    pub fn audit(&mut self, time: WallTime, who: &str, branch: &str, what: String) {
        self.note(time, branch, format!("{what} (by {who})"));
        self.audit.push(Audit { time, who: who.into(), branch: branch.into(), what });
    }

    pub fn rename(&mut self, old: &str, new: &str) {
        if let Some(mut record) = self.branches.remove(old) {
            self.clear_raised_alone(old, &mut record);
            *self.record_mut(new) = record;
            self.changed.insert(old.to_owned());
        }
    }

    /// Gives the branches that a hub relays the hub's new name. The hub is recognised by its
    /// address.
    pub fn follow_hub(&mut self, hub: &Branch) {
        for (name, record) in &mut self.branches {
            let vias = record.alarms.values_mut().filter_map(|latest| latest.event.via.as_mut());
            for via in vias.filter(|via| via.address == hub.management_ip && via.hub != *hub.name) {
                via.hub = hub.name.to_string();
                self.changed.insert(name.clone());
            }
        }
    }

    /// Consumers know an alarm by its branch's name. So an alarm that was raised under a former
    /// name is cleared under that name, and raised under the present one.
    pub fn follow_name(&mut self, cx: &mut Context, branch: &str) {
        let alarms = self.branches.get(branch).into_iter().flat_map(BranchRecord::active);
        for old in
            alarms.filter(|latest| latest.event.branch != branch).cloned().collect::<Vec<_>>()
        {
            let text = format!("Branch {} is now called {branch}", old.event.branch);
            let clear = AlarmEvent {
                id: cx.new_event_id(),
                state: AlarmState::Cleared,
                time: cx.wall,
                text,
                ..old.event.clone()
            };
            let text = old.event.alarm.text(AlarmState::Raised, branch);
            let raise =
                AlarmEvent { id: cx.new_event_id(), branch: branch.into(), text, ..old.event };
            if !old.is_withheld {
                self.enqueue(&clear);
            }
            self.published.push(clear);
            self.publish(raise, cx.wall, old.is_withheld);
        }
    }

    /// Raises one of the controller's own alarms.
    pub fn raise(
        &mut self,
        cx: &mut Context,
        about: Subject,
        alarm: Alarm,
        reason: String,
        is_withheld: bool,
    ) {
        let event = self.own_event(cx, about, alarm, AlarmState::Raised, reason);
        self.publish(event, cx.wall, is_withheld);
    }

    /// Lets the consumers have a raise that was withheld.
    pub fn release(&mut self, branch: &str, alarm: Alarm) {
        let latest = self.branches.get_mut(branch).and_then(|record| record.alarms.get_mut(&alarm));
        if let Some(latest) = latest.filter(|latest| latest.is_withheld) {
            latest.is_withheld = false;
            let event = latest.event.clone();
            self.enqueue(&event);
            self.changed.insert(branch.to_owned());
        }
    }

    /// The branch's record, for a change that is no alarm. The record is marked to be stored.
    pub fn record_mut(&mut self, branch: &str) -> &mut BranchRecord {
        self.changed.insert(branch.to_owned());
        self.branches.entry(branch.to_owned()).or_default()
    }

    pub fn mark_restored(&mut self) {
        for record in self.branches.values_mut() {
            record.is_restored = true;
        }
        self.changed.extend(self.branches.keys().cloned());
    }

    /// Sends a clear for each of the branch's inactive alarms. The consumers in `to` keep an alert
    /// until its clear comes, even one that this table never knew.
    pub fn resend_clears(&mut self, cx: &mut Context, branch: &Branch, to: &[ConsumerKey]) {
        let record = self.record_mut(&branch.name);
        record.is_restored = false;
        let inactive: Vec<_> =
            Alarm::KNOWN.into_iter().filter(|alarm| record.raised(*alarm).is_none()).collect();
        for alarm in inactive {
            let clear =
                self.own_event(cx, branch.into(), alarm, AlarmState::Cleared, String::new());
            for (key, queue) in &mut self.queues {
                if to.contains(key) {
                    queue.push(clear.clone(), usize::MAX);
                }
            }
        }
    }

    /// The events for the alarm log, and whether anything is to be stored.
    pub fn take_published(&mut self) -> (Vec<AlarmEvent>, bool) {
        (std::mem::take(&mut self.published), !self.changed.is_empty() || !self.history.is_empty())
    }

    /// Drops the branch's record. Consumers get only the last state of each of its alarms.
    pub fn forget(&mut self, branch: &str) {
        for queue in self.queues.values_mut() {
            queue.collapse(|event| event.branch == branch);
        }
        self.branches.remove(branch);
        self.changed.insert(branch.to_owned());
    }

    /// Says whether the delivery shortened the consumer's queue.
    pub fn delivered(
        &mut self,
        cx: &mut Context,
        key: &ConsumerKey,
        id: &str,
        outcome: Delivery,
    ) -> bool {
        let Some(queue) = self.queues.get_mut(key) else { return false };
        let before = queue.undelivered().len();
        queue.delivered(cx, id, outcome);
        queue.undelivered().len() < before
    }

    /// All that has changed since this was last called.
    pub fn take_changes(&mut self) -> Changes {
        let with_record = |name: String| (name.clone(), self.branches.get(&name).cloned());
        self.unshared.extend(self.changed.iter().cloned());
        let names = [&mut self.changed, &mut self.merged].into_iter().flat_map(std::mem::take);
        Changes {
            records: names.map(with_record).collect(),
            queues: self
                .queues
                .iter_mut()
                .map(|(key, queue)| (key.clone(), queue.take_changes()))
                .collect(),
            history: std::mem::take(&mut self.history),
            audit: std::mem::take(&mut self.audit),
        }
    }

    pub fn note(&mut self, now: WallTime, branch: &str, text: impl Into<String>) {
        self.history.push((
            branch.to_owned(),
            Past { time: now, text: text.into(), event: None, output: Vec::new() },
        ));
    }

    pub fn resend(&mut self, key: &ConsumerKey, missed: Vec<AlarmEvent>) {
        if let Some(queue) = self.queues.get_mut(key) {
            for event in missed {
                queue.push(event, usize::MAX);
            }
            queue.reconnect();
        }
    }

    pub fn undelivered(&self, key: &ConsumerKey) -> usize {
        self.queues.get(key).map_or(0, |queue| queue.undelivered().len())
    }

    /// Has the chosen active alarms sent again, about once a minute.
    pub fn repeat_for(
        &mut self,
        cx: &mut Context,
        key: &ConsumerKey,
        is_chosen: impl Fn(&&AlarmEvent) -> bool,
    ) {
        if let Some(queue) = self.queues.get_mut(key).filter(|queue| !queue.is_repeating()) {
            queue.repeat(cx, active(&self.branches).filter(is_chosen));
        }
    }

    /// The event that is due for this consumer.
    pub fn next_for(&mut self, cx: &mut Context, key: &ConsumerKey) -> Option<AlarmEvent> {
        self.queues.get_mut(key)?.next(cx)
    }

    fn enqueue(&mut self, event: &AlarmEvent) {
        let capacity = self.queue_capacity();
        for queue in self.queues.values_mut() {
            queue.push(event.clone(), capacity);
        }
    }

    /// The capacity is well above the size of a collapsed queue, so that collapses are rare.
    pub(super) fn queue_capacity(&self) -> usize {
        4 * self.branches.len() + SPARE_CAPACITY
    }

    fn own_event(
        &self,
        cx: &mut Context,
        about: Subject,
        alarm: Alarm,
        state: AlarmState,
        reason: String,
    ) -> AlarmEvent {
        AlarmEvent {
            id: cx.new_event_id(),
            epoch: "controller".into(),
            seq: cx.wall.0.unsigned_abs(),
            alarm,
            state,
            severity: alarm.severity(),
            branch: about.name.to_owned(),
            chassis_id: about.chassis_id.to_owned(),
            management_ip: about.management_ip,
            time: cx.wall,
            text: if about.management_ip.is_some() {
                alarm.text(state, about.name)
            } else {
                reason.clone()
            },
            cause: Cause::because(reason),
            drill: false,
            via: None,
            login: self.branches.get(about.name).and_then(|record| record.login.clone()),
            labels: about.labels.clone(),
        }
    }

    fn publish(&mut self, mut event: AlarmEvent, now: WallTime, is_withheld: bool) {
        // Labels are part of an alert's identity, so a clear must have those of its raise.
        if let Some(raise) =
            self.branches.get(&event.branch).and_then(|record| record.raised(event.alarm))
        {
            event.labels.clone_from(&raise.event.labels);
        }
        if !is_withheld {
            self.enqueue(&event);
        }
        self.published.push(event.clone());
        let cause = if event.state == AlarmState::Raised {
            format!(": {}", event.cause.summary())
        } else {
            String::new()
        };
        let text = format!("{} {}{cause}", event.state, event.alarm);
        self.history.push((
            event.branch.clone(),
            Past { time: now, text, event: Some(event.clone()), output: Vec::new() },
        ));
        self.changed.insert(event.branch.clone());

        let alarms = &mut self.branches.entry(event.branch.clone()).or_default().alarms;
        let unchanged = alarms.get(&event.alarm).filter(|latest| latest.event.state == event.state);
        let since = unchanged.map_or(now, |latest| latest.since);
        let ack = unchanged.and_then(|latest| latest.ack.clone());
        let taken = alarms.get(&event.alarm).map_or(now, |latest| now.after(latest.taken));
        alarms.insert(
            event.alarm,
            Latest { event, since, taken, is_withheld, is_contested: false, ack },
        );
    }
}

fn active(branches: &BTreeMap<String, BranchRecord>) -> impl Iterator<Item = &AlarmEvent> {
    branches
        .values()
        .flat_map(BranchRecord::active)
        .filter(|latest| !latest.is_withheld)
        .map(|latest| &latest.event)
}
