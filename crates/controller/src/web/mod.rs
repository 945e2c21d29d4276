//! The console, the list of branches as JSON and CSV, and Prometheus metrics.

mod access;
mod actions;
mod branch_page;
mod export;
mod metrics;
mod overview;
mod page;
mod state;
mod strip;
mod view;

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use actions::Action;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
pub use page::Printable;
use page::{Frame, Problem};
use view::View;

use super::http::{Response, refuse, respond};
use super::{Shared, http};

const HEADERS: [(header::HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "same-origin"),
];

const ASSETS: [(&str, &str, &str); 3] = [
    ("/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/console.js", "text/javascript; charset=utf-8", include_str!("assets/console.js")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

/// Branches matter more than the page, so a port that is taken is only a warning.
pub(super) async fn serve(shared: Rc<Shared>, address: SocketAddr) {
    let bind = async || {
        let bound = tokio::net::TcpListener::bind(address).await;
        bound.map_err(|error| format!("there is no web page: cannot listen on {address}: {error}"))
    };
    let listener = shared.warnings.retry("web", bind).await;
    let with_headers = async move |peer, request| {
        let mut response = answer(&shared, peer, request).await;
        response
            .headers_mut()
            .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    };
    http::serve(listener, |_| false, with_headers).await;
}

async fn answer(shared: &Shared, peer: IpAddr, request: Request<Incoming>) -> Response {
    if let Some(why) = access::refusal(&shared.config, peer, request.headers()) {
        return refuse(StatusCode::FORBIDDEN, why);
    }
    let frame = Frame::new(shared, access::user(&shared.config, peer, request.headers()));
    route(shared, &frame, request).await.unwrap_or_else(|problem| problem.page(&frame))
}

/// All paths are in one directory, so that relative links work beneath any prefix of a proxy's.
async fn route(
    shared: &Shared,
    frame: &Frame,
    request: Request<Incoming>,
) -> Result<Response, Problem> {
    let uri = request.uri().clone();
    let query = uri.query().unwrap_or_default();
    let name = || field(query.as_bytes(), "name").unwrap_or_default();
    match (request.method(), Action::at(uri.path())) {
        (&Method::POST, Some(action)) => return action.take(shared, frame, &name(), request).await,
        (&Method::GET | &Method::HEAD, None) => {}
        _ => {
            return Err(Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "That cannot be done here. Use a button on a branch's page.",
            ));
        }
    }
    if let Some((_, content_type, text)) = ASSETS.into_iter().find(|(path, ..)| *path == uri.path())
    {
        return Ok(respond(StatusCode::OK, content_type, text));
    }
    match uri.path() {
        "/" => shared.with_fleet(|fleet| overview::page(frame, fleet, &View::parse(query)?)),
        "/branch" => branch_page::page(shared, frame, &name()).await,
        "/audit" => page::audit(shared, frame).await,
        "/branches.csv" => shared.with_fleet(|fleet| export::csv(fleet, &View::parse(query)?)),
        "/branches.json" => Ok(respond(
            StatusCode::OK,
            "application/json",
            serde_json::to_string(&shared.report()).unwrap_or_default(),
        )),
        "/metrics" => Ok(respond(
            StatusCode::OK,
            "text/plain; version=0.0.4; charset=utf-8",
            metrics::render(shared),
        )),
        _ => Err(Problem::new(
            StatusCode::NOT_FOUND,
            "There is no such page. Programs can read /branches.json and /metrics.",
        )),
    }
}

/// The value of a field in a query, or in a form.
fn field(encoded: &[u8], name: &str) -> Option<String> {
    url::form_urlencoded::parse(encoded).find(|(key, _)| key == name).map(|(_, value)| value.into())
}

fn branch_link(name: &str) -> String {
    url::form_urlencoded::Serializer::for_suffix("branch?".to_owned(), "branch?".len())
        .append_pair("name", name)
        .finish()
}
