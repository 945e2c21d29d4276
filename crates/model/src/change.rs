//! Types for `vsup change`, which undoes an edit unless it is confirmed in time. Other programs
//! depend on the field names, so add fields but never rename one.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::name::ServiceName;
use super::time::{Moment, WallTime};

/// The options of `vsup change begin`: which files to save, and when and how to undo an edit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub paths: Vec<PathBuf>,
    pub within: Duration,
    /// The command line that `/bin/sh` runs after an undo has restored the files.
    pub undo: Option<String>,
    pub auto: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub plan: Plan,
    pub began: WallTime,
    pub deadline: Moment,
    /// If the branch was already in maintenance mode when the change began, the time at which it
    /// entered that mode. That period of maintenance does not cause the change to be undone.
    pub maintenance: Option<Moment>,
    pub baseline: Baseline,
}

/// The branch's health before a change, for comparison with its health afterwards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    pub unready: Vec<ServiceName>,
    /// The critical units that systemd skipped because their start condition was false.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<ServiceName>,
    pub reachable: bool,
    pub tunnel: Option<Detours>,
}

/// The workarounds that a tunnel needed because the box's own network was not enough. If a tunnel
/// needs a new workaround after a change, the change has broken the network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detours {
    pub own_wan: bool,
    pub beside: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub raised_links: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeStatus {
    pub state: ChangeState,
    pub paths: Vec<PathBuf>,
    pub began: WallTime,
    pub auto: bool,
    /// The time until the change is undone, while it is open.
    pub seconds_left: Option<u64>,
    /// For an open change, what `--auto` is waiting for before it confirms the change. For a change
    /// that has ended, why it was confirmed or undone.
    pub reason: Option<String>,
    /// What went wrong while the change was being undone.
    pub problem: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeState {
    Open,
    Confirmed,
    Undoing,
    Undone,
    /// The undo has ended, but at least one file could not be restored to its saved state.
    UndoFailed,
}

super::text::display_as_serialized!(ChangeState);

/// Names the first few paths, and says how many more there are.
pub fn listed(paths: &[PathBuf]) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<_> = paths.iter().take(SHOWN).map(|path| path.to_string_lossy()).collect();
    match paths.len().saturating_sub(SHOWN) {
        0 if shown.is_empty() => "no file".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
