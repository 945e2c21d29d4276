//! An undo puts back exactly what was saved, whatever stands in its way, and touches nothing else.

use serde_json::Value;

use crate::rig::*;

/// Runs `before`, begins a change of `disk/app`, runs `change`, and undoes it.
fn undo_after(before: &str, change: &str) -> (Branch, Disk, Value) {
    let disk = Disk::at("disk");
    let branch = Branch::started(Branch::APP);
    sh(&format!(
        "cd /run/lab/disk; mkdir -p app/dir data; echo old | tee app/file >app/dir/file
         echo data >data/file; {before}"
    ));
    branch.vsup("change begin /run/lab/disk/app").succeeded();
    sh(&format!("cd /run/lab/disk; {change}"));
    let outcome = branch.vsup("change undo --json").out.parse().unwrap();
    (branch, disk, outcome)
}

#[test]
fn what_was_bind_mounted_since_is_left_whole() {
    let cases = [
        "undone: mkdir app/new; mount --bind data app/new",
        "undone: mkdir -p app/new/deep; mount --bind data app/new/deep",
        "undone: : >app/new; mount --bind data/file app/new",
        "undo_failed: mount --bind data app/dir",
        "undo_failed: mount --bind data/file app/file",
        "undo_failed: mount --bind data app",
    ];
    labs(
        || cases.map(String::from).into(),
        |case| {
            let (state, change) = case.split_once(": ").unwrap();
            let (_branch, _disk, outcome) = undo_after("echo more >data/more", change);
            assert_eq!(sh("cd /run/lab/disk/data; ls -A; cat *"), "file\nmore\ndata\nmore\n");
            assert_eq!(outcome["state"], state);
            assert!(outcome["problem"].to_string().contains("left alone"), "{outcome}");
        },
    );
}

#[test]
fn a_mount_that_was_there_before_is_undone_like_the_rest() {
    lab(|| {
        let before = "mount --bind data app/dir";
        let (_branch, _disk, outcome) = undo_after(before, "echo bad | tee data/file >data/added");
        assert_eq!(outcome["problem"], Value::Null);
        assert_eq!(sh("cd /run/lab/disk/data; cat *"), "data\n");
    });
}

#[test]
fn a_file_that_is_too_large_to_keep_stays() {
    lab(|| {
        let change = "truncate -s 70M app/large; echo bad | tee app/file >app/small";
        let (_branch, _disk, outcome) = undo_after(":", change);
        assert_eq!(sh("cd /run/lab/disk/app; cat file; ls"), "old\ndir\nfile\nlarge\n");
        assert_eq!(outcome["state"], "undo_failed");
    });
}

#[test]
fn a_replaced_file_that_is_too_large_to_copy_is_set_aside() {
    lab(|| {
        let (_branch, _disk, outcome) = undo_after(":", "truncate -s 70M app/file");
        let left = sh("cd /run/lab/disk/app; cat file; stat -c %s .file.*.vsup-rejected");
        assert_eq!(left, format!("old\n{}\n", 70 << 20));
        assert!(outcome["problem"].to_string().contains("app/.file."), "{outcome}");
    });
}

#[test]
fn a_file_that_was_overwritten_in_place_is_not_said_to_be_kept() {
    lab(|| {
        let (_branch, _disk, outcome) = undo_after("ln app/file other", "truncate -s 70M app/file");
        assert_eq!(sh("cd /run/lab/disk/app; cat file; ls -A"), "old\ndir\nfile\n");
        assert_eq!(outcome["problem"], "1 of the rejected files could not be kept");
    });
}

#[test]
fn an_added_file_that_has_filled_the_disk_makes_room_for_a_deleted_one() {
    lab(|| {
        sh("mkdir /run/lab/branch; mount -t tmpfs -o size=8M none /run/lab/branch");
        let branch = Branch::started(Branch::APP);
        write("branch/etc/network", "old");
        branch.vsup("change begin /run/lab/branch/etc").succeeded();
        sh("cd /run/lab/branch/etc; rm network; head -c 9M /dev/zero >dump || true");
        branch.vsup("change undo");
        assert_eq!(sh("cd /run/lab/branch/etc; ls; cat network"), "network\nold");
    });
}

#[test]
fn an_added_file_that_state_dir_has_no_room_for_stays() {
    lab(|| {
        sh("mkdir -p /run/lab/branch/state; mount -t tmpfs -o size=4M none /run/lab/branch/state");
        let (_branch, _disk, outcome) = undo_after(":", "truncate -s 8M app/large");
        assert_eq!(sh("ls /run/lab/disk/app"), "dir\nfile\nlarge\n", "{outcome}");
    });
}

#[test]
fn locked_files_come_back_with_the_locks_that_they_had() {
    let cases = [
        "chattr +i app/file | chattr -i app/file; echo bad >app/file; chattr +i app/file",
        "chattr +i app/file | chattr -i app/file; echo bad >app/file",
        "chattr +a app/file | echo bad >>app/file",
        ": | echo bad | tee app/file >app/new; chattr +i app/file app/new app",
        "chattr +i app/dir | chattr -i app/dir; mv app/dir/file app/dir/new; chattr +i app/dir",
        "chattr +i . | chattr -i .; rm -r app; chattr +i .",
        ": | mkdir app/new; : >app/new/file; chattr +a app/new",
    ];
    labs(
        || cases.map(String::from).into(),
        |case| {
            let (before, change) = case.split_once(" | ").unwrap();
            let listing = "lsattr -d . $(find app | sort); cat app/file app/dir/file";
            let before = format!("{before}; ({listing}) >/run/lab/listing");
            let (_branch, _disk, outcome) = undo_after(&before, change);
            assert_eq!((&outcome["state"], &outcome["problem"]), (&"undone".into(), &Value::Null));
            assert_eq!(sh(&format!("cd /run/lab/disk; {listing}")), read("listing"));
        },
    );
}

#[test]
fn files_on_a_read_only_mount_come_back_and_it_stays_read_only() {
    let edit = "echo bad | tee app/file >app/new";
    let cases = [
        format!("mount -o remount,ro . | mount -o remount,rw .; {edit}; mount -o remount,ro ."),
        format!(": | {edit}; mount -o remount,bind,ro,nosuid ."),
        format!(": | {edit}; mount --bind app app; mount -o remount,bind,ro app"),
    ];
    labs(
        || cases.into(),
        |case| {
            let (before, change) = case.split_once(" | ").unwrap();
            let mounts = "grep /run/lab/disk /proc/self/mountinfo";
            let (_branch, _disk, outcome) =
                undo_after(before, &format!("{change}; {mounts} >/run/lab/mounts"));
            assert_eq!((&outcome["state"], &outcome["problem"]), (&"undone".into(), &Value::Null));
            assert_eq!(sh("cd /run/lab/disk/app; cat file; ls"), "old\ndir\nfile\n");
            assert_eq!(sh(mounts), read("mounts"));
        },
    );
}

#[test]
fn an_undo_ends_although_the_change_has_made_state_dir_read_only() {
    lab(|| {
        let _disk = Disk::at("branch/state");
        let branch = Branch::started(Branch::APP);
        write("app", "old");
        branch.vsup("change begin /run/lab/app").succeeded();
        write("app", "bad");
        let remount = "mount -o remount,ro /run/lab/branch/state && echo done || true";
        until("the remount", || sh(remount) == "done\n");
        assert_eq!(branch.json("change undo")["state"], "undone");
        assert_eq!([read("app"), read("branch/state/rejected/1/new/run/lab/app")], ["old", "bad"]);
    });
}
