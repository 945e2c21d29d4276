//! The kinds of key that a branch can have, and how each is made.
//!
//! Every kind is stored as one byte string, whose prefix tells them apart. So an export passes whole
//! through a controller that knows only some kinds, and a revocation has one fingerprint to keep.

use anyhow::{Context, Result};
use ring::rand::SecureRandom;
use vsup_model::join::PublicKey;
use vsup_model::snapshot::{Identity, Psk};
use vsup_model::text::fingerprint;

use super::authority::Authority;
use super::{Branch, Common, identity};
use crate::config::{Auth, ControllerConfig};

const CERTIFIED: &str = "ed25519:";
const OF_THE_BOX: &str = "ed25519:public:";
const AWAITED: &str = "ed25519:awaited:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    PreShared,
    /// The seed of a certificate's private key, which the controller has made.
    Seed,
    /// The public half of a key that the box has made.
    OfTheBox(PublicKey),
    /// A place for a key that the box has yet to send. No certificate is issued for it.
    Awaited,
}

/// Who makes a new key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeySource {
    Controller,
    /// The box will, and has not yet.
    BoxLater,
    Box(PublicKey),
}

impl KeyKind {
    pub fn of(key: &Psk) -> Self {
        let after = |prefix: &str| key.reveal().strip_prefix(prefix.as_bytes());
        let mut public = [0; 32];
        let digits = after(OF_THE_BOX).and_then(|rest| rest.get(..64));
        if digits.is_some_and(|digits| hex::decode_to_slice(digits, &mut public).is_ok()) {
            Self::OfTheBox(PublicKey(public))
        } else if after(AWAITED).is_some() {
            Self::Awaited
        } else if after(CERTIFIED).is_some() {
            Self::Seed
        } else {
            Self::PreShared
        }
    }
}

impl Branch {
    pub fn key_kind(&self) -> KeyKind {
        KeyKind::of(&self.key)
    }

    pub fn auth(&self) -> Auth {
        if self.key_kind() == KeyKind::PreShared { Auth::Psk } else { Auth::Certificate }
    }

    /// Whether the branch's box makes its own keys, so that the controller has no snapshot to print.
    pub fn joins(&self) -> bool {
        matches!(self.key_kind(), KeyKind::OfTheBox(_) | KeyKind::Awaited)
    }

    /// Who makes the branch's next key.
    pub fn key_source(&self) -> KeySource {
        if self.joins() { KeySource::BoxLater } else { KeySource::Controller }
    }
}

impl Common {
    /// Makes an identity and a key for a branch, and the certificate authority if it is needed and
    /// missing. A pre-shared key gets the identity `unused`, if given. A certificate always gets a
    /// new identity, since the revocation list refers to certificates by identity alone.
    pub(super) fn new_credential(
        &mut self,
        config: &ControllerConfig,
        name: &str,
        unused: Option<Identity>,
        source: KeySource,
    ) -> Result<(Identity, Psk)> {
        let is_pre_shared = source == KeySource::Controller && config.auth == Auth::Psk;
        if !is_pre_shared {
            self.make_authority_if_absent()?;
        }
        let id = unused.filter(|_| is_pre_shared);
        let id = id.map_or_else(|| tagged_identity(config, name, fastrand::u32(..)), Ok)?;
        let key = match source {
            KeySource::Controller if is_pre_shared => random_key("")?,
            KeySource::Controller => new_seed()?,
            KeySource::BoxLater => random_key(AWAITED)?,
            KeySource::Box(public) => key_of_box(public, &id)?,
        };
        Ok((id, key))
    }

    pub fn make_authority_if_absent(&mut self) -> Result<()> {
        if self.authority.is_none() {
            self.authority = Some(Authority::new()?);
        }
        Ok(())
    }
}

/// The identity and the stored key for the key that a box has made for a rotation. Both follow from
/// that key, so controllers that share no database come to the same.
pub(super) fn next_of_box(
    config: &ControllerConfig,
    name: &str,
    public: PublicKey,
) -> Result<(Identity, Psk)> {
    let id = tagged_identity(config, name, fingerprint(public.0) as u32)?;
    key_of_box(public, &id).map(|key| (id, key))
}

/// The key of the kind `auth` that these secret bytes make.
pub(super) fn of_bytes(auth: Auth, secret: &[u8]) -> Result<Psk> {
    let prefix = if auth == Auth::Psk { "" } else { CERTIFIED };
    Psk::new(format!("{prefix}{}", hex::encode(secret)).into()).map_err(anyhow::Error::msg)
}

pub(super) fn new_seed() -> Result<Psk> {
    random_key(CERTIFIED)
}

pub fn tagged_identity(config: &ControllerConfig, name: &str, tag: u32) -> Result<Identity> {
    identity(config, name)?
        .replacen('@', &format!("+{tag:08x}@"), 1)
        .parse()
        .map_err(anyhow::Error::msg)
}

/// The identity is part of the stored key, so that a box which sends another box's public key
/// cannot have that key's fingerprint revoked.
fn key_of_box(public: PublicKey, id: &Identity) -> Result<Psk> {
    Psk::new(format!("{OF_THE_BOX}{} {id}", hex::encode(public.0)).into())
        .map_err(anyhow::Error::msg)
}

fn random_key(prefix: &str) -> Result<Psk> {
    let mut random = [0; 32];
    ring::rand::SystemRandom::new().fill(&mut random).ok().context("cannot get random bytes")?;
    Psk::new(format!("{prefix}{}", hex::encode(random)).into_bytes()).map_err(anyhow::Error::msg)
}
