//! The pages by which a person signs in and out, and confirms the sign-in of a command line.

use std::time::Duration;

use askama::Template;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hyper::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};
use vsup_host::sys::clock;

use super::oidc::{Attempt, Provider};
use super::page::{Frame, Problem, message, redirect, render};
use super::{Visitor, cookies};
use crate::api::Service;
use crate::config::ControllerConfig;
use crate::config::web::{Oidc, SecureUrl};
use crate::http::Response;
use crate::operations::sign_ins::{self, SignOut};
use crate::operations::{ErrorKind, Reach, Role, tokens};
use crate::store::tokens::hash;

/// How long a person has at the identity provider.
const ATTEMPT_LIFETIME: Duration = Duration::from_secs(600);
const MAX_NEXT_BYTES: usize = 1500;

#[derive(Serialize, Deserialize)]
struct Remembered {
    attempt: Attempt,
    /// The page that the person wanted, relative to `url`.
    next: String,
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct ConfirmPage<'a> {
    frame: &'a Frame,
    request: &'a str,
    is_mistyped: bool,
}

/// The sign-in page that leads on to the page `next`, if people can sign in here.
pub fn link(config: &ControllerConfig, next: &str) -> Option<String> {
    let (_, url) = settings(config).ok()?;
    let query =
        url::form_urlencoded::Serializer::new(String::new()).append_pair("next", next).finish();
    Some(url.join(&format!("signin?{query}")))
}

/// The code that `vsup controller signin` prints, for its owner to type into the browser. It is not
/// in the link, so that nobody signs a stranger's command line in by one click.
pub fn confirmation_code(request: &str) -> String {
    let digits = hash(&format!("code {request}")).to_uppercase();
    format!("{}-{}", &digits[..4], &digits[4..8])
}

pub async fn begin(config: &ControllerConfig, mut next: String) -> Result<Response, Problem> {
    let (oidc, url) = settings(config)?;
    let (page, attempt) = Provider::discover(oidc, url).await.map_err(provider_failed)?.begin();
    if next.len() > MAX_NEXT_BYTES {
        next.clear();
    }
    let name = attempt_cookie(&attempt.state);
    let remembered = serde_json::to_vec(&Remembered { attempt, next }).unwrap_or_default();
    let mut response = redirect(&page);
    cookies::set(
        config,
        &mut response,
        &name,
        &BASE64_URL_SAFE_NO_PAD.encode(remembered),
        ATTEMPT_LIFETIME,
    );
    Ok(response)
}

/// Takes the browser back from the provider, and starts its session.
pub async fn finish(
    service: &Service,
    origin: &str,
    headers: &HeaderMap,
    parameter: impl Fn(&str) -> Option<String>,
) -> Result<Response, Problem> {
    let config = service.operations.running_config();
    let (oidc, url) = settings(config)?;
    let refused = |why: String| {
        Problem::new(StatusCode::UNAUTHORIZED, format!("You are not signed in: {why}."))
    };
    let state = parameter("state").unwrap_or_default();
    let remembered = cookies::read(config, headers, &attempt_cookie(&state))
        .and_then(|text| serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok())
        .filter(|remembered: &Remembered| remembered.attempt.state == state);
    let unknown =
        || refused("this browser has begun no such sign-in in the last 10 minutes".into());
    let Remembered { attempt, next } = remembered.ok_or_else(unknown)?;
    let Some(code) = parameter("code") else {
        let why = parameter("error_description").or(parameter("error")).unwrap_or_default();
        return Err(refused(format!("the identity provider said “{why:.200}”")));
    };
    let provider = Provider::discover(oidc, url).await.map_err(provider_failed)?;
    let person = provider.finish(attempt, code).await.map_err(|error| {
        tracing::warn!("a sign-in from {origin} failed: {error:#}");
        refused(format!("{error:#}"))
    })?;
    let groups = if person.groups.is_empty() { "none".into() } else { person.groups.join(", ") };
    let actor = tokens::actor_for(&service.operations, person);
    if let Err(error) = actor.require(Role::Viewer, Reach::Scoped) {
        tracing::info!("a sign-in from {origin} was refused: {error}");
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            format!("{error}. Your groups are: {groups}."),
        ));
    }
    let secret = tokens::new_secret().map_err(crate::operations::Error::from)?;
    let place = format!("from {origin}");
    let secret_hash = hash(&secret);
    let started =
        service.run(move |operations| sign_ins::start(operations, &actor, &secret_hash, &place));
    let expires_at = started.await?;
    let mut response = redirect(&url.join(&next));
    cookies::set(config, &mut response, &attempt_cookie(&state), "", Duration::ZERO);
    cookies::set(config, &mut response, cookies::SESSION, &secret, expires_at.since(clock::wall()));
    Ok(response)
}

pub async fn sign_out(service: &Service, visitor: Visitor) -> Result<Response, Problem> {
    let config = service.operations.running_config();
    service.run(move |operations| operations.run(&visitor.actor, SignOut {})).await?;
    let text = "Your terminals in this browser have ended. You may still be signed in at your identity provider.";
    let mut response = message(&Frame::for_stranger(config), "You are signed out", text);
    cookies::set(config, &mut response, cookies::SESSION, "", Duration::ZERO);
    Ok(response)
}

/// Asks for the code of a command line's sign-in. `request` is the hash of the token that the
/// command line has made for itself.
pub fn ask_to_confirm(frame: &Frame, request: &str) -> Result<Response, Problem> {
    require_hash(request)?;
    Ok(render(StatusCode::OK, &ConfirmPage { frame, request, is_mistyped: false }))
}

pub async fn confirm(
    service: &Service,
    Visitor { actor, origin, frame }: Visitor,
    request: String,
    code: &str,
) -> Result<Response, Problem> {
    require_hash(&request)?;
    let digits = |code: &str| {
        code.to_uppercase().replace('O', "0").replace(|c: char| !c.is_alphanumeric(), "")
    };
    if digits(code) != digits(&confirmation_code(&request)) {
        let page = ConfirmPage { frame: &frame, request: &request, is_mistyped: true };
        return Ok(render(StatusCode::BAD_REQUEST, &page));
    }
    let place = format!("a command line, confirmed from {origin}");
    service.run(move |operations| sign_ins::start(operations, &actor, &request, &place)).await?;
    Ok(message(&frame, "Your command line is signed in", "You can close this page."))
}

fn require_hash(request: &str) -> Result<(), Problem> {
    if hex::decode(request).is_ok_and(|bytes| bytes.len() == 32) {
        return Ok(());
    }
    let text = "This link is cut short. Copy the whole link that `vsup controller signin` printed.";
    Err(Problem::new(StatusCode::BAD_REQUEST, text))
}

fn settings(config: &ControllerConfig) -> Result<(&Oidc, &SecureUrl), Problem> {
    let oidc = config.operators.as_ref().and_then(|operators| operators.oidc.as_ref());
    let none = || ErrorKind::NotFound.because("this controller has no `operators.oidc`").into();
    oidc.zip(config.url.as_ref()).ok_or_else(none)
}

/// Each attempt has a cookie of its own, so that two tabs can sign in at once.
fn attempt_cookie(state: &str) -> String {
    format!("vsup-signin-{:.16}", hash(state))
}

fn provider_failed(error: anyhow::Error) -> Problem {
    tracing::warn!("nobody can sign in: {error:#}");
    let text = format!(
        "The identity provider cannot be used: {error:#}. Tokens, listed keys and earlier sign-ins still work."
    );
    Problem::new(StatusCode::BAD_GATEWAY, text)
}
