//! A staging snapshot: all that a branch needs to reach its controllers.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::endpoint::{Host, HttpUrl, Subnet};
use super::join::Hardware;
use super::login::Login;
use super::name::Label;
use super::text::{Secret, checked_text};
use super::time::{Interval, WallTime};
use super::wan::Wan;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub branch: Label,
    pub chassis_id: Label,
    pub id: Identity,
    pub credential: Credential,
    pub controllers: Vec<Controller>,
    pub wans: Vec<Wan>,
    pub proposals: Proposals,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<Login>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check_in: Option<Interval>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Interval>,
    /// The login as the operator imported it. Set only while a controller's offers have made
    /// `login` differ from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported: Option<Imported>,
    #[serde(default, skip_serializing_if = "Origin::is_enrolled")]
    pub origin: Origin,
}

/// How a snapshot came to be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// It was made for one branch, and carried to the box.
    #[default]
    Enrolled,
    /// It is a *join snapshot*, which many boxes share, and with which each can only ask to join.
    /// Its `branch` and `chassis_id` are the join key's name.
    JoinKey,
    /// The box got it by joining, when its hardware was this. The box made the key.
    Joined(Hardware),
}

impl Origin {
    fn is_enrolled(&self) -> bool {
        *self == Self::Enrolled
    }
}

/// The rescue login's settings as an operator imported them on the box. Unless the config lets a
/// controller add keys, a controller's offer can allow only keys from this list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Imported {
    pub login: Option<Login>,
}

impl Snapshot {
    pub fn is_for_joining(&self) -> bool {
        self.origin == Origin::JoinKey
    }

    pub fn has_joined(&self) -> bool {
        matches!(self.origin, Origin::Joined(_))
    }

    pub fn imported_login(&self) -> Option<&Login> {
        self.imported.as_ref().map_or(&self.login, |imported| &imported.login).as_ref()
    }

    /// Whether the two snapshots have the same identity and key. A renewed certificate keeps its
    /// key.
    pub fn has_key_of(&self, other: &Self) -> bool {
        let is_same_key = match (&self.credential, &other.credential) {
            (Credential::Certificate(own), Credential::Certificate(other)) => own.key == other.key,
            (own, other) => own == other,
        };
        is_same_key && self.id == other.id
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credential {
    Psk(Psk),
    Certificate(Certificate),
}

impl Credential {
    /// The bytes that only the branch and its controllers know.
    pub fn secret(&self) -> Vec<u8> {
        match self {
            Self::Psk(psk) | Self::Certificate(Certificate { shared_secret: Some(psk), .. }) => {
                psk.reveal().to_vec()
            }
            Self::Certificate(own) => secret_of_key(own.key.reveal()),
        }
    }
}

/// Leaves the spaces and line ends out of a private key in PEM, since an editor may change them.
pub fn secret_of_key(pem: &str) -> Vec<u8> {
    String::from_iter(pem.split_whitespace()).into()
}

/// A pre-shared key. It may hold any bytes, but is never empty.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Psk(#[serde(with = "hex")] Vec<u8>);

impl Psk {
    pub fn new(key: Vec<u8>) -> Result<Self, &'static str> {
        match key.len() {
            _ if key.trim_ascii().is_empty() => Err("the key is empty; fill it in"),
            ..=4096 => Ok(Self(key)),
            _ => Err("the key is longer than 4096 bytes; check that it is the right one"),
        }
    }

    pub fn reveal(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Psk {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(super::text::MASK)
    }
}

/// A certificate with its private key and authorities, all as PEM text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub cert: String,
    pub key: Secret,
    /// The certificates of the authorities that the branch trusts, and any intermediate
    /// certificates that it sends with its own.
    pub authorities: Vec<String>,
    pub not_before: WallTime,
    pub not_after: WallTime,
    /// If the box has made `key` itself, the secret from which it and its controllers derive the
    /// key for grants.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_secret: Option<Psk>,
}

impl Certificate {
    /// Returns a warning if the certificate is not valid yet, has expired, or expires within 30
    /// days.
    pub fn validity_warning(&self, now: WallTime) -> Option<String> {
        const NOTICE: Duration = Duration::from_secs(30 * 24 * 3600);
        if now + NOTICE >= self.not_after {
            return Some(format!("the certificate is valid only until {}", self.not_after.plain()));
        }
        let from = self.not_before.plain();
        (now < self.not_before)
            .then(|| format!("the clock is behind: the certificate starts at {from}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controller {
    pub address: Host,
    pub port: Option<NonZeroU16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls_port: Option<NonZeroU16>,
    pub id: Identity,
    pub subnets: Vec<Subnet>,
    pub alarm_url: Option<HttpUrl>,
    /// The pre-shared key that authenticates the controller, if it differs from the branch's key.
    pub remote_psk: Option<Psk>,
}

/// Identifies a controller across snapshots, by its address and port. The IKE identity would not
/// do, because the controllers of one fleet share it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ControllerKey(pub String);

impl Controller {
    pub fn key(&self) -> ControllerKey {
        ControllerKey(match self.port {
            Some(port) => format!("{} port {port}", self.address),
            None => self.address.to_string(),
        })
    }
}

/// The IKE and ESP proposals. An empty list selects the defaults of the swanctl template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Proposals {
    pub ike: Vec<Proposal>,
    pub esp: Vec<Proposal>,
}

checked_text!(
    /// One set of IKE or ESP algorithms in strongSwan's notation, such as `aes256-sha256-ecp256`.
    Proposal,
    |text| {
        let word = |word: &str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        if text.len() <= 255 && text.split('-').all(word) {
            return Ok(());
        }
        Err(format!("`{text}` is not one proposal; write each like aes256-sha256-ecp256"))
    }
);

checked_text!(
    /// An IKE identity that names one peer.
    Identity,
    |text| {
        // Refuse the identities that strongSwan reads as a wildcard or as a range of addresses.
        let untyped = ["ipv4:", "ipv6:"].iter().find_map(|kind| text.strip_prefix(kind));
        let address = untyped.unwrap_or(text).trim();
        let range = address.split_once('-').is_some_and(|(from, to)| {
            from.parse::<IpAddr>().is_ok() && to.parse::<IpAddr>().is_ok()
        });
        let anyone = matches!(address, "" | "%any" | "%any6" | "0::0")
            || text.contains('*')
            || range
            || address.parse::<IpNet>().is_ok()
            || address.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
        if anyone {
            Err(format!(
                "the id `{text}` would match more than one peer; \
                 write one such as branch1@example.net"
            ))
        } else if text.len() > 255 || !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            Err("strongSwan takes no such id; use up to 255 printable ASCII characters".into())
        } else {
            Ok(())
        }
    }
);
