//! Adds entries to the journal in their order, and keeps each service's last lines for its alarm.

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

/// journald reads a unit's last output meanwhile, and the rescue has the processor.
const DELAY: Duration = Duration::from_millis(250);
/// Counted from the failure, so that a crash loop builds up no backlog.
const LIMIT: Duration = Duration::from_secs(5);
/// After this, an alarm goes without the lines.
const ALARM_WAITS: Duration = Duration::from_secs(1);

pub struct Recorder {
    shared: Rc<Shared>,
    last: Option<JoinHandle<()>>,
    /// Of each service's last failure. The channel closes once they are there.
    masked: HashMap<String, watch::Receiver<Vec<String>>>,
}

/// The values are taken at the failure, since an undo may soon replace them.
struct Masking {
    mask: Mask,
    unit: Option<UnitName>,
    masked: watch::Sender<Vec<String>>,
}

impl Recorder {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self { shared, last: None, masked: HashMap::new() }
    }

    /// A unit's failure first waits for its last lines.
    pub fn record(&mut self, mut entry: Entry, config: &Config) {
        let masking = self.masking(&entry, config);
        let earlier = self.last.take().filter(|task| !task.is_finished());
        if earlier.is_none() && entry.invocation.is_none() {
            let lines = self.shared.output.record_for_lines(entry);
            return drop(masking.map(|it| spawn_local(it.finish(lines))));
        }
        let (shared, began) = (self.shared.clone(), Instant::now());
        let masking = masking.map(|it| spawn_local(it.with_unit_values()));
        self.last = Some(spawn_local(async move {
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            if let Some(invocation) = entry.invocation.as_ref().filter(|_| began.elapsed() < LIMIT)
            {
                sleep_until(began + DELAY).await;
                let left = LIMIT.saturating_sub(began.elapsed());
                entry.last_lines = journal::last_lines(&shared.reaper, invocation, left).await;
            }
            let lines = shared.output.record_for_lines(entry);
            spawn_local(async move { masking?.await.ok()??.finish(lines).await });
        }));
    }

    pub fn masked_lines(&self, service: Option<&str>) -> impl Future<Output = Vec<String>> + use<> {
        let masked = service.and_then(|name| self.masked.get(name)).cloned();
        async move {
            let Some(mut masked) = masked else { return Vec::new() };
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
        let name = entry.service.as_ref().filter(|_| is_wanted)?;
        let unit = config.services.iter().find(|it| it.name == *name)?.unit().cloned();
        let mask = self.shared.secrets(config);
        let (masked, receiver) = watch::channel(Vec::new());
        self.masked.insert(name.to_string(), receiver);
        Some(Masking { mask, unit, masked })
    }
}

impl Masking {
    /// With no answer from systemd, nothing of the unit's output is sent.
    async fn with_unit_values(mut self) -> Option<Self> {
        if let Some(unit) = &self.unit {
            let values = timeout(LIMIT, environment::values(unit)).await.ok()?.ok()?;
            values.iter().for_each(|value| self.mask.add(value));
        }
        Some(self)
    }

    async fn finish(self, lines: impl Future<Output = Vec<String>>) -> Option<()> {
        self.masked.send(self.mask.last_lines(&lines.await)).ok()
    }
}
