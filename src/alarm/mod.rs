//! Delivers one alarm event to one consumer.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use reqwest::{RequestBuilder, StatusCode};

use crate::model::alarm::{AlarmEvent, Delivery};
use crate::model::endpoint::HttpUrl;
use crate::net::http;

const PATIENCE: Duration = Duration::from_secs(5);

/// Bound to the management IP, from which routes lead only into the tunnel.
pub async fn to_controller(url: &HttpUrl, management_ip: IpAddr, event: &AlarmEvent) -> Delivery {
    let options = http::Options { source: Some(management_ip), ca: None };
    in_time(async { post(request(url, options).await?, serde_json::to_vec(event)?).await }).await
}

async fn in_time(sending: impl Future<Output = Result<Delivery>>) -> Delivery {
    match tokio::time::timeout(PATIENCE, sending).await {
        Ok(Ok(delivery)) => delivery,
        Ok(Err(error)) => Delivery::Failed(format!("{error:#}")),
        Err(_) => Delivery::Failed(format!("no answer within {} s", PATIENCE.as_secs())),
    }
}

async fn request(url: &HttpUrl, options: http::Options) -> Result<RequestBuilder> {
    Ok(http::client(url, options).await?.post(url.reveal().clone()))
}

async fn post(request: RequestBuilder, json: Vec<u8>) -> Result<Delivery> {
    let request = request.header(reqwest::header::CONTENT_TYPE, "application/json").body(json);
    Ok(match request.send().await.map_err(http::cause)?.status() {
        status if status.is_success() => Delivery::Accepted,
        status @ (StatusCode::BAD_REQUEST | StatusCode::PAYLOAD_TOO_LARGE) => {
            Delivery::Refused(format!("answered {status}"))
        }
        status => Delivery::Failed(format!("answered {status}")),
    })
}
