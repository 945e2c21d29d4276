//! Checks a certificate, its key and its authorities when a snapshot is imported, while an operator
//! is there to fix any mistake.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use vsup_model::config::input;
use vsup_model::config::yaml::Mistake;
use vsup_model::snapshot::Certificate;
use vsup_model::time::WallTime;
use x509_cert::der::{Decode, pem};

pub fn bundle(cert: Vec<u8>, key: Vec<u8>, ca: Vec<u8>) -> Result<Certificate, Mistake> {
    let own = chain(cert).map_err(|mistake| mistake.at("cert"))?;
    let authorities = chain(ca).map_err(|mistake| mistake.at("ca"))?;
    let key = private_key(key).map_err(|mistake| mistake.at("key"))?;
    let Some((leaf, intermediates)) = own.split_first() else {
        return Err(Mistake::new("the file holds no certificate").at("cert"));
    };
    // Refuse only a definite mismatch of key and certificate, since ring supports fewer key types
    // than strongSwan.
    if let Ok(signer) = rustls::crypto::ring::sign::any_supported_type(&key)
        && let Err(rustls::Error::InconsistentKeys(rustls::InconsistentKeys::KeyMismatch)) =
            rustls::sign::CertifiedKey::new(vec![leaf.der.clone()], signer).keys_match()
    {
        return Err(Mistake::new("this is not the key of cert; give the matching one").at("key"));
    }
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    // Work out when trust in the certificate ends. A CA file may list retired authorities too, so
    // use the expiry of its longest-lived authority.
    let trusted_until = authorities.iter().map(|authority| authority.not_after).max();
    let authorities = intermediates.iter().chain(&authorities);
    Ok(Certificate {
        cert: as_pem("CERTIFICATE", &leaf.der)?,
        key: as_pem(label, key.secret_der())?.parse().map_err(Mistake::new)?,
        authorities: authorities
            .map(|authority| as_pem("CERTIFICATE", &authority.der))
            .collect::<Result<_, _>>()?,
        not_before: own.iter().map(|parsed| parsed.not_before).max().unwrap_or_default(),
        not_after: own
            .iter()
            .map(|parsed| parsed.not_after)
            .chain(trusted_until)
            .min()
            .unwrap_or_default(),
        shared_secret: None,
    })
}

struct Parsed {
    der: CertificateDer<'static>,
    not_before: WallTime,
    not_after: WallTime,
}

/// Parses a file of certificates, in PEM or DER.
fn chain(bytes: Vec<u8>) -> Result<Vec<Parsed>, Mistake> {
    let invalid = || Mistake::new("the file is not an X.509 certificate, in PEM or DER");
    let text = input::decode(&bytes).0.into_owned();
    let blocks: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let mut blocks = blocks.map_err(|_| invalid())?;
    if blocks.is_empty() {
        blocks.push(bytes.into());
    }
    let parse = |der: CertificateDer<'static>| {
        let certificate = x509_cert::Certificate::from_der(&der).map_err(|_| invalid())?;
        let validity = certificate.tbs_certificate().validity();
        Ok(Parsed {
            not_before: WallTime(0) + validity.not_before.to_unix_duration(),
            not_after: WallTime(0) + validity.not_after.to_unix_duration(),
            der,
        })
    };
    blocks.into_iter().map(parse).collect()
}

fn private_key(bytes: Vec<u8>) -> Result<PrivateKeyDer<'static>, Mistake> {
    let text = input::decode(&bytes).0.into_owned();
    if text.contains("ENCRYPTED") {
        return Err(Mistake::new("nobody will be there to type a passphrase; decrypt the key"));
    }
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).ok().or_else(|| bytes.try_into().ok());
    key.ok_or_else(|| Mistake::new("the file is not a private key, in PEM or DER"))
}

fn as_pem(label: &str, der: &[u8]) -> Result<String, Mistake> {
    pem::encode_string(label, pem::LineEnding::LF, der).map_err(Mistake::new)
}
