use std::sync::Arc;

use vsup_model::alarm::Alarm;
use vsup_model::login::Trial;
use vsup_model::offer::Offer;
use vsup_model::snapshot::Snapshot;

use super::world::*;
use crate::branch::{Event, Order, Prerequisites};

const KEY: &str =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIC42UYhh+pxlQA1J+mMzZlRLYhfwqX7svhhKceXiiThM";
const OTHER_KEY: &str =
    "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIL3AXue1MFVk9Q/3AbweTj1z+m2TGTYn+Fsre8UkqlFQ";

fn checking_in(controllers: &[&str], interval: &str, keys: &[&str]) -> Snapshot {
    let login = serde_json::from_value(serde_json::json!({"keys": keys})).ok();
    Snapshot {
        check_in: interval.parse().ok(),
        login,
        ..Snapshot::clone(&snapshot(controllers, &[]))
    }
}

fn import(world: &mut World, snapshot: Snapshot) {
    let snapshots = vec![("BRANCH-POSTSTAGING".parse().unwrap(), Arc::new(snapshot))];
    world.tell(Event::Prerequisites(Prerequisites { snapshots, ..Prerequisites::default() }));
}

fn branch_with(snapshot: Snapshot) -> World {
    let mut world = World::unstarted(APP);
    import(&mut world, snapshot);
    world
}

#[test]
fn a_far_too_long_interval_is_mended_about_as_soon_as_it_was_in_force() {
    let offer = |interval| Some(Offer::without_key(checking_in(&["192.0.2.1"], interval, &[])));
    for (mistake, mended_within) in [("16m", "1h"), ("1d", "2d")] {
        let mut world = branch_with(checking_in(&["192.0.2.1"], "15m", &[]));
        world.wait(span("1h"));
        world.offer = offer("300d");
        world.wait(span(mistake));
        world.offer = offer("15m");
        world.wait(span(mended_within));
        assert!(world.status().countdowns.check_in <= Some(900), "{:?}", world.log);
    }
}

#[test]
fn a_long_interval_is_reached_in_the_end() {
    let mut world = branch_with(checking_in(&["192.0.2.1"], "7d", &[]));
    world.wait(span("30d"));
    world.log.clear();
    world.wait(span("28d"));
    assert!(matches!(world.times("check in").len(), 4 | 5), "{:?}", world.log);
}

#[test]
fn a_drill_waits_for_the_check_in_that_is_logging_in() {
    let mut world = branch_with(checking_in(&["192.0.2.1"], "15m", &[KEY]));
    world.login = None;
    world.wait(span("1m"));
    world.order(Order::Drill);
    assert_eq!(world.times("log in").len(), 1);
    world.end_login(Trial::Shell);
    assert_eq!((world.times("check in").len(), world.times("log in").len()), (1, 2));
}

#[test]
fn a_check_in_pages_for_a_login_that_keeps_failing_and_not_for_one_that_fails_once() {
    for (next_login, alarms) in
        [(Trial::Shell, vec![]), (Trial::Failed("no shell".into()), vec![Alarm::RescueNotReady])]
    {
        let mut world = branch_with(checking_in(&["192.0.2.1"], "15m", &[KEY]));
        world.login = None;
        world.wait(span("1m"));
        world.login = Some(next_login);
        world.end_login(Trial::Failed("no shell within 20 s".into()));
        assert_eq!(world.status().alarms.active, []);
        world.wait(span("10s"));
        assert_eq!(world.status().alarms.active, alarms);
    }
}

#[test]
fn an_import_that_drops_the_controller_being_called_ends_no_check_ins() {
    let mut world = branch_with(checking_in(&["192.0.2.1"], "15m", &[]));
    world.answers = |route| route.controller.key().0 == "192.0.2.2";
    world.charon_hangs = true;
    while world.times("connect").is_empty() {
        world.wait(span("1s"));
    }
    world.charon_hangs = false;
    import(&mut world, checking_in(&["192.0.2.2"], "15m", &[]));
    world.wait(span("16m"));
    assert!(!world.times("check in at 192.0.2.2").is_empty(), "{:?}", world.log);
}

#[test]
fn a_branch_whose_key_was_withdrawn_in_maintenance_still_leaves_a_dead_intake() {
    let controllers = ["192.0.2.1", "192.0.2.2"];
    let mut world = branch_with(checking_in(&controllers, "15m", &[KEY, OTHER_KEY]));
    world.offer = Some(Offer::without_key(checking_in(&controllers, "15m", &[KEY])));
    world.order(Order::Enter);
    world.order(Order::Release);
    world.wait(span("1m"));
    assert_eq!(world.supervisor.login().unwrap().keys.iter().count(), 1);
    world.dead_intakes.push("192.0.2.1");
    world.wait(span("3m"));
    assert_eq!(world.status().tunnel.controller.as_deref(), Some("192.0.2.2"));
}

#[test]
fn a_check_in_that_waits_for_a_dead_controller_delays_no_rescue() {
    let mut world = World::unstarted(APP);
    let mut stored = prerequisites(&["192.0.2.1", "192.0.2.2"], &[]);
    Arc::make_mut(&mut stored.snapshots[0].1).check_in = "15m".parse().ok();
    world.charon_hangs = true;
    world.tell(Event::Prerequisites(stored));
    for _ in 0..60 {
        if world.times("connect").is_empty() {
            world.wait(span("1s"));
        }
    }
    assert_eq!(world.times("connect").len(), 1);
    world.charon_hangs = false;
    world.order(Order::Enter);
    assert_eq!(world.sent.len(), 1);
}

#[test]
fn an_event_that_waits_at_a_dead_intake_keeps_no_check_in_from_the_others() {
    let mut world = World::unstarted(APP);
    let mut stored = prerequisites(&["192.0.2.1", "192.0.2.2", "192.0.2.3"], &[]);
    Arc::make_mut(&mut stored.snapshots[0].1).check_in = "15m".parse().ok();
    world.tell(Event::Prerequisites(stored));
    world.order(Order::Enter);
    world.dead_intakes.push("192.0.2.1");
    world.order(Order::Leave { force: false });
    world.wait(span("1h"));
    assert_eq!(world.status().alarms.undelivered, 1);
    for sound in ["check in at 192.0.2.2", "check in at 192.0.2.3"] {
        assert!(world.times(sound).len() >= 4, "{:?}", world.log);
    }
}
