//! Builds a branch's snapshot: the identity, key, controllers and WANs that it needs to call in.

use std::net::IpAddr;

use anyhow::{Context, Result, bail};
use vsup_host::sys::clock;
use vsup_model::check_in::CheckIn;
use vsup_model::config::snapshot_rules::MAX_ENTRIES;
use vsup_model::endpoint::Subnet;
use vsup_model::heartbeat;
use vsup_model::name::Label;
use vsup_model::offer::{Offer, OfferTag};
use vsup_model::snapshot::{
    Controller, Credential, Identity, Origin, Psk, Snapshot, secret_of_key,
};
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;

use super::authority::{Authority, last_day, private_key};
use super::keys::KeyKind;
use super::{Branch, Common};
use crate::config::ControllerConfig;

impl Branch {
    /// The credentials that the branch's box may hold: its present one, its next during a rotation,
    /// and its boot key.
    pub fn credentials(
        &self,
        config: &ControllerConfig,
        common: &Common,
    ) -> Result<Vec<Credential>> {
        self.all_credentials()
            .map(|branch| branch.credential(common, self.renewal_time(config)))
            .collect()
    }

    /// What the branch and the controllers both hold. For a box that has made its own key, that is
    /// only a secret for grants, with which no tunnel can be opened.
    pub(super) fn credential(
        &self,
        common: &Common,
        renewal: Option<WallTime>,
    ) -> Result<Credential> {
        Ok(match self.key_kind() {
            KeyKind::PreShared => Credential::Psk(self.key.clone()),
            KeyKind::Seed => {
                Credential::Certificate(self.authority(common)?.for_branch(self, renewal)?)
            }
            KeyKind::OfTheBox(_) | KeyKind::Awaited => {
                Credential::Psk(self.authority(common)?.secret_for(&self.identity)?)
            }
        })
    }

    fn authority<'a>(&self, common: &'a Common) -> Result<&'a Authority> {
        let missing =
            || format!("the authority of {} is not here; import a peer's export", self.name);
        common.authority.as_ref().with_context(missing)
    }

    /// The present time, if check-ins will renew the branch's certificate.
    fn renewal_time(&self, config: &ControllerConfig) -> Option<WallTime> {
        (config.check_in.is_some() && !self.hub).then(clock::wall)
    }

    /// The snapshot to import on the box. `None` if the box makes its own key.
    pub fn snapshot(&self, config: &ControllerConfig, common: &Common) -> Result<Option<Snapshot>> {
        (!self.joins()).then(|| self.with_credential(config, common)).transpose()
    }

    fn with_credential(&self, config: &ControllerConfig, common: &Common) -> Result<Snapshot> {
        Ok(Snapshot {
            branch: self.name.clone(),
            chassis_id: self.chassis_id.clone(),
            id: self.identity.clone(),
            credential: self.credential(common, self.renewal_time(config))?,
            controllers: self.controllers(config, common),
            wans: self.wans.clone(),
            proposals: Default::default(),
            login: config.login.clone(),
            check_in: config.check_in,
            heartbeat: config.heartbeat,
            imported: None,
            origin: Origin::Enrolled,
        })
    }

    /// Builds the up-to-date snapshot that the controller offers a branch at a check-in, unless the
    /// branch holds it already. The offer includes a key only during a rotation, until the branch
    /// has the new key. `tunnel_id` is the identity that the branch's tunnel was opened with.
    pub fn offer(
        &self,
        config: &ControllerConfig,
        common: &Common,
        check_in: &CheckIn,
        tunnel_id: &str,
    ) -> Option<Offer> {
        config.check_in?;
        let usable = self.current_and_next_credentials();
        let newest = usable.filter(|caller| caller.key_kind() != KeyKind::Awaited).last()?;
        let has_key = newest.identity == self.identity
            || *newest.identity == *tunnel_id
            || check_in.stored_id.as_ref() == Some(&newest.identity);
        // Another release may make another offer from the same sources.
        let sources = || (vsup_model::VERSION, newest.offer_tag(config, common.offer_tag(config)));
        let tag = has_key.then(|| OfferTag::of(&sources()));
        if tag.is_some() && tag == check_in.held_offer {
            return None;
        }
        let mut offer = newest.as_offer(config, common, has_key).ok()?;
        offer.tag = tag;
        Some(offer)
    }

    /// Digests all that [`Self::as_offer`] reads. `fleet` is [`Common::offer_tag`].
    pub fn offer_tag(&self, config: &ControllerConfig, fleet: OfferTag) -> OfferTag {
        let is_certified = self.key_kind() != KeyKind::PreShared;
        let renewal = last_day(&self.identity, self.renewal_time(config).filter(|_| is_certified));
        let next = self.next.as_ref().map(|next| &next.identity);
        OfferTag::of(&(
            fleet,
            &self.name,
            &self.chassis_id,
            &self.identity,
            next,
            &self.wans,
            renewal,
        ))
    }

    /// The keys with which the branch's box may seal its beats: its present one, and its next
    /// during a rotation.
    pub fn beat_keys(&self, common: &Common) -> impl Iterator<Item = heartbeat::Key> {
        let next = self.next.as_ref().map(|next| (&next.identity, &next.key));
        let secret = |(identity, key): (&Identity, &Psk)| match KeyKind::of(key) {
            KeyKind::PreShared => Some(key.reveal().to_vec()),
            KeyKind::Seed => Some(secret_of_key(&private_key(key.reveal()).ok()?)),
            KeyKind::OfTheBox(_) => {
                Some(common.authority.as_ref()?.secret_for(identity).ok()?.reveal().to_vec())
            }
            KeyKind::Awaited => None,
        };
        let all = std::iter::once((&self.identity, &self.key)).chain(next);
        all.filter_map(secret).map(|secret| heartbeat::Key::new(&secret))
    }

    /// What a box is sent when it has been admitted.
    pub fn first_offer(&self, config: &ControllerConfig, common: &Common) -> Result<Offer> {
        self.as_offer(config, common, false)
    }

    fn as_offer(&self, config: &ControllerConfig, common: &Common, has_key: bool) -> Result<Offer> {
        let snapshot = self.with_credential(config, common)?;
        let mut offer = match self.key_kind() {
            KeyKind::OfTheBox(key) => {
                let authority = self.authority(common)?;
                let certified =
                    authority.for_box(&self.identity, key, self.renewal_time(config))?;
                let secret = authority.secret_for(&self.identity)?;
                Offer::for_own_key(snapshot, certified, (!has_key).then_some((key, secret)))
            }
            KeyKind::Awaited => bail!("{} has no key yet", self.name),
            KeyKind::PreShared | KeyKind::Seed if has_key => Offer::without_key(snapshot),
            KeyKind::PreShared | KeyKind::Seed => Offer::with_key(snapshot),
        };
        offer.withdraws_all_keys = config.withdraws_all_keys;
        offer.login_rules = config.login_rules;
        Ok(offer)
    }

    pub fn controllers(&self, config: &ControllerConfig, common: &Common) -> Vec<Controller> {
        common.controllers(config, Some(self.management_ip))
    }
}

impl Common {
    /// Digests what an offer reads that is alike for all branches.
    pub fn offer_tag(&self, config: &ControllerConfig) -> OfferTag {
        // Each peer lists itself first, but a branch keeps its own order.
        let mut controllers = self.controllers(config, None);
        controllers.sort_by_cached_key(Controller::key);
        let authority = self.authority.as_ref().map(Authority::certificate);
        let login = (&config.login, config.withdraws_all_keys, config.login_rules);
        OfferTag::of(&(controllers, authority, login, config.check_in, config.heartbeat))
    }

    /// The snapshot of a join key. It lists the controllers that share this store, and its tunnel
    /// leads to nothing but each one's management address.
    pub fn join_snapshot(
        &self,
        config: &ControllerConfig,
        name: &str,
        id: &Identity,
    ) -> Result<Snapshot> {
        let authority = self.authority.as_ref().context("there is no authority")?;
        let name: Label = name.parse().map_err(anyhow::Error::msg)?;
        let others = self.others(config).map(|member| member.controller.clone());
        let narrowed = |controller: Controller| {
            let intake = controller.alarm_url.as_ref()?.address()?;
            Some(Controller { subnets: vec![Subnet(intake.into())], ..controller })
        };
        Ok(Snapshot {
            branch: name.clone(),
            chassis_id: name,
            id: id.clone(),
            credential: Credential::Certificate(authority.for_identity(id)?),
            controllers: [config.own.clone()]
                .into_iter()
                .chain(others)
                .filter_map(narrowed)
                .collect(),
            wans: Vec::new(),
            proposals: Default::default(),
            login: config.login.clone(),
            check_in: None,
            heartbeat: None,
            imported: None,
            origin: Origin::JoinKey,
        })
    }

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
