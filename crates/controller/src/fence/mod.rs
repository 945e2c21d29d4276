//! The fence: an nftables table on the controller that filters traffic from branches. A branch may
//! answer connections, but may itself connect only to the alarm intake and to what
//! `management.allow` lists.
//!
//! The table belongs to the controller whose charon has the host's IKE ports. Like charon, the
//! table outlives a crash or a reload of that controller.

mod changes;
mod rules;

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use changes::TableChanges;
use ipnet::IpNet;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;
use vsup_host::process::{Launch, Reaper, find_program};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::sys;
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;

use crate::config::ControllerConfig;
use crate::responder::Gateway;

const FORMAT: Format = Format { kind: "fence", version: 1 };
const TOPIC: &str = "fence";
const NFT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Fence {
    gateway: Rc<Gateway>,
    /// Holds the task that keeps the table loaded, while the fence is up.
    keeper: JoinSet<()>,
}

#[derive(Default, Serialize, Deserialize)]
struct FenceRecord {
    /// The networks that cover every address which a branch may have had since the firewall table
    /// was first loaded. An earlier pool stays listed, since its tunnels outlive a config reload.
    branches: Vec<IpNet>,
}

/// For `vsup check`: tests whether the firewall table for this config could be loaded, without
/// loading it. If not, returns the warning that the controller would give.
pub fn check(config: &ControllerConfig) -> Option<String> {
    let tried = sys::run_daemon(async {
        // `nft --check` needs root, so for any other user check only that `nft` is installed.
        if !nix::unistd::geteuid().is_root() {
            return find_nft().map(drop);
        }
        nft(&Reaper::start()?, &["--check"], &rules::replace_table(config, &[config.pool])).await
    });
    tried.err().map(|error| warning(&error))
}

impl Fence {
    pub fn new(gateway: &Rc<Gateway>) -> Self {
        Self { gateway: gateway.clone(), keeper: JoinSet::new() }
    }

    /// Loads the fence's nftables table, and returns after the first try. A failed load is a
    /// warning and is retried in the background, since a rescue must not wait for the fence.
    pub async fn raise(&mut self) {
        if !self.keeper.is_empty() {
            return;
        }
        let (tried, mut first_try) = watch::channel(());
        self.keeper.spawn_local(keep(self.gateway.clone(), tried));
        let _ = first_try.changed().await;
    }

    /// Whether this controller has set up the firewall table, in this process or in one that ran
    /// before a crash or a reload.
    pub fn is_ours(&self) -> bool {
        !self.keeper.is_empty()
            || matches!(record_file(&self.gateway).read::<FenceRecord>(), Ok(Some(_)))
    }

    /// Removes the fence's nftables table. Call this only when no tunnel is left.
    pub async fn lower(&mut self) {
        self.keeper.shutdown().await;
        self.gateway.warnings.set(TOPIC, None);
        let removed = nft(&self.gateway.reaper, &[], &rules::remove_table()).await;
        if let Err(error) = removed.and(record_file(&self.gateway).remove()) {
            tracing::warn!("cannot remove the fence: {error:#}");
        }
    }
}

async fn keep(gateway: Rc<Gateway>, tried: watch::Sender<()>) {
    let stored = record_file(&gateway).read().ok().flatten();
    let mut record = stored.unwrap_or_default();
    loop {
        let Err(error) = keep_loaded(&gateway, &mut record, &tried).await;
        gateway.warnings.set(TOPIC, Some(warning(&error)));
        tried.send_replace(());
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// Loads the nftables table, and reloads it whenever another program changes it or a branch gets an
/// address that the table does not cover.
async fn keep_loaded(
    gateway: &Gateway,
    record: &mut FenceRecord,
    tried: &watch::Sender<()>,
) -> Result<Infallible> {
    let mut enrolled = gateway.roster.enrolled.subscribe();
    record.add_new_addresses(gateway);
    let mut changes = TableChanges::subscribe().context("cannot watch nftables")?;
    loop {
        nft(&gateway.reaper, &[], &rules::replace_table(&gateway.config, &record.branches)).await?;
        gateway.warnings.set(TOPIC, None);
        tried.send_replace(());
        // Our own load counts as one change. Any further change may have come after the load, so
        // load the table again.
        if changes.take_count()? > 1 {
            continue;
        }
        loop {
            tokio::select! {
                changed = changes.next() => {
                    changed?;
                    tracing::warn!("the table {} was changed or removed; loading it again", rules::TABLE);
                    break;
                }
                _ = enrolled.changed() => if record.add_new_addresses(gateway) {
                    break;
                },
            }
        }
    }
}

impl FenceRecord {
    /// Adds the management and join pools, and any branch address outside it, to the networks that the
    /// firewall filters. Returns whether anything was new. A branch can be outside the pool if the
    /// pool was too full to move it in, or if a command has read a newer config than the controller
    /// has.
    fn add_new_addresses(&mut self, gateway: &Gateway) -> bool {
        let pool = gateway.config.pool;
        let table = gateway.roster.branches.borrow();
        let outside_pool =
            table.addresses().filter(|address| !pool.contains(address)).map(IpNet::from);
        let all = self
            .branches
            .iter()
            .copied()
            .chain([pool, gateway.config.join_pool()])
            .chain(outside_pool)
            .collect();
        let merged = IpNet::aggregate(&all);
        if merged == self.branches {
            return false;
        }
        self.branches = merged;
        if let Err(error) = record_file(gateway).write(self) {
            tracing::warn!("{error:#}");
        }
        true
    }
}

fn record_file(gateway: &Gateway) -> Sealed {
    Sealed::for_this_boot(FORMAT, &gateway.config.dirs.run.join("fence"))
}

fn warning(error: &anyhow::Error) -> String {
    format!(
        "management.allow is not enforced, so a branch may open any connection \
         through its tunnel: {error:#}"
    )
}

fn find_nft() -> Result<String> {
    let program = find_program("nft").context("nft is not installed; install nftables")?;
    Ok(program.to_string_lossy().into_owned())
}

/// Runs `nft` on `script`. The kernel applies the whole script atomically, or none of it.
async fn nft(reaper: &Reaper, options: &[&str], script: &str) -> Result<()> {
    let command = Command::new(find_nft()?, &[options, &["--file", "-"]].concat());
    let input = File::from(memfd_create("fence", MFdFlags::MFD_CLOEXEC)?);
    input.write_all_at(script.as_bytes(), 0)?;
    let mut launch = Launch::helper();
    launch.input = Some(Arc::new(input));
    let ran = launch.output_of(reaper, &command, NFT_TIMEOUT, 64 << 10).await;
    let (exit, output) = ran.context("nft failed")?;
    if exit == Exit::Code(0) {
        return Ok(());
    }
    match output.lines().next() {
        Some(first_error) => bail!("nft failed: {first_error}"),
        None => bail!("nft failed: {exit}"),
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, FenceRecord);
}
