//! Verifies the TLS certificate of the PostgreSQL server.
//!
//! Even when the certificate itself is not verified, the server must sign the handshake with the
//! certificate's key. Otherwise channel binding, which ties the password exchange to the
//! certificate, would prove nothing. rustls's own check of that signature refuses X.509 version 1
//! certificates, which the commands in PostgreSQL's manual produce. So this module reads the key
//! from the certificate and checks the signature itself.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;
use vsup_model::config::{MAX_BYTES, input};
use vsup_rescue::net::tls;
use x509_cert::Certificate;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{BasicConstraints, NameConstraints, SubjectAltName};

use crate::config::database::{Server, TLS_CHOICES, Verification};

const MAX_ISSUERS: u8 = 4;

type Verdict<T> = Result<T, rustls::Error>;

#[derive(Debug)]
struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    trusted: Option<Trusted>,
}

#[derive(Debug)]
struct Trusted {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    checks_name: bool,
}

/// Builds the TLS settings for one connection to `server`. The certificate files are read on every
/// call, so that a renewed file takes effect without a reload of the controller.
pub fn connector(server: &Server) -> Result<MakeRustlsConnect> {
    let verifier = Verifier {
        algorithms: tls::provider().signature_verification_algorithms,
        trusted: server.verification.as_ref().map(Trusted::read).transpose()?,
    };
    let mut config = tls::client(Arc::new(verifier))?;
    if let Some((certificate, key)) = &server.client_certificate {
        let key_text = input::read_text(key, MAX_BYTES)?;
        let parsed = PrivateKeyDer::from_pem_slice(key_text.as_bytes()).ok();
        let parsed = parsed.and_then(|der| tls::provider().key_provider.load_private_key(der).ok());
        let key = parsed.with_context(|| {
            format!("{} holds no usable PEM key without a password", key.display())
        })?;
        // Set the client certificate through a resolver, because rustls's usual method would refuse
        // an X.509 version 1 certificate.
        let own = CertifiedKey::new(certificates_in(certificate)?, key);
        config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(own));
    }
    Ok(MakeRustlsConnect::new(config))
}

fn certificates_in(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = input::read_text(path, MAX_BYTES)?;
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect();
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

impl Trusted {
    fn read(verification: &Verification) -> Result<Self> {
        let certificates = match &verification.authorities {
            Some(path) => certificates_in(path)?,
            None => {
                let found = rustls_native_certs::load_native_certs().certs;
                ensure!(!found.is_empty(), "this system trusts no authority; {TLS_CHOICES}");
                found
            }
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Ok(Self { certificates, roots, checks_name: verification.checks_name })
    }

    /// Verifies the chain of an X.509 version 1 certificate, which rustls refuses to do. Follows
    /// the issuers up to a trusted certificate, and checks the signatures and dates on the way.
    fn verify_issuers(
        &self,
        mut certificate: Certificate,
        intermediates: &[CertificateDer],
        algorithms: &WebPkiSupportedAlgorithms,
        now: UnixTime,
    ) -> Verdict<()> {
        for below in 0..MAX_ISSUERS {
            verify_dates(&certificate, now)?;
            let issuer_among = |candidates: &[CertificateDer]| {
                let mut candidates = candidates.iter().flat_map(parse);
                candidates.find(|issuer| has_issued(issuer, &certificate, algorithms))
            };
            if let Some(trusted) = issuer_among(&self.certificates) {
                // The trusted issuer may itself be a version 1 certificate. That has no extensions
                // and so cannot mark itself as an authority, so accept it without the mark.
                let is_old = trusted.tbs_certificate().extensions().is_none();
                return (is_old || may_issue(&trusted, below))
                    .then_some(())
                    .ok_or(CertificateError::UnknownIssuer.into());
            }
            let issuer = issuer_among(intermediates).filter(|issuer| may_issue(issuer, below));
            certificate = issuer.ok_or(CertificateError::UnknownIssuer)?;
        }
        Err(CertificateError::UnknownIssuer.into())
    }
}

fn has_issued(
    issuer: &Certificate,
    certificate: &Certificate,
    algorithms: &WebPkiSupportedAlgorithms,
) -> bool {
    let issuer = issuer.tbs_certificate();
    let key = issuer.subject_public_key_info().subject_public_key.raw_bytes();
    let signature = certificate.signature().raw_bytes();
    let Ok(signed) = certificate.tbs_certificate().to_der() else { return false };
    issuer.subject() == certificate.tbs_certificate().issuer()
        && algorithms
            .all
            .iter()
            .any(|algorithm| algorithm.verify_signature(key, &signed, signature).is_ok())
}

/// Whether `issuer` is a certificate authority that may have `below` intermediate authorities
/// beneath it. An authority with name constraints is refused, since this code does not check those.
fn may_issue(issuer: &Certificate, below: u8) -> bool {
    let fields = issuer.tbs_certificate();
    let Ok(Some((_, constraints))) = fields.get_extension::<BasicConstraints>() else {
        return false;
    };
    constraints.ca
        && constraints.path_len_constraint.is_none_or(|most| below <= most)
        && matches!(fields.get_extension::<NameConstraints>(), Ok(None))
}

fn verify_dates(certificate: &Certificate, now: UnixTime) -> Verdict<()> {
    let validity = certificate.tbs_certificate().validity();
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired.into());
    }
    Ok(())
}

/// Checks that the certificate was issued for `host`. As in PostgreSQL's own client library, libpq,
/// the common name is used if the certificate has no subject alternative name.
fn verify_name(der: &CertificateDer, host: &ServerName) -> Verdict<()> {
    let certificate = parse(der)?;
    let fields = certificate.tbs_certificate();
    let mut extensions = fields.extensions().into_iter().flatten();
    if extensions.any(|extension| extension.extn_id == SubjectAltName::OID) {
        return verify_server_name(&ParsedCertificate::try_from(der)?, host);
    }
    let name = fields.subject().common_name().ok().flatten();
    let name = name.map(|name| name.value().to_lowercase()).unwrap_or_default();
    let host = host.to_str().to_lowercase();
    let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
    if name == host || wildcard == Some(name) {
        Ok(())
    } else {
        Err(CertificateError::NotValidForName.into())
    }
}

impl Verifier {
    fn verify_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        let certificate = parse(der)?;
        let key_info = certificate.tbs_certificate().subject_public_key_info();
        let key = key_info.subject_public_key.raw_bytes();
        let offered = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        for algorithm in offered.flat_map(|(_, algorithms)| *algorithms) {
            if algorithm.verify_signature(key, message, signed.signature()).is_ok() {
                return Ok(HandshakeSignatureValid::assertion());
            }
        }
        Err(CertificateError::BadSignature.into())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        host: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let certificate = parse(der)?;
        if trusted.certificates.contains(der) {
            verify_dates(&certificate, now)?;
        } else if certificate.tbs_certificate().version() == x509_cert::Version::V1 {
            trusted.verify_issuers(certificate, intermediates, &self.algorithms, now)?;
        } else {
            let parsed = ParsedCertificate::try_from(der)?;
            let all = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &trusted.roots,
                intermediates,
                now,
                all,
            )?;
        }
        if trusted.checks_name {
            verify_name(der, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.verify_signature(message, der, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        self.verify_signature(message, der, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &CertificateDer) -> Verdict<Certificate> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding.into())
}
