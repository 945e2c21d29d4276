//! The client of a controller's intake, the HTTP endpoint that receives alarms and check-ins.

use std::io;
use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use tokio::time::{Instant, timeout};
use url::Url;
use vsup_model::alarm::{AlarmEvent, Delivery, KEPT_HEADER, Posted};
use vsup_model::check_in::{self, Answer, CheckIn};
use vsup_model::endpoint::HttpUrl;

use super::{DELIVERY_TIMEOUT, JSON, delivery_for};
use crate::net::http;
use crate::net::namespace::Namespace;
use crate::net::tunnel_end::TunnelEnd;

/// The HTTP header in which vsup sends a value that is random for each run of vsup. It lets a
/// controller tell apart two boxes that call as the same branch.
pub const INSTANCE_HEADER: &str = "vsup-instance";
const MAX_ANSWER_BYTES: usize = 256 << 10;
/// An exchange gets so many round trips on top of its usual time, since TCP starts slowly.
const ROUND_TRIPS: u32 = 4;
const TOO_SLOW: &str = "no answer in time";

/// The controller's `alarm_url`, and the local tunnel address and namespace to post from.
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

/// What came of posting an alarm.
pub struct Receipt {
    pub delivery: Delivery,
    /// Whether anything came back, which shows that the tunnel works in both directions.
    pub is_answered: bool,
    /// Whether the controller holds the alarm until it is cleared.
    pub is_kept: bool,
}

impl Intake<'_> {
    pub async fn send(&self, posted: &Posted) -> Receipt {
        let mut answer = self.post(posted).await;
        // A third-party intake may refuse an event that has output attached. The alarm must still
        // arrive, so post the event again without the output.
        let is_refused = |(status, _): &_| matches!(delivery_for(*status), Delivery::Refused(_));
        if !posted.output.is_empty() && answer.as_ref().is_ok_and(is_refused) {
            answer = self.post(&posted.event).await;
        }
        match answer {
            Ok((status, is_kept)) => {
                Receipt { delivery: delivery_for(status), is_answered: true, is_kept }
            }
            Err(error) => Receipt {
                is_answered: is_connection_refused(&error),
                delivery: Delivery::Failed(format!("{error:#}")),
                is_kept: false,
            },
        }
    }

    /// Forwards an event from a hub to its main controller. A 403 or 429 counts as a refusal of
    /// this event only, not as a failure to retry. Otherwise one branch whose name is already taken
    /// at the main controller would block the other branches' events.
    pub async fn relay(&self, event: &AlarmEvent) -> Delivery {
        match self.post(event).await {
            Ok((status @ (StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS), _)) => {
                Delivery::Refused(format!("{}: answered {status}", event.branch))
            }
            Ok((status, _)) => delivery_for(status),
            Err(error) => Delivery::Failed(format!("{error:#}")),
        }
    }

    /// Sends a check-in, the branch's periodic report, and returns the controller's answer. The
    /// answer is empty if the controller does not support check-ins.
    pub async fn check_in(&self, check_in: &CheckIn) -> Result<Answer> {
        let read = async |response: Response| match response.status() {
            StatusCode::OK => {
                let answer = http::body(response, MAX_ANSWER_BYTES).await?;
                Ok(serde_json::from_slice(&answer).unwrap_or_default())
            }
            status if status.is_success() || status == StatusCode::NOT_FOUND => {
                Ok(Answer::default())
            }
            status => bail!("answered {status}"),
        };
        self.exchange(self.url.reveal().join(check_in::PATH)?, check_in, read).await
    }

    /// Posts `body` to `path` at the intake. Fails if a later try may succeed.
    pub async fn deliver(&self, path: &str, body: &impl Serialize) -> Result<Reception> {
        let read = async |response: Response| {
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
        self.exchange(self.url.reveal().join(path)?, body, read).await
    }

    /// Returns the answer's status, and whether it says that the event is kept.
    async fn post(&self, event: &impl Serialize) -> Result<(StatusCode, bool)> {
        let read = async |response: Response| {
            Ok((response.status(), response.headers().contains_key(KEPT_HEADER)))
        };
        self.exchange(self.url.reveal().clone(), event, read).await
    }

    /// Posts `body`, and has `read` take the response. The time for both grows with the time that
    /// the connection took.
    async fn exchange<T>(
        &self,
        url: Url,
        body: &impl Serialize,
        read: impl AsyncFnOnce(Response) -> Result<T>,
    ) -> Result<T> {
        static INSTANCE: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
        let body = serde_json::to_vec(body)?;
        let fill = |request: RequestBuilder| {
            request.header(INSTANCE_HEADER, *INSTANCE).header(CONTENT_TYPE, JSON).body(body.clone())
        };
        let end = TunnelEnd { address: self.source, namespace: self.namespace };
        let began = Instant::now();
        let stream =
            timeout(DELIVERY_TIMEOUT, end.connect_to(&url)).await.ok().context(TOO_SLOW)??;
        let limit = DELIVERY_TIMEOUT + ROUND_TRIPS * began.elapsed();
        let asking =
            async { read(TunnelEnd::request_on(stream, Method::POST, url, &fill).await?).await };
        timeout(limit, Box::pin(asking)).await.ok().context(TOO_SLOW)?
    }
}

/// Whether `error` is a refused connection, which shows that the remote host was reached but
/// nothing listens on the port.
fn is_connection_refused(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused)
}
