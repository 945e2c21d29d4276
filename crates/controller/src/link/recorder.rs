//! The recorder: the task that applies what the controller receives (alarms, check-ins and so on,
//! called *arrivals*) to the database, or to a copy in memory while the database is unavailable. It
//! works in batches: all that arrives during one transaction is applied in the next.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::saver::{Saver, Ticket};
use super::{DATABASE, Link, SLOW, Source, Standing};
use crate::blocking;
use crate::enrolment::{BranchId, Enrolment};
use crate::policy::ledger::Timing;
use crate::policy::signs::Outcome;
use crate::roster::Roster;
use crate::store::arrivals::{Arrival, Content};
use crate::store::deliveries::DeliveryRow;
use crate::store::members::{Tunnel, TunnelChanges};
use crate::store::outbox::Entry;
use crate::store::sql::{Damaged, Database};
use crate::store::{LostChanges, Store, arrivals, deliveries, enrolment, fleet, members};

const MAX_BATCH: usize = 500;
/// The longest that the recorder waits to collect a batch, while nobody is waiting for the result
/// of anything in the batch.
const LAZY_DELAY: Duration = Duration::from_millis(200);
const CACHE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_UNCACHED: usize = 20_000;

pub enum Message {
    /// Applies an arrival, such as an alarm or a check-in, and sends the result to the reply
    /// channel if there is one. With no arrival, the reply only says that all earlier ones are
    /// applied.
    Apply(Option<Arrival>, Option<oneshot::Sender<Recorded>>),
    Tunnel(BranchId, Option<(u32, Tunnel)>),
    WorkAlone(String),
    UseDatabase(oneshot::Sender<Result<()>>),
}

pub struct Recorded {
    pub outcome: Outcome,
    /// Lets the caller wait until the arrival, and the alarm log lines that it caused, are on disk.
    pub ticket: Ticket,
}

pub struct Recorder {
    link: Link,
    roster: Rc<Roster>,
    saver: Rc<Saver>,
    waiting: Vec<(Option<Arrival>, Option<oneshot::Sender<Recorded>>)>,
    tunnels: HashMap<BranchId, (u32, Tunnel)>,
    moved: HashSet<BranchId>,
    /// The id of the last queued alarm log line that was handed to the saver to be written. The
    /// next batch reads only the lines with higher ids.
    logged: i64,
    /// The arrivals that are in the database, but may not have been copied to the cache file yet.
    /// If the database fails, they are applied to the copy in memory, which is made from the cache.
    /// Re-sent alarms and routine check-ins are left out.
    uncached: Rc<RefCell<VecDeque<Arrival>>>,
}

/// The arrivals (alarms, check-ins and so on) and tunnel changes to apply in one transaction.
#[derive(Clone)]
struct Batch {
    arrivals: Arc<Vec<Arrival>>,
    timing: Timing,
    tunnels: TunnelChanges,
    logged: i64,
}

/// The result of applying a batch: the outcome of each arrival, and the newly queued events that
/// must be written to the alarm log.
type Applied = (Vec<Outcome>, Vec<DeliveryRow>);

impl Recorder {
    pub fn new(link: Link, roster: Rc<Roster>) -> Self {
        let uncached = Rc::<RefCell<VecDeque<Arrival>>>::default();
        spawn_local(fill_cache(link.clone(), uncached.clone()));
        Self {
            saver: Saver::start(link.clone()),
            link,
            roster,
            waiting: Vec::new(),
            tunnels: HashMap::new(),
            moved: HashSet::new(),
            logged: 0,
            uncached,
        }
    }

    pub async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) {
        while let Some(first) = messages.recv().await {
            self.take(first).await;
            let lazily_until = Instant::now() + LAZY_DELAY;
            while self.waiting.len() < MAX_BATCH {
                let is_awaited = self.waiting.iter().any(|(_, reply)| reply.is_some());
                let next = if is_awaited {
                    messages.try_recv().ok()
                } else {
                    timeout_at(lazily_until, messages.recv()).await.ok().flatten()
                };
                let Some(message) = next else { break };
                self.take(message).await;
            }
            let has_work = !self.waiting.is_empty() || !self.moved.is_empty();
            if has_work && self.link.standing.borrow().source().is_ok() {
                self.apply_waiting().await;
            }
        }
    }

    async fn take(&mut self, message: Message) {
        match message {
            Message::Apply(arrival, reply) => self.waiting.push((arrival, reply)),
            Message::Tunnel(branch, Some(tunnel)) => {
                if self.tunnels.get(&branch).is_none_or(|(known, _)| *known != tunnel.0) {
                    self.tunnels.insert(branch, tunnel);
                    self.moved.insert(branch);
                }
            }
            Message::Tunnel(branch, None) => {
                self.moved.extend(self.tunnels.remove(&branch).map(|_| branch))
            }
            Message::WorkAlone(why) => self.work_alone(why).await,
            Message::UseDatabase(reply) => drop(reply.send(self.use_database().await)),
        }
    }

    async fn apply_waiting(&mut self) {
        let waiting = std::mem::take(&mut self.waiting);
        let arrivals =
            Arc::new(Vec::from_iter(waiting.iter().filter_map(|(arrival, _)| arrival.clone())));
        let mut tunnels = TunnelChanges::default();
        for branch in std::mem::take(&mut self.moved) {
            match self.tunnels.get(&branch) {
                Some((_, tunnel)) => tunnels.opened.push(tunnel.clone()),
                None => tunnels.closed.push(branch),
            }
        }
        let batch = Batch {
            arrivals: arrivals.clone(),
            timing: Timing::Fresh,
            tunnels,
            logged: self.logged,
        };
        let (outcomes, lines) = match self.apply(batch).await {
            Ok(applied) => applied,
            Err(error) => return tracing::warn!("alarms are not being taken: {error:#}"),
        };
        let is_alone = self.link.standing.borrow().is_alone();
        let mut entries = Vec::new();
        for (arrival, outcome) in arrivals.iter().zip(&outcomes) {
            let mut uncached = self.uncached.borrow_mut();
            let is_news = outcome.is_news || matches!(arrival.content, Content::Receipt(_));
            if is_alone && outcome.refusal.is_none() {
                entries.push(Entry::new(arrival.clone(), outcome));
            } else if is_news && uncached.len() < MAX_UNCACHED {
                uncached.push_back(arrival.clone());
            }
        }
        let ticket = self.save(entries, lines);
        if !arrivals.is_empty() {
            self.link.changes.send_replace(());
        }
        let mut outcomes = outcomes.into_iter();
        for (arrival, reply) in waiting {
            let outcome = arrival.and_then(|_| outcomes.next()).unwrap_or_default();
            if let Some(reply) = reply {
                let _ = reply.send(Recorded { outcome, ticket: ticket.clone() });
            }
        }
    }

    /// Applies the batch to the database. If the database is unavailable, or fails now, applies the
    /// batch to the temporary copy in memory instead.
    async fn apply(&mut self, batch: Batch) -> Result<Applied> {
        if self.link.standing.borrow().has_database() {
            match self.on_database(batch.clone()).await {
                Ok(applied) => return Ok(applied),
                Err(error) => {
                    self.link.note_damage(&error);
                    self.work_alone(format!("{error:#}")).await;
                }
            }
        }
        let copy = self.link.standing.borrow().source()?.clone();
        let store = self.link.store.clone();
        let batch = Batch { logged: self.logged, ..batch };
        blocking(move || batch.apply(&store, &copy)).await
    }

    async fn on_database(&self, batch: Batch) -> Result<Applied> {
        let store = self.link.store.clone();
        let is_write = !batch.arrivals.is_empty();
        let began = Instant::now();
        let applying = blocking(move || batch.apply(&store, &store.database));
        let applied = timeout(self.link.patience(), applying).await;
        if is_write {
            self.link.metrics.wrote(began.elapsed());
        }
        applied.unwrap_or_else(|_| Err(anyhow!(SLOW)))
    }

    fn save(&mut self, entries: Vec<Entry>, lines: Vec<DeliveryRow>) -> Ticket {
        self.logged = lines.last().map_or(self.logged, |row| row.id);
        self.saver.save(entries, lines)
    }

    /// Builds the first batch to apply after a switch between the database and the copy in memory.
    /// It lists all of this controller's tunnels, and has the `arrivals` that the new one may lack.
    fn first_batch(&self, arrivals: Vec<Arrival>) -> Batch {
        let opened = self.tunnels.values().map(|(_, tunnel)| tunnel.clone()).collect();
        let tunnels = TunnelChanges { is_whole: true, opened, closed: Vec::new() };
        Batch { arrivals: arrivals.into(), timing: Timing::Late, tunnels, logged: 0 }
    }

    async fn use_database(&mut self) -> Result<()> {
        let store = self.link.store.clone();
        // The saver may be unable to write the outbox file, because the disk is full or frozen. So
        // take the entries that it still has in memory, and apply those to the database directly.
        let unsaved = self.saver.unsaved_after(self.link.patience() / 4).await;
        let replaying = timeout(self.link.patience(), blocking(move || store.replay()));
        replaying.await.unwrap_or_else(|_| Err(anyhow!(SLOW)))?;
        let (_, lines) = self.on_database(self.first_batch(unsaved)).await?;
        self.saver.forget_unsaved();
        if self.link.standing.borrow().is_alone() {
            tracing::info!("the database is in use again");
        }
        self.link.warnings.set(DATABASE, None);
        self.switch_to(Source::Database(self.link.store.database.clone()), lines);
        Ok(())
    }

    async fn work_alone(&mut self, why: String) {
        self.link.warnings.set(DATABASE, Some(format!("this controller works alone: {why}")));
        if self.link.standing.borrow().is_alone() {
            return;
        }
        match self.working_copy().await {
            Ok((copy, lines)) => {
                if self.link.store.config.database.is_some() {
                    let marker = Entry::new(Arrival::now(Content::WentAlone), &Outcome::default());
                    self.saver.save(vec![marker], Vec::new());
                }
                self.switch_to(Source::WorkingCopy(copy), lines);
            }
            Err(error) => tracing::warn!("cannot work alone: {error:#}"),
        }
    }

    async fn working_copy(&self) -> Result<(Database, Vec<DeliveryRow>)> {
        let store = self.link.store.clone();
        let opened = blocking(move || {
            let copy = store.working_copy().or_else(|error| {
                tracing::warn!("{error:#}");
                crate::store::empty(0)
            })?;
            Ok((copy.read(fleet::head)?.revision, copy))
        });
        let (revision, copy) = opened.await?;
        // The copy was made from the cache file, which is out of date if it could not be written.
        // In that case the roster in memory has newer branches, which must be added to the copy.
        let is_behind = revision < self.roster.changed_in.get();
        let roster = is_behind.then(|| self.roster.branches.borrow().to_enrolment());
        // Some arrivals reached the database but not yet the cache. The failed database may have
        // lost them, so write them to the outbox too, from where they will be applied again.
        let uncached = Vec::from(self.uncached.take());
        let signs =
            uncached.iter().filter(|arrival| !matches!(arrival.content, Content::Receipt(_)));
        let news = Outcome { is_news: true, ..Outcome::default() };
        self.saver
            .save(signs.map(|arrival| Entry::new(arrival.clone(), &news)).collect(), Vec::new());
        let batch = self.first_batch(uncached);
        let store = self.link.store.clone();
        blocking(move || {
            roster.map_or(Ok(()), |roster| add_branches(&store, &copy, roster))?;
            let (_, lines) = batch.apply(&store, &copy)?;
            Ok((copy, lines))
        })
        .await
    }

    fn switch_to(&mut self, source: Source, lines: Vec<DeliveryRow>) {
        self.logged = 0;
        self.save(Vec::new(), lines);
        let running = vec![self.link.store.config.own.address.to_string()];
        self.link.standing.send_modify(|standing| {
            *standing =
                Standing { source, epoch: standing.epoch + 1, running, ..Standing::default() };
        });
    }
}

impl Batch {
    fn apply(&self, store: &Store, to: &Database) -> Result<Applied> {
        let config = &store.config;
        let TunnelChanges { is_whole, opened, closed } = &self.tunnels;
        if self.arrivals.is_empty() && !is_whole && opened.is_empty() && closed.is_empty() {
            return to.read(|tx| {
                Ok((Vec::new(), deliveries::after(tx, &config.log_key(), self.logged)?))
            });
        }
        to.write(|tx| {
            members::save_tunnels(tx, &config.own.address.to_string(), &self.tunnels)?;
            let outcomes = arrivals::apply(tx, config, &self.arrivals, self.timing)?;
            Ok((outcomes, deliveries::after(tx, &config.log_key(), self.logged)?))
        })
    }
}

fn add_branches(store: &Store, copy: &Database, roster: Enrolment) -> Result<()> {
    copy.write(|tx| {
        let before = enrolment::whole(tx)?;
        let mut after = before.clone();
        after.merge(roster)?;
        after.place_displaced(&store.config)?;
        enrolment::put(tx, &store.config, &before, &after)
    })
}

async fn fill_cache(link: Link, uncached: Rc<RefCell<VecDeque<Arrival>>>) {
    let mut changes = link.changes.subscribe();
    while changes.changed().await.is_ok() {
        if !link.standing.borrow().has_database() {
            continue;
        }
        let covered = uncached.borrow().back().map(|arrival| arrival.key);
        let store = link.store.clone();
        let filled = blocking(move || store.fill_cache()).await;
        match &filled {
            Ok(()) => {
                let mut uncached = uncached.borrow_mut();
                let last = uncached.iter().position(|arrival| Some(arrival.key) == covered);
                uncached.drain(..last.map_or(0, |last| last + 1));
            }
            Err(error) if error.is::<LostChanges>() || error.is::<Damaged>() => link.report(error),
            Err(_) => changes.mark_changed(),
        }
        link.warnings.set(
            "cache",
            filled.err().map(|error| format!("the cache is not up to date: {error:#}")),
        );
        sleep(CACHE_INTERVAL).await;
    }
}
