//! Enters alarms in the table, stores them before they are acknowledged, and forwards them.

use std::cell::{Ref, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::enrolment::Enrolment;
use super::store::alarm_file::{AlarmFile, Stored};
use super::{Shared, decide};
use crate::alarm::queue::ConsumerKey;
use crate::alarm::{Notifier, log_line};
use crate::config::controller::ControllerConfig;
use crate::config::dirs::Dirs;
use crate::controller::policy::alarm_table::{AlarmTable, Record, Update};
use crate::model::alarm::{Alarm, AlarmEvent, Delivery};
use crate::store::append;
use crate::sys::clock;

pub const UPSTREAM: &str = "upstream";
const MAX_UNLOGGED: usize = 20_000;
/// Shorter than a branch's own timeout, so that the branch gets the reason.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(8);
/// A change that nobody waits for is written after this delay, together with any others.
const LAZY_DELAY: Duration = Duration::from_secs(1);
/// The pause between writes, so that many alarms share one sync even on a fast disk.
const COMMIT_INTERVAL: Duration = Duration::from_millis(20);

pub struct AlarmIntake {
    state: RefCell<Stored>,
    file: AlarmFile,
    log: PathBuf,
    tenant: String,
    /// How many changes must be on disk before an answer. `committed` counts those that are.
    changed: watch::Sender<u64>,
    committed: watch::Sender<u64>,
    lazily_changed: Notify,
}

pub fn stored_table(dirs: &Dirs) -> Result<AlarmTable> {
    Ok(AlarmFile::of(dirs).read()?.unwrap_or_default().table)
}

pub fn start(shared: &Rc<Shared>) {
    let committer = shared.clone();
    spawn_local(async move { committer.alarms.commit_for_ever().await });
    for consumer in shared.config.alarms.iter().cloned() {
        let (shared, notifier) = (shared.clone(), Notifier::new(consumer));
        spawn_local(async move {
            let consumer = &notifier.consumer;
            let deliver = async |event: &AlarmEvent| notifier.deliver(event).await;
            shared
                .alarms
                .forward(&consumer.key(), &consumer.label, consumer.needs_resends(), deliver)
                .await;
        });
    }
}

impl AlarmIntake {
    pub fn open(config: &ControllerConfig) -> Result<Self> {
        let file = AlarmFile::of(&config.dirs);
        // Branches re-send their active alarms, so an empty table is better than no controller.
        let stored =
            file.read().inspect_err(|error| tracing::warn!("the alarm table is lost: {error:#}"));
        let stored = stored.ok().flatten();
        // Rewriting the whole file repairs a damaged change log, and logs any unlogged lines.
        let (to_write, mut state) = (stored.is_some(), stored.unwrap_or_default());
        let keys = config.alarms.iter().map(|consumer| consumer.key());
        let keys = keys.chain(config.upstream.as_ref().map(|_| UPSTREAM.to_owned()));
        state.table.set_consumers(&keys.map(ConsumerKey).collect::<Vec<_>>());
        Ok(Self {
            changed: watch::channel(u64::from(to_write)).0,
            committed: watch::channel(0).0,
            state: state.into(),
            file,
            log: config.dirs.log.join("alarms"),
            tenant: config.tenant.clone(),
            lazily_changed: Notify::new(),
        })
    }

    pub fn table(&self) -> Ref<'_, AlarmTable> {
        Ref::map(self.state.borrow(), |state| &state.table)
    }

    /// Returns once the event is on disk, be it from this sending or an earlier one.
    pub async fn take(&self, event: AlarmEvent) -> Result<()> {
        ensure!(
            self.state.borrow().unlogged.len() < MAX_UNLOGGED,
            "the disk has long been failing"
        );
        let (update, ..) = decide(|cx| self.state.borrow_mut().table.take(cx, event));
        match update {
            Update::None => {}
            Update::Record => self.note(&[]),
            Update::Alarm(event) => self.note(&[*event]),
        }
        self.on_disk(COMMIT_TIMEOUT).await
    }

    pub async fn clear(&self, branch: &str, alarm: Option<Alarm>) -> Result<Vec<Alarm>> {
        let (clears, ..) = decide(|cx| {
            self.state.borrow_mut().table.clear(cx, branch, alarm, "an operator cleared it")
        });
        ensure!(
            !clears.is_empty(),
            "{branch} has no such active alarm; `vsup controller branches` lists them"
        );
        self.note(&clears);
        self.on_disk(COMMIT_TIMEOUT).await?;
        Ok(clears.iter().map(|event| event.alarm).collect())
    }

    /// Clears and drops the branches that were revoked, or whose hub was.
    pub fn forget_all_but(&self, enrolment: &Enrolment) {
        let gone = |(name, record): &(&String, &Record)| {
            let hub = record.newest().and_then(|event| event.via.as_ref());
            enrolment.get(hub.map_or(name, |via| &via.hub)).is_none()
        };
        let gone: Vec<String> =
            self.table().branches().iter().filter(gone).map(|(name, _)| name.clone()).collect();
        for name in gone {
            let (clears, ..) =
                decide(|cx| self.state.borrow_mut().table.clear(cx, &name, None, "it was revoked"));
            self.state.borrow_mut().table.forget(&name);
            self.note(&clears);
        }
    }

    pub async fn flush(&self, limit: Duration) {
        self.note(&[]);
        let _ = self.on_disk(limit).await;
    }

    /// For a consumer that is connected anew: sends it `missed` and the active alarms at once.
    pub fn resend(&self, key: &str, missed: Vec<AlarmEvent>) {
        self.state.borrow_mut().table.resend(&ConsumerKey(key.to_owned()), missed);
        self.changed.send_modify(|_| ());
    }

    /// Delivers one consumer's queue, for ever.
    pub async fn forward(
        &self,
        key: &str,
        label: &str,
        needs_resends: bool,
        deliver: impl AsyncFn(&AlarmEvent) -> Delivery,
    ) {
        let (key, mut changes, mut failing) =
            (ConsumerKey(key.to_owned()), self.changed.subscribe(), false);
        loop {
            changes.mark_unchanged();
            let (event, _, wait) =
                decide(|cx| self.state.borrow_mut().table.next_for(cx, &key, needs_resends));
            let Some(event) = event else {
                let _ = timeout(wait, changes.changed()).await;
                continue;
            };
            let outcome = deliver(&event).await;
            match (&outcome, std::mem::replace(&mut failing, outcome != Delivery::Accepted)) {
                (Delivery::Accepted, true) => tracing::info!("{label} takes alarms again"),
                (Delivery::Refused(why) | Delivery::Failed(why), false) => {
                    tracing::warn!("cannot deliver to {label}: {why}")
                }
                _ => {}
            }
            let table = &mut self.state.borrow_mut().table;
            if decide(|cx| table.delivered(cx, &key, &event.id, outcome)).0 {
                self.lazily_changed.notify_one();
            }
        }
    }

    fn note(&self, events: &[AlarmEvent]) {
        let lines = events.iter().map(|event| log_line::of(event, &self.tenant, clock::wall()));
        self.state.borrow_mut().unlogged.extend(lines);
        self.changed.send_modify(|count| *count += 1);
    }

    async fn on_disk(&self, limit: Duration) -> Result<()> {
        let (wanted, mut committed) = (*self.changed.borrow(), self.committed.subscribe());
        let waited = timeout(limit, committed.wait_for(|count| *count >= wanted)).await;
        waited.ok().context("the controller cannot write to its disk")??;
        Ok(())
    }

    /// One write serves all the alarms that came during the one before.
    async fn commit_for_ever(&self) {
        let (mut changes, mut position) = (self.changed.subscribe(), None);
        loop {
            let committed = *self.committed.borrow();
            let lazily = async {
                self.lazily_changed.notified().await;
                sleep(LAZY_DELAY).await;
            };
            tokio::select! {
                _ = changes.wait_for(|count| *count > committed) => {}
                () = lazily => {}
            }
            let (count, unsure) = (*self.changed.borrow(), position.is_none());
            let (commit, unlogged) = {
                let mut state = self.state.borrow_mut();
                (state.commit(position.take()), state.unlogged.clone())
            };
            let (file, log, lines) = (self.file.clone(), self.log.clone(), unlogged.len());
            let written = tokio::task::spawn_blocking(move || {
                let next = file.write(&commit)?;
                match unsure {
                    true => append::durably_again(&log, unlogged),
                    false => append::durably(&log, &unlogged),
                }
                .map(|()| next)
            });
            match written.await.map_err(anyhow::Error::from).flatten() {
                Ok(next) => position = Some(next),
                Err(error) => {
                    tracing::warn!("alarms are not being acknowledged: {error:#}");
                    sleep(Duration::from_secs(2)).await;
                    continue;
                }
            }
            self.state.borrow_mut().unlogged.drain(..lines);
            self.committed.send_replace(count);
            if lines > 0 {
                self.lazily_changed.notify_one();
            }
            sleep(COMMIT_INTERVAL).await;
        }
    }
}
