//! Drills: tests of the rescue path, run while the branch does not need a rescue.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::journal::Kind;
use vsup_model::login::{LoginState, Trial};
use vsup_model::route::{Step, StepError};
use vsup_model::status::DrillReport;
use vsup_model::time::Moment;

use super::alarms::Alarms;
use super::call::{Call, Progress};
use super::patience::Patience;
use super::{Action, Context};
use crate::rounds::Rounds;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Drills {
    pub last: Option<DrillReport>,
    /// The moment from which the `drill_every` interval is measured.
    counted_from: Option<Moment>,
    #[serde(skip)]
    running: Option<Running>,
    #[serde(skip)]
    patience: Patience,
    #[serde(skip)]
    is_scheduled: bool,
}

#[derive(Clone, Debug)]
enum Running {
    /// The drill has not begun its call. It waits for a running check-in to end, or for the pause
    /// after a failed try.
    Waiting {
        until: Moment,
    },
    Calling(Call),
}

impl Drills {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn wants_tunnel(&self) -> bool {
        matches!(self.running, Some(Running::Calling(_)))
    }

    pub fn start(&mut self, now: Moment) {
        if !self.is_running() {
            self.running = Some(Running::Waiting { until: now });
            self.patience = Patience::default();
        }
        self.is_scheduled = false;
    }

    pub fn start_scheduled(&mut self, now: Moment) {
        if !self.is_running() {
            self.start(now);
            self.is_scheduled = true;
        }
    }

    /// Whether a drill is running that is no routine one.
    pub fn was_asked_for(&self) -> bool {
        self.wants_tunnel() && !self.is_scheduled
    }

    /// Starts a waiting drill once its pause is over. Call this only while no check-in is running.
    pub fn take_turn(&mut self, cx: &mut Context, rounds: &mut Rounds, alarms: &mut Alarms) {
        if matches!(self.running, Some(Running::Waiting { until }) if cx.reached(until)) {
            self.running = Some(Running::Calling(Call::drill(cx.now)));
            rounds.restart_round(cx.now);
            alarms.retry_now();
        }
    }

    /// Aborts the drill without recording a result, because an aborted drill proves nothing about
    /// the rescue path. Returns whether a drill was running.
    pub fn abandon(&mut self, cx: &mut Context, why: &str) -> bool {
        let was_running = self.running.take().is_some();
        if was_running {
            cx.act(Action::DrillEnded(DrillReport {
                time: cx.wall,
                failure: Some(Step::Snapshot.failed(why)),
                route: None,
                management_ip: None,
                alarm_tested: false,
                login: Some(LoginState::Blocked),
                warning: None,
            }));
        }
        was_running
    }

    pub fn is_due(&mut self, cx: &mut Context, every: Option<Duration>) -> bool {
        let Some(every) = every else { return false };
        let from = *self.counted_from.get_or_insert(cx.now);
        cx.reached(from + every)
    }

    pub fn due_at(&self, every: Option<Duration>) -> Option<Moment> {
        Some(self.counted_from? + every?)
    }

    pub fn call(&mut self) -> Option<&mut Call> {
        match &mut self.running {
            Some(Running::Calling(call)) => Some(call),
            Some(Running::Waiting { .. }) | None => None,
        }
    }

    pub fn settle(
        &mut self,
        cx: &mut Context,
        rounds: &Rounds,
        alarms: &mut Alarms,
        missing: Option<&StepError>,
    ) {
        let Some(call) = self.call() else { return };
        let tunnel = rounds.up();
        let why_no_tunnel = missing.cloned().or(rounds.round_failure());
        let failure = match call.advance(cx, tunnel, why_no_tunnel, alarms) {
            Progress::Pending | Progress::CheckInIsDue => return,
            Progress::Done => call.login.as_ref().and_then(Trial::failure),
            Progress::Failed(failure) => Some(failure),
        };
        let trial = call.login.take();
        if let Some(failure) = &failure
            && let Some(until) = self.patience.retry_at(cx.now, failure)
        {
            self.running = Some(Running::Waiting { until });
            return cx.wake_at(until);
        }
        let text = match &failure {
            Some(StepError { step, cause, .. }) => format!("drill failed at step {step}: {cause}"),
            None => "drill passed".to_owned(),
        };
        cx.record(Kind::Drill, text);
        let report = DrillReport {
            time: cx.wall,
            failure,
            route: tunnel.map(|tunnel| tunnel.route.to_string()),
            management_ip: tunnel.map(|tunnel| tunnel.address),
            alarm_tested: tunnel.is_some_and(|tunnel| tunnel.route.controller.alarm_url.is_some()),
            login: Some(trial.as_ref().map_or(LoginState::Blocked, Trial::state)),
            warning: trial.as_ref().and_then(Trial::warning),
        };
        cx.act(Action::DrillEnded(report.clone()));
        *self = Self { last: Some(report), counted_from: Some(cx.now), ..Self::default() };
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        self.last == stored.last && self.counted_from == stored.counted_from
    }
}
