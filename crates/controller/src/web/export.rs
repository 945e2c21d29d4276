//! The list as CSV, for a spreadsheet.

use std::collections::BTreeSet;

use hyper::StatusCode;
use hyper::header::{CONTENT_DISPOSITION, HeaderValue};
use vsup_model::text::printable;

use super::page::Problem;
use super::state::State;
use super::view::View;
use crate::http::{Response, respond};
use crate::report::Fleet;

const HEADING: [&str; 9] = [
    "branch",
    "chassis_id",
    "management_ip",
    "state",
    "alarms",
    "why",
    "rescuable",
    "version",
    "last_seen",
];
/// The columns are limited, since a hub could invent any number of labels.
const MAX_LABEL_COLUMNS: usize = 64;
/// A spreadsheet's limit on a text in a formula.
const LONGEST_LITERAL: usize = 255;

pub fn csv(fleet: &Fleet, view: &View) -> Result<Response, Problem> {
    let branches = view.select(fleet, fleet.listed().collect());
    let names: BTreeSet<_> = branches.iter().flat_map(|branch| branch.labels.keys()).collect();
    let names = || names.iter().take(MAX_LABEL_COLUMNS);
    let write = || -> anyhow::Result<Vec<u8>> {
        // The byte order mark tells a spreadsheet that this is UTF-8.
        let mut sheet = csv::WriterBuilder::new()
            .quote_style(csv::QuoteStyle::Always)
            .from_writer(Vec::from("\u{feff}"));
        sheet.write_record(
            HEADING
                .map(String::from)
                .into_iter()
                .chain(names().map(|name| format!("label_{name}"))),
        )?;
        for branch in &branches {
            let report = fleet.report(branch);
            let cells = [
                Some(report.branch),
                Some(report.chassis_id),
                report.management_ip.map(|address| address.to_string()),
                Some(State::of(fleet, branch).word.into()),
                Some(report.alarms.iter().map(|alarm| alarm.name()).collect::<Vec<_>>().join(" ")),
                report.cause.or(report.rescuable_reason),
                report.rescuable.map(|rescuable| if rescuable { "yes" } else { "no" }.into()),
                report.version,
                report.last_seen.map(|time| time.plain()),
            ];
            let cells =
                cells.into_iter().chain(names().map(|name| branch.labels.get(name).cloned()));
            sheet.write_record(cells.map(|cell| as_text(&cell.unwrap_or_default())))?;
        }
        Ok(sheet.into_inner()?)
    };
    let bytes = write()
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    let mut response = respond(StatusCode::OK, "text/csv; charset=utf-8", bytes);
    let attachment = HeaderValue::from_static("attachment; filename=branches.csv");
    response.headers_mut().insert(CONTENT_DISPOSITION, attachment);
    Ok(response)
}

/// A spreadsheet would run a formula, and take 0042 for a number and MAR-1 for a date. It does none
/// of that to `="0042"`, which `enroll` reads back too.
fn as_text(cell: &str) -> String {
    const MONTHS: [&str; 12] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
    let lower = cell.to_lowercase();
    let cell = printable(cell);
    let is_date =
        MONTHS.iter().any(|month| lower.starts_with(month)) && lower.ends_with(char::is_numeric);
    let is_word =
        cell.starts_with(char::is_alphabetic) && !is_date && !matches!(&*lower, "true" | "false");
    match cell.chars().count() {
        _ if is_word => cell.into_owned(),
        0 => String::new(),
        1..=LONGEST_LITERAL => format!("=\"{}\"", cell.replace('"', "\"\"")),
        _ => format!("'{cell}"),
    }
}

#[test]
fn a_cell_stays_text() {
    for (cell, written) in [
        ("Northgate", "Northgate"),
        ("0042", "=\"0042\""),
        ("MAR-1", "=\"MAR-1\""),
        ("=cmd|\"x\"", "=\"=cmd|\"\"x\"\"\""),
        ("\t@SUM(1)", "=\"\\t@SUM(1)\""),
    ] {
        assert_eq!(as_text(cell), written);
    }
    assert!(as_text(&"+".repeat(300)).starts_with("'+"));
}
