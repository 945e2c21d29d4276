//! The audit log: who changed the fleet, when, and how. Field names are a contract.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use vsup_model::time::WallTime;

use super::{Branch, Enrolment};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audit {
    pub time: WallTime,
    pub who: String,
    pub branch: String,
    pub what: String,
}

/// The audit entries for a change. They come from comparing the enrolments, so that no command can
/// leave a change out.
pub fn between(before: &Enrolment, after: &Enrolment, who: &str, time: WallTime) -> Vec<Audit> {
    let renamed: HashMap<_, _> =
        after.renamed_since(before).map(|(old, new)| (&new.name, old)).collect();
    let old_names: HashSet<_> = renamed.values().map(|old| &old.name).collect();
    let entry = |branch: &Branch, what: String| Audit {
        time,
        who: who.into(),
        branch: branch.name.to_string(),
        what,
    };
    let is_gone =
        |branch: &&Branch| after.get(&branch.name).is_none() && !old_names.contains(&branch.name);
    let revoked = before.branches().filter(is_gone);
    let revoked = revoked
        .map(|branch| entry(branch, format!("revoked; it was chassis {}", branch.chassis_id)));
    let changed = after.branches().filter_map(|branch| {
        let old = renamed.get(&branch.name).copied();
        let changes = match old.or_else(|| before.get(&branch.name)) {
            Some(old) => differences(old, branch),
            None => vec![format!(
                "enrolled: chassis {}, at {}",
                branch.chassis_id, branch.management_ip
            )],
        };
        (!changes.is_empty()).then(|| entry(branch, changes.join("; ")))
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
    let keys = [
        (old.key != new.key, "has a new key"),
        (new.next.is_some() && old.next != new.next, "is offered a new key"),
    ];
    changed
        .chain(keys.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()))
        .collect()
}
