//! Sealed files: JSON under a header with its kind, its format version and a checksum.
//!
//! ```text
//! vsup KIND VERSION SHA-256
//! JSON
//! ```
//!
//! The checksum covers the kind, the version and the JSON. Each file is kept twice, and each copy
//! repairs the other.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::atomic::{Durability, PRIVATE};
use super::{atomic, freeze, held};

pub const COPY_SUFFIXES: [&str; 2] = [".a", ".b"];

#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub kind: &'static str,
    pub version: u32,
}

#[derive(Clone, Debug)]
pub struct Sealed {
    format: Format,
    /// The paths of the file's copies, in the order in which they are written. If a write is
    /// interrupted, the first valid copy is therefore the newest.
    copies: Vec<PathBuf>,
    durability: Durability,
    is_held: bool,
}

impl Format {
    pub fn seal(self, value: &impl Serialize) -> Result<Vec<u8>> {
        let json = serde_json::to_string(value)?;
        let label = format!("vsup {} {}", self.kind, self.version);
        Ok(format!("{label} {}\n{json}\n", checksum(&label, &json)).into_bytes())
    }

    pub fn open<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T> {
        let (label, json) = verified(bytes).context("it is cut short or altered")?;
        let version = label.strip_prefix(&format!("vsup {} ", self.kind));
        let version: u32 = version.context("it holds something else")?.parse()?;
        ensure!(version <= self.version, "a later vsup wrote it, in format {version}");
        // Report only the position of the error, since the JSON parser's own message may quote a
        // secret key.
        serde_json::from_str(json).map_err(|error| anyhow!("it is invalid at {}", error.column()))
    }
}

fn verified(bytes: &[u8]) -> Option<(&str, &str)> {
    let (header, json) = std::str::from_utf8(bytes).ok()?.strip_suffix('\n')?.split_once('\n')?;
    let (label, sum) = header.rsplit_once(' ')?;
    (sum == checksum(label, json)).then_some((label, json))
}

fn checksum(label: &str, json: &str) -> String {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    digest.update(label.as_bytes());
    digest.update(json.as_bytes());
    hex::encode(digest.finish())
}

impl Sealed {
    pub fn durable(format: Format, path: &Path) -> Self {
        let copies = COPY_SUFFIXES.map(|suffix| atomic::with_suffix(path, suffix)).into();
        Self { format, copies, durability: Durability::PowerCut, is_held: true }
    }

    /// A sealed file with only one copy, for data that is already stored twice elsewhere.
    pub fn single(format: Format, path: &Path) -> Self {
        Self {
            format,
            copies: vec![path.to_owned()],
            durability: Durability::PowerCut,
            is_held: false,
        }
    }

    /// Returns a sealed file that is not synced to disk, for data that need not survive a reboot.
    /// It still has two copies, because such files record running processes: if a record were lost,
    /// the next vsup would start a second process beside the first.
    pub fn for_this_boot(format: Format, path: &Path) -> Self {
        let copies = vec![path.to_owned(), atomic::with_suffix(path, ".b")];
        Self { format, copies, durability: Durability::ThisBoot, is_held: true }
    }

    /// Stops vsup from rewriting this file from memory if it is deleted. Use this for a file that
    /// is large, or that others may remove or move.
    pub fn not_held(self) -> Self {
        Self { is_held: false, ..self }
    }

    pub fn write(&self, value: &impl Serialize) -> Result<()> {
        let bytes = self.format.seal(value)?;
        self.hold(&bytes);
        let outcomes = self.copies.iter().map(|copy| self.write_copy(copy, &bytes));
        outcomes.reduce(Result::and).unwrap_or(Ok(()))
    }

    /// Reads the value, or returns `None` if it was never written. Repairs a copy that differs, if
    /// the disk is writable.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let contents: Vec<_> = self.copies.iter().map(std::fs::read).collect();
        let sound = contents.iter().flatten().find(|bytes| verified(bytes).is_some());
        let Some(sound) = sound else {
            for (copy, content) in self.copies.iter().zip(contents) {
                let context = || format!("cannot read {}", copy.display());
                let is_absent = super::if_present(content).with_context(context)?.is_none();
                ensure!(is_absent, "{}: it is cut short or altered", context());
            }
            return Ok(None);
        };
        let first = &self.copies[0];
        let value = self.format.open(sound).context(format!("cannot read {}", first.display()))?;
        self.hold(sound);
        for (copy, content) in self.copies.iter().zip(&contents) {
            if content.as_ref().ok() != Some(sound) {
                match self.write_copy(copy, sound) {
                    Ok(()) => tracing::warn!("healed {} from its other copy", copy.display()),
                    Err(error) => tracing::warn!("cannot heal a damaged copy: {error:#}"),
                }
            }
        }
        Ok(Some(value))
    }

    pub fn remove(&self) -> Result<()> {
        for copy in &self.copies {
            held::release(copy);
        }
        for copy in self.copies.iter().rev() {
            self.ensure_thawed(copy)?;
            let context = || format!("cannot remove {}", copy.display());
            atomic::remove_if_present(copy).with_context(context)?;
            if self.durability == Durability::PowerCut {
                atomic::sync_parent(copy).with_context(context)?;
            }
        }
        Ok(())
    }

    fn hold(&self, bytes: &[u8]) {
        if self.is_held {
            held::hold(&self.copies, bytes);
        }
    }

    fn ensure_thawed(&self, copy: &Path) -> Result<()> {
        if self.durability == Durability::PowerCut { freeze::ensure_thawed(copy) } else { Ok(()) }
    }

    fn write_copy(&self, copy: &Path, bytes: &[u8]) -> Result<()> {
        self.ensure_thawed(copy)?;
        if let Some(parent) = copy.parent() {
            atomic::make_dir(parent, 0o700, self.durability)?;
        }
        atomic::replace(copy, bytes, PRIVATE, self.durability)
    }
}

/// The `make fuzz` target for this parser. Panics if `input` violates one of the parser's
/// invariants.
pub fn fuzz(input: &[u8]) {
    let format = Format { kind: "test", version: 1 };
    let _ = format.open::<serde_json::Value>(input);
    // A fuzzer cannot guess a valid checksum, so also test the input with the right checksum added.
    let text = String::from_utf8_lossy(input);
    let (label, json) = text.split_once('\n').unwrap_or_default();
    let mut sealed = format!("{label} {}\n{json}\n", checksum(label, json)).into_bytes();
    assert_eq!(verified(&sealed), Some((label, json)));
    let _ = format.open::<serde_json::Value>(&sealed);
    let at = vsup_model::text::fingerprint(input) as usize % sealed.len();
    sealed[at] ^= 1;
    assert!(verified(&sealed).is_none());
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: Format = Format { kind: "test", version: 1 };

    #[test]
    fn any_damage_to_one_copy_is_healed_from_the_other() {
        let dir = tempfile::tempdir().unwrap();
        let sealed = Sealed::durable(FORMAT, &dir.path().join("file"));
        sealed.write(&"value").unwrap();
        let good = std::fs::read(&sealed.copies[0]).unwrap();
        let cut = (0..good.len()).map(|length| good[..length].to_vec());
        let altered = (0..good.len()).map(|at| {
            let mut bytes = good.clone();
            bytes[at] ^= 1;
            bytes
        });
        for (damaged, copy) in cut.chain(altered).zip(sealed.copies.iter().cycle()) {
            std::fs::write(copy, damaged).unwrap();
            assert_eq!(sealed.read::<String>().unwrap().as_deref(), Some("value"));
            assert_eq!(std::fs::read(copy).unwrap(), good);
        }
    }

    #[test]
    fn two_damaged_copies_are_an_error_and_no_copies_are_none() {
        let dir = tempfile::tempdir().unwrap();
        let sealed = Sealed::durable(FORMAT, &dir.path().join("file"));
        assert_eq!(sealed.read::<String>().unwrap(), None);
        for copy in &sealed.copies {
            std::fs::write(copy, "").unwrap();
        }
        assert!(sealed.read::<String>().is_err());
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let later = Format { version: 2, ..FORMAT }.seal(&"value").unwrap();
        let error = FORMAT.open::<String>(&later).unwrap_err();
        assert_eq!(error.to_string(), "a later vsup wrote it, in format 2");
    }
}
