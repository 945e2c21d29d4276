//! Rules for a service that runs as a systemd unit, and so can start and stop without vsup asking.

use std::time::Duration;

use vsup_model::time::Moment;
use vsup_model::unit::{Off, UnitReport, UnitState};

use super::service::{Phase, Supervised};
use super::unit_view::UnitView;
use crate::branch::Context;

/// How long vsup waits for systemd's first report on a unit before it goes on without one.
const FIRST_REPORT: Duration = Duration::from_secs(10);
/// How long a unit may take to stop. The limit is longer than systemd's own default, after which
/// systemd kills the unit.
const STOP_TIMEOUT: Duration = Duration::from_secs(120);

impl Supervised {
    pub fn follow_unit(&mut self, now: Moment, UnitReport { state, pid, invocation }: UnitReport) {
        let Some(unit) = &mut self.unit else { return };
        let rest_note = match &state {
            UnitState::Idle { trigger } => Some(format!("idle until {trigger} starts it")),
            UnitState::Skipped => Some("skipped, since a condition of the unit is false".into()),
            _ => None,
        };
        let is_down = rest_note.is_some()
            || matches!(state, UnitState::Inactive | UnitState::Stopped | UnitState::Off(_));
        if self.phase == Phase::StopPending || (unit.is_told_to_stop && !is_down) {
            return;
        }
        let was_told_to_stop = unit.is_told_to_stop;
        let was_at_rest =
            self.phase == Phase::Unknown || (self.phase == Phase::Down && !unit.restarts_itself);
        let is_running = matches!(state, UnitState::Activating | UnitState::Active { .. });
        self.history.has_run_as_unit |= is_running || state == UnitState::AutoRestart;
        let off = match &state {
            UnitState::Off(Off::Disabled) if self.history.has_run_as_unit => None,
            UnitState::Off(why) => Some(why.clone()),
            _ => None,
        };
        *unit = UnitView {
            restarts_itself: state == UnitState::AutoRestart,
            is_done: rest_note.is_some()
                || matches!(state, UnitState::Done | UnitState::Active { has_exited: true, .. }),
            rest_note,
            is_skipped: state == UnitState::Skipped,
            off,
            invocation,
            ..UnitView::default()
        };
        // If the unit was down and now runs without vsup having started it, someone started it with
        // systemctl. That overrides an operator's earlier order to keep it stopped.
        if was_at_rest && is_running {
            self.history.stopped_by_operator = false;
        }
        match state {
            UnitState::Idle { .. } | UnitState::Skipped if was_told_to_stop => self.gone(),
            UnitState::Activating => self.follow_run(now, None, pid),
            UnitState::Active { age, .. } => {
                let since = Moment(now.0.saturating_sub(age.as_millis() as u64));
                self.follow_run(now, Some(since), pid);
            }
            UnitState::Done | UnitState::Idle { .. } | UnitState::Skipped => {
                self.follow_run(now, Some(now), pid);
            }
            UnitState::Deactivating => {
                self.phase = Phase::Stopping;
                self.pid = pid;
            }
            UnitState::AutoRestart => {
                self.gone();
                self.history.retry_at.get_or_insert(now);
            }
            UnitState::Inactive | UnitState::Off(_) => self.gone(),
            UnitState::Stopped => {
                self.gone();
                self.stay_stopped();
            }
        }
    }

    fn follow_run(&mut self, now: Moment, ready_since: Option<Moment>, pid: Option<i32>) {
        if !self.is_live() || (self.is_ready() && ready_since.is_none()) {
            self.begin_run(now);
        }
        if let Some(since) = ready_since {
            self.became_ready(since);
        }
        self.pid = pid;
        if self.history.stopped_by_operator {
            self.request_stop();
        }
    }

    /// Times out the wait for systemd to report on or stop the unit, so that a hung systemd cannot
    /// keep the WAN from the tunnel or block other services.
    pub fn expire_unit(&mut self, cx: &mut Context) {
        let Some(unit) = &mut self.unit else { return };
        let limit = match self.phase {
            Phase::Unknown if !unit.is_overdue => FIRST_REPORT,
            Phase::Stopping => STOP_TIMEOUT,
            _ => {
                unit.waiting_since = None;
                return;
            }
        };
        let since = *unit.waiting_since.get_or_insert(cx.now);
        if !cx.reached(since + limit) {
            return;
        }
        if self.phase == Phase::Unknown {
            unit.is_overdue = true;
        } else {
            *unit = UnitView::default();
            self.gone();
        }
    }

    pub fn restarts_itself(&self) -> bool {
        self.is_down() && self.unit.as_ref().is_some_and(|unit| unit.restarts_itself)
    }

    /// If the service is a unit that is down and that vsup starts only on an operator's order,
    /// returns the reason, such as that the unit is disabled or masked.
    pub fn off(&self) -> Option<&Off> {
        if !self.is_down() {
            return None;
        }
        self.unit.as_ref()?.off.as_ref()
    }

    pub fn is_resting(&self) -> bool {
        self.unit.as_ref().is_some_and(|unit| unit.rest_note.is_some())
    }

    pub fn is_skipped(&self) -> bool {
        self.unit.as_ref().is_some_and(|unit| unit.is_skipped)
    }

    pub fn awaits_report(&self) -> bool {
        self.phase == Phase::Unknown && self.unit.as_ref().is_some_and(|unit| !unit.is_overdue)
    }
}
