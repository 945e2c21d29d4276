//! The timeline on a branch's page in the console, with one mark for each check-in interval.

use vsup_model::login::LoginState;
use vsup_model::time::WallTime;

use crate::policy::record::BranchRecord;
use crate::store::downtimes::Downtime;

const MARKS: i64 = 96;

pub struct Strip {
    pub start: WallTime,
    /// The start time and the result of each check-in interval, the oldest first.
    pub marks: Vec<(WallTime, Mark)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// The interval is before the first check-in that is remembered.
    Unknown,
    Missed,
    /// No controller took check-ins.
    Downtime,
    Proven,
    Unproven,
    Blocked,
}

impl Mark {
    pub const EXPLAINED: [Self; 5] =
        [Self::Proven, Self::Unproven, Self::Blocked, Self::Missed, Self::Downtime];

    pub fn class(&self) -> &'static str {
        self.names().0
    }

    pub fn meaning(&self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Unknown => ("unknown", "not recorded"),
            Self::Missed => ("missed", "missed"),
            Self::Downtime => ("downtime", "controller down"),
            Self::Proven => ("proven", "reached a shell"),
            Self::Unproven => ("unproven", "login unproven"),
            Self::Blocked => ("blocked", "login failed"),
        }
    }
}

impl Strip {
    pub fn of(record: &BranchRecord, downtimes: &[Downtime], now: WallTime) -> Option<Self> {
        let interval = record.check_in.as_ref()?.1.interval.0;
        let first = record.series.front()?.first;
        let width = i64::try_from(interval.as_millis()).ok()?;
        let mark = |back: i64| {
            let from = WallTime(now.0 - back * width);
            let to = WallTime(now.0 - (back - 1) * width);
            let within =
                record.series.iter().filter(|series| series.first <= to && series.last >= from);
            let marks = within.map(|series| match series.login {
                LoginState::Proven => Mark::Proven,
                LoginState::Unproven => Mark::Unproven,
                LoginState::Blocked => Mark::Blocked,
            });
            // After a downtime, the branch may take an interval to call again.
            let overlaps = |down: &Downtime| down.began_at < to && down.ended_at + interval > from;
            let absence = match downtimes.iter().any(overlaps) {
                _ if to < first => Mark::Unknown,
                true => Mark::Downtime,
                false => Mark::Missed,
            };
            (from, marks.max().unwrap_or(absence))
        };
        Some(Self {
            start: WallTime(now.0 - MARKS * width),
            marks: (1..=MARKS).rev().map(mark).collect(),
        })
    }

    pub fn count(&self, wanted: &Mark) -> usize {
        self.marks.iter().filter(|(_, mark)| mark == wanted).count()
    }
}

#[test]
fn a_gap_and_a_failed_login_each_show_in_their_interval() {
    let report = |login| {
        let report =
            serde_json::json!({"version": "1", "interval": "10s", "services": {}, "login": login});
        serde_json::from_value(report).unwrap()
    };
    let mut record = BranchRecord::default();
    for (second, login) in [(1001, "proven"), (1011, "proven"), (1041, "blocked"), (1051, "proven")]
    {
        record.note_check_in(WallTime(second * 1000), report(login));
    }
    let strip = Strip::of(&record, &[], WallTime(1_060_000)).unwrap();
    let marks: Vec<_> = strip.marks[89..].iter().map(|(_, mark)| mark.class()).collect();
    assert_eq!(marks, ["unknown", "proven", "proven", "missed", "missed", "blocked", "proven"]);
    let downtime = Downtime { began_at: WallTime(1_015_000), ended_at: WallTime(1_019_000) };
    let strip = Strip::of(&record, &[downtime], WallTime(1_060_000)).unwrap();
    assert_eq!([Mark::Downtime, Mark::Missed].map(|mark| strip.count(&mark)), [1, 1]);
}
