//! The events that each consumer has yet to accept.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::alarm::{AlarmEvent, AlarmState};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;

use super::sql::Tx;
use super::{branches, fleet, ledgers, members};
use crate::config::ControllerConfig;
use crate::policy::ledger::{Audience, Published};

/// Every queue may have this many events.
pub const SPARE_CAPACITY: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Delivery {
    pub consumer: ConsumerKey,
    pub queued_at: WallTime,
    pub event: AlarmEvent,
}

#[derive(Serialize, Deserialize)]
pub struct DeliveryRow {
    pub id: i64,
    key: i64,
    #[serde(flatten)]
    pub delivery: Delivery,
}

/// Says that an event has left its consumer's queue.
#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
    pub consumer: ConsumerKey,
    pub event: AlarmEvent,
    pub fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// The event was logged, or dropped in favour of a later one. No order is at stake.
    Settled,
    /// The controller that had the consumer's lock sent it.
    Sent,
    /// A controller that worked alone sent it, so the consumer may have had a later event first.
    SentAlone,
}

/// Queues each event for the consumers of the whole fleet, and for this controller's alarm log.
pub fn publish(tx: &Tx, config: &ControllerConfig, events: Vec<Published>) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let consumers = consumers(tx, config)?;
    let log = [config.log_key()];
    let everyone = [&consumers[..], &log].concat();
    let alertmanagers = config.alertmanager_keys();
    let mut deliveries = Vec::new();
    for Published { event, audience, time } in events {
        let audience = match audience {
            Audience::Everyone => &everyone[..],
            Audience::Log => &log,
            Audience::Consumers => &consumers,
            Audience::Alertmanagers => &alertmanagers,
        };
        for consumer in audience.iter().cloned() {
            deliveries.push(Delivery { consumer, queued_at: time, event: event.clone() });
        }
    }
    add(tx, deliveries)
}

/// Appends to the queues. An event that is in its consumer's queue already is left out.
pub fn add(tx: &Tx, deliveries: Vec<Delivery>) -> Result<()> {
    if deliveries.is_empty() {
        return Ok(());
    }
    fleet::revision(tx)?;
    let ids = fleet::new_ids(tx, deliveries.len())?;
    let rows = deliveries.into_iter().zip(ids);
    let rows = rows.map(|(delivery, id)| DeliveryRow { id, key: key(&delivery.event), delivery });
    tx.insert_new("deliveries", rows)
}

/// The consumer's rows with an id above `after`, in order.
pub fn after(tx: &Tx, consumer: &ConsumerKey, after: i64) -> Result<Vec<DeliveryRow>> {
    let select = "SELECT * FROM deliveries WHERE consumer = $1 AND id > $2 ORDER BY id";
    tx.select(select, (consumer, after))
}

/// How many events a queue may have before only each alarm's latest is kept. That is well above
/// what is left then, so that it happens seldom.
pub fn capacity(tx: &Tx) -> Result<usize> {
    Ok(4 * tx.one::<usize>("SELECT count(*) FROM statuses", ())? + SPARE_CAPACITY)
}

pub fn all(tx: &Tx) -> Result<Vec<Delivery>> {
    tx.select("SELECT consumer, queued_at, event FROM deliveries ORDER BY id", ())
}

pub fn count(tx: &Tx, consumer: &ConsumerKey) -> Result<usize> {
    tx.one("SELECT count(*) FROM deliveries WHERE consumer = $1", consumer)
}

/// The raises that consumers have had, or are to get.
pub fn active_alarms(tx: &Tx) -> Result<Vec<AlarmEvent>> {
    tx.select("SELECT event FROM alarms WHERE is_raised AND NOT is_withheld ORDER BY since", ())
}

/// Takes the events out of their queues. Returns the receipts that need a [`correct`]ion: those of
/// events that were sent alone, or that another controller has sent too.
pub fn remove(tx: &Tx, receipts: Vec<Receipt>) -> Result<Vec<Receipt>> {
    #[derive(Deserialize, PartialEq, Eq, Hash)]
    struct Removed {
        consumer: String,
        key: i64,
    }
    if receipts.is_empty() {
        return Ok(receipts);
    }
    fleet::revision(tx)?;
    let delete = "DELETE FROM deliveries WHERE consumer = $1 AND key = $2 RETURNING consumer, key";
    let keys = receipts.iter().map(|receipt| (&receipt.consumer, key(&receipt.event)));
    let removed: std::collections::HashSet<Removed> =
        tx.select_each(delete, keys)?.into_iter().collect();
    let is_doubtful = |receipt: &Receipt| match receipt.fate {
        Fate::Settled => false,
        Fate::SentAlone => true,
        Fate::Sent => {
            let consumer = receipt.consumer.0.clone();
            !removed.contains(&Removed { consumer, key: key(&receipt.event) })
        }
    };
    Ok(receipts.into_iter().filter(is_doubtful).collect())
}

/// When a correction is queued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Correct {
    Always,
    /// Only if the event is not the alarm's present state.
    IfOutdated,
}

/// Queues the present state of each event's alarm for that event's consumer, under a new id.
pub fn correct(
    tx: &Tx,
    events: impl Iterator<Item = (ConsumerKey, AlarmEvent)>,
    when: Correct,
) -> Result<()> {
    // Consumers know an alarm by its name and by its branch's name.
    let last_events: BTreeMap<_, _> = events
        .map(|(consumer, event)| ((event.branch.clone(), event.alarm, consumer), event))
        .collect();
    let mut corrections = Vec::new();
    for ((_, _, consumer), last) in last_events {
        let clear = AlarmEvent { state: AlarmState::Cleared, ..last.clone() };
        let clear = AlarmEvent { text: last.alarm.text(clear.state, &last.branch), ..clear };
        let present = present_state(tx, &last)?.unwrap_or_else(|| clear.clone());
        if when == Correct::IfOutdated && present.id == last.id && present.state == last.state {
            continue;
        }
        // Labels are part of an alert's identity, so a raise with other labels needs its own clear.
        let has_other_labels = last.state == AlarmState::Raised && last.labels != present.labels;
        for event in has_other_labels.then_some(clear).into_iter().chain([present]) {
            let event = AlarmEvent { id: format!("{:032x}", fastrand::u128(..)), ..event };
            corrections.push(Delivery {
                consumer: consumer.clone(),
                queued_at: clock::wall(),
                event,
            });
        }
    }
    add(tx, corrections)
}

/// Gives each of `new` the active alarms, and drops the queues that no member has a consumer for.
pub fn follow_consumers(tx: &Tx, config: &ControllerConfig, new: &[ConsumerKey]) -> Result<()> {
    let active = if new.is_empty() { Vec::new() } else { active_alarms(tx)? };
    let deliveries = new.iter().flat_map(|consumer| {
        let delivery =
            |event| Delivery { consumer: consumer.clone(), queued_at: clock::wall(), event };
        active.iter().cloned().map(delivery)
    });
    add(tx, deliveries.collect())?;
    let mut wanted = consumers(tx, config)?;
    wanted.extend(members::active(tx)?.keys().map(|address| crate::config::log_key(address)));
    let mut queues: Vec<ConsumerKey> = tx.select("SELECT DISTINCT consumer FROM deliveries", ())?;
    queues.retain(|consumer| !wanted.contains(consumer));
    tx.execute_each("DELETE FROM deliveries WHERE consumer = $1", queues)
}

/// The latest event that consumers are to have of the alarm that `event` is about.
fn present_state(tx: &Tx, event: &AlarmEvent) -> Result<Option<AlarmEvent>> {
    let ledgers = ledgers::load(tx, &branches::named(tx, &event.branch)?)?;
    let states = ledgers.iter().filter_map(|ledger| ledger.record.alarms.get(&event.alarm));
    let is_raised = |event: &AlarmEvent| event.state == AlarmState::Raised;
    let told = states.filter(|latest| {
        latest.event.branch == event.branch && !(latest.is_withheld && is_raised(&latest.event))
    });
    let latest = told.max_by_key(|latest| (is_raised(&latest.event), latest.taken));
    Ok(latest.map(|latest| latest.event.clone()))
}

fn consumers(tx: &Tx, config: &ControllerConfig) -> Result<Vec<ConsumerKey>> {
    let members = members::active(tx)?;
    let mut all = config.consumer_keys();
    all.extend(members.into_values().flat_map(|member| member.consumers));
    all.sort();
    all.dedup();
    Ok(all)
}

/// A branch chooses the ids of its events, so an id alone could match another branch's event.
fn key(event: &AlarmEvent) -> i64 {
    fingerprint([&event.id, "\0", &event.branch].concat()).cast_signed()
}
