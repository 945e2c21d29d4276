//! What the consumer gets before, during and after a mute, on a fake clock.

use std::time::Duration;

use vsup_model::alarm::AlarmState::{self, Cleared, Raised};
use vsup_model::label::Selector;

use super::presence::{Fleet, NONE};
use crate::policy::mute::{Cover, Mute, MuteId};
use crate::store::tests::{event, posted};
use crate::store::{deliveries, mutes};

impl Fleet {
    /// Mutes every branch for these minutes from now.
    fn mute(&mut self, minutes: std::ops::Range<u64>) {
        let after = |minutes: u64| self.0.now.wall + Duration::from_secs(60 * minutes);
        let mute = Mute {
            id: MuteId::random(),
            who: "noc".into(),
            note: String::new(),
            starts_at: after(minutes.start),
            ends_at: after(minutes.end),
            unmuted_at: None,
            cover: Cover::Labelled,
            reach: vec![Selector::default()],
            scope: vec![Selector::default()],
            target: String::new(),
            branches: 1,
        };
        self.0.database.write(|tx| mutes::save(tx, &[mute])).unwrap();
    }

    fn maintenance(&mut self, name: &str, seq: u64, state: AlarmState) {
        self.0.hear(name, posted(event(name, seq, state)));
    }
}

#[test]
fn only_what_outlasts_a_mute_is_sent_and_all_is_logged() {
    let mut fleet = Fleet::of(3);
    fleet.maintenance("B0", 1, Raised);
    fleet.mute(0..3);
    fleet.maintenance("B1", 1, Raised);
    fleet.maintenance("B2", 1, Raised);
    fleet.pass(2, 0..0);
    fleet.maintenance("B0", 2, Cleared);
    fleet.maintenance("B1", 2, Cleared);
    assert_eq!(fleet.pages(), ["+branch-in-maintenance-mode B0", "-branch-in-maintenance-mode B0"]);
    let config = &fleet.0.config;
    let repeated =
        fleet.0.database.read(|tx| deliveries::active_alarms(tx, &config.consumer_keys()[0]));
    assert_eq!(repeated.unwrap(), []);
    assert_eq!(fleet.0.database.read(|tx| deliveries::count(tx, &config.log_key())).unwrap(), 5);
    fleet.pass(2, 0..0);
    fleet.maintenance("B2", 2, Cleared);
    assert_eq!(fleet.pages(), ["+branch-in-maintenance-mode B2", "-branch-in-maintenance-mode B2"]);
}

#[test]
fn a_planned_mute_holds_nothing_back_before_it_begins() {
    let mut fleet = Fleet::of(2);
    fleet.mute(2..10);
    fleet.maintenance("B0", 1, Raised);
    fleet.pass(2, 0..0);
    fleet.maintenance("B1", 1, Raised);
    assert_eq!(fleet.pages(), ["+branch-in-maintenance-mode B0"]);
}

#[test]
fn many_that_are_silent_through_a_mute_page_nobody_and_then_page_once() {
    let mut fleet = Fleet::of(20);
    fleet.pass(15, 0..20);
    fleet.mute(0..90);
    fleet.pass(89, 10..20);
    assert_eq!(fleet.pages(), NONE);
    fleet.pass(31, 10..20);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main@example.net"]);
    let incidents = "SELECT count(DISTINCT incident) FROM alarms WHERE is_raised";
    assert_eq!(fleet.0.database.read(|tx| tx.one::<usize>(incidents, ())).unwrap(), 1);
    fleet.pass(45, 1..20);
    assert_eq!(
        fleet.pages(),
        ["-branch-silent many branches of main@example.net", "+branch-silent B0"]
    );
}

#[test]
fn a_rename_during_a_mute_leaves_raised_what_was_sent_and_sends_nothing_else() {
    let mut fleet = Fleet::of(2);
    fleet.maintenance("B0", 1, Raised);
    fleet.mute(0..2);
    fleet.maintenance("B1", 1, Raised);
    for (old, new) in [("B0", "NEW0"), ("B1", "NEW1")] {
        fleet.0.change(|_, all| all.rename(old, &new.parse().unwrap()).map(drop));
    }
    let maintenance = |sign, name| format!("{sign}branch-in-maintenance-mode {name}");
    assert_eq!(
        fleet.pages(),
        [maintenance('+', "B0"), maintenance('-', "B0"), maintenance('+', "NEW0")]
    );
    fleet.pass(3, 0..0);
    assert_eq!(fleet.pages(), [maintenance('+', "NEW1")]);
}
