//! Long crash loops.

use std::thread::sleep;
use std::time::Duration;

use crate::crowd;
use crate::rig::{Measurements, Rig, VSUP, WORK};
use crate::shell::{command, sh, start};
use crate::strongswan::wire;
use crate::supervising::SETTLE;
use crate::table::{Table, Target, figure, verdict};
use crate::usage::{descriptors, pss_mib};

const NO_BACKOFF: &str = "restart: {max_delay: 1ms}";

pub fn many_restarts(rig: &Rig, table: &mut Table) {
    const SERVICES: usize = 20;
    rig.configure_vsup(NO_BACKOFF, SERVICES);
    let vsup = rig.start_vsup();
    let mut running = rig.reports(SERVICES);
    let [early, late] = [10_000, 90_000].map(|restarts| {
        for _ in 0..restarts / SERVICES {
            running.iter().for_each(Measurements::kill);
            running = rig.reports(SERVICES);
        }
        sleep(SETTLE);
        (pss_mib(&[vsup]), descriptors(vsup) as f64)
    });
    let beside = |figure| ("after 10,000", figure);
    table.beside(
        "Memory after 100,000 restarts, MiB",
        late.0,
        beside(early.0),
        Target::AtMost(1.1),
    );
    table.beside("Descriptors after 100,000 restarts", late.1, beside(early.1), Target::AtMost(1.));
}

/// Measures what a crash loop writes to flash. The loop runs at its real pace, since the kernel's
/// write-back merges writes that come close together. Two branches run side by side, each on a disk
/// of its own whose every written sector is counted.
pub fn flash_wear(rig: &Rig, table: &mut Table) {
    /// Long enough for the loop to be known as one, and for its first writes to have reached the disk.
    const WARM_UP: Duration = Duration::from_secs(300);
    /// One whole period of the logs' writes.
    const MEASURED: Duration = Duration::from_secs(30 * 60);
    wire();
    crowd::enrol(rig, 2, "");
    crowd::start_controller();
    sh("ip netns add lost; ip -n lost link add wan0 up type veth peer void
        ip -n lost link set void up; ip -n lost link set lo up
        ip -n lost addr add 192.0.2.3/24 dev wan0");
    let branches = [
        (CrashLoop::start(rig, "B1", ""), "with its tunnel up", "up"),
        (CrashLoop::start(rig, "B2", "nsenter --net=/run/netns/lost"), "cut off", "connecting"),
    ];
    sleep(WARM_UP);
    let before = branches.each_ref().map(|(branch, ..)| branch.bytes_written());
    sleep(MEASURED);
    for ((branch, how, tunnel), before) in branches.iter().zip(before) {
        let each_day = (branch.bytes_written() - before) as f64 * 86_400. / MEASURED.as_secs_f64();
        let status = branch.status();
        assert!(
            status["tunnel"]["state"] == *tunnel && status["mode"] == "maintenance",
            "{status}"
        );
        let measure = format!("A crash loop's writes to flash, {how}, MB a day");
        table.row([
            &measure,
            &figure(each_day / 1e6),
            "",
            "",
            &verdict("under 10", each_day < 10e6),
        ]);
        sh(&format!("umount --lazy {WORK}/{}", branch.name));
    }
}

/// A branch whose service prints a line and fails, at the longest default backoff.
struct CrashLoop {
    name: &'static str,
    device: String,
}

impl CrashLoop {
    fn start(rig: &Rig, name: &'static str, prefix: &str) -> Self {
        let config = format!(
            "state_dir: {WORK}/{name}/state\nlog_dir: {WORK}/{name}/log\nrun_dir: /run/vsup-{name}
maintenance: {{restarts: 1}}\nrestart: {{delay: 60s}}\ntunnel: {{esp: userspace}}
services: {{app: {{command: 'echo cannot open the database; exit 1'}}}}"
        );
        let config = rig.write(&format!("{name}.yaml"), config);
        let device = sh(&format!(
            "cd {WORK}; mkdir {name}; truncate -s 64M {name}.disk
             mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 {name}.disk >&2
             mount -o loop {name}.disk {name}; basename $(findmnt -no SOURCE {name})
             {VSUP} snapshot import snapshots/{name}.yaml --config {config} >&2"
        ));
        start(&mut command(&format!("{prefix} {VSUP} run --config {config}")));
        Self { name, device: device.trim().to_owned() }
    }

    fn bytes_written(&self) -> u64 {
        let counters = std::fs::read_to_string(format!("/sys/block/{}/stat", self.device)).unwrap();
        512 * counters.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap()
    }

    fn status(&self) -> serde_json::Value {
        sh(&format!("{VSUP} status --json --config {WORK}/{}.yaml || true", self.name))
            .parse()
            .unwrap()
    }
}
