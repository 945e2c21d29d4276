//! The supervisor's clock: time since boot, plus the powered-on time of earlier boots.

use std::cell::Cell;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::time::{Moment, Now, brief};

/// The smallest jump of the wall clock that vsup reports. It is well above normal drift, and above
/// a time server's routine corrections.
const SMALLEST_STEP: Duration = Duration::from_secs(600);
/// How long vsup warns of a jump of the wall clock. After that, vsup accepts the new time as
/// correct.
const STEP_SHOWN_FOR: Duration = Duration::from_secs(24 * 3600);

pub struct Clock {
    boot_id: String,
    at_boot: Moment,
    /// The last moment at which the wall clock was accepted as correct, read on both the wall clock
    /// and the supervisor's clock. Jumps of the wall clock are measured from this reading.
    trusted: Cell<Now>,
    step_seen_at: Cell<Option<Moment>>,
}

/// A reading of the supervisor's clock. It is stored together with any [`Moment`], so that the next
/// vsup process can resume the clock and the stored times keep their meaning.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reading {
    boot_id: String,
    at_boot: Moment,
    now: Moment,
}

impl Reading {
    pub fn is_of_this_boot(&self) -> bool {
        self.boot_id == clock::boot_id()
    }

    pub fn is_later_in_the_same_boot(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id && self.now > other.now
    }
}

impl Clock {
    /// Resumes the clock from the `last` stored reading. Time spent powered off is not counted.
    pub fn resume(last: Option<&Reading>) -> Self {
        let at_boot = match last {
            Some(last) if last.is_of_this_boot() => last.at_boot,
            Some(last) => last.now,
            None => Moment::default(),
        };
        let trusted = Now { at: at_boot + clock::since_boot(), wall: clock::wall() }.into();
        Self { boot_id: clock::boot_id(), at_boot, trusted, step_seen_at: None.into() }
    }

    /// Returns a warning if the wall clock is plainly wrong, or has jumped while vsup was running.
    pub fn warning(&self) -> Option<String> {
        clock::warning().or_else(|| self.step(self.now()))
    }

    fn step(&self, now: Now) -> Option<String> {
        let trusted = self.trusted.get();
        let expected = trusted.wall + now.at.since(trusted.at);
        let size = Duration::from_millis(now.wall.0.abs_diff(expected.0));
        let seen_at = self.step_seen_at.take().unwrap_or(now.at);
        // Do not warn of a jump from an implausible time. A box with no clock battery boots with a
        // date in the past, which is then corrected.
        let was_wrong = trusted.wall.is_implausible();
        if size < SMALLEST_STEP || was_wrong || now.at.since(seen_at) >= STEP_SHOWN_FOR {
            self.trusted.set(now);
            return None;
        }
        self.step_seen_at.set(Some(seen_at));
        let direction = if now.wall > expected { "forward" } else { "back" };
        let size = brief(Duration::from_secs((size.as_secs() + 30) / 60 * 60));
        Some(format!(
            "the clock was stepped {direction} by {size}; times shown and sent may be wrong"
        ))
    }

    pub fn now(&self) -> Now {
        Now { at: self.moment(clock::since_boot()), wall: clock::wall() }
    }

    pub fn moment(&self, since_boot: Duration) -> Moment {
        self.at_boot + since_boot
    }

    pub fn since_boot(&self, moment: Moment) -> Duration {
        moment.since(self.at_boot)
    }

    pub fn reading(&self) -> Reading {
        Reading { boot_id: self.boot_id.clone(), at_boot: self.at_boot, now: self.now().at }
    }
}

#[cfg(test)]
mod tests {
    use vsup_model::time::WallTime;

    use super::*;

    const IN_2027: WallTime = WallTime(1_800_000_000_000);

    fn started_at(wall: WallTime) -> Clock {
        Clock { trusted: Now { at: Moment(0), wall }.into(), ..Clock::resume(None) }
    }

    #[test]
    fn a_step_is_shown_for_a_day() {
        let clock = started_at(IN_2027);
        let shown = [0, 23, 24, 25].map(|hours| {
            let passed = Duration::from_secs(hours * 3600);
            clock.step(Now { at: Moment(0) + passed, wall: IN_2027 + passed + SMALLEST_STEP })
        });
        assert_eq!(shown.map(|warning| warning.is_some()), [true, true, false, false]);
    }

    #[test]
    fn a_step_out_of_1970_is_a_correction() {
        assert_eq!(started_at(WallTime(0)).step(Now { at: Moment(0), wall: IN_2027 }), None);
    }
}
