//! The alarms that the controller itself raises about a branch: it has stopped checking in, has no
//! tunnel during maintenance, calls with a wrong key, or shares its identity with a second box.
//!
//! Whichever controller hears from the branch can clear such an alarm. Alarms that depend on time
//! passing are raised only by the review, a periodic pass over the fleet that one controller runs.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;
use vsup_model::label::Labels;
use vsup_model::time::{Interval, Moment, Now, WallTime, brief};
use vsup_policy::context::Context;

use super::incident::IncidentId;
use super::ledger::{Ledger, Timing};
use super::many_silent::shared_labels;
use super::old_key_alarm;
use super::pulses::Pulse;
use super::record::{INTERVALS, Latest};
use super::signs::Caller;
use crate::config::ControllerConfig;
use crate::enrolment::BranchId;

/// Extra time before a check-in counts as missed, to allow for how long the check-in itself takes.
/// It matters when the check-in interval is short.
pub const GRACE: Duration = Duration::from_secs(3);
const CUT_OFF_AFTER: Duration = Duration::from_secs(300);
const DUPLICATE_FOR: Duration = Duration::from_secs(600);
/// The alarm about a withdrawn key ends once nobody has called with the key for this long, or for
/// three check-in intervals if that is longer.
const OLD_KEY_QUIET: Duration = Duration::from_secs(600);
/// How far in the future a stored time may be. A time further ahead is taken to have been stored
/// before the clock was set back.
pub const MAX_SKEW: Duration = Duration::from_secs(30);
const REMEMBERED_BOXES: usize = 8;
/// The least number of branches that must fall silent together to get one shared alarm in place of
/// one each. If 1% of the branches that check in is more, that number applies.
const MANY: usize = 5;
const WRONG_KEY: &str = "its identity has called with a wrong key";
/// The start of the name of the pseudo-branch that holds the shared alarm about many silent
/// branches.
pub const MANY_BRANCHES: &str = "many branches of ";

/// The state that the controller keeps between its periodic reviews of the fleet for silent
/// branches. On a reload, this state is handed to the new process.
#[derive(Serialize, Deserialize)]
pub struct Presence {
    /// The check-in interval in the config. If there is none, no branch is reported as silent.
    #[serde(skip)]
    interval: Option<Duration>,
    #[serde(skip)]
    heartbeat: Option<Duration>,
    #[serde(skip)]
    has_peers: bool,
    /// Since when the beats that the other members take have been arriving here too.
    #[serde(default)]
    hearing_all_since: Moment,
    /// Since when the controller has been able to receive branches' calls without a break. Silence
    /// is timed from no earlier than this, so the controller's downtime raises no alarms.
    listening_since: Moment,
    last_review: Moment,
    #[serde(skip)]
    last_review_wall: Option<WallTime>,
    /// Since when too few branches have been late to justify the shared alarm about many silent
    /// branches. `None` while enough are late.
    few_since: Option<Moment>,
    /// When each branch in maintenance was last seen to have a tunnel.
    #[serde(skip)]
    connected_at: HashMap<BranchId, Moment>,
}

/// The result of reviewing one branch. `Presence::conclude` combines the results of all branches,
/// to decide whether many have fallen silent together.
#[derive(Default)]
pub struct Finding {
    lateness: Lateness,
    /// The reason to give in the branch's silence alarm, if that alarm is now due to be raised.
    pub silence: Option<String>,
    /// Whether the branch seems to be missing, so that the peer controllers should be asked when
    /// they last heard from it.
    pub is_missed: bool,
    /// Whether the branch's own alarm is to be sent once the shared one ends.
    pub is_withheld: bool,
    /// Whether a mute covers the branch's silence, which then does not count towards the shared alarm.
    pub is_muted: bool,
    /// Whether the branch has fallen silent during a mute that is now over.
    pub has_outlasted_mute: bool,
    pub has_heartbeat: bool,
    /// The branch's labels, if it may be about to join the shared alarm.
    labels: Labels,
    /// The incident of its silence, in that case.
    incident: Option<IncidentId>,
}

impl Finding {
    /// Whether the consumers must now hear of the branch's silence.
    pub fn is_due(&self) -> bool {
        (self.silence.is_some() && !self.is_muted) || self.has_outlasted_mute
    }
}

/// Whether these findings could make or keep a shared alarm, which depends on the fleet's size.
pub fn may_be_many<'a>(findings: impl Iterator<Item = &'a Finding> + Clone) -> bool {
    findings.clone().any(|finding| finding.is_due() || finding.is_withheld)
        && findings.filter(|finding| finding.lateness != Lateness::None).count() >= MANY
}

/// What a review of the whole fleet has decided about the shared alarm for many silent branches.
pub struct Conclusion {
    /// Whether enough branches fell silent at about the same time to suggest a common cause. If so,
    /// their individual alarms are withheld from consumers.
    pub are_together: bool,
    /// The reason to give in the shared alarm about many branches, if it is to be raised now.
    pub reason_for_many: Option<String>,
    /// Whether to clear the shared alarm about many branches, and send consumers the individual
    /// alarms that were withheld in its favour.
    pub ends_many: bool,
    /// The labels shared by the branches that join the shared alarm now, if any do.
    pub labels: Option<Labels>,
    /// The incident of those branches.
    pub incident: Option<IncidentId>,
}

/// How a branch counts towards the shared alarm about many silent branches. Check-ins are spread
/// over an interval, so a single outage silences branches one after another. Branches that are
/// nearly silent, or already silent, are therefore counted too.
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
    // A box gets a new instance id at each reboot, so a new id is normal. Only an earlier id that
    // comes back shows a second box. Skip requests replayed from the outbox, which may date from
    // before a reboot.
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

/// Records that some controller got a request from the branch at the time `at`, and clears the
/// alarms which said that the branch could not get through.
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

/// Records that a caller claimed the branch's identity with a wrong key. Anyone can claim an
/// identity, so for a branch that checks in, the alarm waits until the periodic review finds that
/// it has also missed a check-in. For any other branch, the alarm is raised at once.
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
    pub fn new(now: Moment, config: &ControllerConfig) -> Self {
        Self {
            interval: config.check_in.map(|interval| interval.0),
            heartbeat: config.heartbeat.map(|interval| interval.0),
            has_peers: !config.peers.is_empty(),
            hearing_all_since: now,
            listening_since: now,
            last_review: now,
            last_review_wall: None,
            few_since: None,
            connected_at: HashMap::new(),
        }
    }

    /// Takes over the silence timers of the process that ran before a reload, but keeps the present
    /// settings.
    pub fn after(self, earlier: Self) -> Self {
        let Self { interval, heartbeat, has_peers, .. } = self;
        Self { interval, heartbeat, has_peers, ..earlier }
    }

    /// The time between two reviews of the fleet for silent branches.
    pub fn period(&self) -> Duration {
        let shortest = self.heartbeat.or(self.interval);
        shortest.map_or(Duration::MAX, |interval| interval / 4).min(Duration::from_secs(5))
    }

    /// Times the silence of the branches that beat from `now`, because some beats may be unknown.
    pub fn restart_beat_timers(&mut self, now: Moment) {
        self.hearing_all_since = now;
    }

    /// Whether it is too early for any branch to have missed a beat.
    pub fn has_just_begun(&self, now: Moment) -> bool {
        now.since(self.hearing_all_since.max(self.listening_since)) <= GRACE
    }

    /// Times every branch's silence from `now`. Call this after a period in which the controller
    /// could not receive calls, so that the period is not counted against the branches.
    pub fn restart_silence_timers(&mut self, now: Moment) {
        self.listening_since = now;
        self.last_review = now;
        self.last_review_wall = None;
    }

    /// Begins a review of the fleet. Returns a range of recent times: a branch that was last heard
    /// within that range is not late with its check-in.
    pub fn begin(&mut self, now: Now) -> Range<WallTime> {
        let gap = now.at.since(self.last_review);
        let expected_wall = self.last_review_wall.map_or(now.wall, |last| last + gap);
        let has_clock_jumped = expected_wall.0.abs_diff(now.wall.0) > GRACE.as_secs() * 1000;
        // A long gap between reviews means that the process or its machine was paused, and could
        // hear no branch. A clock jump makes stored times misleading. Either way, time silences
        // from now.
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

    /// Records the end of a review and of the rest after it, so that `begin` does not mistake a
    /// slow review for a pause in which the controller could hear no branch.
    pub fn end(&mut self, now: Now) {
        self.last_review = now.at;
        self.last_review_wall = Some(now.wall);
    }

    /// Reviews one branch, and raises or clears those of its alarms that are due. A new
    /// `branch-silent` alarm is only reported in the result, since the caller must first find out
    /// whether many branches fell silent together.
    pub fn examine(
        &mut self,
        cx: &mut Context,
        ledger: &mut Ledger,
        is_connected: bool,
        pulse: Option<Pulse>,
    ) -> Finding {
        let mut finding = self.examine_signs(cx, ledger, is_connected, pulse);
        for alarm in ledger.outlasting(cx.wall) {
            if alarm == Alarm::Silent && ledger.subject.expected.is_some() {
                finding.has_outlasted_mute = true;
                finding.lateness = Lateness::MissedTwo;
            } else {
                ledger.send_outlasting(cx.wall, alarm, false);
            }
        }
        if finding.lateness == Lateness::MissedTwo {
            finding.labels = ledger.subject.labels.clone();
            finding.incident = Some(ledger.incident_of_silence(cx.wall));
        }
        finding
    }

    fn examine_signs(
        &mut self,
        cx: &mut Context,
        ledger: &mut Ledger,
        is_connected: bool,
        pulse: Option<Pulse>,
    ) -> Finding {
        let now = cx.now;
        let wall = cx.wall;
        let listened = now.since(self.listening_since);
        let quiet = OLD_KEY_QUIET.max(self.interval.unwrap_or_default() * INTERVALS);
        old_key_alarm::review(cx, ledger, is_connected, listened, quiet);
        if ledger.subject.expected.is_none() {
            return Finding::default();
        }
        // A pulse from before a box was replaced says nothing of the new one.
        let pulse = pulse.filter(|_| ledger.record.check_in.is_some());
        let heard = pulse.filter(|pulse| pulse.is_heard());
        if heard.is_some_and(|pulse| !pulse.is_overdue(now)) {
            ledger.record.dismissed.remove(&Alarm::Silent);
            ledger.clear_one(cx, Alarm::Silent, "it has been heard from");
        }
        let since = |last: WallTime| {
            if last > wall + MAX_SKEW { listened } else { wall.since(last).min(listened) }
        };
        let record = &ledger.record;
        let reported = record.check_in.as_ref().map(|(_, report)| report.interval.0);
        let check_in = reported.zip(self.interval).map(|(reported, own)| reported.max(own));
        let promised = record.heartbeat().filter(|_| check_in.is_some());
        let interval = promised.map(|every| heard.map_or(every.0, Pulse::every)).or(check_in);
        let mut quiet_for = since(record.heard_at);
        if let Some(pulse) = heard {
            quiet_for = quiet_for.min(now.since(pulse.at));
        }
        if promised.is_some() {
            let expected_since = pulse.map_or(now, |pulse| pulse.at).max(self.hearing_all_since);
            quiet_for = quiet_for.min(now.since(expected_since));
        }
        let beats = record.check_in.as_ref().is_some_and(|(_, report)| {
            promised.is_some()
                && (report.heartbeat_problem.is_none() || heard.is_some_and(Pulse::is_beat))
        });
        let has_missed =
            |count: u32| interval.is_some_and(|interval| quiet_for > interval * count + GRACE);
        let in_maintenance = record.raised(Alarm::Maintenance).is_some();
        let is_watched = interval.is_some() && !in_maintenance;
        let is_expected = is_watched && !record.dismissed.contains(&Alarm::Silent);
        let silence = record.raised(Alarm::Silent);
        let interval = interval.unwrap_or_default();
        let is_muted = ledger.mute_for(Some(&ledger.incident_of_silence(wall)), wall).is_some();
        let finding = Finding {
            lateness: match silence {
                None if is_expected && !is_muted && has_missed(INTERVALS - 1) => {
                    Lateness::MissedTwo
                }
                Some(latest) if !latest.is_withheld || !is_watched => Lateness::None,
                Some(latest) if latest.since + interval * 2 >= wall => Lateness::JustSilentWithMany,
                Some(_) => Lateness::LongSilentWithMany,
                None => Lateness::None,
            },
            silence: (silence.is_none() && is_expected && has_missed(INTERVALS)).then(|| {
                let signs = if beats { "heartbeats" } else { "check-ins" };
                format!("it has missed {INTERVALS} {signs}, due every {}", brief(interval))
            }),
            // Members tell each other of beats unasked.
            is_missed: ((has_missed(1) || silence.is_some()) && (!beats || self.has_peers))
                || (in_maintenance && !is_connected)
                || record.wrong_key_at.is_some(),
            is_withheld: !is_muted && silence.is_some_and(|latest| latest.is_withheld),
            is_muted,
            has_heartbeat: promised.is_some(),
            ..Finding::default()
        };

        if in_maintenance && is_connected {
            self.connected_at.insert(ledger.subject.id, now);
        }
        let is_cut_off = since(record.got_in_at) >= CUT_OFF_AFTER
            && !self.connected_at.contains_key(&ledger.subject.id);
        // A peer learns of a beat only once it is overdue.
        let is_locked_out =
            record.wrong_key_at.is_some() && has_missed(if beats { INTERVALS } else { 1 });
        let is_one_box = since(record.box_returned_at.unwrap_or_default())
            > DUPLICATE_FOR.max(check_in.unwrap_or_default() * INTERVALS);
        let awaits_new_box = self.interval.is_some() && record.check_in.is_none();
        if !is_watched && !awaits_new_box {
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

    /// Decides from all branches' `findings` whether to raise or clear the shared alarm about many
    /// silent branches. `checking_in` is the number of branches that check in, and `was_raised` is
    /// whether the shared alarm is already active.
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
        let are_together = recent >= many && findings.clone().any(Finding::is_due);
        // When few branches are still late, wait one more check-in interval before ending the
        // shared alarm. After an outage, the last branches need that long to check in again.
        self.few_since = (late < many).then(|| self.few_since.unwrap_or(now));
        let longest_wait = self.heartbeat.or(self.interval).unwrap_or_default() + GRACE;
        let has_waited = self.few_since.is_some_and(|at| now.since(at) > longest_wait);
        let is_new_outage = are_together && !(was_raised && just_silent > 0);
        let joins = |finding: &&Finding| {
            (are_together && finding.is_due())
                || (is_new_outage && finding.lateness == Lateness::MissedTwo)
        };
        Conclusion {
            are_together,
            incident: findings.clone().find(|it| it.is_due()).and_then(|it| it.incident.clone()),
            labels: shared_labels(findings.clone().filter(joins).map(|finding| &finding.labels)),
            reason_for_many: is_new_outage.then(|| {
                format!("{recent} of {checking_in} branches have stopped checking in at about the same time")
            }),
            ends_many: !(was_raised || are_together) || late == 0 || has_waited,
        }
    }
}
