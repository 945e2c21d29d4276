//! Drills: the rescue path, proved while nothing depends on it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Action;
use super::Context;
use super::alarms::{Alarms, Destination};
use super::patience::Patience;
use crate::ipsec::rounds::{AttemptId, Rounds};
use crate::model::alarm::Delivery;
use crate::model::journal::Kind;
use crate::model::login::{LoginState, Trial};
use crate::model::route::{Step, StepError};
use crate::model::status::DrillReport;
use crate::model::time::Moment;

/// A sound link can take longer than one round to negotiate and get its lease.
const WAN_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drills {
    pub last: Option<DrillReport>,
    /// `drill_every` counts from here.
    counted_from: Option<Moment>,
    #[serde(skip)]
    running: Option<Running>,
    #[serde(skip)]
    patience: Patience,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Running {
    /// For a check-in to end, or for the pause after a failed try.
    Waiting {
        until: Moment,
    },
    Connecting {
        since: Moment,
    },
    Sending {
        id: String,
    },
    /// The alarm has got through, or there is no `alarm_url`.
    Alarmed,
    LoggingIn(AttemptId),
    LoginTried(Trial),
    Failed(StepError),
}

impl Drills {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn wants_tunnel(&self) -> bool {
        self.running.as_ref().is_some_and(|running| !matches!(running, Running::Waiting { .. }))
    }

    pub fn start(&mut self, now: Moment) {
        if !self.is_running() {
            self.running = Some(Running::Waiting { until: now });
            self.patience = Patience::default();
        }
    }

    /// Lets a waiting drill begin its try. No check-in may be under way.
    pub fn take_turn(&mut self, cx: &mut Context, rounds: &mut Rounds, alarms: &mut Alarms) {
        if matches!(self.running, Some(Running::Waiting { until }) if cx.reached(until)) {
            self.running = Some(Running::Connecting { since: cx.now });
            rounds.restart_round(cx.now);
            alarms.retry_now();
        }
    }

    /// A drill that says nothing about the rescue path, and so is not remembered. Says if one ran.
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
        every.is_some_and(|every| {
            let from = *self.counted_from.get_or_insert(cx.now);
            cx.reached(from + every)
        })
    }

    pub fn due_at(&self, every: Option<Duration>) -> Option<Moment> {
        Some(self.counted_from? + every?)
    }

    pub fn delivered(&mut self, delivered_id: &str, outcome: &Delivery) {
        if matches!(&self.running, Some(Running::Sending { id }) if id == delivered_id) {
            self.running = Some(match outcome {
                Delivery::Accepted => Running::Alarmed,
                Delivery::Refused(why) | Delivery::Failed(why) | Delivery::Deferred(why, _) => {
                    Running::Failed(Step::Alarm.failed(why))
                }
            });
        }
    }

    pub fn login_tried(&mut self, tunnel: AttemptId, trial: Trial) {
        if self.running == Some(Running::LoggingIn(tunnel)) {
            self.running = Some(Running::LoginTried(trial));
        }
    }

    pub fn settle(
        &mut self,
        cx: &mut Context,
        rounds: &Rounds,
        alarms: &mut Alarms,
        missing: Option<&StepError>,
    ) {
        let Some(running) = &self.running else { return };
        let tunnel = rounds.up();
        let alarm_tested = tunnel.is_some_and(|it| it.route.controller.alarm_url.is_some());
        let failure = match (running, tunnel) {
            (Running::Waiting { .. }, _) => return,
            (Running::Failed(failure), _) => Some(failure.clone()),
            (Running::LoginTried(trial), _) => trial.failure(),
            (Running::Connecting { since }, None) => {
                match missing.cloned().or(rounds.round_failure()) {
                    Some(error) if error.step == Step::Wan && !cx.reached(*since + WAN_TIMEOUT) => {
                        return;
                    }
                    Some(error) => Some(error),
                    None => return,
                }
            }
            (Running::Connecting { .. }, Some(tunnel)) if alarm_tested => {
                let to = Destination::Controller(tunnel.route.controller.key());
                // The controller gets events in order, so the undelivered ones go first.
                match alarms.backlog(&to) {
                    Err(why) => Some(Step::Alarm.failed(why)),
                    Ok(true) => return,
                    Ok(false) => {
                        let id = alarms.send_drill(cx, to, tunnel);
                        self.running = Some(Running::Sending { id });
                        return;
                    }
                }
            }
            (Running::Connecting { .. } | Running::Alarmed, Some(tunnel)) => {
                cx.act(Action::TryLogin(tunnel.id));
                self.running = Some(Running::LoggingIn(tunnel.id));
                return;
            }
            (Running::Sending { .. }, Some(_)) => return,
            (Running::LoggingIn(id), Some(tunnel)) if *id == tunnel.id => return,
            (Running::Sending { .. } | Running::Alarmed | Running::LoggingIn(_), _) => {
                Some(Step::Tunnel.failed("the tunnel was lost"))
            }
        };
        if let Some(failure) = &failure
            && let Some(until) = self.patience.retry_at(cx.now, failure)
        {
            self.running = Some(Running::Waiting { until });
            return cx.wake_at(until);
        }
        let trial = if let Running::LoginTried(trial) = running { Some(trial) } else { None };
        let text = match &failure {
            Some(StepError { step, cause, .. }) => format!("drill failed at step {step}: {cause}"),
            None => "drill passed".to_owned(),
        };
        cx.record(Kind::Drill, text);
        let report = DrillReport {
            time: cx.wall,
            failure,
            route: tunnel.map(|it| it.route.to_string()),
            management_ip: tunnel.map(|it| it.address),
            alarm_tested,
            login: Some(trial.map_or(LoginState::Blocked, Trial::state)),
            warning: trial.and_then(Trial::warning),
        };
        cx.act(Action::DrillEnded(report.clone()));
        *self = Self { last: Some(report), counted_from: Some(cx.now), ..Self::default() };
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        self.last == stored.last && self.counted_from == stored.counted_from
    }
}
