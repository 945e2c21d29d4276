//! Sends alarm events to a webhook, signed as the Standard Webhooks specification describes.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::RequestBuilder;
use ring::hmac;
use vsup_host::sys::clock;
use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::snapshot::Psk;

/// Posts `event` to the webhook, signed with `key` if there is one. Each call signs with the
/// current time, since receivers refuse an old timestamp.
pub async fn send(
    request: RequestBuilder,
    key: Option<&Psk>,
    event: &AlarmEvent,
) -> Result<Delivery> {
    let body = serde_json::to_vec(event)?;
    let timestamp = clock::wall().unix_seconds();
    let mut request =
        request.header("webhook-id", &event.id).header("webhook-timestamp", timestamp);
    if let Some(key) = key {
        let signed = [format!("{}.{timestamp}.", event.id).as_bytes(), &body].concat();
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.reveal()), &signed);
        request = request
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
    }
    super::post(request, body).await
}
