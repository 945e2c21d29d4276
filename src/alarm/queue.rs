//! One consumer's undelivered events. They go out in order, at least once, one at a time.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::alarm::{AlarmEvent, Delivery};
use crate::model::backoff;
use crate::model::policy::Context;
use crate::model::status::QueueStatus;
use crate::model::time::Moment;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
const REPEAT_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ConsumerKey(pub String);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Queue {
    #[serde(rename = "owed")]
    undelivered: VecDeque<AlarmEvent>,
    /// Re-sends of active alarms. They are not stored, since the next ones come in a minute.
    #[serde(skip)]
    repeats: VecDeque<AlarmEvent>,
    #[serde(skip)]
    repeat_at: Moment,
    #[serde(skip)]
    in_flight: Option<String>,
    #[serde(skip)]
    backoff: Option<Backoff>,
}

#[derive(Clone, Debug)]
struct Backoff {
    failures: u32,
    retry_at: Moment,
    error: String,
}

impl Queue {
    /// Past `capacity`, only each alarm's latest state is kept.
    pub fn push(&mut self, event: AlarmEvent, capacity: usize) {
        self.repeats.retain(|repeat| !repeat.is_about_same_alarm(&event));
        self.undelivered.push_back(event);
        if self.undelivered.len() > capacity {
            self.collapse();
        }
    }

    pub fn undelivered(&self) -> &VecDeque<AlarmEvent> {
        &self.undelivered
    }

    pub fn is_sending(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn is_repeating(&self) -> bool {
        !self.repeats.is_empty()
    }

    pub fn error(&self) -> Option<&str> {
        self.backoff.as_ref().map(|backoff| backoff.error.as_str())
    }

    /// A new connection: whatever failed may work now, and active alarms are re-sent.
    pub fn reconnect(&mut self) {
        (self.backoff, self.repeat_at) = (None, Moment::default());
    }

    pub fn reset_backoff(&mut self) {
        self.backoff = None;
    }

    /// Queues `active` again about once a minute, and says when it did.
    pub fn repeat<'a, A>(
        &mut self,
        cx: &mut Context<A>,
        active: impl Iterator<Item = &'a AlarmEvent>,
    ) -> bool {
        let mut active = active.peekable();
        if active.peek().is_none() || !cx.reached(self.repeat_at) {
            return false;
        }
        let undelivered: std::collections::HashSet<_> =
            self.undelivered.iter().map(|event| (&event.branch, event.alarm)).collect();
        let settled = active.filter(|event| !undelivered.contains(&(&event.branch, event.alarm)));
        self.repeats = settled.cloned().collect();
        self.repeat_at = cx.now + backoff::wait(REPEAT_EVERY, 0, REPEAT_EVERY, cx.rng);
        cx.wake_at(self.repeat_at);
        true
    }

    /// The event to send now, if one is due.
    pub fn next<A>(&mut self, cx: &mut Context<A>) -> Option<AlarmEvent> {
        let event =
            self.undelivered.front().or(self.repeats.front()).filter(|_| !self.is_sending())?;
        if self.backoff.as_ref().is_some_and(|backoff| !cx.reached(backoff.retry_at)) {
            return None;
        }
        self.in_flight = Some(event.id.clone());
        Some(event.clone())
    }

    /// Holds the queue back until an event that was sent outside it is answered.
    pub fn await_answer(&mut self, id: &str) {
        self.in_flight = Some(id.to_owned());
    }

    pub fn delivered<A>(&mut self, cx: &mut Context<A>, id: &str, outcome: Delivery) {
        if self.in_flight.take_if(|sent| sent == id).is_none() {
            return;
        }
        let error = match outcome {
            Delivery::Accepted => {
                self.undelivered.pop_front_if(|event| event.id == id);
                self.repeats.pop_front_if(|event| event.id == id);
                self.backoff = None;
                return;
            }
            Delivery::Refused(error) => {
                self.collapse();
                // It is still the latest state, so keep it, but behind the other alarms.
                if let Some(refused) = self.undelivered.pop_front_if(|event| event.id == id) {
                    self.undelivered.push_back(refused);
                }
                self.repeats.pop_front_if(|event| event.id == id);
                error
            }
            Delivery::Failed(error) => error,
        };
        let failures = self.backoff.as_ref().map_or(0, |backoff| backoff.failures);
        let retry_at = cx.now + backoff::wait(FIRST_RETRY, failures, LONGEST_RETRY, cx.rng);
        self.backoff = Some(Backoff { failures: failures.saturating_add(1), retry_at, error });
    }

    /// Replays a stored delivery. The alarm's earlier events go too, or they would follow it.
    pub fn remove_delivered(&mut self, id: &str) {
        let Some(at) = self.undelivered.iter().position(|event| event.id == id) else { return };
        let mut earlier: Vec<_> = self.undelivered.drain(..=at).collect();
        let Some(delivered) = earlier.pop() else { return };
        earlier.retain(|event| !event.is_about_same_alarm(&delivered));
        earlier.into_iter().rev().for_each(|event| self.undelivered.push_front(event));
    }

    pub fn status(&self, now: Moment, consumer: String) -> Option<QueueStatus> {
        let pending = !self.undelivered.is_empty() || !self.repeats.is_empty();
        let backoff = self.backoff.as_ref().filter(|_| pending);
        (!self.undelivered.is_empty() || backoff.is_some()).then(|| QueueStatus {
            consumer,
            undelivered: self.undelivered.len(),
            error: backoff.map(|backoff| backoff.error.clone()),
            retry_in_seconds: backoff.map(|backoff| now.seconds_until(backoff.retry_at)),
        })
    }

    fn collapse(&mut self) {
        let mut seen = std::collections::HashSet::new();
        let newest_first = std::mem::take(&mut self.undelivered).into_iter().rev();
        for event in newest_first.filter(|event| seen.insert((event.branch.clone(), event.alarm))) {
            self.undelivered.push_front(event);
        }
    }
}
