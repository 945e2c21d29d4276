//! One route to a controller, and the steps at which it can fail.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::name::{InterfaceName, SnapshotName};
use super::snapshot::{Controller, ControllerKey, Snapshot, Wan};

/// The cause of a failure at [`Step::Ike`] when nothing came back at all.
pub const NO_ANSWER: &str = "no answer from the controller";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub name: SnapshotName,
    pub snapshot: Arc<Snapshot>,
    pub controller: Controller,
    /// If `None`, the host's routes are used as they are.
    pub wan: Option<Wan>,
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
    /// A renamed port's present name, by the name that a snapshot gives.
    pub renamed: BTreeMap<InterfaceName, InterfaceName>,
    /// WANs that have carried a tunnel.
    pub remembered: Vec<Wan>,
    /// The last leases of the remembered WANs, as static WANs. The address may since have gone to
    /// another host.
    pub old_leases: Vec<Wan>,
    /// The Ethernet ports on which the `any_port` fallback may try DHCP.
    pub ethernet: Vec<InterfaceName>,
    pub winner: Option<Winner>,
}

/// The route of the last tunnel.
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

/// The failures that change how the next attempt is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoAddress,
    KernelEsp,
    /// The IKE handshake stopped halfway, without an error from the controller.
    Stalled,
}
