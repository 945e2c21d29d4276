//! The controller's own alarms, on a fake clock.

use std::ops::Range;

use vsup_model::alarm::{Alarm, AlarmState};

use super::simulation::{ADDRESS, Simulation};
use crate::policy::orders::{AlarmChoice, Order};
use crate::policy::presence::Presence;
use crate::policy::signs::{Caller, Sign};
use crate::store::members;
use crate::store::members::{Tunnel, TunnelChanges};
use crate::store::tests::{check_in, event, page, posted};

const MINUTE: u64 = 60_000;
pub const NONE: [&str; 0] = [];

/// B0 and so on, which check in every 15 minutes.
pub struct Fleet(pub Simulation);

impl Fleet {
    pub fn of(count: u64) -> Self {
        let mut controller = Simulation::new("check_in: 15m");
        controller.enrol(&Vec::from_iter((0..count).map(|number| format!("B{number}"))));
        Self(controller)
    }

    fn restart(&mut self) {
        self.0.presence = Presence::new(self.0.now.at, &self.0.config);
    }

    fn reload(&mut self) {
        let earlier = serde_json::to_string(&self.0.presence).unwrap();
        let new = Presence::new(self.0.now.at, &self.0.config);
        self.0.presence = new.after(serde_json::from_str(&earlier).unwrap());
    }

    pub fn check_in(&mut self, number: u64, instance: &str) {
        let caller = Caller { instance: instance.into(), tunnel: self.0.rng.i64(..) };
        self.0.hear(&format!("B{number}"), check_in(Some(caller)));
    }

    fn open_tunnel(&self, name: &str) {
        let tunnel = Tunnel {
            branch_id: self.0.id(name),
            member: ADDRESS.into(),
            since: self.0.now.wall,
            carrier: None,
            address: None,
        };
        let changes = TunnelChanges { opened: vec![tunnel], ..TunnelChanges::default() };
        self.0.database.write(|tx| members::save_tunnels(tx, ADDRESS, &changes)).unwrap();
    }

    pub fn dismiss(&mut self, name: &str) {
        self.0.order(name, Order::Clear(AlarmChoice::default()));
    }

    /// Lets `minutes` pass, while each of `calling` checks in, in a minute of its own.
    pub fn pass(&mut self, minutes: u64, calling: Range<u64>) {
        for _ in 0..minutes * 6 {
            let now = self.0.now.at.0;
            let due = calling.clone().filter(|number| now % (15 * MINUTE) == number % 15 * MINUTE);
            for number in due {
                self.check_in(number, "box");
            }
            self.0.skip(10);
            self.0.review();
        }
    }

    /// What the consumer has got since the last time.
    pub fn pages(&mut self) -> Vec<String> {
        self.0.deliveries().iter().map(page).collect()
    }
}

#[test]
fn a_branch_is_silent_after_three_missed_check_ins_until_the_next() {
    let mut fleet = Fleet::of(3);
    fleet.pass(15, 0..2);
    fleet.pass(30, 1..2);
    assert_eq!(fleet.pages(), NONE);
    fleet.pass(1, 1..2);
    assert_eq!(fleet.pages(), ["+branch-silent B0"]);
    fleet.restart();
    fleet.pass(5, 1..2);
    assert_eq!(fleet.pages(), NONE);
    fleet.check_in(0, "box");
    assert_eq!(fleet.pages(), ["-branch-silent B0"]);
}

#[test]
fn the_controllers_own_downtime_makes_no_branch_silent() {
    for restarts in [false, true] {
        let mut fleet = Fleet::of(3);
        fleet.pass(15, 0..3);
        fleet.0.skip(7200);
        if restarts {
            fleet.restart();
        }
        fleet.pass(60, 0..3);
        assert_eq!(fleet.pages(), NONE);
    }
}

#[test]
fn many_that_fall_silent_at_once_are_one_alarm_and_one_that_stays_away_gets_its_own() {
    let mut fleet = Fleet::of(60);
    fleet.pass(15, 0..60);
    fleet.pass(90, 30..60);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main@example.net"]);
    assert_eq!(fleet.0.ledger("B7").record.is_rescuable(fleet.0.now.wall, None), Some(false));
    fleet.pass(45, 1..60);
    assert_eq!(
        fleet.pages(),
        ["-branch-silent many branches of main@example.net", "+branch-silent B0"]
    );
}

#[test]
fn many_that_stay_away_hide_neither_a_later_branch_nor_a_later_outage() {
    let mut fleet = Fleet::of(60);
    fleet.pass(15, 0..60);
    fleet.pass(180, 10..60);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main@example.net"]);
    fleet.pass(90, 11..60);
    assert_eq!(fleet.pages(), ["+branch-silent B10"]);
    fleet.pass(90, 30..60);
    assert_eq!(fleet.pages(), ["+branch-silent many branches of main@example.net"]);
}

#[test]
fn reloads_do_not_put_a_silence_off() {
    let mut fleet = Fleet::of(2);
    fleet.pass(15, 0..2);
    for _ in 0..4 {
        fleet.pass(10, 1..2);
        fleet.reload();
    }
    assert_eq!(fleet.pages(), ["+branch-silent B0"]);
}

#[test]
fn a_silence_that_an_operator_has_cleared_returns_only_after_the_branch_has() {
    let mut fleet = Fleet::of(1);
    fleet.pass(15, 0..1);
    fleet.pass(60, 0..0);
    fleet.dismiss("B0");
    fleet.restart();
    fleet.pass(90, 0..0);
    assert_eq!(fleet.pages(), ["+branch-silent B0", "-branch-silent B0"]);
    fleet.pass(15, 0..1);
    fleet.pass(60, 0..0);
    assert_eq!(fleet.pages(), ["+branch-silent B0"]);
}

#[test]
fn a_branch_in_maintenance_with_no_tunnel_for_five_minutes_is_cut_off() {
    let mut fleet = Fleet::of(1);
    fleet.0.hear("B0", posted(event("B0", 1, AlarmState::Raised)));
    fleet.pass(4, 0..0);
    assert_eq!(fleet.pages(), ["+branch-in-maintenance-mode B0"]);
    fleet.pass(2, 0..0);
    assert_eq!(fleet.pages(), ["+branch-cut-off B0"]);
    fleet.open_tunnel("B0");
    fleet.pass(60, 0..0);
    assert_eq!(fleet.pages(), ["-branch-cut-off B0"]);
}

#[test]
fn only_a_box_that_comes_back_after_another_is_a_duplicate() {
    let mut fleet = Fleet::of(1);
    for instance in ["boot 1", "boot 1", "boot 2", "boot 3"] {
        fleet.check_in(0, instance);
    }
    assert_eq!(fleet.pages(), NONE);
    for instance in ["box", "boot 3"] {
        fleet.check_in(0, instance);
    }
    assert_eq!(fleet.pages(), ["+branch-duplicate B0"]);
    fleet.pass(60, 0..1);
    assert_eq!(fleet.pages(), ["-branch-duplicate B0"]);
}

#[test]
fn a_dead_branch_whose_alarms_are_cleared_is_not_then_reported_silent() {
    for alarms in [&[Alarm::CutOff, Alarm::Maintenance][..], &[Alarm::Maintenance]] {
        let mut fleet = Fleet::of(1);
        fleet.pass(15, 0..1);
        fleet.0.hear("B0", posted(event("B0", 1, AlarmState::Raised)));
        fleet.pass(60, 0..0);
        assert_eq!(fleet.pages(), ["+branch-in-maintenance-mode B0", "+branch-cut-off B0"]);
        for alarm in alarms {
            fleet.0.order(
                "B0",
                Order::Clear(AlarmChoice { alarm: Some(*alarm), ..Default::default() }),
            );
            fleet.pass(1, 0..0);
        }
        let mut pages = fleet.pages();
        pages.sort();
        assert_eq!(pages, ["-branch-cut-off B0", "-branch-in-maintenance-mode B0"]);
        fleet.pass(15, 0..1);
        fleet.pass(60, 0..0);
        assert_eq!(fleet.pages(), ["+branch-silent B0"]);
    }
}

#[test]
fn the_alarm_about_many_has_the_labels_that_they_share_and_loses_one_that_a_later_branch_lacks() {
    let mut fleet = Fleet::of(30);
    for number in 0..30 {
        let customer = if number < 10 { ["Acme", "ACME"][number % 2] } else { "Zebra" };
        fleet.0.label(
            &format!("B{number}"),
            &[("customer", customer), ("land", "ch"), ("site", &number.to_string())],
        );
    }
    let told = |fleet: &mut Fleet| {
        let events = fleet.0.deliveries().into_iter();
        Vec::from_iter(events.map(|event| {
            format!("{} {}", event.state, serde_json::json!(event.labels)).to_lowercase()
        }))
    };
    fleet.pass(15, 0..30);
    fleet.pass(60, 10..30);
    assert_eq!(told(&mut fleet), [r#"raised {"customer":"acme","land":"ch"}"#]);
    fleet.pass(60, 20..30);
    assert_eq!(
        told(&mut fleet),
        [r#"cleared {"customer":"acme","land":"ch"}"#, r#"raised {"land":"ch"}"#]
    );
    fleet.pass(30, 0..30);
    assert_eq!(told(&mut fleet), [r#"cleared {"land":"ch"}"#]);
}

#[test]
fn branches_that_fall_silent_within_an_interval_are_one_incident_and_fell_at_their_last_contact() {
    let mut fleet = Fleet::of(16);
    let start = fleet.0.now.wall;
    fleet.pass(15, 0..16);
    fleet.pass(75, 15..16);
    fleet.pass(60, 0..0);
    let silence = |number: u64| {
        let ledger = fleet.0.ledger(&format!("B{number}"));
        let latest = ledger.record.raised(Alarm::Silent).unwrap();
        (latest.incident.clone().unwrap(), ledger.fell_at(latest).seconds_since(start) / 60)
    };
    assert!((0..15).all(|number| silence(number) == (silence(0).0, number)));
    assert_ne!(silence(15).0, silence(0).0);
}

#[test]
fn only_a_call_from_a_new_network_is_a_move_and_only_if_the_config_asks() {
    for (config, pages) in [("", &NONE[..]), ("report_moves: true", &["+branch-moved B0"])] {
        let mut fleet = Fleet(Simulation::new(config));
        fleet.0.enrol(&["B0"]);
        let call_from = |fleet: &mut Fleet, addresses: &[&str]| {
            for address in addresses {
                fleet
                    .0
                    .hear("B0", Sign::Connected { carrier: None, address: address.parse().ok() });
            }
            fleet.pages()
        };
        assert_eq!(call_from(&mut fleet, &["198.51.100.7", "198.51.100.9"]), NONE);
        assert_eq!(call_from(&mut fleet, &["203.0.113.5"]), pages);
        assert_eq!(call_from(&mut fleet, &["198.51.100.7", "203.0.113.6"]), NONE);
    }
}
