//! Starts a program in a clean state, without waiting for its `exec`.
//!
//! The standard library's spawn blocks until `exec`, which a failing disk can delay for minutes,
//! and cannot start a child inside a cgroup.

use std::ffi::{CString, c_char, c_int};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::resource::Resource;
use nix::sys::signal::{SigSet, SigmaskHow};

/// Everything that the child needs between fork and exec. It is prepared in advance, because the
/// child of a threaded process must not allocate.
pub struct Plan<'a> {
    /// The paths at which the program may be. The child tries to execute each in order.
    pub programs: Vec<CString>,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub directory: CString,
    pub account: Option<&'a Account>,
    /// The resource limits to set, each as the resource, its soft limit and its hard limit.
    pub limits: Vec<(Resource, u64, u64)>,
    pub input: BorrowedFd<'a>,
    pub output: BorrowedFd<'a>,
    pub errors: BorrowedFd<'a>,
    /// The directory of the cgroup to start the child in.
    pub cgroup: Option<BorrowedFd<'a>>,
    pub reset_oom_score: bool,
    /// Whether the child gets a `/dev` of its own, where that is possible.
    pub has_own_devices: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The setup step at which a child failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Setup = 1,
    Limits,
    Account,
    Directory,
    Exec,
}

pub struct Forked {
    pub pid: i32,
    /// A non-blocking pipe from the child. It closes without data if `exec` succeeds, and otherwise
    /// yields a report for [`decode_report`].
    pub report: OwnedFd,
}

pub fn decode_report([stage, errno]: [u8; 2]) -> (Stage, io::Error) {
    let stages = [Stage::Limits, Stage::Account, Stage::Directory, Stage::Exec];
    let stage = stages.into_iter().find(|known| *known as u8 == stage).unwrap_or(Stage::Setup);
    (stage, io::Error::from_raw_os_error(errno.into()))
}

pub fn fork(plan: &Plan) -> io::Result<Forked> {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let arguments = pointers(&plan.arguments);
    let environment = pointers(&plan.environment);
    let (report, report_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;

    let ignored = *IGNORED_SIGNALS;
    // Block all signals across the fork, so that the parent's handlers cannot run in the child
    // before it resets them.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the child runs only `become_program`, which makes plain system calls, then exits.
    let forked = unsafe {
        let in_cgroup = plan.cgroup.map(|cgroup| clone_into(cgroup)).filter(|pid| *pid >= 0);
        let pid = in_cgroup.unwrap_or_else(|| libc::fork());
        if pid == 0 {
            let left = match in_cgroup {
                Some(_) => LeftToDo { cgroup: None, signals: ignored },
                None => LeftToDo { cgroup: plan.cgroup, signals: u64::MAX },
            };
            let Err(stage) = become_program(plan, left, &arguments, &environment);
            let message = [stage as u8, Errno::last_raw() as u8];
            libc::write(report_end.as_raw_fd(), message.as_ptr().cast(), message.len());
            libc::_exit(127);
        }
        Errno::result(pid)
    };
    let _ = mask.thread_set_mask();
    Ok(Forked { pid: forked?, report })
}

/// The setup that the forked child must still do itself. `clone3` has already put the child in its
/// cgroup and reset its signal handlers, while a plain `fork` has done neither.
struct LeftToDo<'a> {
    cgroup: Option<BorrowedFd<'a>>,
    /// A bit mask of the signals to reset to their default action, with signal 1 as the lowest bit.
    signals: u64,
}

/// The signals that vsup ignores. Cached, because the set does not grow after startup.
static IGNORED_SIGNALS: LazyLock<u64> =
    LazyLock::new(|| super::proc::ignored_signals().unwrap_or(u64::MAX));

/// Like `fork`, but starts the child in `cgroup` with its signal handlers reset. This saves the
/// milliseconds that moving the child afterwards would take. Needs Linux 5.7 or later.
unsafe fn clone_into(cgroup: BorrowedFd) -> libc::pid_t {
    const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let flags = CLONE_INTO_CGROUP | CLONE_CLEAR_SIGHAND;
    let exit_signal = libc::SIGCHLD as u64;
    let clone_args: [u64; 11] =
        [flags, 0, 0, 0, exit_signal, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
    // SAFETY: the array is laid out as struct clone_args, and no memory is shared with the child.
    unsafe { libc::syscall(libc::SYS_clone3, &clone_args, size_of_val(&clone_args)) as libc::pid_t }
}

#[cfg(not(any(target_arch = "arm", target_arch = "x86")))]
use libc::{SYS_setgid, SYS_setgroups, SYS_setuid};
#[cfg(any(target_arch = "arm", target_arch = "x86"))]
use libc::{
    SYS_setgid32 as SYS_setgid, SYS_setgroups32 as SYS_setgroups, SYS_setuid32 as SYS_setuid,
};

/// Sets up the forked child and execs the program. Returns only on failure, with `errno` set.
unsafe fn become_program(
    plan: &Plan,
    left: LeftToDo,
    arguments: &[*const c_char],
    environment: &[*const c_char],
) -> Result<std::convert::Infallible, Stage> {
    let check = |failed: bool, stage| if failed { Err(stage) } else { Ok(()) };
    // SAFETY: every pointer comes from `plan` or the two null-terminated arrays, which outlive
    // these calls, and all of the calls are safe between fork and exec.
    unsafe {
        libc::setsid();
        libc::umask(0o022);
        if let Some(cgroup) = left.cgroup {
            check(!write_zero(cgroup.as_raw_fd(), c"cgroup.procs".as_ptr()), Stage::Setup)?;
        }
        if plan.reset_oom_score {
            write_zero(libc::AT_FDCWD, c"/proc/self/oom_score_adj".as_ptr());
        }
        if plan.has_own_devices {
            let _ = super::devices::mount_own();
        }
        for (from, to) in [(plan.input, 0), (plan.output, 1), (plan.errors, 2)] {
            check(libc::dup2(from.as_raw_fd(), to) < 0, Stage::Setup)?;
        }
        // Mark all other descriptors close-on-exec. vsup's own already are, but those that it
        // inherited may not be.
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) < 0 {
            for fd in 3..256 {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
        }
        for &(resource, rlim_cur, rlim_max) in &plan.limits {
            let limit = libc::rlimit64 { rlim_cur, rlim_max };
            check(libc::setrlimit64(resource as _, &limit) < 0, Stage::Limits)?;
        }
        // Use raw system calls: the C library's wrappers would signal the parent's threads, which
        // the child does not have.
        if let Some(Account { uid, gid, groups }) = plan.account {
            check(libc::syscall(SYS_setgroups, groups.len(), groups.as_ptr()) < 0, Stage::Account)?;
            check(libc::syscall(SYS_setgid, *gid) < 0, Stage::Account)?;
            check(libc::syscall(SYS_setuid, *uid) < 0, Stage::Account)?;
        }
        check(libc::chdir(plan.directory.as_ptr()) < 0, Stage::Directory)?;
        // Reset the signals to their default action (an all-zero `sigaction`). Use the raw system
        // call, because the C library refuses the two signals that it reserves.
        let default = [0_u64; 4];
        let none = std::ptr::null::<u64>();
        for signal in (1..=64).filter(|signal| left.signals >> (signal - 1) & 1 == 1) {
            libc::syscall(libc::SYS_rt_sigaction, signal, &default, none, 8);
        }
        let _ = SigSet::empty().thread_set_mask();

        let mut cause = Errno::ENOENT;
        for program in &plan.programs {
            libc::execve(program.as_ptr(), arguments.as_ptr(), environment.as_ptr());
            if !matches!(Errno::last(), Errno::ENOENT | Errno::ENOTDIR) {
                cause = Errno::last();
            }
        }
        cause.set();
        Err(Stage::Exec)
    }
}

unsafe fn write_zero(directory: c_int, path: *const c_char) -> bool {
    // SAFETY: the caller passes a C string, and the buffer written holds the one byte.
    unsafe {
        let file = libc::openat(directory, path, libc::O_WRONLY | libc::O_CLOEXEC);
        file >= 0 && libc::write(file, c"0".as_ptr().cast(), 1) == 1
    }
}
