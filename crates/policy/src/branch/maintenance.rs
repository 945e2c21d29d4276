//! Decides when the branch enters and leaves maintenance mode. Also times an operator's hold, which
//! keeps the branch from leaving that mode.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Cause;
use vsup_model::config::Maintenance as Settings;
use vsup_model::journal::Kind;
use vsup_model::time::{Moment, WallTime, brief};

use super::Context;
use super::services::Counted;
use super::window::Window;

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Maintenance {
    pub window: Window,
    pub entered: Option<Entered>,
    pub hold_until: Option<Moment>,
    pub unready_since: Option<Moment>,
    left_at: Option<Moment>,
    /// How many times in a row the branch re-entered maintenance within an hour of leaving it.
    relapses: u32,
    #[serde(skip)]
    ready_since: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entered {
    pub at: Moment,
    pub time: WallTime,
    pub cause: Cause,
}

impl Maintenance {
    pub fn is_on(&self) -> bool {
        self.entered.is_some()
    }

    pub fn count(&mut self, cx: &mut Context, settings: &Settings, counted: Counted) {
        let Counted { service, failure } = counted;
        self.add_failure(cx, settings, Some(service.to_string()), failure.to_string());
    }

    /// Counts a kernel panic, or a reset by the watchdog.
    pub fn count_crash(&mut self, cx: &mut Context, settings: &Settings, cause: String) {
        self.add_failure(cx, settings, None, cause);
    }

    fn add_failure(
        &mut self,
        cx: &mut Context,
        settings: &Settings,
        service: Option<String>,
        exit: String,
    ) {
        self.window.add(cx, settings.window);
        let restarts = self.window.count();
        if restarts >= settings.restarts {
            let failures = if restarts == 1 { "failure" } else { "failures" };
            let window = brief(settings.window);
            let subject = service.as_deref().unwrap_or("the system");
            let reason = format!("{restarts} {failures} in {window}; the last: {subject}, {exit}");
            self.enter(cx, Cause { reason, service, exit: Some(exit), restarts });
        }
    }

    /// Expires timers, and enters or leaves maintenance mode. `unready` is why the branch is
    /// unhealthy, or `None` if it is healthy.
    pub fn settle(&mut self, cx: &mut Context, settings: &Settings, unready: Option<Cause>) {
        self.window.slide(cx, settings.window);
        if self.hold_until.is_some_and(|end| cx.reached(end)) {
            self.hold_until = None;
            cx.record(Kind::Mode, "the hold expired");
        }
        if self.left_at.is_some_and(|left| cx.reached(left + HOUR)) {
            self.left_at = None;
        }
        let Some(mut cause) = unready else {
            self.unready_since = None;
            self.ready_since.get_or_insert(cx.now);
            if self.leaves_at(settings).is_some_and(|at| cx.reached(at)) {
                let wait = brief(self.recover_after(settings));
                self.leave(cx, &format!("all critical services were ready for {wait}"));
            }
            return;
        };
        self.ready_since = None;
        if !self.is_on() {
            let since = *self.unready_since.get_or_insert(cx.now);
            if cx.reached(since + settings.unready_for) {
                cause.reason = format!("{} for {}", cause.reason, brief(settings.unready_for));
                cause.restarts = self.window.count();
                self.enter(cx, cause);
            }
        }
    }

    pub fn enter(&mut self, cx: &mut Context, cause: Cause) {
        if self.is_on() {
            return;
        }
        let relapse = self.left_at.take().is_some_and(|left| cx.now < left + HOUR);
        self.relapses = if relapse { self.relapses.saturating_add(1) } else { 0 };
        self.unready_since = None;
        cx.record(Kind::Mode, format!("entered maintenance mode: {}", cause.reason));
        self.entered = Some(Entered { at: cx.now, time: cx.wall, cause });
    }

    /// Like [`Self::enter`], but `cause` replaces the reason of a branch that is in maintenance.
    pub fn enter_or_explain(&mut self, cx: &mut Context, cause: Cause) {
        match &mut self.entered {
            Some(entered) => entered.cause = cause,
            None => self.enter(cx, cause),
        }
    }

    pub fn leave(&mut self, cx: &mut Context, why: &str) {
        cx.record(Kind::Mode, format!("left maintenance mode: {why}"));
        self.entered = None;
        self.hold_until = None;
        self.left_at = Some(cx.now);
        self.window = Window::default();
    }

    pub fn leaves_at(&self, settings: &Settings) -> Option<Moment> {
        let counted_from = self.ready_since?.max(self.entered.as_ref()?.at);
        let recovered = counted_from + self.recover_after(settings);
        Some(self.hold_until.map_or(recovered, |end| end.max(recovered)))
    }

    /// Whether a hold is set, or failures or unready time are being counted towards maintenance
    /// mode. These timers survive a power cut only if vsup's clock is stored on disk.
    pub fn is_timing(&self) -> bool {
        let counting = self.window.count() > 0 || self.unready_since.is_some();
        self.hold_until.is_some() || (counting && !self.is_on())
    }

    /// Whether `stored`, the copy on disk, is up to date. Failures during maintenance affect no
    /// decision, so they are ignored to save flash writes.
    pub fn is_stored_as(&self, stored: &Self) -> bool {
        (self.is_on() || self.window == stored.window)
            && self.entered == stored.entered
            && self.hold_until == stored.hold_until
            && self.unready_since == stored.unready_since
            && (self.left_at, self.relapses) == (stored.left_at, stored.relapses)
    }

    fn recover_after(&self, settings: &Settings) -> Duration {
        let doubled = settings.recover_after.saturating_mul(2_u32.saturating_pow(self.relapses));
        doubled.min(HOUR.max(settings.recover_after))
    }
}
