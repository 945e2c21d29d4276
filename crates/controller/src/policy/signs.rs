//! The signs of life that a controller gets from a branch, such as alarm events, check-ins and new
//! tunnels, and what each changes in the branch's record and alarms.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{AlarmEvent, AlarmState, Posted};
use vsup_model::check_in::{CheckIn, Summons};
use vsup_model::hub::Verdicts;
use vsup_model::route::{Carrier, Step};
use vsup_model::time::WallTime;
use vsup_policy::context::Context;

use super::ledger::{Ledger, Timing, Update};
use super::record::{INTERVALS, MAX_UNKNOWN_ALARMS};
use super::{check_in, moves, presence};
use crate::config::ControllerConfig;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    /// An alarm event that a branch has sent about itself.
    Event {
        posted: Posted,
        caller: Option<Caller>,
    },
    /// An event that a hub relays for one of its branches.
    Relayed {
        posted: Posted,
        caller: Option<Caller>,
    },
    CheckIn {
        check_in: CheckIn,
        caller: Option<Caller>,
    },
    /// The branch has opened a tunnel.
    Connected {
        carrier: Option<Carrier>,
        #[serde(default)]
        address: Option<IpAddr>,
    },
    /// Someone has claimed the branch's identity with a wrong key.
    WrongKey,
    HeardByPeer {
        at: WallTime,
    },
    /// A beat has said that the branch gets no tunnel.
    CannotCall {
        step: Step,
    },
    /// A hub has said whether its branches are rescuable.
    Verdicts(Verdicts),
}

/// Identifies the sender of a request, so that two boxes that use one identity can be detected.
#[derive(Clone, Serialize, Deserialize)]
pub struct Caller {
    /// An id of the sending vsup instance, which the branch generates anew at each boot.
    pub instance: String,
    /// A number for the tunnel that carried the request, unique among all controllers' tunnels.
    pub tunnel: i64,
}

#[derive(Default)]
pub struct Outcome {
    pub refusal: Option<Refusal>,
    /// Whether the branch reported something new, and not just a repeated event or an unchanged
    /// check-in.
    pub is_news: bool,
    /// Whether the alarm now has the state that the event gives it.
    pub is_kept: bool,
    /// An operator's pending request that the branch open a tunnel, to send back in the reply.
    pub summons: Option<Summons>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("this box is no longer enrolled")]
    NotEnrolled,
    #[error("a branch of that name is enrolled here, or with another hub")]
    NameIsTaken,
    #[error("too many branches are relayed")]
    TooManyBranches,
    #[error("a branch may have {MAX_UNKNOWN_ALARMS} alarms of unknown names")]
    TooManyAlarms,
}

impl Sign {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Event { .. } => "event",
            Self::Relayed { .. } => "relayed",
            Self::CheckIn { check_in, .. } if check_in.is_trial => "trial",
            Self::CheckIn { .. } => "check-in",
            Self::Connected { .. } => "connected",
            Self::WrongKey => "wrong key",
            Self::HeardByPeer { .. } => "heard by a peer",
            Self::CannotCall { .. } => "cannot call",
            Self::Verdicts(_) => "verdicts",
        }
    }
}

impl Outcome {
    pub fn refused(refusal: Refusal) -> Self {
        Self { refusal: Some(refusal), ..Self::default() }
    }
}

/// Applies a sign of life to the branch's record and alarms. For [`Sign::Relayed`], it records only
/// that the hub has called, and does not apply the relayed event.
pub fn take(
    cx: &mut Context,
    ledger: &mut Ledger,
    sign: &Sign,
    config: &ControllerConfig,
    timing: Timing,
) -> Outcome {
    let interval = config.check_in;
    let lines_before = ledger.history.len();
    let mut outcome = Outcome::default();
    match sign {
        Sign::Event { posted, caller } => {
            presence::saw_request(cx, ledger, caller.as_ref(), timing);
            outcome = take_own_event(cx, ledger, posted.clone(), timing);
        }
        Sign::Relayed { caller, .. } => presence::saw_request(cx, ledger, caller.as_ref(), timing),
        Sign::CheckIn { check_in, caller } => {
            presence::saw_request(cx, ledger, caller.as_ref(), timing);
            if !check_in.is_trial {
                outcome.summons = check_in::take(cx, ledger, check_in.clone(), timing);
            }
        }
        Sign::Connected { carrier, address } => {
            ledger.record.carrier = carrier.or(ledger.record.carrier);
            presence::saw_tunnel(cx, ledger, timing);
            if let Some(address) = address {
                moves::saw_address(cx, ledger, *address, config.report_moves);
            }
        }
        Sign::WrongKey => presence::saw_wrong_key(cx, ledger, interval, timing),
        Sign::CannotCall { step } => check_in::cannot_call(cx, ledger, *step, timing),
        Sign::Verdicts(_) => {}
        Sign::HeardByPeer { at } => {
            let reported = ledger.record.check_in.as_ref().map(|(_, report)| report.interval);
            let longest = reported.max(interval).map(|interval| interval.0 * INTERVALS);
            if *at > ledger.record.heard_at && Some(cx.wall.since(*at)) <= longest {
                presence::heard(cx, ledger, *at, timing);
            }
        }
    }
    outcome.is_news |= ledger.history.len() > lines_before;
    outcome
}

/// Applies an alarm event to the branch's record. Any service output that came with the event goes
/// only into the branch's history, not to consumers.
pub fn take_event(
    cx: &mut Context,
    ledger: &mut Ledger,
    posted: Posted,
    timing: Timing,
) -> Outcome {
    if !ledger.record.has_room_for(posted.event.alarm) {
        return Outcome::refused(Refusal::TooManyAlarms);
    }
    let AlarmEvent { alarm, state, .. } = posted.event;
    let update = ledger.take(cx, posted.event, timing);
    if let (Update::Alarm, Some(line)) = (&update, ledger.history.last_mut()) {
        line.output = posted.output;
    }
    // A one-off alarm that an operator has cleared stays so, however often it is sent.
    let is_kept = ledger.record.raised(alarm).is_some() == (state == AlarmState::Raised)
        || alarm.is_one_off();
    Outcome { is_news: update != Update::None, is_kept, ..Outcome::default() }
}

/// Applies an event that a branch has sent about itself. The event first gets the branch's enrolled
/// name, address and labels, since the box may still call itself by a former name.
fn take_own_event(
    cx: &mut Context,
    ledger: &mut Ledger,
    mut posted: Posted,
    timing: Timing,
) -> Outcome {
    let event = &mut posted.event;
    let subject = &ledger.subject;
    if event.branch != subject.name {
        event.text = event.alarm.text(event.state, &subject.name);
        event.branch.clone_from(&subject.name);
    }
    event.management_ip = subject.management_ip;
    event.labels.clone_from(&subject.labels);
    event.via = None;
    if event.drill {
        check_in::after_drill(cx, ledger, event);
    }
    take_event(cx, ledger, posted, timing)
}
