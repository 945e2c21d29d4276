//! The operations that list the rescue logins, and read their recordings. The commands and the API
//! call a rescue login a *session*.

use std::time::Duration;

use anyhow::Context;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use vsup_model::login_report::{CastEvent, CastKind, LoginId};
use vsup_model::time::{WallTime, brief};

use super::lists::{bad_cursor, page_size};
use super::{Actor, Call, Error, ErrorKind, List, Method, Operation, Reach, Role};
use crate::store::logins::{Entrance, Filter, LoginRow};
use crate::store::sql::Tx;
use crate::store::{branches, logins, recordings};

/// Lists the rescue logins, the latest first.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListSessions {
    /// Only the logins to the branches of this name.
    pub branch: Option<String>,
    /// The size of a page: 100 by default, and at most 1,000.
    #[schemars(range(min = 1, max = 1000))]
    pub limit: Option<usize>,
    pub cursor: Option<String>,
}

/// One rescue login.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Session {
    pub id: String,
    pub branch: String,
    pub entrance: Entrance,
    pub who: String,
    /// The address that the login came from.
    pub from: String,
    #[schemars(with = "String")]
    pub started_at: WallTime,
    /// Null while the login is open.
    #[schemars(with = "Option<String>")]
    pub ended_at: Option<WallTime>,
    /// How long the login lasted, or was last known to have lasted.
    pub seconds: u64,
    /// The size of the recording. It is 0 if nothing was recorded, or the recording has expired.
    pub recorded_bytes: u64,
    /// Why the recording is missing or incomplete.
    pub recording_problem: Option<String>,
}

/// Returns what a login's shells have printed so far.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetRecording {
    #[schemars(with = "String", regex(pattern = "^[0-9a-f]{16}$"))]
    pub id: LoginId,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Recording {
    pub session: Session,
    /// The recording, as a file in the format asciicast v2.
    pub asciicast: String,
}

impl Session {
    /// How long the login lasted, in words.
    pub fn length(&self) -> String {
        self.ended_at.map_or("still open".into(), |_| brief(Duration::from_secs(self.seconds)))
    }
}

impl Operation for ListSessions {
    type Output = List<Session>;
    const NAME: &str = "list_sessions";
    const ROLE: Role = Role::Viewer;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "sessions");

    fn run(self, call: &mut Call) -> Result<Self::Output, Error> {
        let count = page_size(self.limit)?;
        let before = self.cursor.as_deref().map(|cursor| {
            let (id, time) = cursor.split_once('-')?;
            Some((time.parse().ok()?, id.parse().ok()?))
        });
        let before = before.map(|before| before.ok_or_else(bad_cursor)).transpose()?;
        let filter = Filter { branch: self.branch.as_deref(), before, id: None };
        let actor = call.actor;
        let mut items = call.read(|tx| {
            if let Some(name) = filter.branch {
                actor.branches_named(tx, name, Role::Viewer)?;
            }
            latest(tx, actor, &filter, count + 1)
        })?;
        let has_more = items.len() > count;
        items.truncate(count);
        let last = items.last().filter(|_| has_more);
        let next = last.map(|last| format!("{}-{}", last.id, last.started_at));
        Ok(List { items, next })
    }
}

/// A shell may have printed a key, so a recording is only for those who could log in themselves.
impl Operation for GetRecording {
    type Output = Recording;
    const NAME: &str = "get_recording";
    const ROLE: Role = Role::Operator;
    const REACH: Reach = Reach::Scoped;
    const ROUTE: (Method, &str) = (Method::Get, "sessions/{id}/recording");

    fn run(self, call: &mut Call) -> Result<Recording, Error> {
        let id = &self.id;
        let scope = call.actor.scope(Self::ROLE);
        let filter = Filter { id: Some(id), ..Filter::default() };
        let found = call.read(|tx| {
            let Some(login) = logins::latest(tx, &scope, &filter, 1)?.pop() else {
                return Ok(None);
            };
            Ok(Some((recordings::lines(tx, login.branch_id, id)?, session(tx, login)?)))
        })?;
        let unknown = format!(
            "there is no session {id} that you may replay; `vsup controller sessions` lists them"
        );
        let (lines, session) = found.ok_or_else(|| ErrorKind::NotFound.because(unknown))?;
        if lines.is_empty() {
            let usual = "it had no shell, `login.record` was off, or it has expired";
            let why = session.recording_problem.as_deref().unwrap_or(usual);
            return Err(
                ErrorKind::NotFound.because(format!("session {id} has no recording: {why}"))
            );
        }
        Ok(Recording { asciicast: asciicast(&session, &lines), session })
    }
}

pub fn latest(
    tx: &Tx,
    actor: &Actor,
    filter: &Filter,
    count: usize,
) -> anyhow::Result<Vec<Session>> {
    let logins = logins::latest(tx, &actor.scope(Role::Viewer), filter, count)?;
    logins.into_iter().map(|login| session(tx, login)).collect()
}

fn session(tx: &Tx, login: LoginRow) -> anyhow::Result<Session> {
    let branch = branches::load(tx, &[login.branch_id])?.pop().context("a login has no branch")?;
    Ok(Session {
        id: login.id.to_string(),
        branch: branch.name,
        seconds: login.lasted().as_secs(),
        recorded_bytes: recordings::length(tx, login.branch_id, &login.id)?,
        entrance: login.visitor.entrance,
        who: login.visitor.who,
        from: login.visitor.origin,
        started_at: login.started_at,
        ended_at: login.has_ended.then_some(login.open_until),
        recording_problem: login.recording_problem,
    })
}

/// Puts the header of an asciicast before a recording's events.
fn asciicast(session: &Session, lines: &str) -> String {
    let events = lines.lines().filter_map(|line| serde_json::from_str::<CastEvent>(line).ok());
    let size = events.filter(|event| event.1 == CastKind::Resize).find_map(|event| event.size());
    let (width, height) = size.unwrap_or((80, 24));
    let header = json!({
        "version": 2,
        "width": width,
        "height": height,
        "timestamp": session.started_at.unix_seconds(),
        "title": format!("{} on {}", session.who, session.branch),
    });
    format!("{header}\n{lines}")
}
