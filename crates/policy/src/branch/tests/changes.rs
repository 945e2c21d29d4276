use vsup_model::alarm::{Alarm, AlarmState, Cause, Delivery};
use vsup_model::change::Plan;
use vsup_model::failure::Health;
use vsup_model::route::Carrier;
use vsup_model::unit::{UnitReport, UnitState};

use super::world::*;
use crate::branch::{AttemptId, ChangeOrder, Event, Order, ServiceEvent, TunnelEvent};

const PROBED: &str = "maintenance: {reachable: {tcp: '192.0.2.9:53'}}\nservices:\n  app: {command: x, health: {exec: x}}\n";

fn begin(world: &mut World, auto: bool) {
    let plan = Plan { paths: vec!["/etc/app".into()], within: span("10m"), undo: None, auto };
    world.order(Order::Change(ChangeOrder::Begin(plan)));
}

/// Makes the change, and says when it was confirmed and undone, and why.
fn outcome(mut world: World, make: impl FnOnce(&mut World)) -> (Vec<f64>, Vec<f64>, String) {
    begin(&mut world, true);
    world.files = Some(1);
    make(&mut world);
    world.wait(span("1h"));
    (world.times("confirm"), world.times("undo"), world.status().change.unwrap().reason.unwrap())
}

#[test]
fn a_good_change_is_confirmed_once_its_files_are_quiet_and_all_has_stayed_well() {
    let (confirmed, ..) = outcome(World::new(APP), |_| {});
    assert_eq!(confirmed, [168.75]);
    let (confirmed, ..) = outcome(World::new(APP), |world| {
        world.wait(span("100s"));
        world.crash("app");
    });
    assert_eq!(confirmed, [250.]);
}

#[test]
fn a_change_that_touches_no_saved_file_is_judged_at_its_deadline() {
    assert_eq!(outcome(World::new(APP), |world| world.files = None).0, [600.]);
}

#[test]
fn silence_undoes_a_change_whether_or_not_a_drill_passed_before() {
    for passed_before in [true, false] {
        let mut world = World::new(APP);
        if !passed_before {
            world.answers = |_| false;
        }
        let (confirmed, undone, why) = outcome(world, |world| world.answers = |_| false);
        assert_eq!((confirmed.len(), undone.len()), (0, 1));
        assert!(why.contains("no answer from the controller"), "{why}");
    }
}

#[test]
fn only_a_pass_of_reachable_after_the_silence_excuses_it() {
    for passes_later in [true, false] {
        let mut world = World::new(PROBED);
        world.tell(Event::Reachable(Health::Good));
        let (confirmed, undone, why) = outcome(world, |world| {
            world.answers = |_| false;
            world.tell(Event::Reachable(Health::Good));
            world.wait(span("5m"));
            if passes_later {
                world.tell(Event::Reachable(Health::Good));
            }
        });
        let expected = if passes_later { (vec![300.], vec![]) } else { (vec![], vec![720.]) };
        assert_eq!((confirmed, undone), expected, "{why}");
    }
}

#[test]
fn in_maintenance_only_an_answer_through_the_tunnel_confirms() {
    for answers in [true, false] {
        let mut world = World::new(APP);
        world.order(Order::Enter);
        let (confirmed, undone, why) = outcome(world, |world| {
            world.wait(span("5m"));
            assert!(world.sent.iter().any(|(_, event)| event.drill));
            if answers {
                world.tell(Event::Tunnel(AttemptId::default(), TunnelEvent::Heard));
            }
        });
        let expected = if answers { (vec![300.], vec![]) } else { (vec![], vec![720.]) };
        assert_eq!((confirmed, undone), expected, "{why}");
    }
}

#[test]
fn a_tunnel_that_is_still_being_tried_confirms_nothing() {
    let mut world = World::new(APP);
    world.charon_hangs = true;
    world.order(Order::Enter);
    let (confirmed, undone, why) = outcome(world, |_| {});
    assert_eq!((confirmed.len(), undone.len()), (0, 1), "{why}");
}

#[test]
fn a_unit_that_is_skipped_only_after_the_change_undoes_it() {
    let report = |state| {
        let report = UnitReport { state, pid: None, invocation: None };
        Event::Service("app".parse().unwrap(), ServiceEvent::Unit(report))
    };
    let active = UnitState::Active { age: span("1s"), has_exited: false };
    for (before, confirmations) in [(UnitState::Skipped, 1), (active, 0)] {
        let mut world = World::new("services: {app: {unit: app}}");
        world.tell(report(before));
        let (confirmed, _, why) = outcome(world, |world| world.tell(report(UnitState::Skipped)));
        assert_eq!(confirmed.len(), confirmations, "{why}");
    }
}

#[test]
fn leaving_in_normal_mode_ends_a_hold() {
    let mut world = World::new(APP);
    world.order(Order::Hold(span("2h")));
    world.order(Order::Leave { force: false });
    world.crash("app");
    assert_eq!((world.status().countdowns.hold, world.times("start app").len()), (None, 2));
}

#[test]
fn what_worked_before_must_work_again() {
    let miss = |world: &mut World| world.tell(Event::Reachable(Health::Miss("refused".into())));
    type Make<'a> = &'a dyn Fn(&mut World);
    let cases: [(&str, Make); 7] = [
        ("bring wan0 up", &|world| world.tell(Event::RaisedLinks(vec!["wan0".into()]))),
        ("/etc/app was empty", &guard_restores),
        ("no answer in 10 s", &|world| {
            world.delivery = Delivery::Failed("no answer in 10 s".into())
        }),
        ("app misses health checks", &|world| {
            let miss = ServiceEvent::Probed(Health::Miss("refused".into()));
            world.tell(Event::Service("app".parse().unwrap(), miss));
        }),
        ("`reachable` does not pass", &miss),
        ("routes and firewall", &|world| world.tell(Event::Carrier(Carrier::UdpBeside))),
        ("app is not ready", &|world| world.order(Order::Stop("app".parse().unwrap()))),
    ];
    for (cause, make) in cases {
        let mut world = World::new(PROBED);
        world.tell(Event::Reachable(Health::Good));
        let (confirmed, undone, why) = outcome(world, make);
        assert_eq!((confirmed, undone), (vec![], vec![600.]), "{cause}");
        assert!(why.ends_with(cause), "{why}");
    }
}

#[test]
fn what_was_broken_before_is_excused() {
    let mut world = World::new(PROBED);
    for _ in 0..3 {
        world.tell(Event::Reachable(Health::Miss("refused".into())));
    }
    world.order(Order::Stop("app".parse().unwrap()));
    assert_eq!(outcome(world, |_| {}).0.len(), 1);
}

#[test]
fn only_a_maintenance_that_begins_after_the_change_undoes_it() {
    let mut world = World::new(APP);
    begin(&mut world, false);
    world.order(Order::Enter);
    assert_eq!((world.times("undo"), world.times("connect")), (vec![0.], vec![0.]));
    begin(&mut world, false);
    world.wait(span("11m"));
    assert_eq!(world.times("undo"), [0., 600.]);
}

fn guard_restores(world: &mut World) {
    world.tell(Event::GuardRestored(Cause::because("/etc/app was empty")));
}

#[test]
fn a_rollback_is_told_once_and_cleared_after_a_day() {
    let mut world = World::new(APP);
    for _ in 0..3 {
        guard_restores(&mut world);
    }
    world.wait(span("25h"));
    let sent: Vec<_> =
        world.sent.iter().map(|(_, event)| (event.alarm, event.state, event.time.0)).collect();
    let day = 24 * 3_600_000;
    assert_eq!(
        sent,
        [(Alarm::RolledBack, AlarmState::Raised, 0), (Alarm::RolledBack, AlarmState::Cleared, day)]
    );
}
