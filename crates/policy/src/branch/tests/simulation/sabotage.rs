//! Faults planted at the supervisor's boundary. Each looks like a bug, which a rule must catch.

use std::time::Duration;

use vsup_model::alarm::{AlarmState, Delivery};
use vsup_model::change::Change;
use vsup_model::status::{Status, TunnelState};
use vsup_model::time::Moment;

use super::rules::Rule;
use super::schedule::{Due, Schedule};
use crate::branch::alarms::Destination;
use crate::branch::{Access, Action, ChangeOrder, Event, Order, ServiceEvent, TunnelEvent};
use crate::rounds::Command;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    CountsNoCrash,
    EntersLate,
    LeavesEarly,
    IgnoresNeeds,
    BacksOffTooLong,
    NeverBacksOff,
    IgnoresLogins,
    ShortensTurns,
    InventsTraffic,
    IgnoresHolds,
    StartsTwice,
    ConnectsTwice,
    AlwaysSetsUpWans,
    NewIdOnEachSend,
    CountsDown,
    LosesClears,
    LosesRaises,
    ShowsStaleAddress,
    Oversleeps,
    ForgetsMode,
    ForgetsWhoWasTold,
    ForgetsChange,
    UndoesEarly,
    ConfirmsUnasked,
}

use Sabotage::*;

impl Sabotage {
    pub const CAUGHT_BY: [(Self, Rule); 25] = [
        (CountsNoCrash, Rule::Window),
        (EntersLate, Rule::Entering),
        (LeavesEarly, Rule::Leaving),
        (IgnoresNeeds, Rule::NeedsFirst),
        (BacksOffTooLong, Rule::RetriedInTime),
        (NeverBacksOff, Rule::Backoff),
        (IgnoresLogins, Rule::TunnelKept),
        (ShortensTurns, Rule::WanTurn),
        (InventsTraffic, Rule::OneWayTunnelRebuilt),
        (IgnoresHolds, Rule::Hold),
        (IgnoresHolds, Rule::Leaving),
        (StartsTwice, Rule::OneRun),
        (ConnectsTwice, Rule::OneAttempt),
        (AlwaysSetsUpWans, Rule::NoWanBesideOwner),
        (NewIdOnEachSend, Rule::StableIds),
        (CountsDown, Rule::EventOrder),
        (LosesClears, Rule::AllCleared),
        (LosesRaises, Rule::Rescue),
        (ShowsStaleAddress, Rule::ManagementIp),
        (Oversleeps, Rule::NoMissedDeadline),
        (ForgetsMode, Rule::Leaving),
        (ForgetsWhoWasTold, Rule::AllCleared),
        (ForgetsChange, Rule::UndoneInTime),
        (UndoesEarly, Rule::UndoneForAReason),
        (ConfirmsUnasked, Rule::ConfirmedForAReason),
    ];
}

pub fn event(sabotage: Option<Sabotage>, event: &mut Event) {
    let Some(sabotage) = sabotage else { return };
    match (sabotage, &mut *event) {
        (CountsNoCrash, Event::Service(_, ServiceEvent::Failed { need_was_down, .. })) => {
            *need_was_down = true;
        }
        (EntersLate, Event::Configured(config)) => config.maintenance.restarts += 1,
        (LeavesEarly, Event::Configured(config)) => config.maintenance.recover_after /= 2,
        (ShortensTurns, Event::Configured(config)) => config.maintenance.wan_turn /= 2,
        (IgnoresNeeds | BacksOffTooLong | NeverBacksOff, Event::Configured(config)) => {
            for service in config.services.iter_mut().map(std::sync::Arc::make_mut) {
                match sabotage {
                    IgnoresNeeds => service.needs.clear(),
                    BacksOffTooLong => service.restart.max_delay *= 2,
                    _ => service.restart.delay /= 10,
                }
            }
        }
        (IgnoresLogins, Event::Connections(open)) => open.clear(),
        (InventsTraffic, Event::Tick) => {
            *event = Event::Tunnel(Default::default(), TunnelEvent::Heard);
        }
        _ => {}
    }
}

pub fn order(sabotage: Option<Sabotage>, order: Order) -> Order {
    match (sabotage, order) {
        (Some(IgnoresHolds), Order::Hold(_)) => Order::Release,
        (Some(ConfirmsUnasked), Order::Change(ChangeOrder::Undo)) => {
            Order::Change(ChangeOrder::Confirm)
        }
        (_, order) => order,
    }
}

pub fn actions(sabotage: Option<Sabotage>, actions: &mut Vec<Action>, schedule: &mut Schedule) {
    let Some(sabotage) = sabotage else { return };
    for mut action in std::mem::take(actions) {
        match (sabotage, &mut action) {
            (StartsTwice, Action::Start { service, .. }) => {
                actions.push(Action::Start { service: service.clone(), is_ordered: false })
            }
            (ConnectsTwice, Action::Tunnel(Command::Connect(attempt))) => {
                actions.push(Action::Tunnel(Command::Connect(attempt.clone())));
            }
            (AlwaysSetsUpWans, Action::Tunnel(Command::Connect(attempt))) => {
                attempt.access = Access::Wans
            }
            (NewIdOnEachSend, Action::Send { event, .. }) => event.id += &schedule.now.to_string(),
            (CountsDown, Action::Send { event, .. }) => event.seq = 1_000_000 - event.seq,
            (
                LosesClears | LosesRaises,
                Action::Send { to: to @ Destination::Controller(_), event },
            ) if (event.state == AlarmState::Cleared) == (sabotage == LosesClears) => {
                let to = to.clone();
                let id = event.id.clone();
                let outcome = Delivery::Accepted;
                schedule.after(1, Due::Plain(Event::Delivered { to, id, outcome }));
                continue;
            }
            _ => {}
        }
        actions.push(action);
    }
}

pub fn status(sabotage: Option<Sabotage>, status: &mut Status) {
    if sabotage == Some(ShowsStaleAddress) && status.tunnel.state == TunnelState::Connecting {
        status.tunnel.management_ip = Some([10, 255, 1, 1].into());
    }
}

pub fn deadline(sabotage: Option<Sabotage>, deadline: Option<Moment>) -> Option<Moment> {
    let late = Duration::from_secs(u64::from(sabotage == Some(Oversleeps)));
    deadline.map(|at| at + late)
}

pub fn change(
    sabotage: Option<Sabotage>,
    record: Option<(Change, bool)>,
) -> Option<(Change, bool)> {
    match (sabotage, record?) {
        (Some(ForgetsChange), _) => None,
        (Some(UndoesEarly), (change, _)) => Some((change, true)),
        (_, record) => Some(record),
    }
}

pub fn stored(sabotage: Option<Sabotage>, json: String) -> String {
    match sabotage {
        Some(ForgetsMode) => json.replace(r#""entered":"#, r#""unknown":"#),
        Some(ForgetsWhoWasTold) => json.replace(r#""controllers":"#, r#""unknown":"#),
        _ => json,
    }
}
