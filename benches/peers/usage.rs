//! What processes use, by `/proc`.

use std::fs;
use std::path::Path;

use nix::unistd::Pid;

use crate::shell::sh;

/// Every process in this pid namespace but the benchmark and its init.
pub fn others() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter(|pid| ![Pid::from_raw(1), Pid::this()].contains(pid)).collect()
}

/// All processes but the tiny programs.
pub fn supervisor_processes() -> Vec<Pid> {
    let is_tiny = |pid: &Pid| {
        fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program.ends_with("tiny"))
    };
    others().into_iter().filter(|pid| !is_tiny(pid)).collect()
}

pub fn pss_mib(pids: &[Pid]) -> f64 {
    summed_mib(pids, "Pss:")
}

/// The memory that the kernel can neither share nor drop.
pub fn private_mib(pids: &[Pid]) -> f64 {
    summed_mib(pids, "Private_Dirty:")
}

fn summed_mib(pids: &[Pid], key: &str) -> f64 {
    let kib = |pid: &Pid| field(format!("/proc/{pid}/smaps_rollup"), key);
    pids.iter().map(kib).sum::<u64>() as f64 / 1024.
}

pub fn cpu_seconds(pids: &[Pid]) -> f64 {
    let ticks = |pid: &Pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let after_name = stat.rsplit(") ").next().unwrap().split(' ');
        after_name.skip(11).take(2).map(|count| count.parse::<f64>().unwrap()).sum::<f64>()
    };
    pids.iter().map(ticks).sum::<f64>() / 100.
}

pub fn descriptors(pid: Pid) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Counts wakeups by counting sleeps: a thread that wakes goes back to sleep.
pub fn sleeps(pids: &[Pid]) -> u64 {
    let threads = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap());
    threads
        .map(|thread| field(thread.unwrap().path().join("status"), "voluntary_ctxt_switches:"))
        .sum()
}

fn field(file: impl AsRef<Path>, key: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn machine() -> String {
    sh(r#". /etc/os-release
        printf '%s x%s, Linux %s, %s, state on %s' "$(nproc)" \
            "$(sed -n '/^model name/{s/.*://p;q}' /proc/cpuinfo)" "$(uname -r)" "$PRETTY_NAME" \
            "$(findmnt -no FSTYPE -T /run/bench/disk)""#)
}
