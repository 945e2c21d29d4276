//! Builds a branch's snapshot: the identity, key, controllers and WANs that it needs to call in.

use std::net::IpAddr;

use anyhow::{Context, Result};
use vsup_host::sys::clock;
use vsup_model::check_in::CheckIn;
use vsup_model::config::snapshot_rules::MAX_ENTRIES;
use vsup_model::offer::Offer;
use vsup_model::snapshot::{Controller, Credential, Snapshot};
use vsup_model::text::fingerprint;

use super::{Branch, Common};
use crate::config::{Auth, ControllerConfig};

impl Branch {
    /// The credentials that the branch's box may hold: its present one and, during a rotation, its
    /// next.
    pub fn credentials(
        &self,
        config: &ControllerConfig,
        common: &Common,
    ) -> Result<Vec<Credential>> {
        self.current_and_next_credentials()
            .map(|branch| branch.credential(config, common))
            .collect()
    }

    fn credential(&self, config: &ControllerConfig, common: &Common) -> Result<Credential> {
        Ok(match self.auth() {
            Auth::Psk => Credential::Psk(self.key.clone()),
            Auth::Certificate => {
                let authority = common.authority.as_ref().with_context(|| {
                    format!("the authority of {} is not here; import a peer's export", self.name)
                })?;
                let is_renewed = config.check_in.is_some() && !self.hub;
                Credential::Certificate(authority.for_branch(self, is_renewed.then(clock::wall))?)
            }
        })
    }

    pub fn snapshot(&self, config: &ControllerConfig, common: &Common) -> Result<Snapshot> {
        Ok(Snapshot {
            branch: self.name.clone(),
            chassis_id: self.chassis_id.clone(),
            id: self.identity.clone(),
            credential: self.credential(config, common)?,
            controllers: self.controllers(config, common),
            wans: self.wans.clone(),
            proposals: Default::default(),
            login: config.login.clone(),
            check_in: config.check_in,
            imported: None,
        })
    }

    /// Builds the up-to-date snapshot that the controller offers a branch at a check-in. The offer
    /// includes a key only during a rotation, until the branch has the new key. `tunnel_id` is the
    /// identity that the branch's tunnel was opened with.
    pub fn offer(
        &self,
        config: &ControllerConfig,
        common: &Common,
        check_in: &CheckIn,
        tunnel_id: &str,
    ) -> Option<Offer> {
        config.check_in?;
        let with_newest_key = self.current_and_next_credentials().last()?;
        let snapshot = with_newest_key.snapshot(config, common).ok()?;
        let has_key = self.next.is_none()
            || *snapshot.id == *tunnel_id
            || check_in.stored_id.as_ref() == Some(&snapshot.id);
        let mut offer =
            if has_key { Offer::without_key(snapshot) } else { Offer::with_key(snapshot) };
        offer.withdraws_all_keys = config.withdraws_all_keys;
        offer.login_rules = config.login_rules;
        Some(offer)
    }

    pub fn controllers(&self, config: &ControllerConfig, common: &Common) -> Vec<Controller> {
        common.controllers(config, Some(self.management_ip))
    }
}

impl Common {
    /// The controllers to list in the snapshot of the branch with this management IP. Controllers
    /// that share a database are ordered by a hash of their address and the branch's, so they all
    /// compute the same order. Each comes first for an even share of the branches, and if it dies,
    /// its share is spread evenly over the others.
    pub fn controllers(
        &self,
        config: &ControllerConfig,
        branch: Option<IpAddr>,
    ) -> Vec<Controller> {
        let others = self.others(config).map(|member| member.controller.clone());
        let mut all: Vec<_> = others.chain([config.own.clone()]).collect();
        all.sort_by_cached_key(|controller| {
            branch.map(|branch| fingerprint(format!("{} {branch}", controller.address)))
        });
        for peer in &config.peers {
            if all.iter().all(|listed| listed.address != peer.address) {
                all.push(peer.clone());
            }
        }
        all.truncate(MAX_ENTRIES);
        all
    }
}
