//! A vsup that starts before the boot has finished, or before its disk is mounted. The VM tells
//! this with systemd itself.

use nix::sys::signal::{SIGKILL, SIGTERM};

use crate::rig::*;

/// Stands in for systemd: a unit is active while the lab has a file of its name.
fn boot_reaches(target: &str) {
    let script = "#!/bin/sh\ncd /run/lab; echo >>asked
        for unit; do [ ! -e \"active/$unit\" ] || exit 0; done; exit 3\n";
    if !path("sbin").exists() {
        write("sbin/systemctl", script);
        sh("cd /run/lab; chmod +x sbin/systemctl; mount --bind sbin /usr/local/sbin");
    }
    sh("rm -rf /run/lab/active");
    write(&format!("active/{target}"), "");
}

fn start_early(branch: &mut Branch, limit: &str) {
    branch.start_as(&mut branch.command(&format!("run --wait-for-boot {limit}")));
}

fn quick_to_recover() -> Branch {
    Branch::new(&format!("maintenance: {{recover_after: 100ms}}\n{}", Branch::APP))
}

/// Gives `state_dir` a file system of its own, which fstab lists and which starts out mounted.
fn separate_state_disk() {
    write("fstab", "/run/lab/disk /run/lab/branch/state none bind 0 0\n");
    sh("cd /run/lab; mkdir disk branch/state; mount --bind fstab /etc/fstab; mount -a");
}

fn reboot_without_the_disk(branch: &mut Branch) {
    branch.end(SIGTERM);
    sh("cd /run/lab/branch; rm -r run; umount state");
    new_boot_id();
    start_early(branch, "5m");
    assert!(branch.status().warns("/run/lab/branch/state is not mounted"));
}

#[test]
fn a_boot_that_takes_too_long_calls_home_and_services_start_once_it_finishes() {
    lab(|| {
        let (_responder, sink) = staging();
        let mut branch = quick_to_recover();
        branch.import(SNAPSHOT);
        boot_reaches("local-fs.target");
        start_early(&mut branch, "500ms");
        let reason = "the boot did not finish in 500ms: basic.target is not reached";
        assert_eq!(sink.got(MAINTENANCE, "raised").json()["cause"]["reason"], reason);
        let status = branch.status();
        assert_eq!((status.state("app"), &status.0["reason"]), ("waiting", &reason.into()));

        boot_reaches("basic.target");
        branch.running("app");
        let asked = read("asked");
        sink.got(MAINTENANCE, "cleared");
        branch.recovered();
        assert_eq!(read("asked"), asked);
    });
}

#[test]
fn adopted_services_run_on_and_restart_in_emergency_mode() {
    lab(|| {
        let mut branch = Branch::started(Branch::APP);
        let pid = branch.running("app");
        branch.end(SIGKILL);
        boot_reaches("emergency.target");
        start_early(&mut branch, "5m");
        branch.until("maintenance", |status| status.in_maintenance() && status.warns("emergency"));
        assert_eq!(branch.running("app"), pid);
        branch.crash("app", 1);
        branch.running("app");
    });
}

#[test]
fn a_disk_that_is_mounted_late_brings_back_the_last_boots_state() {
    lab(|| {
        let mut branch = Branch::new(Branch::APP);
        separate_state_disk();
        branch.start();
        branch.crash("app", 4);
        let reason = branch.until("maintenance", Status::in_maintenance).0["reason"].clone();

        boot_reaches("basic.target");
        reboot_without_the_disk(&mut branch);
        branch.crash("app", 1);
        let pid = branch.running("app");
        assert!(!branch.status().in_maintenance());
        sh("mount -a");
        let status = branch.until("the stored state", Status::in_maintenance);
        assert_eq!((&status.0["reason"], status.pid("app")), (&reason, Some(pid)));
        assert!(!status.warns("not mounted"));
    });
}

#[test]
fn an_alarm_raised_without_the_disk_is_cleared_after_a_reboot_with_it() {
    lab(|| {
        let (_responder, sink) = staging();
        let mut branch = quick_to_recover();
        separate_state_disk();
        branch.import(SNAPSHOT);
        branch.start();

        boot_reaches("emergency.target");
        reboot_without_the_disk(&mut branch);
        sink.got(MAINTENANCE, "raised");
        assert!(!path("branch/state/snapshots").exists(), "keys are left beneath the mount point");

        branch.end(SIGTERM);
        sh("rm -r /run/lab/branch/run; mount -a");
        boot_reaches("basic.target");
        start_early(&mut branch, "5m");
        sink.got(MAINTENANCE, "cleared");
        until("the state to leave the config's directory", || {
            !path("branch/.vsup.yaml.state.a").exists()
        });
    });
}
