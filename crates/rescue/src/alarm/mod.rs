//! Delivers one alarm event to one destination: a controller, a webhook, Alertmanager or syslog.

mod alertmanager;
pub mod log_line;
pub mod syslog;
mod webhook;

use std::io;
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::header::{CONTENT_TYPE, DATE, HeaderName, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use tokio::sync::OnceCell;
use vsup_host::sys::clock;
use vsup_model::alarm::{AlarmEvent, Delivery, Posted};
use vsup_model::check_in;
use vsup_model::check_in::{Answer, CheckIn};
use vsup_model::config::consumers::{Consumer, Http, Target};
use vsup_model::endpoint::HttpUrl;
use vsup_model::time::WallTime;

use crate::net::http;
use crate::net::namespace::Namespace;
use crate::net::tunnel_end::TunnelEnd;

/// The HTTP header in which vsup sends a value that is random for each run of vsup. It lets a
/// controller tell apart two boxes that call as the same branch.
pub const INSTANCE_HEADER: &str = "vsup-instance";
const JSON: &str = "application/json";
const MAX_ANSWER_BYTES: usize = 256 << 10;
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

/// A client for a controller's intake, the HTTP endpoint that receives alarms and check-ins. Holds
/// the controller's `alarm_url`, and the local tunnel address and namespace to post from.
pub struct Intake<'a> {
    pub url: &'a HttpUrl,
    pub source: IpAddr,
    pub namespace: Option<&'a Namespace>,
}

/// What an intake made of a request that it answered for good.
pub enum Reception {
    /// The intake took the request. Holds the body of its answer.
    Taken(Vec<u8>),
    /// The intake will never take the request. Holds the reason.
    Refused(String),
}

impl Intake<'_> {
    /// Posts an alarm. The returned flag says whether any HTTP response came, which shows that the
    /// tunnel works in both directions.
    pub async fn send(&self, posted: &Posted) -> (Delivery, bool) {
        let mut is_answered = false;
        let outcome = with_timeout(async {
            let mut answer = self.post(posted).await;
            // A third-party intake may refuse an event that has output attached. The alarm must
            // still arrive, so post the event again without the output.
            let is_refused =
                |status: &StatusCode| matches!(delivery_for(*status), Delivery::Refused(_));
            if !posted.output.is_empty() && answer.as_ref().is_ok_and(is_refused) {
                answer = self.post(&posted.event).await;
            }
            is_answered = answer.as_ref().map_or_else(is_connection_refused, |_| true);
            answer.map(delivery_for)
        });
        (outcome.await, is_answered)
    }

    /// Forwards an event from a hub to its main controller. A 403 or 429 counts as a refusal of
    /// this event only, not as a failure to retry. Otherwise one branch whose name is already taken
    /// at the main controller would block the other branches' events.
    pub async fn relay(&self, event: &AlarmEvent) -> Delivery {
        with_timeout(async {
            Ok(match self.post(event).await? {
                status @ (StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS) => {
                    Delivery::Refused(format!("{}: answered {status}", event.branch))
                }
                status => delivery_for(status),
            })
        })
        .await
    }

    /// Sends a check-in, the branch's periodic report, and returns the controller's answer. The
    /// answer is empty if the controller does not support check-ins.
    pub async fn check_in(&self, check_in: &CheckIn) -> Result<Answer> {
        let asking = async {
            let response = self.request(self.url.reveal().join(check_in::PATH)?, check_in).await?;
            match response.status() {
                StatusCode::OK => {}
                status if status.is_success() || status == StatusCode::NOT_FOUND => {
                    return Ok(Answer::default());
                }
                status => bail!("answered {status}"),
            }
            Ok(serde_json::from_slice(&http::body(response, MAX_ANSWER_BYTES).await?)
                .unwrap_or_default())
        };
        tokio::time::timeout(DELIVERY_TIMEOUT, Box::pin(asking))
            .await
            .ok()
            .context("no answer in time")?
    }

    /// Posts `body` to `path` at the intake. Fails if a later try may succeed.
    pub async fn deliver(&self, path: &str, body: &impl Serialize) -> Result<Reception> {
        let asking = async {
            let response = self.request(self.url.reveal().join(path)?, body).await?;
            let status = response.status();
            let answer = http::body(response, MAX_ANSWER_BYTES).await?;
            match status {
                _ if status.is_success() => Ok(Reception::Taken(answer)),
                StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS => bail!("answered {status}"),
                _ if status.is_server_error() => bail!("answered {status}"),
                _ => Ok(Reception::Refused(format!(
                    "{:.200}",
                    String::from_utf8_lossy(&answer).trim()
                ))),
            }
        };
        let asking = tokio::time::timeout(DELIVERY_TIMEOUT, Box::pin(asking));
        asking.await.ok().context("no answer in time")?
    }

    async fn post(&self, event: &impl Serialize) -> Result<StatusCode> {
        Ok(self.request(self.url.reveal().clone(), event).await?.status())
    }

    async fn request(&self, url: url::Url, body: &impl Serialize) -> Result<Response> {
        static INSTANCE: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
        let body = serde_json::to_vec(body)?;
        let fill = |request: RequestBuilder| {
            request.header(INSTANCE_HEADER, *INSTANCE).header(CONTENT_TYPE, JSON).body(body.clone())
        };
        let end = TunnelEnd { address: self.source, namespace: self.namespace };
        end.request(Method::POST, url, &fill).await
    }
}

/// Whether `error` is a refused connection, which shows that the remote host was reached but
/// nothing listens on the port.
fn is_connection_refused(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused)
}

/// Delivers alarm events to one consumer: a webhook, Alertmanager or syslog server that is listed
/// under `alarms` in the config.
pub struct Notifier {
    pub consumer: Consumer,
    /// The HTTP client. It is reused between deliveries, since loading certificate authorities is
    /// slow.
    client: OnceCell<Client>,
}

impl Notifier {
    pub fn new(consumer: Consumer) -> Self {
        Self { consumer, client: OnceCell::new() }
    }

    pub async fn deliver(&self, event: &AlarmEvent) -> Delivery {
        if !self.consumer.wants(event) {
            return Delivery::Accepted;
        }
        let mut event = event.clone();
        event.labels.extend(self.consumer.labels.iter().cloned());
        let event = &event;
        with_timeout(async {
            Ok(match &self.consumer.target {
                Target::Webhook { http, signing_key } => {
                    let request = self.client(http).await?.post(http.url.reveal().clone());
                    let request = with_headers(request, http);
                    webhook::send(request, signing_key.as_ref(), event).await?
                }
                Target::Alertmanager(http) => {
                    alertmanager::send(self.client(http).await?, http, event).await?
                }
                Target::Syslog(server) => {
                    syslog::send(server, event).await.map(|()| Delivery::Accepted)?
                }
            })
        })
        .await
    }

    async fn client(&self, target: &Http) -> Result<&Client> {
        let options = http::Options { ca: target.ca.as_ref().map(|ca| ca.to_path_buf()) };
        self.client.get_or_try_init(|| http::client(&target.url, options)).await
    }
}

/// Checks that the consumer's `ca` file can be loaded. If not, returns the problem, which would
/// make every delivery to this consumer fail.
pub fn unusable(consumer: &Consumer) -> Option<String> {
    let (Target::Webhook { http, .. } | Target::Alertmanager(http)) = &consumer.target else {
        return None;
    };
    let problem = http::authorities(http.ca.as_ref()?).err()?;
    Some(format!("{}: {problem:#}", consumer.label))
}

async fn with_timeout(sending: impl Future<Output = Result<Delivery>>) -> Delivery {
    match tokio::time::timeout(DELIVERY_TIMEOUT, Box::pin(sending)).await {
        Ok(Ok(delivery)) => delivery,
        Ok(Err(error)) => Delivery::Failed(format!("{error:#}")),
        Err(_) => Delivery::Failed(format!("no answer within {} s", DELIVERY_TIMEOUT.as_secs())),
    }
}

fn with_headers(request: RequestBuilder, target: &Http) -> RequestBuilder {
    target
        .headers
        .iter()
        .fold(request, |request, (name, value)| request.header(&**name, value.reveal()))
}

async fn post(request: RequestBuilder, json: Vec<u8>) -> Result<Delivery> {
    let request = request.header(CONTENT_TYPE, JSON).body(json);
    let response = request.send().await.map_err(http::cause)?;
    Ok(match (delivery_for(response.status()), retry_after(&response)) {
        (Delivery::Failed(why), Some(pause)) => Delivery::Deferred(why, pause),
        (delivery, _) => delivery,
    })
}

/// The pause that `Retry-After` asks for. The header holds seconds, or a time by the server's own
/// clock.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(RETRY_AFTER)?.to_str().ok()?.parse().ok();
    seconds.map(Duration::from_secs).or_else(|| {
        let now = time_in(response, DATE).unwrap_or_else(clock::wall);
        u64::try_from(time_in(response, RETRY_AFTER)?.0 - now.0).ok().map(Duration::from_millis)
    })
}

fn time_in(response: &Response, header: HeaderName) -> Option<WallTime> {
    let time = chrono::DateTime::parse_from_rfc2822(response.headers().get(header)?.to_str().ok()?);
    Some(WallTime(time.ok()?.timestamp_millis()))
}

fn delivery_for(status: StatusCode) -> Delivery {
    match status {
        status if status.is_success() => Delivery::Accepted,
        StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE => {
            Delivery::Refused(format!("answered {status}"))
        }
        _ => Delivery::Failed(format!("answered {status}")),
    }
}
