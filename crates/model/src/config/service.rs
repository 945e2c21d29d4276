//! The validated settings of one service, from its entry under the config's `services` key.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::Deserialize;

use super::command::Command;
use super::dirs::AbsolutePath;
use super::limits::Limits;
use super::probe::{Check, Ready};
use crate::name::{Label, ServiceName};
use crate::text::{Secret, checked_text, deserialize_from_text};
use crate::time::Span;
use crate::unit::UnitName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: ServiceName,
    pub critical: bool,
    pub owns_wan: bool,
    pub needs: Vec<ServiceName>,
    pub after: Vec<ServiceName>,
    pub restart: Restart,
    pub start_timeout: Duration,
    pub reload: Option<Reload>,
    pub manager: Manager,
}

/// Who runs the service's processes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Manager {
    Vsup(Arc<Run>),
    Systemd(Arc<Unit>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    pub name: UnitName,
    pub health: Option<Box<Check>>,
    pub guards: Vec<Guard>,
}

impl Service {
    pub fn run(&self) -> Option<&Arc<Run>> {
        match &self.manager {
            Manager::Vsup(run) => Some(run),
            Manager::Systemd(_) => None,
        }
    }

    pub fn unit(&self) -> Option<&UnitName> {
        match &self.manager {
            Manager::Vsup(_) => None,
            Manager::Systemd(unit) => Some(&unit.name),
        }
    }

    pub fn health(&self) -> Option<&Check> {
        match &self.manager {
            Manager::Vsup(run) => run.health(),
            Manager::Systemd(unit) => unit.health.as_deref(),
        }
    }

    pub fn guards(&self) -> &[Guard] {
        match &self.manager {
            Manager::Vsup(run) => &run.guards,
            Manager::Systemd(unit) => &unit.guards,
        }
    }

    pub fn is_oneshot(&self) -> bool {
        self.run().is_some_and(|run| run.kind == Kind::Oneshot)
    }
}

/// How vsup runs a service. A config reload restarts the service only if these settings change.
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
    Daemon { ready: Option<Ready>, health: Option<Box<Check>>, watchdog: Option<Duration> },
    Oneshot,
}

impl Run {
    pub fn notifies(&self) -> bool {
        matches!(self.kind, Kind::Daemon { ready: Some(Ready::Notify), .. })
    }

    pub fn watchdog(&self) -> Option<Duration> {
        match self.kind {
            Kind::Daemon { watchdog, .. } => watchdog,
            Kind::Oneshot => None,
        }
    }

    pub fn health(&self) -> Option<&Check> {
        match &self.kind {
            Kind::Daemon { health, .. } => health.as_deref(),
            Kind::Oneshot => None,
        }
    }
}

/// The context, such as the user, in which a service's processes, hooks and checks run.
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
    pub signal: NamedSignal,
    pub timeout: Span,
    pub kill: Kill,
    pub command: Option<Command>,
}

impl Default for Stop {
    fn default() -> Self {
        Self {
            signal: NamedSignal(Signal::SIGTERM),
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
pub struct NamedSignal(pub Signal);

impl FromStr for NamedSignal {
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

deserialize_from_text!(NamedSignal);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reload {
    Signal(Signal),
    Command(Command),
}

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
    /// True if the file may be missing. As in systemd, the config marks that with a leading `-`.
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

/// A service's `runtime_dir`. The config gives an absolute path, or a name that is taken as
/// relative to `/run`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeDir(pub PathBuf);

impl FromStr for RuntimeDir {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let path = PathBuf::from("/run").join(text);
        // Refuse a shared directory such as `/run`, because the service's user becomes its owner.
        let shared = path.components().count() < 3 || text.split('/').any(|part| part == "..");
        if shared || text.contains('\0') {
            return Err(format!("`{text}` is not a directory of its own; write one like /run/app"));
        }
        Ok(Self(path))
    }
}

deserialize_from_text!(RuntimeDir);
