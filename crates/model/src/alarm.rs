//! The alarm events that a branch and a controller send, in their wire format.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::label::{Labels, MAX_LABELS, MAX_VALUE_BYTES};
use super::login::{Port, Server};
use super::time::WallTime;

/// The port inside the tunnel on which a controller receives alarms and check-ins.
pub const INTAKE_PORT: u16 = 8470;
/// The header with which a controller's intake says that it holds the posted alarm until it is
/// cleared, so that the branch need seldom send it again.
pub const KEPT_HEADER: &str = "vsup-kept";
const MAX_TEXT_BYTES: usize = 1024;
pub const MAX_RELEASE_BYTES: usize = 128;
const MAX_NAME_BYTES: usize = 63;

/// The kinds of alarm, with the most severe first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Alarm {
    Maintenance,
    RescueFailed,
    CutOff,
    Silent,
    Duplicate,
    AuthFailed,
    RescueNotReady,
    RolledBack,
    WanFailed,
    Moved,
    /// About a member of the fleet, whose address stands in place of a branch's name.
    ControllerDown,
    /// An alarm from a later release, which this release does not define. Holds the alarm's name,
    /// padded with zeros.
    Unknown([u8; MAX_NAME_BYTES]),
}

impl Alarm {
    pub const KNOWN: [Self; 11] = [
        Self::Maintenance,
        Self::RescueFailed,
        Self::CutOff,
        Self::Silent,
        Self::Duplicate,
        Self::AuthFailed,
        Self::RescueNotReady,
        Self::RolledBack,
        Self::WanFailed,
        Self::Moved,
        Self::ControllerDown,
    ];

    pub fn name(&self) -> &str {
        match self {
            Self::Maintenance => "branch-in-maintenance-mode",
            Self::RescueFailed => "branch-rescue-failed",
            Self::CutOff => "branch-cut-off",
            Self::Silent => "branch-silent",
            Self::Duplicate => "branch-duplicate",
            Self::AuthFailed => "branch-auth-failed",
            Self::RescueNotReady => "branch-rescue-not-ready",
            Self::RolledBack => "branch-rolled-back",
            Self::WanFailed => "branch-wan-failed",
            Self::Moved => "branch-moved",
            Self::ControllerDown => "controller-down",
            Self::Unknown(name) => str::from_utf8(name).unwrap_or_default().trim_end_matches('\0'),
        }
    }

    pub fn is_raised_by_controller(self) -> bool {
        matches!(
            self,
            Self::CutOff
                | Self::Silent
                | Self::Duplicate
                | Self::AuthFailed
                | Self::Moved
                | Self::ControllerDown
        )
    }

    /// Whether the alarm tells of something that is over, and only needs someone to have seen it.
    pub fn is_one_off(self) -> bool {
        matches!(self, Self::RolledBack | Self::Moved)
    }

    /// Returns the fixed severity of this kind of alarm. It must never vary, because a consumer may
    /// treat the same alarm with another severity as a different alarm.
    pub fn severity(self) -> Severity {
        match self {
            Self::Maintenance | Self::RescueFailed | Self::CutOff => Severity::Critical,
            Self::Silent
            | Self::Duplicate
            | Self::AuthFailed
            | Self::RescueNotReady
            | Self::RolledBack
            | Self::WanFailed
            | Self::Moved
            | Self::ControllerDown
            | Self::Unknown(_) => Severity::Major,
        }
    }

    pub fn text(self, state: AlarmState, branch: &str) -> String {
        let (raised, cleared) = match self {
            Self::Maintenance => ("is connected in maintenance mode", "has left maintenance mode"),
            Self::RescueFailed => {
                ("is in maintenance mode with no tunnel", "no longer lacks a rescue tunnel")
            }
            Self::CutOff => ("is in maintenance mode, and cut off", "is no longer cut off"),
            Self::Silent => ("has stopped checking in", "is no longer silent"),
            Self::Duplicate => ("is run by two boxes", "is no longer run by two boxes"),
            Self::AuthFailed => ("calls with a wrong key", "has got in"),
            Self::RescueNotReady => ("could not be rescued if it failed", "is ready for a rescue"),
            Self::RolledBack => ("has put earlier files back", "has no recent rollback"),
            Self::WanFailed => ("has a WAN that has stopped working", "has no failed WAN"),
            Self::Moved => ("calls from a new network", "is taken to be where it belongs"),
            Self::ControllerDown => ("has stopped answering", "is no longer down"),
            Self::Unknown(_) => ("has raised an alarm", "has cleared an alarm"),
        };
        let subject = if self == Self::ControllerDown { "Controller" } else { "Branch" };
        format!("{subject} {branch} {}", if state == AlarmState::Raised { raised } else { cleared })
    }
}

impl std::str::FromStr for Alarm {
    type Err = &'static str;
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
            return Err("an alarm's name is 1 to 63 small letters, digits and dashes");
        }
        let mut padded = [0; MAX_NAME_BYTES];
        padded[..name.len()].copy_from_slice(name.as_bytes());
        Ok(Self::KNOWN
            .into_iter()
            .find(|known| known.name() == name)
            .unwrap_or(Self::Unknown(padded)))
    }
}

impl std::fmt::Display for Alarm {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.pad(self.name())
    }
}

super::text::serde_as_text!(Alarm);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlarmState {
    Raised,
    Cleared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Critical,
    Major,
    Minor,
    Warning,
}

super::text::display_as_serialized!(AlarmState, Severity);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AlarmEvent {
    pub id: String,
    pub epoch: String,
    pub seq: u64,
    pub alarm: Alarm,
    pub state: AlarmState,
    pub severity: Severity,
    pub branch: String,
    pub chassis_id: String,
    pub management_ip: Option<IpAddr>,
    pub time: WallTime,
    pub text: String,
    #[serde(default)]
    pub cause: Cause,
    /// True for the test event that a drill sends to prove that alarms are delivered.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drill: bool,
    /// The hub that relayed this event. The main controller fills this field in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    /// The branch's rescue SSH server, which listens at the management IP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<Server>,
    /// The branch's labels, filled in by the controller with which the branch is enrolled.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The command that logs in to the branch, where plain `ssh` would not work from the NOC. The
    /// controller that delivers the event fills it in, and it is never taken from a sender.
    #[serde(default, skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub ssh: Option<String>,
    /// The release that the box runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// Set on a raise that a controller repeats to tell of its acknowledgement.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ack: Option<Ack>,
}

/// An operator's acknowledgement that they are handling an alarm. Field names are a contract: add,
/// never rename.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    pub who: String,
    pub time: WallTime,
    pub note: String,
}

impl std::fmt::Display for Ack {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let colon = if self.note.is_empty() { "" } else { ": " };
        write!(out, "{}{colon}{}", self.who, self.note)
    }
}

/// The body of an alarm posted to a controller. The controller forwards only `event` to other alarm
/// consumers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Posted {
    #[serde(flatten)]
    pub event: AlarmEvent,
    /// The last lines of output from the failing service.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
}

impl Posted {
    const MAX_LINES: usize = 10;
    const MAX_OUTPUT_BYTES: usize = 4096;

    /// Checks and shortens the event as [`AlarmEvent::bounded`] does. Also cuts the service's
    /// output down to its last 10 lines and 4096 bytes.
    pub fn bounded(self) -> Result<Self, &'static str> {
        let mut room = Self::MAX_OUTPUT_BYTES;
        let mut output = Vec::new();
        for mut line in self.output.into_iter().rev().take(Self::MAX_LINES) {
            if room == 0 {
                break;
            }
            let kept = line.split_off(line.ceil_char_boundary(line.len().saturating_sub(room)));
            room -= kept.len();
            output.push(kept);
        }
        output.reverse();
        Ok(Self { event: self.event.bounded()?, output })
    }
}

/// The hub through which a branch is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Via {
    pub hub: String,
    pub address: IpAddr,
}

/// Builds the `ssh` command that logs in to a branch. If `login` is `None`, the command connects to
/// the box's own SSH server instead of vsup's rescue login.
pub fn ssh_command(address: IpAddr, login: Option<Port>) -> String {
    login.map_or(format!("ssh {address}"), |port| format!("ssh -p {} root@{address}", port.get()))
}

impl AlarmEvent {
    /// Validates an event that came over the network, and truncates its free-text fields.
    pub fn bounded(mut self) -> Result<Self, &'static str> {
        // Allow only a short id of printable ASCII, because the id is sent in HTTP headers.
        if !(1..=128).contains(&self.id.len())
            || !self.id.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err("id must be 1 to 128 printable ASCII characters");
        }
        if self.epoch.len() > 128 || !(1..=255).contains(&self.branch.len()) {
            return Err("epoch may have 128 bytes, and branch 1 to 255");
        }
        if self.labels.len() > MAX_LABELS
            || self.labels.values().any(|value| value.len() > MAX_VALUE_BYTES)
        {
            return Err("there may be 16 labels, of 255 bytes each");
        }
        let Cause { service, exit, reason, .. } = &mut self.cause;
        for text in
            [&mut self.text, &mut self.chassis_id, reason].into_iter().chain(service).chain(exit)
        {
            crate::text::cut(text, MAX_TEXT_BYTES);
        }
        self.release.iter_mut().for_each(|release| crate::text::cut(release, MAX_RELEASE_BYTES));
        self.ack = None;
        Ok(self)
    }

    /// Whether this is the one alarm about many silent branches.
    pub fn is_about_many(&self) -> bool {
        self.alarm == Alarm::Silent && self.chassis_id.is_empty()
    }

    /// The severity to show for this event: the alarm's own if the event raises it, or `cleared`.
    pub fn perceived_severity(&self) -> String {
        match self.state {
            AlarmState::Raised => self.severity.to_string(),
            AlarmState::Cleared => self.state.to_string(),
        }
    }

    pub fn ssh(&self) -> Option<String> {
        let address = self.management_ip?;
        let port = self.login.as_ref().map(|login| login.port);
        self.ssh.clone().or_else(|| Some(ssh_command(address, port)))
    }

    /// Whether this event is known to be later than `other`, in the same series (`epoch`) of
    /// events. The times are compared as well as the sequence numbers, because a branch whose disk
    /// failed may restart from a lower number.
    pub fn overtakes(&self, other: &Self) -> bool {
        self.epoch == other.epoch && self.seq > other.seq && self.time >= other.time
    }

    pub fn is_about_same_alarm(&self, other: &Self) -> bool {
        self.alarm == other.alarm && self.branch == other.branch
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cause {
    pub service: Option<String>,
    pub exit: Option<String>,
    pub restarts: usize,
    /// Why the alarm was raised, as a sentence for people to read.
    pub reason: String,
}

impl Cause {
    pub fn summary(&self) -> String {
        if !self.reason.is_empty() {
            return self.reason.clone();
        }
        self.service.iter().chain(&self.exit).cloned().collect::<Vec<_>>().join(", ")
    }

    pub fn because(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), ..Self::default() }
    }
}

/// What became of one attempt to deliver an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery {
    Accepted,
    /// The consumer answered HTTP 400 or 413, so it will never accept this event. Later events need
    /// not wait for this one.
    Refused(String),
    Failed(String),
    /// The delivery failed, and the consumer asked vsup to wait before it tries again. Holds the
    /// error and the length of the wait.
    Deferred(String, std::time::Duration),
}
