//! When there should be a tunnel, to whom, and who has the WAN.

use super::{Reach, Supervisor};
use crate::model::journal::Kind;
use crate::policy::Access;
use crate::policy::alarms::Destination;
use crate::policy::attempts::Want;
use crate::policy::connections::Connections;
use crate::policy::pass::Pass;
use crate::policy::services::Owners;
use crate::policy::turns::Turn;

impl Supervisor {
    pub(super) fn share_wan(&mut self, pass: &mut Pass) -> Owners {
        let owners = self.services.owners(pass);
        let entered = self.memory.maintenance.entered.as_ref();
        // With nothing to try, a turn for the tunnel would only delay the service.
        let Some(entered) = entered.filter(|_| self.equipment.missing.is_none()) else {
            self.turn = Turn::Owner;
            return owners;
        };
        if let (Owners::Ready { since }, Reach::Failing { .. }) = (owners, &self.reach)
            && !self.attempts.is_up()
            && (since < entered.at || pass.reached(since + self.settings.wan_turn))
        {
            pass.record(Kind::Mode, "stopping the WAN's owner: `reachable` is failing");
            self.services.doom_owners();
            return Owners::Busy;
        }
        let address = self.attempts.up().map(|tunnel| tunnel.address);
        let held = self.memory.maintenance.hold_until.is_some();
        let protected =
            |pass: &mut Pass| held || address.is_some_and(|ip| self.connections.protect(pass, ip));
        self.turn.advance(pass, owners, self.settings.wan_turn, address.is_some(), protected);
        owners
    }

    pub(super) fn drive_tunnel(&mut self, pass: &mut Pass, owners: Owners) {
        let want = self.tunnel_wanted(pass, owners);
        self.attempts.settle(pass, want.as_ref());
        if self.attempts.access().is_none() {
            self.connections = Connections::default();
        }
        if want.is_none() && !self.memory.maintenance.is_on() {
            self.attempts.forget_failures();
        }
    }

    fn tunnel_wanted(&mut self, pass: &mut Pass, owners: Owners) -> Option<Want> {
        let live = self.attempts.up().zip(self.attempts.access());
        let usable = self.equipment.missing.is_none();
        let as_it_is = live.map(|(_, access)| Want { access, only: None });
        let adopting = self.attempts.is_adopting();
        if let Some(access) = adopting {
            return Some(Want { access, only: None });
        }
        if self.memory.maintenance.is_on() {
            if !usable && !matches!(owners, Owners::Down { due: true, .. }) {
                return as_it_is;
            }
            let access = self.turn.access(pass, owners).filter(|_| usable);
            // A tunnel that works beside the owner is not given up for it.
            let beside_owner = as_it_is.filter(|want| {
                want.access == Access::HostRoutes && matches!(owners, Owners::Ready { .. })
            });
            return access.map(|access| Want { access, only: None }).or(beside_owner);
        }

        let access = if owners == Owners::None { Access::Wans } else { Access::HostRoutes };
        let drilling = self.memory.drills.is_running();
        let owed = self.memory.alarms.owed_controllers();
        let Some((tunnel, held_access)) = live else {
            let only = (!drilling).then_some(owed);
            let wanted = usable && only.as_ref().is_none_or(|owed| !owed.is_empty());
            return wanted.then_some(Want { access, only });
        };
        let in_the_way =
            held_access == Access::Wans && matches!(owners, Owners::Down { due: true, .. });
        let ordered =
            held_access == Access::Wans && matches!(owners, Owners::Down { urgent: true, .. });
        let key = tunnel.route.controller.key();
        // One dead intake must not keep the other controllers waiting.
        let to = Destination::Controller(key.clone());
        let stuck = self.memory.alarms.obstacle(&to).is_err() && owed.len() > 1;
        let working = (drilling || owed.contains(&key)) && !in_the_way;
        let held = self.memory.maintenance.hold_until.is_some();
        if working && !stuck || !ordered && (held || self.connections.protect(pass, tunnel.address))
        {
            return as_it_is;
        }
        if owed.is_empty() || in_the_way || !usable {
            return None;
        }
        self.attempts.move_on(pass);
        Some(Want { access, only: Some(owed) })
    }
}
