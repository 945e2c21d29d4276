//! UDP to one host, through the kernel's stack or bypassing it with a packet socket.
//!
//! Both sockets receive at all times. Packets are sent through the kernel's stack until that is
//! refused or goes unanswered, and then through the packet socket.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::UdpSocket;
use vsup_model::route::Way;

use super::beside::BypassSocket;
use super::frames;
use super::gauge::Gauge;
use super::path::Path;

/// The least time between two switches between the kernel's stack and the packet socket for
/// sending. It makes the fragments of one retransmission cause only one switch.
const MIN_TURN: Duration = Duration::from_millis(300);
/// How many digests of received packets are kept, to drop a packet that arrives on both sockets.
/// This is more packets than either socket's buffer holds.
const REMEMBERED: usize = 512;

pub struct Udp {
    remote: IpAddr,
    socket: UdpSocket,
    beside: Option<BypassSocket>,
    way: Way,
    last_turn: Option<Instant>,
    /// The digests of packets that have so far arrived on only one of the two sockets.
    unmatched: VecDeque<(Way, u64)>,
    buffer: Vec<u8>,
    gauge: Rc<Gauge>,
}

impl Udp {
    pub fn open(path: Path, gauge: Rc<Gauge>) -> io::Result<Self> {
        let local = SocketAddr::new(path.local, 0);
        let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
        // Allow binding to an address in a VRF, which the kernel does not count as local. The bind
        // also reserves the port for the packet socket.
        socket.set_freebind_v4(true)?;
        socket.bind(&local.into())?;
        let socket = UdpSocket::from_std(socket.into())?;
        let local = socket.local_addr()?;
        let beside = path.next_hop.and_then(|next_hop| BypassSocket::open(local, next_hop).ok());
        let way = if beside.is_some() { path.first } else { Way::Box };
        Ok(Self {
            remote: path.remote,
            socket,
            beside,
            way,
            last_turn: None,
            unmatched: VecDeque::new(),
            buffer: vec![0; 1 << 16],
            gauge,
        })
    }

    pub fn way(&self) -> Way {
        self.way
    }

    pub fn send(&mut self, port: u16, payload: &[u8]) {
        let to = SocketAddr::new(self.remote, port);
        self.gauge.count_datagram(self.remote, payload);
        if self.way == Way::Box {
            let sent = SockRef::from(&self.socket).send_to(payload, &to.into());
            if self.beside.is_some()
                && sent.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock)
            {
                self.way = Way::Beside;
            }
        }
        if self.way == Way::Beside
            && let Some(beside) = &mut self.beside
            && let Some(packet) = frames::udp(beside.local, to, payload)
        {
            beside.send(packet);
        }
    }

    /// Switches sending between the kernel's stack and the packet socket, if both exist and the
    /// last switch is not too recent. Call this before a request is sent again.
    pub fn went_unanswered(&mut self) {
        let is_due = self.last_turn.is_none_or(|at| at.elapsed() >= MIN_TURN);
        if is_due && let Some(beside) = &self.beside {
            self.way = if self.way == Way::Box { Way::Beside } else { Way::Box };
            self.last_turn = Some(Instant::now());
            // Look up the gateway's MAC again, since the gateway may have been replaced.
            beside.ask_for_next_hop();
        }
    }

    /// The next datagram, with the port that it came from. Safe to cancel.
    pub async fn receive(&mut self) -> (u16, Vec<u8>) {
        loop {
            let (way, from, payload) = tokio::select! {
                received = self.socket.recv_from(&mut self.buffer) => match received {
                    Ok((length, from)) => (Way::Box, from, self.buffer[..length].to_vec()),
                    Err(_) => continue,
                },
                Some(packet) = async { Some(self.beside.as_mut()?.receive().await) } => {
                    let Some((from, _, payload)) = frames::datagram(&packet) else { continue };
                    (Way::Beside, from, payload.to_vec())
                }
            };
            if from.ip() == self.remote && !self.came_the_other_way(way, &payload) {
                self.gauge.count_datagram(self.remote, &payload);
                return (from.port(), payload);
            }
        }
    }

    fn came_the_other_way(&mut self, way: Way, payload: &[u8]) -> bool {
        let digest = digest(payload);
        let duplicate = self.unmatched.iter().position(|&(earlier_way, earlier_digest)| {
            earlier_way != way && earlier_digest == digest
        });
        if let Some(index) = duplicate {
            self.unmatched.remove(index);
            return true;
        }
        self.unmatched.truncate(REMEMBERED - 1);
        self.unmatched.push_front((way, digest));
        false
    }
}

pub fn digest(payload: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    payload.hash(&mut hasher);
    hasher.finish()
}
