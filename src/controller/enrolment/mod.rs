//! The enrolled branches: each with its own identity, key and management IP.

pub mod csv;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use ring::rand::SecureRandom;
use serde::{Deserialize, Serialize};

use crate::config::controller::ControllerConfig;
use crate::model::name::Label;
use crate::model::snapshot::{Credential, Identity, Psk, Snapshot, Wan};
use crate::model::text::fingerprint;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    /// By name in lower case, since charon compares identities without regard to case.
    branches: BTreeMap<String, Branch>,
    /// Fingerprints of revoked keys, so that an import neither misses nor undoes a revocation.
    revoked: BTreeSet<u64>,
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
    /// It may relay the alarms of branches that are not enrolled here.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hub: bool,
}

/// A request to enrol. What it leaves out stays as it was.
pub struct Applicant {
    pub name: Label,
    pub chassis_id: Option<Label>,
    pub wans: Option<Vec<Wan>>,
    pub hub: bool,
}

/// The addresses of the pool that nobody has.
pub struct FreeAddresses(Box<dyn Iterator<Item = IpAddr>>);

impl Branch {
    pub fn snapshot(&self, config: &ControllerConfig) -> Snapshot {
        Snapshot {
            branch: self.name.clone(),
            chassis_id: self.chassis_id.clone(),
            id: self.id.clone(),
            credential: Credential::Psk(self.key.clone()),
            controllers: std::iter::once(&config.own).chain(&config.peers).cloned().collect(),
            wans: self.wans.clone(),
            proposals: Default::default(),
            login: config.login.clone(),
        }
    }

    /// Unique, and safe in a file name or an identity.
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

    pub fn free_addresses(&self, config: &ControllerConfig) -> FreeAddresses {
        let taken = self.branches().map(|branch| branch.management_ip);
        let taken: HashSet<IpAddr> = taken.chain(reserved(config)).collect();
        FreeAddresses(Box::new(config.pool.hosts().filter(move |address| !taken.contains(address))))
    }

    /// Safe to repeat: a branch keeps its key and its address.
    pub fn enrol(
        &mut self,
        config: &ControllerConfig,
        free: &mut FreeAddresses,
        applicant: Applicant,
    ) -> Result<&Branch> {
        let Applicant { name, chassis_id, wans, hub } = applicant;
        ensure!(
            name.trim() == &*name && !name.contains(char::is_control),
            "the name has a control character, or a space at its end"
        );
        let branch = match self.branches.entry(name.to_lowercase()) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(place) => place.insert(Branch {
                chassis_id: chassis_id.clone().context("a new branch needs --chassis-id")?,
                id: identity(config, &name)?,
                key: new_key()?,
                management_ip: free.take(config)?,
                wans: Vec::new(),
                hub,
                name: name.clone(),
            }),
        };
        ensure!(
            branch.name == name,
            "{} is enrolled, which differs from {name} only in case",
            branch.name
        );
        branch.chassis_id = chassis_id.unwrap_or_else(|| branch.chassis_id.clone());
        branch.wans = wans.unwrap_or_else(|| branch.wans.clone());
        branch.hub |= hub;
        Ok(branch)
    }

    pub fn revoke(&mut self, name: &str) -> Result<Branch> {
        let branch = self.branches.remove(&name.to_lowercase());
        let branch = branch.with_context(|| format!("{name} is not enrolled"))?;
        self.revoked.insert(fingerprint(branch.key.reveal()));
        Ok(branch)
    }

    /// Takes over a peer's branches and revocations. Returns the names that only this one has.
    pub fn merge(&mut self, mut theirs: Self) -> Vec<Label> {
        self.revoked.append(&mut theirs.revoked);
        let valid = |_: &String, branch: &mut Branch| {
            !self.revoked.contains(&fingerprint(branch.key.reveal()))
        };
        theirs.branches.retain(valid);
        self.branches.retain(valid);
        let own = self.branches.iter().filter(|(key, _)| !theirs.branches.contains_key(*key));
        let own: Vec<Label> = own.map(|(_, branch)| branch.name.clone()).collect();
        // Where two claim one address, the peer's keeps it, and `fit_pool` moves the other.
        let taken: HashSet<_> = theirs.branches().map(|branch| branch.management_ip).collect();
        for branch in self.branches.values_mut().filter(|it| taken.contains(&it.management_ip)) {
            branch.management_ip = std::net::Ipv4Addr::UNSPECIFIED.into();
        }
        self.branches.append(&mut theirs.branches);
        own
    }

    /// Replaces each address that the pool no longer offers, and returns a warning for each.
    pub fn fit_pool(&mut self, config: &ControllerConfig) -> Result<Vec<String>> {
        let (mut free, reserved, mut warnings) =
            (self.free_addresses(config), reserved(config), Vec::new());
        for branch in self.branches.values_mut() {
            let old = branch.management_ip;
            if !config.pool.contains(&old) || reserved.contains(&old) {
                match free.take(config) {
                    Ok(address) => branch.management_ip = address,
                    Err(full) if old.is_unspecified() => return Err(full),
                    Err(full) => {
                        warnings
                            .push(format!("{} keeps {old}, outside the pool: {full}", branch.name));
                        continue;
                    }
                }
                let why = match old.is_unspecified() {
                    true => "an imported branch has its address".to_owned(),
                    false => format!("{old} is outside the pool {}", config.pool),
                };
                warnings.push(format!("{} now has {}: {why}", branch.name, branch.management_ip));
            }
        }
        Ok(warnings)
    }
}

impl FreeAddresses {
    fn take(&mut self, config: &ControllerConfig) -> Result<IpAddr> {
        self.0
            .next()
            .with_context(|| format!("the pool {} is full; widen management.pool", config.pool))
    }
}

fn reserved(config: &ControllerConfig) -> Vec<IpAddr> {
    let controllers = std::iter::once(&config.own).chain(&config.peers);
    let intakes = controllers.filter_map(|controller| controller.alarm_url.as_ref()?.address());
    // IPv6 has no broadcast address, but the first of a network is its routers' anycast address.
    intakes.chain(Some(config.pool.network()).filter(IpAddr::is_ipv6)).collect()
}

fn identity(config: &ControllerConfig, name: &str) -> Result<Identity> {
    let domain = config.own.id.rsplit('@').next().unwrap_or_default();
    let plain =
        !domain.is_empty() && domain.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    let id = format!(
        "{}@{}",
        Branch::slug(name).to_lowercase(),
        if plain { domain } else { "vsup.invalid" }
    );
    // charon accepts a key for either end's id, so this branch's key would work for every branch.
    if std::iter::once(&config.own).chain(&config.peers).any(|it| it.id.eq_ignore_ascii_case(&id)) {
        bail!("{name} would get the controller's own id; choose another name");
    }
    id.parse().map_err(anyhow::Error::msg)
}

fn new_key() -> Result<Psk> {
    let mut random = [0; 32];
    ring::rand::SystemRandom::new().fill(&mut random).ok().context("cannot get random bytes")?;
    Psk::new(hex::encode(random).into_bytes()).map_err(anyhow::Error::msg)
}
