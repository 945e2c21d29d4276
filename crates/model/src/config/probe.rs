//! The probes that the config keys `ready`, `health` and `reachable` define.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{self, Deserializer};

use super::command::Command;
use super::yaml::Mistake;
use crate::endpoint::{HostPort, HttpUrl};
use crate::text::deserialize_from_text;
use crate::time::Period;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Tcp(HostPort),
    Http(HttpUrl),
    Exec(Command),
    Sip(SipTarget),
}

/// Describes the probe for the status, which any user may read. So the description leaves out a
/// command's arguments and a URL's credentials and query.
impl fmt::Display for Probe {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(target) => write!(out, "tcp {target}"),
            Self::Http(url) => write!(out, "http {}", url.public_part()),
            Self::Exec(command) => write!(out, "exec {}", command.program),
            Self::Sip(target) => write!(out, "sip {}", target.server),
        }
    }
}

/// A probe that repeats, and fails after `failures` misses in a row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub probe: Probe,
    pub every: Duration,
    pub timeout: Duration,
    pub failures: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ready {
    Notify,
    Probe { probe: Box<Probe>, every: Option<Duration>, timeout: Duration },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SipTarget {
    pub uri: String,
    pub server: HostPort,
    pub transport: SipTransport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SipTransport {
    Udp,
    Tcp,
}

impl SipTarget {
    pub fn password(&self) -> Option<&str> {
        let (user, _) = self.uri.strip_prefix("sip:")?.rsplit_once('@')?;
        Some(user.split_once(':')?.1)
    }
}

impl FromStr for SipTarget {
    type Err = String;
    fn from_str(uri: &str) -> Result<Self, String> {
        let plain = uri.chars().all(|c| c.is_ascii_graphic() && !matches!(c, '<' | '>' | '"'));
        let rest = match uri.strip_prefix("sip:") {
            Some(rest) if plain => rest,
            _ => {
                return Err(format!(
                    "`{uri}` is not a SIP URI; write it like sip:127.0.0.1:5060;transport=tcp"
                ));
            }
        };
        let mut parts = rest.rsplit('@').next().unwrap_or(rest).split(';');
        let server = HostPort::parse_with_default(parts.next().unwrap_or_default(), 5060)?;
        let mut transport = SipTransport::Udp;
        for parameter in parts.map(str::to_ascii_lowercase) {
            transport = match parameter.strip_prefix("transport=") {
                Some("udp") => SipTransport::Udp,
                Some("tcp") => SipTransport::Tcp,
                Some(other) => return Err(format!("cannot probe over {other}; use udp or tcp")),
                None => transport,
            };
        }
        Ok(Self { uri: uri.to_owned(), server, transport })
    }
}

deserialize_from_text!(SipTarget);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProbeFile {
    tcp: Option<HostPort>,
    http: Option<HttpUrl>,
    exec: Option<Command>,
    sip: Option<SipTarget>,
    every: Option<Period>,
    timeout: Option<Period>,
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    failures: Option<NonZeroU32>,
}

impl ProbeFile {
    pub fn into_check(mut self) -> Result<Check, Mistake> {
        Ok(Check {
            probe: self.take_probe()?,
            every: self.every.map_or(Duration::from_secs(10), |period| period.0),
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |period| period.0),
            failures: self.failures.map_or(3, NonZeroU32::get),
        })
    }

    fn take_probe(&mut self) -> Result<Probe, Mistake> {
        let given = [
            self.tcp.take().map(Probe::Tcp),
            self.http.take().map(Probe::Http),
            self.exec.take().map(Probe::Exec),
            self.sip.take().map(Probe::Sip),
        ];
        let mut given = given.into_iter().flatten();
        match (given.next(), given.next()) {
            (Some(probe), None) => Ok(probe),
            _ => Err(Mistake::new("give exactly one of tcp, http, exec and sip")),
        }
    }
}

pub enum ReadyFile {
    Notify,
    Probe(Box<ProbeFile>),
}

impl ReadyFile {
    pub fn validate(self) -> Result<Ready, Mistake> {
        let Self::Probe(mut file) = self else {
            return Ok(Ready::Notify);
        };
        if file.failures.is_some() {
            let fix = "start_timeout bounds the wait for readiness; remove this key";
            return Err(Mistake::new(fix).at("failures"));
        }
        Ok(Ready::Probe {
            probe: Box::new(file.take_probe()?),
            every: file.every.map(|period| period.0),
            timeout: file.timeout.map_or(DEFAULT_TIMEOUT, |period| period.0),
        })
    }
}

impl<'de> Deserialize<'de> for ReadyFile {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Read;
        impl<'de> de::Visitor<'de> for Read {
            type Value = ReadyFile;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("notify, or a probe such as {tcp: \"127.0.0.1:80\"}")
            }
            fn visit_str<E: de::Error>(self, word: &str) -> Result<ReadyFile, E> {
                match word {
                    "notify" => Ok(ReadyFile::Notify),
                    _ => Err(E::invalid_value(de::Unexpected::Str(word), &self)),
                }
            }
            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<ReadyFile, M::Error> {
                Box::deserialize(de::value::MapAccessDeserializer::new(map)).map(ReadyFile::Probe)
            }
        }
        input.deserialize_any(Read)
    }
}
