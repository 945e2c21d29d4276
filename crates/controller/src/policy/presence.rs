//! The controller's own alarms: who is silent, cut off, locked out, or there twice.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_model::alarm::Alarm;
use vsup_model::name::Label;
use vsup_model::time::{Interval, Moment, Now, brief};
use vsup_policy::context::Context;

use super::alarm_table::{AlarmTable, Subject};
use super::branch_table::BranchTable;
use super::old_key_alarm;
use super::record::{BranchRecord, INTERVALS};
use crate::enrolment::Branch;

/// The time allowed for the check-in itself, which matters with a short interval.
const GRACE: Duration = Duration::from_secs(3);
const CUT_OFF_AFTER: Duration = Duration::from_secs(300);
const DUPLICATE_FOR: Duration = Duration::from_secs(600);
const REMEMBERED_BOXES: usize = 8;
/// If this many branches are silent, or a hundredth of those that check in if that is more, they
/// have a common cause.
const MANY: usize = 5;

/// When each branch was last heard. A reload hands this over to the new process.
#[derive(Serialize, Deserialize)]
pub struct Presence {
    /// The config's check-in interval. Without one, no branch is silent.
    #[serde(skip)]
    interval: Option<Duration>,
    /// The name under which many branches are silent.
    #[serde(skip)]
    many: String,
    /// The controller's own downtime counts against no branch.
    listening_since: Moment,
    last_review: Moment,
    /// Since when too few are silent for one alarm.
    few_since: Option<Moment>,
    branches: HashMap<Label, Seen>,
}

#[derive(Default, Serialize, Deserialize)]
struct Seen {
    /// The branch's last request that came through its tunnel.
    request: Option<Moment>,
    tunnel: Option<Moment>,
    at_peer: Option<Moment>,
    wrong_key: Option<Moment>,
    /// Who has used the identity, the latest first, and the tunnel of the latest.
    boxes: (VecDeque<String>, Option<u32>),
    box_returned: Option<Moment>,
}

/// What a review of one branch leaves to the review of all.
#[derive(Default)]
struct Finding {
    lateness: Lateness,
    /// Why it is silent, if that is new.
    silence: Option<String>,
    is_missed: bool,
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

/// The start of the name of the record that is about many branches at once. A controller's id
/// follows.
pub const MANY_BRANCHES: &str = "many branches of ";

impl Presence {
    pub fn new(now: Moment, interval: Option<Interval>, controller: &str) -> Self {
        Self {
            interval: interval.map(|interval| interval.0),
            many: format!("{MANY_BRANCHES}{controller}"),
            listening_since: now,
            last_review: now,
            few_since: None,
            branches: HashMap::new(),
        }
    }

    /// Goes on from what an earlier process had seen.
    pub fn after(self, earlier: Self) -> Self {
        Self { interval: self.interval, many: self.many, ..earlier }
    }

    /// The time between two calls of [`Presence::review_all`].
    pub fn period(&self) -> Duration {
        self.interval.map_or(Duration::MAX, |interval| interval / 4).min(Duration::from_secs(10))
    }

    /// Times every silence from `now`, since no branch could have called until then.
    pub fn restart_silence_timers(&mut self, now: Moment) {
        self.listening_since = now;
    }

    pub fn saw_tunnel(&mut self, now: Moment, branch: &Label) {
        let seen = self.branches.entry(branch.clone()).or_default();
        seen.tunnel = Some(now);
        seen.wrong_key = None;
    }

    pub fn saw_wrong_key(&mut self, now: Moment, branch: &Label) {
        self.branches.entry(branch.clone()).or_default().wrong_key = Some(now);
    }

    /// `sender` is new after each reboot, so only one that comes back shows a second box.
    pub fn saw_request(
        &mut self,
        now: Moment,
        branch: &Label,
        tunnel: Option<u32>,
        sender: Option<&str>,
    ) {
        let seen = self.branches.entry(branch.clone()).or_default();
        let (boxes, last_tunnel) = &mut seen.boxes;
        seen.request = Some(now);
        if let Some(sender) = sender
            && std::mem::replace(last_tunnel, tunnel) != tunnel
            && boxes.front().is_none_or(|latest| latest != sender)
        {
            if boxes.iter().any(|earlier| earlier == sender) {
                seen.box_returned = Some(now);
            }
            boxes.truncate(REMEMBERED_BOXES - 1);
            boxes.push_front(sender.to_owned());
        }
    }

    pub fn seen_by_peer(&mut self, at: Moment, branch: &Label) {
        let seen = self.branches.entry(branch.clone()).or_default();
        seen.at_peer = seen.at_peer.max(Some(at));
    }

    /// Takes on what another controller has seen, or its alarms would be cleared here for lack of
    /// a cause.
    pub fn follow(
        &mut self,
        now: Now,
        branch: &Label,
        before: Option<&BranchRecord>,
        after: &BranchRecord,
    ) {
        if let Some(time) = after.last_seen
            && before.is_none_or(|before| before.last_seen < Some(time))
        {
            let age = u64::try_from(now.wall.0 - time.0).unwrap_or_default();
            if let Some(at) = now.at.0.checked_sub(age) {
                self.seen_by_peer(Moment(at), branch);
            }
        }
        let is_raised = |alarm| after.raised(alarm).is_some();
        let was_raised = |alarm| before.is_some_and(|record| record.raised(alarm).is_some());
        if is_raised(Alarm::AuthFailed) != was_raised(Alarm::AuthFailed) {
            let has_wrong_key =
                is_raised(Alarm::AuthFailed) && old_key_alarm::raised_in(after).is_none();
            let seen = self.branches.entry(branch.clone()).or_default();
            seen.wrong_key = has_wrong_key.then_some(now.at);
        }
        if is_raised(Alarm::Duplicate) != was_raised(Alarm::Duplicate) {
            let seen = self.branches.entry(branch.clone()).or_default();
            seen.box_returned = is_raised(Alarm::Duplicate).then_some(now.at);
        }
    }

    /// When the branch's last request came, for a peer that asks.
    pub fn last_request(&self, branch: &Label) -> Option<Moment> {
        self.branches.get(branch)?.request
    }

    /// Reviews one branch, after news of it.
    pub fn review(
        &mut self,
        cx: &mut Context,
        table: &mut AlarmTable,
        branches: &BranchTable,
        branch: &Branch,
    ) {
        self.examine(cx, table, branch, branches.is_connected(branch));
    }

    /// Returns the branches that the peers should be asked about.
    pub fn review_all(
        &mut self,
        cx: &mut Context,
        table: &mut AlarmTable,
        branches: &BranchTable,
    ) -> Vec<Label> {
        let since_last_review = cx.now.since(self.last_review);
        self.last_review = cx.now;
        // After so long a gap, the process or its machine has been stopped, and could hear no
        // branch.
        if since_last_review > 2 * self.period() + GRACE {
            self.restart_silence_timers(cx.now);
        }
        self.branches.retain(|name, _| branches.enrolment().get(name).is_some());
        let mut missed = Vec::new();
        let mut silent = Vec::new();
        let mut late = Vec::new();
        for branch in branches.enrolment().branches() {
            if table.branches().contains_key(&*branch.name)
                || self.branches.contains_key(&branch.name)
            {
                let finding = self.examine(cx, table, branch, branches.is_connected(branch));
                if finding.is_missed {
                    missed.push(branch.name.clone());
                }
                if let Some(why) = finding.silence {
                    silent.push((branch, why));
                }
                if finding.lateness != Lateness::None {
                    late.push(finding.lateness);
                }
            }
        }
        self.raise_silence(cx, table, silent, &late);
        missed
    }

    fn raise_silence(
        &mut self,
        cx: &mut Context,
        table: &mut AlarmTable,
        silent: Vec<(&Branch, String)>,
        late: &[Lateness],
    ) {
        let checking_in =
            table.branches().values().filter(|record| record.check_in.is_some()).count();
        let many = MANY.max(checking_in / 100);
        let recent =
            late.iter().filter(|lateness| **lateness != Lateness::LongSilentWithMany).count();
        let are_many = late.len() >= many;
        let are_together = recent >= many && !silent.is_empty();
        let was_raised = table
            .branches()
            .get(&self.many)
            .is_some_and(|record| record.raised(Alarm::Silent).is_some());
        let is_raised = was_raised || are_together;
        if are_together && !(was_raised && late.contains(&Lateness::JustSilentWithMany)) {
            let reason = format!(
                "{recent} of {checking_in} branches have stopped checking in at about the same time"
            );
            let about = Subject {
                name: &self.many,
                chassis_id: "",
                management_ip: None,
                labels: &Default::default(),
            };
            table.raise(cx, about, Alarm::Silent, reason, false);
        }
        for (branch, why) in silent {
            table.raise(cx, branch.into(), Alarm::Silent, why, are_together);
        }
        // After an outage, the last branches need an interval to come back.
        if are_many {
            self.few_since = None;
        } else if self.few_since.is_none() {
            self.few_since = Some(cx.now);
        }
        let waited = self
            .few_since
            .is_some_and(|at| cx.now.since(at) > self.interval.unwrap_or_default() + GRACE);
        if !is_raised || late.is_empty() || waited {
            table.clear(cx, &self.many, |_| true, "few or none are still silent");
            let withheld = table.branches().iter().filter(|(_, record)| {
                record.raised(Alarm::Silent).is_some_and(|latest| latest.is_withheld)
            });
            let withheld: Vec<_> = withheld.map(|(name, _)| name.clone()).collect();
            for name in &withheld {
                table.release(name, Alarm::Silent);
            }
        }
    }

    fn examine(
        &mut self,
        cx: &mut Context,
        table: &mut AlarmTable,
        branch: &Branch,
        is_connected: bool,
    ) -> Finding {
        let now = cx.now;
        let seen = self.branches.entry(branch.name.clone()).or_default();
        if is_connected {
            seen.tunnel = Some(now);
        }
        let heard = seen.request.max(seen.at_peer);
        let got_in = seen.tunnel.max(seen.at_peer);
        seen.wrong_key.take_if(|at| got_in >= Some(*at));
        let since =
            |last: Option<Moment>| now.since(last.unwrap_or_default().max(self.listening_since));

        let has_dismissed =
            table.branches().get(&*branch.name).is_some_and(|record| !record.dismissed.is_empty());
        if has_dismissed && got_in.is_some_and(|at| now.since(at) <= GRACE) {
            table.record_mut(&branch.name).order(cx.wall).dismissed.clear();
        }
        let record = table.branches().get(&*branch.name);
        let is_dismissed = |alarm| record.is_some_and(|record| record.dismissed.contains(&alarm));
        let raised = |alarm| record.and_then(|record| record.raised(alarm));
        let reported =
            record.and_then(|record| record.check_in.as_ref()).map(|(_, report)| report.interval.0);
        let interval = reported.zip(self.interval).map(|(reported, own)| reported.max(own));
        let has_missed =
            |count: u32| interval.is_some_and(|interval| since(heard) > interval * count + GRACE);
        // After a restart, an alarm stands until the branch has been heard.
        let is_back = |last: Option<Moment>, limit| last.is_some_and(|at| now.since(at) <= limit);
        let in_maintenance = raised(Alarm::Maintenance).is_some();
        let silence = raised(Alarm::Silent).map(|latest| latest.is_withheld);
        let lasting = DUPLICATE_FOR.max(interval.unwrap_or_default() * INTERVALS);

        let is_watched = interval.is_some() && !in_maintenance;
        let is_silent = is_watched
            && match silence {
                Some(_) => !is_back(heard, interval.unwrap_or_default() * INTERVALS),
                None => has_missed(INTERVALS) && !is_dismissed(Alarm::Silent),
            };
        let is_cut_off = in_maintenance
            && match raised(Alarm::CutOff) {
                Some(_) => !is_back(got_in, CUT_OFF_AFTER / 2),
                None => since(got_in) >= CUT_OFF_AFTER,
            };
        // Anyone can claim an identity, so a branch that checks in must also be late to count as
        // locked out.
        let is_locked_out = match raised(Alarm::AuthFailed) {
            Some(latest) if old_key_alarm::is_about_old_key(&latest.event) => true,
            Some(_) => seen.wrong_key.is_some() || got_in.is_none(),
            None => seen.wrong_key.is_some() && (interval.is_none() || has_missed(1)),
        };
        let is_duplicate = match raised(Alarm::Duplicate) {
            Some(_) => since(seen.box_returned) <= lasting,
            None => is_back(seen.box_returned, 2 * GRACE),
        };
        let finding = Finding {
            lateness: match raised(Alarm::Silent) {
                None if is_watched && !is_dismissed(Alarm::Silent) && has_missed(INTERVALS - 1) => {
                    Lateness::MissedTwo
                }
                Some(latest) if latest.is_withheld && is_silent => {
                    let is_recent = latest.since + interval.unwrap_or_default() * 2 >= cx.wall;
                    if is_recent {
                        Lateness::JustSilentWithMany
                    } else {
                        Lateness::LongSilentWithMany
                    }
                }
                _ => Lateness::None,
            },
            silence: (is_silent && silence.is_none()).then(|| {
                format!(
                    "it has missed {INTERVALS} check-ins, due every {}",
                    brief(interval.unwrap_or_default())
                )
            }),
            is_missed: has_missed(1)
                || silence.is_some()
                || (in_maintenance && !is_connected)
                || seen.wrong_key.is_some(),
        };
        let changes = [
            (Alarm::Silent, is_silent && silence.is_some(), "", "it has been heard from"),
            (
                Alarm::CutOff,
                is_cut_off,
                "it is in maintenance, and has had no tunnel for 5m",
                "it is no longer cut off",
            ),
            (
                Alarm::AuthFailed,
                is_locked_out,
                "its identity has called with a wrong key",
                "it has got in",
            ),
            (
                Alarm::Duplicate,
                is_duplicate,
                "two boxes take turns at its identity",
                "only one box has called",
            ),
        ];
        let changes: Vec<_> = changes
            .into_iter()
            .filter(|(alarm, holds, ..)| {
                *holds != raised(*alarm).is_some() && !(*holds && is_dismissed(*alarm))
            })
            .collect();
        for (alarm, holds, cause, end) in changes {
            if holds {
                table.raise(cx, branch.into(), alarm, cause.into(), false);
            } else {
                table.clear(cx, &branch.name, |raise| raise.alarm == alarm, end);
            }
        }
        finding
    }
}
