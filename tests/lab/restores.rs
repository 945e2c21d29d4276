//! A backup or a dump that is put back while a controller runs.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::rig::*;

fn names(controller: &Controller) -> Vec<String> {
    let name = |listed: &serde_json::Value| listed["branch"].as_str().unwrap().to_owned();
    controller.branches().iter().map(name).collect()
}

#[test]
fn a_box_that_was_revoked_since_the_backup_stays_out() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("GONE", Host::BRANCH);
        controller.enroll("A");
        controller.vsup("backup /run/lab/backup").succeeded();
        controller.vsup("backup /run/lab/main/state/store.sqlite").refused(78, "own files");
        controller.vsup("backup /run/lab/bakups/store").refused(78, "does not exist");
        assert_eq!(controller.vsup("audit").succeeded().matches("made a backup").count(), 1);
        controller.vsup("export /run/lab/export").succeeded();
        controller.vsup("restore /run/lab/export").refused(78, "use `import`");
        controller.vsup("import /run/lab/backup").refused(78, "use `restore`");
        controller.vsup("rename A B").succeeded();
        controller.vsup("revoke GONE").succeeded();
        controller.vsup("restore /run/lab/backup").succeeded();

        assert_eq!(names(&controller), ["A"]);
        assert!(controller.vsup("audit GONE").succeeded().contains("revoked"));
        assert!(controller.vsup("audit A").succeeded().contains("name: B to A"));
        branch.blocked_by("refused this branch's key");
    });
}

#[test]
fn a_branch_that_beats_is_called_to_check_in_if_the_backup_has_no_check_in_of_it() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("check_in: 1h\nheartbeat: 1s\n");
        let snapshot = controller.enroll("A");
        controller.vsup("backup /run/lab/backup").succeeded();
        let branch = Branch::with_snapshot(Branch::APP, &snapshot);
        controller.until_listed("A", |listed| listed["version"].is_string());
        branch.recovered();

        // The branch misses no beat, or it would check in by itself.
        signal(branch.pid(), nix::sys::signal::SIGSTOP);
        controller.end(SIGTERM);
        sh("rm -r /run/lab/main/state");
        controller.vsup("restore /run/lab/backup").succeeded();
        controller.start();
        assert!(controller.branches()[0]["version"].is_null());
        signal(branch.pid(), nix::sys::signal::SIGCONT);
        controller.until_listed("A", |listed| listed["version"].is_string());
    });
}

#[test]
fn a_backup_on_a_new_machine_has_the_keys_the_alarms_and_the_history() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        controller.vsup("backup /run/lab/backup").succeeded();
        assert_eq!(sh("stat -c %a /run/lab/backup"), "600\n");
        let snapshot = controller.enroll("A");
        let history = controller.vsup("history a").succeeded();
        assert!(history.contains("raised branch-in-maintenance-mode: 4 failures"), "{history}");

        controller.end(SIGTERM);
        sh("rm -r /run/lab/main/state");
        let restored = controller.vsup("restore /run/lab/backup");
        assert!(restored.code == 0 && restored.err.contains("repeat each revoke"), "{restored:#?}");
        assert_eq!(controller.enroll("A"), snapshot);
        assert_eq!(controller.vsup("history A").succeeded(), history);
        assert_eq!(controller.branches()[0]["alarms"], json!([MAINTENANCE]));
        controller.start();
        controller.until_listed("A", |listed| listed["connected"] == true);
        controller.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn the_wrong_file_is_neither_restored_nor_overwritten() {
    lab(|| {
        let (main, switch) = Controller::main("");
        let config = Controller::MAIN.replace("staging@", "lab@");
        let other = Controller::started(switch.host("other", 2), &config);
        main.enroll("A");
        other.enroll("B");
        other.vsup("backup /run/lab/backup").succeeded();
        main.vsup("restore /run/lab/backup").refused(1, "controller lab@example.net");
        main.vsup("export /run/lab/backup").refused(78, "is no export");
        main.vsup("backup /run/lab/main/controller.yaml").refused(78, "is no backup");
        assert_eq!(names(&main), ["A"]);

        let successor = Controller::new(Host::new("successor"), &config);
        successor.vsup("backup /run/lab/backup").refused(78, "the store is empty");
        successor.enroll("B");
        assert!(successor.vsup("restore /run/lab/backup").err.contains("B is not restored"));
        successor.vsup("revoke B").succeeded();
        successor.vsup("restore /run/lab/backup").succeeded();
        let key = |snapshot: String| {
            snapshot.lines().find(|line| line.contains("psk")).unwrap().to_owned()
        };
        assert_eq!(key(successor.enroll("B")), key(other.enroll("B")));
    });
}

#[test]
fn a_running_controller_makes_a_daily_backup_that_restores() {
    lab(|| {
        let mut controller = Controller::new(Switch::new().host("main", 1), Controller::MAIN);
        controller.enroll("A");
        controller.start();
        let copy = "cp /run/lab/main/state/backups/daily-*.sqlite /run/lab/backup || true";
        until("the backup", || sh(copy).is_empty() && path("backup").exists());
        controller.end(SIGTERM);
        sh("rm -r /run/lab/main/state");
        controller.vsup("restore /run/lab/backup").succeeded();
        assert_eq!(names(&controller), ["A"]);
    });
}

#[test]
fn a_dump_that_is_restored_under_a_running_controller_brings_no_revoked_box_back() {
    lab(|| {
        let fleet = Fleet::start(1, "");
        let controller = &fleet.controllers[0];
        controller.enroll("GONE");
        let dump = fleet.database.dump();
        controller.vsup("revoke GONE").succeeded();
        controller.enroll("LATER");

        fleet.database.sql("DROP SCHEMA vsup CASCADE");
        controller.until_alone();
        fleet.database.sql(&dump);
        controller.until_in_step();
        controller.enroll("NEW");
        assert_eq!(names(controller), ["LATER", "NEW"]);
        assert!(controller.vsup("audit GONE").succeeded().contains("revoked"));
    });
}
