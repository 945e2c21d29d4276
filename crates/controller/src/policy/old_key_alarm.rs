//! `branch-auth-failed`, for a key that was withdrawn and still calls.
//!
//! Any controller notes a call in the branch's record. One controller raises and ends the alarm from
//! that record, so a box that tries each member in turn pages once.

use std::time::Duration;

use vsup_model::alarm::{Alarm, AlarmEvent};
use vsup_model::time::WallTime;
use vsup_policy::context::Context;

use super::alarm_table::{AlarmTable, Subject};
use super::branch_table::BranchTable;
use super::calling_keys::{CallingKey, OldKeyCalls, Stage};
use super::record::BranchRecord;
use crate::enrolment::Enrolment;
use crate::enrolment::old_keys::{OldKey, Withdrawal};

/// Each cause starts with these words, which tell this alarm from the one about an enrolled
/// identity's wrong key.
const CAUSE: &str = "a withdrawn key has called";
/// A handshake that the branch began just before it stored its new key may still arrive.
const ROTATION_GRACE: Duration = Duration::from_secs(10);
/// Calls that come more often are not written down.
const NOTE_EVERY: Duration = Duration::from_secs(5);
/// If the branch has got in and the old key has been quiet this long, its box has a good key again.
const MENDED_AFTER: Duration = Duration::from_secs(15);
const MAX_KEYS: usize = 8;

pub fn is_about_old_key(event: &AlarmEvent) -> bool {
    event.alarm == Alarm::AuthFailed && event.cause.reason.starts_with(CAUSE)
}

/// charon has refused a caller that claims `id`. Returns the name of the record, if it has changed.
pub fn note_call(
    now: WallTime,
    table: &mut AlarmTable,
    branches: &BranchTable,
    id: &str,
) -> Option<String> {
    let (owner, key) = branches.old_key(id)?;
    let is_recent = now < key.withdrawn_at + ROTATION_GRACE;
    let has_clock_gone_back = now + ROTATION_GRACE < key.withdrawn_at;
    if key.withdrawn_by == Withdrawal::Rotate && is_recent && !has_clock_gone_back {
        return None;
    }
    let enrolment = branches.enrolment();
    let enrolled = enrolment.get(owner);
    let name = enrolled.map_or(owner, |branch| &branch.name).to_string();
    let record = table.branches().get(&name);
    let mut calls = record.map(|record| record.old_key_calls.clone()).unwrap_or_default();
    if enrolled.is_none() {
        // The record is a hub's branch's, or the revocation has yet to clear it away.
        if record.is_some() && !calls.outlast_revocation(enrolment, &name) {
            return None;
        }
        calls.revoked_at = Some(enrolment.common.last_revocation_of(&name)?.revoked_at);
    }
    if calls.stage == Stage::Mended {
        calls.stage = Stage::SecondBox;
        calls.keys.clear();
    }
    match calls.keys.iter_mut().find(|calling| calling.id == key.id) {
        Some(calling) if now < calling.last_call + NOTE_EVERY => return None,
        Some(calling) => calling.last_call = now,
        None => {
            let cause = cause(owner, key);
            calls.keys.drain(..calls.keys.len().saturating_sub(MAX_KEYS - 1));
            calls.keys.push(CallingKey {
                id: key.id.clone(),
                cause,
                first_call: now,
                last_call: now,
            });
        }
    }
    calls.changed = now.after(calls.changed);
    table.record_mut(&name).old_key_calls = calls;
    Some(name)
}

/// Raises the alarm once for each key that begins to call, so an operator's clear stands.
pub fn raise_if_new(cx: &mut Context, table: &mut AlarmTable, enrolment: &Enrolment, name: &str) {
    let Some(record) = table.branches().get(name) else { return };
    let Some(newest) = record.old_key_calls.keys.last() else { return };
    let was_judged = record.alarms.get(&Alarm::AuthFailed).is_some_and(|latest| {
        latest.taken >= newest.first_call || latest.event.cause.reason == newest.cause
    });
    if was_judged {
        return;
    }
    let no_labels = Default::default();
    let subject = match (enrolment.get(name), enrolment.common.last_revocation_of(name)) {
        (Some(branch), _) => Subject { name, ..branch.into() },
        // A revoked branch's address may be another branch's by now, so the alarm names none.
        (None, Some(revoked)) => Subject {
            name,
            chassis_id: &revoked.chassis_id,
            management_ip: None,
            labels: &no_labels,
        },
        (None, None) => return,
    };
    table.raise(cx, subject, Alarm::AuthFailed, newest.cause.clone(), false);
}

/// `listened` is how long this controller could have heard of calls. A key that has been quiet for
/// `quiet` of that time is forgotten.
pub fn review_all(
    cx: &mut Context,
    table: &mut AlarmTable,
    branches: &BranchTable,
    listened: Duration,
    quiet: Duration,
) {
    let called =
        table.branches().iter().filter(|(_, record)| !record.old_key_calls.keys.is_empty());
    let names: Vec<_> = called.map(|(name, _)| name.clone()).collect();
    for name in names {
        raise_if_new(cx, table, branches.enrolment(), &name);
        let Some(record) = table.branches().get(&name) else { continue };
        let calls = &record.old_key_calls;
        let last_call = calls.keys.iter().map(|key| key.last_call).max().unwrap_or_default();
        let silence = Duration::from_secs(cx.wall.seconds_since(last_call)).min(listened);
        let enrolled = branches.enrolment().get(&name);
        let has_got_in = record.last_seen > Some(last_call)
            || enrolled.is_some_and(|branch| branches.is_connected(branch));
        let may_be_mended = calls.stage == Stage::Calling && raised_in(record).is_some();
        if silence >= quiet {
            end(cx, table, &name, "the withdrawn key has stopped calling");
            if enrolled.is_none() {
                table.forget(&name);
            }
        } else if may_be_mended && has_got_in && silence >= MENDED_AFTER {
            table.clear(cx, &name, is_about_old_key, "it has got in");
            let calls = &mut table.record_mut(&name).old_key_calls;
            calls.stage = Stage::Mended;
            calls.changed = cx.wall.after(calls.changed);
        }
    }
}

/// A branch is renamed to `name`, and its record will take the place of a revoked branch's.
pub fn make_room(cx: &mut Context, table: &mut AlarmTable, name: &str) {
    let record = table.branches().get(name);
    if record.is_some_and(|record| record.old_key_calls.revoked_at.is_some()) {
        end(cx, table, name, "another branch has taken its name");
    }
}

pub fn raised_in(record: &BranchRecord) -> Option<&AlarmEvent> {
    let raise = record.raised(Alarm::AuthFailed).map(|latest| &latest.event);
    raise.filter(|event| is_about_old_key(event))
}

fn end(cx: &mut Context, table: &mut AlarmTable, name: &str, why: &str) {
    table.clear(cx, name, is_about_old_key, why);
    let calls = &mut table.record_mut(name).old_key_calls;
    *calls = OldKeyCalls { changed: cx.wall.after(calls.changed), ..OldKeyCalls::default() };
}

fn cause(owner: &str, key: &OldKey) -> String {
    let fate = match key.withdrawn_by {
        Withdrawal::Revoke => "revoked",
        Withdrawal::Replace => "replaced",
        Withdrawal::Rotate => "rotated out",
    };
    let OldKey { id, chassis_id, withdrawn_at, .. } = key;
    format!("{CAUSE}: {id}, of {owner} on chassis {chassis_id}, {fate} at {}", withdrawn_at.plain())
}
