//! Thin wrappers around Linux. The only `unsafe` is here.
#![allow(unsafe_code)]

pub mod clock;
pub mod devices;
pub mod fd;
pub mod fork;
pub mod oom;
pub mod proc;

use std::time::Duration;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SIGHUP, SIGINT, SIGTERM, SigSet};

/// Runs a daemon's main future, and its tasks, on this one thread.
pub fn run_daemon<T>(main: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    prepare_daemon();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_start(leave_signals_to_main)
        .thread_keep_alive(Duration::MAX)
        .build()?;
    start_blocking_pool(&runtime).context("cannot start a thread")?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, main);
    // A thread that is stuck on a disk must not keep the process.
    runtime.shutdown_background();
    outcome
}

/// When the kernel refuses a thread, tokio queues blocking work if its pool has a thread, and panics
/// if it has none. So the pool gets one now, and its threads never expire. The name lookups of
/// tokio and reqwest use the same pool.
fn start_blocking_pool(runtime: &tokio::runtime::Runtime) -> std::io::Result<()> {
    // Try a plain thread first: if the kernel refuses it, that is an error to report, not a panic.
    let _ = std::thread::Builder::new().spawn(|| {})?.join();
    drop(runtime.spawn_blocking(|| {}));
    Ok(())
}

pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // Small stacks share page tables, which every fork copies.
    let thread = std::thread::Builder::new().name(name.into()).stack_size(256 << 10).spawn(|| {
        leave_signals_to_main();
        work();
    });
    thread.map(drop)
}

/// The signals with which an init tells a daemon what to do.
pub fn init_signals() -> SigSet {
    SigSet::from_iter([SIGHUP, SIGINT, SIGTERM])
}

/// An exec loses a signal that was caught but not yet handled. So only the main thread takes the
/// init's signals, and it blocks them before an exec.
fn leave_signals_to_main() {
    let _ = init_signals().thread_block();
}

/// Sets up a process that runs for years with many children.
fn prepare_daemon() {
    // An arena for each thread costs more memory than the threads' few allocations.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt only sets a tunable of the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    #[cfg(target_env = "gnu")]
    if cfg!(target_feature = "crt-static") {
        use_built_in_resolvers();
    }
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        // Once there are threads, each doubling of the table of descriptors stalls for 10 ms.
        fd::make_room(hard.min(4096) as _);
    }
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}

/// A static glibc would load the modules that nsswitch.conf names, which are made for the host's
/// own glibc and can crash another. So use only `files` and `dns`, which are built in.
#[cfg(target_env = "gnu")]
fn use_built_in_resolvers() {
    use libc::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: both are C strings that last, and no other thread is looking anything up yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
