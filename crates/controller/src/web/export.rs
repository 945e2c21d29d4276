//! The console's downloads of the list of branches: CSV for a spreadsheet, and JSON for a program.

use hyper::StatusCode;
use hyper::header::{CONTENT_DISPOSITION, HeaderValue};
use vsup_model::text::printable;

use super::page::Problem;
use super::state::State;
use super::view::View;
use crate::http::{Response, respond};
use crate::operations::Call;
use crate::report;
use crate::store::{ledgers, lists};

const HEADING: [&str; 10] = [
    "branch",
    "chassis_id",
    "management_ip",
    "state",
    "alarms",
    "why",
    "rescuable",
    "version",
    "last_seen",
    "release",
];
/// The most label columns in the CSV file. Each label name gets a column, and a hub could report
/// any number of label names for its branches.
const MAX_LABEL_COLUMNS: usize = 64;
/// The most characters that spreadsheet programs allow in a quoted string inside a formula.
const LONGEST_LITERAL: usize = 255;
const ALL_ROWS: std::ops::Range<usize> = 0..usize::MAX >> 1;

pub fn json(call: &mut Call, view: &View) -> Result<Response, Problem> {
    let config = call.running_config();
    let text = call.view(|tx, vantage| {
        let ids = lists::page(tx, vantage, &view.selection, view.order(), ALL_ROWS)?;
        let mut objects = Vec::new();
        for page in ids.chunks(ledgers::PAGE) {
            for report in report::of(tx, config, vantage, page)? {
                objects.push(serde_json::to_string(&report)?);
            }
        }
        Ok(format!("[{}]", objects.join(",")))
    })?;
    Ok(respond(StatusCode::OK, "application/json", text))
}

pub fn csv(call: &mut Call, view: &View) -> Result<Response, Problem> {
    let config = call.running_config();
    let bytes = call.view(|tx, vantage| {
        let ids = lists::page(tx, vantage, &view.selection, view.order(), ALL_ROWS)?;
        let mut names = lists::label_names(tx, vantage, &view.selection)?;
        names.sort();
        let names = || names.iter().take(MAX_LABEL_COLUMNS);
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
        for page in ids.chunks(ledgers::PAGE) {
            for report in report::of(tx, config, vantage, page)? {
                let state = State::of(&report);
                let cells = [
                    Some(report.branch),
                    Some(report.chassis_id),
                    report.management_ip.map(|address| address.to_string()),
                    Some(state.word.into()),
                    Some(
                        report
                            .alarms
                            .iter()
                            .map(|alarm| alarm.name())
                            .collect::<Vec<_>>()
                            .join(" "),
                    ),
                    report.cause.or(report.rescuable_reason),
                    report.rescuable.map(|rescuable| if rescuable { "yes" } else { "no" }.into()),
                    report.version,
                    report.last_seen.map(|time| time.plain()),
                    report.release,
                ];
                let cells =
                    cells.into_iter().chain(names().map(|name| report.labels.get(name).cloned()));
                sheet.write_record(cells.map(|cell| as_text(&cell.unwrap_or_default())))?;
            }
        }
        Ok(sheet.into_inner()?)
    })?;
    let mut response = respond(StatusCode::OK, "text/csv; charset=utf-8", bytes);
    let attachment = HeaderValue::from_static("attachment; filename=branches.csv");
    response.headers_mut().insert(CONTENT_DISPOSITION, attachment);
    Ok(response)
}

/// Encodes a CSV cell so that a spreadsheet program shows it as plain text. Otherwise the program
/// would run a formula, or read 0042 as a number and MAR-1 as a date. Such a value is written as
/// `="0042"`, a form that `enroll` can also read.
fn as_text(cell: &str) -> String {
    const MONTHS: [&str; 12] =
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
    let lower = cell.to_lowercase();
    let cell = printable(cell);
    let is_date =
        MONTHS.iter().any(|month| lower.starts_with(month)) && lower.ends_with(char::is_numeric);
    let is_word =
        cell.starts_with(char::is_alphabetic) && !is_date && !matches!(&*lower, "true" | "false");
    let parts = parts_between_formulas(&cell);
    match cell.chars().count() {
        _ if is_word && parts.len() == 1 => cell.into_owned(),
        0 => String::new(),
        1..=LONGEST_LITERAL => {
            let literals = parts.iter().map(|part| format!("\"{}\"", part.replace('"', "\"\"")));
            format!("={}", Vec::from_iter(literals).join("&"))
        }
        _ => format!("'{}", parts.join("'")),
    }
}

/// Splits a cell after each semicolon that a formula follows. Where the semicolon is the usual
/// delimiter, a spreadsheet program begins a new cell there, in spite of the quotes.
fn parts_between_formulas(cell: &str) -> Vec<String> {
    let mut parts = Vec::<String>::new();
    for piece in cell.split_inclusive(';') {
        let is_formula = piece.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        match parts.last_mut() {
            Some(last) if !is_formula => last.push_str(piece),
            _ => parts.push(piece.into()),
        }
    }
    parts
}

#[test]
fn a_cell_stays_text() {
    for (cell, written) in [
        ("Northgate", "Northgate"),
        ("0042", "=\"0042\""),
        ("MAR-1", "=\"MAR-1\""),
        ("x;=1+1;y", "=\"x;\"&\"=1+1;y\""),
        ("4 failures; the last", "=\"4 failures; the last\""),
        ("=cmd|\"x\"", "=\"=cmd|\"\"x\"\"\""),
        ("\t@SUM(1)", "=\"\\t@SUM(1)\""),
    ] {
        assert_eq!(as_text(cell), written);
    }
    assert!(as_text(&"+".repeat(300)).starts_with("'+"));
}
