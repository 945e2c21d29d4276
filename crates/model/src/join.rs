//! What a box from a shared image sends to ask for a place in the fleet, and what it gets back.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::name::Label;
use super::text::{MASK, Secret};

pub const PATH: &str = "/v1/joins";
pub const MAX_MACS: usize = 16;
pub const MAX_TEXT_BYTES: usize = 255;
/// The fixed bytes that precede an Ed25519 private key in the PKCS #8 format (RFC 8410).
pub const PKCS8_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
/// What unprogrammed firmware reports as its serial, in lower case and with only its letters and
/// digits.
const FILLERS: [&str; 14] = [
    "tobefilledbyoem",
    "defaultstring",
    "systemserialnumber",
    "chassisserialnumber",
    "baseboardserialnumber",
    "notspecified",
    "notapplicable",
    "notavailable",
    "none",
    "unknown",
    "0123456789",
    "123456789",
    "1234567890",
    "0123456789abcdef",
];

/// An Ed25519 private key that a box has made for itself.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BoxKey(#[serde(with = "hex")] [u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(#[serde(with = "hex")] pub [u8; 32]);

/// What tells one box from another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    /// `None` if the firmware reports no serial, or a filler.
    pub serial: Option<Label>,
    pub model: String,
    /// The addresses that the maker gave the network ports.
    pub macs: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Application {
    pub hardware: Hardware,
    pub key: PublicKey,
    /// The branch whose snapshot the box's disk holds, if it has one: the disk has come from
    /// other hardware, or the controller refuses that snapshot's key.
    pub disk_of: Option<Label>,
}

/// An application, with proof that its sender has the private key.
#[derive(Debug, Serialize, Deserialize)]
pub struct SignedApplication {
    /// The application in JSON. It stays text, so that a field which a later release adds is signed too.
    application: String,
    #[serde(with = "hex")]
    signature: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Holds an `Offer`, with a certificate for the box's key.
    Admitted(serde_json::Value),
    /// The box should ask again soon. Holds what it waits for.
    Waiting(String),
    /// The box should ask again much later. Holds the reason.
    Refused(String),
}

/// How far a box has come in joining, as `vsup status` shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinStatus {
    pub waiting_for: String,
    pub chassis_id: Option<Label>,
    pub fingerprint: Option<String>,
    pub disk_of: Option<Label>,
}

/// Whether `serial` is one that many boxes report: a firmware's default, or all zeros or all `f`.
pub fn is_filler(serial: &str) -> bool {
    let plain = serial.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let is_all = |filler| plain.len() >= 4 && plain.chars().all(|c| c == filler);
    plain.is_empty() || plain == "0" || is_all('0') || is_all('f') || FILLERS.contains(&&*plain)
}

impl BoxKey {
    pub fn random() -> Result<Self, &'static str> {
        let mut seed = [0; 32];
        SystemRandom::new().fill(&mut seed).map_err(|_| "cannot get random bytes")?;
        Ok(Self(seed))
    }

    pub fn public(&self) -> PublicKey {
        let bytes = self.pair().and_then(|pair| pair.public_key().as_ref().try_into().ok());
        PublicKey(bytes.unwrap_or_default())
    }

    pub fn as_pem(&self) -> Result<Secret, &'static str> {
        let body = BASE64_STANDARD.encode([PKCS8_HEADER, &self.0].concat());
        let pem = format!("-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----\n");
        pem.parse().map_err(|_| "cannot encode the key")
    }

    pub fn sign(&self, application: &Application) -> SignedApplication {
        let application = serde_json::to_string(application).unwrap_or_default();
        let signature = self.pair().map(|pair| pair.sign(application.as_bytes()).as_ref().to_vec());
        SignedApplication { application, signature: signature.unwrap_or_default() }
    }

    /// Any 32 bytes are a key, so this is never `None`.
    fn pair(&self) -> Option<Ed25519KeyPair> {
        Ed25519KeyPair::from_seed_unchecked(&self.0).ok()
    }
}

impl fmt::Debug for BoxKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(MASK)
    }
}

impl PublicKey {
    /// Eighty bits of the key's hash, in groups that can be read out over the phone.
    pub fn fingerprint(&self) -> String {
        let hash = ring::digest::digest(&ring::digest::SHA256, &self.0);
        Vec::from_iter(hash.as_ref().chunks(2).take(5).map(hex::encode)).join("-")
    }
}

impl Hardware {
    /// Goes by the serials, and by the MACs if either serial is unknown. With nothing to go by, the
    /// two count as one box.
    pub fn is_same_box(&self, other: &Self) -> bool {
        if let (Some(own), Some(theirs)) = (&self.serial, &other.serial) {
            return own.eq_ignore_ascii_case(theirs);
        }
        let shares_a_port = self.macs.iter().any(|mac| other.macs.contains(mac));
        shares_a_port || self.macs.is_empty() || other.macs.is_empty()
    }
}

impl Application {
    /// The box's serial, or else an id that it has from its key.
    pub fn chassis_id(&self) -> Option<Label> {
        let own = || format!("box-{:.14}", self.key.fingerprint()).parse().ok();
        self.hardware.serial.clone().filter(|serial| !is_filler(serial)).or_else(own)
    }
}

impl SignedApplication {
    /// Checks the signature and the limits.
    pub fn open(&self) -> Result<Application, String> {
        let application: Application =
            serde_json::from_str(&self.application).map_err(|error| error.to_string())?;
        let key = UnparsedPublicKey::new(&ED25519, application.key.0);
        key.verify(self.application.as_bytes(), &self.signature)
            .map_err(|_| "the signature is not that of the key")?;
        let Hardware { serial, model, macs } = &application.hardware;
        let labels = serial.iter().chain(&application.disk_of).map(|label| &**label);
        let texts = Vec::from_iter(macs.iter().chain([model]).map(String::as_str).chain(labels));
        let is_plain =
            |text: &str| text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control);
        if macs.len() > MAX_MACS || !texts.into_iter().all(is_plain) {
            return Err(format!(
                "the limits are {MAX_MACS} MACs, and one line of {MAX_TEXT_BYTES} bytes for each text"
            ));
        }
        Ok(application)
    }
}

/// Reads `input` as an application, and signs what it could read, so that the limits are reached.
pub fn fuzz(input: &[u8]) {
    let Ok(application) = serde_json::from_slice::<Application>(input) else { return };
    let key = BoxKey([7; 32]);
    let application = Application { key: key.public(), ..application };
    assert!(BoxKey([8; 32]).sign(&application).open().is_err(), "another key's signature passes");
    if let Ok(opened) = key.sign(&application).open() {
        assert_eq!(opened, application);
        assert!(opened.chassis_id().is_some_and(|id| !id.contains(char::is_control)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filler_gives_a_box_an_id_of_its_own() {
        let key = BoxKey::random().unwrap().public();
        let id_for = |serial: &str| {
            let hardware = Hardware { serial: serial.parse().ok(), ..Hardware::default() };
            Application { hardware, key, disk_of: None }.chassis_id().unwrap().to_string()
        };
        for filler in ["To be filled by O.E.M.", "Default string", "0000000000", "FFFFFFFF", ""] {
            assert_eq!(id_for(filler), format!("box-{:.14}", key.fingerprint()));
        }
        assert_eq!(["SN-0042", "1", "00000000a3f1"].map(id_for), ["SN-0042", "1", "00000000a3f1"]);
    }

    #[test]
    fn nobody_applies_with_another_boxs_key() {
        let [own, other] = [(); 2].map(|()| BoxKey::random().unwrap());
        let application =
            Application { hardware: Hardware::default(), key: own.public(), disk_of: None };
        assert!(other.sign(&application).open().is_err());
        assert_eq!(own.sign(&application).open(), Ok(application));
    }
}
