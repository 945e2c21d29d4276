//! Which management addresses are free.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result};

use super::Enrolment;
use crate::config::ControllerConfig;

/// What a new branch can be given.
pub struct Free {
    addresses: Box<dyn Iterator<Item = IpAddr>>,
    /// A renamed branch keeps the identity of its old name, and a withdrawn key keeps its own.
    pub(super) kept_ids: HashSet<String>,
}

impl Enrolment {
    pub fn free(&self, config: &ControllerConfig) -> Free {
        let taken = self.branches().map(|branch| branch.management_ip);
        let mut taken: HashSet<IpAddr> = taken.chain(reserved(config)).collect();
        let all = self.unused_addresses(config).chain(config.pool.hosts());
        let renamed = self.branches.values().filter(|branch| !branch.former_names.is_empty());
        let revoked = self.common.revoked_branches.iter().flat_map(|revoked| &revoked.keys);
        let old_keys = renamed.clone().flat_map(|branch| &branch.old_keys).chain(revoked);
        let kept_ids = renamed.map(|branch| &branch.id).chain(old_keys.map(|key| &key.id));
        Free {
            addresses: Box::new(all.filter(move |address| taken.insert(*address))),
            kept_ids: kept_ids.map(|id| id.to_lowercase()).collect(),
        }
    }

    /// The addresses that no branch has ever had. Finding them needs no list of the branches.
    pub fn unused_addresses(
        &self,
        config: &ControllerConfig,
    ) -> impl Iterator<Item = IpAddr> + use<> {
        let highest = self.highest.filter(|address| config.pool.contains(address));
        let reserved = reserved(config);
        let above = config.pool.hosts().skip_while(move |address| Some(*address) <= highest);
        above.filter(move |address| !reserved.contains(address))
    }

    /// Replaces each address that the pool no longer offers, and returns a warning for each.
    pub fn fit_pool(&mut self, config: &ControllerConfig) -> Result<Vec<String>> {
        self.note_highest(config);
        let mut free = self.free(config);
        let reserved = reserved(config);
        let mut warnings = Vec::new();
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
                let why = if old.is_unspecified() {
                    "an imported branch has its address".to_owned()
                } else {
                    format!("{old} is outside the pool {}", config.pool)
                };
                warnings.push(format!("{} now has {}: {why}", branch.name, branch.management_ip));
            }
        }
        self.note_highest(config);
        Ok(warnings)
    }

    fn note_highest(&mut self, config: &ControllerConfig) {
        let given = self.branches().map(|branch| branch.management_ip).chain(self.highest);
        self.highest = given.filter(|address| config.pool.contains(address)).max();
    }
}

impl Free {
    pub(super) fn take(&mut self, config: &ControllerConfig) -> Result<IpAddr> {
        self.addresses
            .next()
            .with_context(|| format!("the pool {} is full; widen management.pool", config.pool))
    }
}

pub fn reserved(config: &ControllerConfig) -> Vec<IpAddr> {
    let controllers = std::iter::once(&config.own).chain(&config.peers);
    let intakes = controllers.filter_map(|controller| controller.alarm_url.as_ref()?.address());
    // IPv6 has no broadcast address, but the first of a network is its routers' anycast address.
    intakes.chain(Some(config.pool.network()).filter(IpAddr::is_ipv6)).collect()
}
