use vsup_model::failure::Health;
use vsup_model::route::Step;

use super::world::{APP, World, config, prerequisites, span};
use crate::branch::{Event, Order, Prerequisites};

const OWNER: &str = "maintenance: {restarts: 1}
services:
  dataplane: {command: x, owns_wan: true}
";

fn crashed(config: &str, prepare: impl FnOnce(&mut World)) -> World {
    let mut world = World::new(config);
    prepare(&mut world);
    world.log.clear();
    world.crash("dataplane");
    world
}

#[test]
fn the_tunnel_gets_its_turn_and_is_closed_before_the_owner_starts() {
    let mut world = crashed(OWNER, |_| {});
    world.wait(span("10m 30s"));
    let log: Vec<_> =
        world.log.iter().map(|(at, entry)| format!("{} {entry}", at.0 / 1000)).collect();
    assert_eq!(
        log,
        ["0 stop dataplane", "0 connect 192.0.2.1", "600 disconnect", "600 start dataplane"]
    );
}

#[test]
fn a_tunnel_that_does_not_come_up_gives_way_after_two_minutes() {
    let mut world = crashed(OWNER, |world| world.answers = |_| false);
    world.wait(span("1m"));
    world.tell(Event::NetworkGrew);
    world.wait(span("1m"));
    assert_eq!(world.times("start"), [120.]);
}

#[test]
fn with_no_snapshot_the_owner_is_retried_without_turns() {
    let missing = Some(Step::Snapshot.failed("none"));
    let world = crashed(OWNER, |world| {
        world.tell(Event::Prerequisites(Prerequisites { missing, ..Default::default() }))
    });
    assert_eq!(world.times("start"), [0.]);
}

#[test]
fn an_open_connection_holds_the_owner_back_but_an_explicit_start_does_not_wait() {
    let mut world = crashed(OWNER, |world| world.connections = vec![1]);
    world.wait(span("1h"));
    assert_eq!(world.times("start"), [0.; 0]);
    world.order(Order::Start("dataplane".parse().unwrap()));
    assert_eq!((world.times("disconnect"), world.times("start")), (vec![3600.], vec![3600.]));
}

#[test]
fn a_ready_owner_is_stopped_only_while_reachable_is_failing() {
    let config = OWNER.replace("restarts: 1", "reachable: {tcp: '192.0.2.9:80', failures: 1}");
    let mut world = World::new(&config);
    world.answers = |route| route.wan.is_some();
    world.tell(Event::Reachable(Health::Good));
    world.order(Order::Enter);
    world.order(Order::Release);
    world.wait(span("4m"));
    assert_eq!(world.times("stop"), [0.; 0]);
    world.tell(Event::Reachable(Health::Miss("refused".into())));
    world.wait(span("30m"));
    // The owner runs for `wan_turn`, and then the tunnel gets two minutes.
    assert_eq!(
        (world.times("stop"), world.times("start")),
        (vec![600., 1320., 2040.], vec![0., 720., 1440.])
    );
}

#[test]
fn the_clear_goes_out_beside_the_owner_without_stopping_it() {
    let mut world = crashed(OWNER, |_| {});
    world.wait(span("1h"));
    assert_eq!((world.times("stop").len(), world.status().alarms.undelivered), (1, 0));
    assert_eq!(world.sent.last().unwrap().1.text, "Branch BRANCH1 has left maintenance mode");
}

#[test]
fn a_round_that_is_longer_than_a_turn_goes_on_in_the_next() {
    let controllers = ["1", "2", "3", "4", "5", "6", "7"].map(|host| format!("192.0.2.{host}"));
    let mut world = crashed(OWNER, |world| {
        world.tell(Event::Prerequisites(prerequisites(
            &controllers.each_ref().map(String::as_str),
            &[],
        )));
        world.charon_hangs = true;
        world.slow = vec!["dataplane"];
    });
    world.wait(span("4m"));
    // Six attempts fill the first turn, and then the owner misses its start_timeout.
    assert_eq!(world.times("connect 192.0.2.7"), [210.]);
}

#[test]
fn a_live_tunnel_keeps_its_turn_when_charon_is_uninstalled() {
    let mut world = crashed(OWNER, |_| {});
    let missing = Some(Step::Charon.failed("none"));
    world.tell(Event::Prerequisites(Prerequisites {
        missing,
        ..prerequisites(&["192.0.2.1"], &[])
    }));
    world.wait(span("11m"));
    assert_eq!((world.times("disconnect"), world.times("start")), (vec![600.], vec![600.]));
}

#[test]
fn the_wans_are_given_up_when_a_reload_makes_a_running_service_their_owner() {
    let mut world = World::new(APP);
    world.order(Order::Hold(span("1h")));
    world.order(Order::Drill);
    world.wait(span("1m"));
    world.tell(Event::Configured(Box::new(config(&APP.replace("x}", "x, owns_wan: true}")))));
    assert_eq!(world.times("disconnect"), [60.]);
}

#[test]
fn a_clear_does_not_wait_for_the_rest_of_an_interrupted_round() {
    let mut world = World::unstarted(OWNER);
    world.tell(Event::Prerequisites(prerequisites(&["192.0.2.1", "192.0.2.2"], &[])));
    world.order(Order::Enter);
    world.wait(span("2m"));
    world.charon_hangs = true;
    world.lose_tunnel();
    world.order(Order::Restart("dataplane".parse().unwrap()));
    world.log.clear();
    world.order(Order::Leave { force: false });
    assert_eq!(world.times("connect 192.0.2.1"), [120.]);
}

#[test]
fn a_close_that_hangs_holds_the_owner_back_for_twenty_seconds_only() {
    let mut world = crashed(OWNER, |world| world.close_hangs = true);
    world.wait(span("11m"));
    assert_eq!((world.times("disconnect"), world.times("start")), (vec![600.], vec![620.]));
}
