//! Checks whether a service is ready or healthy, by TCP, HTTP, SIP or running a command.

mod sip;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use vsup_host::process::{Launch, Reaper};
use vsup_model::config::probe::{Check, Probe};
use vsup_model::endpoint::HttpUrl;
use vsup_model::failure::Health;
use vsup_model::time::brief;
use vsup_rescue::net;
use vsup_rescue::net::http;

/// Runs a service's readiness and health probes. A probe that is a command is started with the user
/// and environment in `launch`.
#[derive(Clone, Copy)]
pub struct Prober<'a> {
    pub reaper: &'a Reaper,
    pub launch: &'a Launch,
}

impl Prober<'_> {
    pub async fn probe(self, probe: &Probe, limit: Duration) -> Health {
        let asked = async {
            match probe {
                Probe::Tcp(target) => net::connect(target).await.map(|_| Health::Good),
                Probe::Http(url) => get(url).await,
                Probe::Sip(target) => sip::options(target).await,
                Probe::Exec(command) => {
                    let ran = self.launch.succeed(self.reaper, command, limit).await;
                    ran.map(|()| Health::Good)
                }
            }
        };
        // Box the future, so that a service without probes does not reserve memory for it.
        match tokio::time::timeout(limit, Box::pin(asked)).await {
            Ok(Ok(health)) => health,
            Ok(Err(error)) => Health::Miss(format!("{error:#}")),
            Err(_) => Health::Miss(format!("no answer within {}", brief(limit))),
        }
    }

    /// Runs the probe immediately and then at every interval, and passes each result to `report`.
    pub async fn repeat(self, check: &Check, mut report: impl AsyncFnMut(Health)) {
        let mut ticks = tokio::time::interval(check.every);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            report(self.probe(&check.probe, check.timeout).await).await;
        }
    }
}

async fn get(url: &HttpUrl) -> Result<Health> {
    let client = http::client(url, http::Options::default()).await?;
    let response = client.get(url.reveal().clone()).send().await.map_err(http::cause);
    let status = response.with_context(|| format!("cannot get {}", url.public_part()))?.status();
    let is_alive = status.is_success() || status.is_redirection();
    ensure!(is_alive, "{} answered {status}", url.public_part());
    Ok(Health::Good)
}
