//! Opens one connection to a branch's SSH server, through the controllers that lie between.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;
use vsup_host::sys::clock;
use vsup_model::endpoint::{Host, HostPort};
use vsup_model::login::Server;
use vsup_model::login_report::LoginId;
use vsup_model::time::WallTime;
use vsup_rescue::login::grant::{self, Grant, SigningKey};
use vsup_rescue::net;

use super::AnyStream;
use super::channel::{self, Request};
use crate::enrolment::BranchId;
use crate::store::logins::{Entrance, LoginNews, Visitor};
use crate::store::scope::Scope;

/// How long one step of the way may take.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(15);
/// How often an open login is reported, so that it does not count as ended.
pub const REPORT_EVERY: Duration = Duration::from_secs(60);

/// How to reach a branch's SSH server. It holds keys.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(with = "()")]
pub struct Way {
    pub branch_id: BranchId,
    pub branch: String,
    pub server: Option<Server>,
    /// When the branch got the box that this way leads to, unless that is its first.
    pub replaced_at: Option<WallTime>,
    /// This controller's management address, from which it connects into its own tunnels.
    pub source: IpAddr,
    /// The member that has the tunnel, unless that is this controller.
    pub member: Option<Member>,
    pub last_leg: LastLeg,
}

#[derive(Serialize, Deserialize)]
pub struct Member {
    pub host: Host,
    pub key: SigningKey,
}

/// The step from the controller that has the tunnel to the box.
#[derive(Serialize, Deserialize)]
pub enum LastLeg {
    /// The box takes a grant that is signed with one of `keys`.
    Granted {
        address: SocketAddr,
        keys: Vec<SigningKey>,
    },
    /// The box asks for a key of its own.
    Plain(SocketAddr),
    Hub {
        hub: IpAddr,
        keys: Vec<SigningKey>,
        branch: IpAddr,
        scope: Scope,
    },
}

/// A connection to a branch's SSH server.
pub struct Connection {
    pub stream: AnyStream,
    pub progress: Progress,
    /// Why the operator needs a key although the box takes operators.
    pub notice: Option<String>,
}

/// What is known of an open login, for its audit.
#[derive(Clone)]
pub struct Progress {
    at_start: LoginNews,
    started: Instant,
    pub entrance: Entrance,
}

impl Way {
    pub async fn connect(&self, id: LoginId, who: &str, origin: &str) -> Result<Connection> {
        let grant = Grant { id: id.clone(), who: who.into() };
        let mut notice = None;
        let (stream, entrance) = match &self.last_leg {
            LastLeg::Plain(address) => (self.reach(*address).await?, Entrance::Connection),
            LastLeg::Granted { address, keys } => {
                let mut stream = self.reach(*address).await?;
                match step(grant::present(&mut stream, &grant, keys)).await {
                    Ok(()) => (stream, Entrance::Operator),
                    // A listed key must still get in, so connect again with no grant.
                    Err(error) => {
                        notice = Some(format!("{} has refused the grant: {error:#}", self.branch));
                        (self.reach(*address).await?, Entrance::Connection)
                    }
                }
            }
            LastLeg::Hub { hub, keys, branch, scope } => {
                let stream = self.reach(SocketAddr::new(*hub, channel::PORT)).await?;
                let request = Request::LogIn {
                    branch: *branch,
                    scope: scope.clone(),
                    grant,
                    origin: origin.into(),
                };
                let opened = channel::open(stream, &request, keys).await;
                opened.with_context(|| format!("cannot pass through the hub at {hub}"))?
            }
        };
        let at_start = LoginNews {
            id,
            branch: self.branch_id,
            visitor: Some(Visitor { entrance, who: who.into(), origin: origin.into() }),
            started_at: clock::wall(),
            lasted_ms: 0,
            has_ended: false,
            recording_problem: None,
        };
        let progress = Progress { at_start, started: Instant::now(), entrance };
        Ok(Connection { stream, progress, notice })
    }

    /// Connects to `target`, which is inside a tunnel of this controller or of `member`.
    async fn reach(&self, target: SocketAddr) -> Result<AnyStream> {
        let Some(Member { host, key }) = &self.member else {
            return Ok(Box::new(dial(self.source, target).await?));
        };
        let through_member = async {
            let stream =
                step(net::connect(&HostPort { host: host.clone(), port: channel::PORT })).await?;
            keep_alive(&stream)?;
            let request = Request::Forward(target);
            channel::open(Box::new(stream), &request, std::slice::from_ref(key)).await
        };
        let port = channel::PORT;
        let context =
            || format!("cannot pass through TCP port {port} of {host}, which has the tunnel");
        Ok(through_member.await.with_context(context)?.0)
    }
}

impl Progress {
    pub fn id(&self) -> &LoginId {
        &self.at_start.id
    }

    pub fn is_of(&self, who: &str) -> bool {
        self.at_start.visitor.as_ref().is_some_and(|visitor| visitor.who == who)
    }

    pub fn news(&self, has_ended: bool) -> LoginNews {
        let lasted_ms = self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        LoginNews { lasted_ms, has_ended, ..self.at_start.clone() }
    }
}

/// Connects into one of this controller's tunnels. A box takes a grant only from `source`, the
/// controller's management address.
pub async fn dial(source: IpAddr, target: SocketAddr) -> Result<TcpStream> {
    let connecting = async {
        let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind(SocketAddr::new(source, 0))?;
        let stream = socket.connect(target).await?;
        keep_alive(&stream)?;
        Ok(stream)
    };
    step(connecting).await.with_context(|| format!("cannot connect to {target}"))
}

/// Has the kernel send small packets at once, and notice a peer that has gone. The probes are
/// frequent, since a box that has restarted says so only in answer to one. They go on for eleven
/// minutes, so that a login outlasts the loss of its tunnel.
pub fn keep_alive(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(10));
    let probes = probes.with_interval(Duration::from_secs(6)).with_retries(110);
    SockRef::from(stream).set_tcp_keepalive(&probes)
}

pub async fn step<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let no_answer = || format!("no answer within {} s", STEP_TIMEOUT.as_secs());
    timeout(STEP_TIMEOUT, work).await.ok().with_context(no_answer)?
}
