//! Enters alarms in the table, stores them before they are acknowledged, and forwards them.

use std::cell::{Ref, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use vsup_host::store::append;
use vsup_host::sys::clock;
use vsup_model::alarm::{AlarmEvent, Delivery, Posted};
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;
use vsup_rescue::alarm::{Notifier, log_line};

use super::enrolment::{Common, Enrolment};
use super::fleet::{Membership, Role};
use super::store::{Alarms, Commit, Store};
use super::{Shared, decide};
use crate::config::ControllerConfig;
use crate::policy::alarm_table::{AlarmTable, Update};
use crate::policy::presence::MANY_BRANCHES;
use crate::policy::record::BranchRecord;

pub const UPSTREAM: &str = "upstream";
const MAX_UNLOGGED: usize = 20_000;
/// Shorter than a branch's own timeout, so that the branch gets the reason.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(8);
/// How long an answer waits for the database, so that an alarm outlasts the controller that has
/// acknowledged it.
const SHARING_TIMEOUT: Duration = Duration::from_secs(1);
/// A change that nobody waits for is written after this delay, together with any others.
const LAZY_DELAY: Duration = Duration::from_secs(1);
/// The pause between writes, so that many alarms share one sync even on a fast disk.
const COMMIT_INTERVAL: Duration = Duration::from_millis(20);

pub struct AlarmIntake {
    state: RefCell<Alarms>,
    store: Arc<dyn Store>,
    log: PathBuf,
    tenant: String,
    membership: Rc<Membership>,
    /// The consumers in this controller's own config.
    pub consumers: Vec<ConsumerKey>,
    /// The consumers that keep an alert until its clear comes.
    pub alertmanagers: Vec<ConsumerKey>,
    /// How many changes must be on disk before an answer. `committed` counts those that are.
    changed: watch::Sender<u64>,
    committed: watch::Sender<u64>,
    lazily_changed: Notify,
}

pub fn start(shared: &Rc<Shared>) {
    let committer = shared.clone();
    spawn_local(async move { committer.alarms.commit_for_ever().await });
    for consumer in shared.config.alarms.iter().cloned() {
        let shared = shared.clone();
        let notifier = Notifier::new(consumer);
        spawn_local(async move {
            let consumer = &notifier.consumer;
            let deliver = async |event: &AlarmEvent| notifier.deliver(event).await;
            // While the database is down, another controller may have had a branch's clear. So only
            // the alarms of branches with a tunnel here are repeated.
            let is_known_active = |event: &AlarmEvent| {
                let branches = shared.branches.borrow();
                let caller_name = event.via.as_ref().map_or(&event.branch, |via| &via.hub);
                let caller = || branches.enrolment().get(caller_name);
                *shared.membership.role.borrow() != Role::Offline
                    || caller().is_some_and(|branch| branches.is_connected(branch))
            };
            let repeats = consumer.needs_resends().then_some(&is_known_active as _);
            shared.alarms.forward(&consumer.key(), &consumer.label, repeats, deliver).await;
        });
    }
}

impl AlarmIntake {
    pub fn open(
        config: &ControllerConfig,
        store: Arc<dyn Store>,
        membership: Rc<Membership>,
    ) -> Result<Self> {
        let mut state = store.alarms()?;
        if state.is_restored {
            state.table.mark_restored();
        }
        let keys = config.alarms.iter().map(|consumer| consumer.key());
        let keys = keys.chain(config.upstream.as_ref().map(|_| UPSTREAM.to_owned()));
        Ok(Self {
            // The first commit stores the consumers, and logs any unlogged lines.
            changed: watch::channel(1).0,
            committed: watch::channel(0).0,
            state: state.into(),
            store,
            log: config.dirs.log.join("alarms"),
            membership,
            consumers: keys.map(ConsumerKey).collect(),
            alertmanagers: config
                .alarms
                .iter()
                .filter(|consumer| consumer.needs_resends())
                .map(|consumer| ConsumerKey(consumer.key()))
                .collect(),
            tenant: config.tenant.clone(),
            lazily_changed: Notify::new(),
        })
    }

    pub fn follow_members(&self, config: &ControllerConfig, common: &Common) {
        let others: Vec<_> =
            common.others(config).flat_map(|member| member.consumers.clone()).collect();
        self.state.borrow_mut().table.set_consumers(&self.consumers, &others);
    }

    /// Applies a change that comes from the database. The change is stored here too, but nobody
    /// waits for that.
    pub fn merge<T>(&self, merge: impl FnOnce(&mut AlarmTable) -> T) -> T {
        let table = &mut self.state.borrow_mut().table;
        let outcome = merge(table);
        if table.has_merged() {
            self.lazily_changed.notify_one();
            self.changed.send_modify(|_| ());
        }
        outcome
    }

    pub fn commits(&self) -> u64 {
        *self.committed.borrow()
    }

    pub fn table(&self) -> Ref<'_, AlarmTable> {
        Ref::map(self.state.borrow(), |state| &state.table)
    }

    /// Says whether the event was new.
    pub fn take(&self, posted: Posted) -> Result<bool> {
        ensure!(
            self.state.borrow().unlogged.len() < MAX_UNLOGGED,
            "the disk has long been failing"
        );
        Ok(!matches!(self.change(|cx, table| table.take_posted(cx, posted)), Update::None))
    }

    /// Changes the table. The events that the change publishes are then stored, logged and
    /// forwarded.
    pub fn change<T>(&self, change: impl FnOnce(&mut Context, &mut AlarmTable) -> T) -> T {
        let Alarms { table, unlogged, .. } = &mut *self.state.borrow_mut();
        let (outcome, ..) = decide(|cx| change(cx, table));
        let (published, has_changed) = table.take_published();
        unlogged
            .extend(published.iter().map(|event| log_line::of(event, &self.tenant, clock::wall())));
        self.changed.send_if_modified(|count| {
            *count += u64::from(has_changed);
            has_changed
        });
        outcome
    }

    /// Returns once all that was taken is on disk, and in the database if that is quick.
    pub async fn stored(&self) -> Result<()> {
        self.on_disk(COMMIT_TIMEOUT).await?;
        self.membership.exchange(SHARING_TIMEOUT).await;
        Ok(())
    }

    /// Tells the consumers of every rename and revocation that they have not heard of.
    pub fn follow_enrolment(&self, enrolment: &Enrolment) {
        self.change(|cx, table| {
            for branch in enrolment.branches().filter(|branch| !branch.former_names.is_empty()) {
                table.follow_name(cx, &branch.name);
            }
        });
        self.forget_all_but(enrolment);
    }

    /// Clears and drops the branches that were revoked, or whose hub was.
    pub fn forget_all_but(&self, enrolment: &Enrolment) {
        let gone = |(name, record): &(&String, &BranchRecord)| is_orphan(enrolment, name, record);
        let gone: Vec<String> =
            self.table().branches().iter().filter(gone).map(|(name, _)| name.clone()).collect();
        for name in gone {
            self.change(|cx, table| {
                table.clear(cx, &name, |_| true, "it was revoked");
                table.forget(&name);
            });
        }
    }

    pub async fn flush(&self, limit: Duration) {
        self.changed.send_modify(|count| *count += 1);
        let _ = self.on_disk(limit).await;
    }

    /// Sends `missed` and the active alarms at once, to a consumer that has just reconnected.
    pub fn resend(&self, key: &str, missed: Vec<AlarmEvent>) {
        self.state.borrow_mut().table.resend(&ConsumerKey(key.to_owned()), missed);
        self.changed.send_modify(|_| ());
    }

    /// Delivers one consumer's queue, for ever. `repeats` chooses the active alarms to send again.
    pub async fn forward(
        &self,
        key: &str,
        label: &str,
        repeats: Option<&dyn Fn(&AlarmEvent) -> bool>,
        deliver: impl AsyncFn(&AlarmEvent) -> Delivery,
    ) {
        let key = ConsumerKey(key.to_owned());
        let mut changes = self.changed.subscribe();
        let mut is_failing = false;
        let mut role = self.membership.role.subscribe();
        loop {
            let _ = role.wait_for(|role| role.delivers_to(&key)).await;
            changes.mark_unchanged();
            let (event, _, wait) = decide(|cx| {
                let table = &mut self.state.borrow_mut().table;
                if let Some(is_chosen) = repeats {
                    table.repeat_for(cx, &key, |active| is_chosen(active));
                }
                table.next_for(cx, &key)
            });
            let Some(event) = event else {
                tokio::select! {
                    _ = timeout(wait, changes.changed()) => {}
                    _ = role.changed() => {}
                }
                continue;
            };
            let outcome = deliver(&event).await;
            let was_failing = is_failing;
            is_failing = outcome != Delivery::Accepted;
            match (&outcome, was_failing) {
                (Delivery::Accepted, true) => tracing::info!("{label} takes alarms again"),
                (
                    Delivery::Refused(why) | Delivery::Failed(why) | Delivery::Deferred(why, _),
                    false,
                ) => {
                    tracing::warn!("cannot deliver to {label}: {why}")
                }
                _ => {}
            }
            let (was_dequeued, ..) = decide(|cx| match (&*role.borrow(), outcome) {
                (role, Delivery::Accepted) if *role != Role::Alone => {
                    self.merge(|table| table.accepted(cx, &key, &event, role.has_lock_of(&key)))
                }
                (_, outcome) => {
                    self.state.borrow_mut().table.delivered(cx, &key, &event.id, outcome)
                }
            });
            if was_dequeued {
                self.lazily_changed.notify_one();
                self.membership.wake();
            }
        }
    }

    async fn on_disk(&self, limit: Duration) -> Result<()> {
        let wanted = *self.changed.borrow();
        let mut committed = self.committed.subscribe();
        let waited = timeout(limit, committed.wait_for(|count| *count >= wanted)).await;
        waited.ok().context("the controller cannot write to its disk")??;
        Ok(())
    }

    /// Stores the changes in batches: one write serves all the alarms that came during the last.
    async fn commit_for_ever(&self) {
        let mut changes = self.changed.subscribe();
        // After a start or a failure, some of the lines may be in the log already.
        let mut is_unsure = true;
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
            let count = *self.changed.borrow();
            let commit = {
                let state = &mut *self.state.borrow_mut();
                let changes = state.table.take_changes();
                let unlogged = state.unlogged.clone();
                Arc::new(Commit { id: fastrand::u64(2..), changes, unlogged })
            };
            while let Err(error) = self.write(commit.clone(), is_unsure).await {
                tracing::warn!("alarms are not being acknowledged: {error:#}");
                is_unsure = true;
                sleep(Duration::from_secs(2)).await;
            }
            let lines = commit.unlogged.len();
            is_unsure = false;
            self.state.borrow_mut().unlogged.drain(..lines);
            self.committed.send_replace(count);
            self.membership.wake();
            if lines > 0 {
                self.lazily_changed.notify_one();
            }
            sleep(COMMIT_INTERVAL).await;
        }
    }

    async fn write(&self, commit: Arc<Commit>, is_unsure: bool) -> Result<()> {
        let store = self.store.clone();
        let log = self.log.clone();
        let written = tokio::task::spawn_blocking(move || {
            store.commit(&commit)?;
            if is_unsure {
                append::durably_again(&log, commit.unlogged.clone())
            } else {
                append::durably(&log, &commit.unlogged)
            }
        });
        written.await?
    }
}

/// Whether the record's branch, or the hub that relayed it, is no longer enrolled.
pub fn is_orphan(enrolment: &Enrolment, name: &str, record: &BranchRecord) -> bool {
    let hub = record.newest().and_then(|event| event.via.as_ref());
    enrolment.get(hub.map_or(name, |via| &via.hub)).is_none()
        && !name.starts_with(MANY_BRANCHES)
        && (hub.is_some() || !record.old_key_calls.outlast_revocation(enrolment, name))
}
