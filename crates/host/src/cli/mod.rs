//! What the command lines of `vsup` and `vsup-controller` share.

pub mod check_report;
pub mod out;
pub mod words;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Args, Parser};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vsup_model::config::Config;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::input::InvalidFile;
use vsup_model::text::printable;

use crate::ipc::Refusal;
use crate::ipc::client::{self, Unanswered};

pub const DEFAULT_CONFIG: &str = "/etc/vsup/vsup.yaml";
/// `vsup controller` reads this file if it exists, so that one host can be a branch and a hub.
pub const CONTROLLER_CONFIG: &str = "/etc/vsup/controller.yaml";

/// The exit codes. The codes from 64 up come from `sysexits.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    /// The command failed. From `vsup status`, this code means that the branch is degraded.
    Failure = 1,
    Maintenance = 2,
    NotRunning = 3,
    Usage = 64,
    /// The step is not possible yet, and the caller should repeat the one before it.
    Again = 75,
    Denied = 77,
    InvalidFile = 78,
}

/// A mistake on the command line that clap's parser cannot detect. vsup exits with `Exit::Usage`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misuse(pub String);

// The options that every command takes. A doc comment here would replace the program's own help.
#[derive(Args)]
pub struct Session {
    /// The config file
    #[arg(long, global = true, value_name = "FILE", env = "VSUP_CONFIG")]
    #[arg(default_value = DEFAULT_CONFIG, display_order = 100)]
    pub config: PathBuf,

    /// Print JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

impl Session {
    /// Returns the branch's state, run and log directories. Finds them even if the config is broken
    /// or unreadable, which is when an operator needs them most.
    pub fn dirs(&self) -> Dirs {
        Dirs::find(&self.config, Config::load(&self.config).ok().as_ref())
    }

    /// Sends a request to a branch's supervisor.
    pub fn ask<Answer: DeserializeOwned>(
        &self,
        request: impl Serialize,
        limit: Duration,
    ) -> Result<Answer> {
        // Prefer the directories that the supervisor last used, if it answers there. A running
        // supervisor keeps the directories that it started with, even if the config has changed.
        let running =
            Dirs::last_used(&self.config).filter(|dirs| client::connect(&dirs.run).is_ok());
        client::ask(&running.unwrap_or_else(|| self.dirs()).run, &request, limit)
    }

    /// Prints a report as JSON, or as `text` renders it.
    pub fn report<T: Serialize>(&self, report: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(report)? } else { text(report) };
        if !text.is_empty() {
            out::raw(&format!("{}\n", text.trim_end()))?;
        }
        Ok(())
    }
}

/// Parses `arguments` and passes the result to `run`. If they ask for help or do not parse, prints
/// the help or the usage error instead.
pub fn parse_and_run<Cli: Parser>(
    arguments: Vec<OsString>,
    run: impl FnOnce(Cli) -> Result<Exit>,
) -> Result<Exit> {
    match Cli::try_parse_from(arguments) {
        Ok(cli) => run(cli),
        // When no command is given, clap's error message is the whole help text. Print it directly,
        // because `out::problem` would shorten a long message.
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            Ok(Exit::Usage)
        }
        Err(error) if error.use_stderr() => {
            out::problem(error.to_string().trim_end());
            Ok(Exit::Usage)
        }
        Err(help) => out::raw(&help.to_string()).map(|_| Exit::Success),
    }
}

/// Prints the error, if there is one, and gives the program's exit code.
pub fn finish(outcome: Result<Exit>) -> ExitCode {
    let exit = outcome.unwrap_or_else(|error| {
        out::problem(&format!("vsup: {}", printable(&format!("{error:#}"))));
        exit_for(&error)
    });
    ExitCode::from(exit as u8)
}

fn exit_for(error: &anyhow::Error) -> Exit {
    let denied = |error: &std::io::Error| error.kind() == std::io::ErrorKind::PermissionDenied;
    match error.downcast_ref() {
        Some(Refusal::Denied) => Exit::Denied,
        Some(Refusal::InvalidFile(_)) => Exit::InvalidFile,
        Some(Refusal::Failed(_)) => Exit::Failure,
        None if error.is::<InvalidFile>() => Exit::InvalidFile,
        None if error.is::<Unanswered>() || error.is::<client::Hung>() => Exit::NotRunning,
        None if error.is::<Misuse>() => Exit::Usage,
        None if error.downcast_ref().is_some_and(denied) => Exit::Denied,
        None => Exit::Failure,
    }
}
