//! The rescue login, an SSH server inside the tunnel: its keys, its port, and the result of testing
//! it in a drill.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use ssh_key::public::KeyData;
use ssh_key::{Algorithm, HashAlg, PublicKey};

use super::route::{Step, StepError};
use super::text::checked_text;

pub const MAX_KEYS: usize = 32;
const MAX_KEY_BYTES: usize = 3072;
/// The shortest RSA key that sshd accepts.
const MIN_RSA_BYTES: usize = 1024 / 8;

/// The settings of a rescue login. It lets someone in: it has a key, or takes operators.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "LoginFields")]
pub struct Login {
    #[serde(skip_serializing_if = "Keys::is_empty")]
    pub keys: Keys,
    pub port: Port,
    /// Whether a controller may let a signed-in operator in, with no key.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub operators: bool,
    /// Whether what each shell prints is sent to the controller.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub record: bool,
}

/// The settings of a rescue login, which may let nobody in.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct LoginFields {
    pub keys: Keys,
    #[serde(deserialize_with = "crate::text::unquoted")]
    pub port: Port,
    #[serde(deserialize_with = "crate::text::unquoted")]
    pub operators: bool,
    #[serde(deserialize_with = "crate::text::unquoted")]
    pub record: bool,
}

/// The SSH public keys that may log in through the rescue login.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Key>")]
pub struct Keys(Vec<Key>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct Port(u16);

/// The port and host key of a branch's rescue SSH server, which the branch reports to a controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub port: Port,
    pub host_key: Key,
    /// Whether a controller may let a signed-in operator in, with no key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub operators: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoginState {
    Proven,
    /// An SSH server answers, but vsup has no way to log in.
    Unproven,
    Blocked,
}

/// The result of a drill's attempt to log in to the branch over SSH.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trial {
    Shell,
    Failed(String),
    /// The branch has no rescue login, so the drill tried the box's own SSH port instead, and that
    /// port answered.
    BoxAnswers,
    BoxBlocked(String),
}

checked_text!(
    /// An SSH public key, written as the one line of a `.pub` file.
    Key,
    |text| {
        // The error messages never quote the text, because it may be a private key pasted by
        // mistake.
        let key = match PublicKey::from_openssh(text.trim()) {
            _ if text.len() > MAX_KEY_BYTES => Err("is longer than 3072 bytes"),
            _ if text.contains("PRIVATE KEY") => Err("is a private key"),
            _ if text.trim().contains(['\n', '\r']) => Err("has more than one line"),
            Ok(key) => Ok(key),
            Err(_) => Err("is cut short, altered or preceded by options"),
        };
        let key = key.map_err(|problem| format!("this login key {problem}; give the one line of a .pub file, such as `ssh-ed25519 AAAA... noc`"))?;
        let is_weak = |data: &KeyData| data.rsa().is_some_and(|rsa| rsa.n().as_bytes().len() < MIN_RSA_BYTES);
        if matches!(key.algorithm(), Algorithm::Dsa | Algorithm::Other(_)) || is_weak(key.key_data()) {
            return Err("sshd would not accept this login key; make one with `ssh-keygen -t ed25519`".into());
        }
        Ok(())
    }
);

impl TryFrom<LoginFields> for Login {
    type Error = String;
    fn try_from(
        LoginFields { keys, port, operators, record }: LoginFields,
    ) -> Result<Self, String> {
        if keys.is_empty() && !operators {
            return Err(format!("list 1 to {MAX_KEYS} login keys, or set `operators: true`"));
        }
        Ok(Self { keys, port, operators, record })
    }
}

impl From<Option<&Login>> for LoginFields {
    fn from(login: Option<&Login>) -> Self {
        let Some(Login { keys, port, operators, record }) = login.cloned() else {
            return Self::default();
        };
        Self { keys, port, operators, record }
    }
}

impl Key {
    /// The key's type and its Base64 data, without the trailing comment. The comment is free text,
    /// whereas the rest is safe to put in any file or command.
    pub fn without_comment(&self) -> String {
        self.parsed()
            .and_then(|key| PublicKey::from(key.key_data().clone()).to_openssh().ok())
            .unwrap_or_default()
    }

    /// The key's SHA-256 fingerprint, as `ssh-keygen -l` prints it.
    pub fn fingerprint(&self) -> String {
        self.parsed().map(|key| key.fingerprint(HashAlg::Sha256).to_string()).unwrap_or_default()
    }

    pub fn comment(&self) -> &str {
        self.trim().splitn(3, ' ').nth(2).unwrap_or_default()
    }

    fn parsed(&self) -> Option<PublicKey> {
        PublicKey::from_openssh(self.trim()).ok()
    }
}

impl TryFrom<Vec<Key>> for Keys {
    type Error = String;
    fn try_from(keys: Vec<Key>) -> Result<Self, String> {
        if keys.len() > MAX_KEYS {
            return Err(format!("list 1 to {MAX_KEYS} login keys"));
        }
        Ok(Self(keys))
    }
}

impl Keys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn only(&self, is_kept: impl Fn(&Key) -> bool) -> Self {
        Self(self.iter().filter(|key| is_kept(key)).cloned().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Key> {
        self.0.iter()
    }

    pub fn fingerprints(&self) -> BTreeSet<String> {
        self.iter().map(Key::fingerprint).collect()
    }
}

impl Port {
    /// The highest port allowed for the login. vsup uses the higher ports for its own connections.
    pub const MAX: u16 = 60999;

    pub fn get(self) -> u16 {
        self.0
    }
}

impl Default for Port {
    fn default() -> Self {
        Self(8422)
    }
}

impl TryFrom<u64> for Port {
    type Error = String;
    fn try_from(number: u64) -> Result<Self, String> {
        let port = u16::try_from(number).ok().filter(|port| (1..=Self::MAX).contains(port));
        port.map(Self).ok_or(format!("write a login port from 1 to {}", Self::MAX))
    }
}

impl Trial {
    pub fn state(&self) -> LoginState {
        match self {
            Self::Shell => LoginState::Proven,
            Self::BoxAnswers => LoginState::Unproven,
            Self::Failed(_) | Self::BoxBlocked(_) => LoginState::Blocked,
        }
    }

    pub fn failure(&self) -> Option<StepError> {
        let Self::Failed(cause) = self else { return None };
        Some(Step::Login.failed(cause))
    }

    pub fn warning(&self) -> Option<String> {
        let found = match self {
            Self::Shell | Self::Failed(_) => return None,
            Self::BoxAnswers => "answers, but vsup cannot log in to it".into(),
            Self::BoxBlocked(why) => format!("is out of reach through the tunnel: {why}"),
        };
        Some(format!("there is no rescue login, and the box's own SSH port {found}"))
    }
}
