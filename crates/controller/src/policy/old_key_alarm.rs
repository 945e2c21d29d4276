//! Raises and clears the alarm `branch-auth-failed` when a box still calls with a withdrawn key.

use std::time::Duration;

use vsup_model::alarm::Alarm;
use vsup_policy::context::Context;

use super::ledger::Ledger;
use super::record::{Latest, OldKeyStage};
use crate::enrolment::old_keys::{OldKey, Withdrawal};

/// The words that start the cause of every alarm about a withdrawn key. They distinguish it from
/// the alarm of the same name about a wrong key for an enrolled identity.
const CAUSE: &str = "a withdrawn key has called";
/// For how long after a key rotation calls with the old key are ignored. A handshake that the
/// branch began just before it stored its new key may still arrive.
const ROTATION_GRACE: Duration = Duration::from_secs(10);
/// How long a withdrawn key must stop calling before its alarm clears, if the branch has connected
/// with a valid key meanwhile. The box is then taken to have switched to the valid key.
const MENDED_AFTER: Duration = Duration::from_secs(15);
const MAX_KEYS: usize = 8;

pub fn is_about_old_key(Latest { event, .. }: &Latest) -> bool {
    event.alarm == Alarm::AuthFailed && event.cause.reason.starts_with(CAUSE)
}

/// Records that charon has refused a caller claiming `identity`, if that belongs to one of the
/// branch's withdrawn keys. Only a key's first call raises the alarm, so further calls do not undo
/// an operator's clear.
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

/// Clears the alarm about a withdrawn key once nobody has called with the key for `quiet`, or
/// sooner if the branch has connected with a valid key. `listened` is how long the controller has
/// been able to receive calls, and no silence counts as longer than that.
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
