//! Webhooks, signed as Standard Webhooks describes.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::{RequestBuilder, StatusCode};
use ring::hmac;
use serde::Serialize;

use crate::config::consumers::LabelName;
use crate::model::alarm::AlarmEvent;
use crate::model::snapshot::Psk;
use crate::sys::clock;

#[derive(Serialize)]
struct Body<'a> {
    #[serde(flatten)]
    event: &'a AlarmEvent,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<&'a str, &'a str>,
}

/// Each try is signed anew, since receivers refuse an old timestamp.
pub async fn send(
    request: RequestBuilder,
    key: Option<&Psk>,
    labels: &[(LabelName, String)],
    event: &AlarmEvent,
) -> Result<StatusCode> {
    let labels = labels.iter().map(|(name, value)| (&**name, value.as_str())).collect();
    let (body, timestamp) =
        (serde_json::to_vec(&Body { event, labels })?, clock::wall().unix_seconds());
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
