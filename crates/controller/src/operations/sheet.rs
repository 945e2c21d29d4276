//! Enrols the rows of a spreadsheet.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::config::input::InvalidFile;
use vsup_model::text::shell_word;

use super::call::Keys;
use super::enrol::{printed_again, snapshot_text};
use super::{Actor, Call, Error, Method, Operation, Reach, Role};
use crate::config::ControllerConfig;
use crate::enrolment::audit::{AuditEntry, differences};
use crate::enrolment::csv::{Chosen, Sheet};
use crate::enrolment::{Branch, Common, Enrolment};
use crate::store::enrolment;
use crate::store::enrolment::Subset;

/// The most audit entries that one spreadsheet gets for enrolled branches whose keys it prints
/// again. Above this number, one summary entry is written instead, so that older entries are not
/// pushed out of the audit log.
const MAX_REPRINT_ENTRIES: usize = 100;

/// Enrols one branch for each row of a spreadsheet, or none if any row is wrong. Safe to repeat.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnrollSheet {
    /// The text of the CSV file.
    pub csv: String,
    /// The name of the CSV file, for use in error messages.
    #[serde(default)]
    pub file_name: String,
    /// Check the rows, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
    /// Make no keys, and admit each box once when it asks to join.
    #[serde(default)]
    pub join: bool,
    /// The heading of the column that holds a field, such as `{"branch": "Name"}`. An empty heading
    /// means that no column holds the field.
    #[serde(default)]
    pub columns: BTreeMap<String, String>,
    /// A description of the directory that the caller will write the snapshots to. The enrolment is
    /// refused if writing them would overwrite a file whose key may still be needed.
    pub out: Option<SnapshotDirectory>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotDirectory {
    pub path: String,
    /// The snapshot files that are already in the directory, by file name.
    pub files: BTreeMap<String, SnapshotFile>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotFile {
    /// For each pre-shared key in the file, the first 8 bytes of its SHA-256 hash, in hexadecimal.
    pub keys: Vec<String>,
    pub has_certificate: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct EnrolledSheet {
    pub rows: Vec<SheetRow>,
    /// How many enrolled branches the file does not list.
    pub unlisted: usize,
    /// How many rows were skipped because they name a revoked box, which stays revoked.
    pub revoked: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SheetRow {
    pub branch: String,
    pub chassis_id: String,
    pub management_ip: IpAddr,
    pub new: bool,
    /// What has changed, if the branch was enrolled already.
    pub changes: Vec<String>,
    /// The YAML text for `vsup snapshot import`. It is null in a dry run, and if the box joins.
    pub snapshot: Option<String>,
}

struct Applied {
    /// Each row's branch, with what has changed if it was enrolled already.
    branches: Vec<(Branch, Option<Vec<String>>)>,
    common: Common,
    unlisted: usize,
    revoked: usize,
    warnings: Vec<String>,
}

impl Operation for EnrollSheet {
    type Output = EnrolledSheet;
    const NAME: &str = "enroll_sheet";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "sheets");

    fn run(self, call: &mut Call) -> Result<EnrolledSheet, Error> {
        let config = call.config();
        let who = &call.actor.who;
        let path = Path::new(if self.file_name.is_empty() { "the sheet" } else { &self.file_name });
        let chosen = Chosen::new(&self.columns).map_err(Error::invalid)?;
        let sheet = Sheet::parse(path, &self.csv, &chosen)?;
        let actor = call.actor;
        let claims = sheet.names_and_chassis_ids();
        let apply =
            |enrolment: &mut Enrolment| self.apply(config, actor, path, sheet.clone(), enrolment);
        let applied = if self.dry_run {
            let mut trial = call.view(|tx, _| {
                actor.require_unclaimed(tx, claims.iter().copied())?;
                enrolment::whole(tx)
            })?;
            trial.fit_pool(config).map_err(Error::conflict)?;
            apply(&mut trial)?
        } else {
            let applied = call.change(Subset::All, &claims, Keys::Added, |enrolment| {
                let applied = apply(enrolment)?;
                let reprints = if self.join { Vec::new() } else { applied.reprints(who) };
                Ok((applied, reprints))
            })?;
            call.remember_given();
            applied
        };
        let Applied { branches, common, unlisted, revoked, warnings } = applied;
        call.warnings.extend(warnings);
        let row = |(branch, changes): (Branch, Option<Vec<String>>)| {
            Ok(SheetRow {
                snapshot: (!self.dry_run && !self.join)
                    .then(|| snapshot_text(&branch, config, &common))
                    .transpose()?
                    .flatten(),
                branch: branch.name.to_string(),
                chassis_id: branch.chassis_id.to_string(),
                management_ip: branch.management_ip,
                new: changes.is_none(),
                changes: changes.unwrap_or_default(),
            })
        };
        Ok(EnrolledSheet {
            rows: branches.into_iter().map(row).collect::<anyhow::Result<_>>()?,
            unlisted,
            revoked,
        })
    }
}

impl EnrollSheet {
    fn apply(
        &self,
        config: &ControllerConfig,
        actor: &Actor,
        path: &Path,
        sheet: Sheet,
        enrolment: &mut Enrolment,
    ) -> Result<Applied, Error> {
        let before = enrolment.clone();
        let enrolled = sheet.enrol(config, enrolment, self.join).map_err(|errors| {
            let summary = format!("nothing was enrolled; problems shown: {}", errors.len());
            Error {
                details: errors.iter().map(ToString::to_string).collect(),
                ..InvalidFile::new(path, None, summary).into()
            }
        })?;
        let scope = actor.scope(Self::ROLE);
        if !scope.is_whole_fleet() {
            actor.require_within_scope(&before, enrolment)?;
        }
        let in_scope = enrolment.branches().filter(|branch| scope.includes(&branch.labels)).count();
        let branches: Vec<_> =
            enrolled.names.iter().filter_map(|name| enrolment.get(name)).collect();
        if let Some(directory) = &self.out {
            directory.require_known_keys(&branches, &before)?;
        }
        let with_changes = |branch: &Branch| {
            (branch.clone(), before.get(&branch.name).map(|old| differences(old, branch)))
        };
        Ok(Applied {
            unlisted: in_scope.saturating_sub(branches.len()),
            branches: branches.into_iter().map(with_changes).collect(),
            common: enrolment.common.clone(),
            revoked: enrolled.revoked,
            warnings: enrolled.warnings,
        })
    }
}

impl Applied {
    fn reprints(&self, who: &str) -> Vec<AuditEntry> {
        let again =
            self.branches.iter().filter(|(branch, changes)| changes.is_some() && !branch.joins());
        match again.clone().count() {
            ..=MAX_REPRINT_ENTRIES => {
                again.filter_map(|(branch, _)| printed_again(who, branch)).collect()
            }
            count => vec![AuditEntry::about_fleet(
                who,
                format!("the keys of {count} branches were printed again"),
            )],
        }
    }
}

impl SnapshotDirectory {
    /// Fails if writing these branches' snapshot files would overwrite a key that the store does
    /// not know, or the key of another branch whose file is not being written. Such a file may be
    /// the last copy of its key: if the store is lost, keys are recovered from the snapshot files.
    fn require_known_keys(&self, branches: &[&Branch], before: &Enrolment) -> Result<(), Error> {
        let holders = before
            .branches()
            .flat_map(|branch| branch.key_fingerprints().map(move |key| (key, branch)));
        let holders: HashMap<_, _> = holders.collect();
        let written: HashSet<_> = branches.iter().map(|branch| branch.id).collect();
        let refuse = |why: String| Err(Error::conflict(format!("nothing was enrolled: {why}")));
        let mut strange = Vec::new();
        for name in branches.iter().map(|branch| file_name(&branch.name)) {
            let Some(file) = self.files.get(&name) else { continue };
            let path = Path::new(&self.path).join(name).display().to_string();
            // A file with a certificate can normally be overwritten, because the store's
            // certificate authority can issue another. If the store has no authority, the file must
            // be kept.
            if before.common.authority.is_none() && file.has_certificate {
                return refuse(format!(
                    "{path} holds a certificate, and this controller has no authority. If its state was lost, \
                     restore a backup or import an export; otherwise, choose another --out"
                ));
            }
            for key in file.keys.iter().map(|key| u64::from_str_radix(key, 16).unwrap_or_default())
            {
                match holders.get(&key) {
                    Some(holder) if !written.contains(&holder.id) => {
                        return refuse(format!(
                            "{path} holds the key of the branch that is now {}; list that branch too, or move the file",
                            holder.name
                        ));
                    }
                    None if !before.revoked.contains(&key) => strange.push(path.clone()),
                    Some(_) | None => {}
                }
            }
        }
        let Some(first) = strange.first() else { return Ok(()) };
        refuse(format!(
            "{} of the snapshots that are there, such as {first}, hold keys that this controller does not know. \
             If its state was lost, restore the keys with `vsup controller import {}`, and enrol again; \
             otherwise, choose another --out",
            strange.len(),
            shell_word(&self.path)
        ))
    }
}

/// The name of a branch's snapshot file.
pub fn file_name(branch: &str) -> String {
    format!("{}.yaml", Branch::slug(branch))
}
