//! `vsup controller`.

pub mod args;
mod check;
mod enroll;
mod fleet;
mod inventory;
mod lists;
mod snapshot_files;
mod ssh;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use args::{Cli, Command, ControllerCommand};
use serde::de::DeserializeOwned;
use serde_json::json;
use vsup_host::cli::words::command_word;
use vsup_host::cli::{
    CONTROLLER_CONFIG, DEFAULT_CONFIG, Exit, Session, check_report, finish, out, parse_and_run,
};
use vsup_host::ipc::client::Unanswered;
use vsup_host::ipc::{Refusal, client};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::alarm::Alarm;
use vsup_model::config::input;
use vsup_model::config::input::InvalidFile;
use vsup_model::name::Label;
use vsup_model::text::printable;
use vsup_model::time::brief;
use vsup_rescue::helpers;

use crate::config::ControllerConfig;
use crate::enrolment::{Enrolment, spellings};
use crate::store::{Scope, Store};
use crate::terms::Verdict;
use crate::{Request, enrolment, store};

const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_EXPORT_BYTES: u64 = 256 << 20;

pub fn main() -> ExitCode {
    finish(helpers::run_if_asked().unwrap_or_else(run_command_line))
}

fn run_command_line() -> Result<Exit> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // `vsup` passes its arguments on as they are. `vsup-controller run` means `vsup controller run`.
    let is_whole = command_word(&arguments).is_some_and(|word| {
        ["controller", "check", "--version", "-V"].iter().any(|whole| word == *whole)
    });
    if !is_whole {
        arguments.insert(arguments.len().min(1), "controller".into());
    }
    parse_and_run(arguments, |Cli { session, command }| {
        match command {
            Command::Check => check_report::print(&session, check::examine(&session))?,
            Command::Controller(command) => run(&session, command)?,
        }
        Ok(Exit::Success)
    })
}

fn run(session: &Session, command: ControllerCommand) -> Result<()> {
    let own = session.config == Path::new(DEFAULT_CONFIG) && Path::new(CONTROLLER_CONFIG).exists();
    let path = if own { Path::new(CONTROLLER_CONFIG) } else { &session.config };
    if matches!(command, ControllerCommand::Run) {
        return crate::run(path);
    }
    let written = ControllerConfig::load(path)?;
    await_store(&written)?;
    let verdict = Verdict::if_readable(path, &written);
    if !matches!(command, ControllerCommand::AcceptConfig) {
        out::warnings(verdict.refusal_as_warning().as_slice());
    }
    let adds_branches = match &command {
        ControllerCommand::Enroll(arguments) => !arguments.dry_run,
        other => {
            matches!(other, ControllerCommand::Replace { .. } | ControllerCommand::Import { .. })
        }
    };
    carry_out(session, path, &verdict.in_force, command)?;
    if adds_branches && let Err(error) = verdict.remember_given() {
        out::warnings(&[format!("cannot record what the branches are given: {error:#}")]);
    }
    Ok(())
}

fn carry_out(
    session: &Session,
    path: &Path,
    config: &ControllerConfig,
    command: ControllerCommand,
) -> Result<()> {
    match command {
        ControllerCommand::Run => crate::run(path),
        ControllerCommand::AcceptConfig => accept_config(session, path),
        ControllerCommand::Enroll(arguments) => enroll::run(session, config, *arguments),
        ControllerCommand::Replace { branch, chassis_id } => {
            enroll::replace(session, config, &branch, &chassis_id)
        }
        ControllerCommand::Revoke { branch } => {
            let revoked =
                store_change(config, Scope::Only(&[&branch], None), |all| all.revoke(&branch))?
                    .name;
            tell_controller(config)?;
            session.report(&json!({ "revoked": revoked }), |_| {
                format!("Revoked {}", printable(&revoked))
            })
        }
        ControllerCommand::Rename { old, new } => rename(session, config, &old, &new),
        ControllerCommand::Branches { labels } => {
            lists::branches(session, config, &labels)?;
            fleet::warn_of_differences_if_stopped(config)
        }
        ControllerCommand::History { branch } => lists::history(session, config, &branch),
        ControllerCommand::Audit { branch, lines } => {
            lists::audit(session, config, branch.as_deref(), lines)
        }
        ControllerCommand::Inventory { host, list: _ } => {
            inventory::print(config, path, host.as_deref())
        }
        ControllerCommand::Ssh { branch, arguments } => {
            ssh::log_in(config, path, &branch, &arguments)
        }
        ControllerCommand::Jump { controller, target, beyond } => {
            ssh::pass_through(config, &controller, target, beyond)
        }
        ControllerCommand::Members => fleet::members(session, config),
        ControllerCommand::Retire { address } => fleet::retire(session, config, &address),
        ControllerCommand::Migrate => fleet::migrate(session, config),
        ControllerCommand::Clear { branch, alarm } => {
            let cleared: Vec<Alarm> = ask(config, Request::Clear { branch, alarm, who: who() })?;
            let lines = cleared.iter().map(|alarm| format!("Cleared {alarm}\n")).collect();
            session.report(&json!({ "cleared": cleared }), |_| lines)
        }
        ControllerCommand::Ack { branch, note } => {
            let alarms: Vec<Alarm> =
                ask(config, Request::Acknowledge { branch, note: note.join(" "), who: who() })?;
            let lines = alarms.iter().map(|alarm| format!("Acknowledged {alarm}\n")).collect();
            session.report(&json!({ "acknowledged": alarms }), |_| lines)
        }
        ControllerCommand::Export { file } => {
            let sealed = enrolment::FORMAT.seal(&refreshed(config).enrolment(config)?.0)?;
            match file {
                Some(file) => atomic::replace(&file, &sealed, PRIVATE, Durability::PowerCut),
                None => {
                    out::make_private();
                    let is_read = out::raw(&String::from_utf8_lossy(&sealed))?;
                    if is_read { Ok(()) } else { bail!("cannot write the export") }
                }
            }
        }
        ControllerCommand::Import { file } => import(session, config, &file),
        ControllerCommand::Summon { branch, length } => {
            let name: Label =
                ask(config, Request::Summon { branch, length: length.0, who: who() })?;
            session.report(&json!({ "summoned": name }), |_| {
                if length.0.is_zero() {
                    return format!("At its next check-in, {} closes its tunnel", printable(&name));
                }
                format!(
                    "At its next check-in, {} keeps its tunnel open for {}",
                    printable(&name),
                    brief(length.0)
                )
            })
        }
        ControllerCommand::Rotate { branch, .. } => rotate(session, config, branch.as_deref()),
        ControllerCommand::Backup { file } => {
            refreshed(config).backup(&file)?;
            session.report(&json!({ "backup": file }), |_| {
                format!("Wrote {}; it holds every key", file.display())
            })
        }
    }
}

fn ask<Answer: DeserializeOwned>(config: &ControllerConfig, request: Request) -> Result<Answer> {
    client::ask(&config.dirs.run, &request, REPLY_TIMEOUT)
}

/// The store, with what other controllers have enrolled if the database can say.
fn refreshed(config: &ControllerConfig) -> Arc<dyn Store> {
    let store = store::open(config);
    let warning =
        |error| format!("this is the enrolment as this controller last had it: {error:#}");
    out::warnings(store.refresh().err().map(warning).as_slice());
    store
}

/// Has a running controller write a deleted store back. Otherwise this command would put a new,
/// empty store in its place.
fn await_store(config: &ControllerConfig) -> Result<()> {
    let store = store::open(config);
    if !store.is_absent() {
        return Ok(());
    }
    let Err(error) = ask::<()>(config, Request::ReadEnrolment) else { return Ok(()) };
    let was_heard = !error.is::<Unanswered>()
        && !error.is::<std::io::Error>()
        && error.downcast_ref() != Some(&Refusal::Denied);
    if store.is_absent() && config.database.is_none() && was_heard {
        return Err(
            error.context("the store is gone, and the running controller has not written it back")
        );
    }
    Ok(())
}

/// Names the caller for the audit log. Behind sudo, that is the person who ran sudo.
fn who() -> String {
    let name =
        ["SUDO_USER", "LOGNAME", "USER"].iter().find_map(|variable| std::env::var(variable).ok());
    let uid = nix::unistd::getuid();
    name.map_or(format!("uid {uid}"), |name| format!("{name:.64}, as uid {uid}"))
}

/// Stores a change, and has a running controller apply it. If the controller does not, this only
/// warns. A command that ends a key must fail then, so it takes the two steps itself.
fn change<T>(
    config: &ControllerConfig,
    scope: Scope,
    change: impl FnOnce(&mut Enrolment) -> Result<T>,
) -> Result<T> {
    let outcome = store_change(config, scope, change)?;
    out::warnings(tell_controller(config).err().map(|error| format!("{error:#}")).as_slice());
    Ok(outcome)
}

fn tell_controller(config: &ControllerConfig) -> Result<()> {
    match ask::<()>(config, Request::ReadEnrolment) {
        Err(error) if error.is::<Unanswered>() => Ok(()),
        told => told.context("stored, but the controller has not taken it on"),
    }
}

fn store_change<T>(
    config: &ControllerConfig,
    scope: Scope,
    change: impl FnOnce(&mut Enrolment) -> Result<T>,
) -> Result<T> {
    let store = store::open(config);
    let mut change = Some(change);
    let mut outcome = None;
    out::warnings(&store.change(&who(), scope, &mut |enrolment| {
        outcome = change.take().map(|change| change(enrolment)).transpose()?;
        Ok(())
    })?);
    outcome.context("the store made no change")
}

fn accept_config(session: &Session, path: &Path) -> Result<()> {
    let verdict = Verdict::on(path, &ControllerConfig::load(path)?)?;
    if verdict.refusal().is_some() {
        verdict.accept()?;
    }
    session.report(&json!({ "accepted": verdict.cut_offs }), |_| match &verdict.cut_offs[..] {
        [] => "The config cuts no branch off, so there is nothing to accept".into(),
        changes => format!(
            "Accepted: changing {}\nIt takes effect at the next reload, or for `state_dir` the next start",
            printable(&changes.join(", and changing "))
        ),
    })
}

fn rename(session: &Session, config: &ControllerConfig, old: &str, new: &Label) -> Result<()> {
    let [one, two, three] = spellings(new);
    let new = change(config, Scope::Only(&[old, &one, &two, &three], None), |enrolment| {
        Ok(enrolment.rename(old, new)?.name.clone())
    })?;
    session.report(&json!({ "renamed": old, "branch": new }), |_| {
        format!("{} is now {}", printable(old), printable(&new))
    })
}

fn import(session: &Session, config: &ControllerConfig, file: &Path) -> Result<()> {
    let file = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
    let mut theirs =
        if file.is_dir() { snapshot_files::recover(file)? } else { read_export(file)? };
    let (changed, revoked, enrolled) = store_change(config, Scope::All, |enrolment| {
        let before = enrolment.clone();
        if file.is_dir() {
            // The store knows more of a branch than its snapshot does, whatever that is called.
            let keys: std::collections::HashSet<_> =
                before.branches().map(|branch| branch.key.reveal()).collect();
            theirs.branches.retain(|_, branch| !keys.contains(branch.key.reveal()));
        }
        let merged = enrolment.merge(theirs)?;
        let only_here = merged
            .only_here
            .iter()
            .filter(|_| !file.is_dir())
            .map(|name| format!("{name} is enrolled only here"));
        out::warnings(
            &only_here
                .chain(merged.warnings)
                .chain(enrolment.fit_pool(config)?)
                .collect::<Vec<_>>(),
        );
        let changed =
            enrolment.branches().filter(|branch| before.get(&branch.name) != Some(branch)).count();
        let gone = before.branches().filter(|branch| enrolment.get(&branch.name).is_none()).count();
        Ok((
            changed,
            gone.saturating_sub(enrolment.renamed_since(&before).count()),
            enrolment.branches().len(),
        ))
    })?;
    tell_controller(config)?;
    let summary = json!({ "changed": changed, "revoked": revoked, "enrolled": enrolled });
    session.report(&summary, |_| {
        format!("Imported: {changed} new or changed, {revoked} revoked, {enrolled} in all")
    })
}

fn read_export(file: &Path) -> Result<Enrolment, InvalidFile> {
    let text = input::read_text(file, MAX_EXPORT_BYTES)?.replace("\r\n", "\n");
    let export = enrolment::FORMAT.open(format!("{}\n", text.trim()).as_bytes());
    export.map_err(|why| InvalidFile::new(file, None, format!("this is no whole export: {why:#}")))
}

/// Begins a key rotation for the named branch, or without a name for every branch but the hubs.
fn rotate(session: &Session, config: &ControllerConfig, name: Option<&str>) -> Result<()> {
    if config.check_in.is_none() {
        bail!("a new key reaches its branch with a check-in; set `check_in` first");
    }
    let scope = if name.is_some() { Scope::Only(name.as_slice(), None) } else { Scope::All };
    let rotating = change(config, scope, |enrolment| {
        let all = || {
            enrolment
                .branches()
                .filter(|branch| !branch.hub)
                .map(|branch| branch.name.to_string())
                .collect()
        };
        let names: Vec<String> = name.map_or_else(all, |name| vec![name.into()]);
        names
            .iter()
            .map(|name| Ok(enrolment.rotate(config, name)?.name.clone()))
            .collect::<Result<Vec<_>>>()
    })?;
    if !config.peers.is_empty() && config.database.is_none() {
        out::warnings(&[
            "a branch keeps its new key only once every peer takes it; export to them".into(),
        ]);
    }
    session.report(&json!({ "rotating": rotating }), |_| match &rotating[..] {
        [name] => format!("{} gets a new key at its next check-in", printable(name)),
        all => format!("{} branches get a new key at their next check-in", all.len()),
    })
}
