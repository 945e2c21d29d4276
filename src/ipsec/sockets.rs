//! Finds TCP connections that someone has opened to the management IP.

use std::collections::HashSet;
use std::net::IpAddr;

const ESTABLISHED: &str = "01";
const LISTEN: &str = "0A";

/// On any address but a loopback one.
pub fn listens_on(port: u16) -> bool {
    let tables = tables();
    let mut sockets = tables.lines().filter_map(parse);
    sockets.any(|(local, own, state)| state == LISTEN && own == port && !local.is_loopback())
}

pub fn inbound_to(address: IpAddr) -> usize {
    let range = read("/proc/sys/net/ipv4/ip_local_port_range");
    let mut bounds = range.split_whitespace().flat_map(str::parse);
    let ephemeral = bounds.next().unwrap_or(32768)..=bounds.next().unwrap_or(60999);
    let tables = tables();
    let sockets: Vec<_> = tables.lines().filter_map(parse).collect();
    let listening: HashSet<u16> =
        sockets.iter().filter(|(.., state)| *state == LISTEN).map(|(_, port, _)| *port).collect();
    // A login outlives its listener while sshd restarts, so the port's range counts too.
    let inbound = |port: &u16| listening.contains(port) || !ephemeral.contains(port);
    let open = sockets.iter().filter(|(.., state)| *state == ESTABLISHED);
    open.filter(|(local, port, _)| *local == address && inbound(port)).count()
}

fn tables() -> String {
    read("/proc/net/tcp") + &read("/proc/net/tcp6")
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn parse(line: &str) -> Option<(IpAddr, u16, &str)> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    let printed = hex::decode(address).ok()?;
    let words = printed.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word));
    let bytes: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
    let address = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(ipv4) => IpAddr::from(ipv4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?, fields.nth(1)?))
}
