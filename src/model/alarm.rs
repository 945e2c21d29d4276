//! Alarms, as they go over the wire.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::time::WallTime;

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

impl fmt::Display for Alarm {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlarmState {
    Raised,
    Cleared,
}

impl fmt::Display for AlarmState {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Critical,
    Major,
    Minor,
    Warning,
}

impl fmt::Display for Severity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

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
}

impl AlarmEvent {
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
