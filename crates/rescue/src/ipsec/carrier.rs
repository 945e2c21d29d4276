//! Carries IKE and ESP to a controller, over UDP or TLS.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};
use vsup_model::endpoint::HostPort;
use vsup_model::route;
use vsup_model::route::Way;
use vsup_model::wan::Proxy;

use super::stream::Framed;
use super::swanctl::Ends;
use crate::net::{Stream, http, tls};
use crate::wan::gauge::Gauge;
use crate::wan::path::Path;
use crate::wan::tcp;
use crate::wan::udp::Udp;

pub const IKE_PORT: u16 = 500;
pub const NAT_T_PORT: u16 = 4500;
/// The prefix that marks a packet as IKE rather than ESP, on any port but 500 (RFC 3948).
pub const NON_ESP_MARKER: [u8; 4] = [0; 4];
const RESEND_PROBE_AFTER: Duration = Duration::from_secs(1);

/// One network path and transport by which a controller may be reached.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    /// The path to the controller, or to the proxy if the transport has one.
    pub path: Path,
    pub transport: Transport,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// UDP, with the port to which the first IKE packet is sent.
    Udp(u16),
    Tls {
        controller: HostPort,
        proxy: Option<Proxy>,
    },
}

impl Transport {
    /// The remote port to which charon sends its first IKE packet.
    pub fn port(&self) -> u16 {
        match self {
            Self::Udp(port) => *port,
            Self::Tls { .. } => NAT_T_PORT,
        }
    }

    /// Returns [`Self::port`] as the `remote_port` setting of swanctl.conf: `None` for the default
    /// port, 500.
    pub fn remote_port(&self) -> Option<NonZeroU16> {
        NonZeroU16::new(self.port()).filter(|port| port.get() != IKE_PORT)
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        match self {
            Self::Udp(_) => None,
            Self::Tls { proxy, .. } => proxy.as_ref(),
        }
    }

    pub fn shown(&self, way: Way) -> route::Carrier {
        match (self, way) {
            (Self::Udp(_), Way::Box) => route::Carrier::Udp,
            (Self::Udp(_), Way::Beside) => route::Carrier::UdpBeside,
            (Self::Tls { .. }, Way::Box) => route::Carrier::Tls,
            (Self::Tls { .. }, Way::Beside) => route::Carrier::TlsBeside,
        }
    }
}

pub enum Carrier {
    Udp(Box<Udp>),
    Tls(Framed<Box<dyn Stream>>, Way),
}

impl Carrier {
    pub async fn open(
        Candidate { path, transport }: &Candidate,
        gauge: &Rc<Gauge>,
    ) -> Result<Self> {
        let Transport::Tls { controller, proxy } = transport else {
            return Ok(Self::Udp(
                Udp::open(*path, gauge.clone()).context("cannot open a socket")?.into(),
            ));
        };
        let first_hop = || match proxy {
            Some(proxy) => format!("the proxy {proxy}"),
            None => format!("TLS port {}", controller.port),
        };
        let port = first_port(controller, proxy.as_ref());
        let mut stream = tcp::connect(*path, port, gauge.clone()).await.with_context(first_hop)?;
        if let Some(proxy) = proxy {
            let connecting = http::connect_through(&mut stream, controller, proxy.account.as_ref());
            gauge.time(connecting).await.with_context(first_hop)?;
        }
        let stream =
            gauge.time(tls::connect(stream, &controller.host)).await.context("TLS failed")?;
        Ok(Self::Tls(Framed::originate(Box::new(stream)), path.first))
    }

    pub fn way(&self) -> Way {
        match self {
            Self::Udp(udp) => udp.way(),
            Self::Tls(_, way) => *way,
        }
    }

    pub fn send(&mut self, port: u16, packet: &[u8]) {
        match self {
            Self::Udp(udp) => udp.send(port, packet),
            Self::Tls(stream, _) => stream.send(packet),
        }
    }

    /// Waits for the next packet from the controller, and returns it with the port that it came
    /// from. Safe to cancel.
    pub async fn receive(&mut self) -> Result<(u16, Vec<u8>)> {
        match self {
            Self::Udp(udp) => Ok(udp.receive().await),
            Self::Tls(stream, _) => {
                let packet = stream.receive().await.ok().context("the TLS stream was closed")?;
                Ok((NAT_T_PORT, packet))
            }
        }
    }
}

fn first_port(controller: &HostPort, proxy: Option<&Proxy>) -> u16 {
    proxy.map_or(controller.port, |proxy| proxy.address.port)
}

impl Candidate {
    /// The far end of the TCP connection, if that bypasses the box's stack.
    pub fn tcp_beside(&self) -> Option<SocketAddr> {
        let Transport::Tls { controller, proxy } = &self.transport else { return None };
        let port = first_port(controller, proxy.as_ref());
        (self.path.first == Way::Beside).then_some(SocketAddr::new(self.path.remote, port))
    }

    pub fn ends(&self) -> Ends {
        Ends { local: self.path.local, remote: self.path.remote }
    }

    /// Sends IKE probes until the controller answers. Returns the [`Way`] that worked: through the
    /// box's network stack, or bypassing it with a packet socket.
    pub async fn probe(&self, gauge: &Rc<Gauge>) -> Result<Way> {
        let mut carrier = Carrier::open(self, gauge).await?;
        let port = self.transport.port();
        let marker = if port == IKE_PORT { &[][..] } else { &NON_ESP_MARKER };
        let start = [marker, &fastrand::u64(1..).to_be_bytes()].concat();
        let request = [&start[..], &probe_after_spi()].concat();
        // Back off between resends, since a silent controller may be busy with many branches.
        let asked = Instant::now();
        let mut due = asked;
        let mut wait = RESEND_PROBE_AFTER;
        loop {
            tokio::select! {
                () = sleep_until(due) => {
                    carrier.send(port, &request);
                    due += wait;
                    wait *= 2;
                }
                received = carrier.receive() => {
                    let (_, reply) = received?;
                    if reply.starts_with(&start) && reply != request {
                        gauge.answered(asked);
                        return Ok(carrier.way());
                    }
                }
            }
        }
    }
}

/// Builds the probe packet, all but its leading SPI. The probe is an IKE_SA_INIT request whose key
/// exchange uses a private-use Diffie-Hellman group. A responder must refuse it, with
/// INVALID_KE_PAYLOAD or NO_PROPOSAL_CHOSEN, so the probe gets an answer but leaves no state at the
/// responder (RFC 7296, 1.2 and 2.7).
fn probe_after_spi() -> Vec<u8> {
    const PRIVATE_GROUP: [u8; 2] = [0xff, 0xff];
    // Proposals and transforms have the same header as an IKE payload: the type of the next item,
    // then the length.
    let payload = |next: u8, body: &[&[u8]]| {
        let body = body.concat();
        [&[next, 0, 0, 4 + body.len() as u8], &body[..]].concat()
    };
    // Offer AES-256-CBC, SHA-256 as the PRF and for integrity, and either Diffie-Hellman group 19
    // or the private-use group.
    let transforms = [
        payload(3, &[&[1, 0, 0, 12, 0x80, 14, 1, 0]]),
        payload(3, &[&[2, 0, 0, 5]]),
        payload(3, &[&[3, 0, 0, 12]]),
        payload(3, &[&[4, 0, 0, 19]]),
        payload(0, &[&[4, 0], &PRIVATE_GROUP]),
    ];
    let proposal = payload(0, &[&[1, 1, 0, transforms.len() as u8], &transforms.concat()]);
    let sa = 33;
    let key = 34;
    let nonce = 40;
    let payloads = [
        payload(key, &[&proposal]),
        payload(nonce, &[&PRIVATE_GROUP, &[0; 2], &[1; 32]]),
        payload(0, &[&[1; 32]]),
    ]
    .concat();
    let version = 0x20;
    let exchange = 34;
    let from_initiator = 0x08;
    let length = 28 + payloads.len() as u32;
    let header = [&[0; 8][..], &[sa, version, exchange, from_initiator], &[0; 4]].concat();
    [&header[..], &length.to_be_bytes(), &payloads].concat()
}
