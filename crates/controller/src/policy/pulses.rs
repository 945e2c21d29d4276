//! The latest beat of each branch, which a controller keeps only in memory.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use vsup_model::heartbeat::{Beat, take};
use vsup_model::time::{Interval, Moment};

use super::presence::GRACE;
use crate::enrolment::BranchId;

/// The length of [`Pulse::to_record`].
pub const RECORD_BYTES: usize = 13;
// The bits of a pulse's `flags`. Members send them to each other.
const IS_HEARD: u8 = 1;
const IS_BEAT: u8 = 2;
const IS_HEALTHY: u8 = 4;
const IS_FAILING: u8 = 8;
/// How often a branch is called to a check-in that the store lacks. An answer may be lost, and the
/// check-in may never get through.
const CALLS_FOR_A_CHECK_IN: u8 = 3;

/// A sign of life that promises the next: a beat, or a check-in of a branch that has a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pulse {
    pub at: Moment,
    every_seconds: u32,
    flags: u8,
}

#[derive(Default)]
pub struct Pulses {
    latest: HashMap<BranchId, Pulse>,
    /// When each branch's next pulse is overdue.
    deadlines: BTreeSet<(Moment, BranchId)>,
    /// What this controller has heard itself, and has yet to tell the other members. `None` if it
    /// has none.
    pub untold: Option<Vec<(BranchId, Pulse)>>,
    /// The branches that have beaten before they were expected or had checked in, each with how
    /// many more times it is called to check in.
    unexpected: HashMap<BranchId, u8>,
    /// Whether each branch that has a check-in in the store has been expected.
    expects_all: bool,
}

impl Pulse {
    fn new(at: Moment, every: Duration, flags: u8) -> Self {
        let every_seconds = every.as_millis().div_ceil(1000).try_into().unwrap_or(u32::MAX);
        Self { at, every_seconds, flags }
    }

    pub fn every(self) -> Duration {
        Duration::from_secs(self.every_seconds.into())
    }

    /// False if the branch is only expected, and `at` is since when.
    pub fn is_heard(self) -> bool {
        self.flags & IS_HEARD != 0
    }

    pub fn is_beat(self) -> bool {
        self.flags & IS_BEAT != 0
    }

    pub fn is_healthy(self) -> Option<bool> {
        self.is_beat().then_some(self.flags & IS_HEALTHY != 0)
    }

    /// Whether the branch has said that it gets no tunnel.
    pub fn is_failing(self) -> bool {
        self.flags & IS_FAILING != 0
    }

    pub fn is_overdue(self, now: Moment) -> bool {
        now > self.deadline()
    }

    /// Writes all but the time.
    pub fn to_record(self, id: BranchId) -> impl Iterator<Item = u8> {
        id.to_bytes().into_iter().chain(self.every_seconds.to_be_bytes()).chain([self.flags])
    }

    /// Takes a record off the front of `bytes`.
    pub fn from_record(at: Moment, bytes: &mut &[u8]) -> Option<(BranchId, Self)> {
        let id = BranchId::from_bytes(take(bytes)?);
        let every_seconds = u32::from_be_bytes(take(bytes)?);
        let [flags] = take(bytes)?;
        Some((id, Self { at, every_seconds, flags }))
    }

    fn deadline(self) -> Moment {
        self.at + self.every() + GRACE
    }
}

impl Pulses {
    pub fn get(&self, id: BranchId) -> Option<Pulse> {
        self.latest.get(&id).copied()
    }

    /// Notes a beat. Its time is always later than the last pulse's, so it can serve as a cookie.
    pub fn beat(&mut self, id: BranchId, now: Moment, beat: &Beat) -> Pulse {
        let health = if beat.is_healthy { IS_HEALTHY } else { 0 };
        let failing = if beat.failing_step.is_some() { IS_FAILING } else { 0 };
        let at = self.get(id).map_or(now, |last| now.max(last.at + Duration::from_millis(1)));
        let pulse = Pulse::new(at, beat.every.0, IS_HEARD | IS_BEAT | health | failing);
        if self.get(id).is_none() {
            self.unexpected.insert(id, CALLS_FOR_A_CHECK_IN);
        }
        self.hear_itself(id, pulse);
        pulse
    }

    /// Whether the store has no check-in of a branch that beats, as after a restore, or at a peer
    /// that has got its key late. Such a branch can neither be watched nor summoned.
    pub fn lacks_check_in(&self, id: BranchId) -> bool {
        self.expects_all && self.unexpected.get(&id).is_some_and(|calls| *calls > 0)
    }

    /// Notes that the branch was told to check in.
    pub fn called(&mut self, id: BranchId) {
        self.unexpected.entry(id).and_modify(|calls| *calls = calls.saturating_sub(1));
    }

    /// Call this, then [`Self::expect`] for each check-in in the store, then [`Self::end_expecting`].
    pub fn begin_expecting(&mut self) {
        self.expects_all = false;
        self.unexpected = self.latest.keys().map(|id| (*id, CALLS_FOR_A_CHECK_IN)).collect();
    }

    pub fn end_expecting(&mut self) {
        self.expects_all = true;
        self.unexpected.shrink_to_fit();
    }

    /// Notes a check-in that promises a sign of life within `every`. If the beats work, the last
    /// one says more, and stands.
    pub fn check_in(&mut self, id: BranchId, now: Moment, every: Interval, has_beats: bool) {
        self.unexpected.remove(&id);
        let pulse = Pulse::new(now, every.0, IS_HEARD);
        let stands = |last: Pulse| last.is_beat() && !last.is_overdue(now);
        if !(has_beats && self.get(id).is_some_and(stands)) {
            self.hear_itself(id, pulse);
        }
    }

    /// Notes a pulse, unless a later one is known.
    pub fn hear(&mut self, id: BranchId, pulse: Pulse) {
        let last = self.get(id);
        if last.is_some_and(|last| last.at > pulse.at) {
            return;
        }
        if let Some(last) = last {
            self.deadlines.remove(&(last.deadline(), id));
        }
        self.latest.insert(id, pulse);
        self.deadlines.insert((pulse.deadline(), id));
    }

    /// Expects a pulse within `every`, unless the branch has had one.
    pub fn expect(&mut self, id: BranchId, now: Moment, every: Duration) {
        self.unexpected.remove(&id);
        let pulse = self.get(id).unwrap_or(Pulse::new(now, every, 0));
        self.hear(id, pulse);
    }

    /// Leaves an overdue branch out of [`Self::overdue`] until its next pulse.
    pub fn excuse(&mut self, id: BranchId, now: Moment) {
        if let Some(last) = self.get(id).filter(|last| last.is_overdue(now)) {
            self.deadlines.remove(&(last.deadline(), id));
        }
    }

    /// The branches that have missed at least `count` pulses.
    pub fn overdue(&self, now: Moment, count: u32) -> impl Iterator<Item = BranchId> {
        let has_missed = move |pulse: Pulse| now > pulse.at + pulse.every() * count + GRACE;
        let late = self.deadlines.iter().take_while(move |(at, _)| *at < now).map(|(_, id)| *id);
        late.filter(move |id| self.get(*id).is_some_and(has_missed))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let with_time = |(id, pulse): (&BranchId, &Pulse)| {
            pulse.at.0.to_be_bytes().into_iter().chain(pulse.to_record(*id))
        };
        self.latest.iter().flat_map(with_time).collect()
    }

    pub fn hear_bytes(&mut self, mut bytes: &[u8]) {
        while let Some(at) = take(&mut bytes).map(u64::from_be_bytes)
            && let Some((id, pulse)) = Pulse::from_record(Moment(at), &mut bytes)
        {
            self.hear(id, pulse);
        }
    }

    fn hear_itself(&mut self, id: BranchId, pulse: Pulse) {
        self.hear(id, pulse);
        self.untold.iter_mut().for_each(|untold| untold.push((id, pulse)));
    }
}

#[test]
fn a_branch_that_beats_with_no_stored_check_in_is_called_three_times_by_each_leader() {
    let [stored, missing] = [1, 2].map(|byte| BranchId::from_bytes([byte; 8]));
    let every = Duration::from_secs(60);
    let mut pulses = Pulses::default();
    for id in [stored, missing] {
        pulses.hear(id, Pulse::new(Moment(1), every, IS_HEARD | IS_BEAT));
    }
    for _leader in 0..2 {
        pulses.begin_expecting();
        assert!(!pulses.lacks_check_in(stored), "the store has yet to be read");
        pulses.expect(stored, Moment(2), every);
        pulses.end_expecting();
        assert!(!pulses.lacks_check_in(stored));
        for _call in 0..3 {
            assert!(pulses.lacks_check_in(missing));
            pulses.called(missing);
        }
        assert!(!pulses.lacks_check_in(missing));
    }
}
