//! Staging snapshots: read from what people write, and kept sealed.

mod certificates;
mod copy;
mod spares;
mod store;
pub mod versa;
mod view;
mod yaml_form;

use std::path::Path;

use crate::config::MAX_BYTES;
use crate::config::input::{self, InvalidFile};
use crate::model::name::SnapshotName;
use crate::model::snapshot::{Credential, Snapshot};
pub use copy::{is_same_box, secret_key};
pub use store::{Snapshots, Store};
pub use versa::Supplied;
pub use view::View;
pub use yaml_form::{MAX_ENTRIES, check_wan};

pub struct Imported {
    pub snapshot: Snapshot,
    pub warnings: Vec<String>,
}

pub fn read_yaml(path: &Path) -> Result<Snapshot, InvalidFile> {
    yaml_form::parse(path, &input::read_text(path, MAX_BYTES)?)
}

/// A file to import, in whichever form it turned out to be.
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
    /// Reads the file only once, since it may be a pipe.
    pub fn open(path: &'a Path) -> Result<Self, InvalidFile> {
        let bytes = input::read_bytes(path, versa::MAX_BYTES)?;
        if versa::recognises(&input::decode(&bytes).0) {
            return Ok(Self::Versa(VersaFile { path, bytes }));
        }
        if bytes.len() as u64 > MAX_BYTES {
            return Err(input::too_large(path, MAX_BYTES));
        }
        Ok(Self::Yaml(YamlFile { path, text: input::text_of(path, &bytes)? }))
    }
}

impl YamlFile<'_> {
    /// Validates the snapshot, with the key files that it names.
    pub fn import(&self) -> Result<Imported, InvalidFile> {
        let snapshot = yaml_form::parse(self.path, &self.text)?;
        Ok(Imported { warnings: warnings(&snapshot), snapshot })
    }
}

impl VersaFile<'_> {
    pub fn import(&self, name: &SnapshotName, flags: &Supplied) -> Result<Imported, InvalidFile> {
        versa::parse(self.path, &input::decode(&self.bytes).0, name, flags)
    }
}

/// What works, but is unlikely to be what was meant.
pub fn warnings(snapshot: &Snapshot) -> Vec<String> {
    const WEAK: [&str; 11] = [
        "des", "3des", "null", "md5", "sha", "sha1", "modp768", "modp1024", "modp1536", "blowfish",
        "ecp192",
    ];
    let silent = snapshot.controllers.iter().filter(|controller| controller.alarm_url.is_none());
    let silent = silent.map(|controller| {
        format!("controller {} has no alarm_url, so it gets no alarms", controller.address)
    });
    let proposals = snapshot.proposals.ike.iter().chain(&snapshot.proposals.esp);
    let weak = proposals.filter_map(|proposal| {
        let weak: Vec<_> = proposal.split('-').filter(|word| WEAK.contains(word)).collect();
        (!weak.is_empty()).then(|| format!("proposal {proposal} is weak: {}", weak.join(", ")))
    });
    silent.chain(weak).chain(pasted_key(snapshot)).collect()
}

/// A key is taken as it is, but one copied from a web page may not be what it looks like.
fn pasted_key(snapshot: &Snapshot) -> Option<String> {
    let Credential::Psk(own) = &snapshot.credential else { return None };
    let remote = snapshot.controllers.iter().filter_map(|it| it.remote_psk.as_ref());
    let mut keys = remote.chain([own]).filter_map(|key| str::from_utf8(key.reveal()).ok());
    let unseen = keys.any(|key| key.contains(['\u{a0}', '\u{200b}', '\u{202f}', '\u{feff}']));
    unseen.then(|| "a key holds a no-break or zero-width space; retype it if it was pasted".into())
}

#[cfg(test)]
mod tests;
