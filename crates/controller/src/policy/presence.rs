//! The controller's own alarms: who is silent, cut off, locked out, or there twice.
//!
//! A sign of life ends such an alarm at whichever controller it comes to. Only a review, which one
//! controller runs, raises the alarms that are about time passing.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;
use vsup_model::time::{Interval, Moment, Now, WallTime, brief};
use vsup_policy::context::Context;

use super::ledger::{Ledger, Timing};
use super::old_key_alarm;
use super::record::{INTERVALS, Latest};
use super::signs::Caller;
use crate::enrolment::BranchId;

/// The time allowed for the check-in itself, which matters with a short interval.
const GRACE: Duration = Duration::from_secs(3);
const CUT_OFF_AFTER: Duration = Duration::from_secs(300);
const DUPLICATE_FOR: Duration = Duration::from_secs(600);
/// A withdrawn key is forgotten once it has been quiet this long, or for three check-ins if longer.
const OLD_KEY_QUIET: Duration = Duration::from_secs(600);
/// A stored time that is further ahead than this dates from before the clock was set back.
const MAX_SKEW: Duration = Duration::from_secs(30);
const REMEMBERED_BOXES: usize = 8;
/// If this many branches are silent, or a hundredth of those that check in if that is more, they
/// have a common cause.
const MANY: usize = 5;
const WRONG_KEY: &str = "its identity has called with a wrong key";
/// The start of the name of the row that stands for many branches at once.
pub const MANY_BRANCHES: &str = "many branches of ";

/// What the reviewing controller keeps between reviews. A reload hands this to the new process.
#[derive(Serialize, Deserialize)]
pub struct Presence {
    /// The config's check-in interval. Without one, no branch is silent.
    #[serde(skip)]
    interval: Option<Duration>,
    /// The controller's own downtime counts against no branch.
    listening_since: Moment,
    last_review: Moment,
    #[serde(skip)]
    last_review_wall: Option<WallTime>,
    /// Since when too few are silent for one alarm.
    few_since: Option<Moment>,
    /// When each branch in maintenance was last seen to have a tunnel.
    #[serde(skip)]
    connected_at: HashMap<BranchId, Moment>,
}

/// What the review of one branch leaves to the review of all.
#[derive(Default)]
pub struct Finding {
    lateness: Lateness,
    /// Why the branch is silent, if that is new.
    pub silence: Option<String>,
    /// Whether to ask the peers when they last heard the branch.
    pub is_missed: bool,
    pub is_withheld: bool,
}

/// What the review of all branches has found.
pub struct Conclusion {
    /// The newly silent branches have a common cause, so their own alarms are withheld.
    pub are_together: bool,
    /// The reason to raise the alarm about many branches with, if that is to be raised now.
    pub reason_for_many: Option<String>,
    /// The alarm about many branches ends, and those that it stood for go out.
    pub ends_many: bool,
}

/// Check-ins are spread over an interval, so one cause makes branches silent one after another.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Lateness {
    /// The branch is not late, or it has an alarm of its own.
    #[default]
    None,
    MissedTwo,
    JustSilentWithMany,
    LongSilentWithMany,
}

pub fn saw_request(cx: &mut Context, ledger: &mut Ledger, caller: Option<&Caller>, timing: Timing) {
    heard(cx, ledger, cx.wall, timing);
    // An instance is new after each reboot, so only one that comes back shows a second box. A late
    // request proves nothing, because it may date from before a reboot.
    let Some(Caller { instance, tunnel }) = caller.filter(|_| timing == Timing::Fresh) else {
        return;
    };
    let record = &mut ledger.record;
    if record.last_tunnel.replace(*tunnel) == Some(*tunnel)
        || record.boxes.front() == Some(instance)
    {
        return;
    }
    let has_returned = record.boxes.contains(instance);
    record.boxes.truncate(REMEMBERED_BOXES - 1);
    record.boxes.push_front(instance.clone());
    if has_returned {
        record.box_returned_at = Some(cx.wall);
        raise_once(cx, ledger, Alarm::Duplicate, "two boxes take turns at its identity");
    }
}

/// A controller has had a request from the branch at the time `at`.
pub fn heard(cx: &mut Context, ledger: &mut Ledger, at: WallTime, timing: Timing) {
    if timing == Timing::Late && at <= ledger.record.heard_at {
        return;
    }
    ledger.record.heard_at = at;
    ledger.clear_one(cx, Alarm::Silent, "it has been heard from");
    got_in(cx, ledger, at);
}

pub fn saw_tunnel(cx: &mut Context, ledger: &mut Ledger, timing: Timing) {
    if timing == Timing::Fresh || cx.wall > ledger.record.got_in_at {
        got_in(cx, ledger, cx.wall);
    }
}

/// Anyone can claim an identity, so a branch that checks in counts as locked out only once it is
/// late too. That is left to the review.
pub fn saw_wrong_key(
    cx: &mut Context,
    ledger: &mut Ledger,
    interval: Option<Interval>,
    timing: Timing,
) {
    if timing == Timing::Late && cx.wall <= ledger.record.got_in_at {
        return;
    }
    ledger.record.wrong_key_at = Some(cx.wall);
    if interval.is_none() || ledger.record.check_in.is_none() {
        raise_once(cx, ledger, Alarm::AuthFailed, WRONG_KEY);
    }
}

fn got_in(cx: &mut Context, ledger: &mut Ledger, at: WallTime) {
    ledger.record.got_in_at = at;
    ledger.record.wrong_key_at = None;
    ledger.record.dismissed.clear();
    ledger.clear_one(cx, Alarm::CutOff, "it is no longer cut off");
    let is_locked_out = |raise: &Latest| {
        raise.event.alarm == Alarm::AuthFailed && !old_key_alarm::is_about_old_key(raise)
    };
    ledger.clear(cx, is_locked_out, "it has got in");
}

fn raise_once(cx: &mut Context, ledger: &mut Ledger, alarm: Alarm, reason: &str) {
    if ledger.record.raised(alarm).is_none() && !ledger.record.dismissed.contains(&alarm) {
        ledger.raise(cx, alarm, reason.into(), false);
    }
}

impl Presence {
    pub fn new(now: Moment, interval: Option<Interval>) -> Self {
        Self {
            interval: interval.map(|interval| interval.0),
            listening_since: now,
            last_review: now,
            last_review_wall: None,
            few_since: None,
            connected_at: HashMap::new(),
        }
    }

    /// Goes on from what an earlier process had seen.
    pub fn after(self, earlier: Self) -> Self {
        Self { interval: self.interval, ..earlier }
    }

    /// The time between two reviews.
    pub fn period(&self) -> Duration {
        self.interval.map_or(Duration::MAX, |interval| interval / 4).min(Duration::from_secs(5))
    }

    /// Times every silence from `now`, since no branch could have called until then.
    pub fn restart_silence_timers(&mut self, now: Moment) {
        self.listening_since = now;
        self.last_review = now;
        self.last_review_wall = None;
    }

    /// Begins a review. A branch that was last heard within the returned times is not late.
    pub fn begin(&mut self, now: Now) -> Range<WallTime> {
        let gap = now.at.since(self.last_review);
        let expected_wall = self.last_review_wall.map_or(now.wall, |last| last + gap);
        let has_clock_jumped = expected_wall.0.abs_diff(now.wall.0) > GRACE.as_secs() * 1000;
        // After so long a gap, the process or its machine has been stopped, and could hear no branch.
        if gap > 2 * self.period() + GRACE || has_clock_jumped {
            self.restart_silence_timers(now.at);
        }
        self.last_review_wall = Some(now.wall);
        self.last_review = now.at;
        self.connected_at.retain(|_, at| now.at.since(*at) < CUT_OFF_AFTER);
        let earliest =
            self.interval.map_or(WallTime(i64::MIN), |interval| now.wall.minus(interval));
        earliest..now.wall + MAX_SKEW
    }

    /// The time that a review itself takes is no gap in which the controller heard nothing.
    pub fn end(&mut self, now: Now) {
        self.last_review = now.at;
        self.last_review_wall = Some(now.wall);
    }

    /// Raises and clears the branch's alarms that are due, all but a new `branch-silent`.
    pub fn examine(
        &mut self,
        cx: &mut Context,
        ledger: &mut Ledger,
        is_connected: bool,
    ) -> Finding {
        let now = cx.now;
        let wall = cx.wall;
        let listened = now.since(self.listening_since);
        let quiet = OLD_KEY_QUIET.max(self.interval.unwrap_or_default() * INTERVALS);
        old_key_alarm::review(cx, ledger, is_connected, listened, quiet);
        if ledger.subject.expected.is_none() {
            return Finding::default();
        }
        let since = |last: WallTime| {
            if last > wall + MAX_SKEW { listened } else { wall.since(last).min(listened) }
        };
        let record = &ledger.record;
        let reported = record.check_in.as_ref().map(|(_, report)| report.interval.0);
        let interval = reported.zip(self.interval).map(|(reported, own)| reported.max(own));
        let quiet_for = since(record.heard_at);
        let has_missed =
            |count: u32| interval.is_some_and(|interval| quiet_for > interval * count + GRACE);
        let in_maintenance = record.raised(Alarm::Maintenance).is_some();
        let is_watched = interval.is_some() && !in_maintenance;
        let is_expected = is_watched && !record.dismissed.contains(&Alarm::Silent);
        let silence = record.raised(Alarm::Silent);
        let interval = interval.unwrap_or_default();
        let finding = Finding {
            lateness: match silence {
                None if is_expected && has_missed(INTERVALS - 1) => Lateness::MissedTwo,
                Some(latest) if !latest.is_withheld || !is_watched => Lateness::None,
                Some(latest) if latest.since + interval * 2 >= wall => Lateness::JustSilentWithMany,
                Some(_) => Lateness::LongSilentWithMany,
                None => Lateness::None,
            },
            silence: (silence.is_none() && is_expected && has_missed(INTERVALS)).then(|| {
                format!("it has missed {INTERVALS} check-ins, due every {}", brief(interval))
            }),
            is_missed: has_missed(1)
                || silence.is_some()
                || (in_maintenance && !is_connected)
                || record.wrong_key_at.is_some(),
            is_withheld: silence.is_some_and(|latest| latest.is_withheld),
        };

        if in_maintenance && is_connected {
            self.connected_at.insert(ledger.subject.id, now);
        }
        let is_cut_off = since(record.got_in_at) >= CUT_OFF_AFTER
            && !self.connected_at.contains_key(&ledger.subject.id);
        let is_locked_out = record.wrong_key_at.is_some() && has_missed(1);
        let is_one_box = since(record.box_returned_at.unwrap_or_default())
            > DUPLICATE_FOR.max(interval * INTERVALS);
        if !is_watched {
            ledger.clear_one(cx, Alarm::Silent, "it has been heard from");
        }
        if !in_maintenance || is_connected {
            ledger.clear_one(cx, Alarm::CutOff, "it is no longer cut off");
        } else if is_cut_off {
            raise_once(
                cx,
                ledger,
                Alarm::CutOff,
                "it is in maintenance, and has had no tunnel for 5m",
            );
        }
        if is_locked_out && !is_connected {
            raise_once(cx, ledger, Alarm::AuthFailed, WRONG_KEY);
        }
        if is_one_box {
            ledger.clear_one(cx, Alarm::Duplicate, "only one box has called");
        }
        finding
    }

    /// `was_raised` is whether the alarm about many branches is raised.
    pub fn conclude<'a>(
        &mut self,
        now: Moment,
        findings: impl Iterator<Item = &'a Finding> + Clone,
        checking_in: usize,
        was_raised: bool,
    ) -> Conclusion {
        let count =
            |lateness| findings.clone().filter(|finding| finding.lateness == lateness).count();
        let just_silent = count(Lateness::JustSilentWithMany);
        let recent = count(Lateness::MissedTwo) + just_silent;
        let late = recent + count(Lateness::LongSilentWithMany);
        let many = MANY.max(checking_in / 100);
        let are_together =
            recent >= many && findings.clone().any(|finding| finding.silence.is_some());
        // After an outage, the last branches need an interval to come back.
        self.few_since = (late < many).then(|| self.few_since.unwrap_or(now));
        let longest_wait = self.interval.unwrap_or_default() + GRACE;
        let has_waited = self.few_since.is_some_and(|at| now.since(at) > longest_wait);
        Conclusion {
            are_together,
            reason_for_many: (are_together && !(was_raised && just_silent > 0)).then(|| {
                format!("{recent} of {checking_in} branches have stopped checking in at about the same time")
            }),
            ends_many: !(was_raised || are_together) || late == 0 || has_waited,
        }
    }
}
