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

use actions::Action;
use anyhow::Context;
use axum::body::Body;
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
pub use page::Printable;
use page::{Frame, Problem};
use tower_service::Service as _;
use view::View;
use vsup_host::logging::warnings::Warnings;
use vsup_host::sys;

use crate::api::Service;
use crate::http::{Response, Trust, refuse, respond};
use crate::operations::{Actor, Operations, Role};
use crate::{api, http};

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

/// Serves the console and the API on a thread of their own, so that no visitor delays an alarm.
pub(super) fn start(
    operations: Operations,
    warnings: Warnings,
    address: SocketAddr,
) -> anyhow::Result<()> {
    let run = move || {
        // Only the main thread may take the signals for a stop and a reload.
        let _ = sys::init_signals().thread_block();
        let served = sys::run_daemon(async {
            serve(Service::new(operations), &warnings, address).await;
            Ok(())
        });
        warnings.set("web", served.err().map(|error| format!("there is no web page: {error:#}")));
    };
    std::thread::Builder::new()
        .name("web".into())
        .spawn(run)
        .map(drop)
        .context("cannot start a thread")
}

/// Listens on `address`, and serves the console and the API. If the port is taken, this warns and
/// retries, because the controller must go on serving branches without its console.
async fn serve(service: Service, warnings: &Warnings, address: SocketAddr) {
    let bind = async || {
        let bound = tokio::net::TcpListener::bind(address).await;
        bound.map_err(|error| format!("there is no web page: cannot listen on {address}: {error}"))
    };
    let listener = warnings.retry("web", bind).await;
    let api = api::router(&service);
    let with_headers = async move |peer, request, trust| {
        let mut response = answer(&service, api.clone(), peer, request, trust).await;
        response
            .headers_mut()
            .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    };
    http::serve(listener, |_| false, with_headers).await;
}

async fn answer(
    service: &Service,
    mut api: axum::Router,
    peer: IpAddr,
    mut request: Request<Incoming>,
    trust: Trust,
) -> axum::response::Response {
    let config = service.operations.running_config();
    if access::is_branch(config, peer) {
        return refuse(StatusCode::FORBIDDEN, "this page is not for branches").map(Body::new);
    }
    let actor = match service.actor(request.headers()).await {
        Ok(actor) => actor,
        Err(error) => return error.into_response(),
    };
    if actor.is_some() {
        trust.grant();
    }
    if request.uri().path().starts_with("/api/") {
        request.extensions_mut().insert(actor);
        return api.call(request).await.into_response();
    }
    if let Some(why) = access::refusal(config, request.headers()).filter(|_| actor.is_none()) {
        return refuse(StatusCode::FORBIDDEN, why).map(Body::new);
    }
    let named = || {
        let user = access::user(config, peer, request.headers())?;
        Some((user.clone(), Actor { who: format!("{user}, in the console"), role: Role::Operator }))
    };
    let (user, actor) = actor.map(|actor| (actor.who.clone(), actor)).or_else(named).unzip();
    let actor = actor.unwrap_or(Actor { who: "a visitor".into(), role: Role::Viewer });
    let frame = Frame::new(config, user.filter(|_| actor.role >= Role::Operator));
    let routed = route(service, frame.clone(), actor, request).await;
    routed.unwrap_or_else(|problem| problem.page(&frame.with_faults_of(service))).map(Body::new)
}

/// Passes a console request to the page, form or asset that its path names. No path has a
/// subdirectory, so the pages' relative links still work when a proxy serves the console under a
/// path prefix.
async fn route(
    service: &Service,
    mut frame: Frame,
    actor: Actor,
    request: Request<Incoming>,
) -> Result<Response, Problem> {
    let uri = request.uri().clone();
    let name = field(uri.query().unwrap_or_default().as_bytes(), "name").unwrap_or_default();
    match (request.method(), Action::at(uri.path())) {
        (&Method::POST, Some(action)) => return action.take(service, actor, name, request).await,
        (&Method::GET | &Method::HEAD, None) => {}
        _ => {
            let text = "That cannot be done here. Use a button on a branch's page.";
            return Err(Problem::new(StatusCode::METHOD_NOT_ALLOWED, text));
        }
    }
    if let Some((_, content_type, text)) = ASSETS.into_iter().find(|(path, ..)| *path == uri.path())
    {
        return Ok(respond(StatusCode::OK, content_type, text));
    }
    let render = service.query(move |operations| {
        frame.warnings =
            operations.run(&actor, crate::operations::lists::GetStatus {})?.output.faults;
        let call = &mut operations.begin(&actor, Role::Viewer)?;
        let view = || View::parse(uri.query().unwrap_or_default());
        Ok(match uri.path() {
            "/" => view().and_then(|view| overview::page(call, &frame, &view)),
            "/branch" => branch_page::page(call, &frame, &name),
            "/audit" => page::audit(call, &frame),
            "/branches.csv" => view().and_then(|view| export::csv(call, &view)),
            "/branches.json" => export::json(call),
            "/metrics" => metrics::render(call, &frame),
            _ => {
                let text = "There is no such page. Programs can read /branches.json and /metrics.";
                Err(Problem::new(StatusCode::NOT_FOUND, text))
            }
        })
    });
    render.await?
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
