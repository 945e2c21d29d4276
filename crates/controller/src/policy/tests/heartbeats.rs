//! Silence by the heartbeat, on a fake clock.

use std::ops::Range;

use vsup_host::store::locked;
use vsup_model::heartbeat::Beat;
use vsup_model::route::Step;

use super::simulation::Simulation;
use crate::policy::presence::Presence;
use crate::policy::signs::Sign;
use crate::store::fleet;
use crate::store::tests::{check_in_with_heartbeat, page};

const NONE: [&str; 0] = [];

/// B0 and so on, which have checked in once, and beat every minute.
struct Fleet(Simulation);

impl Fleet {
    fn of(count: u64) -> Self {
        let mut controller = Simulation::new("check_in: 4h\nheartbeat: 1m");
        let names = Vec::from_iter((0..count).map(|number| format!("B{number}")));
        controller.enrol(&names);
        names.iter().for_each(|name| controller.hear(name, check_in_with_heartbeat()));
        Self(controller)
    }

    fn beat(&self, number: u64, every: &str) {
        let beat = Beat {
            every: every.parse().unwrap(),
            is_healthy: true,
            wants_check_in: false,
            failing_step: None,
            offer: Default::default(),
            cookie: Default::default(),
        };
        locked(&self.0.pulses).beat(self.0.id(&format!("B{number}")), self.0.now.at, &beat);
    }

    /// Lets `seconds` pass, while each of `beating` beats at the start of each minute.
    fn pass(&mut self, seconds: u64, beating: Range<u64>) -> Vec<String> {
        for _ in 0..seconds / 5 {
            if self.0.now.at.0.is_multiple_of(60_000) {
                beating.clone().for_each(|number| self.beat(number, "1m"));
            }
            self.0.skip(5);
            self.0.review();
        }
        self.0.deliveries().iter().map(page).collect()
    }
}

#[test]
fn a_branch_is_silent_after_three_missed_beats_until_the_next() {
    let mut fleet = Fleet::of(3);
    let head = |fleet: &Fleet| fleet.0.database.read(fleet::head).unwrap();
    let before = head(&fleet);
    assert_eq!(fleet.pass(600, 0..3), NONE);
    assert_eq!(fleet.pass(120, 1..3), NONE);
    assert_eq!(head(&fleet), before);
    assert_eq!(fleet.pass(60, 1..3), ["+branch-silent B0"]);
    assert_eq!(fleet.pass(5, 0..3), ["-branch-silent B0"]);
}

#[test]
fn a_branch_that_dies_while_the_controller_is_down_is_found_and_no_other() {
    let mut fleet = Fleet::of(3);
    fleet.pass(120, 0..3);
    fleet.0.skip(3600);
    fleet.0.presence = Presence::new(fleet.0.now.at, &fleet.0.config);
    fleet.0.pulses = Default::default();
    assert_eq!(fleet.pass(180, 1..3), NONE);
    assert_eq!(fleet.pass(20, 1..3), ["+branch-silent B0"]);
}

#[test]
fn a_beat_that_promises_a_longer_wait_gets_it() {
    let mut fleet = Fleet::of(1);
    fleet.beat(0, "10m");
    assert_eq!(fleet.pass(1800, 0..0), NONE);
    assert_eq!(fleet.pass(10, 0..0), ["+branch-silent B0"]);
}

#[test]
fn many_that_stop_beating_at_once_are_one_alarm() {
    let mut fleet = Fleet::of(9);
    fleet.pass(120, 0..9);
    assert_eq!(fleet.pass(300, 6..9), ["+branch-silent many branches of main@example.net"]);
    assert_eq!(fleet.pass(60, 0..9), ["-branch-silent many branches of main@example.net"]);
}

#[test]
fn a_branch_that_beats_but_gets_no_tunnel_is_not_rescuable_until_it_checks_in() {
    let mut fleet = Fleet::of(1);
    let rescuable = |fleet: &Fleet| {
        fleet.0.ledger("B0").record.is_rescuable(fleet.0.now.wall, fleet.0.config.check_in)
    };
    fleet.0.hear("B0", Sign::CannotCall { step: Step::Ike });
    assert_eq!(fleet.pass(60, 0..1), ["+branch-rescue-not-ready B0"]);
    assert_eq!(rescuable(&fleet), Some(false));
    fleet.0.hear("B0", check_in_with_heartbeat());
    assert_eq!(fleet.pass(60, 0..1), ["-branch-rescue-not-ready B0"]);
    assert_eq!(rescuable(&fleet), Some(true));
}
