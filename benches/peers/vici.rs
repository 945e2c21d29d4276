//! As much of charon's control protocol as it takes to place calls and hear how they end.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::strongswan::Charon;

const REQUEST: u8 = 0;
const REGISTER: u8 = 3;
const EVENT: u8 = 7;
const KEY_VALUE: u8 = 3;

pub struct Vici(UnixStream);

/// An `ike-updown` or a `child-updown`.
pub struct Event {
    pub name: String,
    pub up: bool,
    pub connection: String,
    /// The caller's address inside the tunnel.
    pub address: Option<Ipv4Addr>,
}

impl Vici {
    pub fn to(charon: &Charon) -> Self {
        let stream = UnixStream::connect(&charon.socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self(stream)
    }

    /// Says whether the command succeeded.
    pub fn ask(&mut self, command: &str, pairs: &[(&str, &str)]) -> bool {
        let mut packet = named(REQUEST, command);
        for (key, value) in pairs {
            packet.extend(pair(key, value));
        }
        self.send(&packet);
        self.receive().unwrap()[1..].starts_with(&pair("success", "yes"))
    }

    pub fn subscribe(&mut self, event: &str) {
        self.send(&named(REGISTER, event));
        self.receive().unwrap();
    }

    pub fn event(&mut self) -> Event {
        let packet = self.receive().unwrap();
        assert_eq!(packet[0], EVENT);
        let (name, message) = take_name(&packet);
        let rest = message.strip_prefix(&pair("up", "yes")[..]);
        let connection = take_name(rest.unwrap_or(message)).0;
        Event { name, up: rest.is_some(), connection, address: virtual_address(message) }
    }

    fn send(&mut self, packet: &[u8]) {
        self.0.write_all(&[&(packet.len() as u32).to_be_bytes(), packet].concat()).unwrap();
    }

    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let mut packet = vec![0; u32::from_be_bytes(length) as usize];
        self.0.read_exact(&mut packet).map(|()| packet)
    }
}

fn named(kind: u8, name: &str) -> Vec<u8> {
    [&[kind, name.len() as u8], name.as_bytes()].concat()
}

fn pair(key: &str, value: &str) -> Vec<u8> {
    [&named(KEY_VALUE, key), &(value.len() as u16).to_be_bytes()[..], value.as_bytes()].concat()
}

fn take_name(bytes: &[u8]) -> (String, &[u8]) {
    let (name, rest) = bytes[2..].split_at(bytes[1].into());
    (String::from_utf8_lossy(name).into_owned(), rest)
}

/// The first item of the list `local-vips`. An item is its type, two bytes of length, and its text.
fn virtual_address(message: &[u8]) -> Option<Ipv4Addr> {
    let name = b"local-vips";
    let list = message.windows(name.len()).position(|window| window == name)? + name.len();
    let ([_, _, length], rest) = message[list..].split_first_chunk()?;
    str::from_utf8(rest.get(..usize::from(*length))?).ok()?.parse().ok()
}
