//! The branches' records and the consumers' queues. Records are written under one lock, so their
//! revisions are in the order of their commits.

use anyhow::Result;
use vsup_model::alarm::AlarmEvent;
use vsup_policy::alarm_queue::ConsumerKey;

use super::connection::{BATCH, Connection, json};
use super::schema;
use crate::policy::sharing;
use crate::policy::sharing::{QueueChanges, SharedRecord};

impl Connection {
    pub async fn begin_sharing(&self) -> Result<()> {
        self.begin("records").await?;
        schema::check(self).await
    }

    /// The next [`BATCH`] after `revision`, which it moves on.
    pub async fn records_since(&self, revision: &mut i64) -> Result<Vec<(String, SharedRecord)>> {
        let select = format!(
            "SELECT revision, name, body FROM records WHERE revision > $1 ORDER BY revision LIMIT {BATCH}"
        );
        let rows = self.query(&select, &[revision]).await?;
        let read = |row: &tokio_postgres::Row| {
            *revision = row.try_get(0)?;
            Ok((String::from_utf8(row.try_get(1)?)?, json(row.try_get(2)?)?))
        };
        rows.iter().map(read).collect()
    }

    /// Up to [`BATCH`]. Returns the last one's revision.
    pub async fn put_records(&self, records: &[(String, SharedRecord)]) -> Result<i64> {
        let names: Vec<_> = records.iter().map(|(name, _)| name.as_bytes()).collect();
        let bodies: Vec<_> =
            records.iter().map(|(_, it)| serde_json::to_string(it)).collect::<Result<_, _>>()?;
        let forgotten = records.iter().filter(|(_, it)| matches!(it, SharedRecord::Forgotten(_)));
        let forgotten: Vec<_> = forgotten.map(|(name, _)| name.as_bytes()).collect();
        let put = "WITH forgotten AS (DELETE FROM history WHERE branch = ANY($3)), put AS (
                INSERT INTO records (name, body) SELECT * FROM unnest($1::bytea[], $2::text[])
                ON CONFLICT (name) DO UPDATE SET revision = excluded.revision, body = excluded.body
                RETURNING revision
            ) SELECT coalesce(max(revision), 0) FROM put";
        Ok(self.one(put, &[&names, &bodies, &forgotten]).await?.try_get(0)?)
    }

    /// The keys of its events, in order.
    pub async fn queue(&self, consumer: &ConsumerKey) -> Result<Vec<u64>> {
        let select = "SELECT array(SELECT key FROM queues WHERE consumer = $1 ORDER BY place)";
        let keys: Vec<i64> = self.one(select, &[&consumer.0]).await?.try_get(0)?;
        Ok(keys.into_iter().map(i64::cast_unsigned).collect())
    }

    pub async fn events(&self, consumer: &ConsumerKey, keys: &[u64]) -> Result<Vec<AlarmEvent>> {
        let select = "SELECT body FROM queues WHERE consumer = $1 AND key = ANY($2) ORDER BY place";
        let mut events = Vec::new();
        for batch in keys.chunks(BATCH) {
            for row in self.query(select, &[&consumer.0, &signed(batch.iter().copied())]).await? {
                events.push(json(row.try_get(0)?)?);
            }
        }
        Ok(events)
    }

    pub async fn put_queue(&self, consumer: &ConsumerKey, changes: &QueueChanges) -> Result<()> {
        for batch in changes.removed.chunks(BATCH) {
            let delete = "DELETE FROM queues WHERE consumer = $1 AND key = ANY($2)";
            self.query(delete, &[&consumer.0, &signed(batch.iter().copied())]).await?;
        }
        for batch in changes.added.chunks(BATCH) {
            let bodies: Vec<_> =
                batch.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
            let insert = "INSERT INTO queues (consumer, key, body)
                SELECT $1, * FROM unnest($2::bigint[], $3::text[]) ON CONFLICT DO NOTHING";
            self.query(insert, &[&consumer.0, &signed(batch.iter().map(sharing::key)), &bodies])
                .await?;
        }
        Ok(())
    }

    pub async fn drop_queue(&self, consumer: &ConsumerKey) -> Result<()> {
        self.query("DELETE FROM queues WHERE consumer = $1", &[&consumer.0]).await.map(drop)
    }
}

fn signed(keys: impl Iterator<Item = u64>) -> Vec<i64> {
    keys.map(u64::cast_signed).collect()
}
