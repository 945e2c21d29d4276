use vsup_model::alarm::AlarmState::{Cleared, Raised};
use vsup_model::alarm::{Alarm, AlarmState, Delivery};
use vsup_model::route::Step;
use vsup_model::snapshot::ControllerKey;
use vsup_model::status::TunnelState;

use super::world::{APP, World, config, prerequisites, span};
use crate::alarm_queue::ConsumerKey;
use crate::branch::alarms::Destination;
use crate::branch::{Consumer, Event, Order, Prerequisites};

fn prerequisites_with_consumer(controllers: &[&str]) -> Prerequisites {
    let mut prerequisites = prerequisites(controllers, &[]);
    prerequisites.consumers = vec![Consumer {
        key: ConsumerKey("noc".into()),
        label: "noc".into(),
        needs_resends: false,
    }];
    prerequisites
}

fn with_consumer(controllers: &[&str]) -> World {
    let mut world = World::unstarted(APP);
    world.tell(Event::Prerequisites(prerequisites_with_consumer(controllers)));
    world
}

/// What was sent to one consumer or controller, less the re-sends.
fn sent_to(world: &World, name: &str) -> Vec<(Alarm, AlarmState)> {
    let wanted = [
        Destination::Consumer(ConsumerKey(name.into())),
        Destination::Controller(ControllerKey(name.into())),
    ];
    let mut events: Vec<_> =
        world.sent.iter().filter(|(to, _)| wanted.contains(to)).map(|(_, event)| event).collect();
    events.dedup_by_key(|event| event.id.clone());
    events.iter().map(|event| (event.alarm, event.state)).collect()
}

#[test]
fn every_controller_that_got_the_raise_gets_the_clear() {
    let mut world = with_consumer(&["192.0.2.1", "192.0.2.2", "192.0.2.3"]);
    world.order(Order::Enter);
    world.answers = |route| route.to_string() != "192.0.2.1";
    world.lose_tunnel();
    world.order(Order::Leave { force: false });
    world.wait(span("1d"));
    assert_eq!(world.status().alarms.undelivered, 1);
    world.answers = |_| true;
    world.wait(span("1m"));
    let both = [(Alarm::Maintenance, Raised), (Alarm::Maintenance, Cleared)];
    assert_eq!(
        [sent_to(&world, "192.0.2.1"), sent_to(&world, "192.0.2.2"), sent_to(&world, "noc")],
        [both; 3]
    );
    assert_eq!(
        (sent_to(&world, "192.0.2.3"), world.status().tunnel.state),
        (vec![], TunnelState::Off)
    );
}

#[test]
fn a_lost_tunnel_clears_nothing_and_a_minute_without_one_is_an_alarm() {
    let mut world = with_consumer(&["192.0.2.1"]);
    world.order(Order::Enter);
    world.answers = |_| false;
    world.lose_tunnel();
    world.wait(span("59s"));
    assert_eq!(world.status().alarms.active, [Alarm::Maintenance]);
    world.wait(span("1s"));
    world.answers = |_| true;
    world.wait(span("1m"));
    let told = [
        (Alarm::Maintenance, Raised),
        (Alarm::RescueFailed, Raised),
        (Alarm::RescueFailed, Cleared),
    ];
    assert_eq!(sent_to(&world, "noc"), told);
}

#[test]
fn an_active_alarm_is_resent_about_once_a_minute() {
    let mut world = World::new(APP);
    world.order(Order::Enter);
    world.wait(span("10m"));
    assert!((11..=13).contains(&world.sent.len()), "{}", world.sent.len());
    assert_eq!((sent_to(&world, "192.0.2.1").len(), world.times("connect").len()), (1, 1));
}

#[test]
fn a_tunnel_that_brings_nothing_in_over_three_resends_is_rebuilt_on_the_next_route() {
    let mut world = with_consumer(&["192.0.2.1", "192.0.2.2"]);
    world.delivery = Delivery::Failed("no answer".into());
    world.order(Order::Enter);
    world.wait(span("4m"));
    let rebuilt = world.times("connect 192.0.2.2");
    assert!(matches!(rebuilt[..], [144.0..=180.0]), "{rebuilt:?}");
}

#[test]
fn a_full_queue_or_a_refused_event_collapses_to_the_latest_state() {
    for (delivery, most) in
        [(Delivery::Failed("down".into()), 64), (Delivery::Refused("400".into()), 1)]
    {
        let mut world = with_consumer(&["192.0.2.1"]);
        world.delivery = delivery;
        for _ in 0..100 {
            world.order(Order::Enter);
            world.order(Order::Leave { force: false });
        }
        world.wait(span("1m"));
        assert!(world.status().alarms.queues.iter().any(|queue| queue.consumer == "noc"));
        assert!(
            world
                .status()
                .alarms
                .queues
                .iter()
                .all(|queue| (1..=most).contains(&queue.undelivered))
        );
        world.delivery = Delivery::Accepted;
        world.wait(span("2m"));
        assert_eq!(sent_to(&world, "noc").last(), Some(&(Alarm::Maintenance, Cleared)));
        assert_eq!(world.status().alarms.undelivered, 0);
    }
}

#[test]
fn scheduled_drills_raise_and_clear_not_ready_and_never_the_maintenance_alarm() {
    let mut world = World::new(&format!("maintenance: {{drill_every: 1d}}\n{APP}"));
    world.answers = |_| false;
    world.wait(span("1d"));
    assert_eq!(world.status().alarms.active, [Alarm::RescueNotReady]);
    world.answers = |_| true;
    world.wait(span("1d"));
    let status = world.status();
    assert_eq!((status.alarms.active, status.tunnel.state), (vec![], TunnelState::Off));
    assert_eq!((world.times("connect"), world.times("stop")), (vec![86400., 172800.], vec![]));
    assert!(world.sent.iter().all(|(_, event)| event.alarm == Alarm::RescueNotReady));
}

#[test]
fn a_one_way_tunnel_is_rebuilt_on_time_with_nothing_else_to_wake_for() {
    let mut world = World::new(APP);
    world.delivery_hangs = true;
    world.order(Order::Enter);
    world.wait(span("3m"));
    assert_eq!(world.times("connect").len(), 2);
}

#[test]
fn no_event_overtakes_a_drill() {
    let mut world = World::new(APP);
    world.delivery_hangs = true;
    world.order(Order::Drill);
    world.order(Order::Enter);
    assert_eq!(sent_to(&world, "192.0.2.1"), [(Alarm::RescueNotReady, Cleared)]);
    let (to, drill) = world.sent[0].clone();
    world.tell(Event::Delivered { to, id: drill.id, outcome: Delivery::Accepted });
    assert_eq!(sent_to(&world, "192.0.2.1")[1..], [(Alarm::Maintenance, Raised)]);
}

#[test]
fn a_controller_that_was_unlisted_while_connected_has_no_queue_once_its_tunnel_ends() {
    let mut world = World::new(APP);
    world.order(Order::Enter);
    world.tell(Event::Prerequisites(prerequisites(&["192.0.2.2"], &[])));
    world.lose_tunnel();
    world.order(Order::Leave { force: false });
    world.wait(span("1m"));
    assert_eq!(world.status().alarms.undelivered, 0);
}

#[test]
fn a_consumer_still_gets_its_clear_after_a_spell_with_no_config() {
    let mut world = with_consumer(&["192.0.2.1"]);
    world.order(Order::Enter);
    world.tell(Event::Unconfigured("it is empty".into()));
    world.tell(Event::Prerequisites(prerequisites(&["192.0.2.1"], &[])));
    world.order(Order::Leave { force: true });
    world.tell(Event::Configured(Box::new(config(APP))));
    world.tell(Event::Prerequisites(prerequisites_with_consumer(&["192.0.2.1"])));
    assert_eq!(
        sent_to(&world, "noc"),
        [(Alarm::Maintenance, Raised), (Alarm::Maintenance, Cleared)]
    );
}

#[test]
fn a_branch_that_learns_its_name_skips_no_seq() {
    let mut world = World::unstarted(APP);
    let lacking = |step: Step| Prerequisites {
        missing: Some(step.failed(step)),
        ..prerequisites_with_consumer(&["192.0.2.1"])
    };
    world.tell(Event::Prerequisites(Prerequisites {
        snapshots: Vec::new(),
        ..lacking(Step::Snapshot)
    }));
    world.tell(Event::Prerequisites(lacking(Step::Charon)));
    let sent: Vec<_> = world.sent.iter().map(|(_, event)| (event.seq, event.state)).collect();
    assert_eq!(sent, [(1, Raised), (2, Cleared), (3, Raised)]);
}

/// A branch that has crashed into maintenance, while the intakes of `dead` are down. A controller
/// at 192.0.2.9 takes no alarms at all.
fn crashed_beside_dead_intakes(controllers: &[&str], dead: &[&'static str]) -> World {
    let mut world = World::unstarted(APP);
    let mut stored = prerequisites(controllers, &["wan0", "wan1"]);
    for controller in &mut std::sync::Arc::make_mut(&mut stored.snapshots[0].1).controllers {
        if controller.address.to_string() == "192.0.2.9" {
            controller.alarm_url = None;
        }
    }
    world.tell(Event::Prerequisites(stored));
    world.dead_intakes = dead.into();
    while !world.in_maintenance() {
        world.wait(span("1m"));
        world.crash("app");
    }
    world.slow.push("app");
    world.crash("app");
    world
}

#[test]
fn a_tunnel_whose_intake_is_down_gives_way_to_another_controller_unless_someone_is_logged_in() {
    let mut world = crashed_beside_dead_intakes(&["192.0.2.1", "192.0.2.2"], &["192.0.2.1"]);
    world.connections = vec![1];
    world.wait(span("10m"));
    assert_eq!(world.times("connect").len(), 1);
    world.connections.clear();
    world.wait(span("2s"));
    assert_eq!(sent_to(&world, "192.0.2.2"), [(Alarm::Maintenance, Raised)]);
    assert_eq!(world.times("connect").len(), 2);
}

#[test]
fn with_every_intake_down_the_tunnel_moves_ever_less_often_and_with_one_controller_never() {
    let both = ["192.0.2.1", "192.0.2.2"];
    let stays = [&both[..], &both[..1]].map(|controllers| {
        let mut world = crashed_beside_dead_intakes(controllers, &both);
        world.wait(span("50m"));
        let times = world.times("connect");
        times.windows(2).map(|pair| (pair[1] - pair[0]).round() as u32).collect::<Vec<_>>()
    });
    assert_eq!(stays, [vec![30, 60, 120, 240, 480, 960, 960], vec![]]);
}

#[test]
fn the_last_sound_intake_is_found_past_dead_ones_and_a_controller_that_has_none() {
    let all = ["192.0.2.1", "192.0.2.9", "192.0.2.2", "192.0.2.3"];
    let mut world = crashed_beside_dead_intakes(&all, &["192.0.2.1", "192.0.2.2"]);
    world.wait(span("91s"));
    assert_eq!(sent_to(&world, "192.0.2.3"), [(Alarm::Maintenance, Raised)]);
    assert_eq!(world.times("connect").len(), 3);
}

#[test]
fn a_tunnel_that_no_snapshot_has_any_more_stays_with_its_dead_intake() {
    let mut world = crashed_beside_dead_intakes(&["192.0.2.1"], &["192.0.2.1"]);
    world.tell(Event::Prerequisites(prerequisites(&["192.0.2.2", "192.0.2.3"], &[])));
    world.wait(span("10m"));
    assert_eq!(world.times("connect").len(), 1);
}
