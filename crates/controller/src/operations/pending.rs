//! The operations on the boxes that ask to join. A box is in the scopes that its join key's labels
//! are in.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::store::locked;
use vsup_host::sys::clock;
use vsup_model::label::Assignment;
use vsup_model::name::Label;
use vsup_model::time::WallTime;

use super::call::Keys;
use super::{Actor, Call, Error, ErrorKind, List, Method, Operation, Reach, Role};
use crate::enrolment::audit::AuditEntry;
use crate::enrolment::joining::Newcomer;
use crate::enrolment::keys::KeyKind;
use crate::enrolment::{Applicant, Branch, Enrolment, spellings};
use crate::store::enrolment::Subset;
use crate::store::joins::{self, JoinKey, Request};
use crate::store::sql::Tx;
use crate::store::{audit, branches, enrolment};

/// Lists the boxes that ask to join, the first to ask first.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListPending {
    /// Lists the rejected boxes in place of those that wait.
    #[serde(default)]
    pub rejected: bool,
}

/// A box that asks to join. Its chassis id, model and MACs are its own word.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PendingBox {
    pub chassis_id: String,
    pub model: String,
    pub macs: Vec<String>,
    /// The address that the box calls from.
    pub address: Option<IpAddr>,
    /// The fingerprint of the box's key, as `vsup status` on the box shows it.
    pub fingerprint: String,
    pub join_key: String,
    /// The branch whose box has this chassis id, as when a box was reflashed.
    pub serial_of: Option<String>,
    /// The branch that the box's disk was made for, if that disk was cloned or moved, or its
    /// key has ended.
    pub disk_of: Option<String>,
    /// The revoked branch whose box had this chassis id.
    pub revoked_as: Option<String>,
    #[schemars(with = "String")]
    pub first_seen: WallTime,
    /// When the box last asked, to within a minute.
    #[schemars(with = "String")]
    pub last_seen: WallTime,
}

/// Admits a box that asks to join, even a rejected one. If the branch has or had another box, this
/// is a swap: the branch keeps its address, labels and history, and the other box's key ends. A
/// swap is refused while the other box sends its heartbeat.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Approve {
    pub chassis_id: String,
    /// The branch's name.
    #[schemars(with = "String")]
    pub name: Label,
    /// Needed if several boxes claim the chassis id.
    pub fingerprint: Option<String>,
    /// Labels to set, beside those of the join key.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Approved {
    pub branch: String,
    pub chassis_id: String,
    pub management_ip: IpAddr,
    /// The chassis id of the box whose key has ended, if this was a swap.
    pub replaced: Option<String>,
}

/// Turns a box down. It asks on, less often, and can still be approved.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reject {
    pub chassis_id: String,
    /// Needed if several boxes claim the chassis id.
    pub fingerprint: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Rejected {
    pub rejected: String,
}

impl PendingBox {
    /// What an admin should know before approving the box.
    pub fn note(&self) -> String {
        let serial = self.serial_of.iter().map(|branch| format!("claims the serial of {branch}"));
        let disk = self.disk_of.iter().map(|branch| format!("has the disk of {branch}"));
        let revoked = self.revoked_as.iter().map(|branch| format!("was revoked as {branch}"));
        Vec::from_iter(revoked.chain(serial).chain(disk)).join("; ")
    }
}

impl Operation for ListPending {
    type Output = List<PendingBox>;
    const NAME: &str = "list_pending";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "pending");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let actor = call.actor;
        let items = call.read(|tx| {
            let mut requests = joins::requests(tx, clock::wall())?;
            requests.retain(|request| request.is_rejected == self.rejected);
            let visible = in_scope(tx, actor, Role::Viewer, requests)?;
            visible.into_iter().map(|(request, key)| describe(tx, actor, request, key)).collect()
        })?;
        Ok(List { items, next: None })
    }
}

impl Operation for Approve {
    type Output = Approved;
    const NAME: &str = "approve";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "pending/{chassis_id}/approve");

    fn run(self, call: &mut Call) -> Result<Approved, Error> {
        let config = call.config();
        let actor = call.actor;
        let labels = self.labels.iter().map(|(name, value)| Assignment::new(name, value));
        let labels: Vec<_> = labels.collect::<Result<_, _>>().map_err(Error::invalid)?;
        let names = spellings(&self.name);
        let names = names.each_ref().map(String::as_str);
        let pulses = call.link().map(|link| link.pulses.clone()).unwrap_or_default();
        let beats = |branch: &Branch| {
            let pulse = locked(&pulses).get(branch.id);
            pulse.is_some_and(|pulse| pulse.is_beat() && !pulse.is_overdue(crate::now().at))
        };
        let approved = call.write(|tx| {
            let (request, key) = find(tx, actor, &self.chassis_id, self.fingerprint.as_deref())?;
            let chassis_id = &request.chassis_id;
            actor.require_unclaimed(tx, names.into_iter().chain([&**chassis_id]))?;
            let newcomer = Newcomer { chassis_id, key: request.public_key, labels: &key.labels };
            let admit = |all: &mut Enrolment| {
                let before = all.clone();
                let name = all.admit(config, &self.name, &newcomer).map_err(Error::conflict)?.name;
                let labelled = Applicant { labels: labels.clone(), ..Applicant::new(name, None) };
                let branch = all
                    .enrol(config, &mut all.free(config), labelled)
                    .map_err(Error::conflict)?
                    .clone();
                actor.require_within_scope(&before, all)?;
                let old = before.get(&branch.name).filter(|old| old.key_kind() != KeyKind::Awaited);
                if let Some(old) = old.filter(|old| !old.chassis_id.eq_ignore_ascii_case(chassis_id) && beats(old)) {
                    bail!(Error::conflict(format!(
                        "the box of {0}, {1}, is alive, and would lose its key. For a swap, switch it \
                         off and wait for a heartbeat to be missed, or `revoke {0}` first",
                        old.name, old.chassis_id
                    )));
                }
                let replaced = old.map(|old| old.chassis_id.to_string());
                Ok((branch, replaced))
            };
            let subset = Subset::Only(&names, Some(chassis_id));
            let ((branch, replaced), _) = enrolment::change(tx, config, &actor.who, subset, admit)?;
            joins::note_admitted(tx, &key.identity, request.public_key)?;
            let what =
                format!("approved the box with the key {}", request.public_key.fingerprint());
            audit::add(
                tx,
                vec![AuditEntry::about_branch(&actor.who, branch.id, &branch.name, what)],
            )?;
            Ok(Approved {
                branch: branch.name.to_string(),
                chassis_id: chassis_id.to_string(),
                management_ip: branch.management_ip,
                replaced,
            })
        })?;
        call.settle(if approved.replaced.is_some() { Keys::Ended } else { Keys::Added })?;
        call.remember_given();
        Ok(approved)
    }
}

impl Operation for Reject {
    type Output = Rejected;
    const NAME: &str = "reject";
    const ROLE: Role = Role::Admin;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "pending/{chassis_id}/reject");

    fn run(self, call: &mut Call) -> Result<Rejected, Error> {
        let actor = call.actor;
        let rejected = call.write(|tx| {
            let (request, _) = find(tx, actor, &self.chassis_id, self.fingerprint.as_deref())?;
            let chassis_id = request.chassis_id.to_string();
            if !request.is_rejected {
                let what = format!(
                    "rejected the box {chassis_id}, with the key {}",
                    request.public_key.fingerprint()
                );
                audit::add(tx, vec![AuditEntry::about_fleet(&actor.who, what)])?;
                joins::save_request(tx, &Request { is_rejected: true, ..request })?;
            }
            Ok(chassis_id)
        })?;
        call.settle(Keys::Unchanged).map(|()| Rejected { rejected })
    }
}

/// The requests on which the actor has `role`, each with its join key.
fn in_scope(
    tx: &Tx,
    actor: &Actor,
    role: Role,
    requests: Vec<Request>,
) -> anyhow::Result<Vec<(Request, JoinKey)>> {
    let mut keys = joins::keys(tx)?;
    keys.retain(|key| actor.may(role, key.labels.as_labels()));
    let with_key = |request: Request| {
        let key = keys.iter().find(|key| key.identity == request.join_key)?;
        Some((request, key.clone()))
    };
    Ok(requests.into_iter().filter_map(with_key).collect())
}

fn find(
    tx: &Tx,
    actor: &Actor,
    chassis_id: &str,
    fingerprint: Option<&str>,
) -> anyhow::Result<(Request, JoinKey)> {
    let mut found = in_scope(tx, actor, Role::Admin, joins::requests_of(tx, chassis_id.trim())?)?;
    let fingerprint_of = |(request, _): &(Request, JoinKey)| request.public_key.fingerprint();
    if let Some(wanted) = fingerprint {
        found.retain(|claim| fingerprint_of(claim).eq_ignore_ascii_case(wanted.trim()));
    } else if found.iter().any(|(request, _)| !request.is_rejected) {
        found.retain(|(request, _)| !request.is_rejected);
    }
    if found.len() > 1 {
        bail!(Error::conflict(format!(
            "{} boxes claim {chassis_id}; add --fingerprint, with the one that `vsup status` shows on the right box",
            found.len()
        )));
    }
    let which = if fingerprint.is_some() { " with that fingerprint" } else { "" };
    let unknown =
        format!("no box {chassis_id}{which} waits; `vsup controller pending` lists those that do");
    found.pop().context(ErrorKind::NotFound.because(unknown))
}

/// Names other branches only if the actor may see them.
fn describe(tx: &Tx, actor: &Actor, request: Request, key: JoinKey) -> anyhow::Result<PendingBox> {
    let holder = joins::holder_of(tx, &request.chassis_id)?;
    let holder = holder.filter(|branch| {
        branch.key_kind() != KeyKind::Awaited && actor.may(Role::Viewer, &branch.labels)
    });
    let mut disk_of = request.disk_of.map(|name| name.to_string());
    if let Some(name) = disk_of.as_ref().filter(|_| !actor.sees_whole_fleet()) {
        let namesakes = branches::load(tx, &branches::named(tx, name)?)?;
        disk_of
            .take_if(|_| !namesakes.iter().any(|branch| actor.may(Role::Viewer, &branch.labels)));
    }
    let revoked = "chassis_key = $1 AND revoked_at IS NOT NULL ORDER BY revoked_at DESC LIMIT 1";
    let revoked = branches::load(tx, &branches::ids(tx, revoked, &request.chassis_key)?)?.pop();
    let revoked = revoked.filter(|row| holder.is_none() && actor.may(Role::Viewer, &row.labels));
    Ok(PendingBox {
        revoked_as: revoked.map(|row| row.name),
        chassis_id: request.chassis_id.to_string(),
        model: request.model,
        macs: request.macs,
        address: request.address,
        fingerprint: request.public_key.fingerprint(),
        join_key: key.name,
        serial_of: holder.map(|branch| branch.name.to_string()),
        disk_of,
        first_seen: request.first_seen,
        last_seen: request.last_seen,
    })
}
