//! The read-only page of branches, the same as JSON, and Prometheus metrics.

mod metrics;
mod page;

use std::net::IpAddr;
use std::rc::Rc;

use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};

use super::Shared;
use super::http::{self, Response, refuse, respond};

const HEADERS: [(header::HeaderName, &str); 3] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Branches matter more than the page, so a port that is taken is only a warning.
pub async fn start(shared: &Rc<Shared>) {
    let Some(address) = shared.config.web else { return };
    let listener = match tokio::net::TcpListener::bind(address).await {
        Ok(listener) => listener,
        Err(error) => {
            return tracing::warn!("there is no web page: cannot listen on {address}: {error}");
        }
    };
    let shared = shared.clone();
    tokio::task::spawn_local(http::serve(
        listener,
        |_| false,
        async move |peer, request| {
            let mut response = answer(&shared, peer, &request, address.ip().is_loopback());
            response
                .headers_mut()
                .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
            response
        },
    ));
}

fn answer(shared: &Shared, peer: IpAddr, request: &Request<Incoming>, private: bool) -> Response {
    if shared.config.pool.contains(&peer) && peer != shared.config.management_address {
        return refuse(StatusCode::FORBIDDEN, "this page is not for branches");
    }
    if private && !names_this_machine(request) {
        return refuse(StatusCode::FORBIDDEN, "open this page as localhost, or by its address");
    }
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return refuse(StatusCode::METHOD_NOT_ALLOWED, "this page is read-only");
    }
    let (content_type, body) = match request.uri().path() {
        "/" => (
            "text/html; charset=utf-8",
            page::render(&shared.config.own.id, &shared.report(), &shared.warnings.all()),
        ),
        "/branches.json" => {
            ("application/json", serde_json::to_string(&shared.report()).unwrap_or_default())
        }
        "/metrics" => ("text/plain; version=0.0.4; charset=utf-8", metrics::render(shared)),
        _ => return refuse(StatusCode::NOT_FOUND, "there are /, /branches.json and /metrics"),
    };
    respond(StatusCode::OK, content_type, body)
}

/// Guards against DNS rebinding, by which a site could read the page through a visitor's browser.
fn names_this_machine(request: &Request<Incoming>) -> bool {
    let Some(host) = request.headers().get(header::HOST) else { return true };
    hyper::http::uri::Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        authority.host() == "localhost"
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
