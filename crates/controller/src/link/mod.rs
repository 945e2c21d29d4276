//! A running controller's link to its database, made of three tasks.
//!
//! The *keeper* connects, holds this controller's locks, and reads the other controllers' changes.
//! The *recorder* applies what branches send to the database or, while the database is unavailable,
//! to a temporary copy in memory (the *working copy*). The *saver* writes the alarm log, and the
//! *outbox*, a file of what must be applied once the database is back. [`Link`] is the handle by
//! which any task or thread reaches the three.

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

use crate::config::ControllerConfig;
use crate::enrolment::BranchId;
use crate::policy::pulses::Pulses;
use crate::roster::Roster;
use crate::store::Store;
use crate::store::arrivals::{Arrival, Content};
use crate::store::members::Tunnel;
use crate::store::sql::{Damaged, Database, Tx};
use crate::store::tallies::Tallies;
use crate::work_metrics::WorkMetrics;

const DATABASE: &str = "database";
const SLOW: &str = "the database is slow to answer";
const LOG_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Link {
    pub store: Arc<Store>,
    pub warnings: Warnings,
    pub metrics: WorkMetrics,
    pub pulses: Arc<Mutex<Pulses>>,
    pub tallies: Tallies,
    pub standing: watch::Sender<Standing>,
    /// Signals that the database, or the copy in memory that stands in for it, may have new events
    /// to send to the alarm consumers.
    pub changes: watch::Sender<()>,
    inbox: mpsc::UnboundedSender<Message>,
    catch_ups: mpsc::UnboundedSender<oneshot::Sender<Result<()>>>,
    to_keeper: Arc<ToKeeper>,
}

#[derive(Default)]
struct ToKeeper {
    wake: Notify,
    /// The alarm consumers that this controller has failed to reach. The keeper releases their
    /// locks, so that another controller of the fleet can deliver to them.
    given_up: Mutex<Vec<ConsumerKey>>,
    has_seen_damage: AtomicBool,
}

/// This controller's present state: whether it uses the database or a copy in memory, and which
/// jobs it does for the whole fleet.
#[derive(Clone, Default)]
pub struct Standing {
    pub source: Source,
    /// Goes up by one each time `source` is switched, so that a task can notice a switch.
    pub epoch: u64,
    /// Whether this controller is the leader, which checks the fleet for branches that have stopped
    /// checking in.
    pub leads: bool,
    /// The alarm consumers (webhooks and the like) to which this controller sends the whole fleet's
    /// events.
    pub consumers: BTreeSet<ConsumerKey>,
    /// The addresses of the controllers that are known to be running, including this one. A tunnel
    /// in the database counts as open only if its controller is in this list.
    pub running: Vec<String>,
}

#[derive(Clone, Default)]
pub enum Source {
    /// The controller has just started, and does not yet know whether the database answers.
    #[default]
    Joining,
    Database(Database),
    /// The database is down or slow, so the controller serves branches from this temporary copy in
    /// memory.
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

    /// While a member works alone, a branch may have cleared its alarm through another member. The
    /// member is then sure only of the branches that have a tunnel to it.
    pub fn is_sure_of_all_alarms(&self, config: &ControllerConfig) -> bool {
        !self.is_alone() || config.database.is_none()
    }

    pub fn delivers_to(&self, consumer: &ConsumerKey) -> bool {
        self.is_alone() || self.consumers.contains(consumer)
    }
}

impl Link {
    pub fn start(store: Arc<Store>, roster: Rc<Roster>, warnings: Warnings) -> Result<Self> {
        let (inbox, messages) = mpsc::unbounded_channel();
        let (catch_ups, requests) = mpsc::unbounded_channel();
        let link = Self {
            store,
            warnings,
            metrics: WorkMetrics::new()?,
            pulses: Arc::default(),
            tallies: Tallies::default(),
            standing: watch::Sender::default(),
            changes: watch::Sender::default(),
            inbox,
            catch_ups,
            to_keeper: Arc::default(),
        };
        spawn_local(Recorder::new(link.clone(), roster.clone()).run(messages));
        keeper::start(link.clone(), roster, requests);
        Ok(link)
    }

    /// Waits until the controller has chosen between the database and a copy in memory, which it
    /// does just after it starts. Returns the controller's state at that point.
    pub async fn settled_standing(&self) -> Standing {
        let mut standing = self.standing.subscribe();
        let settled = standing.wait_for(|standing| standing.source().is_ok()).await;
        settled.map(|standing| standing.clone()).unwrap_or_default()
    }

    /// Runs a read-only query on the database, or on the copy in memory that stands in for it.
    pub async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Tx) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let standing = self.settled_standing().await;
        crate::blocking(move || standing.source()?.read(query)).await
    }

    /// Applies `content`, such as a branch's alarm, without delay, and returns the result. Use this
    /// when the branch is waiting for an acknowledgement.
    pub async fn record(&self, content: Content) -> Result<Recorded> {
        self.ask(Some(Arrival::now(content))).await
    }

    /// Queues `content` to be applied, and returns at once. Nobody waits for the result, so it is
    /// applied after a short delay, in one transaction with whatever else has come by then.
    pub fn note(&self, content: Content) {
        let _ = self.inbox.send(Message::Apply(Some(Arrival::now(content)), None));
    }

    /// Records the branch's newest tunnel at this controller, with charon's number for it. `None`
    /// means that the branch no longer has a tunnel here.
    pub fn note_tunnel(&self, branch: BranchId, tunnel: Option<(u32, Tunnel)>) {
        let _ = self.inbox.send(Message::Tunnel(branch, tunnel));
    }

    /// Applies everything that is queued, and waits until that is done. Any lines that other
    /// transactions have queued for the alarm log are also handed over to be written.
    pub async fn flush(&self) -> Result<Recorded> {
        self.ask(None).await
    }

    /// Starts sending the events that an operator's command has stored, and waits a few seconds for
    /// them to reach the alarm log. The events are already in the database, so it is not an error
    /// if the log cannot be written.
    pub async fn log_and_deliver(&self) {
        self.changes.send_replace(());
        if let Ok(recorded) = self.flush().await {
            let _ = recorded.ticket.on_disk(LOG_TIMEOUT).await;
        }
    }

    /// Wakes the keeper task, so that it polls the database now instead of at its next interval.
    pub fn nudge(&self) {
        self.to_keeper.wake.notify_one();
    }

    /// Reads the database's latest changes, and returns once they have taken effect on this
    /// controller: charon has the new keys, and the tunnels of revoked branches are gone.
    pub async fn catch_up(&self) -> Result<()> {
        let (reply, done) = oneshot::channel();
        let _ = self.catch_ups.send(reply);
        done.await.context("the controller is stopping")?
    }

    /// Reports that the database has failed. The controller then serves branches from a copy in
    /// memory until the database is back.
    pub fn report(&self, error: &anyhow::Error) {
        self.note_damage(error);
        let _ = self.inbox.send(Message::WorkAlone(format!("{error:#}")));
    }

    /// Stops sending to an alarm consumer that this controller cannot reach, and has its lock
    /// released for a moment, so that another controller of the fleet can take the consumer over.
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

    /// How long the controller waits for the database before it switches to a copy in memory.
    /// SQLite gets longer than PostgreSQL. If SQLite is slow then so is the local disk, and working
    /// without the database means writing the outbox file to that same disk.
    fn patience(&self) -> Duration {
        Duration::from_secs(if self.store.config.database.is_some() { 2 } else { 5 })
    }
}
