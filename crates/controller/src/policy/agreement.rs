//! The settings that every member must have alike, and which members do not.
//!
//! A difference is only reported, since a setting is changed on one member after another.

use std::collections::BTreeMap;

use vsup_model::snapshot::Controller;

use crate::config::{Auth, ControllerConfig};
use crate::enrolment::{Common, Member};

/// The settings, by their keys in the config. Neither the order of a list nor a login key's comment
/// counts.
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
        let value = if values.is_empty() { "none".to_owned() } else { values.join(", ") };
        settings.insert(key.to_owned(), value);
    };
    add("auth", vec![auth.to_owned()]);
    add("check_in", config.check_in.iter().map(ToString::to_string).collect());
    add("login.keys", keys.chain(config.withdraws_all_keys.then(|| "[]".into())).collect());
    add("management.pool", vec![config.pool.to_string()]);
    add("peers", config.peers.iter().map(describe).collect());
    if let Some(login) = login {
        add("login.port", vec![login.port.get().to_string()]);
    }
    settings
}

/// The keys in which `member` differs from `config`, each with its value there and here. A setting
/// that the member's release does not record is no difference.
pub fn differences(config: &ControllerConfig, member: &Member) -> Vec<(String, String, String)> {
    let difference = |(key, here): (String, String)| {
        let there = member.settings.get(&key).filter(|there| **there != here)?.clone();
        Some((key, there, here))
    };
    settings(config).into_iter().filter_map(difference).collect()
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
