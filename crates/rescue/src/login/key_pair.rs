//! Ed25519 key pairs, used for the rescue login's host key and for the one-time key of a test
//! login.

use anyhow::{Context, Result, anyhow};
use ring::signature::{Ed25519KeyPair, KeyPair as _};
use serde::{Deserialize, Serialize};
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};
use vsup_model::login::Key;
use vsup_model::text::Secret;

/// The private and the public key, in OpenSSH's formats.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyPair {
    pub private: Secret,
    pub public: Key,
}

impl KeyPair {
    pub fn generate() -> Result<Self> {
        let seed: [u8; 32] = ring::rand::generate(&ring::rand::SystemRandom::new())
            .ok()
            .context("no random numbers")?
            .expose();
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).ok().context("cannot make a key")?;
        let both = [&seed, pair.public_key().as_ref()].concat();
        let key = PrivateKey::from(Ed25519Keypair::from_bytes(both.as_slice().try_into()?)?);
        Ok(Self {
            private: key.to_openssh(LineEnding::LF)?.parse().map_err(|error| anyhow!("{error}"))?,
            public: key.public_key().to_openssh()?.parse().map_err(anyhow::Error::msg)?,
        })
    }
}
