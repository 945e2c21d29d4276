//! The controller's terms: the settings that are copied into the branches' snapshots, such as its
//! address and id. Works out which branches could no longer connect if those settings changed.

use std::collections::HashMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use vsup_model::endpoint::Subnet;
use vsup_model::offer::controllers_digest;
use vsup_model::route::Carrier;
use vsup_model::snapshot::Controller;
use vsup_model::time::WallTime;

use super::record::BranchRecord;
use crate::config::ControllerConfig;
use crate::enrolment::{Branch, BranchId, Enrolment};

/// The controller settings that branches rely on to connect, together with the settings whose
/// values depend on them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub own: Controller,
    pub peers: Vec<Controller>,
    pub management_address: IpAddr,
    pub pool: Subnet,
    /// Whether `own.address` has been seen on one of this host's interfaces. If so, it is not a NAT
    /// address or a DNS name that merely leads here.
    pub is_address_local: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TermsRecord {
    /// The controller settings that the branches were given in their snapshots.
    pub given: Terms,
    /// New settings that an operator has accepted, and that no controller has started with yet.
    pub accepted: Option<Controller>,
    /// The settings that the last accepted change replaced, and the time of that change.
    pub former: Option<(Controller, WallTime)>,
}

/// A controller's config, paired with the settings that its branches were given, for comparison.
pub struct Change<'a> {
    pub record: &'a TermsRecord,
    pub config: &'a ControllerConfig,
    /// Whether this host has the `address` that the branches were given.
    pub has_given_address: bool,
}

#[derive(Default)]
pub struct Findings {
    /// One message for each changed config key that would stop some branches from connecting.
    pub cut_offs: Vec<String>,
    pub warnings: Vec<String>,
}

impl Terms {
    pub fn set_own(&mut self, own: Controller) {
        let intake = own.alarm_url.as_ref().and_then(|url| url.address());
        self.management_address = intake.unwrap_or(self.management_address);
        self.own = own;
    }

    /// Returns `config` with the settings that branches rely on replaced by those in `self`. The
    /// config's `address` is kept: a controller answers on all addresses of its host anyway, and
    /// the former address may be gone, or belong to another controller.
    pub fn imposed_on(&self, config: &ControllerConfig) -> ControllerConfig {
        ControllerConfig {
            own: Controller { address: config.own.address.clone(), ..self.own.clone() },
            peers: self.peers.clone(),
            management_address: self.management_address,
            pool: self.pool.0,
            ..config.clone()
        }
    }
}

impl Change<'_> {
    /// Reports which changes in the config would stop branches from connecting. Changes to the
    /// subnets and the pool are not checked, as they are harmless: charon narrows a tunnel to the
    /// subnets that both ends have, and a branch learns its address in each handshake.
    pub fn findings(&self, enrolment: &Enrolment, records: &Records) -> Findings {
        let given = &self.record.given;
        let config = self.config;
        let mut findings = Findings::default();
        let mut judge = |key, old: String, new: String, whom: &str, is_cut_off: &Rule| {
            if old == new {
                return;
            }
            let count = self.count(enrolment, records, is_cut_off);
            if count > 0 {
                let branches = counted(count);
                let text = format!("`{key}` from {old} to {new} cuts off {branches}{whom}");
                findings.cut_offs.push(text);
            }
        };
        judge("id", given.own.id.to_string(), config.own.id.to_string(), "", &|_, _| true);
        let old_intake = given.management_address.to_string();
        let new_intake = config.management_address.to_string();
        judge("management.address", old_intake, new_intake, "", &|_, _| true);
        if let Some(old_port) = given.own.tls_port {
            let new_port = config.own.tls_port.map_or("none".into(), |port| port.to_string());
            judge("tls_port", old_port.to_string(), new_port, " that may need TLS", &may_need_tls);
        }

        let old_address = &given.own.address;
        let has_others = config.peers.iter().any(|peer| given.peers.contains(peer))
            || enrolment
                .common
                .others(config)
                .any(|other| other.controller.address != *old_address);
        let is_reachable = !given.is_address_local || has_others;
        let check_ins_tell = config.check_in.is_some() && is_reachable;
        let still_answers = self.has_given_address;
        judge(
            "address",
            old_address.to_string(),
            config.own.address.to_string(),
            " that no check-in can tell of it",
            &move |branch, record| {
                // A hub of an earlier release does not check in.
                let is_deaf = branch.hub && record.is_none_or(|record| record.check_in.is_none());
                !still_answers && (is_deaf || !check_ins_tell)
            },
        );
        let enrolled = enrolment.branches().len();
        if *old_address != config.own.address && enrolled > 0 {
            let retire = if config.database.is_some() { ", and `retire` it" } else { "" };
            findings.warnings.push(format!(
                "{old_address} may be in the snapshots of {}; keep it working until none has it{retire}",
                counted(enrolled)
            ));
        }
        findings
    }

    fn count(&self, enrolment: &Enrolment, records: &Records, is_cut_off: &Rule) -> usize {
        let former = self.record.former.as_ref();
        let taken_back = former.filter(|(own, _)| *own == self.config.own);
        let is_affected = |branch: &&Branch| {
            let record = records.get(&branch.id);
            let last_seen = record.and_then(|record| record.last_seen);
            // If the config undoes the last change, a branch not heard from since that change still
            // has the earlier settings, and so is not affected.
            let has_followed = taken_back.is_none_or(|(_, changed)| last_seen > Some(*changed));
            has_followed
                && !self.is_held_by(enrolment, branch, record)
                && is_cut_off(branch, record)
        };
        enrolment.branches().filter(is_affected).count()
    }

    /// Whether the branch has reported that its snapshot is just what this config would give it.
    fn is_held_by(
        &self,
        enrolment: &Enrolment,
        branch: &Branch,
        record: Option<&BranchRecord>,
    ) -> bool {
        let held = record.and_then(|record| record.check_in.as_ref()?.1.snapshot.as_ref());
        held.is_some_and(|held| {
            let controllers = branch.controllers(self.config, &enrolment.common);
            held.controllers == controllers_digest(&controllers, self.config.check_in)
        })
    }
}

pub type Records = HashMap<BranchId, BranchRecord>;
type Rule = dyn Fn(&Branch, Option<&BranchRecord>) -> bool;

pub fn counted(branches: usize) -> String {
    format!("{branches} branch{}", if branches == 1 { "" } else { "es" })
}

fn may_need_tls(branch: &Branch, record: Option<&BranchRecord>) -> bool {
    if let Some(carrier) = record.and_then(|record| record.carrier) {
        return carrier == Carrier::Tls;
    }
    let has_called = record.is_some_and(|record| record.last_seen.is_some());
    has_called || branch.wans.iter().any(|wan| wan.proxy.is_some())
}
