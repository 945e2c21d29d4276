use vsup_model::failure::Health;
use vsup_model::status::{ServiceState, TunnelState};

use super::world::{APP, World, prerequisites, snapshot, span};
use crate::branch::{Event, Order};

const FRAIL: &str =
    "maintenance: {restarts: 1, recover_after: 30d}\nservices:\n  app: {command: x}\n";

fn gaps(times: &[f64]) -> Vec<f64> {
    times.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[track_caller]
fn assert_near(seen: &[f64], nominal: &[f64]) {
    let near =
        |(seen, nominal): (&f64, &f64)| (nominal * 0.799..=(nominal * 1.2).min(60.)).contains(seen);
    assert!(seen.len() >= nominal.len() && seen.iter().zip(nominal).all(near), "{seen:?}");
}

fn crash_and_await_restart(world: &mut World) {
    world.crash("app");
    while world.status().services[0].state == ServiceState::Backoff {
        world.wait(world.supervisor.deadline().unwrap().since(world.now));
    }
}

#[test]
fn the_first_restart_is_immediate_and_later_ones_double_until_a_long_run() {
    let mut world = World::new(APP);
    for _ in 0..9 {
        crash_and_await_restart(&mut world);
    }
    assert_near(&gaps(&world.times("start")), &[0., 1., 2., 4., 8., 16., 32., 60., 60.]);
    world.wait(span("60s"));
    world.crash("app");
    assert_eq!(world.status().services[0].state, ServiceState::Running);
}

#[test]
fn an_idle_supervisor_asks_for_no_wakeup() {
    assert_eq!(World::new(APP).supervisor.deadline(), None);
}

#[test]
fn a_round_tries_each_snapshot_controller_and_wan_in_order() {
    let mut world = World::unstarted(FRAIL);
    let mut prerequisites = prerequisites(&["192.0.2.1", "192.0.2.2"], &["a", "b"]);
    prerequisites
        .snapshots
        .insert(0, ("BRANCH-PRESTAGING".parse().unwrap(), snapshot(&["192.0.2.3"], &[])));
    world.answers = |_| false;
    world.tell(Event::Prerequisites(prerequisites));
    world.crash("app");
    let tried = world.log.iter().filter_map(|(_, entry)| entry.strip_prefix("connect 192.0.2."));
    let in_order = ["1 over a", "1 over b", "2 over a", "2 over b", "3 with BRANCH-PRESTAGING"];
    assert_eq!(tried.collect::<Vec<_>>(), in_order);
}

#[test]
fn a_blackout_of_a_week_heals_within_the_longest_backoff() {
    let mut world = World::new(FRAIL);
    world.answers = |_| false;
    world.crash("app");
    world.wait(span("7d"));
    let waits = gaps(&world.times("connect"));
    assert_near(&waits, &[1., 2., 4., 8., 16., 32., 60., 60.]);
    assert!(waits[6..].iter().all(|wait| (47.9..=60.).contains(wait)));
    world.answers = |_| true;
    world.wait(span("60s"));
    assert_eq!(world.status().tunnel.state, TunnelState::Up);
}

#[test]
fn a_tunnel_that_keeps_dying_young_backs_off() {
    let mut world = World::new(FRAIL);
    world.crash("app");
    for _ in 0..600 {
        world.lose_tunnel();
        world.wait(span("1s"));
    }
    assert!(world.times("connect").len() < 20, "{:?}", world.times("connect"));
    assert!(world.times("connect").len() > 10, "it gave up: {:?}", world.times("connect"));
}

#[test]
fn a_growing_network_ends_both_backoffs_five_times_a_minute() {
    let mut world = World::new(&format!("restart: {{delay: 1d, reset_after: 1d}}\n{FRAIL}"));
    world.answers = |_| false;
    world.crash("app");
    world.wait(span("1h"));
    world.log.clear();
    for _ in 0..9 {
        world.crash("app");
        world.tell(Event::NetworkGrew);
    }
    assert_eq!((world.times("start").len(), world.times("connect").len()), (5, 5));
    world.wait(span("60s"));
    assert_eq!(world.times("start")[5..], [3660.]);
}

#[test]
fn a_hold_pauses_retries_and_leaving_whatever_the_network_does() {
    let mut world = World::new(&format!("{APP}  extra: {{command: x, critical: false}}\n"));
    world.order(Order::Enter);
    world.crash("app");
    world.crash("extra");
    world.tell(Event::NetworkGrew);
    world.wait(span("10m"));
    assert_eq!((world.times("start app"), world.times("start extra")), (vec![0.], vec![0., 0.]));

    world.order(Order::Start("app".parse().unwrap()));
    world.wait(span("49m 59s"));
    assert_eq!((world.times("start app"), world.in_maintenance()), (vec![0., 600.], true));
    world.wait(span("1s"));
    assert!(!world.in_maintenance());
}

#[test]
fn a_failing_reachable_probe_enters_and_blocks_leaving() {
    let mut world =
        World::new(&format!("maintenance: {{reachable: {{tcp: '192.0.2.9:80'}}}}\n{APP}"));
    world.tell(Event::Reachable(Health::Good));
    for _ in 0..3 {
        world.tell(Event::Reachable(Health::Miss("refused".into())));
    }
    world.wait(span("14m 59s"));
    assert!(!world.in_maintenance());
    world.wait(span("1d"));
    assert_eq!(world.times("connect"), [900.]);
    assert!(world.supervisor.order(world.clock(), Order::Leave { force: false }).0.is_err());
    world.tell(Event::Reachable(Health::Good));
    world.wait(span("5m"));
    assert!(!world.in_maintenance());
}

#[test]
fn an_open_connection_keeps_the_tunnel_after_recovery_for_twelve_hours_at_most() {
    let mut world = World::new(&FRAIL.replace("30d", "1m"));
    world.connections = vec![1];
    world.crash("app");
    world.wait(span("13h"));
    assert_eq!(
        (world.in_maintenance(), world.times("disconnect")),
        (false, vec![60. + 12. * 3600.])
    );
}

#[test]
fn the_next_connection_has_twelve_hours_of_its_own() {
    let mut world = World::new(&FRAIL.replace("30d", "1m"));
    world.connections = vec![1];
    world.crash("app");
    world.wait(span("11h"));
    world.connections = vec![2];
    world.wait(span("11h"));
    assert_eq!(world.times("disconnect"), [0.; 0]);
    world.wait(span("2h"));
    assert_eq!(world.times("disconnect").len(), 1);
}
