//! What a controller sheds in a storm. A rescue never waits, joins wait for rescues, and check-ins
//! wait for both.

use std::time::Duration;

use vsup_model::heartbeat::Advice;
use vsup_model::time::Moment;

/// A storm is more than ten rescues or joins a second, once there are fifty more than that.
const COST: Duration = Duration::from_millis(100);
const STORM: Duration = Duration::from_secs(5);
/// A storm's debt is capped, so that it is over 10 s after its last rescue or join.
const DEEPEST: Duration = Duration::from_secs(15);
/// The check-ins that beats call for may take half of the processor time, at 10 ms each.
const CHECK_INS_FOR_A_CORE: u32 = 50;
const BURST_OF_CHECK_INS: Duration = Duration::from_secs(1);

/// Each field is the time at which the costs of one kind of work are paid off.
#[derive(Default)]
pub struct Load {
    rescues: Moment,
    joins: Moment,
    /// This one is a time since boot too, but finer than a `Moment`.
    check_ins: Duration,
}

#[derive(Clone, Copy)]
pub struct Capacity {
    pub cores: u32,
    /// A branch checks in at each controller, whichever has called it.
    pub controllers: u32,
}

impl Load {
    pub fn note_rescue(&mut self, now: Moment) {
        charge(&mut self.rescues, now);
    }

    pub fn note_join(&mut self, now: Moment) {
        charge(&mut self.joins, now);
    }

    pub fn takes_joins(&self, now: Moment) -> bool {
        self.rescues.since(now) < STORM
    }

    /// Tells a branch when to check in. `is_wanted` is whether either side would like it to now.
    pub fn advise(&mut self, now: Moment, is_wanted: bool, capacity: Capacity) -> Advice {
        if !self.takes_joins(now) || self.joins.since(now) >= STORM {
            return Advice::Later;
        }
        if !is_wanted {
            return Advice::WhenDue;
        }
        let now = now.since(Moment(0));
        if self.check_ins >= now + BURST_OF_CHECK_INS {
            return Advice::Later;
        }
        let cost = Duration::from_secs(capacity.controllers.into());
        self.check_ins = self.check_ins.max(now) + cost / (CHECK_INS_FOR_A_CORE * capacity.cores);
        Advice::Now
    }
}

fn charge(paid_off: &mut Moment, now: Moment) {
    *paid_off = (now.max(*paid_off) + COST).min(now + DEEPEST);
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: Capacity = Capacity { cores: 2, controllers: 2 };

    #[test]
    fn rescues_hold_joins_and_check_ins_back_and_joins_hold_only_check_ins() {
        let state = |load: &mut Load, second: u64| {
            let now = Moment(second * 1000);
            (load.takes_joins(now), load.advise(now, false, CAPACITY))
        };
        let mut load = Load::default();
        (0..49).for_each(|_| load.note_rescue(Moment(0)));
        assert_eq!(state(&mut load, 0), (true, Advice::WhenDue));
        (0..10_000).for_each(|_| load.note_rescue(Moment(0)));
        assert_eq!(state(&mut load, 9), (false, Advice::Later));
        assert_eq!(state(&mut load, 11), (true, Advice::WhenDue));
        (0..60).for_each(|_| load.note_join(Moment(20_000)));
        assert_eq!(state(&mut load, 20), (true, Advice::Later));
    }

    #[test]
    fn a_region_that_has_booted_is_called_at_the_pace_that_the_fleet_can_take() {
        let mut load = Load::default();
        let advice = (0..60_000).map(|ms| load.advise(Moment(ms), true, CAPACITY));
        assert_eq!(advice.filter(|advice| *advice == Advice::Now).count(), 61 * 50);
    }
}
