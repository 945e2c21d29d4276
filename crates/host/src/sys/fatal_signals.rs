//! Keeps process 1 from dying of its own fault, which would panic the kernel.

use std::ffi::{CStr, c_int};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// The whole environment of a process 1 that has started over.
const STARTED_OVER: &CStr = c"VSUP_INIT_STARTED_OVER=1";

pub fn has_started_over() -> bool {
    let name = STARTED_OVER.to_str().ok().and_then(|entry| entry.strip_suffix("=1"));
    name.and_then(std::env::var_os).is_some()
}

/// Has this process [`start_over`] on each signal that reports a fault. A panic ends in one of them.
pub fn start_over_on_fault() -> nix::Result<()> {
    use Signal::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    extern "C" fn handle(_: c_int) {
        start_over()
    }
    let flags = SaFlags::SA_ONSTACK | SaFlags::SA_NODEFER;
    let action = SigAction::new(SigHandler::Handler(handle), flags, SigSet::empty());
    for signal in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
        // SAFETY: the handler makes only calls that are safe in a signal handler.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// Executes this binary anew, as `init`. The process keeps its children. If that fails, it tries
/// again each second, while a hardware watchdog goes unfed.
pub fn start_over() -> ! {
    let arguments = [c"init".as_ptr(), std::ptr::null()];
    let environment = [STARTED_OVER.as_ptr(), std::ptr::null()];
    loop {
        // SAFETY: both arrays hold static C strings, and end in a null pointer.
        unsafe {
            libc::sleep(1);
            for program in [c"/proc/self/exe", c"/sbin/init"] {
                libc::execve(program.as_ptr(), arguments.as_ptr(), environment.as_ptr());
            }
        }
    }
}
