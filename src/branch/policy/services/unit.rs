//! What differs for a service that systemd runs: it starts and stops without being told to.

use std::time::Duration;

use super::service::{Phase, Supervised};
use crate::branch::policy::Context;
use crate::model::time::Moment;
use crate::model::unit::{UnitReport, UnitState};

/// After this, nothing waits for systemd's first word on a unit.
const FIRST_REPORT: Duration = Duration::from_secs(10);
/// Longer than systemd's own default, after which it kills.
const STOP_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
pub struct UnitView {
    /// It is down, and systemd will start it again by itself.
    pub restarts_itself: bool,
    /// vsup has asked for the stop that is under way.
    pub is_told_to_stop: bool,
    /// systemd has not said a word about it in time.
    pub is_overdue: bool,
    pub is_done: bool,
    pub invocation: Option<String>,
    /// Since when it has been unknown, or stopping.
    waiting_since: Option<Moment>,
}

impl Supervised {
    pub fn follow_unit(&mut self, now: Moment, UnitReport { state, pid, invocation }: UnitReport) {
        let Some(unit) = &mut self.unit else { return };
        let is_down = matches!(state, UnitState::Inactive | UnitState::Stopped);
        if self.phase == Phase::StopPending || (unit.is_told_to_stop && !is_down) {
            return;
        }
        let was_at_rest =
            self.phase == Phase::Unknown || (self.phase == Phase::Down && !unit.restarts_itself);
        *unit = UnitView {
            restarts_itself: state == UnitState::AutoRestart,
            is_done: state == UnitState::Done,
            invocation,
            ..UnitView::default()
        };
        match state {
            UnitState::Activating | UnitState::Active { .. } | UnitState::Done => {
                // Someone has started it with systemctl.
                self.history.stopped_by_operator &= !was_at_rest || state == UnitState::Done;
                if !self.is_live() || (self.is_ready() && state == UnitState::Activating) {
                    self.begin_run(now);
                }
                match state {
                    UnitState::Active { age } => {
                        self.became_ready(Moment(now.0.saturating_sub(age.as_millis() as u64)));
                    }
                    UnitState::Done => self.became_ready(now),
                    _ => {}
                }
                self.pid = pid;
                if self.history.stopped_by_operator {
                    self.request_stop();
                }
            }
            UnitState::Deactivating => (self.phase, self.pid) = (Phase::Stopping, pid),
            UnitState::AutoRestart => {
                self.gone();
                self.history.retry_at.get_or_insert(now);
            }
            UnitState::Inactive => self.gone(),
            UnitState::Stopped => {
                self.gone();
                self.stay_stopped();
            }
        }
    }

    /// A systemd that hangs must not keep the WAN from the tunnel, or other services waiting.
    pub fn expire_unit(&mut self, cx: &mut Context) {
        let Some(unit) = &mut self.unit else { return };
        let limit = match self.phase {
            Phase::Unknown if !unit.is_overdue => FIRST_REPORT,
            Phase::Stopping => STOP_TIMEOUT,
            _ => return unit.waiting_since = None,
        };
        let since = *unit.waiting_since.get_or_insert(cx.now);
        match (cx.reached(since + limit), self.phase) {
            (false, _) => {}
            (true, Phase::Unknown) => unit.is_overdue = true,
            (true, _) => {
                *unit = UnitView::default();
                self.gone();
            }
        }
    }

    pub fn restarts_itself(&self) -> bool {
        self.is_down() && self.unit.as_ref().is_some_and(|unit| unit.restarts_itself)
    }

    pub fn awaits_report(&self) -> bool {
        self.phase == Phase::Unknown && self.unit.as_ref().is_some_and(|unit| !unit.is_overdue)
    }
}
