//! Finds damage to a SQLite file that SQLite's own integrity check misses: the pages are
//! well-formed, but a column is missing or a value has been altered.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::audit::AuditRow;
use super::sql::{Damaged, Tx};
use super::{branches, deliveries, enrolment, ledgers, tokens};

/// Checks that the database has every expected column and constraint, and that the stored branches,
/// alarms, tokens, queues and audit entries can be parsed. Loading an enrolled branch also verifies its
/// checksum. The history is not checked.
pub fn verify(tx: &Tx) -> Result<()> {
    let sound = super::empty(0)?;
    ensure!(sound.read(columns)?.is_subset(&columns(tx)?), Damaged);
    ensure!(sound.read(checks)?.is_subset(&checks(tx)?), Damaged);
    ensure!(sound.read(references)?.is_subset(&references(tx)?), Damaged);
    for page in branches::ids(tx, "TRUE", ())?.chunks(ledgers::PAGE) {
        ledgers::load(tx, page)?;
    }
    enrolment::common(tx)?;
    tokens::all(tx)?;
    super::joins::keys(tx)?;
    super::mutes::all(tx)?;
    deliveries::all(tx)?;
    tx.pages("SELECT * FROM audit", (), |rows| rows.parse::<AuditRow>().map(drop))
}

fn columns(tx: &Tx) -> Result<HashSet<String>> {
    let select = "SELECT json_array(t.name, c.name, c.type, c.\"notnull\", c.dflt_value, c.pk)
        FROM sqlite_schema t JOIN pragma_table_info(t.name) c WHERE t.type = 'table'";
    Ok(tx.select(select, ())?.into_iter().collect())
}

fn references(tx: &Tx) -> Result<HashSet<String>> {
    let select = r#"SELECT json_array(t.name, f."from", f."table", f."to", f.on_delete)
        FROM sqlite_schema t JOIN pragma_foreign_key_list(t.name) f WHERE t.type = 'table'"#;
    Ok(tx.select(select, ())?.into_iter().collect())
}

/// The text of each `CHECK` constraint, up to its first closing bracket.
fn checks(tx: &Tx) -> Result<HashSet<String>> {
    let tables: Vec<String> =
        tx.select("SELECT sql FROM sqlite_schema WHERE type = 'table'", ())?;
    let clauses = tables.iter().flat_map(|table| table.split("CHECK").skip(1));
    Ok(clauses.filter_map(|clause| Some(clause.split_once(')')?.0.to_owned())).collect())
}
