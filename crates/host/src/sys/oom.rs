//! Finds the processes that the OOM killer has killed, by reading the kernel's log. A process's
//! exit status shows only that it got SIGKILL, not who sent the signal.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

/// The most kernel log records to read, in case the log keeps growing during the read. This is more
/// than the largest log holds.
const MAX_RECORDS: usize = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Victim {
    pub pid: i32,
    pub name: String,
}

/// How many processes the OOM killer has killed since boot.
pub fn kills() -> u64 {
    // A restart waits for this. The file states no size, so an empty buffer would take ten reads.
    let mut counts = String::with_capacity(8192);
    let _ = File::open("/proc/vmstat").and_then(|mut file| file.read_to_string(&mut counts));
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

/// Returns the last `count` processes that the OOM killer killed, according to the kernel's log,
/// oldest first. Empty where that log cannot be read, as in a container.
pub fn last_victims(count: u64) -> Vec<Victim> {
    if count == 0 {
        return Vec::new();
    }
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg");
    let Ok(mut log) = opened else { return Vec::new() };
    let mut record = [0; 8192];
    let mut victims = Vec::new();
    for _ in 0..MAX_RECORDS {
        match log.read(&mut record) {
            Ok(length @ 1..) => victims.extend(victim(&String::from_utf8_lossy(&record[..length]))),
            // EPIPE means that the kernel overwrote the next record. Keep reading.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Ok(0) | Err(_) => break,
        }
    }
    victims.split_off(victims.len().saturating_sub(count as usize))
}

fn victim(record: &str) -> Option<Victim> {
    let (pid, rest) = record.split_once(": Killed process ")?.1.split_once(" (")?;
    Some(Victim { pid: pid.parse().ok()?, name: rest.split_once(") total-vm")?.0.into() })
}

#[test]
fn a_victim_is_read_from_its_record() {
    let record = "3,801,9,-;Memory cgroup out of memory: Killed process 412 (a (b)) total-vm:7kB";
    assert_eq!(victim(record), Some(Victim { pid: 412, name: "a (b)".into() }));
    assert_eq!(victim("6,802,9,-;oom_reaper: reaped process 412 (a), now anon-rss:0kB"), None);
}
