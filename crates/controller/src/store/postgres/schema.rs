//! The tables, in the schema `vsup`.
//!
//! A migration adds tables, or columns with defaults, and changes no JSON that is there. Statements
//! name their columns, so an older controller works on beside it. One that cannot keep to that must
//! raise `oldest_reader`, which older controllers check before each write.

use anyhow::{Result, ensure};

use super::connection::Connection;

const MIGRATIONS: [&str; 1] = [include_str!("schema.1.sql")];

pub async fn migrate(db: &Connection) -> Result<()> {
    if version(db).await? >= MIGRATIONS.len() {
        return check(db).await;
    }
    let encoding: String = db.one("SHOW server_encoding", &[]).await?.try_get(0)?;
    ensure!(
        ["UTF8", "SQL_ASCII"].contains(&&*encoding),
        "the database is in {encoding}; create it in UTF8"
    );
    db.begin("schema").await?;
    if db.query("SELECT FROM pg_namespace WHERE nspname = 'vsup'", &[]).await?.is_empty() {
        db.run("CREATE SCHEMA vsup").await?;
    }
    for (migration, reached) in MIGRATIONS.iter().zip(1..).skip(version(db).await?) {
        db.run(&format!("{migration}; UPDATE format SET version = {reached}")).await?;
    }
    db.commit().await
}

pub async fn check(db: &Connection) -> Result<()> {
    let oldest: i32 = db.one("SELECT oldest_reader FROM format", &[]).await?.try_get(0)?;
    ensure!(
        usize::try_from(oldest)? <= MIGRATIONS.len(),
        "a later vsup has taken the database to format {oldest}; upgrade this controller"
    );
    Ok(())
}

async fn version(db: &Connection) -> Result<usize> {
    // Unlike a lookup by name, this sees a table that was made while the transaction waited.
    let exists = "SELECT FROM pg_tables WHERE schemaname = 'vsup' AND tablename = 'format'";
    if db.query(exists, &[]).await?.is_empty() {
        return Ok(0);
    }
    Ok(db.one("SELECT version FROM format", &[]).await?.try_get::<_, i32>(0)?.try_into()?)
}
