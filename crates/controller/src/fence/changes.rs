//! Watches netlink for changes to the controller's nftables table (the fence), such as
//! `nft flush ruleset`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, sockopt,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use vsup_host::sys::fd;

use super::rules::TABLE;

const GROUPS: u32 = 1 << (libc::NFNLGRP_NFTABLES - 1);
/// The type of the netlink message that ends each nftables transaction. The message arrives in a
/// datagram of its own.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
const MESSAGE_TYPE: std::ops::Range<usize> = 4..6;
/// The size of the receive buffer. It is large because the kernel reports each element of an
/// nftables set. The memory is in use only while reports are unread.
const QUEUE_BYTES: usize = 64 << 20;

pub struct TableChanges {
    socket: AsyncFd<OwnedFd>,
    /// Whether the transaction being read has already been counted as a change to the table.
    is_counted: bool,
}

impl TableChanges {
    pub fn subscribe() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let protocol = SockProtocol::NetlinkNetFilter;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, GROUPS))?;
        // A container may not force a buffer above the host's limit, so fall back to an ordinary
        // request.
        socket::setsockopt(&socket, sockopt::RcvBufForce, &QUEUE_BYTES)
            .or_else(|_| socket::setsockopt(&socket, sockopt::RcvBuf, &QUEUE_BYTES))?;
        Ok(Self { socket: fd::watch_readable(socket)?, is_counted: false })
    }

    /// Waits until a transaction changes the controller's nftables table. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<()> {
        let read = |socket: &OwnedFd| match count_waiting(socket, &mut self.is_counted)? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        };
        self.socket.async_io(Interest::READABLE | Interest::ERROR, read).await
    }

    /// Returns how many nftables transactions have touched the table since the last call. The
    /// kernel reports a transaction before the `nft` process that made it exits, so a finished run
    /// of `nft` is always counted.
    pub fn take_count(&mut self) -> io::Result<usize> {
        count_waiting(self.socket.get_ref(), &mut self.is_counted)
    }
}

fn count_waiting(socket: &OwnedFd, is_counted: &mut bool) -> io::Result<usize> {
    let mut buffer = [0; 16 << 10];
    let mut count = 0;
    loop {
        let datagram = match socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
            Ok(length) => &buffer[..length],
            Err(Errno::EAGAIN) => return Ok(count),
            // The receive buffer overflowed. Any of the lost reports may have been about the table.
            Err(Errno::ENOBUFS) => {
                count += 1;
                *is_counted = false;
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        if datagram.get(MESSAGE_TYPE) == Some(&NEW_GENERATION.to_ne_bytes()) {
            *is_counted = false;
        } else if !*is_counted && memchr::memmem::find(datagram, TABLE.as_bytes()).is_some() {
            *is_counted = true;
            count += 1;
        }
    }
}
