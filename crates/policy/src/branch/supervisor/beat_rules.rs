//! Decides what a branch's beats say, and takes their outcomes.

use vsup_model::alarm::Alarm;
use vsup_model::route::Step;
use vsup_model::time::Moment;

use super::Supervisor;
use super::join_rules::Need;
use crate::beats::{Outcome, Situation};
use crate::branch::{Action, Context};

impl Supervisor {
    /// A service that keeps crashing is ready between its crashes, so recent failures count too.
    pub(super) fn is_healthy(&self, now: Moment) -> bool {
        let maintenance = &self.state.maintenance;
        let is_crashing = maintenance.window.count_within(now, self.settings.recover_after) > 1;
        !maintenance.is_on() && !is_crashing && self.unready().is_none()
    }

    pub(super) fn beat(&mut self, cx: &mut Context) {
        // A disk in another box must not speak for its branch.
        let is_own_box = self.need_to_join() == Need::None;
        let mut snapshots = self.prerequisites.snapshots.iter().filter(|_| is_own_box);
        let snapshot = snapshots.find(|(_, snapshot)| snapshot.heartbeat.is_some());
        let now = cx.now;
        let mut beats = std::mem::take(&mut self.beats);
        let situation = || Situation {
            is_healthy: self.is_healthy(now),
            is_check_in_due: self.state.check_ins.due.is_some_and(|due| due <= now),
            failing_step: self.failing_step(),
            has_own_routes: self.rounds.access().is_some(),
            summons: self.state.check_ins.summons.as_ref().map(|summons| summons.id),
            budgets: self.rounds.budgets(),
        };
        if let Some(order) = beats.settle(cx, snapshot, situation) {
            cx.act(Action::Beat(order.into()));
        }
        self.beats = beats;
    }

    pub(super) fn beaten(&mut self, cx: &mut Context, outcome: Outcome) {
        for (wan, bytes) in outcome.bytes.iter().cloned() {
            self.state.wans.count_beat(cx, &self.rounds.ports().name_in_snapshot(wan), bytes);
        }
        self.beats.ended(cx.now, outcome, self.rounds.access().is_some());
    }

    /// The step at which the branch cannot get a tunnel, in the cases in which no check-in tries.
    fn failing_step(&self) -> Option<Step> {
        let of_rescue = || {
            self.state.alarms.active(Alarm::RescueFailed)?;
            Some(self.rounds.round_failure().map_or(Step::Wan, |failure| failure.step))
        };
        self.prerequisites.missing.as_ref().map(|missing| missing.step).or_else(of_rescue)
    }
}
