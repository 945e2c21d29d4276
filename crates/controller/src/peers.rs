//! Asks the other controllers (the peers) when they last heard from a branch, before this
//! controller reports the branch as silent.
//!
//! The branches' keys are the only secret that peers share, so each datagram is signed with the key
//! of the branch that it is about.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use ring::hmac;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use vsup_model::alarm::INTAKE_PORT;
use vsup_model::endpoint::HostPort;
use vsup_model::name::Label;
use vsup_model::time::Moment;
use vsup_rescue::net;

use crate::enrolment::{Branch, BranchId};
use crate::now;
use crate::policy::signs::Sign;
use crate::responder::Gateway;
use crate::store::arrivals::Content;

const TAG_BYTES: usize = 32;
/// A prefix for the branch's key when it signs a datagram, so that these signatures cannot be
/// confused with anything that IKE derives from the same key.
const PURPOSE: &[u8] = b"vsup peers 1";

#[derive(Serialize, Deserialize)]
struct Message {
    branch: Label,
    /// The asking process's random id, and its clock when it asked. The answer echoes both, so that
    /// replaying an old answer cannot make the branch seem to have been heard more recently.
    asked: (u64, Moment),
    /// In an answer, how many milliseconds ago the peer last heard from the branch. `None` in a
    /// question.
    heard_ms_ago: Option<u64>,
}

pub struct Peers(watch::Sender<Vec<BranchId>>);

impl Peers {
    /// Starts the task that asks the other controllers about branches, and answers their questions.
    /// Returns `None` if there are no other controllers, or if check-ins are not configured.
    pub fn start(gateway: &Rc<Gateway>) -> Option<Self> {
        let config = &gateway.config;
        let has_others = !config.peers.is_empty() || config.database.is_some();
        if config.check_in.is_none() || !has_others {
            return None;
        }
        let gateway = gateway.clone();
        let run = fastrand::u64(..);
        let (missed, questions) = watch::channel(Vec::new());
        let bind = async || {
            let socket = bind_any(Type::DGRAM, INTAKE_PORT)
                .and_then(|socket| UdpSocket::from_std(socket.into()));
            socket.map_err(|error| {
                format!(
                    "peers cannot vouch for a branch: cannot use UDP port {INTAKE_PORT}: {error}"
                )
            })
        };
        tokio::task::spawn_local(async move {
            let socket = gateway.warnings.retry("peers", bind).await;
            tokio::join!(ask(&gateway, &socket, run, questions), listen(&gateway, &socket, run))
        });
        Some(Self(missed))
    }

    pub fn ask(&self, branches: Vec<BranchId>) {
        if !branches.is_empty() {
            self.0.send_replace(branches);
        }
    }
}

/// Binds a port on all addresses, of both families where the host has IPv6.
pub fn bind_any(kind: Type, port: u16) -> std::io::Result<Socket> {
    let bind = |address: IpAddr| {
        let address = SocketAddr::new(address, port);
        let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(kind == Type::STREAM)?;
        socket.bind(&address.into()).map(|()| socket)
    };
    bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into()))
}

async fn ask(
    gateway: &Gateway,
    socket: &UdpSocket,
    run: u64,
    mut questions: watch::Receiver<Vec<BranchId>>,
) {
    while questions.changed().await.is_ok() {
        let name_of = |id: &BranchId| Some(gateway.roster.branches.borrow().get(*id)?.name.clone());
        let mut names: Vec<_> = questions.borrow_and_update().iter().filter_map(name_of).collect();
        let mut peers = Vec::new();
        // Also ask the controllers that share the database. One that has lost its connection to the
        // database still receives check-ins, but cannot record them there.
        let members: Vec<_> = gateway
            .roster
            .branches
            .borrow()
            .enrolment()
            .common
            .others(&gateway.config)
            .map(|member| member.controller.clone())
            .collect();
        for peer in gateway.config.peers.iter().chain(&members) {
            let target = HostPort { host: peer.address.clone(), port: INTAKE_PORT };
            peers.extend(net::addresses(&target).await.unwrap_or_default());
        }
        // Ask each peer when it last heard from each branch, in bursts that fit in a socket's
        // buffer. If a datagram is lost anyway, the next review of silent branches asks again.
        fastrand::shuffle(&mut names);
        for burst in names.chunks(32) {
            for name in burst {
                let message =
                    Message { branch: name.clone(), asked: (run, now().at), heard_ms_ago: None };
                let callers = gateway
                    .roster
                    .branches
                    .borrow()
                    .enrolment()
                    .get(name)
                    .map(Branch::current_and_next_credentials);
                for datagram in
                    callers.into_iter().flatten().map(|caller| signed(&message, &caller))
                {
                    for peer in &peers {
                        let _ = socket.send_to(&datagram, peer).await;
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

async fn listen(gateway: &Gateway, socket: &UdpSocket, run: u64) {
    let mut buffer = [0; 2048];
    loop {
        let Ok((length, from)) = socket.recv_from(&mut buffer).await else { continue };
        if let Some(answer) = take(gateway, &buffer[..length], run) {
            let _ = socket.send_to(&answer, from).await;
        }
    }
}

/// Handles a datagram from another controller. For a question, returns the answer to send, if this
/// controller has heard from the branch. For an answer, records when the peer heard from the
/// branch.
fn take(gateway: &Gateway, datagram: &[u8], run: u64) -> Option<Vec<u8>> {
    let (tag, body) = datagram.split_at_checked(TAG_BYTES)?;
    let message: Message = serde_json::from_slice(body).ok()?;
    let mut callers = gateway
        .roster
        .branches
        .borrow()
        .enrolment()
        .get(&message.branch)?
        .current_and_next_credentials();
    let branch = callers.find(|caller| hmac::verify(&key_of(caller), body, tag).is_ok())?;
    let (asker, asked_at) = message.asked;
    if let Some(age) = message.heard_ms_ago {
        if asker != run || asked_at > now().at {
            return None;
        }
        let heard_at = Moment(asked_at.0.checked_sub(age)?);
        let at = now().wall.minus(now().at.since(heard_at));
        gateway.link.note(Content::sign(&branch, Sign::HeardByPeer { at }));
        return None;
    }
    let age = now().at.since(*gateway.roster.last_requests.borrow().get(&branch.id)?);
    Some(signed(&Message { heard_ms_ago: u64::try_from(age.as_millis()).ok(), ..message }, &branch))
}

fn signed(message: &Message, branch: &Branch) -> Vec<u8> {
    let body = serde_json::to_vec(message).unwrap_or_default();
    [hmac::sign(&key_of(branch), &body).as_ref(), &body].concat()
}

fn key_of(branch: &Branch) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &[PURPOSE, branch.key.reveal()].concat())
}
