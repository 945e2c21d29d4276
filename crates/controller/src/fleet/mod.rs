//! A controller's part in a fleet: the controllers that share a database.

pub mod agreement;
pub mod jump;
mod session;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;

use super::Shared;
use super::report::Origin;
use super::store::postgres::Postgres;
use crate::config::ControllerConfig;

const DATABASE: &str = "database";
const ORDER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The controller has no database.
    Alone,
    /// The controller has just started, and does not yet know whether the database answers.
    Joining,
    /// The database is down or slow, so the controller works from its own store.
    Offline,
    Member {
        /// Whether this member raises and clears the alarms about the whole fleet's view of a
        /// branch.
        leads: bool,
        /// The consumers that this member delivers to, for the whole fleet.
        consumers: BTreeSet<ConsumerKey>,
    },
}

/// One controller's tunnels, by management IP.
type Tunnels = BTreeMap<IpAddr, Tunnel>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Tunnel {
    origin: Origin,
    since: WallTime,
}

pub struct Membership {
    pub role: watch::Sender<Role>,
    /// Count the requests for an exchange with the database: all, and those that have been served.
    wanted: watch::Sender<u64>,
    served: watch::Sender<u64>,
    own_tunnels: RefCell<Tunnels>,
    /// The other controllers' tunnels, by controller, each with the id that it has in the database.
    other_tunnels: RefCell<BTreeMap<String, (i64, Tunnels)>>,
}

pub(super) fn start(shared: &Rc<Shared>) {
    if let Some(store) = Postgres::new(&shared.config) {
        spawn_local(session::serve(shared.clone(), store.into()));
        spawn_local(jump::serve(shared.clone()));
    }
}

impl Role {
    pub fn leads(&self) -> bool {
        matches!(self, Self::Alone | Self::Member { leads: true, .. })
    }

    /// Whether this controller's copy of the members and the branches is known to be current.
    pub fn is_up_to_date(&self) -> bool {
        matches!(self, Self::Alone | Self::Member { .. })
    }

    pub fn delivers_to(&self, consumer: &ConsumerKey) -> bool {
        matches!(self, Self::Alone | Self::Offline) || self.has_lock_of(consumer)
    }

    pub fn has_lock_of(&self, consumer: &ConsumerKey) -> bool {
        matches!(self, Self::Member { consumers, .. } if consumers.contains(consumer))
    }
}

impl Membership {
    pub fn new(config: &ControllerConfig) -> Self {
        Self {
            role: watch::Sender::new(if config.database.is_some() {
                Role::Joining
            } else {
                Role::Alone
            }),
            wanted: watch::Sender::new(0),
            served: watch::Sender::new(0),
            own_tunnels: RefCell::default(),
            other_tunnels: RefCell::default(),
        }
    }

    pub fn wake(&self) {
        self.wanted.send_modify(|count| *count += 1);
    }

    /// Waits for an exchange that begins after this call. Says whether there was one, or no need.
    pub async fn exchange(&self, limit: Duration) -> bool {
        self.wake();
        let wanted = *self.wanted.borrow();
        let mut served = self.served.subscribe();
        let mut role = self.role.subscribe();
        tokio::select! {
            biased;
            _ = served.wait_for(|count| *count >= wanted) => true,
            role = role.wait_for(|role| matches!(role, Role::Alone | Role::Offline)) => role.is_ok_and(|role| *role == Role::Alone),
            () = tokio::time::sleep(limit) => false,
        }
    }

    /// The other controller that has the newest tunnel of this address. The newest counts, since a
    /// tunnel that a branch has left lingers until its controller notices.
    pub(super) fn tunnel_elsewhere(
        &self,
        address: IpAddr,
        has_one_here: bool,
    ) -> Option<(String, Origin)> {
        let others = self.other_tunnels.borrow();
        let all =
            others.iter().filter_map(|(name, (_, tunnels))| Some((name, tunnels.get(&address)?)));
        let (name, tunnel) = all.max_by_key(|(_, tunnel)| tunnel.since)?;
        let is_newer =
            self.own_tunnels.borrow().get(&address).is_some_and(|own| own.since < tunnel.since);
        (is_newer || !has_one_here).then(|| (name.clone(), tunnel.origin))
    }

    pub fn connected_elsewhere(&self) -> Vec<IpAddr> {
        self.other_tunnels
            .borrow()
            .values()
            .flat_map(|(_, tunnels)| tunnels.keys().copied())
            .collect()
    }
}

impl Shared {
    /// Returns once this controller and the database have each other's changes.
    pub(super) async fn in_step(&self) -> Result<()> {
        if !self.membership.exchange(ORDER_TIMEOUT).await {
            bail!(
                self.warnings
                    .first_on(|topic| topic == DATABASE)
                    .unwrap_or("the database does not answer".into())
            );
        }
        Ok(())
    }
}
