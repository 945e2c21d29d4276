//! A list of branches, as a spreadsheet saves it.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use super::{Applicant, Enrolment};
use crate::config::controller::ControllerConfig;
use crate::config::input::{self, InvalidFile};
use crate::model::name::Label;
use crate::model::snapshot::Wan;
use crate::snapshot::check_wan;

const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Column {
    Branch,
    ChassisId,
    /// Of the WAN with this number.
    Wan(u8, WanField),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum WanField {
    Interface,
    Address,
    Vlan,
    Gateway,
    Dns,
    Proxy,
}

pub struct Enrolled {
    /// In the order of the file.
    pub names: Vec<Label>,
    pub warnings: Vec<String>,
}

/// Enrols every row, or reports every row that cannot be. After an error, `enrolment` must be
/// thrown away.
pub fn enrol_all(
    path: &Path,
    config: &ControllerConfig,
    enrolment: &mut Enrolment,
) -> Result<Enrolled, Vec<InvalidFile>> {
    let text = input::read_text(path, MAX_BYTES).map_err(|error| vec![error])?;
    let at_row = |row: usize, problem: &dyn Display| {
        InvalidFile::new(path, None, format!("row {row}: {problem:#}"))
    };
    let rows = rows(&text);
    if let Some((number, _)) = rows.iter().find(|(_, cells)| cells[0].starts_with("```")) {
        return Err(vec![at_row(*number, &input::MARKDOWN_FENCE)]);
    }
    // A title or some notes may stand above the table.
    let mut rows =
        rows.iter().skip(rows.iter().position(|(_, cells)| is_heading(cells)).unwrap_or(0));
    let (number, heading) =
        rows.next().ok_or_else(|| vec![InvalidFile::new(path, None, "the file is empty")])?;
    let (columns, warnings) =
        columns(heading).map_err(|problem| vec![at_row(*number, &problem)])?;

    let mut free = enrolment.free_addresses(config);
    let (mut names, mut errors) = (Vec::new(), Vec::new());
    let (mut rows_by_name, mut rows_by_chassis) = (HashMap::new(), HashMap::new());
    for (number, cells) in rows.map(|(number, cells)| (*number, cells)) {
        let enrolled = applicant(&columns, heading.len(), cells).and_then(|applicant| {
            let chassis_id = applicant.chassis_id.as_deref().unwrap_or_default();
            for (seen, what, value) in [
                (&mut rows_by_name, "branch", &*applicant.name),
                (&mut rows_by_chassis, "chassis id", chassis_id),
            ] {
                let first = *seen.entry(value.to_lowercase()).or_insert(number);
                if first != number {
                    return Err(format!("duplicate {what} {value}, first in row {first}"));
                }
            }
            let branch = enrolment.enrol(config, &mut free, applicant);
            branch.map(|branch| branch.name.clone()).map_err(|error| format!("{error:#}"))
        });
        match enrolled {
            Ok(name) => names.push(name),
            Err(problem) => errors.push(at_row(number, &problem)),
        }
    }
    for other in
        enrolment.branches().filter(|it| !rows_by_name.contains_key(&it.name.to_lowercase()))
    {
        if let Some(row) = rows_by_chassis.get(&other.chassis_id.to_lowercase()) {
            errors.push(at_row(
                *row,
                &format!("duplicate chassis id {}, which {} has", other.chassis_id, other.name),
            ));
        }
    }
    if names.is_empty() && errors.is_empty() {
        errors.push(InvalidFile::new(path, None, "the file lists no branch"));
    }
    if errors.is_empty() { Ok(Enrolled { names, warnings }) } else { Err(errors) }
}

/// The rows that are not blank, numbered as the spreadsheet numbers them.
fn rows(text: &str) -> Vec<(usize, Vec<String>)> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (delimiter, body) = match text.trim_start_matches('"').as_bytes() {
        [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter, ..] => {
            (*delimiter, text.split_once('\n').map_or("", |(_, rest)| rest))
        }
        _ => {
            let names_chassis = |line: &&str| line.to_lowercase().contains("chassis");
            let heading = text.lines().find(names_chassis).unwrap_or_default();
            let count = |delimiter: &u8| heading.bytes().filter(|byte| byte == delimiter).count();
            (b"|\t;,".iter().copied().max_by_key(count).unwrap_or(b','), text.as_str())
        }
    };
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(body.as_bytes());
    let (mut rows, mut number) = (Vec::new(), 0);
    for record in reader.records().flatten() {
        // The reader passes over empty lines, which a spreadsheet counts as rows.
        let start = record.position().map_or(0, |position| position.byte() as usize);
        number += 1 + body.bytes().skip(start).take_while(|byte| *byte == b'\n').count();
        let cells: Vec<String> = record.iter().map(plain).collect();
        if cells.iter().any(|cell| !cell.is_empty()) {
            rows.push((number, cells));
        }
    }
    rows
}

/// `="0042"` is how a spreadsheet is made to keep leading zeros.
fn plain(cell: &str) -> String {
    let cell =
        cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}'));
    let inner = |opening| cell.strip_prefix(opening)?.strip_suffix('"');
    inner("=\"").or_else(|| inner("\"")).unwrap_or(cell).to_owned()
}

fn is_heading(cells: &[String]) -> bool {
    [Column::Branch, Column::ChassisId]
        .iter()
        .all(|wanted| cells.iter().any(|it| column(it) == Some(*wanted)))
}

/// Where each known column is, and a warning for each other one.
fn columns(heading: &[String]) -> Result<(BTreeMap<Column, usize>, Vec<String>), String> {
    let (mut columns, mut warnings) = (BTreeMap::new(), Vec::new());
    for (title, at) in heading.iter().zip(0..).filter(|(title, _)| !title.is_empty()) {
        match column(title) {
            Some(column) if columns.insert(column, at).is_some() => {
                return Err(format!("there are two columns for `{title}`; keep one"));
            }
            Some(_) => {}
            None => warnings.push(format!("the column `{title}` is not used")),
        }
    }
    if !columns.contains_key(&Column::Branch) || !columns.contains_key(&Column::ChassisId) {
        return Err("no row names the columns; branch and chassis_id are needed".into());
    }
    Ok((columns, warnings))
}

fn column(title: &str) -> Option<Column> {
    let title: String = title.to_lowercase().chars().filter(char::is_ascii_alphanumeric).collect();
    let field = title.strip_prefix("wan").unwrap_or(&title);
    let (number, field) = match field.as_bytes() {
        [digit @ b'0'..=b'9', ..] => (digit - b'0', &field[1..]),
        _ => (1, field),
    };
    let field = match field {
        "branch" | "branchname" | "name" if field == title => return Some(Column::Branch),
        "chassisid" | "chassis" if field == title => return Some(Column::ChassisId),
        "interface" => WanField::Interface,
        "" if title.starts_with("wan") => WanField::Interface,
        "address" | "ip" => WanField::Address,
        "vlan" | "vlanid" => WanField::Vlan,
        "gateway" => WanField::Gateway,
        "dns" => WanField::Dns,
        "proxy" => WanField::Proxy,
        _ => return None,
    };
    Some(Column::Wan(number, field))
}

fn applicant(
    columns: &BTreeMap<Column, usize>,
    width: usize,
    cells: &[String],
) -> Result<Applicant, String> {
    if cells.iter().skip(width).any(|cell| !cell.is_empty()) {
        return Err(
            "it has more cells than the heading; quote a value that holds the separator".into()
        );
    }
    if cells.iter().any(|cell| cell.contains('\n')) && cells.len() < width {
        return Err("a quote is not closed".into());
    }
    let cell =
        |column| columns.get(&column).and_then(|at| cells.get(*at)).map_or("", String::as_str);
    let (name, chassis_id) = (cell(Column::Branch), cell(Column::ChassisId));
    if ["total", "totals", "sum"].contains(&name.to_lowercase().trim_end_matches(':')) {
        return Err("this looks like a total, not a branch; remove the row".into());
    }
    for (what, value) in [("branch", name), ("chassis_id", chassis_id)] {
        if value.contains(char::is_control) {
            return Err(format!(
                "{what} holds a line break or a control character; is a quote not closed?"
            ));
        }
        if value.contains("E+") && value.replace(',', ".").parse::<f64>().is_ok() {
            return Err(format!(
                "the spreadsheet has rounded {what} to {value}; format the column as text"
            ));
        }
    }
    let mut numbers: Vec<u8> = columns
        .keys()
        .filter_map(|it| if let Column::Wan(number, _) = it { Some(*number) } else { None })
        .collect();
    numbers.dedup();
    let wans = numbers
        .iter()
        .filter_map(|number| wan(|field| cell(Column::Wan(*number, field))).transpose());
    let wans = wans.collect::<Result<_, _>>()?;
    Ok(Applicant {
        name: parsed("branch", name)?,
        chassis_id: Some(parsed("chassis_id", chassis_id)?),
        wans: (!numbers.is_empty()).then_some(wans),
        hub: false,
    })
}

fn wan<'a>(cell: impl Fn(WanField) -> &'a str) -> Result<Option<Wan>, String> {
    use WanField::{Address, Dns, Gateway, Interface, Proxy, Vlan};
    let given = |field| Some(cell(field)).filter(|text| !text.is_empty());
    let Some(interface) = given(Interface) else {
        let stray = [Address, Vlan, Gateway, Dns, Proxy].into_iter().find_map(given);
        return stray.map_or(Ok(None), |value| {
            Err(format!("`{value}` is for a WAN that has no interface"))
        });
    };
    if given(Gateway).is_some() && given(Address).is_none() {
        return Err(format!("{interface} has a gateway but no address; write one, or dhcp"));
    }
    let servers = cell(Dns).split([' ', ',', ';', '\n']).filter(|server| !server.is_empty());
    let wan = Wan {
        interface: parsed("interface", interface)?,
        vlan: given(Vlan).map(vlan).transpose()?,
        address: given(Address)
            .map(|text| parsed("address", text))
            .transpose()?
            .unwrap_or_default(),
        gateway: given(Gateway).map(|text| parsed("gateway", text)).transpose()?,
        dns: servers.map(|server| parsed("dns", server)).collect::<Result<_, _>>()?,
        proxy: given(Proxy).map(|text| parsed("proxy", text)).transpose()?,
    };
    check_wan(&wan).map(|()| Some(wan)).map_err(|mistake| mistake.to_string())
}

/// A spreadsheet may write a whole number as `111.0`.
fn vlan(text: &str) -> Result<u16, String> {
    let number =
        text.parse::<f64>().ok().filter(|it| it.fract() == 0. && (1. ..=4094.).contains(it));
    number
        .map(|number| number as u16)
        .ok_or_else(|| format!("vlan: `{text}` is no number from 1 to 4094"))
}

fn parsed<T: FromStr<Err: Display>>(column: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|problem| format!("{column}: {problem}"))
}
