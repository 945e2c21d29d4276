//! The certificate of `web_tls`. Its files are looked at for each new connection, so a renewed
//! certificate is used at once, with no reload.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;
use vsup_host::logging::warnings::Warnings;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::{MAX_BYTES, input};
use vsup_rescue::net::tls::provider;

use crate::config::web::WebTls;
use crate::http::Security;

pub struct Certificate {
    files: WebTls,
    warnings: Warnings,
    /// The last usable pair of files, with the acceptor that was made from it.
    loaded: Option<(Texts, TlsAcceptor)>,
}

#[derive(PartialEq)]
struct Texts {
    cert: String,
    key: String,
}

impl Certificate {
    pub fn new(files: WebTls, warnings: Warnings) -> Self {
        let mut certificate = Self { files, warnings, loaded: None };
        certificate.security();
        certificate
    }

    /// While the files are unusable, as between the writes of a renewal, keeps the last pair.
    pub fn security(&mut self) -> Security {
        let failure = self.refresh().err().map(|error| match self.loaded {
            Some(_) => format!("`web_tls` keeps its last certificate: {error:#}"),
            None => format!("there is no web page: {error:#}"),
        });
        self.warnings.set("web_tls", failure);
        self.loaded
            .as_ref()
            .map_or(Security::Unavailable, |(_, acceptor)| Security::Tls(acceptor.clone()))
    }

    fn refresh(&mut self) -> Result<()> {
        let texts = read(&self.files)?;
        if self.loaded.as_ref().is_none_or(|(known, _)| *known != texts) {
            let acceptor = acceptor(&self.files, &texts)?;
            self.loaded = Some((texts, acceptor));
        }
        Ok(())
    }
}

pub fn require_usable(files: &WebTls) -> Result<()> {
    acceptor(files, &read(files)?).map(drop)
}

fn read(WebTls { cert, key }: &WebTls) -> Result<Texts> {
    Ok(Texts { cert: input::read_text(cert, MAX_BYTES)?, key: input::read_text(key, MAX_BYTES)? })
}

fn acceptor(files: &WebTls, texts: &Texts) -> Result<TlsAcceptor> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(texts.cert.as_bytes()).collect();
    let chain = chain.unwrap_or_default();
    ensure!(!chain.is_empty(), InvalidFile::new(&files.cert, None, "it holds no PEM certificate"));
    let no_key =
        InvalidFile::new(&files.key, None, "it holds no PEM private key without a passphrase");
    let key = PrivateKeyDer::from_pem_slice(texts.key.as_bytes()).ok().ok_or(no_key)?;
    let config = ServerConfig::builder_with_provider(provider().into());
    let config = config.with_safe_default_protocol_versions().context("cannot set TLS up")?;
    let config = config.with_no_client_auth().with_single_cert(chain, key).map_err(|error| {
        let problem = format!("it does not go with the key in {}: {error}", files.key.display());
        InvalidFile::new(&files.cert, None, problem)
    })?;
    Ok(Arc::new(config).into())
}
