//! Turns the hand-typed cells of one spreadsheet row into a request to enrol, and catches mistakes.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;

use vsup_model::config::snapshot_rules::check_wan;
use vsup_model::join::is_filler;
use vsup_model::label::Assignment;
use vsup_model::wan::{Account, Wan, WanAddress};

use super::columns::{Column, Columns, WanField, is_serial};
use crate::enrolment::Applicant;

const MAX_CELL_BYTES: usize = 255;
const TOTALS: [&str; 6] = ["total", "totals", "sum", "count", "grandtotal", "subtotal"];
/// Cell values that mean "no value". A cell is reduced to its letters and digits, in lower case,
/// before it is compared with these or with `PLACEHOLDERS`.
const NONE: [&str; 9] = ["", "na", "no", "none", "nil", "null", "nan", "notapplicable", "notused"];
const SPREADSHEET_ERRORS: [&str; 6] = ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#ERROR!"];
const PLACEHOLDERS: [&str; 18] = [
    "tbd",
    "tba",
    "tbc",
    "todo",
    "unknown",
    "pending",
    "missing",
    "ordered",
    "onorder",
    "tobedetermined",
    "tobeconfirmed",
    "notavailable",
    "notspecified",
    "tobefilledbyoem",
    "defaultstring",
    "ditto",
    "same",
    "sameasabove",
];
/// A piece of a password that is shorter than this gives little away, and would match any word.
const SHORTEST_HIDDEN: usize = 3;

pub fn applicant(
    columns: &Columns,
    delimiter: char,
    cells: &[String],
) -> Result<Applicant, String> {
    read_row(columns, delimiter, cells).map_err(|problem| without_spill(columns, cells, problem))
}

/// A password that holds the separator, and has no quotes, spills into the next cell. So an error
/// does not repeat that cell.
fn without_spill(columns: &Columns, cells: &[String], problem: String) -> String {
    let may_hold_password = |column: &Column| {
        matches!(column, Column::Wan(_, WanField::PppoePassword | WanField::Proxy))
            && !columns.cell(cells, column).is_empty()
    };
    let places = columns.places.iter().filter(|(column, _)| may_hold_password(column));
    let mut next_cells = places.filter_map(|(_, at)| Some(cells.get(at + 1)?.trim()));
    match next_cells.find(|next| next.len() >= SHORTEST_HIDDEN && problem.contains(next)) {
        Some(next) => format!(
            "{}; if the password before that cell holds the separator, quote it",
            problem.replace(next, "...")
        ),
        None => problem,
    }
}

fn read_row(columns: &Columns, delimiter: char, cells: &[String]) -> Result<Applicant, String> {
    if has_swallowed_a_row(columns, delimiter, cells) {
        return Err(
            "a quote that opens here has swallowed the next row; remove it, or close it".into()
        );
    }
    let extra = cells.get(columns.heading.len()..).unwrap_or_default();
    let has_odd_serial = !columns.cell(cells, &Column::ChassisId).contains(char::is_numeric);
    if extra.iter().any(|cell| !cell.is_empty() || has_odd_serial) {
        return Err(
            "it has more cells than the heading; quote a value that holds the separator".into()
        );
    }
    let cell = |column: &Column| columns.cell(cells, column);
    let address = Column::Wan(1, WanField::Address);
    let is_street = columns.may_be_street && !is_address(cell(&address));
    let cell = |column: &Column| if is_street && *column == address { "" } else { cell(column) };
    let name = cell(&Column::Branch);
    let chassis_id = cell(&Column::ChassisId);
    let is_count = chassis_id.parse::<u16>().is_ok();
    if TOTALS.contains(&&*letters(name)) || (is_count && TOTALS.contains(&&*first_word(name))) {
        return Err("this looks like a total, not a branch; remove the row".into());
    }
    let mut numbers = BTreeSet::new();
    let mut labels = Vec::new();
    for (column, at) in &columns.places {
        let value = cell(column);
        check(column, value).map_err(|problem| format!("{}: {problem}", columns.heading[*at]))?;
        match column {
            Column::Wan(number, _) => _ = numbers.insert(*number),
            // Do not treat the words in `NONE` as an empty label, since "NA" and "NO" can name
            // regions.
            Column::Label(name)
                if letters(value).is_empty() || value.eq_ignore_ascii_case("n/a") =>
            {
                labels.push(Assignment::new(name, "")?);
            }
            Column::Label(name) => labels.push(Assignment::new(name, value)?),
            Column::Branch | Column::ChassisId => {}
        }
    }
    let wans = numbers
        .iter()
        .filter_map(|number| wan(|field| cell(&Column::Wan(*number, field))).transpose());
    let wans: Vec<_> = wans.collect::<Result<_, _>>()?;
    let mut unread = columns.may_hold_address.iter().filter_map(|at| Some((at, cells.get(*at)?)));
    if let Some((at, value)) = unread.find(|(_, value)| !wans.is_empty() && has_ip(value)) {
        let title = &columns.heading[*at];
        return Err(format!(
            "{title}: is {value} the WAN's? Add a column `address`, with that or `dhcp`"
        ));
    }
    // If the sheet has no interface column, leave an enrolled branch's WANs as they are.
    let has_wans =
        columns.places.keys().any(|column| matches!(column, Column::Wan(_, WanField::Interface)));
    let named = Applicant::new(parsed("branch", name)?, Some(parsed("chassis_id", chassis_id)?));
    Ok(Applicant { wans: has_wans.then_some(wans), labels, ..named })
}

/// Whether an unclosed quote has pulled another row into one of these cells. A cell may rightly
/// hold a note of several lines, so this looks for a line that reads as a branch with its serial.
fn has_swallowed_a_row(columns: &Columns, delimiter: char, cells: &[String]) -> bool {
    let is_row = |parts: &[&str]| {
        let name = columns.cell(parts, &Column::Branch);
        let serial = columns.cell(parts, &Column::ChassisId);
        let signs = [
            parts.len() >= columns.heading.len(),
            serial.contains(char::is_numeric),
            !serial.contains(' '),
        ];
        !name.is_empty() && signs.into_iter().filter(|holds| *holds).count() >= 2
    };
    let last_used = [Column::Branch, Column::ChassisId]
        .iter()
        .filter_map(|column| columns.places.get(column))
        .max();
    cells.iter().enumerate().filter(|(_, cell)| cell.contains('\n')).any(|(at, cell)| {
        let mut lines = cell.lines().map(|line| line.split(delimiter));
        let own: Vec<_> = cells[..at]
            .iter()
            .map(String::as_str)
            .chain(lines.next().into_iter().flatten())
            .collect();
        (Some(&at) <= last_used && is_row(&own))
            || lines.any(|line| is_row(&line.collect::<Vec<_>>()))
    })
}

pub fn check_chassis_id(value: &str) -> Result<(), String> {
    check(&Column::ChassisId, value)
}

pub fn require_no_filler(value: &str) -> Result<(), String> {
    if !is_filler(value) {
        return Ok(());
    }
    Err(format!(
        "`{value}` is what unprogrammed firmware reports, on many boxes; give the serial on the box's \
         label, or let the box join and approve it"
    ))
}

fn is_no_serial(value: &str) -> bool {
    let letters = letters(value);
    let has_digit = value.contains(char::is_numeric);
    letters.chars().all(|c| c == 'x' || c == '0')
        || is_filler(value)
        || NONE.contains(&&*letters)
        || [letters.trim_end_matches(char::is_numeric), &first_word(value)]
            .iter()
            .any(|word| PLACEHOLDERS.contains(word))
        || value.contains('?')
        || (!has_digit && (value.contains(' ') || letters.contains("xxx") || is_serial(&letters)))
}

fn is_mangled_number(value: &str) -> bool {
    let value = value.to_lowercase().replace(',', ".");
    value.parse::<f64>().is_ok()
        && (value.contains("e+") || (value.ends_with(".0") && value.len() > 8))
}

/// Checks a cell that holds a password. Any text can be one, and no error may repeat it.
fn check_password(value: &str) -> Result<(), String> {
    if SPREADSHEET_ERRORS.contains(&value)
        || ["tbd", "tba", "tbc"].contains(&&*value.to_lowercase())
    {
        return Err("this is a formula's error, or a placeholder; fill in the value".into());
    }
    if value.to_lowercase().contains("e+") && is_mangled_number(value) {
        return Err("the spreadsheet has rounded it; format the column as text".into());
    }
    Ok(())
}

fn check(column: &Column, value: &str) -> Result<(), String> {
    match column {
        Column::Wan(_, WanField::PppoePassword) => return check_password(value),
        Column::Wan(_, WanField::Proxy)
            if value.contains([':', '@']) && !value.starts_with("Err:") =>
        {
            return Ok(());
        }
        _ => {}
    }
    let letters = letters(value);
    let names_a_box = matches!(column, Column::Branch | Column::ChassisId);
    let is_error = (value.starts_with('#')
        && (!value.contains(char::is_numeric) || value.ends_with('!')))
        || value.starts_with("Err:")
        || (value.starts_with('=') && value.contains('('));

    let is_placeholder = match column {
        _ if value.is_empty() => false,
        _ if ["\"", "''", "\u{3003}", "\u{201d}", "\u{201c}"].contains(&value) => true,
        Column::ChassisId => is_no_serial(value),
        Column::Branch => {
            letters.is_empty()
                || value.eq_ignore_ascii_case("n/a")
                || PLACEHOLDERS.contains(&&*letters)
        }
        Column::Wan(..) => value.contains('?') || PLACEHOLDERS.contains(&&*letters),
        Column::Label(_) => false,
    };
    Err(if value.len() > MAX_CELL_BYTES {
        format!("the value is longer than {MAX_CELL_BYTES} bytes; shorten it")
    } else if names_a_box && value.contains(char::is_control) {
        "it holds a line break or a control character; is a quote not closed?".into()
    } else if is_error {
        format!("`{value}` is a formula, or its error; fill in the value")
    } else if is_placeholder {
        format!("`{value}` is a placeholder; fill in the value, or remove the row")
    } else if names_a_box && is_mangled_number(value) {
        format!("the spreadsheet has rounded it to {value}; format the column as text")
    } else {
        return Ok(());
    })
}

fn wan<'a>(cell: impl Fn(WanField) -> &'a str) -> Result<Option<Wan>, String> {
    use WanField::*;
    let given = |field| {
        let others: &[&str] = match field {
            Vlan => &["0", "untagged", "nottagged", "novlan", "native"],
            Netmask | Gateway | Dns | SecondDns => &["dhcp", "auto", "automatic"],
            Metered => &["false", "unmetered", "unlimited"],
            Interface | Address | Proxy | PppoeUser | PppoePassword => &[],
        };
        let letters = letters(cell(field));
        let is_blank = NONE.contains(&&*letters) || others.contains(&&*letters);
        if is_blank { None } else { Some(cell(field)) }
    };
    let Some(interface) = given(Interface) else {
        let stray =
            [Address, Netmask, Vlan, Gateway, Dns, PppoeUser, Metered].into_iter().find_map(given);
        let stray =
            stray.or(given(Proxy).map(|_| "proxy")).or(given(PppoePassword).map(|_| "password"));
        return stray.map_or(Ok(None), |value| {
            Err(format!("`{value}` is for a WAN that has no interface"))
        });
    };
    let account = match (given(PppoeUser), given(PppoePassword)) {
        // Beside a user, `none` is a password like any other.
        (Some(user), _) => Some(
            Account::new(user, cell(PppoePassword))
                .map_err(|problem| format!("PPPoE: {problem}"))?,
        ),
        (None, Some(_)) => return Err(format!("{interface} has a PPPoE password, but no user")),
        (None, None) => None,
    };
    let own_address = given(Address).filter(|text| account.is_none() || letters(text) != "pppoe");
    if given(Gateway).or(given(Netmask)).is_some() && given(Address).is_none() && account.is_none()
    {
        return Err(format!(
            "{interface} has a gateway or a netmask, but no address; write one, or dhcp"
        ));
    }
    let servers = [Dns, SecondDns]
        .into_iter()
        .filter_map(given)
        .flat_map(|list| list.split([' ', ',', ';', '\n']))
        .filter(|server| !server.is_empty());
    let wan = Wan {
        interface: parsed("interface", interface)?,
        vlan: given(Vlan).map(vlan).transpose()?,
        address: WanAddress::either(
            own_address.map(|text| address(text, given(Netmask))).transpose()?,
            account,
        )?,
        gateway: given(Gateway).map(|text| parsed("gateway", text)).transpose()?,
        dns: servers.map(|server| parsed("dns", server)).collect::<Result<_, _>>()?,
        proxy: given(Proxy).map(|text| parsed("proxy", text)).transpose()?,
        metered: given(Metered).map(|text| parsed("metered", text)).transpose()?,
        commands: None,
    };
    check_wan(&wan).map(|()| Some(wan)).map_err(|mistake| mistake.to_string())
}

/// Parses a WAN's address. The netmask may follow a slash in `text`, or come from its own column as
/// `netmask`. It may be a prefix length or in dotted form.
fn address(text: &str, netmask: Option<&str>) -> Result<WanAddress, String> {
    let length = |mask: &str| {
        let dotted = mask.parse().ok().and_then(|mask| ipnet::ip_mask_to_prefix(mask).ok());
        let length = dotted.or_else(|| mask.trim_start_matches('/').parse().ok());
        length.ok_or_else(|| {
            format!("netmask: `{mask}` is none; write one like 255.255.255.0, or 24")
        })
    };
    let (host, own) =
        text.split_once('/').map_or((text, None), |(host, mask)| (host.trim(), Some(mask.trim())));
    match (host.parse::<IpAddr>(), own.map(length).transpose()?, netmask.map(length).transpose()?) {
        (Ok(_), Some(own), Some(other)) if own != other => {
            Err(format!("{text} does not fit the netmask"))
        }
        (Ok(host), Some(length), _) | (Ok(host), _, Some(length)) => {
            parsed("address", &format!("{host}/{length}"))
        }
        _ => parsed("address", text),
    }
}

fn has_ip(text: &str) -> bool {
    text.split('/').next().is_some_and(|host| host.parse::<IpAddr>().is_ok())
}

fn is_address(text: &str) -> bool {
    text.parse::<WanAddress>().is_ok() || text.parse::<IpAddr>().is_ok()
}

/// Parses a VLAN id. Accepts `111.0` and `111,00`, as a spreadsheet may write whole numbers so.
fn vlan(text: &str) -> Result<u16, String> {
    let whole = text.split_once(['.', ',']).filter(|(_, rest)| matches!(*rest, "0" | "00"));
    let number = whole.map_or(text, |(whole, _)| whole).parse().ok();
    number
        .filter(|id| (1..=4094).contains(id))
        .ok_or_else(|| format!("vlan: `{text}` is no number from 1 to 4094"))
}

fn first_word(text: &str) -> String {
    letters(text.split_whitespace().next().unwrap_or_default())
}

fn letters(text: &str) -> String {
    text.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect()
}

fn parsed<T: FromStr<Err: Display>>(column: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|problem| format!("{column}: {problem}"))
}
