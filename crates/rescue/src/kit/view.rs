//! The root directory that a program of the kit sees: the kit's programs and libraries, with the
//! box's other directories. The box's whole root is at `/box`.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{FileTypeExt, chroot, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{dup2_stderr, dup2_stdout};
use vsup_model::config::command::Command;

use super::Kit;

/// The empty directory of a kit on which its view is mounted.
pub const MOUNT_POINT: &str = "view";
pub const BOX: &str = "/box";
/// The box's directories that a view leaves out, even if the kit has none of that name.
const SYSTEM: [&str; 6] = ["bin", "lib", "lib32", "lib64", "sbin", "usr"];
/// Where an initramfs mounts the root. A view must not keep that busy, or it could not be checked.
const NEW_ROOTS: [&str; 2] = ["/root", "/sysroot"];
const IN_KIT: &str = "vsup-in-kit";
const IN_ROOT: &str = "vsup-in-root";
const WITHOUT_ETC: &str = "vsup-without-etc";
const WITH_OWN_RUN: &str = "vsup-with-own-run";
const NONE: Option<&str> = None;

impl Kit {
    /// The command that runs the kit's program `name`.
    pub fn command(&self, name: &str) -> Command {
        Command::new("/proc/self/exe", &[IN_KIT, &self.dir.to_string_lossy(), name])
    }

    /// Moves the calling thread into a view of this kit. The box sees none of its mounts.
    pub fn enter(&self) -> Result<()> {
        self.mount_view().with_context(|| format!("cannot use the kit in {}", self.dir.display()))
    }

    fn mount_view(&self) -> Result<()> {
        let view = self.dir.join(MOUNT_POINT);
        let propagate = |path: &Path, how| mount(NONE, path, NONE, how, NONE);
        own_mounts()?;
        if self.is_in_initramfs() {
            for root in NEW_ROOTS {
                let _ = umount2(root, MntFlags::MNT_DETACH);
            }
        }
        mount(Some("vsup-kit"), &view, Some("tmpfs"), MsFlags::empty(), Some("mode=755,size=1m"))?;
        // The view lies inside the box's directories, so keep it from being bound into itself.
        propagate(&view, MsFlags::MS_UNBINDABLE)?;
        let bind = |from: &Path, name: &std::ffi::OsStr| -> Result<()> {
            fs::create_dir(view.join(name))?;
            Ok(mount(Some(from), &view.join(name), NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?)
        };
        for entry in fs::read_dir(&self.dir)?.flatten() {
            if entry.file_type()?.is_dir() && entry.file_name() != MOUNT_POINT {
                bind(&entry.path(), &entry.file_name())?;
                // `state_dir` may be on a disk that is mounted `noexec`, which this mount need not be.
                let read_only = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
                let _ = propagate(&view.join(entry.file_name()), read_only);
            }
        }
        bind(Path::new("/"), BOX.trim_start_matches('/').as_ref())?;
        // A directory of the box that cannot be bound is broken, and the rescue may not need it.
        for entry in fs::read_dir("/")?.flatten() {
            let name = entry.file_name();
            if SYSTEM.iter().any(|system| name == *system) {
                continue;
            }
            if let Ok(target) = fs::read_link(entry.path()) {
                let _ = symlink(target, view.join(&name));
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                let _ = bind(&entry.path(), &name);
            }
        }
        propagate(&view, MsFlags::MS_PRIVATE)?;
        Ok(enter_root(&view)?)
    }
}

/// The command that runs `program` with `root` as its root directory.
pub fn in_root(root: &Path, program: &str) -> Command {
    Command::new("/proc/self/exe", &[IN_ROOT, &root.to_string_lossy(), program])
}

/// The command that runs the box's `program` with an empty `/etc`.
pub fn without_etc(program: &str) -> Command {
    Command::new("/proc/self/exe", &[WITHOUT_ETC, "/", program])
}

/// The command that runs the plain charon, `program`, with `directory` in place of `/run`.
pub fn with_own_run(directory: &Path, program: &str) -> Command {
    Command::new("/proc/self/exe", &[WITH_OWN_RUN, &directory.to_string_lossy(), program])
}

fn replace_run(directory: &Path) -> Result<()> {
    let bind = |from: &Path, to: &Path| {
        mount(Some(from), to, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
    };
    own_mounts()?;
    // AppArmor takes away an inherited FIFO, unless that was opened by a name that the profile allows.
    let fifo = fs::read_link("/proc/self/fd/2").ok();
    let fifo = fifo.filter(|path| path.metadata().is_ok_and(|it| it.file_type().is_fifo()));
    if let Some(fifo) = &fifo {
        fs::write(directory.join("charon.log"), "")?;
        bind(fifo, &directory.join("charon.log"))?;
    }
    bind(directory, Path::new("/run"))?;
    // Some systems have a `/var/run` that is no link to `/run`.
    if fs::canonicalize("/var/run").is_ok_and(|path| path != Path::new("/run")) {
        bind(Path::new("/run"), Path::new("/var/run"))?;
    }
    if fifo.is_some() {
        let log = fs::File::options().read(true).write(true).open("/run/charon.log")?;
        dup2_stdout(&log)?;
        dup2_stderr(&log)?;
    }
    Ok(())
}

/// Hides the box's `/etc` in a view. Its `ld.so.cache`, `ld.so.preload` or `openssl.cnf` may be what
/// has broken the box's programs.
pub fn hide_etc() {
    let _ =
        mount(Some("vsup-kit"), "/etc", Some("tmpfs"), MsFlags::empty(), Some("mode=755,size=1m"));
}

/// If this process was started by one of this module's commands, becomes the program that it
/// names, and returns only on failure. In any other process, returns `Ok` at once.
pub fn become_if_asked() -> Result<()> {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let [job, dir, program, arguments @ ..] = &arguments[..] else { return Ok(()) };
    if job == IN_KIT {
        Kit { dir: dir.into() }.enter()?;
        hide_etc();
    } else if job == IN_ROOT {
        enter_root(dir.as_ref())?;
    } else if job == WITHOUT_ETC {
        own_mounts().context("cannot hide /etc")?;
        hide_etc();
    } else if job == WITH_OWN_RUN {
        replace_run(dir.as_ref())
            .context("cannot give the plain charon its own /run, which takes CAP_SYS_ADMIN")?;
    } else {
        return Ok(());
    }
    let error = std::process::Command::new(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

fn own_mounts() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
}

fn enter_root(root: &Path) -> std::io::Result<()> {
    chroot(root)?;
    std::env::set_current_dir("/")
}
