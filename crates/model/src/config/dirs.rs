//! The state, run and log directories, and how they are found when the config is broken.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Config, MAX_BYTES, input, yaml};
use crate::text::deserialize_from_text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dirs {
    pub state: PathBuf,
    pub run: PathBuf,
    pub log: PathBuf,
}

const NOTE_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Note {
    version: u32,
    #[serde(flatten)]
    dirs: Dirs,
}

impl Dirs {
    pub fn branch() -> Self {
        Self::named("vsup")
    }

    pub fn controller() -> Self {
        Self::named("vsup-controller")
    }

    fn named(name: &str) -> Self {
        Self {
            state: Path::new("/var/lib").join(name),
            run: Path::new("/run").join(name),
            log: Path::new("/var/log").join(name),
        }
    }

    pub fn with(
        self,
        state: Option<AbsolutePath>,
        run: Option<AbsolutePath>,
        log: Option<AbsolutePath>,
    ) -> Self {
        Self {
            state: state.map_or(self.state, |path| path.0),
            run: run.map_or(self.run, |path| path.0),
            log: log.map_or(self.log, |path| path.0),
        }
    }

    /// The path of a file beside the config that records the directories last used. If the config
    /// is emptied, vsup uses this file to find the snapshots and the last good config.
    pub fn note_path(config: &Path) -> PathBuf {
        Self::beside(config, "dirs")
    }

    /// The path of the hidden file `.CONFIG.KIND` in the config's directory. vsup can find a file
    /// there even when its state and run directories are gone.
    pub fn beside(config: &Path, kind: &str) -> PathBuf {
        let name = config.file_name().unwrap_or_default().to_string_lossy();
        config.with_file_name(format!(".{name}.{kind}"))
    }

    pub fn last_used(config: &Path) -> Option<Self> {
        let bytes = input::read_bytes(&Self::note_path(config), MAX_BYTES).ok()?;
        let note: Note = serde_json::from_slice(&bytes).ok()?;
        (note.version <= NOTE_VERSION).then_some(note.dirs)
    }

    pub fn as_note(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Note { version: NOTE_VERSION, dirs: self.clone() })
    }

    /// Finds a branch's directories. In order of preference, they come from the `valid` config,
    /// from the record of those last used, from `state_dir`, `run_dir` and `log_dir` in the broken
    /// config, or from the defaults.
    pub fn find(config: &Path, valid: Option<&Config>) -> Self {
        #[derive(Default, Deserialize)]
        struct Keys {
            state_dir: Option<AbsolutePath>,
            run_dir: Option<AbsolutePath>,
            log_dir: Option<AbsolutePath>,
        }
        if let Some(valid) = valid {
            return valid.dirs.clone();
        }
        if let Some(last_used) = Self::last_used(config) {
            return last_used;
        }
        let keys = input::read_text(config, MAX_BYTES)
            .and_then(|text| yaml::parse(config, &text, Ok::<Keys, _>))
            .unwrap_or_default();
        Self::branch().with(keys.state_dir, keys.run_dir, keys.log_dir)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct AbsolutePath(PathBuf);

impl FromStr for AbsolutePath {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if text.starts_with('/') && !text.contains('\0') {
            return Ok(Self(text.into()));
        }
        Err(format!("`{text}` is not an absolute path; start it with /"))
    }
}

impl Deref for AbsolutePath {
    type Target = Path;
    fn deref(&self) -> &Path {
        &self.0
    }
}

deserialize_from_text!(AbsolutePath);
