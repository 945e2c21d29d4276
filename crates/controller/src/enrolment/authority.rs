//! The fleet's certificate authority.
//!
//! Ed25519 signatures hold nothing random, and each private key is derived from a stored one. So
//! every controller makes the same certificate for a branch, and none is stored.

use std::time::Duration;

use anyhow::{Context, Result};
use chrono::{DateTime, Datelike};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DistinguishedName,
    DnType, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, RevokedCertParams, SanType,
    SerialNumber, date_time_ymd,
};
use ring::digest::{SHA256, digest};
use ring::hmac;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};
use vsup_model::join::{PKCS8_HEADER, PublicKey};
use vsup_model::offer::Certified;
use vsup_model::snapshot::{Certificate, Identity, Psk};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use x509_cert::der::pem;

use super::Branch;
use super::keys::new_seed;

const DAY_SECONDS: i64 = 24 * 3600;
const RENEWED_AFTER_DAYS: i64 = 90;
/// How long a branch's certificate is valid: ten years, since a spare box may lie on a shelf for
/// years and must still be able to call.
const LIFETIME_DAYS: i64 = 3653;
/// 9999-12-31 in days since 1970: the expiry of certificates that must never expire. The
/// controller's is one, since a branch checks it against its own clock, which may be far off.
const LAST_DAY: i64 = 2_932_896;
/// 2026-01-01 in days since 1970. A certificate's lifetime is counted as if today were at least
/// this day, so that a controller whose clock is behind does not issue an expired certificate.
const EARLIEST_DAY: i64 = 20_454;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    key: Psk,
    /// The authority's own certificate, in PEM.
    certificate: String,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut authority = Self { key: new_seed()?, certificate: String::new() };
        let own = authority.params()?.self_signed(&key_pair(authority.key.reveal())?)?;
        authority.certificate = as_pem("CERTIFICATE", own.der())?;
        Ok(authority)
    }

    /// Issues a branch's certificate. Without `now` it never expires, which suits a branch that no
    /// check-in would renew.
    pub fn for_branch(&self, branch: &Branch, now: Option<WallTime>) -> Result<Certificate> {
        self.issue(&branch.identity, branch.key.reveal(), last_day(&branch.identity, now))
    }

    /// Like [`Self::for_branch`], for a key that the box has made.
    pub fn for_box(
        &self,
        id: &Identity,
        key: PublicKey,
        now: Option<WallTime>,
    ) -> Result<Certified> {
        self.certify(id, &BoxPublicKey(key), last_day(id, now))
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// The secret that a box which has made its own key shares with the controllers.
    pub fn secret_for(&self, id: &Identity) -> Result<Psk> {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.key.reveal());
        let secret = hmac::sign(&key, format!("shared with {id}").as_bytes());
        Psk::new(hex::encode(secret).into()).map_err(anyhow::Error::msg)
    }

    /// The certificate and key of a controller or of a join key. Both follow from `id`.
    pub fn for_identity(&self, id: &Identity) -> Result<Certificate> {
        self.issue(id, &[self.key.reveal(), id.as_bytes()].concat(), LAST_DAY)
    }

    /// A revocation list, in DER. charon keeps the list with the highest `number`.
    pub fn revocation_list(&self, ids: &[String], number: u64) -> Result<Vec<u8>> {
        let start = date_time_ymd(1970, 1, 1);
        let end = date_time_ymd(9999, 12, 31);
        let entry = |id: &String| RevokedCertParams {
            serial_number: serial(id),
            revocation_time: start,
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: start,
            next_update: end,
            crl_number: number.into(),
            issuing_distribution_point: None,
            revoked_certs: ids.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        Ok(list.signed_by(&self.issuer()?)?.der().to_vec())
    }

    fn issue(&self, id: &str, secret: &[u8], last_day: i64) -> Result<Certificate> {
        let key = private_key(secret)?.parse().map_err(anyhow::Error::msg)?;
        Ok(self.certify(id, &key_pair(secret)?, last_day)?.with_key(key, None))
    }

    fn certify(
        &self,
        id: &str,
        key: &impl rcgen::PublicKeyData,
        last_day: i64,
    ) -> Result<Certified> {
        let mut params = params(&format!("{:016x}", fingerprint(id)), last_day)?;
        params.serial_number = Some(serial(id));
        params.use_authority_key_identifier_extension = true;
        params.subject_alt_names = vec![match (id.parse(), id.strip_prefix('@')) {
            (Ok(address), _) => SanType::IpAddress(address),
            (_, None) if id.contains('@') => SanType::Rfc822Name(id.try_into()?),
            (_, name) => SanType::DnsName(name.unwrap_or(id).try_into()?),
        }];
        let certificate = params.signed_by(key, &self.issuer()?)?;
        Ok(Certified {
            cert: as_pem("CERTIFICATE", certificate.der())?,
            authorities: vec![self.certificate.clone()],
            not_before: WallTime(0),
            not_after: WallTime(0) + Duration::from_secs((last_day * DAY_SECONDS).try_into()?),
        })
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>> {
        Ok(Issuer::new(self.params()?, key_pair(self.key.reveal())?))
    }

    fn params(&self) -> Result<CertificateParams> {
        let name = fingerprint([b"name", self.key.reveal()].concat());
        let mut params = params(&format!("vsup fleet {name:016x}"), LAST_DAY)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(params)
    }
}

struct BoxPublicKey(PublicKey);

impl rcgen::PublicKeyData for BoxPublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

/// The last day of a branch's certificate, in days since 1970.
pub(super) fn last_day(id: &Identity, now: Option<WallTime>) -> i64 {
    let Some(now) = now else { return LAST_DAY };
    let today = (now.unix_seconds() / DAY_SECONDS).max(EARLIEST_DAY);
    // Offset each branch's renewal day by a hash of its identity, so that the fleet's certificates
    // are not all renewed at once.
    let own_day = i64::from(fingerprint(&**id) as u16);
    (today - (today + own_day) % RENEWED_AFTER_DAYS + LIFETIME_DAYS).min(LAST_DAY)
}

fn params(name: &str, last_day: i64) -> Result<CertificateParams> {
    let end = DateTime::from_timestamp(last_day * DAY_SECONDS, 0).context("no such day")?;
    let mut params = CertificateParams::default();
    params.not_before = date_time_ymd(1970, 1, 1);
    params.not_after = date_time_ymd(end.year(), end.month().try_into()?, end.day().try_into()?);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

/// The serial number depends on the identity alone, so that one entry in a revocation list covers
/// every renewal.
fn serial(id: &str) -> SerialNumber {
    fingerprint(id.to_lowercase()).into()
}

/// The private key that follows from `secret`, in PEM.
pub(super) fn private_key(secret: &[u8]) -> Result<String> {
    as_pem("PRIVATE KEY", &pkcs8(secret))
}

fn pkcs8(secret: &[u8]) -> Vec<u8> {
    [PKCS8_HEADER, digest(&SHA256, secret).as_ref()].concat()
}

fn key_pair(secret: &[u8]) -> Result<KeyPair> {
    let der = PrivatePkcs8KeyDer::from(pkcs8(secret));
    Ok(KeyPair::from_pkcs8_der_and_sign_algo(&der, &rcgen::PKCS_ED25519)?)
}

fn as_pem(label: &str, der: &[u8]) -> Result<String> {
    pem::encode_string(label, pem::LineEnding::LF, der).map_err(anyhow::Error::msg)
}
