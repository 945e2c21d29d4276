//! The YAML form of a snapshot.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::snapshot_rules::{
    MAX_ENTRIES, MAX_KEY_FILE_BYTES, check_heartbeat, check_networks, check_wan, key_file,
};
use vsup_model::config::yaml::{Mistake, OneOrMore};
use vsup_model::config::{input, yaml};
use vsup_model::endpoint::{Host, HttpUrl, Subnet};
use vsup_model::login::Login;
use vsup_model::name::Label;
use vsup_model::snapshot::{Controller, Credential, Identity, Origin, Proposals, Psk, Snapshot};
use vsup_model::text::{MASK, Secret};
use vsup_model::time::Interval;
use vsup_model::wan::Wan;

use super::certificates;

const MASKED: &str = "this is a masked key; fill in the real one";

/// Parses and validates `text`, the YAML of the snapshot file at `path`. Relative paths of key
/// files are resolved against that file's directory.
pub fn parse(path: &Path, text: &str) -> Result<Snapshot, InvalidFile> {
    let base = path.parent().unwrap_or(Path::new("."));
    yaml::parse(path, text, |file: SnapshotFile| file.validate(base))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SnapshotFile {
    branch: Option<Label>,
    chassis_id: Option<Label>,
    /// The name of a join key, in place of `branch` and `chassis_id`.
    join_key: Option<Label>,
    auth: AuthFile,
    controllers: Vec<ControllerFile>,
    #[serde(default)]
    wans: Vec<Wan>,
    #[serde(default)]
    proposals: Proposals,
    login: Option<Login>,
    check_in: Option<Interval>,
    heartbeat: Option<Interval>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AuthFile {
    id: Identity,
    psk: Option<Secret>,
    psk_file: Option<PathBuf>,
    /// `cert` and the next two fields each hold a file name or PEM text.
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    ca: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ControllerFile {
    address: Host,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    port: Option<NonZeroU16>,
    #[serde(default, deserialize_with = "vsup_model::text::unquoted")]
    tls_port: Option<NonZeroU16>,
    id: Identity,
    subnets: OneOrMore<Subnet>,
    alarm_url: Option<HttpUrl>,
    remote_psk: Option<Secret>,
}

impl SnapshotFile {
    fn validate(self, base: &Path) -> Result<Snapshot, Mistake> {
        let (branch, chassis_id, origin) = match (self.branch, self.chassis_id, self.join_key) {
            (Some(branch), Some(chassis_id), None) => (branch, chassis_id, Origin::Enrolled),
            (None, None, Some(name)) => (name.clone(), name, Origin::JoinKey),
            (_, _, Some(_)) => {
                return Err(
                    Mistake::new("a join snapshot has no branch and no chassis_id").at("join_key")
                );
            }
            (None, _, None) => return Err(Mistake::new("`branch` is missing; add it")),
            (Some(_), None, None) => return Err(Mistake::new("`chassis_id` is missing; add it")),
        };
        let credential = self.auth.credential(base).map_err(|mistake| mistake.at("auth"))?;
        if self.controllers.is_empty() {
            return Err(Mistake::new("list at least one").at("controllers"));
        }
        let controllers =
            check_each(self.controllers, |file| file.validate(&self.auth.id, &credential));
        let controllers = controllers.map_err(|mistake| mistake.at("controllers"))?;
        if self.check_in.is_some()
            && controllers.iter().all(|controller| controller.alarm_url.is_none())
        {
            return Err(Mistake::new("it needs a controller with an alarm_url").at("check_in"));
        }
        check_heartbeat(self.heartbeat, self.check_in)?;
        if origin == Origin::JoinKey
            && controllers.iter().any(|controller| controller.alarm_url.is_none())
        {
            return Err(Mistake::new("each needs an alarm_url, at which the box asks to join")
                .at("controllers"));
        }
        let has_tls = controllers.iter().any(|controller| controller.tls_port.is_some());
        if let Some(index) = self.wans.iter().position(|wan| wan.proxy.is_some() && !has_tls) {
            let fix = "only TLS can pass a proxy; give a controller its tls_port";
            return Err(Mistake::new(fix).at("proxy").at(index).at("wans"));
        }
        Ok(Snapshot {
            branch,
            chassis_id,
            controllers,
            id: self.auth.id,
            credential,
            wans: check_each(self.wans, |wan| check_wan(&wan).map(|()| wan))
                .map_err(|mistake| mistake.at("wans"))?,
            proposals: self.proposals,
            login: self.login,
            check_in: self.check_in,
            heartbeat: self.heartbeat,
            imported: None,
            origin,
        })
    }
}

fn check_each<T, U>(
    items: Vec<T>,
    check: impl Fn(T) -> Result<U, Mistake>,
) -> Result<Vec<U>, Mistake> {
    if items.len() > MAX_ENTRIES {
        return Err(Mistake::new(format!("list at most {MAX_ENTRIES}")));
    }
    items
        .into_iter()
        .zip(0..)
        .map(|(item, index)| check(item).map_err(|mistake| mistake.at(index)))
        .collect()
}

impl AuthFile {
    fn credential(&self, base: &Path) -> Result<Credential, Mistake> {
        let read = |key: &str, path: &Path| {
            let bytes = match path.to_str().filter(|text| text.contains("-----BEGIN")) {
                Some(pem) => Ok(pem.into()),
                None if path == Path::new(MASK) => return Err(Mistake::new(MASKED).at(key)),
                None => input::read_bytes(&base.join(path), MAX_KEY_FILE_BYTES),
            };
            bytes.map_err(|error| Mistake::new(error).at(key))
        };
        match self {
            Self { psk: Some(psk), psk_file: None, cert: None, key: None, ca: None, .. } => {
                text_key(psk).map(Credential::Psk).map_err(|mistake| mistake.at("psk"))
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
            remote_psk: remote_psk.map_err(|mistake| mistake.at("remote_psk"))?,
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
