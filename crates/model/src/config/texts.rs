//! Reads the text of the files that make up a branch's config: the main file, and the files in the
//! `services.d` directory beside it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::input::InvalidFile;
use super::{MAX_BYTES, input};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Texts {
    pub main: String,
    /// The text of each file in `services.d`, by file name.
    pub services_d: BTreeMap<String, String>,
}

pub fn services_d(config: &Path) -> PathBuf {
    config.with_file_name("services.d")
}

impl From<String> for Texts {
    fn from(main: String) -> Self {
        Self { main, services_d: BTreeMap::new() }
    }
}

impl Texts {
    pub fn read(config: &Path) -> Result<Self, InvalidFile> {
        let mut texts = Self::from(input::read_text(config, MAX_BYTES)?);
        let directory = services_d(config);
        let unreadable =
            |error| InvalidFile::new(&directory, None, format!("cannot list it: {error}"));
        let entries = match directory.read_dir() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(texts),
            entries => entries.map_err(unreadable)?,
        };
        let mut size = texts.main.len();
        for entry in entries {
            let entry = entry.map_err(unreadable)?;
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            match path.extension().and_then(|ending| ending.to_str()) {
                // Skip the hidden files and backup copies that editors and package managers leave.
                _ if name.starts_with('.') => continue,
                Some("yaml") => {}
                Some("yml" | "YAML" | "YML") => {
                    return Err(InvalidFile::new(&path, None, "rename it to end in .yaml"));
                }
                _ => continue,
            }
            let text = input::read_text(&path, MAX_BYTES)?;
            size += text.len();
            if size as u64 > MAX_BYTES {
                let limit = format!("the config's files together exceed {} MiB", MAX_BYTES >> 20);
                return Err(InvalidFile::new(&path, None, limit));
            }
            texts.services_d.insert(name, text);
        }
        Ok(texts)
    }
}
