//! The YAML form of a snapshot.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::certificates;
use crate::config::input::{self, InvalidFile};
use crate::config::yaml::{self, Mistake, OneOrMore};
use crate::model::check_in::Interval;
use crate::model::endpoint::{Host, HttpUrl, Subnet};
use crate::model::login::Login;
use crate::model::name::Label;
use crate::model::snapshot::{
    Controller, Credential, Identity, Proposals, Psk, Snapshot, Wan, WanAddress,
};
use crate::model::text::{MASK, Secret};

const MASKED: &str = "this is a masked key; fill in the real one";
const MAX_KEY_FILE_BYTES: u64 = 64 << 10;
/// More would make a round longer than anyone waits.
pub const MAX_ENTRIES: usize = 16;

/// Key files are found relative to the snapshot.
pub fn parse(path: &Path, text: &str) -> Result<Snapshot, InvalidFile> {
    let base = path.parent().unwrap_or(Path::new("."));
    yaml::parse(path, text, |file: SnapshotFile| file.validate(base))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SnapshotFile {
    branch: Label,
    chassis_id: Label,
    auth: AuthFile,
    controllers: Vec<ControllerFile>,
    #[serde(default)]
    wans: Vec<Wan>,
    #[serde(default)]
    proposals: Proposals,
    login: Option<Login>,
    check_in: Option<Interval>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AuthFile {
    id: Identity,
    psk: Option<Secret>,
    psk_file: Option<PathBuf>,
    /// Each of these three is a file, or else PEM text.
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    ca: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ControllerFile {
    address: Host,
    #[serde(default, deserialize_with = "crate::model::text::unquoted")]
    port: Option<NonZeroU16>,
    #[serde(default, deserialize_with = "crate::model::text::unquoted")]
    tls_port: Option<NonZeroU16>,
    id: Identity,
    subnets: OneOrMore<Subnet>,
    alarm_url: Option<HttpUrl>,
    remote_psk: Option<Secret>,
}

impl SnapshotFile {
    fn validate(self, base: &Path) -> Result<Snapshot, Mistake> {
        let credential = self.auth.credential(base).map_err(|it| it.at("auth"))?;
        if self.controllers.is_empty() {
            return Err(Mistake::new("list at least one").at("controllers"));
        }
        let controllers = each(self.controllers, |file| file.validate(&self.auth.id, &credential));
        let controllers = controllers.map_err(|it| it.at("controllers"))?;
        if self.check_in.is_some() && controllers.iter().all(|it| it.alarm_url.is_none()) {
            return Err(Mistake::new("it needs a controller with an alarm_url").at("check_in"));
        }
        let has_tls = controllers.iter().any(|it| it.tls_port.is_some());
        if let Some(index) = self.wans.iter().position(|wan| wan.proxy.is_some() && !has_tls) {
            let fix = "only TLS can pass a proxy; give a controller its tls_port";
            return Err(Mistake::new(fix).at("proxy").at(index).at("wans"));
        }
        Ok(Snapshot {
            branch: self.branch,
            chassis_id: self.chassis_id,
            controllers,
            id: self.auth.id,
            credential,
            wans: each(self.wans, |wan| check_wan(&wan).map(|()| wan))
                .map_err(|it| it.at("wans"))?,
            proposals: self.proposals,
            login: self.login,
            check_in: self.check_in,
            imported: None,
        })
    }
}

fn each<T, U>(items: Vec<T>, check: impl Fn(T) -> Result<U, Mistake>) -> Result<Vec<U>, Mistake> {
    if items.len() > MAX_ENTRIES {
        return Err(Mistake::new(format!("list at most {MAX_ENTRIES}")));
    }
    items.into_iter().zip(0..).map(|(item, index)| check(item).map_err(|it| it.at(index))).collect()
}

impl AuthFile {
    fn credential(&self, base: &Path) -> Result<Credential, Mistake> {
        let read = |key: &str, path: &Path| {
            let bytes = match path.to_str().filter(|it| it.contains("-----BEGIN")) {
                Some(pem) => Ok(pem.into()),
                None if path == Path::new(MASK) => return Err(Mistake::new(MASKED).at(key)),
                None => input::read_bytes(&base.join(path), MAX_KEY_FILE_BYTES),
            };
            bytes.map_err(|error| Mistake::new(error).at(key))
        };
        match self {
            Self { psk: Some(psk), psk_file: None, cert: None, key: None, ca: None, .. } => {
                text_key(psk).map(Credential::Psk).map_err(|it| it.at("psk"))
            }
            Self { psk: None, psk_file: Some(path), cert: None, key: None, ca: None, .. } => {
                let key = key_file(&base.join(path));
                key.map(Credential::Psk).map_err(|problem| Mistake::new(problem).at("psk_file"))
            }
            Self {
                psk: None,
                psk_file: None,
                cert: Some(cert),
                key: Some(key),
                ca: Some(ca),
                ..
            } => certificates::bundle(read("cert", cert)?, read("key", key)?, read("ca", ca)?)
                .map(Credential::Certificate),
            _ => Err(Mistake::new("give either psk, or psk_file, or all of cert, key and ca")),
        }
    }
}

fn text_key(key: &Secret) -> Result<Psk, Mistake> {
    if key.reveal() == MASK {
        return Err(Mistake::new(MASKED));
    }
    Psk::new(key.reveal().into()).map_err(Mistake::new)
}

pub fn key_file(path: &Path) -> Result<Psk, InvalidFile> {
    let key = as_typed(input::read_bytes(path, MAX_KEY_FILE_BYTES)?);
    Psk::new(key).map_err(|problem| InvalidFile::new(path, None, problem))
}

/// A text key loses what the editor added. A binary one is taken whole.
fn as_typed(bytes: Vec<u8>) -> Vec<u8> {
    let (text, malformed) = input::decode(&bytes);
    let binary = malformed || text.contains(|c: char| c.is_control() && !c.is_whitespace());
    if binary { bytes } else { text.trim_end_matches(['\r', '\n']).into() }
}

impl ControllerFile {
    fn validate(self, own_id: &Identity, credential: &Credential) -> Result<Controller, Mistake> {
        let remote_psk = self.remote_psk.as_ref().map(text_key).transpose();
        let controller = Controller {
            address: self.address,
            port: self.port,
            tls_port: self.tls_port,
            id: self.id,
            subnets: self.subnets.0,
            alarm_url: self.alarm_url,
            remote_psk: remote_psk.map_err(|it| it.at("remote_psk"))?,
        };
        if controller.remote_psk.is_some() && !matches!(credential, Credential::Psk(_)) {
            return Err(Mistake::new("it needs a psk under auth; remove it").at("remote_psk"));
        }
        if controller.id == *own_id {
            return Err(Mistake::new("this is the branch's own id; give the controller's").at("id"));
        }
        check_controller(&controller).map(|()| controller)
    }
}

pub fn check_controller(controller: &Controller) -> Result<(), Mistake> {
    check_networks(&controller.subnets, controller.alarm_url.as_ref())
}

pub fn check_networks(subnets: &[Subnet], alarm_url: Option<&HttpUrl>) -> Result<(), Mistake> {
    let Some(first) = subnets.first() else {
        return Err(Mistake::new("list at least one, such as 10.255.0.0/24").at("subnets"));
    };
    if subnets.iter().any(|it| it.0.addr().is_ipv4() != first.0.addr().is_ipv4()) {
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
    let fix = match (wan.address, wan.gateway) {
        (WanAddress::Dhcp, Some(gateway)) if gateway.is_ipv6() => "DHCP is for IPv4; remove it",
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
