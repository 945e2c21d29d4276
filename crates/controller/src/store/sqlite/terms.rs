//! What this controller has given its branches. The row is its own, and goes to no database or export.

use anyhow::Result;

use super::Sqlite;
use super::rows::META;
use crate::policy::terms::TermsRecord;

const TERMS: &str = "terms";

impl Sqlite {
    pub fn terms(&self) -> Result<Option<TermsRecord>> {
        self.read(|db| META.get(db, TERMS))
    }

    pub fn put_terms(&self, record: &TermsRecord) -> Result<()> {
        if self.terms()?.as_ref() == Some(record) {
            return Ok(());
        }
        let _lock = self.lock_to_write()?;
        self.copies.write(|db| META.put(db, TERMS, 0, record))
    }
}
