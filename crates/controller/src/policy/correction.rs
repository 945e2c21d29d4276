//! Leaves each consumer of a fleet with the latest state of every alarm.
//!
//! After a fault, a controller may send an alarm's earlier state when the latest has already gone out.
//! The same controller then queues a correction: the latest state, under an id that nobody has sent.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Cause, Delivery};
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;

use super::alarm_table::AlarmTable;
use super::record::{BranchRecord, Latest};
use super::sharing::{Mirror, key};

/// Each with its branch's name.
pub type BranchAlarms = BTreeSet<(String, Alarm)>;

/// When a consumer last accepted this state of an alarm from this controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    consumer: ConsumerKey,
    alarm: Alarm,
    state: AlarmState,
    time: WallTime,
    had_lock: bool,
}

impl Accepted {
    /// Whether it was another state, and the latest had been taken by then.
    fn is_outdated_by(&self, latest: &Latest) -> bool {
        self.alarm == latest.event.alarm
            && self.state != latest.event.state
            && self.time >= latest.since
    }
}

/// What the ids of all corrections with this event begin with.
fn correction_prefix(event: &AlarmEvent) -> String {
    format!("{:016x}", key(event))
}

fn correction(event: &AlarmEvent, occasion: WallTime) -> AlarmEvent {
    AlarmEvent { id: format!("{}{:016x}", correction_prefix(event), occasion.0), ..event.clone() }
}

/// For a name that has no record any more.
fn final_clear(event: &AlarmEvent, name: &str, occasion: WallTime) -> AlarmEvent {
    let why = "it was renamed or revoked";
    let clear = AlarmEvent {
        branch: name.to_owned(),
        state: AlarmState::Cleared,
        time: occasion,
        text: format!("The alarm of branch {name} was cleared: {why}"),
        cause: Cause::because(why),
        ..event.clone()
    };
    correction(&clear, occasion)
}

impl AlarmTable {
    /// In a fleet, this takes the place of [`AlarmTable::delivered`] for an event that was accepted.
    pub fn accepted(
        &mut self,
        cx: &mut Context,
        consumer: &ConsumerKey,
        event: &AlarmEvent,
        had_lock: bool,
    ) -> bool {
        let was_dequeued = self.delivered(cx, consumer, &event.id, Delivery::Accepted);
        let (name, alarm, state) = (&event.branch, event.alarm, event.state);
        let Some(record) = self.branches.get_mut(name) else {
            if let (AlarmState::Raised, true, Some(queue)) =
                (state, was_dequeued, self.queues.get_mut(consumer))
                && !queue.undelivered().values().any(|it| it.is_about_same_alarm(event))
            {
                queue.push(final_clear(event, name, cx.wall), usize::MAX);
            }
            return was_dequeued;
        };
        let Some(latest) = record.alarms.get(&alarm) else { return was_dequeued };
        // Another controller's clock may be ahead.
        let (time, is_outdated) = (cx.wall.max(latest.since), latest.event.state != state);
        record.accepted.retain(|it| (&it.consumer, it.alarm, it.state) != (consumer, alarm, state));
        record.accepted.push(Accepted { consumer: consumer.clone(), alarm, state, time, had_lock });
        self.merged.insert(name.clone());
        let about = (name.clone(), alarm);
        let is_contested = !had_lock && (was_dequeued || is_outdated) && self.contest(&about);
        // The event of a record that has just been merged may still be on its way.
        if (is_contested || is_outdated) && !self.unchecked.contains(&about) {
            self.correct(&[about].into(), |it| is_contested || it == consumer);
        }
        was_dequeued
    }

    /// For the return to the database. What is queued may have arrived though its delivery failed, and
    /// what only a mirror has was sent with no word to the others.
    pub fn contest_unsettled<'a>(&mut self, mirrors: impl Iterator<Item = &'a Mirror>) {
        let queued = self.queues.values().flat_map(|it| it.undelivered().values()).map(key);
        let keys: HashSet<_> = mirrors.flat_map(Mirror::keys).chain(queued).collect();
        let latest = self.branches.values().flat_map(|it| it.alarms.values()).map(|it| &it.event);
        let unsettled =
            latest.filter(|it| keys.contains(&key(it))).map(|it| (it.branch.clone(), it.alarm));
        for about in unsettled.collect::<Vec<_>>() {
            if self.contest(&about) {
                self.unchecked.insert(about);
            }
        }
    }

    /// Follows a merge, once the queues have the events that came with the records.
    pub fn correct_merged(&mut self) {
        let unchecked = std::mem::take(&mut self.unchecked);
        self.correct(&unchecked, |_| true);
    }

    /// For a record that is losing its name. Another controller has cleared its alarms under that
    /// name, perhaps before this one raised them alone.
    pub(super) fn clear_raised_alone(&mut self, name: &str, record: &mut BranchRecord) {
        let mut seen = BTreeSet::new();
        for it in std::mem::take(&mut record.accepted).iter().rev() {
            if seen.insert((it.consumer.clone(), it.alarm))
                && it.state == AlarmState::Raised
                && !it.had_lock
                && let Some(latest) = record.alarms.get(&it.alarm)
                && let Some(queue) = self.queues.get_mut(&it.consumer)
            {
                queue.push(final_clear(&latest.event, name, it.time), usize::MAX);
            }
        }
    }

    /// Says whether that is new.
    fn contest(&mut self, (name, alarm): &(String, Alarm)) -> bool {
        let latest = self.branches.get_mut(name).and_then(|it| it.alarms.get_mut(alarm));
        let Some(latest) = latest.filter(|it| !it.is_contested) else { return false };
        latest.is_contested = true;
        self.merged.insert(name.clone());
        self.share(name);
        true
    }

    fn correct(&mut self, alarms: &BranchAlarms, is_chosen: impl Fn(&ConsumerKey) -> bool) {
        let capacity = self.queue_capacity();
        for (consumer, queue) in self.queues.iter_mut().filter(|(key, _)| is_chosen(key)) {
            let outdated = alarms.iter().filter_map(|(name, alarm)| {
                let record = self.branches.get(name)?;
                let latest = record.alarms.get(alarm)?;
                let is_outdated =
                    |it: &&Accepted| it.consumer == *consumer && it.is_outdated_by(latest);
                let accepted = record.accepted.iter().find(is_outdated)?;
                let is_told = !latest.is_withheld || latest.event.state == AlarmState::Cleared;
                is_told.then_some(((name, *alarm), (latest, accepted)))
            });
            let (mut due, mut replaced): (BTreeMap<_, _>, _) = (outdated.collect(), Vec::new());
            if due.is_empty() {
                continue;
            }
            for (place, event) in queue.undelivered() {
                let about = (&event.branch, event.alarm);
                match due.get(&about) {
                    // A backlog that goes out in order needs no correction.
                    Some((latest, _)) if event.id == latest.event.id && !latest.is_contested => {
                        _ = due.remove(&about)
                    }
                    Some((latest, _))
                        if event.id.starts_with(&correction_prefix(&latest.event)) =>
                    {
                        replaced.push(*place)
                    }
                    _ => {}
                }
            }
            let due: Vec<_> = due
                .into_iter()
                .map(|((name, _), (latest, it))| {
                    (name.clone(), correction(&latest.event, it.time), it.clone())
                })
                .collect();
            replaced.into_iter().for_each(|place| queue.remove(place));
            for (name, correction, accepted) in due {
                queue.push(correction, capacity);
                self.branches
                    .entry(name.clone())
                    .and_modify(|it| it.accepted.retain(|it| *it != accepted));
                self.merged.insert(name);
            }
        }
    }
}
