//! The packets that vsup builds and reads itself: UDP, ARP and neighbour discovery.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use etherparse::icmpv6::{self, NeighborAdvertisementHeader};
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, EtherType, Icmpv6Type, NetSlice, PacketBuilder, SlicedPacket,
    TransportSlice,
};

pub type Mac = [u8; 6];

const HOP_LIMIT: u8 = 64;
// The hop limit that neighbour discovery packets must have (RFC 4861).
pub const DISCOVERY_HOP_LIMIT: u8 = 255;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;

/// An IP or ARP packet to send, with its EtherType and destination MAC. `bytes` does not include
/// the Ethernet header.
pub struct Frame {
    pub protocol: EtherType,
    pub to: Mac,
    pub bytes: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    /// A UDP or TCP packet, with its destination address and port.
    ForPort(SocketAddr),
    /// An ARP request or neighbour solicitation: the host `from`, at `mac`, asks for the MAC of the
    /// address `wanted`.
    Question {
        from: IpAddr,
        wanted: IpAddr,
        mac: Mac,
    },
    Answer {
        address: IpAddr,
        mac: Mac,
    },
    RouterAdvertisement,
}

/// Classifies a received packet as UDP or TCP, or as a request or reply of ARP or neighbour
/// discovery. Checksums are not verified: with offloading they may not be filled in yet, and IPsec
/// checks integrity itself.
pub fn read(protocol: EtherType, sender: Mac, bytes: &[u8]) -> Option<Received> {
    let packet = SlicedPacket::from_ether_type(protocol, bytes).ok()?;
    let (from, to) = match packet.net? {
        NetSlice::Arp(arp) => {
            let arp = ArpEthIpv4Packet::try_from(arp.to_packet()).ok()?;
            let from = arp.sender_ipv4.into();
            let mac = arp.sender_mac;
            return Some(match arp.operation {
                ArpOperation::REQUEST => {
                    Received::Question { from, wanted: arp.target_ipv4.into(), mac }
                }
                _ => Received::Answer { address: from, mac },
            });
        }
        ip => addresses(&ip)?,
    };
    match packet.transport? {
        TransportSlice::Udp(udp) => Some(Received::ForPort((to, udp.destination_port()).into())),
        TransportSlice::Tcp(tcp) => Some(Received::ForPort((to, tcp.destination_port()).into())),
        TransportSlice::Icmpv6(icmp) if icmp.type_u8() == icmpv6::TYPE_ROUTER_ADVERTISEMENT => {
            Some(Received::RouterAdvertisement)
        }
        TransportSlice::Icmpv6(icmp) => {
            let (target, options) = icmp.payload().split_first_chunk::<16>()?;
            let target = IpAddr::from(*target);
            let mac = match *options {
                [SOURCE_MAC_OPTION | TARGET_MAC_OPTION, 1, a, b, c, d, e, f, ..] => {
                    [a, b, c, d, e, f]
                }
                _ => sender,
            };
            match icmp.icmp_type() {
                Icmpv6Type::NeighborSolicitation => {
                    Some(Received::Question { from, wanted: target, mac })
                }
                Icmpv6Type::NeighborAdvertisement(_) => {
                    Some(Received::Answer { address: target, mac })
                }
                _ => None,
            }
        }
        _ => None,
    }
}

/// The source, the destination and the payload of an IP packet that holds UDP.
pub fn datagram(packet: &[u8]) -> Option<(SocketAddr, SocketAddr, &[u8])> {
    let packet = SlicedPacket::from_ip(packet).ok()?;
    let TransportSlice::Udp(udp) = packet.transport? else { return None };
    let (from, to) = addresses(&packet.net?)?;
    Some(((from, udp.source_port()).into(), (to, udp.destination_port()).into(), udp.payload()))
}

fn addresses(net: &NetSlice) -> Option<(IpAddr, IpAddr)> {
    match net {
        NetSlice::Ipv4(ip) => {
            Some((ip.header().source_addr().into(), ip.header().destination_addr().into()))
        }
        NetSlice::Ipv6(ip) => {
            Some((ip.header().source_addr().into(), ip.header().destination_addr().into()))
        }
        NetSlice::Arp(_) => None,
    }
}

/// Builds an IP packet that holds UDP. Like [`question`] and [`answer`], returns `None` if the two
/// addresses are of different families.
pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Option<Vec<u8>> {
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT)
        }
        _ => return None,
    };
    let mut bytes = Vec::new();
    ip.udp(from.port(), to.port()).write(&mut bytes, payload).ok()?;
    Some(bytes)
}

pub fn question((own, own_mac): (IpAddr, Mac), wanted: IpAddr) -> Option<Frame> {
    match (own, wanted) {
        (IpAddr::V6(own), IpAddr::V6(wanted)) => {
            let [.., a, b, c] = wanted.octets();
            let group = Ipv6Addr::new(
                0xff02,
                0,
                0,
                0,
                0,
                1,
                u16::from_be_bytes([0xff, a]),
                u16::from_be_bytes([b, c]),
            );
            let body = [&wanted.octets()[..], &[SOURCE_MAC_OPTION, 1], &own_mac].concat();
            discovery(own, (group, mac_of_group(group)), Icmpv6Type::NeighborSolicitation, &body)
        }
        _ => Some(Frame {
            to: [0xff; 6],
            ..arp(ArpOperation::REQUEST, (own, own_mac), (wanted, [0; 6]))?
        }),
    }
}

pub fn router_solicitation(own: Ipv6Addr, own_mac: Mac) -> Option<Frame> {
    const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
    let body = [&[SOURCE_MAC_OPTION, 1][..], &own_mac].concat();
    discovery(own, (ALL_ROUTERS, mac_of_group(ALL_ROUTERS)), Icmpv6Type::RouterSolicitation, &body)
}

/// The MAC of an IPv6 multicast group (RFC 2464).
pub fn mac_of_group(group: Ipv6Addr) -> Mac {
    let [.., a, b, c, d] = group.octets();
    [0x33, 0x33, a, b, c, d]
}

pub fn answer((own, own_mac): (IpAddr, Mac), (asker, mac): (IpAddr, Mac)) -> Option<Frame> {
    match (own, asker) {
        (IpAddr::V6(own), IpAddr::V6(asker)) => {
            let flags =
                NeighborAdvertisementHeader { router: false, solicited: true, r#override: true };
            let body = [&own.octets()[..], &[TARGET_MAC_OPTION, 1], &own_mac].concat();
            discovery(own, (asker, mac), Icmpv6Type::NeighborAdvertisement(flags), &body)
        }
        _ => arp(ArpOperation::REPLY, (own, own_mac), (asker, mac)),
    }
}

fn arp(operation: ArpOperation, sender: (IpAddr, Mac), target: (IpAddr, Mac)) -> Option<Frame> {
    let ((IpAddr::V4(from), sender_mac), (IpAddr::V4(to), target_mac)) = (sender, target) else {
        return None;
    };
    let packet = ArpEthIpv4Packet {
        operation,
        sender_mac,
        sender_ipv4: from.octets(),
        target_mac,
        target_ipv4: to.octets(),
    };
    Some(Frame { protocol: EtherType::ARP, to: target_mac, bytes: packet.to_bytes().into() })
}

fn discovery(
    from: Ipv6Addr,
    (to, mac): (Ipv6Addr, Mac),
    kind: Icmpv6Type,
    body: &[u8],
) -> Option<Frame> {
    let ip = PacketBuilder::ipv6(from.octets(), to.octets(), DISCOVERY_HOP_LIMIT);
    let mut bytes = Vec::new();
    ip.icmpv6(kind).write(&mut bytes, body).ok()?;
    Some(Frame { protocol: EtherType::IPV6, to: mac, bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_built_reads_back_and_no_part_of_it_does() {
        for ends in [["192.0.2.7", "192.0.2.1"], ["2001:db8::7", "fe80::1"]] {
            let [own, other] = ends.map(|end| end.parse::<IpAddr>().unwrap());
            let mac = [2, 0, 0, 0, 0, 7];
            let from = (own, 40_000).into();
            let to = (other, 4500).into();
            let bytes = udp(from, to, b"esp").unwrap();
            assert_eq!(datagram(&bytes), Some((from, to, &b"esp"[..])));
            let protocol = if own.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 };
            for (frame, expected) in [
                (Some(Frame { protocol, to: mac, bytes }), Received::ForPort(to)),
                (question((own, mac), other), Received::Question { from: own, wanted: other, mac }),
                (answer((own, mac), (other, [4; 6])), Received::Answer { address: own, mac }),
            ] {
                let Frame { protocol, bytes, .. } = frame.unwrap();
                assert_eq!(read(protocol, [0; 6], &bytes), Some(expected));
                assert!(
                    (0..bytes.len()).all(|cut| read(protocol, [0; 6], &bytes[..cut]).is_none())
                );
            }
        }
    }
}
