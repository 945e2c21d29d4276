//! The console's list of rescue logins, and the page that replays one.

use askama::Template;
use hyper::StatusCode;
use hyper::header::{CONTENT_DISPOSITION, HeaderValue};

use super::page::{Frame, Problem, render};
use super::terminal::require_emulator;
use crate::http::{Response, respond};
use crate::operations::sessions::{GetRecording, ListSessions, Recording, Session};
use crate::operations::{Actor, Error, Operations};

#[derive(Template)]
#[template(path = "sessions.html")]
struct SessionsPage<'a> {
    frame: &'a Frame,
    sessions: Vec<Session>,
    /// The cursor of the page of earlier logins.
    earlier: Option<String>,
}

#[derive(Template)]
#[template(path = "replay.html")]
struct ReplayPage<'a> {
    frame: &'a Frame,
    session: Session,
}

pub fn list(
    operations: &Operations,
    actor: &Actor,
    frame: &Frame,
    cursor: Option<String>,
) -> Result<Response, Problem> {
    let page = operations.run(actor, ListSessions { cursor, ..ListSessions::default() })?.output;
    Ok(render(StatusCode::OK, &SessionsPage { frame, sessions: page.items, earlier: page.next }))
}

pub fn replay(
    operations: &Operations,
    actor: &Actor,
    frame: &Frame,
    id: &str,
) -> Result<Response, Problem> {
    let session = recording(operations, actor, id)?.session;
    require_emulator()?;
    Ok(render(StatusCode::OK, &ReplayPage { frame, session }))
}

pub fn download(operations: &Operations, actor: &Actor, id: &str) -> Result<Response, Problem> {
    let Recording { session, asciicast } = recording(operations, actor, id)?;
    let mut response = respond(StatusCode::OK, "application/x-asciicast", asciicast);
    let attachment = HeaderValue::try_from(format!("attachment; filename={}.cast", session.id));
    response.headers_mut().extend(attachment.map(|value| (CONTENT_DISPOSITION, value)));
    Ok(response)
}

fn recording(operations: &Operations, actor: &Actor, id: &str) -> Result<Recording, Error> {
    let id = id.parse().map_err(Error::invalid)?;
    Ok(operations.run(actor, GetRecording { id })?.output)
}
