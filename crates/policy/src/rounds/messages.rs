//! What is wanted of the rounds, what they tell the initiator, and what it reports.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::journal::Entry;
use vsup_model::route::{Ports, Route, StepError};
use vsup_model::snapshot::ControllerKey;

use crate::route_list::Origin;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttemptId(pub u64);

#[derive(Clone, Debug)]
pub enum TunnelEvent {
    /// Another network path, tried in parallel, answered before the one in use. The attempt goes on
    /// over the new path, and closes its tunnel first if that is already up. Holds the new path's
    /// route, which may be the same route, and the error of the abandoned path.
    Overtaken(Box<Route>, StepError),
    /// The attempt is slow, but has not hung.
    Busy,
    /// The WAN, by its name, that the host's routes have chosen for the tunnel.
    HostWan(String),
    Up(IpAddr),
    /// The attempt failed, or its tunnel was lost.
    Down(StepError),
    /// There is evidence that the tunnel carries packets in both directions.
    Heard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    /// vsup may configure the snapshot's WAN interfaces for the tunnel.
    Wans,
    /// A service may own the WAN, so only the host's routes are used.
    HostRoutes,
}

/// A report from the initiator, the part of vsup that opens and closes tunnels.
#[derive(Clone, Debug)]
pub enum InitiatorReport {
    Tunnel(AttemptId, TunnelEvent),
    /// The tunnel is closed and the network is restored, as [`Command::Disconnect`] asked.
    Disconnected,
    /// Something other than vsup added a link, an address or a default route.
    NetworkGrew,
    /// A WAN that vsup is bringing up has become usable.
    WanReady,
    /// vsup is bringing these links up, which were down.
    LinksRaised(Vec<String>),
    Ports(Box<Ports>),
    /// vsup has sent and received so many more bytes on the WAN of this name.
    Traffic(String, u64),
    /// The beat that was last ordered has had its answer, or its time.
    Beaten(Box<crate::beats::Outcome>),
}

/// A command to the initiator, the part of vsup that opens and closes tunnels.
#[derive(Clone, Debug)]
pub enum Command {
    /// Ends any current attempt or tunnel, and starts this attempt.
    Connect(Box<Attempt>),
    /// Ends the attempt or tunnel, but keeps the WANs up for the next round.
    Backoff,
    /// Ends the attempt or tunnel, and undoes every change to the network.
    Disconnect,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub id: AttemptId,
    pub access: Access,
    pub route: Route,
    /// The routes to try in parallel with `route`, each with the delay before it starts.
    pub rivals: Vec<(Duration, Route)>,
    /// Whether the previous tunnel came up but then brought no answers from the controller.
    pub follows_one_way: bool,
    pub is_quiet: bool,
    pub proves_path_first: bool,
    /// Whether the attempt only proves its WAN, which need not be the best one.
    pub is_turn: bool,
    pub is_rescue: bool,
}

/// The action type of a state machine that uses [`Rounds`]. It must be able to carry tunnel
/// commands and journal entries.
pub trait Action: From<Command> + From<Entry> {}
impl<T: From<Command> + From<Entry>> Action for T {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    pub access: Access,
    /// The controllers that may be called. `None` means that any controller will do.
    pub only: Option<Vec<ControllerKey>>,
    pub wans: WanChoice,
    pub any_port: bool,
    /// Whether the branch is in maintenance mode. Only then may vsup disturb a link that the box
    /// has dialled.
    pub is_rescue: bool,
    /// Whether the tunnel is a routine one, as for a check-in, which must write nothing to flash.
    pub is_quiet: bool,
    /// Whether to test the path with full-size packets before the tunnel counts as up, so that the
    /// path does not change during a drill. A rescue skips the test, because its alarm is urgent.
    pub proves_path_first: bool,
}

/// The WANs that a tunnel may use, by their names in the snapshots.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum WanChoice {
    #[default]
    Any,
    /// These, with a snapshot's settings and not with remembered or guessed ones.
    AsWritten(Vec<String>),
    /// This one, with a snapshot's settings.
    Only(String),
    Except(Vec<String>),
}

impl WanChoice {
    pub(super) fn allows(&self, origin: Origin, route: &Route, wan: Option<String>) -> bool {
        match self {
            Self::Any => true,
            // On the host's routes, vsup does not choose the WAN.
            Self::AsWritten(_) if route.wan.is_none() => true,
            Self::AsWritten(names) => {
                origin == Origin::Snapshot && wan.is_some_and(|wan| names.contains(&wan))
            }
            Self::Only(only) => origin == Origin::Snapshot && wan.as_ref() == Some(only),
            Self::Except(withheld) => wan.is_none_or(|wan| !withheld.contains(&wan)),
        }
    }
}

impl Want {
    pub fn any(access: Access) -> Self {
        Self {
            access,
            only: None,
            wans: WanChoice::Any,
            any_port: false,
            is_rescue: false,
            is_quiet: false,
            proves_path_first: false,
        }
    }
}
