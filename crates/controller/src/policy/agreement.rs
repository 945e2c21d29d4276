//! Finds differences in the settings that must be equal on all members of a fleet, that is, on all
//! controllers that share a database.
//!
//! A difference causes only a warning, since an operator changes a setting on one member at a time.

use std::collections::BTreeMap;

use vsup_model::snapshot::Controller;

use crate::config::{Auth, ControllerConfig};
use crate::enrolment::{Common, Member};

const HEARTBEAT: &str = "heartbeat";
const UNSET: &str = "none";

/// The settings that must be equal on all controllers of a fleet, as text, by their config keys.
/// Lists are sorted and login keys are reduced to fingerprints, so that neither order nor a key's
/// comment makes a difference.
pub fn settings(config: &ControllerConfig) -> BTreeMap<String, String> {
    let login = config.login.as_ref();
    let keys = login.iter().flat_map(|login| login.keys.iter()).map(|key| key.fingerprint());
    let auth = match config.auth {
        Auth::Psk => "psk",
        Auth::Certificate => "certificate",
    };
    let mut settings = BTreeMap::new();
    let mut add = |key: &str, mut values: Vec<String>| {
        values.sort();
        values.dedup();
        let value = if values.is_empty() { UNSET.to_owned() } else { values.join(", ") };
        settings.insert(key.to_owned(), value);
    };
    add("auth", vec![auth.to_owned()]);
    add("check_in", config.check_in.iter().map(ToString::to_string).collect());
    add(HEARTBEAT, config.heartbeat.iter().map(ToString::to_string).collect());
    add("login.keys", keys.chain(config.withdraws_all_keys.then(|| "[]".into())).collect());
    add("report_moves", vec![config.report_moves.to_string()]);
    add("management.pool", vec![config.pool.to_string()]);
    add("peers", config.peers.iter().map(describe).collect());
    let rules = config.login_rules.unwrap_or_default();
    add("login.operators", vec![rules.operators.to_string()]);
    add("login.record", vec![rules.record.to_string()]);
    let roles = config.operators.iter().flat_map(|operators| &operators.roles);
    add("operators.roles", roles.map(ToString::to_string).collect());
    add("audit_syslog", config.audit_syslog.iter().map(ToString::to_string).collect());
    if let Some(login) = login {
        add("login.port", vec![login.port.get().to_string()]);
    }
    settings
}

/// The settings in which the controller `member` differs from `config`, each as its config key, the
/// member's value and our value. A setting that the member has not recorded, because it runs
/// another release, is skipped.
pub fn differences(config: &ControllerConfig, member: &Member) -> Vec<(String, String, String)> {
    let difference = |(key, here): (String, String)| {
        let there = member.settings.get(&key).filter(|there| **there != here)?.clone();
        Some((key, there, here))
    };
    settings(config).into_iter().filter_map(difference).collect()
}

pub fn has_heartbeat(member: &Member) -> bool {
    member.settings.get(HEARTBEAT).is_some_and(|value| value != UNSET)
}

pub fn warnings(config: &ControllerConfig, common: &Common) -> Vec<String> {
    let mut warnings = Vec::new();
    for member in common.others(config) {
        let address = &member.controller.address;
        for (key, there, here) in differences(config, member) {
            warnings.push(format!(
                "member {address} differs in `{key}`: it has {there}, and this one has {here}"
            ));
        }
    }
    warnings
}

fn describe(peer: &Controller) -> String {
    let mut text = format!("{} as {}", peer.address, peer.id);
    text.extend(peer.tls_port.map(|port| format!(" with TLS port {port}")));
    text.extend(peer.subnets.iter().map(|subnet| format!(" to {subnet}")));
    text
}
