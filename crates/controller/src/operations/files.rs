//! The operations that read or write all the branches' keys at once: export, import, backup and
//! restore.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::config::input::InvalidFile;

use super::call::Keys;
use super::{Call, Error, Method, Operation, Role};
use crate::config::ControllerConfig;
use crate::enrolment::{Branch, BranchId, Enrolment, FORMAT};
use crate::store::enrolment::Subset;
use crate::store::{backups, enrolment, ledgers, lists};

/// Returns all enrolled branches and their keys, for another controller to import.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Export {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Exported {
    pub export: String,
}

/// Merges the branches and revocations from another controller's export into this controller's
/// store.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// The text of an export.
    pub export: String,
    /// The name of the export's file, for use in error messages.
    #[serde(default)]
    pub file_name: String,
    /// Set this if the export was built from snapshot files. Only the branches whose keys the store
    /// does not know are then imported.
    #[serde(default)]
    pub from_snapshots: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Imported {
    pub changed: usize,
    pub revoked: usize,
    pub enrolled: usize,
}

/// Returns a consistent copy of the whole store, keys included, as a SQLite file.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Backup {
    pub file: PathBuf,
}

/// Restores the backup that is sent as the request's body. Keys that were issued or revoked after
/// the backup was made stay issued or revoked.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Restore {
    pub file: PathBuf,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Stored {
    /// How many branches are enrolled.
    pub enrolled: usize,
}

impl Operation for Export {
    type Output = Exported;
    const NAME: &str = "export";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "export");

    fn run(self, call: &mut Call) -> Result<Exported, Error> {
        let mut all = call.audited_source("exported every key")?.read(enrolment::whole)?;
        all.fit_pool(call.config())?;
        all.common.members.clear();
        Ok(Exported { export: String::from_utf8_lossy(&FORMAT.seal(&all)?).into() })
    }
}

impl Operation for Import {
    type Output = Imported;
    const NAME: &str = "import";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "import");

    fn run(self, call: &mut Call) -> Result<Imported, Error> {
        let path =
            Path::new(if self.file_name.is_empty() { "the import" } else { &self.file_name });
        let text = format!("{}\n", self.export.replace("\r\n", "\n").trim());
        let invalid =
            |why| InvalidFile::new(path, None, format!("this is no whole export: {why:#}"));
        let theirs: Enrolment = FORMAT.open(text.as_bytes()).map_err(invalid)?;
        let config = call.config();
        let who = &call.actor.who;
        let (imported, warnings) = call.write(|tx| {
            let merge = |own: &mut Enrolment| Ok(self.merge(config, own, theirs.clone())?);
            let ((imported, warnings, new), moved) =
                enrolment::change(tx, config, who, Subset::All, merge)?;
            // An import from snapshot files means that the earlier store was lost. That store may
            // have raised alerts that Alertmanager keeps until it gets a clear. Marking the
            // branches as restored makes the controller send those clears.
            let restored = if self.from_snapshots { &new[..] } else { &[] };
            ledgers::change(tx, config, restored, |_, ledger| ledger.record.is_restored = true)?;
            Ok((imported, [moved, warnings].concat()))
        })?;
        call.warnings.extend(warnings);
        call.settle(Keys::Ended)?;
        call.remember_given();
        Ok(imported)
    }
}

impl Import {
    /// Merges the imported enrolment `theirs` into `own`. Returns the counts for the reply, the
    /// warnings, and the ids of the branches that are new or changed.
    fn merge(
        &self,
        config: &ControllerConfig,
        own: &mut Enrolment,
        mut theirs: Enrolment,
    ) -> Result<(Imported, Vec<String>, Vec<BranchId>), Error> {
        let before = own.clone();
        if self.from_snapshots {
            // Skip each snapshot whose key the store already knows, even under another branch name.
            // The store has more data about that branch than the snapshot file does.
            let known: HashSet<_> = before.branches().flat_map(Branch::key_fingerprints).collect();
            let is_news = |key| !known.contains(&key) && !before.revoked.contains(&key);
            theirs.branches.retain(|_, branch| branch.key_fingerprints().all(is_news));
        }
        let merged = own.merge(theirs).map_err(Error::conflict)?;
        if let Some(clash) = merged.name_clashes.first() {
            return Err(Error::conflict(format!("nothing was imported: {clash}")));
        }
        let only_here = merged.only_here.iter().filter(|_| !self.from_snapshots);
        let mut warnings: Vec<_> =
            only_here.map(|name| format!("{name} is enrolled only here")).collect();
        warnings.extend(merged.warnings);
        warnings.extend(own.fit_pool(config).map_err(Error::conflict)?);
        let changed = own.branches().filter(|branch| before.get(&branch.name) != Some(branch));
        let changed: Vec<_> = changed.map(|branch| branch.id).collect();
        let revoked =
            before.branches().filter(|branch| own.revoked_branches.contains_key(&branch.id));
        let imported = Imported {
            changed: changed.len(),
            revoked: revoked.count(),
            enrolled: own.branches().len(),
        };
        Ok((imported, warnings, changed))
    }
}

impl Operation for Backup {
    type Output = Stored;
    const NAME: &str = "backup";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::PostFile, "backup");

    fn run(self, call: &mut Call) -> Result<Stored, Error> {
        if call.store().owns(&self.file) {
            let why = "this name belongs to the controller's own files; give the backup another";
            return Err(InvalidFile::new(&self.file, None, why).into());
        }
        if !self.file.parent().is_some_and(Path::is_dir) {
            return Err(InvalidFile::new(&self.file, None, "its directory does not exist").into());
        }
        let source = call.audited_source("made a backup, with every key")?;
        let has_content = self.file.metadata().is_ok_and(|file| file.len() > 0);
        if has_content && source.read(enrolment::is_empty)? {
            let why =
                "the store is empty, so this file is not overwritten; did you mean `restore`?";
            return Err(InvalidFile::new(&self.file, None, why).into());
        }
        backups::write(&source, &self.file)?;
        Ok(Stored { enrolled: source.read(lists::count_enrolled)? })
    }
}

impl Operation for Restore {
    type Output = Stored;
    const NAME: &str = "restore";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::PostFile, "restore");

    fn run(self, call: &mut Call) -> Result<Stored, Error> {
        call.require_reloaded()?;
        std::fs::File::open(&self.file)
            .map_err(|why| InvalidFile::new(&self.file, None, why.to_string()))?;
        let invalid = |why: anyhow::Error| {
            InvalidFile::new(
                &self.file,
                None,
                format!("this is no whole backup: {}", why.root_cause()),
            )
        };
        let backup = backups::open(&self.file, call.config()).map_err(invalid)?;
        call.warnings.extend(call.store().restore(&call.actor.who, &backup)?);
        call.settle(Keys::Ended)?;
        Ok(Stored { enrolled: call.store().database.read(lists::count_enrolled)? })
    }
}
