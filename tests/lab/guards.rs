//! Guards on disks that fail, and who hears of them.

use std::time::Duration;

use crate::changes::ROLLED_BACK;
use crate::rig::*;

const GUARDED: &str = "restart: {delay: 20ms, max_delay: 50ms, reset_after: 100ms}
maintenance: {restarts: 1000}
services:
  app:
    command: grep -q ';$' /run/lab/disk/peers && exec sleep 600
    start_timeout: 1s
    guard: [{file: /run/lab/disk/peers, check: [grep, -q, ';$', /run/lab/disk/peers]}]
";

fn with_a_good_copy() -> (Branch, Disk) {
    let disk = Disk::at("disk");
    write("disk/peers", "good;\n");
    let branch = Branch::with_snapshot(GUARDED, SNAPSHOT);
    until("the good copy", || sh("ls /run/lab/branch/state/guarded 2>&1 || true").contains(".b\n"));
    write("disk/peers", "torn");
    (branch, disk)
}

#[test]
fn on_a_full_disk_the_file_stays_and_once_it_is_replaced_the_controller_is_told() {
    lab(|| {
        let (_responder, sink) = staging();
        let (branch, disk) = with_a_good_copy();
        disk.fill();
        branch.crash("app", 1);
        until("the guard", || {
            branch.vsup("events").out.contains("cannot write the last good copy")
        });
        assert_eq!(read("disk/peers"), "torn");
        disk.make_room();
        let cause = sink.got(ROLLED_BACK, "raised").json()["cause"].to_string();
        assert!(cause.contains("/run/lab/disk/peers failed its check"), "{cause}");
        assert_eq!([read("disk/peers"), read("disk/peers.rejected")], ["good;\n", "torn"]);
    });
}

struct Frozen;

impl Frozen {
    fn disk() -> Self {
        sh("fsfreeze --freeze /run/lab/disk");
        Self
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        sh("fsfreeze --unfreeze /run/lab/disk");
    }
}

#[test]
fn a_disk_that_does_not_answer_keeps_one_thread_or_one_check() {
    lab(|| {
        let (branch, _disk) = with_a_good_copy();
        let stuck = || sh("ps -eLo stat | grep -c ^D || true").trim().parse::<u32>().unwrap();
        for check in ["[grep, -q, ';$', /run/lab/disk/peers]", "touch /run/lab/disk/lock; true"] {
            let frozen = Frozen::disk();
            branch.configure(&GUARDED.replace("[grep, -q, ';$', /run/lab/disk/peers]", check));
            branch.vsup("reload").succeeded();
            branch.vsup("restart app").succeeded();
            let before = branch.status().restarts("app");
            branch.until_within(Duration::from_secs(60), "retries", |status| {
                status.restarts("app") > before + 4
            });
            assert_eq!(stuck(), 1, "{check}");
            drop(frozen);
            write("disk/peers", "good;\n");
            branch.until("the service", |status| {
                status.service("app")["ready_seconds"].as_u64() >= Some(1)
            });
            write("disk/peers", "torn");
        }
    });
}
