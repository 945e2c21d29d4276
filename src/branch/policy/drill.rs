//! Drills: the rescue path, proved while nothing depends on it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Action;
use super::Pass;
use super::alarms::{Alarms, Destination};
use crate::ipsec::rounds::Attempts;
use crate::model::alarm::Delivery;
use crate::model::journal::Kind;
use crate::model::route::{Blocker, Step};
use crate::model::status::DrillReport;
use crate::model::time::Moment;

/// A sound link can take longer than one round to negotiate and get its lease.
const WAN_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drills {
    pub last: Option<DrillReport>,
    /// `drill_every` counts from here.
    counted_from: Option<Moment>,
    #[serde(skip)]
    running: Option<Running>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Running {
    Connecting { since: Moment },
    Sending { id: String },
    Answered(Option<Blocker>),
}

impl Drills {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn start(&mut self, now: Moment, attempts: &mut Attempts, alarms: &mut Alarms) {
        if !self.is_running() {
            self.running = Some(Running::Connecting { since: now });
            attempts.restart_round(now);
            alarms.retry_now();
        }
    }

    /// A drill that says nothing about the rescue path, and so is not remembered.
    pub fn abandon(&mut self, pass: &mut Pass, why: &str) {
        if self.running.take().is_some() {
            pass.act(Action::DrillEnded(DrillReport {
                time: pass.wall,
                failure: Some(Step::Snapshot.blocked(why)),
                route: None,
                management_ip: None,
                alarm_tested: false,
            }));
        }
    }

    pub fn is_due(&mut self, pass: &mut Pass, every: Option<Duration>) -> bool {
        every.is_some_and(|every| {
            let from = *self.counted_from.get_or_insert(pass.now);
            pass.reached(from + every)
        })
    }

    pub fn due_at(&self, every: Option<Duration>) -> Option<Moment> {
        Some(self.counted_from? + every?)
    }

    pub fn delivered(&mut self, delivered_id: &str, outcome: &Delivery) {
        if matches!(&self.running, Some(Running::Sending { id }) if id == delivered_id) {
            self.running = Some(Running::Answered(match outcome {
                Delivery::Accepted => None,
                Delivery::Refused(why) | Delivery::Failed(why) => Some(Step::Alarm.blocked(why)),
            }));
        }
    }

    pub fn settle(
        &mut self,
        pass: &mut Pass,
        attempts: &Attempts,
        alarms: &mut Alarms,
        missing: Option<&Blocker>,
    ) {
        let Some(running) = &self.running else { return };
        let tunnel = attempts.up();
        let alarm_tested = tunnel.is_some_and(|it| it.route.controller.alarm_url.is_some());
        let failure = match (running, tunnel) {
            (Running::Answered(failure), _) => failure.clone(),
            (Running::Connecting { since }, None) => {
                match missing.cloned().or(attempts.round_failure()) {
                    Some(blocker)
                        if blocker.step == Step::Wan && !pass.reached(*since + WAN_PATIENCE) =>
                    {
                        return;
                    }
                    Some(blocker) => Some(blocker),
                    None => return,
                }
            }
            (Running::Connecting { .. }, Some(_)) if !alarm_tested => None,
            (Running::Connecting { .. }, Some(tunnel)) => {
                let to = Destination::Controller(tunnel.route.controller.key());
                // The controller sees events in order, so what it is owed goes first.
                match alarms.obstacle(&to) {
                    Err(why) => Some(Step::Alarm.blocked(why)),
                    Ok(true) => return,
                    Ok(false) => {
                        let id = alarms.send_drill(pass, to, tunnel);
                        self.running = Some(Running::Sending { id });
                        return;
                    }
                }
            }
            (Running::Sending { .. }, Some(_)) => return,
            (Running::Sending { .. }, None) => Some(Step::Tunnel.blocked("the tunnel was lost")),
        };
        let text = match &failure {
            Some(Blocker { step, cause }) => format!("drill failed at step {step}: {cause}"),
            None => "drill passed".to_owned(),
        };
        pass.record(Kind::Drill, text);
        let report = DrillReport {
            time: pass.wall,
            failure,
            route: tunnel.map(|it| it.route.to_string()),
            management_ip: tunnel.map(|it| it.address),
            alarm_tested,
        };
        pass.act(Action::DrillEnded(report.clone()));
        *self = Self { last: Some(report), counted_from: Some(pass.now), running: None };
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        self.last == stored.last && self.counted_from == stored.counted_from
    }
}
