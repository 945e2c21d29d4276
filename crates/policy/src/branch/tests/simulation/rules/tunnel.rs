//! Attempts, the life of a tunnel, and who has the WAN.

use std::net::IpAddr;
use std::time::Duration;

use vsup_model::alarm::Delivery;
use vsup_model::route::Route;
use vsup_model::snapshot::ControllerKey;
use vsup_model::status::{Status, TunnelState};
use vsup_model::time::Moment;

use super::services::{Owners, Services};
use super::{Facts, MINUTE, Rule, Verdict, require};
use crate::branch::alarms::Destination;
use crate::branch::{Access, Action, AttemptId, Event, TunnelEvent};
use crate::rounds;
use crate::rounds::Command;

const HUNG_AFTER: Duration = Duration::from_secs(20);
const INTAKE_LIMIT: Duration = Duration::from_secs(30);
/// The earliest that a tunnel may be declared one-way: three alarm re-sends at the shortest
/// interval.
const ONE_WAY_AT_THE_EARLIEST: Duration = Duration::from_secs(3 * 48);
const ONE_WAY_AT_THE_LATEST: Duration = Duration::from_secs(4 * 60);

#[derive(Default)]
pub struct Tunnel {
    attempt: Option<Attempt>,
    last_id: u64,
    /// The access that the tunnel holds, from a `Connect` until `Disconnected`.
    holds: Option<Access>,
    closing: bool,
    /// Since when a tunnel has been needed without any attempt to open one.
    idle_since: Option<Moment>,
    turn: Option<Turn>,
    /// Whether a service that owns the WAN is running, or was when this step began.
    owner_ran: bool,
}

struct Attempt {
    id: AttemptId,
    controller: ControllerKey,
    began: Moment,
    address: Option<IpAddr>,
    heard_at: Moment,
    unanswered_since: Option<Moment>,
    /// Since when the controller's alarm endpoint has answered no delivery.
    failing_since: Option<Moment>,
    logged_in: bool,
}

/// The tunnel's turn on the WAN: the branch is in maintenance, and every service that owns the WAN
/// is down.
#[derive(Clone, Copy, Debug)]
struct Turn {
    began: Moment,
    up_at: Option<Moment>,
    /// The turn has run its time, or an operator has cut it short.
    may_end: bool,
}

impl Tunnel {
    pub fn up(&self) -> Option<(&ControllerKey, IpAddr)> {
        let attempt = self.attempt.as_ref()?;
        Some((&attempt.controller, attempt.address?))
    }

    pub fn is_off(&self) -> bool {
        self.holds.is_none()
    }

    pub fn adopted(&mut self, now: Moment, id: AttemptId, route: &Route, access: Access) {
        self.attempt = Some(Attempt {
            id,
            controller: route.controller.key(),
            began: now,
            address: None,
            heard_at: now,
            unanswered_since: None,
            failing_since: None,
            logged_in: false,
        });
        self.last_id = id.0;
        self.holds = self.holds.filter(|held| *held == Access::Wans).or(Some(access));
    }

    pub fn hear(&mut self, now: Moment, event: &Event) {
        if let (Event::Delivered { to: Destination::Controller(_), outcome, .. }, Some(attempt)) =
            (event, &mut self.attempt)
        {
            attempt.failing_since = matches!(outcome, Delivery::Failed(_))
                .then(|| attempt.failing_since.unwrap_or(now));
        }
        match (event, &mut self.attempt) {
            (Event::Tunnel(id, TunnelEvent::Up(address)), Some(attempt)) if attempt.id == *id => {
                attempt.address = Some(*address);
                attempt.heard_at = now;
            }
            (Event::Tunnel(id, TunnelEvent::Overtaken(route, _)), Some(attempt))
                if attempt.id == *id =>
            {
                attempt.controller = route.controller.key();
                attempt.began = now;
            }
            (Event::Tunnel(id, TunnelEvent::Down(_)), Some(attempt)) if attempt.id == *id => {
                self.attempt = None;
            }
            (
                Event::Tunnel(_, TunnelEvent::Heard)
                | Event::Delivered {
                    to: Destination::Controller(_),
                    outcome: Delivery::Accepted | Delivery::Refused(_),
                    ..
                },
                Some(attempt),
            ) => {
                attempt.heard_at = now;
                attempt.unanswered_since = None;
            }
            (Event::Connections(open), Some(attempt)) => attempt.logged_in = !open.is_empty(),
            (Event::Disconnected, _) => {
                self.holds = None;
                self.closing = false;
            }
            _ => {}
        }
    }

    pub fn advance(&mut self, facts: Facts, owners: Owners) {
        let now = facts.now;
        let is_up = self.up().is_some();
        self.owner_ran |= owners.running;
        if !(facts.in_maintenance && (facts.can_connect || is_up) && owners.exist) || owners.running
        {
            self.turn = None;
            return;
        }
        let turn = self.turn.get_or_insert(Turn { began: now, up_at: None, may_end: false });
        turn.up_at = turn.up_at.or(is_up.then_some(now));
        let end = turn.up_at.map_or(turn.began + 2 * MINUTE, |at| at + facts.wan_turn);
        turn.may_end |= owners.ordered || end <= now;
    }

    pub fn see(&mut self, facts: Facts, services: &Services, action: &Action) -> Verdict {
        match action {
            Action::Tunnel(Command::Connect(attempt)) => {
                let rounds::Attempt { id, route, access, rivals, .. } = &**attempt;
                let over_wans = rivals.iter().any(|(_, rival)| rival.wan.is_some());
                require!(
                    !over_wans || *access == Access::Wans,
                    Rule::NoWanBesideOwner,
                    "a rival has a WAN"
                );
                require!(!self.closing, Rule::OneAttempt, "the last one is still closing");
                require!(id.0 > self.last_id, Rule::OneAttempt, "{id:?} is used again");
                let beside_owner = *access == Access::Wans && services.owners().running;
                require!(!beside_owner, Rule::NoWanBesideOwner, "{route} sets up its WAN");
                self.supersede(facts, services.owners())?;
                self.adopted(facts.now, *id, route, *access);
                self.idle_since = None;
            }
            Action::Tunnel(Command::Backoff) => self.supersede(facts, services.owners())?,
            Action::Tunnel(Command::Disconnect) => {
                self.end(facts, services.owners())?;
                self.closing = true;
            }
            Action::Start { service, .. } if service.owns_wan && !services.owners().running => {
                let name = &service.name;
                let turn = self.turn.take();
                require!(self.holds != Some(Access::Wans), Rule::NoWanBesideOwner, "{name} starts");
                require!(
                    turn.is_none_or(|turn| turn.may_end),
                    Rule::WanTurn,
                    "{name} cuts {turn:?}"
                );
            }
            Action::Send { to: Destination::Controller(_), .. } => {
                if let Some(attempt) = &mut self.attempt {
                    attempt.unanswered_since.get_or_insert(facts.now);
                }
            }
            Action::Exit => {
                require!(self.is_off(), Rule::Shutdown, "the network is not as it was");
            }
            _ => {}
        }
        Ok(())
    }

    pub fn review(&mut self, facts: Facts, owners: Owners, status: &Status) -> Verdict {
        let now = facts.now;
        let shown = &status.tunnel;
        let address = self.up().map(|(_, address)| address);
        let agrees = shown.management_ip == address
            && (shown.state == TunnelState::Up) == address.is_some()
            && (shown.state == TunnelState::Off) == self.is_off();
        require!(agrees, Rule::ManagementIp, "{shown:?}, against {address:?}");
        self.owner_ran = owners.running;
        if facts.shutting_down {
            return Ok(());
        }
        let keeps_wans = self.holds == Some(Access::Wans) && !self.closing;
        require!(!(keeps_wans && owners.running), Rule::NoWanBesideOwner, "the WANs stay set up");

        let has_wan = !owners.exist || self.turn.is_some_and(|turn| !turn.may_end);
        let called_for = facts.in_maintenance && facts.can_connect && has_wan && !self.closing;
        require!(!(called_for && self.is_off()), Rule::TunnelRetried, "no tunnel is tried");
        let idle = called_for && self.attempt.is_none();
        self.idle_since = idle.then(|| self.idle_since.unwrap_or(now));
        let rested = self.idle_since.map(|since| now.since(since)).unwrap_or_default();
        require!(rested <= MINUTE, Rule::TunnelRetried, "no attempt for {rested:?}");
        if let Some(attempt) = &self.attempt {
            let hung = attempt.address.is_none() && now.since(attempt.began) > HUNG_AFTER;
            require!(!hung, Rule::TunnelRetried, "{:?} hangs", attempt.id);
            let silence = attempt.unanswered_since.map(|at| now.since(at)).unwrap_or_default();
            require!(
                silence <= ONE_WAY_AT_THE_LATEST,
                Rule::OneWayTunnelRebuilt,
                "for {silence:?}"
            );
        }
        Ok(())
    }

    /// Checks a switch to the next route. Interrupting a running attempt needs a valid reason.
    fn supersede(&mut self, facts: Facts, owners: Owners) -> Verdict {
        if let Some(attempt) = self.attempt.as_ref().filter(|attempt| attempt.address.is_none()) {
            let age = facts.now.since(attempt.began);
            require!(age >= HUNG_AFTER, Rule::OneAttempt, "{:?} is only {age:?} old", attempt.id);
        }
        self.end(facts, owners)
    }

    fn end(&mut self, facts: Facts, owners: Owners) -> Verdict {
        let Some(tunnel) = self.attempt.take().filter(|attempt| attempt.address.is_some()) else {
            return Ok(());
        };
        if !facts.can_connect {
            self.turn = None;
        }
        let one_way = facts.now.since(tunnel.heard_at) >= ONE_WAY_AT_THE_EARLIEST;
        if one_way || facts.shutting_down || owners.ordered || self.owner_ran {
            return Ok(());
        }
        require!(!tunnel.logged_in, Rule::TunnelKept, "someone is logged in");
        require!(!facts.held, Rule::TunnelKept, "there is a hold");
        let is_unheard = tunnel.failing_since.is_some_and(|at| facts.now.since(at) >= INTAKE_LIMIT);
        require!(
            !facts.in_maintenance || owners.exist || is_unheard,
            Rule::TunnelKept,
            "it is in maintenance"
        );
        Ok(())
    }
}
