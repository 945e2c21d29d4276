//! The queue of alarm events that one consumer (a receiver of alarms) has yet to get. Events are
//! sent one at a time, and each is sent at least once.
//!
//! The events of one branch go in order. In a controller's queues, the branches take turns. An
//! event that the consumer refuses waits for a retry without blocking the rest, until a later event
//! about the same alarm replaces it.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::status::QueueStatus;
use vsup_model::time::Moment;

use crate::backoff;
use crate::context::Context;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// The longest delivery pause that an alarm consumer may request. The cap stops one wrong HTTP
/// header from delaying an alarm for a day.
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);
const REPEAT_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConsumerKey(pub String);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Listed", into = "Listed")]
pub struct Queue {
    /// The events to deliver, keyed by their place in the order.
    undelivered: BTreeMap<u64, AlarmEvent>,
    /// Periodic re-sends of active alarms. Re-sends are not written to disk, because new ones are
    /// queued every minute.
    repeats: VecDeque<AlarmEvent>,
    repeat_at: Moment,
    /// The id of the event being sent, and its key in `undelivered` (`None` for a re-send).
    in_flight: Option<(String, Option<u64>)>,
    backoff: Option<Backoff>,
    refused: BTreeMap<u64, Backoff>,
    turn: Turn,
    /// The events that have left the queue since the last [`Queue::take_removed`], so that the
    /// caller can delete them from its database. `None` unless the queue was made with
    /// [`Queue::tracked`].
    removed: Option<Vec<AlarmEvent>>,
}

/// One pass over the queue, in which each branch may send one event.
#[derive(Clone, Debug, Default)]
struct Turn {
    served_branches: HashSet<String>,
    /// The queue position of the last event that the consumer answered. The search for the next
    /// event to send starts here.
    place: u64,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    owed: Vec<AlarmEvent>,
}

#[derive(Clone, Debug)]
struct Backoff {
    failures: u32,
    retry_at: Moment,
    error: String,
    was_asked_for: bool,
}

impl Queue {
    /// Makes a queue that notes which events leave it, so that they can be removed from a database.
    pub fn tracked() -> Self {
        Self { removed: Some(Vec::new()), ..Self::default() }
    }

    pub fn take_removed(&mut self) -> Vec<AlarmEvent> {
        self.removed.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Appends `event`. If the queue grows past `capacity`, only each alarm's latest event is kept.
    pub fn push(&mut self, event: AlarmEvent, capacity: usize) {
        self.cancel_repeat(&event);
        let is_replaced = |place: &u64| {
            self.undelivered.get(place).is_some_and(|refused| refused.is_about_same_alarm(&event))
        };
        let replaced = self.refused.keys().copied().find(is_replaced);
        let after_last = self.undelivered.last_key_value().map_or(0, |(last, _)| last + 1);
        let place = after_last.max(self.turn.place);
        self.undelivered.insert(place, event);
        if let Some(replaced) = replaced {
            self.remove(replaced);
        }
        if self.undelivered.len() > capacity {
            self.collapse(|_| true);
        }
    }

    /// Drops the pending re-send of `event`'s alarm, because `event` supersedes it.
    fn cancel_repeat(&mut self, event: &AlarmEvent) {
        self.repeats.retain(|repeat| !repeat.is_about_same_alarm(event));
    }

    /// Keeps only each alarm's latest event, among the events that `is_chosen` picks.
    pub fn collapse(&mut self, is_chosen: impl Fn(&AlarmEvent) -> bool) {
        let mut seen = HashSet::new();
        let chosen = self.undelivered.iter().rev().filter(|(_, event)| is_chosen(event));
        let outdated = chosen.filter(|(_, event)| !seen.insert((&event.branch, event.alarm)));
        let outdated: Vec<u64> = outdated.map(|(place, _)| *place).collect();
        for place in outdated {
            self.remove(place);
        }
    }

    /// Drops each refused event that a later event of its alarm follows, under any branch name.
    /// This is for a consumer that gets all of the queue's events under one name.
    pub fn drop_refused_under_other_names(&mut self) {
        let is_replaced = |place: &u64| {
            let mut alarms = self.undelivered.range(place..).map(|(_, event)| event.alarm);
            alarms.next().is_some_and(|refused| alarms.any(|later| later == refused))
        };
        for place in Vec::from_iter(self.refused.keys().copied().filter(is_replaced)) {
            self.remove(place);
        }
    }

    pub fn undelivered(&self) -> &BTreeMap<u64, AlarmEvent> {
        &self.undelivered
    }

    pub fn is_sending(&self) -> bool {
        self.in_flight.is_some()
    }

    /// Whether the last delivery failed, which may be the fault of the path to the consumer. A
    /// refusal of one event or a request to wait does not count, since the consumer did answer.
    pub fn is_failing(&self) -> bool {
        self.backoff.as_ref().is_some_and(|backoff| !backoff.was_asked_for)
    }

    /// Whether it is time for [`Queue::repeat`] to queue the periodic re-sends of the active
    /// alarms, and no earlier re-send is still waiting.
    pub fn is_repeat_due<A>(&self, cx: &mut Context<A>) -> bool {
        self.repeats.is_empty() && cx.reached(self.repeat_at)
    }

    pub fn error(&self) -> Option<&str> {
        self.first_backoff().map(|backoff| backoff.error.as_str())
    }

    /// Resets the backoff and makes the re-send of active alarms due. Call this for a new
    /// connection, over which failed deliveries may succeed.
    pub fn reconnect(&mut self) {
        self.reset_backoff();
        self.repeat_at = Moment::default();
    }

    pub fn reset_backoff(&mut self) {
        self.backoff = None;
        self.refused.clear();
    }

    /// Queues re-sends of the `active` alarms, if about a minute has passed since the last time.
    /// Returns whether this call started a new batch of re-sends.
    pub fn repeat<'a, A>(
        &mut self,
        cx: &mut Context<A>,
        active: impl Iterator<Item = &'a AlarmEvent>,
    ) -> bool {
        let mut active = active.peekable();
        if active.peek().is_none() || !cx.reached(self.repeat_at) {
            return false;
        }
        let undelivered: HashSet<_> =
            self.undelivered.values().map(|event| (&event.branch, event.alarm)).collect();
        let settled = active.filter(|event| !undelivered.contains(&(&event.branch, event.alarm)));
        self.repeats = settled.cloned().collect();
        self.repeat_at = cx.now + backoff::wait(REPEAT_EVERY, 0, REPEAT_EVERY, cx.rng);
        cx.wake_at(self.repeat_at);
        true
    }

    /// The event to send now, if one is due.
    pub fn next<A>(&mut self, cx: &mut Context<A>) -> Option<AlarmEvent> {
        let is_empty = self.undelivered.is_empty() && self.repeats.is_empty();
        if is_empty
            || self.is_sending()
            || self.backoff.as_ref().is_some_and(|backoff| !cx.reached(backoff.retry_at))
        {
            return None;
        }
        let mut place = self.next_in_turn(cx);
        if place.is_none() {
            self.turn = Turn::default();
            place = self.next_in_turn(cx);
        }
        let event =
            place.and_then(|place| self.undelivered.get(&place)).or(self.repeats.front())?;
        self.in_flight = Some((event.id.clone(), place));
        Some(event.clone())
    }

    /// Pauses the queue until the consumer answers event `id`, which the caller has sent directly
    /// instead of through the queue.
    pub fn await_answer(&mut self, id: &str) {
        self.in_flight = Some((id.to_owned(), None));
    }

    pub fn delivered<A>(&mut self, cx: &mut Context<A>, id: &str, outcome: Delivery) {
        let Some((_, place)) = self.in_flight.take_if(|(sent, _)| sent == id) else { return };
        let mut back_off = |before: Option<Backoff>, error| {
            let failures = before.map_or(0, |backoff| backoff.failures);
            let retry_at = cx.now + backoff::wait(FIRST_RETRY, failures, LONGEST_RETRY, cx.rng);
            Backoff { failures: failures.saturating_add(1), retry_at, error, was_asked_for: false }
        };
        let refusal = match outcome {
            Delivery::Failed(error) => {
                self.backoff = Some(back_off(self.backoff.take(), error));
                return;
            }
            Delivery::Deferred(error, pause) => {
                let backoff = back_off(self.backoff.take(), error);
                let retry_at = backoff.retry_at.max(cx.now + pause.min(LONGEST_PAUSE));
                self.backoff = Some(Backoff { retry_at, was_asked_for: true, ..backoff });
                return;
            }
            Delivery::Refused(error) => Some(error),
            Delivery::Accepted => None,
        };
        self.backoff = None;
        self.repeats.pop_front_if(|event| event.id == id);
        let sent = place.and_then(|place| self.undelivered.get_key_value(&place));
        let Some((&place, event)) = sent.filter(|(_, event)| event.id == id) else { return };
        // Note that this branch has had its turn, but only in a controller's queue, where `removed`
        // is set and the branches take turns. A branch's own queue takes no turns, so its events
        // stay in order even if the branch is renamed.
        if self.removed.is_some() {
            self.turn.served_branches.insert(event.branch.clone());
            self.turn.place = place;
        }
        let mut later = self.undelivered.range(place + 1..);
        if let Some(error) = refusal
            && !later.any(|(_, newer)| newer.is_about_same_alarm(event))
        {
            let backoff = back_off(self.refused.remove(&place), error);
            self.refused.insert(place, backoff);
        } else {
            self.remove(place);
        }
    }

    pub fn status(&self, now: Moment, consumer: String) -> Option<QueueStatus> {
        let pending = !self.undelivered.is_empty() || !self.repeats.is_empty();
        let backoff = if pending { self.first_backoff() } else { None };
        if self.undelivered.is_empty() && backoff.is_none() {
            return None;
        }
        Some(QueueStatus {
            consumer,
            undelivered: self.undelivered.len(),
            error: backoff.map(|backoff| backoff.error.clone()),
            retry_in_seconds: backoff.map(|backoff| now.seconds_until(backoff.retry_at)),
        })
    }

    /// The retry state to show in the status: that of the whole queue if deliveries are failing, or
    /// else that of the first event that the consumer refused.
    fn first_backoff(&self) -> Option<&Backoff> {
        self.backoff.iter().chain(self.refused.values()).next()
    }

    fn next_in_turn<A>(&self, cx: &mut Context<A>) -> Option<u64> {
        let waiting = self
            .undelivered
            .range(self.turn.place..)
            .filter(|(_, event)| !self.turn.served_branches.contains(&event.branch));
        let is_due = |place: &u64| {
            self.refused.get(place).is_none_or(|backoff| cx.reached(backoff.retry_at))
        };
        waiting.map(|(place, _)| *place).find(is_due)
    }

    fn remove(&mut self, place: u64) {
        let event = self.undelivered.remove(&place);
        self.refused.remove(&place);
        if let Some(removed) = &mut self.removed {
            removed.extend(event);
        }
    }
}

impl From<Listed> for Queue {
    fn from(listed: Listed) -> Self {
        Self { undelivered: (0..).zip(listed.owed).collect(), ..Self::default() }
    }
}

impl From<Queue> for Listed {
    fn from(queue: Queue) -> Self {
        Self { owed: queue.undelivered.into_values().collect() }
    }
}
