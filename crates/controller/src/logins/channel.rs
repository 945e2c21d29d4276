//! The channel by which one controller passes a login to another: to the member that has a
//! branch's tunnel, or to the branch's hub.
//!
//! The channel is TLS 1.3 with a throwaway certificate. The caller proves itself by signing its
//! request, and a value that TLS derives for this one connection, with a key that both sides have.
//! A signature is thus of no use on any other connection, nor to anyone in between. The SSH client
//! at the far end checks the box's host key, which proves the other direction.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::{ConnectionCommon, ProtocolVersion};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use vsup_model::endpoint::Host;
use vsup_model::snapshot::Credential;
use vsup_rescue::login::grant::{Grant, Signed, SigningKey};
use vsup_rescue::net::{lines, tls};

use super::AnyStream;
use super::way::{STEP_TIMEOUT, keep_alive, step};
use crate::store::logins::Entrance;
use crate::store::scope::Scope;

pub const PORT: u16 = 8423;
const PURPOSE: &str = "EXPORTER-vsup-channel-1";
const MAX_LOGINS: usize = 2048;
/// How many callers may have yet to prove themselves. A further one displaces the oldest.
const MAX_UNPROVEN: usize = 128;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Asks a member to connect to this address inside one of its tunnels.
    Forward(SocketAddr),
    /// Asks a hub to connect to the SSH server of one of its branches, and to let the operator in
    /// if the branch takes operators. The hub checks the operator's scope, since the main controller
    /// knows only the labels that the branch had at its last event.
    LogIn { branch: IpAddr, scope: Scope, grant: Grant, origin: String },
}

type Answer = Result<Entrance, String>;

/// The controller at the receiving end of a channel.
pub trait Receiver: Clone + 'static {
    /// The key with which a caller from `peer` must have signed.
    async fn key(&self, peer: IpAddr) -> Result<SigningKey>;

    async fn connect(&self, request: Request) -> Result<(AnyStream, Entrance)>;
}

/// The key of the channel to a hub, which is derived from the hub's tunnel key.
pub fn key_of_hub(credential: &Credential) -> SigningKey {
    SigningKey::derive(&credential.secret(), PURPOSE)
}

/// The caller's side. Returns the stream that leads to what `request` names.
pub async fn open(
    stream: AnyStream,
    request: &Request,
    keys: &[SigningKey],
) -> Result<(AnyStream, Entrance)> {
    let secured = step(tls::connect(stream, &name()?)).await;
    let mut stream = secured.context("it may be of an earlier release; upgrade it")?;
    let signed = Signed::new(request, &binding(stream.get_ref().1)?, keys)?;
    lines::send(&mut stream, &signed).await?;
    let answer = timeout(3 * STEP_TIMEOUT, lines::receive::<Answer>(&mut stream)).await;
    let entrance = answer.ok().context("no answer")??.map_err(anyhow::Error::msg)?;
    Ok((Box::new(stream), entrance))
}

pub async fn serve(listener: std::net::TcpListener, receiver: impl Receiver) -> Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let acceptor = tls::acceptor(&name()?)?;
    let mut unproven = JoinSet::new();
    let mut oldest_first = std::collections::VecDeque::<tokio::task::AbortHandle>::new();
    let mut logins = JoinSet::new();
    loop {
        tokio::select! {
            caller = accept(&listener), if logins.len() < MAX_LOGINS => {
                oldest_first.retain(|task| !task.is_finished());
                if oldest_first.len() == MAX_UNPROVEN && let Some(oldest) = oldest_first.pop_front() {
                    oldest.abort();
                }
                oldest_first.push_back(unproven.spawn_local(step(prove(acceptor.clone(), caller, receiver.clone()))));
            }
            Some(proven) = unproven.join_next() => {
                if let Ok(Ok((caller, request))) = proven {
                    logins.spawn_local(pass_on(caller, request, receiver.clone()));
                }
            }
            Some(_) = logins.join_next() => {}
        }
    }
}

/// Accepts a connection. Waits and retries after an error, such as a lack of descriptors, so that
/// the error does not end the open logins.
async fn accept(listener: &TcpListener) -> TcpStream {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok((caller, _)) => return caller,
            Err(_) if has_warned => {}
            Err(error) => tracing::warn!("a login from another controller has to wait: {error}"),
        }
        has_warned = true;
        tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
    }
}

/// Reads the caller's request, and checks its signature.
async fn prove(
    acceptor: TlsAcceptor,
    caller: TcpStream,
    receiver: impl Receiver,
) -> Result<(AnyStream, Request)> {
    keep_alive(&caller)?;
    let peer = caller.peer_addr()?.ip().to_canonical();
    let mut caller = acceptor.accept(caller).await?;
    let binding = binding(caller.get_ref().1)?;
    let signed: Signed = lines::receive(&mut caller).await?;
    let request = receiver.key(peer).await.and_then(|key| signed.open(&binding, &key));
    if let Err(error) = &request {
        tracing::debug!("refused a login from {peer}: {error:#}");
        lines::send(&mut caller, &Answer::Err("it does not know this controller".into())).await?;
    }
    Ok((Box::new(caller), request?))
}

async fn pass_on(mut caller: AnyStream, request: Request, receiver: impl Receiver) -> Result<()> {
    let connected = receiver.connect(request).await;
    let answer: Answer = match &connected {
        Ok((_, entrance)) => Ok(*entrance),
        Err(error) => Err(format!("{error:#}")),
    };
    lines::send(&mut caller, &answer).await?;
    tokio::io::copy_bidirectional(&mut caller, &mut connected?.0).await?;
    Ok(())
}

/// A value that the two ends of this TLS connection share with nobody else.
fn binding<Side>(connection: &ConnectionCommon<Side>) -> Result<[u8; 32]> {
    ensure!(connection.protocol_version() == Some(ProtocolVersion::TLSv1_3), "it lacks TLS 1.3");
    Ok(connection.export_keying_material([0; 32], PURPOSE.as_bytes(), None)?)
}

fn name() -> Result<Host> {
    "controller.invalid".parse().map_err(anyhow::Error::msg)
}
