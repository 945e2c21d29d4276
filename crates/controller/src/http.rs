//! A small HTTP server with timeouts and connection limits, so that slow or idle clients cannot
//! lock others out.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::sleep;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const TRUSTED_TIMEOUT: Duration = Duration::from_secs(1800);
/// The most open connections from each known client, and (in the next constant) from all unknown
/// clients together. When a limit is reached, the oldest of those connections is closed.
const CONNECTIONS_OF_KNOWN: usize = 16;
const CONNECTIONS_OF_OTHERS: usize = 128;

pub type Response = hyper::Response<Full<Bytes>>;

/// A flag that a request's handler sets once the sender has authenticated. The connection then gets
/// a longer timeout, and is no longer closed to make room for new connections.
#[derive(Clone, Default)]
pub struct Trust(Rc<Cell<bool>>);

impl Trust {
    pub fn grant(&self) {
        self.0.set(true);
    }
}

pub fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn refuse(status: StatusCode, why: impl std::fmt::Display) -> Response {
    respond(status, "text/plain; charset=utf-8", format!("{why:#}\n"))
}

/// Accepts connections for ever, and answers one HTTP request on each.
pub async fn serve<B: Body<Error: Into<axum::BoxError>> + 'static>(
    listener: TcpListener,
    is_known: impl Fn(IpAddr) -> bool,
    answer: impl AsyncFn(IpAddr, Request<Incoming>, Trust) -> hyper::Response<B> + 'static,
) {
    let answer = Rc::new(answer);
    let mut open: HashMap<Option<IpAddr>, VecDeque<(AbortHandle, Trust)>> = HashMap::new();
    loop {
        let Ok((mut stream, peer)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let answer = answer.clone();
        let peer = peer.ip().to_canonical();
        let trust = Trust::default();
        let granted = trust.clone();
        let exchange = async move {
            let service = hyper::service::service_fn(|request| {
                let answer = answer.clone();
                let trust = granted.clone();
                async move { Ok::<_, Infallible>(answer(peer, request, trust).await) }
            });
            let mut builder = http1::Builder::new();
            builder.keep_alive(false).half_close(true).max_buf_size(16 << 10);
            let _ = builder.serve_connection(TokioIo::new(&mut stream), service).await;
            // Read and discard the rest of the request before closing. Closing a socket with unread
            // data resets the connection, and the client could then lose the error response.
            let _ = stream.shutdown().await;
            let _ = tokio::io::copy(&mut stream.take(16 << 20), &mut tokio::io::sink()).await;
        };
        // Connections are counted by client address, and all unknown clients count as one, `None`.
        let client = is_known(peer).then_some(peer);
        let limit = if client.is_some() { CONNECTIONS_OF_KNOWN } else { CONNECTIONS_OF_OTHERS };
        let connections = open.entry(client).or_default();
        connections.retain(|(connection, trust)| !connection.is_finished() && !trust.0.get());
        if connections.len() == limit
            && let Some((oldest, _)) = connections.pop_front()
        {
            oldest.abort();
        }
        let is_trusted = trust.0.clone();
        let deadline = async move {
            sleep(REQUEST_TIMEOUT).await;
            sleep(if is_trusted.get() { TRUSTED_TIMEOUT } else { Duration::ZERO }).await;
        };
        let task = spawn_local(async {
            tokio::select! {
                () = exchange => {}
                () = deadline => {}
            }
        });
        connections.push_back((task.abort_handle(), trust));
        tokio::task::yield_now().await;
    }
}
