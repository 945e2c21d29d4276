//! Translates the vendor's algorithm names to strongSwan's.

use vsup_model::snapshot::Proposal;

use super::facts::{Profile, Values};
use super::findings::{Findings, Setting};

/// The transforms (pairs of a cipher and a hash) to propose if the configuration names none.
/// Versa's published default comes first, and the others cover Versa releases whose default
/// differs.
const USUAL_TRANSFORMS: [&str; 3] = ["aes256-sha256", "aes128-sha256", "aes128-sha1"];
const USUAL_GROUPS: [&str; 2] = ["ecp256", "modp2048"];

pub fn ike(profile: &Profile, findings: &mut Findings) -> Vec<Proposal> {
    let transform = Setting("ike transform", "--ike-proposal");
    let group = Setting("ike group", "--ike-proposal");
    let transforms = translate(&profile.ike_transform, transform, ike_transform, findings);
    let groups = translate(&profile.ike_group, group, key_exchange, findings);
    if transforms.is_empty() && groups.is_empty() {
        findings.warn("the profile names no IKE algorithms; the defaults apply");
        return Vec::new();
    }
    let transforms = or_usual(transforms, transform, &USUAL_TRANSFORMS, findings);
    combine(&transforms, &or_usual(groups, group, &USUAL_GROUPS, findings))
}

pub fn esp(profile: &Profile, findings: &mut Findings) -> Vec<Proposal> {
    let transform = Setting("ipsec transform", "--esp-proposal");
    let group = Setting("ipsec pfs-group", "--esp-proposal");
    let pfs =
        |name: &str| if name == "mod-none" { Some(String::new()) } else { key_exchange(name) };
    let mut groups = translate(&profile.esp_group, group, pfs, findings);
    let transforms = translate(&profile.esp_transform, transform, esp_transform, findings);
    if transforms.is_empty() && groups.iter().all(String::is_empty) {
        return Vec::new();
    }
    if groups.is_empty() {
        groups.push(String::new());
    }
    combine(&or_usual(transforms, transform, &USUAL_TRANSFORMS, findings), &groups)
}

/// Returns the algorithms that the configuration `named`, or the `usual` ones with a warning if it
/// named none. Versa's listing omits a setting that has its default value.
fn or_usual(
    named: Vec<String>,
    Setting(path, _): Setting,
    usual: &[&str],
    findings: &mut Findings,
) -> Vec<String> {
    if !named.is_empty() {
        return named;
    }
    findings.warn(format!("the profile names no `{path}`; offering {}", usual.join(", ")));
    usual.iter().copied().map(String::from).collect()
}

fn translate(
    values: &Values,
    setting: Setting,
    words: impl Fn(&str) -> Option<String>,
    findings: &mut Findings,
) -> Vec<String> {
    let translated = values.0.iter().filter_map(|value| {
        let unknown = format!("the algorithm `{}` is unknown", value.text);
        words(&value.text.to_ascii_lowercase())
            .or_else(|| findings.unusable(setting, value, unknown))
    });
    translated.collect()
}

fn combine(transforms: &[String], groups: &[String]) -> Vec<Proposal> {
    let joined = transforms
        .iter()
        .flat_map(|transform| groups.iter().map(move |group| format!("{transform}-{group}")));
    joined.filter_map(|text| text.trim_end_matches('-').parse().ok()).collect()
}

fn key_exchange(name: &str) -> Option<String> {
    let word = match name.strip_prefix("mod")? {
        "1" => "modp768",
        "2" => "modp1024",
        "5" => "modp1536",
        "14" => "modp2048",
        "15" => "modp3072",
        "16" => "modp4096",
        "19" => "ecp256",
        "20" => "ecp384",
        "21" => "ecp521",
        "25" => "ecp192",
        "26" => "ecp224",
        _ => return None,
    };
    Some(word.into())
}

const AES: [&str; 3] = ["aes128", "aes192", "aes256"];
const HASHES: [&str; 5] = ["md5", "sha1", "sha256", "sha384", "sha512"];

fn ike_transform(name: &str) -> Option<String> {
    let (cipher, hash) = name.split_once('-')?;
    match hash.strip_prefix("gcm-") {
        Some(prf) if AES.contains(&cipher) && HASHES.contains(&prf) => {
            Some(format!("{cipher}gcm16-prf{prf}"))
        }
        _ => ((AES.contains(&cipher) || cipher == "3des") && HASHES.contains(&hash))
            .then(|| name.into()),
    }
}

fn esp_transform(name: &str) -> Option<String> {
    let name = name.strip_prefix("esp-")?;
    let (cipher, hash) = name.rsplit_once('-')?;
    if hash == "gcm" && AES.contains(&cipher) {
        return Some(format!("{cipher}gcm16"));
    }
    let cipher = cipher.replace("-ctr", "ctr");
    let is_cipher =
        AES.contains(&cipher.trim_end_matches("ctr")) || matches!(&*cipher, "3des" | "null");
    let hash =
        if hash == "xcbc" { "aesxcbc" } else { HASHES.into_iter().find(|known| *known == hash)? };
    is_cipher.then(|| format!("{cipher}-{hash}"))
}
