//! The API's tokens, and people's sessions. Only a hash of each is stored.

use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_model::label::Selector;
use vsup_model::time::WallTime;

use super::fleet;
use super::sql::Tx;

/// What an actor may do. Each role may do all that the one before may.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Viewer,
    Operator,
    Admin,
}

vsup_model::text::display_as_serialized!(Role);

/// An API token, without its secret.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Token {
    pub name: String,
    pub role: Role,
    /// The labels of the branches that the role applies to. With none, it applies to all.
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    pub labels: Selector,
    pub created_by: String,
    #[schemars(with = "String")]
    pub created_at: WallTime,
    #[schemars(with = "String")]
    pub expires_at: WallTime,
    #[schemars(with = "Option<String>")]
    pub revoked_at: Option<WallTime>,
}

/// A person, as the identity provider or the proxy has described them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Person {
    pub user: String,
    pub groups: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct TokenRow {
    pub hash: String,
    /// Set if the token is a session. The person's roles then come from the config, and the token's
    /// own role and labels are not used.
    pub person: Option<Person>,
    #[serde(flatten)]
    pub token: Token,
}

impl Token {
    pub fn is_valid(&self, now: WallTime) -> bool {
        self.revoked_at.is_none() && now < self.expires_at
    }
}

pub fn hash(secret: &str) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, secret.as_bytes()))
}

pub fn all(tx: &Tx) -> Result<Vec<TokenRow>> {
    tx.select("SELECT * FROM tokens ORDER BY created_at", ())
}

pub fn with_hash(tx: &Tx, hash: &str) -> Result<Option<TokenRow>> {
    tx.first("SELECT * FROM tokens WHERE hash = $1", hash)
}

pub fn api_tokens(tx: &Tx) -> Result<Vec<TokenRow>> {
    tx.select("SELECT * FROM tokens WHERE person IS NULL ORDER BY created_at", ())
}

pub fn count_sessions(tx: &Tx, user: &str) -> Result<usize> {
    tx.one("SELECT count(*) FROM tokens WHERE person IS NOT NULL AND name = $1", user)
}

/// Deletes the sessions that expired over a day ago. Until then, their owners are told why they
/// are refused.
pub fn delete_old_sessions(tx: &Tx, now: WallTime) -> Result<()> {
    let day_ago = now.minus(Duration::from_secs(24 * 3600));
    tx.execute("DELETE FROM tokens WHERE person IS NOT NULL AND expires_at < $1", day_ago)
}

/// Inserts the tokens in `rows` that are new, and revokes each stored token that `rows` shows as
/// revoked. A token that is already revoked stays revoked.
pub fn save(tx: &Tx, rows: &[TokenRow]) -> Result<()> {
    if !rows.is_empty() {
        fleet::revision(tx)?;
    }
    tx.insert_new("tokens", rows)?;
    let revoke = "UPDATE tokens SET revoked_at = $2 WHERE hash = $1 AND revoked_at IS NULL";
    tx.execute_each(revoke, rows.iter().map(|row| (&row.hash, row.token.revoked_at)))
}
