use std::sync::Arc;

use super::world::*;
use crate::branch::policy::{Event, Order};

#[test]
fn a_check_in_that_waits_for_a_dead_controller_delays_no_rescue() {
    let (mut world, mut stored) =
        (World::unstarted(APP), prerequisites(&["192.0.2.1", "192.0.2.2"], &[]));
    Arc::make_mut(&mut stored.snapshots[0].1).check_in = "15m".parse().ok();
    world.charon_hangs = true;
    world.tell(Event::Prerequisites(stored));
    (0..60).for_each(|_| {
        if world.times("connect").is_empty() {
            world.wait(span("1s"))
        }
    });
    assert_eq!(world.times("connect").len(), 1);
    world.charon_hangs = false;
    world.order(Order::Enter);
    assert_eq!(world.sent.len(), 1);
}

#[test]
fn an_event_that_waits_at_a_dead_intake_keeps_no_check_in_from_the_others() {
    let (mut world, mut stored) =
        (World::unstarted(APP), prerequisites(&["192.0.2.1", "192.0.2.2", "192.0.2.3"], &[]));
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
