//! Builds the initramfs with the box's own tool, and looks at what is in it.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vsup_host::process::find_program;
use vsup_host::store::atomic::{Draft, Durability};
use vsup_host::store::{atomic, if_present, lock};

use super::{entries_of, kernel_release};
use crate::programs;

const DPKG_LOCK: &str = "/var/lib/dpkg/lock-frontend";
/// Debian's scripts that copy a new image to where the boot loader reads it.
const BOOT_LOADER_HOOKS: &str = "/etc/initramfs/post-update.d";
/// A path that is in every image with a payload.
pub const WITH_PAYLOAD: &str = "vsup/vsup.yaml";

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub enum Tool {
    InitramfsTools,
    Dracut,
}

#[derive(Debug, thiserror::Error)]
#[error("a package manager is running, and may build an initramfs too")]
pub struct Busy;

/// The initramfs of one kernel.
pub struct Image {
    tool: Tool,
    release: String,
    pub path: PathBuf,
}

impl Tool {
    pub fn find() -> Result<Self> {
        // Where dracut has replaced initramfs-tools, it may bring a `mkinitramfs` of its own.
        let has_initramfs_tools = Path::new("/usr/share/initramfs-tools/init").exists();
        if has_initramfs_tools && find_program("mkinitramfs").is_some() {
            return Ok(Self::InitramfsTools);
        }
        find_program("dracut").context("neither initramfs-tools nor dracut is installed")?;
        Ok(Self::Dracut)
    }

    fn lists(self, image: &Path, text: &str) -> Result<bool> {
        let lister = if self == Self::Dracut { "lsinitrd" } else { "lsinitramfs" };
        Ok(programs::output(programs::command(lister).arg(image))?.contains(text))
    }
}

impl Image {
    pub fn of_running_kernel() -> Result<Self> {
        let release = kernel_release();
        let none = || format!("/boot has no initramfs for the running kernel, {release}");
        Self::of(Tool::find()?, &release).with_context(none)
    }

    pub fn all() -> Result<Vec<Self>> {
        let tool = Tool::find()?;
        let image = |modules: &PathBuf| Self::of(tool, modules.file_name()?.to_str()?);
        Ok(entries_of("/lib/modules").iter().filter_map(image).collect())
    }

    fn of(tool: Tool, release: &str) -> Option<Self> {
        let names = [
            format!("initrd.img-{release}"),
            format!("initramfs-{release}.img"),
            format!("initrd-{release}"),
        ];
        let path =
            names.iter().map(|name| Path::new("/boot").join(name)).find(|path| path.exists())?;
        Some(Self { tool, release: release.into(), path })
    }

    /// Whether some path in the image has `text` in it.
    pub fn has(&self, text: &str) -> Result<bool> {
        self.tool.lists(&self.path, text)
    }

    /// Builds the image anew. The old one stays unless the new one can be read and has `wanted`.
    /// dracut would write over the old one, so the tools only get a temporary name.
    pub fn build(&self, wanted: &str) -> Result<()> {
        let _packages = lock_packages()?;
        let draft = Draft::make(atomic::with_suffix(&self.path, ".new"), |draft| {
            let (program, option) = match self.tool {
                Tool::InitramfsTools => ("mkinitramfs", "-o"),
                Tool::Dracut => ("dracut", "--quiet"),
            };
            programs::output(programs::command(program).arg(option).arg(draft).arg(&self.release))?;
            ensure!(
                self.tool.lists(draft, wanted)?,
                "{program} has left vsup out; run `vsup boot enable` again"
            );
            anyhow::Ok(File::open(draft)?.sync_all()?)
        });
        draft?.commit(&self.path, Durability::PowerCut)?;
        if Path::new(BOOT_LOADER_HOOKS).is_dir() {
            let mut hooks = programs::command("run-parts");
            hooks.args(["--arg", &self.release, "--arg"]).arg(&self.path).arg(BOOT_LOADER_HOOKS);
            let copied = programs::output(&mut hooks);
            nix::unistd::sync();
            copied?;
        }
        Ok(())
    }
}

/// Two builds of one image at once would write the same temporary file.
fn lock_packages() -> Result<Option<File>> {
    match if_present(lock::try_file(DPKG_LOCK.as_ref()))? {
        Some(None) => bail!(Busy),
        locked => Ok(locked.flatten()),
    }
}
