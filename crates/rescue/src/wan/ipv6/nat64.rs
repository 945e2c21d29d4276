//! The IPv6 addresses by which a NAT64 leads to IPv4 hosts (RFC 6052).

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::Ipv6Net;

/// The name whose IPv6 addresses only a DNS64 can have made up, from its two IPv4 addresses
/// (RFC 7050).
pub const IPV4_ONLY: &str = "ipv4only.arpa";
pub(super) const WELL_KNOWN: [Ipv4Addr; 2] =
    [Ipv4Addr::new(192, 0, 0, 170), Ipv4Addr::new(192, 0, 0, 171)];
/// The byte that an embedded IPv4 address skips.
const RESERVED_BYTE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nat64(Ipv6Net);

impl Nat64 {
    /// The lengths of a prefix, in the order of their codes in a router's advertisement.
    pub(super) const LENGTHS: [u8; 6] = [96, 64, 56, 48, 40, 32];

    pub(super) fn new(prefix: Ipv6Addr, length: u8) -> Self {
        Self(Ipv6Net::new_assert(prefix, length).trunc())
    }

    /// The NAT64 for which a DNS64 has made up this address of [`IPV4_ONLY`].
    pub fn behind(answer: Ipv6Addr) -> Option<Self> {
        let mut possible = Self::LENGTHS.into_iter().map(|length| Self::new(answer, length));
        possible.find(|nat64| WELL_KNOWN.iter().any(|known| nat64.translate(*known) == answer))
    }

    pub fn translate(self, address: Ipv4Addr) -> Ipv6Addr {
        let mut octets = self.0.addr().octets();
        let places = (usize::from(self.0.prefix_len() / 8)..).filter(|at| *at != RESERVED_BYTE);
        for (at, octet) in places.zip(address.octets()) {
            octets[at] = octet;
        }
        octets.into()
    }
}

#[test]
fn each_length_of_prefix_gives_the_address_of_the_rfc() {
    for (length, translated) in [
        (32, "2001:db8:c000:221::"),
        (40, "2001:db8:1c0:2:21::"),
        (48, "2001:db8:122:c000:2:2100::"),
        (56, "2001:db8:122:3c0:0:221::"),
        (64, "2001:db8:122:344:c0:2:2100:0"),
        (96, "2001:db8:122:344::c000:221"),
    ] {
        let nat64 = Nat64::new("2001:db8:122:344::".parse().unwrap(), length);
        assert_eq!(nat64.translate(Ipv4Addr::new(192, 0, 2, 33)).to_string(), translated);
        assert_eq!(Nat64::behind(nat64.translate(WELL_KNOWN[1])), Some(nat64));
    }
    assert_eq!(Nat64::behind("2001:db8::1".parse().unwrap()), None);
}
