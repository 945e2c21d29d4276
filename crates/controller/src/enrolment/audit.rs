//! The audit log: who changed the fleet, when, and how. Field names are a contract.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::time::WallTime;

use super::keys::KeyKind;
use super::{Branch, BranchId, Enrolment};

/// The name under which a controller's own changes appear in the audit log.
pub const ITSELF: &str = "the controller";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Audit {
    #[schemars(with = "String")]
    pub time: WallTime,
    pub who: String,
    /// The branch's name at that time. It is empty if the entry is about the whole fleet.
    pub branch: String,
    pub what: String,
}

/// An audit log entry as it is stored. The schema of the database table `audit` describes the
/// fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuditEntry {
    pub key: i64,
    pub branch_id: Option<BranchId>,
    pub orphan_key: Option<String>,
    #[serde(flatten)]
    pub audit: Audit,
}

impl AuditEntry {
    pub fn about_fleet(who: &str, what: String) -> Self {
        let audit = Audit { time: clock::wall(), who: who.into(), branch: String::new(), what };
        Self { key: fastrand::i64(..), branch_id: None, orphan_key: None, audit }
    }

    pub fn about_branch(who: &str, id: BranchId, name: &str, what: String) -> Self {
        let mut entry = Self::about_fleet(who, what);
        entry.branch_id = Some(id);
        entry.audit.branch = name.into();
        entry
    }
}

/// Builds the audit entries for a change by comparing the enrolment before and after it, so that no
/// operation can forget to log what it changed.
pub fn entries_between(before: &Enrolment, after: &Enrolment, who: &str) -> Vec<AuditEntry> {
    let earlier: HashMap<_, _> = before.branches().map(|branch| (branch.id, branch)).collect();
    let revoked = after.revoked_branches.values().filter(|gone| earlier.contains_key(&gone.id));
    let revoked = revoked.map(|gone| {
        let what = format!("revoked; it was chassis {}", gone.chassis_id);
        AuditEntry::about_branch(who, gone.id, &gone.name, what)
    });
    let changed = after.branches().filter_map(|branch| {
        let Branch { id, name, chassis_id, management_ip, .. } = branch;
        let what = match (earlier.get(id), before.revoked_branches.get(id)) {
            (Some(old), _) => differences(old, branch).join("; "),
            (None, Some(gone)) => {
                let old = &gone.chassis_id;
                format!("no longer revoked; chassis id: {old} to {chassis_id}; has a new key")
            }
            (None, None) => format!("enrolled: chassis {chassis_id}, at {management_ip}"),
        };
        (!what.is_empty()).then(|| AuditEntry::about_branch(who, *id, name, what))
    });
    revoked.chain(changed).collect()
}

pub fn differences(old: &Branch, new: &Branch) -> Vec<String> {
    if old == new {
        return Vec::new();
    }
    let facts = |branch: &Branch| {
        let wans = branch.wans.iter().map(|wan| {
            let mut text = format!("{wan} {}", wan.address);
            text.extend(wan.gateway.map(|gateway| format!(" via {gateway}")));
            text.extend(wan.dns.iter().map(|server| format!(" dns {server}")));
            text.extend(wan.proxy.iter().map(|proxy| format!(" proxy {proxy}")));
            let account = wan.proxy.as_ref().and_then(|proxy| proxy.account.as_ref());
            text.extend(account.map(|account| format!(" as {}", account.user)));
            text.extend(wan.metered.map(|budget| format!(" metered {budget}")));
            text
        });
        let labels = branch.labels.iter().map(|(name, value)| format!("{name}={value}"));
        [
            ("name", branch.name.to_string()),
            ("chassis id", branch.chassis_id.to_string()),
            ("management IP", branch.management_ip.to_string()),
            ("WANs", wans.collect::<Vec<_>>().join(", ")),
            ("labels", labels.collect::<Vec<_>>().join(", ")),
            ("hub", if branch.hub { "yes" } else { "no" }.into()),
        ]
    };
    let or_none = |text: String| if text.is_empty() { "none".into() } else { text };
    let changed = facts(old).into_iter().zip(facts(new)).filter(|(old, new)| old != new);
    let changed = changed
        .map(|((what, old), (_, new))| format!("{what}: {} to {}", or_none(old), or_none(new)));
    let passwords = |branch: &Branch| {
        let accounts = branch.wans.iter().flat_map(|wan| wan.accounts());
        Vec::from_iter(accounts.map(|account| account.password.clone()))
    };
    let keys = [
        (passwords(new).iter().any(|own| !passwords(old).contains(own)), "has a new WAN password"),
        (
            old.key != new.key,
            if new.key_kind() == KeyKind::Awaited {
                "waits for its box to join"
            } else if old.key_kind() == KeyKind::Awaited && new.joins() {
                "its box has joined"
            } else {
                "has a new key"
            },
        ),
        (new.next.is_some() && old.next.is_none(), "is offered a new key"),
        (new.boot.is_some() && old.boot.is_none(), "has a key for its initramfs"),
        (new.boot.is_none() && old.boot.is_some(), "its initramfs's key has ended"),
    ];
    changed
        .chain(keys.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()))
        .collect()
}
