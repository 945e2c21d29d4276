//! Works out who has sent a request to the console or the API.

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, HOST, HeaderMap, ORIGIN};
use hyper::http::uri::Authority;
use vsup_model::endpoint::Host;

use super::{cookies, proxy};
use crate::api::Service;
use crate::config::ControllerConfig;
use crate::http::Caller;
use crate::operations::{Actor, Error, ErrorKind, Role, tokens};
use crate::store::tokens::hash;

/// The name of whoever reads the console with no sign-in, where that is allowed.
const VISITOR: &str = "a visitor";

pub fn is_branch(config: &ControllerConfig, peer: IpAddr) -> bool {
    config.pool.contains(&peer) && peer != config.management_address
}

/// The address that the request came from, for the audit log.
pub fn origin(config: &ControllerConfig, caller: &Caller, headers: &HeaderMap) -> String {
    let forwarded = proxy::visitor_address(headers).filter(|_| is_from_proxy(config, caller));
    forwarded.unwrap_or(caller.peer.ip()).to_string()
}

/// Identifies the caller by the request's bearer token. Returns `None` if it has none, and fails if
/// the token is not valid.
pub async fn bearer(service: &Service, headers: &HeaderMap) -> Result<Option<Actor>, Error> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let bearer = header.and_then(|value| value.split_once(' '));
    match bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
        Some((_, secret)) => with_token(service, secret.trim()).await.map(Some),
        None => Ok(None),
    }
}

/// Identifies a browser: by its session, or else by what the proxy says. The API takes neither,
/// since another site can make a browser send them.
pub async fn browser(
    service: &Service,
    caller: &Caller,
    headers: &HeaderMap,
) -> Result<Option<Actor>, Error> {
    let config = service.operations.running_config();
    if let Some(secret) = cookies::read(config, headers, cookies::SESSION) {
        match with_token(service, &secret).await {
            Err(error) if error.kind == ErrorKind::Unauthenticated => {}
            outcome => return outcome.map(Some),
        }
    }
    if !has_known_host(config, headers) {
        return Ok(None);
    }
    let person = config.web_proxy.as_ref().and_then(|settings| proxy::person(settings, headers));
    if let Some(person) = person.filter(|_| is_from_proxy(config, caller)) {
        return Ok(Some(match config.operators {
            Some(_) => tokens::actor_for(&service.operations, person),
            None => Actor::with_role(format!("{}, in the console", person.user), Role::Operator),
        }));
    }
    let visitor = || Actor::with_role(VISITOR.into(), Role::Viewer);
    Ok(admits_visitor(config, caller, headers).then(visitor))
}

/// Whether the browser says that the request came from one of the console's own pages. This guards
/// against forms on other sites, with which the browser would also send the user's login cookie.
pub fn is_same_origin(config: &ControllerConfig, headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    if let Some(site) = text("sec-fetch-site") {
        return site == "same-origin";
    }
    let Some(origin) = text(ORIGIN.as_str()) else { return false };
    let is_url =
        |url: &crate::config::web::SecureUrl| url.parsed().origin().ascii_serialization() == origin;
    config.url.as_ref().is_some_and(is_url)
        || origin
            .split_once("://")
            .is_some_and(|(_, authority)| Some(authority) == text(HOST.as_str()))
}

/// What to tell someone whom the console does not know.
pub fn advice(config: &ControllerConfig, headers: &HeaderMap) -> &'static str {
    let has_sign_in = config.operators.as_ref().is_some_and(|operators| operators.oidc.is_some());
    if has_sign_in {
        "Sign in first. A program sends a token, as `Authorization: Bearer TOKEN`."
    } else if !has_known_host(config, headers) {
        "Open this page as localhost or by its address, or list the proxy's name for it under `web_proxy.hosts`."
    } else {
        "The console does not know who you are. Send a token, or come through a proxy that `web_proxy` \
         trusts, by its `from` and its `accounts`. See \"Operators\" in the manual."
    }
}

async fn with_token(service: &Service, secret: &str) -> Result<Actor, Error> {
    let hash = hash(secret);
    service.query(move |operations| tokens::authenticate(operations, &hash)).await
}

fn is_from_proxy(config: &ControllerConfig, caller: &Caller) -> bool {
    config.web_proxy.as_ref().is_some_and(|settings| proxy::is_proxy(settings, caller))
}

/// Whether someone unknown may read the console. That is so only on the controller's own host, or
/// behind a listed proxy that names no users. With `operators` or `url` it is never so, since a
/// request on loopback may then have come from anywhere, through a proxy.
fn admits_visitor(config: &ControllerConfig, caller: &Caller, headers: &HeaderMap) -> bool {
    if config.operators.is_some() || config.url.is_some() {
        return false;
    }
    let is_forwarded =
        ["forwarded", "x-forwarded-for"].iter().any(|name| headers.contains_key(*name));
    let names_no_users = config.web_proxy.as_ref().is_some_and(|proxy| proxy.user_header.is_none());
    (caller.peer.ip().is_loopback() && !is_forwarded)
        || (names_no_users && is_from_proxy(config, caller))
}

/// Whether the request's `Host` header is absent, `localhost`, an IP address, the host of `url`, or
/// listed in `web_proxy.hosts`. This guards against DNS rebinding, in which another site points its
/// own name at the console to use it through a visitor's browser.
fn has_known_host(config: &ControllerConfig, headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let is_listed = |host: Host| config.web_proxy.iter().any(|proxy| proxy.hosts.0.contains(&host));
    authority.host() == "localhost"
        || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || authority.host().parse().is_ok_and(is_listed)
        || config.url.as_ref().is_some_and(|url| url.parsed().host_str() == Some(authority.host()))
}
