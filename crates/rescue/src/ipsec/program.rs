//! Finds strongSwan's IKE daemon on the box, and says how to start it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vsup_host::process::find_program;
use vsup_model::config::Tunnel;
use vsup_model::config::command::Command;

use crate::kit::{Kit, view};

/// Where distributions, Yocto and Buildroot install the plain `charon`, which is in no `PATH`.
const PLAIN_DIRS: [&str; 5] = [
    "/usr/lib/ipsec",
    "/usr/libexec/ipsec",
    "/usr/libexec/strongswan",
    "/usr/lib/strongswan",
    "/usr/local/libexec/ipsec",
];

/// strongSwan builds its daemon in two ways.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Build {
    /// `charon-systemd`, which runs without systemd too.
    Systemd,
    /// `charon`, which has one fixed pid file in `/run`, and which Debian's AppArmor profile lets use
    /// no other files than `/run/charon.*`. So it gets a `/run` of its own.
    Plain,
}

pub struct Program {
    pub build: Build,
    pub path: PathBuf,
    kit: Option<Kit>,
}

impl Build {
    pub fn of(path: &Path) -> Self {
        if path.ends_with(Self::Plain.name()) { Self::Plain } else { Self::Systemd }
    }

    /// The name of the program, and of its section in strongswan.conf.
    pub fn name(self) -> &'static str {
        match self {
            Self::Systemd => "charon-systemd",
            Self::Plain => "charon",
        }
    }
}

impl Program {
    pub fn find(settings: &Tunnel) -> Result<Self> {
        let plain = Build::Plain.name();
        let in_dir = |dir| find_program(&format!("{dir}/{plain}"));
        let path = match &settings.charon {
            Some(path) => find_program(&path.to_string_lossy())
                .with_context(|| format!("no charon: cannot run {}", path.display()))?,
            None => find_program(Build::Systemd.name())
                .or_else(|| find_program(plain))
                .or_else(|| PLAIN_DIRS.into_iter().find_map(in_dir))
                .context("no charon: charon-systemd is not installed; install that package, or strongSwan's plain charon")?,
        };
        Ok(Self { build: Build::of(&path), path, kit: None })
    }

    pub fn of_kit(kit: Kit) -> Self {
        let has_plain = kit.bin().join(Build::Plain.name()).exists();
        let build = if has_plain { Build::Plain } else { Build::Systemd };
        Self { build, path: build.name().into(), kit: Some(kit) }
    }

    /// The command that starts this charon, whose files are in `directory`.
    pub(super) fn command(&self, directory: &Path) -> Command {
        let path = self.path.to_string_lossy();
        let command = match self.build {
            Build::Systemd => Command::new(path, &[]),
            Build::Plain => view::with_own_run(directory, &path),
        };
        let Some(kit) = &self.kit else { return command };
        let mut in_kit = kit.command(&command.program);
        in_kit.arguments.extend(command.arguments);
        in_kit
    }
}
