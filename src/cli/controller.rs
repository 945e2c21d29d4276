//! `vsup controller`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::args::{ControllerCommand, DEFAULT_CONFIG, Enroll};
use super::out::{self, Cell, Tone, cell, or_dash, table};
use super::status::seconds;
use super::{Misuse, Session};
use crate::config::controller::ControllerConfig;
use crate::config::input::{self, InvalidFile};
use crate::controller::enrolment::{self, Applicant, Branch, Enrolment, csv};
use crate::controller::report::{self, BranchReport};
use crate::controller::store::{self, Scope};
use crate::controller::{self, Request};
use crate::ipc::client::{self, Unanswered};
use crate::model::alarm::Alarm;
use crate::model::name::Label;
use crate::model::text::printable;
use crate::model::time::brief;
use crate::snapshot::View;
use crate::store::atomic::{self, Durability, PRIVATE};

/// Used in place of the default config, so that one host can be a branch and a hub.
const OWN_CONFIG: &str = "/etc/vsup/controller.yaml";
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_EXPORT_BYTES: u64 = 256 << 20;
const MAX_ERRORS_SHOWN: usize = 100;

pub fn run(session: &Session, command: ControllerCommand) -> Result<()> {
    let own = session.config == Path::new(DEFAULT_CONFIG) && Path::new(OWN_CONFIG).exists();
    let path = if own { Path::new(OWN_CONFIG) } else { &session.config };
    let config = &ControllerConfig::load(path)?;
    match command {
        ControllerCommand::Run => controller::run(path),
        ControllerCommand::Enroll(Enroll { csv: Some(file), out, dry_run, .. }) => {
            enrol_all(session, config, &file, out.filter(|_| !dry_run))
        }
        ControllerCommand::Enroll(Enroll { branch, chassis_id, hub, .. }) => {
            let name = branch.context("name a branch")?;
            enrol(session, config, Applicant { name, chassis_id, wans: None, hub })
        }
        ControllerCommand::Revoke { branch } => {
            let revoked = change(config, Scope::Only(&[&branch], None), |enrolment| {
                enrolment.revoke(&branch)
            })?
            .name;
            session.report(&json!({ "revoked": revoked }), |_| {
                format!("Revoked {}", printable(&revoked))
            })
        }
        ControllerCommand::Branches => branches(session, config),
        ControllerCommand::Ssh { branch, arguments } => {
            let branches: Vec<BranchReport> =
                client::ask(&config.dirs.run, &Request::Branches, REPLY_TIMEOUT)?;
            super::ssh::log_in(&branches, &branch, &arguments)
        }
        ControllerCommand::Clear { branch, alarm } => {
            let cleared: Vec<Alarm> =
                client::ask(&config.dirs.run, &Request::Clear { branch, alarm }, REPLY_TIMEOUT)?;
            let lines = cleared.iter().map(|alarm| format!("Cleared {alarm}\n")).collect();
            session.report(&json!({ "cleared": cleared }), |_| lines)
        }
        ControllerCommand::Export { file } => {
            let sealed = enrolment::FORMAT.seal(&store::open(config).enrolment(config)?.0)?;
            match file {
                Some(file) => atomic::replace(&file, &sealed, PRIVATE, Durability::PowerCut),
                None if out::raw(&String::from_utf8_lossy(&sealed)) => Ok(()),
                None => bail!("cannot write the export"),
            }
        }
        ControllerCommand::Import { file } => import(session, config, &file),
        ControllerCommand::Summon { branch, length } => {
            let request = Request::Summon { branch, length: length.0 };
            let name: Label = client::ask(&config.dirs.run, &request, REPLY_TIMEOUT)?;
            session.report(&json!({ "summoned": name }), |_| {
                format!(
                    "At its next check-in, {} keeps its tunnel open for {}",
                    printable(&name),
                    brief(length.0)
                )
            })
        }
        ControllerCommand::Rotate { branch, .. } => rotate(session, config, branch.as_deref()),
        ControllerCommand::History { branch } => history(session, config, &branch),
        ControllerCommand::Backup { file } => {
            store::open(config).backup(&file)?;
            session.report(&json!({ "backup": file }), |_| {
                format!("Wrote {}; it holds every key", file.display())
            })
        }
    }
}

/// Stores a change, and has a running controller apply it.
fn change<T>(
    config: &ControllerConfig,
    scope: Scope,
    change: impl FnOnce(&mut Enrolment) -> Result<T>,
) -> Result<T> {
    let store = store::open(config);
    if store.needs_migration() && client::connect(&config.dirs.run).is_ok() {
        bail!("the running controller has the store in an earlier format; reload it first");
    }
    let (mut change, mut outcome) = (Some(change), None);
    out::warnings(&store.change(scope, &mut |enrolment| {
        outcome = change.take().map(|change| change(enrolment)).transpose()?;
        Ok(())
    })?);
    match client::ask::<()>(&config.dirs.run, &Request::ReadEnrolment, REPLY_TIMEOUT) {
        Err(error) if !error.is::<Unanswered>() => {
            out::warnings(&[format!("stored, but the controller has not taken it on: {error:#}")]);
        }
        Ok(()) | Err(_) => {}
    }
    outcome.context("the store made no change")
}

fn snapshot_of(branch: &Branch, config: &ControllerConfig) -> Result<(View, String)> {
    let view = View::new(&branch.snapshot(config), true);
    let note =
        format!("# Management IP: {}. This file holds the branch's key.\n", branch.management_ip);
    let yaml = note + &serde_yaml::to_string(&view)?;
    Ok((view, yaml))
}

fn enrol(session: &Session, config: &ControllerConfig, applicant: Applicant) -> Result<()> {
    let (name, chassis_id) = (applicant.name.clone(), applicant.chassis_id.clone());
    let branch = change(config, Scope::Only(&[&name], chassis_id.as_deref()), |enrolment| {
        let before = enrolment.get(&name).cloned();
        match (&before, &applicant.chassis_id) {
            (None, None) => bail!(Misuse(format!("{name} is new, so it needs --chassis-id"))),
            (Some(before), Some(new)) if before.chassis_id != *new => out::warnings(&[format!(
                "{name} was chassis {}, which still has its key; revoke {name} first for a new one",
                before.chassis_id
            )]),
            _ => {}
        }
        let branch =
            enrolment.enrol(config, &mut enrolment.free_addresses(config), applicant)?.clone();
        let duplicate = |other: &&Branch| {
            other.name != name && other.chassis_id.eq_ignore_ascii_case(&branch.chassis_id)
        };
        if let Some(other) = enrolment.branches().find(duplicate) {
            bail!("duplicate chassis id {}, which {} has", branch.chassis_id, other.name);
        }
        Ok(branch)
    })?;
    let (view, yaml) = snapshot_of(&branch, config)?;
    session.report(&view, |_| yaml)
}

#[derive(Serialize)]
struct Row {
    branch: Label,
    chassis_id: Label,
    management_ip: std::net::IpAddr,
    new: bool,
    /// Null in a dry run.
    file: Option<PathBuf>,
}

/// With no `directory`, it is a dry run.
fn enrol_all(
    session: &Session,
    config: &ControllerConfig,
    file: &Path,
    directory: Option<PathBuf>,
) -> Result<()> {
    let apply = |enrolment: &mut Enrolment| {
        let before = enrolment.clone();
        let enrolled = csv::enrol_all(file, config, enrolment).map_err(|errors| {
            errors.iter().take(MAX_ERRORS_SHOWN).for_each(|error| out::problem(&error.to_string()));
            InvalidFile::new(
                file,
                None,
                format!("nothing was enrolled; problems found: {}", errors.len()),
            )
        })?;
        out::warnings(&enrolled.warnings);
        if let Some(directory) = &directory {
            atomic::make_dir(directory, 0o700, Durability::PowerCut)?;
        }
        let branches = enrolled.names.iter().filter_map(|name| enrolment.get(name).cloned());
        Ok(branches.map(|branch| (before.get(&branch.name).is_none(), branch)).collect::<Vec<_>>())
    };
    let enrolled = match &directory {
        Some(_) => change(config, Scope::All, apply)?,
        None => apply(&mut store::open(config).enrolment(config)?.0)?,
    };
    let mut rows = Vec::new();
    for (new, branch) in enrolled {
        let file =
            directory.as_ref().map(|it| it.join(format!("{}.yaml", Branch::slug(&branch.name))));
        if let Some(file) = &file {
            // Not synced one by one: the same command writes them again.
            atomic::replace(
                file,
                snapshot_of(&branch, config)?.1.as_bytes(),
                PRIVATE,
                Durability::ThisBoot,
            )?;
        }
        rows.push(Row {
            branch: branch.name,
            chassis_id: branch.chassis_id,
            management_ip: branch.management_ip,
            new,
            file,
        });
    }
    session.report(&rows, |rows| {
        let heading = ["BRANCH", "CHASSIS", "MANAGEMENT IP", "SNAPSHOT"].map(cell);
        let lines = rows.iter().map(|it| {
            [
                cell(&it.branch),
                cell(&it.chassis_id),
                cell(it.management_ip),
                or_dash(it.file.as_ref().map(|it| it.display())),
            ]
        });
        let new = rows.iter().filter(|row| row.new).count();
        let verdict = if directory.is_some() {
            "Enrolled"
        } else {
            "A dry run: nothing was written. Would enrol"
        };
        format!(
            "{}{verdict} {new} new, and {} again",
            table(std::iter::once(heading).chain(lines)),
            rows.len() - new
        )
    })
}

fn import(session: &Session, config: &ControllerConfig, file: &Path) -> Result<()> {
    let file = if file == Path::new("-") { Path::new("/dev/stdin") } else { file };
    let text = input::read_text(file, MAX_EXPORT_BYTES)?.replace("\r\n", "\n");
    let theirs = enrolment::FORMAT.open(format!("{}\n", text.trim()).as_bytes());
    let theirs = theirs
        .map_err(|why| InvalidFile::new(file, None, format!("this is no whole export: {why:#}")))?;
    let (changed, revoked, enrolled) = change(config, Scope::All, |enrolment| {
        let before = enrolment.clone();
        out::warnings(&[enrolment.merge(theirs), enrolment.fit_pool(config)?].concat());
        let changed = enrolment.branches().filter(|it| before.get(&it.name) != Some(it)).count();
        let revoked = before.branches().filter(|it| enrolment.get(&it.name).is_none()).count();
        Ok((changed, revoked, enrolment.branches().len()))
    })?;
    let summary = json!({ "changed": changed, "revoked": revoked, "enrolled": enrolled });
    session.report(&summary, |_| {
        format!("Imported: {changed} new or changed, {revoked} revoked, {enrolled} in all")
    })
}

fn branches(session: &Session, config: &ControllerConfig) -> Result<()> {
    let branches = match client::ask(&config.dirs.run, &Request::Branches, REPLY_TIMEOUT) {
        Err(error) if error.is::<Unanswered>() => {
            out::warnings(&["the controller is not running".into()]);
            report::offline(config)?
        }
        answered => {
            out::warnings(
                &client::ask::<Vec<String>>(&config.dirs.run, &Request::Warnings, REPLY_TIMEOUT)
                    .unwrap_or_default(),
            );
            answered?
        }
    };
    session.report(&branches, |branches: &Vec<BranchReport>| {
        let heading = [
            "BRANCH",
            "CHASSIS",
            "LOG IN",
            "CONNECTED",
            "LAST SEEN",
            "VERSION",
            "RESCUABLE",
            "LAST DRILL",
            "ALARMS",
            "FOR",
            "CAUSE",
        ];
        let rows = branches.iter().map(|it| {
            let alarms = it.alarms.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            [
                cell(&it.branch),
                cell(&it.chassis_id),
                or_dash(it.ssh.as_ref()),
                cell(match it.carrier.zip(it.address) {
                    Some((carrier, address)) => format!("yes, {carrier} from {address}"),
                    None => if it.connected { "yes" } else { "no" }.into(),
                }),
                or_dash(it.last_seen.map(|time| time.plain())),
                or_dash(it.version.as_ref()),
                match it.rescuable {
                    Some(true) => Cell::toned("yes", Tone::Good),
                    Some(false) => Cell::toned("no", Tone::Bad),
                    None => cell("unknown"),
                },
                or_dash(it.last_drill.map(|time| time.plain())),
                if alarms.is_empty() { cell("-") } else { Cell::toned(alarms, Tone::Bad) },
                or_dash(it.since_seconds.map(seconds)),
                or_dash(
                    it.cause
                        .as_ref()
                        .or(it.rescuable_reason.as_ref())
                        .or(it.update_problem.as_ref()),
                ),
            ]
        });
        table(std::iter::once(heading.map(cell)).chain(rows))
    })
}

fn history(session: &Session, config: &ControllerConfig, name: &str) -> Result<()> {
    let store = store::open(config);
    let enrolled = store.enrolment(config)?.0.get(name).map(|it| it.name.to_string());
    // A hub's branch has a history too.
    let name = enrolled.as_deref().unwrap_or(name);
    let history = store.history(name)?;
    if enrolled.is_none() && history.is_empty() {
        bail!("{} is not enrolled", printable(name));
    }
    session.report(&history, |history| {
        if history.is_empty() {
            return format!("{} has not called yet", printable(name));
        }
        table(history.iter().flat_map(|past| {
            let output = past.output.iter().map(|line| [cell(""), cell(format!("| {line}"))]);
            [[cell(past.time.plain()), cell(&past.text)]].into_iter().chain(output)
        }))
    })
}

/// With no name, every branch.
fn rotate(session: &Session, config: &ControllerConfig, name: Option<&str>) -> Result<()> {
    if config.check_in.is_none() {
        bail!("a new key reaches its branch with a check-in; set `check_in` first");
    }
    let scope = if name.is_some() { Scope::Only(name.as_slice(), None) } else { Scope::All };
    let rotating = change(config, scope, |enrolment| {
        let all = || enrolment.branches().map(|it| it.name.to_string()).collect();
        let names: Vec<String> = name.map_or_else(all, |name| vec![name.into()]);
        names
            .iter()
            .map(|it| Ok(enrolment.rotate(config, it)?.name.clone()))
            .collect::<Result<Vec<_>>>()
    })?;
    if !config.peers.is_empty() {
        out::warnings(&[
            "a branch keeps its new key only once every peer takes it; export to them".into(),
        ]);
    }
    session.report(&json!({ "rotating": rotating }), |_| match &rotating[..] {
        [name] => format!("{} gets a new key at its next check-in", printable(name)),
        all => format!("{} branches get a new key at their next check-in", all.len()),
    })
}
