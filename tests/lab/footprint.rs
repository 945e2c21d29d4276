//! What a supervisor costs while it waits, and after many restarts. `make bench` has the figures.

use std::time::Duration;

use crate::rig::*;

fn descriptors(pid: i32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

#[test]
fn an_idle_supervisor_never_wakes() {
    lab(|| {
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.running("app");
        // 11 s is longer than any period at which the supervisor might poll something.
        branch.until_asleep_for(Duration::from_secs(11));
    });
}

#[test]
fn restarts_leak_no_descriptor() {
    lab(|| {
        let branch = Branch::started(
            "maintenance: {restarts: 1000}\nrestart: {max_delay: 1ms}\nservices:
  app: {command: [sleep, '600'], pre_start: 'true', post_stop: 'true'}\n",
        );
        branch.crash("app", 1);
        branch.running("app");
        // The count may include a file that is being written, so the later count may be lower.
        let before = descriptors(branch.pid());
        branch.crash("app", 50);
        branch.running("app");
        until("as few descriptors as before", || descriptors(branch.pid()) <= before);
    });
}
