//! The private mounts that the rescue login's sshd sees.
//!
//! `/dev`, `/etc`, `/run` and `/var` are in memory and hold only what sshd needs, so sshd uses none
//! of the box's accounts, PAM or SSH files, and writes to none of its disks. Because sshd also
//! opens forwarded connections, the mounts have links to the box's sockets and a copy of its host
//! names.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use nix::mount::{MsFlags, mount};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PUBLIC};
use vsup_host::store::blocking::one_at_a_time;
use vsup_host::sys::devices;
use vsup_model::config::{MAX_BYTES, input};

/// The directory under which the box's real `/etc`, `/run` and `/var` stay reachable, after
/// in-memory file systems have been mounted over them.
const BOX: &str = "/dev/.box";
const LOCALHOST: &str = "127.0.0.1 localhost\n::1 localhost\n";
/// Entries of the box's `/run` and `/var` that are not linked into sshd's private mounts. Through
/// them, sshd would depend on the box's accounts and login state.
const HIDDEN: [&str; 3] = ["nscd", "nologin", "utmp"];
/// How long a login waits for its links to the box's files to be refreshed. This limits the delay
/// that an unresponsive disk can cause.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(500);

/// Sets up the private mounts and enters them. Only the calling thread enters.
pub fn enter() -> Result<()> {
    devices::mount_own()?;
    let none = None::<&str>;
    let directories = || ["/etc", "/run", "/var"].into_iter().filter(|dir| Path::new(dir).is_dir());
    for directory in directories() {
        let kept = format!("{BOX}{directory}");
        fs::create_dir_all(&kept)?;
        mount(Some(directory), &*kept, none, MsFlags::MS_BIND | MsFlags::MS_REC, none)?;
    }
    for directory in directories() {
        let options = Some("mode=755,size=4m");
        mount(Some("vsup-login"), directory, Some("tmpfs"), MsFlags::empty(), options)?;
    }
    let _ = symlink("/run", "/var/run");
    // sshd needs an empty privilege separation directory, whose path differs between distributions.
    for directory in ["/run/sshd", "/var/run/sshd", "/var/empty/sshd", "/var/log"] {
        let _ = fs::create_dir_all(directory);
    }
    fs::write("/etc/hosts", LOCALHOST)?;
    fs::write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")?;
    Ok(symlink(format!("{BOX}/etc/resolv.conf"), "/etc/resolv.conf")?)
}

/// Updates sshd's private mounts: adds links to new entries of the box's `/run` and `/var`, and
/// copies the box's `/etc/hosts` again.
pub async fn refresh() {
    let root = PathBuf::from(format!("/proc/{}/root", std::process::id()));
    let refreshing = one_at_a_time("the box's names".into(), move || link_box(&root));
    let _ = tokio::time::timeout(REFRESH_TIMEOUT, refreshing).await;
}

/// Links the entries of the box's `/run` and `/var` into sshd's private mounts, and copies the
/// box's `/etc/hosts` there. This runs on a thread that is still in the box's mount namespace, and
/// reaches the private mounts by the path `root`.
fn link_box(root: &Path) -> Result<()> {
    let kept = root.join(BOX.trim_start_matches('/'));
    for directory in ["run", "var"] {
        for entry in fs::read_dir(kept.join(directory)).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if !HIDDEN.iter().any(|hidden| name == *hidden) {
                let target = Path::new(BOX).join(directory).join(&name);
                let _ = symlink(target, root.join(directory).join(&name));
            }
        }
    }
    let names = input::read_text(&kept.join("etc/hosts"), MAX_BYTES)?;
    let hosts = format!("{LOCALHOST}{names}");
    atomic::replace(&root.join("etc/hosts"), hosts.as_bytes(), PUBLIC, Durability::ThisBoot)
}
