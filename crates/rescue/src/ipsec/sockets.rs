//! The TCP sockets at the management IP, in the box's namespace and in the rescue namespace.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::wan::rescue_namespace::OWN_PORTS;

const ESTABLISHED: u8 = 0x01;
const SYN_RECEIVED: u8 = 0x03;
const LISTEN: u8 = 0x0a;

struct Socket {
    address: IpAddr,
    port: u16,
    state: u8,
    retransmits: u32,
    /// The inode is unique for as long as the socket is open.
    inode: u64,
}

#[derive(Default)]
pub struct Sockets {
    all: Vec<Socket>,
    /// The connections that someone has opened to the management IP.
    pub inbound: Vec<u64>,
}

/// Whether something listens on this TCP port, at any address but a loopback one.
pub fn listens_on(port: u16) -> bool {
    of_process("thread-self").iter().any(|socket| {
        socket.state == LISTEN && socket.port == port && !socket.address.is_loopback()
    })
}

impl Sockets {
    /// `in_namespace` is a process in the rescue namespace.
    pub fn at(address: IpAddr, in_namespace: Option<i32>) -> Self {
        let range = read("/proc/sys/net/ipv4/ip_local_port_range");
        let mut bounds = range.split_whitespace().flat_map(str::parse);
        let box_ephemeral = bounds.next().unwrap_or(32768)..=bounds.next().unwrap_or(60999);
        let mut processes = Vec::new();
        if let Some(pid) = in_namespace {
            processes.push((pid.to_string(), OWN_PORTS));
        }
        processes.push(("thread-self".to_owned(), box_ephemeral));

        let mut found = Self::default();
        for (process, ephemeral) in processes {
            let sockets = of_process(&process);
            let listening: HashSet<_> = sockets
                .iter()
                .filter(|socket| socket.state == LISTEN)
                .map(|socket| socket.port)
                .collect();
            for socket in sockets.into_iter().filter(|socket| socket.address == address) {
                // Any local port outside the ephemeral range counts as inbound too, since a login
                // outlives its listener while sshd restarts.
                let is_inbound =
                    listening.contains(&socket.port) || !ephemeral.contains(&socket.port);
                if is_inbound && socket.state == ESTABLISHED {
                    found.inbound.push(socket.inode);
                }
                found.all.push(socket);
            }
        }
        found
    }

    /// Whether TCP acknowledgements show that data sent into the tunnel arrives. Incoming packets
    /// alone, such as connection attempts, do not show this.
    pub fn are_acknowledged(&self) -> bool {
        self.all.iter().any(|socket| socket.state == ESTABLISHED && socket.retransmits == 0)
            && !self.all.iter().any(|socket| socket.state == SYN_RECEIVED)
    }
}

fn of_process(process: &str) -> Vec<Socket> {
    let tables = ["tcp", "tcp6"].map(|table| read(&format!("/proc/{process}/net/{table}")));
    tables.concat().lines().filter_map(parse).collect()
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn parse(line: &str) -> Option<Socket> {
    let [_, local, _, state, _, _, retransmits, _, _, inode, ..] =
        line.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let (address, port) = local.split_once(':')?;
    let printed = hex::decode(address).ok()?;
    let words = printed.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word));
    let bytes: Vec<u8> = words.flat_map(u32::to_ne_bytes).collect();
    Some(Socket {
        address: match <[u8; 4]>::try_from(bytes.as_slice()) {
            Ok(ipv4) => IpAddr::from(ipv4),
            Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
        },
        port: u16::from_str_radix(port, 16).ok()?,
        state: u8::from_str_radix(state, 16).ok()?,
        retransmits: u32::from_str_radix(retransmits, 16).ok()?,
        inode: inode.parse().ok()?,
    })
}

#[test]
fn attempts_to_connect_and_retransmissions_are_no_sign_of_life() {
    let acknowledged = |sockets: &[(u8, u32)]| {
        let socket = |(state, retransmits): &(u8, u32)| {
            let line =
                format!("0: 0100007F:0016 0100007F:9C40 {state:02X} 0:0 0:0 {retransmits:X} 0 0 7");
            parse(&line).unwrap()
        };
        Sockets { all: sockets.iter().map(socket).collect(), inbound: Vec::new() }
            .are_acknowledged()
    };
    assert!(acknowledged(&[(LISTEN, 0), (ESTABLISHED, 0), (ESTABLISHED, 3)]));
    assert!(!acknowledged(&[(LISTEN, 0), (SYN_RECEIVED, 0)]));
    assert!(!acknowledged(&[(ESTABLISHED, 10)]));
    assert!(!acknowledged(&[(ESTABLISHED, 0), (SYN_RECEIVED, 2)]));
}
