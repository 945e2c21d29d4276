//! The enrolled branches: each with its own identity, key and management IP.

pub mod audit;
pub mod authority;
mod boot_key;
mod branch;
pub mod csv;
mod id;
pub mod joining;
pub mod keys;
mod merge;
pub mod old_keys;
mod pool;
mod snapshots;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use authority::Authority;
pub use branch::{Branch, NamedKey, RevokedBranch};
pub use id::BranchId;
use old_keys::Withdrawal;
pub use pool::{Free, reserved};
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;
use vsup_host::store::sealed::Format;
use vsup_host::sys::clock;
use vsup_model::label::{Assignment, MAX_LABELS};
use vsup_model::name::Label;
use vsup_model::snapshot::{Controller, Credential, Identity, Snapshot};
use vsup_model::text::fingerprint;
use vsup_model::wan::{Budget, Wan};
use vsup_policy::alarm_queue::ConsumerKey;

use self::keys::{KeyKind, KeySource};
use crate::config::ControllerConfig;

/// The file format of an export.
pub const FORMAT: Format = Format { kind: "enrolment", version: 1 };

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    /// The branches by name in lower case, since charon compares identities without regard to case.
    pub branches: BTreeMap<String, Branch>,
    /// Fingerprints of revoked keys, so that an import neither misses nor undoes a revocation. Also
    /// holds a fingerprint of each revoked box's name and chassis id, so that enrolling from a
    /// spreadsheet does not bring the box back.
    pub revoked: BTreeSet<u64>,
    /// The highest management address that was ever given out. New ones are allocated above it, so
    /// that an address noted in an old support ticket does not lead to another box.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub highest: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Common::is_empty")]
    pub common: Common,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub revoked_branches: BTreeMap<BranchId, RevokedBranch>,
}

/// The part of the enrolment that belongs to the whole fleet, and not to one branch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Common {
    /// The certificate authority, which is made when the first certificate is needed.
    pub authority: Option<Authority>,
    /// The controllers that share the database, by address.
    pub members: BTreeMap<String, Member>,
    /// The identities of the join keys that are not revoked. An export has none, since a box joins
    /// where its key was made.
    #[serde(skip)]
    pub join_keys: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub controller: Controller,
    pub consumers: Vec<ConsumerKey>,
    /// Those of `consumers` that are told of acknowledgements.
    #[serde(default)]
    pub ack_takers: Vec<ConsumerKey>,
    /// The settings that all members must have alike, by their keys in the config.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
}

/// A request to enrol a branch or update an enrolled one. In an update, whatever the request leaves
/// out keeps its present value.
#[derive(Clone)]
pub struct Applicant {
    pub name: Label,
    pub chassis_id: Option<Label>,
    pub wans: Option<Vec<Wan>>,
    pub hub: bool,
    pub labels: Vec<Assignment>,
    /// Who makes the key, if the branch is new.
    pub source: KeySource,
}

impl Applicant {
    pub fn new(name: Label, chassis_id: Option<Label>) -> Self {
        Self {
            name,
            chassis_id,
            wans: None,
            hub: false,
            labels: Vec::new(),
            source: KeySource::Controller,
        }
    }
}

impl Common {
    /// The other controllers that share this controller's database. There are none if its config
    /// names no database.
    pub fn others(&self, config: &ControllerConfig) -> impl Iterator<Item = &Member> {
        let members = self.members.values().filter(|_| config.database.is_some());
        members.filter(|member| member.controller.address != config.own.address)
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Enrolment {
    pub fn branches(&self) -> impl ExactSizeIterator<Item = &Branch> {
        self.branches.values()
    }

    pub fn get(&self, name: &str) -> Option<&Branch> {
        self.branches.get(&name.to_lowercase())
    }

    pub fn insert(&mut self, branch: Branch) {
        self.branches.insert(branch.name.to_lowercase(), branch);
    }

    /// The branch of this name that was revoked last.
    pub fn last_revoked(&self, name: &str) -> Option<&RevokedBranch> {
        let name = name.to_lowercase();
        let named = self.revoked_branches.values().filter(|gone| gone.name.to_lowercase() == name);
        named.max_by_key(|gone| gone.revoked_at)
    }

    /// Gives an id to each branch that has none.
    pub fn give_ids(&mut self) {
        for branch in self.branches.values_mut().filter(|branch| branch.id == BranchId::default()) {
            branch.id = BranchId::of_first_key(&branch.key);
        }
    }

    /// Restores a branch from a snapshot that `enroll` wrote. A snapshot holds no labels, and does
    /// not say whether the branch is a hub.
    pub fn recover(
        &mut self,
        snapshot: Snapshot,
        management_ip: IpAddr,
        former_name: Option<Label>,
    ) -> Result<()> {
        let Snapshot { branch: name, chassis_id, id, credential, wans, .. } = snapshot;
        let Credential::Psk(key) = credential else {
            bail!("it has a certificate, whose authority only a backup or an export restores");
        };
        let mut former_names = BTreeSet::<Label>::new();
        // If the identity was not made from the present name, the branch has been renamed. Record
        // its former name, from which the identity was made.
        let id_name = id.split(['@', '+']).next().unwrap_or_default();
        if !Branch::slug(&name)
            .split('+')
            .next()
            .is_some_and(|stem| stem.eq_ignore_ascii_case(id_name))
        {
            former_names.extend(former_name.or(id_name.parse().ok()));
        }
        let branch = Branch::new(name, chassis_id, (id, key), management_ip);
        self.insert(Branch { wans, former_names, ..branch });
        Ok(())
    }

    /// Enrols a new branch, or updates the enrolled branch of that name. Safe to repeat: an
    /// enrolled branch keeps its key and its address.
    pub fn enrol(
        &mut self,
        config: &ControllerConfig,
        free: &mut Free,
        applicant: Applicant,
    ) -> Result<&Branch> {
        let Applicant { name, chassis_id, wans, hub, labels, source } = applicant;
        for budget in wans.iter().flatten().filter_map(|wan| wan.metered) {
            ensure!(
                budget >= Budget::LEAST_OFFERED,
                "metered: {budget} leaves days between check-ins, so it could not be corrected from \
                 here; write {} or more, or give the branch no WANs here and import them on the box",
                Budget::LEAST_OFFERED
            );
        }
        let name = self.as_enrolled(&name)?;
        let is_new = self.get(&name).is_none();
        let branch = match self.branches.entry(name.to_lowercase()) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(place) => {
                let chassis_id = chassis_id.clone().context("a new branch needs --chassis-id")?;
                let unused = Some(identity(config, &name)?);
                let unused = unused.filter(|id| !free.kept_ids.contains(&id.to_lowercase()));
                let credential = self.common.new_credential(config, &name, unused, source)?;
                place.insert(Branch::new(name.clone(), chassis_id, credential, free.take(config)?))
            }
        };
        ensure!(
            branch.name == name,
            "{} is enrolled, which differs from {name} only in case",
            branch.name
        );
        let before = branch.clone();
        branch.chassis_id = chassis_id.unwrap_or_else(|| branch.chassis_id.clone());
        branch.key_made_for = Some(before.key_holder().clone())
            .filter(|holder| *holder != branch.chassis_id && before.key_kind() != KeyKind::Awaited);
        branch.wans = wans.unwrap_or_else(|| branch.wans.clone());
        branch.hub |= hub;
        ensure!(
            !(branch.hub && branch.joins()),
            "a hub cannot join; it needs its snapshot as a file"
        );
        branch.labels.extend(labels.into_iter().map(|Assignment(name, value)| (name, value)));
        branch.labels.retain(|_, value| !value.is_empty());
        ensure!(branch.labels.len() <= MAX_LABELS, "a branch may have {MAX_LABELS} labels");
        if !is_new && *branch != before {
            branch.touch();
        }
        if is_new {
            self.highest = self.highest.max(Some(branch.management_ip));
        }
        Ok(branch)
    }

    /// Revokes the branch's keys. Its details are kept, so that `replace` can give it a new box.
    pub fn revoke(&mut self, name: &str) -> Result<Branch> {
        let branch = self.branches.remove(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        self.keep_as_revoked(branch.clone());
        Ok(branch)
    }

    fn keep_as_revoked(&mut self, mut branch: Branch) {
        self.revoked.extend(branch.fingerprints());
        branch.remember_keys(Withdrawal::Revoke);
        let revoked_at = clock::wall().after(branch.replaced_at.unwrap_or_default());
        let Branch {
            id,
            name,
            chassis_id,
            management_ip,
            wans,
            hub,
            labels,
            former_names,
            old_keys,
            ..
        } = branch;
        let revoked = RevokedBranch {
            id,
            name,
            chassis_id,
            management_ip,
            wans,
            hub,
            labels,
            former_names,
            old_keys,
            revoked_at,
        };
        self.revoked_branches.insert(id, revoked);
    }

    /// Whether the box with this chassis id was revoked, or replaced, under this name.
    pub fn has_revoked(&self, name: &str, chassis_id: &str) -> bool {
        self.revoked.contains(&box_fingerprint(name, chassis_id))
    }

    /// Renames a branch. Its key and identity stay, so its box needs no new snapshot.
    pub fn rename(&mut self, old: &str, new: &Label) -> Result<&Branch> {
        let branch = self.branches.remove(&old.to_lowercase());
        let mut branch = branch.with_context(|| format!("{old} is not enrolled"))?;
        let new = self.as_enrolled(new)?;
        ensure!(self.get(&new).is_none(), "{new} is enrolled already");
        if branch.name != new {
            branch.former_names.insert(std::mem::replace(&mut branch.name, new.clone()));
            branch.touch();
        }
        Ok(self.branches.entry(new.to_lowercase()).or_insert(branch))
    }

    /// Moves a branch to a new box with a new key, and revokes the old box. Safe to repeat. The
    /// identity is new too, so that calls from the old box can be recognised.
    pub fn replace(
        &mut self,
        config: &ControllerConfig,
        name: &str,
        chassis_id: &Label,
        source: KeySource,
    ) -> Result<&Branch> {
        if self.get(name).is_none() {
            return self.revive(config, name, chassis_id, source);
        }
        let branch = self.branches.get_mut(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        let has_new_key =
            matches!(source, KeySource::Box(key) if branch.key_kind() != KeyKind::OfTheBox(key));
        if branch.key_kind() == KeyKind::Awaited {
            // The branch has had no box to replace. Its place ends, so that it is taken only once.
            self.revoked.extend(branch.key_fingerprints());
            (branch.identity, branch.key) =
                self.common.new_credential(config, &branch.name, None, source)?;
            branch.chassis_id = chassis_id.clone();
            branch.touch();
        } else if branch.is_replaced_by(chassis_id)
            || has_new_key
            || (source == KeySource::BoxLater && !branch.joins())
        {
            branch.remember_keys(Withdrawal::Replace);
            // If the chassis id was edited ahead of the swap, revoke the box that has the key.
            if let Some(key_holder) = branch.key_made_for.take()
                && branch.chassis_id == *chassis_id
            {
                branch.chassis_id = key_holder;
            }
            self.revoked.extend(branch.fingerprints());
            (branch.identity, branch.key) =
                self.common.new_credential(config, &branch.name, None, source)?;
            branch.chassis_id = chassis_id.clone();
            branch.next = None;
            branch.boot = None;
            branch.replaced_at = Some(clock::wall().after(branch.replaced_at.unwrap_or_default()));
            branch.touch();
        }
        Ok(branch)
    }

    /// Enrols a revoked branch again, with the box `chassis_id` and a new key.
    fn revive(
        &mut self,
        config: &ControllerConfig,
        name: &str,
        chassis_id: &Label,
        source: KeySource,
    ) -> Result<&Branch> {
        let gone = self.last_revoked(name).cloned();
        let gone = gone.with_context(|| format!("{name} is not enrolled"))?;
        let is_free = config.pool.contains(&gone.management_ip)
            && self.branches().all(|other| other.management_ip != gone.management_ip);
        let address = if is_free { gone.management_ip } else { self.free(config).take(config)? };
        let credential = self.common.new_credential(config, &gone.name, None, source)?;
        let RevokedBranch {
            id, name, wans, hub, labels, former_names, old_keys, revoked_at, ..
        } = gone;
        let now = Some(clock::wall().after(revoked_at));
        let branch = Branch::new(name, chassis_id.clone(), credential, address);
        let branch = Branch {
            id,
            wans,
            hub,
            labels,
            former_names,
            old_keys,
            changed: now,
            replaced_at: now,
            ..branch
        };
        self.highest = self.highest.max(Some(address));
        self.revoked_branches.remove(&id);
        Ok(self.branches.entry(branch.name.to_lowercase()).or_insert(branch))
    }

    /// Returns the Unicode spelling of `name` under which the branch is enrolled. For a new branch,
    /// that is the composed form (NFC), in which an accented letter is one character.
    fn as_enrolled(&self, name: &Label) -> Result<Label> {
        ensure!(
            name.trim() == &**name && !name.contains(char::is_control),
            "the name has a control character, or a space at its end"
        );
        let [as_given, composed, decomposed] = spellings(name);
        let enrolled =
            [as_given, decomposed].into_iter().find(|spelling| self.get(spelling).is_some());
        enrolled.unwrap_or(composed).parse().map_err(anyhow::Error::msg)
    }

    /// Starts a key rotation by giving the branch a next key. If a rotation is already under way,
    /// its key is kept, since the branch may have stored that key already.
    pub fn rotate(&mut self, config: &ControllerConfig, name: &str) -> Result<&Branch> {
        let branch = self.branches.get_mut(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        ensure!(
            branch.key_kind() != KeyKind::Awaited,
            "{name} has no key yet, since its box has not joined"
        );
        if branch.next.is_none() {
            let (identity, key) =
                self.common.new_credential(config, &branch.name, None, branch.key_source())?;
            branch.next = Some(NamedKey { identity, key });
        }
        Ok(branch)
    }

    /// Completes a key rotation: revokes the old key and makes the next key the present one.
    /// Returns false, and changes nothing, unless `identity` is the next key's. Controllers that do
    /// not share a database each do this for themselves.
    pub fn finish_rotation(&mut self, name: &str, identity: &Identity) -> bool {
        let Some(branch) = self.branches.get_mut(&name.to_lowercase()) else { return false };
        let Some(next) = branch.next.take_if(|next| next.identity == *identity) else {
            return false;
        };
        self.revoked.insert(fingerprint(branch.key.reveal()));
        branch.remember_keys(Withdrawal::Rotate);
        branch.identity = next.identity;
        branch.key = next.key;
        true
    }
}

/// The domain that a controller with this id gives its branches' identities.
fn domain_of(id: &str) -> &str {
    let domain = id.rsplit('@').next().unwrap_or_default();
    let plain =
        !domain.is_empty() && domain.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    if plain { domain } else { "vsup.invalid" }
}

/// The identity `name@domain` that a new branch with a pre-shared key gets, unless that identity
/// has been used before.
pub fn plain_identity(config: &ControllerConfig, name: &str) -> String {
    format!("{}@{}", Branch::slug(name).to_lowercase(), domain_of(&config.own.id))
}

fn identity(config: &ControllerConfig, name: &str) -> Result<Identity> {
    let id = plain_identity(config, name);
    // Refuse an identity that equals a controller's id. charon accepts a key that belongs to either
    // end's id, so this branch's key would authenticate every branch.
    if std::iter::once(&config.own)
        .chain(&config.peers)
        .any(|controller| controller.id.eq_ignore_ascii_case(&id))
    {
        bail!("{name} would get the controller's own id; choose another name");
    }
    id.parse().map_err(anyhow::Error::msg)
}

/// Three Unicode spellings of `name` that look the same: as given, with each accented letter as one
/// character (NFC), and with accents as separate characters (NFD).
pub fn spellings(name: &str) -> [String; 3] {
    [name.to_owned(), name.nfc().collect(), name.nfd().collect()]
}

fn box_fingerprint(name: &str, chassis_id: &str) -> u64 {
    fingerprint(format!("{name}\0{chassis_id}").to_lowercase().nfc().collect::<String>())
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Enrolment);
}
