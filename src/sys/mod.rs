//! Thin wrappers around Linux. The only `unsafe` is here.
#![allow(unsafe_code)]

pub mod clock;
pub mod fd;
pub mod fork;
pub mod proc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Sets up a process that runs for years with many children.
pub fn prepare_daemon() {
    // An arena for each thread costs more memory than the threads' few allocations.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt only sets a tunable of the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    // Whoever started vsup may have blocked the signals that it lives by.
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}
