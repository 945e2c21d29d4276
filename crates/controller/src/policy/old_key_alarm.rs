//! `branch-auth-failed`, for a key that was withdrawn and still calls.

use std::time::Duration;

use vsup_model::alarm::Alarm;
use vsup_policy::context::Context;

use super::ledger::Ledger;
use super::record::{Latest, OldKeyStage};
use crate::enrolment::old_keys::{OldKey, Withdrawal};

/// Each cause starts with these words, which tell this alarm from the one about an enrolled
/// identity's wrong key.
const CAUSE: &str = "a withdrawn key has called";
/// A handshake that the branch began just before it stored its new key may still arrive.
const ROTATION_GRACE: Duration = Duration::from_secs(10);
/// If the branch has got in and the old key has been quiet this long, its box has a good key again.
const MENDED_AFTER: Duration = Duration::from_secs(15);
const MAX_KEYS: usize = 8;

pub fn is_about_old_key(Latest { event, .. }: &Latest) -> bool {
    event.alarm == Alarm::AuthFailed && event.cause.reason.starts_with(CAUSE)
}

/// charon has refused a caller that claims `identity`. The alarm is raised once for each key that
/// begins to call, so an operator's clear stands.
pub fn note_call(cx: &mut Context, ledger: &mut Ledger, identity: &str) {
    let mut keys = ledger.subject.old_keys.iter();
    let Some(key) = keys.rfind(|key| key.id.eq_ignore_ascii_case(identity)).cloned() else {
        return;
    };
    let is_recent = cx.wall < key.withdrawn_at + ROTATION_GRACE;
    let has_clock_gone_back = cx.wall + ROTATION_GRACE < key.withdrawn_at;
    if key.withdrawn_by == Withdrawal::Rotate && is_recent && !has_clock_gone_back {
        return;
    }
    let calls = ledger.record.old_key_calls.get_or_insert_default();
    if calls.stage == OldKeyStage::Mended {
        calls.stage = OldKeyStage::SecondBox;
        calls.identities.clear();
    }
    calls.last_call = cx.wall;
    if !calls.identities.contains(&key.id) {
        calls.identities.drain(..calls.identities.len().saturating_sub(MAX_KEYS - 1));
        calls.identities.push(key.id.clone());
        ledger.raise(cx, Alarm::AuthFailed, cause(&ledger.subject.name, &key), false);
    }
}

/// `listened` is how long the controllers could have heard of calls. A key that has been quiet for
/// `quiet` of that time is forgotten.
pub fn review(
    cx: &mut Context,
    ledger: &mut Ledger,
    is_connected: bool,
    listened: Duration,
    quiet: Duration,
) {
    let record = &mut ledger.record;
    let is_raised = record.active().any(is_about_old_key);
    let Some(calls) = &mut record.old_key_calls else { return };
    let silence = cx.wall.since(calls.last_call).min(listened);
    let has_got_in = is_connected || record.last_seen > Some(calls.last_call);
    if silence >= quiet {
        record.old_key_calls = None;
        ledger.clear(cx, is_about_old_key, "the withdrawn key has stopped calling");
    } else if calls.stage == OldKeyStage::Calling
        && is_raised
        && has_got_in
        && silence >= MENDED_AFTER
    {
        calls.stage = OldKeyStage::Mended;
        ledger.clear(cx, is_about_old_key, "it has got in");
    }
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
