//! The alarm about withdrawn keys, on a fake clock.

use std::path::Path;
use std::time::Duration;

use vsup_host::sys::clock;
use vsup_model::alarm::AlarmState;
use vsup_model::alarm::AlarmState::{Cleared, Raised};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::context::Context;

use crate::config::ControllerConfig;
use crate::enrolment::{Applicant, Enrolment};
use crate::policy::alarm_table::AlarmTable;
use crate::policy::branch_table::BranchTable;
use crate::policy::old_key_alarm;

const QUIET: Duration = Duration::from_secs(600);
const FIRST_ID: &str = "a@example.net";

struct Controller {
    config: ControllerConfig,
    enrolment: Enrolment,
    table: AlarmTable,
    now: WallTime,
}

impl Controller {
    /// A controller that has enrolled the branch A.
    fn new() -> Self {
        let text = "id: main@example.net\naddress: 192.0.2.1\n\
                    management: {address: 10.255.0.1, pool: 10.255.64.0/18}\n";
        let mut controller = Self {
            config: ControllerConfig::parse(Path::new("controller.yaml"), text).unwrap(),
            enrolment: Enrolment::default(),
            table: AlarmTable::default(),
            now: clock::wall(),
        };
        controller.enrol("A");
        controller
    }

    fn enrol(&mut self, name: &str) {
        let applicant = Applicant::new(name.parse().unwrap(), name.parse().ok());
        let mut free = self.enrolment.free(&self.config);
        self.enrolment.enrol(&self.config, &mut free, applicant).unwrap();
    }

    fn rotate(&mut self) {
        let next = self.enrolment.rotate(&self.config, "A").unwrap().next.clone().unwrap();
        self.enrolment.finish_rotation("A", &next.id);
        self.now = self.now.max(clock::wall());
    }

    fn branches(&self) -> BranchTable {
        let mut branches = BranchTable::default();
        branches.replace(self.enrolment.clone());
        branches
    }

    fn call(&mut self, id: &str) {
        let branches = self.branches();
        old_key_alarm::note_call(self.now, &mut self.table, &branches, id);
    }

    fn get_in(&mut self) {
        self.table.record_mut("A").last_seen = Some(self.now);
    }

    /// Lets `seconds` pass, and returns the states of the events that were published.
    fn pass(&mut self, seconds: u64) -> Vec<AlarmState> {
        let branches = self.branches();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..seconds {
            self.now = self.now + Duration::from_secs(1);
            let mut cx = Context::new(Now { at: Moment(0), wall: self.now }, &mut rng);
            old_key_alarm::review_all(&mut cx, &mut self.table, &branches, Duration::MAX, QUIET);
        }
        self.table.take_published().0.iter().map(|event| event.state).collect()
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
    controller.enrolment.revoke("A").unwrap();
    controller.call("stranger@example.net");
    assert_eq!(controller.pass(1), []);
    for _ in 0..2 {
        controller.call(FIRST_ID);
        assert_eq!(controller.pass(500), [Raised]);
        controller.call(FIRST_ID);
        assert_eq!(controller.pass(500), []);
        assert_eq!(controller.pass(101), [Cleared]);
        assert!(controller.table.branches().is_empty());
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
        controller.get_in();
        events.extend(controller.pass(60));
    }
    assert_eq!(events, [Raised, Cleared, Raised]);
    assert_eq!(controller.pass(600), [Cleared]);
}

#[test]
fn only_the_latest_withdrawn_keys_are_remembered() {
    let mut controller = Controller::new();
    let is_remembered = |controller: &Controller, id| controller.branches().old_key(id).is_some();
    for count in 1..=5 {
        controller.rotate();
        assert_eq!(is_remembered(&controller, FIRST_ID), count <= 4);
    }
    for number in 0..=500 {
        controller.enrol(&format!("B{number}"));
        controller.enrolment.revoke(&format!("B{number}")).unwrap();
    }
    assert!(!is_remembered(&controller, "b0@example.net"));
    assert!(is_remembered(&controller, "b1@example.net"));
}
