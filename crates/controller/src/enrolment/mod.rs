//! The enrolled branches: each with its own identity, key and management IP.

pub mod audit;
pub mod authority;
pub mod csv;
mod merge;
pub mod old_keys;
mod pool;
mod snapshots;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use authority::Authority;
use old_keys::{OldKey, RevokedBranch, Withdrawal};
pub use pool::{Free, reserved};
use ring::rand::SecureRandom;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;
use vsup_host::store::sealed::Format;
use vsup_host::sys::clock;
use vsup_model::check_in::CheckIn;
use vsup_model::label::{Assignment, Labels, MAX_LABELS};
use vsup_model::name::Label;
use vsup_model::snapshot::{Controller, Credential, Identity, Psk, Snapshot, Wan};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;
use vsup_policy::alarm_queue::ConsumerKey;

use crate::config::{Auth, ControllerConfig};

/// The file format of an export.
pub const FORMAT: Format = Format { kind: "enrolment", version: 1 };
/// Marks a key from which a certificate's is derived. The mark is in the key itself, so it survives
/// an export through a controller that knows no certificates.
const CERTIFIED: &str = "ed25519:";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    /// The branches by name in lower case, since charon compares identities without regard to case.
    pub branches: BTreeMap<String, Branch>,
    /// Fingerprints of revoked keys, so that an import neither misses nor undoes a revocation.
    /// Revoked boxes have one too, so that a spreadsheet does not enrol them again.
    pub revoked: BTreeSet<u64>,
    /// The highest address that was ever given out. New ones are allocated above it, so that an
    /// address in an old ticket does not lead to another box.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub highest: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Common::is_empty")]
    pub common: Common,
}

/// What all branches have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Common {
    /// The certificate authority, which is made when the first certificate is needed.
    pub authority: Option<Authority>,
    /// The controllers that share the database, by address.
    pub members: BTreeMap<String, Member>,
    /// The latest revocations, the oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub revoked_branches: Vec<RevokedBranch>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub controller: Controller,
    pub consumers: Vec<ConsumerKey>,
    /// The settings that all members must have alike, by their keys in the config.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub name: Label,
    pub chassis_id: Label,
    pub id: Identity,
    pub key: Psk,
    pub management_ip: IpAddr,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wans: Vec<Wan>,
    /// Whether the branch may relay the alarms of branches that are not enrolled here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hub: bool,
    /// When it was last changed, if ever. Of two copies, an import keeps the later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<WallTime>,
    /// The new key of a rotation. It works beside the present key, until the branch has stored it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<NextKey>,
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The names before any rename. The box may still call itself by one of them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_names: BTreeSet<Label>,
    /// The chassis that its key was made for, if the chassis id has been edited since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_made_for: Option<Label>,
    /// The branch's latest withdrawn keys, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub old_keys: Vec<OldKey>,
}

/// The new key of a rotation. It has its own identity, since charon would otherwise not know which
/// key to answer with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextKey {
    pub id: Identity,
    key: Psk,
}

/// A request to enrol. What it leaves out stays as it was.
pub struct Applicant {
    pub name: Label,
    pub chassis_id: Option<Label>,
    pub wans: Option<Vec<Wan>>,
    pub hub: bool,
    pub labels: Vec<Assignment>,
}

impl Applicant {
    pub fn new(name: Label, chassis_id: Option<Label>) -> Self {
        Self { name, chassis_id, wans: None, hub: false, labels: Vec::new() }
    }
}

impl Common {
    /// The members beside this controller. There are none if its config names no database.
    pub fn others(&self, config: &ControllerConfig) -> impl Iterator<Item = &Member> {
        let members = self.members.values().filter(|_| config.database.is_some());
        members.filter(|member| member.controller.address != config.own.address)
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// A certificate gets an identity that was never used, since it is revoked by that alone.
    fn new_credential(
        &mut self,
        config: &ControllerConfig,
        name: &str,
        unused: Option<Identity>,
    ) -> Result<(Identity, Psk)> {
        if config.auth == Auth::Certificate && self.authority.is_none() {
            self.authority = Some(Authority::new()?);
        }
        let id = unused.filter(|_| config.auth == Auth::Psk);
        Ok((id.map_or_else(|| new_identity(config, name), Ok)?, new_key(config.auth)?))
    }
}

impl Branch {
    pub fn auth(&self) -> Auth {
        let is_certified = self.key.reveal().starts_with(CERTIFIED.as_bytes());
        if is_certified { Auth::Certificate } else { Auth::Psk }
    }

    /// The branch as it may call: with its present key, and with its next.
    pub fn current_and_next_credentials(&self) -> impl Iterator<Item = Self> + use<> {
        let present = Self { next: None, ..self.clone() };
        let next = self.next.clone().map(|NextKey { id, key }| Self { id, key, ..present.clone() });
        std::iter::once(present).chain(next)
    }

    pub fn ids(&self) -> impl Iterator<Item = &Identity> {
        std::iter::once(&self.id).chain(self.next.as_ref().map(|next| &next.id))
    }

    /// The next identity, if this check-in shows that the branch has no more need of the present.
    pub fn moved_to(
        &self,
        check_in: &CheckIn,
        has_tunnel: impl Fn(&str) -> bool,
    ) -> Option<&Identity> {
        let next = self.next.as_ref().map(|next| &next.id);
        next.filter(|id| check_in.stored_id.as_ref() == Some(id) && has_tunnel(id))
    }

    /// Whether this is `earlier`, under a new name.
    pub fn was(&self, earlier: &Self) -> bool {
        self.name != earlier.name
            && self.management_ip == earlier.management_ip
            && self.former_names.contains(&earlier.name)
    }

    pub fn is_replaced_by(&self, chassis_id: &Label) -> bool {
        self.chassis_id != *chassis_id || self.key_made_for.is_some()
    }

    fn key_holder(&self) -> &Label {
        self.key_made_for.as_ref().unwrap_or(&self.chassis_id)
    }

    fn fingerprints(&self) -> impl Iterator<Item = u64> {
        let names = self.former_names.iter().chain([&self.name]);
        let keys =
            self.current_and_next_credentials().map(|caller| fingerprint(caller.key.reveal()));
        keys.chain(names.map(|name| box_fingerprint(name, &self.chassis_id)))
    }

    /// Sets `changed` to a time later than the last change, even if the clock has gone back.
    fn touch(&mut self) {
        self.changed = Some(clock::wall().after(self.changed.unwrap_or_default()));
    }

    /// A form of the name that is unique, and safe in a file name or an identity.
    pub fn slug(name: &str) -> String {
        let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        if name.len() <= 64 && name.starts_with(char::is_alphanumeric) && name.chars().all(plain) {
            return name.to_owned();
        }
        let stem: String = name.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
        format!("{stem}+{:016x}", fingerprint(name.to_lowercase()))
    }
}

impl Enrolment {
    pub fn branches(&self) -> impl ExactSizeIterator<Item = &Branch> {
        self.branches.values()
    }

    pub fn get(&self, name: &str) -> Option<&Branch> {
        self.branches.get(&name.to_lowercase())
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
        // A renamed branch keeps its identity, which its old name must not get again.
        let id_name = id.split(['@', '+']).next().unwrap_or_default();
        if !Branch::slug(&name)
            .split('+')
            .next()
            .is_some_and(|stem| stem.eq_ignore_ascii_case(id_name))
        {
            former_names.extend(former_name.or(id_name.parse().ok()));
        }
        let branch = Branch {
            name,
            chassis_id,
            id,
            key,
            management_ip,
            wans,
            hub: false,
            changed: None,
            next: None,
            labels: Labels::new(),
            former_names,
            key_made_for: None,
            old_keys: Vec::new(),
        };
        self.branches.insert(branch.name.to_lowercase(), branch);
        Ok(())
    }

    /// Safe to repeat: a branch keeps its key and its address.
    pub fn enrol(
        &mut self,
        config: &ControllerConfig,
        free: &mut Free,
        applicant: Applicant,
    ) -> Result<&Branch> {
        let Applicant { name, chassis_id, wans, hub, labels } = applicant;
        let name = self.as_enrolled(&name)?;
        let is_new = self.get(&name).is_none();
        let branch = match self.branches.entry(name.to_lowercase()) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(place) => {
                let chassis_id = chassis_id.clone().context("a new branch needs --chassis-id")?;
                let unused = Some(identity(config, &name)?);
                let unused = unused.filter(|id| !free.kept_ids.contains(&id.to_lowercase()));
                let (id, key) = self.common.new_credential(config, &name, unused)?;
                place.insert(Branch {
                    chassis_id,
                    id,
                    key,
                    management_ip: free.take(config)?,
                    wans: Vec::new(),
                    hub,
                    changed: None,
                    next: None,
                    labels: Labels::new(),
                    former_names: BTreeSet::new(),
                    key_made_for: None,
                    old_keys: Vec::new(),
                    name: name.clone(),
                })
            }
        };
        ensure!(
            branch.name == name,
            "{} is enrolled, which differs from {name} only in case",
            branch.name
        );
        let before = branch.clone();
        branch.chassis_id = chassis_id.unwrap_or_else(|| branch.chassis_id.clone());
        branch.key_made_for =
            Some(before.key_holder().clone()).filter(|holder| *holder != branch.chassis_id);
        branch.wans = wans.unwrap_or_else(|| branch.wans.clone());
        branch.hub |= hub;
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

    pub fn revoke(&mut self, name: &str) -> Result<Branch> {
        let branch = self.branches.remove(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        self.revoked.extend(branch.fingerprints());
        self.common.remember_revoked(branch.clone());
        Ok(branch)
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

    /// Gives a swapped box a new key, and is safe to repeat. The identity is new too, so that a
    /// call of the old box can be told apart.
    pub fn replace(
        &mut self,
        config: &ControllerConfig,
        name: &str,
        chassis_id: &Label,
    ) -> Result<&Branch> {
        let branch = self.branches.get_mut(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        if branch.is_replaced_by(chassis_id) {
            branch.remember_keys(Withdrawal::Replace);
            // If the chassis id was edited ahead of the swap, revoke the box that has the key.
            if let Some(key_holder) = branch.key_made_for.take()
                && branch.chassis_id == *chassis_id
            {
                branch.chassis_id = key_holder;
            }
            self.revoked.extend(branch.fingerprints());
            (branch.id, branch.key) = self.common.new_credential(config, &branch.name, None)?;
            branch.chassis_id = chassis_id.clone();
            branch.next = None;
            branch.touch();
        }
        Ok(branch)
    }

    /// The spelling of `name` under which the branch is enrolled, or is to be.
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

    /// A rotation that is under way goes on, since the branch may have stored its key already.
    pub fn rotate(&mut self, config: &ControllerConfig, name: &str) -> Result<&Branch> {
        let branch = self.branches.get_mut(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        ensure!(
            !branch.hub,
            "{name} is a hub, which does not check in; revoke it, and enrol it anew"
        );
        if branch.next.is_none() {
            let (id, key) = self.common.new_credential(config, &branch.name, None)?;
            branch.next = Some(NextKey { id, key });
            branch.touch();
        }
        Ok(branch)
    }

    /// Ends the old key, if `id` is still the branch's next. Each peer does so by itself, which
    /// makes no copy newer than another.
    pub fn finish_rotation(&mut self, name: &str, id: &Identity) {
        if let Some(branch) = self.branches.get_mut(&name.to_lowercase())
            && let Some(next) = branch.next.take_if(|next| next.id == *id)
        {
            self.revoked.insert(fingerprint(branch.key.reveal()));
            branch.remember_keys(Withdrawal::Rotate);
            branch.id = next.id;
            branch.key = next.key;
        }
    }
}

/// The domain that a controller with this id gives its branches' identities.
fn domain_of(id: &str) -> &str {
    let domain = id.rsplit('@').next().unwrap_or_default();
    let plain =
        !domain.is_empty() && domain.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    if plain { domain } else { "vsup.invalid" }
}

fn identity(config: &ControllerConfig, name: &str) -> Result<Identity> {
    let id = format!("{}@{}", Branch::slug(name).to_lowercase(), domain_of(&config.own.id));
    // charon accepts a key for either end's id, so this branch's key would work for every branch.
    if std::iter::once(&config.own)
        .chain(&config.peers)
        .any(|controller| controller.id.eq_ignore_ascii_case(&id))
    {
        bail!("{name} would get the controller's own id; choose another name");
    }
    id.parse().map_err(anyhow::Error::msg)
}

fn new_identity(config: &ControllerConfig, name: &str) -> Result<Identity> {
    let tag = format!("+{:08x}@", fastrand::u32(..));
    identity(config, name)?.replacen('@', &tag, 1).parse().map_err(anyhow::Error::msg)
}

/// The name as given, and with accents as one character and as two. All three look the same.
pub fn spellings(name: &str) -> [String; 3] {
    [name.to_owned(), name.nfc().collect(), name.nfd().collect()]
}

fn box_fingerprint(name: &str, chassis_id: &str) -> u64 {
    fingerprint(format!("{name}\0{chassis_id}").to_lowercase().nfc().collect::<String>())
}

fn new_key(auth: Auth) -> Result<Psk> {
    let mut random = [0; 32];
    ring::rand::SystemRandom::new().fill(&mut random).ok().context("cannot get random bytes")?;
    let mark = if auth == Auth::Certificate { CERTIFIED } else { "" };
    Psk::new(format!("{mark}{}", hex::encode(random)).into_bytes()).map_err(anyhow::Error::msg)
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Enrolment);
}
