//! Decides whether a request comes from the reverse proxy of `web_proxy`, and reads what that proxy
//! says of the visitor.

use std::net::{IpAddr, SocketAddr};

use hyper::HeaderMap;
use vsup_host::process::accounts;
use vsup_model::config::consumers::HeaderName;

use crate::config::web::WebProxy;
use crate::http::Caller;
use crate::store::tokens::Person;

const MAX_USER_BYTES: usize = 255;

/// Whether the connection is the proxy's. Any local user can connect from this host's addresses,
/// so a connection from this host must also belong to one of the proxy's accounts.
pub fn is_proxy(proxy: &WebProxy, caller: &Caller) -> bool {
    let peer = caller.peer.ip();
    let is_listed = match &proxy.from.0[..] {
        [] => peer.is_loopback(),
        listed => listed.iter().any(|subnet| subnet.0.contains(&peer)),
    };
    if !is_listed {
        return false;
    }
    match owner(caller) {
        Some(uid) => proxy.accounts.0.iter().any(|name| uid_of(name) == Some(uid)),
        None => !is_own_address(peer),
    }
}

/// The person whom the proxy names. There is none if the header appears twice, since the proxy has
/// then also forwarded one that the visitor sent.
pub fn person(proxy: &WebProxy, headers: &HeaderMap) -> Option<Person> {
    let user = single(headers, proxy.user_header.as_ref()?)?;
    let groups = proxy.groups_header.as_ref().and_then(|name| single(headers, name));
    let groups = groups.into_iter().flat_map(|groups| groups.split(','));
    let groups = groups.map(|group| group.trim().to_owned()).collect();
    (1..=MAX_USER_BYTES).contains(&user.len()).then(|| Person { user: user.to_owned(), groups })
}

/// The address from which the proxy was called. It is the last in `X-Forwarded-For`, since the
/// visitor may have sent the earlier ones.
pub fn visitor_address(headers: &HeaderMap) -> Option<IpAddr> {
    let last = headers.get_all("x-forwarded-for").iter().next_back()?;
    last.to_str().ok()?.rsplit(',').next()?.trim().parse().ok()
}

fn single<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let values: Vec<_> = headers.get_all(&**name).iter().collect();
    let [value] = values[..] else { return None };
    Some(str::from_utf8(value.as_bytes()).ok()?.trim())
}

fn uid_of(account: &str) -> Option<u32> {
    accounts::look_up(Some(account), None).ok().map(|user| user.account.uid)
}

fn is_own_address(address: IpAddr) -> bool {
    let Ok(mut interfaces) = nix::ifaddrs::getifaddrs() else { return true };
    let has_it = |interface: nix::ifaddrs::InterfaceAddress| {
        let Some(own) = interface.address else { return false };
        let v4 = own.as_sockaddr_in().map(|own| IpAddr::from(own.ip()));
        v4.or(own.as_sockaddr_in6().map(|own| own.ip().into())) == Some(address)
    };
    address.is_loopback() || interfaces.any(has_it)
}

/// The user whose process on this host holds the other end of the connection.
fn owner(caller: &Caller) -> Option<u32> {
    ["tcp", "tcp6"].into_iter().find_map(|family| {
        let table = std::fs::read_to_string(format!("/proc/thread-self/net/{family}")).ok()?;
        table.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [_, local, remote, _, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
            // A socket that its process has closed has no inode, and is listed as root's.
            let is_other_end =
                (socket_address(local)?, socket_address(remote)?) == (caller.peer, caller.local);
            (is_other_end && inode != "0").then_some(uid.parse().ok()?)
        })
    })
}

/// Reads an address as `/proc/net/tcp` writes it: in hex, with each 32 bits in the machine's order.
fn socket_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let bytes = hex::decode(address).ok()?;
    let words = bytes.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word));
    let bytes: Vec<_> = words.flat_map(u32::to_ne_bytes).collect();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
