//! Sends the queued alarm events to one consumer, such as a webhook. In a fleet, only the
//! controller that holds the consumer's lock sends them. A controller that cannot reach the
//! database sends its own events without the lock.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_policy::alarm_queue::{ConsumerKey, Queue};
use vsup_rescue::alarm::Notifier;

use crate::link::{Link, Standing};
use crate::roster::Roster;
use crate::store::arrivals::Content;
use crate::store::deliveries::{Fate, Receipt, SPARE_CAPACITY};
use crate::store::{branches, deliveries, fleet};
use crate::{blocking, decide};

/// How long deliveries to a consumer may keep failing before this controller releases the consumer,
/// so that another controller of the fleet can try to reach it. That one has to read the whole
/// queue, so the time is as much longer for each thousand events.
const FAILING_LIMIT: Duration = Duration::from_secs(15);

pub struct Courier {
    link: Link,
    roster: Rc<Roster>,
    consumer: ConsumerKey,
    label: String,
    /// Whether the consumer needs each active alarm again once a minute.
    needs_resends: bool,
    /// The events waiting for this consumer, copied from the `deliveries` table, with the state of
    /// their retries.
    queue: RefCell<Queue>,
    resent: Notify,
}

/// How far a courier has read the store.
#[derive(Clone, Copy, Default)]
struct Place {
    last_id: i64,
    revision: i64,
    /// The queue's capacity when it was last worked out, which takes a count of the fleet.
    capacity: usize,
}

pub fn start_all(link: &Link, roster: &Rc<Roster>) {
    for consumer in link.store.config.alarms.iter().cloned() {
        let key = ConsumerKey(consumer.key());
        let courier = Courier::new(link, roster, key, &consumer.label, consumer.needs_resends());
        let notifier = Notifier::new(consumer);
        let config = link.store.config.clone();
        tokio::task::spawn_local(async move {
            let deliver = async |event: &AlarmEvent| {
                let command = || config.login_command(&event.branch, event.via.is_some());
                let ssh = event.management_ip.and_then(|_| command());
                notifier.deliver(&AlarmEvent { ssh, ..event.clone() }).await
            };
            courier.run(deliver).await
        });
    }
}

impl Courier {
    pub fn new(
        link: &Link,
        roster: &Rc<Roster>,
        consumer: ConsumerKey,
        label: &str,
        needs_resends: bool,
    ) -> Self {
        Self {
            link: link.clone(),
            roster: roster.clone(),
            consumer,
            label: label.into(),
            needs_resends,
            queue: Queue::tracked().into(),
            resent: Notify::new(),
        }
    }

    /// Queues the `missed` events, and has them and the active alarms sent at once. A hub calls
    /// this when it has reconnected to its main controller.
    pub fn resend(&self, missed: Vec<AlarmEvent>) {
        let mut queue = self.queue.borrow_mut();
        for event in missed {
            queue.push(event, usize::MAX);
        }
        queue.reconnect();
        self.resent.notify_one();
    }

    pub async fn run(&self, deliver: impl AsyncFn(&AlarmEvent) -> Delivery) {
        let mut standing = self.link.standing.subscribe();
        let mut is_failing = false;
        loop {
            let _ = standing.wait_for(|standing| standing.delivers_to(&self.consumer)).await;
            // Store the pending delivery receipts before reading the queue. Otherwise events that
            // were already delivered would be read as undelivered, and sent again.
            let _ = self.link.flush().await;
            let term = standing.borrow().clone();
            if let Err(error) = self.serve(&term, &deliver, &mut is_failing).await {
                self.link.report(&error);
                sleep(Duration::from_millis(500)).await;
            }
            self.queue.replace(Queue::tracked());
        }
    }

    /// Delivers events to the consumer until the controller switches between the database and its
    /// local copy, or is no longer the one that delivers to this consumer. `term` is the
    /// controller's data source and duties when this call began.
    async fn serve(
        &self,
        term: &Standing,
        deliver: &impl AsyncFn(&AlarmEvent) -> Delivery,
        is_failing: &mut bool,
    ) -> Result<()> {
        let mut standing = self.link.standing.subscribe();
        let has_ended =
            |now: &Standing| now.epoch != term.epoch || !now.delivers_to(&self.consumer);
        let mut changes = self.link.changes.subscribe();
        changes.mark_changed();
        let mut place = Place::default();
        let mut worked_at = Instant::now();
        while !has_ended(&standing.borrow_and_update()) {
            let (repeats, _, until_repeat) =
                decide::<(), _>(|cx| self.needs_resends && self.queue.borrow().is_repeat_due(cx));
            if changes.has_changed()? || repeats {
                changes.mark_unchanged();
                tokio::select! {
                    read = self.read(term, &mut place, repeats) => read?,
                    _ = standing.wait_for(has_ended) => break,
                }
            }
            let (next, _, until_retry) = decide::<(), _>(|cx| self.queue.borrow_mut().next(cx));
            let Some(event) = next else {
                let has_repeated =
                    repeats && !decide::<(), _>(|cx| self.queue.borrow().is_repeat_due(cx)).0;
                tokio::select! {
                    () = sleep(until_repeat.min(until_retry)) => {}
                    () = std::future::ready(()), if has_repeated => {}
                    _ = changes.changed() => changes.mark_changed(),
                    _ = standing.changed() => {}
                    () = self.resent.notified() => {}
                }
                continue;
            };
            let outcome = deliver(&event).await;
            self.log(&outcome, is_failing);
            self.link.metrics.delivered(&self.label, &outcome);
            let is_alone = term.is_alone() || has_ended(&standing.borrow());
            let fate = match &outcome {
                Delivery::Accepted if is_alone => Fate::SentAlone,
                Delivery::Accepted => Fate::Sent,
                Delivery::Refused(_) | Delivery::Failed(_) | Delivery::Deferred(..) => {
                    Fate::Settled
                }
            };
            decide::<(), _>(|cx| self.queue.borrow_mut().delivered(cx, &event.id, outcome));
            let mut done = self.queue.borrow_mut().take_removed();
            // A repeat of an active alarm has no row in the queue, so it normally needs no receipt.
            // If it was sent without the database, record a receipt anyway: another controller may
            // already have sent the consumer a later event.
            done.extend((done.is_empty() && fate == Fate::SentAlone).then_some(event));
            self.send_receipts(done, fate);
            let backlog = self.queue.borrow().undelivered().len();
            let limit = FAILING_LIMIT * (1 + backlog / SPARE_CAPACITY) as u32;
            if !self.queue.borrow().is_failing() {
                worked_at = Instant::now();
            } else if worked_at.elapsed() > limit && standing.borrow().running.len() > 1 {
                let _ = self.link.flush().await;
                self.link.give_up(&self.consumer);
            }
        }
        Ok(())
    }

    /// Loads the consumer's new events from the store into the queue. If `repeats` is set, also
    /// queues the active alarms to be sent again. For a newly revoked branch, keeps only the latest
    /// queued event of each alarm.
    async fn read(&self, term: &Standing, place: &mut Place, repeats: bool) -> Result<()> {
        let source = term.source()?.clone();
        let consumer = self.consumer.clone();
        let after = *place;
        let queued = self.queue.borrow().undelivered().len();
        let read = blocking(move || {
            source.read(|tx| {
                let rows = deliveries::after(tx, &consumer, after.last_id)?;
                let known = after.capacity.max(SPARE_CAPACITY);
                let may_overflow = !rows.is_empty() && queued + rows.len() > known;
                let capacity = if may_overflow { deliveries::capacity(tx)? } else { known };
                let active =
                    if repeats { deliveries::active_alarms(tx, &consumer)? } else { Vec::new() };
                let revoked = branches::names_revoked_after(tx, after.revision)?;
                Ok((rows, capacity, active, revoked, fleet::head(tx)?.revision))
            })
        });
        let (rows, capacity, active, revoked, revision) = read.await?;
        place.revision = revision;
        place.capacity = capacity;
        for row in rows {
            place.last_id = row.id;
            self.queue.borrow_mut().push(row.delivery.event, capacity);
        }
        if !revoked.is_empty() {
            self.queue.borrow_mut().collapse(|event| revoked.contains(&event.branch));
        }
        self.send_receipts(self.queue.borrow_mut().take_removed(), Fate::Settled);
        let is_sure = term.is_sure_of_all_alarms(&self.link.store.config);
        let branches = self.roster.branches.borrow();
        let is_known_active = |event: &&AlarmEvent| {
            let caller = event.via.as_ref().map(|via| via.address).or(event.management_ip);
            let caller = caller.and_then(|address| branches.with_address(address));
            is_sure || caller.is_some_and(|branch| branches.is_connected(&branch))
        };
        decide::<(), _>(|cx| {
            self.queue.borrow_mut().repeat(cx, active.iter().filter(is_known_active))
        });
        Ok(())
    }

    fn send_receipts(&self, events: Vec<AlarmEvent>, fate: Fate) {
        for event in events {
            self.link.note(Content::Receipt(
                Receipt { consumer: self.consumer.clone(), event, fate }.into(),
            ));
        }
    }

    fn log(&self, outcome: &Delivery, is_failing: &mut bool) {
        let was_failing = std::mem::replace(is_failing, *outcome != Delivery::Accepted);
        match (outcome, was_failing) {
            (Delivery::Accepted, true) => tracing::info!("{} takes alarms again", self.label),
            (
                Delivery::Refused(why) | Delivery::Failed(why) | Delivery::Deferred(why, _),
                false,
            ) => {
                tracing::warn!("cannot deliver to {}: {why}", self.label)
            }
            _ => {}
        }
    }
}
