//! Finds out whether a tunnel carries packets of full size, both ways.
//!
//! A handshake and a short alarm pass a path that drops large packets, but no shell does. The
//! probe asks the far side for an echo: by ping if that is answered, and otherwise by HTTP.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type};
use reqwest::{Method, StatusCode};
use socket2::{Protocol, SockRef, Type};
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep, timeout};
use vsup_model::endpoint::HttpUrl;
use vsup_model::snapshot::Controller;

use crate::net::http;
use crate::net::tunnel_end::TunnelEnd;
use crate::wan::netlink::PacketSize;
use crate::wan::rescue_namespace::OWN_PING_TOS;

const SMALL_TIMEOUT: Duration = Duration::from_secs(3);
/// The timeout of a full-size exchange is this, plus four times the duration of the preceding small
/// exchange.
const FULL_TIMEOUT: Duration = Duration::from_secs(1);
/// A path counts as dropping large packets after this many lost full-size exchanges, each followed
/// by a small exchange that succeeded.
const LOSSES: usize = 3;
const MAX_TRIES: usize = 6;
const PING_AGAIN_AFTER: Duration = Duration::from_millis(300);
/// How long to wait for a ping reply before also opening a TCP connection to the controller's alarm
/// port. If that connection succeeds first, pings are taken to be blocked.
const PING_HEAD_START: Duration = Duration::from_millis(30);
const FULL_BYTES: usize = PacketSize::Full.mtu() as usize;
/// The response body with which every release of vsup's controller refuses an HTTP method other
/// than POST. The probe recognises a vsup controller by this body.
const CONTROLLERS_REFUSAL: &[u8] = b"use POST\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Carried,
    Dropped,
    /// The controller's `alarm_url` does not answer even small packets.
    Mute,
    /// The probe was inconclusive, for example because the far side answers nothing.
    Unknown,
}

/// The limit on one small exchange, which by HTTP takes two round trips.
fn small_timeout(round_trip: Duration) -> Duration {
    SMALL_TIMEOUT + 3 * round_trip
}

/// Whether the host at the controller's `alarm_url` answers a connection, if only by refusing it.
/// This takes a tenth of the bytes of a probe.
pub async fn is_answered(end: TunnelEnd<'_>, intake: SocketAddr, round_trip: Duration) -> bool {
    match timeout(small_timeout(round_trip), end.connect(intake)).await {
        // Close with a reset, so that the controller does not treat the connection as an HTTP
        // request.
        Ok(Ok(stream)) => _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
        Ok(Err(_)) => {}
        Err(_) => return false,
    }
    true
}

pub async fn probe(end: TunnelEnd<'_>, controller: &Controller, round_trip: Duration) -> Finding {
    let url = controller.alarm_url.as_ref();
    let intake = url.and_then(HttpUrl::socket);
    let first_host = || controller.subnets.first()?.0.hosts().next();
    let host = intake.map(|intake| intake.ip()).or_else(first_host);
    let Some(host) = host else { return Finding::Unknown };
    let by_ping = async {
        let ping = Ping::open(end, host, round_trip).ok()?;
        ping.exchange(PacketSize::Small).await.ok().map(|()| ping)
    };
    // To decide sooner than by a timeout that pings are blocked, also connect to the alarm port.
    let by_connection = async {
        sleep(PING_HEAD_START).await;
        match url.zip(intake) {
            Some((url, intake)) => {
                is_answered(end, intake, round_trip).await.then_some(url).ok_or(Finding::Mute)
            }
            None => {
                sleep(small_timeout(round_trip)).await;
                Err(Finding::Unknown)
            }
        }
    };
    let echo = tokio::select! {
        biased;
        Some(ping) = by_ping => Echo::Ping(ping),
        answered = by_connection => match answered {
            Ok(url) => Echo::Http(Http { end, url, is_controller: false.into() }),
            Err(finding) => return finding,
        },
    };
    compare(&echo, round_trip).await
}

async fn compare(echo: &Echo<'_>, round_trip: Duration) -> Finding {
    let time_small = async || {
        let began = Instant::now();
        timeout(small_timeout(round_trip), echo.exchange(PacketSize::Small)).await.ok()?.ok()?;
        Some(began.elapsed())
    };
    let Some(mut small_took) = time_small().await else { return Finding::Unknown };
    let mut losses = 0;
    for _ in 0..MAX_TRIES {
        match timeout(FULL_TIMEOUT + 4 * small_took, echo.exchange(PacketSize::Full)).await {
            Ok(Ok(())) => return Finding::Carried,
            // A refused or reset connection does not show packet loss, so do not count it.
            Ok(Err(_)) => continue,
            Err(_) => {}
        }
        let Some(took) = time_small().await else { continue };
        small_took = took;
        losses += 1;
        if losses == LOSSES {
            return Finding::Dropped;
        }
    }
    Finding::Unknown
}

enum Echo<'a> {
    Ping(Ping),
    Http(Http<'a>),
}

impl Echo<'_> {
    async fn exchange(&self, size: PacketSize) -> Result<()> {
        match self {
            Self::Ping(ping) => ping.exchange(size).await,
            Self::Http(http) => Box::pin(http.exchange(size)).await,
        }
    }
}

struct Ping {
    /// A raw ICMP socket. It is wrapped in tokio's `UdpSocket` only to get async `send` and `recv`.
    socket: UdpSocket,
    is_ipv4: bool,
    id: u16,
    again_after: Duration,
    /// Whether any full-size ping has been answered, even after the wait for that answer timed out.
    has_full_answer: Cell<bool>,
}

impl Ping {
    const ICMPV6_REQUEST: u8 = 128;
    const ICMPV6_REPLY: u8 = 129;
    const ICMPV4_REPLY: u8 = 0;

    fn open(end: TunnelEnd, host: IpAddr, round_trip: Duration) -> Result<Self> {
        let protocol = if host.is_ipv4() { Protocol::ICMPV4 } else { Protocol::ICMPV6 };
        let socket = end.socket(Type::RAW, protocol)?;
        match host {
            IpAddr::V4(_) => socket.set_tos_v4(OWN_PING_TOS.into())?,
            IpAddr::V6(_) => socket.set_tclass_v6(OWN_PING_TOS.into())?,
        }
        socket.connect(&SocketAddr::new(host, 0).into())?;
        Ok(Self {
            socket: UdpSocket::from_std(socket.into())?,
            is_ipv4: host.is_ipv4(),
            id: fastrand::u16(..),
            again_after: PING_AGAIN_AFTER.max(round_trip / 2),
            has_full_answer: false.into(),
        })
    }

    /// Sends a ping of this size, and repeats it until it is answered. The caller must set a
    /// timeout.
    async fn exchange(&self, size: PacketSize) -> Result<()> {
        let request = self.request(size);
        while !(size == PacketSize::Full && self.has_full_answer.get()) {
            self.socket.send(&request).await?;
            if let Ok(answer) = timeout(self.again_after, self.answer_of(request.len())).await {
                return answer;
            }
        }
        Ok(())
    }

    fn request(&self, size: PacketSize) -> Vec<u8> {
        let headers = if self.is_ipv4 { 28 } else { 48 };
        let payload = vec![0; if size == PacketSize::Full { FULL_BYTES - headers } else { 0 }];
        let echo = Icmpv4Type::EchoRequest(IcmpEchoHeader { id: self.id, seq: 0 });
        let mut request = Icmpv4Header::with_checksum(echo, &payload).to_bytes().to_vec();
        if !self.is_ipv4 {
            // An ICMPv6 echo request differs only in its type, and the kernel fills in its
            // checksum.
            request[0] = Self::ICMPV6_REQUEST;
        }
        request.extend(payload);
        request
    }

    async fn answer_of(&self, length: usize) -> Result<()> {
        let mut buffer = vec![0; FULL_BYTES];
        loop {
            let received = self.socket.recv(&mut buffer).await?;
            // Skip the IP header, which a raw socket includes for IPv4 but not for IPv6.
            let header = if self.is_ipv4 { usize::from(buffer[0] & 0xf) * 4 } else { 0 };
            let reply = if self.is_ipv4 { Self::ICMPV4_REPLY } else { Self::ICMPV6_REPLY };
            let message = buffer.get(header..received).unwrap_or_default();
            let [kind, _, _, _, high, low, _, _, payload @ ..] = message else { continue };
            if *kind != reply || [*high, *low] != self.id.to_be_bytes() {
                continue;
            }
            if !payload.is_empty() {
                self.has_full_answer.set(true);
            }
            if message.len() == length {
                return Ok(());
            }
        }
    }
}

struct Http<'a> {
    end: TunnelEnd<'a>,
    url: &'a HttpUrl,
    /// Whether the server at `url` is a vsup controller rather than a third-party alarm receiver,
    /// judged by its answer to a small request.
    is_controller: Cell<bool>,
}

impl Http<'_> {
    /// Sends one HTTP request of this size, and accepts any response. A server that is not a vsup
    /// controller gets only OPTIONS requests, which change nothing there but test full-size packets
    /// only in the outbound direction.
    async fn exchange(&self, size: PacketSize) -> Result<()> {
        let url = self.url.reveal().clone();
        let padding = "x".repeat(FULL_BYTES);
        let response = match size {
            PacketSize::Small => self.end.request(Method::OPTIONS, url, &|bare| bare).await?,
            // A controller refuses a JSON string and quotes all of it in the response, so the
            // packets are full-size in both directions.
            PacketSize::Full if self.is_controller.get() => {
                let body = format!("\"{padding}\"");
                self.end.request(Method::POST, url, &|bare| bare.body(body.clone())).await?
            }
            PacketSize::Full => {
                let pad = |bare: reqwest::RequestBuilder| bare.header("vsup-padding", &padding);
                self.end.request(Method::OPTIONS, url, &pad).await?
            }
        };
        if response.status() == StatusCode::METHOD_NOT_ALLOWED {
            let body = http::body(response, CONTROLLERS_REFUSAL.len()).await;
            self.is_controller.set(body.is_ok_and(|body| body == CONTROLLERS_REFUSAL));
        } else if self.is_controller.get() {
            http::body(response, 2 * FULL_BYTES).await?;
        }
        Ok(())
    }
}
