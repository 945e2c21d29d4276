//! A controller with thousands of branches enrolled.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::rig::*;

const ALL_LOADED: &str = "charon has all";

#[test]
fn among_5000_enrolled_a_branch_gets_its_address_in_one_handshake() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        controller.enroll_many(5000);
        until("every key", || read("main.out").contains(ALL_LOADED));
        let branch = Branch::with_snapshot(Branch::APP, &read("out/B4321.yaml"));
        branch.crash("app", 4);
        let listed =
            controller.until_listed("B4321", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!([&listed["management_ip"], &json!(branch.tunnel_up())], ["10.255.80.225"; 2]);
        assert!(!read("branch.out").contains("cannot reach"));

        assert_eq!(controller.swanctl("--list-conns --raw").matches("list-conn event").count(), 1);
        assert!(controller.swanctl("--list-sas").contains(": #1, ESTABLISHED"));

        // A revocation replaces charon's shared connection. The tunnel must go on without it.
        controller.vsup("revoke B1").succeeded();
        let own = "--uri unix:///run/lab/branch/run/charon/vici";
        let charons = pids_of("charon-systemd");
        sh(&format!("swanctl --rekey --child management {own}"));
        until("new keys", || {
            sh(&format!("swanctl --list-sas {own}")).contains("management: #2, reqid")
        });
        branch.vsup("maintenance leave --force").succeeded();
        controller.until_listed("B4321", |listed| listed["alarms"] == json!([]));
        assert!(pids_of("charon-systemd").iter().all(|pid| charons.contains(pid)));
    });
}

#[test]
fn a_new_controller_keeps_charons_keys_only_if_they_are_right() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        controller.enroll_many(1000);
        until("every key", || read("main.out").contains(ALL_LOADED));
        let loads = || read("main/log/vsup.log").matches("more keys").count();
        let charon = controller.host.pids();
        // `enroll` returns only once charon has the newest enrolment, so it serves as a wait.
        let settle = |controller: &Controller| assert_eq!(controller.vsup("enroll B1").err, "");
        controller.end(SIGKILL);
        controller.start();
        settle(&controller);
        assert_eq!(loads(), 1);

        let mut revoked = Branch::new(Branch::APP);
        revoked.import(&read("out/B2.yaml"));
        controller.end(SIGKILL);
        controller.vsup("revoke B2").succeeded();
        controller.start();
        until("the keys anew", || read("main/log/vsup.log").contains("charon has all 999 keys"));
        revoked.start();
        revoked.crash("app", 4);
        revoked.blocked_by("refused this branch's key");
        assert!(
            controller.host.pids().iter().any(|pid| charon.contains(pid)),
            "charon was replaced"
        );
    });
}

#[test]
fn a_branch_does_not_wait_for_the_keys_of_all_others() {
    lab(|| {
        let switch = Switch::new();
        let config = Controller::MAIN.replace("10.255.64.0/18", "10.254.0.0/16");
        let mut controller = Controller::new(switch.host("main", 1), &config);
        // Keys are loaded in the order of their identities, and these take charon many seconds.
        controller.enroll_many(30_000);
        let last = Branch::with_snapshot(Branch::APP, &controller.enroll("ZZ"));
        controller.start();
        until("the backlog", || read("main.out").contains("more keys"));
        last.crash("app", 4);
        last.tunnel_up();
        assert!(!read("main.out").contains(ALL_LOADED));
    });
}
