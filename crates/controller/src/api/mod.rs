//! The HTTP API: every operation, beneath `/api/v1/`, for a caller with a token.

mod files;
mod login;
mod openapi;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{RawPathParams, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use crate::operations::table::Entry;
use crate::operations::{
    Actor, Error, ErrorKind, MAX_INPUT_BYTES, Method, Operations, Role, table,
};

pub const PREFIX: &str = "/api/v1/";
pub const DOCUMENT_PATH: &str = "/api/v1/openapi.json";
/// The size limit for the body of a POST that needs less than the admin role. Only admin operations
/// carry files, so the others need little room.
const MAX_ORDER_BYTES: usize = 64 << 10;
/// The most read-only queries that the API and the console run at once. The limit leaves processors
/// and database connections free for handling alarms.
const QUERIES_AT_ONCE: usize = 2;

/// The state that the API and the console share: the operations, and the limit on concurrent
/// queries.
#[derive(Clone)]
pub struct Service {
    pub operations: Operations,
    queries: Arc<Semaphore>,
}

impl Service {
    pub fn new(operations: Operations) -> Self {
        Self { operations, queries: Semaphore::new(QUERIES_AT_ONCE).into() }
    }

    /// Runs `work` on another thread.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Operations) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let operations = self.operations.clone();
        crate::blocking(move || Ok(work(&operations))).await?
    }

    /// Like [`Self::run`], but for read-only work, which first waits until fewer than
    /// `QUERIES_AT_ONCE` queries are running.
    pub async fn query<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Operations) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.queries.clone().acquire_owned().await;
        self.run(move |operations| (work(operations), turn).0).await
    }
}

/// Who has sent a request, and from which address.
#[derive(Clone)]
pub struct Visit {
    pub actor: Actor,
    pub origin: String,
}

pub fn unauthenticated() -> Error {
    ErrorKind::Unauthenticated.because("send a token, as `Authorization: Bearer TOKEN`")
}

/// Builds the API's routes, one for each operation. Before passing a request to the router, the
/// caller must authenticate it and insert its [`Visit`] into the request's extensions.
pub fn router(service: &Service) -> Router {
    files::remove_leftovers(service);
    let document = openapi::document().to_string();
    let mut router = Router::new().route(DOCUMENT_PATH, get(move || async move { json(document) }));
    for entry in table::of_api() {
        let service = service.clone();
        let handler =
            move |Extension(visit), path, request| answer(service, entry, visit, path, request);
        let method = if entry.method.is_get() { get(handler) } else { post(handler) };
        router = router.route(&format!("{PREFIX}{}", entry.path), method);
    }
    let wrong_method = || Error::invalid("this path does not take that method");
    let router = router.method_not_allowed_fallback(async move || {
        (StatusCode::METHOD_NOT_ALLOWED, wrong_method())
    });
    router.fallback(async || {
        ErrorKind::NotFound
            .because(format!("there is no such path; {PREFIX}openapi.json lists them"))
    })
}

async fn answer(
    service: Service,
    entry: Entry,
    visit: Visit,
    path: Result<RawPathParams, RawPathParamsRejection>,
    request: Request,
) -> Result<Response, Error> {
    let actor = visit.actor.clone();
    // Check the caller's role now, so that a forbidden request is refused before its body is read.
    actor.require(entry.role, entry.reach)?;
    let path = path.map_err(Error::invalid)?;
    let query = request.uri().query().unwrap_or_default().to_owned();
    // A POST's input comes from its body and path, so refuse a query string. Silently ignoring
    // `?dry_run=true`, for example, would make a change that the caller did not want.
    if !entry.method.is_get() && !query.is_empty() {
        return Err(Error::invalid("a POST takes no query; put its fields in the body"));
    }
    match entry.method {
        Method::Get => {
            let query =
                url::form_urlencoded::Serializer::for_suffix(query, 0).extend_pairs(&path).finish();
            let input = (entry.input_of_query)(&query)?;
            service.query(move |operations| (entry.run)(operations, &actor, input)).await.map(json)
        }
        Method::WebSocket => {
            let name = path.iter().map(|(_, name)| name.to_owned()).collect();
            login::answer(&service, visit, name, request).await
        }
        Method::Local => Err(ErrorKind::NotFound.because("there is no such path")),
        Method::Post => {
            let limit = if entry.role == Role::Admin { MAX_INPUT_BYTES } else { MAX_ORDER_BYTES };
            let body = read(request.into_body(), limit).await?;
            let path: Vec<_> =
                path.iter().map(|(name, value)| (name.to_owned(), Value::from(value))).collect();
            let operate = move |operations: &Operations| {
                let body: &[u8] = if body.is_empty() { b"{}" } else { &body };
                let mut input: Map<_, _> = serde_json::from_slice(body).map_err(|why| {
                    Error::invalid(format!("the body must be a JSON object: {why}"))
                })?;
                if let Some((name, _)) = path.iter().find(|(name, _)| input.contains_key(name)) {
                    return Err(Error::invalid(format!(
                        "`{name}` is in the path, so leave it out of the body"
                    )));
                }
                input.extend(path);
                (entry.run)(operations, &actor, input.into())
            };
            service.run(operate).await.map(json)
        }
        Method::PostFile => files::answer(&service, entry, actor, request.into_body()).await,
    }
}

async fn read(body: Body, limit: usize) -> Result<hyper::body::Bytes, Error> {
    let too_large = || {
        ErrorKind::TooLarge.because(format!("the body exceeds the limit of {} KiB", limit >> 10))
    };
    if hyper::body::Body::size_hint(&body).lower() > limit as u64 {
        return Err(too_large());
    }
    match Limited::new(body, limit).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(Error::invalid(error)),
    }
}

fn json(text: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let mut response = json(serde_json::to_string(&self).unwrap_or_default());
        *response.status_mut() = StatusCode::from_u16(self.kind.status().0).unwrap_or_default();
        if self.kind == ErrorKind::Unauthenticated {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
