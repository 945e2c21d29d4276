//! The console's cookies. No script can read them, and under `https` no other host can set them.

use std::time::Duration;

use cookie::{Cookie, SameSite};
use hyper::HeaderMap;
use hyper::header::{COOKIE, HeaderValue, SET_COOKIE};

use crate::config::ControllerConfig;
use crate::config::web::SecureUrl;
use crate::http::Response;

pub const SESSION: &str = "vsup-session";

pub fn read(config: &ControllerConfig, headers: &HeaderMap, name: &str) -> Option<String> {
    let lines = headers.get_all(COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
    let mut cookies = lines.flat_map(Cookie::split_parse).flatten();
    let name = full_name(config, name);
    cookies.find(|cookie| cookie.name() == name).map(|cookie| cookie.value().to_owned())
}

/// Sets a cookie. A `lifetime` of zero deletes it.
pub fn set(
    config: &ControllerConfig,
    response: &mut Response,
    name: &str,
    value: &str,
    lifetime: Duration,
) {
    let cookie = Cookie::build((full_name(config, name), value))
        .path("/")
        .http_only(true)
        .secure(is_secure(config))
        .same_site(SameSite::Lax)
        .max_age(lifetime.try_into().unwrap_or_default());
    if let Ok(line) = HeaderValue::try_from(cookie.to_string()) {
        response.headers_mut().append(SET_COOKIE, line);
    }
}

fn is_secure(config: &ControllerConfig) -> bool {
    config.url.as_ref().is_some_and(SecureUrl::is_https)
}

fn full_name(config: &ControllerConfig, name: &str) -> String {
    format!("{}{name}", if is_secure(config) { "__Host-" } else { "" })
}
