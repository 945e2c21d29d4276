//! Brings one WAN up and keeps it up, changing no more than it must.

mod commands;
mod leases;
mod pppoe;
mod program;
mod raise;
mod silence;
mod worker;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

pub use commands::RunningUp;
pub use pppoe::{find_pppd, has_pppoe_session, only_session_link};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};
use vsup_model::route::{Refusal, Step, StepError, Way};
use vsup_model::text::fingerprint;
use vsup_model::wan::Wan;
use worker::Worker;

use super::Network;
use super::undo_log::Change;
use super::uplink::Uplink;

/// How long an attempt waits for a new WAN before the next route is tried. A slower WAN reports
/// when it is ready.
const FIRST_WAIT: Duration = Duration::from_secs(3);

/// Whether vsup sets up a WAN because a snapshot names it, or as a guess.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// A snapshot names this WAN.
    Named,
    /// No snapshot names this WAN, so its link may be on any network. vsup checks that the address
    /// is not in use there before assigning it.
    Guessed,
}

/// The progress of a WAN's setup: the uplinks (usable addresses with their routes) found so far,
/// and the problem, if any, that keeps the WAN from matching its settings.
#[derive(Clone, Default, PartialEq)]
struct State {
    uplinks: Vec<Uplink>,
    problem: Option<StepError>,
}

pub struct LinkSetup {
    pub wan: Wan,
    started: Instant,
    state: watch::Sender<State>,
    claim: Claim,
    /// Whether no controller has answered through the address and routes that another program gave
    /// this WAN. If so, vsup applies its own settings for the WAN too.
    is_doubted: Cell<bool>,
    /// Since when vsup has called over this WAN with no answer.
    silent_since: Cell<Option<Instant>>,
    /// The link that has the WAN's address, or its PPPoE session.
    link: RefCell<String>,
    wake: Notify,
    task: Cell<Option<JoinHandle<()>>>,
}

impl LinkSetup {
    pub fn start(network: Rc<Network>, wan: Wan, claim: Claim, on_ready: Rc<dyn Fn()>) -> Rc<Self> {
        let problem = Some(problem(format!("{wan} is coming up"), wan.is_dialled()));
        let setup = Rc::new(Self {
            link: wan.to_string().into(),
            wan,
            started: Instant::now(),
            state: watch::channel(State { uplinks: Vec::new(), problem }).0,
            claim,
            is_doubted: Cell::new(false),
            silent_since: Cell::new(None),
            wake: Notify::new(),
            task: Cell::new(None),
        });
        let worker = Worker::new(network, setup.clone());
        setup.task.set(Some(tokio::task::spawn_local(worker.run(on_ready))));
        setup
    }

    pub async fn uplinks(&self, deadline: Instant) -> Result<Vec<Uplink>, StepError> {
        let mut states = self.state.subscribe();
        // A WAN with NAT64 may never get the IPv4 lease that it lacks.
        let complete = states.wait_for(|State { uplinks, problem }| {
            problem.is_none() || uplinks.iter().any(|uplink| uplink.nat64.is_some())
        });
        let _ = timeout_at(deadline.min(self.started + FIRST_WAIT), complete).await;
        match self.state.borrow().clone() {
            State { uplinks, problem: Some(problem) } if uplinks.is_empty() => Err(problem),
            State { uplinks, .. } => Ok(uplinks),
        }
    }

    pub fn problem(&self) -> Option<StepError> {
        self.state.borrow().problem.clone()
    }

    pub fn borrows(&self, address: IpAddr) -> bool {
        self.state
            .borrow()
            .uplinks
            .iter()
            .any(|uplink| uplink.source() == address && uplink.way == Way::Beside)
    }

    /// Returns a future that completes when the WAN's uplinks or problem next change.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut states = self.state.subscribe();
        async move { _ = states.changed().await }
    }

    pub fn report_timeout(&self) {
        self.is_doubted.set(true);
        self.note_silence();
        self.wake.notify_one();
    }

    pub fn report_answer(&self) {
        self.silent_since.set(None);
    }

    fn note_silence(&self) {
        self.silent_since.set(self.silent_since.get().or(Some(Instant::now())));
    }

    pub async fn stop(&self) {
        if let Some(task) = self.task.take() {
            task.abort();
            let _ = task.await;
        }
    }

    /// Whether `change` is this WAN's session or command, or depends on one.
    pub fn has_dialled(&self, change: &Change) -> bool {
        match change {
            Change::Pppd { wan, .. } | Change::Up(RunningUp { wan, .. }) => *wan == self.id(),
            Change::DhcpClient { link, .. } | Change::Address { link, .. } => {
                self.wan.commands.is_some() && *link == *self.link.borrow()
            }
            _ => false,
        }
    }

    /// Tells this WAN's settings from others, also for the next vsup.
    fn id(&self) -> u32 {
        fingerprint(serde_json::to_vec(&self.wan).unwrap_or_default()) as u32
    }
}

fn problem(cause: impl std::fmt::Display, is_dialling: bool) -> StepError {
    StepError { refusal: is_dialling.then_some(Refusal::Dialling), ..Step::Wan.failed(cause) }
}
