//! The history and the audit log.

use anyhow::Result;
use serde::Serialize;
use vsup_model::text::fingerprint;
use vsup_model::time::WallTime;

use super::connection::{BATCH, Connection, json};
use crate::enrolment::audit::Audit;
use crate::policy::alarm_table::Past;
use crate::store::{AUDIT_LENGTH, HISTORY_LENGTH, Lines};

impl Connection {
    /// Safe to repeat.
    pub async fn put_lines(&self, Lines { history, audit }: &Lines) -> Result<()> {
        for batch in history.chunks(BATCH) {
            self.insert("history", batch.iter().map(|(name, it)| (name.clone(), it.time, it)))
                .await?;
            let trim = "DELETE FROM history WHERE place IN (
                SELECT place FROM (SELECT DISTINCT unnest($1::bytea[]) AS name) AS names, LATERAL (
                    SELECT place FROM history WHERE branch = name ORDER BY time DESC, place DESC OFFSET $2
                ) AS oldest)";
            let names: Vec<_> = batch.iter().map(|(name, _)| name.as_bytes()).collect();
            self.query(trim, &[&names, &HISTORY_LENGTH.cast_signed()]).await?;
        }
        for batch in audit.chunks(BATCH) {
            self.insert("audit", batch.iter().map(|it| (it.branch.to_lowercase(), it.time, it)))
                .await?;
            let trim = "DELETE FROM audit WHERE place <= (SELECT max(place) FROM audit) - $1";
            self.query(trim, &[&AUDIT_LENGTH.cast_signed()]).await?;
        }
        Ok(())
    }

    pub(super) async fn rename_lines(&self, old: &str, new: &str) -> Result<()> {
        let rename = async |table, old: &str, new: &str| {
            let update = format!("UPDATE {table} SET branch = $2 WHERE branch = $1");
            self.query(&update, &[&old.as_bytes(), &new.as_bytes()]).await.map(drop)
        };
        rename("history", old, new).await?;
        rename("audit", &old.to_lowercase(), &new.to_lowercase()).await
    }

    /// By their time, since a controller that was cut off sends its lines late.
    pub(super) async fn history(&self, branch: &str) -> Result<Vec<Past>> {
        let select = "SELECT body FROM history WHERE branch = $1 ORDER BY time, place";
        self.query(select, &[&branch.as_bytes()])
            .await?
            .iter()
            .map(|row| json(row.try_get(0)?))
            .collect()
    }

    pub(super) async fn audit(&self, branch: Option<&str>, count: u64) -> Result<Vec<Audit>> {
        let select = "SELECT body FROM audit WHERE $1::bytea IS NULL OR branch = $1 ORDER BY place DESC LIMIT $2";
        let name = branch.map(|it| it.to_lowercase().into_bytes());
        let rows = self.query(select, &[&name, &count.min(AUDIT_LENGTH).cast_signed()]).await?;
        rows.iter().rev().map(|row| json(row.try_get(0)?)).collect()
    }

    async fn insert(
        &self,
        table: &str,
        lines: impl Iterator<Item = (String, WallTime, impl Serialize)>,
    ) -> Result<()> {
        let (mut keys, mut names, mut times, mut bodies): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            Default::default();
        for (name, time, line) in lines {
            let body = serde_json::to_string(&line)?;
            keys.push(fingerprint([&*name, &body].concat()).cast_signed());
            names.push(name.into_bytes());
            times.push(time.0);
            bodies.push(body);
        }
        let insert = format!(
            "INSERT INTO {table} (key, branch, time, body)
             SELECT * FROM unnest($1::bigint[], $2::bytea[], $3::bigint[], $4::text[]) ON CONFLICT DO NOTHING"
        );
        self.query(&insert, &[&keys, &names, &times, &bodies]).await.map(drop)
    }
}
