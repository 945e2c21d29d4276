//! The state of a config change that is undone unless confirmed, and of the alarm that reports the
//! undo.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Cause;
use vsup_model::change::{Change, ChangeState, ChangeStatus, Plan};
use vsup_model::time::Moment;

const ALARM_LASTS: Duration = Duration::from_secs(24 * 3600);
/// The shortest time between two rollback alarms with the same cause. A service may corrupt its
/// guarded file at every crash, which would otherwise raise the alarm each time.
const SAME_CAUSE_AFTER: Duration = Duration::from_secs(3600);
const REMEMBERED_CAUSES: usize = 16;

/// A step of a config change, such as saving or restoring its files, that the policy asks the event
/// loop to carry out. The loop answers with the [`Done`] variant of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Job {
    Save(Box<Change>),
    /// Checks whether the change's files were modified since they were saved.
    Look,
    Confirm,
    Restore,
    RunUndo,
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Done {
    Save(Result<(), String>),
    /// A fingerprint of the files' state, or `None` if they are unchanged since they were saved.
    Look(Option<u64>),
    Confirm(Result<(), String>),
    Restore(Restoration),
    /// Holds what went wrong, if the undo command failed.
    RunUndo(Option<String>),
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restoration {
    /// Whether every file was restored to its saved state.
    pub is_whole: bool,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// How far the present change has got. It is not serialized with the other fields, because a
    /// change has a record of its own on the disk.
    #[serde(skip)]
    pub stage: Stage,
    /// The last change that was confirmed, or whose undo has begun.
    pub last: Option<ChangeStatus>,
    /// The time and reason of each recent rollback, oldest first.
    rollbacks: Vec<(Moment, String)>,
    /// The causes of rollbacks whose alarm has not been raised yet. If vsup is shutting down, the
    /// alarms are raised after its next start.
    unraised: Vec<Cause>,
}

#[derive(Clone, Debug, Default)]
pub enum Stage {
    #[default]
    None,
    /// A drill is running, to record what works before the change is made.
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
    /// The undo command waits for the boot to finish, because it may need services that the boot
    /// starts.
    AwaitingBoot,
    Running,
    Closing,
}

/// The observations from which `--auto` decides whether to confirm an open change.
#[derive(Clone, Debug, Default)]
pub struct Watch {
    pub healthy_since: Option<Moment>,
    /// The fingerprint of the edited files from the last [`Done::Look`], and when it was first
    /// seen. `None` while the files are as they were saved.
    pub touched: Option<(u64, Moment)>,
    pub looked_at: Option<Moment>,
    pub is_looking: bool,
    pub proof: Proof,
    /// When and why a drill, or the confirmation itself, last failed.
    pub last_failure: Option<(Moment, String)>,
    pub awaited: Option<String>,
    /// What vsup had to repair after the change, if anything. A repair blocks auto-confirmation,
    /// because the box may work only thanks to the repair.
    pub repair: Option<String>,
}

/// How far `--auto` has got in proving that the box's network works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Proof {
    #[default]
    NotBegun,
    Drilling,
    /// No controller answered the drill. The change is confirmed only if the `reachable` probe
    /// passes again, which shows that the box is not cut off.
    AwaitingReachable,
    Reached,
    /// Waiting for traffic through the rescue tunnel. The tunnel's state alone proves nothing,
    /// because it still shows as up for a while after the box is cut off.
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

    /// Whether `stored`, the copy on disk, is up to date. A copy that was read from disk has no
    /// deadline, so it counts as out of date while a change is open. Each start of vsup therefore
    /// writes the state again, with vsup's clock. That keeps the clock advancing, so a box that
    /// keeps rebooting still reaches the change's deadline.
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
