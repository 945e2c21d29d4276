//! The rules that every snapshot must meet, whether it comes from YAML, from a vendor's config or
//! from flags.

use std::path::Path;

use super::input::{self, InvalidFile};
use super::yaml::Mistake;
use crate::endpoint::{HttpUrl, Subnet};
use crate::snapshot::{Credential, Psk, Snapshot};
use crate::time::Interval;
use crate::wan::{Account, Wan, WanAddress};

pub const MAX_KEY_FILE_BYTES: u64 = 64 << 10;
/// The maximum number of controllers, or of WANs, in a snapshot. With more, trying every route once
/// would take too long.
pub const MAX_ENTRIES: usize = 16;

pub struct Imported {
    pub snapshot: Snapshot,
    pub warnings: Vec<String>,
}

pub fn check_networks(subnets: &[Subnet], alarm_url: Option<&HttpUrl>) -> Result<(), Mistake> {
    let Some(first) = subnets.first() else {
        return Err(Mistake::new("list at least one, such as 10.255.0.0/24").at("subnets"));
    };
    if subnets.iter().any(|subnet| subnet.0.addr().is_ipv4() != first.0.addr().is_ipv4()) {
        let fix = "a branch has one management IP; list only IPv4 or only IPv6 networks";
        return Err(Mistake::new(fix).at("subnets"));
    }
    let inside = |address| subnets.iter().any(|subnet| subnet.0.contains(&address));
    if alarm_url.is_some_and(|url| !url.address().is_some_and(inside)) {
        let fix = "alarms never leave the tunnel; use an IP address within subnets";
        return Err(Mistake::new(fix).at("alarm_url"));
    }
    Ok(())
}

pub fn check_wan(wan: &Wan) -> Result<(), Mistake> {
    if wan.vlan.is_some_and(|vlan| !(1..=4094).contains(&vlan)) {
        return Err(Mistake::new("write a number from 1 to 4094").at("vlan"));
    }
    if wan.accounts().any(Account::is_masked) {
        return Err(Mistake::new("its password is masked; fill in the real one"));
    }
    let fix = match (&wan.address, wan.gateway) {
        (WanAddress::Dhcp, Some(gateway)) if gateway.is_ipv6() => {
            "an IPv6 router announces itself; remove it"
        }
        (WanAddress::Pppoe(_), Some(_)) => "a PPPoE session has no gateway; remove it",
        (WanAddress::Static(own), Some(gateway)) if own.addr().is_ipv4() != gateway.is_ipv4() => {
            "address and gateway must both be IPv4, or both IPv6"
        }
        (WanAddress::Static(own), Some(gateway)) if own.addr() == gateway => {
            "this is the branch's own address; give the router's"
        }
        _ => return Ok(()),
    };
    Err(Mistake::new(fix).at("gateway"))
}

pub fn key_file(path: &Path) -> Result<Psk, InvalidFile> {
    let key = as_typed(input::read_bytes(path, MAX_KEY_FILE_BYTES)?);
    Psk::new(key).map_err(|problem| InvalidFile::new(path, None, problem))
}

/// Strips what an editor adds to a text key: a byte order mark and trailing newlines. A binary key
/// is returned unchanged.
fn as_typed(bytes: Vec<u8>) -> Vec<u8> {
    let (text, malformed) = input::decode(&bytes);
    let binary = malformed || text.contains(|c: char| c.is_control() && !c.is_whitespace());
    if binary { bytes } else { text.trim_end_matches(['\r', '\n']).into() }
}

/// Warns of snapshot settings that are valid, but probably not what the author meant.
pub fn warnings(snapshot: &Snapshot) -> Vec<String> {
    const WEAK: [&str; 11] = [
        "des", "3des", "null", "md5", "sha", "sha1", "modp768", "modp1024", "modp1536", "blowfish",
        "ecp192",
    ];
    let silent = snapshot.controllers.iter().filter(|controller| controller.alarm_url.is_none());
    let silent = silent.map(|controller| {
        format!("controller {} has no alarm_url, so it gets no alarms", controller.address)
    });
    let proposals = snapshot.proposals.ike.iter().chain(&snapshot.proposals.esp);
    let weak = proposals.filter_map(|proposal| {
        let weak: Vec<_> = proposal.split('-').filter(|word| WEAK.contains(word)).collect();
        (!weak.is_empty()).then(|| format!("proposal {proposal} is weak: {}", weak.join(", ")))
    });
    silent.chain(weak).chain(pasted_key(snapshot)).collect()
}

/// Warns if a pre-shared key seems to contain characters pasted from a web page. vsup uses the key
/// unchanged, so it may differ from the key that the operator sees.
fn pasted_key(snapshot: &Snapshot) -> Option<String> {
    let Credential::Psk(own) = &snapshot.credential else { return None };
    let remote =
        snapshot.controllers.iter().filter_map(|controller| controller.remote_psk.as_ref());
    let mut keys = remote.chain([own]).filter_map(|key| str::from_utf8(key.reveal()).ok());
    let unseen = keys.any(|key| key.contains(['\u{a0}', '\u{200b}', '\u{202f}', '\u{feff}']));
    unseen.then(|| "a key holds a no-break or zero-width space; retype it if it was pasted".into())
}

pub fn check_heartbeat(
    heartbeat: Option<Interval>,
    check_in: Option<Interval>,
) -> Result<(), Mistake> {
    let fix = match (heartbeat, check_in) {
        (Some(_), None) => "it needs `check_in` too; add one, such as `check_in: 4h`",
        (Some(heartbeat), Some(check_in)) if heartbeat > check_in => {
            "it is longer than `check_in`, so a dead box would be noticed later; shorten or remove it"
        }
        _ => return Ok(()),
    };
    Err(Mistake::new(fix).at("heartbeat"))
}

#[test]
fn a_heartbeat_needs_a_check_in_that_is_no_shorter() {
    let is_accepted = |heartbeat: &str, check_in: &str| {
        check_heartbeat(heartbeat.parse().ok(), check_in.parse().ok()).is_ok()
    };
    assert!(is_accepted("1m", "4h") && is_accepted("1m", "1m") && is_accepted("", "4h"));
    assert!(!is_accepted("1m", "") && !is_accepted("5h", "4h"));
}
