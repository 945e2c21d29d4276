//! Runs a branch's periodic check-in: calls each controller in turn, reports the branch's health,
//! and acts on the answer.

use std::time::Duration;

use vsup_model::check_in;
use vsup_model::check_in::{Answer, CheckIn, HealthReport};
use vsup_model::join::BoxKey;
use vsup_model::journal::Kind;
use vsup_model::login::{LoginState, Trial};
use vsup_model::route::StepError;
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::status::{DrillReport, ServiceState};
use vsup_model::time::{Interval, Moment, brief};

use super::Supervisor;
use super::join_rules::Need;
use crate::beats::Fetched;
use crate::branch::alarms::Destination;
use crate::branch::call::{Call, Progress};
use crate::branch::check_in::{Cycle, Purpose, Reached, Stage, Summoned, Update};
use crate::branch::patience::Patience;
use crate::branch::{Action, Boot, Context};
use crate::rounds::Tunnel;

/// How long a check-in waits for a tunnel to another controller to close. If that tunnel stays
/// open, it is in use, and the check-in skips the controller that it was about to call.
const CLOSE_WAIT: Duration = Duration::from_secs(5);
const SHORTEST_CALL: Duration = Duration::from_secs(2);

enum Outcome {
    LeftOut,
    Failed(StepError),
    Answered(Trial, Answer),
}

impl Supervisor {
    pub(super) fn check_in(&mut self, cx: &mut Context) {
        let check_ins = &mut self.state.check_ins;
        if let Some(summons) = &mut check_ins.summons
            && summons.until.is_some_and(|end| cx.reached(end))
        {
            summons.until = None;
            cx.record(Kind::Mode, "the summons is over");
        }
        // Abort the trial of a new snapshot in maintenance mode, so that a rescue never uses an
        // unproven snapshot.
        let ends_trial = check_ins.trial().is_some() && self.state.maintenance.is_on();
        let can_run = self.boot == Boot::Finished
            && self.prerequisites.missing.is_none()
            && (self.need_to_join() == Need::None || self.state.maintenance.is_on());
        if can_run
            && !ends_trial
            && let Some(interval) = self.interval()
        {
            while self.step_check_in(cx, interval) {}
        } else {
            self.state.check_ins.cycle = None;
        }
        self.state.check_ins.is_offer_waiting |= ends_trial;
        match self.state.check_ins.trial() {
            Some(update) => {
                let on_trial = [(update.name.clone(), update.snapshot.clone())];
                self.rounds.set_snapshots(cx.now, &on_trial);
            }
            None => self.rounds.set_snapshots(cx.now, &self.prerequisites.snapshots),
        }
    }

    pub(super) fn interval(&self) -> Option<Interval> {
        self.prerequisites.snapshots.iter().find_map(|(_, snapshot)| snapshot.check_in)
    }

    /// Advances the check-in by one step. Returns whether a call to one controller ended, or a new
    /// cycle of calls began.
    fn step_check_in(&mut self, cx: &mut Context, interval: Interval) -> bool {
        let Some(mut cycle) = self.state.check_ins.cycle.take() else {
            let due = self.state.check_ins.due_at(cx.now, interval.0, cx.rng);
            // A drill and a check-in both test the login, so they must not run at the same time.
            if !self.is_check_in_due(cx, due, interval)
                || self.state.drills.is_running()
                || self.kit.has_tunnel()
            {
                return false;
            }
            // A summons or a withdrawn key does not wait for a budget.
            if self.beats.check_in_began() {
                self.state.wans.expected_by = None;
            }
            let longest = self.beats.check_in_interval(interval);
            self.state.check_ins.schedule_next(cx.now, interval, longest, cx.rng);
            let withheld = self.state.wans.begin_cycle(cx);
            let turn = self.next_turn(cx);
            let snapshots = self.prerequisites.snapshots.iter().map(|(_, snapshot)| &**snapshot);
            let checking_in = snapshots.filter(|snapshot| snapshot.check_in.is_some());
            let purpose =
                Purpose::Report { reached: None, failure: None, failed_login: None, update: None };
            let mut cycle = Cycle { withheld, turn, ..self.new_cycle(cx, purpose, checking_in) };
            // The controller that answers the beats is alive, and its offer is the one to fetch.
            cycle.calls.make_contiguous().sort_by_key(|key| Some(key) != self.beats.controller());
            self.state.check_ins.cycle = Some(cycle);
            return true;
        };
        let outcome = self.advance_call(cx, &mut cycle, interval);
        let has_ended = outcome.is_some();
        self.state.check_ins.cycle = match outcome {
            Some(outcome) => self.after_call(cx, cycle, outcome),
            None => Some(cycle),
        };
        has_ended
    }

    fn is_check_in_due(&mut self, cx: &mut Context, due: Moment, interval: Interval) -> bool {
        // A cycle that was cut short has not told the heartbeat of its end.
        self.beats.check_in_failed(cx.now, None);
        let is_idle = !self.state.maintenance.is_on() && self.rounds.access().is_none();
        if is_idle && std::mem::take(&mut self.state.check_ins.is_offer_waiting) {
            self.beats.owe_check_in();
        }
        self.beats.allows_check_in(cx, due, self.state.check_ins.pace(interval))
    }

    fn new_cycle<'a>(
        &self,
        cx: &Context,
        purpose: Purpose,
        snapshots: impl Iterator<Item = &'a Snapshot>,
    ) -> Cycle {
        let mut calls = Vec::new();
        for controller in snapshots.flat_map(|snapshot| &snapshot.controllers) {
            let key = controller.key();
            if controller.alarm_url.is_some() && !calls.contains(&key) {
                calls.push(key);
            }
        }
        Cycle {
            purpose,
            calls: calls.into(),
            stage: Stage::Waiting(cx.now),
            withheld: Vec::new(),
            turn: None,
            failed_tunnel: None,
        }
    }

    /// Advances the check-in's call to the current controller. Returns the outcome once it has
    /// ended.
    fn advance_call(
        &mut self,
        cx: &mut Context,
        cycle: &mut Cycle,
        interval: Interval,
    ) -> Option<Outcome> {
        if let Stage::Waiting(since) = cycle.stage {
            match self.rounds.up() {
                Some(tunnel) if cycle.fits(tunnel) => cycle.turn = None,
                _ if self.state.maintenance.is_on() || cycle.calls.is_empty() => {
                    return Some(Outcome::LeftOut);
                }
                Some(_) => return cx.reached(since + CLOSE_WAIT).then_some(Outcome::LeftOut),
                None if self.rounds.is_closing() => return None,
                None if !self.can_call(cx, cycle) => return Some(Outcome::LeftOut),
                None => {
                    self.rounds.forget_failures();
                    self.rounds.restart_round(cx.now);
                }
            }
            cycle.stage = Stage::Calling(match cycle.purpose {
                Purpose::Report { .. } => Call::check_in(cx.now),
                Purpose::Trial(_) => Call::snapshot_trial(cx.now),
            });
        }
        let tunnel = self.rounds.up().filter(|tunnel| cycle.fits(tunnel));
        let is_trial = matches!(cycle.purpose, Purpose::Trial(_));
        let is_turn = cycle.is_turn();
        let pace = self.state.check_ins.pace(interval);
        let Stage::Calling(call) = &mut cycle.stage else { return None };
        if tunnel.is_none()
            && let Some(since) = call.connecting_since()
        {
            let is_tunnel_taken = self.rounds.is_up() || self.state.maintenance.is_on();
            // Give up on an unresponsive controller after half the check-in interval. Controllers
            // are called one after another, so a longer wait could delay the calls to the others
            // until they think that the branch has gone silent.
            let may_hurry = self.rounds.controllers().len() > 1
                && !self.state.check_ins.has_missed
                && !is_trial
                && !is_turn;
            let hurry_at = since + (pace.0 / 2).max(SHORTEST_CALL);
            if is_tunnel_taken || (may_hurry && cx.reached(hurry_at)) {
                return Some(Outcome::LeftOut);
            }
        }
        let progress =
            call.advance(cx, tunnel, self.rounds.round_failure(), &mut self.state.alarms);
        // A call that only tests a new snapshot tries no login, so default to a passing result.
        let login = call.login.clone().unwrap_or(Trial::BoxAnswers);
        match progress {
            Progress::Pending => None,
            Progress::CheckInIsDue => {
                let tunnel = tunnel?;
                // One WAN's failure is no verdict on the branch, so do not report it as that.
                if is_turn && let Some(failure) = login.failure() {
                    return Some(Outcome::Failed(failure));
                }
                let promised = self.promised(cx, cycle, tunnel, interval);
                let mut report = self.report(cx, tunnel, &login, promised, is_trial);
                report.report.is_stretched = promised > pace;
                let next = self.promised(cx, cycle, tunnel, self.beats.check_in_interval(interval));
                report.report.heartbeat = self.beats.promise(next);
                cx.act(Action::CheckIn(tunnel.id, report.into()));
                None
            }
            Progress::Done => Some(Outcome::Answered(login, call.answer.take()?)),
            Progress::Failed(failure) => Some(Outcome::Failed(failure)),
        }
    }

    fn after_call(
        &mut self,
        cx: &mut Context,
        mut cycle: Cycle,
        outcome: Outcome,
    ) -> Option<Cycle> {
        cycle.stage = Stage::Waiting(cx.now);
        let outcome = match outcome {
            Outcome::Failed(error) if cycle.is_turn() => {
                self.turn_failed(&mut cycle, error);
                return Some(cycle);
            }
            // A metered WAN that was not tried may well work.
            Outcome::Failed(_) if !cycle.withheld.is_empty() => Outcome::LeftOut,
            outcome => outcome,
        };
        if let (Outcome::Answered(login, _), Purpose::Report { .. }) = (&outcome, &cycle.purpose) {
            self.call_answered(cx, &mut cycle, login);
        }
        let called = cycle.end_call();
        match (&mut cycle.purpose, outcome) {
            (Purpose::Trial(_), Outcome::LeftOut) => {
                self.state.check_ins.is_offer_waiting = true;
                self.note_update(
                    cx,
                    Some("it is tried once the tunnel is no longer in use".into()),
                );
                return None;
            }
            (Purpose::Trial(update), Outcome::Failed(error)) => {
                if update.has_new_key() || cycle.calls.is_empty() {
                    self.note_update(cx, Some(error.cause));
                    self.beats.offer_failed(cx.now);
                    // A mistake in the WANs must not hold up a new key or a new controller.
                    return Some(self.trial_of(cx, update.without_wans()?));
                }
            }
            (Purpose::Trial(update), Outcome::Answered(..)) => {
                if !update.has_new_key() || cycle.calls.is_empty() {
                    self.store(cx, update.clone());
                    return None;
                }
            }
            (Purpose::Report { .. }, Outcome::LeftOut) => {}
            (Purpose::Report { failure, .. }, Outcome::Failed(error)) => {
                failure.get_or_insert(error);
            }
            (
                Purpose::Report { reached, failed_login, update, .. },
                Outcome::Answered(login, answer),
            ) => {
                self.take_summons(cx, called, &answer);
                *failed_login = failed_login.take().or(login.failure());
                // Controllers may briefly offer different snapshots, so use only the offer of the
                // first one that answers.
                if reached.is_none()
                    && let Some(tunnel) = self.rounds.up()
                {
                    *reached = Some(Reached {
                        route: tunnel.route.to_string(),
                        address: tunnel.address,
                        login,
                        fetched: answer.fetched,
                    });
                    *update = self.take_offer(cx, answer.snapshot);
                }
            }
        }
        if !cycle.calls.is_empty() {
            return Some(cycle);
        }
        let Purpose::Report { reached, failure, failed_login, update } = &mut cycle.purpose else {
            return Some(cycle);
        };
        self.state.check_ins.has_missed = reached.is_none();
        let setback = if reached.is_some() { failed_login.as_ref() } else { failure.as_ref() };
        if reached.is_some() && setback.is_none() {
            self.drill_passed(cx);
        }
        let is_retried = self.retries_cycle(cx, setback);
        match (&reached, &failure) {
            (Some(reached), _) => {
                let summons = self.state.check_ins.summons.as_ref().map(|summons| summons.id);
                self.beats.check_in_passed(cx.now, Fetched { offer: reached.fetched, summons });
            }
            (None, _) if !cycle.withheld.is_empty() => self.beats.check_in_withheld(cx.now),
            (None, Some(failure)) if !is_retried => {
                self.beats.check_in_failed(cx.now, Some(failure.step))
            }
            (None, _) => self.beats.check_in_failed(cx.now, None),
        }
        if !is_retried {
            self.note_drill(cx, reached.take(), failure.take());
        }
        self.end_turn(cx, cycle.turn);
        let update = update.take()?;
        if self.state.maintenance.is_on() {
            self.state.check_ins.is_offer_waiting = true;
            return None;
        }
        Some(self.trial_of(cx, update))
    }

    fn trial_of(&self, cx: &Context, update: Update) -> Cycle {
        let snapshot = update.snapshot.clone();
        self.new_cycle(cx, Purpose::Trial(update), [&*snapshot].into_iter())
    }

    /// Schedules an early retry if this check-in cycle failed and the last recorded drill did not.
    /// Returns whether a retry was scheduled.
    fn retries_cycle(&mut self, cx: &Context, failure: Option<&StepError>) -> bool {
        let was_failing =
            self.state.drills.last.as_ref().is_some_and(|last| last.failure.is_some());
        let check_ins = &mut self.state.check_ins;
        let retry_at = match failure {
            Some(error) if !was_failing => check_ins.patience.retry_at(cx.now, error),
            Some(_) | None => None,
        };
        let Some(retry_at) = retry_at else {
            check_ins.patience = Patience::default();
            return false;
        };
        check_ins.due = check_ins.due.map(|due| due.min(retry_at));
        self.state.wans.expected_by = None;
        true
    }

    pub(super) fn report(
        &self,
        cx: &Context,
        tunnel: &Tunnel,
        login: &Trial,
        interval: Interval,
        is_trial: bool,
    ) -> CheckIn {
        let mut services = self.services.status(cx.now, self.gates(false));
        services.sort_by_key(|service| {
            matches!(service.state, ServiceState::Running | ServiceState::Done)
        });
        let services = services.iter().take(check_in::MAX_SERVICES);
        let refused =
            self.backlog(tunnel).err().map(|why| format!("its alarms are not taken: {why}"));
        let failed_login =
            login.failure().map(|error| format!("the rescue login fails: {}", error.cause));
        let last = self.state.drills.last.as_ref();
        let failed_drill =
            last.and_then(|drill| Some((drill.time.plain(), drill.failure.as_ref()?)));
        // Leave the last drill's failure out of the report if the login has just failed at the same
        // step. The report already gives that failure as the current problem.
        let failed_drill = failed_drill
            .filter(|(_, past)| login.failure().is_none_or(|present| present.step != past.step));
        let lacks_keys = if self.login().is_none() { self.lack_of_login_keys() } else { None };
        let (alarms, epoch, seq) = self.state.alarms.standing();
        CheckIn {
            report: HealthReport {
                version: vsup_model::VERSION.into(),
                interval,
                is_stretched: false,
                services: services
                    .map(|service| (service.name.to_string(), service.state.to_string()))
                    .collect(),
                login: if refused.is_some() { LoginState::Blocked } else { login.state() },
                problem: refused.or(failed_login).or(lacks_keys).or(login.warning()),
                update_problem: self.state.check_ins.update_problem.clone(),
                snapshot: self.held_snapshot(tunnel),
                fallbacks: self.kit.fallbacks.clone(),
                wans: self.wans_as_of_call(cx, tunnel, login),
                heartbeat: None,
                heartbeat_problem: self.beats.problem(),
                release: None,
                is_healthy: Some(self.is_healthy(cx.now)),
            },
            login: None,
            failed_drill: failed_drill
                .map(|(time, error)| format!("at {time}, in step {}: {}", error.step, error.cause)),
            alarms,
            epoch,
            seq,
            summons: self.state.check_ins.summons.as_ref().map(|summons| summons.id),
            stored_id: self.stored_snapshot(tunnel).map(|snapshot| snapshot.id.clone()),
            is_trial,
            next_key: self.next_key().map(BoxKey::public),
            boot: None,
            held_offer: self.held_offer(tunnel),
        }
    }

    fn take_summons(&mut self, cx: &mut Context, from: Option<ControllerKey>, answer: &Answer) {
        let taken = &mut self.state.check_ins.summons;
        let new = answer
            .summons
            .filter(|summons| taken.as_ref().is_none_or(|taken| taken.id != summons.id));
        if let Some((summons, controller)) = new.zip(from) {
            let length = Duration::from_secs(summons.seconds);
            cx.record(Kind::Mode, format!("summoned by {} for {}", controller.0, brief(length)));
            *taken = Some(Summoned { id: summons.id, controller, until: Some(cx.now + length) });
            // Check in again soon, to tell the controller that the branch has accepted its summons
            // (its request to keep a tunnel open).
            self.state.check_ins.due = Some(cx.now + SHORTEST_CALL);
        }
    }

    /// A check-in tests the rescue path as a drill does, so this records its result as the last
    /// drill's. It does so only if the failed step or the login's state differs from the recorded
    /// one.
    fn note_drill(
        &mut self,
        cx: &mut Context,
        reached: Option<Reached>,
        failure: Option<StepError>,
    ) {
        let failure = match &reached {
            Some(reached) => reached.login.failure(),
            None if failure.is_none() => return,
            None => failure,
        };
        let report = DrillReport {
            time: cx.wall,
            failure,
            route: reached.as_ref().map(|reached| reached.route.clone()),
            management_ip: reached.as_ref().map(|reached| reached.address),
            alarm_tested: true,
            login: Some(
                reached.as_ref().map_or(LoginState::Blocked, |reached| reached.login.state()),
            ),
            warning: reached.and_then(|reached| reached.login.warning()),
        };
        let gist =
            |drill: &DrillReport| (drill.failure.as_ref().map(|error| error.step), drill.login);
        if self.state.drills.last.as_ref().map(gist) != Some(gist(&report)) {
            let text = match &report.failure {
                Some(StepError { step, cause, .. }) => {
                    format!("check-in failed at step {step}: {cause}")
                }
                None => "check-in passed".into(),
            };
            cx.record(Kind::Drill, text);
            self.state.drills.last = Some(report);
        }
    }

    fn backlog(&self, tunnel: &Tunnel) -> Result<bool, String> {
        self.state.alarms.backlog(&Destination::Controller(tunnel.route.controller.key()))
    }
}
