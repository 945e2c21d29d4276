//! Reads the snapshot files that `enroll` writes. If the controller's store is lost, these files
//! are the last copies of the branches' keys.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use vsup_host::cli::out;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::{MAX_BYTES, input};
use vsup_model::text::fingerprint;
use vsup_rescue::snapshot;

use crate::enrolment::Enrolment;
use crate::operations::enrol::ADDRESS_NOTE;
use crate::operations::sheet::{SnapshotDirectory, SnapshotFile};

/// Lists the snapshot files in the directory with the fingerprints of their keys, but not the keys
/// themselves. The controller uses the list to refuse an enrolment that would overwrite a needed
/// key.
pub fn survey(directory: &Path) -> Result<SnapshotDirectory> {
    let mut files = BTreeMap::new();
    let present = if directory.exists() { snapshots_in(directory)? } else { Vec::new() };
    for file in out::with_progress("Checking the snapshots that are there", present.iter()) {
        let bytes =
            std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        // Search the lines for keys instead of parsing the YAML, so that a key in a damaged file is
        // also found and protected from being overwritten.
        let text = input::decode(&bytes).0;
        let keys = text.lines().filter_map(|line| line.trim().strip_prefix("psk:"));
        let keys =
            keys.map(|key| format!("{:016x}", fingerprint(key.trim().trim_matches(['\'', '"']))));
        let described = SnapshotFile {
            keys: keys.collect(),
            has_certificate: text.contains("BEGIN CERTIFICATE"),
        };
        files
            .insert(file.file_name().unwrap_or_default().to_string_lossy().into_owned(), described);
    }
    Ok(SnapshotDirectory { path: directory.display().to_string(), files })
}

fn snapshots_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        directory.read_dir().with_context(|| format!("cannot read {}", directory.display()))?;
    let mut files: Vec<_> = entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "yaml"));
    Ok(files)
}

pub fn recover(directory: &Path) -> Result<Enrolment> {
    let mut files = snapshots_in(directory)?;
    ensure!(!files.is_empty(), "{} holds no snapshot", directory.display());
    // Read the oldest files first. A renamed branch may have files under both its names, and the
    // newer file must replace the older one.
    files.sort_by_cached_key(|file| file.metadata().and_then(|metadata| metadata.modified()).ok());
    let mut enrolment = Enrolment::default();
    let mut holders = HashMap::new();
    for file in out::with_progress("Reading snapshots", files.iter()) {
        let text = input::read_text(file, MAX_BYTES)?;
        let note = text.lines().find_map(|line| line.strip_prefix(ADDRESS_NOTE)?.split_once(". "));
        let address = note.and_then(|(address, _)| address.parse().ok());
        let address = address.ok_or_else(|| {
            InvalidFile::new(file, None, "it names no management IP, so `enroll` did not write it")
        })?;
        let snapshot = snapshot::read_yaml(file)?;
        let earlier = holders.insert(address, snapshot.branch.clone());
        if let Some(earlier) = &earlier {
            out::warnings(&[format!(
                "{earlier} is left out, since the later {} has its address",
                snapshot.branch
            )]);
            enrolment.branches.remove(&earlier.to_lowercase());
        }
        enrolment
            .recover(snapshot, address, earlier)
            .map_err(|why| InvalidFile::new(file, None, why))?;
    }
    out::warnings(&[
        "snapshots hold no labels, no --hub and no revocations; enrol and revoke again for those"
            .into(),
    ]);
    Ok(enrolment)
}
