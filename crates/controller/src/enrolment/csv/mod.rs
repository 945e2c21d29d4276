//! Reads a list of branches from a CSV file that a spreadsheet has saved, and enrols them.

mod cells;
mod columns;
mod rows;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;

pub use cells::{check_chassis_id, require_no_filler};
pub use columns::Chosen;
use columns::Columns;
use encoding_rs::Encoding;
use rows::{Row, Rows};
use unicode_normalization::UnicodeNormalization;
use vsup_model::config::input;
use vsup_model::config::input::InvalidFile;
use vsup_model::label::folded;
use vsup_model::name::Label;

use super::keys::{KeyKind, KeySource};
use super::{Applicant, Enrolment};
use crate::config::ControllerConfig;

const MAX_BYTES: u64 = 64 << 20;
const MAX_ROWS: usize = 200_000;
const MAX_ERRORS: usize = 100;
const MAX_WARNINGS: usize = 100;

/// A parsed CSV file of branches: the rows that could be read, and the errors in the others.
#[derive(Clone)]
pub struct Sheet<'a> {
    path: &'a Path,
    applicants: Vec<(usize, Applicant)>,
    errors: Vec<(usize, String)>,
    warnings: Vec<String>,
}

pub struct Enrolled {
    /// The enrolled branches, in the order of the file.
    pub names: Vec<Label>,
    /// How many rows were skipped because they name a revoked box.
    pub revoked: usize,
    pub warnings: Vec<String>,
}

impl<'a> Sheet<'a> {
    /// Parses `text` as a CSV list of branches. `path` is used only to name the file in errors.
    pub fn parse(path: &'a Path, text: &str, chosen: &Chosen) -> Result<Self, InvalidFile> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let is_heading = |cells: &[String]| chosen.is_heading(cells);
        let mut rows = Rows::new(&text, is_heading);
        let delimiter = rows.delimiter;
        let fenced = |row: &Row| row.cells[0].starts_with("```");
        // A title or some notes may stand above the table.
        let heading = match rows
            .find(|row| row.as_ref().map_or(true, |row| fenced(row) || is_heading(&row.cells)))
        {
            None if text.trim().is_empty() => {
                return Err(InvalidFile::new(path, None, "the file is empty"));
            }
            None => {
                return Err(at_row(path, 1, chosen.advice()));
            }
            Some(Err((number, problem))) => return Err(at_row(path, number, problem)),
            Some(Ok(row)) if fenced(&row) => {
                return Err(at_row(path, row.number, input::MARKDOWN_FENCE));
            }
            Some(Ok(row)) => row,
        };
        let (columns, warnings) = Columns::of(heading.cells, chosen)
            .map_err(|problem| at_row(path, heading.number, problem))?;
        let mut sheet = Self { path, applicants: Vec::new(), errors: Vec::new(), warnings };
        for row in rows {
            let (number, applicant) = match row {
                Err((number, problem)) => (number, Err(problem.into())),
                // A second heading appears where two lists were pasted together.
                Ok(Row { number, cells }) if is_heading(&cells) => {
                    if columns.are_those_of(cells, chosen) {
                        continue;
                    }
                    let problem = "this heading differs from the first; enrol each list by itself";
                    (number, Err(problem.into()))
                }
                Ok(Row { number, cells }) => {
                    (number, cells::applicant(&columns, delimiter, &cells))
                }
            };
            match applicant {
                Ok(_) if sheet.applicants.len() == MAX_ROWS => {
                    return Err(at_row(
                        path,
                        number,
                        format!("the limit is {MAX_ROWS} branches; split the file"),
                    ));
                }
                Ok(applicant) => sheet.applicants.push((number, applicant)),
                Err(_) if sheet.errors.len() == MAX_ERRORS => break,
                Err(problem) => sheet.errors.push((number, problem)),
            }
        }
        Ok(sheet)
    }

    pub fn names_and_chassis_ids(&self) -> Vec<&str> {
        let applicants = self.applicants.iter().map(|(_, applicant)| applicant);
        let words =
            applicants.flat_map(|applicant| applicant.chassis_id.iter().chain([&applicant.name]));
        words.map(|word| &**word).collect()
    }

    /// Enrols the branch of every row, or returns the errors of the first `MAX_ERRORS` bad rows.
    /// After an error, `enrolment` may be partly changed and must be thrown away.
    pub fn enrol(
        self,
        config: &ControllerConfig,
        enrolment: &mut Enrolment,
        is_for_joining: bool,
    ) -> Result<Enrolled, Vec<InvalidFile>> {
        let Self { path, applicants, mut errors, mut warnings } = self;
        let known = |branch: &super::Branch| (branch.name.clone(), branch.chassis_id.clone());
        let by_name: HashMap<_, _> =
            enrolment.branches().map(|branch| (folded(&branch.name), known(branch))).collect();
        let by_chassis: HashMap<_, _> = enrolment
            .branches()
            .map(|branch| (folded(&branch.chassis_id), branch.name.clone()))
            .collect();
        let mut free = enrolment.free(config);
        let mut names = Vec::new();
        let mut revoked = 0;
        let mut rows_by_name = HashMap::new();
        let mut rows_by_chassis = HashMap::new();
        let source = if is_for_joining { KeySource::BoxLater } else { KeySource::Controller };
        for (number, applicant) in applicants {
            let name = applicant.name.clone();
            let before = by_name.get(&folded(&name));
            // A box that joins brings its own spelling of the serial.
            let written = applicant.chassis_id.clone();
            let present = before.map(|(_, present)| present.clone());
            let same =
                present.filter(|it| written.as_ref().is_some_and(|id| id.eq_ignore_ascii_case(it)));
            let applicant = Applicant { source, chassis_id: same.or(written), ..applicant };
            let chassis_id = applicant.chassis_id.as_deref().unwrap_or_default().to_owned();
            let is_revoked = enrolment.has_revoked(&name, &chassis_id);
            if is_revoked && before.is_none() {
                warnings.push(format!(
                    "row {number}: {name} stays revoked; `enroll` it by name to take it back"
                ));
                revoked += 1;
                continue;
            }
            let first = [
                (&mut rows_by_name, "branch", &*name),
                (&mut rows_by_chassis, "chassis id", &chassis_id),
            ]
            .map(|(rows, what, value)| (what, value, *rows.entry(folded(value)).or_insert(number)));
            let holder = by_chassis
                .get(&folded(&chassis_id))
                .filter(|holder| folded(holder) != folded(&name));
            let duplicate = first.iter().find(|(_, _, first_row)| *first_row != number);
            let is_awaited = before
                .and_then(|(known, _)| enrolment.get(known))
                .is_some_and(|known| known.key_kind() == KeyKind::Awaited);
            let problem = match (duplicate, before, holder) {
                (Some((what, value, first)), ..) => {
                    Some(format!("duplicate {what} {value}, first in row {first}"))
                }
                (_, Some(_), Some(holder)) => Some(format!(
                    "chassis id {chassis_id} has moved from {holder} to {name}; is the column shifted? For a swapped box, use `replace`"
                )),
                (_, None, Some(holder)) => {
                    Some(format!("duplicate chassis id {chassis_id}, which {holder} has"))
                }
                (_, Some((known, _)), _)
                    if known.to_lowercase().nfc().ne(name.to_lowercase().nfc()) =>
                {
                    Some(format!("{name} differs from the enrolled {known} only in its spaces"))
                }
                (_, Some((_, present)), _) if **present != chassis_id && is_revoked => {
                    Some(format!("the box {chassis_id} was replaced by {present}; update the row"))
                }
                (_, Some((_, present)), _) if **present != chassis_id && !is_awaited => {
                    Some(format!(
                        "{name} is the box {present}, whose key would go on working. For a swapped box, use \
                     `replace` or `approve`; to correct a typo, use `enroll NAME --chassis-id`"
                    ))
                }
                (_, Some((known, _)), _)
                    if is_for_joining
                        && enrolment.get(known).is_some_and(|known| !known.joins()) =>
                {
                    warnings.push(format!("row {number}: {}", has_a_key(&name)));
                    None
                }
                _ => None,
            };
            let enrol = || {
                enrolment.enrol(config, &mut free, applicant).map_err(|error| format!("{error:#}"))
            };
            match problem.map_or_else(enrol, Err) {
                Ok(branch) => names.push(branch.name.clone()),
                Err(problem) => errors.push((number, problem)),
            }
        }
        errors.sort();
        if names.is_empty() && errors.is_empty() && revoked == 0 {
            return Err(vec![InvalidFile::new(path, None, "the file lists no branch")]);
        }
        if !errors.is_empty() {
            return Err(errors
                .into_iter()
                .take(MAX_ERRORS)
                .map(|(row, problem)| at_row(path, row, problem))
                .collect());
        }
        let more = warnings.split_off(warnings.len().min(MAX_WARNINGS)).len();
        if more > 0 {
            warnings.push(format!("{more} more warnings are left out"));
        }
        Ok(Enrolled { names, revoked, warnings })
    }
}

pub fn has_a_key(name: &str) -> String {
    format!("{name} has a key from this controller; to let a new box join, use `replace --join`")
}

pub fn keeps_its_key(name: &str, old_chassis_id: &str) -> String {
    format!(
        "{name} was chassis {old_chassis_id}, which still has its key; for a swapped box, use `replace`"
    )
}

/// Reads a CSV file as text in `encoding`, or in UTF-8 by default. The encoding is never guessed,
/// since legacy code pages cannot be told apart.
pub fn text_of(path: &Path, encoding: Option<&'static Encoding>) -> Result<String, InvalidFile> {
    let bytes = input::read_bytes(path, MAX_BYTES)?;
    let (text, _, is_malformed) = encoding.unwrap_or(encoding_rs::UTF_8).decode(&bytes);
    if !is_malformed {
        return input::text_of(path, text.as_bytes());
    }
    let line =
        text.split(char::REPLACEMENT_CHARACTER).next().map(|before| before.split('\n').count());
    let problem = format!(
        "the text is not {}; save it as \"CSV UTF-8\", or name its encoding, as in --encoding windows-1252",
        encoding.map_or("UTF-8", Encoding::name)
    );
    Err(InvalidFile::new(path, line, problem))
}

fn at_row(path: &Path, row: usize, problem: impl Display) -> InvalidFile {
    InvalidFile::new(path, None, format!("row {row}: {problem:#}"))
}
