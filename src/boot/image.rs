//! Builds the initramfs with the box's own tool, and looks at what is in it.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use vsup_host::process::find_program;
use vsup_host::store::{if_present, lock};

use super::{entries_of, kernel_release};
use crate::programs;

const DPKG_LOCK: &str = "/var/lib/dpkg/lock-frontend";

#[derive(Clone, Copy, PartialEq, Eq)]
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
        // Where dracut has replaced initramfs-tools, it may bring an `update-initramfs` of its own.
        let has_initramfs_tools = Path::new("/usr/share/initramfs-tools/init").exists();
        if has_initramfs_tools && find_program("update-initramfs").is_some() {
            return Ok(Self::InitramfsTools);
        }
        find_program("dracut").context("neither initramfs-tools nor dracut is installed")?;
        Ok(Self::Dracut)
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

    /// Whether some path in the image ends in `name`.
    pub fn has(&self, name: &str) -> Result<bool> {
        let lister = if self.tool == Tool::Dracut { "lsinitrd" } else { "lsinitramfs" };
        let listed = programs::output(programs::command(lister).arg(&self.path))?;
        Ok(listed.lines().any(|line| line.ends_with(name)))
    }

    /// Builds the image anew. The old one stays until the new one is whole.
    pub fn build(&self) -> Result<()> {
        let _packages = lock_packages()?;
        match self.tool {
            Tool::InitramfsTools => {
                programs::output(programs::command("update-initramfs").args([
                    "-u",
                    "-k",
                    &self.release,
                ]))?;
            }
            Tool::Dracut => {
                programs::output(
                    programs::command("dracut")
                        .args(["--quiet", "--force"])
                        .arg(&self.path)
                        .arg(&self.release),
                )?;
            }
        }
        // The tool's hooks may have copied the image to the boot loader's partition.
        nix::unistd::sync();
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
