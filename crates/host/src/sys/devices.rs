//! Gives a process a private `/dev`, for when a device node is missing from the host's.

use std::ffi::CStr;
use std::os::unix::fs::FileTypeExt;

use nix::fcntl::{OFlag, open};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};
use nix::sys::statfs::{DEVPTS_SUPER_MAGIC, statfs};
use nix::unistd::{chdir, fchdir, mkdir};

const NONE: Option<&CStr> = None;
/// The device nodes to create: absolute path, path relative to `/dev`, major and minor number.
const NODES: [(&CStr, &CStr, u64, u64); 7] = [
    (c"/dev/null", c"null", 1, 3),
    (c"/dev/zero", c"zero", 1, 5),
    (c"/dev/random", c"random", 1, 8),
    (c"/dev/urandom", c"urandom", 1, 9),
    (c"/dev/tty", c"tty", 5, 0),
    (c"/dev/ptmx", c"ptmx", 5, 2),
    (c"/dev/net/tun", c"net/tun", 10, 200),
];

/// Whether the device nodes that nearly every program opens are present.
pub fn are_sound() -> bool {
    let is_device =
        |path| std::fs::metadata(path).is_ok_and(|node| node.file_type().is_char_device());
    ["/dev/null", "/dev/random", "/dev/urandom"].into_iter().all(is_device)
}

/// Moves the calling thread into a new mount namespace with a fresh `/dev`, and changes its working
/// directory to `/`. Mounts made in that namespace are not visible on the host. Does not allocate,
/// so a forked child may call it.
pub fn mount_own() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    // Change into the host's /dev, so that relative paths still reach it after the new /dev is
    // mounted on top.
    fchdir(open(c"/dev", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?)?;
    let options = Some(c"mode=755,size=1m");
    mount(Some(c"vsup-dev"), c"/dev", Some(c"tmpfs"), MsFlags::empty(), options)?;
    let bind = |from: &CStr, to: &CStr| mount(Some(from), to, NONE, MsFlags::MS_BIND, NONE);
    let earlier_mask = umask(Mode::empty());
    for directory in [c"/dev/net", c"/dev/pts", c"/dev/shm"] {
        mkdir(directory, Mode::from_bits_truncate(0o755))?;
    }
    let mode = Mode::from_bits_truncate(0o666);
    for (path, in_box, major, minor) in NODES {
        // In a container `mknod` may be denied, so fall back to bind-mounting the existing node.
        if mknod(path, SFlag::S_IFCHR, mode, makedev(major, minor)).is_err() {
            let _ = mknod(path, SFlag::S_IFREG, mode, 0).and_then(|()| bind(in_box, path));
        }
    }
    umask(earlier_mask);
    let _ = bind(c"shm", c"/dev/shm");
    // Use the host's `/dev/pts` if it is mounted, so that a login shell that moves into the host's
    // mounts still finds its terminal there.
    let _ = match statfs(c"pts") {
        Ok(pts) if pts.filesystem_type() == DEVPTS_SUPER_MAGIC => bind(c"pts", c"/dev/pts"),
        _ => mount(Some(c"devpts"), c"/dev/pts", Some(c"devpts"), MsFlags::empty(), NONE),
    };
    chdir(c"/")
}
