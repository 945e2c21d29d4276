//! The state of a change that undoes itself, and of the alarm that tells of an undo.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Cause;
use vsup_model::change::{Change, ChangeState, ChangeStatus, Plan};
use vsup_model::time::Moment;

const ALARM_LASTS: Duration = Duration::from_secs(24 * 3600);
/// A service may spoil its guarded file at every crash, so the same cause raises the alarm again
/// only after this long.
const SAME_CAUSE_AFTER: Duration = Duration::from_secs(3600);
const REMEMBERED_CAUSES: usize = 16;

/// Work on the disk. Each job is answered by the [`Done`] variant of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Job {
    Save(Box<Change>),
    /// Checks whether the files have been touched.
    Look,
    Confirm,
    Restore,
    RunUndo,
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Done {
    Save(Result<(), String>),
    /// A number that stands for the files' state, or `None` if they are as they were saved.
    Look(Option<u64>),
    Confirm(Result<(), String>),
    Restore(Restoration),
    /// Holds what went wrong, if the undo command failed.
    RunUndo(Option<String>),
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restoration {
    /// Each file is as it was saved.
    pub is_whole: bool,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// The stage is not stored here, because a change has a record of its own on the disk.
    #[serde(skip)]
    pub stage: Stage,
    /// The last change that was confirmed, or whose undo has begun.
    pub last: Option<ChangeStatus>,
    /// Why files were put back, and when; the latest last.
    rollbacks: Vec<(Moment, String)>,
    /// Rollbacks whose alarm is not raised yet. During a shutdown, they wait for the next start.
    unraised: Vec<Cause>,
}

#[derive(Clone, Debug, Default)]
pub enum Stage {
    #[default]
    None,
    /// A drill shows what works before the change.
    Drilling(Plan),
    Saving(Change),
    Open(Change, Watch),
    Confirming(Change, &'static str),
    Undoing(Change, Undo),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undo {
    RestoreIsDue,
    Restoring,
    /// The undo command waits for the boot, since it may need what the boot starts.
    AwaitingBoot,
    Running,
    Closing,
}

/// What `--auto` has seen of an open change.
#[derive(Clone, Debug, Default)]
pub struct Watch {
    pub healthy_since: Option<Moment>,
    /// The result of the last [`Done::Look`], and when that result was first seen.
    pub touched: Option<(u64, Moment)>,
    pub looked_at: Option<Moment>,
    pub is_looking: bool,
    pub proof: Proof,
    /// When and why a drill, or the confirmation itself, last failed.
    pub last_failure: Option<(Moment, String)>,
    pub awaited: Option<String>,
    /// vsup has mended a part of the change, so what works now proves nothing.
    pub repair: Option<String>,
}

/// How far `--auto` has got in proving that the box's network works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Proof {
    #[default]
    NotBegun,
    Drilling,
    /// No controller has answered. Only a pass of `reachable` from now on can excuse that.
    AwaitingReachable,
    Reached,
    /// The rescue's tunnel counts as up, but it also does for a while after the box is cut off. So
    /// something has to come through it first.
    AwaitingAnswer,
    Answered,
}

impl Changes {
    /// The deadline of the change that is still to be confirmed.
    pub fn deadline(&self) -> Option<Moment> {
        match &self.stage {
            Stage::Saving(change) | Stage::Open(change, _) | Stage::Confirming(change, _) => {
                Some(change.deadline)
            }
            Stage::None | Stage::Drilling(_) | Stage::Undoing(..) => None,
        }
    }

    pub fn status(&self, now: Moment) -> Option<ChangeStatus> {
        let (change, reason) = match &self.stage {
            Stage::Open(change, watch) => (change, watch.awaited.clone()),
            Stage::Confirming(change, _) => (change, None),
            Stage::None | Stage::Drilling(_) | Stage::Saving(_) => return self.last.clone(),
            Stage::Undoing(..) => {
                let last = self.last.clone()?;
                return Some(ChangeStatus { state: ChangeState::Undoing, ..last });
            }
        };
        let seconds_left = Some(now.seconds_until(change.deadline));
        Some(ChangeStatus { seconds_left, ..status(change, ChangeState::Open, reason) })
    }

    pub fn end(&mut self, change: &Change, state: ChangeState, why: String) {
        self.last = Some(status(change, state, Some(why)));
    }

    pub fn rolled_back(&mut self, now: Moment, cause: Cause) {
        self.rollbacks.retain(|(at, _)| now < *at + SAME_CAUSE_AFTER);
        if self.rollbacks.iter().all(|(_, reason)| *reason != cause.reason) {
            self.rollbacks.drain(..self.rollbacks.len().saturating_sub(REMEMBERED_CAUSES));
            self.rollbacks.push((now, cause.reason.clone()));
            self.unraised.push(cause);
        }
    }

    pub fn take_unraised(&mut self) -> Vec<Cause> {
        std::mem::take(&mut self.unraised)
    }

    pub fn alarm_ends_at(&self) -> Option<Moment> {
        self.rollbacks.last().map(|(at, _)| *at + ALARM_LASTS)
    }

    /// A state that was read from the disk never has a deadline, so it differs while a change is
    /// open. Each start with an open change therefore stores the clock, and a box that keeps
    /// resetting still gets to the deadline.
    pub fn is_stored_as(&self, stored: &Self) -> bool {
        (self.deadline(), &self.last, &self.unraised)
            == (stored.deadline(), &stored.last, &stored.unraised)
    }
}

fn status(change: &Change, state: ChangeState, reason: Option<String>) -> ChangeStatus {
    let Plan { paths, auto, .. } = change.plan.clone();
    ChangeStatus {
        state,
        paths,
        began: change.began,
        auto,
        seconds_left: None,
        reason,
        problem: None,
    }
}
