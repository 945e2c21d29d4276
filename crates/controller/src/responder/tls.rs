//! The controller's TLS listener: receives IKE and ESP in TLS streams, and hands them to charon as
//! UDP. It also answers the beats that come in such a stream.
//!
//! Each caller appears to charon as a host behind a TUN device. Loopback would not do: the kernel
//! exempts it from IPsec policies, so one branch could spoof another's address.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv4Net};
use socket2::{Domain, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsAcceptor;
use vsup_host::sys::fd;
use vsup_model::heartbeat::Handle;
use vsup_model::text::fingerprint;
use vsup_rescue::ipsec::carrier::NAT_T_PORT;
use vsup_rescue::ipsec::stream::Framed;
use vsup_rescue::net::tls;
use vsup_rescue::wan::frames;

use super::Gateway;
use crate::beats;

const DEVICE: &str = "vsup-tls";
/// The network of the synthetic addresses under which charon sees TLS callers. It lies in a
/// reserved range, so it collides with no real host. The first address is charon's.
const NETWORK: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 84, 0, 1), 16);
const CHARON: SocketAddr = SocketAddr::new(IpAddr::V4(NETWORK.addr()), NAT_T_PORT);

// The most TLS callers without a tunnel that may be connected at once.
const MAX_STRANGERS: usize = 512;
/// How long a TLS caller has to start sending IKE. This is enough even over a satellite link.
const GREETING_TIME: Duration = Duration::from_secs(3);
const HANDSHAKE_TIME: Duration = Duration::from_secs(15);
/// The further time for a caller that has begun IKE, whose round trip may take seconds.
const SLOW_HANDSHAKE_TIME: Duration = Duration::from_secs(20);
const HANDSHAKE_PACKETS: usize = 64;

const QUEUED_PACKETS: usize = 256;

/// The TLS callers, by the address and port that charon sees.
#[derive(Default)]
pub struct Callers(RefCell<HashMap<SocketAddr, Caller>>);

struct Caller {
    address: IpAddr,
    since: Instant,
    /// The queue for charon's replies, once the caller has finished TLS and begun to speak IKE.
    packets: Option<mpsc::Sender<Vec<u8>>>,
    task: AbortHandle,
}

struct Server {
    gateway: Rc<Gateway>,
    device: AsyncFd<OwnedFd>,
    acceptor: TlsAcceptor,
}

pub fn is_synthetic_address(address: IpAddr) -> bool {
    IpNet::from(NETWORK).contains(&address)
}

impl Callers {
    pub fn real_address(&self, stand_in: SocketAddr) -> Option<IpAddr> {
        Some(self.0.borrow().get(&stand_in)?.address)
    }
}

/// Serves TLS callers on `port`. If the port is taken, this only warns, so that branches on UDP are
/// still served.
pub async fn serve(gateway: Rc<Gateway>, port: u16) {
    loop {
        let Err(error) = run(&gateway, port).await;
        gateway.warnings.set("tls", Some(format!("no branch can connect by TLS: {error:#}")));
        for caller in gateway.tls_callers.0.take().values() {
            caller.task.abort();
        }
        sleep(Duration::from_secs(2)).await;
    }
}

async fn run(gateway: &Rc<Gateway>, port: u16) -> Result<Infallible> {
    let listener = listen(Ipv6Addr::UNSPECIFIED.into(), port)
        .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port));
    let listener = listener.with_context(|| format!("cannot listen on TCP port {port}"))?;
    let device = fd::tun(DEVICE).and_then(fd::watch_readable).context("cannot use /dev/net/tun")?;
    let link = gateway.netlink.link_named(DEVICE).await?.context("the TUN device is gone")?;
    gateway.netlink.add_network(&link, NETWORK.into()).await?;
    gateway.netlink.set_up(&link, true).await?;
    let acceptor = tls::acceptor(&gateway.config.own.address)?;
    let server = Rc::new(Server { gateway: gateway.clone(), device, acceptor });
    gateway.warnings.set("tls", None);
    tokio::select! {
        failed = server.hand_out_replies() => failed,
        never = server.accept(listener) => match never {},
    }
}

fn listen(address: IpAddr, port: u16) -> std::io::Result<TcpListener> {
    let address = SocketAddr::new(address, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

impl Server {
    async fn hand_out_replies(&self) -> Result<Infallible> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let read = |device: &OwnedFd| Ok(nix::unistd::read(device, &mut buffer)?);
            let length = self
                .device
                .async_io(Interest::READABLE, read)
                .await
                .context("the TUN device is gone")?;
            if let Some((CHARON, to, packet)) = frames::datagram(&buffer[..length])
                && let Some(Caller { packets: Some(packets), .. }) =
                    self.callers().borrow().get(&to)
            {
                let _ = packets.try_send(packet.to_vec());
            }
        }
    }

    async fn accept(self: &Rc<Self>, listener: TcpListener) -> Infallible {
        let mut strangers = Vec::new();
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            strangers.retain(|stranger| {
                self.callers().borrow().contains_key(stranger) && !self.has_tunnel(*stranger)
            });
            if strangers.len() >= MAX_STRANGERS {
                self.close_one_of(&strangers);
            }
            let address = from.ip().to_canonical();
            let server = self.clone();
            let Some(stand_in) = self.stand_in_for(address) else { continue };
            let task = spawn_local(async move {
                tokio::select! {
                    _ = server.carry(stream, stand_in) => {}
                    () = server.lacks_tunnel(stand_in) => {}
                }
                server.callers().borrow_mut().remove(&stand_in);
            });
            let caller =
                Caller { address, since: Instant::now(), packets: None, task: task.abort_handle() };
            self.callers().borrow_mut().insert(stand_in, caller);
            strangers.push(stand_in);
            tokio::task::yield_now().await;
        }
    }

    /// Makes room for a new TLS caller by closing one that has no tunnel. It prefers a caller that
    /// has not begun IKE within `GREETING_TIME`, and next a caller from the host with the most
    /// callers.
    fn close_one_of(&self, strangers: &[SocketAddr]) {
        let mut callers = self.callers().borrow_mut();
        let mut counts = HashMap::new();
        for stranger in strangers {
            *counts.entry(stranger.ip()).or_insert(0) += 1;
        }
        let worst = strangers.iter().max_by_key(|stranger| {
            let caller = callers.get(stranger)?;
            let is_mute = caller.packets.is_none();
            let age = caller.since.elapsed();
            Some((is_mute && age > GREETING_TIME, counts.get(&stranger.ip()), is_mute, age))
        });
        if let Some(caller) = worst.and_then(|stranger| callers.remove(stranger)) {
            caller.task.abort();
        }
    }

    /// Picks the synthetic address and port under which charon sees a TLS caller. All calls from
    /// one host or /64 get the same address, so that charon's per-address limits apply, and a
    /// branch's second try matches the connection that was loaded after its first.
    fn stand_in_for(&self, address: IpAddr) -> Option<SocketAddr> {
        let hash = match address {
            IpAddr::V4(address) => fingerprint(address.octets()),
            IpAddr::V6(address) => fingerprint(&address.octets()[..8]),
        };
        let host = Ipv4Addr::from_bits(NETWORK.addr().to_bits() + 1 + (hash % 65_000) as u32);
        let mut choices = (0..100).map(|_| SocketAddr::from((host, fastrand::u16(1024..))));
        choices.find(|choice| {
            !self.callers().borrow().contains_key(choice) && !self.has_tunnel(*choice)
        })
    }

    async fn carry(&self, stream: TcpStream, stand_in: SocketAddr) -> std::io::Result<()> {
        let mut stream = Framed::accept(self.acceptor.accept(stream).await?).await?;
        let (packets, mut replies) = mpsc::channel(QUEUED_PACKETS);
        let mut count = 0_usize;
        self.callers()
            .borrow_mut()
            .entry(stand_in)
            .and_modify(|caller| caller.packets = Some(packets));
        loop {
            tokio::select! {
                packet = stream.receive() => {
                    let packet = packet?;
                    count = count.saturating_add(1);
                    if Handle::of(&packet).is_some() && count <= HANDSHAKE_PACKETS {
                        beats::answer(&self.gateway, &packet, "tls").inspect(|answer| stream.send(answer));
                    } else if let Some(packet) = frames::udp(stand_in, CHARON, &packet).filter(|_| count <= HANDSHAKE_PACKETS || self.has_tunnel(stand_in)) {
                        let _ = nix::unistd::write(self.device.get_ref(), &packet);
                    }
                    // Yield now and then, since a caller with many frames already decrypted would
                    // otherwise monopolise the thread.
                    tokio::task::consume_budget().await;
                }
                Some(reply) = replies.recv() => stream.send(&reply),
            }
        }
    }

    /// Waits until a periodic check finds that the TLS caller has no tunnel. Its stream is then
    /// closed, whether it never opened a tunnel, or its branch was revoked or has fallen silent.
    async fn lacks_tunnel(&self, stand_in: SocketAddr) {
        sleep(HANDSHAKE_TIME).await;
        let speaks_ike =
            self.callers().borrow().get(&stand_in).is_some_and(|own| own.packets.is_some());
        if speaks_ike && !self.has_tunnel(stand_in) {
            sleep(SLOW_HANDSHAKE_TIME).await;
        }
        while self.has_tunnel(stand_in) {
            sleep(HANDSHAKE_TIME).await;
        }
    }

    fn has_tunnel(&self, stand_in: SocketAddr) -> bool {
        self.gateway.roster.branches.borrow().has_tunnel_from(stand_in)
    }

    fn callers(&self) -> &RefCell<HashMap<SocketAddr, Caller>> {
        &self.gateway.tls_callers.0
    }
}
