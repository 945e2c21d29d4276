//! Where vsup keeps things, and how to find that out from a broken config.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{MAX_BYTES, input};
use crate::model::text::deserialize_from_text;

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

    /// A note beside the config that names the directories last used. Without it, an emptied
    /// config would take the way to the snapshots and the last good config with it.
    pub fn note_path(config: &Path) -> PathBuf {
        let name = config.file_name().unwrap_or_default().to_string_lossy();
        config.with_file_name(format!(".{name}.dirs"))
    }

    pub fn noted(config: &Path) -> Option<Self> {
        let bytes = input::read_bytes(&Self::note_path(config), MAX_BYTES).ok()?;
        let note: Note = serde_json::from_slice(&bytes).ok()?;
        (note.version <= NOTE_VERSION).then_some(note.dirs)
    }

    pub fn as_note(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Note { version: NOTE_VERSION, dirs: self.clone() })
    }

    /// The defaults, if the config has no key that could name a directory. This spares parsing it.
    pub fn plainly_default(config: &Path) -> Option<Self> {
        let text = input::read_text(config, MAX_BYTES).ok()?;
        // Only an escape can spell a key in other letters.
        let named = ["state_dir", "run_dir", "log_dir", "\\"].iter().any(|it| text.contains(it));
        (!named).then(Self::branch)
    }

    /// The best guess for a config that does not load.
    pub fn salvage(config: &Path) -> Self {
        if let Some(noted) = Self::noted(config) {
            return noted;
        }
        let bytes = input::read_bytes(config, MAX_BYTES).unwrap_or_default();
        let bytes = input::as_utf8(bytes).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let whole = serde_yaml::from_str::<serde_yaml::Value>(&text).unwrap_or_default();
        let find = |key: &str| match whole.get(key).and_then(|value| value.as_str()) {
            Some(path) => path.parse().ok(),
            None => text.lines().find_map(|line| {
                serde_yaml::from_str(line.strip_prefix(key)?.strip_prefix(':')?).ok()
            }),
        };
        Self::branch().with(find("state_dir"), find("run_dir"), find("log_dir"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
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

#[test]
fn a_config_is_taken_to_have_the_default_directories_only_if_it_has() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (start, is_default) in [("", true), ("run_dir: /x", false), ("\"run\\x5fdir\": /x", false)]
    {
        std::fs::write(&file, format!("{start}\nservices: {{}}")).unwrap();
        let loaded = super::Config::load(file.path()).unwrap().dirs;
        assert_eq!(loaded == Dirs::branch(), is_default);
        assert_eq!(Dirs::plainly_default(file.path()), is_default.then_some(loaded));
    }
}
