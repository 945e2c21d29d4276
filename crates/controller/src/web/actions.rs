//! The forms on a branch's page.

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{HeaderValue, LOCATION};
use hyper::{Request, StatusCode};
use vsup_model::time::Span;

use super::page::{Frame, Problem};
use super::{access, branch_link, field};
use crate::Shared;
use crate::http::{Response, refuse};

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
        shared: &Shared,
        frame: &Frame,
        name: &str,
        request: Request<Incoming>,
    ) -> Result<Response, Problem> {
        let forbidden = |why| Problem::new(StatusCode::FORBIDDEN, why);
        let user = frame.user.as_ref().ok_or_else(|| {
            forbidden("The console is read-only, since no trusted proxy has named you. See `web_proxy` in the manual.")
        })?;
        if !access::is_same_origin(request.headers()) {
            return Err(forbidden(
                "This request came from another site, so nothing was done. Use the branch's own page.",
            ));
        }
        let invalid = |why: &dyn ToString| Problem::new(StatusCode::BAD_REQUEST, why.to_string());
        let form = Limited::new(request.into_body(), MAX_FORM_BYTES).collect().await;
        let form =
            form.map_err(|_| invalid(&"The form is too long. Shorten the note."))?.to_bytes();
        let who = format!("{user}, in the console");
        let value = |key| field(&form, key).unwrap_or_default();
        let done = match self {
            Self::Acknowledge => shared.acknowledge(&who, name, &value("note")).await.map(drop),
            Self::Summon => {
                let Span(length) = value("for").parse().map_err(|why| invalid(&why))?;
                shared.summon(&who, name, length).await.map(drop)
            }
            Self::Clear => {
                let alarm = value("alarm").parse().map_err(|why| invalid(&why))?;
                shared.clear(&who, name, Some(alarm)).await.map(drop)
            }
        };
        done.map_err(|error| {
            Problem::new(StatusCode::CONFLICT, format!("That did not work: {error:#}."))
        })?;
        let mut response = refuse(StatusCode::SEE_OTHER, "done");
        response
            .headers_mut()
            .extend(HeaderValue::try_from(branch_link(name)).map(|link| (LOCATION, link)));
        Ok(response)
    }
}
