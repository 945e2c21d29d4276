//! The delivery queues. Each consumer of alarms (a webhook, Alertmanager or syslog server, or a
//! controller's alarm log) has a queue of the events that it has yet to accept.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::alarm::{Ack, AlarmEvent, AlarmState};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;

use super::sql::Tx;
use super::{branches, fleet, ledgers, members};
use crate::config::{ControllerConfig, is_scoped};
use crate::policy::publishing::{Audience, Published};
use crate::policy::record::Latest;

/// How many events a consumer's queue may hold however small the fleet is. `capacity` adds an
/// allowance for each branch.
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

/// A record that an event was sent to a consumer, logged or dropped. Applying the receipt removes
/// the event from that consumer's queue in the database.
#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
    pub consumer: ConsumerKey,
    pub event: AlarmEvent,
    pub fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// The event was written to the alarm log, or dropped in favour of a later event. Either way,
    /// no consumer can have received it out of order.
    Settled,
    /// The event was sent in the normal way, by the controller that held the consumer's lock.
    Sent,
    /// The event was sent by a controller that had no database, and so held no lock. Another
    /// controller may have sent the consumer a later event first.
    SentAlone,
}

/// Queues each event for the consumers of the whole fleet, and for this controller's alarm log.
pub fn publish(tx: &Tx, config: &ControllerConfig, events: Vec<Published>) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let consumers = consumers(tx, config)?;
    let members = members::active(tx)?.into_values();
    let mut ack_takers = config.ack_taker_keys();
    ack_takers.extend(members.flat_map(|member| member.ack_takers));
    let alertmanagers = config.alertmanager_keys();
    let log = config.log_key();
    let mut deliveries = Vec::new();
    for Published { event, audience, time } in events {
        let is_in_audience = |consumer: &&ConsumerKey| match audience {
            Audience::Everyone | Audience::Consumers => true,
            Audience::Log => false,
            Audience::Scoped | Audience::LogAndScoped => is_scoped(consumer),
            Audience::Alertmanagers => alertmanagers.contains(consumer),
            Audience::AckTakers { only_scoped } => {
                ack_takers.contains(consumer) && (is_scoped(consumer) || !only_scoped)
            }
        };
        let is_logged =
            matches!(audience, Audience::Everyone | Audience::Log | Audience::LogAndScoped);
        for consumer in
            consumers.iter().filter(is_in_audience).chain(is_logged.then_some(&log)).cloned()
        {
            deliveries.push(Delivery { consumer, queued_at: time, event: event.clone() });
        }
    }
    add(tx, deliveries)
}

/// Appends each event to its consumer's queue, unless that queue already has the event.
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

/// Returns the events in the consumer's queue whose row id is above `after`, in queue order.
pub fn after(tx: &Tx, consumer: &ConsumerKey, after: i64) -> Result<Vec<DeliveryRow>> {
    let select = "SELECT * FROM deliveries WHERE consumer = $1 AND id > $2 ORDER BY id";
    tx.select(select, (consumer, after))
}

/// Returns how many events a consumer's queue may hold before it is cut down to the latest event of
/// each alarm. The limit grows with the fleet and is well above the size of a queue that has been
/// cut down, so that cutting is rare.
pub fn capacity(tx: &Tx) -> Result<usize> {
    Ok(4 * tx.one::<usize>("SELECT count(*) FROM statuses", ())? + SPARE_CAPACITY)
}

pub fn all(tx: &Tx) -> Result<Vec<Delivery>> {
    tx.select("SELECT consumer, queued_at, event FROM deliveries ORDER BY id", ())
}

pub fn count(tx: &Tx, consumer: &ConsumerKey) -> Result<usize> {
    tx.one("SELECT count(*) FROM deliveries WHERE consumer = $1", consumer)
}

/// Returns the event that raised each active alarm, the oldest first. Muted alarms are left out, and
/// those that are withheld from `consumer` because one alarm for many branches replaces them.
pub fn active_alarms(tx: &Tx, consumer: &ConsumerKey) -> Result<Vec<AlarmEvent>> {
    #[derive(Deserialize)]
    struct Active {
        event: AlarmEvent,
        ack: Option<Ack>,
    }
    let select = "SELECT event, ack FROM alarms
        WHERE is_raised AND NOT is_muted AND ($1 OR NOT is_withheld) ORDER BY since";
    let rows = tx.select::<Active>(select, is_scoped(consumer))?.into_iter();
    Ok(rows.map(|Active { event, ack }| AlarmEvent { ack, ..event }).collect())
}

/// Removes each receipt's event from its consumer's queue. Returns the receipts of the events that
/// may have reached the consumer out of order, to be passed to [`correct`]. Those are the events
/// that were sent without the database, and those that another controller has sent too.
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

/// Says in which cases `correct` sends a consumer the present state of an alarm again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Correct {
    Always,
    /// Send the alarm's present state only if it differs from the event in question.
    IfOutdated,
}

/// For each consumer and event, queues the present state of the event's alarm under a new event id.
/// This puts right a consumer that may have received outdated events, or events out of order.
pub fn correct(
    tx: &Tx,
    events: impl Iterator<Item = (ConsumerKey, AlarmEvent)>,
    when: Correct,
) -> Result<()> {
    // Consumers identify an alarm by the branch's name and the alarm's name, so keep only the last
    // event for each such pair and consumer.
    let last_events: BTreeMap<_, _> = events
        .map(|(consumer, event)| ((event.branch.clone(), event.alarm, consumer), event))
        .collect();
    let mut corrections = Vec::new();
    for ((_, _, consumer), last) in last_events {
        let clear = AlarmEvent { state: AlarmState::Cleared, ..last.clone() };
        let clear = AlarmEvent { text: last.alarm.text(clear.state, &last.branch), ..clear };
        let present = present_state(tx, &consumer, &last)?.unwrap_or_else(|| clear.clone());
        if when == Correct::IfOutdated && present.id == last.id && present.state == last.state {
            continue;
        }
        // A consumer treats the labels as part of an alert's identity. If the alarm was raised with
        // other labels than it has now, the alert with the old labels must be cleared separately.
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

/// Updates the queues after the fleet's set of consumers has changed. Queues all active alarms for
/// each consumer in `new`, and deletes the queues of consumers that no controller has any more.
pub fn follow_consumers(tx: &Tx, config: &ControllerConfig, new: &[ConsumerKey]) -> Result<()> {
    for consumer in new {
        let delivery =
            |event| Delivery { consumer: consumer.clone(), queued_at: clock::wall(), event };
        add(tx, active_alarms(tx, consumer)?.into_iter().map(delivery).collect())?;
    }
    let mut wanted = consumers(tx, config)?;
    wanted.extend(members::active(tx)?.keys().map(|address| crate::config::log_key(address)));
    let mut queues: Vec<ConsumerKey> = tx.select("SELECT DISTINCT consumer FROM deliveries", ())?;
    queues.retain(|consumer| !wanted.contains(consumer));
    tx.execute_each("DELETE FROM deliveries WHERE consumer = $1", queues)
}

/// Returns the event that consumers should now see for the same branch name and alarm as `event`.
/// If several branches have had that name, a raised alarm wins over a cleared one.
fn present_state(
    tx: &Tx,
    consumer: &ConsumerKey,
    event: &AlarmEvent,
) -> Result<Option<AlarmEvent>> {
    let ledgers = ledgers::load(tx, &branches::named(tx, &event.branch)?)?;
    let states = ledgers.iter().filter_map(|ledger| {
        let is_muted =
            |latest: &&Latest| latest.is_muted && ledger.is_covered(latest, clock::wall());
        ledger.record.alarms.get(&event.alarm).filter(|latest| !is_muted(latest))
    });
    let is_raised = |event: &AlarmEvent| event.state == AlarmState::Raised;
    let told = states.filter(|latest| {
        let is_withheld = latest.is_withheld && !is_scoped(consumer);
        latest.event.branch == event.branch && !(is_withheld && is_raised(&latest.event))
    });
    let latest = told.max_by_key(|latest| (is_raised(&latest.event), latest.taken));
    Ok(latest.map(Latest::with_ack))
}

fn consumers(tx: &Tx, config: &ControllerConfig) -> Result<Vec<ConsumerKey>> {
    let members = members::active(tx)?;
    let mut all = config.consumer_keys();
    all.extend(members.into_values().flat_map(|member| member.consumers));
    all.sort();
    all.dedup();
    Ok(all)
}

/// Returns the number that identifies an event within a queue: a hash of its id and its branch's
/// name. Branches choose their own event ids, so an id alone could match another branch's event.
fn key(event: &AlarmEvent) -> i64 {
    fingerprint([&event.id, "\0", &event.branch].concat()).cast_signed()
}
