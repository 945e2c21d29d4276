//! The files in the box's system that `vsup boot enable` writes, and `disable` removes.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vsup_host::cli::out;
use vsup_host::store::atomic::{self, Durability, Ownership, PUBLIC};
use vsup_model::config::dirs::Dirs;

use super::image::{Image, Tool, WITH_PAYLOAD};
use super::safeguards::{PANIC_SECONDS, WATCHDOG_TIMEOUT};
use super::{count, keys, marker, payload, safeguards};
use crate::programs;

const WATCHDOG_SETTINGS: &str = "/etc/systemd/system.conf.d/10-vsup.conf";
const PANIC_SETTINGS: &str = "/etc/sysctl.d/10-vsup.conf";
const UNIT: &str = "/etc/systemd/system/vsup-boot-check.service";
const UNIT_LINK: &str = "/etc/systemd/system/boot-complete.target.requires/vsup-boot-check.service";
const HOOK: &str = "/etc/initramfs-tools/hooks/vsup";
const HOOK_SETTINGS: &str = "/etc/initramfs-tools/conf.d/vsup";
const DRACUT_MODULE: &str = "/usr/lib/dracut/modules.d/89vsup/module-setup.sh";
/// dracut may be told to take only the modules that its config names.
const DRACUT_SETTINGS: &str = "/etc/dracut.conf.d/vsup.conf";
const EXECUTABLE: Ownership = Ownership { mode: 0o755, owner: None };
const HEADING: &str = "# Written by `vsup boot enable`, and removed by `vsup boot disable`.\n";

/// Has the watchdog fed, a panic reboot the box, and the boot loader wait for `vsup boot check`.
pub fn add_safeguards(config: &Path) -> Result<()> {
    write(PANIC_SETTINGS, &format!("{HEADING}kernel.panic = {PANIC_SECONDS}\n"), PUBLIC)?;
    if is_the_running_system() {
        safeguards::reboot_at_panic()?;
    }
    // The initramfs starts the watchdog if it finds the settings, so only systemd may get them.
    if !Path::new("/sbin/init").canonicalize().is_ok_and(|init| init.ends_with("systemd")) {
        out::warnings(&[
            "init is not systemd, so feed the watchdog and run `vsup boot check` yourself".into(),
        ]);
        return Ok(());
    }
    let seconds = WATCHDOG_TIMEOUT.as_secs();
    write(
        WATCHDOG_SETTINGS,
        &format!("{HEADING}[Manager]\nRuntimeWatchdogSec={seconds}\n"),
        PUBLIC,
    )?;
    let vsup = vsup_host::process::installed_path()?;
    let unit = include_str!("../../packaging/boot/vsup-boot-check.service")
        .replace("@BIN_DIR@", &vsup.with_file_name("").to_string_lossy())
        .replace("@CONFIG@", &for_systemd(config));
    write(UNIT, &format!("{HEADING}{unit}"), PUBLIC)?;
    make_parent(UNIT_LINK)?;
    atomic::remove_if_present(UNIT_LINK.as_ref())?;
    symlink(UNIT, UNIT_LINK)?;
    reload_systemd()
}

/// Has every initramfs that is built from now on take the payload and the kit.
pub fn add_hook(config: &Path, dirs: &Dirs) -> Result<()> {
    let script = |template: &str| {
        let state = dirs.state.to_string_lossy().replace('\'', r"'\''");
        template.replacen('\n', &format!("\n{HEADING}"), 1).replace("@STATE_DIR@", &state)
    };
    match Tool::find()? {
        Tool::InitramfsTools => {
            write(
                HOOK_SETTINGS,
                &format!("{HEADING}# The initramfs holds keys.\nUMASK=0077\n"),
                PUBLIC,
            )?;
            write(
                HOOK,
                &script(include_str!("../../packaging/boot/initramfs-tools-hook")),
                EXECUTABLE,
            )?;
        }
        Tool::Dracut => {
            write(
                DRACUT_MODULE,
                &script(include_str!("../../packaging/boot/dracut-module")),
                EXECUTABLE,
            )?;
            write(DRACUT_SETTINGS, &format!("{HEADING}add_dracutmodules+=\" vsup \"\n"), PUBLIC)?;
        }
    }
    write(marker(config), HEADING, PUBLIC)
}

pub fn remove_all(config: &Path, dirs: &Dirs) -> Result<()> {
    let files = [
        HOOK,
        DRACUT_SETTINGS,
        DRACUT_MODULE,
        HOOK_SETTINGS,
        UNIT_LINK,
        UNIT,
        WATCHDOG_SETTINGS,
        PANIC_SETTINGS,
    ];
    for file in [marker(config)].into_iter().chain(files.map(PathBuf::from)) {
        atomic::remove_if_present(&file)
            .with_context(|| format!("cannot remove {}", file.display()))?;
    }
    for dir in [DRACUT_MODULE, UNIT_LINK].iter().filter_map(|file| Path::new(file).parent()) {
        let _ = fs::remove_dir(dir);
    }
    count::remove(&dirs.state)?;
    reload_systemd()
}

/// Deletes the box's keys from the payload, and builds anew each initramfs that has them.
pub fn take_keys_out(dirs: &Dirs) -> Result<()> {
    forget_keys(&dirs.state)?;
    for image in Image::all().unwrap_or_default() {
        if image.has(WITH_PAYLOAD)? {
            image
                .build("init")
                .with_context(|| format!("{} still holds the keys", image.path.display()))?;
        }
    }
    Ok(())
}

pub fn forget_keys(state_dir: &Path) -> Result<()> {
    keys::file(state_dir).remove()?;
    Ok(atomic::remove_dir_if_present(&payload::dir(state_dir))?)
}

/// False in the chroot in which an image is built.
fn is_the_running_system() -> bool {
    let identity = |path| fs::metadata(path).ok().map(|dir| (dir.dev(), dir.ino()));
    identity("/") == identity("/proc/1/root")
}

fn reload_systemd() -> Result<()> {
    if is_the_running_system() && Path::new("/run/systemd/system").exists() {
        programs::output(programs::command("systemctl").arg("daemon-reload"))?;
    }
    Ok(())
}

fn write(path: impl AsRef<Path>, text: &str, ownership: Ownership) -> Result<()> {
    make_parent(&path)?;
    atomic::replace(path.as_ref(), text.as_bytes(), ownership, Durability::PowerCut)
}

fn make_parent(path: impl AsRef<Path>) -> Result<()> {
    atomic::make_dir(path.as_ref().parent().unwrap_or(Path::new("/")), 0o755, Durability::PowerCut)
}

/// Quotes a path as one word of a unit's command line.
fn for_systemd(path: &Path) -> String {
    let quoted = serde_json::Value::from(path.to_string_lossy()).to_string();
    quoted.replace('%', "%%").replace('$', "$$")
}
