//! An entry of a controller's `management.allow`.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use vsup_model::text::deserialize_from_text;

/// An address and port that branches may connect to through their tunnels.
#[derive(Clone, Copy, Debug)]
pub struct Allowed {
    pub protocol: Protocol,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl FromStr for Allowed {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let (protocol, address) = match text.strip_prefix("udp://") {
            Some(address) => (Protocol::Udp, address),
            None => (Protocol::Tcp, text.strip_prefix("tcp://").unwrap_or(text)),
        };
        match address.parse::<SocketAddr>() {
            Ok(address) if address.port() != 0 => Ok(Self { protocol, address }),
            _ => Err(format!(
                "`{text}` is not an IP address with a port; write it like \
                 198.51.100.7:443, udp://198.51.100.7:53 or \"[2001:db8::7]:443\""
            )),
        }
    }
}

deserialize_from_text!(Allowed);

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}
