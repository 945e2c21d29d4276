//! The program's entry point, in place of Rust's own. That one reads `/proc` and maps a signal stack
//! for each thread, only to word a stack overflow, and takes a tenth of the time of `vsup status`.

use nix::sys::signal::{SIGPIPE, SigHandler, signal};

/// Defines the C `main`. Only glibc hands the arguments to the standard library by itself.
macro_rules! entry_point {
    ($run:path) => {
        #[cfg(all(target_env = "gnu", not(test)))]
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        extern "C" fn main() -> libc::c_int {
            $crate::sys::entry::enter($run)
        }

        #[cfg(not(all(target_env = "gnu", not(test))))]
        fn main() {
            $crate::sys::entry::enter($run)
        }
    };
}
pub(crate) use entry_point;

/// Does the rest of what Rust's entry point does.
pub fn enter(run: fn() -> u8) -> ! {
    for standard in 0..=2 {
        // SAFETY: the path is a C string. A new descriptor takes the lowest number free, so no
        // file of vsup's can later be mistaken for this stream.
        unsafe {
            if libc::fcntl(standard, libc::F_GETFD) < 0
                && libc::open(c"/dev/null".as_ptr(), libc::O_RDWR) < 0
            {
                libc::abort();
            }
        }
    }
    // SAFETY: no handler is installed. A write to a closed pipe then fails like any other.
    let _ = unsafe { signal(SIGPIPE, SigHandler::SigIgn) };
    std::process::exit(run().into())
}
