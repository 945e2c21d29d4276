//! Takes from a damaged `store.sqlite` what neither the cache nor the daily backup has: the latest
//! history, logins and recordings. Damage is usually confined to a few pages, so each branch is read
//! on its own.

use std::path::Path;

use anyhow::Result;

use super::logins::LoginRow;
use super::recordings::PieceRow;
use super::sql::{Database, Journal};
use super::{branches, history};

/// Adds the rows that `database` lacks. Returns how many branches' rows could not all be read.
pub fn salvage(damaged: &Path, database: &Database) -> Result<usize> {
    let damaged = Database::file(damaged, Journal::OfDamagedFile)?;
    damaged.read(|_| Ok(()))?;
    database.write(|to| {
        let mut incomplete = 0;
        for branch in branches::ids(to, "TRUE", ())? {
            let past = damaged.read(|from| history::of(from, branch));
            let logins = "SELECT * FROM logins WHERE branch_id = $1";
            let logins = damaged.read(|from| from.select::<LoginRow>(logins, branch));
            let recorded = damaged.read(|from| {
                let pieces = "SELECT * FROM recordings WHERE branch_id = $1";
                from.pages(pieces, branch, |rows| {
                    to.insert_new("recordings", rows.parse::<PieceRow>()?)
                })
            });
            let copied = [
                past.and_then(|past| history::add_missing(to, branch, past)),
                logins.and_then(|logins| to.upsert("logins", "id, branch_id", logins)),
                recorded,
            ];
            incomplete += usize::from(copied.iter().any(Result::is_err));
        }
        Ok(incomplete)
    })
}
