//! vsup's part in the initramfs, where the scripts in `packaging/boot` run `vsup initramfs …`.
//!
//! [`start`] leaves a *watcher* behind, which sleeps until the boot fails or stalls, and then runs the
//! supervisor. [`failed`] waits before the script tries again. [`leave`] ends all of it.

mod pause;
mod watcher;

use std::fs;
use std::os::unix::fs::{MetadataExt, chroot};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};
pub use pause::go_on;
use serde::{Deserialize, Serialize};
use vsup_host::cli::{Exit, out};
use vsup_host::process::find_program;
use vsup_host::store::atomic::{self, Durability, PUBLIC};
use vsup_host::store::lock;
use vsup_rescue::kit::INITRAMFS_HOME;
pub use watcher::watch;

use super::{count, crashes, safeguards};

pub const RUN_DIR: &str = "/run/vsup-initramfs";
/// The list of the modules that a rescue loads.
pub const MODULES: &str = "modules";
/// What the initramfs tells the vsup of the real system.
const HANDOVER: &str = "/run/vsup-handover";
const RETRY_AFTER: Duration = Duration::from_secs(15);
/// After this many boots in a row have died young, the next waits for [`DYING_BOX_WAITS`]. A boot
/// loader with three tries has gone back to an older system by then.
const MAX_DEATHS: u32 = 3;
const DYING_BOX_WAITS: Duration = Duration::from_secs(600);
/// Where the kernel looks for init, if it is not at the path that was asked for.
const USUAL_INITS: [&str; 3] = ["/sbin/init", "/etc/init", "/bin/init"];

/// Why the boot is held up.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    pub reason: String,
    pub kernel_lines: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    /// Why the boot was held up, if it was.
    pub held: Option<String>,
    /// How many boots in a row had died before this one, or why this one could not be counted.
    pub deaths: Option<Result<u32, String>>,
}

pub fn config() -> PathBuf {
    in_home("vsup.yaml")
}

pub fn start() -> Result<()> {
    let _ = safeguards::reboot_at_panic();
    watcher::start()
}

/// Calls home about a failure, and returns when the boot should be tried again. `console` is the
/// shell that someone at the console may ask for.
pub fn failed(reason: &str, console: Option<&str>) -> Result<()> {
    let reason = reason.trim_end_matches("Dropping to a shell!").trim_start_matches("ALERT!");
    let reason = Vec::from_iter(reason.split_whitespace()).join(" ");
    Trouble::now(format!("the boot stopped in the initramfs: {}", reason.trim_end_matches('.')))
        .report()?;
    pause::pause(RETRY_AFTER, console);
    Ok(())
}

/// Returns once the boot may go on to `init` in `root`, with nothing of a rescue left. Gives
/// [`Exit::Again`] if `root` must first be mounted again.
pub fn leave(root: &Path, init: &str, console: Option<&str>) -> Result<Exit> {
    let mut is_last_look = false;
    loop {
        if root.metadata()?.dev() == fs::metadata("/")?.dev() {
            return Ok(Exit::Again);
        }
        if !has_init(root, init) {
            failed(&format!("the root has no {init} that can be run"), console)?;
        } else if !in_home("counted").exists() {
            count_this_boot(root, console)?;
        } else if Trouble::read().is_none() || is_last_look {
            break;
        } else {
            // The operator may still change the root, so look at it again afterwards.
            pause::until_let_go(console);
            is_last_look = true;
        }
    }
    watcher::stop();
    let handover = Handover {
        held: Trouble::read().map(|trouble| trouble.reason),
        deaths: serde_json::from_slice(&fs::read(in_home("counted"))?)?,
    };
    for dir in lock::with_spare(RUN_DIR.as_ref()) {
        atomic::remove_dir_if_present(&dir)?;
    }
    handover.write()?;
    Ok(Exit::Success)
}

fn count_this_boot(root: &Path, console: Option<&str>) -> Result<()> {
    let counted = count::add_this_boot(root).map_err(|error| format!("{error:#}"));
    fs::write(in_home("counted"), serde_json::to_vec(&counted)?)?;
    let Ok(deaths @ MAX_DEATHS..) = counted else { return Ok(()) };
    let none = None::<&str>;
    let is_mounted =
        mount(Some("pstore"), crashes::PSTORE, Some("pstore"), MsFlags::empty(), none).is_ok();
    let mut trouble =
        Trouble::now(format!("the boot waits in the initramfs: the last {deaths} boots have died"));
    if let Some((cause, last_lines)) = crashes::latest() {
        trouble.reason += &format!(", with {cause}");
        if !last_lines.is_empty() {
            trouble.kernel_lines = last_lines;
        }
    }
    if is_mounted {
        let _ = umount(crashes::PSTORE);
    }
    trouble.report()?;
    pause::pause(DYING_BOX_WAITS, console);
    Ok(())
}

/// Looks from inside `root`, since init is usually reached by a link with a full path.
fn has_init(root: &Path, init: &str) -> bool {
    let look = || -> Result<bool> {
        unshare(CloneFlags::CLONE_FS)?;
        chroot(root)?;
        Ok([init].into_iter().chain(USUAL_INITS).any(|path| find_program(path).is_some()))
    };
    std::thread::scope(|scope| !matches!(scope.spawn(look).join(), Ok(Ok(false))))
}

fn in_home(name: &str) -> PathBuf {
    Path::new(INITRAMFS_HOME).join(name)
}

impl Trouble {
    pub fn read() -> Option<Self> {
        serde_json::from_slice(&fs::read(in_home("trouble")).ok()?).ok()
    }

    fn now(reason: String) -> Self {
        Self { reason, kernel_lines: crashes::kernel_lines() }
    }

    fn report(&self) -> Result<()> {
        ensure!(config().exists(), "this is not an initramfs");
        // An early script may fail before the watcher has been started.
        watcher::start()?;
        if Self::read().is_some_and(|known| known.reason == self.reason) {
            return Ok(());
        }
        out::problem(&format!("vsup: calling the controller, since {}", self.reason));
        atomic::replace(
            &in_home("trouble"),
            &serde_json::to_vec(self)?,
            PUBLIC,
            Durability::ThisBoot,
        )
    }
}

impl Handover {
    /// `None` if this boot's initramfs had no vsup.
    pub fn read() -> Option<Self> {
        serde_json::from_slice(&fs::read(HANDOVER).ok()?).ok()
    }

    pub fn write(&self) -> Result<()> {
        atomic::replace(HANDOVER.as_ref(), &serde_json::to_vec(self)?, PUBLIC, Durability::ThisBoot)
    }
}
