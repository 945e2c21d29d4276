//! Detects whether the file given to `vsup snapshot import` is YAML or a Versa configuration.

use std::path::Path;

use vsup_model::config::MAX_BYTES;
use vsup_model::config::input::{self, InvalidFile};
use vsup_model::config::snapshot_rules::{Imported, warnings};
use vsup_model::name::SnapshotName;
use vsup_rescue::snapshot::yaml_form;
use vsup_versa::Supplied;

/// The contents of a snapshot file to import, by the format that was detected.
pub enum Source<'a> {
    Yaml(YamlFile<'a>),
    Versa(VersaFile<'a>),
}

pub struct YamlFile<'a> {
    path: &'a Path,
    text: String,
}

pub struct VersaFile<'a> {
    path: &'a Path,
    bytes: Vec<u8>,
}

impl<'a> Source<'a> {
    /// Reads the file and detects its format. The contents are kept for parsing, because the file
    /// may be a pipe, which can be read only once.
    pub fn open(path: &'a Path) -> Result<Self, InvalidFile> {
        let bytes = input::read_bytes(path, vsup_versa::MAX_BYTES)?;
        if vsup_versa::recognises(&input::decode(&bytes).0) {
            return Ok(Self::Versa(VersaFile { path, bytes }));
        }
        if bytes.len() as u64 > MAX_BYTES {
            return Err(input::too_large(path, MAX_BYTES));
        }
        Ok(Self::Yaml(YamlFile { path, text: input::text_of(path, &bytes)? }))
    }
}

impl YamlFile<'_> {
    /// Parses and validates the snapshot, and reads the key files that it names.
    pub fn import(&self) -> Result<Imported, InvalidFile> {
        let snapshot = yaml_form::parse(self.path, &self.text)?;
        Ok(Imported { warnings: warnings(&snapshot), snapshot })
    }
}

impl VersaFile<'_> {
    pub fn import(&self, name: &SnapshotName, flags: &Supplied) -> Result<Imported, InvalidFile> {
        vsup_versa::parse(self.path, &input::decode(&self.bytes).0, name, flags)
    }
}
