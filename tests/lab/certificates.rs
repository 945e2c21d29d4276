//! A controller that is its own certificate authority.

use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::{SIGHUP, SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

const CERTIFICATES: &str = "auth: certificate\n";
const REFUSED: &str = "refused this branch's key";

fn count(controller: &Controller, listing: &str, what: &str) -> usize {
    controller.swanctl(listing).matches(what).count()
}

fn clock_at(time: &str) -> [(&str, String); 3] {
    let library = sh("ls /usr/lib/*/faketime/libfaketimeMT.so.1").trim().into();
    [("LD_PRELOAD", library), ("FAKETIME", time.into()), ("DONT_FAKE_MONOTONIC", "1".into())]
}

#[test]
fn charon_holds_one_authority_and_one_connection_and_a_revoked_box_stays_out() {
    lab(|| {
        let (mut controller, switch) = Controller::main(CERTIFICATES);
        controller.enroll_many(200);
        assert_eq!(controller.enroll("B7"), read("out/B7.yaml"));
        let branch = controller.called_by("B7", Host::BRANCH);
        let _kept = controller.called_by("B8", switch.host("other", 101));
        assert_eq!(branch.tunnel_up().to_string(), "10.255.64.7");
        assert_eq!(count(&controller, "--list-conns --raw", "list-conn event"), 1);
        assert_eq!(
            count(&controller, "--list-certs --type x509 --flag ca", "subject:"),
            1,
            "{}",
            controller.swanctl("--list-certs")
        );

        controller.vsup("revoke B7").succeeded();
        branch.blocked_by(REFUSED);
        // The name is enrolled again, but the revoked box must stay out.
        let snapshot = controller.enroll("B7");
        controller.end(SIGKILL);
        controller.start();
        let refusals = || read("main/log/charon.log").matches("certificate was revoked").count();
        let before = refusals();
        until("another refusal", || refusals() > before);
        branch.import(&snapshot);
        controller.host.connect_to_branch(branch.tunnel_up());
        controller.until_listed("B8", |listed| listed["connected"] == true);
        assert!(
            !read("main/log/charon.log").contains("timed out")
                && !read("main.out").contains("two handshakes")
        );
    });
}

#[test]
fn a_certificate_is_refused_until_its_branch_is_imported_and_slows_nobody() {
    lab(|| {
        let (main, peer, switch) = Controller::pair(CERTIFICATES);
        main.enroll("FIRST");
        main.export_to(&peer);
        let branch = Branch::with_snapshot(
            Branch::APP,
            &peer.enroll("LATER").replace("192.0.2.2", "192.0.2.1"),
        );
        branch.crash("app", 4);
        branch.blocked_by(REFUSED);
        until("charon to give up", || {
            read("main/log/charon.log").contains("DHCP DISCOVER timed out")
        });
        let _first = main.called_by("FIRST", switch.host("first", 101));
        peer.export_to(&main);
        branch.vsup("maintenance hold 1h").succeeded();
        until_ok("its tunnel", 2 * TIMEOUT, || {
            main.branches().iter().all(|listed| listed["connected"] == true).then_some(()).ok_or(())
        });
        assert!(!read("main.out").contains("two handshakes"));

        let stranger = Controller::new(
            switch.host("stranger", 3),
            &format!("{}{CERTIFICATES}", Controller::MAIN),
        );
        stranger.enroll("OTHER");
        stranger.vsup("export /run/lab/export").succeeded();
        main.vsup("import /run/lab/export").refused(1, "each made a certificate authority");
    });
}

#[test]
fn a_rotation_moves_a_branch_to_a_certificate_and_a_check_in_renews_that() {
    lab(|| {
        let config = operator_login() + Controller::CHECK_IN;
        let (mut controller, switch) = Controller::main(&config);
        let moved = controller.checked_in_by("B1", Host::BRANCH);
        let _kept = controller.called_by("B2", switch.host("other", 101));
        controller.configure(&format!("{}{config}{CERTIFICATES}", Controller::MAIN));
        signal(controller.pid(), SIGHUP);
        controller.vsup("rotate B1").succeeded();
        let valid_until =
            || moved.json("snapshot show")["auth"]["valid_until"].as_str().map(String::from);
        until("its certificate", || valid_until().is_some());
        controller.until_listed("B1", |listed| listed["rotating"] == false);
        assert_eq!(finish(&mut controller.ssh("B2", "id -u")).succeeded(), "0\n");

        let first = valid_until();
        controller.end(SIGTERM);
        controller.start_as(controller.command("run").envs(clock_at("+100d")));
        until("the renewal", || valid_until() > first);
        let renewed = valid_until();
        controller.end(SIGTERM);
        controller.start();
        controller.hear("B1", 3);
        assert_eq!(valid_until(), renewed);
        controller.until_listed("B2", |listed| listed["connected"] == true);
        moved.crash("app", 4);
        assert_eq!(moved.tunnel_up().to_string(), "10.255.64.1");
    });
}

#[test]
fn a_branch_whose_clock_says_1970_or_2100_is_rescued() {
    let cases = || {
        ["1970 certificate", "2100 certificate", "1970 psk", "2100 psk"].map(String::from).into()
    };
    labs(cases, |case| {
        let (year, auth) = case.split_once(' ').unwrap();
        let (controller, _switch) =
            Controller::main(&format!("auth: {auth}\ncheck_in: 1h\n{}", operator_login()));
        let time = format!("@{year}-01-01 00:00:01");
        let settings = clock_at(&time).map(|(name, value)| format!("{name}='{value}'")).join(" ");
        let charon = write(
            "charon-in-the-past",
            format!("#!/bin/sh\nexport {settings}\ndate +%Y >/run/lab/year\nexec charon-systemd\n"),
        );
        std::fs::set_permissions(&charon, PermissionsExt::from_mode(0o755)).unwrap();
        let mut branch = Branch::new(&format!(
            "tunnel: {{charon: /run/lab/charon-in-the-past}}\n{}",
            Branch::APP
        ));
        branch.import(&controller.enroll("B1"));
        branch.start_as(branch.command("run").envs(clock_at(&time)));
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| {
            listed["alarms"][0] == MAINTENANCE && listed["login"].is_object()
        });
        assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");
        assert_eq!(read("year").trim(), year);
    });
}

#[test]
fn a_certificate_gets_its_address_with_no_lease_too() {
    lab(|| {
        let config = Controller::MAIN
            .replace("10.255.0.1", "'2001:db8:f::1'")
            .replace("10.255.64.0/18", "'2001:db8:e::/64'");
        let switch = Switch::new();
        let controller = Controller::started(
            switch.host("main", 1),
            &(config.replace("staging@", "staging.") + CERTIFICATES),
        );
        let branch = controller.called_by("B1", Host::BRANCH);
        assert_eq!(
            controller.until_listed("B1", |_| true)["management_ip"],
            json!(branch.tunnel_up())
        );
        controller.vsup("revoke B1").succeeded();
        branch.blocked_by(REFUSED);
    });
}
