//! The periodic work that goes on even while no review of the branches runs.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use vsup_model::alarm::Alarm;
use vsup_model::heartbeat::PORT;
use vsup_model::time::{Moment, brief};
use vsup_policy::context::Context;

use super::{is_listening, judges};
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::gossip::Gossip;
use crate::link::Standing;
use crate::policy::ledger::Ledger;
use crate::policy::presence::GRACE;
use crate::responder::Gateway;
use crate::store::sql::Database;
use crate::store::{downtimes, ledgers, members, mutes};
use crate::{blocking, decide, now};

const PERIOD: Duration = Duration::from_secs(1);
/// A member that restarts within this time raises no alarm.
const DOWN_AFTER: Duration = Duration::from_secs(30);

struct Chores {
    gateway: Rc<Gateway>,
    gossip: Rc<Gossip>,
    /// Since when this controller, as the leader, has missed each member.
    missed_since: HashMap<String, Moment>,
    next_note_of_listening: Moment,
}

/// What the leader has found of a member. One that has just gone missing has neither.
enum Presence {
    Answers,
    Down(String),
}

pub async fn run(gateway: Rc<Gateway>, gossip: Rc<Gossip>) {
    let link = gateway.link.clone();
    let mut chores =
        Chores { gateway, gossip, missed_since: HashMap::new(), next_note_of_listening: Moment(0) };
    loop {
        match chores.do_all(&link.settled_standing().await).await {
            Ok(true) => link.log_and_deliver().await,
            Ok(false) => {}
            Err(error) => link.report(&error),
        }
        tokio::time::sleep(PERIOD).await;
    }
}

impl Chores {
    /// Returns whether an alarm has changed.
    async fn do_all(&mut self, standing: &Standing) -> Result<bool> {
        let is_listening = is_listening(&self.gateway);
        if standing.has_database() && is_listening {
            self.note_listening(standing.source()?.clone()).await?;
        }
        let found = self.look_for_members(standing);
        let is_reviewed = judges(&self.gateway, standing) && is_listening;
        let ends_mutes = (standing.leads || standing.is_alone()) && !is_reviewed;
        if found.is_empty() && !ends_mutes {
            return Ok(false);
        }
        let source = standing.source()?.clone();
        let config = self.gateway.config.clone();
        let is_sure = standing.is_sure_of_all_alarms(&config);
        let roster = self.gateway.roster.clone();
        let mut muted = Vec::new();
        if ends_mutes {
            let source = source.clone();
            muted = blocking(move || source.read(mutes::with_muted_alarms)).await?;
        }
        let table = || roster.branches.borrow();
        muted.retain(|id| is_sure || table().get(*id).is_some_and(|it| table().is_connected(&it)));
        blocking(move || {
            let has_sent = send_outlasting(&source, &config, &muted)?;
            Ok(report_members(&source, &config, found)? || has_sent)
        })
        .await
    }

    /// Stores that branches could check in now. That is only for the console's strip, which has one
    /// mark for each interval, so twice an interval is often enough.
    async fn note_listening(&mut self, database: Database) -> Result<()> {
        let now = now();
        let interval =
            self.gateway.config.check_in.filter(|_| now.at >= self.next_note_of_listening);
        let Some(every) = interval.map(|interval| interval.0 / 2) else { return Ok(()) };
        let longest_gap = every + PERIOD + GRACE;
        blocking(move || database.write(|tx| downtimes::note_listening(tx, now.wall, longest_gap)))
            .await?;
        self.next_note_of_listening = now.at + every;
        Ok(())
    }

    fn look_for_members(&mut self, standing: &Standing) -> HashMap<String, Presence> {
        let mut found = HashMap::new();
        let missed_before = std::mem::take(&mut self.missed_since);
        if !standing.leads || self.gateway.config.database.is_none() {
            return found;
        }
        let now = now().at;
        let unheard = self.gossip.unheard();
        let table = self.gateway.roster.branches.borrow();
        // A member with no settings has yet to be upgraded, and cannot use this database.
        for (address, _) in table.common().members.iter().filter(|(_, it)| !it.settings.is_empty())
        {
            let symptom = if !standing.running.contains(address) {
                "has not been connected to the database".to_owned()
            } else if unheard.contains(address) && self.gateway.config.heartbeat.is_some() {
                format!("has sent nothing to the leader's UDP port {PORT}")
            } else {
                found.insert(address.clone(), Presence::Answers);
                continue;
            };
            let since = missed_before.get(address).copied().unwrap_or(now);
            self.missed_since.insert(address.clone(), since);
            if now.since(since) >= DOWN_AFTER {
                let reason = format!("controller {address} {symptom} for {}", brief(DOWN_AFTER));
                found.insert(address.clone(), Presence::Down(reason));
            }
        }
        found
    }
}

/// Raises and clears `controller-down`. Returns whether anything has changed.
fn report_members(
    database: &Database,
    config: &ControllerConfig,
    mut found: HashMap<String, Presence>,
) -> Result<bool> {
    if found.is_empty() {
        return Ok(false);
    }
    let retired = database.read(members::rows)?.into_iter().filter(|row| row.is_retired);
    found.extend(retired.map(|row| (row.address, Presence::Answers)));
    let follow = |cx: &mut Context, ledger: &mut Ledger| {
        let record = &mut ledger.record;
        let is_known = record.raised(Alarm::ControllerDown).is_some()
            || record.dismissed.contains(&Alarm::ControllerDown);
        match found.get(&ledger.subject.name) {
            Some(Presence::Down(reason)) if !is_known => {
                ledger.raise(cx, Alarm::ControllerDown, reason.clone(), false)
            }
            Some(Presence::Answers) => {
                record.dismissed.clear();
                ledger.clear_one(cx, Alarm::ControllerDown, "it is back, or retired");
            }
            Some(Presence::Down(_)) | None => {}
        }
    };
    let ids = Vec::from_iter(found.keys().map(|address| BranchId::of_unenrolled(None, address)));
    let mut stored = database.read(|tx| ledgers::load(tx, &ids))?;
    let is_first_time = |address: &String| stored.iter().all(|it| it.subject.name != *address);
    let down = found.iter().filter(|(_, presence)| matches!(presence, Presence::Down(_)));
    let new = Vec::from_iter(down.map(|(address, _)| address.clone()).filter(is_first_time));
    for ledger in &mut stored {
        decide(|cx| follow(cx, ledger));
    }
    if new.is_empty() && !stored.iter().any(Ledger::has_changed) {
        return Ok(false);
    }
    database.write(|tx| {
        members::make_ledgers(tx, &new)?;
        ledgers::change(tx, config, &ids, follow).map(|_| true)
    })
}

/// Sends these branches' alarms that have outlasted their mutes. Returns whether there were any.
fn send_outlasting(
    database: &Database,
    config: &ControllerConfig,
    ids: &[BranchId],
) -> Result<bool> {
    // Silence waits for the next review, which knows if it still holds, and combines many.
    let due = |ledger: &Ledger| {
        let mut alarms = ledger.outlasting(now().wall);
        alarms.retain(|alarm| *alarm != Alarm::Silent);
        alarms
    };
    let mut has_sent = false;
    for page in ids.chunks(ledgers::PAGE) {
        let muted = database.read(|tx| ledgers::load(tx, page))?;
        if muted.iter().all(|ledger| due(ledger).is_empty()) {
            continue;
        }
        let send = |cx: &mut Context, ledger: &mut Ledger| {
            for alarm in due(ledger) {
                ledger.send_outlasting(cx.wall, alarm, false);
            }
        };
        database.write(|tx| ledgers::change(tx, config, page, send))?;
        has_sent = true;
    }
    Ok(has_sent)
}
