//! A running controller's link to its database.
//!
//! The *keeper* connects, holds this controller's locks, and follows the other controllers' changes.
//! The *recorder* applies what branches send: to the database, or while that is away to a working
//! copy in memory. The *saver* writes the outbox and the alarm log. [`Link`] is the handle by which
//! any task or thread reaches the three.

mod keeper;
mod recorder;
mod saver;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
pub use recorder::Recorded;
use recorder::{Message, Recorder};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::spawn_local;
use vsup_host::logging::warnings::Warnings;
use vsup_host::store::locked;
use vsup_policy::alarm_queue::ConsumerKey;

use crate::enrolment::BranchId;
use crate::roster::Roster;
use crate::store::Store;
use crate::store::arrivals::{Arrival, Content};
use crate::store::members::Tunnel;
use crate::store::sql::{Damaged, Database};

const DATABASE: &str = "database";
const SLOW: &str = "the database is slow to answer";
const LOG_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Link {
    pub store: Arc<Store>,
    pub warnings: Warnings,
    pub standing: watch::Sender<Standing>,
    /// Ticks when the source may have new events for consumers.
    pub changes: watch::Sender<()>,
    inbox: mpsc::UnboundedSender<Message>,
    catch_ups: mpsc::UnboundedSender<oneshot::Sender<Result<()>>>,
    to_keeper: Arc<ToKeeper>,
}

#[derive(Default)]
struct ToKeeper {
    wake: Notify,
    /// The consumers whose locks are to be left to the other members.
    given_up: Mutex<Vec<ConsumerKey>>,
    has_seen_damage: AtomicBool,
}

/// Where this controller gets its data now, and which of the fleet's duties it has.
#[derive(Clone, Default)]
pub struct Standing {
    pub source: Source,
    /// Counts the changes of `source`.
    pub epoch: u64,
    /// Whether this controller reviews the fleet for silent branches.
    pub leads: bool,
    /// The consumers that this controller delivers to for the whole fleet.
    pub consumers: BTreeSet<ConsumerKey>,
    /// The addresses of the controllers whose tunnels count, this one's included.
    pub running: Vec<String>,
}

#[derive(Clone, Default)]
pub enum Source {
    /// The controller has just started, and does not yet know whether the database answers.
    #[default]
    Joining,
    Database(Database),
    /// The database is down or slow, so the controller works alone on this copy.
    WorkingCopy(Database),
}

impl Standing {
    pub fn source(&self) -> Result<&Database> {
        match &self.source {
            Source::Database(source) | Source::WorkingCopy(source) => Ok(source),
            Source::Joining => anyhow::bail!("the controller is still starting"),
        }
    }

    pub fn has_database(&self) -> bool {
        matches!(self.source, Source::Database(_))
    }

    pub fn is_alone(&self) -> bool {
        matches!(self.source, Source::WorkingCopy(_))
    }

    pub fn delivers_to(&self, consumer: &ConsumerKey) -> bool {
        self.is_alone() || self.consumers.contains(consumer)
    }
}

impl Link {
    pub fn start(store: Arc<Store>, roster: Rc<Roster>, warnings: Warnings) -> Self {
        let (inbox, messages) = mpsc::unbounded_channel();
        let (catch_ups, requests) = mpsc::unbounded_channel();
        let link = Self {
            store,
            warnings,
            standing: watch::Sender::default(),
            changes: watch::Sender::default(),
            inbox,
            catch_ups,
            to_keeper: Arc::default(),
        };
        spawn_local(Recorder::new(link.clone(), roster.clone()).run(messages));
        keeper::start(link.clone(), roster, requests);
        link
    }

    /// The standing, once the controller knows whether it has its database.
    pub async fn settled_standing(&self) -> Standing {
        let mut standing = self.standing.subscribe();
        let settled = standing.wait_for(|standing| standing.source().is_ok()).await;
        settled.map(|standing| standing.clone()).unwrap_or_default()
    }

    /// Applies something that a branch waits to have acknowledged.
    pub async fn record(&self, content: Content) -> Result<Recorded> {
        self.ask(Some(Arrival::now(content))).await
    }

    /// Applies something that nobody waits for, together with whatever comes soon after.
    pub fn note(&self, content: Content) {
        let _ = self.inbox.send(Message::Apply(Some(Arrival::now(content)), None));
    }

    /// Records the branch's newest tunnel at this controller, with charon's number for it.
    pub fn note_tunnel(&self, branch: BranchId, tunnel: Option<(u32, Tunnel)>) {
        let _ = self.inbox.send(Message::Tunnel(branch, tunnel));
    }

    /// Applies all that was noted so far, and has the events of any other transaction logged.
    pub async fn flush(&self) -> Result<Recorded> {
        self.ask(None).await
    }

    /// Has the events of an operation's transaction sent, and waits a while for their log lines. The
    /// events are stored already, so a log that takes no writes is no failure.
    pub async fn log_and_deliver(&self) {
        self.changes.send_replace(());
        if let Ok(recorded) = self.flush().await {
            let _ = recorded.ticket.on_disk(LOG_TIMEOUT).await;
        }
    }

    /// Has the keeper look at the database at once.
    pub fn nudge(&self) {
        self.to_keeper.wake.notify_one();
    }

    /// Returns once the database's latest changes are in force on this controller.
    pub async fn catch_up(&self) -> Result<()> {
        let (reply, done) = oneshot::channel();
        let _ = self.catch_ups.send(reply);
        done.await.context("the controller is stopping")?
    }

    /// Says that the database has failed, so that the controller works alone until it is back.
    pub fn report(&self, error: &anyhow::Error) {
        self.note_damage(error);
        let _ = self.inbox.send(Message::WorkAlone(format!("{error:#}")));
    }

    /// Leaves a consumer that this controller cannot reach to the other members, for a moment.
    pub fn give_up(&self, consumer: &ConsumerKey) {
        locked(&self.to_keeper.given_up).push(consumer.clone());
        self.standing.send_modify(|standing| _ = standing.consumers.remove(consumer));
        self.nudge();
    }

    async fn ask(&self, arrival: Option<Arrival>) -> Result<Recorded> {
        let (reply, recorded) = oneshot::channel();
        let _ = self.inbox.send(Message::Apply(arrival, Some(reply)));
        recorded.await.ok().context("the controller can use neither its database nor its cache")
    }

    fn note_damage(&self, error: &anyhow::Error) {
        self.to_keeper.has_seen_damage.fetch_or(error.is::<Damaged>(), Ordering::Relaxed);
    }

    /// How long the database may take before the controller works alone. A local disk gets longer,
    /// since the outbox is on that disk too.
    fn patience(&self) -> Duration {
        Duration::from_secs(if self.store.config.database.is_some() { 2 } else { 5 })
    }
}
