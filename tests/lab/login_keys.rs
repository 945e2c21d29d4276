//! Login keys that a controller withdraws and gives back.

use std::process::Command;

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::rig::*;

const NOT_READY: &str = "branch-rescue-not-ready";

/// The controller's config, with the keys of these people.
fn config(people: &[&str]) -> String {
    let key = |name: &&str| {
        sh(&format!(
            "cd /run/lab; test -e {name} || ssh-keygen -qt ed25519 -N '' -C {name} -f {name}"
        ));
        read(&format!("{name}.pub")).trim().to_owned()
    };
    let keys: Vec<_> = people.iter().map(key).collect();
    format!("{}{}login: {}\n", Controller::MAIN, Controller::CHECK_IN, json!({"keys": keys}))
}

fn controller_with(people: &[&str]) -> (Controller, Switch) {
    let switch = Switch::new();
    (Controller::started(switch.host("main", 1), &config(people)), switch)
}

fn fingerprint(name: &str) -> String {
    sh(&format!("ssh-keygen -lf /run/lab/{name}.pub | cut -d' ' -f2")).trim().to_owned()
}

fn ssh_as(controller: &Controller, name: &str, command: &str) -> Command {
    controller.command(&format!("ssh B1 {} {command}", OPERATOR.replace("operator", name)))
}

#[track_caller]
fn until_holds_only(controller: &Controller, name: &str) {
    controller.until_listed("B1", |listed| {
        listed["login_keys"] == json!([fingerprint(name)]) && listed["snapshot_current"] == true
    });
}

#[test]
fn a_key_that_is_withdrawn_in_maintenance_stops_working_and_only_its_logins_end() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann", "bob"]);
        let mut branch = controller.called_by("B1", Host::BRANCH);
        let mut orphaned = Login::of(&mut ssh_as(&controller, "ann", "cat"));
        let mut kept = Login::of(&mut ssh_as(&controller, "bob", "cat"));
        until("both in the journal", || {
            branch
                .vsup("events")
                .out
                .lines()
                .filter(|line| line.ends_with(" ann") || line.ends_with(" bob"))
                .count()
                == 2
        });

        // Both logins must outlive the acceptor and the vsup that saw them begin.
        let acceptor = pids_of("vsup-login")[0];
        kill(acceptor);
        until("a new acceptor", || pids_of("vsup-login").iter().any(|pid| *pid != acceptor));
        branch.end(SIGKILL);
        branch.start();
        controller.hear("B1", 2);
        let mut recent = Login::of(&mut ssh_as(&controller, "ann", "cat"));

        controller.reload_with(&config(&["bob"]));
        until_holds_only(&controller, "bob");
        orphaned.until_ended();
        recent.until_ended();
        kept.assert_alive();
        finish(&mut ssh_as(&controller, "ann", "true")).refused(255, "Permission denied");
        finish(&mut ssh_as(&controller, "bob", "true")).succeeded();
        assert!(branch.status().in_maintenance());
        let entry = format!("ended a rescue login with the withdrawn key {}", fingerprint("ann"));
        until("the journal", || branch.vsup("events").out.contains(&entry));
    });
}

#[test]
fn a_connection_that_was_opened_before_a_withdrawal_cannot_log_in_after_it() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann", "bob"]);
        let _branch = controller.called_by("B1", Host::BRANCH);
        let mut socat = controller.host.command("socat");
        let mut waiting =
            Process::start("waiting", socat.args(["-u", "TCP:10.255.64.1:8422", "-"]));
        until("the banner", || read("waiting.out").starts_with("SSH-2.0"));
        let opened = std::time::Instant::now();
        controller.reload_with(&config(&["bob"]));
        waiting.wait(TIMEOUT);
        // sshd itself would wait for 30 s.
        assert_within(28., opened, std::time::Instant::now());
    });
}

#[test]
fn a_withdrawal_holds_on_a_disk_that_takes_no_writes_and_through_a_restart() {
    lab(|| {
        let (mut controller, _switch) = controller_with(&["ann", "bob"]);
        let mut branch = controller.called_by("B1", Host::BRANCH);
        sh("cd /run/lab/branch; mount --bind state state; mount -o remount,bind,ro state");
        controller.reload_with(&config(&["bob"]));
        controller.until_listed("B1", |listed| listed["login_keys"] == json!([fingerprint("bob")]));
        finish(&mut ssh_as(&controller, "ann", "true")).refused(255, "Permission denied");

        // Stop the controller, so that no check-in can withdraw the key again after the restart.
        controller.end(SIGKILL);
        branch.end(SIGKILL);
        branch.start();
        branch.tunnel_up();
        let plain_ssh = |name: &str| {
            let options = OPERATOR.replace("operator", name);
            let trust = "-oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null";
            let script = format!("ssh {options} {trust} -p 8422 root@10.255.64.1 true");
            finish(controller.host.command("sh").args(["-c", &script]))
        };
        until("a shell for bob", || plain_ssh("bob").code == 0);
        plain_ssh("ann").refused(255, "Permission denied");
    });
}

#[test]
fn a_withdrawal_does_not_wait_for_the_rest_of_an_offer() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann", "bob"]);
        let _branch = controller.checked_in_by("B1", Host::BRANCH);
        // This peer does not exist, so the new key is never kept.
        controller.reload_with(&(config(&["ann", "bob"]) + "peers: [192.0.2.9]\n"));
        controller.vsup("rotate B1").succeeded();
        controller.reload_with(&(config(&["bob"]) + "peers: [192.0.2.9]\n"));
        let listed = controller
            .until_listed("B1", |listed| listed["login_keys"] == json!([fingerprint("bob")]));
        assert_eq!([&listed["rotating"], &listed["snapshot_current"]], [true, false]);
    });
}

#[test]
fn a_branch_with_no_key_left_pages_and_the_withdrawal_can_be_taken_back() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann"]);
        let mut branch = controller.checked_in_by("B1", Host::BRANCH);
        until_holds_only(&controller, "ann");

        controller.reload_with(&config(&["bob"]));
        let listed = controller.until_listed("B1", |listed| {
            listed["alarms"] == json!([NOT_READY]) && listed["rescuable"] == false
        });
        assert_eq!(listed["login_keys"], json!([]));
        assert!(
            listed["cause"].as_str().unwrap().contains("withdrawn every login key"),
            "{listed}"
        );

        branch.end(nix::sys::signal::SIGTERM);
        branch.start();
        controller.reload_with(&config(&["ann", "bob"]));
        until_holds_only(&controller, "ann");
        controller.until_listed("B1", |listed| listed["alarms"] == json!([]));
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!(finish(&mut ssh_as(&controller, "ann", "id -u")).succeeded(), "0\n");
        finish(&mut ssh_as(&controller, "bob", "true")).refused(255, "Permission denied");
    });
}

#[test]
fn an_empty_list_withdraws_the_last_key() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann"]);
        let _branch = controller.called_by("B1", Host::BRANCH);
        let mut login = Login::of(&mut ssh_as(&controller, "ann", "cat"));
        controller.reload_with(&config(&[]));
        login.until_ended();
        controller.until_listed("B1", |listed| listed["login_keys"] == json!([]));
        assert_ne!(finish(&mut ssh_as(&controller, "ann", "true")).code, 0);

        controller.reload_with(&config(&["ann"]));
        until("a shell", || finish(&mut ssh_as(&controller, "ann", "true")).code == 0);
    });
}

#[test]
fn a_key_is_withdrawn_from_each_snapshot_that_names_the_controller() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann", "bob"]);
        let branch = controller.checked_in_by("B1", Host::BRANCH);
        write("spare.yaml", controller.enroll("B1"));
        branch.vsup("snapshot import /run/lab/spare.yaml --name spare").succeeded();
        controller.reload_with(&config(&["bob"]));
        for name in ["BRANCH-POSTSTAGING", "spare"] {
            let keys = || branch.json(&format!("snapshot show {name}"))["login"]["keys"].clone();
            until("the withdrawal", || keys() == json!([read("bob.pub").trim()]));
        }
    });
}

#[test]
fn an_import_of_a_file_from_before_a_rotation_warns_and_gives_no_key_back() {
    lab(|| {
        let (controller, _switch) = controller_with(&["ann", "bob"]);
        write("first.yaml", controller.enroll("B1"));
        let branch = controller.checked_in_by("B1", Host::BRANCH);
        controller.reload_with(&config(&["bob"]));
        controller.vsup("rotate B1").succeeded();
        controller.until_listed("B1", |listed| listed["rotating"] == false);
        branch.vsup("maintenance enter").succeeded();
        branch.tunnel_up();
        assert!(branch.vsup("snapshot import /run/lab/first.yaml").err.contains("has ended"));
        controller.hear("B1", 2);
        assert_ne!(finish(&mut ssh_as(&controller, "ann", "true")).code, 0);
    });
}
