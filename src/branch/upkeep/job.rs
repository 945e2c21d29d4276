//! The helper process that checks and writes the kit and the initramfs. That takes up to minutes,
//! and must not weigh on the supervisor's memory.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vsup_host::process::helper::Job;
use vsup_host::store::atomic::{self, Durability};
use vsup_host::store::mounts;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::{LoginKeys, Tunnel};
use vsup_rescue::ipsec::program::Program;

use crate::boot;
use crate::boot::image::{Busy, Image, WITH_PAYLOAD};
use crate::boot::payload::{self, Payload};
use crate::kit::{self, Checked};
use crate::stamp::Stamp;

const STAMP: &str = "initramfs";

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
        if let Some(point) = mounts::missing_for(&self.dirs.state) {
            return Ok(Outcome::PutOff(format!("{} is not mounted", point.display())));
        }
        let _turn = take_turn(&self.dirs)?;
        let is_right = match self.task {
            Task::CheckKit => {
                kit::check(&self.dirs, &Program::find(&self.tunnel)?.path)? == Checked::Current
            }
            Task::KeepDraft => kit::keep_draft(&self.dirs).map(|()| true)?,
            Task::RemoveKit => kit::remove(&self.dirs).map(|()| true)?,
            Task::CheckInitramfs => {
                let payload = self.store_payload()?;
                let stamp = self.stamp();
                let is_current =
                    stamp.is_noted(&self.dirs, STAMP) || outdated_images(&payload)?.is_empty();
                if is_current {
                    stamp.note(&self.dirs, STAMP);
                }
                is_current
            }
            Task::BuildInitramfs => {
                let payload = self.store_payload()?;
                for image in outdated_images(&payload)? {
                    image.build(&payload.version()?)?;
                }
                self.stamp().note(&self.dirs, STAMP);
                true
            }
        };
        Ok(if is_right { Outcome::Done } else { Outcome::Differs })
    }

    fn store_payload(&self) -> Result<Payload> {
        ensure!(boot::is_enabled(&self.config), "`vsup boot disable` has been run");
        let base = payload::base_snapshot(&self.dirs, &self.config, self.login)?;
        let payload = Payload::gather(&self.dirs, &base, &self.tunnel)?;
        payload.store(&self.dirs.state)?;
        Ok(payload)
    }

    fn stamp(&self) -> Stamp {
        let images = Image::all().unwrap_or_default().into_iter().map(|image| image.path);
        Stamp::of(images.chain([payload::dir(&self.dirs.state)]))
    }
}

/// The running kernel's image must have `payload`. Another kernel's is the box's way back, so it is
/// left alone unless it has other keys: those of a login that was withdrawn, or of another box.
fn outdated_images(payload: &Payload) -> Result<Vec<Image>> {
    let running = Image::of_running_kernel()?;
    let keys = payload.keys_version()?;
    let mut others = Image::all()?;
    others.retain(|image| {
        image.path != running.path
            && matches!(image.has(&keys), Ok(false))
            && matches!(image.has(WITH_PAYLOAD), Ok(true))
    });
    // An image that cannot be listed is damaged, or another tool's.
    let is_current = running.has(&payload.version()?).unwrap_or(false);
    Ok((!is_current).then_some(running).into_iter().chain(others).collect())
}

/// Waits until no other process works on the kit or the initramfs, such as a helper of an earlier vsup.
pub fn take_turn(dirs: &Dirs) -> Result<std::fs::File> {
    atomic::make_dir(&dirs.run, 0o755, Durability::ThisBoot)?;
    let path = dirs.run.join("upkeep.lock");
    let lock = atomic::create(&path).or_else(|_| std::fs::File::open(&path))?;
    lock.lock()?;
    Ok(lock)
}
