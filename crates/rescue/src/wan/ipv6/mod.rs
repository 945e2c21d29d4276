//! Gets an IPv6 address for a WAN, from a router's advertisement or by DHCPv6.
//!
//! vsup asks on a packet socket, since an appliance that forwards packets ignores advertisements,
//! and its firewall may drop them.

mod advert;
mod dhcp;
mod nat64;

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

pub use advert::Advert;
use etherparse::EtherType;
use ipnet::{IpNet, Ipv6Net};
pub use nat64::{IPV4_ONLY, Nat64};
use tokio::time::{sleep, timeout};
use vsup_model::text::fingerprint;

use super::beside::BypassSocket;
use super::frames::{self, Frame, Mac};
use super::path::NextHop;
use super::uplink::{Uplink, everywhere};

const FIRST_RESEND: Duration = Duration::from_secs(1);
const LONGEST_RESEND: Duration = Duration::from_secs(4);
const DHCP_TIMEOUT: Duration = Duration::from_secs(8);
/// How long DHCPv6 may take when there is an address without it.
const SPARE_DHCP_TIMEOUT: Duration = Duration::from_secs(2);
const SHORTEST_RENEWAL: Duration = Duration::from_secs(10);
const LONGEST_RENEWAL: Duration = Duration::from_secs(1800);

/// A host on one link, with a link-local address of its own.
pub struct Client {
    socket: BypassSocket,
    link: u32,
    address: Ipv6Addr,
    mac: Mac,
}

impl Client {
    /// `None` if the link has no MAC, or the packet socket cannot be opened.
    pub fn open(link: u32) -> Option<Self> {
        let next_hop = NextHop { link, address: dhcp::SERVERS.into() };
        let mut socket =
            BypassSocket::open((Ipv6Addr::UNSPECIFIED, dhcp::CLIENT_PORT).into(), next_hop).ok()?;
        let (_, mac @ [a, b, c, d, e, f]) = socket.own()?;
        let address = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into();
        socket.local.set_ip(IpAddr::V6(address));
        Some(Self { socket, link, address, mac })
    }

    /// Asks until a default router answers.
    pub async fn solicit(&mut self) -> Advert {
        let Self { address, mac, .. } = *self;
        self.ask(|| frames::router_solicitation(address, mac), Advert::read).await
    }

    /// Gets an address, however long that takes. Returns it with the time after which
    /// to ask again, which also renews it.
    pub async fn lease(mut self) -> (Uplink, Duration) {
        loop {
            let advert = self.solicit().await;
            if let Some((uplink, lifetime)) = self.lease_by(advert).await {
                return (uplink, (lifetime / 2).clamp(SHORTEST_RENEWAL, LONGEST_RENEWAL));
            }
            sleep(SHORTEST_RENEWAL).await;
        }
    }

    async fn lease_by(&mut self, advert: Advert) -> Option<(Uplink, Duration)> {
        let own = advert.prefix.map(|(prefix, lifetime)| (self.address_in(prefix), lifetime));
        let is_global = own.is_some_and(|(own, _)| !own.addr().is_unique_local());
        let wants_address = advert.is_managed && !is_global;
        let wants_dns = (advert.is_managed || advert.has_other_settings) && advert.dns.is_empty();
        let limit = if own.is_some() { SPARE_DHCP_TIMEOUT } else { DHCP_TIMEOUT };
        let reply = match (wants_address, wants_dns) {
            (true, _) => timeout(limit, self.ask_for_address()).await.ok(),
            (false, true) => timeout(limit, self.ask_for_settings()).await.ok(),
            (false, false) => None,
        };
        let reply = reply.unwrap_or_default();
        let leased = reply.address.map(|(address, lifetime)| (address.into(), lifetime));
        let (network, lifetime) = leased.or(own)?;
        let router = IpAddr::V6(advert.router);
        let uplink = Uplink {
            routes: vec![(everywhere(router), Some(router))],
            dns: advert.dns.into_iter().chain(reply.dns).map(IpAddr::V6).collect(),
            is_leased: true,
            nat64: advert.nat64,
            ..Uplink::new(self.link, IpNet::V6(network))
        };
        Some((uplink, lifetime))
    }

    /// A stable address that differs from the kernel's, so that vsup never removes the kernel's.
    fn address_in(&self, prefix: Ipv6Net) -> Ipv6Net {
        let host = fingerprint([&self.mac[..], &prefix.network().octets()].concat());
        let address = Ipv6Addr::from_bits(prefix.network().to_bits() | u128::from(host));
        Ipv6Net::new_assert(address, prefix.prefix_len())
    }

    async fn ask_for_address(&mut self) -> dhcp::Reply {
        let offer = self.exchange(dhcp::Request::solicit(self.mac)).await;
        self.exchange(dhcp::Request::accepting(self.mac, &offer)).await
    }

    async fn ask_for_settings(&mut self) -> dhcp::Reply {
        self.exchange(dhcp::Request::information(self.mac)).await
    }

    async fn exchange(&mut self, request: dhcp::Request) -> dhcp::Reply {
        let from = self.socket.local;
        let frame = || {
            let bytes =
                frames::udp(from, (dhcp::SERVERS, dhcp::SERVER_PORT).into(), &request.bytes)?;
            Some(Frame {
                protocol: EtherType::IPV6,
                to: frames::mac_of_group(dhcp::SERVERS),
                bytes,
            })
        };
        self.ask(frame, |packet| request.reply_in(frames::datagram(packet)?.2)).await
    }

    /// Sends `question` at growing intervals, until `read` takes a packet for its answer.
    async fn ask<T>(
        &mut self,
        question: impl Fn() -> Option<Frame>,
        read: impl Fn(&[u8]) -> Option<T>,
    ) -> T {
        let mut wait = FIRST_RESEND;
        loop {
            self.socket.write(question());
            let answer = async {
                loop {
                    if let Some(answer) = read(&self.socket.receive().await) {
                        return answer;
                    }
                }
            };
            match timeout(wait, answer).await {
                Ok(answer) => return answer,
                Err(_) => wait = (2 * wait).min(LONGEST_RESEND),
            }
        }
    }
}

/// Reads a list of addresses, as both protocols write their DNS servers.
fn addresses(bytes: &[u8]) -> impl Iterator<Item = Ipv6Addr> {
    const MOST: usize = 3;
    bytes.as_chunks::<16>().0.iter().take(MOST).map(|octets| Ipv6Addr::from(*octets))
}

fn seconds(bytes: &[u8]) -> Option<Duration> {
    Some(Duration::from_secs(u32::from_be_bytes(*bytes.first_chunk()?).into()))
}

/// The `make fuzz` target for both parsers. Panics if one gives an address that vsup cannot use.
pub fn fuzz(input: &[u8]) {
    if let Some(advert) = Advert::parse(Ipv6Addr::UNSPECIFIED, input) {
        assert!(advert.prefix.is_none_or(|(prefix, _)| prefix.prefix_len() == 64));
        let known = advert.nat64.map(|nat64| nat64.translate(nat64::WELL_KNOWN[0]));
        assert!(known.is_none_or(|address| Nat64::behind(address).is_some()));
    }
    let leased = dhcp::Reply::parse(input).address;
    assert!(leased.is_none_or(|(address, _)| !address.is_multicast()));
}
