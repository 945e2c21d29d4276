//! The console, the list of branches as JSON and CSV, and Prometheus metrics.

mod access;
mod actions;
mod audit_page;
mod branch_page;
mod bulk;
mod cookies;
mod export;
mod incidents;
mod menus;
mod metrics;
mod mutes;
pub(crate) mod oidc;
mod overview;
mod page;
mod pending;
mod proxy;
pub mod routes;
mod sessions;
pub(crate) mod sign_in;
mod state;
mod strip;
pub(crate) mod terminal;
pub(crate) mod tls;
mod view;

use std::net::SocketAddr;

use anyhow::Context;
use axum::body::Body;
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, StatusCode};
pub use page::Printable;
use page::{Frame, Problem};
use routes::{Page, Public, Target};
use tower_service::Service as _;
use view::View;
use vsup_host::logging::warnings::Warnings;
use vsup_host::sys;

use crate::api::{Service, Visit};
use crate::http::{Caller, Response, Security, refuse, respond};
use crate::operations::lists::GetStatus;
use crate::operations::{Actor, Operations, Reach, Role};
use crate::{api, http};

const POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const HEADERS: [(header::HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
    (header::REFERRER_POLICY, "same-origin"),
];

/// Someone whom the console knows.
pub(crate) struct Visitor {
    actor: Actor,
    /// The address that the request came from.
    origin: String,
    frame: Frame,
}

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
    let files = service.operations.running_config().web_tls.clone();
    let mut certificate = files.map(|files| tls::Certificate::new(files, warnings.clone()));
    let security = || certificate.as_mut().map_or(Security::Plain, tls::Certificate::security);
    let api = api::router(&service);
    let with_headers = async move |caller, request| {
        let mut response = answer(&service, api.clone(), caller, request).await;
        for (name, value) in HEADERS {
            response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
        }
        response
    };
    http::serve(listener, |_| false, security, with_headers).await;
}

async fn answer(
    service: &Service,
    mut api: axum::Router,
    caller: Caller,
    mut request: Request<Incoming>,
) -> axum::response::Response {
    let config = service.operations.running_config();
    if access::is_branch(config, caller.peer.ip()) {
        return refuse(StatusCode::FORBIDDEN, "this page is not for branches").map(Body::new);
    }
    let bearer = match access::bearer(service, request.headers()).await {
        Ok(bearer) => bearer,
        Err(error) => return error.into_response(),
    };
    let origin = access::origin(config, &caller, request.headers());
    let path = request.uri().path();
    let is_for_api = path.starts_with("/api/");
    let identified = match bearer {
        Some(actor) => Ok(Some(actor)),
        None if is_for_api && path != api::DOCUMENT_PATH => Ok(None),
        None => access::browser(service, &caller, request.headers()).await,
    };
    if identified.iter().flatten().any(|actor| actor.token_hash.is_some()) {
        caller.trust();
    }
    if is_for_api {
        let Ok(Some(actor)) = identified else { return api::unauthenticated().into_response() };
        request.extensions_mut().insert(Visit { actor, origin });
        return api.call(request).await.into_response();
    }
    let actor = identified.as_ref().ok().and_then(Option::as_ref);
    let frame =
        actor.map_or_else(|| Frame::for_stranger(config), |actor| Frame::new(service, actor));
    let routed = match identified {
        Ok(actor) => route(service, actor, origin, frame.clone(), request).await,
        Err(error) => Err(error.into()),
    };
    routed.unwrap_or_else(|problem| problem.page(&frame).map(Body::new))
}

/// Passes a console request to the page, form or asset that its path names.
async fn route(
    service: &Service,
    actor: Option<Actor>,
    origin: String,
    frame: Frame,
    request: Request<Incoming>,
) -> Result<axum::response::Response, Problem> {
    let config = service.operations.running_config();
    let query = request.uri().query().unwrap_or_default().to_owned();
    let method = if request.method() == Method::HEAD { "GET" } else { request.method().as_str() };
    let mut at_path = routes::ALL.iter().filter(|route| route.path == request.uri().path());
    let target = at_path.clone().find(|route| route.method == method).map(|route| route.target);
    let (target, actor) = match (target, actor) {
        (Some(Target::Public(public)), _) => {
            let parameter = |name: &str| field(query.as_bytes(), name);
            let response = match public {
                Public::Asset { content_type, text } => respond(StatusCode::OK, content_type, text),
                Public::SignIn => {
                    sign_in::begin(config, parameter("next").unwrap_or_default()).await?
                }
                Public::Callback => {
                    sign_in::finish(service, &origin, request.headers(), parameter).await?
                }
            };
            return Ok(response.map(Body::new));
        }
        (_, None) => return turn_away(service, &request).map(|response| response.map(Body::new)),
        (target, Some(actor)) => (target, actor),
    };
    match target {
        Some(Target::Page(role, page)) => {
            actor.require(role, Reach::Scoped)?;
            let show =
                move |operations: &Operations| Ok(show(operations, &actor, frame, page, &query));
            Ok(service.query(show).await??.map(Body::new))
        }
        Some(Target::Action(role, action)) => {
            actor.require(role, Reach::Scoped)?;
            actions::take(service, Visitor { actor, origin, frame }, action, request).await
        }
        _ if at_path.next().is_some() => {
            let text = "That cannot be done here. Use a button on a branch's page.";
            Err(Problem::new(StatusCode::METHOD_NOT_ALLOWED, text))
        }
        _ => {
            let text = "There is no such page. Programs can read /branches.json and /metrics.";
            Err(Problem::new(StatusCode::NOT_FOUND, text))
        }
    }
}

/// Answers someone whom the console does not know. A browser that asks for a page is sent to sign
/// in, if it can.
fn turn_away(service: &Service, request: &Request<Incoming>) -> Result<Response, Problem> {
    let config = service.operations.running_config();
    let accepted = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let wants_page = request.method() == Method::GET
        && accepted.is_some_and(|types| types.contains("text/html"));
    let wanted = request.uri().path_and_query().map_or("", |wanted| wanted.as_str());
    match sign_in::link(config, wanted.trim_start_matches('/')).filter(|_| wants_page) {
        Some(link) => Ok(page::redirect(&link)),
        None => {
            Err(Problem::new(StatusCode::UNAUTHORIZED, access::advice(config, request.headers())))
        }
    }
}

fn show(
    operations: &Operations,
    actor: &Actor,
    mut frame: Frame,
    page: Page,
    query: &str,
) -> Result<Response, Problem> {
    // If the store cannot be read, the frame keeps the faults that are known without it.
    if let Ok(status) = operations.run(actor, GetStatus {}) {
        frame.warnings = status.output.faults;
    }
    let call = &mut operations.begin(actor, Role::Viewer, Reach::Scoped)?;
    let optional = |name| field(query.as_bytes(), name);
    let parameter = |name| optional(name).unwrap_or_default();
    match page {
        Page::Overview => overview::page(call, &frame, &View::parse(query)?, bulk::outcome(query)),
        Page::Branch => branch_page::page(call, &frame, query),
        Page::Incidents => incidents::page(operations, actor, &frame, optional("cursor")),
        Page::Mutes => mutes::page(operations, actor, &frame),
        Page::OrderForMany => bulk::ask(operations, actor, &frame, query),
        Page::Audit => audit_page::page(call, &frame, query),
        Page::Csv => export::csv(call, &View::parse(query)?),
        Page::Json => export::json(call, &View::parse(query)?),
        Page::Metrics => metrics::render(call, &frame, optional("branches")),
        Page::Sessions => sessions::list(operations, actor, &frame, optional("cursor")),
        Page::Pending => pending::page(
            operations,
            actor,
            &frame,
            &parameter("q"),
            optional("rejected").is_some(),
        ),
        Page::Replay => {
            sessions::replay(operations, actor, &frame, &parameter("id")).map(for_emulator)
        }
        Page::Recording => sessions::download(operations, actor, &parameter("id")),
        Page::Terminal => terminal::page(call, &frame, &parameter("name")).map(for_emulator),
        Page::EmulatorScript => terminal::emulator_file("xterm.js", routes::SCRIPT),
        Page::EmulatorStyle => terminal::emulator_file("xterm.css", routes::STYLE),
        Page::Confirm => sign_in::ask_to_confirm(&frame, &parameter("request")),
    }
}

/// Lets a page add styles of its own, which xterm.js does for its colours and its font.
fn for_emulator(mut page: Response) -> Response {
    let policy = POLICY.replace("style-src 'self'", "style-src 'self' 'unsafe-inline'");
    page.headers_mut().extend(
        HeaderValue::try_from(policy).map(|policy| (header::CONTENT_SECURITY_POLICY, policy)),
    );
    page
}

/// The value of a field in a query, or in a form.
fn field(encoded: &[u8], name: &str) -> Option<String> {
    url::form_urlencoded::parse(encoded).find(|(key, _)| key == name).map(|(_, value)| value.into())
}

fn branch_link(name: &str) -> String {
    link_for_branch("branch", name)
}

fn link_for_branch(page: &str, name: &str) -> String {
    link(page, &[("name", name)])
}

/// The link to `page` with those of the parameters that are not empty.
fn link(page: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    format!("{page}?{query}")
}
