//! Who may read the console, and who may act through it.

use std::net::IpAddr;

use hyper::header::{HOST, HeaderMap, ORIGIN};
use hyper::http::uri::Authority;
use vsup_model::endpoint::Host;

use crate::config::ControllerConfig;

const MAX_USER_BYTES: usize = 255;

pub fn is_branch(config: &ControllerConfig, peer: IpAddr) -> bool {
    config.pool.contains(&peer) && peer != config.management_address
}

/// Returns the reason to refuse a console request that has no token, or `None` if the request may
/// read the console.
pub fn refusal(config: &ControllerConfig, headers: &HeaderMap) -> Option<&'static str> {
    let is_private = config.web.is_some_and(|address| address.ip().is_loopback());
    (is_private && !has_known_host(config, headers)).then_some(
        "open this page as localhost or by its address, or list the proxy's name for it under `web_proxy.hosts`",
    )
}

/// Returns the user name that a trusted proxy has put in the request's user header. Returns `None`
/// if the header appears twice, since the proxy has then also forwarded one that the visitor sent.
pub fn user(config: &ControllerConfig, peer: IpAddr, headers: &HeaderMap) -> Option<String> {
    let proxy = config.web_proxy.as_ref()?;
    let is_proxy = match &proxy.from.0[..] {
        [] => peer.is_loopback(),
        listed => listed.iter().any(|subnet| subnet.0.contains(&peer)),
    };
    let values: Vec<_> = headers.get_all(&**proxy.user_header.as_ref()?).iter().collect();
    let [name] = values[..] else { return None };
    let name = str::from_utf8(name.as_bytes()).ok()?.trim();
    let is_named = (1..=MAX_USER_BYTES).contains(&name.len());
    (is_proxy && is_named && has_known_host(config, headers)).then(|| name.to_owned())
}

/// Whether the browser says that the request came from one of the console's own pages. This guards
/// against forms on other sites, with which the browser would also send the user's login cookie.
pub fn is_same_origin(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    match (
        text("sec-fetch-site"),
        text(ORIGIN.as_str()).and_then(|origin| origin.split_once("://")),
    ) {
        (Some(site), _) => site == "same-origin",
        (None, Some((_, authority))) => Some(authority) == text(HOST.as_str()),
        (None, None) => false,
    }
}

/// Whether the request's `Host` header is absent, `localhost`, an IP address, or listed in
/// `web_proxy.hosts`. This guards against DNS rebinding, in which another site points its own name
/// at the console to use it through a visitor's browser.
fn has_known_host(config: &ControllerConfig, headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let is_listed = |host: Host| config.web_proxy.iter().any(|proxy| proxy.hosts.0.contains(&host));
    authority.host() == "localhost"
        || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || authority.host().parse().is_ok_and(is_listed)
}
