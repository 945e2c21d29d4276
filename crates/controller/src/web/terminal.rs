//! The console's terminal. The controller is the SSH client, and the browser runs xterm.js.
//!
//! On the WebSocket, binary messages are keys and output. The browser's text messages give the
//! terminal's size, and the controller's are notices.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use askama::Template;
use futures_util::{SinkExt, StreamExt};
use hyper::body::Incoming;
use hyper::{Request, StatusCode};
use russh::client::{self, Handle, Handler};
use russh::keys::{PublicKey, PublicKeyOrCertificate};
use russh::{Channel, ChannelMsg};
use serde::Deserialize;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use vsup_model::config::input;

use super::Visitor;
use super::page::{Frame, Problem, render};
use crate::api::Service;
use crate::http::{Response, respond};
use crate::logins::AnyStream;
use crate::logins::attended::{self, Attended};
use crate::logins::way::step;
use crate::logins::websocket::{self, PING_EVERY, Socket};
use crate::operations::lists::find;
use crate::operations::logins::{PrepareLogin, Prepared};
use crate::operations::{Actor, Call, Role, sign_ins, tokens};
use crate::store::tokens::hash;

/// Where xterm.js is looked for. The package `vsup` has it in the second place.
const EMULATOR_DIRECTORIES: [&str; 2] = ["/usr/local/share/vsup/xterm", "/usr/share/vsup/xterm"];
const MAX_EMULATOR_BYTES: u64 = 8 << 20;
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);
pub const NO_EMULATOR: &str = "the console has no terminal and no player, since xterm.js is missing; \
    run `packaging/install-xterm /usr/local/share/vsup/xterm` from vsup's source";

#[derive(Template)]
#[template(path = "terminal.html")]
struct TerminalPage<'a> {
    frame: &'a Frame,
    branch: String,
}

#[derive(Clone, Copy, Deserialize)]
struct Size {
    cols: u16,
    rows: u16,
}

/// Accepts only the host key that the branch has reported through its tunnel.
struct KnownHost(PublicKey);

impl Handler for KnownHost {
    type Error = russh::Error;

    async fn check_server_key(
        &mut self,
        shown: &PublicKeyOrCertificate,
    ) -> Result<bool, Self::Error> {
        Ok(
            matches!(shown, PublicKeyOrCertificate::PublicKey { key, .. } if key.key_data() == self.0.key_data()),
        )
    }
}

pub fn emulator_directory() -> Option<&'static Path> {
    EMULATOR_DIRECTORIES
        .into_iter()
        .map(Path::new)
        .find(|directory| directory.join("xterm.js").exists())
}

pub fn require_emulator() -> Result<&'static Path, Problem> {
    let missing = || {
        Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("For now, {NO_EMULATOR} on the controller."),
        )
    };
    emulator_directory().ok_or_else(missing)
}

pub fn emulator_file(name: &str, content_type: &'static str) -> Result<Response, Problem> {
    let bytes = input::read_bytes(&require_emulator()?.join(name), MAX_EMULATOR_BYTES);
    let unreadable = |error: input::InvalidFile| {
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    };
    Ok(respond(StatusCode::OK, content_type, bytes.map_err(unreadable)?))
}

pub fn page(call: &mut Call, frame: &Frame, name: &str) -> Result<Response, Problem> {
    let actor = call.actor;
    let branch = call.view(|tx, _| find(tx, actor, name, Role::Operator))?.subject.name;
    require_emulator()?;
    Ok(render(StatusCode::OK, &TerminalPage { frame, branch }))
}

pub async fn accept(
    service: &Service,
    visitor: Visitor,
    name: String,
    request: Request<Incoming>,
) -> Result<axum::response::Response, Problem> {
    attended::require_operator(service, &visitor.actor, &name).await?;
    let acceptance = websocket::acceptance(&request)?;
    let visitor = Visitor { actor: with_session(service, &visitor).await, ..visitor };
    let service = service.clone();
    websocket::spawn(request, async move |mut socket| {
        let notice = match serve(&service, visitor, name, &mut socket).await {
            Ok(()) => "the shell has ended".into(),
            Err(error) => format!("{error:#}"),
        };
        websocket::close(socket, Some(notice)).await;
    });
    Ok(acceptance)
}

/// Gives a person whom a proxy names a session for this terminal, so that the terminal expires and
/// `signout --user` ends it. A store that cannot be written must not block a rescue, so the
/// terminal then goes without.
async fn with_session(service: &Service, Visitor { actor, origin, .. }: &Visitor) -> Actor {
    if actor.person.is_none() || actor.token_hash.is_some() {
        return actor.clone();
    }
    let person = actor.clone();
    let place = format!("for a terminal, from {origin}");
    let started = service.run(move |operations| {
        let hash = hash(&tokens::new_secret()?);
        sign_ins::start(operations, &person, &hash, &place).map(|_| hash)
    });
    Actor { token_hash: started.await.ok(), ..actor.clone() }
}

async fn serve(
    service: &Service,
    visitor: Visitor,
    name: String,
    socket: &mut Socket,
) -> Result<()> {
    let size = await_tunnel(service, &visitor, &name, socket).await?;
    let (login, stream) = Attended::open(service, visitor.actor, &visitor.origin, name).await?;
    let needs_key = "this box lets no operator in without a key; see `login.operators`, or use `vsup controller ssh`";
    ensure!(login.is_granted(), login.notice.clone().unwrap_or(needs_key.into()));
    let host_key = &login.server.as_ref().context("the box has reported no host key")?.host_key;
    let host_key = PublicKey::from_openssh(&host_key.without_comment())?;
    let (_connection, shell) = step(open_shell(stream, host_key, size)).await?;
    socket.send(Message::text("connected")).await?;
    tokio::select! {
        outcome = carry(socket, shell) => outcome,
        why = login.right_ended() => bail!(why),
    }
}

/// Has the branch summoned if need be, and waits for its tunnel. Returns the terminal's size.
async fn await_tunnel(
    service: &Service,
    visitor: &Visitor,
    name: &str,
    socket: &mut Socket,
) -> Result<Size> {
    let mut size = Size { cols: 80, rows: 24 };
    loop {
        // The browser sends its size first. Keys that are pressed before the shell is there are dropped.
        match timeout(ASK_AGAIN_AFTER, socket.next()).await {
            Ok(Some(Ok(Message::Text(text)))) => size = serde_json::from_str(&text)?,
            Ok(None | Some(Err(_) | Ok(Message::Close(_)))) => bail!("the page was closed"),
            Ok(Some(Ok(_))) => continue,
            Err(_) => {}
        }
        let shown = visitor.actor.clone();
        let prepare = PrepareLogin { name: name.to_owned() };
        let prepared =
            service.run(move |operations| operations.run(&shown.renewed(operations)?, prepare));
        let Prepared { is_ready, notice } = prepared.await?.output;
        if is_ready {
            return Ok(size);
        }
        if let Some(notice) = notice {
            socket.send(Message::text(notice)).await?;
        }
    }
}

async fn open_shell(
    stream: AnyStream,
    host_key: PublicKey,
    size: Size,
) -> Result<(Handle<KnownHost>, Channel<client::Msg>)> {
    let config = Arc::new(client::Config::default());
    let mut connection = match client::connect_stream(config, stream, KnownHost(host_key)).await {
        Err(russh::Error::UnknownKey) => {
            bail!("the box's host key is not the one that it has reported")
        }
        connected => connected?,
    };
    ensure!(connection.authenticate_none("root").await?.success(), "the box asks for a key");
    let shell = connection.channel_open_session().await?;
    shell
        .request_pty(false, "xterm-256color", size.cols.into(), size.rows.into(), 0, 0, &[])
        .await?;
    // In the C locale, a shell drops each typed character that is not ASCII.
    shell.set_env(false, "LANG", "C.UTF-8").await?;
    shell.request_shell(false).await?;
    Ok((connection, shell))
}

async fn carry(socket: &mut Socket, shell: Channel<client::Msg>) -> Result<()> {
    let (mut to_browser, mut from_browser) = socket.split();
    let (mut from_shell, to_shell) = shell.split();
    let output = async {
        loop {
            let message = match timeout(PING_EVERY, from_shell.wait()).await {
                Err(_) => Message::Ping(Default::default()),
                Ok(Some(ChannelMsg::Data { data } | ChannelMsg::ExtendedData { data, .. })) => {
                    Message::binary(data.to_vec())
                }
                Ok(None | Some(ChannelMsg::Close)) => return Ok(()),
                Ok(Some(_)) => continue,
            };
            to_browser.send(message).await?;
        }
    };
    let input = async {
        while let Some(message) = from_browser.next().await {
            match message? {
                Message::Binary(keys) => to_shell.data_bytes(keys).await?,
                Message::Text(text) => {
                    let Size { cols, rows } = serde_json::from_str(&text)?;
                    to_shell.window_change(cols.into(), rows.into(), 0, 0).await?;
                }
                Message::Close(_) => break,
                Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        outcome = output => outcome,
        outcome = input => outcome,
    }
}
