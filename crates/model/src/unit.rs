//! The name and state of a systemd unit that vsup watches.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::text::serde_as_text;

const SUFFIX: &str = ".service";
const OTHER_TYPES: [&str; 10] =
    ["socket", "target", "device", "mount", "automount", "swap", "timer", "path", "slice", "scope"];

/// The name of a service unit. As with systemctl, the suffix may be left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitName(String);

impl UnitName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for UnitName {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let stem = text.strip_suffix(SUFFIX).unwrap_or(text);
        let allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c);
        let fits = (1..=255 - SUFFIX.len()).contains(&stem.len());
        if !fits || !stem.chars().all(allowed) || stem.starts_with(['-', '@']) {
            return Err("this is not the name of a unit; write one such as frr.service".into());
        }
        if text.rsplit_once('.').is_some_and(|(_, kind)| OTHER_TYPES.contains(&kind)) {
            return Err(format!("`{text}` has no process to watch; name a .service unit"));
        }
        if stem.ends_with('@') {
            return Err(format!("`{text}` is a template; name an instance, as in {stem}one"));
        }
        if stem == "vsup" {
            return Err("vsup cannot watch its own unit; remove this service".into());
        }
        Ok(Self(format!("{stem}{SUFFIX}")))
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&self.0)
    }
}

serde_as_text!(UnitName);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitReport {
    pub state: UnitState,
    pub pid: Option<i32>,
    /// systemd's invocation id for this run of the unit, by which the run's output can be found in
    /// systemd's journal.
    pub invocation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnitState {
    Activating,
    Active {
        /// How long the unit has been active. Zero if vsup saw it become active.
        age: Duration,
        /// Whether the unit's process has exited, and the unit stays active only because it has
        /// `RemainAfterExit=` set.
        has_exited: bool,
    },
    /// The unit is a oneshot that has run to its end successfully.
    Done,
    /// The unit is down until `trigger`, a socket, timer or the like, starts it.
    Idle {
        trigger: String,
    },
    /// systemd skipped the unit because one of its start conditions is false.
    Skipped,
    Deactivating,
    /// systemd will start the unit again by itself.
    AutoRestart,
    /// The unit is down, and systemd is not going to start it.
    Inactive,
    /// Someone other than vsup asked systemd to stop the unit.
    Stopped,
    Off(Off),
}

/// Why vsup does not start a unit that is down.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Off {
    #[error("disabled in systemd")]
    Disabled,
    #[error("masked in systemd")]
    Masked,
    #[error("started by {0}, which is not active")]
    TriggerInactive(String),
    /// This unit went down because the named unit, which vsup also watches, was stopped. It waits
    /// for that unit to come back.
    #[error("waiting for {0}")]
    Awaits(String),
}

impl UnitState {
    pub fn is_well(&self) -> bool {
        matches!(self, Self::Active { .. } | Self::Done | Self::Idle { .. } | Self::Skipped)
    }
}
