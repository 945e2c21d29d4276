//! Finds damage to a SQLite file that SQLite's own integrity check misses: the pages are
//! well-formed, but a column is missing or a value has been altered.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::audit::AuditRow;
use super::sql::{Damaged, Tx};
use super::{branches, deliveries, enrolment, ledgers, tokens};

/// Checks that the database has every expected column, and that the stored branches, alarms,
/// tokens, queues and audit entries can be parsed. Loading an enrolled branch also verifies its
/// checksum. The history is not checked.
pub fn verify(tx: &Tx) -> Result<()> {
    ensure!(super::empty(0)?.read(columns)?.is_subset(&columns(tx)?), Damaged);
    for page in branches::ids(tx, "TRUE", ())?.chunks(ledgers::PAGE) {
        ledgers::load(tx, page)?;
    }
    enrolment::common(tx)?;
    tokens::all(tx)?;
    deliveries::all(tx)?;
    tx.pages("SELECT * FROM audit", (), |rows| rows.parse::<AuditRow>().map(drop))
}

fn columns(tx: &Tx) -> Result<HashSet<String>> {
    let select = "SELECT json_array(t.name, c.name, c.type, c.\"notnull\", c.dflt_value, c.pk)
        FROM sqlite_schema t JOIN pragma_table_info(t.name) c WHERE t.type = 'table'";
    Ok(tx.select(select, ())?.into_iter().collect())
}
