//! HTTP clients that ignore proxy settings in the environment and follow no redirects.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Certificate, Client, ClientBuilder, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use vsup_model::config::{MAX_BYTES, input};
use vsup_model::endpoint::{HostPort, HttpUrl};
use vsup_model::wan::Account;

use super::Stream;

pub const USER_AGENT: &str = concat!("vsup/", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Default)]
pub struct Options {
    /// A PEM file of certificate authorities to trust in place of the system's.
    pub ca: Option<PathBuf>,
}

pub async fn client(url: &HttpUrl, options: Options) -> Result<Client> {
    let builder = builder();
    if url.reveal().scheme() == "http" {
        // Plain HTTP needs no certificate authorities. Do not load the system's, since that fails
        // on an appliance that has none.
        return builder.tls_certs_only([]).build().map_err(cause);
    }
    vsup_host::store::off_loop(move || match options.ca {
        Some(path) => builder.tls_certs_only(authorities(&path)?).build().map_err(cause),
        None => builder.build().map_err(cause).context("cannot load the system's authorities"),
    })
    .await
}

pub(super) fn builder() -> ClientBuilder {
    // Ignore the result: installing the TLS crypto provider fails only if one is installed already.
    let _ = super::tls::provider().install_default();
    Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).user_agent(USER_AGENT)
}

/// Asks the HTTP proxy at the other end of `stream` to connect the stream to `target`, with a
/// CONNECT request.
pub async fn connect_through(
    stream: &mut impl Stream,
    target: &HostPort,
    account: Option<&Account>,
) -> Result<()> {
    const MAX_HEAD_BYTES: usize = 8 << 10;
    let basic = account.map(|account| BASE64_STANDARD.encode(account.reveal()));
    let authorization = basic.map(|basic| format!("Proxy-Authorization: Basic {basic}\r\n"));
    let authorization = authorization.unwrap_or_default();
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
    stream.write_all(request.as_bytes()).await?;
    // Read the proxy's response. This cannot swallow bytes from the target, since a TLS server
    // sends nothing before the client's hello.
    let mut head = Vec::new();
    loop {
        ensure!(stream.read_buf(&mut head).await? > 0, "it closed the connection");
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        if response.parse(&head).context("it does not speak HTTP")?.is_complete() {
            let status = StatusCode::from_u16(response.code.unwrap_or_default())?;
            // Some proxies answer a wrong password with 401.
            if matches!(
                status,
                StatusCode::PROXY_AUTHENTICATION_REQUIRED | StatusCode::UNAUTHORIZED
            ) {
                let advice = advice(account.is_some(), response.headers);
                return Err(Unauthorized(status, advice).into());
            }
            ensure!(status.is_success(), "it answered {status}");
            return Ok(());
        }
        ensure!(head.len() <= MAX_HEAD_BYTES, "its answer is too long");
    }
}

/// A proxy's demand for a password, or its refusal of one.
#[derive(Debug, thiserror::Error)]
#[error("it answered {0}: {1}")]
pub struct Unauthorized(StatusCode, &'static str);

fn advice(has_account: bool, headers: &[httparse::Header]) -> &'static str {
    let offers =
        headers.iter().filter(|header| header.name.eq_ignore_ascii_case("proxy-authenticate"));
    let schemes = String::from_iter(offers.map(|header| String::from_utf8_lossy(header.value)));
    if !schemes.is_empty() && !schemes.to_lowercase().contains("basic") {
        "it does not take Basic, the only scheme that vsup speaks"
    } else if has_account {
        "it has refused the user or password"
    } else {
        "it wants a password; write the WAN's proxy as user:password@host:port"
    }
}

pub async fn body(mut response: reqwest::Response, max_bytes: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(cause)? {
        body.extend(chunk);
        ensure!(
            body.len() <= max_bytes,
            "it exceeds the limit of {} KiB",
            max_bytes.div_ceil(1024)
        );
    }
    Ok(body)
}

pub fn authorities(path: &std::path::Path) -> Result<Vec<Certificate>> {
    let pem = input::read_text(path, MAX_BYTES)?;
    let found = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
    ensure!(!found.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(found)
}

/// Reduces an HTTP client error to its innermost cause, and leaves out the URL, which may hold a
/// secret.
pub fn cause(error: reqwest::Error) -> anyhow::Error {
    anyhow!(anyhow!(error.without_url()).root_cause().to_string())
}
