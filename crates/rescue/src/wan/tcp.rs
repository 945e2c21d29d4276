//! TCP to one host, through the kernel's stack or bypassing it with a packet socket.

use std::io;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{self, SocketBuffer};
use smoltcp::wire::{HardwareAddress, IpCidr};
use socket2::{Domain, SockFilter, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::TcpSocket;
use tokio::time::Instant;
use vsup_model::route::Way;

use super::beside::BypassSocket;
use super::gauge::{Counted, Gauge};
use super::path::{NextHop, Path};
use crate::net::Stream;

/// An MTU small enough for any path, even one that drops large packets and sends no ICMP. A stream
/// would stall for good at the first segment that is too large.
const MTU: usize = 640;
const MSS: u32 = 580;
/// The size of the userspace TCP stack's send and receive windows. A larger window would let a
/// burst overflow the packet socket.
const WINDOW_BYTES: usize = 64 << 10;
const CHUNK_BYTES: usize = 16 << 10;

/// The source ports of the connections that bypass the kernel's stack. They lie above those that
/// the kernel picks, so that a routing rule can tell the kernel's resets from the box's traffic.
pub const BESIDE_PORTS: RangeInclusive<u16> = 65000..=65499;
const BIND_TRIES: usize = 20;

pub async fn connect(path: Path, port: u16, gauge: Rc<Gauge>) -> io::Result<Box<dyn Stream>> {
    let stream = gauge.time(open(path, SocketAddr::new(path.remote, port))).await?;
    Ok(Box::new(Counted::new(stream, path.remote, MSS as usize, gauge)))
}

async fn open(path: Path, remote: SocketAddr) -> io::Result<Box<dyn Stream>> {
    let socket = Socket::new(Domain::for_address(remote), Type::STREAM.nonblocking(), None)?;
    // Allow binding to an address in a VRF, which the kernel does not count as local.
    socket.set_freebind_v4(true)?;
    let bind = |port| socket.bind(&SocketAddr::new(path.local, port).into());
    if let (Way::Beside, Some(next_hop)) = (path.first, path.next_hop) {
        if !(0..BIND_TRIES).any(|_| bind(fastrand::u16(BESIDE_PORTS)).is_ok()) {
            bind(0)?;
        }
        return Ok(Box::new(Stack::open(socket, next_hop, remote)?.connect().await?));
    }
    bind(0)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_mss(MSS)?;
    Ok(Box::new(TcpSocket::from_std_stream(socket.into()).connect(remote).await?))
}

/// A userspace TCP stack, for one connection that bypasses the kernel's stack.
struct Stack {
    link: Link,
    interface: Interface,
    sockets: SocketSet<'static>,
    connection: SocketHandle,
    began: Instant,
    _reserved_port: Socket,
}

impl Stack {
    fn open(port: Socket, next_hop: NextHop, remote: SocketAddr) -> io::Result<Self> {
        // The kernel also receives this connection's segments, and would reset a connection that it
        // does not know. Prevent the reset with a listening kernel socket whose filter discards
        // every segment.
        port.attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)])?;
        port.listen(1)?;
        let local = port.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidInput)?;
        let mut link = Link { beside: BypassSocket::open(local, next_hop)?, received: None };

        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = fastrand::u64(..);
        let mut interface = Interface::new(config, &mut link, smoltcp::time::Instant::ZERO);
        // A prefix of 0 puts every host on the link, so the stack needs no route.
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(local.ip().into(), 0)]));
        let buffer = || SocketBuffer::new(vec![0; WINDOW_BYTES]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_congestion_control(tcp::CongestionControl::Reno);
        socket.connect(interface.context(), remote, local).map_err(io::Error::other)?;
        let mut sockets = SocketSet::new(Vec::new());
        let connection = sockets.add(socket);
        let began = Instant::now();
        Ok(Self { link, interface, sockets, connection, began, _reserved_port: port })
    }

    async fn connect(mut self) -> io::Result<DuplexStream> {
        while !self.socket().may_send() {
            if !self.socket().is_open() {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            self.turn().await;
        }
        let (near, far) = tokio::io::duplex(CHUNK_BYTES);
        tokio::task::spawn_local(async move {
            let _ = self.copy(far).await;
            self.socket().abort();
            self.poll();
        });
        Ok(near)
    }

    /// Copies both ways between `stream` and the connection, until either side ends.
    async fn copy(&mut self, stream: DuplexStream) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut outgoing = vec![0; CHUNK_BYTES];
        let mut incoming = vec![0; CHUNK_BYTES];
        while self.socket().may_recv() {
            let room = (WINDOW_BYTES - self.socket().send_queue()).min(CHUNK_BYTES);
            let waiting = self.socket().peek_slice(&mut incoming).map_err(io::Error::other)?;
            tokio::select! {
                () = self.turn() => {}
                count = reader.read(&mut outgoing[..room]), if room > 0 => match count? {
                    0 => break,
                    count => _ = self.socket().send_slice(&outgoing[..count]),
                },
                count = writer.write(&incoming[..waiting]), if waiting > 0 => {
                    _ = self.socket().recv_slice(&mut incoming[..count?]);
                }
            }
        }
        Ok(())
    }

    /// Runs one step of the TCP stack: sends the segments that are due, then waits for the next
    /// packet or timer and handles it. Safe to cancel.
    async fn turn(&mut self) {
        let wait = self.poll();
        self.link.received = tokio::time::timeout(wait, self.link.beside.receive()).await.ok();
        self.poll();
    }

    /// Lets the TCP stack handle a received packet and send what is due. Returns the time until the
    /// stack's next timer.
    fn poll(&mut self) -> Duration {
        let now = smoltcp::time::Instant::ZERO + self.began.elapsed().into();
        self.interface.poll(now, &mut self.link, &mut self.sockets);
        self.interface.poll_delay(now, &self.sockets).map_or(Duration::MAX, Duration::from)
    }

    fn socket(&mut self) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(self.connection)
    }
}

struct Link {
    beside: BypassSocket,
    received: Option<Vec<u8>>,
}

struct Received(Vec<u8>);

impl phy::Device for Link {
    type RxToken<'a> = Received;
    type TxToken<'a> = &'a mut BypassSocket;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Received, &mut BypassSocket)> {
        Some((Received(self.received.take()?), &mut self.beside))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut BypassSocket> {
        Some(&mut self.beside)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // Do not verify received TCP checksums: with offloading they may not be filled in yet, and
        // TLS checks integrity itself.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Received {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut BypassSocket {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut packet = vec![0; length];
        let outcome = fill(&mut packet);
        self.send(packet);
        outcome
    }
}
