//! File descriptor operations for which no library provides a safe wrapper.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::socket::{LinkAddr, SockaddrLike};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Registers `fd` with tokio for priority events, which is how some files in /proc report a change.
pub fn watch_changes(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and refers to the same file for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::PRIORITY) }?)
}

/// Grows this process's table of file descriptors to hold `count` entries, by briefly opening a
/// descriptor with a high number. The kernel never shrinks the table again.
pub fn make_room(count: i32) {
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    drop(unsafe { owned(libc::fcntl(0, libc::F_DUPFD_CLOEXEC, count - 1)) });
}

pub fn xfrm_socket() -> io::Result<OwnedFd> {
    let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
    // SAFETY: the call takes no pointers, and returns a new descriptor.
    unsafe { owned(libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_XFRM)) }
}

/// A new TUN device, which lasts as long as its descriptor. It reads and writes bare IP packets.
pub fn tun(name: &str) -> io::Result<OwnedFd> {
    let mut options = std::fs::File::options();
    let file =
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *place = byte as _;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
    // SAFETY: the call reads and writes only the `ifreq` that it is given.
    nix::errno::Errno::result(unsafe {
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request)
    })?;
    Ok(file.into())
}

/// Builds the address for a packet socket from an interface index, an EtherType and a MAC. The MAC
/// is the destination's, and matters only for sending.
pub fn link_address(link: u32, protocol: u16, mac: [u8; 6]) -> io::Result<LinkAddr> {
    let mut sll_addr = [0; 8];
    sll_addr[..6].copy_from_slice(&mac);
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: link as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr,
    };
    // SAFETY: the pointer is to a whole `sockaddr_ll`, which is copied.
    let address = unsafe { LinkAddr::from_raw((&raw const address).cast(), None) };
    address.ok_or(io::ErrorKind::InvalidInput.into())
}

/// Takes ownership of the descriptor that a system call returned, or returns the call's error.
/// `result` must come from a system call that opens a descriptor.
pub(super) unsafe fn owned(result: i32) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: nothing else owns a descriptor that was just opened.
    Ok(unsafe { OwnedFd::from_raw_fd(result) })
}
