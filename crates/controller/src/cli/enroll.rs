//! `vsup controller enroll`, which enrols one branch, or one for each row of a spreadsheet.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs::Encoding;
use serde::Serialize;
use vsup_host::cli::out::{cell, or_dash, table};
use vsup_host::cli::{Misuse, Session, out};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::config::snapshot_rules::check_wan;
use vsup_model::label::Assignment;
use vsup_model::snapshot::Wan;

use super::args::{Enroll, WanFlags};
use super::client::Client;
use super::snapshot_files;
use crate::enrolment::csv;
use crate::operations::enrol;
use crate::operations::enrol::Issued;
use crate::operations::sheet::{EnrollSheet, EnrolledSheet, SheetRow, file_name};

#[derive(Serialize)]
struct Row {
    branch: String,
    chassis_id: String,
    management_ip: std::net::IpAddr,
    new: bool,
    /// What has changed, if the branch was enrolled already.
    changes: Vec<String>,
    /// The file that the branch's snapshot was written to. Null in a dry run.
    file: Option<PathBuf>,
}

pub fn run(session: &Session, client: &Client, arguments: Enroll) -> Result<()> {
    let Enroll { branch, chassis_id, hub, labels, wan, csv, encoding, out, dry_run } = arguments;
    if let Some(file) = csv {
        return enrol_all(session, client, &file, encoding, out.filter(|_| !dry_run).as_deref());
    }
    let name = branch.context("name a branch")?;
    let labels =
        labels.into_iter().map(|Assignment(name, value)| (name.to_string(), value)).collect();
    print_snapshot(
        session,
        client.call(enrol::Enroll { name, chassis_id, hub, labels, wans: wans(wan)? })?,
    )
}

pub fn print_snapshot(session: &Session, Issued { branch, snapshot, .. }: Issued) -> Result<()> {
    let fields: serde_yaml::Value = serde_yaml::from_str(&snapshot)?;
    out::make_private();
    let again = || format!("{branch} is enrolled; repeat the command for its snapshot");
    session.report(&fields, |_| snapshot).with_context(again)
}

fn wans(flags: WanFlags) -> Result<Option<Vec<Wan>>> {
    let WanFlags { interface: Some(interface), address, vlan, gateway, dns, proxy } = flags else {
        return Ok(None);
    };
    let wan = Wan { interface, vlan, address: address.unwrap_or_default(), gateway, dns, proxy };
    check_wan(&wan).map_err(|mistake| Misuse(format!("--{mistake}")))?;
    Ok(Some(vec![wan]))
}

/// Enrols every row of the sheet. Without a `directory` for the snapshots, this is a dry run.
fn enrol_all(
    session: &Session,
    client: &Client,
    file: &Path,
    encoding: Option<&'static Encoding>,
    directory: Option<&Path>,
) -> Result<()> {
    let operation = EnrollSheet {
        csv: csv::text_of(file, encoding)?,
        file_name: file.display().to_string(),
        dry_run: directory.is_none(),
        out: directory.map(snapshot_files::survey).transpose()?,
    };
    // Make the directory first, so that a mistyped path enrols nothing.
    let made = directory.filter(|directory| !directory.exists());
    made.map_or(Ok(()), |directory| atomic::make_dir(directory, 0o700, Durability::PowerCut))?;
    let enrolled = client.call(operation).inspect_err(|_| drop(made.map(std::fs::remove_dir)));
    let EnrolledSheet { rows: enrolled, unlisted, revoked } = enrolled?;
    let mut rows = Vec::new();
    for row in out::with_progress("Writing snapshots", enrolled.into_iter()) {
        let SheetRow { branch, chassis_id, management_ip, new, changes, snapshot } = row;
        let file = directory.map(|directory| directory.join(file_name(&branch)));
        if let Some((file, snapshot)) = file.as_ref().zip(snapshot) {
            // The files are not synced one by one, since repeating the command writes them again.
            atomic::replace(file, snapshot.as_bytes(), PRIVATE, Durability::ThisBoot)?;
        }
        rows.push(Row { branch, chassis_id, management_ip, new, changes, file });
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
