//! The helper process that checks and writes the kit and the initramfs. That takes up to minutes,
//! and must not weigh on the supervisor's memory.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vsup_host::process::helper::Job;
use vsup_host::store::atomic::{self, Durability};
use vsup_model::config::dirs::Dirs;
use vsup_model::config::{LoginKeys, Tunnel};
use vsup_rescue::ipsec::charon;

use crate::boot;
use crate::boot::image::{Busy, Image};
use crate::boot::payload::{self, Payload};
use crate::kit::{self, Checked};
use crate::stamp::Stamp;

#[derive(Clone, Serialize, Deserialize)]
pub struct UpkeepJob {
    pub config: PathBuf,
    pub dirs: Dirs,
    pub tunnel: Tunnel,
    pub login: LoginKeys,
    pub task: Task,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    CheckKit,
    KeepDraft,
    RemoveKit,
    CheckInitramfs,
    BuildInitramfs,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// The kit has a draft to prove, or the initramfs must be built.
    Differs,
    Failed(String),
    /// The task could not start, for a reason that passes.
    PutOff(String),
}

impl Job for UpkeepJob {
    const NAME: &str = "vsup-upkeep";
    const VARIABLE: &str = "VSUP_UPKEEP";
    type Report = Outcome;

    async fn run(self) -> Result<()> {
        // This work gives way to the services, for the processor and for memory.
        let _ = rustix::process::nice(10);
        let _ = std::fs::write("/proc/self/oom_score_adj", "0");
        Self::report(self.perform().unwrap_or_else(|error| match error.downcast_ref() {
            Some(Busy) => Outcome::PutOff(error.to_string()),
            None => Outcome::Failed(format!("{error:#}")),
        }));
        Ok(())
    }
}

impl UpkeepJob {
    fn perform(&self) -> Result<Outcome> {
        let _turn = take_turn(&self.dirs)?;
        let is_right = match self.task {
            Task::CheckKit => {
                kit::check(&self.dirs, &charon::find(&self.tunnel)?)? == Checked::Current
            }
            Task::KeepDraft => kit::keep_draft(&self.dirs).map(|()| true)?,
            Task::RemoveKit => kit::remove(&self.dirs).map(|()| true)?,
            Task::CheckInitramfs => self.is_initramfs_current()?,
            Task::BuildInitramfs => {
                let image = Image::of_running_kernel()?;
                image.build()?;
                ensure!(
                    self.is_initramfs_current()?,
                    "{} was not built with vsup's hook; is /boot writable? Else run `vsup boot enable` again",
                    image.path.display()
                );
                true
            }
        };
        Ok(if is_right { Outcome::Done } else { Outcome::Differs })
    }

    /// Brings the payload up to date, and looks for it in the running kernel's initramfs.
    fn is_initramfs_current(&self) -> Result<bool> {
        ensure!(boot::is_enabled(&self.config), "`vsup boot disable` has been run");
        let base = payload::base_snapshot(&self.dirs, &self.config, self.login)?;
        let payload = Payload::gather(&self.dirs, &base, &self.tunnel)?;
        payload.store(&self.dirs.state)?;
        let image = Image::of_running_kernel()?;
        let version = payload.version()?;
        let stamp = Stamp::of([image.path.clone(), payload::dir(&self.dirs.state)]);
        if !stamp.is_noted(&self.dirs, "initramfs") {
            // An image that cannot be listed is damaged, or another tool's.
            if !image.has(&version).unwrap_or(false) {
                return Ok(false);
            }
            stamp.note(&self.dirs, "initramfs");
        }
        Ok(true)
    }
}

/// Waits until no other process works on the kit or the initramfs, such as a helper of an earlier vsup.
pub fn take_turn(dirs: &Dirs) -> Result<std::fs::File> {
    atomic::make_dir(&dirs.run, 0o755, Durability::ThisBoot)?;
    let path = dirs.run.join("upkeep.lock");
    let lock = atomic::create(&path).or_else(|_| std::fs::File::open(&path))?;
    lock.lock()?;
    Ok(lock)
}
