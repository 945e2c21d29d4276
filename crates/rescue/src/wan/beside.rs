//! One UDP or TCP port that bypasses the box's routes and firewall, by using a packet socket on the
//! WAN's link.
//!
//! The socket borrows the link's MAC and address, receives only copies of incoming packets, and
//! changes nothing in the kernel, so there is nothing to undo.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use etherparse::EtherType;
use nix::sys::socket::{self, LinkAddr, MsgFlags};
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use vsup_host::sys::fd;

use super::frames;
use super::frames::{Frame, Mac, Received};
use super::path::NextHop;
use super::uplink::is_link_local;

/// How many packets may wait for the next hop's MAC. This is enough for the fragments of one IKE
/// message.
const MAX_WAITING: usize = 16;
const PROBE_WAIT: Duration = Duration::from_millis(100);

pub struct BypassSocket {
    socket: AsyncFd<OwnedFd>,
    pub local: SocketAddr,
    next_hop: NextHop,
    next_hop_mac: Option<Mac>,
    /// Packets that wait until the next hop has answered with its MAC.
    waiting: Vec<Vec<u8>>,
    /// The receive buffer. It is 64 KiB, since a network card may join TCP segments into one large
    /// packet.
    buffer: Vec<u8>,
}

impl BypassSocket {
    pub fn open(local: SocketAddr, next_hop: NextHop) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        socket.attach_filter(&filter(local.port()))?;
        // Bind to all protocols, since such a socket gets frames before a VRF or an ingress filter
        // does.
        socket::bind(
            socket.as_raw_fd(),
            &fd::link_address(next_hop.link, libc::ETH_P_ALL as u16, [0; 6])?,
        )?;
        let socket = fd::watch_readable(socket.into())?;
        Ok(Self {
            socket,
            local,
            next_hop,
            next_hop_mac: None,
            waiting: Vec::new(),
            buffer: vec![0; 1 << 16],
        })
    }

    /// Sends an IP packet to the next hop.
    pub fn send(&mut self, bytes: Vec<u8>) {
        let protocol = if self.local.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
        // A link with no MAC, such as PPP, needs no lookup of the next hop's MAC, so send at once
        // to an all-zero address.
        let next_hop_mac = match self.next_hop_mac {
            None if self.own().is_none() => Some([0; 6]),
            known => known,
        };
        match next_hop_mac {
            Some(to) => self.write(Some(Frame { protocol, to, bytes })),
            None => {
                self.waiting.truncate(MAX_WAITING - 1);
                self.waiting.insert(0, bytes);
                self.ask_for_next_hop();
            }
        }
    }

    pub fn ask_for_next_hop(&self) {
        self.write(self.own().and_then(|own| frames::question(own, self.next_hop.address)));
    }

    /// Waits for the next IP packet to this socket's address and port or, if that address is
    /// link-local, for the next router advertisement. Meanwhile, answers ARP and neighbour discovery
    /// requests for the address, since the box's firewall may drop them. Safe to cancel.
    pub async fn receive(&mut self) -> Vec<u8> {
        loop {
            let read = |socket: &OwnedFd| {
                Ok(socket::recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut self.buffer)?)
            };
            // Ignore an error: it can only mean that the link went down, and the kernel reports
            // that once.
            let Ok((length, Some(link))) = self.socket.async_io(Interest::READABLE, read).await
            else {
                continue;
            };
            let protocol = EtherType(u16::from_be(link.protocol()));
            let sender = link.addr().unwrap_or_default();
            match frames::read(protocol, sender, &self.buffer[..length]) {
                Some(Received::ForPort(to)) if to == self.local => {
                    return self.buffer[..length].to_vec();
                }
                Some(Received::RouterAdvertisement) if is_link_local(self.local.ip()) => {
                    return self.buffer[..length].to_vec();
                }
                Some(Received::Question { from, wanted, mac }) => {
                    // Answer a request for this socket's address even if it does not come from the
                    // next hop's address, since a router may ask from any of its addresses.
                    if wanted == self.local.ip() && from != wanted && !from.is_unspecified() {
                        self.write(self.own().and_then(|own| frames::answer(own, (from, mac))));
                    }
                    self.learn(from, mac);
                }
                Some(Received::Answer { address, mac }) => self.learn(address, mac),
                Some(Received::ForPort(_) | Received::RouterAdvertisement) | None => {}
            }
        }
    }

    fn learn(&mut self, address: IpAddr, mac: Mac) {
        if address == self.next_hop.address {
            self.next_hop_mac = Some(mac);
            while let Some(packet) = self.waiting.pop() {
                self.send(packet);
            }
        }
    }

    /// The socket's own address and MAC. The MAC is read anew each time, since a bridge or a bond
    /// changes its MAC with its ports.
    pub fn own(&self) -> Option<(IpAddr, Mac)> {
        // Read the address as a `SockaddrStorage`. The kernel leaves out the unused end of the
        // address, and reading it directly as a `LinkAddr` would fail on the short length.
        let name = socket::getsockname::<socket::SockaddrStorage>(self.socket.as_raw_fd()).ok()?;
        let link = name.as_link_addr()?;
        if link.hatype() != libc::ARPHRD_ETHER {
            return None;
        }
        Some((self.local.ip(), link.addr()?))
    }

    /// Sends a frame. A frame that cannot be sent is dropped, as on any link.
    pub fn write(&self, frame: Option<Frame>) {
        if let Some(Frame { protocol, to, bytes }) = frame
            && let Ok(to) = fd::link_address(self.next_hop.link, protocol.0, to)
        {
            let _ = socket::sendto(self.socket.as_raw_fd(), &bytes, &to, MsgFlags::empty());
        }
    }
}

/// Whether another host on `link` already uses `address`, judged by an ARP probe (RFC 5227). Always
/// false for IPv6 addresses, which are not reassigned from host to host.
pub async fn is_taken(link: u32, address: IpAddr) -> bool {
    let nobody = Ipv4Addr::UNSPECIFIED.into();
    address.is_ipv4() && answers(nobody, NextHop { link, address }).await == Some(true)
}

/// Whether `neighbour` answers ARP or neighbour discovery. `None` if the packet socket for asking
/// cannot be opened.
pub async fn answers(local: IpAddr, neighbour: NextHop) -> Option<bool> {
    let mut beside = BypassSocket::open((local, 0).into(), neighbour).ok()?;
    for _ in 0..2 {
        beside.ask_for_next_hop();
        let _ = tokio::time::timeout(PROBE_WAIT, beside.receive()).await;
    }
    Some(beside.next_hop_mac.is_some())
}

/// A BPF filter that keeps the box's other traffic off the socket. It passes ARP, neighbour and
/// router discovery, and packets to `port`, if they are addressed to this host on this VLAN.
fn filter(port: u16) -> [SockFilter; 24] {
    use libc::{
        BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD,
        BPF_LDX, BPF_MSH, BPF_RET, BPF_W,
    };
    const ACCEPT: u8 = 22;
    const DROP: u8 = 23;
    const VLAN_ID: i32 = 0xfff;
    const ROUTER_ADVERTISEMENT: i32 = 134;
    const NEIGHBOUR_ADVERTISEMENT: i32 = 136;
    let op = |code: u32, value: u32| SockFilter::new(code as u16, 0, 0, value);
    let ancillary = |field: i32| op(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + field) as u32);
    let jump = |at: u8, test: u32, value: i32, yes: u8, no: u8| {
        SockFilter::new((BPF_JMP | test) as u16, yes - at - 1, no - at - 1, value as u32)
    };
    [
        // A port's socket also gets the frames of each VLAN on that port, with the tag set aside.
        ancillary(libc::SKF_AD_VLAN_TAG_PRESENT),
        jump(1, BPF_JEQ, 0, 4, 2),
        ancillary(libc::SKF_AD_VLAN_TAG),
        jump(3, BPF_JSET, VLAN_ID, DROP, 4),
        ancillary(libc::SKF_AD_PKTTYPE),
        jump(5, BPF_JGT, libc::PACKET_MULTICAST.into(), DROP, 6),
        ancillary(libc::SKF_AD_PROTOCOL),
        jump(7, BPF_JEQ, libc::ETH_P_ARP, ACCEPT, 8),
        jump(8, BPF_JEQ, libc::ETH_P_IP, 9, 12),
        // For IPv4, load the length of the IP header, and then the destination port that follows
        // it.
        op(BPF_LDX | BPF_B | BPF_MSH, 0),
        op(BPF_LD | BPF_H | BPF_IND, 2),
        jump(11, BPF_JEQ, port.into(), ACCEPT, DROP),
        jump(12, BPF_JEQ, libc::ETH_P_IPV6, 13, DROP),
        // For IPv6, load the next-header field, and then the destination port or the ICMPv6 type.
        op(BPF_LD | BPF_B | BPF_ABS, 6),
        jump(14, BPF_JEQ, libc::IPPROTO_UDP, 16, 15),
        jump(15, BPF_JEQ, libc::IPPROTO_TCP, 16, 18),
        op(BPF_LD | BPF_H | BPF_ABS, 42),
        jump(17, BPF_JEQ, port.into(), ACCEPT, DROP),
        jump(18, BPF_JEQ, libc::IPPROTO_ICMPV6, 19, DROP),
        op(BPF_LD | BPF_B | BPF_ABS, 40),
        jump(20, BPF_JGE, ROUTER_ADVERTISEMENT, 21, DROP),
        jump(21, BPF_JGT, NEIGHBOUR_ADVERTISEMENT, DROP, ACCEPT),
        op(BPF_RET, u32::MAX),
        op(BPF_RET, 0),
    ]
}
