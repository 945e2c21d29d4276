//! A small HTTP server with timeouts and connection limits, so that slow or idle clients cannot
//! lock others out.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use crate::logins::AnyStream;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const TRUSTED_TIMEOUT: Duration = Duration::from_secs(1800);
/// The most open connections from each known client, and (in the next constant) from all unknown
/// clients together. When a limit is reached, the oldest of those connections is closed.
const CONNECTIONS_OF_KNOWN: usize = 16;
const CONNECTIONS_OF_OTHERS: usize = 128;

pub type Response = hyper::Response<Full<Bytes>>;

/// The connection that a request came on.
#[derive(Clone)]
pub struct Caller {
    pub peer: SocketAddr,
    pub local: SocketAddr,
    is_trusted: Rc<Cell<bool>>,
}

/// How a new connection is spoken to.
pub enum Security {
    Plain,
    Tls(TlsAcceptor),
    /// TLS is wanted but not to be had, so the connection is closed.
    Unavailable,
}

impl Caller {
    /// Notes that the sender has authenticated. The connection then gets a longer timeout, and is
    /// no longer closed to make room for new connections.
    pub fn trust(&self) {
        self.is_trusted.set(true);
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
    mut security: impl FnMut() -> Security,
    answer: impl AsyncFn(Caller, Request<Incoming>) -> hyper::Response<B> + 'static,
) {
    let answer = Rc::new(answer);
    let mut open: HashMap<Option<IpAddr>, VecDeque<(AbortHandle, Caller)>> = HashMap::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Ok(local) = stream.local_addr() else { continue };
        let caller =
            Caller { peer: canonical(peer), local: canonical(local), is_trusted: Rc::default() };
        // Connections are counted by client address, and all unknown clients count as one, `None`.
        let client = Some(caller.peer.ip()).filter(|peer| is_known(*peer));
        let limit = if client.is_some() { CONNECTIONS_OF_KNOWN } else { CONNECTIONS_OF_OTHERS };
        let connections = open.entry(client).or_default();
        connections
            .retain(|(connection, caller)| !connection.is_finished() && !caller.is_trusted.get());
        if connections.len() == limit
            && let Some((oldest, _)) = connections.pop_front()
        {
            oldest.abort();
        }
        let is_trusted = caller.is_trusted.clone();
        let deadline = async move {
            sleep(REQUEST_TIMEOUT).await;
            sleep(if is_trusted.get() { TRUSTED_TIMEOUT } else { Duration::ZERO }).await;
        };
        let exchange = exchange(stream, security(), caller.clone(), answer.clone());
        let task = spawn_local(async {
            tokio::select! {
                _ = exchange => {}
                () = deadline => {}
            }
        });
        connections.push_back((task.abort_handle(), caller));
        tokio::task::yield_now().await;
    }
}

/// Answers one request. If the answer opens a WebSocket, the connection lives on in that.
async fn exchange<B: Body<Error: Into<axum::BoxError>> + 'static>(
    stream: TcpStream,
    security: Security,
    caller: Caller,
    answer: Rc<impl AsyncFn(Caller, Request<Incoming>) -> hyper::Response<B>>,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = std::net::TcpStream::from(stream.as_fd().try_clone_to_owned()?);
    let stream: AnyStream = match security {
        Security::Plain => Box::new(stream),
        Security::Tls(acceptor) => Box::new(acceptor.accept(stream).await?),
        Security::Unavailable => return Ok(()),
    };
    let is_upgraded = Cell::new(false);
    let service = hyper::service::service_fn(|request| async {
        let mut response = answer(caller.clone(), request).await;
        is_upgraded.set(response.status() == StatusCode::SWITCHING_PROTOCOLS);
        if !is_upgraded.get() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.half_close(true).max_buf_size(16 << 10);
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
    if is_upgraded.get() {
        return Ok(());
    }
    // Read and discard the rest of the request before closing. Closing a socket with unread data
    // resets the connection, and the client could then lose the error response.
    let _ = socket.shutdown(Shutdown::Write);
    let mut rest = TcpStream::from_std(socket)?.take(16 << 20);
    tokio::io::copy(&mut rest, &mut tokio::io::sink()).await.map(drop)
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
