//! What a rescue falls back on when the box's own system is broken: the rescue kit and the
//! initramfs. These types go into check-ins and `vsup status`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::snapshot::{Credential, Identity};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fallbacks {
    pub kit: Upkeep,
    pub initramfs: Upkeep,
}

/// Whether the kit, or the initramfs, has what the box would need in a rescue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Upkeep {
    #[default]
    Off,
    Current,
    Outdated {
        problem: String,
    },
    /// No drill has passed since vsup started, so vsup has not looked. A state that a later release
    /// adds is read as this one.
    #[serde(other)]
    Unchecked,
}

/// The credential of a box's initramfs. It can only raise the branch's maintenance alarm, and open
/// the tunnel for a login.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootCredential {
    pub id: Identity,
    pub credential: Credential,
}

/// What a box says at a check-in if `vsup boot enable` is in force.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootRequest {
    /// The identity of the credential that this controller has given the box, if it has.
    pub held: Option<Identity>,
}

impl Upkeep {
    pub fn outdated(problem: impl fmt::Display) -> Self {
        Self::Outdated { problem: format!("{problem:#}") }
    }

    pub fn problem(&self) -> Option<&str> {
        let Self::Outdated { problem } = self else { return None };
        Some(problem)
    }
}

impl Fallbacks {
    pub fn are_off(&self) -> bool {
        *self == Self::default()
    }

    pub fn problems_mut(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.kit, &mut self.initramfs].into_iter().filter_map(|upkeep| match upkeep {
            Upkeep::Outdated { problem } => Some(problem),
            Upkeep::Off | Upkeep::Current | Upkeep::Unchecked => None,
        })
    }
}

impl fmt::Display for Upkeep {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Off => out.write_str("off"),
            Self::Current => out.write_str("current"),
            Self::Outdated { problem } => write!(out, "outdated: {problem}"),
            Self::Unchecked => out.write_str("unchecked since vsup started"),
        }
    }
}

#[test]
fn a_state_of_a_later_release_is_read_as_unchecked() {
    let later = r#"{"kit": {"state": "building", "percent": 7}}"#;
    let read: Fallbacks = serde_json::from_str(later).unwrap();
    assert_eq!(read, Fallbacks { kit: Upkeep::Unchecked, initramfs: Upkeep::Off });
}
