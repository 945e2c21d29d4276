//! `vsup controller enroll` and `replace`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use vsup_host::cli::out::{cell, or_dash, table};
use vsup_host::cli::{Misuse, Session, out};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::config::input::InvalidFile;
use vsup_model::config::snapshot_rules::check_wan;
use vsup_model::name::Label;
use vsup_model::snapshot::Wan;

use super::args::{Enroll, WanFlags};
use super::{ask, change, snapshot_files, store_change, tell_controller};
use crate::Request;
use crate::config::ControllerConfig;
use crate::enrolment::csv::Sheet;
use crate::enrolment::{Applicant, Branch, Common, Enrolment, audit, csv, spellings};
use crate::store::Scope;

#[derive(Serialize)]
struct Row {
    branch: Label,
    chassis_id: Label,
    management_ip: std::net::IpAddr,
    new: bool,
    /// What has changed, if the branch was enrolled already.
    changes: Vec<String>,
    /// Null in a dry run.
    file: Option<PathBuf>,
}

pub fn run(session: &Session, config: &ControllerConfig, arguments: Enroll) -> Result<()> {
    let Enroll { branch, chassis_id, hub, labels, wan, csv, encoding, out, dry_run } = arguments;
    if let Some(file) = csv {
        return enrol_all(
            session,
            config,
            &file,
            Sheet::read(&file, encoding)?,
            out.filter(|_| !dry_run),
        );
    }
    let named = Applicant::new(branch.context("name a branch")?, chassis_id);
    enrol(session, config, Applicant { hub, labels, wans: wans(wan)?, ..named })
}

fn wans(flags: WanFlags) -> Result<Option<Vec<Wan>>> {
    let WanFlags { interface: Some(interface), address, vlan, gateway, dns, proxy } = flags else {
        return Ok(None);
    };
    let wan = Wan { interface, vlan, address: address.unwrap_or_default(), gateway, dns, proxy };
    check_wan(&wan).map_err(|mistake| Misuse(format!("--{mistake}")))?;
    Ok(Some(vec![wan]))
}

fn enrol(session: &Session, config: &ControllerConfig, applicant: Applicant) -> Result<()> {
    let names = spellings(&applicant.name);
    let chassis_id = applicant.chassis_id.clone();
    let names = names.each_ref().map(String::as_str);
    out::warnings(chassis_id.as_ref().and_then(|id| csv::check_chassis_id(id).err()).as_slice());
    let (branch, common) =
        change(config, Scope::Only(&names, chassis_id.as_deref()), |enrolment| {
            match (names.iter().find_map(|name| enrolment.get(name)), &applicant.chassis_id) {
                (None, None) => {
                    bail!(Misuse(format!("{} is new, so it needs --chassis-id", names[0])))
                }
                (Some(before), Some(new)) if before.chassis_id != *new => {
                    out::warnings(&[csv::keeps_its_key(&before.name, &before.chassis_id)]);
                }
                _ => {}
            }
            let branch = enrolment.enrol(config, &mut enrolment.free(config), applicant)?.clone();
            Ok((require_own_chassis(enrolment, branch)?, enrolment.common.clone()))
        })?;
    print_snapshot(session, config, &branch, &common)
}

pub fn replace(
    session: &Session,
    config: &ControllerConfig,
    name: &str,
    chassis_id: &Label,
) -> Result<()> {
    csv::check_chassis_id(chassis_id)
        .map_err(|problem| Misuse(format!("--chassis-id: {problem}")))?;
    let (is_new, branch, common) =
        store_change(config, Scope::Only(&[name], Some(chassis_id)), |enrolment| {
            let is_new =
                enrolment.get(name).is_some_and(|branch| branch.is_replaced_by(chassis_id));
            let branch = enrolment.replace(config, name, chassis_id)?.clone();
            Ok((is_new, require_own_chassis(enrolment, branch)?, enrolment.common.clone()))
        })?;
    tell_controller(config).context("the old box may still have its tunnel; repeat the command")?;
    if is_new {
        if let Err(error) = ask::<()>(config, Request::ForgetBox(name.into())) {
            out::warnings(&[format!(
                "any alarms of the old box stand until `clear`, since {error:#}"
            )]);
        }
    } else {
        out::warnings(&[format!(
            "{name} is that box already, and keeps its key; `rotate` gives it a new one"
        )]);
    }
    print_snapshot(session, config, &branch, &common)
}

fn require_own_chassis(enrolment: &Enrolment, branch: Branch) -> Result<Branch> {
    let has_same_chassis = |other: &&Branch| {
        other.name != branch.name && other.chassis_id.eq_ignore_ascii_case(&branch.chassis_id)
    };
    match enrolment.branches().find(has_same_chassis) {
        Some(other) => {
            bail!("duplicate chassis id {}, which {} has", branch.chassis_id, other.name)
        }
        None => Ok(branch),
    }
}

fn print_snapshot(
    session: &Session,
    config: &ControllerConfig,
    branch: &Branch,
    common: &Common,
) -> Result<()> {
    let (view, yaml) = snapshot_files::of(branch, config, common)?;
    let again = || format!("{} is enrolled; repeat the command for its snapshot", branch.name);
    out::make_private();
    session.report(&view, |_| yaml).with_context(again)
}

/// Enrols every row of the sheet. Without a `directory` for the snapshots, this is a dry run.
fn enrol_all(
    session: &Session,
    config: &ControllerConfig,
    file: &Path,
    sheet: Sheet,
    directory: Option<PathBuf>,
) -> Result<()> {
    let apply = |enrolment: &mut Enrolment| {
        let before = enrolment.clone();
        let enrolled = sheet.enrol(config, enrolment).map_err(|errors| {
            for error in &errors {
                out::problem(&error.to_string());
            }
            InvalidFile::new(
                file,
                None,
                format!("nothing was enrolled; problems shown: {}", errors.len()),
            )
        })?;
        out::warnings(&enrolled.warnings);
        let branches: Vec<_> =
            enrolled.names.iter().filter_map(|name| enrolment.get(name)).collect();
        if let Some(directory) = &directory {
            snapshot_files::require_known_keys(directory, &branches, &before)?;
            atomic::make_dir(directory, 0o700, Durability::PowerCut)?;
        }
        let unlisted = enrolment.branches().len() - branches.len();
        let changes =
            |branch: &Branch| before.get(&branch.name).map(|old| audit::differences(old, branch));
        let branches: Vec<_> =
            branches.into_iter().map(|branch| (changes(branch), branch.clone())).collect();
        Ok((branches, enrolled.revoked, unlisted, enrolment.common.clone()))
    };
    let (branches, revoked, unlisted, common) = match &directory {
        Some(_) => change(config, Scope::All, apply)?,
        None => apply(&mut super::refreshed(config).enrolment(config)?.0)?,
    };
    let mut rows = Vec::new();
    for (changes, branch) in out::with_progress("Writing snapshots", branches.into_iter()) {
        let file =
            directory.as_ref().map(|directory| snapshot_files::path(directory, &branch.name));
        if let Some(file) = &file {
            // The files are not synced one by one, since repeating the command writes them again.
            let yaml = snapshot_files::of(&branch, config, &common)?.1;
            atomic::replace(file, yaml.as_bytes(), PRIVATE, Durability::ThisBoot)?;
        }
        let Branch { name: branch, chassis_id, management_ip, .. } = branch;
        rows.push(Row {
            branch,
            chassis_id,
            management_ip,
            new: changes.is_none(),
            changes: changes.unwrap_or_default(),
            file,
        });
    }
    let verb = if directory.is_some() {
        "Enrolled"
    } else {
        "A dry run: nothing was written. Would enrol"
    };
    session.report(&rows, |rows| {
        let new = rows.iter().filter(|row| row.new).count();
        let changed = rows.iter().filter(|row| !row.changes.is_empty()).count();
        let again = rows.len() - new;
        format!(
            "{}{verb} {new} new, and {again} again: {changed} changed, {} unchanged\n\
             Left alone: {unlisted} enrolled that the file does not list, and {revoked} revoked that it does",
            listing(rows),
            again - changed
        )
    })
}

fn listing(rows: &[Row]) -> String {
    let lines = rows.iter().map(|row| {
        let result = match &row.changes[..] {
            [] if row.new => "new".into(),
            [] => "unchanged".into(),
            changes => changes.join("; "),
        };
        let file = or_dash(row.file.as_ref().map(|path| path.display()));
        [cell(&row.branch), cell(&row.chassis_id), cell(row.management_ip), file, cell(result)]
    });
    table(
        [["BRANCH", "CHASSIS", "MANAGEMENT IP", "SNAPSHOT", "RESULT"].map(cell)]
            .into_iter()
            .chain(lines),
    )
}
