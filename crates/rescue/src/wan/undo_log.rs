//! Records each network change before vsup makes it, so that vsup can undo exactly its own changes,
//! even after a crash.

use std::cell::RefCell;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::Instant;
use vsup_host::process::{Child, Identity};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::sys::clock;

use super::netlink::{Address, Link};
use super::setup::{RunningUp, has_pppoe_session};
use super::{Network, Tables};

const FORMAT: Format = Format { kind: "network", version: 1 };
/// The time that a link needs, after vsup brings it up, to get its carrier and its automatic
/// addresses.
const SETTLING: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Raised { link: String },
    RaisedOnAGuess { link: String },
    Vlan { link: String },
    Address { link: String, address: IpAddr },
    DhcpClient { link: String, process: Identity },
    Pppd { wan: u32, process: Identity },
    Up(RunningUp),
    Veth { link: String },
    Process(Identity),
    Tables,
    ManagementIp(IpAddr),
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    changes: Vec<Change>,
}

pub struct UndoLog {
    file: Sealed,
    stored: RefCell<Stored>,
    /// The changes that an earlier vsup recorded and did not undo.
    inherited: Vec<Change>,
    raised_at: RefCell<Vec<(String, Instant)>>,
    pub recorded: Notify,
}

impl UndoLog {
    pub fn open(run_dir: &Path) -> Self {
        let file = Sealed::for_this_boot(FORMAT, &run_dir.join("network"));
        let boot_id = clock::boot_id();
        let stored = file.read::<Stored>().inspect_err(|error| tracing::warn!("{error:#}"));
        let stored = stored.ok().flatten().filter(|stored| stored.boot_id == boot_id);
        let stored = stored.unwrap_or(Stored { boot_id, changes: Vec::new() });
        Self {
            file,
            inherited: stored.changes.clone(),
            stored: stored.into(),
            raised_at: RefCell::default(),
            recorded: Notify::new(),
        }
    }

    pub fn record(&self, change: Change) {
        if let Change::Raised { link } | Change::RaisedOnAGuess { link } | Change::Vlan { link } =
            &change
        {
            let mut raised = self.raised_at.borrow_mut();
            raised.retain(|(other, _)| other != link);
            raised.push((link.clone(), Instant::now()));
        }
        if !self.holds(&change) {
            self.stored.borrow_mut().changes.push(change);
            self.save();
            self.recorded.notify_one();
        }
    }

    pub fn holds(&self, change: &Change) -> bool {
        self.stored.borrow().changes.contains(change)
    }

    pub fn changes(&self) -> Vec<Change> {
        self.stored.borrow().changes.clone()
    }

    pub fn inherited(&self) -> Vec<Change> {
        self.inherited.iter().filter(|change| self.holds(change)).cloned().collect()
    }

    pub fn has_just_raised(&self, link: &str) -> bool {
        self.raised_at.borrow().iter().any(|(name, at)| name == link && at.elapsed() < SETTLING)
    }

    pub fn forget(&self, change: &Change) {
        self.stored.borrow_mut().changes.retain(|other| other != change);
        self.save();
    }

    /// Writes the undo log to its file. A failure is only logged, because it must not block a
    /// rescue, and this process still has the changes in memory.
    fn save(&self) {
        let stored = self.stored.borrow();
        let saved =
            if stored.changes.is_empty() { self.file.remove() } else { self.file.write(&*stored) };
        if let Err(error) = saved {
            tracing::warn!("{error:#}");
        }
    }
}

impl Network {
    /// Undoes the chosen changes, the latest first. A change that cannot be undone stays recorded.
    pub(super) async fn undo(&self, chosen: impl Fn(&Change) -> bool) {
        for change in self.undo_log.changes().into_iter().rev().filter(chosen) {
            // Retry once: a veth may vanish with its namespace during the first try, and the second
            // try then finds nothing to undo.
            let reverted = match self.revert(&change).await {
                Err(_) => self.revert(&change).await,
                done => done,
            };
            match reverted {
                Ok(()) => self.undo_log.forget(&change),
                Err(error) => tracing::warn!("cannot undo a change to the network: {error:#}"),
            }
        }
    }

    async fn revert(&self, change: &Change) -> Result<()> {
        let netlink = &self.netlink;
        let links = self.netlink.links().await?;
        let Tables { wan, charon, reject, veth } = self.tables;
        let named = |name: &str| links.iter().find(|link| link.name == name);
        match change {
            Change::Tables => netlink.flush(&[wan, charon, reject]).await?,
            Change::DhcpClient { process, .. } | Change::Process(process) => {
                if let Some(mut client) = Child::adopt(&self.reaper, process) {
                    client.end(Signal::SIGKILL, Duration::from_secs(1)).await;
                }
            }
            Change::Pppd { process, .. } => {
                // pppd tells the provider that the session is over, which frees it for the box.
                if let Some(mut pppd) = Child::adopt(&self.reaper, process) {
                    pppd.end(Signal::SIGTERM, Duration::from_secs(4)).await;
                }
            }
            Change::Up(up) => Box::pin(self.undo_up(up)).await,
            Change::ManagementIp(address) => {
                for link in ["lo", veth].into_iter().filter_map(named) {
                    netlink.delete_host_address(link, *address).await?;
                }
            }
            Change::Veth { link } => {
                if let Some(link) = named(link) {
                    netlink.delete_link(link).await?;
                }
            }
            Change::Address { link, address } => {
                if let Some(link) = named(link) {
                    netlink.delete_host_address(link, *address).await?;
                }
            }
            Change::Raised { link } | Change::RaisedOnAGuess { link } | Change::Vlan { link } => {
                match named(link) {
                    Some(link) if self.is_in_use(link, &links, change).await? => {}
                    Some(link) if matches!(change, Change::Vlan { .. }) => {
                        netlink.delete_link(link).await?
                    }
                    Some(link) => netlink.set_up(link, false).await?,
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// Whether something else uses a link that vsup brought up. A recovered service may rely on the
    /// link, and taking it down would then cut the branch off.
    async fn is_in_use(&self, link: &Link, links: &[Link], change: &Change) -> Result<bool> {
        let mut addresses = self.netlink.addresses().await?;
        if matches!(change, Change::RaisedOnAGuess { .. }) {
            addresses.retain(Address::is_deliberate);
        }
        let carries_others = links
            .iter()
            .any(|other| other.up && other.parent == Some(link.index) && other.index != link.index);
        Ok(link.master.is_some()
            || carries_others
            || has_pppoe_session(&link.name)
            || addresses.iter().any(|address| address.link == link.index && address.usable))
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Stored);
}
