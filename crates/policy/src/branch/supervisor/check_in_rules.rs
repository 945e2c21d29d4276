//! The steps of a check-in.

use std::time::Duration;

use vsup_model::check_in;
use vsup_model::check_in::{Answer, CheckIn, HealthReport, Interval};
use vsup_model::journal::Kind;
use vsup_model::login::{LoginState, Trial};
use vsup_model::route::StepError;
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::status::{DrillReport, ServiceState};
use vsup_model::time::brief;

use super::Supervisor;
use crate::branch::alarms::Destination;
use crate::branch::call::{Call, Progress};
use crate::branch::check_in::{Cycle, Purpose, Reached, Stage, Summoned};
use crate::branch::patience::Patience;
use crate::branch::{Action, Boot, Context};
use crate::rounds::Tunnel;

/// A tunnel that stays open for longer is in use, and the call is left out.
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
        if check_ins
            .summons
            .as_mut()
            .and_then(|it| it.until.take_if(|end| cx.reached(*end)))
            .is_some()
        {
            cx.record(Kind::Mode, "the summons is over");
        }
        // A rescue uses no snapshot that is still on trial.
        let ends_trial = check_ins.trial().is_some() && self.state.maintenance.is_on();
        let can_run = self.boot == Boot::Finished && self.prerequisites.missing.is_none();
        match self.interval().filter(|_| can_run && !ends_trial) {
            None => self.state.check_ins.cycle = None,
            Some(interval) => while self.step_check_in(cx, interval) {},
        }
        let trial = self.state.check_ins.trial().map(|it| [(it.name.clone(), it.snapshot.clone())]);
        self.rounds
            .set_snapshots(cx.now, trial.as_ref().map_or(&self.prerequisites.snapshots, |it| it));
    }

    pub(super) fn interval(&self) -> Option<Interval> {
        self.prerequisites.snapshots.iter().find_map(|(_, snapshot)| snapshot.check_in)
    }

    /// Says whether a call has ended, or a cycle begun.
    fn step_check_in(&mut self, cx: &mut Context, interval: Interval) -> bool {
        let Some(mut cycle) = self.state.check_ins.cycle.take() else {
            let due = self.state.check_ins.due_at(cx.now, interval.0, cx.rng);
            // A drill and a check-in run one at a time, since both log in.
            if !cx.reached(due) || self.state.drills.is_running() {
                return false;
            }
            self.state.check_ins.schedule_next(cx.now, interval, cx.rng);
            let listed =
                self.prerequisites.snapshots.iter().filter(|(_, it)| it.check_in.is_some());
            let purpose =
                Purpose::Report { reached: None, failure: None, failed_login: None, update: None };
            self.state.check_ins.cycle = Some(self.cycle(cx, purpose, listed.map(|(_, it)| &**it)));
            return true;
        };
        let outcome = self.call(cx, &mut cycle, self.state.check_ins.pace(interval));
        let has_ended = outcome.is_some();
        self.state.check_ins.cycle = match outcome {
            Some(outcome) => self.after_call(cx, cycle, outcome),
            None => Some(cycle),
        };
        has_ended
    }

    fn cycle<'a>(
        &self,
        cx: &Context,
        purpose: Purpose,
        snapshots: impl Iterator<Item = &'a Snapshot>,
    ) -> Cycle {
        let mut calls = Vec::new();
        for controller in
            snapshots.flat_map(|it| &it.controllers).filter(|it| it.alarm_url.is_some())
        {
            calls.extend(Some(controller.key()).filter(|key| !calls.contains(key)));
        }
        Cycle { purpose, calls: calls.into(), stage: Stage::Waiting(cx.now) }
    }

    /// Takes the present call as far as it can go now.
    fn call(&mut self, cx: &mut Context, cycle: &mut Cycle, interval: Interval) -> Option<Outcome> {
        if let Stage::Waiting(since) = cycle.stage {
            match self.rounds.up() {
                Some(tunnel) if cycle.fits(tunnel) => {}
                _ if self.state.maintenance.is_on() || cycle.calls.is_empty() => {
                    return Some(Outcome::LeftOut);
                }
                Some(_) => return cx.reached(since + CLOSE_WAIT).then_some(Outcome::LeftOut),
                None if self.rounds.is_closing() => return None,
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
        let Stage::Calling(call) = &mut cycle.stage else { return None };
        if let Some(since) = call.connecting_since().filter(|_| tunnel.is_none()) {
            let is_tunnel_taken = self.rounds.is_up() || self.state.maintenance.is_on();
            // With a short interval, a dead peer would make the branch silent at the others.
            let may_hurry = self.rounds.controllers().len() > 1
                && !self.state.check_ins.has_missed
                && !is_trial;
            let hurry_at = since + (interval.0 / 2).max(SHORTEST_CALL);
            if is_tunnel_taken || (may_hurry && cx.reached(hurry_at)) {
                return Some(Outcome::LeftOut);
            }
        }
        let progress =
            call.advance(cx, tunnel, self.rounds.round_failure(), &mut self.state.alarms);
        // The trial of a snapshot does not log in.
        let login = call.login.clone().unwrap_or(Trial::BoxAnswers);
        match progress {
            Progress::Pending => None,
            Progress::CheckInIsDue => {
                let tunnel = tunnel?;
                let report = self.report(cx, tunnel, &login, interval, is_trial);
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
        let called = cycle.calls.pop_front();
        cycle.stage = Stage::Waiting(cx.now);
        match (&mut cycle.purpose, outcome) {
            (Purpose::Trial(_), Outcome::LeftOut) => {
                self.note_update(
                    cx,
                    Some("it is tried once the tunnel is no longer in use".into()),
                );
                return None;
            }
            (Purpose::Trial(update), Outcome::Failed(error)) => {
                if update.has_new_key() || cycle.calls.is_empty() {
                    self.note_update(cx, Some(error.cause));
                    return None;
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
                _ = failure.get_or_insert(error)
            }
            (
                Purpose::Report { reached, failed_login, update, .. },
                Outcome::Answered(login, answer),
            ) => {
                self.take_summons(cx, called, &answer);
                *failed_login = failed_login.take().or(login.failure());
                // Peers may disagree for a while, so the first that answers decides.
                if let Some(tunnel) = self.rounds.up().filter(|_| reached.is_none()) {
                    *reached = Some(Reached {
                        route: tunnel.route.to_string(),
                        address: tunnel.address,
                        login,
                    });
                    *update = self.take_offer(cx, answer.snapshot);
                }
            }
        }
        let (Purpose::Report { reached, failure, failed_login, update }, true) =
            (&mut cycle.purpose, cycle.calls.is_empty())
        else {
            return Some(cycle);
        };
        self.state.check_ins.has_missed = reached.is_none();
        let setback = if reached.is_some() { failed_login.as_ref() } else { failure.as_ref() };
        if !self.retries_cycle(cx, setback) {
            self.note_drill(cx, reached.take(), failure.take());
        }
        let update = update.take().filter(|_| !self.state.maintenance.is_on())?;
        Some(self.cycle(cx, Purpose::Trial(update.clone()), [&*update.snapshot].into_iter()))
    }

    /// Brings the next cycle forward if this one has newly failed, and says whether it did.
    fn retries_cycle(&mut self, cx: &Context, failure: Option<&StepError>) -> bool {
        let was_failing =
            self.state.drills.last.as_ref().is_some_and(|last| last.failure.is_some());
        let check_ins = &mut self.state.check_ins;
        let new_failure = failure.filter(|_| !was_failing);
        let Some(retry_at) =
            new_failure.and_then(|error| check_ins.patience.retry_at(cx.now, error))
        else {
            check_ins.patience = Patience::default();
            return false;
        };
        check_ins.due = check_ins.due.map(|due| due.min(retry_at));
        true
    }

    fn report(
        &self,
        cx: &Context,
        tunnel: &Tunnel,
        login: &Trial,
        interval: Interval,
        is_trial: bool,
    ) -> CheckIn {
        let mut services = self.services.status(cx.now, self.gates(false));
        services.sort_by_key(|it| matches!(it.state, ServiceState::Running | ServiceState::Done));
        let services = services.iter().take(check_in::MAX_SERVICES);
        let refused =
            self.backlog(tunnel).err().map(|why| format!("its alarms are not taken: {why}"));
        let failed_login =
            login.failure().map(|it| format!("the rescue login fails: {}", it.cause));
        let last = self.state.drills.last.as_ref();
        let failed_drill = last.and_then(|it| Some((it.time.plain(), it.failure.as_ref()?)));
        // A login that still fails is the present problem, and no past one.
        let failed_drill =
            failed_drill.filter(|(_, it)| login.failure().is_none_or(|now| now.step != it.step));
        let lacks_keys = self.lack_of_login_keys().filter(|_| self.login().is_none());
        let (alarms, epoch, seq) = self.state.alarms.standing();
        CheckIn {
            report: HealthReport {
                version: vsup_model::VERSION.into(),
                interval,
                services: services.map(|it| (it.name.to_string(), it.state.to_string())).collect(),
                login: if refused.is_some() { LoginState::Blocked } else { login.state() },
                problem: refused.or(failed_login).or(lacks_keys).or(login.warning()),
                update_problem: self.state.check_ins.update_problem.clone(),
                snapshot: self.held(tunnel),
            },
            login: None,
            failed_drill: failed_drill
                .map(|(time, it)| format!("at {time}, in step {}: {}", it.step, it.cause)),
            alarms,
            epoch,
            seq,
            summons: self.state.check_ins.summons.as_ref().map(|it| it.id),
            stored_id: self.stored(tunnel).map(|it| it.id.clone()),
            is_trial,
        }
    }

    fn take_summons(&mut self, cx: &mut Context, from: Option<ControllerKey>, answer: &Answer) {
        let taken = &mut self.state.check_ins.summons;
        let new = answer.summons.filter(|it| taken.as_ref().is_none_or(|taken| taken.id != it.id));
        if let Some((summons, controller)) = new.zip(from) {
            let length = Duration::from_secs(summons.seconds);
            cx.record(Kind::Mode, format!("summoned by {} for {}", controller.0, brief(length)));
            *taken = Some(Summoned { id: summons.id, controller, until: Some(cx.now + length) });
            // So that the controller hears that it was taken.
            self.state.check_ins.due = Some(cx.now + SHORTEST_CALL);
        }
    }

    /// Stored only when a drill goes another way than the last.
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
            route: reached.as_ref().map(|it| it.route.clone()),
            management_ip: reached.as_ref().map(|it| it.address),
            alarm_tested: true,
            login: Some(reached.as_ref().map_or(LoginState::Blocked, |it| it.login.state())),
            warning: reached.and_then(|it| it.login.warning()),
        };
        let gist = |it: &DrillReport| (it.failure.as_ref().map(|it| it.step), it.login);
        if self.state.drills.last.as_ref().map(gist) != Some(gist(&report)) {
            cx.record(
                Kind::Drill,
                match &report.failure {
                    Some(StepError { step, cause, .. }) => {
                        format!("check-in failed at step {step}: {cause}")
                    }
                    None => "check-in passed".into(),
                },
            );
            self.state.drills.last = Some(report);
        }
    }

    fn backlog(&self, tunnel: &Tunnel) -> Result<bool, String> {
        self.state.alarms.backlog(&Destination::Controller(tunnel.route.controller.key()))
    }
}
