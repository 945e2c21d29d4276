//! Counts vsup's bytes on a metered WAN, and paces routine calls to its budget.
//!
//! Each routine byte is a *debt* that time pays off, at the rate of the budget. The pace thus needs
//! no calendar, and holds on a box whose clock is wrong.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::time::{Moment, WallTime};
use vsup_model::wan::Budget;

use super::Context;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// How much debt a call may find and still go ahead, if a controller expects it.
const OVERDRAFT: Duration = DAY.saturating_mul(3);
/// The time in which a whole budget is paid off: the longest month, and the overdraft.
const PERIOD: Duration = DAY.saturating_mul(31).saturating_add(OVERDRAFT);
const LONGEST_PAUSE: Duration = DAY.saturating_mul(365);
/// The least that a check-in at one controller is expected to take.
const USUAL_CALL_BYTES: u64 = 14_000;
/// The count is written to flash each time that it has grown by this fraction of the budget.
const STEPS: u64 = 50;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meter {
    month: String,
    month_bytes: u64,
    step: u64,
    paid_at: Moment,
    /// The routine bytes since the present cycle of check-ins began, and those of the last cycle
    /// that used this WAN.
    cycle_bytes: u64,
    last_cycle_bytes: u64,
}

impl Meter {
    /// Counts `bytes`, and takes on a debt of `charged`.
    pub fn add(&mut self, cx: &Context, budget: Budget, bytes: u64, charged: u64) {
        self.month_bytes = self.month_bytes(cx.wall).saturating_add(bytes);
        if !cx.wall.is_implausible() {
            self.month = cx.wall.month();
        }
        self.step = self.month_bytes / (budget.bytes() / STEPS);
        if charged > 0 {
            self.paid_at = self.paid_at.max(cx.now) + time_to_pay(charged, budget);
            self.cycle_bytes += charged;
        }
    }

    /// While the clock has not been set, the month does not change.
    pub fn month_bytes(&self, wall: WallTime) -> u64 {
        let is_same = wall.is_implausible() || self.month.is_empty() || self.month == wall.month();
        if is_same { self.month_bytes } else { 0 }
    }

    pub fn begin_cycle(&mut self) {
        if self.cycle_bytes > 0 {
            self.last_cycle_bytes = std::mem::take(&mut self.cycle_bytes);
        }
    }

    /// Converts the debt to a budget that has changed.
    pub fn rebudget(&mut self, now: Moment, old: Budget, new: Budget) {
        let ratio = old.bytes() as f64 / new.bytes() as f64;
        self.paid_at = now + self.paid_at.since(now).mul_f64(ratio).min(LONGEST_PAUSE);
    }

    pub fn is_in_debt(&self, cx: &mut Context) -> bool {
        !cx.reached(self.paid_at)
    }

    pub fn is_overdrawn(&self, cx: &mut Context) -> bool {
        !cx.reached(self.free_at(Moment(0)))
    }

    /// When a check-in may next go ahead, if a controller expects one by `expected_by`.
    pub fn free_at(&self, expected_by: Moment) -> Moment {
        let within_overdraft = Moment(0) + self.paid_at.since(Moment(0) + OVERDRAFT);
        self.paid_at.min(expected_by.max(within_overdraft))
    }

    /// How long after the present cycle of `calls` check-ins the next one can follow. A debt
    /// doubles the pause, so that it is paid off without a long silence.
    pub fn pause(&self, now: Moment, budget: Budget, calls: usize) -> Duration {
        let bytes = self.last_cycle_bytes.max(USUAL_CALL_BYTES * calls as u64);
        let cycle = time_to_pay(bytes, budget);
        let debt = self.paid_at.since(now);
        let pause = (cycle + debt.min(cycle)).max((cycle + debt).saturating_sub(OVERDRAFT));
        Duration::from_secs(pause.min(LONGEST_PAUSE).as_secs())
    }

    pub fn is_stored_as(&self, stored: &Self) -> bool {
        (&self.month, self.step) == (&stored.month, stored.step)
    }
}

pub fn time_to_pay(bytes: u64, budget: Budget) -> Duration {
    let seconds = PERIOD.as_secs_f64() * bytes as f64 / budget.bytes() as f64;
    Duration::from_secs_f64(seconds.min(LONGEST_PAUSE.as_secs_f64()))
}
