//! Builds a snapshot from the values read from a Versa configuration and from the command-line
//! flags. Where both give a value, the flag's is used.

use vsup_model::config::snapshot_rules::{MAX_ENTRIES, check_networks};
use vsup_model::endpoint::Host;
use vsup_model::name::{Label, SnapshotName};
use vsup_model::snapshot::{Controller, Credential, Proposals, Snapshot};

use super::facts::{Device, Devices, Profile};
use super::findings::{Findings, Setting, some_of};
use super::supplied::Supplied;
use super::wans::Wans;
use super::{algorithms, keys};

const STAGING: &str = "branch-staging-sdwan";
const PRESTAGING: &str = "branch-prestaging-sdwan";

/// Builds the snapshot. Continues after each problem, so that `findings` collects them all.
pub fn snapshot(
    devices: &Devices,
    name: &SnapshotName,
    supplied: &Supplied,
    findings: &mut Findings,
) -> Option<Snapshot> {
    check_management(supplied, findings);
    let device = device(devices, supplied, findings)?;
    let chosen = profile(device, name, supplied, findings);
    let branch = (supplied.branch.clone())
        .or_else(|| findings.one(Setting("system identification name", "--branch"), &device.name));
    let org = chosen.map(|(org, _)| org);
    let chassis_id = supplied.chassis_id.clone().or_else(|| chassis_id(device, org, findings));
    let Some((_, profile)) = chosen else {
        if supplied.interfaces.is_empty() {
            Wans { device, profile: &Profile::default(), supplied, controllers: &[] }
                .find(findings);
        }
        return None;
    };

    let local = &profile.local_auth;
    let peer = &profile.peer_auth;
    let setting = Setting("local-auth-info id-string", "--id");
    let id = supplied.id.clone().or_else(|| keys::identity(local, setting, findings));
    let setting = Setting("local-auth-info key", "--psk-file");
    let key = keys::key(local, supplied.psk_file.as_deref(), setting, findings);
    let setting = Setting("peer-auth-info id-string", "--controller-id");
    let peer_id =
        supplied.controller_id.clone().or_else(|| keys::identity(peer, setting, findings));
    let setting = Setting("peer-auth-info key", "--remote-psk-file");
    let peer_key = keys::key(peer, supplied.remote_psk_file.as_deref(), setting, findings);
    if id.is_some() && id == peer_id {
        findings.refuse::<()>("both sides have the same id; give --id or --controller-id");
    }

    let hosts = given_or(&supplied.controllers, || peers(profile, findings));
    let wans = Wans { device, profile, supplied, controllers: &hosts }.find(findings);
    if hosts.len().max(wans.len()) > MAX_ENTRIES {
        findings
            .refuse::<()>(format!("give at most {MAX_ENTRIES} of --controller and --interface"));
    }
    let proposals = Proposals {
        ike: given_or(&supplied.ike, || algorithms::ike(profile, findings)),
        esp: given_or(&supplied.esp, || algorithms::esp(profile, findings)),
    };

    let key = key?;
    let peer_id = peer_id?;
    let peer_key = peer_key?;
    let controllers = hosts.into_iter().map(|address| Controller {
        tls_port: None,
        address,
        port: None,
        id: peer_id.clone(),
        subnets: supplied.subnets.clone(),
        alarm_url: supplied.alarm_url.clone(),
        remote_psk: (peer_key != key).then(|| peer_key.clone()),
    });
    Some(Snapshot {
        check_in: None,
        heartbeat: None,
        login: None,
        imported: None,
        origin: Default::default(),
        branch: branch?,
        chassis_id: chassis_id?,
        id: id?,
        controllers: controllers.collect(),
        credential: Credential::Psk(key),
        wans,
        proposals,
    })
}

fn given_or<T: Clone>(given: &[T], read: impl FnOnce() -> Vec<T>) -> Vec<T> {
    if given.is_empty() { read() } else { given.to_vec() }
}

fn check_management(supplied: &Supplied, findings: &mut Findings) {
    if supplied.subnets.is_empty() {
        findings
            .refuse::<()>("the management network behind the controller is missing; give --subnet");
    } else if let Err(mistake) = check_networks(&supplied.subnets, supplied.alarm_url.as_ref()) {
        findings.refuse::<()>(format!("{mistake} (see --subnet and --alarm-url)"));
    }
}

fn device<'a>(
    Devices { by_name: devices, .. }: &'a Devices,
    supplied: &Supplied,
    findings: &mut Findings,
) -> Option<&'a Device> {
    let known = || some_of(devices.keys().filter(|name| !name.is_empty()));
    if let Some(name) = &supplied.device {
        let unknown = || format!("--device {name} is not in the file, which has: {}", known());
        return devices.get(name).or_else(|| findings.refuse(unknown()));
    }
    let mut with_profiles = devices.values().filter(|device| !device.profiles.is_empty());
    match (with_profiles.next(), with_profiles.next()) {
        (Some(only), None) => Some(only),
        (Some(_), Some(_)) => {
            findings.refuse(format!("the file has several devices ({}); give --device", known()))
        }
        (None, _) => findings.refuse("the file has no `ipsec vpn-profile`; capture all of it"),
    }
}

/// Chooses the vpn-profile to import, and returns it with the name of the organisation (Versa's
/// `org`) that it belongs to.
fn profile<'a>(
    device: &'a Device,
    name: &SnapshotName,
    supplied: &Supplied,
    findings: &mut Findings,
) -> Option<(&'a str, &'a Profile)> {
    let (wanted, other) = match &**name {
        SnapshotName::PRESTAGING => (PRESTAGING, STAGING),
        _ => (STAGING, PRESTAGING),
    };
    let all = device.profiles.iter();
    let of_type =
        |kind| all.clone().filter(|(_, profile)| profile.vpn_type.has(kind)).collect::<Vec<_>>();
    let full_name = |(org, name): &(String, String)| format!("{org}/{name}");
    let mut found = match &supplied.profile {
        Some(given) => {
            all.clone().filter(|(key, _)| key.1 == *given || full_name(key) == *given).collect()
        }
        None => of_type(wanted),
    };
    if found.is_empty() && supplied.profile.is_none() {
        found = of_type(other);
        if let [(key, _)] = found.as_slice() {
            let used = full_name(key);
            findings.warn(format!("there is no {wanted} profile; using {used}, which is {other}"));
        }
    }
    let problem = match (found.as_slice(), &supplied.profile) {
        ([((org, _), profile)], _) => return Some((org, profile)),
        ([], Some(given)) => format!("there is no vpn-profile {given}"),
        ([], None) => format!("no vpn-profile has vpn-type {wanted}"),
        _ => "several vpn-profiles fit".into(),
    };
    if found.is_empty() {
        found.extend(all);
    }
    let choices = some_of(found.iter().map(|(key, _)| full_name(key)));
    findings.refuse(format!("{problem}; give --profile with one of: {choices}"))
}

/// Finds the branch's chassis id. Uses the one set for `org`, the organisation of the imported
/// vpn-profile. If that has none, uses the id that the other organisations set, provided they
/// agree.
fn chassis_id(device: &Device, org: Option<&str>, findings: &mut Findings) -> Option<Label> {
    let setting = Setting("sd-wan site chassis-id", "--chassis-id");
    if let Some(own) =
        org.and_then(|org| device.chassis_ids.get(org)).filter(|ids| !ids.0.is_empty())
    {
        return findings.one(setting, own);
    }
    let mut all = device.chassis_ids.values().flat_map(|values| &values.0);
    let Some(first) = all.next() else { return findings.missing(setting) };
    if let Some(other) = all.find(|other| other.text != first.text) {
        return findings.unusable(setting, other, format!("it differs from line {}", first.line));
    }
    let only = findings.only(setting, std::slice::from_ref(first))?;
    findings.parsed(setting, only)
}

/// Reads the controllers' addresses from the profile's `peer` setting. A list on one line names
/// several controllers, but different values on separate lines are refused as a contradiction.
fn peers(profile: &Profile, findings: &mut Findings) -> Vec<Host> {
    let setting = Setting("peer inet", "--controller");
    match profile.peer_address.0.as_slice() {
        all @ [first, .., last] if first.line == last.line => {
            all.iter().filter_map(|value| findings.parsed(setting, value)).collect()
        }
        _ => findings.one(setting, &profile.peer_address).into_iter().collect(),
    }
}
