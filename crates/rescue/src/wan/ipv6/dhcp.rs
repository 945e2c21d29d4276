//! The few messages of DHCPv6 (RFC 8415) that get an address and DNS servers.

use std::net::Ipv6Addr;
use std::time::Duration;

use super::{addresses, seconds};
use crate::wan::frames::Mac;

pub const SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
pub const CLIENT_PORT: u16 = 546;
pub const SERVER_PORT: u16 = 547;

const SOLICIT: u8 = 1;
const ADVERTISE: u8 = 2;
const REQUEST: u8 = 3;
const REPLY: u8 = 7;
const INFORMATION_REQUEST: u8 = 11;

const CLIENT_ID: u16 = 1;
const SERVER_ID: u16 = 2;
const IA_NA: u16 = 3;
const IA_ADDRESS: u16 = 5;
const OPTION_REQUEST: u16 = 6;
const ELAPSED_TIME: u16 = 8;
const DNS_SERVERS: u16 = 23;

/// The start of a client's id that is its Ethernet address.
const DUID_LL: [u8; 4] = [0, 3, 0, 1];
/// An IA_NA's id and two timers. The id keeps vsup's lease apart from that of the box's own client.
const ASSOCIATION: [u8; 12] = *b"vsup\0\0\0\0\0\0\0\0";

pub struct Request {
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Reply {
    server: Vec<u8>,
    /// The address, and how long it is preferred for.
    pub address: Option<(Ipv6Addr, Duration)>,
    pub dns: Vec<Ipv6Addr>,
}

impl Request {
    pub fn solicit(mac: Mac) -> Self {
        Self::new(SOLICIT, mac, option(IA_NA, &ASSOCIATION))
    }

    pub fn accepting(mac: Mac, offer: &Reply) -> Self {
        let address = offer.address.map_or(Ipv6Addr::UNSPECIFIED, |(address, _)| address);
        let wish = option(IA_ADDRESS, &[&address.octets()[..], &[0; 8]].concat());
        let association = option(IA_NA, &[&ASSOCIATION[..], &wish].concat());
        Self::new(REQUEST, mac, [option(SERVER_ID, &offer.server), association].concat())
    }

    pub fn information(mac: Mac) -> Self {
        Self::new(INFORMATION_REQUEST, mac, Vec::new())
    }

    fn new(kind: u8, mac: Mac, more: Vec<u8>) -> Self {
        let parts = [
            vec![kind, fastrand::u8(..), fastrand::u8(..), fastrand::u8(..)],
            option(CLIENT_ID, &[&DUID_LL[..], &mac].concat()),
            option(ELAPSED_TIME, &[0; 2]),
            option(OPTION_REQUEST, &DNS_SERVERS.to_be_bytes()),
            more,
        ];
        Self { bytes: parts.concat() }
    }

    /// Reads `message` if it answers this request. An offer with no address is no answer, since
    /// another server may have one.
    pub fn reply_in(&self, message: &[u8]) -> Option<Reply> {
        let ([kind, id @ ..], options) = message.split_first_chunk::<4>()?;
        let ([asked, own_id @ ..], _) = self.bytes.split_first_chunk::<4>()?;
        let reply = Reply::parse(options);
        let fits = match *asked {
            SOLICIT => *kind == ADVERTISE && reply.address.is_some(),
            _ => *kind == REPLY,
        };
        (fits && id == own_id).then_some(reply)
    }
}

impl Reply {
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let association = find(bytes, IA_NA).and_then(|body| body.get(ASSOCIATION.len()..));
        let leases = options(association.unwrap_or_default());
        let address = leases.filter(|(code, _)| *code == IA_ADDRESS).find_map(|(_, body)| {
            let address = addresses(body).next()?;
            let preferred_for = seconds(body.get(16..)?)?;
            (!preferred_for.is_zero() && !address.is_multicast())
                .then_some((address, preferred_for))
        });
        Self {
            server: find(bytes, SERVER_ID).unwrap_or_default().to_vec(),
            address,
            dns: addresses(find(bytes, DNS_SERVERS).unwrap_or_default()).collect(),
        }
    }
}

fn option(code: u16, body: &[u8]) -> Vec<u8> {
    [&code.to_be_bytes()[..], &(body.len() as u16).to_be_bytes(), body].concat()
}

fn options(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [a, b, c, d] = *bytes.split_off(..4)?.first_chunk()?;
        let body = bytes.split_off(..usize::from(u16::from_be_bytes([c, d])))?;
        Some((u16::from_be_bytes([a, b]), body))
    })
}

fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    options(bytes).find_map(|(code, body)| (code == wanted).then_some(body))
}
