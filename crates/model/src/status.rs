//! The report that `vsup status` prints. Other programs depend on the field names, so add fields
//! but never rename one.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::alarm::Alarm;
use super::change::ChangeStatus;
use super::endpoint::HostPort;
use super::join::JoinStatus;
use super::login::LoginState;
use super::name::ServiceName;
use super::route::{Carrier, StepError};
use super::time::WallTime;
use super::unit::UnitName;
use crate::fallback::Fallbacks;
use crate::wan::WanReport;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub mode: Mode,
    /// Whether something is wrong: a service is not ready, the `reachable` probe does not pass, or
    /// a tunnel could not be opened for lack of a usable snapshot or of the IKE daemon, charon.
    pub degraded: bool,
    pub reason: Option<String>,
    pub since: Option<WallTime>,
    pub since_seconds: Option<u64>,
    pub window: WindowStatus,
    pub services: Vec<ServiceStatus>,
    pub tunnel: TunnelStatus,
    /// The snapshots' WANs.
    #[serde(default)]
    pub wans: Vec<WanReport>,
    pub alarms: AlarmsStatus,
    /// Null if no snapshot has `heartbeat`.
    #[serde(default)]
    pub heartbeat: Option<HeartbeatStatus>,
    pub countdowns: Countdowns,
    pub last_drill: Option<DrillReport>,
    /// The config change (see `vsup change`) that awaits confirmation, or else the last one that
    /// ended.
    pub change: Option<ChangeStatus>,
    /// Set while the box asks to join a fleet.
    pub join: Option<JoinStatus>,
    #[serde(default, flatten)]
    pub fallbacks: Fallbacks,
    /// Why the rescue runs from the kit, if the box's own programs have failed.
    pub on_kit: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Normal,
    Maintenance,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WindowStatus {
    pub restarts: usize,
    pub limit: usize,
    pub seconds: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: ServiceName,
    pub state: ServiceState,
    pub pid: Option<i32>,
    pub restarts: u64,
    pub last_exit: Option<String>,
    pub critical: bool,
    pub ready_seconds: Option<u64>,
    pub retry_in_seconds: Option<u64>,
    /// What the service waits for, or what its health check says.
    pub note: Option<String>,
    pub dropped_lines: u64,
    pub unit: Option<UnitName>,
    /// The text of the last `STATUS=` message that the service sent through sd_notify.
    pub status_text: Option<String>,
    pub probes: Vec<ProbeStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProbeStatus {
    /// The config key that defines the probe: `ready`, `health` or `watchdog`.
    pub key: String,
    pub probe: String,
    /// The probe's last result. Null if it has not run since the service started.
    pub result: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServiceState {
    Waiting,
    Starting,
    Running,
    Backoff,
    Stopping,
    Stopped,
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TunnelStatus {
    pub state: TunnelState,
    pub management_ip: Option<IpAddr>,
    pub controller: Option<String>,
    pub error: Option<String>,
    pub snapshot: Option<String>,
    pub wan: Option<String>,
    pub carrier: Option<Carrier>,
    /// The branch's own address on the WAN.
    pub address: Option<IpAddr>,
    pub proxy: Option<HostPort>,
    pub retry_in_seconds: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunnelState {
    Off,
    Connecting,
    Up,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AlarmsStatus {
    pub active: Vec<Alarm>,
    pub undelivered: usize,
    pub queues: Vec<QueueStatus>,
}

/// The state of the queue of one alarm consumer that has undelivered events, or whose last delivery
/// failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueStatus {
    pub consumer: String,
    pub undelivered: usize,
    pub error: Option<String>,
    pub retry_in_seconds: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeartbeatStatus {
    pub every_seconds: u64,
    /// The controller that answered the last beat, and how that beat went. Null unless beats are
    /// being answered.
    pub controller: Option<String>,
    pub carrier: Option<Carrier>,
    pub answered_seconds_ago: Option<u64>,
    /// Whether that controller is busy, and has asked for check-ins to wait.
    pub holds_check_ins: bool,
    /// Why check-ins stand in for the beats.
    pub problem: Option<String>,
}

/// The seconds left on each of the supervisor's timers, unless another event comes first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Countdowns {
    pub enter: Option<u64>,
    pub leave: Option<u64>,
    pub hold: Option<u64>,
    pub wan_turn: Option<u64>,
    pub connection: Option<u64>,
    pub drill: Option<u64>,
    pub check_in: Option<u64>,
    pub summons: Option<u64>,
    pub change: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrillReport {
    pub time: WallTime,
    pub failure: Option<StepError>,
    /// The controller and WAN over which the drill's tunnel came up. Null if it had no tunnel.
    pub route: Option<String>,
    pub management_ip: Option<IpAddr>,
    /// Whether the drill tested alarm delivery. False if the controller has no `alarm_url`.
    pub alarm_tested: bool,
    /// The result of the login test. Null if the drill was run by a release without that test.
    pub login: Option<LoginState>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

super::text::display_as_serialized!(ServiceState, TunnelState, super::journal::Kind);
