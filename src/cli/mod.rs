//! The `vsup` command line: parses the arguments, runs the command, and prints text or JSON.

pub mod args;
mod boot;
mod bundle;
mod change;
mod check;
mod controller;
mod logs;
mod orders;
mod service;
mod snapshot;
mod snapshot_source;
mod status;
mod tail;

use std::process::ExitCode;

use anyhow::Result;
use args::{Cli, Command};
use vsup_host::cli::words::command_word;
use vsup_host::cli::{Exit, Session, check_report, finish, parse_and_run};
use vsup_host::process::helper::Job;
use vsup_model::config;
use vsup_policy::branch::Order;
use vsup_rescue::helpers;

use crate::branch::Started;
use crate::branch::upkeep::job::UpkeepJob;

pub fn main() -> ExitCode {
    if crate::init::is_asked() {
        crate::init::run()
    }
    if let Some(went_well) = UpkeepJob::run_if_asked() {
        return if went_well { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    finish(helpers::run_if_asked().unwrap_or_else(run_command_line))
}

fn run_command_line() -> Result<Exit> {
    let arguments: Vec<_> = std::env::args_os().collect();
    if command_word(&arguments).is_some_and(|word| word == "controller") {
        return controller::hand_over();
    }
    parse_and_run(arguments, |cli: Cli| run(cli.command, &cli.session))
}

fn run(command: Command, session: &Session) -> Result<Exit> {
    match command {
        Command::Run { wait_for_boot, at_boot } => {
            let started = match wait_for_boot {
                Some(limit) => Started::EarlyInBoot(limit.0),
                None if at_boot => Started::AtBoot,
                None => Started::AtAnyTime,
            };
            crate::branch::run(&session.config, started)?
        }
        Command::Status { name, wait } => {
            let wait = wait.map(|span| span.0).unwrap_or_default();
            return match name {
                Some(name) => service::show(session, &name, wait),
                None => status::show(session, wait),
            };
        }
        Command::Check if config::is_for_controller(&session.config) => {
            return controller::hand_over();
        }
        Command::Check => {
            check::mention_controller_config(session);
            check_report::print(session, check::examine(session))?
        }
        Command::Snapshot(command) => snapshot::run(session, command)?,
        Command::Reset => snapshot::reset(session)?,
        Command::Start(named) => orders::service(session, Order::Start(named.name))?,
        Command::Stop(named) => orders::service(session, Order::Stop(named.name))?,
        Command::Restart(named) => orders::service(session, Order::Restart(named.name))?,
        Command::Reload { name: None } => orders::reload(session)?,
        Command::Reload { name: Some(name) } => orders::reload_service(session, name)?,
        Command::Upgrade => orders::upgrade(session)?,
        Command::Quit => orders::quit(session)?,
        Command::Logs { name, tail } => logs::output(session, name, &tail)?,
        Command::Events { since, service, tail } => logs::events(session, since, service, &tail)?,
        Command::Tunnel => orders::tunnel(session)?,
        Command::Maintenance(command) => orders::maintenance(session, command)?,
        Command::Controller => return controller::hand_over(),
        Command::Boot(command) => return boot::run(session, command),
        Command::Initramfs(command) => return boot::run_early(command),
        Command::StandIn { installed } => crate::kit::stand_in::note_stop(&installed)?,
        Command::Bundle { file } => bundle::write(session, &file)?,
        Command::Change(command) => return change::run(session, command),
        Command::Drill => return orders::drill(session),
    }
    Ok(Exit::Success)
}
