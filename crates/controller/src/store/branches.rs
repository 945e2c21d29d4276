//! Reads and writes the `branches` table, together with each branch's labels and old keys.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vsup_model::label::{LabelName, Labels, folded};
use vsup_model::name::Label;
use vsup_model::snapshot::{Identity, Psk};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_model::wan::Wan;

use super::sql::{Damaged, Tx};
use super::{fleet, search};
use crate::enrolment::keys::KeyKind;
use crate::enrolment::old_keys::OldKey;
use crate::enrolment::{Branch, BranchId, NamedKey, RevokedBranch};
use crate::policy::ledger::Kind;

const COLUMNS: &str = "id, kind, hub_id, name, former_names, chassis_id, key_made_for,
    management_ip, is_hub, wans, identity, secret, next_identity, next_secret, changed_at,
    replaced_at, revoked_at, boot_key, checksum";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BranchRow {
    pub id: BranchId,
    pub kind: Kind,
    pub hub_id: Option<BranchId>,
    pub name: String,
    former_names: BTreeSet<Label>,
    pub chassis_id: String,
    key_made_for: Option<Label>,
    pub management_ip: Option<IpAddr>,
    pub is_hub: bool,
    pub wans: Vec<Wan>,
    pub identity: Option<Identity>,
    secret: Option<Psk>,
    pub next_identity: Option<Identity>,
    next_secret: Option<Psk>,
    boot_key: Option<NamedKey>,
    changed_at: Option<WallTime>,
    pub replaced_at: Option<WallTime>,
    pub revoked_at: Option<WallTime>,
    checksum: i64,
    #[serde(skip)]
    pub labels: Labels,
    #[serde(skip)]
    pub old_keys: Vec<OldKey>,
}

/// A branch's row as it is written to the table: its own fields, plus the columns for searching and
/// sorting that are computed from them, and the revision of the write.
#[derive(Serialize)]
struct Written<'a> {
    #[serde(flatten)]
    row: &'a BranchRow,
    name_key: String,
    chassis_key: String,
    address_key: String,
    is_listed: bool,
    search_text: String,
    enrolled_revision: i64,
    revision: i64,
}

#[derive(Deserialize)]
struct StoredLabel {
    branch_id: BranchId,
    name: LabelName,
    value: String,
}

#[derive(Serialize)]
struct LabelRow {
    branch_id: BranchId,
    name: LabelName,
    value: String,
    value_key: String,
    is_listed: bool,
}

#[derive(Serialize, Deserialize)]
struct OldKeyRow {
    branch_id: BranchId,
    place: usize,
    #[serde(flatten)]
    key: OldKey,
}

/// Loads the branches with these ids, in the order of the ids. An unknown id is skipped.
pub fn load(tx: &Tx, ids: &[BranchId]) -> Result<Vec<BranchRow>> {
    let select = format!("SELECT {COLUMNS} FROM branches WHERE id = $1");
    let rows = tx.select_each(&select, ids)?;
    let labels =
        tx.select_each("SELECT branch_id, name, value FROM labels WHERE branch_id = $1", ids)?;
    let old_keys = "SELECT * FROM old_keys WHERE branch_id = $1 ORDER BY place";
    completed(tx, rows, labels, tx.select_each(old_keys, ids)?)
}

/// Hands every branch to `take`, a page at a time.
pub fn for_each_page(tx: &Tx, mut take: impl FnMut(Vec<BranchRow>)) -> Result<()> {
    let select = format!("SELECT {COLUMNS} FROM branches WHERE id > $1 ORDER BY id LIMIT 1000");
    let of_page = "WHERE branch_id > $1 AND branch_id <= $2";
    let mut after = BranchId::from_bytes(i64::MIN.to_be_bytes());
    loop {
        let rows: Vec<BranchRow> = tx.select(&select, after)?;
        let Some(last) = rows.last().map(|row| row.id) else { return Ok(()) };
        let range = (std::mem::replace(&mut after, last), last);
        let labels = format!("SELECT branch_id, name, value FROM labels {of_page}");
        let old_keys = format!("SELECT * FROM old_keys {of_page} ORDER BY place");
        take(completed(tx, rows, tx.select(&labels, range)?, tx.select(&old_keys, range)?)?);
    }
}

fn completed(
    tx: &Tx,
    mut rows: Vec<BranchRow>,
    labels: Vec<StoredLabel>,
    old_keys: Vec<OldKeyRow>,
) -> Result<Vec<BranchRow>> {
    let mut by_id: HashMap<_, _> = rows.iter_mut().map(|row| (row.id, row)).collect();
    for label in labels {
        let row = by_id.get_mut(&label.branch_id).ok_or(Damaged)?;
        row.labels.insert(label.name, label.value);
    }
    for old in old_keys {
        by_id.get_mut(&old.branch_id).ok_or(Damaged)?.old_keys.push(old.key);
    }
    let is_altered = |row: &BranchRow| row.kind == Kind::Enrolled && row.checksum != row.hash();
    if !tx.is_postgres() && rows.iter().any(is_altered) {
        return Err(Damaged.into());
    }
    Ok(rows)
}

/// Returns the ids of the branches whose rows meet the SQL `condition`.
pub fn ids(tx: &Tx, condition: &str, parameters: impl Serialize) -> Result<Vec<BranchId>> {
    tx.select(&format!("SELECT id FROM branches WHERE {condition}"), parameters)
}

/// Returns the ids of all branches with this name, ignoring case. The enrolled branch comes first,
/// then any branch that a hub relays for, then the revoked ones, the latest revoked first.
pub fn named(tx: &Tx, name: &str) -> Result<Vec<BranchId>> {
    let condition = "name_key = $1 ORDER BY revoked_at DESC NULLS FIRST, kind, name <> $2";
    let key = name.to_lowercase();
    let found = ids(tx, condition, (&key, name))?;
    if !tx.is_postgres() {
        // Damage to an index hides a row with no error. A second index has each enrolled branch,
        // which must be found by its name and by its id.
        let enrolled = "SELECT (SELECT id FROM branches WHERE id = own.id AND +rowid = own.rowid)
            FROM branches own INDEXED BY one_branch_for_a_name
            WHERE name_key = $1 AND secret IS NOT NULL";
        let enrolled: Vec<Option<BranchId>> = tx.select(enrolled, &key)?;
        ensure!(enrolled.iter().all(|id| id.is_some_and(|id| found.contains(&id))), Damaged);
    }
    Ok(found)
}

/// Returns the names of the revoked branches whose rows changed after the database's `revision`. A
/// name that a branch in service has now is left out.
pub fn names_revoked_after(tx: &Tx, revision: i64) -> Result<std::collections::HashSet<String>> {
    let select = "SELECT name FROM branches gone WHERE revision > $1 AND revoked_at IS NOT NULL
        AND NOT EXISTS (SELECT 1 FROM branches WHERE name_key = gone.name_key AND is_listed)";
    Ok(tx.select(select, revision)?.into_iter().collect())
}

pub fn save(tx: &Tx, mut rows: Vec<BranchRow>) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    for row in &mut rows {
        row.checksum = row.hash();
    }
    let revision = fleet::revision(tx)?;
    let ids = || rows.iter().map(|row| row.id);
    // Names and addresses must be unique, and two of the rows may be swapping theirs. So first give
    // each row a placeholder name and address, made from its id.
    let vacate = "UPDATE branches SET name_key = ' ' || id, address_key = ' ' || id WHERE id = $1";
    tx.execute_each(vacate, ids())?;
    tx.upsert("branches", "id", rows.iter().map(|row| row.written(revision)))?;

    tx.execute_each("DELETE FROM labels WHERE branch_id = $1", ids())?;
    let labels = rows.iter().flat_map(|row| {
        row.labels.clone().into_iter().map(|(name, value)| LabelRow {
            branch_id: row.id,
            name,
            value_key: folded(&value),
            value,
            is_listed: row.is_listed(),
        })
    });
    tx.insert_new("labels", labels)?;

    tx.execute_each("DELETE FROM old_keys WHERE branch_id = $1", ids())?;
    let old_keys = rows.iter().flat_map(|row| {
        let keys = row.old_keys.iter().cloned().enumerate();
        keys.map(|(place, key)| OldKeyRow { branch_id: row.id, place, key })
    });
    tx.insert_new("old_keys", old_keys)
}

/// Works out anew the keys by which these branches and their labels are found, for a migration.
pub fn rewrite_search_keys(tx: &Tx, ids: &[BranchId]) -> Result<()> {
    let rows = load(tx, ids)?;
    let texts = rows.iter().map(|row| (row.id, row.search_text()));
    tx.execute_each("UPDATE branches SET search_text = $2 WHERE id = $1", texts)?;
    let keys = rows
        .iter()
        .flat_map(|row| row.labels.iter().map(|(name, value)| (row.id, name, folded(value))));
    tx.execute_each("UPDATE labels SET value_key = $3 WHERE branch_id = $1 AND name = $2", keys)
}

/// A branch that was enrolled in this fleet, as opposed to one that a hub relays for. It is either
/// still in service or revoked.
pub enum Enrolled {
    Live(Branch),
    Revoked(RevokedBranch),
}

impl BranchRow {
    /// Makes a row for something that has alarms but is not enrolled here. With `hub_id`, that is a
    /// branch whose alarms the hub relays. Without, it is a member of the fleet, or a group of
    /// branches that fell silent together and share one alarm.
    pub fn unenrolled(hub_id: Option<BranchId>, name: &str) -> Self {
        Self {
            id: BranchId::of_unenrolled(hub_id, name),
            kind: if hub_id.is_some() { Kind::Relayed } else { Kind::Group },
            hub_id,
            name: name.to_owned(),
            ..Self::default()
        }
    }

    pub fn relayed(
        hub: BranchId,
        (name, chassis_id): (&str, &str),
        management_ip: Option<IpAddr>,
        labels: &Labels,
    ) -> Self {
        let named = Self::unenrolled(Some(hub), name);
        Self { chassis_id: chassis_id.into(), management_ip, labels: labels.clone(), ..named }
    }

    pub fn into_enrolled(self) -> Result<Enrolled> {
        let parse = |text: &str| text.parse::<Label>().ok().context(Damaged);
        let name = parse(&self.name)?;
        let chassis_id = parse(&self.chassis_id)?;
        let management_ip = self.management_ip.context(Damaged)?;
        let Self { id, wans, is_hub: hub, labels, former_names, old_keys, .. } = self;
        let Some((identity, key)) = self.identity.zip(self.secret) else {
            return Ok(Enrolled::Revoked(RevokedBranch {
                id,
                name,
                chassis_id,
                management_ip,
                wans,
                hub,
                labels,
                former_names,
                old_keys,
                revoked_at: self.revoked_at.context(Damaged)?,
            }));
        };
        let next = self.next_identity.zip(self.next_secret);
        Ok(Enrolled::Live(Branch {
            id,
            name,
            chassis_id,
            identity,
            key,
            management_ip,
            wans,
            hub,
            changed: self.changed_at,
            replaced_at: self.replaced_at,
            next: next.map(|(identity, key)| NamedKey { identity, key }),
            boot: self.boot_key,
            labels,
            former_names,
            key_made_for: self.key_made_for,
            old_keys,
        }))
    }

    pub fn key_kind(&self) -> Option<KeyKind> {
        self.secret.as_ref().map(KeyKind::of)
    }

    fn is_listed(&self) -> bool {
        self.kind != Kind::Group && self.revoked_at.is_none()
    }

    fn hash(&self) -> i64 {
        let keys = (&self.identity, &self.secret, &self.next_identity, &self.next_secret);
        let names = (&self.name, &self.former_names, &self.chassis_id, &self.labels);
        let place = (self.management_ip, &self.wans, self.is_hub);
        let all = (self.id, keys, names, place, self.replaced_at, self.revoked_at);
        let mut bytes = serde_json::to_vec(&all).unwrap_or_default();
        if let Some(boot_key) = &self.boot_key {
            bytes.extend(serde_json::to_vec(boot_key).unwrap_or_default());
        }
        fingerprint(bytes).cast_signed()
    }

    pub fn was_called(&self, name: &str) -> bool {
        self.former_names.iter().any(|former| former.to_lowercase() == name.to_lowercase())
    }

    fn search_text(&self) -> String {
        let address = self.management_ip.map(|address| address.to_string());
        let words = [&self.name, &self.chassis_id].into_iter().chain(self.labels.values());
        let mut words: Vec<_> = words.chain(&address).map(String::as_str).collect();
        words.extend(self.former_names.iter().map(|name| &**name));
        search::key(&words.join(" "))
    }

    fn written(&self, revision: i64) -> Written<'_> {
        Written {
            row: self,
            name_key: self.name.to_lowercase(),
            chassis_key: self.chassis_id.to_lowercase(),
            address_key: address_key(self.management_ip),
            is_listed: self.is_listed(),
            search_text: self.search_text(),
            enrolled_revision: revision,
            revision,
        }
    }
}

impl From<&Branch> for BranchRow {
    fn from(branch: &Branch) -> Self {
        Self {
            id: branch.id,
            name: branch.name.to_string(),
            former_names: branch.former_names.clone(),
            chassis_id: branch.chassis_id.to_string(),
            key_made_for: branch.key_made_for.clone(),
            management_ip: Some(branch.management_ip),
            is_hub: branch.hub,
            wans: branch.wans.clone(),
            identity: Some(branch.identity.clone()),
            secret: Some(branch.key.clone()),
            next_identity: branch.next.as_ref().map(|next| next.identity.clone()),
            next_secret: branch.next.as_ref().map(|next| next.key.clone()),
            boot_key: branch.boot.clone(),
            changed_at: branch.changed,
            replaced_at: branch.replaced_at,
            labels: branch.labels.clone(),
            old_keys: branch.old_keys.clone(),
            ..Self::default()
        }
    }
}

impl From<&RevokedBranch> for BranchRow {
    fn from(branch: &RevokedBranch) -> Self {
        Self {
            id: branch.id,
            name: branch.name.to_string(),
            former_names: branch.former_names.clone(),
            chassis_id: branch.chassis_id.to_string(),
            management_ip: Some(branch.management_ip),
            is_hub: branch.hub,
            wans: branch.wans.clone(),
            revoked_at: Some(branch.revoked_at),
            labels: branch.labels.clone(),
            old_keys: branch.old_keys.clone(),
            ..Self::default()
        }
    }
}

/// Encodes an IP address as text whose alphabetical order is the addresses' numerical order.
fn address_key(address: Option<IpAddr>) -> String {
    match address {
        Some(IpAddr::V4(address)) => format!("4{:08x}", address.to_bits()),
        Some(IpAddr::V6(address)) => format!("6{:032x}", address.to_bits()),
        None => String::new(),
    }
}
