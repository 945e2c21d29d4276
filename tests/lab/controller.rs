//! The controller's main job: fixed addresses, the alarm log, and revocation.

use std::net::IpAddr;

use nix::sys::signal::{SIGHUP, SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

fn charon_of(controller: &Controller) -> String {
    sh(&format!(
        "for pid in $(ip netns pids {}); do ! grep -q charon /proc/$pid/comm || echo $pid; done",
        controller.host.name
    ))
}

#[test]
fn an_enrolled_branch_calls_home_and_its_alarm_is_logged_listed_and_cleared() {
    lab(|| {
        let (controller, _switch) = Controller::main("tenant: Acme\n");
        controller.enroll("ALPHA");
        let branch = controller.called_by("BRANCH1", Host::BRANCH);
        let address = branch.tunnel_up();
        controller.host.connect_to_branch(address);

        let first = &controller.branches()[0];
        assert_eq!(
            [&first["branch"], &first["chassis_id"], &first["management_ip"]],
            ["BRANCH1", "SN-BRANCH1", "10.255.64.2"]
        );
        assert_eq!((&first["connected"], &first["last_drill"]), (&json!(true), &json!(null)));
        let line = &controller.alarm_lines(1)[0];
        for field in [
            "+0000 alarmLog, applianceName=BRANCH1, tenantName=Acme, alarmType=branch-in-maintenance-mode, alarmKey=",
            ", generateTime=1",
            ", alarmSeverity=critical, alarmSeqNo=1, managementIp=10.255.64.2, chassisId=SN-BRANCH1, ",
            ", alarmText=\"Branch BRANCH1 is connected in maintenance mode\"",
        ] {
            assert!(line.contains(field), "{line}");
        }
        let page = controller.web("/");
        assert!(
            page.contains("1 branch is in maintenance") && page.contains("ssh 10.255.64.2"),
            "{page}"
        );
        assert!(
            page.find("BRANCH1") < page.find("ALPHA") && page.contains("the last: app, signal 9")
        );
        assert!(controller.web("/branches.json").starts_with("[{\"branch\":\"BRANCH1\""));
        assert!(controller.web("/metrics").contains(
            "vsup_alarm_active{branch=\"BRANCH1\",alarm=\"branch-in-maintenance-mode\"} 1\n"
        ));

        sh("mv /run/lab/main/log/alarms /run/lab/main/log/alarms.1");
        branch.vsup("maintenance leave --force").succeeded();
        branch.recovered();
        controller.until_listed("BRANCH1", |listed| {
            listed["alarms"] == json!([]) && listed["connected"] == false
        });
        branch.vsup("drill").succeeded();
        controller.until_listed("BRANCH1", |listed| listed["last_drill"].is_string());
        assert!(controller.alarm_lines(1)[0].contains("alarmSeverity=cleared"));
    });
}

#[test]
fn a_branch_keeps_its_address_across_reboots_of_either_side_until_the_pool_changes() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        controller.enroll("ALPHA");
        let mut branch = controller.called_by("BRANCH1", Host::BRANCH);
        let address = branch.tunnel_up();

        // A power cut: the controller is not told, and still holds the old tunnel.
        branch.end(SIGKILL);
        [pids_of("charon-systemd"), pids_of("sleep")].concat().into_iter().for_each(kill);
        sh("rm -r /run/lab/branch/run");
        branch.start();
        assert_eq!(branch.tunnel_up(), address);
        controller.host.connect_to_branch(address);

        let mut restart_with = |config: &str| {
            controller.end(SIGTERM);
            assert!(!controller.host.sh("ip addr; ip rule").contains("10.255"));
            branch.until("the tunnel to go", |status| status.tunnel("state") != "up");
            controller.configure(config);
            controller.start();
            branch.tunnel_up()
        };
        assert_eq!(restart_with(Controller::MAIN), address);
        let moved = restart_with(&Controller::MAIN.replace("64.0/18", "128.0/24"));
        assert_eq!(moved, "10.255.128.2".parse::<IpAddr>().unwrap());
        // Whichever process first opens the store moves the address, and only that one warns.
        let audit = controller.vsup("audit BRANCH1").succeeded();
        assert!(audit.contains("management IP: 10.255.64.2 to 10.255.128.2"), "{audit}");
        until("the new address in the log", || {
            controller.alarm_log().concat().contains("managementIp=10.255.128.2")
        });
    });
}

#[test]
fn a_tunnel_is_listed_from_the_first_moment_after_a_reload() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let _branch = controller.called_by("B1", Host::BRANCH);
        for _ in 0..10 {
            controller.reload_with(Controller::MAIN);
            assert_eq!(controller.branches()[0]["connected"], true);
        }
    });
}

#[test]
fn tunnels_outlive_a_crash_or_reload_of_the_controller_and_a_dead_charon_is_replaced() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let branch = controller.called_by("BRANCH1", Host::BRANCH);
        let address = branch.tunnel_up();
        let charons = (charon_of(&controller), pids_of("charon-systemd"));
        controller.end(SIGKILL);
        controller.start();
        controller.configure(&format!("{}web: 8500\n", Controller::MAIN));
        signal(controller.pid(), SIGHUP);
        until("the new config", || controller.host.sh("ss -ltn").contains(":8500"));
        controller.until_listed("BRANCH1", |listed| {
            listed["connected"] == true && listed["alarms"] != json!([])
        });
        controller.host.connect_to_branch(address);
        assert_eq!((charon_of(&controller), pids_of("charon-systemd")), charons);

        kill(charons.0.trim().parse().unwrap());
        controller.until_listed("BRANCH1", |listed| {
            listed["connected"] == false && listed["alarms"] != json!([])
        });
        kill(charons.1[0]);
        controller.until_listed("BRANCH1", |listed| listed["connected"] == true);
        controller.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn revoke_ends_the_live_tunnel_and_the_key_stays_useless() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("BRANCH1", Host::BRANCH);
        controller.vsup("revoke BRANCH1").succeeded();
        branch.blocked_by("refused this branch's key");
        assert_eq!(controller.branches().len(), 0);
        until("the clear", || controller.alarm_log().concat().contains("it was revoked"));
        controller.vsup("revoke BRANCH1").succeeded();
        controller.vsup("revoke BRANCH2").refused(1, "not enrolled");

        branch.import(&controller.enroll("BRANCH1"));
        controller.until_listed("BRANCH1", |listed| listed["alarms"] == json!([MAINTENANCE]));
    });
}

#[test]
fn an_operator_clears_a_silent_branch_and_a_live_one_raises_again() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let mut branch = controller.called_by("BRANCH1", Host::BRANCH);
        branch.end(SIGTERM);
        controller.until_listed("BRANCH1", |listed| {
            listed["connected"] == false && listed["alarms"] == json!([MAINTENANCE])
        });
        assert_eq!(
            controller.vsup("clear BRANCH1").succeeded(),
            format!("Cleared {MAINTENANCE}\n")
        );
        controller.vsup("clear BRANCH1").refused(1, "no such active alarm");
        branch.start();
        controller.until_listed("BRANCH1", |listed| listed["alarms"] == json!([MAINTENANCE]));
    });
}

#[test]
fn rekeying_from_either_side_disturbs_nothing() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("BRANCH1", Host::BRANCH);
        let address = branch.tunnel_up();
        let charon = pids_of("charon-systemd");
        sh("cp /usr/sbin/swanctl /run/lab/bin");
        for (side, what) in
            [("branch", "child"), ("branch", "ike"), ("main", "child"), ("main", "ike")]
        {
            let swanctl = |arguments: &str| {
                sh(&format!("swanctl {arguments} --uri unix://{DIR}/{side}/run/charon/vici"))
            };
            let numbers = || {
                let listed = swanctl("--list-sas --raw");
                let numbers = listed
                    .split("uniqueid=")
                    .skip(1)
                    .map(|rest| rest.split(' ').next().unwrap().to_owned());
                numbers.collect::<Vec<_>>()
            };
            let at = usize::from(what == "child");
            let before = numbers();
            swanctl(&format!("--rekey --{what}-id {}", before[at]));
            until(
                "new keys",
                || matches!(numbers(), now if now.len() == 2 && now[at] != before[at]),
            );
            controller.host.connect_to_branch(address);
        }
        assert_eq!((branch.tunnel_up(), pids_of("charon-systemd")), (address, charon));
        controller.until_listed("BRANCH1", |listed| listed["connected"] == true);
        branch.vsup("maintenance leave").succeeded();
        controller.until_listed("BRANCH1", |listed| {
            listed["connected"] == false && listed["alarms"] == json!([])
        });
    });
}

#[test]
fn a_controller_with_no_port_and_no_upstream_runs_on_and_says_so() {
    lab(|| {
        let taken = std::net::UdpSocket::bind("0.0.0.0:500").unwrap();
        let mut controller = Controller::started(
            Host::BRANCH,
            &format!("{}upstream: /no/hub.yaml\n", Controller::MAIN),
        );
        let warns = |text| controller.vsup("branches").err.contains(text);
        until("both warnings", || {
            warns("cannot use UDP port 500") && warns("alarms are not relayed")
        });
        assert!(controller.web("/").contains("no branch can connect"));
        assert!(controller.web("/metrics").contains("vsup_controller_warnings 2"));
        drop(taken);
        until("the port to be used", || !warns("port 500"));

        controller.configure(Controller::MAIN);
        for _ in 0..100 {
            signal(controller.pid(), SIGHUP);
            std::thread::sleep(std::time::Duration::from_millis(fastrand::u64(..8)));
        }
        assert!(is_alive(controller.pid()));
        controller.end(SIGTERM);
    });
}

#[test]
fn a_pool_that_is_edited_under_a_running_controller_moves_each_branch_once() {
    lab(|| {
        let controller = Controller::started(Host::BRANCH, Controller::MAIN);
        for name in ["Z", "M", "A"] {
            controller.enroll(name);
        }
        controller.configure(&Controller::MAIN.replace("64.0/18", "128.0/30"));
        assert!(controller.vsup("revoke M").err.contains("Z keeps 10.255.64.1, outside the pool"));
        assert!(controller.enroll("Z").contains("Management IP: 10.255.128.2"));
        let addresses: Vec<_> =
            controller.branches().iter().map(|listed| listed["management_ip"].clone()).collect();
        assert_eq!(addresses, ["10.255.128.1", "10.255.128.2"]);
    });
}
