//! Mounts the kernel's own file systems, which no other program has done before process 1.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};

use super::say;

/// The type, place and options of each, in the order of mounting.
const FILE_SYSTEMS: [(&str, &str, &str); 8] = [
    ("proc", "/proc", ""),
    ("sysfs", "/sys", ""),
    ("cgroup2", "/sys/fs/cgroup", ""),
    ("pstore", "/sys/fs/pstore", ""),
    ("devtmpfs", "/dev", "mode=755"),
    ("devpts", "/dev/pts", "gid=5,mode=620"),
    ("tmpfs", "/dev/shm", "mode=1777"),
    ("tmpfs", "/run", "mode=755"),
];

pub fn mount_kernel_file_systems() {
    for (kind, place, options) in FILE_SYSTEMS {
        if is_mounted(Path::new(place)) {
            continue;
        }
        let _ = std::fs::create_dir(place);
        match mount(Some(kind), place, Some(kind), MsFlags::MS_NOSUID, Some(options)) {
            // A small kernel may be built without it.
            Ok(()) | Err(Errno::ENODEV | Errno::ENOENT) => {}
            Err(error) => say(&format!("cannot mount {place}: {error}")),
        }
    }
    // A disk that an operator unmounts then also leaves the mount namespaces of the rescue.
    let _ =
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SHARED, None::<&str>);
}

fn is_mounted(place: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    device(place) != device(&place.join(".."))
}
