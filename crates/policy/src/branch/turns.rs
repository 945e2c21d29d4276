//! Decides whose turn it is to use the WAN port: the tunnel's, or that of a service with
//! `owns_wan`, which takes the port away from Linux while it runs.

use std::time::Duration;

use vsup_model::time::Moment;

use super::services::Owners;
use super::{Access, Context};

const TO_COME_UP: Duration = Duration::from_secs(120);
/// Once the service that owns the WAN has been ready this long, it may be routing the host's
/// traffic, so a tunnel is tried over the host's routes.
const OWNER_SETTLED: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    /// The service that owns the WAN may run.
    #[default]
    Owner,
    Tunnel {
        began: Moment,
        up_at: Option<Moment>,
    },
    /// The tunnel's time on the WAN is over, and the service that owns the WAN has not started yet.
    Spent,
}

impl Turn {
    /// Decides whether the tunnel or the owning service gets the WAN, for a branch in maintenance
    /// that has a route to try. Calls `protected` only when its result affects the decision.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        owners: Owners,
        length: Duration,
        tunnel_up: bool,
        protected: impl FnOnce(&mut Context) -> bool,
    ) {
        let Owners::Down { due, urgent } = owners else {
            *self = Self::Owner;
            return;
        };
        if *self == Self::Owner || (*self == Self::Spent && !due) {
            *self = Self::Tunnel { began: cx.now, up_at: None };
        }
        if let Self::Tunnel { up_at, .. } = self
            && tunnel_up
        {
            up_at.get_or_insert(cx.now);
        }
        if let Some(end) = self.ends_at(length)
            && (urgent || (due && cx.reached(end) && !protected(cx)))
        {
            *self = Self::Spent;
        }
    }

    pub fn ends_at(self, length: Duration) -> Option<Moment> {
        match self {
            Self::Tunnel { began, up_at: None } => Some(began + TO_COME_UP),
            Self::Tunnel { up_at: Some(up_at), .. } => Some(up_at + length),
            Self::Owner | Self::Spent => None,
        }
    }

    /// Which network the tunnel may use now, in maintenance mode: WANs that vsup sets up, or only
    /// the host's routes. `None` if the tunnel must wait for the service that owns the WAN.
    pub fn access(self, cx: &mut Context, owners: Owners) -> Option<Access> {
        match (self, owners) {
            (Self::Tunnel { .. }, _) | (_, Owners::None) => Some(Access::Wans),
            (_, Owners::Ready { since }) => {
                cx.reached(since + OWNER_SETTLED).then_some(Access::HostRoutes)
            }
            (Self::Owner | Self::Spent, Owners::Down { .. } | Owners::Busy) => None,
        }
    }
}
