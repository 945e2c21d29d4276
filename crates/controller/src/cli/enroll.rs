//! `vsup controller enroll`, which enrols one branch, or one for each row of a spreadsheet.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use vsup_host::cli::out::{cell, or_dash, table};
use vsup_host::cli::{Misuse, Session, out};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::config::input;
use vsup_model::config::snapshot_rules::{MAX_KEY_FILE_BYTES, check_wan};
use vsup_model::text::printable;
use vsup_model::wan::{Account, Wan, WanAddress};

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
    /// The file that the branch's snapshot was written to. Null in a dry run, and if the box joins.
    file: Option<PathBuf>,
}

pub fn run(session: &Session, client: &Client, arguments: Enroll) -> Result<()> {
    let Enroll { branch, chassis_id, hub, join, labels, wan, csv, encoding, columns, out, dry_run } =
        arguments;
    if let Some(file) = csv {
        let directory = out.filter(|_| !dry_run);
        let operation = EnrollSheet {
            csv: csv::text_of(&file, encoding)?,
            file_name: file.display().to_string(),
            dry_run,
            join,
            columns: columns.into_iter().collect(),
            out: directory.as_deref().map(snapshot_files::survey).transpose()?,
        };
        return enrol_all(session, client, operation, directory.as_deref());
    }
    let name = branch.context("name a branch")?;
    let labels = super::joins::by_name(labels);
    print_snapshot(
        session,
        client.call(enrol::Enroll { name, chassis_id, hub, join, labels, wans: wans(wan)? })?,
    )
}

pub fn print_snapshot(session: &Session, issued: Issued) -> Result<()> {
    let Issued { branch, snapshot, management_ip, .. } = &issued;
    let Some(snapshot) = snapshot else {
        let line = format!(
            "{branch} is enrolled, at {management_ip}. Its box joins from an image, so there is no snapshot to print"
        );
        // Standard output may be the file that was to hold the snapshot.
        out::problem(&printable(&line));
        return session.report(&issued, |_| String::new());
    };
    let fields: serde_yaml::Value = serde_yaml::from_str(snapshot)?;
    out::make_private();
    let again = || format!("{branch} is enrolled; repeat the command for its snapshot");
    session.report(&fields, |_| snapshot.clone()).with_context(again)
}

fn wans(flags: WanFlags) -> Result<Option<Vec<Wan>>> {
    let WanFlags { interface: Some(interface), address, vlan, gateway, dns, metered, .. } = flags
    else {
        return Ok(None);
    };
    // clap would repeat a proxy that it cannot parse, with its password.
    let proxy = flags.proxy.map(|text| text.parse()).transpose();
    let proxy = proxy.map_err(|problem| Misuse(format!("--proxy: {problem}")))?;
    let account = match flags.pppoe_user.zip(flags.pppoe_password_file) {
        Some((user, file)) => {
            let password = input::read_text(&file, MAX_KEY_FILE_BYTES)?;
            let account = Account::new(&user, password.trim_end_matches(['\r', '\n']));
            Some(account.map_err(|problem| Misuse(format!("PPPoE: {problem}")))?)
        }
        None => None,
    };
    let address = WanAddress::either(address, account)
        .map_err(|problem| Misuse(format!("--address: {problem}")))?;
    let wan = Wan { interface, vlan, address, gateway, dns, proxy, metered, commands: None };
    check_wan(&wan).map_err(|mistake| Misuse(format!("--{mistake}")))?;
    Ok(Some(vec![wan]))
}

/// Enrols every row of the sheet, and writes any snapshots into `directory`.
fn enrol_all(
    session: &Session,
    client: &Client,
    operation: EnrollSheet,
    directory: Option<&Path>,
) -> Result<()> {
    let is_dry_run = operation.dry_run;
    // Make the directory first, so that a mistyped path enrols nothing.
    let made = directory.filter(|directory| !directory.exists());
    made.map_or(Ok(()), |directory| atomic::make_dir(directory, 0o700, Durability::PowerCut))?;
    let enrolled = client.call(operation).inspect_err(|_| drop(made.map(std::fs::remove_dir)));
    let EnrolledSheet { rows: enrolled, unlisted, revoked } = enrolled?;
    let mut rows = Vec::new();
    for row in out::with_progress("Writing snapshots", enrolled.into_iter()) {
        let SheetRow { branch, chassis_id, management_ip, new, changes, snapshot } = row;
        let file = directory
            .filter(|_| snapshot.is_some())
            .map(|directory| directory.join(file_name(&branch)));
        if let Some((file, snapshot)) = file.as_ref().zip(snapshot) {
            // The files are not synced one by one, since repeating the command writes them again.
            atomic::replace(file, snapshot.as_bytes(), PRIVATE, Durability::ThisBoot)?;
        }
        rows.push(Row { branch, chassis_id, management_ip, new, changes, file });
    }
    let verb = if !is_dry_run { "Enrolled" } else { "A dry run: nothing was written. Would enrol" };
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
