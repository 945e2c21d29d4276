//! One entry under `services`.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::Deserialize;

use super::command::Command;
use super::dirs::AbsolutePath;
use super::limits::{LimitKey, Limits};
use super::probe::{Check, ProbeFile, Ready, ReadyFile};
use super::yaml::{Entries, Mistake, OneOrMore};
use crate::model::name::{Label, ServiceName};
use crate::model::text::{Secret, checked_text, deserialize_from_text};
use crate::model::time::{Period, Span};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: ServiceName,
    pub critical: bool,
    pub owns_wan: bool,
    pub needs: Vec<ServiceName>,
    pub restart: Restart,
    pub start_timeout: Duration,
    /// A reload restarts the service only if this part changes.
    pub run: Run,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub command: Command,
    pub kind: Kind,
    pub stop: Stop,
    pub guards: Vec<Guard>,
    pub pre_start: Option<Command>,
    pub post_start: Option<Command>,
    pub post_stop: Option<Command>,
    pub context: ExecContext,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Daemon { ready: Option<Ready>, health: Option<Box<Check>> },
    Oneshot,
}

impl Run {
    pub fn notifies(&self) -> bool {
        matches!(self.kind, Kind::Daemon { ready: Some(Ready::Notify), .. })
    }

    pub fn health(&self) -> Option<&Check> {
        match &self.kind {
            Kind::Daemon { health, .. } => health.as_deref(),
            Kind::Oneshot => None,
        }
    }
}

/// What the service's processes, hooks and checks start in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExecContext {
    pub user: Option<Label>,
    pub group: Option<Label>,
    pub env: Vec<(VariableName, Secret)>,
    pub env_files: Vec<EnvFile>,
    pub directory: Option<AbsolutePath>,
    pub runtime_dir: Option<RuntimeDir>,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    pub delay: Duration,
    pub max_delay: Duration,
    pub reset_after: Duration,
}

impl Default for Restart {
    fn default() -> Self {
        let minute = Duration::from_secs(60);
        Self { delay: Duration::from_secs(1), max_delay: minute, reset_after: minute }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stop {
    pub signal: StopSignal,
    pub timeout: Span,
    pub kill: Kill,
    pub command: Option<Command>,
}

impl Default for Stop {
    fn default() -> Self {
        Self {
            signal: StopSignal(Signal::SIGTERM),
            timeout: Span(Duration::from_secs(10)),
            kill: Kill::All,
            command: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kill {
    All,
    Main,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StopSignal(pub Signal);

impl FromStr for StopSignal {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_ascii_uppercase();
        let signal = match name.parse::<i32>() {
            Ok(number) => Signal::try_from(number),
            Err(_) => format!("SIG{}", name.trim_start_matches("SIG")).parse(),
        };
        signal.map(Self).map_err(|_| format!("`{text}` is not a signal; write one such as TERM"))
    }
}

deserialize_from_text!(StopSignal);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Guard {
    pub file: AbsolutePath,
    pub check: Option<Command>,
    #[serde(default)]
    pub on_bad: OnBad,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnBad {
    #[default]
    Restore,
    Remove,
}

checked_text!(VariableName, |text| {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-');
    if !text.is_empty() && text.chars().all(allowed) {
        return Ok(());
    }
    Err("a variable's name is invalid; write each as `NAME: value`".into())
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvFile {
    pub path: AbsolutePath,
    /// Written with a leading `-`, as in systemd.
    pub optional: bool,
}

impl FromStr for EnvFile {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let optional = text.strip_prefix('-');
        Ok(Self { path: optional.unwrap_or(text).parse()?, optional: optional.is_some() })
    }
}

deserialize_from_text!(EnvFile);

/// An absolute path, or a name beneath `/run`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeDir(pub PathBuf);

impl FromStr for RuntimeDir {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let path = PathBuf::from("/run").join(text);
        // The directory is handed to the service's user, so it must be the service's own.
        let shared = path.components().count() < 3 || text.split('/').any(|part| part == "..");
        if shared || text.contains('\0') {
            return Err(format!("`{text}` is not a directory of its own; write one like /run/app"));
        }
        Ok(Self(path))
    }
}

deserialize_from_text!(RuntimeDir);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RestartFile {
    delay: Option<Span>,
    max_delay: Option<Period>,
    reset_after: Option<Period>,
}

impl RestartFile {
    pub fn over(self, base: Restart) -> Result<Restart, Mistake> {
        // An inherited value gives way to one that is written here.
        let delay = self.delay.map(|it| it.0);
        let inherited_max = base.max_delay.max(delay.unwrap_or_default());
        let max_delay = self.max_delay.map_or(inherited_max, |it| it.0);
        let delay = delay.unwrap_or(base.delay.min(max_delay));
        if delay > max_delay {
            let fix = "this is shorter than delay; raise it, or lower delay";
            return Err(Mistake::new(fix).at("max_delay"));
        }
        let reset_after = self.reset_after.map_or(base.reset_after, |it| it.0);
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
    command: Command,
    #[serde(default)]
    r#type: Type,
    critical: Option<bool>,
    #[serde(default)]
    owns_wan: bool,
    start_timeout: Option<Period>,
    #[serde(default)]
    stop: Stop,
    #[serde(default)]
    restart: RestartFile,
    #[serde(default)]
    needs: OneOrMore<ServiceName>,
    ready: Option<ReadyFile>,
    health: Option<Box<ProbeFile>>,
    #[serde(default)]
    guard: Vec<Guard>,
    user: Option<Label>,
    group: Option<Label>,
    #[serde(default)]
    env: Entries<VariableName, Secret>,
    #[serde(default)]
    env_file: OneOrMore<EnvFile>,
    directory: Option<AbsolutePath>,
    runtime_dir: Option<RuntimeDir>,
    #[serde(default)]
    limits: Entries<LimitKey, String>,
    pre_start: Option<Command>,
    post_start: Option<Command>,
    post_stop: Option<Command>,
}

impl ServiceFile {
    pub fn validate(self, name: &ServiceName, restart: Restart) -> Result<Service, Mistake> {
        let for_daemons = || Mistake::new("a oneshot is done when it exits 0; remove this key");
        let kind = match (self.r#type, self.ready, self.health) {
            (Type::Oneshot, None, None) => Kind::Oneshot,
            (Type::Oneshot, Some(_), _) => return Err(for_daemons().at("ready")),
            (Type::Oneshot, None, Some(_)) => return Err(for_daemons().at("health")),
            (Type::Daemon, ready, health) => Kind::Daemon {
                ready: ready.map(ReadyFile::validate).transpose().map_err(|it| it.at("ready"))?,
                health: health
                    .map(|file| file.into_check().map(Box::new))
                    .transpose()
                    .map_err(|it| it.at("health"))?,
            },
        };
        Ok(Service {
            name: name.clone(),
            critical: self.critical.unwrap_or(true),
            owns_wan: self.owns_wan,
            needs: self.needs.0,
            restart: self.restart.over(restart).map_err(|it| it.at("restart"))?,
            start_timeout: self.start_timeout.map_or(Duration::from_secs(90), |it| it.0),
            run: Run {
                command: self.command,
                kind,
                stop: self.stop,
                guards: self.guard,
                pre_start: self.pre_start,
                post_start: self.post_start,
                post_stop: self.post_stop,
                context: ExecContext {
                    user: self.user,
                    group: self.group,
                    env: self.env.0,
                    env_files: self.env_file.0,
                    directory: self.directory,
                    runtime_dir: self.runtime_dir,
                    limits: Limits::validate(self.limits).map_err(|it| it.at("limits"))?,
                },
            },
        })
    }
}
