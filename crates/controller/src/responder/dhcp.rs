//! Tells charon a branch's management IP in the middle of its handshake.
//!
//! charon's pools cannot fix an address to an identity, but its `dhcp` plugin asks a server for
//! one, naming the identity that the branch has just proved. This is that server, on loopback.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use tokio::net::UdpSocket;
use tokio::sync::mpsc::Sender;
use tokio::task::JoinSet;
use vsup_rescue::ipsec::settings::Section;

use super::Gateway;

pub const PLUGIN: &str = "dhcp";
/// The pool name by which a connection selects charon's `dhcp` plugin.
pub const POOL: &str = "dhcp";
const SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 67);
const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;

// The DHCP message layout and codes, from RFC 2131 and RFC 2132.
const HEADER_BYTES: usize = 240;
const LEAST_BYTES: usize = 300;
const BOOT_REPLY: u8 = 2;
const YOUR_ADDRESS: Range<usize> = 16..20;
const MESSAGE_TYPE: u8 = 53;
const SERVER_ID: u8 = 54;
const CLIENT_ID: u8 = 61;
const END: u8 = 255;
const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;

/// A DHCP server that answers until it is dropped. It runs in its own task, because a VICI request
/// to charon may block on a handshake that is itself waiting for a lease.
pub struct Server {
    _task: JoinSet<()>,
}

pub fn plugin_settings() -> Section {
    let settings = Section::default().with("server", SERVER.to_string()).with("interface", "lo");
    settings.with("identity_lease", "yes")
}

impl Server {
    /// Starts the server. Each identity that asks for a lease but has no address is sent to
    /// `ignored`.
    pub fn start(gateway: Rc<Gateway>, ignored: Sender<String>) -> Result<Self> {
        let socket = bind().with_context(|| format!("cannot use UDP port {SERVER_PORT}"))?;
        let address_of = move |id: &str| {
            match gateway.roster.branches.borrow().with_id(id).map(|branch| branch.management_ip) {
                Some(IpAddr::V4(address)) => return Some(address),
                Some(IpAddr::V6(_)) => {}
                None => drop(ignored.try_send(id.to_owned())),
            }
            None
        };
        let mut task = JoinSet::new();
        task.spawn_local(async move {
            let mut request = [0; 1500];
            loop {
                let Ok((length, from)) = socket.recv_from(&mut request).await else { continue };
                // Answer only the DHCP client port, since only root can send from a privileged
                // port.
                if from.port() == CLIENT_PORT
                    && let Some(reply) = reply_to(&request[..length], &address_of)
                {
                    let _ = socket.send_to(&reply, from).await;
                }
            }
        });
        Ok(Self { _task: task })
    }
}

/// Binds the DHCP server port, sharing it with any other DHCP server on the host that allows this.
fn bind() -> std::io::Result<UdpSocket> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket::socket(AddressFamily::Inet, SockType::Datagram, flags, None)?;
    socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
    socket::bind(fd.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(SERVER, SERVER_PORT)))?;
    UdpSocket::from_std(fd.into())
}

/// Builds the reply to a DHCP request. Each branch's address is fixed, so leases never expire and a
/// release gets no reply.
fn reply_to(request: &[u8], address_of: impl Fn(&str) -> Option<Ipv4Addr>) -> Option<Vec<u8>> {
    let (header, options) = request.split_at_checked(HEADER_BYTES)?;
    let kind = match option(options, MESSAGE_TYPE)? {
        [DISCOVER] => OFFER,
        [REQUEST] => ACK,
        _ => return None,
    };
    let address = address_of(std::str::from_utf8(option(options, CLIENT_ID)?).ok()?)?;
    let options = [&[MESSAGE_TYPE, 1, kind, SERVER_ID, 4], &SERVER.octets()[..], &[END]].concat();
    let mut reply = [header, &options].concat();
    reply.resize(LEAST_BYTES, 0);
    reply[0] = BOOT_REPLY;
    reply[YOUR_ADDRESS].copy_from_slice(&address.octets());
    Some(reply)
}

/// Finds a DHCP option's value. Pad options are not handled, since charon sends none.
fn option(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        let ([code, length], rest) = options.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(usize::from(*length))?;
        match *code {
            END => return None,
            code if code == wanted => return Some(value),
            _ => options = rest,
        }
    }
}

/// The `make fuzz` target for the DHCP parser: panics if `input` breaks an invariant. The input is
/// tried as a whole request, and as the options after a header.
pub fn fuzz(input: &[u8]) {
    for request in [input, &[&[1; HEADER_BYTES], input].concat()] {
        if let Some(reply) = reply_to(request, |_| Some(SERVER)) {
            assert!(reply.len() == LEAST_BYTES && reply[YOUR_ADDRESS] == SERVER.octets());
            assert!(matches!(option(&reply[HEADER_BYTES..], MESSAGE_TYPE), Some([OFFER | ACK])));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 255, 64, 7);

    fn request(kind: u8, id: &str) -> Vec<u8> {
        let options = [MESSAGE_TYPE, 1, kind, CLIENT_ID, id.len() as u8];
        [&[1; HEADER_BYTES], &options[..], id.as_bytes(), &[END]].concat()
    }

    fn reply(request: &[u8]) -> Option<Vec<u8>> {
        reply_to(request, |id| (id == "a@example.net").then_some(ADDRESS))
    }

    #[test]
    fn only_a_whole_request_for_a_known_identity_gets_an_address() {
        for (asked, answered) in [(DISCOVER, OFFER), (REQUEST, ACK)] {
            let whole = request(asked, "a@example.net");
            let answer = reply(&whole).unwrap();
            assert_eq!(answer[YOUR_ADDRESS], ADDRESS.octets());
            assert_eq!(option(&answer[HEADER_BYTES..], MESSAGE_TYPE), Some(&[answered][..]));
            assert!((0..whole.len() - 1).all(|length| reply(&whole[..length]).is_none()));
            assert_eq!(reply(&request(asked, "b@example.net")), None);
        }
        let release = 7;
        assert_eq!(reply(&request(release, "a@example.net")), None);
    }
}
