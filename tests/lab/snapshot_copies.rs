//! The copy of each snapshot beside the config, and which copy wins when they differ.

use nix::sys::signal::{SIGCONT, SIGSTOP, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

const SPARE: &str = "branch/.vsup.yaml.snapshots/BRANCH-POSTSTAGING.c";
const MAIN: &str = "branch/state/snapshots/BRANCH-POSTSTAGING.a";

fn controller_of(branch: &Branch) -> serde_json::Value {
    branch.json("snapshot show")["controllers"][0]["address"].clone()
}

pub fn make_config_directory_read_only() {
    sh("cd /run/lab
        for dir in state run log; do mkdir -p branch/$dir; mount --bind branch/$dir branch/$dir; done
        mount --rbind branch branch; mount -o remount,bind,ro branch");
}

/// Returns once the controller has ended the old key.
#[track_caller]
fn rotate(controller: &Controller) {
    controller.vsup("rotate A").succeeded();
    controller.until_listed("A", |listed| listed["rotating"] == false);
}

#[track_caller]
fn assert_is_rescued(controller: &Controller, branch: &Branch) {
    branch.crash("app", 4);
    controller.until_listed("A", |listed| listed["alarms"] == json!([MAINTENANCE]));
}

#[track_caller]
fn assert_no_warning_of_copies(branch: &Branch) {
    let warnings =
        [&branch.json("check")["warnings"], &branch.status().0["warnings"]].map(Value::to_string);
    assert!(!warnings.concat().contains("beside the config"), "{warnings:?}");
}

/// Rewrites a stored snapshot as a release without revisions would have written it.
fn strip_revision(file: &str) {
    let mut fields: Value = read(file).lines().nth(1).unwrap().parse().unwrap();
    fields.as_object_mut().unwrap().remove("revision").unwrap();
    write("unsealed", format!("vsup snapshot 1{fields}"));
    let checksum = sh("sha256sum </run/lab/unsealed | cut -d' ' -f1");
    write(file, format!("vsup snapshot 1 {}\n{fields}\n", checksum.trim()));
}

/// Rotates the key, and puts `directory` back as it was before. The old files look the newer by
/// their times.
fn rotate_and_go_back(directory: &str) -> (Controller, Switch, Branch) {
    let (controller, switch) = Controller::main(Controller::CHECK_IN);
    let mut branch = controller.checked_in_by("A", Host::BRANCH);
    branch.end(SIGTERM);
    sh(&format!("cd /run/lab; cp -r branch/{directory} slot"));
    branch.start();
    rotate(&controller);
    branch.end(SIGTERM);
    sh(&format!("cd /run/lab; rm -r branch/run branch/{directory}; cp -r slot branch/{directory}"));
    new_boot_id();
    (controller, switch, branch)
}

#[test]
fn import_repair_and_removal_keep_the_copy_in_step() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        branch.import(&SNAPSHOT.replace("192.0.2.1", "192.0.2.9"));
        assert_eq!(sh("cd /run/lab/branch/.*.snapshots; stat -c %a . * | xargs"), "700 600\n");
        let good = read(MAIN);
        assert_eq!(read(SPARE), good);

        for damage in
            [format!("truncate -s 200 {SPARE}"), format!("truncate -s 9 {MAIN} */*/*/*.b")]
        {
            sh(&format!("cd /run/lab; {damage}"));
            assert_eq!(controller_of(&branch), "192.0.2.9");
            assert_eq!([read(MAIN), read(SPARE)], [good.as_str(); 2]);
        }

        branch.vsup("snapshot remove").succeeded();
        assert!(!path(SPARE).exists());
        assert_eq!(branch.json("snapshot list"), json!([]));
    });
}

#[test]
fn a_snapshot_of_the_first_release_gets_its_copy() {
    lab(|| {
        write(MAIN, shipped("tests/formats/snapshot.1"));
        let mut branch = Branch::started(Branch::APP);
        let shown = branch.json("snapshot show --show-secrets");
        branch.end(SIGTERM);
        sh("rm -r /run/lab/branch/state");
        assert_eq!(branch.json("snapshot show --show-secrets"), shown);
        assert!(path(MAIN).exists());
    });
}

#[test]
fn with_no_config_and_an_unusable_state_dir_the_branch_calls_home() {
    lab(|| {
        let (_responder, sink) = staging();
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.end(SIGTERM);
        sh("cd /run/lab/branch; rm -r vsup.yaml state run; touch state");
        branch.start();
        let alarm = sink.got(MAINTENANCE, "raised").json();
        assert!(alarm["cause"]["reason"].as_str().unwrap().contains("vsup.yaml"), "{alarm}");
        assert!(branch.status().warns("has only its copy beside the config"));
    });
}

#[test]
fn the_old_copy_in_a_read_only_config_directory_decides_nothing() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        make_config_directory_read_only();

        write("new.yaml", SNAPSHOT.replace("192.0.2.1", "192.0.2.9"));
        let import = branch.vsup("snapshot import /run/lab/new.yaml");
        assert!(import.err.contains("no current copy beside the config"), "{import:?}");
        import.succeeded();
        assert_eq!(controller_of(&branch), "192.0.2.9");

        let removal = branch.vsup("snapshot remove");
        assert!(removal.err.contains("still has its copy"), "{removal:?}");
        removal.succeeded();
        assert_eq!(branch.json("snapshot list"), json!([]));

        sh("mount -o remount,bind,rw /run/lab/branch");
        assert_eq!(branch.json("snapshot list"), json!([]));
        assert_eq!(sh("cd /run/lab/branch; find .*.snapshots state/snapshots -type f"), "");
    });
}

#[test]
fn the_newer_key_wins_whichever_directory_goes_back() {
    labs(
        || ["state", ".vsup.yaml.snapshots"].map(String::from).into(),
        |directory| {
            let (controller, _switch, mut branch) = rotate_and_go_back(directory);
            let rotated =
                [MAIN, SPARE].map(read).into_iter().find(|copy| copy.contains("a+")).unwrap();
            branch.start();
            assert_eq!([read(MAIN), read(SPARE)], [rotated.as_str(); 2]);
            assert_is_rescued(&controller, &branch);
        },
    );
}

#[test]
fn copies_of_a_release_without_revisions_are_both_tried_and_the_one_that_works_is_kept() {
    labs(
        || ["state", ".vsup.yaml.snapshots"].map(String::from).into(),
        |directory| {
            let (controller, _switch, mut branch) = rotate_and_go_back(directory);
            [MAIN, &MAIN.replace(".a", ".b"), SPARE].into_iter().for_each(strip_revision);
            assert!(branch.vsup("check").err.contains("either may be newer"));
            branch.start();
            assert_is_rescued(&controller, &branch);
            until("the new key in each copy", || {
                read(MAIN).contains("a+") && read(MAIN) == read(SPARE)
            });
            branch.until("the end of the warning", |status| !status.warns("either may be newer"));
        },
    );
}

#[test]
fn a_copy_from_before_a_removal_does_not_undo_the_next_import() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        (0..3).for_each(|_| branch.import(SNAPSHOT));
        let old = read(SPARE);
        branch.vsup("snapshot remove").succeeded();
        branch.import(&SNAPSHOT.replace("192.0.2.1", "192.0.2.9"));
        write(SPARE, old);
        assert_eq!(controller_of(&branch), "192.0.2.9");
    });
}

#[test]
fn a_read_only_root_rotates_and_does_not_warn() {
    labs(
        || ["with a copy", "without"].map(String::from).into(),
        |case| {
            let (controller, _switch) = Controller::main(Controller::CHECK_IN);
            let mut branch = Branch::new(Branch::APP);
            if case == "with a copy" {
                branch.import(&controller.enroll("A"));
            }
            make_config_directory_read_only();
            if case == "without" {
                branch.import(&controller.enroll("A"));
            }
            branch.start();
            rotate(&controller);
            rotate(&controller);
            assert_no_warning_of_copies(&branch);
            branch.end(SIGTERM);
            branch.start();
            assert_no_warning_of_copies(&branch);
            assert_is_rescued(&controller, &branch);
        },
    );
}

#[test]
fn the_ended_key_of_a_read_only_copy_never_takes_the_place_of_the_good_one() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let mut branch = Branch::new(Branch::APP);
        branch.import(&controller.enroll("A"));
        make_config_directory_read_only();
        branch.start();
        rotate(&controller);
        let good = read(MAIN);

        // A command restores the read-only copy before the supervisor can write its own back.
        signal(branch.pid(), SIGSTOP);
        sh("rm -r /run/lab/branch/state/*");
        branch.vsup("snapshot list").succeeded();
        signal(branch.pid(), SIGCONT);
        until("the good key", || read(MAIN) == good);

        until("the mark on the copy", || path(&MAIN.replace(".a", ".removed")).exists());
        sh("truncate -s 9 /run/lab/branch/state/snapshots/*.[ab]");
        branch.vsup("check").refused(78, "is damaged; import it again");
        assert_is_rescued(&controller, &branch);
    });
}

#[test]
fn a_new_key_waits_while_the_disk_of_the_copy_is_full() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        sh("cd /run/lab; mkdir -p branch/.vsup.yaml.snapshots
            mount -t tmpfs -o size=64k small branch/.vsup.yaml.snapshots");
        let branch = controller.checked_in_by("A", Host::BRANCH);
        sh("! head -c 64k /dev/zero >/run/lab/branch/.vsup.yaml.snapshots/filler");
        controller.vsup("rotate A").succeeded();
        branch.until("the refusal", |status| status.warns("No space left"));
        assert_eq!(read(MAIN), read(SPARE));
        sh("rm /run/lab/branch/.vsup.yaml.snapshots/filler");
        controller.until_listed("A", |listed| listed["rotating"] == false);
    });
}

#[test]
fn no_revision_of_the_images_snapshot_takes_the_place_of_a_copys_own() {
    labs(
        || ["state", ".vsup.yaml.snapshots"].map(String::from).into(),
        |directory| {
            let branch = Branch::new(Branch::APP);
            branch.import(SNAPSHOT);
            sh("cd /run/lab; cp -a branch image");
            (0..3).for_each(|_| branch.import(SNAPSHOT));
            sh("cd /run/lab; mv branch later-image; cp -a image branch");
            let own = SNAPSHOT.replace("BRANCH1", "SHOP").replace("SN-", "OWN-");
            branch.import(&own);
            sh(&format!("cd /run/lab; cp -a later-image/{directory} branch/"));
            assert_eq!(branch.json("snapshot show")["branch"], "SHOP");
        },
    );
}
