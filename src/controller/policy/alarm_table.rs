//! The latest state of each branch's alarms, and which consumers have yet to receive it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::alarm::queue::{ConsumerKey, Queue};
use crate::model::alarm::{Alarm, AlarmEvent, AlarmState, Cause, Delivery};
use crate::model::login::Server;
use crate::model::policy::Context;
use crate::model::time::{Moment, WallTime};

/// A branch sends in order, so a re-send is never further behind than this.
const REMEMBERED_IDS: usize = 8;
/// Shorter than the time between two re-sends of an active alarm.
const RERAISE_AFTER: Duration = Duration::from_secs(45);
const SPARE_CAPACITY: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AlarmTable {
    branches: BTreeMap<String, Record>,
    queues: BTreeMap<ConsumerKey, Queue>,
    /// The branches whose records belong in `changes`.
    #[serde(skip)]
    changed: BTreeSet<String>,
    #[serde(skip)]
    changes: Changes,
}

/// What brings an earlier state of the table up to date.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    /// `None` for a branch that is forgotten.
    records: BTreeMap<String, Option<Record>>,
    /// The events that were queued for every consumer.
    published: Vec<AlarmEvent>,
    /// The ids that each consumer has accepted.
    delivered: Vec<(ConsumerKey, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    alarms: BTreeMap<Alarm, Latest>,
    seen: VecDeque<String>,
    pub last_drill: Option<WallTime>,
    /// As last reported. A re-sent event may bring a new host key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub login: Option<Server>,
    /// For each cleared alarm, since when the branch has been re-sending its old raise.
    #[serde(skip)]
    repeated_since: BTreeMap<Alarm, Moment>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latest {
    pub event: AlarmEvent,
    /// When the alarm took this state, by the controller's clock.
    pub since: WallTime,
}

/// What an incoming event changes.
#[derive(Debug)]
pub enum Update {
    None,
    /// To be stored, but no news for consumers.
    Record,
    Alarm(Box<AlarmEvent>),
}

impl Record {
    pub fn active(&self) -> impl Iterator<Item = &Latest> {
        self.alarms.values().filter(|latest| latest.event.state == AlarmState::Raised)
    }

    pub fn newest(&self) -> Option<&AlarmEvent> {
        self.alarms.values().max_by_key(|latest| latest.since).map(|latest| &latest.event)
    }
}

impl AlarmTable {
    /// A new consumer gets the active alarms. A removed one loses its queue.
    pub fn set_consumers(&mut self, keys: &[ConsumerKey]) {
        self.queues.retain(|key, _| keys.contains(key));
        for key in keys {
            self.queues.entry(key.clone()).or_insert_with(|| {
                let mut queue = Queue::default();
                active(&self.branches).for_each(|event| queue.push(event.clone(), usize::MAX));
                queue
            });
        }
    }

    pub fn branches(&self) -> &BTreeMap<String, Record> {
        &self.branches
    }

    pub fn take(&mut self, cx: &mut Context, mut event: AlarmEvent) -> Update {
        let record = self.branches.entry(event.branch.clone()).or_default();
        let latest = record.alarms.get(&event.alarm);
        // A branch whose disk failed may count from a lower number again, but at a later time.
        let overtaken = latest.is_some_and(|Latest { event: later, .. }| {
            later.epoch == event.epoch && later.seq > event.seq && later.time >= event.time
        });
        let is_latest = latest.is_some_and(|latest| latest.event.id == event.id);
        let stale = overtaken || is_latest || record.seen.contains(&event.id);
        let state = latest.map_or(AlarmState::Cleared, |latest| latest.event.state);
        // An operator's clear carries the number of the raise that it overrules.
        let overruled = latest.is_some_and(|Latest { event: clear, .. }| {
            clear.state == AlarmState::Cleared
                && (&clear.epoch, clear.seq) == (&event.epoch, event.seq)
        });
        // Of old events, only the re-sent raise of an active alarm tells of the present login.
        let is_current = !stale || (!overtaken && event.state == AlarmState::Raised);
        let has_new_login = is_current && record.login != event.login;
        if has_new_login {
            record.login.clone_from(&event.login);
            record.alarms.values_mut().for_each(|it| it.event.login.clone_from(&event.login));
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
            record.repeated_since.extend(contradicts.then_some((event.alarm, first)));
            return if has_new_login { Update::Record } else { Update::None };
        }
        if record.seen.len() == REMEMBERED_IDS {
            record.seen.pop_front();
        }
        record.seen.push_back(event.id.clone());
        self.changed.insert(event.branch.clone());
        if event.drill {
            record.last_drill = Some(cx.wall);
            if event.state == state {
                return Update::Record;
            }
        }
        // Consumers have seen this id and would ignore the event, so it gets a new one.
        if overruled || still_raised {
            event.id = cx.new_event_id();
        }
        self.publish(event.clone(), cx.wall);
        Update::Alarm(Box::new(event))
    }

    /// Clears alarms at an operator's order. One that the branch still sends comes back.
    pub fn clear(
        &mut self,
        cx: &mut Context,
        branch: &str,
        only: Option<Alarm>,
        why: &str,
    ) -> Vec<AlarmEvent> {
        let Some(record) = self.branches.get_mut(branch) else { return Vec::new() };
        let raised = record.active().map(|latest| latest.event.clone());
        let raised: Vec<_> =
            raised.filter(|event| only.is_none_or(|it| it == event.alarm)).collect();
        record.seen.retain(|_| raised.is_empty());
        let clear = |raise: AlarmEvent| AlarmEvent {
            id: cx.new_event_id(),
            state: AlarmState::Cleared,
            time: cx.wall,
            text: format!("The alarm of branch {branch} was cleared: {why}"),
            cause: Cause::because(why),
            ..raise
        };
        let clears: Vec<_> = raised.into_iter().map(clear).collect();
        clears.iter().for_each(|event| self.publish(event.clone(), cx.wall));
        clears
    }

    pub fn forget(&mut self, branch: &str) {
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
        let (before, accepted) = (queue.undelivered().len(), outcome == Delivery::Accepted);
        queue.delivered(cx, id, outcome);
        let settled = accepted && queue.undelivered().len() < before;
        self.changes.delivered.extend(settled.then(|| (key.clone(), id.to_owned())));
        settled
    }

    /// All since this was last called.
    pub fn take_changes(&mut self) -> Changes {
        let with_record = |name: String| (name.clone(), self.branches.get(&name).cloned());
        let records = std::mem::take(&mut self.changed).into_iter().map(with_record).collect();
        Changes { records, ..std::mem::take(&mut self.changes) }
    }

    pub fn apply(&mut self, changes: Changes) {
        for (name, record) in changes.records {
            match record {
                Some(record) => self.branches.insert(name, record),
                None => self.branches.remove(&name),
            };
        }
        changes.published.iter().for_each(|event| self.enqueue(event));
        for (key, id) in changes.delivered {
            self.queues.entry(key).and_modify(|queue| queue.remove_delivered(&id));
        }
    }

    pub fn resend(&mut self, key: &ConsumerKey, missed: Vec<AlarmEvent>) {
        if let Some(queue) = self.queues.get_mut(key) {
            missed.into_iter().for_each(|event| queue.push(event, usize::MAX));
            queue.reconnect();
        }
    }

    pub fn undelivered(&self, key: &ConsumerKey) -> usize {
        self.queues.get(key).map_or(0, |queue| queue.undelivered().len())
    }

    /// The event that is due for this consumer. With `needs_resends`, active alarms repeat.
    pub fn next_for(
        &mut self,
        cx: &mut Context,
        key: &ConsumerKey,
        needs_resends: bool,
    ) -> Option<AlarmEvent> {
        let queue = self.queues.get_mut(key)?;
        if needs_resends && !queue.is_repeating() {
            queue.repeat(cx, active(&self.branches));
        }
        queue.next(cx)
    }

    fn enqueue(&mut self, event: &AlarmEvent) {
        // Well above the size of a collapsed queue, so that collapses are rare.
        let capacity = 4 * self.branches.len() + SPARE_CAPACITY;
        self.queues.values_mut().for_each(|queue| queue.push(event.clone(), capacity));
    }

    fn publish(&mut self, event: AlarmEvent, now: WallTime) {
        self.enqueue(&event);
        self.changes.published.push(event.clone());
        self.changed.insert(event.branch.clone());

        let alarms = &mut self.branches.entry(event.branch.clone()).or_default().alarms;
        let unchanged = alarms.get(&event.alarm).filter(|latest| latest.event.state == event.state);
        let since = unchanged.map_or(now, |latest| latest.since);
        alarms.insert(event.alarm, Latest { event, since });
    }
}

fn active(branches: &BTreeMap<String, Record>) -> impl Iterator<Item = &AlarmEvent> {
    branches.values().flat_map(Record::active).map(|latest| &latest.event)
}
