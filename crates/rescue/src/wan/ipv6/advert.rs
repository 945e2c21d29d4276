//! Reads a router advertisement (RFC 4861), with its DNS servers (RFC 8106) and NAT64 (RFC 8781).

use std::net::Ipv6Addr;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice, icmpv6};
use ipnet::Ipv6Net;

use super::{Nat64, addresses, seconds};
use crate::wan::frames::DISCOVERY_HOP_LIMIT;

const MANAGED: u8 = 0x80;
const OTHER_SETTINGS: u8 = 0x40;
const AUTONOMOUS: u8 = 0x40;
const PREFIX_OPTION: u8 = 3;
const DNS_OPTION: u8 = 25;
const NAT64_OPTION: u8 = 38;

#[derive(Debug)]
pub struct Advert {
    pub router: Ipv6Addr,
    /// Whether DHCPv6 has addresses to give.
    pub is_managed: bool,
    /// Whether DHCPv6 has DNS servers to give.
    pub has_other_settings: bool,
    /// A network in which a host may choose its own address, and for how long.
    pub prefix: Option<(Ipv6Net, Duration)>,
    pub dns: Vec<Ipv6Addr>,
    pub nat64: Option<Nat64>,
}

impl Advert {
    /// Reads an IP packet. `None` unless it is the advertisement of a default router on this link.
    pub(super) fn read(packet: &[u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ip(packet).ok()?;
        let (NetSlice::Ipv6(ip), TransportSlice::Icmpv6(icmp)) = (packet.net?, packet.transport?)
        else {
            return None;
        };
        let router = ip.header().source_addr();
        let is_valid = icmp.type_u8() == icmpv6::TYPE_ROUTER_ADVERTISEMENT
            && ip.header().hop_limit() == DISCOVERY_HOP_LIMIT
            && router.is_unicast_link_local();
        Self::parse(router, icmp.slice()).filter(|_| is_valid)
    }

    pub(super) fn parse(router: Ipv6Addr, message: &[u8]) -> Option<Self> {
        let (header, mut options) = message.split_first_chunk::<16>()?;
        let flags = header[5];
        let is_default_router = header[6..8] != [0, 0];
        let mut advert = Self {
            router,
            is_managed: flags & MANAGED != 0,
            has_other_settings: flags & OTHER_SETTINGS != 0,
            prefix: None,
            dns: Vec::new(),
            nat64: None,
        };
        let mut prefixes = Vec::new();
        while let [kind, length, ..] = *options {
            let body = options.split_off(..8 * usize::from(length))?.get(2..)?;
            match kind {
                PREFIX_OPTION => prefixes.extend(prefix(body)),
                DNS_OPTION if advert.dns.is_empty() && seconds(&body[2..])? > Duration::ZERO => {
                    advert.dns = addresses(&body[6..]).collect();
                }
                NAT64_OPTION => advert.nat64 = advert.nat64.or(nat64(body)),
                _ => {}
            }
        }
        advert.prefix =
            prefixes.into_iter().min_by_key(|(prefix, _)| prefix.addr().is_unique_local());
        is_default_router.then_some(advert)
    }
}

fn prefix(body: &[u8]) -> Option<(Ipv6Net, Duration)> {
    let [64, flags, ..] = *body else { return None };
    let preferred_for = seconds(body.get(6..)?)?;
    let network = addresses(body.get(14..)?).next()?;
    let is_usable = flags & AUTONOMOUS != 0
        && !preferred_for.is_zero()
        && !network.is_unicast_link_local()
        && !network.is_multicast();
    is_usable.then(|| (Ipv6Net::new_assert(network, 64).trunc(), preferred_for))
}

fn nat64(body: &[u8]) -> Option<Nat64> {
    let (word, prefix) = body.split_first_chunk()?;
    let word = u16::from_be_bytes(*word);
    let lifetime = word >> 3;
    let length = Nat64::LENGTHS.get(usize::from(word & 7))?;
    let prefix = addresses(&[prefix, &[0; 4]].concat()).next()?;
    (lifetime > 0).then(|| Nat64::new(prefix, *length))
}
