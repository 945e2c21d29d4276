//! What an operator's order changes in one branch's ledger.

use std::time::Duration;

use vsup_model::alarm::{Ack, Alarm};
use vsup_model::check_in::Summons;
use vsup_model::time::{WallTime, brief};
use vsup_policy::context::Context;

use super::incident::IncidentId;
use super::ledger::Ledger;
use super::mute::{Mute, MuteId};
use super::publishing::{Audience, Published};
use super::record::Latest;

pub enum Order {
    Acknowledge {
        alarms: AlarmChoice,
        note: String,
    },
    Clear(AlarmChoice),
    /// A length of zero ends a summons.
    Summon(Duration),
    /// Applies only to a branch that is summoned.
    EndSummons,
    Mute(Box<Mute>),
    /// Only tells the history of a branch that lists this mute that it has ended.
    Unmute(MuteId),
}

/// Which of a branch's active alarms an order is for. By default, that is all of them.
#[derive(Clone, Default)]
pub struct AlarmChoice {
    pub alarm: Option<Alarm>,
    pub incident: Option<IncidentId>,
    /// Leaves out the alarms that were raised after this time, which the operator has not seen.
    pub as_of: Option<WallTime>,
}

pub struct Done {
    pub alarms: Vec<Alarm>,
    /// What was done, for the history and the audit log.
    pub what: String,
}

impl Order {
    /// Returns `None` if the order does not apply to this branch.
    pub fn apply(&self, cx: &mut Context, ledger: &mut Ledger, who: &str) -> Option<Done> {
        let (alarms, what) = match self {
            Self::Acknowledge { alarms, note } => {
                let ack = Ack { who: who.into(), time: cx.wall, note: note.clone() };
                let alarms = acknowledge(cx, ledger, alarms, &ack);
                let colon = if note.is_empty() { "" } else { ": " };
                let what = format!("acknowledged {}{colon}{note}", names(&alarms)?);
                (alarms, what)
            }
            Self::Clear(alarms) => {
                let alarms = dismiss(cx, ledger, alarms);
                let what = format!("cleared {}", names(&alarms)?);
                (alarms, what)
            }
            Self::Summon(length) => {
                summon(cx, ledger, *length)?;
                let what = format!("summoned for {}", brief(*length));
                (Vec::new(), if length.is_zero() { "ended the summons".into() } else { what })
            }
            Self::EndSummons => {
                let record = &ledger.record;
                let is_in_force = record.summoned_until.is_some_and(|end| end > cx.wall);
                let is_summoned = record.summons.map_or(is_in_force, |next| next.seconds > 0);
                return is_summoned.then(|| Self::Summon(Duration::ZERO).apply(cx, ledger, who))?;
            }
            Self::Mute(mute) => {
                ledger.list_mute(mute.id.clone());
                (Vec::new(), describe_mute(mute))
            }
            Self::Unmute(id) => {
                ledger.record.mutes.take(id)?;
                (Vec::new(), format!("unmuted {id}"))
            }
        };
        ledger.note(cx.wall, format!("{what} (by {who})"));
        Some(Done { alarms, what })
    }
}

impl AlarmChoice {
    fn includes(&self, latest: &Latest) -> bool {
        self.alarm.is_none_or(|alarm| alarm == latest.event.alarm)
            && (self.incident.is_none() || self.incident == latest.incident)
            && self.as_of.is_none_or(|time| latest.since <= time)
    }
}

/// This leaves the note out, which may tell of branches that the reader may not see.
pub fn describe_mute(Mute { id, starts_at, ends_at, .. }: &Mute) -> String {
    format!("muted from {} to {}, as {id}", starts_at.plain(), ends_at.plain())
}

/// Has the branch check in, and then keep its tunnel open for `length`. Returns `None` if the
/// branch would not hear of that.
pub fn summon(cx: &mut Context, ledger: &mut Ledger, length: Duration) -> Option<()> {
    ledger.record.check_in.as_ref().filter(|_| ledger.subject.via.is_none())?;
    ledger.record.summons = Some(Summons { id: cx.rng.u32(1..).into(), seconds: length.as_secs() });
    Some(())
}

/// Returns the alarms that are now acknowledged. One-off alarms are also cleared.
fn acknowledge(
    cx: &mut Context,
    ledger: &mut Ledger,
    choice: &AlarmChoice,
    ack: &Ack,
) -> Vec<Alarm> {
    let chosen = ledger.record.active().filter(|latest| choice.includes(latest));
    let chosen = Vec::from_iter(chosen.map(|latest| latest.event.alarm));
    for latest in ledger.record.alarms.values_mut() {
        let would_erase_note = ack.note.is_empty()
            && latest.ack.as_ref().is_some_and(|earlier| !earlier.note.is_empty());
        if !chosen.contains(&latest.event.alarm) || would_erase_note {
            continue;
        }
        let earlier = latest.ack.replace(ack.clone());
        let is_news = earlier.is_none_or(|it| (&it.who, &it.note) != (&ack.who, &ack.note));
        if is_news && !latest.is_muted {
            let mut event = latest.with_ack();
            event.id = cx.new_event_id();
            event.text = format!("Acknowledged by {ack}. {}", event.text);
            let audience = Audience::AckTakers { only_scoped: latest.is_withheld };
            ledger.published.push(Published { event, audience, time: cx.wall });
        }
    }
    for alarm in chosen.iter().filter(|alarm| alarm.is_one_off()) {
        ledger.clear_one(cx, *alarm, "it was acknowledged");
    }
    chosen
}

/// Clears alarms, and keeps the controller from raising its own again before the branch has called.
fn dismiss(cx: &mut Context, ledger: &mut Ledger, choice: &AlarmChoice) -> Vec<Alarm> {
    // A branch is cut off only while it is in maintenance.
    let ends_maintenance =
        ledger.record.raised(Alarm::Maintenance).is_some_and(|latest| choice.includes(latest));
    let is_chosen = |latest: &Latest| {
        choice.includes(latest) || (ends_maintenance && latest.event.alarm == Alarm::CutOff)
    };
    let cleared = ledger.clear(cx, is_chosen, "an operator cleared it");
    let dismissed = &mut ledger.record.dismissed;
    dismissed.extend(cleared.iter().filter(|alarm| alarm.is_raised_by_controller()));
    // The operator knows that this branch does not call, so its silence would be no news.
    dismissed.extend(cleared.contains(&Alarm::CutOff).then_some(Alarm::Silent));
    cleared
}

fn names(alarms: &[Alarm]) -> Option<String> {
    (!alarms.is_empty()).then(|| alarms.iter().map(Alarm::name).collect::<Vec<_>>().join(", "))
}
