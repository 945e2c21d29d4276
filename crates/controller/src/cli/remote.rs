//! The command line's client for a controller's HTTP API. The environment variables `VSUP_URL` and
//! `VSUP_TOKEN` give the API's address and the token.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::header::CONTENT_TYPE;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;
use url::Url;
use vsup_host::cli::Misuse;
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Draft, Durability};
use vsup_host::sys;
use vsup_model::config::input;
use vsup_model::endpoint::HttpUrl;
use vsup_rescue::net::http;

use crate::api::PREFIX;
use crate::operations::files::{Backup, Restore, Stored};
use crate::operations::{Error, ErrorKind, Method, Operation, Reply};

const TIMEOUT: Duration = Duration::from_secs(1800);
const MAX_BACKUP_BYTES: u64 = 16 << 30;

pub struct Remote {
    url: HttpUrl,
    token: String,
}

impl Remote {
    pub fn from_environment() -> Result<Option<Self>> {
        let variable = |name| {
            std::env::var(name)
                .ok()
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let (url, token) = match (variable("VSUP_URL"), variable("VSUP_TOKEN")) {
            (None, None) => return Ok(None),
            (Some(url), Some(token)) => (url, token),
            (Some(_), None) => {
                bail!(ErrorKind::Unauthenticated.because("VSUP_URL is set, so set VSUP_TOKEN too"))
            }
            (None, Some(_)) => bail!(Misuse("VSUP_TOKEN is set, so set VSUP_URL too".into())),
        };
        let url: HttpUrl = url.parse().map_err(|why| Misuse(format!("VSUP_URL: {why}")))?;
        let is_loopback = url.reveal().domain() == Some("localhost")
            || url.address().is_some_and(|address| address.is_loopback());
        if url.reveal().scheme() == "http" && !is_loopback {
            let why = "plain http would show the token and the keys to the network; use https, or an ssh tunnel to localhost";
            bail!(Misuse(format!("VSUP_URL: {why}")));
        }
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(
                ErrorKind::Unauthenticated
                    .because("VSUP_TOKEN must be only the token that `token create` printed")
            );
        }
        Ok(Some(Self { url, token }))
    }

    pub fn call<O: Operation>(&self, operation: &O) -> Result<Reply<O::Output>> {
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
        sys::run_daemon(async {
            let client = self.client().await?;
            let request = if method == Method::Get {
                fields.retain(|_, value| !value.is_null());
                url.set_query(Some(&serde_html_form::to_string(&fields)?));
                client.get(url)
            } else {
                client
                    .post(url)
                    .header(CONTENT_TYPE, "application/json")
                    .body(Value::from(fields).to_string())
            };
            read_json(self.send(request).await?).await
        })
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
        let ca = std::env::var_os("VSUP_CA").map(Into::into);
        http::client(&self.url, http::Options { ca }).await
    }

    fn url_of(&self, segments: Vec<String>) -> Result<Url> {
        // Refuse an empty name, `.` and `..`. A URL's path would drop or resolve such a segment,
        // and the request could then reach a different operation.
        if let Some(odd) =
            segments.iter().find(|segment| ["", ".", ".."].contains(&segment.as_str()))
        {
            bail!(Misuse(format!("the name `{odd}` cannot be used over the API")));
        }
        let mut url = self.url.reveal().clone();
        let base = url
            .path()
            .trim_end_matches('/')
            .trim_end_matches(PREFIX.trim_end_matches('/'))
            .to_owned();
        url.set_path(&format!("{base}{PREFIX}"));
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
        let host = self.url.reveal().authority().rsplit('@').next().unwrap_or_default();
        let response = sent.map_err(|error| {
            let what = if error.is_connect() {
                format!("cannot reach {host}")
            } else {
                format!("{host} gave no answer, and a change may or may not be stored; repeat the command")
            };
            anyhow!(error.without_url()).context(what)
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().await.unwrap_or_default();
        Err(match serde_json::from_slice::<Error>(&body) {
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
