//! Builds one service's entry in the output of `vsup status`.

use vsup_model::config::probe::Ready;
use vsup_model::config::service::Kind;
use vsup_model::failure::Health;
use vsup_model::status::{ProbeStatus, ServiceState, ServiceStatus};
use vsup_model::time::{Moment, brief};
use vsup_model::unit::Off;

use super::service::{Phase, Supervised};

/// What keeps a service that is down from starting.
pub enum Obstacle<'a> {
    Boot,
    Need(&'a str),
    After(&'a str),
    Pause(&'static str),
}

impl Supervised {
    pub fn status(&self, now: Moment, obstacle: Option<Obstacle>) -> ServiceStatus {
        let mut ready_seconds = None;
        let mut retry_in_seconds = None;
        let off = self.off();
        let waiting = |note: String| (ServiceState::Waiting, Some(note));
        let (state, note) = match (self.phase, obstacle) {
            (Phase::Unknown, _) => waiting("systemd has not answered".into()),
            (Phase::StopPending | Phase::Stopping, _) => (ServiceState::Stopping, None),
            _ if self.run.is_stopping => (ServiceState::Stopping, Some("of its own accord".into())),
            (Phase::Starting { .. }, _) => {
                (ServiceState::Starting, self.probe_result().map(|why| format!("not ready: {why}")))
            }
            (Phase::Ready { since, .. }, _) => {
                ready_seconds = Some(now.since(since).as_secs());
                let is_done =
                    self.spec.is_oneshot() || self.unit.as_ref().is_some_and(|unit| unit.is_done);
                let note = match (self.run.reloading_since, &self.run.probed) {
                    _ if self.is_resting() => {
                        self.unit.as_ref().and_then(|unit| unit.rest_note.clone())
                    }
                    (Some(_), _) => Some("reloading".into()),
                    (None, Some(Health::Good)) => None,
                    (None, _) => self.probe_result(),
                };
                (if is_done { ServiceState::Done } else { ServiceState::Running }, note)
            }
            (Phase::Down, _) if self.history.stopped_by_operator => (ServiceState::Stopped, None),
            (Phase::Down, _) if off.is_some() => {
                let is_waiting = matches!(off, Some(Off::Awaits(_)));
                let state = if is_waiting { ServiceState::Waiting } else { ServiceState::Stopped };
                (state, off.map(Off::to_string))
            }
            (Phase::Down, _) if self.restarts_itself() => {
                (ServiceState::Backoff, Some("systemd restarts it".into()))
            }
            (Phase::Down, Some(Obstacle::Boot)) => waiting("waits for the boot".into()),
            (Phase::Down, Some(Obstacle::Need(need))) => waiting(format!("needs {need}")),
            (Phase::Down, Some(Obstacle::After(other))) => waiting(format!("starts after {other}")),
            (Phase::Down, Some(Obstacle::Pause(why))) => (ServiceState::Backoff, Some(why.into())),
            (Phase::Down, None) => {
                retry_in_seconds = self.history.retry_at.map(|at| now.seconds_until(at));
                (ServiceState::Backoff, None)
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
            unit: self.spec.unit().cloned(),
            status_text: self.run.status_text.clone(),
            probes: self.probes(),
        }
    }

    /// The service's name, with the reason if nothing is going to start it.
    pub fn name_with_reason(&self) -> String {
        let name = &self.spec.name;
        match self.off() {
            Some(why) => format!("{name} ({why})"),
            None if self.history.stopped_by_operator => format!("{name} (stopped by an operator)"),
            None => name.to_string(),
        }
    }

    fn probe_result(&self) -> Option<String> {
        let limit =
            if self.is_ready() { self.spec.health().map(|check| check.failures) } else { None };
        Some(match (self.run.probed.as_ref()?, limit) {
            (Health::Good, _) => "passed".into(),
            (Health::Degraded(note), _) => format!("degraded: {note}"),
            (Health::Miss(cause), None) => cause.clone(),
            (Health::Miss(cause), Some(limit)) => {
                format!("missed {} of {limit} health checks: {cause}", self.run.misses)
            }
        })
    }

    fn probes(&self) -> Vec<ProbeStatus> {
        let status = |key: &str, probe, result| ProbeStatus { key: key.into(), probe, result };
        let is_ready = self.is_ready();
        let run = self.spec.run();
        let passed = || is_ready.then(|| "passed".to_owned());
        let ready = run.and_then(|run| match &run.kind {
            Kind::Daemon { ready: Some(Ready::Notify), .. } => Some("notify".to_owned()),
            Kind::Daemon { ready: Some(Ready::Probe { probe, .. }), .. } => Some(probe.to_string()),
            Kind::Daemon { ready: None, .. } | Kind::Oneshot => None,
        });
        let probes = [
            ready.map(|probe| status("ready", probe, passed().or_else(|| self.probe_result()))),
            self.spec.health().map(|check| {
                let probe = format!("{}, every {}", check.probe, brief(check.every));
                let result = if is_ready { self.probe_result() } else { None };
                status("health", probe, result)
            }),
            run.and_then(|run| run.watchdog())
                .map(|period| status("watchdog", format!("every {}", brief(period)), passed())),
        ];
        probes.into_iter().flatten().collect()
    }
}
