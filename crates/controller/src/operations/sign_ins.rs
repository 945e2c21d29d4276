//! People's sessions: starting one after a sign-in, saying whose it is, and ending it. A session is
//! a token that names a person, whose roles come from the config at each request.

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;
use vsup_model::label::Selector;
use vsup_model::time::WallTime;

use super::call::Keys;
use super::{Actor, Call, Error, ErrorKind, Method, Operation, Operations, Reach, Right, Role};
use crate::enrolment::audit::AuditEntry;
use crate::store::tokens::{Token, TokenRow};
use crate::store::{audit, tokens};

/// How many sessions of one person are stored, ended ones included. Without a limit, anyone with a
/// role could push all else out of the audit log.
const MAX_SESSIONS: usize = 500;

/// Says who the caller is, and what the caller may do.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WhoAmI {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// The caller's name in the audit log.
    pub who: String,
    pub roles: Vec<Right>,
    /// When the caller's token or session ends.
    #[schemars(with = "Option<String>")]
    pub expires_at: Option<WallTime>,
}

/// Ends the caller's own session, and the logins that are open under it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignOut {}

/// Ends every session of one person, and the logins that are open under them.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignOutUser {
    pub user: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SignedOut {
    /// How many sessions have ended.
    pub signed_out: usize,
}

impl Operation for WhoAmI {
    type Output = Identity;
    const NAME: &str = "who_am_i";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "whoami");

    fn run(self, call: &mut Call) -> Result<Identity, Error> {
        let Actor { who, rights, .. } = call.actor.clone();
        Ok(Identity { who, roles: rights, expires_at: expiry(call)? })
    }
}

impl Operation for SignOut {
    type Output = SignedOut;
    const NAME: &str = "sign_out";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Post, "signout");

    fn run(self, call: &mut Call) -> Result<SignedOut, Error> {
        let actor = call.actor;
        let not_signed_in = "this is no sign-in; `vsup controller token revoke` ends an API token";
        end_sessions(
            call,
            |row| Some(&row.hash) == actor.token_hash.as_ref(),
            Error::conflict(not_signed_in),
        )
    }
}

impl Operation for SignOutUser {
    type Output = SignedOut;
    const NAME: &str = "sign_out_user";
    const ROLE: Role = Role::Admin;
    const ROUTE: (Method, &str) = (Method::Post, "users/{user}/signout");

    fn run(self, call: &mut Call) -> Result<SignedOut, Error> {
        let none = ErrorKind::NotFound.because(format!("{} is not signed in", self.user));
        end_sessions(call, |row| row.token.name.eq_ignore_ascii_case(&self.user), none)
    }
}

/// Starts a session for the person that `actor` is, under the token whose hash is `hash`. If the
/// actor has shown a session, the new one ends no later than that. Returns when it ends.
pub fn start(
    operations: &Operations,
    actor: &Actor,
    hash: &str,
    place: &str,
) -> Result<WallTime, Error> {
    let call = &mut operations.begin(actor, Role::Viewer, Reach::Scoped)?;
    let operators = call.running_config().operators.as_ref();
    let Some((person, operators)) = actor.person.as_ref().zip(operators) else {
        let why = "only a person with a role in `operators.roles` can sign in; use a token";
        return Err(ErrorKind::Forbidden.because(why));
    };
    let now = clock::wall();
    let expires_at = expiry(call)?.unwrap_or(now + operators.session.0);
    let token = Token {
        name: person.user.clone(),
        role: Role::Viewer,
        labels: Selector::default(),
        created_by: actor.who.clone(),
        created_at: now,
        expires_at,
        revoked_at: None,
    };
    let row = [TokenRow { hash: hash.to_owned(), person: Some(person.clone()), token }];
    call.write(|tx| {
        let used = Error::conflict("this sign-in has been used already; start another");
        ensure!(tokens::with_hash(tx, hash)?.is_none(), used);
        tokens::delete_old_sessions(tx, now)?;
        let too_many =
            Error::conflict(format!("you have signed in {MAX_SESSIONS} times lately; wait a day"));
        ensure!(tokens::count_sessions(tx, &person.user)? < MAX_SESSIONS, too_many);
        tokens::save(tx, &row)?;
        let what = format!("signed in {place}, until {}", expires_at.plain());
        audit::add(tx, vec![AuditEntry::about_fleet(&person.user, what)])
    })?;
    call.settle(Keys::Unchanged).map(|()| expires_at)
}

fn expiry(call: &mut Call) -> Result<Option<WallTime>, Error> {
    let Some(hash) = &call.actor.token_hash else { return Ok(None) };
    Ok(call.view(|tx, _| tokens::with_hash(tx, hash))?.map(|row| row.token.expires_at))
}

fn end_sessions(
    call: &mut Call,
    is_chosen: impl Fn(&TokenRow) -> bool,
    if_none: Error,
) -> Result<SignedOut, Error> {
    let who = &call.actor.who;
    let now = clock::wall();
    let signed_out = call.write(|tx| {
        let mut rows = tokens::all(tx)?;
        rows.retain(|row| row.person.is_some() && row.token.is_valid(now) && is_chosen(row));
        for row in &mut rows {
            row.token.revoked_at = Some(now);
        }
        tokens::save(tx, &rows)?;
        let entry =
            |row: &TokenRow| AuditEntry::about_fleet(who, format!("signed {} out", row.token.name));
        audit::add(tx, Vec::from_iter(rows.first().map(entry))).map(|()| rows.len())
    })?;
    if signed_out == 0 {
        return Err(if_none);
    }
    call.settle(Keys::Unchanged).map(|()| SignedOut { signed_out })
}
