//! Tells from their metadata whether files have changed since they were last found to be right.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use vsup_host::sys::clock;
use vsup_model::config::dirs::Dirs;
use vsup_model::text::fingerprint;

/// A stamp also changes once a day, since a failing disk changes no metadata.
const LIFETIME_SECONDS: u64 = 24 * 3600;

pub struct Stamp(String);

impl Stamp {
    pub fn of(files: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut facts =
            format!("{} {}", clock::boot_id(), clock::since_boot().as_secs() / LIFETIME_SECONDS);
        for path in files {
            let file = path.metadata().ok();
            let file = file.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
            facts += &format!(" {path:?} {file:?}");
        }
        Self(format!("{:016x}", fingerprint(facts)))
    }

    pub fn is_noted(&self, dirs: &Dirs, subject: &str) -> bool {
        std::fs::read_to_string(file(dirs, subject)).is_ok_and(|noted| noted == self.0)
    }

    /// If the note cannot be written, the files are only read again next time.
    pub fn note(&self, dirs: &Dirs, subject: &str) {
        let _ = std::fs::write(file(dirs, subject), &self.0);
    }
}

fn file(dirs: &Dirs, subject: &str) -> PathBuf {
    dirs.run.join(format!("{subject}.stamp"))
}
