//! Confirms a change made with `--auto` once everything that worked before the change works again.

use std::time::Duration;

use vsup_model::alarm::Cause;
use vsup_model::change::{Baseline, Change, Detours};
use vsup_model::route::{Carrier, NO_ANSWER, Step, StepError};
use vsup_model::time::{Moment, brief};

use super::{Reachability, Supervisor};
use crate::branch::alarms::Destination;
use crate::branch::change::{Job, Proof, Stage, Watch};
use crate::branch::{Action, Context};

/// How long past a change's deadline vsup waits for a check, such as a drill, that is still
/// running.
const GRACE: Duration = Duration::from_secs(120);
const SHORTEST_STEADY: Duration = Duration::from_secs(1);
/// In maintenance mode, the shortest time that everything must work before a change is confirmed.
/// Traffic through the tunnel is taken as proof that the network works, but is noticed up to 3 s
/// late. Waiting longer than that keeps traffic from before the change from counting as proof.
const SHORTEST_STEADY_IN_RESCUE: Duration = Duration::from_secs(4);
const LOOKS_PER_STEADY: u32 = 8;

const ALL_WORKS: &str = "what worked before works again";
const CONTROLLER_IS_DOWN: &str =
    "the controller is down, but `reachable` passes and all else that worked before works again";
const INTAKE_IS_DOWN: &str =
    "the controller's intake is down, but the tunnel and all else that worked before work again";
const NO_DRILL_BEFORE: &str =
    "what worked before works again; a drill failed before the change too";

impl Watch {
    pub fn looked(&mut self, now: Moment, stamp: Option<u64>) {
        // If the files changed again, restart the network check: its result applies only to the
        // files that it began with.
        if stamp != self.touched.map(|(last, _)| last) {
            self.proof = Proof::NotBegun;
        }
        self.touched = match (stamp, self.touched) {
            (Some(stamp), Some((last, since))) if last == stamp => Some((stamp, since)),
            (Some(stamp), _) => Some((stamp, now)),
            (None, _) => None,
        };
        self.looked_at = Some(now);
        self.is_looking = false;
    }

    pub fn fail(&mut self, now: Moment, why: String) {
        self.awaited = Some(why.clone());
        self.last_failure = Some((now, why));
    }

    pub fn last_moment(&self, deadline: Moment) -> Moment {
        if self.proof == Proof::NotBegun { deadline } else { deadline + GRACE }
    }
}

impl Supervisor {
    /// Returns the reason to confirm the change now, or `None` if it cannot be confirmed yet.
    pub(super) fn reason_to_confirm(
        &mut self,
        cx: &mut Context,
        change: &Change,
        watch: &mut Watch,
    ) -> Option<&'static str> {
        let steady = self.steady_time(change.plan.within);
        let next_look = watch.looked_at.map(|at| at + steady / LOOKS_PER_STEADY);
        if !watch.is_looking && next_look.is_none_or(|at| cx.reached(at)) {
            watch.is_looking = true;
            cx.act(Action::Change(Job::Look));
        }
        if let Some(regression) = watch.repair.clone().or_else(|| self.regression(&change.baseline))
        {
            watch.healthy_since = None;
            watch.proof = Proof::NotBegun;
            watch.awaited = Some(regression);
            return None;
        }
        let steady_at = *watch.healthy_since.get_or_insert(cx.now) + steady;
        match watch.proof {
            Proof::NotBegun => {}
            Proof::AwaitingAnswer if !self.rounds.is_up() => watch.proof = Proof::NotBegun,
            Proof::Drilling | Proof::AwaitingReachable | Proof::AwaitingAnswer => return None,
            Proof::Answered => {
                cx.wake_at(cx.now + steady);
                return self.weigh_drill(cx.now, &change.baseline, watch, None);
            }
            Proof::Reached => return Some(CONTROLLER_IS_DOWN),
        }
        // Wait until the files have been stable for `steady`. If they are still untouched, wait
        // until the deadline, because the operator may not have made the change yet.
        let quiet_at =
            watch.touched.map_or(change.deadline, |(_, at)| change.deadline.min(at + steady));
        let retry = watch.last_failure.as_ref().filter(|(at, _)| !cx.reached(*at + steady));
        watch.awaited = if let Some((_, failure)) = retry {
            Some(failure.clone())
        } else if cx.reached(steady_at.max(quiet_at)) {
            None
        } else if watch.touched.is_none() && cx.now < change.deadline {
            Some("the files have not changed yet".into())
        } else {
            Some(format!("all has to work for {}", brief(steady)))
        };
        if watch.awaited.is_some() {
            return None;
        }
        if change.baseline.tunnel.is_none() && self.prerequisites.missing.is_some() {
            return Some(NO_DRILL_BEFORE);
        }
        if !self.state.maintenance.is_on() {
            self.state.drills.start(cx.now);
            watch.proof = Proof::Drilling;
            watch.awaited = Some("a drill is running".into());
            return None;
        }
        self.prove_with_rescue(cx, &change.baseline, watch, steady)
    }

    /// Checks the network after a change in maintenance mode, using the rescue tunnel instead of a
    /// drill.
    fn prove_with_rescue(
        &mut self,
        cx: &mut Context,
        before: &Baseline,
        watch: &mut Watch,
        steady: Duration,
    ) -> Option<&'static str> {
        if let Some(tunnel) = self.rounds.up() {
            let controller = Destination::Controller(tunnel.route.controller.key());
            // Send a test alarm only if no events are queued. The controller's answer to a queued
            // event proves the tunnel just as well.
            if tunnel.intake().is_some() && self.state.alarms.backlog(&controller) == Ok(false) {
                self.state.alarms.send_drill(cx, controller, tunnel);
            }
            watch.proof = Proof::AwaitingAnswer;
            watch.awaited = Some("nothing has come through the tunnel".into());
            return None;
        }
        let Some(failure) = self.rounds.round_failure() else {
            watch.awaited = Some("the tunnel is not up".into());
            return None;
        };
        cx.wake_at(cx.now + steady);
        self.weigh_drill(cx.now, before, watch, Some(failure))
    }

    /// Passes a drill's outcome to the change that waits for it. Call this while the drill's tunnel
    /// is still up, so that `detours` can read which workarounds the tunnel needed.
    pub(super) fn change_drill_ended(&mut self, cx: &mut Context, failure: Option<StepError>) {
        match std::mem::take(&mut self.state.changes.stage) {
            Stage::Drilling(plan) => {
                let detours = if failure.is_none() { self.detours() } else { None };
                self.save(cx, plan, detours)
            }
            Stage::Open(change, mut watch) => {
                if watch.proof == Proof::Drilling
                    && let Some(why) =
                        self.weigh_drill(cx.now, &change.baseline, &mut watch, failure)
                {
                    return self.confirm(cx, change, why);
                }
                self.state.changes.stage = Stage::Open(change, watch);
            }
            stage => self.state.changes.stage = stage,
        }
    }

    pub(super) fn note_reachable_passed(&mut self) {
        if let Stage::Open(_, watch) = &mut self.state.changes.stage
            && watch.proof == Proof::AwaitingReachable
        {
            watch.proof = Proof::Reached;
        }
    }

    pub(super) fn note_tunnel_heard(&mut self) {
        if let Stage::Open(_, watch) = &mut self.state.changes.stage
            && watch.proof == Proof::AwaitingAnswer
        {
            watch.proof = Proof::Answered;
        }
    }

    /// Records the links that vsup had to bring up for the tunnel. If a link did not need that
    /// before the open change, the change has broken it, so auto-confirmation is blocked from now
    /// on. A later drill could not find the fault again, because a link with an address stays up
    /// after the drill.
    pub(super) fn note_raised_links(&mut self, links: Vec<String>) {
        if let Stage::Open(change, watch) = &mut self.state.changes.stage
            && let Some(before) = &change.baseline.tunnel
            && let Some(link) = links.iter().find(|link| !before.raised_links.contains(link))
        {
            watch.repair = Some(format!("vsup had to bring {link} up"));
        }
        self.raised_links = links;
    }

    pub(super) fn detours(&self) -> Option<Detours> {
        let beside = matches!(self.carrier, Some(Carrier::UdpBeside | Carrier::TlsBeside));
        let own_wan = self.rounds.up()?.route.wan.is_some();
        Some(Detours { own_wan, beside, raised_links: self.raised_links.clone() })
    }

    /// How long everything must work before a change is confirmed: long enough for each probe to
    /// have run, where the deadline allows.
    fn steady_time(&self, within: Duration) -> Duration {
        let health = self.services.critical().filter_map(|service| service.spec.health());
        let probes = health.chain(self.settings.reachable.as_ref());
        let slowest = probes.map(|check| check.every + check.timeout).max().unwrap_or_default();
        let usual = self.settings.recover_after.min(within / 4);
        let shortest = if self.state.maintenance.is_on() {
            SHORTEST_STEADY_IN_RESCUE
        } else {
            SHORTEST_STEADY
        };
        usual.max(slowest.min(within / 2)).max(shortest)
    }

    /// Records that vsup replaced a bad guarded file with its good copy. This blocks
    /// auto-confirmation of an open change, because the services may work only thanks to the
    /// restored file.
    pub(super) fn guard_restored(&mut self, now: Moment, cause: Cause) {
        if let Stage::Open(_, watch) = &mut self.state.changes.stage {
            watch.repair = Some(format!("a guard had to step in: {}", cause.reason));
        }
        self.state.changes.rolled_back(now, cause);
    }

    fn regression(&self, before: &Baseline) -> Option<String> {
        for service in self.services.critical() {
            if before.unready.contains(&service.spec.name) {
                continue;
            }
            if service.is_skipped() && !before.skipped.contains(&service.spec.name) {
                return Some(format!("systemd now skips {}", service.spec.name));
            }
            if !service.is_ready() {
                return Some(format!("{} is not ready", service.spec.name));
            }
            if service.spec.health().is_some() && service.run.misses > 0 {
                return Some(format!("{} misses health checks", service.spec.name));
            }
        }
        let passes = self.reachability == Reachability::Passing { misses: 0 };
        let is_needed = before.reachable && self.settings.reachable.is_some();
        (is_needed && !passes).then(|| "`reachable` does not pass".into())
    }

    /// Evaluates a drill that ran after a change. Returns the reason to confirm the change, or
    /// `None` if the drill does not justify that.
    fn weigh_drill(
        &self,
        now: Moment,
        before: &Baseline,
        watch: &mut Watch,
        failure: Option<StepError>,
    ) -> Option<&'static str> {
        watch.proof = Proof::NotBegun;
        if watch.repair.is_some() {
            return None;
        }
        if let Some(detour) = before.tunnel.as_ref().and_then(|before| self.new_detour(before)) {
            watch.fail(now, detour.into());
            return None;
        }
        let Some(StepError { step, cause, .. }) = failure else { return Some(ALL_WORKS) };
        let is_silence = step == Step::Ike && cause.contains(NO_ANSWER);
        let has_answered = matches!(step, Step::Authentication | Step::Alarm | Step::Login);
        let is_intake_down = step == Step::Alarm
            && (cause.starts_with("answered ") || cause.contains("Connection refused"));
        let has_failed_before = before.tunnel.is_none();
        if is_intake_down {
            return Some(INTAKE_IS_DOWN);
        }
        if has_failed_before && has_answered {
            return Some(NO_DRILL_BEFORE);
        }
        // A failed drill can mean that the controller is down, or that the change cut the box off.
        // The `reachable` probe tells the two cases apart.
        let may_be_controllers_fault = is_silence || has_failed_before;
        let is_reachable = self.reachability == Reachability::Passing { misses: 0 };
        if may_be_controllers_fault && self.settings.reachable.is_some() && is_reachable {
            watch.proof = Proof::AwaitingReachable;
            watch.awaited = Some("no controller answers, so `reachable` has to pass again".into());
        } else {
            watch.fail(now, format!("the drill fails at step {step}: {cause}"));
        }
        None
    }

    fn new_detour(&self, before: &Detours) -> Option<&'static str> {
        let now = self.detours()?;
        if now.beside && !before.beside {
            return Some("the tunnel now has to go around the box's routes and firewall");
        }
        (now.own_wan && !before.own_wan)
            .then_some("the box's own routes no longer lead to the controller")
    }
}
