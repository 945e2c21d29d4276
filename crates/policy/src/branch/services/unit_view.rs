//! What vsup knows of a service that systemd runs.

use vsup_model::time::Moment;
use vsup_model::unit::Off;

#[derive(Debug, Default)]
pub struct UnitView {
    /// The unit is down, and systemd will start it again by itself.
    pub restarts_itself: bool,
    /// vsup has asked for the stop that is under way.
    pub is_told_to_stop: bool,
    /// systemd has not reported on the unit in time.
    pub is_overdue: bool,
    /// Whether the unit is healthy without a running process, like a finished oneshot.
    pub is_done: bool,
    /// A note for the status on why a healthy unit has no process: it waits for a trigger such as a
    /// socket, or systemd skipped it. `None` for a unit that has simply run to its end.
    pub rest_note: Option<String>,
    pub is_skipped: bool,
    pub off: Option<Off>,
    pub invocation: Option<String>,
    /// When vsup began to wait for systemd's first report on the unit, or for the unit to stop.
    pub waiting_since: Option<Moment>,
}
