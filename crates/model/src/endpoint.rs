//! Validated types for hosts, IP networks and HTTP URLs.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use url::Url;

use super::text::serde_as_text;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl FromStr for Host {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            if address.is_unspecified() || address.is_multicast() {
                return Err(format!("{address} is not one host; write the address to dial"));
            }
            return Ok(Self::Address(address));
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let valid = |label: &str| (1..64).contains(&label.len()) && label.chars().all(allowed);
        // Refuse a name whose last part is a number. No top-level domain is a number, so text such
        // as 192.0.2.300 is a mistyped address and not a DNS name.
        let last = name.rsplit('.').next().unwrap_or(name);
        if name.len() <= 253 && name.split('.').all(valid) && last.parse::<u64>().is_err() {
            return Ok(Self::Name(name.to_ascii_lowercase()));
        }
        Err(format!(
            "`{text}` is neither an IP address nor a DNS name; \
             write one such as 192.0.2.1 or staging.example.net"
        ))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Name(name) => name.fmt(out),
        }
    }
}

serde_as_text!(Host);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub host: Host,
    pub port: u16,
}

impl HostPort {
    pub fn parse_with_default(text: &str, port: u16) -> Result<Self, String> {
        match text.parse() {
            Ok(host) => Ok(Self { host, port }),
            Err(_) => text.parse(),
        }
    }
}

impl FromStr for HostPort {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let split = text.rsplit_once(':');
        match split.and_then(|(host, port)| Some((host, port.parse().ok()?))) {
            Some((host, port @ 1..)) => Ok(Self { host: host.parse()?, port }),
            _ => Err(format!("`{text}` lacks a valid port; write it like 127.0.0.1:80")),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.host {
            Host::Address(IpAddr::V6(address)) => write!(out, "[{address}]:{}", self.port),
            host @ (Host::Address(IpAddr::V4(_)) | Host::Name(_)) => {
                write!(out, "{host}:{}", self.port)
            }
        }
    }
}

serde_as_text!(HostPort);

/// An IP network. An address without a prefix length stands for that single host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet(pub IpNet);

impl FromStr for Subnet {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        network
            .map(|network: IpNet| Self(network.trunc()))
            .map_err(|_| format!("`{text}` is not a network; write it like 10.255.0.0/24"))
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

serde_as_text!(Subnet);

/// An HTTP URL. A URL may hold a token, so this type has no `Display` and errors do not repeat it.
#[derive(Clone, PartialEq, Eq)]
pub struct HttpUrl(Url);

impl HttpUrl {
    pub fn reveal(&self) -> &Url {
        &self.0
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.0.host()? {
            url::Host::Ipv4(address) => Some(address.into()),
            url::Host::Ipv6(address) => Some(address.into()),
            url::Host::Domain(_) => None,
        }
    }

    /// The URL's IP address and port, or `None` if its host is a DNS name.
    pub fn socket(&self) -> Option<std::net::SocketAddr> {
        Some((self.address()?, self.0.port_or_known_default()?).into())
    }

    /// The URL without its credentials and query.
    pub fn public_part(&self) -> String {
        format!("{}{}", self.0.origin().ascii_serialization(), self.0.path())
    }
}

impl FromStr for HttpUrl {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Url::parse(text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            _ => Err("this is not an HTTP URL; write it like http://192.0.2.1:8080/path"),
        }
    }
}

impl fmt::Debug for HttpUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(super::text::MASK)
    }
}

impl serde::Serialize for HttpUrl {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.0.as_str())
    }
}

super::text::deserialize_from_text!(HttpUrl);
