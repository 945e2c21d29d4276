//! Thin wrappers around Linux system calls. This is the only module in vsup that may use `unsafe`.
#![allow(unsafe_code)]

pub mod clock;
pub mod devices;
pub mod fatal_signals;
pub mod fd;
pub mod fork;
pub mod oom;
pub mod proc;
pub mod watchdog;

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
    // Do not wait for blocking threads, because one that is stuck on a disk would prevent the exit.
    runtime.shutdown_background();
    outcome
}

/// Starts one thread in tokio's blocking pool, whose threads never expire. If the kernel later
/// refuses a new thread, tokio then queues the work; with an empty pool it would panic. DNS lookups
/// by tokio and reqwest use this pool too.
fn start_blocking_pool(runtime: &tokio::runtime::Runtime) -> std::io::Result<()> {
    // Try a plain thread first: if the kernel refuses it, that is an error to report, not a panic.
    let _ = std::thread::Builder::new().spawn(|| {})?.join();
    drop(runtime.spawn_blocking(|| {}));
    Ok(())
}

pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // Use a small stack: small stacks share page tables, so each fork has fewer to copy.
    let thread = std::thread::Builder::new().name(name.into()).stack_size(256 << 10).spawn(|| {
        leave_signals_to_main();
        work();
    });
    thread.map(drop)
}

/// The signals by which an init system stops a daemon (SIGTERM, SIGINT) or reloads it (SIGHUP).
pub fn init_signals() -> SigSet {
    SigSet::from_iter([SIGHUP, SIGINT, SIGTERM])
}

/// Blocks the stop and reload signals on this thread, so that only the main thread receives them.
/// The main thread can then keep them pending across an exec by blocking them too. A signal that
/// another thread had caught just before the exec would be lost.
fn leave_signals_to_main() {
    let _ = init_signals().thread_block();
}

/// Returns freed memory to the kernel, after work that needed much of it.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim touches only memory that the allocator holds as free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Tunes the allocator, the limit on open files and the umask for a daemon that runs for years and
/// has many children.
fn prepare_daemon() {
    // Use one malloc arena. An arena per thread would cost more memory than the threads allocate.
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
        // Grow the descriptor table before any thread starts. With threads, each doubling of the
        // table stalls for 10 ms.
        fd::make_room(hard.min(4096) as _);
    }
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}

/// Makes host name lookups use only glibc's built-in `files` and `dns` sources. A static glibc
/// would otherwise load the modules that nsswitch.conf names, which are built for the host's own
/// glibc and can crash a different version.
#[cfg(target_env = "gnu")]
fn use_built_in_resolvers() {
    use libc::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: both arguments are static C strings, and no other thread is looking up a name yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
