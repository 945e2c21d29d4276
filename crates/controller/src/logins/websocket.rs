//! Carries a login over a WebSocket, so that it needs only the controller's one HTTPS port and
//! passes through reverse proxies. Binary messages are the login's bytes, and a text message from
//! the controller is a notice for the operator.

use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::response::Response;
use futures_util::{SinkExt, StreamExt};
use hyper::Request;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use vsup_rescue::net::Stream;

use crate::operations::Error;

/// How often an idle login sends a ping, since a reverse proxy closes a connection that is silent
/// for a minute.
pub const PING_EVERY: Duration = Duration::from_secs(20);
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 32 << 10;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// Returns the answer that accepts `request` as a WebSocket. Fails if it is not one.
pub fn acceptance<B>(request: &Request<B>) -> Result<Response, Error> {
    let advice = "a reverse proxy must pass the headers Upgrade and Connection on";
    create_response_with_body(request, Body::empty).map_err(|error| {
        Error::invalid(format!("this path takes only a WebSocket ({error}); {advice}"))
    })
}

/// Runs `serve` on the WebSocket, once its [`acceptance`] has been sent.
pub fn spawn<B, Serving: Future<Output = ()> + Send>(
    request: Request<B>,
    serve: impl FnOnce(Socket) -> Serving + Send + 'static,
) {
    let upgrade = hyper::upgrade::on(request);
    tokio::spawn(async move {
        if let Ok(upgraded) = upgrade.await {
            serve(over(TokioIo::new(upgraded), Role::Server).await).await;
        }
    });
}

pub async fn over<S: Stream>(stream: S, role: Role) -> WebSocketStream<S> {
    let config = WebSocketConfig::default()
        .read_buffer_size(CHUNK_BYTES)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    WebSocketStream::from_raw_socket(stream, role, Some(config)).await
}

/// Copies between the WebSocket and a stream of bytes, until either ends.
pub async fn carry(
    socket: &mut WebSocketStream<impl Stream>,
    mut input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    show_notice: impl Fn(&str),
) -> Result<()> {
    let (mut sender, mut receiver) = socket.split();
    let sending = async {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            let message = match timeout(PING_EVERY, input.read(&mut chunk)).await {
                Err(_) => Message::Ping(Default::default()),
                Ok(Ok(0) | Err(_)) => return Ok(()),
                Ok(Ok(count)) => Message::binary(chunk[..count].to_vec()),
            };
            sender.send(message).await?;
        }
    };
    let receiving = async {
        while let Some(message) = receiver.next().await {
            match message? {
                Message::Binary(bytes) => {
                    if output.write_all(&bytes).await.is_err() || output.flush().await.is_err() {
                        break;
                    }
                }
                Message::Text(notice) => show_notice(&notice),
                Message::Close(_) => break,
                Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        outcome = sending => outcome,
        outcome = receiving => outcome,
    }
}

/// Closes the WebSocket after a last notice. Waits for the other side to close too, since leaving
/// with its data unread would reset the connection and lose that notice.
pub async fn close(mut socket: WebSocketStream<impl Stream>, notice: Option<String>) {
    let closing = async {
        if let Some(notice) = notice {
            let _ = socket.send(Message::text(notice)).await;
        }
        let _ = socket.close(None).await;
        while let Some(Ok(_)) = socket.next().await {}
    };
    let _ = timeout(CLOSE_TIMEOUT, closing).await;
}
