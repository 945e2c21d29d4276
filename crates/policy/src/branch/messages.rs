//! The events that go into the supervisor's state machine, and the actions that come out.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::{AlarmEvent, Cause, Delivery};
use vsup_model::change::Plan;
use vsup_model::check_in::{Answer, CheckIn};
use vsup_model::config::Config;
use vsup_model::config::service::Service;
use vsup_model::failure::{Failure, Health};
use vsup_model::fallback::Fallbacks;
use vsup_model::join::{self, BoxKey, Hardware, SignedApplication};
use vsup_model::journal::Entry;
use vsup_model::login::Trial;
use vsup_model::name::{ServiceName, SnapshotName};
use vsup_model::notice::Notice;
use vsup_model::route::{Carrier, Ports, StepError};
use vsup_model::snapshot::Snapshot;
use vsup_model::status::DrillReport;
use vsup_model::unit::UnitReport;

use super::Update;
use super::alarms::Destination;
use super::change::{Done, Job};
use crate::alarm_queue::ConsumerKey;
use crate::beats;
use crate::rounds::{AttemptId, Command, InitiatorReport, TunnelEvent};

#[derive(Debug)]
pub enum Event {
    /// The time that the supervisor asked to be woken at has come.
    Tick,
    Configured(Box<Config>),
    /// The config is invalid for this reason, and there is no earlier working config to fall back
    /// on.
    Unconfigured(String),
    Boot(Boot),
    Prerequisites(Prerequisites),
    Service(ServiceName, ServiceEvent),
    /// Progress of one attempt to open a tunnel. This variant and the next seven are converted from
    /// an [`InitiatorReport`], which comes from the task that opens and closes tunnels.
    Tunnel(AttemptId, TunnelEvent),
    Disconnected,
    NetworkGrew,
    WanReady,
    LinksRaised(Vec<String>),
    Ports(Box<Ports>),
    Traffic(String, u64),
    Beaten(Box<beats::Outcome>),
    /// Whether the controller has said that it holds the alarm whose delivery ends next.
    AlarmKept(bool),
    Delivered {
        to: Destination,
        id: String,
        outcome: Delivery,
    },
    Reachable(Health),
    /// The answer to [`Action::ListConnections`]: an id for each open connection.
    Connections(Vec<u64>),
    /// The result of the login test that [`Action::TryLogin`] asked for.
    LoginTried(AttemptId, Trial),
    /// The controller's answer to the report sent by [`Action::CheckIn`], or why there was none.
    CheckedIn(AttemptId, Result<Answer, String>),
    /// Whether the snapshot of [`Action::StoreSnapshot`] was written to disk. This event arrives
    /// after the [`Event::Prerequisites`] that holds the stored snapshot.
    SnapshotStored(Result<(), String>),
    /// The transport, such as UDP or TLS, that the open tunnel runs over.
    Carrier(Carrier),
    /// The names of the WAN links that were down until vsup brought them up for the open tunnel.
    RaisedLinks(Vec<String>),
    Change(Done),
    /// vsup found a service's guarded file (one listed under `guard`) to be bad, and has replaced
    /// it with its last good copy.
    GuardRestored(Cause),
    Join(JoinEvent),
    Kit(KitEvent),
    LastBoot(LastBoot),
    Shutdown,
}

/// News of the rescue kit, vsup's copy of all that a rescue runs.
#[derive(Debug)]
pub enum KitEvent {
    /// A new copy is on the disk, and needs a drill before it replaces the kit.
    Drafted,
    /// The kit and the initramfs have been checked, and brought up to date if possible.
    Checked(Fallbacks),
    /// Why the tunnel or the login runs from the kit. `None` once the box's programs have run both.
    InUse(Option<String>),
    /// This vsup is the kit's, because the installed binary is broken in the way given.
    StandsIn(String),
}

impl From<KitEvent> for Event {
    fn from(event: KitEvent) -> Self {
        Self::Kit(event)
    }
}

/// What went wrong between the last vsup and this boot's first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LastBoot {
    /// The kernel panicked, or the watchdog reset the box.
    Crashed { cause: String, last_lines: Vec<String> },
    /// The box went down with no shutdown, and with no sign of a crash.
    PowerCut,
    /// This boot has waited in the initramfs, for this reason.
    Held(String),
}

/// The outcome of a step in joining a fleet. Each error is in words for `vsup status`.
#[derive(Debug)]
pub enum JoinEvent {
    Identified(Result<Hardware, String>),
    KeyLoaded(Result<BoxKey, String>),
    Answered(AttemptId, Result<join::Answer, String>),
    /// This arrives after the [`Event::Prerequisites`] that holds the stored snapshot.
    Stored(Result<(), String>),
}

impl From<JoinEvent> for Event {
    fn from(event: JoinEvent) -> Self {
        Self::Join(event)
    }
}

/// How far the system has booted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Boot {
    Waiting,
    /// The boot is not expected to finish, for this reason.
    Stalled(String),
    /// This vsup runs in the initramfs, where the boot is held up for this reason.
    InInitramfs(String),
    Finished,
}

/// What the branch needs in order to call for a rescue: its snapshots, its alarm consumers, and
/// whether anything else, such as the IKE daemon charon, is missing.
#[derive(Clone, Debug, Default)]
pub struct Prerequisites {
    /// The branch's own snapshots.
    pub snapshots: Vec<(SnapshotName, Arc<Snapshot>)>,
    pub join_snapshot: Option<(SnapshotName, Arc<Snapshot>)>,
    /// If the box makes its own keys, an unused one for its next rotation.
    pub next_key: Option<BoxKey>,
    /// Why no tunnel can be tried at all.
    pub missing: Option<StepError>,
    /// The host name, used as the branch's name when there is no snapshot.
    pub hostname: String,
    pub consumers: Vec<Consumer>,
}

#[derive(Clone, Debug)]
pub struct Consumer {
    pub key: ConsumerKey,
    pub label: String,
    /// Whether active alarms must be re-sent periodically, because the consumer expires them
    /// otherwise.
    pub needs_resends: bool,
}

#[derive(Clone, Debug)]
pub enum ServiceEvent {
    Spawned(i32),
    /// The service has started successfully: a daemon has become ready, or a oneshot has finished.
    Ready,
    Failed {
        failure: Failure,
        /// Whether a service that this one needs was already exiting, though that exit has not been
        /// reported yet.
        need_was_down: bool,
    },
    Probed(Health),
    Notified(Notice),
    /// systemd's report on a service that runs as a unit. For such a service, this event takes the
    /// place of `Spawned`, `Ready` and `Gone`.
    Unit(UnitReport),
    /// Every process of this run of the service has ended.
    Gone,
}

#[derive(Debug)]
pub enum Action {
    Start {
        service: Arc<Service>,
        /// An operator has asked for this start.
        is_ordered: bool,
    },
    Stop(ServiceName),
    /// Saves good copies of the files under the service's `guard`, because the service has stayed
    /// ready with those files for `reset_after`.
    KeepGuarded(Arc<Service>),
    Tunnel(Command),
    Send {
        to: Destination,
        event: Box<AlarmEvent>,
    },
    ListConnections(IpAddr),
    /// Tries the rescue login through this tunnel, for a drill or a check-in.
    TryLogin(AttemptId),
    CheckIn(AttemptId, Box<CheckIn>),
    Beat(Box<beats::Order>),
    StoreSnapshot(Update),
    /// Reads the key with which this hardware applies to join, or makes and stores one.
    LoadJoinKey(Hardware),
    AskToJoin(AttemptId, SignedApplication),
    /// Stores the snapshot that joining has brought, as BRANCH-POSTSTAGING.
    StoreJoined(Arc<Snapshot>),
    /// Ends each open login whose key has none of these fingerprints.
    EndLoginsExcept(BTreeSet<String>),
    Change(Job),
    /// Brings the kit and the initramfs up to date, since the box's own programs have passed a drill.
    CheckFallbacks,
    /// The result of the drill that [`KitEvent::Drafted`] asked for.
    KitTried(Result<(), String>),
    Record(Entry),
    DrillEnded(DrillReport),
    /// Shutdown is complete.
    Exit,
}

impl From<InitiatorReport> for Event {
    fn from(report: InitiatorReport) -> Self {
        match report {
            InitiatorReport::Tunnel(id, event) => Self::Tunnel(id, event),
            InitiatorReport::Disconnected => Self::Disconnected,
            InitiatorReport::NetworkGrew => Self::NetworkGrew,
            InitiatorReport::WanReady => Self::WanReady,
            InitiatorReport::LinksRaised(links) => Self::LinksRaised(links),
            InitiatorReport::Ports(ports) => Self::Ports(ports),
            InitiatorReport::Traffic(wan, bytes) => Self::Traffic(wan, bytes),
            InitiatorReport::Beaten(outcome) => Self::Beaten(outcome),
        }
    }
}

impl From<Command> for Action {
    fn from(command: Command) -> Self {
        Self::Tunnel(command)
    }
}

impl From<Entry> for Action {
    fn from(entry: Entry) -> Self {
        Self::Record(entry)
    }
}

/// What an operator may ask of the state machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Start(ServiceName),
    Stop(ServiceName),
    Restart(ServiceName),
    Enter,
    Leave { force: bool },
    Hold(Duration),
    Release,
    Drill,
    CheckIn,
    Change(ChangeOrder),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeOrder {
    Begin(Plan),
    Confirm,
    Undo,
}
