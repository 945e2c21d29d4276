//! Lists the TCP sockets on the management IP (the branch's address inside the tunnel), in the
//! box's namespace and in the rescue namespace.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::wan::rescue_namespace::OWN_PORTS;

const ESTABLISHED: u8 = 0x01;
const SYN_RECEIVED: u8 = 0x03;
const LISTEN: u8 = 0x0a;
const STUCK_AFTER: u32 = 2;

struct Socket {
    address: IpAddr,
    port: u16,
    state: u8,
    retransmits: u32,
    /// The socket's inode number, which identifies it for as long as it is open.
    inode: u64,
}

#[derive(Default)]
pub struct Sockets {
    all: Vec<Socket>,
    /// The inode numbers of the established connections that someone has opened to the management
    /// IP.
    pub inbound: Vec<u64>,
}

/// Whether any socket listens for TCP connections on `port`, at an address other than loopback.
pub fn listens_on(port: u16) -> bool {
    of_process("thread-self").iter().any(|socket| {
        socket.state == LISTEN && socket.port == port && !socket.address.is_loopback()
    })
}

impl Sockets {
    /// Lists the TCP sockets whose local address is `address`, in the caller's network namespace.
    /// If `in_namespace` gives the pid of a process in the rescue namespace, lists those there too.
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
                // A connection is inbound if its local port has a listener. Any local port outside
                // the ephemeral range counts too, since a login outlives its listener while sshd
                // restarts.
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

    /// Whether a connection keeps sending data that does not arrive.
    pub fn are_stuck(&self) -> bool {
        self.all.iter().any(|socket| socket.retransmits >= STUCK_AFTER)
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

/// Parses one line of `/proc/PID/net/tcp` or `tcp6`. The kernel prints an address there as 32-bit
/// words in the machine's byte order.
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
