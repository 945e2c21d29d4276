//! Writes entries, in order, to the journal that `vsup events` shows. Also keeps the last lines
//! that a failed service printed, so that they can be sent with the alarm.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep_until, timeout};
use vsup_model::config::Config;
use vsup_model::journal::{Entry, Kind};
use vsup_model::mask::Mask;
use vsup_model::unit::UnitName;

use super::Shared;
use crate::systemd::{environment, journal};

/// How long vsup waits after a systemd unit fails before it fetches the unit's last lines of
/// output. The delay lets journald read that output, and leaves the CPU free for opening the rescue
/// tunnel.
const DELAY: Duration = Duration::from_millis(250);
/// The time allowed for fetching a failed unit's last lines of output. It counts from the failure,
/// not from the start of the fetch, so that fetches do not pile up if the unit keeps crashing.
const LIMIT: Duration = Duration::from_secs(5);
/// How long an alarm waits for the failed service's last lines before it is sent without them.
const ALARM_WAITS: Duration = Duration::from_secs(1);

pub struct Recorder {
    shared: Rc<Shared>,
    last: Option<JoinHandle<()>>,
    /// For each service, a channel with the last lines that it printed before its latest failure,
    /// with secrets masked. The channel closes once the lines are available.
    masked: HashMap<String, watch::Receiver<Vec<String>>>,
}

/// What is needed to hide the secrets in a failed service's last lines of output. The secrets are
/// collected when the service fails, because undoing a `vsup change` may soon replace the files
/// that hold them.
struct Masking {
    mask: Mask,
    unit: Option<UnitName>,
    masked: watch::Sender<Vec<String>>,
}

impl Recorder {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, last: None, masked: HashMap::new() }
    }

    /// Adds `entry` to vsup's journal of events. If the entry is about a systemd unit's failure,
    /// the unit's last lines of output are first fetched and added to it.
    pub fn record(&mut self, mut entry: Entry, config: &Config) {
        let masking = self.masking(&entry, config);
        let earlier = self.last.take().filter(|task| !task.is_finished());
        if earlier.is_none() && entry.invocation.is_none() {
            let lines = self.shared.output.record_for_lines(entry);
            if let Some(masking) = masking {
                spawn_local(masking.finish(lines));
            }
            return;
        }
        let shared = self.shared.clone();
        let began = Instant::now();
        let masking = masking.map(|masking| spawn_local(masking.with_unit_values()));
        self.last = Some(spawn_local(async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            if let Some(invocation) = &entry.invocation
                && began.elapsed() < LIMIT
            {
                sleep_until(began + DELAY).await;
                let left = LIMIT.saturating_sub(began.elapsed());
                entry.last_lines = journal::last_lines(&shared.reaper, invocation, left).await;
            }
            let lines = shared.output.record_for_lines(entry);
            spawn_local(async move {
                if let Some(task) = masking
                    && let Ok(Some(masking)) = task.await
                {
                    masking.finish(lines).await;
                }
            });
        }));
    }

    pub fn masked_lines(&self, service: Option<&str>) -> impl Future<Output = Vec<String>> + use<> {
        let masked = service.and_then(|name| self.masked.get(name)).cloned();
        async move {
            let Some(mut masked) = masked else { return Vec::new() };
            // The predicate is always false, so this waits until the channel closes.
            let _ = timeout(ALARM_WAITS, masked.wait_for(|_| false).map(drop)).await;
            masked.borrow().clone()
        }
    }

    pub async fn flush(&mut self) {
        if let Some(last) = self.last.take() {
            let _ = timeout(LIMIT, last).await;
        }
    }

    fn masking(&mut self, entry: &Entry, config: &Config) -> Option<Masking> {
        let is_wanted = config.maintenance.send_output && entry.kind == Kind::Failure;
        if !is_wanted {
            return None;
        }
        let name = entry.service.as_ref()?;
        let unit = config.services.iter().find(|service| service.name == *name)?.unit().cloned();
        let mask = self.shared.secrets(config);
        let (masked, receiver) = watch::channel(Vec::new());
        self.masked.insert(name.to_string(), receiver);
        Some(Masking { mask, unit, masked })
    }
}

impl Masking {
    /// Adds the values of the systemd unit's environment variables to the secrets to hide. Returns
    /// `None` if those values cannot be read, so that none of the unit's output is sent.
    async fn with_unit_values(mut self) -> Option<Self> {
        if let Some(unit) = &self.unit {
            let values = timeout(LIMIT, environment::values(unit)).await.ok()?.ok()?;
            for value in &values {
                self.mask.add(value);
            }
        }
        Some(self)
    }

    async fn finish(self, lines: impl Future<Output = Vec<String>>) {
        let lines = lines.await;
        let _ = self.masked.send(self.mask.last_lines(&lines));
    }
}
