//! Reads the IKE identity and the pre-shared key of the branch, or of the controller, from a
//! vpn-profile.

use std::net::IpAddr;
use std::path::Path;

use vsup_model::config::snapshot_rules::key_file;
use vsup_model::snapshot::{Identity, Psk};

use super::facts::{Auth, Value};
use super::findings::{Findings, Setting};

pub fn identity(auth: &Auth, setting: Setting, findings: &mut Findings) -> Option<Identity> {
    let value = findings.only(setting, &auth.id.0)?;
    // Validate the identity before adding a type prefix such as `fqdn:`. With the prefix, the check
    // would no longer recognise a wildcard such as `%any`.
    let plain: Identity = findings.parsed(setting, value)?;
    // strongSwan guesses an identity's type from its text, so add a prefix where the guess would be
    // wrong.
    let prefix = match (auth.id_type.texts().next(), plain.contains('@')) {
        (Some("email"), false) => "email:",
        (Some("fqdn"), has_at) if has_at || plain.parse::<IpAddr>().is_ok() => "fqdn:",
        _ => return Some(plain),
    };
    findings.parsed(setting, &Value { text: format!("{prefix}{plain}"), line: value.line })
}

pub fn key(
    auth: &Auth,
    file: Option<&Path>,
    setting: Setting,
    findings: &mut Findings,
) -> Option<Psk> {
    if let Some(file) = file {
        return key_file(file).map_or_else(|why| findings.refuse(why), Some);
    }
    if let Some(other) = auth.auth_type.0.iter().find(|value| value.text != "psk") {
        let why = "auth-type is not psk, and certificates need a YAML snapshot";
        return findings.unusable(setting, other, why);
    }
    let placeholder =
        auth.key.0.iter().find_map(|value| Some((value, why_placeholder(&value.text)?)));
    if let Some((value, why)) = placeholder {
        return findings.unusable(setting, value, why);
    }
    let value = findings.only(setting, &auth.key.0)?;
    Psk::new(value.text.clone().into())
        .map_or_else(|why| findings.unusable(setting, value, why), Some)
}

/// Why this text is a placeholder and not the real key, if it is.
fn why_placeholder(key: &str) -> Option<&'static str> {
    let lower = key.to_ascii_lowercase();
    let word = lower.trim_matches(|c: char| !c.is_alphanumeric());
    let is_named = ["hidden", "masked", "redacted", "removed", "secret-data"].contains(&word);
    let is_run_of = |mask: &[char]| key.len() >= 3 && lower.chars().all(|c| mask.contains(&c));
    let scheme = key.strip_prefix('$').and_then(|rest| rest.split_once('$'));
    if is_named || is_run_of(&['*', '•', '#', 'x']) || matches!(key, "*" | "/*" | "<secret>") {
        Some("the key is masked")
    } else if scheme.is_some_and(|(number, _)| number.parse::<u8>().is_ok()) {
        Some("the key is encrypted")
    } else if key.starts_with(['“', '„', '‘', '\'']) && key.ends_with(['”', '“', '’', '\''])
    {
        Some("the quotes around the key may or may not be part of it")
    } else {
        None
    }
}
