//! A route to a controller (a snapshot, one of its controllers and a WAN), and the steps at which
//! opening a tunnel over it can fail.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::name::{InterfaceName, SnapshotName};
use super::snapshot::{Controller, ControllerKey, Snapshot};
use super::wan::Wan;

/// The error text for a failure at [`Step::Ike`] in which the controller sent no reply at all.
pub const NO_ANSWER: &str = "no answer from the controller";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub name: SnapshotName,
    pub snapshot: Arc<Snapshot>,
    pub controller: Controller,
    /// The WAN to set up for the tunnel. If `None`, the host's routes are used as they are.
    pub wan: Option<Wan>,
}

impl Route {
    pub fn is_metered(&self) -> bool {
        self.wan.as_ref().is_some_and(|wan| wan.metered.is_some())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.controller.key().0)?;
        if let Some(wan) = &self.wan {
            write!(out, " over {wan}")?;
        }
        if &*self.name != SnapshotName::POSTSTAGING {
            write!(out, " with {}", self.name)?;
        }
        Ok(())
    }
}

/// How the tunnel's packets leave the box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// Through the box's own routes and firewall.
    #[serde(rename = "udp")]
    Box,
    #[serde(rename = "udp-beside")]
    Beside,
}

/// The transport that carries the tunnel's packets, and how they leave the box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Carrier {
    Udp,
    UdpBeside,
    Tls,
    TlsBeside,
}

super::text::display_as_serialized!(Carrier);

/// What the box has learned about its network ports, in addition to what the snapshots say. Ports
/// are identified by their current interface names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    /// Maps the interface name that a snapshot gives to the port's present name, for each port that
    /// has been renamed.
    pub renamed: BTreeMap<InterfaceName, InterfaceName>,
    /// The settings of the WANs that have carried a tunnel before, to try if the snapshot's WANs
    /// fail.
    pub remembered: Vec<Wan>,
    /// The ports on which the box's own DHCP client has a lease, to ask anew in a rescue.
    pub leased: Vec<Wan>,
    /// The last DHCP lease of each WAN that has carried a tunnel, turned into a static address to
    /// try if DHCP fails. The DHCP server may since have given that address to another host.
    pub old_leases: Vec<Wan>,
    /// The Ethernet ports on which the `any_port` fallback may try DHCP.
    pub ethernet: Vec<InterfaceName>,
    pub winner: Option<Winner>,
}

impl Ports {
    /// Turns a WAN's present name, such as `enp1s0.7`, into the one that it has in the snapshots.
    pub fn name_in_snapshot(&self, wan: String) -> String {
        let former = self.renamed.iter().find_map(|(then, now)| {
            let vlan = wan.strip_prefix(&**now)?;
            (vlan.is_empty() || vlan.starts_with('.')).then(|| format!("{then}{vlan}"))
        });
        former.unwrap_or(wan)
    }
}

/// The controller and WAN over which the last tunnel came up. They are tried first the next time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Winner {
    pub controller: ControllerKey,
    pub wan: Option<Wan>,
}

/// The steps of opening the rescue tunnel, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Snapshot,
    Wan,
    Dns,
    Charon,
    Ike,
    Authentication,
    Tunnel,
    Alarm,
    Login,
}

impl Step {
    pub const ALL: [Self; 9] = [
        Self::Snapshot,
        Self::Wan,
        Self::Dns,
        Self::Charon,
        Self::Ike,
        Self::Authentication,
        Self::Tunnel,
        Self::Alarm,
        Self::Login,
    ];

    pub fn failed(self, cause: impl fmt::Display) -> StepError {
        StepError { step: self, cause: format!("{cause:#}"), refusal: None }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Self::Snapshot => "snapshot",
            Self::Wan => "wan",
            Self::Dns => "dns",
            Self::Charon => "charon",
            Self::Ike => "ike",
            Self::Authentication => "authentication",
            Self::Tunnel => "tunnel",
            Self::Alarm => "alarm",
            Self::Login => "login",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepError {
    pub step: Step,
    pub cause: String,
    #[serde(skip)]
    pub refusal: Option<Refusal>,
}

/// The kinds of tunnel failure that vsup tells apart, because they change how it makes the next
/// attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoAddress,
    KernelEsp,
    /// The IKE handshake stopped halfway, without an error from the controller.
    Stalled,
    /// A WAN's PPPoE session or `up` command has neither worked nor failed yet.
    Dialling,
}
