//! The enrolled branches and their tunnels, kept in memory so that the tasks on the controller's
//! event loop never wait for the database.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Notify, oneshot, watch};
use vsup_host::sys;
use vsup_model::time::Moment;
use vsup_rescue::login::grant::SigningKey;

use crate::enrolment::BranchId;
use crate::policy::branch_table::BranchTable;
use crate::store::delta::Delta;
use crate::store::fleet::Position;

const CHARON_TIMEOUT: Duration = Duration::from_secs(60);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Roster {
    pub branches: RefCell<BranchTable>,
    /// `enrolled` counts the changes made to the enrolment in `branches`. `loaded` is the count up
    /// to which charon has been given those changes.
    pub enrolled: watch::Sender<u64>,
    pub loaded: watch::Sender<u64>,
    /// Notifies its subscribers whenever a branch connects.
    pub connects: watch::Sender<()>,
    /// When this controller last got a request from each branch. Other controllers ask for this
    /// time before they report a branch as silent.
    pub last_requests: RefCell<HashMap<BranchId, Moment>>,
    /// The id of the summons that waits for each summoned branch.
    pub summonses: RefCell<HashMap<BranchId, u64>>,
    /// The key with which the members prove themselves to each other.
    pub channel_key: RefCell<Option<SigningKey>>,
    /// The database and the revision that `branches` was last updated from.
    pub position: Cell<Option<Position>>,
    /// The latest revision of the database that changed anything in `branches`.
    pub changed_in: Cell<i64>,
    /// Those who wait in [`Self::catch_up_with_charon`], and the signal that one has been added.
    pub catching_up: RefCell<Vec<oneshot::Sender<()>>>,
    pub has_catch_up: Notify,
    /// Whether charon is from an earlier controller process, and so may have tunnels from the start.
    pub has_adopted_charon: Cell<bool>,
}

impl Roster {
    pub fn apply(&self, delta: Delta) {
        let mut table = self.branches.borrow_mut();
        self.position.set(Some(delta.position));
        self.summonses.replace(delta.summonses);
        self.channel_key.replace(delta.channel_key);
        let has_branches = !delta.live.is_empty() || !delta.revoked.is_empty();
        if !delta.is_whole && !has_branches && delta.common == *table.common() {
            return;
        }
        self.changed_in.set(delta.position.revision);
        let mut removed = HashSet::from_iter(delta.revoked);
        if delta.is_whole {
            removed.extend(table.ids());
        }
        let is_large = delta.live.len() > 1000;
        table.note_old_keys(delta.old_keys);
        table.update(delta.live, removed, delta.common);
        self.enrolled.send_modify(|count| *count += 1);
        if is_large {
            sys::release_free_memory();
        }
    }

    /// The branch that has this management IP, if it has a tunnel to this controller.
    pub fn connected_at(&self, address: IpAddr) -> Option<BranchId> {
        let branches = self.branches.borrow();
        let branch = branches.with_address(address)?;
        branches.is_connected(&branch).then_some(branch.id)
    }

    /// Returns once `branches` has every tunnel that charon had when this was called. Packets can
    /// come through a new tunnel before the controller has read charon's report of it.
    pub async fn catch_up_with_charon(&self) -> Result<()> {
        let (sender, caught_up) = oneshot::channel();
        self.catching_up.borrow_mut().retain(|waiting| !waiting.is_closed());
        self.catching_up.borrow_mut().push(sender);
        self.has_catch_up.notify_one();
        let caught_up = tokio::time::timeout(CATCH_UP_TIMEOUT, caught_up).await;
        caught_up.ok().and_then(Result::ok).context("charon does not answer")
    }

    /// Returns once charon has the new keys, and each revoked branch's tunnel is gone.
    pub async fn in_force(&self) -> Result<()> {
        let wanted = *self.enrolled.borrow();
        let mut loaded = self.loaded.subscribe();
        let caught_up =
            tokio::time::timeout(CHARON_TIMEOUT, loaded.wait_for(|count| *count >= wanted));
        caught_up.await.ok().context("charon is not running; see charon.log")??;
        Ok(())
    }
}
