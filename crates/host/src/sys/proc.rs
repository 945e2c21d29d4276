//! Reads facts about processes, from `/proc` and by system calls.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

const PF_EXITING: u64 = 4;

/// The fields of `/proc/PID/stat` that vsup uses.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub parent: i32,
    pub start_ticks: u64,
    pub zombie: bool,
    /// Whether the process is exiting. The kernel sets this before it closes the process's files,
    /// so before any peer can notice the exit.
    pub exiting: bool,
    pub wait_status: i32,
}

pub fn stat(pid: i32) -> Option<Stat> {
    let bytes = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // Parse from the last `)`, because the process name before it may contain any byte.
    let rest = bytes.get(memchr::memrchr(b')', &bytes)? + 1..)?;
    let fields: Vec<&str> = std::str::from_utf8(rest).ok()?.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3).copied();
    // Check the thread count (field 20) too: a process whose main thread has ended shows as a
    // zombie while its other threads still run.
    let zombie = matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1");
    Some(Stat {
        parent: field(4)?.parse().ok()?,
        start_ticks: field(22)?.parse().ok()?,
        zombie,
        exiting: zombie || field(9)?.parse::<u64>().ok()? & PF_EXITING != 0,
        wait_status: field(52).and_then(|text| text.parse().ok()).unwrap_or_default(),
    })
}

/// Whether a thread of this process is in uninterruptible sleep.
pub fn has_uninterruptible_thread() -> bool {
    let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let mut states =
        threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("status")));
    states.any(|status| status.contains("\nState:\tD"))
}

/// The signals that this process ignores, with signal 1 as the lowest bit.
pub fn ignored_signals() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}

pub fn all_pids() -> impl Iterator<Item = i32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns a process's soft `RLIMIT_LOCKS`. Children inherit this limit but the kernel does not
/// enforce it, so vsup uses it to mark a service's processes where there are no cgroups.
pub fn file_lock_limit(pid: i32) -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: no limit is set, and `limit` is valid for the kernel to write.
    let result = unsafe { libc::prlimit64(pid, libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) };
    if result == 0 {
        return Some(limit.rlim_cur);
    }
    // Fall back to /proc, which root in a container can read even where `prlimit` is denied for
    // other users' processes.
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let line = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
    line.split_whitespace().next()?.parse().ok()
}

/// Opens a pidfd, which becomes readable when the process ends. Needs Linux 5.3 or later.
pub fn pidfd_open(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    unsafe { super::fd::owned(libc::syscall(libc::SYS_pidfd_open, pid, 0) as i32) }
}

/// Returns the wait status of the process behind `pidfd`, after another process has reaped it.
/// Needs Linux 6.15 or later.
pub fn pidfd_wait_status(pidfd: BorrowedFd) -> Option<i32> {
    #[repr(C)]
    #[derive(Default)]
    struct PidfdInfo {
        mask: u64,
        cgroup_id: u64,
        ids: [u32; 11],
        exit_code: i32,
    }
    const PIDFD_INFO_EXIT: u64 = 1 << 3;
    let request = nix::request_code_readwrite!(0xff, 11, size_of::<PidfdInfo>());
    let mut info = PidfdInfo { mask: PIDFD_INFO_EXIT, ..PidfdInfo::default() };
    // SAFETY: the request carries the size of `info`, which the kernel does not write past.
    let result = unsafe { libc::ioctl(pidfd.as_raw_fd(), request, &mut info) };
    (result == 0 && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
}

/// Reaps one ended child, and returns its pid and wait status. Calls libc directly, because nix's
/// wrapper loses the pid of a child killed by a real-time signal.
pub fn reap_any() -> Option<(i32, i32)> {
    let mut status = 0;
    // SAFETY: `status` is valid for the kernel to write.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then_some((pid, status))
}

/// The path that was given to `exec` for this process, with its symlinks unresolved.
pub fn executed_path() -> Option<std::path::PathBuf> {
    // SAFETY: the kernel provides a C string that lasts as long as the process, or else null.
    let path = unsafe {
        let pointer = libc::getauxval(libc::AT_EXECFN) as *const libc::c_char;
        (!pointer.is_null()).then(|| std::ffi::CStr::from_ptr(pointer))
    };
    Some(path?.to_str().ok()?.into())
}

pub fn children(pid: i32) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let listed: String = threads
        .flat_map(|thread| std::fs::read_to_string(thread.path().join("children")))
        .collect();
    listed.split_whitespace().flat_map(str::parse).collect()
}
