//! Leaves each consumer of a fleet with the latest state of every alarm.
//!
//! After a fault, a controller may send an alarm's earlier state when the latest has already gone out.
//! The same controller then queues a correction: the latest state, under an id that nobody has sent.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::alarm_table::AlarmTable;
use super::sharing::{Mirror, key};
use crate::alarm::queue::ConsumerKey;
use crate::model::alarm::{Alarm, AlarmEvent, AlarmState};
use crate::model::time::WallTime;

/// When a consumer last accepted this state of an alarm from this controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accepted {
    consumer: ConsumerKey,
    alarm: Alarm,
    state: AlarmState,
    time: WallTime,
}

impl AlarmTable {
    /// Follows [`AlarmTable::delivered`]. `is_contested` if it has left the queue without the consumer's lock.
    pub fn note_accepted(
        &mut self,
        time: WallTime,
        consumer: &ConsumerKey,
        event: &AlarmEvent,
        is_contested: bool,
    ) {
        let AlarmEvent { branch, alarm, state, .. } = event;
        let Some(record) = self.branches.get_mut(branch) else { return };
        record
            .accepted
            .retain(|it| (&it.consumer, it.alarm, it.state) != (consumer, *alarm, *state));
        record.accepted.push(Accepted {
            consumer: consumer.clone(),
            alarm: *alarm,
            state: *state,
            time,
        });
        self.merged.insert(branch.clone());
        if record.alarms.get(alarm).is_some_and(|latest| latest.event.state != *state) {
            self.correct(branch, *alarm, |it| it == consumer);
        } else if is_contested {
            self.contest(event);
        }
    }

    fn contest(&mut self, event: &AlarmEvent) {
        let latest =
            self.branches.get_mut(&event.branch).and_then(|it| it.alarms.get_mut(&event.alarm));
        if let Some(latest) = latest.filter(|it| it.event.id == event.id && !it.is_contested) {
            latest.is_contested = true;
            self.merged.insert(event.branch.clone());
            self.share(&event.branch);
            self.correct(&event.branch, event.alarm, |_| true);
        }
    }

    /// For the return to the database. What is queued may have arrived though its delivery failed, and
    /// what only a mirror has was sent with no word to the others.
    pub fn contest_unsettled<'a>(&mut self, mirrors: impl Iterator<Item = &'a Mirror>) {
        let queued = self.queues.values().flat_map(|it| it.undelivered().values()).map(key);
        let keys: HashSet<_> = mirrors.flat_map(Mirror::keys).chain(queued).collect();
        let latest = self.branches.values().flat_map(|it| it.alarms.values()).map(|it| &it.event);
        for event in latest.filter(|it| keys.contains(&key(it))).cloned().collect::<Vec<_>>() {
            self.contest(&event);
        }
    }

    /// Follows a merge, once the queues have the events that came with the records.
    pub fn correct_merged(&mut self) {
        for (branch, alarm) in std::mem::take(&mut self.unchecked) {
            self.correct(&branch, alarm, |_| true);
        }
    }

    fn correct(&mut self, branch: &str, alarm: Alarm, is_chosen: impl Fn(&ConsumerKey) -> bool) {
        let capacity = self.queue_capacity();
        let Some(record) = self.branches.get_mut(branch) else { return };
        let Some(latest) = record.alarms.get(&alarm).filter(|it| !it.is_withheld) else { return };
        record.accepted.retain(|it| {
            let was_outdated =
                it.alarm == alarm && it.state != latest.event.state && it.time >= latest.since;
            let queue = self.queues.get_mut(&it.consumer);
            let Some(queue) = queue.filter(|_| was_outdated && is_chosen(&it.consumer)) else {
                return true;
            };
            // A backlog that goes out in order needs no correction.
            let mut queued = queue.undelivered().values().rev();
            if !latest.is_contested
                && queued
                    .any(|it| it.id == latest.event.id && it.is_about_same_alarm(&latest.event))
            {
                return true;
            }
            let prefix = format!("{:016x}", key(&latest.event));
            let earlier = queue.undelivered().iter().find(|(_, it)| it.id.starts_with(&prefix));
            earlier.map(|(place, _)| *place).into_iter().for_each(|place| queue.remove(place));
            let id = format!("{prefix}{:016x}", it.time.0);
            queue.push(AlarmEvent { id, ..latest.event.clone() }, capacity);
            self.merged.insert(branch.to_owned());
            false
        });
    }
}
