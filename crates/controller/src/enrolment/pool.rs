//! Which management addresses are free.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::{Ipv4AddrRange, Ipv6AddrRange};

use super::Enrolment;
use crate::config::ControllerConfig;

/// The management addresses that a new branch can be given, and the identities that it cannot.
pub struct Free {
    addresses: Box<dyn Iterator<Item = IpAddr>>,
    /// The IKE identities, in lower case, that a new branch must not get: those in use, which
    /// includes a renamed branch's identity from its old name, and those of withdrawn keys.
    pub(super) kept_ids: HashSet<String>,
}

impl Enrolment {
    pub fn free(&self, config: &ControllerConfig) -> Free {
        let taken = self.branches().map(|branch| branch.management_ip);
        let mut taken: HashSet<IpAddr> = taken.chain(reserved(config)).collect();
        let all = self.unused_addresses(config).chain(config.pool.hosts());
        let live_keys = self.branches().flat_map(|branch| &branch.old_keys);
        let revoked_keys = self.revoked_branches.values().flat_map(|revoked| &revoked.old_keys);
        let old_ids = live_keys.chain(revoked_keys).map(|key| &key.id);
        let kept_ids = self.branches().map(|branch| &branch.identity).chain(old_ids);
        Free {
            addresses: Box::new(all.filter(move |address| taken.insert(*address))),
            kept_ids: kept_ids.map(|id| id.to_lowercase()).collect(),
        }
    }

    /// The pool's addresses above the highest that was ever given out, which no branch has had.
    /// Finding them needs no list of the branches.
    pub fn unused_addresses(
        &self,
        config: &ControllerConfig,
    ) -> impl Iterator<Item = IpAddr> + use<> {
        let reserved = reserved(config);
        let mut above = config.pool.hosts();
        // An IPv6 pool has too many addresses to step through, so jump to the highest.
        if let Some(highest) = self.highest.filter(|address| config.pool.contains(address)) {
            above = match (highest, above.next_back()) {
                (IpAddr::V4(from), Some(IpAddr::V4(to))) => Ipv4AddrRange::new(from, to).into(),
                (IpAddr::V6(from), Some(IpAddr::V6(to))) => Ipv6AddrRange::new(from, to).into(),
                _ => above,
            };
            above.next();
        }
        above.filter(move |address| !reserved.contains(address))
    }

    /// Gives a new address to each branch whose address is outside the pool or reserved, and
    /// returns a warning for each such branch.
    pub fn fit_pool(&mut self, config: &ControllerConfig) -> Result<Vec<String>> {
        let reserved = reserved(config);
        self.renumber(config, |address| {
            !config.pool.contains(&address) || reserved.contains(&address)
        })
    }

    /// Like [`Self::fit_pool`], but never changes an address that a branch in `before` already had.
    pub fn fit_newcomers(
        &mut self,
        config: &ControllerConfig,
        before: &Self,
    ) -> Result<Vec<String>> {
        let given: HashSet<_> = before.branches().map(|branch| branch.management_ip).collect();
        let reserved = reserved(config);
        self.renumber(config, |address| {
            !given.contains(&address)
                && (!config.pool.contains(&address) || reserved.contains(&address))
        })
    }

    /// Gives a new address to each branch that lost its own to an imported branch in a merge, and
    /// returns a warning for each.
    pub fn place_displaced(&mut self, config: &ControllerConfig) -> Result<Vec<String>> {
        self.renumber(config, |address| address.is_unspecified())
    }

    fn renumber(
        &mut self,
        config: &ControllerConfig,
        is_unfit: impl Fn(IpAddr) -> bool,
    ) -> Result<Vec<String>> {
        self.note_highest(config);
        let mut free = self.free(config);
        let mut warnings = Vec::new();
        for branch in self.branches.values_mut() {
            let old = branch.management_ip;
            if is_unfit(old) {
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
        let given = given.chain(self.revoked_branches.values().map(|branch| branch.management_ip));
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
    // Also reserve the first address of an IPv6 pool, which is the anycast address of the network's
    // routers. IPv6 has no broadcast address to reserve.
    intakes.chain(Some(config.pool.network()).filter(IpAddr::is_ipv6)).collect()
}
