//! Alarms, as they go over the wire.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::login::{Port, Server};
use super::time::WallTime;

const MAX_TEXT_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Alarm {
    #[serde(rename = "branch-in-maintenance-mode")]
    Maintenance,
    #[serde(rename = "branch-rescue-failed")]
    RescueFailed,
    #[serde(rename = "branch-rescue-not-ready")]
    RescueNotReady,
}

impl Alarm {
    pub fn severity(self) -> Severity {
        match self {
            Self::Maintenance | Self::RescueFailed => Severity::Critical,
            Self::RescueNotReady => Severity::Major,
        }
    }

    pub fn text(self, state: AlarmState, branch: &str) -> String {
        let predicate = match (self, state) {
            (Self::Maintenance, AlarmState::Raised) => "is connected in maintenance mode",
            (Self::Maintenance, AlarmState::Cleared) => "has left maintenance mode",
            (Self::RescueFailed, AlarmState::Raised) => "is in maintenance mode with no tunnel",
            (Self::RescueFailed, AlarmState::Cleared) => "no longer lacks a rescue tunnel",
            (Self::RescueNotReady, AlarmState::Raised) => "could not be rescued if it failed",
            (Self::RescueNotReady, AlarmState::Cleared) => "is ready for a rescue",
        };
        format!("Branch {branch} {predicate}")
    }
}

impl std::str::FromStr for Alarm {
    type Err = serde::de::value::Error;
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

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

super::text::display_as_serialized!(Alarm, AlarmState, Severity);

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
    /// Set on the event with which a drill proves that alarms get through.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drill: bool,
    /// Set by a main controller on what a hub relays.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    /// The rescue login at the management IP.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<Server>,
}

/// The hub through which a branch is reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Via {
    pub hub: String,
    pub address: IpAddr,
}

/// With no `login`, it leads to the box's own SSH server.
pub fn ssh_command(address: IpAddr, via: Option<&Via>, login: Option<Port>) -> String {
    let target =
        login.map_or(address.to_string(), |port| format!("-p {} root@{address}", port.get()));
    match via.map(|via| via.address) {
        None => format!("ssh {target}"),
        Some(IpAddr::V4(hub)) => format!("ssh -J {hub} {target}"),
        Some(IpAddr::V6(hub)) => format!("ssh -J '[{hub}]' {target}"),
    }
}

impl AlarmEvent {
    /// Checks an event from outside, and shortens its free text.
    pub fn bounded(mut self) -> Result<Self, &'static str> {
        // The id goes into HTTP headers.
        if !(1..=128).contains(&self.id.len())
            || !self.id.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err("id must be 1 to 128 printable ASCII characters");
        }
        if self.epoch.len() > 128 || !(1..=255).contains(&self.branch.len()) {
            return Err("epoch may have 128 bytes, and branch 1 to 255");
        }
        let Cause { service, exit, reason, .. } = &mut self.cause;
        for text in
            [&mut self.text, &mut self.chassis_id, reason].into_iter().chain(service).chain(exit)
        {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        Ok(self)
    }

    /// The severity, or `cleared`.
    pub fn perceived_severity(&self) -> String {
        match self.state {
            AlarmState::Raised => self.severity.to_string(),
            AlarmState::Cleared => self.state.to_string(),
        }
    }

    pub fn ssh(&self) -> Option<String> {
        Some(ssh_command(
            self.management_ip?,
            self.via.as_ref(),
            self.login.as_ref().map(|it| it.port),
        ))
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
    /// The cause in a sentence.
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
    /// The consumer will never take this event: 400 or 413.
    Refused(String),
    Failed(String),
}
