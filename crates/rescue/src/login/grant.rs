//! The grant, by which a controller lets an operator in on one connection, with no key on the box.
//!
//! The controller opens a connection to the rescue login and asks for a challenge. It signs the
//! challenge and the operator's name with a key that is derived from the branch's tunnel key. The
//! box then hands that same connection to an sshd which asks for no key. The challenge is new for
//! each connection, so a grant cannot be kept or used twice, and no clock is involved.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ring::hmac;
use ring::rand::{SystemRandom, generate};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::timeout;
use vsup_model::login_report::LoginId;
use vsup_model::snapshot::Credential;

use crate::net::{Stream, lines};

/// The controller's first message. It is a JSON string, so its first byte is a quotation mark,
/// with which no SSH client starts.
const OPENING: &str = "vsup grant 1";
/// How long the box waits for a caller's first byte. An SSH client that waits for the server to
/// speak first is held up for this long.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(3);
const CHALLENGE_LIFETIME: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: LoginId,
    pub who: String,
}

/// A key that signs challenges.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SigningKey(#[serde(with = "hex")] Vec<u8>);

/// A message with proof of who sent it. It has several signatures while the sender cannot tell
/// which of two keys the receiver has, as during a rotation.
#[derive(Serialize, Deserialize)]
pub struct Signed {
    /// The message in JSON. It stays text, so that a field which a later release adds is signed too.
    message: String,
    signatures: Vec<String>,
}

/// What a box needs to check grants.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gate {
    pub key: SigningKey,
    /// The controller's management address. A grant from any other address is not taken, so a
    /// copy of the branch's snapshot is not enough to get a shell.
    pub controller: IpAddr,
}

impl SigningKey {
    /// Derives a key from `secret`. Keys for different purposes are of no use for each other.
    pub fn derive(secret: &[u8], purpose: &str) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), purpose.as_bytes());
        Self(derived.as_ref().to_vec())
    }

    pub fn random() -> Result<Self> {
        Ok(Self(random_bytes()?.into()))
    }

    pub fn for_grants(credential: &Credential) -> Self {
        Self::derive(&credential.secret(), OPENING)
    }

    /// Derives a key for messages that are not [`Signed`].
    pub fn for_purpose(&self, purpose: &[u8]) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&self.as_hmac(), purpose).as_ref())
    }

    fn as_hmac(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }
}

impl std::fmt::Debug for SigningKey {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(vsup_model::text::MASK)
    }
}

impl Signed {
    pub fn new(
        message: &impl Serialize,
        challenge: &[u8; 32],
        keys: &[SigningKey],
    ) -> Result<Self> {
        let message = serde_json::to_string(message)?;
        let signed = [challenge, message.as_bytes()].concat();
        let sign = |key: &SigningKey| hex::encode(hmac::sign(&key.as_hmac(), &signed));
        Ok(Self { signatures: keys.iter().map(sign).collect(), message })
    }

    /// Returns the message, if `key` has signed it together with `challenge`.
    pub fn open<T: serde::de::DeserializeOwned>(
        &self,
        challenge: &[u8; 32],
        key: &SigningKey,
    ) -> Result<T> {
        let signed = [challenge, self.message.as_bytes()].concat();
        let mut signatures = self.signatures.iter().filter_map(|text| hex::decode(text).ok());
        let is_signed =
            signatures.any(|signature| hmac::verify(&key.as_hmac(), &signed, &signature).is_ok());
        ensure!(is_signed, "the signature is wrong");
        serde_json::from_str(&self.message).ok().context("the message is not understood")
    }
}

impl Gate {
    /// Checks the grant of a new connection. Returns `None` if the caller brings no grant, and so
    /// needs a listed key.
    pub async fn admit(&self, stream: &mut TcpStream) -> Result<Option<Grant>> {
        if stream.peer_addr()?.ip() != self.controller {
            return Ok(None);
        }
        let mut first = [0];
        let _ = timeout(FIRST_BYTE_TIMEOUT, stream.peek(&mut first)).await;
        if first != *b"\"" {
            return Ok(None);
        }
        stream.set_nodelay(true)?;
        self.check(stream).await.map(Some)
    }

    async fn check(&self, stream: &mut impl Stream) -> Result<Grant> {
        let challenge = random_bytes()?;
        let exchange = async {
            ensure!(lines::receive::<String>(stream).await? == OPENING, "its kind is not known");
            lines::send(stream, &challenge).await?;
            lines::receive::<Signed>(stream).await?.open::<Grant>(&challenge, &self.key)
        };
        let checked = timeout(CHALLENGE_LIFETIME, exchange).await;
        let checked = checked.unwrap_or_else(|_| Err(anyhow!("it has expired")));
        lines::send(stream, &checked.as_ref().map(drop).map_err(ToString::to_string)).await?;
        checked.context("a grant was refused")
    }
}

/// The controller's side: presents `grant` on a new connection to a rescue login. After that,
/// `stream` leads to a root shell.
pub async fn present(stream: &mut impl Stream, grant: &Grant, keys: &[SigningKey]) -> Result<()> {
    lines::send(stream, &OPENING).await?;
    let challenge = lines::receive(stream).await.context("the box takes no grant")?;
    lines::send(stream, &Signed::new(grant, &challenge, keys)?).await?;
    lines::receive::<Result<(), String>>(stream).await?.map_err(anyhow::Error::msg)
}

pub fn random_bytes() -> Result<[u8; 32]> {
    Ok(generate(&SystemRandom::new()).ok().context("no random bytes")?.expose())
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    fn key(secret: &str) -> SigningKey {
        SigningKey::derive(secret.as_bytes(), OPENING)
    }

    fn grant() -> Grant {
        Grant { id: 1.into(), who: "lead@example.net".into() }
    }

    /// Runs `caller` against a box whose secret is `box`, and returns the box's verdict.
    async fn verdict(caller: impl AsyncFnOnce(&mut DuplexStream)) -> Result<Grant, String> {
        let (mut near, mut far) = duplex(8192);
        let gate = Gate { key: key("box"), controller: [192, 0, 2, 1].into() };
        let (verdict, ()) = tokio::join!(gate.check(&mut far), caller(&mut near));
        verdict.map_err(|error| error.root_cause().to_string())
    }

    async fn challenge(stream: &mut DuplexStream) -> [u8; 32] {
        lines::send(stream, &OPENING).await.unwrap();
        lines::receive(stream).await.unwrap()
    }

    #[tokio::test]
    async fn either_key_of_a_rotation_lets_the_operator_in() {
        for keys in [[key("box"), key("next")], [key("old"), key("box")]] {
            let caller = async |stream: &mut _| present(stream, &grant(), &keys).await.unwrap();
            assert_eq!(verdict(caller).await, Ok(grant()));
        }
    }

    #[tokio::test]
    async fn a_grant_for_another_box_gets_nothing() {
        let caller = async |stream: &mut _| {
            present(stream, &grant(), &[key("another box")]).await.unwrap_err();
        };
        assert_eq!(verdict(caller).await, Err("the signature is wrong".into()));
    }

    #[tokio::test]
    async fn a_replayed_grant_gets_nothing() {
        let mut kept = None;
        for expected in [Ok(grant()), Err("the signature is wrong".into())] {
            let caller = async |stream: &mut _| {
                let fresh = Signed::new(&grant(), &challenge(stream).await, &[key("box")]).unwrap();
                lines::send(stream, kept.get_or_insert(fresh)).await.unwrap();
            };
            assert_eq!(verdict(caller).await, expected);
        }
    }

    #[tokio::test]
    async fn a_grant_under_another_name_gets_nothing() {
        let caller = async |stream: &mut _| {
            let mut signed =
                Signed::new(&grant(), &challenge(stream).await, &[key("box")]).unwrap();
            signed.message = signed.message.replace("lead", "someone");
            lines::send(stream, &signed).await.unwrap();
        };
        assert_eq!(verdict(caller).await, Err("the signature is wrong".into()));
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_grant_gets_nothing() {
        let caller = async |stream: &mut _| {
            let signed = Signed::new(&grant(), &challenge(stream).await, &[key("box")]).unwrap();
            tokio::time::sleep(CHALLENGE_LIFETIME + Duration::from_secs(1)).await;
            lines::send(stream, &signed).await.unwrap();
        };
        assert_eq!(verdict(caller).await, Err("it has expired".into()));
    }
}
