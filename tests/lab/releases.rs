//! This build beside the last release, which `make test-long` builds from the history.

use std::path::Path;

use nix::sys::signal::{SIGHUP, SIGTERM};
use serde_json::json;

use crate::rig::*;
use crate::several_controllers::HUB;

/// What starts or upgrades from now on runs this binary.
fn install(binary: &Path) {
    assert!(binary.exists(), "there is no {}; run `make test-long`", binary.display());
    sh(&format!("ln -sf '{}' {DIR}/bin/vsup", binary.display()));
}

fn install_released() {
    install(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("released/target/debug/vsup"));
}

fn install_built() {
    install(&path("built-vsup"));
}

fn until_upgraded(pid: i32) {
    until("the new binary", || sh(&format!("readlink /proc/{pid}/exe")).contains("built-vsup"));
}

fn upgrade(controller: &Controller) {
    signal(controller.pid(), SIGHUP);
    until_upgraded(controller.pid());
    until("the controller", || controller.vsup("branches").code == 0);
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_branch_that_is_upgraded_in_maintenance_keeps_its_service_and_its_login() {
    lab(|| {
        install_released();
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("B1", Host::BRANCH);
        Login::prepare_server();
        let _sshd = Process::start("sshd", Host::BRANCH.command("/usr/sbin/sshd").arg("-De"));
        until("sshd", || sh("ss -ltn").contains(":22 "));
        let mut login = Login::open(&controller.host, branch.tunnel_up());
        let before = (branch.running("app"), branch.charon_pid());
        let snapshot = controller.enroll("B1");

        install_built();
        branch.vsup("upgrade").succeeded();
        until_upgraded(branch.pid());
        branch.tunnel_up();
        assert_eq!((branch.running("app"), branch.charon_pid()), before);
        login.assert_alive();

        // The released controller takes events that name a rescue login.
        branch.import(&(snapshot + &operator_login()));
        kill(before.1);
        until("the rescue login", || pids_of("vsup-login").len() == 1);
        Login::open(&controller.host, branch.tunnel_up());
        drop(login);
        branch.vsup("maintenance leave --force").succeeded();
        controller.until_listed("B1", |it| it["alarms"] == json!([]));
        branch.recovered();
        assert_eq!(branch.json("drill")["login"], "proven");
        branch.recovered();
        let network = sh("ip addr; ip rule");
        assert!(!network.contains("10.255.") && !network.contains("lookup 847"), "{network}");
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_released_branch_works_with_a_hub_and_a_controller_that_are_upgraded() {
    lab(|| {
        install_released();
        let (main, switch) = Controller::main("");
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        let hub = Controller::started(switch.host("hub", 3), HUB);
        let branch = hub.called_by("SPOKE", Host::BRANCH);
        main.until_listed("SPOKE", |it| it["alarms"] == json!([MAINTENANCE]));
        let charon = branch.charon_pid();

        install_built();
        upgrade(&main);
        upgrade(&hub);
        hub.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(branch.charon_pid(), charon);
        branch.vsup("maintenance leave --force").succeeded();
        main.until_listed("SPOKE", |it| it["alarms"] == json!([]));
        branch.recovered();
        branch.crash("app", 4);
        main.until_listed("SPOKE", |it| it["alarms"] == json!([MAINTENANCE]));
        // The spoke's, the main controller's and the hub's two.
        assert_eq!(sh("pgrep -c charon-systemd"), "4\n");
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_released_branch_is_not_known_to_be_rescuable_and_never_silent() {
    lab(|| {
        install_released();
        let (mut controller, _switch) = Controller::main("");
        let branch = controller.called_by("B1", Host::BRANCH);
        branch.vsup("maintenance leave --force").succeeded();
        branch.recovered();
        install_built();
        controller.end(SIGTERM);
        controller.configure(&[Controller::MAIN, "check_in: 1s"].concat());
        controller.start();
        until("a drill to pass", || branch.vsup("drill").code == 0);
        std::thread::sleep(std::time::Duration::from_secs(8));
        let listed = &controller.branches()[0];
        assert_eq!([&listed["rescuable"], &listed["alarms"]], [&json!(null), &json!([])]);
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn check_ins_that_a_released_controller_refuses_delay_no_alarm() {
    lab(|| {
        install_released();
        let (controller, _switch) = Controller::main("");
        let snapshot = controller.enroll("B1") + Controller::CHECK_IN;
        install_built();
        let branch = Branch::with_snapshot(Branch::APP, &snapshot);
        branch.until("a check-in", |status| status.0["last_drill"].is_object());
        let entered = std::time::Instant::now();
        branch.vsup("maintenance enter").succeeded();
        until("the alarm", || controller.alarm_log().concat().contains(MAINTENANCE));
        assert_within(3., entered, std::time::Instant::now());
    });
}
