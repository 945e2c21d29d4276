//! One call from the branch to a controller: wait for a tunnel, then run some errands through it,
//! in order. An errand sends a test alarm, tries the login or sends a check-in report.
//!
//! A drill, a check-in and the trial of a new snapshot are all calls. They differ in their errands.

use std::time::Duration;

use vsup_model::alarm::Delivery;
use vsup_model::check_in::Answer;
use vsup_model::login::Trial;
use vsup_model::route::{Refusal, Step, StepError};
use vsup_model::time::Moment;

use super::alarms::{Alarms, Destination};
use super::{Action, Context};
use crate::rounds::{AttemptId, Tunnel};

/// How long a call keeps trying while WAN setup fails. A healthy link can need more than one round
/// of attempts to negotiate and get its DHCP lease.
const WAN_TIMEOUT: Duration = Duration::from_secs(15);
/// The same for a modem, a Wi-Fi link or a PPPoE session that is still connecting.
const DIAL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Errand {
    SendAlarm,
    LogIn,
    CheckIn,
}

#[derive(Clone, Debug)]
pub struct Call {
    /// The steps of the call that have not started yet.
    errands: &'static [Errand],
    stage: Stage,
    /// The result of the test of the SSH login. `None` until the login has been tried.
    pub login: Option<Trial>,
    /// The controller's answer to the check-in, once it has come.
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug)]
enum Stage {
    Connecting { since: Moment },
    Awaiting(AttemptId, Awaited),
    BetweenErrands(AttemptId),
    Failed(StepError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Awaited {
    Delivery { event_id: String },
    Login,
    Answer,
}

pub enum Progress {
    Pending,
    /// It is time to send the check-in report. The code that drives the call must send
    /// [`Action::CheckIn`] itself, because only that code has the data for the report.
    CheckInIsDue,
    Done,
    Failed(StepError),
}

impl Call {
    pub fn drill(now: Moment) -> Self {
        Self::new(now, &[Errand::SendAlarm, Errand::LogIn])
    }

    pub fn check_in(now: Moment) -> Self {
        Self::new(now, &[Errand::LogIn, Errand::CheckIn])
    }

    pub fn snapshot_trial(now: Moment) -> Self {
        Self::new(now, &[Errand::CheckIn])
    }

    fn new(now: Moment, errands: &'static [Errand]) -> Self {
        Self { errands, stage: Stage::Connecting { since: now }, login: None, answer: None }
    }

    /// When the call began waiting for a tunnel. `None` once that wait is over.
    pub fn connecting_since(&self) -> Option<Moment> {
        match self.stage {
            Stage::Connecting { since } => Some(since),
            Stage::Awaiting(..) | Stage::BetweenErrands(_) | Stage::Failed(_) => None,
        }
    }

    /// Advances the call as far as possible. `why_no_tunnel` is set once a whole round of tunnel
    /// attempts has failed.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        tunnel: Option<&Tunnel>,
        why_no_tunnel: Option<StepError>,
        alarms: &mut Alarms,
    ) -> Progress {
        match (&self.stage, tunnel) {
            (Stage::Failed(failure), _) => Progress::Failed(failure.clone()),
            (Stage::BetweenErrands(_), _) if self.errands.is_empty() => Progress::Done,
            (Stage::Connecting { since }, None) => match why_no_tunnel {
                Some(failure) if cx.reached(*since + patience_for(&failure)) => {
                    Progress::Failed(failure)
                }
                Some(_) | None => Progress::Pending,
            },
            (Stage::Connecting { .. }, Some(tunnel)) => self.begin(cx, tunnel, alarms),
            (Stage::BetweenErrands(id), Some(tunnel)) if *id == tunnel.id => {
                self.run_next_errand(cx, tunnel, alarms)
            }
            (Stage::Awaiting(id, _), Some(tunnel)) if *id == tunnel.id => Progress::Pending,
            (Stage::BetweenErrands(_) | Stage::Awaiting(..), _) => {
                Progress::Failed(Step::Tunnel.failed("the tunnel was lost"))
            }
        }
    }

    pub fn delivered(&mut self, id: &str, outcome: &Delivery) {
        if let Stage::Awaiting(tunnel, Awaited::Delivery { event_id }) = &self.stage
            && event_id == id
        {
            self.stage = match outcome {
                Delivery::Accepted => Stage::BetweenErrands(*tunnel),
                Delivery::Refused(why) | Delivery::Failed(why) | Delivery::Deferred(why, _) => {
                    Stage::Failed(Step::Alarm.failed(why))
                }
            };
        }
    }

    pub fn login_tried(&mut self, tunnel: AttemptId, trial: &Trial) {
        if self.awaits(tunnel, &Awaited::Login) {
            self.login = Some(trial.clone());
            self.stage = Stage::BetweenErrands(tunnel);
        }
    }

    pub fn answered(&mut self, tunnel: AttemptId, answer: Result<Answer, String>) {
        if !self.awaits(tunnel, &Awaited::Answer) {
            return;
        }
        match answer {
            Ok(answer) => {
                self.answer = Some(answer);
                self.stage = Stage::BetweenErrands(tunnel);
            }
            Err(why) => self.stage = Stage::Failed(Step::Alarm.failed(why)),
        }
    }

    fn awaits(&self, tunnel: AttemptId, wanted: &Awaited) -> bool {
        matches!(&self.stage, Stage::Awaiting(id, awaited) if *id == tunnel && awaited == wanted)
    }

    /// Starts the call's first errand once the queued alarm events are delivered, because the
    /// controller must get events in order.
    fn begin(&mut self, cx: &mut Context, tunnel: &Tunnel, alarms: &mut Alarms) -> Progress {
        let errands_after_alarm = self.errands.strip_prefix(&[Errand::SendAlarm]);
        if tunnel.route.controller.alarm_url.is_none() {
            self.errands = errands_after_alarm.unwrap_or(self.errands);
            return self.run_next_errand(cx, tunnel, alarms);
        }
        match alarms.backlog(&Destination::Controller(tunnel.route.controller.key())) {
            Ok(true) => Progress::Pending,
            Err(why) if errands_after_alarm.is_some() => Progress::Failed(Step::Alarm.failed(why)),
            // A check-in proceeds even if alarm delivery is failing, and reports that failure.
            Ok(false) | Err(_) => self.run_next_errand(cx, tunnel, alarms),
        }
    }

    fn run_next_errand(
        &mut self,
        cx: &mut Context,
        tunnel: &Tunnel,
        alarms: &mut Alarms,
    ) -> Progress {
        let Some((errand, later)) = self.errands.split_first() else { return Progress::Done };
        self.errands = later;
        let (awaited, progress) = match errand {
            Errand::SendAlarm => {
                let controller = Destination::Controller(tunnel.route.controller.key());
                let event_id = alarms.send_drill(cx, controller, tunnel);
                (Awaited::Delivery { event_id }, Progress::Pending)
            }
            Errand::LogIn => {
                cx.act(Action::TryLogin(tunnel.id));
                (Awaited::Login, Progress::Pending)
            }
            Errand::CheckIn => (Awaited::Answer, Progress::CheckInIsDue),
        };
        self.stage = Stage::Awaiting(tunnel.id, awaited);
        progress
    }
}

fn patience_for(failure: &StepError) -> Duration {
    match failure {
        StepError { refusal: Some(Refusal::Dialling), .. } => DIAL_TIMEOUT,
        StepError { step: Step::Wan, .. } => WAN_TIMEOUT,
        StepError { .. } => Duration::ZERO,
    }
}
