//! UDP port 8470, which takes the branches' beats, the members' gossip and the peers' questions.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::rc::Rc;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::watch;
use vsup_model::endpoint::HostPort;
use vsup_model::heartbeat::{Handle, PORT};
use vsup_model::snapshot::Controller;
use vsup_rescue::net;

use crate::enrolment::BranchId;
use crate::gossip::Gossip;
use crate::peers::Peers;
use crate::responder::Gateway;
use crate::{beats, gossip};

/// Holds the beats of about two seconds, in a fleet of a million.
const BUFFER_BYTES: usize = 4 << 20;

/// The review's way to what the other controllers have heard.
pub struct Others {
    questions: watch::Sender<Vec<BranchId>>,
    gossip: Rc<Gossip>,
}

impl Others {
    /// Asks when they have last heard from these branches.
    pub fn ask(&self, branches: Vec<BranchId>) {
        if !branches.is_empty() {
            self.questions.send_replace(branches);
        }
    }

    pub fn gossip(&self) -> Rc<Gossip> {
        self.gossip.clone()
    }

    /// Whether every beat that a running member takes becomes known here.
    pub fn are_all_heard(&self) -> bool {
        self.gossip.hears_all()
    }
}

/// Serves the port, if the config has a use for it.
pub fn start(gateway: &Rc<Gateway>) -> Others {
    let config = &gateway.config;
    let (questions, asked) = watch::channel(Vec::new());
    let gossip = Rc::new(Gossip::new(gateway.clone()));
    let has_others = !config.peers.is_empty() || config.database.is_some();
    if config.heartbeat.is_some() || (config.check_in.is_some() && has_others) {
        tokio::task::spawn_local(serve(gateway.clone(), gossip.clone(), asked));
    }
    Others { questions, gossip }
}

/// Binds a port on all addresses, of both families where the host has IPv6.
pub fn bind_any(kind: Type, port: u16) -> io::Result<Socket> {
    let bind = |address: IpAddr| {
        let address = SocketAddr::new(address, port);
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(kind == Type::STREAM)?;
        socket.bind(&address.into()).map(|()| socket)
    };
    bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))
}

/// The addresses at which these controllers have this port.
pub async fn addresses_of(controllers: Vec<Controller>) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for controller in controllers {
        let target = HostPort { host: controller.address, port: PORT };
        addresses.extend(net::addresses(&target).await.unwrap_or_default());
    }
    addresses
}

async fn serve(gateway: Rc<Gateway>, gossip: Rc<Gossip>, asked: watch::Receiver<Vec<BranchId>>) {
    let loss = if gateway.config.heartbeat.is_some() {
        "no heartbeat arrives by UDP"
    } else {
        "peers cannot vouch for a branch"
    };
    let bind =
        async || bind().map_err(|error| format!("{loss}: cannot use UDP port {PORT}: {error}"));
    let socket = gateway.warnings.retry("peers", bind).await;
    let peers = Peers::new(gateway.clone());
    let listen = async {
        let mut buffer = [0; 2048];
        loop {
            let received = socket.async_io(Interest::READABLE, || receive(&socket, &mut buffer));
            let Ok((length, sender)) = received.await else { continue };
            let datagram = &buffer[..length];
            let answer = if Handle::of(datagram).is_some() {
                beats::answer(&gateway, datagram, "udp")
            } else if let Some(gossiped) = datagram.strip_prefix(gossip::MARK) {
                gossip.take(gossiped);
                None
            } else {
                peers.take(datagram)
            };
            if let Some(answer) = answer {
                sender.answer(&socket, &answer);
            }
        }
    };
    tokio::join!(
        listen,
        peers.ask(&socket, asked),
        peers.pass_on_summonses(&socket),
        gossip.tell(&socket)
    );
}

fn bind() -> io::Result<UdpSocket> {
    let socket = UdpSocket::from_std(bind_any(Type::DGRAM, PORT)?.into())?;
    // Going past `net.core.rmem_max` needs a right that a container may lack.
    setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &BUFFER_BYTES))?;
    if socket.local_addr()?.is_ipv6() {
        setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
    } else {
        setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
    }
    Ok(socket)
}

/// Who has sent a datagram, and to which of this host's addresses. A NAT or a firewall passes an
/// answer only from that one.
struct Sender {
    address: Option<SockaddrStorage>,
    called: Option<ControlMessageOwned>,
}

fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<(usize, Sender)> {
    let mut control = nix::cmsg_space!(libc::in6_pktinfo);
    let mut parts = [IoSliceMut::new(buffer)];
    let message = recvmsg(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
    Ok((message.bytes, Sender { address: message.address, called: message.cmsgs()?.next() }))
}

impl Sender {
    fn answer(mut self, socket: &UdpSocket, answer: &[u8]) {
        // The routing table chooses the link, which need not be the one that the datagram came by.
        let source = match &mut self.called {
            Some(ControlMessageOwned::Ipv4PacketInfo(info)) => {
                info.ipi_ifindex = 0;
                Some(ControlMessage::Ipv4PacketInfo(info))
            }
            Some(ControlMessageOwned::Ipv6PacketInfo(info)) => {
                info.ipi6_ifindex = 0;
                Some(ControlMessage::Ipv6PacketInfo(info))
            }
            _ => None,
        };
        let parts = [IoSlice::new(answer)];
        // The sender asks again if the answer is lost.
        let _ = sendmsg(
            socket.as_raw_fd(),
            &parts,
            source.as_slice(),
            MsgFlags::empty(),
            self.address.as_ref(),
        );
    }
}
