//! HTTP clients that go where they are told: no proxy, no redirect.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::{Certificate, Client};

use crate::config::{MAX_BYTES, input};
use crate::model::endpoint::HttpUrl;

/// The host answered that nothing listens there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

#[derive(Clone, Default)]
pub struct Options {
    pub source: Option<IpAddr>,
    /// Trusted in place of the system's authorities.
    pub ca: Option<PathBuf>,
}

pub async fn client(url: &HttpUrl, options: Options) -> Result<Client> {
    // Fails only if it was done before.
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but keeps the binary small"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("vsup/", env!("CARGO_PKG_VERSION")))
        .local_address(options.source);
    if url.reveal().scheme() == "http" {
        // Loading the system's authorities fails on an appliance that has none.
        return builder.tls_certs_only([]).build().map_err(cause);
    }
    crate::store::off_loop(move || match options.ca {
        Some(path) => builder.tls_certs_only(authorities(&path)?).build().map_err(cause),
        None => builder.build().map_err(cause).context("cannot load the system's authorities"),
    })
    .await
}

pub fn authorities(path: &std::path::Path) -> Result<Vec<Certificate>> {
    let pem = input::read_text(path, MAX_BYTES)?;
    let found = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

/// The innermost cause, without the URL, which may be a secret.
pub fn cause(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow!(error.without_url());
    let (root, text) = (error.root_cause(), error.root_cause().to_string());
    match root.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::ConnectionRefused) => Refused(text).into(),
        _ => anyhow!(text),
    }
}
