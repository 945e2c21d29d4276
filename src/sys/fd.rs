//! Descriptors that no safe wrapper provides.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// For files in /proc that report a change as a priority event.
pub fn watch_changes(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: as in `watch_readable`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::PRIORITY) }?)
}

/// Grows this process's table of descriptors, which never shrinks.
pub fn make_room(count: i32) {
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    drop(unsafe { owned(libc::fcntl(0, libc::F_DUPFD_CLOEXEC, count - 1)) });
}

pub fn xfrm_socket() -> io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    unsafe { owned(libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_XFRM)) }
}

/// `result` must come from a system call that opens a descriptor.
pub(super) unsafe fn owned(result: i32) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: nothing else owns a descriptor that was just opened.
    Ok(unsafe { OwnedFd::from_raw_fd(result) })
}
