//! The mounts that the calling thread sees, as proc_pid_mountinfo(5) lists them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub id: u64,
    pub device: String,
    pub root: PathBuf,
    pub point: PathBuf,
    /// The options of this mount alone, such as `ro` and `nosuid`.
    pub options: Vec<String>,
    pub kind: String,
    pub source: String,
    /// The options that all mounts of the file system share.
    pub shared_options: Vec<String>,
}

pub fn read() -> io::Result<Vec<Mount>> {
    let table = fs::read("/proc/thread-self/mountinfo")?;
    Ok(table.split(|byte| *byte == b'\n').filter_map(Mount::parse).collect())
}

/// The id of the mount that `path` is on. A link is not followed.
pub fn id_at(path: &Path) -> Option<u64> {
    let flags = libc::O_PATH | libc::O_NOFOLLOW;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).ok()?;
    facts.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())
}

impl Mount {
    /// Whether this mount is visible, that is, not covered by a later mount.
    pub fn is_visible(&self) -> bool {
        id_at(&self.point) == Some(self.id)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let [id, _, device, root, point, options, .., b"-", kind, source, shared] = fields[..]
        else {
            return None;
        };
        let text = |field| String::from_utf8_lossy(field).into_owned();
        let list = |field| text(field).split(',').map(String::from).collect();
        Some(Self {
            id: text(id).parse().ok()?,
            device: text(device),
            root: unescaped(root),
            point: unescaped(point),
            options: list(options),
            kind: text(kind),
            source: text(source),
            shared_options: list(shared),
        })
    }
}

/// Decodes a mountinfo path, in which the kernel writes a space, tab, newline or backslash as a
/// backslash and three octal digits.
fn unescaped(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[test]
fn a_bind_mount_with_a_space_in_its_path_is_read() {
    let line = br"41 30 8:1 /srv/a\134b /my\040data ro,nosuid shared:1 - ext4 /dev/sda1 rw,sync";
    let mount = Mount::parse(line).unwrap();
    assert_eq!([mount.root, mount.point], [r"/srv/a\b", "/my data"].map(PathBuf::from));
    assert_eq!([mount.options, mount.shared_options], [["ro", "nosuid"], ["rw", "sync"]]);
}
