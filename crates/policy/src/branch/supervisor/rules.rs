//! The rules that tie services, the mode, the tunnel and the alarms together.

use vsup_model::alarm::Cause;
use vsup_model::route::Step;

use super::{Lifecycle, Reachability, Supervisor};
use crate::branch::services::{Gates, Owners};
use crate::branch::turns::Turn;
use crate::branch::{Access, Action, Boot, Context};

/// The most passes over the rules in one step. The rules are re-run because one rule's action may
/// enable an earlier rule; real chains are much shorter than this.
const MAX_ITERATIONS: usize = 8;

impl Supervisor {
    pub(super) fn settle(&mut self, cx: &mut Context) {
        for _ in 0..MAX_ITERATIONS {
            let before = cx.actions.len();
            cx.deadline = None;
            match self.lifecycle {
                Lifecycle::Running => self.run(cx),
                Lifecycle::ShuttingDown => self.shut_down(cx),
                Lifecycle::Over => {}
            }
            if cx.actions.len() == before {
                return;
            }
        }
        cx.deadline = Some(cx.now);
    }

    /// What keeps the branch from being healthy, if anything does.
    pub(super) fn unready(&self) -> Option<Cause> {
        if let Some(reason) = &self.unconfigured {
            return Some(Cause::because(reason));
        }
        if let Boot::Stalled(reason) | Boot::InInitramfs(reason) = &self.boot {
            return Some(Cause::because(reason));
        }
        if let Some(reason) = &self.kit.stands_in {
            return Some(Cause::because(reason));
        }
        if let Some(service) = self.services.unready_critical().next() {
            return Some(Cause {
                service: Some(service.spec.name.to_string()),
                exit: service.history.last_exit.clone(),
                ..Cause::because(format!("{} has not been ready", service.name_with_reason()))
            });
        }
        match (&self.settings.reachable, &self.reachability) {
            (None, _) | (_, Reachability::Passing { .. }) => None,
            (_, Reachability::Unknown { .. }) => Some(Cause::because("`reachable` has not passed")),
            (_, Reachability::Failing { cause }) => {
                Some(Cause::because(format!("`reachable` has failed ({cause})")))
            }
        }
    }

    pub(super) fn gates(&self, any_owner_runs: bool) -> Gates {
        let tunnel_turn = matches!(self.turn, Turn::Tunnel { .. });
        let closing_for_owner = self.turn == Turn::Spent && self.rounds.access().is_some();
        let wans_set_up = [&self.rounds, &self.joining.rounds]
            .iter()
            .any(|rounds| rounds.access() == Some(Access::Wans));
        Gates {
            hold: self.state.maintenance.hold_until.is_some(),
            tunnel_has_wan: !any_owner_runs && (tunnel_turn || closing_for_owner || wans_set_up),
        }
    }

    fn run(&mut self, cx: &mut Context) {
        if self.retry_limiter.take(cx) {
            self.services.end_backoff(cx.now);
            self.beats.hurry(cx.now);
            self.all_rounds().for_each(|rounds| rounds.end_backoff(cx.now));
        }
        for counted in self.services.expire(cx) {
            self.state.maintenance.count(cx, &self.settings, counted);
        }
        self.services.stop_pending(cx);
        // Skip the maintenance rules while the system boots. The boot has its own time limit, and
        // does not count against `unready_for`.
        if self.boot != Boot::Waiting {
            let unready = self.unready();
            self.state.maintenance.settle(cx, &self.settings, unready);
        }

        self.follow_change(cx);
        self.follow_wans(cx);
        self.update_alarms(cx);
        self.beat(cx);
        self.check_in(cx);
        self.drill(cx);
        self.prove_kit(cx);
        let owners = self.share_wan(cx);
        self.share_initiator(cx);
        self.drive_tunnel(cx, owners);
        self.join(cx, owners);

        let any_owner_runs = matches!(owners, Owners::Busy | Owners::Ready { .. });
        self.services.start_due(cx, self.gates(any_owner_runs));
        let outdated = self.outdated_alarm(cx.wall);
        self.state.alarms.follow(self.rounds.up(), outdated);
        self.state.alarms.drop_unlisted_controllers(cx);
        self.state.alarms.send_due(cx, self.rounds.up(), &self.prerequisites.consumers);
        // Give up on a tunnel that has answered none of the recent alarm re-sends. This check must
        // follow `send_due`, which counts the re-sends. A re-send may produce no action, and the
        // rules run again only after an action, so an earlier check could miss the new count.
        if self.state.alarms.tunnel_is_one_way() {
            let cause = "the tunnel brought nothing in over three alarm re-sends";
            self.rounds.give_up(cx, Step::Alarm.failed(cause));
        }
    }

    /// Stops the services, then closes the tunnel and exits. Maintenance mode and the alarms are
    /// left unchanged, so that the next vsup process resumes them.
    fn shut_down(&mut self, cx: &mut Context) {
        self.state.drills.abandon(cx, "the supervisor is shutting down");
        self.services.stop_all();
        self.services.stop_pending(cx);
        // Close the tunnel last, so that the box stays reachable if a service hangs while stopping.
        if self.services.all_down() {
            self.all_rounds().for_each(|rounds| rounds.close(cx));
            if self.all_rounds().all(|rounds| rounds.access().is_none()) {
                self.lifecycle = Lifecycle::Over;
                cx.act(Action::Exit);
            }
        }
    }

    fn drill(&mut self, cx: &mut Context) {
        let moved = self.why_moved_disk_keeps_quiet();
        let is_due = !self.state.maintenance.is_on()
            && self.state.drills.is_due(cx, self.settings.drill_every)
            && self.state.wans.in_debt(cx).is_empty();
        let drills = &mut self.state.drills;
        if self.state.maintenance.is_on() {
            let why = "the branch entered maintenance";
            if drills.abandon(cx, why) {
                self.change_drill_ended(cx, Some(Step::Snapshot.failed(why)));
            }
            return;
        }
        if is_due {
            drills.start_scheduled(cx.now);
        }
        if self.state.check_ins.cycle.is_none() && !self.kit.has_tunnel() {
            drills.take_turn(cx, &mut self.rounds, &mut self.state.alarms);
        }
        let missing = self.prerequisites.missing.as_ref().or(moved.as_ref());
        let was_running = drills.is_running();
        drills.settle(cx, &self.rounds, &mut self.state.alarms, missing);
        if was_running && !drills.is_running() {
            let failure = drills.last.as_ref().and_then(|report| report.failure.clone());
            if failure.is_none() {
                self.drill_passed(cx);
            }
            self.change_drill_ended(cx, failure);
        }
    }
}
