//! Decides when a tunnel is open, to which controller, and whether it or a service uses the WAN.

use std::net::IpAddr;

use vsup_model::journal::Kind;

use super::join_rules::Need;
use super::{Reachability, Supervisor};
use crate::branch::alarms::Destination;
use crate::branch::connections::Connections;
use crate::branch::services::Owners;
use crate::branch::turns::Turn;
use crate::branch::{Access, Context};
use crate::rounds::Want;

/// How urgently the services that own the WAN need the tunnel to release it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OwnerDemand {
    None,
    /// A service that owns the WAN is due to start, but can wait until a maintenance hold or an
    /// operator's login through the tunnel ends.
    Waiting,
    /// A service that owns the WAN is running, or an operator has asked to start one.
    Pressing,
}

impl OwnerDemand {
    fn of(owners: Owners, tunnel: Access) -> Self {
        match (tunnel, owners) {
            (Access::HostRoutes, _) | (_, Owners::None | Owners::Down { due: false, .. }) => {
                Self::None
            }
            (Access::Wans, Owners::Down { urgent: false, .. }) => Self::Waiting,
            (Access::Wans, Owners::Down { .. } | Owners::Busy | Owners::Ready { .. }) => {
                Self::Pressing
            }
        }
    }
}

impl Supervisor {
    pub(super) fn share_wan(&mut self, cx: &mut Context) -> Owners {
        let owners = self.services.owners(cx);
        let address = self.rounds.up().map(|tunnel| tunnel.address);
        // Give the tunnel the WAN only if it is up or can be tried. Otherwise the service that owns
        // the WAN would be delayed for nothing.
        let worth_a_turn = address.is_some() || self.can_connect() || self.is_join_due();
        let entered = match &self.state.maintenance.entered {
            Some(entered) if worth_a_turn => entered,
            Some(_) | None => {
                self.turn = Turn::Owner;
                return owners;
            }
        };
        if let (Owners::Ready { since }, Reachability::Failing { .. }, None) =
            (owners, &self.reachability, address)
            && (since < entered.at || cx.reached(since + self.settings.wan_turn))
        {
            cx.record(Kind::Mode, "stopping the WAN's owner: `reachable` is failing");
            self.services.stop_owners();
            return Owners::Busy;
        }
        let mut turn = self.turn;
        let length = self.settings.wan_turn;
        turn.advance(cx, owners, length, self.tunnel().is_some(), |cx| {
            self.is_protected(cx, address)
        });
        self.turn = turn;
        owners
    }

    pub(super) fn drive_tunnel(&mut self, cx: &mut Context, owners: Owners) {
        let in_maintenance = self.state.maintenance.is_on();
        if in_maintenance
            || self.state.drills.wants_tunnel()
            || self.state.check_ins.summoner().is_some()
        {
            self.rounds.end_metered_turn(cx);
            self.rounds.end_quiet();
        }
        let owner_runs = matches!(owners, Owners::Busy | Owners::Ready { .. })
            && !self.services.awaits_owner_report();
        let want = match self.rounds.is_adopting() {
            Some(Access::Wans) if owner_runs => None,
            Some(access) => Some(Want::any(access)),
            None if self.yields_to_joining() => None,
            None if in_maintenance => {
                let want =
                    |access| Want { any_port: self.any_port, is_rescue: true, ..Want::any(access) };
                self.access_for_rescue(cx, owners).map(want)
            }
            // A routine call from a cloned disk would take the original's tunnel.
            None if matches!(self.need_to_join(), Need::Unknown | Need::Moved(_))
                && !self.rounds.is_up() =>
            {
                None
            }
            None => self.want_outside_maintenance(cx, owners),
        };
        if in_maintenance && want.is_some() {
            self.leave_failing_intake(cx);
        }
        self.rounds.settle(cx, want.as_ref());
        if self.rounds.access().is_none() {
            self.connections = Connections::default();
            self.state.alarms.forget_left_intakes();
        }
        if want.is_none() && (!in_maintenance || self.is_join_due()) {
            self.rounds.forget_failures();
        }
    }

    /// Switches to another controller if the connected one keeps failing to accept alarms. A tunnel
    /// can work while the controller daemon is down, because charon runs separately.
    fn leave_failing_intake(&mut self, cx: &mut Context) {
        let Some((tunnel, deadline)) = self.rounds.up().zip(self.state.alarms.intake_deadline())
        else {
            return;
        };
        let controller = tunnel.route.controller.key();
        let address = tunnel.address;
        if self.can_connect()
            && self.could_reopen(tunnel)
            && self.rounds.controllers().iter().any(|other| *other != controller)
            && cx.reached(deadline)
            && !self.is_protected(cx, Some(address))
        {
            self.rounds.pass_over(cx, self.state.alarms.leave_intake(controller));
        }
    }

    /// The network access that the tunnel gets in maintenance mode, when a tunnel is wanted
    /// whenever the services that own the WAN allow it. `None` means no tunnel.
    fn access_for_rescue(&self, cx: &mut Context, owners: Owners) -> Option<Access> {
        if self.services.awaits_owner_report() {
            return self.rounds.access();
        }
        let room = self.turn.access(cx, owners);
        let live = if self.rounds.is_up() { self.rounds.access() } else { None };
        let beside_owner = live == Some(Access::HostRoutes);
        if self.can_connect() {
            // Keep a tunnel that works over the host's routes while the service that owns the WAN
            // is ready.
            let keeps_tunnel = beside_owner && matches!(owners, Owners::Ready { .. });
            if room.is_none() && keeps_tunnel { live } else { room }
        } else {
            // A new tunnel cannot be opened, so keep the existing one until a service needs the
            // WAN.
            let keeps_tunnel =
                room == Some(Access::Wans) || (beside_owner && self.turn != Turn::Spent);
            if keeps_tunnel { live } else { None }
        }
    }

    /// Decides which tunnel, if any, the branch wants outside maintenance mode. It opens one only
    /// for a drill, a check-in, undelivered alarm events or a summons (a controller's request for a
    /// tunnel).
    fn want_outside_maintenance(&mut self, cx: &mut Context, owners: Owners) -> Option<Want> {
        let access = if owners == Owners::None { Access::Wans } else { Access::HostRoutes };
        let drilling = self.state.drills.wants_tunnel() || self.kit.wants_tunnel();
        let backlogged = self.state.alarms.controllers_with_backlog();
        let called = self.state.check_ins.wanted().cloned();
        let Some((tunnel, live_access)) = self.rounds.up().zip(self.rounds.access()) else {
            let is_quiet =
                !drilling && called.is_some() && self.state.check_ins.summoner().is_none();
            let only = called.map_or(backlogged, |controller| vec![controller]);
            let wanted = self.can_connect() && (drilling || !only.is_empty());
            if !wanted {
                return None;
            }
            return Some(Want {
                only: (!drilling).then_some(only),
                wans: self.wans_for_a_call(cx, drilling),
                is_quiet,
                proves_path_first: true,
                ..Want::any(access)
            });
        };

        let controller = tunnel.route.controller.key();
        let address = tunnel.address;
        let has_work =
            drilling || (backlogged.contains(&controller) && !self.is_overdrawn(cx, tunnel));
        let is_called = called.as_ref() == Some(&controller);
        let delays_check_in =
            self.state.check_ins.next_call().is_some_and(|next| *next != controller);
        // Do not stay connected to a controller that fails to accept alarms while other controllers
        // wait for alarms or a check-in.
        let failing = self.state.alarms.backlog(&Destination::Controller(controller)).is_err();
        let holds_others_up = failing && (backlogged.len() > 1 || delays_check_in);
        let useful = is_called || (has_work && !holds_others_up);
        let demand = OwnerDemand::of(owners, live_access);
        let stays = match demand {
            OwnerDemand::None => useful || self.is_protected(cx, Some(address)),
            OwnerDemand::Waiting => self.is_protected(cx, Some(address)),
            OwnerDemand::Pressing => false,
        };
        if stays {
            return Some(Want::any(live_access));
        }
        if demand != OwnerDemand::None
            || backlogged.is_empty()
            || delays_check_in
            || !self.can_connect()
        {
            return None;
        }
        self.rounds.move_on(cx);
        let wans = self.wans_for_a_call(cx, false);
        Some(Want { only: Some(backlogged), wans, ..Want::any(access) })
    }

    /// Whether the tunnel must stay open, because an operator has set a hold or someone may be
    /// logged in at the management IP.
    fn is_protected(&mut self, cx: &mut Context, address: Option<IpAddr>) -> bool {
        self.state.maintenance.hold_until.is_some()
            || address.is_some_and(|address| self.connections.protect(cx, address))
    }

    fn can_connect(&self) -> bool {
        self.prerequisites.missing.is_none()
    }
}
