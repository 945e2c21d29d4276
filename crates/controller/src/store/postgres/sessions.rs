//! Which controllers are connected, with their tunnels and their duties.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Connection, json, lock_key};

impl Connection {
    pub async fn register(&self, controller: &str) -> Result<()> {
        let put =
            "INSERT INTO sessions (controller, name, tunnels_id, tunnels) VALUES ($1, $2, 0, '{}')
            ON CONFLICT (controller) DO UPDATE SET name = $2, tunnels_id = 0, tunnels = '{}'";
        self.query(put, &[&controller, &self.name]).await?;
        self.run("LISTEN vsup").await
    }

    /// Those that are connected now, each with an id that changes when its tunnels do.
    pub async fn controllers(&self) -> Result<Vec<(String, i64)>> {
        let select = "SELECT controller, tunnels_id FROM sessions WHERE name IN (SELECT application_name FROM pg_stat_activity)";
        self.query(select, &[])
            .await?
            .iter()
            .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
            .collect()
    }

    pub async fn tunnels<T: DeserializeOwned>(&self, controller: &str) -> Result<T> {
        json(
            self.one("SELECT tunnels FROM sessions WHERE controller = $1", &[&controller])
                .await?
                .try_get(0)?,
        )
    }

    pub async fn put_tunnels(&self, tunnels: &impl Serialize) -> Result<()> {
        let update = "UPDATE sessions SET tunnels_id = $2, tunnels = $3 WHERE name = $1";
        self.query(update, &[&self.name, &fastrand::i64(..), &serde_json::to_string(tunnels)?])
            .await
            .map(drop)
    }

    /// It is held until the connection ends, or gives it up.
    pub async fn try_lock(&self, duty: &str) -> Result<bool> {
        Ok(self.one("SELECT pg_try_advisory_lock($1)", &[&lock_key(duty)]).await?.try_get(0)?)
    }

    pub async fn unlock(&self, duty: &str) -> Result<()> {
        self.query("SELECT pg_advisory_unlock($1)", &[&lock_key(duty)]).await.map(drop)
    }

    pub async fn unlock_all(&self) -> Result<()> {
        self.run("SELECT pg_advisory_unlock_all()").await
    }
}
