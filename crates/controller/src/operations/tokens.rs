//! The API's tokens: making, listing and revoking them, and identifying a caller by its token.

use std::collections::BTreeMap;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::label::Selector;
use vsup_model::time::Period;
use vsup_rescue::login::grant::random_bytes;

use super::call::Keys;
use super::enrol::Revoked;
use super::{
    Actor, Call, Error, ErrorKind, List, Method, Operation, Operations, Reach, Right, Role,
};
use crate::enrolment::audit::{AuditEntry, ITSELF};
use crate::store::tokens::{Person, Token, TokenRow};
use crate::store::{audit, tokens};

const MAX_NAME_BYTES: usize = 64;
pub const DEFAULT_LIFETIME: &str = "90d";

/// Creates an API token. The secret token appears only in this answer, and cannot be shown again.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateToken {
    /// The token's name, which the audit log shows beside each of its actions.
    #[schemars(regex(pattern = "^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"))]
    pub name: String,
    pub role: Role,
    /// Limits the token to the branches that have all of these labels.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// How long the token lasts, such as `12h`. The default is `90d`, and the limit a year.
    pub expires: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CreatedToken {
    /// Send this as `Authorization: Bearer TOKEN`.
    pub token: String,
    #[serde(flatten)]
    pub about: Token,
}

/// Lists the tokens, those that are revoked or expired included.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListTokens {}

/// Revokes an API token, so that requests with it are refused.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeToken {
    pub name: String,
}

impl Operation for CreateToken {
    type Output = CreatedToken;
    const NAME: &str = "create_token";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "tokens");

    fn run(self, call: &mut Call) -> Result<CreatedToken, Error> {
        let Self { name, role, labels, expires } = self;
        let labels = Selector::new(labels).map_err(Error::invalid)?;
        let right = Right { role, labels: labels.clone() };
        require_plain_name("a token", &name)?;
        let Period(lifetime) =
            expires.as_deref().unwrap_or(DEFAULT_LIFETIME).parse().map_err(Error::invalid)?;
        let secret = new_secret()?;
        let who = &call.actor.who;
        let now = clock::wall();
        let expires_at = now + lifetime;
        let token = Token {
            name,
            role,
            labels,
            created_by: who.clone(),
            created_at: now,
            expires_at,
            revoked_at: None,
        };
        call.write(|tx| {
            let name = &token.name;
            let is_taken = tokens::api_tokens(tx)?
                .iter()
                .any(|row| row.token.name == *name && row.token.is_valid(now));
            ensure!(
                !is_taken,
                Error::conflict(format!(
                    "there is a token {name}; revoke it, or choose another name"
                ))
            );
            tokens::save(
                tx,
                &[TokenRow { hash: tokens::hash(&secret), person: None, token: token.clone() }],
            )?;
            let what = format!("made the token {name}, as {right}, until {}", expires_at.plain());
            audit::add(tx, vec![AuditEntry::about_fleet(who, what)])
        })?;
        call.settle(Keys::Unchanged)?;
        Ok(CreatedToken { token: secret, about: token })
    }
}

impl Operation for ListTokens {
    type Output = List<Token>;
    const NAME: &str = "list_tokens";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Get, "tokens");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let rows = call.view(|tx, _| tokens::api_tokens(tx))?;
        Ok(List { items: rows.into_iter().map(|row| row.token).collect(), next: None })
    }
}

impl Operation for RevokeToken {
    type Output = Revoked;
    const NAME: &str = "revoke_token";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "tokens/{name}/revoke");

    fn run(self, call: &mut Call) -> Result<Revoked, Error> {
        let name = self.name;
        let who = &call.actor.who;
        call.write(|tx| {
            let mut rows = tokens::api_tokens(tx)?;
            rows.retain(|row| row.token.name == name);
            let unknown =
                format!("there is no token {name}; `vsup controller token list` lists them");
            ensure!(!rows.is_empty(), ErrorKind::NotFound.because(unknown));
            rows.retain(|row| row.token.revoked_at.is_none());
            for row in &mut rows {
                row.token.revoked_at = Some(clock::wall());
            }
            tokens::save(tx, &rows)?;
            let entry = AuditEntry::about_fleet(who, format!("revoked the token {name}"));
            audit::add(tx, Vec::from_iter((!rows.is_empty()).then_some(entry)))
        })?;
        call.settle(Keys::Unchanged)?;
        Ok(Revoked { revoked: name })
    }
}

pub fn new_secret() -> anyhow::Result<String> {
    Ok(format!("vsup_{}", hex::encode(random_bytes()?)))
}

/// Looks up the API token or the session with this hash, and returns whose it is. Fails if it is
/// unknown, revoked or expired.
pub fn authenticate(operations: &Operations, hash: &str) -> Result<Actor, Error> {
    let controller = Actor::root(ITSELF.into());
    let mut call = operations.begin(&controller, Role::Viewer, Reach::WholeFleet)?;
    let found = call.view(|tx, _| tokens::with_hash(tx, hash))?;
    let refuse = |why: &str| Err(ErrorKind::Unauthenticated.because(why));
    let Some(TokenRow { hash, person, token }) = found else {
        return refuse(
            "the token is not known here; `vsup controller signin` or `token create` makes one",
        );
    };
    let what = if person.is_some() { "sign-in" } else { "token" };
    if let Some(time) = token.revoked_at {
        return refuse(&format!("the {what} was revoked at {}", time.plain()));
    }
    if !token.is_valid(clock::wall()) {
        return refuse(&format!("the {what} expired at {}", token.expires_at.plain()));
    }
    let actor = match person {
        Some(person) => actor_for(operations, person),
        None => Actor {
            who: format!("token {}", token.name),
            rights: vec![Right { role: token.role, labels: token.labels }],
            person: None,
            token_hash: None,
        },
    };
    Ok(Actor { token_hash: Some(hash), ..actor })
}

/// The actor that `person` is, with the roles that the config gives them now.
pub fn actor_for(operations: &Operations, person: Person) -> Actor {
    let operators = operations.running_config().operators.as_ref();
    let rights = operators.map(|operators| operators.rights_of(&person)).unwrap_or_default();
    Actor { who: person.user.clone(), rights, person: Some(person), token_hash: None }
}

pub fn require_plain_name(what: &str, name: &str) -> Result<(), Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._@-".contains(c);
    if name.len() <= MAX_NAME_BYTES
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(is_plain)
    {
        return Ok(());
    }
    let rule = "letters, digits and . _ @ -, and starts with a letter or a digit";
    Err(Error::invalid(format!("{what}'s name has up to {MAX_NAME_BYTES} {rule}")))
}
