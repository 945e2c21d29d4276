//! The copy of each snapshot beside the config.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::rig::*;

const SPARE: &str = "branch/.vsup.yaml.snapshots/BRANCH-POSTSTAGING.c";
const MAIN: &str = "branch/state/snapshots/BRANCH-POSTSTAGING.a";

fn controller_of(branch: &Branch) -> serde_json::Value {
    branch.json("snapshot show")["controllers"][0]["address"].clone()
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
fn a_read_only_config_directory_is_a_warning_and_its_old_copy_decides_nothing() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        sh("cd /run/lab
            mount --bind branch/state branch/state; mount --rbind branch branch
            mount -o remount,bind,ro branch");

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
