//! Sends alarm events to Prometheus Alertmanager through its v2 API.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use reqwest::Client;
use serde_json::json;
use vsup_host::sys::clock;
use vsup_model::alarm::{Alarm, AlarmEvent, AlarmState, Delivery};
use vsup_model::config::consumers::Http;

use super::with_headers;
use crate::net::http;

const ALERTS: &str = "/api/v2/alerts";
/// The end time of an active alert. Alertmanager resolves an alert at its end time, but a branch
/// that goes silent has not recovered, so the time is far in the future.
const NEVER: &str = "2200-01-01T00:00:00Z";
const LONGEST_CREDIBLE: Duration = Duration::from_secs(300 * 24 * 3600);

pub async fn send(client: &Client, target: &Http, event: &AlarmEvent) -> Result<Delivery> {
    let url_of = |path: &str| {
        let mut url = target.url.reveal().clone();
        let prefix = url.path().trim_end_matches('/').trim_end_matches(ALERTS).to_owned();
        url.set_path(&format!("{prefix}{path}"));
        url
    };
    // Alertmanager compares an alert's start and end with its own clock, and this host's clock may
    // be wrong. So read Alertmanager's time from the `Date` header of a health check.
    let response =
        with_headers(client.get(url_of("/-/healthy")), target).send().await.map_err(http::cause)?;
    let now = super::time_in(&response, reqwest::header::DATE).unwrap_or_else(clock::wall);
    let credible = event.time <= now && event.time + LONGEST_CREDIBLE > now;
    let start = if credible { event.time } else { now };
    // End a cleared alert at the earlier of `now` and this host's time. `now` may come from the
    // clock of a proxy in front of Alertmanager, and an end in Alertmanager's future would keep the
    // alert active, while an end that is too early does no harm.
    let end = (event.state == AlarmState::Cleared).then(|| now.min(clock::wall()));

    // Alertmanager identifies an alert by its labels, so any value that can change goes in an
    // annotation.
    let is_unknown = matches!(event.alarm, Alarm::Unknown(_));
    let severity = if is_unknown { event.severity } else { event.alarm.severity() };
    let mut identity = BTreeMap::from([
        ("alertname", event.alarm.to_string()),
        ("branch", event.branch.clone()),
        ("severity", severity.to_string()),
    ]);
    identity.extend(event.labels.iter().map(|(name, value)| (&**name, value.clone())));
    let annotations = [
        ("summary", Some(event.text.clone())),
        ("description", Some(event.cause.summary())),
        ("chassis_id", Some(event.chassis_id.clone())),
        ("management_ip", event.management_ip.map(|address| address.to_string())),
        ("hub", event.via.as_ref().map(|via| via.hub.clone())),
        ("ssh", event.ssh()),
        ("release", event.release.clone()),
        ("acknowledged", event.ack.as_ref().map(ToString::to_string)),
    ];
    let annotations: BTreeMap<_, _> =
        annotations.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let alert = json!({
        "labels": identity,
        "annotations": annotations,
        "startsAt": end.map_or(start, |end| start.min(end)),
        "endsAt": end.map_or(NEVER.to_owned(), |end| end.to_string()),
    });
    super::post(with_headers(client.post(url_of(ALERTS)), target), serde_json::to_vec(&[alert])?)
        .await
}
