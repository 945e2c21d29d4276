//! Wraps the tunnel's packets in TLS, so that firewalls and proxies let them through. This TLS
//! layer authenticates neither side, so the protocol inside it must.

use std::sync::Arc;

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use vsup_model::endpoint::Host;

use super::Stream;

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the binary small")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn client(verifier: Arc<dyn ServerCertVerifier>) -> Result<ClientConfig> {
    let config = ClientConfig::builder_with_provider(provider().into());
    let config = config.with_safe_default_protocol_versions()?;
    Ok(config.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

pub async fn connect<S: Stream>(stream: S, host: &Host) -> Result<TlsStream<S>> {
    let name = ServerName::try_from(host.to_string())?;
    Ok(TlsConnector::from(Arc::new(client(Arc::new(AnyServer))?)).connect(name, stream).await?)
}

/// A TLS acceptor with a new self-signed certificate.
pub fn acceptor(host: &Host) -> Result<TlsAcceptor> {
    let own = rcgen::generate_simple_self_signed([host.to_string()])?;
    let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(provider().into());
    let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
    let mut config = config.with_single_cert(vec![own.cert.into()], key.into())?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// A verifier that accepts any server certificate. Use it only for the TLS that wraps the tunnel,
/// inside which IKE authenticates the controller. A wrong clock, or the certificate of a middlebox,
/// must not stop a rescue.
#[derive(Debug)]
struct AnyServer;

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
