//! Models the failure window, holds, and entering and leaving maintenance, to predict the exact
//! mode.

use std::time::Duration;

use vsup_model::config::Maintenance as Settings;
use vsup_model::status;
use vsup_model::status::Status;
use vsup_model::time::Moment;

use super::{Rule, Verdict, require};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub struct Mode {
    pub hold_until: Option<Moment>,
    failures: Vec<Moment>,
    pub entered_at: Option<Moment>,
    left_at: Option<Moment>,
    relapses: u32,
    healthy_since: Option<Moment>,
    unhealthy_since: Option<Moment>,
    reported_on: bool,
}

impl Mode {
    pub fn is_on(&self) -> bool {
        self.entered_at.is_some()
    }

    pub fn is_timing(&self) -> bool {
        let counting = !self.failures.is_empty() || self.unhealthy_since.is_some();
        self.hold_until.is_some() || (counting && !self.is_on())
    }

    /// Restarts the recovery timer, because a restarted vsup did not see how long the branch was
    /// healthy.
    pub fn vsup_started(&mut self) {
        self.healthy_since = None;
    }

    pub fn count(&mut self, now: Moment, settings: &Settings) {
        self.failures.push(now);
        self.failures.retain(|at| now.since(*at) < settings.window);
        if self.failures.len() >= settings.restarts {
            self.enter(now);
        }
    }

    pub fn enter(&mut self, now: Moment) {
        if !self.is_on() {
            self.relapses = match self.left_at.take() {
                Some(left) if now.since(left) < HOUR => self.relapses + 1,
                Some(_) | None => 0,
            };
            self.entered_at = Some(now);
            self.unhealthy_since = None;
        }
    }

    pub fn leave(&mut self, now: Moment) {
        self.entered_at = None;
        self.hold_until = None;
        self.left_at = Some(now);
        self.failures.clear();
    }

    pub fn advance(&mut self, now: Moment, settings: &Settings, healthy: bool) {
        self.failures.retain(|at| now.since(*at) < settings.window);
        self.hold_until.take_if(|end| *end <= now);
        self.left_at.take_if(|left| now.since(*left) >= HOUR);
        self.healthy_since = healthy.then(|| self.healthy_since.unwrap_or(now));
        self.unhealthy_since =
            (!healthy && !self.is_on()).then(|| self.unhealthy_since.unwrap_or(now));
        if self.unhealthy_since.is_some_and(|since| now.since(since) >= settings.unready_for) {
            self.enter(now);
        }
        if let (Some(entered), Some(healthy), None) =
            (self.entered_at, self.healthy_since, self.hold_until)
        {
            let wait =
                (0..self.relapses).fold(settings.recover_after, |wait, _| HOUR.min(wait * 2));
            if now.since(entered.max(healthy)) >= wait {
                self.leave(now);
            }
        }
    }

    pub fn review(&mut self, status: &Status) -> Verdict {
        let on = status.mode == status::Mode::Maintenance;
        let rule = if self.reported_on { Rule::Leaving } else { Rule::Entering };
        require!(on == self.is_on(), rule, "the mode is {:?}, against {self:?}", status.mode);
        self.reported_on = on;
        // In maintenance the window decides nothing, and is not stored.
        let counted = status.window.restarts;
        require!(on || counted == self.failures.len(), Rule::Window, "{counted}, against {self:?}");
        Ok(())
    }
}
