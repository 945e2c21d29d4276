//! Peers and hubs.

use std::time::{Duration, Instant};

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::intake::{event, post};
use crate::rig::*;

pub const HUB: &str = "id: hub@example.net\naddress: 192.0.2.3\n\
                   management: {address: 10.254.0.1, pool: 10.254.64.0/24}\nupstream: /run/lab/hub.yaml\n";

#[test]
fn a_raise_on_one_controller_is_cleared_there_although_the_branch_recovered_on_another() {
    lab(|| {
        let (mut a, switch) =
            Controller::main("peers: [192.0.2.2, {address: 192.0.2.3, id: far@example.net}]\n");
        let b = Controller::started(
            switch.host("peer", 2),
            &Controller::MAIN.replace("192.0.2.1", "192.0.2.2"),
        );
        let branch = a.called_by("BRANCH1", Host::BRANCH);
        let address = branch.tunnel_up();
        write("export", a.vsup("export").succeeded());
        b.vsup("import /run/lab/export").succeeded();

        a.end(SIGTERM);
        b.until_listed("BRANCH1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!(branch.tunnel_up(), address);
        branch.vsup("maintenance leave").succeeded();
        b.until_listed("BRANCH1", |listed| listed["alarms"] == json!([]));
        a.until_listed("BRANCH1", |listed| listed["alarms"] == json!([MAINTENANCE]));

        a.start();
        a.until_listed("BRANCH1", |listed| listed["alarms"] == json!([]));
        branch.recovered();
        a.alarm_lines(2);
        b.alarm_lines(2);
    });
}

#[test]
fn a_hub_relays_its_branches_alarms_and_the_main_controller_shows_the_way_in() {
    lab(|| {
        let (mut main, switch) = Controller::main("");
        main.enroll("DIRECT");
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        main.end(SIGTERM);
        let mut hub = Controller::started(switch.host("hub", 3), HUB);
        let branch = hub.called_by("SPOKE", Host::BRANCH);

        main.start();
        let listed = main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!([&listed["via"]["hub"], &listed["ssh"]], ["HUB1", "vsup controller ssh SPOKE"]);
        assert!(main.web("/").contains("through HUB1"));
        let _login = Process::start(
            "login",
            Host::BRANCH.command("socat").args(["TCP-LISTEN:22,fork", "EXEC:echo welcome"]),
        );
        until("the box's own port", || {
            main.host.sh("sleep 1 | VSUP_CONFIG=/run/lab/main/controller.yaml vsup controller proxy SPOKE || true") == "welcome\n"
        });
        assert_eq!(post(&hub.host, "", event("DIRECT", "10.255.64.1", 1, "raised")), 403);

        // What an operator clears on the hub comes back on both, once the branch re-sends it.
        hub.vsup("clear SPOKE").succeeded();
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([]));
        kill(pids_of("charon-systemd")[0]);
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));

        branch.vsup("maintenance leave").succeeded();
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([]));
        hub.end(SIGTERM);
        assert!(!hub.host.sh("ip addr; ip rule; ip route show table all").contains("10.25"));
        until("the clear", || main.alarm_log().concat().contains("alarmSeverity=cleared"));
        assert!(
            main.alarm_log()
                .iter()
                .all(|line| line.contains("applianceName=SPOKE") && line.contains("hubName=HUB1"))
        );
    });
}

/// A hub whose own tunnel to `main` is up.
fn connected_hub(main: &Controller, switch: &Switch) -> Controller {
    write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
    let hub = Controller::started(switch.host("hub", 3), HUB);
    main.until_listed("HUB1", |listed| listed["connected"] == true);
    hub
}

/// Has a spoke's alarm raised, and then cleared after `fault`. Both must reach `main` in time.
fn relays_after(main: &Controller, hub: &Controller, limit: u64, fault: impl FnOnce()) {
    let spoke = hub.called_by("SPOKE", Host::BRANCH);
    main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
    fault();
    let start = Instant::now();
    spoke.vsup("maintenance leave").succeeded();
    main.until_listed("SPOKE", |listed| listed["alarms"] == json!([]));
    assert!(start.elapsed() < Duration::from_secs(limit), "took {:?}", start.elapsed());
}

#[test]
fn a_hub_with_a_new_address_relays_within_seconds() {
    lab(|| {
        let (main, switch) = Controller::main("");
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        let host = switch.host("hub", 3);
        // The hub calls from another address than the one that its spokes call.
        let call_from = |number| {
            host.sh(&format!(
                "ip addr add 192.0.2.{number}/32 dev wan0
                 ip route replace 192.0.2.1 dev wan0 src 192.0.2.{number}"
            ))
        };
        call_from(30);
        let hub = Controller::started(host, HUB);
        relays_after(&main, &hub, 10, || {
            call_from(31);
            host.sh("ip addr del 192.0.2.30/32 dev wan0");
        });
        until("a tunnel from there", || main.swanctl("--list-sas").contains("192.0.2.31"));
    });
}

#[test]
fn a_hub_whose_charon_is_killed_relays_within_seconds() {
    lab(|| {
        let (main, switch) = Controller::main("");
        let hub = connected_hub(&main, &switch);
        relays_after(&main, &hub, 10, || {
            let record = read("hub/run/upstream/tunnel");
            let pid = record.split("\"pid\":").nth(1).unwrap().split(',').next().unwrap();
            kill(pid.parse().unwrap());
        });
    });
}

#[test]
fn a_hub_goes_to_the_second_controller_when_the_first_is_dead() {
    lab(|| {
        let (mut first, switch) = Controller::main("peers: [192.0.2.2]\n");
        let config = Controller::MAIN.replace("192.0.2.1", "192.0.2.2");
        let second = Controller::started(switch.host("peer", 2), &config);
        let hub = connected_hub(&first, &switch);
        write("export", first.vsup("export").succeeded());
        second.vsup("import /run/lab/export").succeeded();
        let _spoke = hub.called_by("SPOKE", Host::BRANCH);
        first.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));

        first.end(SIGTERM);
        second.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
    });
}
