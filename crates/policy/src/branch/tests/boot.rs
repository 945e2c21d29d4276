use super::world::{World, prerequisites, span};
use crate::branch::{Boot, Event, Order};

const OWNER: &str = "maintenance: {unready_for: 10s}
services:
  dataplane: {command: x, owns_wan: true}
";

fn booting() -> World {
    let mut world = World::unstarted(OWNER);
    world.tell(Event::Boot(Boot::Waiting));
    world.tell(Event::Prerequisites(prerequisites(&["192.0.2.1"], &[])));
    world
}

#[test]
fn a_slow_boot_delays_the_services_and_is_no_failure() {
    let mut world = booting();
    world.wait(span("2m"));
    world.tell(Event::Boot(Boot::Finished));
    assert_eq!((world.times("start"), world.in_maintenance()), (vec![120.], false));
}

#[test]
fn a_stalled_boot_keeps_the_tunnel_since_the_owner_of_the_wan_cannot_start() {
    let mut world = booting();
    world.tell(Event::Boot(Boot::Stalled("emergency".into())));
    world.wait(span("1h"));
    let log: Vec<_> = world.log.iter().map(|(_, entry)| entry.as_str()).collect();
    assert_eq!(log, ["connect 192.0.2.1"]);
    assert_eq!(world.status().reason.as_deref(), Some("emergency"));
}

#[test]
fn a_service_started_by_hand_is_restarted_but_does_not_end_the_maintenance() {
    let mut world = booting();
    world.tell(Event::Boot(Boot::Stalled("emergency".into())));
    world.order(Order::Start("dataplane".parse().unwrap()));
    world.crash("dataplane");
    world.wait(span("1h"));
    assert_eq!((world.times("start").len(), world.in_maintenance()), (2, true));
    world.tell(Event::Boot(Boot::Finished));
    world.wait(span("6m"));
    assert!(!world.in_maintenance());
}
