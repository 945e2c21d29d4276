//! The state machine of one service.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vsup_model::config::service::Service;
use vsup_model::failure::{Failure, Health};
use vsup_model::notice::{MAX_EXTENSION, Notice};
use vsup_model::time::Moment;

use super::unit_view::UnitView;
use crate::backoff;
use crate::branch::{Action, Context};

/// A service's state that survives a restart of vsup, but not a reboot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub restarts: u64,
    pub last_exit: Option<String>,
    /// How many times the service has failed since it last stayed ready for `reset_after`.
    pub streak: u32,
    pub retry_at: Option<Moment>,
    pub stopped_by_operator: bool,
    /// Whether the service has run as a systemd unit. If so, vsup keeps it running even if the unit
    /// is disabled for the next boot.
    pub has_run_as_unit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The service is a systemd unit whose state vsup does not know: systemd has not reported on it
    /// yet, or vsup is shutting down and has left it running.
    Unknown,
    Down,
    Starting {
        since: Moment,
    },
    Ready {
        since: Moment,
        proven: bool,
    },
    /// The service is to be stopped, but waits for the services that need it to stop first.
    StopPending,
    Stopping,
}

#[derive(Debug)]
pub struct Supervised {
    pub spec: Arc<Service>,
    pub phase: Phase,
    pub history: History,
    /// Whether the service's failures count towards maintenance mode: it is critical, or a critical
    /// service needs it.
    pub counted: bool,
    pub needs: Vec<usize>,
    pub dependents: Vec<usize>,
    pub after: Vec<usize>,
    /// The services that name this one under `after`.
    pub followers: Vec<usize>,
    /// What is known of the service's unit, while systemd runs the service.
    pub unit: Option<UnitView>,
    /// Whether the service was removed from the config. It is forgotten once it is down.
    pub removed: bool,
    /// Whether an operator has asked to start the service. If so, neither a backoff nor a
    /// maintenance hold delays the start.
    pub urgent: bool,
    /// Whether a link, address or route appeared while the service was starting, perhaps too late
    /// for the service to use it.
    pub network_grew: bool,
    /// The service was starting while vsup was down, so its ready message may be lost.
    pub may_have_missed_ready: bool,
    /// Whether this vsup process has started the service, or taken it over from an earlier vsup.
    pub has_run: bool,
    pub pid: Option<i32>,
    pub run: RunState,
}

/// The probe results and sd_notify messages of the service's current run.
#[derive(Debug, Default)]
pub struct RunState {
    /// The latest result of the `ready` probe while the service starts, and of the `health` probe
    /// once it is ready.
    pub probed: Option<Health>,
    pub misses: u32,
    pub status_text: Option<String>,
    /// The extended deadline for becoming ready, if the service has asked for more time through
    /// sd_notify.
    extended_to: Option<Moment>,
    pub reloading_since: Option<Moment>,
    pub is_stopping: bool,
}

impl Supervised {
    pub fn new(spec: Arc<Service>, history: History) -> Self {
        Self {
            phase: if spec.unit().is_some() { Phase::Unknown } else { Phase::Down },
            unit: spec.unit().map(|_| UnitView::default()),
            spec,
            after: Vec::new(),
            followers: Vec::new(),
            history,
            counted: false,
            needs: Vec::new(),
            dependents: Vec::new(),
            removed: false,
            urgent: false,
            network_grew: false,
            may_have_missed_ready: false,
            has_run: false,
            pid: None,
            run: RunState::default(),
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready { .. })
    }

    pub fn is_down(&self) -> bool {
        self.phase == Phase::Down
    }

    /// Whether the service is down or in an unknown state, so that nothing has to wait for it to
    /// stop.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Down | Phase::Unknown)
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::StopPending | Phase::Stopping)
    }

    /// Whether the service is starting or ready, so that an exit would be a failure.
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Starting { .. } | Phase::Ready { .. })
    }

    pub fn start(&mut self, cx: &mut Context) {
        let is_ordered = self.urgent;
        self.begin_run(cx.now);
        if let Some(unit) = &mut self.unit {
            unit.invocation = None;
            unit.off = None;
        }
        cx.act(Action::Start { service: self.spec.clone(), is_ordered });
    }

    pub fn begin_run(&mut self, now: Moment) {
        self.phase = Phase::Starting { since: now };
        self.run = RunState::default();
        self.history.retry_at = None;
        self.urgent = false;
        self.network_grew = false;
        self.has_run = true;
    }

    pub fn became_ready(&mut self, now: Moment) {
        if matches!(self.phase, Phase::Starting { .. }) {
            self.phase = Phase::Ready { since: now, proven: false };
            self.network_grew = false;
            self.run.probed = None;
            if self.spec.is_oneshot() {
                self.pid = None;
            }
        }
    }

    pub fn request_stop(&mut self) {
        if self.is_live() {
            self.phase = Phase::StopPending;
        }
    }

    pub fn stop(&mut self, cx: &mut Context) {
        self.phase = Phase::Stopping;
        if let Some(unit) = &mut self.unit {
            unit.is_told_to_stop = true;
            unit.restarts_itself = false;
        }
        cx.act(Action::Stop(self.spec.name.clone()));
    }

    pub fn gone(&mut self) {
        self.phase = Phase::Down;
        self.may_have_missed_ready = false;
        self.pid = None;
        self.run = RunState::default();
        // A config reload may have turned the service into a systemd unit while the process that
        // vsup ran for it was still stopping. If so, begin to track the unit now.
        if self.spec.unit().is_some() {
            self.unit.get_or_insert_default();
        }
    }

    pub fn stay_stopped(&mut self) {
        self.history.stopped_by_operator = true;
        self.urgent = false;
        self.history.retry_at = None;
        self.history.streak = 0;
    }

    pub fn notified(&mut self, now: Moment, notice: Notice) {
        let run = &mut self.run;
        match (notice, self.phase) {
            (Notice::Status(text), _) => {
                run.status_text = Some(text).filter(|text| !text.is_empty())
            }
            (Notice::Extend(by), Phase::Starting { since }) => {
                run.extended_to = run.extended_to.max(Some((now + by).min(since + MAX_EXTENSION)));
            }
            (Notice::Reloading, Phase::Ready { .. }) => {
                run.reloading_since = run.reloading_since.or(Some(now));
            }
            (Notice::Ready, _) => run.reloading_since = None,
            (Notice::Stopping, _) => run.is_stopping = true,
            _ => {}
        }
    }

    pub fn fail(&mut self, cx: &mut Context, failure: &Failure) {
        let restart = self.spec.restart;
        let wait = match self.history.streak.checked_sub(1) {
            Some(doublings) if !self.network_grew => {
                backoff::wait(restart.delay, doublings, restart.max_delay, cx.rng)
            }
            Some(_) | None => std::time::Duration::ZERO,
        };
        self.history.retry_at = Some(cx.now + wait);
        self.history.streak = self.history.streak.saturating_add(1);
        self.history.restarts += 1;
        self.history.last_exit = Some(failure.to_string());
        if self.unit.is_some() && !failure.is_verdict() {
            // systemd has seen this failure itself, so vsup sends no stop. systemd cleans up the
            // unit, and may restart it.
            self.phase = Phase::Stopping;
        } else {
            self.stop(cx);
        }
    }

    pub fn probed(&mut self, health: Health) -> Option<Failure> {
        let run = &mut self.run;
        if run.reloading_since.is_some() || run.is_stopping {
            return None;
        }
        run.probed = Some(health.clone());
        let is_ready = matches!(self.phase, Phase::Ready { .. });
        if !is_ready {
            return None;
        }
        let limit = self.spec.health()?.failures;
        let Health::Miss(cause) = health else {
            run.misses = 0;
            return None;
        };
        run.misses += 1;
        (run.misses >= limit).then_some(Failure::Unhealthy(cause))
    }

    pub fn expire(&mut self, cx: &mut Context) -> Option<Failure> {
        self.expire_unit(cx);
        if self.run.reloading_since.is_some_and(|since| cx.reached(since + self.spec.start_timeout))
        {
            self.run.reloading_since = None;
        }
        match self.phase {
            Phase::Starting { since } => {
                let usual = since + self.spec.start_timeout;
                let limit = self.run.extended_to.map_or(usual, |asked| asked.max(usual));
                return cx.reached(limit).then_some(Failure::StartTimeout);
            }
            Phase::Ready { since, proven: false } => {
                let guarded = !self.spec.guards().is_empty();
                // Set the `reset_after` timer only if there is a failure streak to reset or a
                // guarded file to save, so that an idle supervisor does not wake up.
                if (guarded || self.history.streak > 0)
                    && cx.reached(since + self.spec.restart.reset_after)
                {
                    self.phase = Phase::Ready { since, proven: true };
                    self.history.streak = 0;
                    if guarded {
                        cx.act(Action::KeepGuarded(self.spec.clone()));
                    }
                }
            }
            Phase::Unknown
            | Phase::Ready { .. }
            | Phase::Down
            | Phase::StopPending
            | Phase::Stopping => {}
        }
        None
    }
}
