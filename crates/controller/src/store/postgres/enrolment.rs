//! The enrolment's rows. Changes are made under one lock, so their revisions are in the order of
//! their commits.

use anyhow::Result;

use super::connection::{BATCH, Connection, json};
use super::schema;
use crate::store::Edit;
use crate::store::sqlite::replica::{Position, Update};

impl Connection {
    pub(super) async fn begin_change(&self) -> Result<()> {
        self.begin("enrolment").await?;
        schema::check(self).await
    }

    pub async fn head(&self) -> Result<Position> {
        let select = "SELECT fleet.id, revision, revisions.id FROM fleet, revisions ORDER BY revision DESC LIMIT 1";
        let row = self.one(select, &[]).await?;
        Ok(Position { fleet: row.try_get(0)?, revision: row.try_get(1)?, id: row.try_get(2)? })
    }

    pub(super) async fn has_had(&self, position: Position) -> Result<bool> {
        let select = "SELECT FROM fleet, revisions WHERE fleet.id = $1 AND revision = $2 AND revisions.id = $3";
        Ok(!self
            .query(select, &[&position.fleet, &position.revision, &position.id])
            .await?
            .is_empty())
    }

    /// In a transaction that sees no change begin.
    pub(super) async fn update_since(&self, from: Option<Position>) -> Result<Update> {
        let revision = from.map_or(0, |it| it.revision);
        let fleet = self.one("SELECT highest, common FROM fleet", &[]).await?;
        let branch = |row: &tokio_postgres::Row| {
            let body: Option<&str> = row.try_get(1)?;
            Ok((String::from_utf8(row.try_get(0)?)?, body.map(json).transpose()?))
        };
        let revoked = |row: &tokio_postgres::Row| Ok(row.try_get::<_, i64>(0)?.cast_unsigned());
        Ok(Update {
            position: self.head().await?,
            is_whole: from.is_none(),
            branches: self
                .all("SELECT name, body FROM branches WHERE revision > $1", &[&revision], branch)
                .await?,
            revoked: self
                .all("SELECT fingerprint FROM revoked WHERE revision > $1", &[&revision], revoked)
                .await?,
            highest: json(fleet.try_get(0)?)?,
            common: json(fleet.try_get(1)?)?,
        })
    }

    pub(super) async fn put_enrolment(&self, edit: &Edit) -> Result<()> {
        let revision = self.head().await?.revision + 1;
        self.query(
            "INSERT INTO revisions (revision, id) VALUES ($1, $2)",
            &[&revision, &fastrand::i64(..)],
        )
        .await?;
        let (highest, common) = (
            serde_json::to_string(&edit.after.highest)?,
            serde_json::to_string(&edit.after.common)?,
        );
        self.query("UPDATE fleet SET highest = $1, common = $2", &[&highest, &common]).await?;
        for batch in edit.branches().collect::<Vec<_>>().chunks(BATCH) {
            let names: Vec<_> = batch.iter().map(|(name, _)| name.as_bytes()).collect();
            let addresses: Vec<_> =
                batch.iter().map(|(_, it)| it.map(|it| it.management_ip.to_string())).collect();
            let bodies = batch.iter().map(|(_, it)| it.map(serde_json::to_string).transpose());
            let insert = "INSERT INTO branches (revision, name, address, body)
                SELECT $1, * FROM unnest($2::bytea[], $3::text[], $4::text[])
                ON CONFLICT (name) DO UPDATE SET revision = $1, address = excluded.address, body = excluded.body";
            self.query(
                insert,
                &[&revision, &names, &addresses, &bodies.collect::<Result<Vec<_>, _>>()?],
            )
            .await?;
        }
        for batch in edit.revoked().map(|it| it.cast_signed()).collect::<Vec<_>>().chunks(BATCH) {
            let insert = "INSERT INTO revoked (revision, fingerprint) SELECT $1, unnest($2::bigint[]) ON CONFLICT DO NOTHING";
            self.query(insert, &[&revision, &batch]).await?;
        }
        for (old, new) in edit.after.renamed_since(&edit.before) {
            self.rename_lines(&old.name, &new.name).await?;
        }
        Ok(())
    }
}
