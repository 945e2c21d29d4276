//! The short label that the console shows for a branch's state.

use vsup_model::alarm::Alarm;

use crate::report::BranchReport;

#[derive(Clone, Copy)]
pub struct State {
    pub word: &'static str,
    /// The CSS class that gives the state's label its colour and its shape.
    pub tone: &'static str,
}

impl State {
    pub fn of(branch: &BranchReport) -> Self {
        let (word, tone) = match (branch.leading_alarm(), branch.rescuable) {
            _ if branch.revoked_at.is_some() => ("Revoked", "faint"),
            (Some(leading), _) => return Self::of_alarm(&leading.alarm),
            (None, None) if branch.hub && branch.connected => ("Hub, connected", "good"),
            (None, None) if branch.hub && branch.last_seen.is_some() => ("Hub", "faint"),
            (None, Some(true)) => ("Rescuable", "good"),
            (None, Some(false)) => ("Not rescuable", "wary"),
            (None, None) if branch.last_seen.is_none() => ("Never seen", "faint"),
            (None, None) => ("Unproven", "faint"),
        };
        Self { word, tone }
    }

    pub fn of_alarm(alarm: &Alarm) -> Self {
        let (word, tone) = match alarm {
            Alarm::Maintenance => ("In maintenance", "bad"),
            Alarm::RescueFailed => ("Rescue failed", "bad"),
            Alarm::CutOff => ("Cut off", "bad"),
            Alarm::Silent => ("Silent", "wary"),
            Alarm::Duplicate => ("Two boxes", "wary"),
            Alarm::AuthFailed => ("Wrong key", "wary"),
            Alarm::RescueNotReady => ("Rescue not ready", "wary"),
            Alarm::RolledBack => ("Rolled back", "wary"),
            Alarm::WanFailed => ("WAN failed", "wary"),
            Alarm::Moved => ("Moved", "wary"),
            Alarm::ControllerDown => ("Controller down", "bad"),
            Alarm::Unknown(_) => ("Alarm", "wary"),
        };
        Self { word, tone }
    }
}
