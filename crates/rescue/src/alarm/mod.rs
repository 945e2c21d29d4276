//! Delivers one alarm event to one destination: a controller, a webhook, Alertmanager or syslog.

mod alertmanager;
mod intake;
pub mod log_line;
pub mod syslog;
mod webhook;

use std::time::Duration;

use anyhow::Result;
pub use intake::{INSTANCE_HEADER, Intake, Receipt, Reception};
use reqwest::header::{CONTENT_TYPE, DATE, HeaderName, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use tokio::sync::OnceCell;
use vsup_host::sys::clock;
use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::config::consumers::{Consumer, Http, Target};
use vsup_model::time::WallTime;

use crate::net::http;

const JSON: &str = "application/json";
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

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
        event.ack = event.ack.filter(|_| self.consumer.takes_acks);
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
