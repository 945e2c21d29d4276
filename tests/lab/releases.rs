//! This build beside the last release, which `make test-long` builds from the history.

use std::path::Path;

use nix::sys::signal::SIGHUP;
use serde_json::{Value, json};

use crate::rig::*;
use crate::several_controllers::HUB;

/// What starts or upgrades from now on runs this binary.
fn install(binary: &Path) {
    assert!(binary.exists(), "there is no {}; run `make test-long`", binary.display());
    sh(&format!("ln -sf '{}' {DIR}/bin/vsup", binary.display()));
}

fn install_released() {
    write("released", "");
    install(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("released/target/debug/vsup"));
}

fn install_built() {
    install(&path("built-vsup"));
}

fn until_upgraded(pid: i32) {
    until("the new binary", || sh(&format!("readlink /proc/{pid}/exe")).starts_with(DIR));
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
        let (controller, _switch) = Controller::main(&operator_login());
        let branch = controller.called_by("B1", Host::BRANCH);
        let mut login = Login::of(&mut controller.ssh("B1", "cat"));
        let before = (branch.running("app"), branch.charon_pid());
        let host_key = controller.branches()[0]["login"]["host_key"].clone();

        install_built();
        branch.vsup("upgrade").succeeded();
        until_upgraded(branch.pid());
        let address = branch.tunnel_up();
        assert_eq!((branch.running("app"), branch.charon_pid()), before);
        login.assert_alive();
        let post = format!("curl -s --noproxy '*' -m 2 --interface {address} 10.255.0.1:8470");
        until("the intake to be closed", || sh(&format!("{post} || echo $?")) == "7\n");

        upgrade(&controller);
        login.assert_alive();
        kill(before.1);
        until("a login", || finish(&mut controller.ssh("B1", "true")).code == 0);
        assert_eq!(controller.branches()[0]["login"]["host_key"], host_key);
        drop(login);
        branch.vsup("maintenance leave --force").succeeded();
        controller.until_listed("B1", |listed| listed["alarms"] == json!([]));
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
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        let charon = branch.charon_pid();

        install_built();
        upgrade(&main);
        upgrade(&hub);
        hub.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(branch.charon_pid(), charon);
        branch.vsup("maintenance leave --force").succeeded();
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([]));
        branch.recovered();
        branch.crash("app", 4);
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        // The spoke's, the main controller's and the hub's two.
        assert_eq!(sh("pgrep -c charon-systemd"), "4\n");
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_fleet_is_upgraded_one_member_at_a_time_and_loses_no_alarm() {
    lab(|| {
        install_released();
        let fleet = Fleet::start(2, "");
        let early = fleet.branch("EARLY", Host::BRANCH);
        let late = fleet.branch("LATE", fleet.switch.host("late", 101));
        let [first, second] = [&fleet.controllers[0], &fleet.controllers[1]];
        early.crash("app", 4);
        early.vsup("maintenance hold 1h").succeeded();
        fleet.until_all_list("EARLY", |listed| listed["alarms"] == json!([MAINTENANCE]));
        first.vsup("ack EARLY ticket 7").succeeded();
        first.enroll("GONE");
        first.vsup("revoke GONE").succeeded();

        install_built();
        upgrade(first);
        first.until_in_step();
        late.crash("app", 4);
        late.vsup("maintenance hold 1h").succeeded();
        fleet.sink.got_one("the alarm between the upgrades", |event| event["branch"] == "LATE");
        upgrade(second);
        second.until_in_step();
        fleet.until_all_list("LATE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        fleet.until_all_list("EARLY", |listed| listed["ack"]["note"] == "ticket 7");
        assert_eq!(second.branches().len(), 2);
        assert!(second.vsup("audit GONE").succeeded().contains("revoked"));
        assert_eq!(second.vsup("history EARLY").succeeded().matches("raised").count(), 1);
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_released_branch_checks_in_rotates_and_is_rescued_at_a_new_controller() {
    lab(|| {
        install_released();
        let login = operator_login();
        let (controller, _switch) = Controller::main(&format!("{login}{}", Controller::CHECK_IN));
        let branch = controller.checked_in_by("B1", Host::BRANCH);
        install_built();
        upgrade(&controller);
        controller.hear("B1", 2);
        controller.until_listed("B1", |listed| listed["rescuable"] == true);

        // A released branch reads only an offer that has a key.
        controller.reload_with(&format!("{}{login}check_in: 3s\n", Controller::MAIN));
        controller.vsup("enroll B1 --chassis-id SN-B1 --interface wan0 --metered 20MB").succeeded();
        controller.vsup("rotate B1").succeeded();
        controller.until_listed("B1", |listed| listed["rotating"] == false);
        assert_eq!(branch.json("snapshot show")["check_in"], "3s");
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_new_branch_takes_the_offers_of_a_released_controller() {
    lab(|| {
        install_released();
        let login = operator_login();
        let (controller, _switch) = Controller::main(&format!("{login}{}", Controller::CHECK_IN));
        let branch = controller.checked_in_by("B1", Host::BRANCH);
        install_built();
        branch.vsup("upgrade").succeeded();
        until_upgraded(branch.pid());

        install_released();
        controller.reload_with(&format!("{}{login}check_in: 3s\n", Controller::MAIN));
        until("the new interval", || branch.json("snapshot show")["check_in"] == "3s");
        controller.vsup("rotate B1").succeeded();
        controller.until_listed("B1", |listed| listed["rotating"] == false);
        controller.until_listed("B1", |listed| listed["rescuable"] == true);
    });
}

const CHECK_IN: &str = "check_in: 3s\n";

/// Takes the changelog's steps, and asserts that neither a service nor a consumer notices.
fn assert_upgrade_goes_unnoticed(
    controllers: &[Controller],
    branches: &[(&str, Branch)],
    sink: &Sink,
    config: impl Fn(u8, &str) -> String,
) {
    let until_all = |holds: &dyn Fn(&Value) -> bool| {
        for controller in controllers {
            for (name, _) in branches {
                controller
                    .until_listed(name, |listed| listed["rescuable"] == true && holds(listed));
            }
        }
    };
    let services = || Vec::from_iter(branches.iter().map(|(_, branch)| branch.running("app")));
    until_all(&|listed| listed["version"] == "0.1.0");
    let before = services();

    install_built();
    for (_, branch) in branches {
        branch.vsup("upgrade").succeeded();
        until_upgraded(branch.pid());
    }
    // The lab's hosts share one installed binary, and the controllers are still the released ones.
    install_released();
    until_all(&|listed| listed["version"] == env!("CARGO_PKG_VERSION"));
    install_built();
    for controller in controllers {
        upgrade(controller);
        controller.until_in_step();
    }
    for (controller, number) in controllers.iter().zip(1..) {
        controller.reload_with(&config(number, &format!("{CHECK_IN}heartbeat: 2s\n")));
    }
    for (_, branch) in branches {
        branch.until("a heartbeat", |status| status.0["heartbeat"].is_object());
    }
    // This takes longer than any branch may be silent.
    controllers[0].hear(branches[0].0, 10);
    until_all(&|listed| listed["alarms"] == json!([]));
    assert_eq!(services(), before);
    assert_eq!(Vec::from_iter(sink.posts().iter().map(Post::json)), [Value::Null; 0]);
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_fleet_on_sqlite_is_upgraded_with_no_restart_and_no_page() {
    lab(|| {
        install_released();
        let switch = Switch::new();
        let sink = Sink::start(&switch.host("server", 50), "192.0.2.50:8080");
        let login = operator_login();
        let config = |_, more: &str| {
            format!(
                "{}{login}alarms: [{{webhook: 'http://192.0.2.50:8080/'}}]\n{more}",
                Controller::MAIN
            )
        };
        let controller = Controller::started(switch.host("main", 1), &config(1, CHECK_IN));
        let hosts = [("B1", Host::BRANCH), ("B2", switch.host("second", 101))];
        let branches = hosts.map(|(name, host)| (name, controller.checked_in_by(name, host)));
        assert_upgrade_goes_unnoticed(&[controller], &branches, &sink, config);
    });
}

#[test]
#[ignore = "needs the released binary; `make test-long` builds it"]
fn a_fleet_on_postgresql_is_upgraded_with_no_restart_and_no_page() {
    lab(|| {
        install_released();
        let login = operator_login();
        let fleet = Fleet::start(2, &format!("{login}{CHECK_IN}"));
        let hosts = [("B1", Host::BRANCH), ("B2", fleet.switch.host("second", 101))];
        let branches = hosts.map(|(name, host)| (name, fleet.branch(name, host)));
        let config = |number, more: &str| Fleet::config(number, &format!("{login}{more}"));
        assert_upgrade_goes_unnoticed(&fleet.controllers, &branches, &fleet.sink, config);
    });
}
