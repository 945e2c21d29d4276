//! The keeper: the task that connects to the database, keeps this controller up to date with the
//! database's changes, and takes the locks that share work among a fleet's controllers. One lock
//! makes a controller the leader, and one for each alarm consumer makes it that consumer's sender.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};
use vsup_host::store::locked;
use vsup_host::sys::clock;
use vsup_policy::alarm_queue::ConsumerKey;

use super::recorder::Message;
use super::{Link, SLOW, Standing};
use crate::blocking;
use crate::policy::agreement;
use crate::responder::RESPONDER;
use crate::roster::Roster;
use crate::store::deliveries::{Correct, Delivery};
use crate::store::fleet::Position;
use crate::store::sql::Session;
use crate::store::{Store, Verify, backups, deliveries, delta, fleet, members};

/// How often the keeper polls the database when nothing wakes it. Polling is needed because a
/// controller that dies sends no notice, and another controller must take over its locks.
const POLL_EVERY: Duration = Duration::from_millis(500);
/// The shortest pause between two polls of the database. When changes come in a burst, the pause
/// makes the keeper read more of them in each poll, instead of polling more often.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
/// How long a controller that starts waits for an adopted charon to list its tunnels.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);
const BACKUP_CHECK: Duration = Duration::from_secs(3600);
const BACKUP_RETRY: Duration = Duration::from_secs(60);
const LEADER: &str = "leader";

struct Keeper {
    link: Link,
    roster: Rc<Roster>,
    /// Held while the roster (the table of branches in memory) is refreshed from the database, so
    /// that an older reading never replaces a newer one.
    following: Mutex<()>,
}

/// The jobs that this controller does for the whole fleet: being the leader, and sending alarms to
/// certain consumers. It has a job while its PostgreSQL session holds that job's lock. With SQLite
/// there is no session and no other controller, so this controller has every job.
#[derive(Default)]
struct Duties {
    session: Option<Session>,
    leads: bool,
    consumers: BTreeSet<ConsumerKey>,
    /// The consumers that this controller has failed to reach. It does not take such a consumer's
    /// lock again before the given time, so that another controller can try that consumer.
    abstains_until: BTreeMap<ConsumerKey, Instant>,
}

/// The error that makes the keeper reconnect after the recorder has switched from the database to
/// the copy in memory. The recorder has already reported the cause, so this error is not reported.
#[derive(Debug, thiserror::Error)]
#[error("this controller works alone")]
struct WorksAlone;

pub fn start(
    link: Link,
    roster: Rc<Roster>,
    mut catch_ups: mpsc::UnboundedReceiver<oneshot::Sender<Result<()>>>,
) {
    spawn_local(look_for_damage(link.clone()));
    spawn_local(back_up_daily(link.clone()));
    let keeper = Rc::new(Keeper { link, roster, following: Mutex::default() });
    spawn_local(keeper.clone().run());
    spawn_local(async move {
        while let Some(reply) = catch_ups.recv().await {
            let keeper = keeper.clone();
            spawn_local(async move { reply.send(keeper.catch_up().await) });
        }
    });
}

impl Keeper {
    async fn run(self: Rc<Self>) {
        let store = self.link.store.clone();
        let mut unreceipted = blocking(move || unreceipted(&store)).await.unwrap_or_default();
        // The first write replaces this controller's stored tunnels, and readers wait for it. If
        // that came before charon's list, a reload would show every branch without its tunnel.
        if self.roster.has_adopted_charon.get() {
            let _ = timeout(LISTING_TIMEOUT, self.roster.catch_up_with_charon()).await;
        }
        let mut last_warnings = Vec::new();
        loop {
            let Err(error) = self.serve(&mut unreceipted, &mut last_warnings).await;
            if !error.is::<WorksAlone>() {
                self.link.report(&error);
            }
            if self.link.store.config.database.is_some() {
                self.link.store.database.disconnect();
            }
            let _ = timeout(POLL_EVERY, self.link.to_keeper.wake.notified()).await;
        }
    }

    async fn serve(
        &self,
        unreceipted: &mut Vec<Delivery>,
        last_warnings: &mut Vec<String>,
    ) -> Result<Infallible> {
        let link = &self.link;
        let warnings = self.patiently(self.connect()).await?;
        for warning in warnings.iter().filter(|warning| !last_warnings.contains(warning)) {
            tracing::warn!("{warning}");
        }
        *last_warnings = warnings;
        let mut duties = self.patiently(self.join(unreceipted.clone())).await?;
        unreceipted.clear();
        let (reply, switched) = oneshot::channel();
        let _ = link.inbox.send(Message::UseDatabase(reply));
        switched.await??;

        let epoch = link.standing.borrow().epoch;
        let notified = duties.session.as_ref().map(Session::notified).unwrap_or_default();
        let mut head = None;
        loop {
            let store = link.store.clone();
            let seen = self.roster.position.get();
            let given_up = std::mem::take(&mut *locked(&link.to_keeper.given_up));
            let polling = blocking(move || Ok((duties.poll(&store, seen, given_up)?, duties)));
            let polled = timeout(link.patience(), polling).await;
            let ((position, running), renewed) = polled.unwrap_or_else(|_| Err(anyhow!(SLOW)))?;
            duties = renewed;
            if link.standing.borrow().epoch != epoch {
                bail!(WorksAlone);
            }
            self.publish(&duties, running);
            if head.replace(position) != Some(position) {
                self.follow().await?;
                // The database has changed, so another process may have queued lines for this
                // controller's alarm log. An empty message makes the recorder look for them.
                let _ = link.inbox.send(Message::Apply(None, None));
            }
            sleep(SHORTEST_PAUSE).await;
            tokio::select! {
                () = link.to_keeper.wake.notified() => {}
                () = notified.notified() => {}
                () = sleep(POLL_EVERY) => {}
            }
        }
    }

    /// Waits for the database operation `work`, however long it takes. If it takes more than a few
    /// seconds, the controller is told to serve branches without the database in the meantime.
    async fn patiently<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        if let Ok(outcome) = timeout(self.link.patience(), &mut work).await {
            return outcome;
        }
        if !self.link.standing.borrow().is_alone() {
            self.link.report(&anyhow!(SLOW));
        }
        work.await
    }

    async fn connect(&self) -> Result<Vec<String>> {
        let suspects_damage = &self.link.to_keeper.has_seen_damage;
        let verify = if suspects_damage.load(Ordering::Relaxed) {
            Verify::Everything
        } else {
            Verify::WhatIsUsed
        };
        let store = self.link.store.clone();
        let warnings = blocking(move || store.connect(verify)).await?;
        suspects_damage.store(false, Ordering::Relaxed);
        if verify == Verify::Everything {
            // The roster may have been read from the damaged file.
            self.roster.position.set(None);
        }
        // `connect` has restored from the cache any changes that the database had lost, so the
        // roster in memory can now be refreshed from the database without losing branches.
        self.read_roster(false).await?;
        Ok(warnings)
    }

    async fn join(&self, unreceipted: Vec<Delivery>) -> Result<Duties> {
        let store = self.link.store.clone();
        blocking(move || {
            let config = &store.config;
            store
                .database
                .write(|tx| members::join(tx, config).and_then(|()| fleet::prove_writable(tx)))?;
            store.replay()?;
            let events =
                unreceipted.into_iter().map(|delivery| (delivery.consumer, delivery.event));
            store.database.write(|tx| deliveries::correct(tx, events, Correct::Always))?;
            let session = config.database.as_ref().map(Session::open).transpose()?;
            if let Some(session) = &session {
                session.announce(members::presence_lock(&config.own.address.to_string()))?;
            }
            Ok(Duties { session, ..Duties::default() })
        })
        .await
    }

    fn publish(&self, duties: &Duties, mut running: Vec<String>) {
        let own = self.link.store.config.own.address.to_string();
        if !running.contains(&own) {
            running.push(own);
        }
        let mut consumers = duties.consumers.clone();
        consumers.retain(|consumer| !locked(&self.link.to_keeper.given_up).contains(consumer));
        self.link.standing.send_if_modified(|standing| {
            let is_same = (standing.leads, &standing.consumers, &standing.running)
                == (duties.leads, &consumers, &running);
            standing.leads = duties.leads;
            standing.consumers = consumers;
            standing.running = running;
            !is_same
        });
    }

    async fn follow(&self) -> Result<()> {
        self.read_roster(true).await?;
        let own = self.link.store.config.own.address.to_string();
        // An operator's `retire` may have removed this controller from the fleet's members just as
        // the controller started. The controller is running, so it joins again.
        if !self.roster.branches.borrow().common().members.contains_key(&own) {
            let store = self.link.store.clone();
            blocking(move || store.database.write(|tx| members::join(tx, &store.config))).await?;
        }
        self.link.changes.send_replace(());
        Ok(())
    }

    /// Refreshes the roster (the table of branches in memory) from the database. If `must_continue`
    /// is set, this fails when the database has lost changes that the roster already has.
    async fn read_roster(&self, must_continue: bool) -> Result<()> {
        let _following = self.following.lock().await;
        let store = self.link.store.clone();
        let seen = self.roster.position.get();
        let delta = blocking(move || {
            store.database.read(|tx| {
                store.check(tx, seen.filter(|_| must_continue))?;
                delta::since(tx, seen)
            })
        });
        let delta = delta.await?;
        let differences = agreement::warnings(&self.link.store.config, &delta.common);
        self.link
            .warnings
            .set("members", (!differences.is_empty()).then(|| differences.join("; ")));
        self.roster.apply(delta);
        Ok(())
    }

    async fn catch_up(&self) -> Result<()> {
        // The operator's command that asked for this refresh may have repaired the database. The
        // database then no longer knows the roster's revision and the read fails, so reconnect.
        if let Err(error) = self.read_roster(true).await {
            self.link.report(&error);
            self.connect().await?;
        }
        self.link.log_and_deliver().await;
        if let Some(warning) = self.link.warnings.first_on(|topic| topic == RESPONDER) {
            bail!("{warning}");
        }
        self.roster.in_force().await
    }
}

impl Duties {
    /// Releases the locks of the consumers in `given_up`, and tries to take the leader's lock and
    /// the other consumers' locks. Returns the database's current position (its revision), and the
    /// addresses of the controllers that are connected to it.
    fn poll(
        &mut self,
        store: &Store,
        seen: Option<Position>,
        given_up: Vec<ConsumerKey>,
    ) -> Result<(Position, Vec<String>)> {
        let session = self.session.as_ref();
        let try_lock = |name: &str| session.map_or(Ok(true), |session| session.try_lock(name));
        let now = Instant::now();
        if let Some(session) = session {
            session.keep_alive()?;
            for consumer in given_up.into_iter().filter(|consumer| self.consumers.remove(consumer))
            {
                session.unlock(&consumer.0)?;
                self.abstains_until.insert(consumer, now + 3 * POLL_EVERY);
            }
        }
        self.leads = self.leads || try_lock(LEADER)?;
        self.abstains_until.retain(|_, until| now < *until);
        for consumer in store.config.consumer_keys() {
            let is_wanted =
                !self.consumers.contains(&consumer) && !self.abstains_until.contains_key(&consumer);
            if is_wanted && try_lock(&consumer.0)? {
                self.consumers.insert(consumer);
            }
        }
        let polled = store.database.read(|tx| {
            store.check(tx, seen)?;
            Ok((fleet::head(tx)?, members::running(tx)?))
        })?;
        // The outbox file can gain entries even while the database is in use: from a command, or
        // from a write that a slow disk held up. Apply any such entries to the database now.
        store.replay().map(|_| polled)
    }
}

/// Returns the events that the previous controller process may have sent to consumers while it had
/// no database. That process may have been killed before it recorded them as sent, so all events in
/// the local queues of this controller's consumers count. The list is empty unless the database is
/// PostgreSQL and the outbox has entries.
fn unreceipted(store: &Store) -> Result<Vec<Delivery>> {
    if store.config.database.is_none() || store.outbox.after(0, 1)?.is_empty() {
        return Ok(Vec::new());
    }
    let mut queued = store.working_copy()?.read(deliveries::all)?;
    let own = store.config.consumer_keys();
    queued.retain(|delivery| own.contains(&delivery.consumer));
    Ok(queued)
}

/// Checks every page of the SQLite files for damage, once the database is in use. The check takes
/// seconds in a large fleet, so it runs in the background, where it delays no alarm.
async fn look_for_damage(link: Link) {
    let _ = link.standing.subscribe().wait_for(Standing::has_database).await;
    let store = link.store.clone();
    if let Err(error) = blocking(move || store.verify_files()).await {
        link.report(&error);
    }
    vsup_host::sys::release_free_memory();
}

async fn back_up_daily(link: Link) {
    let mut standing = link.standing.subscribe();
    while standing.wait_for(Standing::has_database).await.is_ok() {
        let store = link.store.clone();
        let written =
            blocking(move || backups::write_daily(&store.database, &store.config, clock::wall()));
        let failure = written.await.context("there is no backup of today").err();
        vsup_host::sys::release_free_memory();
        let pause = if failure.is_some() { BACKUP_RETRY } else { BACKUP_CHECK };
        link.warnings.set("backup", failure.map(|error| format!("{error:#}")));
        sleep(pause).await;
    }
}
