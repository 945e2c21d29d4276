//! Keys that have ended, and still call.

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::rig::*;

const AUTH_FAILED: &str = "branch-auth-failed";
const WEBHOOK: &str = "alarms: [{webhook: 'http://127.0.0.1:9000/'}]\n";
const CERTIFICATES: &str = "auth: certificate\n";

fn each_kind_of_key(story: fn(&str)) {
    let kinds = || vec!["psk".to_owned(), "certificate".to_owned()];
    labs(kinds, |kind| story(&format!("auth: {kind}\n{}", Controller::CHECK_IN)));
}

fn watched(more: &str) -> (Controller, Switch, Sink) {
    let (controller, switch) = Controller::main(&format!("{WEBHOOK}{more}"));
    let sink = Sink::start(&controller.host, "127.0.0.1:9000");
    (controller, switch, sink)
}

fn box_with(snapshot: &str, host: Host) -> Branch {
    let mut branch = Branch::on(host, Branch::APP);
    branch.import(snapshot);
    branch.start();
    branch
}

#[track_caller]
fn assert_raised(sink: &Sink, branch: &str, cause: &str) {
    sink.got_one(&format!("{AUTH_FAILED} for {cause:?}"), |event| {
        event["alarm"] == AUTH_FAILED
            && event["state"] == "raised"
            && event["branch"] == branch
            && event["cause"].to_string().contains(cause)
    });
}

fn logged_events(controller: &Controller) -> usize {
    controller.alarm_log().iter().filter(|line| line.contains(AUTH_FAILED)).count()
}

/// Waits until charon has refused so many more calls.
#[track_caller]
fn until_refused(controller: &Controller, count: usize) {
    let refusals = || {
        let log = read(&format!("{}/log/charon.log", controller.host.name));
        log.matches("no shared key found").count() + log.matches("no trusted").count()
    };
    let before = refusals();
    until("more calls", || refusals() >= before + count);
}

#[test]
fn a_revoked_key_that_calls_after_a_restart_is_named_until_an_operator_clears_it() {
    each_kind_of_key(|config| {
        let (mut controller, _switch, sink) = watched(config);
        let snapshot = controller.enroll("A");
        controller.end(SIGTERM);
        controller.vsup("revoke A").succeeded();
        controller.start();
        let _revoked = box_with(&snapshot, Host::BRANCH);
        assert_raised(&sink, "A", "of A on chassis SN-A, revoked at");

        controller.end(SIGTERM);
        controller.start();
        let is_shown =
            |controller: &Controller| controller.vsup("branches").err.contains(AUTH_FAILED);
        until("the alarm in `branches`", || is_shown(&controller));
        assert!(controller.web("/").contains("of A on chassis SN-A"));
        assert_eq!(controller.branches(), [Value::Null; 0]);

        controller.vsup("clear A").succeeded();
        sink.got(AUTH_FAILED, "cleared");
        controller.end(SIGTERM);
        controller.start();
        until_refused(&controller, 3);
        assert!(!is_shown(&controller));
        assert_eq!(logged_events(&controller), 2);
    });
}

#[test]
fn a_replaced_box_is_named_under_the_new_name_while_its_successor_checks_in() {
    each_kind_of_key(|config| {
        let (controller, switch, sink) = watched(config);
        let old = controller.enroll("A");
        let new = controller.vsup("replace A --chassis-id SN-NEW").succeeded();
        controller.vsup("rename A SHOP").succeeded();
        // A new branch of the former name must not get the old box's identity.
        controller.enroll("A");
        let _successor = box_with(&new, Host::BRANCH);
        let _replaced = box_with(&old, switch.host("old", 101));
        assert_raised(&sink, "SHOP", "of SHOP on chassis SN-A, replaced at");
        controller.hear("SHOP", 3);
        controller.until_listed("SHOP", |listed| listed["alarms"] == json!([AUTH_FAILED]));
        assert_eq!(logged_events(&controller), 1);
    });
}

#[test]
fn a_rotation_pages_nobody_but_a_box_that_goes_back_to_its_old_key_does_until_it_is_mended() {
    each_kind_of_key(|config| {
        let (controller, _switch, sink) = watched(config);
        let old = controller.enroll("A");
        let branch = controller.checked_in_by("A", Host::BRANCH);
        // Rotate to a certificate. The fleet is then left with no pre-shared key, and charon with
        // no connection for one.
        controller
            .reload_with(&[Controller::MAIN, WEBHOOK, CERTIFICATES, Controller::CHECK_IN].concat());
        controller.vsup("rotate A").succeeded();
        controller.until_listed("A", |listed| listed["rotating"] == false);
        controller.hear("A", 2);
        assert_eq!(logged_events(&controller), 0);

        branch.import(&old);
        assert_raised(&sink, "A", "of A on chassis SN-A, rotated out at");
        branch.import(&controller.enroll("A"));
        sink.got(AUTH_FAILED, "cleared");
    });
}

#[test]
fn a_revoked_box_is_named_although_its_name_is_enrolled_again() {
    lab(|| {
        let (controller, switch, sink) = watched(Controller::CHECK_IN);
        let old = controller.enroll("A");
        controller.vsup("revoke A").succeeded();
        let new = controller.vsup("enroll A --chassis-id SN-NEW").succeeded();
        let _successor = box_with(&new, Host::BRANCH);
        controller.until_listed("A", |listed| listed["version"].is_string());
        let _revoked = box_with(&old, switch.host("old", 101));
        assert_raised(&sink, "A", "of A on chassis SN-A, revoked at");
    });
}

#[test]
fn a_key_that_was_revoked_on_one_member_and_calls_another_is_shown_and_cleared_on_both() {
    lab(|| {
        let fleet = Fleet::start(1, Controller::CHECK_IN);
        let leader = &fleet.controllers[0];
        let config = Fleet::config(2, Controller::CHECK_IN);
        let second = Controller::started(fleet.switch.host("two", 2), &config);
        second.until_in_step();
        leader.host.sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; ip saddr 192.0.2.100 drop; }'");
        let _branch = second.checked_in_by("A", Host::BRANCH);
        leader.vsup("revoke A").succeeded();
        assert_raised(&fleet.sink, "A", "of A on chassis SN-A, revoked at");
        for member in [leader, &second] {
            until("the alarm in `branches`", || member.vsup("branches").err.contains(AUTH_FAILED));
        }
        second.vsup("clear A").succeeded();
        fleet.sink.got(AUTH_FAILED, "cleared");
        until_refused(&second, 2);
        until("its end on the leader", || !leader.vsup("branches").err.contains(AUTH_FAILED));
        until("the two lines", || logged_events(leader) + logged_events(&second) == 2);
    });
}

#[test]
fn a_peer_names_a_key_whose_revocation_it_has_imported() {
    lab(|| {
        let (mut main, peer, _switch) = Controller::pair(Controller::CHECK_IN);
        let snapshot = main.enroll("A");
        main.vsup("revoke A").succeeded();
        main.export_to(&peer);
        main.end(SIGTERM);
        let _revoked = box_with(&snapshot, Host::BRANCH);
        until("the alarm", || peer.vsup("branches").err.contains("of A on chassis SN-A"));
    });
}
