//! `vsup controller`: turns each command into an operation, and prints the result.

pub mod args;
pub(crate) mod check;
mod client;
mod enroll;
mod files;
mod gate;
mod incidents;
mod init;
mod inventory;
mod joins;
mod lists;
pub mod order_args;
mod orders;
mod proxy;
mod remote;
mod replay;
mod sign_in;
mod snapshot_files;
mod ssh;

use std::process::ExitCode;

use anyhow::Result;
use args::{Cli, Command, ControllerCommand, TokenCommand};
use client::Client;
use vsup_host::cli::words::command_word;
use vsup_host::cli::{Exit, Session, check_report, finish, out, parse_and_run};
use vsup_model::label::Selector;
use vsup_model::text::printable;
use vsup_rescue::helpers;

use crate::operations::enrol::{Rename, Replace, Revoke, Rotate, RotateAll};
use crate::operations::lists::ListAudit;
use crate::operations::members::{AcceptConfig, Migrate, Retire};
use crate::operations::mutes::Unmute;
use crate::operations::pending::{Approve, Reject};
use crate::operations::sign_ins::{SignOutUser, WhoAmI};
use crate::operations::tokens::{CreateToken, RevokeToken};
use crate::operations::{Error, Operation};

pub fn main() -> ExitCode {
    finish(helpers::run_if_asked().unwrap_or_else(run_command_line))
}

fn run_command_line() -> Result<Exit> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // This program is started either by `vsup`, with arguments such as `controller run`, or
    // directly, as `vsup-controller run`. In the second case, insert the missing word `controller`.
    let is_whole = command_word(&arguments).is_some_and(|word| {
        ["controller", "check", "--version", "-V"].iter().any(|whole| word == *whole)
    });
    if !is_whole {
        arguments.insert(arguments.len().min(1), "controller".into());
    }
    parse_and_run(arguments, |Cli { session, command }| {
        let outcome = match command {
            Command::Check => check_report::print(&session, check::examine(&session)),
            Command::Controller(command) => run(&session, *command),
        };
        let Err(error) = outcome else { return Ok(Exit::Success) };
        let Some(refusal) = error.downcast_ref::<Error>() else { return Err(error) };
        for line in refusal.details.iter().chain([&format!("vsup: {error:#}")]) {
            out::problem(&printable(line));
        }
        Ok(refusal.kind.exit())
    })
}

fn run(session: &Session, command: ControllerCommand) -> Result<()> {
    match command {
        ControllerCommand::Run => crate::daemon::run(client::config_path(session)),
        ControllerCommand::Init(arguments) => init::run(session, arguments),
        ControllerCommand::Signin { url } => sign_in::sign_in(session, &url),
        ControllerCommand::Signout { user: None } => sign_in::sign_out(session),
        command => operate(session, &Client::new(session)?, command),
    }
}

/// Runs a command that asks a controller.
fn operate(session: &Session, client: &Client, command: ControllerCommand) -> Result<()> {
    match command {
        ControllerCommand::Run
        | ControllerCommand::Init(_)
        | ControllerCommand::Signin { .. }
        | ControllerCommand::Signout { user: None } => Ok(()),
        ControllerCommand::Enroll(arguments) => enroll::run(session, client, *arguments),
        ControllerCommand::Replace { branch: name, chassis_id, join } => {
            enroll::print_snapshot(session, client.call(Replace { name, chassis_id, join })?)
        }
        ControllerCommand::JoinKey(command) => joins::join_key(session, client, command),
        ControllerCommand::Pending { rejected } => joins::pending(session, client, rejected),
        ControllerCommand::Approve { chassis_id, name, fingerprint, labels } => {
            let approve = Approve { chassis_id, name, fingerprint, labels: joins::by_name(labels) };
            show(session, client, approve, joins::describe)
        }
        ControllerCommand::Reject { chassis_id, fingerprint } => {
            show(session, client, Reject { chassis_id, fingerprint }, |done| {
                format!("Rejected {}", done.rejected)
            })
        }
        ControllerCommand::Revoke { branch: name } => {
            show(session, client, Revoke { name }, |done| format!("Revoked {}", done.revoked))
        }
        ControllerCommand::Rename { old: name, new: new_name } => {
            show(session, client, Rename { name, new_name }, |done| {
                format!("{} is now {}", done.renamed, done.branch)
            })
        }
        ControllerCommand::Rotate { branch, .. } => {
            let done = match branch {
                Some(name) => client.call(Rotate { name })?,
                None => client.call(RotateAll {})?,
            };
            session.report(&done, |done| match &done.rotating[..] {
                [name] => format!("{} gets a new key at its next check-in", printable(name)),
                all => format!("{} branches get a new key at their next check-in", all.len()),
            })
        }
        ControllerCommand::Branches { filters, revoked } => {
            lists::branches(session, client, &filters, revoked)
        }
        ControllerCommand::History { branch } => lists::history(session, client, branch),
        ControllerCommand::Audit { branch, lines, since, search: q } => lists::audit(
            session,
            client,
            ListAudit { branch, q, since, ..Default::default() },
            lines,
        ),
        ControllerCommand::Inventory { host, list: _ } => inventory::print(client, host.as_deref()),
        ControllerCommand::Ssh { branch, arguments } => ssh::log_in(client, &branch, &arguments),
        ControllerCommand::SshConfig => ssh::print_config(client),
        ControllerCommand::KnownHost { branch } => ssh::print_known_host(client, &branch),
        ControllerCommand::Proxy { branch, hex: true } => {
            proxy::run(client, &String::from_utf8(hex::decode(branch)?)?)
        }
        ControllerCommand::Proxy { branch, hex: false } => {
            proxy::run(client, &ssh::branch_of_host(client, &branch)?)
        }
        ControllerCommand::Sessions { branch, lines } => {
            lists::sessions(session, client, branch, lines)
        }
        ControllerCommand::Replay { id, cast } => replay::run(session, client, id, cast),
        ControllerCommand::Whoami => show(session, client, WhoAmI {}, sign_in::describe),
        ControllerCommand::Signout { user: Some(user) } => {
            show(session, client, SignOutUser { user }, |done| {
                format!("Sessions ended: {}", done.signed_out)
            })
        }
        ControllerCommand::Incidents => incidents::list(session, client),
        ControllerCommand::Ack(arguments) => orders::ack(session, client, arguments),
        ControllerCommand::Clear(arguments) => orders::clear(session, client, arguments),
        ControllerCommand::Summon(arguments) => orders::summon(session, client, arguments),
        ControllerCommand::Mute(arguments) => orders::mute(session, client, arguments),
        ControllerCommand::Mutes => orders::mutes(session, client),
        ControllerCommand::Unmute { id } => {
            show(session, client, Unmute { id }, |done| match done.others_in_force {
                0 => format!("Ended the mute {}", done.unmuted),
                _ => format!(
                    "Ended the mute {}. Others are in force; `vsup controller mutes` lists them",
                    done.unmuted
                ),
            })
        }
        ControllerCommand::Gate(arguments) => gate::run(session, client, arguments),
        ControllerCommand::Members => lists::members(session, client),
        ControllerCommand::Retire { address } => {
            show(session, client, Retire { address }, |done| {
                format!("Retired {}; each branch hears of it at its next check-in", done.retired)
            })
        }
        ControllerCommand::Migrate => show(session, client, Migrate {}, |done| {
            format!("Moved; the database has {} branches", done.enrolled)
        }),
        ControllerCommand::AcceptConfig => {
            let done = client.call(AcceptConfig {})?;
            session.report(&done, |done| match &done.accepted[..] {
                [] => "The config cuts no branch off, so there is nothing to accept".into(),
                changes => format!(
                    "Accepted: changing {}\nIt takes effect at the next reload, or for `state_dir` the next start",
                    printable(&changes.join(", and changing "))
                ),
            })
        }
        ControllerCommand::Export { file } => files::export(client, file.as_deref()),
        ControllerCommand::Import { file } => files::import(session, client, &file),
        ControllerCommand::Backup { file } => files::backup(session, client, &file),
        ControllerCommand::Restore { file } => files::restore(session, client, &file),
        ControllerCommand::Token(TokenCommand::Create { name, role, labels, expires }) => {
            let labels = labels.into_iter().map(|label| (label.0.to_string(), label.1));
            let selector = Selector::new(labels).map_err(Error::invalid)?;
            let labels =
                selector.assignments().map(|label| (label.0.to_string(), label.1)).collect();
            out::make_private();
            show(
                session,
                client,
                CreateToken { name, role, labels, expires: Some(expires) },
                |done| done.token.clone(),
            )
        }
        ControllerCommand::Token(TokenCommand::List) => lists::tokens(session, client),
        ControllerCommand::Token(TokenCommand::Revoke { name }) => {
            show(session, client, RevokeToken { name }, |done| {
                format!("Revoked the token {}", done.revoked)
            })
        }
    }
}

/// Carries an operation out, and prints its result as JSON or as one line.
fn show<O: Operation>(
    session: &Session,
    client: &Client,
    operation: O,
    line: impl FnOnce(&O::Output) -> String,
) -> Result<()> {
    session.report(&client.call(operation)?, |done| printable(&line(done)).into_owned())
}
