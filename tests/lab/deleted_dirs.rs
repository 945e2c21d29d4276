//! Directories that are deleted under a running daemon.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::rig::*;

#[test]
fn a_branch_writes_its_state_back_though_it_has_no_copy_beside_the_config() {
    lab(|| {
        let (responder, _sink) = staging();
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.crash("app", 3);
        for deletion in ["rm -r state .vsup.yaml.snapshots", "mv state moved"] {
            until("the state", || path("branch/state/state.b").exists());
            sh(&format!("cd /run/lab/branch; {deletion}"));
            until("the snapshot", || path("branch/state/snapshots/BRANCH-POSTSTAGING.b").exists());
        }
        assert_eq!(sh("cd /run/lab/branch/state; stat -c %a . config.a"), "700\n600\n");
        branch.end(SIGKILL);
        sh("cd /run/lab/branch; rm -rf run/state* .vsup.yaml.snapshots");
        branch.start();
        branch.crash("app", 1);
        responder.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn a_deleted_run_dir_starts_no_second_copy_and_loses_no_output_and_no_notice() {
    lab(|| {
        let talks = "until test -e /run/lab/go; do sleep 0.1; done; seq 50000; \
                     printf STATUS=heard | socat -u - UNIX-SENDTO:$NOTIFY_SOCKET";
        let ready = "printf READY=1 | socat -u - UNIX-SENDTO:$NOTIFY_SOCKET";
        let config = format!(
            "services:\n  app: {{ready: notify, command: '{ready}; {talks}; exec sleep 600'}}\n"
        );
        let mut branch = Branch::started(&config);
        let pid = branch.running("app");
        sh("rm -r /run/lab/branch/run");
        branch.vsup("run").refused(1, "already running");
        branch.vsup("reload").succeeded();
        until("its files", || {
            ["control", "lock", "notify/app", "processes/app.run"]
                .iter()
                .all(|file| path("branch/run").join(file).exists())
        });

        assert_eq!(sh("stat -c %a /run/lab/branch/run"), "755\n");
        branch.end(SIGKILL);
        branch.start();
        write("go", "");
        branch.until("the notice", |status| status.service("app")["status_text"] == "heard");
        until("the output", || branch.vsup("logs app -n 1").out.ends_with(" 50000\n"));
        assert_eq!(branch.running("app"), pid);
    });
}

#[test]
fn a_controller_keeps_its_keys_and_takes_commands_with_both_directories_gone() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        let snapshot = controller.enroll("A");
        sh("cd /run/lab/main; rm -r run state");
        controller.enroll("B");
        controller.vsup("run").refused(1, "already running");
        until("its record", || path("main/run/responder").exists());
        controller.end(SIGKILL);
        controller.start();
        assert_eq!(controller.enroll("A"), snapshot);
        controller.until_listed("A", |listed| listed["alarms"] == json!([MAINTENANCE]));
        controller.until_listed("A", |listed| listed["connected"] == true);
        controller.vsup("revoke A").succeeded();
        branch.blocked_by("authentication failed");
    });
}

#[test]
fn a_revocation_that_the_controller_cannot_carry_out_fails() {
    lab(|| {
        let switch = Switch::new();
        let host = switch.host("main", 1);
        let _taken = host.within(|| std::net::UdpSocket::bind("0.0.0.0:500")).unwrap();
        let controller = Controller::started(host, Controller::MAIN);
        until("its warning", || read("main.out").contains("no branch can connect"));
        controller.enroll("A");
        controller.vsup("revoke A").refused(1, "stored, but the controller has not taken it on");
    });
}

#[test]
fn a_store_that_there_is_no_room_to_write_back_is_not_replaced_by_an_empty_one() {
    lab(|| {
        let disk = Disk::at("main/state");
        let (controller, _switch) = Controller::main("");
        controller.enroll_many(2000);
        disk.fill();
        sh("rm /run/lab/main/state/store.*");
        controller.vsup("enroll NEW --chassis-id 1").refused(1, "cannot write back");
        controller.vsup("export").refused(1, "cannot write back");
        disk.make_room();
        controller.enroll("NEW");
        assert_eq!(controller.branches().len(), 2001);
    });
}
