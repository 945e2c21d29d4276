//! The state machine of one service.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::branch::policy::Action;
use crate::branch::policy::Context;
use crate::config::service::{Kind, Service};
use crate::model::backoff;
use crate::model::failure::{Failure, Health};
use crate::model::status::{ServiceState, ServiceStatus};
use crate::model::time::Moment;

/// What outlasts a restart of vsup, but not a reboot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub restarts: u64,
    pub last_exit: Option<String>,
    /// Failures since it last stayed ready for `reset_after`.
    pub streak: u32,
    pub retry_at: Option<Moment>,
    pub stopped_by_operator: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Down,
    Starting {
        since: Moment,
    },
    Ready {
        since: Moment,
        proven: bool,
    },
    /// Asked to stop, and waiting for its dependents to go first.
    StopPending,
    Stopping,
}

#[derive(Debug)]
pub struct Supervised {
    pub spec: Arc<Service>,
    pub phase: Phase,
    pub history: History,
    /// Critical, or needed by a service that is.
    pub counted: bool,
    pub needs: Vec<usize>,
    pub dependents: Vec<usize>,
    /// Gone from the config, and dropped once it is down.
    pub removed: bool,
    /// An operator asked for it, so neither backoff nor a hold delays it.
    pub urgent: bool,
    /// A link, address or route appeared during this start, perhaps too late for it.
    pub network_grew: bool,
    /// It was starting while vsup was down, so its ready message may be lost.
    pub unheard: bool,
    /// This vsup has started or adopted it.
    pub has_run: bool,
    pub pid: Option<i32>,
    misses: u32,
    health_note: Option<String>,
}

impl Supervised {
    pub fn new(spec: Arc<Service>, history: History) -> Self {
        Self {
            spec,
            phase: Phase::Down,
            history,
            counted: false,
            needs: Vec::new(),
            dependents: Vec::new(),
            removed: false,
            urgent: false,
            network_grew: false,
            unheard: false,
            has_run: false,
            pid: None,
            misses: 0,
            health_note: None,
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready { .. })
    }

    pub fn is_down(&self) -> bool {
        self.phase == Phase::Down
    }

    /// Whether an exit now would be a failure, since vsup has not asked for one.
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Starting { .. } | Phase::Ready { .. })
    }

    pub fn start(&mut self, cx: &mut Context) {
        self.phase = Phase::Starting { since: cx.now };
        self.history.retry_at = None;
        (self.urgent, self.network_grew, self.has_run) = (false, false, true);
        cx.act(Action::Start(self.spec.clone()));
    }

    pub fn became_ready(&mut self, now: Moment) {
        if matches!(self.phase, Phase::Starting { .. }) {
            self.phase = Phase::Ready { since: now, proven: false };
            self.network_grew = false;
            if self.spec.run.kind == Kind::Oneshot {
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
        cx.act(Action::Stop(self.spec.name.clone()));
    }

    pub fn gone(&mut self) {
        (self.phase, self.unheard) = (Phase::Down, false);
        (self.pid, self.misses, self.health_note) = (None, 0, None);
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
        self.stop(cx);
    }

    pub fn probed(&mut self, health: Health) -> Option<Failure> {
        let limit = self.spec.run.health().filter(|_| self.is_ready())?.failures;
        (self.misses, self.health_note) = match health {
            Health::Good => (0, None),
            Health::Degraded(note) => (0, Some(format!("degraded: {note}"))),
            Health::Miss(cause) if self.misses + 1 >= limit => {
                return Some(Failure::Unhealthy(cause));
            }
            Health::Miss(cause) => {
                let misses = self.misses + 1;
                (misses, Some(format!("missed {misses} of {limit} health checks: {cause}")))
            }
        };
        None
    }

    pub fn expire(&mut self, cx: &mut Context) -> Option<Failure> {
        match self.phase {
            Phase::Starting { since } if cx.reached(since + self.spec.start_timeout) => {
                return Some(Failure::StartTimeout);
            }
            Phase::Ready { since, proven: false } => {
                let guarded = !self.spec.run.guards.is_empty();
                // With nothing to reset or to keep, an idle supervisor need not wake for this.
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
            Phase::Starting { .. }
            | Phase::Ready { .. }
            | Phase::Down
            | Phase::StopPending
            | Phase::Stopping => {}
        }
        None
    }

    /// `lacking` is a service that it needs and that is not ready.
    pub fn status(
        &self,
        now: Moment,
        lacking: Option<&str>,
        paused: Option<&str>,
        awaits_boot: bool,
    ) -> ServiceStatus {
        let mut note = self.health_note.clone();
        let (mut ready_seconds, mut retry_in_seconds) = (None, None);
        let state = match (self.phase, lacking) {
            (Phase::Starting { .. }, _) => ServiceState::Starting,
            (Phase::StopPending | Phase::Stopping, _) => ServiceState::Stopping,
            (Phase::Ready { since, .. }, _) => {
                ready_seconds = Some(now.since(since).as_secs());
                match self.spec.run.kind {
                    Kind::Daemon { .. } => ServiceState::Running,
                    Kind::Oneshot => ServiceState::Done,
                }
            }
            (Phase::Down, _) if self.history.stopped_by_operator => ServiceState::Stopped,
            (Phase::Down, _) if awaits_boot => {
                note = Some("waits for the boot".into());
                ServiceState::Waiting
            }
            (Phase::Down, Some(need)) => {
                note = Some(format!("needs {need}"));
                ServiceState::Waiting
            }
            (Phase::Down, None) => {
                note = paused.map(String::from);
                let retry_at = self.history.retry_at.filter(|_| paused.is_none());
                retry_in_seconds = retry_at.map(|at| now.seconds_until(at));
                ServiceState::Backoff
            }
        };
        ServiceStatus {
            name: self.spec.name.clone(),
            state,
            pid: self.pid,
            restarts: self.history.restarts,
            last_exit: self.history.last_exit.clone(),
            critical: self.spec.critical,
            ready_seconds,
            retry_in_seconds,
            note,
            dropped_lines: 0,
        }
    }
}
