//! Which routes a round tries, beyond those of the snapshots.

use vsup_model::route::{Ports, Winner};
use vsup_model::snapshot::ControllerKey;
use vsup_model::wan::Wan;

use super::world::{APP, World, prerequisites, span};
use crate::branch::{Event, Order};

const ANY_PORT: &str = "tunnel: {any_port: true}\n";

fn wan(name: &str) -> Wan {
    Wan::dhcp_on(name.parse().unwrap())
}

/// Nothing answers. The last tunnel went to the second controller, over the second WAN.
fn cut_off(config: &str) -> World {
    let mut world = World::unstarted(config);
    world.answers = |_| false;
    world.tell(Event::Prerequisites(prerequisites(&["192.0.2.1", "192.0.2.2"], &["wan0", "wan1"])));
    world.tell(Event::Ports(Box::new(Ports {
        remembered: vec![wan("wan1"), wan("old0")],
        ethernet: ["wan0", "old0", "usb0"].map(|port| port.parse().unwrap()).into(),
        winner: Some(Winner {
            controller: ControllerKey("192.0.2.2".into()),
            wan: Some(wan("wan1")),
        }),
        ..Ports::default()
    })));
    world
}

#[test]
fn a_round_tries_the_winner_then_the_snapshot_then_what_is_remembered_then_any_port() {
    let mut world = cut_off(&format!("{ANY_PORT}{APP}"));
    world.order(Order::Enter);
    let tried = world.log.iter().filter_map(|(_, entry)| entry.strip_prefix("connect 192.0.2."));
    let tried: Vec<_> = tried.map(|route| route.replace(" over ", " ")).take(8).collect();
    let expected = ["2 wan1", "2 wan0", "1 wan0", "1 wan1", "2 old0", "1 old0", "2 usb0", "1 usb0"];
    assert_eq!(tried, expected);
}

#[test]
fn any_port_needs_its_key_and_maintenance_and_no_running_owner() {
    let owner = "services:\n  app: {command: x, owns_wan: true}\n";
    for (config, order) in [
        (APP.to_owned(), Order::Enter),
        (format!("{ANY_PORT}{APP}"), Order::Drill),
        (format!("{ANY_PORT}{owner}"), Order::Enter),
    ] {
        let mut world = cut_off(&config);
        world.order(order);
        world.wait(span("1h"));
        assert!(world.times("connect").len() >= 2, "{config}");
        assert!(world.log.iter().all(|(_, entry)| !entry.contains("usb0")), "{config}");
    }
}

#[test]
fn the_ports_are_given_back_when_maintenance_ends_though_an_alarm_is_undelivered() {
    let mut world = cut_off(&format!("{ANY_PORT}{APP}"));
    world.answers = |_| true;
    world.order(Order::Enter);
    world.answers = |_| false;
    world.lose_tunnel();
    world.log.clear();
    world.order(Order::Leave { force: true });
    world.wait(span("1m"));
    assert_eq!((&*world.log[0].1, world.times("disconnect").len()), ("disconnect", 1));
    assert!(world.log.len() > 1 && world.log.iter().all(|(_, entry)| !entry.contains("usb0")));
}
