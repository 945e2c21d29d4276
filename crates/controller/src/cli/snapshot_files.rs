//! The snapshots that `enroll` writes. If the store is lost, they are the last copies of the keys.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use vsup_host::cli::out;
use vsup_host::store::if_present;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::{MAX_BYTES, input};
use vsup_model::text::{fingerprint, shell_word};
use vsup_rescue::snapshot;
use vsup_rescue::snapshot::View;

use crate::config::ControllerConfig;
use crate::enrolment::{Branch, Common, Enrolment};

const ADDRESS_NOTE: &str = "# Management IP: ";

pub fn of(branch: &Branch, config: &ControllerConfig, common: &Common) -> Result<(View, String)> {
    let view = View::for_import(&branch.snapshot(config, common)?);
    let note =
        format!("{ADDRESS_NOTE}{}. This file holds the branch's key.\n", branch.management_ip);
    let yaml = note + &serde_yaml::to_string(&view)?;
    Ok((view, yaml))
}

pub fn path(directory: &Path, name: &str) -> PathBuf {
    directory.join(format!("{}.yaml", Branch::slug(name)))
}

/// Fails if writing these branches' files would destroy a key that the store has never had, or the last copy of one.
pub fn require_known_keys(
    directory: &Path,
    branches: &[&Branch],
    before: &Enrolment,
) -> Result<()> {
    let callers = before.branches().flat_map(Branch::current_and_next_credentials);
    let known: HashMap<_, _> =
        callers.map(|caller| (fingerprint(caller.key.reveal()), caller.name)).collect();
    let written: HashSet<_> = branches.iter().map(|branch| &branch.name).collect();
    let mut strange = Vec::new();
    for branch in out::with_progress("Checking the snapshots that are there", branches.iter()) {
        let file = path(directory, &branch.name);
        let bytes = if_present(std::fs::read(&file))
            .with_context(|| format!("cannot read {}", file.display()))?;
        // The keys are found line by line, not parsed, so that a damaged file is spared too.
        let text = input::decode(bytes.as_deref().unwrap_or_default()).0;
        // A certificate is made anew from the store, unless that has lost its authority.
        if before.common.authority.is_none() && text.contains("BEGIN CERTIFICATE") {
            bail!(
                "nothing was enrolled: {} holds a certificate, and this controller has no authority. If its \
                 state was lost, restore a backup or import an export; otherwise, choose another --out",
                file.display()
            );
        }
        let keys = text.lines().filter_map(|line| line.trim().strip_prefix("psk:"));
        for key in keys.map(|key| fingerprint(key.trim().trim_matches(['\'', '"']))) {
            match known.get(&key) {
                Some(holder) if !written.contains(holder) => bail!(
                    "nothing was enrolled: {} holds the key of the branch that is now {holder}; list that branch too, or move the file",
                    file.display()
                ),
                None if !before.revoked.contains(&key) => strange.push(file.clone()),
                Some(_) | None => {}
            }
        }
    }
    if let Some(first) = strange.first() {
        bail!(
            "nothing was enrolled: {} of the snapshots that are there, such as {}, hold keys that this \
             controller does not know. If its state was lost, restore the keys with `vsup controller \
             import {}`, and enrol again; otherwise, choose another --out",
            strange.len(),
            first.display(),
            shell_word(&directory.to_string_lossy())
        );
    }
    Ok(())
}

pub fn recover(directory: &Path) -> Result<Enrolment> {
    let entries =
        directory.read_dir().with_context(|| format!("cannot read {}", directory.display()))?;
    let mut files: Vec<_> = entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "yaml"));
    ensure!(!files.is_empty(), "{} holds no snapshot", directory.display());
    // A renamed branch has left a file under its old name too.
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
