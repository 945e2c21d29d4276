//! An entry under `services` as it is written, and how it is validated.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::{self, Deserializer};

use super::command::Command;
use super::dirs::AbsolutePath;
use super::limits::{LimitKey, Limits};
use super::probe::{ProbeFile, ReadyFile};
use super::service::{
    EnvFile, ExecContext, Guard, Kind, Manager, NamedSignal, Reload, Restart, Run, RuntimeDir,
    Service, Stop, Unit, VariableName,
};
use super::yaml::{Entries, Mistake, OneOrMore};
use crate::name::{Label, ServiceName};
use crate::text::Secret;
use crate::time::{Period, Span};
use crate::unit::UnitName;

const START_TIMEOUT: Duration = Duration::from_secs(90);
/// The default start timeout for a systemd unit. It is a year, so that vsup does not overrule the
/// unit's own `TimeoutStartSec=`.
const UNIT_START_TIMEOUT: Duration = Duration::from_secs(366 * 24 * 3600);
/// The default start timeout for a unit that owns the WAN. The tunnel waits while that unit starts,
/// so the start needs a limit. The limit is longer than systemd's default.
const WAN_OWNER_START_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RestartFile {
    delay: Option<Span>,
    max_delay: Option<Period>,
    reset_after: Option<Period>,
}

impl RestartFile {
    pub fn over(self, base: Restart) -> Result<Restart, Mistake> {
        // If an inherited `delay` or `max_delay` conflicts with a value set here, adjust the
        // inherited one.
        let delay = self.delay.map(|span| span.0);
        let inherited_max = base.max_delay.max(delay.unwrap_or_default());
        let max_delay = self.max_delay.map_or(inherited_max, |period| period.0);
        let delay = delay.unwrap_or(base.delay.min(max_delay));
        if delay > max_delay {
            let fix = "this is shorter than delay; raise it, or lower delay";
            return Err(Mistake::new(fix).at("max_delay"));
        }
        let reset_after = self.reset_after.map_or(base.reset_after, |period| period.0);
        Ok(Restart { delay, max_delay, reset_after })
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Type {
    #[default]
    Daemon,
    Oneshot,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServiceFile {
    command: Option<Command>,
    unit: Option<UnitName>,
    r#type: Option<Type>,
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    critical: Option<bool>,
    #[serde(default, deserialize_with = "crate::text::unquoted")]
    owns_wan: bool,
    start_timeout: Option<Period>,
    stop: Option<Stop>,
    #[serde(default)]
    restart: RestartFile,
    #[serde(default)]
    needs: OneOrMore<ServiceName>,
    after: Option<OneOrMore<ServiceName>>,
    reload: Option<Reload>,
    ready: Option<ReadyFile>,
    health: Option<Box<ProbeFile>>,
    watchdog: Option<Period>,
    #[serde(default)]
    guard: Vec<Guard>,
    user: Option<Label>,
    group: Option<Label>,
    env: Option<Entries<VariableName, Secret>>,
    env_file: Option<OneOrMore<EnvFile>>,
    directory: Option<AbsolutePath>,
    runtime_dir: Option<RuntimeDir>,
    limits: Option<Entries<LimitKey, String>>,
    pre_start: Option<Command>,
    post_start: Option<Command>,
    post_stop: Option<Command>,
}

impl ServiceFile {
    pub fn validate(self, name: &ServiceName, restart: Restart) -> Result<Service, Mistake> {
        if self.unit.is_some()
            && let Some((key, setting)) = self.key_of_systemd()
        {
            let fix = format!("systemd runs this unit; remove this key, and set {setting} there");
            return Err(Mistake::new(fix).at(key));
        }
        let health = self.health.map(|file| file.into_check().map(Box::new));
        let health = health.transpose().map_err(|mistake| mistake.at("health"))?;
        let (manager, start_timeout) = match (self.unit, self.command) {
            (None, None) => {
                return Err(Mistake::new("`command` is missing; give one, or a systemd `unit`"));
            }
            (Some(name), _) => {
                let unit = Unit { name, health, guards: self.guard };
                let limit =
                    if self.owns_wan { WAN_OWNER_START_TIMEOUT } else { UNIT_START_TIMEOUT };
                (Manager::Systemd(Arc::new(unit)), limit)
            }
            (None, Some(command)) => {
                let for_daemons = [
                    ("ready", self.ready.is_some()),
                    ("health", health.is_some()),
                    ("watchdog", self.watchdog.is_some()),
                    ("reload", self.reload.is_some()),
                ];
                let daemon_key = for_daemons.iter().find(|(_, is_given)| *is_given);
                let kind = match (self.r#type.unwrap_or_default(), daemon_key) {
                    (Type::Oneshot, None) => Kind::Oneshot,
                    (Type::Oneshot, Some((key, _))) => {
                        let fix = "a oneshot is done when it exits 0; remove this key";
                        return Err(Mistake::new(fix).at(key));
                    }
                    (Type::Daemon, _) => {
                        let ready = self.ready.map(ReadyFile::validate).transpose();
                        let ready = ready.map_err(|mistake| mistake.at("ready"))?;
                        Kind::Daemon {
                            ready,
                            health,
                            watchdog: self.watchdog.map(|period| period.0),
                        }
                    }
                };
                let limits = Limits::validate(self.limits.unwrap_or_default());
                let run = Run {
                    command,
                    kind,
                    stop: self.stop.unwrap_or_default(),
                    guards: self.guard,
                    pre_start: self.pre_start,
                    post_start: self.post_start,
                    post_stop: self.post_stop,
                    context: ExecContext {
                        user: self.user,
                        group: self.group,
                        env: self.env.unwrap_or_default().0,
                        env_files: self.env_file.unwrap_or_default().0,
                        directory: self.directory,
                        runtime_dir: self.runtime_dir,
                        limits: limits.map_err(|mistake| mistake.at("limits"))?,
                    },
                };
                (Manager::Vsup(Arc::new(run)), START_TIMEOUT)
            }
        };
        Ok(Service {
            name: name.clone(),
            critical: self.critical.unwrap_or(true),
            owns_wan: self.owns_wan,
            needs: self.needs.0,
            after: self.after.unwrap_or_default().0,
            restart: self.restart.over(restart).map_err(|mistake| mistake.at("restart"))?,
            start_timeout: self.start_timeout.map_or(start_timeout, |period| period.0),
            reload: self.reload,
            manager,
        })
    }

    /// Finds the first key in this entry that, for a unit, belongs in the unit file instead.
    /// Returns the key and the equivalent systemd directive.
    fn key_of_systemd(&self) -> Option<(&'static str, &'static str)> {
        let keys = [
            (self.command.is_some(), "command", "ExecStart="),
            (self.r#type.is_some(), "type", "Type="),
            (self.ready.is_some(), "ready", "Type="),
            (self.stop.is_some(), "stop", "ExecStop= or KillSignal="),
            (self.after.is_some(), "after", "After="),
            (self.reload.is_some(), "reload", "ExecReload="),
            (self.watchdog.is_some(), "watchdog", "WatchdogSec="),
            (self.user.is_some(), "user", "User="),
            (self.group.is_some(), "group", "Group="),
            (self.env.is_some(), "env", "Environment="),
            (self.env_file.is_some(), "env_file", "EnvironmentFile="),
            (self.directory.is_some(), "directory", "WorkingDirectory="),
            (self.runtime_dir.is_some(), "runtime_dir", "RuntimeDirectory="),
            (self.limits.is_some(), "limits", "MemoryMax= or the like"),
            (self.pre_start.is_some(), "pre_start", "ExecStartPre="),
            (self.post_start.is_some(), "post_start", "ExecStartPost="),
            (self.post_stop.is_some(), "post_stop", "ExecStopPost="),
        ];
        keys.into_iter().find_map(|(is_given, key, setting)| is_given.then_some((key, setting)))
    }
}

impl<'de> Deserialize<'de> for Reload {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct ByCommand {
            command: Command,
        }
        struct Read;
        impl<'de> de::Visitor<'de> for Read {
            type Value = Reload;
            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("a signal such as HUP, or {command: [/bin/app, --reload]}")
            }
            fn visit_str<E: de::Error>(self, name: &str) -> Result<Reload, E> {
                name.parse().map(|NamedSignal(signal)| Reload::Signal(signal)).map_err(E::custom)
            }
            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Reload, E> {
                self.visit_str(&number.to_string())
            }
            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<Reload, M::Error> {
                let read = ByCommand::deserialize(de::value::MapAccessDeserializer::new(map));
                read.map(|by_command| Reload::Command(by_command.command))
            }
        }
        input.deserialize_any(Read)
    }
}
