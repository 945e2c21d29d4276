//! How controllers that share a database come to one alarm table.
//!
//! Each changes its own table, with or without the database, and merges in the others' records. An
//! event stays in the queue of the controller that took it until some controller has delivered it.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use vsup_model::alarm::AlarmEvent;
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;

use super::alarm_table::AlarmTable;
use super::record::{BranchRecord, Latest};

/// What the database holds for a branch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SharedRecord {
    Kept(Box<BranchRecord>),
    Forgotten(WallTime),
}

/// The events of one consumer's queue that are known to be in the database, each by its [`key`].
#[derive(Default)]
pub struct Mirror(HashSet<u64>);

/// What brings a consumer's queue in the database up to date.
#[derive(Debug, Default)]
pub struct QueueChanges {
    pub added: Vec<AlarmEvent>,
    pub removed: Vec<u64>,
}

/// A branch chooses its ids, so they tell only its own events apart.
pub fn key(event: &AlarmEvent) -> u64 {
    fingerprint([&event.id, "\0", &event.branch].concat())
}

impl QueueChanges {
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

impl Mirror {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, key: u64) -> bool {
        self.0.contains(&key)
    }

    pub fn keys(&self) -> impl Iterator<Item = u64> {
        self.0.iter().copied()
    }

    pub fn stored(&mut self, changes: &QueueChanges) {
        self.0.extend(changes.added.iter().map(key));
        changes.removed.iter().for_each(|key| _ = self.0.remove(key));
    }
}

impl Latest {
    fn merged(&self, theirs: &Self, keeps_ties: bool) -> Self {
        let order = |it: &Self| (it.taken.max(it.since), it.event.id.clone());
        let is_own_later =
            match (self.event.overtakes(&theirs.event), theirs.event.overtakes(&self.event)) {
                (false, false) => (order(self), keeps_ties) > (order(theirs), false),
                (overtakes, _) => overtakes,
            };
        let (mut later, other) =
            if is_own_later { (self.clone(), theirs) } else { (theirs.clone(), self) };
        if later.event.id == other.event.id {
            later.since = later.since.min(other.since);
            later.is_withheld &= other.is_withheld;
            // If the times differ, two controllers took it, and each has queued it.
            later.is_contested |= other.is_contested || later.taken != other.taken;
        }
        let fits = other.event.id == later.event.id || other.since == later.since;
        let acks = later.ack.take().into_iter().chain(other.ack.clone().filter(|_| fits));
        Self { ack: acks.max_by_key(|it| (it.time, it.who.clone(), it.note.clone())), ..later }
    }
}

impl BranchRecord {
    /// What the branch said, what operators ordered and each alarm are merged apart, since they
    /// may change on different controllers at once.
    fn merged(&self, theirs: &Self, keeps_ties: bool) -> Self {
        let later = |time: fn(&Self) -> Option<WallTime>| {
            if (time(self), keeps_ties) > (time(theirs), false) { self } else { theirs }
        };
        let (heard, orders) = (later(|it| it.last_seen.max(it.replaced)), later(|it| it.ordered));
        let called = later(|record| Some(record.old_key_calls.changed));
        let mut alarms = theirs.alarms.clone();
        for (alarm, own) in &self.alarms {
            let merged =
                alarms.get(alarm).map_or_else(|| own.clone(), |it| own.merged(it, keeps_ties));
            alarms.insert(*alarm, merged);
        }
        Self {
            alarms,
            summons: orders.summons,
            dismissed: orders.dismissed.clone(),
            ordered: orders.ordered,
            old_key_calls: called.old_key_calls.clone(),
            accepted: theirs.accepted.clone(),
            repeated_since: theirs.repeated_since.clone(),
            ..heard.clone()
        }
    }
}

impl AlarmTable {
    pub fn merge(&mut self, name: &str, theirs: SharedRecord, is_enrolled: bool) {
        let is_unshared = self.changed.contains(name) || self.unshared.contains(name);
        let own = self.branches.get(name);
        let theirs = match theirs {
            SharedRecord::Kept(record) => *record,
            // It has been enrolled anew, and has called here since.
            SharedRecord::Forgotten(time)
                if is_enrolled && own.is_some_and(|it| it.last_seen > Some(time)) =>
            {
                return self.share(name);
            }
            SharedRecord::Forgotten(_) => {
                if let Some(mut record) = self.branches.remove(name) {
                    self.clear_raised_alone(name, &mut record);
                    self.merged.insert(name.to_owned());
                }
                self.unshared.remove(name);
                return;
            }
        };
        // It was renamed or revoked here, which the others have yet to hear.
        if own.is_none() && is_unshared && !is_enrolled {
            return;
        }
        let mut merged = own.map_or_else(|| theirs.clone(), |own| own.merged(&theirs, is_unshared));
        if merged != theirs {
            self.unshared.insert(name.to_owned());
        }
        (merged.accepted, merged.repeated_since) =
            own.map(|it| (it.accepted.clone(), it.repeated_since.clone())).unwrap_or_default();
        if own == Some(&merged) {
            return;
        }
        for (alarm, latest) in &merged.alarms {
            let Some(before) = own.and_then(|own| own.alarms.get(alarm)) else { continue };
            if before.event.state != latest.event.state {
                self.queues.values_mut().for_each(|queue| queue.cancel_repeat(&latest.event));
            }
            if (&before.event.id, before.since, before.is_contested)
                != (&latest.event.id, latest.since, latest.is_contested)
            {
                self.unchecked.insert((name.to_owned(), *alarm));
            }
        }
        self.branches.insert(name.to_owned(), merged);
        self.merged.insert(name.to_owned());
    }

    pub fn share(&mut self, name: &str) {
        self.unshared.insert(name.to_owned());
    }

    /// Whether the next [`Changes`](super::alarm_table::Changes) have any of the database's.
    pub fn has_merged(&self) -> bool {
        !self.merged.is_empty() || self.queues.values().any(|queue| queue.has_changes())
    }

    pub fn has_unshared(&self) -> bool {
        !self.unshared.is_empty() || !self.changed.is_empty()
    }

    /// If they are not stored after all, each must be given to [`AlarmTable::share`] again.
    pub fn take_unshared(&mut self, now: WallTime) -> Vec<(String, SharedRecord)> {
        let mut names = std::mem::take(&mut self.unshared);
        names.extend(self.changed.iter().cloned());
        let shared = |name: &String| match self.branches.get(name) {
            Some(record) => {
                SharedRecord::Kept(BranchRecord { accepted: Vec::new(), ..record.clone() }.into())
            }
            None => SharedRecord::Forgotten(now),
        };
        names.iter().map(|name| (name.clone(), shared(name))).collect()
    }

    /// Drops what has left the database's queue, which `listed` has in order, and adds what was
    /// `fetched` from it.
    pub fn follow_queue(
        &mut self,
        consumer: &ConsumerKey,
        mirror: &mut Mirror,
        listed: &[u64],
        fetched: Vec<AlarmEvent>,
    ) {
        let capacity = self.queue_capacity();
        let Some(queue) = self.queues.get_mut(consumer) else { return };
        let (is_listed, mut places): (HashSet<_>, _) = (listed.iter().collect(), HashMap::new());
        for (key, place) in
            queue.undelivered().iter().map(|(place, it)| (key(it), *place)).collect::<Vec<_>>()
        {
            if mirror.has(key) && !is_listed.contains(&key) {
                queue.remove(place);
            } else {
                places.insert(key, place);
            }
        }
        mirror.0.retain(|key| is_listed.contains(key));
        let mut fetched: HashMap<_, _> = fetched.into_iter().map(|it| (key(&it), it)).collect();
        mirror.0.extend(fetched.keys());
        let mut added = HashSet::new();
        for key in listed {
            match places.get(key).and_then(|place| Some((*place, queue.undelivered().get(place)?)))
            {
                // Its own events go behind the earlier ones about their alarm.
                Some((place, own))
                    if !added.is_empty() && added.contains(&(own.branch.clone(), own.alarm)) =>
                {
                    let own = own.clone();
                    queue.remove(place);
                    queue.push(own, capacity);
                }
                Some(_) => {}
                None => {
                    if let Some(event) = fetched.remove(key) {
                        added.insert((event.branch.clone(), event.alarm));
                        queue.push(event, capacity);
                    }
                }
            }
        }
    }

    pub fn reset_backoff(&mut self, consumer: &ConsumerKey) {
        self.queues.get_mut(consumer).into_iter().for_each(|it| it.reset_backoff());
    }

    pub fn queue_changes(&self, consumer: &ConsumerKey, mirror: &Mirror) -> QueueChanges {
        let events = self.queues.get(consumer).into_iter().flat_map(|it| it.undelivered().values());
        let (mut queued, mut added) = (HashSet::new(), Vec::new());
        for (key, event) in events.map(|it| (key(it), it)) {
            if queued.insert(key) && !mirror.has(key) {
                added.push(event.clone());
            }
        }
        QueueChanges { added, removed: mirror.0.difference(&queued).copied().collect() }
    }

    /// For a new connection. A standby that has taken over may lack events, which are not delivered
    /// for that.
    pub fn doubt(&self, consumer: &ConsumerKey, mirror: &mut Mirror) {
        mirror.0 = self.queue_changes(consumer, mirror).removed.into_iter().collect();
    }
}
