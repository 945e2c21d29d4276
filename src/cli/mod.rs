//! Arguments in, text or JSON out.

mod args;
mod bundle;
mod change;
mod check;
mod controller;
mod logs;
#[cfg(test)]
mod manual;
mod orders;
mod out;
mod service;
mod snapshot;
mod status;
mod tail;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use serde::de::DeserializeOwned;

use crate::branch::policy::Order;
use crate::branch::protocol::Request;
use crate::config::Config;
use crate::config::dirs::Dirs;
use crate::config::input::InvalidFile;
use crate::ipc::Refusal;
use crate::ipc::client::{self, Unanswered};
use crate::ipsec::relay::Relay;
use crate::login::{Acceptor, jump, shell};
use crate::model::text::printable;
use crate::process::helper::Job;
use args::{Cli, Command};

/// The exit codes. Those from 64 up are from `sysexits.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    /// For `status`: degraded.
    Failure = 1,
    Maintenance = 2,
    NotRunning = 3,
    Usage = 64,
    Denied = 77,
    InvalidFile = 78,
}

/// A mistake on the command line that the parser cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

pub fn main() -> Exit {
    let failed = |error: anyhow::Error| {
        out::problem(&format!("vsup: {}", printable(&format!("{error:#}"))));
        exit_for(&error)
    };
    if let Some(outcome) = run_as_helper() {
        return outcome.unwrap_or_else(failed);
    }
    match Cli::try_parse() {
        Ok(Cli { config, json, command }) => {
            run(command, &Session { config, json }).unwrap_or_else(failed)
        }
        // With no command, the message is the whole help.
        Err(error)
            if error.kind() == clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            let _ = error.print();
            Exit::Usage
        }
        Err(error) if error.use_stderr() => {
            out::problem(error.to_string().trim_end());
            Exit::Usage
        }
        Err(help) => out::raw(&help.to_string()).map_or_else(failed, |_| Exit::Success),
    }
}

/// vsup, udhcpc, sshd and ssh each run this binary for a job that a variable names.
fn run_as_helper() -> Option<Result<Exit>> {
    if let Some(lease) = crate::wan::dhcp::hook_output() {
        return Some(out::raw(&lease).map(|_| Exit::Success));
    }
    if let Some(went_well) = Relay::run_if_asked().or_else(Acceptor::run_if_asked) {
        return Some(Ok(if went_well { Exit::Success } else { Exit::Failure }));
    }
    let outcome = shell::become_if_asked().err().map(Err).or_else(jump::connect_if_asked)?;
    Some(outcome.map(|()| Exit::Success))
}

fn run(command: Command, session: &Session) -> Result<Exit> {
    match command {
        Command::Run { wait_for_boot } => {
            crate::branch::run(&session.config, wait_for_boot.map(|limit| limit.0))?
        }
        Command::Status { name, wait } => {
            let wait = wait.map(|span| span.0).unwrap_or_default();
            return match name {
                Some(name) => service::show(session, &name, wait),
                None => status::show(session, wait),
            };
        }
        Command::Check => check::run(session)?,
        Command::Snapshot(command) => snapshot::run(session, command)?,
        Command::Reset => snapshot::reset(session)?,
        Command::Start(it) => orders::service(session, Order::Start(it.name))?,
        Command::Stop(it) => orders::service(session, Order::Stop(it.name))?,
        Command::Restart(it) => orders::service(session, Order::Restart(it.name))?,
        Command::Reload { name: None } => orders::reload(session)?,
        Command::Reload { name: Some(name) } => orders::reload_service(session, name)?,
        Command::Upgrade => orders::upgrade(session)?,
        Command::Logs { name, tail } => logs::output(session, name, &tail)?,
        Command::Events { since, service, tail } => logs::events(session, since, service, &tail)?,
        Command::Tunnel => orders::tunnel(session)?,
        Command::Maintenance(command) => orders::maintenance(session, command)?,
        Command::Controller(command) => controller::run(session, command)?,
        Command::Bundle { file } => bundle::write(session, &file)?,
        Command::Change(command) => return change::run(session, command),
        Command::Drill => return orders::drill(session),
    }
    Ok(Exit::Success)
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

/// The options that every command takes.
struct Session {
    config: PathBuf,
    json: bool,
}

impl Session {
    /// Works with a broken or unreadable config too: that is when an operator needs it most.
    fn dirs(&self) -> Dirs {
        Dirs::find(&self.config, Config::load(&self.config).ok().as_ref())
    }

    fn ask<Answer: DeserializeOwned>(&self, request: Request, limit: Duration) -> Result<Answer> {
        // A supervisor stays in the directories that it started in, whatever the config says now.
        let running = Dirs::last_used(&self.config).filter(|it| client::connect(&it.run).is_ok());
        client::ask(&running.unwrap_or_else(|| self.dirs()).run, &request, limit)
    }

    /// Prints a report as JSON, or as `text` renders it.
    fn report<T: serde::Serialize>(
        &self,
        report: &T,
        text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(report)? } else { text(report) };
        if !text.is_empty() {
            out::raw(&format!("{}\n", text.trim_end()))?;
        }
        Ok(())
    }
}
