//! When there should be a tunnel, to whom, and who has the WAN.

use std::net::IpAddr;

use super::{Reach, Supervisor};
use crate::branch::policy::Access;
use crate::branch::policy::Pass;
use crate::branch::policy::alarms::Destination;
use crate::branch::policy::connections::Connections;
use crate::branch::policy::services::Owners;
use crate::branch::policy::turns::Turn;
use crate::ipsec::rounds::Want;
use crate::model::journal::Kind;

/// How much the WAN's owners need the tunnel out of their way.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    None,
    /// One is due to start, but waits for a hold or a login.
    Waiting,
    /// One runs, or an operator has started it.
    Pressing,
}

impl Claim {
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
    pub(super) fn share_wan(&mut self, pass: &mut Pass) -> Owners {
        let owners = self.services.owners(pass);
        let address = self.attempts.up().map(|tunnel| tunnel.address);
        // With no tunnel and nothing to try, a turn would only delay the service.
        let worth_a_turn = address.is_some() || self.can_connect();
        let Some(entered) = self.memory.maintenance.entered.as_ref().filter(|_| worth_a_turn)
        else {
            self.turn = Turn::Owner;
            return owners;
        };
        if let (Owners::Ready { since }, Reach::Failing { .. }, None) =
            (owners, &self.reach, address)
            && (since < entered.at || pass.reached(since + self.settings.wan_turn))
        {
            pass.record(Kind::Mode, "stopping the WAN's owner: `reachable` is failing");
            self.services.doom_owners();
            return Owners::Busy;
        }
        let (mut turn, length) = (self.turn, self.settings.wan_turn);
        turn.advance(pass, owners, length, address.is_some(), |pass| {
            self.is_protected(pass, address)
        });
        self.turn = turn;
        owners
    }

    pub(super) fn drive_tunnel(&mut self, pass: &mut Pass, owners: Owners) {
        let in_maintenance = self.memory.maintenance.is_on();
        let want = match self.attempts.is_adopting() {
            Some(access) => Some(Want::any(access)),
            None if in_maintenance => self.access_for_rescue(pass, owners).map(Want::any),
            None => self.want_for_errands(pass, owners),
        };
        self.attempts.settle(pass, want.as_ref());
        if self.attempts.access().is_none() {
            self.connections = Connections::default();
        }
        if want.is_none() && !in_maintenance {
            self.attempts.forget_failures();
        }
    }

    /// In maintenance there is a tunnel whenever the owners leave room for one.
    fn access_for_rescue(&self, pass: &mut Pass, owners: Owners) -> Option<Access> {
        let room = self.turn.access(pass, owners);
        let live = self.attempts.access().filter(|_| self.attempts.is_up());
        let beside_owner = live == Some(Access::HostRoutes);
        if self.can_connect() {
            // A tunnel that works beside a ready owner is not given up for it.
            room.or(live.filter(|_| beside_owner && matches!(owners, Owners::Ready { .. })))
        } else {
            // This tunnel is the last, so it goes only when an owner needs the WAN.
            live.filter(|_| {
                room == Some(Access::Wans) || (beside_owner && self.turn != Turn::Spent)
            })
        }
    }

    /// Outside maintenance, a tunnel is for a drill or for events that a controller is owed.
    fn want_for_errands(&mut self, pass: &mut Pass, owners: Owners) -> Option<Want> {
        let access = if owners == Owners::None { Access::Wans } else { Access::HostRoutes };
        let drilling = self.memory.drills.is_running();
        let owed = self.memory.alarms.owed_controllers();
        let Some((tunnel, live_access)) = self.attempts.up().zip(self.attempts.access()) else {
            let wanted = self.can_connect() && (drilling || !owed.is_empty());
            return wanted.then(|| Want { access, only: (!drilling).then_some(owed) });
        };

        let (controller, address) = (tunnel.route.controller.key(), tunnel.address);
        let has_errand = drilling || owed.contains(&controller);
        // One dead intake must not keep the other controllers waiting.
        let failing = self.memory.alarms.obstacle(&Destination::Controller(controller)).is_err();
        let useful = has_errand && !(failing && owed.len() > 1);
        let claim = Claim::of(owners, live_access);
        let stays = match claim {
            Claim::None => useful || self.is_protected(pass, Some(address)),
            Claim::Waiting => self.is_protected(pass, Some(address)),
            Claim::Pressing => false,
        };
        if stays {
            return Some(Want::any(live_access));
        }
        if claim != Claim::None || owed.is_empty() || !self.can_connect() {
            return None;
        }
        self.attempts.move_on(pass);
        Some(Want { access, only: Some(owed) })
    }

    /// Whether there is a hold, or someone may be logged in at the management IP.
    fn is_protected(&mut self, pass: &mut Pass, address: Option<IpAddr>) -> bool {
        self.memory.maintenance.hold_until.is_some()
            || address.is_some_and(|address| self.connections.protect(pass, address))
    }

    fn can_connect(&self) -> bool {
        self.equipment.missing.is_none()
    }
}
