//! Decides whether a TLS server is the database.
//!
//! In every mode the server must sign the handshake with its certificate's key, or channel binding
//! would prove nothing. rustls's own check of that refuses version 1 certificates, which
//! PostgreSQL's manual makes, so the key is read here.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;
use vsup_model::config::{MAX_BYTES, input};
use vsup_rescue::net::tls;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::ext::pkix::SubjectAltName;

use crate::config::database::{Server, TLS_CHOICES, Verification};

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

/// Reads the authorities anew, so that a renewed file needs no reload.
pub fn connector(server: &Server) -> Result<MakeRustlsConnect> {
    let verifier = Verifier {
        algorithms: tls::provider().signature_verification_algorithms,
        trusted: server.verification.as_ref().map(Trusted::read).transpose()?,
    };
    Ok(MakeRustlsConnect::new(tls::client(Arc::new(verifier))?))
}

impl Trusted {
    fn read(verification: &Verification) -> Result<Self> {
        let certificates = match &verification.authorities {
            Some(path) => {
                let pem = input::read_text(path, MAX_BYTES)?;
                let found: Vec<_> =
                    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect();
                ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
                found
            }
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

    /// For a certificate that is itself trusted, such as a self-signed one. As in libpq, its common
    /// name counts if it has no alternative name.
    fn verify_listed(&self, der: &CertificateDer, host: &ServerName, now: UnixTime) -> Verdict<()> {
        let certificate = parse(der)?;
        let fields = certificate.tbs_certificate();
        if now.as_secs() < fields.validity().not_before.to_unix_duration().as_secs() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now.as_secs() > fields.validity().not_after.to_unix_duration().as_secs() {
            return Err(CertificateError::Expired.into());
        }
        if !self.checks_name {
            return Ok(());
        }
        let mut extensions = fields.extensions().into_iter().flatten();
        if extensions.any(|extension| extension.extn_id == SubjectAltName::OID) {
            return verify_server_name(&ParsedCertificate::try_from(der)?, host);
        }
        match fields.subject().common_name() {
            Ok(Some(name)) if name.value().eq_ignore_ascii_case(&host.to_str()) => Ok(()),
            _ => Err(CertificateError::NotValidForName.into()),
        }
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
        if trusted.certificates.contains(der) {
            trusted.verify_listed(der, host, now)?;
            return Ok(ServerCertVerified::assertion());
        }
        let certificate = ParsedCertificate::try_from(der)?;
        verify_server_cert_signed_by_trust_anchor(
            &certificate,
            &trusted.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        if trusted.checks_name {
            verify_server_name(&certificate, host)?;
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
