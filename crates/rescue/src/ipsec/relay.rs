//! The relay: poses as the controller on the rescue namespace's loopback, and forwards charon's
//! packets to the real controller over UDP or TLS.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::select_all;
use serde::{Deserialize, Serialize};
use tokio::net::UdpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};
use vsup_host::process::helper::Job;
use vsup_model::route::Way;

use super::carrier::{Candidate, Carrier, IKE_PORT, NAT_T_PORT, NON_ESP_MARKER};
use crate::net::namespace::Namespace;
use crate::wan::gauge::Gauge;
use crate::wan::udp;

pub const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// How many sent IKE packets the relay remembers, to recognise retransmissions. This is more than
/// the number of fragments in one IKE message.
const REMEMBERED: usize = 32;
/// How long the relay keeps reading the TLS stream before it exits. The stream writes its queued
/// packets only while it is being read, so this sends charon's last packets.
const FLUSH_TIME: Duration = Duration::from_millis(50);
const COUNT_EVERY: Duration = Duration::from_secs(10);

/// The settings of the relay process: the path and transport by which it reaches the controller.
/// The process gets the rescue namespace as its standard input.
#[derive(Serialize, Deserialize)]
pub struct Relay(pub Candidate);

/// A loopback UDP socket in the rescue namespace, which charon takes for one of the controller's
/// ports.
struct Port {
    number: u16,
    socket: UdpSocket,
    charon: Option<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Report {
    /// Whether the packets leave through the box's network stack or through a packet socket. It
    /// comes once when the relay is ready, and again at each change.
    Way(Way),
    /// The bytes of IP that have passed since the last such report.
    Bytes(u64),
}

impl Job for Relay {
    const NAME: &str = "vsup-relay";
    const VARIABLE: &str = "VSUP_RELAY";
    type Report = Report;

    async fn run(self) -> Result<()> {
        let gauge = Rc::default();
        let outcome = self.relay(&gauge).await;
        Self::report(Report::Bytes(gauge.take_bytes()));
        outcome
    }
}

impl Relay {
    async fn relay(&self, gauge: &Rc<Gauge>) -> Result<()> {
        let namespace = Namespace::open("/proc/self/fd/0").context("there is no namespace")?;
        let mut ports = Vec::new();
        let first = self.0.transport.port();
        for number in std::iter::once(first).chain((first == IKE_PORT).then_some(NAT_T_PORT)) {
            let socket = namespace.run(UdpSocket::bind((ADDRESS, number))).await?;
            ports.push(Port { number, socket, charon: None });
        }
        let mut carrier = Carrier::open(&self.0, gauge).await?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut reported = None;
        let mut sent = VecDeque::new();
        let mut count_at = Instant::now() + COUNT_EVERY;
        let mut buffer = vec![0; 1 << 16];
        loop {
            let way = carrier.way();
            if reported != Some(way) {
                reported = Some(way);
                Self::report(Report::Way(way));
            }
            let readable = select_all(ports.iter().map(|port| Box::pin(port.socket.readable())));
            let is_last_turn = tokio::select! {
                _ = readable => false,
                () = sleep_until(count_at), if gauge.has_bytes() => {
                    Self::report(Report::Bytes(gauge.take_bytes()));
                    count_at = Instant::now() + COUNT_EVERY;
                    continue;
                }
                received = carrier.receive() => {
                    let (number, payload) = received?;
                    let port = ports.iter().find(|port| port.number == number);
                    if let Some(Port { socket, charon: Some(charon), .. }) = port {
                        let _ = socket.send_to(&payload, *charon).await;
                    }
                    continue;
                }
                // Pass on charon's last packets before ending, since they tell the controller to
                // free the address.
                _ = terminate.recv() => true,
            };
            for port in &mut ports {
                while let Ok((length, charon)) = port.socket.try_recv_from(&mut buffer) {
                    let payload = &buffer[..length];
                    if let Carrier::Udp(udp) = &mut carrier
                        && is_ike(port.number, payload)
                        && is_repeated(&mut sent, payload)
                    {
                        udp.went_unanswered();
                    }
                    port.charon = Some(charon);
                    carrier.send(port.number, payload);
                }
            }
            if is_last_turn {
                if matches!(carrier, Carrier::Tls(..)) {
                    let _ = tokio::time::timeout(FLUSH_TIME, carrier.receive()).await;
                }
                return Ok(());
            }
        }
    }
}

fn is_ike(port: u16, payload: &[u8]) -> bool {
    port == IKE_PORT || payload.starts_with(&NON_ESP_MARKER)
}

/// Notes `payload` as sent, and returns whether it was sent before. An IKE retransmission has
/// exactly the same bytes, so a repeat means that charon got no answer.
fn is_repeated(sent: &mut VecDeque<u64>, payload: &[u8]) -> bool {
    let digest = udp::digest(payload);
    let is_repeated = sent.contains(&digest);
    sent.truncate(REMEMBERED - 1);
    sent.push_front(digest);
    is_repeated
}
