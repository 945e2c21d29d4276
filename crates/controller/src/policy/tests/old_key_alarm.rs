//! The alarm about withdrawn keys, on a fake clock.

use vsup_model::alarm::AlarmState;
use vsup_model::alarm::AlarmState::{Cleared, Raised};

use super::simulation::Simulation;
use crate::store::arrivals::Content;
use crate::store::tests::check_in;

const FIRST_ID: &str = "a@example.net";

/// A controller that has enrolled the branch A.
struct Controller(Simulation);

impl Controller {
    fn new() -> Self {
        let mut controller = Simulation::new("");
        controller.enrol(&["A"]);
        Self(controller)
    }

    fn rotate(&mut self) {
        self.0.change(|config, all| {
            let next = all.rotate(config, "A")?.next.clone().unwrap();
            Ok(all.finish_rotation("A", &next.identity))
        });
    }

    fn call(&mut self, identity: &str) {
        self.0.arrive(Content::OldKeyCalled { branch: self.0.id("A"), identity: identity.into() });
    }

    /// Lets `seconds` pass, and returns the states of the events that the consumer has got.
    fn pass(&mut self, seconds: u64) -> Vec<AlarmState> {
        for _ in 0..seconds {
            self.0.skip(1);
            self.0.review();
        }
        self.0.deliveries().iter().map(|event| event.state).collect()
    }
}

#[test]
fn the_last_handshake_of_a_rotation_raises_nothing_and_a_later_call_does() {
    let mut controller = Controller::new();
    controller.rotate();
    controller.call(FIRST_ID);
    assert_eq!(controller.pass(11), []);
    controller.call(FIRST_ID);
    assert_eq!(controller.pass(1), [Raised]);
}

#[test]
fn a_revoked_keys_alarm_and_record_end_with_its_calls_and_return_with_them() {
    let mut controller = Controller::new();
    controller.0.change(|_, all| all.revoke("A"));
    controller.call("stranger@example.net");
    assert_eq!(controller.pass(1), []);
    for _ in 0..2 {
        controller.call(FIRST_ID);
        assert_eq!(controller.pass(500), [Raised]);
        controller.call(FIRST_ID);
        assert_eq!(controller.pass(500), []);
        assert_eq!(controller.pass(101), [Cleared]);
        assert_eq!(controller.0.ledger("A").record.old_key_calls, None);
    }
}

#[test]
fn the_branchs_own_tunnels_end_the_alarm_only_once_if_a_second_box_has_the_old_key() {
    let mut controller = Controller::new();
    controller.rotate();
    let mut events = controller.pass(60);
    for _ in 0..10 {
        controller.call(FIRST_ID);
        events.extend(controller.pass(60));
        controller.0.hear("A", check_in(None));
        events.extend(controller.pass(60));
    }
    assert_eq!(events, [Raised, Cleared, Raised]);
    assert_eq!(controller.pass(600), [Cleared]);
}

#[test]
fn only_a_branchs_latest_withdrawn_keys_are_remembered() {
    for (rotations, events) in [(4, vec![Raised]), (5, vec![])] {
        let mut controller = Controller::new();
        for _ in 0..rotations {
            controller.rotate();
        }
        controller.pass(11);
        controller.call(FIRST_ID);
        assert_eq!(controller.pass(1), events);
    }
}

#[test]
fn a_revoked_key_is_remembered_however_many_are_revoked_after_it() {
    let mut controller = Controller::new();
    controller.0.change(|_, all| all.revoke("A"));
    let others = Vec::from_iter((0..600).map(|number| format!("B{number}")));
    controller.0.enrol(&others);
    controller.0.change(|_, all| others.iter().try_for_each(|name| all.revoke(name).map(drop)));
    controller.call(FIRST_ID);
    assert_eq!(controller.pass(1), [Raised]);
}
