//! The command line's client for a controller's HTTP API. The environment variables `VSUP_URL` and
//! `VSUP_TOKEN`, or else the session of `signin`, give the API's address and the token.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::header::{
    CONNECTION, CONTENT_TYPE, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use reqwest::{RequestBuilder, Response, StatusCode, Upgraded};
use serde_json::Value;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use url::Url;
use vsup_host::cli::{DEFAULT_CONFIG, Misuse, Session};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Draft, Durability};
use vsup_host::sys;
use vsup_model::config::input;
use vsup_rescue::net::http;

use super::sign_in::Saved;
use crate::api::PREFIX;
use crate::config::web::SecureUrl;
use crate::logins::websocket;
use crate::operations::files::{Backup, Restore, Stored};
use crate::operations::{Error, ErrorKind, Operation, Reply};

const TIMEOUT: Duration = Duration::from_secs(1800);
const MAX_BACKUP_BYTES: u64 = 16 << 30;

pub struct Remote {
    url: SecureUrl,
    token: String,
    ca: Option<PathBuf>,
    is_signed_in: bool,
}

impl Remote {
    /// The controller that the environment names, or else the one that the user has signed in to.
    /// Returns `None` if there is neither, or if the command names a config in place of a sign-in.
    pub fn chosen(session: &Session) -> Result<Option<Self>> {
        let variable = |name| {
            std::env::var(name)
                .ok()
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let url = variable("VSUP_URL").map(|url| url.parse::<SecureUrl>());
        let url = url.transpose().map_err(|why| Misuse(format!("VSUP_URL: {why}")))?;
        match (url, variable("VSUP_TOKEN")) {
            (None, None) if session.config != Path::new(DEFAULT_CONFIG) => Ok(None),
            (None, None) => Saved::read()?.as_ref().map(Self::of).transpose(),
            (None, Some(_)) => bail!(Misuse("VSUP_TOKEN is set, so set VSUP_URL too".into())),
            (Some(url), None) => {
                let signed_in = Saved::read()?.as_ref().map(Self::of).transpose()?;
                let advice = "VSUP_URL is set, so set VSUP_TOKEN too, or run `vsup controller signin` for that URL";
                let there = signed_in.filter(|remote| remote.url.url == url.url);
                Ok(Some(there.ok_or_else(|| ErrorKind::Unauthenticated.because(advice))?))
            }
            (Some(_), Some(token)) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                let why = "VSUP_TOKEN must be only the token that `token create` printed";
                bail!(ErrorKind::Unauthenticated.because(why))
            }
            (Some(url), Some(token)) => {
                Ok(Some(Self { url, token, ca: None, is_signed_in: false }))
            }
        }
    }

    pub fn of(Saved { url, token, ca }: &Saved) -> Result<Self> {
        let url = url.parse().map_err(Misuse)?;
        Ok(Self { url, token: token.clone(), ca: ca.clone(), is_signed_in: true })
    }

    /// The URL of a page of the console.
    pub fn page(&self, page: &str) -> String {
        let base = self.url.join("");
        let api = PREFIX.trim_start_matches('/');
        format!("{}{page}", base.strip_suffix(api).unwrap_or(&base))
    }

    pub fn call<O: Operation>(&self, operation: &O) -> Result<Reply<O::Output>> {
        sys::run_daemon(async { read_json(self.send(self.request(operation).await?).await?).await })
    }

    /// Opens the WebSocket of an operation that has one.
    pub async fn open_socket(
        &self,
        operation: &impl Operation,
    ) -> Result<WebSocketStream<Upgraded>> {
        let request = self.request(operation).await?;
        let request = request
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key());
        let upgraded = self.send(request).await?.upgrade().await;
        Ok(websocket::over(upgraded.context("the answer opens no WebSocket")?, Role::Client).await)
    }

    async fn request<O: Operation>(&self, operation: &O) -> Result<RequestBuilder> {
        let (method, template) = O::ROUTE;
        let Value::Object(mut fields) = serde_json::to_value(operation)? else {
            bail!("an input is a struct")
        };
        let segment = |segment: &str| {
            let field = segment
                .strip_prefix('{')
                .and_then(|name| fields.remove(name.trim_end_matches('}')));
            field.as_ref().and_then(Value::as_str).unwrap_or(segment).to_owned()
        };
        let mut url = self.url_of(template.split('/').map(segment).collect())?;
        let client = self.client().await?;
        if !method.is_get() {
            let body = Value::from(fields).to_string();
            return Ok(client.post(url).header(CONTENT_TYPE, "application/json").body(body));
        }
        fields.retain(|_, value| !value.is_null());
        url.set_query(Some(&serde_html_form::to_string(&fields)?));
        Ok(client.get(url))
    }

    pub fn backup(&self, to: &Path) -> Result<()> {
        let download = |draft: &Path| {
            sys::run_daemon(async {
                let mut file = atomic::create(draft)
                    .with_context(|| format!("cannot write {}", to.display()))?;
                let request = self.client().await?.post(self.url_of(vec![Backup::ROUTE.1.into()])?);
                let mut response = self.send(request).await?;
                while let Some(chunk) = response.chunk().await? {
                    file.write_all(&chunk)?;
                }
                Ok(file.sync_all()?)
            })
        };
        Ok(Draft::make(atomic::with_suffix(to, ".new"), download)?
            .commit(to, Durability::PowerCut)?)
    }

    pub fn restore(&self, from: &Path) -> Result<Reply<Stored>> {
        let backup = input::read_bytes(from, MAX_BACKUP_BYTES)?;
        let restored = sys::run_daemon(async {
            let request = self.client().await?.post(self.url_of(vec![Restore::ROUTE.1.into()])?);
            read_json(self.send(request.body(backup)).await?).await
        });
        restored.with_context(|| format!("cannot restore {}", from.display()))
    }

    async fn client(&self) -> Result<reqwest::Client> {
        let ca = std::env::var_os("VSUP_CA").map(Into::into).or(self.ca.clone());
        http::client(&self.url.url, http::Options { ca }).await
    }

    fn url_of(&self, segments: Vec<String>) -> Result<Url> {
        // Refuse an empty name, `.` and `..`. A URL's path would drop or resolve such a segment,
        // and the request could then reach a different operation.
        if let Some(odd) =
            segments.iter().find(|segment| ["", ".", ".."].contains(&segment.as_str()))
        {
            bail!(Misuse(format!("the name `{odd}` cannot be used over the API")));
        }
        let mut url: Url = self.page(PREFIX.trim_start_matches('/')).parse()?;
        url.path_segments_mut()
            .ok()
            .context("VSUP_URL has no path")?
            .pop_if_empty()
            .extend(segments);
        Ok(url)
    }

    /// Sends the request with the token, and returns the response if its status is a success. Any
    /// other response becomes an error.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let sent = request.bearer_auth(&self.token).timeout(TIMEOUT).send().await;
        let host = self.url.parsed().authority();
        let response = sent.map_err(|error| {
            let what = if error.is_connect() {
                let is_untrusted = format!("{error:?}").contains("UnknownIssuer");
                let hint = if is_untrusted { " (VSUP_CA names a private authority's file)" } else { "" };
                format!("cannot reach {host}{hint}")
            } else {
                format!("{host} gave no answer, and a change may or may not be stored; repeat the command")
            };
            anyhow!(error.without_url()).context(what)
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.bytes().await.unwrap_or_default();
        Err(match serde_json::from_slice::<Error>(&body) {
            Ok(Error { kind: kind @ ErrorKind::Unauthenticated, message, .. })
                if self.is_signed_in =>
            {
                let url = &self.url.written;
                kind.because(format!("{message}; run `vsup controller signin {url}`, or `signout`"))
                    .into()
            }
            Ok(error) => error.into(),
            Err(_) => {
                anyhow!("{host} answered {status}: {:.200}", String::from_utf8_lossy(&body).trim())
            }
        })
    }
}

async fn read_json<T: serde::de::DeserializeOwned>(response: Response) -> Result<T> {
    let body = response.bytes().await?;
    serde_json::from_slice(&body)
        .ok()
        .context("the answer is not a vsup controller's; check VSUP_URL")
}
