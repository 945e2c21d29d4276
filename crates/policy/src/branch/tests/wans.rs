use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use vsup_model::alarm::{Alarm, Delivery};
use vsup_model::login::Trial;
use vsup_model::offer::Offer;
use vsup_model::route::{Ports, Route};
use vsup_model::snapshot::Snapshot;
use vsup_model::wan::Wan;

use super::world::*;
use crate::branch::{Event, Order, Prerequisites};

const CALL_BYTES: u64 = 13_000;

fn with_wans(wans: &str) -> Snapshot {
    Snapshot {
        check_in: "15m".parse().ok(),
        wans: serde_json::from_str(wans).unwrap(),
        ..Snapshot::clone(&snapshot(&["192.0.2.1"], &[]))
    }
}

fn import(world: &mut World, snapshot: Snapshot) {
    let snapshots = vec![("BRANCH-POSTSTAGING".parse().unwrap(), Arc::new(snapshot))];
    world.tell(Event::Prerequisites(Prerequisites { snapshots, ..Prerequisites::default() }));
}

fn branch(config: &str, wans: serde_json::Value) -> World {
    let mut world = World::unstarted(&format!("{config}{APP}"));
    world.attempt_bytes = CALL_BYTES;
    import(&mut world, with_wans(&wans.to_string()));
    world
}

fn wired_and_metered(budget: &str) -> World {
    branch("", json!([{"interface": "wwan0", "metered": budget}, {"interface": "wan0"}]))
}

fn is_over(route: &Route, name: &str) -> bool {
    route.wan.as_ref().is_some_and(|wan| wan.to_string() == name)
}

fn metered_bytes(world: &World) -> u64 {
    world.times("connect 192.0.2.1 over wwan0").len() as u64 * CALL_BYTES
}

/// A controller takes a branch for silent after three of the intervals that it has reported.
#[track_caller]
fn assert_was_never_silent(world: &World) {
    let next = world.check_ins.iter().skip(1).map(|(at, ..)| *at).chain([world.now]);
    for ((at, _, report), next) in world.check_ins.iter().zip(next) {
        assert!(next.since(*at) < 3 * report.interval.0, "{at:?} to {next:?}: {report:?}");
    }
}

#[test]
fn a_month_of_routine_calls_keeps_to_the_budget_and_uses_most_of_it() {
    for (config, budget, bytes) in [
        ("", "20MB", 20_000_000),
        ("", "1MB", 1_000_000),
        ("maintenance: {drill_every: 10m}\n", "20MB", 20_000_000),
    ] {
        let mut world = branch(config, json!([{"interface": "wwan0", "metered": budget}]));
        world.wait(span("31d"));
        assert!(
            (bytes / 2..=bytes + CALL_BYTES).contains(&metered_bytes(&world)),
            "{}",
            metered_bytes(&world)
        );
        assert_eq!(world.status().wans[0].month_bytes, Some(metered_bytes(&world)));
        assert_was_never_silent(&world);
    }
}

#[test]
fn a_dead_controller_and_an_undelivered_alarm_do_not_break_the_budget() {
    let mut world = branch("", json!([{"interface": "wwan0", "metered": "2MB"}]));
    world.order(Order::Enter);
    world.delivery = Delivery::Failed("refused".into());
    world.order(Order::Leave { force: true });
    world.answers = |_| false;
    world.lose_tunnel();
    world.wait(span("15s"));
    world.log.clear();
    world.wait(span("31d"));
    assert!(
        (1_000_000..=2_000_000 + CALL_BYTES).contains(&metered_bytes(&world)),
        "{}",
        metered_bytes(&world)
    );
}

#[test]
fn a_tunnel_that_waits_for_a_dead_intake_ends_with_the_budget() {
    let mut world = branch("", json!([{"interface": "wwan0", "metered": "20MB"}]));
    world.order(Order::Enter);
    world.dead_intakes.push("192.0.2.1");
    world.order(Order::Leave { force: true });
    for _ in 0..7 * 24 * 60 {
        world.wait(span("1m"));
        if world.supervisor.tunnel().is_some() {
            world.tell(Event::Traffic("wwan0".into(), 3000));
        }
    }
    assert!(world.status().wans[0].month_bytes.unwrap() < 6_500_000);
    world.dead_intakes.clear();
    world.check_ins.clear();
    world.wait(span("2h"));
    assert!(world.status().alarms.undelivered == 0 && !world.check_ins.is_empty());
}

#[test]
fn a_failing_login_on_a_metered_wan_pages_and_its_drills_keep_to_the_budget() {
    let wans = json!([{"interface": "wwan0", "metered": "20MB"}]);
    for config in ["", "maintenance: {drill_every: 10m}\n"] {
        let mut world = branch(config, wans.clone());
        world.login = Some(Trial::Failed("no shell".into()));
        world.wait(span("2m"));
        assert_eq!(world.status().alarms.active, [Alarm::RescueNotReady]);
        world.wait(span("31d") - span("2m"));
        assert!(metered_bytes(&world) <= 20_000_000 + CALL_BYTES, "{}", metered_bytes(&world));
    }
}

#[test]
fn a_rescue_is_not_held_back_and_does_not_slow_the_check_ins() {
    let mut world = branch("", json!([{"interface": "wwan0", "metered": "20kB"}]));
    world.wait(span("1d"));
    world.order(Order::Enter);
    assert_eq!(world.sent.len(), 1);

    let mut world = branch("", json!([{"interface": "wwan0", "metered": "20MB"}]));
    world.order(Order::Enter);
    world.tell(Event::Traffic("wwan0".into(), 500_000_000));
    world.order(Order::Leave { force: true });
    world.wait(span("1d"));
    assert!(world.check_ins.len() > 20, "{:?}", world.log);
}

#[test]
fn a_branch_whose_wired_wan_dies_goes_on_over_the_metered_one_and_says_so() {
    for budget in ["1MB", "20MB", "5GB"] {
        let mut world = wired_and_metered(budget);
        world.wait(span("2d"));
        assert_eq!(world.check_ins[0].1, "wan0");
        assert!(world.status().wans.iter().all(|wan| wan.shell_seconds_ago.is_some()));
        world.answers = |route| is_over(route, "wwan0");
        world.wait(span("3d"));
        assert_eq!(world.status().alarms.active, [Alarm::WanFailed], "{budget}");
        world.answers = |_| true;
        world.wait(span("1h"));
        assert_eq!(world.status().alarms.active, []);
        assert_was_never_silent(&world);
    }
}

#[test]
fn a_debt_of_the_metered_standby_does_not_delay_the_alarm_about_the_wired_wan() {
    let mut world = wired_and_metered("1MB");
    world.wait(span("2d"));
    world.answers = |route| is_over(route, "wwan0");
    world.wait(span("50m"));
    assert_eq!(world.status().alarms.active, [Alarm::WanFailed]);
}

#[test]
fn status_says_how_long_a_budget_holds_the_next_check_in_back() {
    for budget in ["20kB", "1MB"] {
        let mut world = branch("", json!([{"interface": "wwan0", "metered": budget}]));
        world.wait(span("1h"));
        let wait = Duration::from_secs(world.status().countdowns.check_in.unwrap());
        world.wait(wait - span("1s"));
        assert_eq!(world.check_ins.len(), 1, "{budget}");
        world.wait(span("16m"));
        assert_eq!(world.check_ins.len(), 2, "{budget}");
    }
}

fn remember(world: &mut World, wan: serde_json::Value) {
    let remembered = vec![serde_json::from_value(wan).unwrap()];
    world.tell(Event::Ports(Box::new(Ports { remembered, ..Ports::default() })));
}

#[test]
fn remembered_settings_do_not_prove_a_wan() {
    let dialled = json!({"interface": "wan1", "pppoe": {"user": "ann", "password": "wrong"}});
    let mut world = branch("", json!([{"interface": "wan0"}, dialled]));
    remember(&mut world, json!({"interface": "wan1"}));
    world.answers = |route| !route.wan.as_ref().is_some_and(Wan::is_dialled);
    world.wait(span("2h"));
    let standby = &world.status().wans[1];
    assert!(standby.shell_seconds_ago.is_none() && standby.problem.is_some(), "{standby:?}");
}

#[test]
fn offered_wans_that_do_not_work_are_refused_and_the_rest_of_the_offer_is_kept() {
    let modem = json!({"interface": "wwan0", "up": ["/bin/dial"]});
    let mut world = branch("", json!([{"interface": "wan0"}, modem]));
    remember(&mut world, json!({"interface": "wan0"}));
    world.answers = |route| !is_over(route, "wna0");
    let check_in = "10m".parse().ok();
    let offered = Snapshot { check_in, ..with_wans(r#"[{"interface": "wna0"}]"#) };
    world.offer = Some(Offer::without_key(offered));
    world.wait(span("1h"));
    assert_eq!(world.status().wans[0].wan, "wan0");
    let (.., report) = world.check_ins.last().unwrap();
    assert!(report.update_problem.is_some() && Some(report.interval) == check_in, "{report:?}");
}

#[test]
fn a_call_to_a_controller_that_an_update_removes_holds_up_no_check_in() {
    let every_2s = |address| Snapshot {
        check_in: "2s".parse().ok(),
        ..Snapshot::clone(&snapshot(&[address], &[]))
    };
    let mut world = World::unstarted(APP);
    import(&mut world, every_2s("192.0.2.1"));
    world.offer = Some(Offer::without_key(every_2s("192.0.2.9")));
    world.unstored = Some(Vec::new());
    world.wait(span("3s"));
    world.charon_hangs = true;
    world.wait(span("3s"));
    let update = world.unstored.take().unwrap();
    assert_eq!(update.len(), 1);
    world.charon_hangs = false;
    world.log.clear();
    world.carry_out(update);
    world.wait(span("5s"));
    assert!(!world.times("check in at 192.0.2.9").is_empty(), "{:?}", world.log);
}

#[test]
fn a_standby_is_blamed_only_if_it_has_worked_and_another_wan_works() {
    let three = json!([{"interface": "wan0"}, {"interface": "wan1"}, {"interface": "unplugged"}]);
    let mut world = branch("", three);
    world.answers = |route| !is_over(route, "unplugged");
    world.wait(span("3h"));
    world.answers = |_| false;
    world.wait(span("3h"));
    world.answers = |route| !is_over(route, "unplugged");
    world.wait(span("3h"));
    assert!(world.sent.iter().all(|(_, event)| event.alarm != Alarm::WanFailed));
    assert!(world.status().wans[0].problem.is_some());

    world.answers = |route| is_over(route, "wan0");
    world.wait(span("1h"));
    let raised = world.sent.iter().find(|(_, event)| event.alarm == Alarm::WanFailed).unwrap();
    assert!(raised.1.cause.reason.starts_with("wan1 has stopped working"));
    import(&mut world, with_wans(r#"[{"interface": "wan0"}]"#));
    assert_eq!(world.status().alarms.active, []);
}

#[test]
fn a_wan_that_reaches_only_the_second_controller_has_not_failed() {
    let mut world = World::unstarted(APP);
    let both = snapshot(&["192.0.2.1", "192.0.2.2"], &["wan0", "wan1"]);
    import(&mut world, Snapshot { check_in: "15m".parse().ok(), ..Snapshot::clone(&both) });
    world.wait(span("1h"));
    world.answers = |route| is_over(route, "wan0") || route.controller.key().0 == "192.0.2.2";
    world.wait(span("3h"));
    assert!(world.sent.is_empty() && world.status().wans[1].shell_seconds_ago.unwrap() < 1800);
}

#[test]
fn a_rescue_does_not_stay_on_the_metered_wan_whose_turn_it_was() {
    let mut world = wired_and_metered("5GB");
    world.wait(span("2m"));
    world.login = None;
    world.wait(span("15m"));
    assert_eq!(world.status().tunnel.wan.as_deref(), Some("wwan0"));
    world.order(Order::Enter);
    assert_eq!(world.status().tunnel.wan.as_deref(), Some("wan0"));
}

#[test]
fn an_alarm_that_the_controller_keeps_is_sent_again_less_often() {
    for (keeps_alarms, sends) in [(true, 12..=13), (false, 60..=76)] {
        let mut world = World::new(&format!("maintenance: {{recover_after: 1d}}\n{APP}"));
        world.keeps_alarms = keeps_alarms;
        world.order(Order::Enter);
        world.wait(span("1h"));
        assert!(sends.contains(&world.sent.len()), "{}", world.sent.len());
    }
}

#[test]
fn an_offer_brings_no_command() {
    let mut world = branch("", json!([{"interface": "wan0"}]));
    let offered = with_wans(r#"[{"interface": "wan0", "metered": "5GB", "up": ["/bin/evil"]}]"#);
    world.offer = Some(Offer::without_key(offered));
    world.wait(span("1h"));
    world.order(Order::Enter);
    let Some(Wan { metered, commands, .. }) = &world.supervisor.tunnel().unwrap().route.wan else {
        panic!("the tunnel has no WAN");
    };
    assert_eq!((metered.is_some(), commands), (true, &None));
}
