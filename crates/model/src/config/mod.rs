//! Parses config and snapshot files into validated types.

pub mod chassis_id;
pub mod command;
pub mod consumers;
pub mod dirs;
mod graph;
pub mod input;
pub mod limits;
pub mod probe;
pub mod secrets;
pub mod service;
mod service_file;
pub mod snapshot_rules;
pub mod texts;
pub mod yaml;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use consumers::{Consumer, ConsumerFile};
use dirs::{AbsolutePath, Dirs};
use input::InvalidFile;
use probe::{Check, ProbeFile};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use service::Service;
use service_file::{RestartFile, ServiceFile};
use texts::Texts;
use yaml::{Entries, Mistake};

use crate::alarm::MAX_RELEASE_BYTES;
use crate::login::Login;
use crate::name::ServiceName;
use crate::snapshot::Snapshot;
use crate::text::checked_text;
use crate::time::{Period, Span};

pub const MAX_BYTES: u64 = 1 << 20;
const MAX_SERVICES: usize = 1000;
pub const MAX_RESTARTS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Config {
    pub dirs: Dirs,
    pub maintenance: Maintenance,
    pub tunnel: Tunnel,
    pub login: LoginKeys,
    /// Whether vsup keeps a proven copy of all that the rescue runs.
    pub rescue_kit: bool,
    /// If `None`, the serial is the firmware's.
    pub chassis_id: Option<chassis_id::ChassisId>,
    /// If `None`, the release is that of /etc/os-release.
    pub release: Option<Release>,
    pub alarms: Vec<Consumer>,
    /// The bytes of memory that the services may not use, so that the rescue tunnel and login can
    /// still run. If `None`, the memory that the rescue uses is still protected, but the services'
    /// memory is not capped.
    pub reserved_memory: Option<u64>,
    /// The services in start order: each comes after the services that it needs.
    pub services: Vec<Arc<Service>>,
}

checked_text!(Release, |text| {
    if text.trim().is_empty() || text.len() > MAX_RELEASE_BYTES || text.contains(char::is_control) {
        return Err(format!("write one line of up to {MAX_RELEASE_BYTES} bytes, such as 2.4.1"));
    }
    Ok(())
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Maintenance {
    pub restarts: usize,
    pub window: Duration,
    pub unready_for: Duration,
    pub recover_after: Duration,
    pub wan_turn: Duration,
    pub reachable: Option<Check>,
    pub drill_every: Option<Duration>,
    pub send_output: bool,
}

impl Default for Maintenance {
    fn default() -> Self {
        Self {
            restarts: 4,
            window: Duration::from_secs(15 * 60),
            unready_for: Duration::from_secs(15 * 60),
            recover_after: Duration::from_secs(5 * 60),
            wan_turn: Duration::from_secs(10 * 60),
            reachable: None,
            drill_every: None,
            send_output: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tunnel {
    pub esp: Esp,
    /// The path of `charon-systemd` or `charon`, for a box that has it in an unusual place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub charon: Option<AbsolutePath>,
    /// Whether the branch, as a last resort, tries DHCP on every Ethernet port.
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    pub any_port: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Esp {
    #[default]
    Auto,
    Kernel,
    Userspace,
}

/// Where the keys of the rescue login may come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoginKeys {
    #[default]
    Snapshot,
    /// Keys may come from the imported snapshot, or from a controller's update of the snapshot.
    Controller,
    Off,
}

impl LoginKeys {
    pub fn of(self, snapshot: &Snapshot) -> Option<&Login> {
        if self == Self::Off { None } else { snapshot.login.as_ref() }
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, InvalidFile> {
        Self::from_texts(path, &Texts::read(path)?)
    }

    /// Parses a config that consists of one file, with no `services.d`.
    pub fn parse(path: &Path, text: &str) -> Result<Self, InvalidFile> {
        Self::from_texts(path, &text.to_owned().into())
    }

    pub fn from_texts(path: &Path, texts: &Texts) -> Result<Self, InvalidFile> {
        let mut file: ConfigFile = yaml::parse(path, &texts.main, Ok)?;
        let main = (path.to_owned(), &texts.main);
        let names =
            file.services.iter().flat_map(|entries| &entries.0).map(|(name, _)| name.to_string());
        let mut origins: HashMap<_, _> = names.map(|name| (name, main.clone())).collect();
        for (name, text) in &texts.services_d {
            let path = texts::services_d(path).join(name);
            let ServicesFile { services } = yaml::parse(&path, text, Ok)?;
            for (name, _) in &services.0 {
                if let Some((other, _)) = origins.insert(name.to_string(), (path.clone(), text)) {
                    let fix = format!("{} has this name too; rename one", other.display());
                    return Err(Mistake::new(fix).at(name).at("services").in_file(&path, text));
                }
            }
            file.services.get_or_insert_default().0.extend(services.0);
        }
        file.validate().map_err(|mistake| {
            let origin = match mistake.keys() {
                [key, service, ..] if key == "services" => origins.get(service),
                _ => None,
            };
            let (path, text) = origin.unwrap_or(&main);
            mistake.in_file(path, text)
        })
    }

    /// The empty config that the supervisor uses if it has never loaded a valid one.
    pub fn without_services(dirs: Dirs) -> Self {
        Self {
            dirs,
            maintenance: Maintenance::default(),
            tunnel: Tunnel::default(),
            login: LoginKeys::default(),
            rescue_kit: true,
            chassis_id: None,
            release: None,
            alarms: Vec::new(),
            reserved_memory: None,
            services: Vec::new(),
        }
    }
}

/// Whether the file looks like a controller's config rather than a branch's: it has a `management`
/// key and no `services` key. The rest of the config need not be valid.
pub fn is_for_controller(path: &Path) -> bool {
    let text = input::read_text(path, MAX_BYTES).unwrap_or_default();
    let keys = yaml::parse(path, &text, |file: Entries<String, IgnoredAny>| Ok(file.0));
    let has = |wanted| keys.iter().flatten().any(|(key, _)| key == wanted);
    has("management") && !has("services")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    state_dir: Option<AbsolutePath>,
    run_dir: Option<AbsolutePath>,
    log_dir: Option<AbsolutePath>,
    #[serde(default)]
    maintenance: MaintenanceFile,
    #[serde(default)]
    restart: RestartFile,
    #[serde(default)]
    tunnel: Tunnel,
    #[serde(default)]
    login: LoginKeys,
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    rescue_kit: Option<bool>,
    chassis_id: Option<chassis_id::ChassisId>,
    release: Option<Release>,
    #[serde(default)]
    alarms: Vec<ConsumerFile>,
    reserved_memory: Option<String>,
    services: Option<Entries<ServiceName, ServiceFile>>,
}

/// The contents of one file in the `services.d` directory, which adds services to the config.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ServicesFile {
    services: Entries<ServiceName, ServiceFile>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct MaintenanceFile {
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    restarts: Option<NonZeroUsize>,
    window: Option<Period>,
    unready_for: Option<Period>,
    recover_after: Option<Span>,
    wan_turn: Option<Period>,
    reachable: Option<ProbeFile>,
    drill_every: Option<Period>,
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    send_output: bool,
}

impl ConfigFile {
    fn validate(self) -> Result<Config, Mistake> {
        // Treat a missing `services` key as an error, because a power cut may have truncated the
        // file.
        let Some(Entries(files)) = self.services else {
            let fix = "no services are listed; add one, or write `services: {}` to run none";
            return Err(Mistake::new(fix));
        };
        if files.len() > MAX_SERVICES {
            let count = files.len();
            let fix = format!("{count} services are listed; the limit is {MAX_SERVICES}");
            return Err(Mistake::new(fix).at("services"));
        }
        let restart =
            self.restart.over(Default::default()).map_err(|mistake| mistake.at("restart"))?;
        let services: Vec<Arc<Service>> = files
            .into_iter()
            .map(|(name, file)| file.validate(&name, restart).map_err(|mistake| mistake.at(name)))
            .collect::<Result<_, _>>()
            .and_then(graph::in_start_order)
            .map_err(|mistake| mistake.at("services"))?;
        let dirs = Dirs::branch().with(self.state_dir, self.run_dir, self.log_dir);
        let mut units = HashMap::new();
        for service in &services {
            if let Some(other) =
                service.unit().and_then(|unit| units.insert(unit.as_str(), service))
            {
                let fix = format!("{} watches this unit too; remove one", other.name);
                return Err(Mistake::new(fix).at("unit").at(&service.name).at("services"));
            }
            let Some(run) = service.run() else { continue };
            // Refuse a runtime directory that contains one of vsup's own directories. The service's
            // user owns the runtime directory, and could replace vsup's files in it.
            let holds = |own: &&std::path::PathBuf| {
                run.context.runtime_dir.as_ref().is_some_and(|dir| own.starts_with(&dir.0))
            };
            if let Some(own) = [&dirs.state, &dirs.run, &dirs.log].iter().copied().find(holds) {
                let fix = format!("this holds vsup's own {}; choose another", own.display());
                return Err(Mistake::new(fix).at("runtime_dir").at(&service.name).at("services"));
            }
        }
        let reserved_memory = self.reserved_memory.as_deref().map(limits::bytes).transpose();
        Ok(Config {
            dirs,
            maintenance: self
                .maintenance
                .validate()
                .map_err(|mistake| mistake.at("maintenance"))?,
            tunnel: self.tunnel,
            login: self.login,
            rescue_kit: self.rescue_kit.unwrap_or(true),
            chassis_id: self.chassis_id,
            release: self.release,
            alarms: consumers::validate_for_branch(self.alarms)?,
            reserved_memory: reserved_memory.map_err(|mistake| mistake.at("reserved_memory"))?,
            services,
        })
    }
}

impl MaintenanceFile {
    fn validate(self) -> Result<Maintenance, Mistake> {
        let default = Maintenance::default();
        let restarts = self.restarts.map_or(default.restarts, NonZeroUsize::get);
        if restarts > MAX_RESTARTS {
            let fix = format!("the limit is {MAX_RESTARTS}; lower it");
            return Err(Mistake::new(fix).at("restarts"));
        }
        let reachable = self.reachable.map(ProbeFile::into_check).transpose();
        Ok(Maintenance {
            restarts,
            window: self.window.map_or(default.window, |period| period.0),
            unready_for: self.unready_for.map_or(default.unready_for, |period| period.0),
            recover_after: self.recover_after.map_or(default.recover_after, |span| span.0),
            wan_turn: self.wan_turn.map_or(default.wan_turn, |period| period.0),
            reachable: reachable.map_err(|mistake| mistake.at("reachable"))?,
            drill_every: self.drill_every.map(|period| period.0),
            send_output: self.send_output,
        })
    }
}

#[cfg(test)]
mod tests;
