//! The controller's own alarms, on a fake clock.

use std::ops::Range;
use std::time::Duration;

use serde_json::json;
use vsup_model::alarm::AlarmState;
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;

use crate::enrolment::{Branch, Enrolment};
use crate::policy::alarm_table::AlarmTable;
use crate::policy::branch_table::BranchTable;
use crate::policy::check_in;
use crate::policy::presence::Presence;

const MINUTE: u64 = 60_000;
const NONE: [&str; 0] = [];

/// B0 and so on, which check in every 15 minutes.
struct Fleet {
    presence: Presence,
    table: AlarmTable,
    branches: BranchTable,
    now: Moment,
    rng: fastrand::Rng,
}

fn branch(number: u64) -> Branch {
    let name = format!("B{number}");
    serde_json::from_value(
        json!({"name": name, "chassis_id": name, "id": format!("{name}@example.net"),
        "key": "00", "management_ip": format!("10.255.64.{number}"), "wans": [], "hub": false}),
    )
    .unwrap()
}

impl Fleet {
    fn of(count: u64) -> Self {
        let mut branches = BranchTable::default();
        let mut table = AlarmTable::default();
        let all = (0..count).map(|number| (format!("b{number}"), branch(number))).collect();
        branches.replace(Enrolment { branches: all, ..Enrolment::default() });
        table.set_consumers(&[ConsumerKey("noc".into())], &[]);
        let presence = Presence::new(Moment(0), "15m".parse().ok(), "main");
        Self { presence, table, branches, now: Moment(0), rng: fastrand::Rng::with_seed(1) }
    }

    fn act(
        &mut self,
        act: impl FnOnce(&mut Context, &mut Presence, &mut AlarmTable, &BranchTable),
    ) {
        let now = Now { at: self.now, wall: WallTime(self.now.0 as i64) };
        act(
            &mut Context::new(now, &mut self.rng),
            &mut self.presence,
            &mut self.table,
            &self.branches,
        );
    }

    fn restart(&mut self) {
        self.presence = Presence::new(self.now, "15m".parse().ok(), "main");
    }

    fn check_in(&mut self, number: u64, instance: &str) {
        let report = json!({"version": "1", "interval": "15m", "services": {}, "login": "proven"});
        let check_in =
            json!({"report": report, "alarms": [], "epoch": "e", "seq": 0, "is_trial": false});
        self.act(|cx, presence, table, branches| {
            let branch = branch(number);
            presence.saw_tunnel(cx.now, &branch.name);
            presence.saw_request(cx.now, &branch.name, Some(cx.rng.u32(..)), Some(instance));
            presence.review(cx, table, branches, &branch);
            check_in::take(cx, table, &branch, serde_json::from_value(check_in).unwrap(), &[]);
        });
    }

    /// Lets `minutes` pass, while each of `calling` checks in, in a minute of its own.
    fn pass(&mut self, minutes: u64, calling: Range<u64>) {
        for _ in 0..minutes * 6 {
            let now = self.now.0;
            let due = calling.clone().filter(|number| now % (15 * MINUTE) == number % 15 * MINUTE);
            for number in due {
                self.check_in(number, "box");
            }
            self.now = self.now + Duration::from_secs(10);
            self.act(|cx, presence, table, branches| {
                drop(presence.review_all(cx, table, branches))
            });
        }
    }

    /// What the consumer has got since the last time.
    fn pages(&mut self) -> Vec<String> {
        let noc = ConsumerKey("noc".into());
        let queued = self.table.queues()[&noc].undelivered().values();
        let sign = |state| if state == AlarmState::Raised { '+' } else { '-' };
        let pages = queued
            .map(|event| format!("{}{} {}", sign(event.state), event.alarm, event.branch))
            .collect();
        self.table =
            AlarmTable::new(self.table.branches().clone(), [(noc, Default::default())].into());
        pages
    }
}

#[test]
fn a_branch_is_silent_after_three_missed_check_ins_until_the_next() {
    let mut fleet = Fleet::of(3);
    fleet.pass(15, 0..2);
    fleet.pass(30, 1..2);
    assert_eq!(fleet.pages(), NONE);
    fleet.pass(1, 1..2);
    assert_eq!(fleet.pages(), ["+branch-silent B0"]);
    fleet.restart();
    fleet.pass(5, 1..2);
    assert_eq!(fleet.pages(), NONE);
    fleet.check_in(0, "box");
    assert_eq!(fleet.pages(), ["-branch-silent B0"]);
}

#[test]
fn the_controllers_own_downtime_makes_no_branch_silent() {
    for restarts in [false, true] {
        let mut fleet = Fleet::of(3);
        fleet.pass(15, 0..3);
        fleet.now = fleet.now + Duration::from_secs(7200);
        if restarts {
            fleet.restart();
        }
        fleet.pass(60, 0..3);
        assert_eq!(fleet.pages(), NONE);
    }
}

#[test]
fn many_that_fall_silent_at_once_are_one_alarm_and_one_that_stays_away_gets_its_own() {
    let mut fleet = Fleet::of(60);
    fleet.pass(15, 0..60);
    fleet.pass(90, 30..60);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main"]);
    assert_eq!(fleet.table.branches()["B7"].rescuable(WallTime(0), None).0, Some(false));
    fleet.pass(45, 1..60);
    assert_eq!(fleet.pages(), ["-branch-silent many branches of main", "+branch-silent B0"]);
}

#[test]
fn many_that_stay_away_hide_neither_a_later_branch_nor_a_later_outage() {
    let mut fleet = Fleet::of(60);
    fleet.pass(15, 0..60);
    fleet.pass(180, 10..60);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main"]);
    fleet.pass(90, 11..60);
    assert_eq!(fleet.pages(), ["+branch-silent B10"]);
    fleet.pass(90, 30..60);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main"]);
}

#[test]
fn reloads_do_not_put_a_silence_off() {
    let mut fleet = Fleet::of(2);
    fleet.pass(15, 0..2);
    for _ in 0..4 {
        fleet.pass(10, 1..2);
        let earlier = serde_json::to_string(&fleet.presence).unwrap();
        let new = Presence::new(fleet.now, "15m".parse().ok(), "main");
        fleet.presence = new.after(serde_json::from_str(&earlier).unwrap());
    }
    assert_eq!(fleet.pages(), ["+branch-silent B0"]);
}

#[test]
fn a_silence_that_an_operator_has_cleared_returns_only_after_the_branch_has() {
    let mut fleet = Fleet::of(1);
    fleet.pass(15, 0..1);
    fleet.pass(60, 0..0);
    fleet.act(|cx, _, table, _| drop(table.dismiss(cx, "B0", None)));
    fleet.restart();
    fleet.pass(90, 0..0);
    assert_eq!(fleet.pages(), ["+branch-silent B0", "-branch-silent B0"]);
    fleet.pass(15, 0..1);
    fleet.pass(60, 0..0);
    assert_eq!(fleet.pages(), ["+branch-silent B0"]);
}

#[test]
fn a_branch_in_maintenance_with_no_tunnel_for_five_minutes_is_cut_off() {
    let mut fleet = Fleet::of(1);
    let raise = json!({"id": "1", "epoch": "e", "seq": 1, "branch": "B0", "chassis_id": "SN", "text": "",
        "alarm": "branch-in-maintenance-mode", "severity": "critical", "state": "raised", "time": "2026-01-05T03:12:44.120Z"});
    fleet.act(|cx, _, table, _| _ = table.take(cx, serde_json::from_value(raise).unwrap()));
    fleet.pass(4, 0..0);
    assert_eq!(fleet.pages(), ["+branch-in-maintenance-mode B0"]);
    fleet.pass(2, 0..0);
    assert_eq!(fleet.pages(), ["+branch-cut-off B0"]);
    fleet.branches.opened("B0@example.net", 1, None);
    fleet.pass(60, 0..0);
    assert_eq!(fleet.pages(), ["-branch-cut-off B0"]);
}

#[test]
fn only_a_box_that_comes_back_after_another_is_a_duplicate() {
    let mut fleet = Fleet::of(1);
    for instance in ["boot 1", "boot 1", "boot 2", "boot 3"] {
        fleet.check_in(0, instance);
    }
    assert_eq!(fleet.pages(), NONE);
    for instance in ["box", "boot 3"] {
        fleet.check_in(0, instance);
    }
    assert_eq!(fleet.pages(), ["+branch-duplicate B0"]);
    fleet.pass(60, 0..1);
    assert_eq!(fleet.pages(), ["-branch-duplicate B0"]);
}
