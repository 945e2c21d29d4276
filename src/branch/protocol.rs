//! The requests on a branch's control socket, and their answers.

use serde::{Deserialize, Serialize};
use vsup_host::ipc::Privileged;
use vsup_model::change::ChangeStatus;
use vsup_model::name::ServiceName;
use vsup_model::status::TunnelStatus;
use vsup_policy::branch::Order;
use vsup_rescue::ipsec::charon::EspIn;
use vsup_rescue::ipsec::sa::Sa;

/// The requests that a branch's supervisor accepts on its control socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Tunnel,
    Reload,
    ReloadService(ServiceName),
    Upgrade,
    ReadSnapshots,
    /// `vsup boot enable` or `disable` has changed the system.
    ReadBootSettings,
    Order(Order),
}

impl Privileged for Request {
    fn is_public(&self) -> bool {
        *self == Self::Status
    }
}

/// The answer to [`Request::Reload`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reloaded {
    pub added: Vec<String>,
    pub restarted: Vec<String>,
    pub removed: Vec<String>,
    pub warnings: Vec<String>,
}

/// The answer to an [`Order::Change`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changed {
    pub change: Option<ChangeStatus>,
    pub warnings: Vec<String>,
}

/// The answer to [`Request::Tunnel`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TunnelReport {
    #[serde(flatten)]
    pub status: TunnelStatus,
    pub esp: Option<EspIn>,
    pub charon_pid: Option<i32>,
    pub sa: Option<Sa>,
}
