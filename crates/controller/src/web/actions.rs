//! Handles the forms on a branch's page in the console: acknowledge, summon and clear.

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{HeaderValue, LOCATION};
use hyper::{Request, StatusCode};

use super::page::Problem;
use super::{access, branch_link, field};
use crate::api::Service;
use crate::http::{Response, refuse};
use crate::operations::orders::{Acknowledge, Clear, Summon};
use crate::operations::{Actor, ErrorKind, Operations, Role};

const MAX_FORM_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
pub enum Action {
    Acknowledge,
    Summon,
    Clear,
}

impl Action {
    pub fn at(path: &str) -> Option<Self> {
        match path {
            "/ack" => Some(Self::Acknowledge),
            "/summon" => Some(Self::Summon),
            "/clear" => Some(Self::Clear),
            _ => None,
        }
    }

    pub async fn take(
        self,
        service: &Service,
        actor: Actor,
        name: String,
        request: Request<Incoming>,
    ) -> Result<Response, Problem> {
        let forbidden = |why| Problem::new(StatusCode::FORBIDDEN, why);
        if actor.role < Role::Operator {
            return Err(forbidden(
                "The console is read-only, since no trusted proxy has named you. See `web_proxy` in the manual.",
            ));
        }
        if !access::is_same_origin(request.headers()) {
            return Err(forbidden(
                "This request came from another site, so nothing was done. Use the branch's own page.",
            ));
        }
        let invalid = |why: &dyn ToString| Problem::new(StatusCode::BAD_REQUEST, why.to_string());
        let form = Limited::new(request.into_body(), MAX_FORM_BYTES).collect().await;
        let form =
            form.map_err(|_| invalid(&"The form is too long. Shorten the note."))?.to_bytes();
        let link = HeaderValue::try_from(branch_link(&name));
        let operate = move |operations: &Operations| {
            let value = |key| field(&form, key).unwrap_or_default();
            match self {
                Self::Acknowledge => {
                    operations.run(&actor, Acknowledge { name, note: value("note") }).map(drop)
                }
                Self::Summon => {
                    operations.run(&actor, Summon { name, length: Some(value("for")) }).map(drop)
                }
                Self::Clear => {
                    let alarm =
                        value("alarm").parse().map_err(|why| ErrorKind::Invalid.because(why))?;
                    operations.run(&actor, Clear { name, alarm: Some(alarm) }).map(drop)
                }
            }
        };
        service.run(operate).await.map_err(|error| match error.kind {
            ErrorKind::Invalid => invalid(&error),
            _ => Problem::new(StatusCode::CONFLICT, format!("That did not work: {error}.")),
        })?;
        let mut response = refuse(StatusCode::SEE_OTHER, "done");
        response.headers_mut().extend(link.map(|link| (LOCATION, link)));
        Ok(response)
    }
}
