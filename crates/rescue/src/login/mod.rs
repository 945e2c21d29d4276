//! The rescue login: an OpenSSH sshd with its own config, host key and accounts. It accepts
//! connections only in the rescue namespace, where the tunnel ends.

mod acceptor;
pub mod drill;
mod fallback;
pub mod grant;
mod key_pair;
mod open_logins;
mod private_root;
pub mod programs;
mod recorded_shell;
mod recording;
mod reports;
pub mod shell;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

pub use acceptor::Acceptor;
use acceptor::{AcceptorReport, LoggedIn};
use anyhow::{Context as _, Result};
use grant::Gate;
use key_pair::KeyPair;
use nix::sys::signal::{SIGKILL, SIGTERM};
use open_logins::{OpenLogin, OpenLogins};
pub use reports::Uplink;
use reports::{Pending, Reports};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::sync::{Notify, watch};
use tokio::task::{JoinHandle, spawn_local};
use vsup_host::logging::output::Output;
use vsup_host::logging::warnings::Warnings;
use vsup_host::process::helper::Helper;
use vsup_host::process::{Identity, Reaper, find_program};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_host::store::writer::Writer;
use vsup_host::sys::clock;
use vsup_model::config::dirs::Dirs;
use vsup_model::journal::{Entry, Kind};
use vsup_model::login::{Key, Login, Port, Server};

use crate::kit::Programs;
use crate::wan::rescue_namespace::RescueNamespace;

const RECORD: Format = Format { kind: "login", version: 1 };
const HOST_KEY: Format = Format { kind: "host-key", version: 1 };
const RETRY_AFTER: Duration = Duration::from_secs(1);
const WARNING: &str = "login";
/// The name under which ssh looks up the host key of any rescue login.
pub const HOST_KEY_ALIAS: &str = "vsup-rescue";

/// The paths and shared facilities that the supervisor gives the rescue login.
pub struct Program {
    pub config: PathBuf,
    pub dirs: Dirs,
    pub programs: Rc<Programs>,
    pub reaper: Reaper,
    pub output: Rc<Output>,
    pub warnings: Rc<Warnings>,
    pub writer: Writer,
}

/// A request to serve the rescue login: its settings, and the tunnel's management IP and network
/// namespace in which to accept SSH connections.
#[derive(Clone)]
pub struct Offer {
    pub login: Login,
    pub address: IpAddr,
    pub rescue: Option<Rc<RescueNamespace>>,
    /// How to check the grants of the tunnel's controller, if the login takes operators.
    pub gate: Option<Gate>,
}

#[derive(Clone)]
enum Wanted {
    /// Leave the login as an earlier vsup left it, until that vsup's tunnel is adopted.
    AsFound,
    Serving(Offer),
    /// Accept no new logins, but leave the open ones running.
    Withdrawn,
    /// Accept no new logins and end the open ones, as when the tunnel is closed for good.
    Closed,
}

/// The stored record with which a restarted vsup takes over the running acceptor, the helper
/// process that accepts logins.
#[derive(Clone, Serialize, Deserialize)]
struct AcceptorRecord {
    process: Identity,
    address: SocketAddr,
    acceptor: Acceptor,
}

enum AcceptorState {
    Stopped,
    Running(Box<AcceptorRecord>),
    Failed(String),
}

impl AcceptorState {
    fn record(&self) -> Option<&AcceptorRecord> {
        let Self::Running(record) = self else { return None };
        Some(record)
    }
}

pub struct RescueLogin {
    wanted: watch::Sender<Wanted>,
    context: Rc<Context>,
    task: Option<JoinHandle<()>>,
}

struct Context {
    program: Program,
    record_file: Sealed,
    state: RefCell<AcceptorState>,
    host_key: RefCell<Option<KeyPair>>,
    /// The source address of the last test login (drill), and whether that login is left out of the
    /// journal.
    last_drill: Cell<Option<(IpAddr, bool)>>,
    /// A drill holds this lock while it logs in. Each drill writes its key to the same files, and
    /// an abandoned drill may still be running.
    drill_turn: tokio::sync::Mutex<()>,
    /// Signalled when there is cause to doubt that the box's sshd works.
    doubt: Notify,
    open_logins: RefCell<OpenLogins>,
    reports: Rc<Reports>,
}

pub fn find_sshd() -> Result<PathBuf> {
    find_program("sshd").context("the rescue login needs sshd; install openssh-server")
}

/// Whether someone is logged in to the vsup that has this `run_dir`.
pub fn is_anyone_in(run_dir: &Path) -> bool {
    OpenLogins::read(run_dir).any_is_open()
}

impl RescueLogin {
    /// Starts the task that manages the rescue login, and takes over the acceptor process if an
    /// earlier vsup left one running. Call this before the first `.await`: from then on the reaper
    /// can run, and would discard the exit status of a process that is not yet adopted.
    pub fn start(program: Program) -> Self {
        let record_file = Sealed::for_this_boot(RECORD, &program.dirs.run.join("login"));
        let record = record_file.read::<AcceptorRecord>().ok().flatten();
        let helper =
            record.as_ref().and_then(|record| Helper::adopt(&program.reaper, &record.process));
        let host_key = record.as_ref().map(|record| record.acceptor.host_key.clone()).into();
        let state = match record {
            Some(record) if helper.is_some() => AcceptorState::Running(record.into()),
            Some(_) | None => AcceptorState::Stopped,
        };
        let context = Rc::new(Context {
            open_logins: OpenLogins::read(&program.dirs.run).into(),
            reports: Reports::start(&program.dirs, program.writer.clone()),
            program,
            record_file,
            state: state.into(),
            host_key,
            last_drill: Cell::new(None),
            drill_turn: Default::default(),
            doubt: Notify::new(),
        });
        let (wanted, received) = watch::channel(Wanted::AsFound);
        spawn_local(context.clone().settle_doubts(received.clone()));
        Self { wanted, task: Some(spawn_local(context.clone().serve(helper, received))), context }
    }

    pub fn offer(&self, offer: Option<Offer>) {
        self.want(offer.map_or(Wanted::Withdrawn, Wanted::Serving));
    }

    /// Says through which tunnel the controller can be told of logins, if through any.
    pub fn report_through(&self, uplink: Option<Uplink>) {
        self.context.reports.set_uplink(uplink);
    }

    /// Ends each open login whose key has none of the `allowed` fingerprints.
    pub fn end_logins_except(&self, allowed: &BTreeSet<String>) {
        for fingerprint in self.context.open_logins.borrow_mut().end_except(allowed) {
            let text = format!("ended a rescue login with the withdrawn key {fingerprint}");
            self.context.program.output.record(Entry::new(clock::wall(), Kind::Login, text));
        }
    }

    /// Stops taking logins, and ends the open ones too.
    pub fn close(&self) {
        self.want(Wanted::Closed);
    }

    /// Drops the host key from memory, so that it is not reused after the box has taken another
    /// branch's identity. Also ends the logins that are still open under the earlier identity.
    pub fn forget_host_key(&self) {
        self.context.host_key.take();
        self.context.reports.forget();
        let _ = self.context.record_file.remove();
        self.close();
    }

    pub async fn finish(&mut self) {
        // Replace the sender: dropping the old one tells the task to close the login.
        self.wanted = watch::Sender::new(Wanted::Closed);
        if let Some(task) = self.task.take() {
            let _ = task.await;
        }
        self.context.reports.finish();
    }

    /// Returns the rescue login's port and public host key, to send to the controller. They are
    /// known before the process that accepts logins has started, so no alarm has to wait for that
    /// process.
    pub fn server(&self) -> Option<Server> {
        let Wanted::Serving(offer) = &*self.wanted.borrow() else { return None };
        let (_, acceptor) = self.context.settings(offer).ok()?;
        let operators = acceptor.gate.is_some();
        Some(Server { port: offer.login.port, host_key: acceptor.host_key.public, operators })
    }

    fn want(&self, new: Wanted) {
        self.wanted.send_if_modified(|old| {
            let is_same = match (&*old, &new) {
                (Wanted::Serving(old), Wanted::Serving(new)) => {
                    let namespace = |offer: &Offer| offer.rescue.as_ref().map(Rc::as_ptr);
                    (&old.login, &old.gate, old.address, namespace(old))
                        == (&new.login, &new.gate, new.address, namespace(new))
                }
                (Wanted::Withdrawn, Wanted::Withdrawn) | (Wanted::Closed, Wanted::Closed) => true,
                _ => false,
            };
            *old = new;
            !is_same
        });
    }
}

impl Context {
    async fn serve(
        self: Rc<Self>,
        mut helper: Option<Helper<Acceptor>>,
        mut wanted: watch::Receiver<Wanted>,
    ) {
        // An acceptor taken over from an earlier vsup already has its socket in that vsup's rescue
        // namespace, so it may be kept if its settings match. After any later change of the wanted
        // state, the acceptor is restarted, because the namespace may be a new one.
        let mut is_adopted = true;
        loop {
            let now = wanted.borrow_and_update().clone();
            let keeping = async {
                loop {
                    let Err(error) = self.keep(&mut helper, &now, is_adopted).await;
                    self.stop(&mut helper, SIGKILL).await;
                    self.state.replace(AcceptorState::Failed(format!("{error:#}")));
                    self.program.warnings.set(WARNING, Some(format!("no rescue login: {error:#}")));
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            };
            let changed = tokio::select! {
                biased;
                changed = wanted.changed() => changed,
                () = self.program.programs.changed() => Ok(()),
                () = keeping => Ok(()),
            };
            is_adopted &= matches!(now, Wanted::AsFound);
            if changed.is_err() {
                return self.stop(&mut helper, SIGTERM).await;
            }
        }
    }

    /// Starts or stops the acceptor to match the wanted state, and then watches it until it fails.
    async fn keep(
        &self,
        helper: &mut Option<Helper<Acceptor>>,
        wanted: &Wanted,
        is_adopted: bool,
    ) -> Result<Infallible> {
        match wanted {
            Wanted::AsFound => {}
            Wanted::Withdrawn => self.stop(helper, SIGKILL).await,
            Wanted::Closed => self.stop(helper, SIGTERM).await,
            Wanted::Serving(offer) => {
                let address = SocketAddr::new(offer.address, offer.login.port.get());
                let (rescue, acceptor) = self.settings(offer)?;
                let is_same = |record: &AcceptorRecord| {
                    record.address == address && record.acceptor == acceptor
                };
                let is_running_as_wanted =
                    is_adopted && self.state.borrow().record().is_some_and(is_same);
                if !is_running_as_wanted {
                    self.stop(helper, SIGKILL).await;
                    let listener = listen(rescue, address).await?;
                    let started = Helper::spawn(
                        &self.program.reaper,
                        &acceptor,
                        OwnedFd::from(listener).into(),
                    )?;
                    let record = AcceptorRecord {
                        process: helper.insert(started).process.clone(),
                        address,
                        acceptor,
                    };
                    if let Err(error) = self.record_file.write(&record) {
                        tracing::warn!("this login cannot be adopted: {error:#}");
                    }
                    self.state.replace(AcceptorState::Running(record.into()));
                    self.fall_back_unless_sshd_runs().await;
                }
            }
        }
        self.program.warnings.set(WARNING, None);
        let Some(helper) = helper else { return std::future::pending().await };
        loop {
            self.log(helper.next_report().await?);
        }
    }

    /// Stops the process that accepts logins, with `signal`. SIGKILL leaves the open logins
    /// running, and SIGTERM ends them too.
    async fn stop(&self, helper: &mut Option<Helper<Acceptor>>, signal: nix::sys::signal::Signal) {
        if signal == SIGTERM {
            self.open_logins.borrow_mut().end_all();
        }
        if let Some(running) = helper {
            // Kill the connections that have not logged in yet. They would be checked against the
            // keys of the acceptor that is stopping, and nothing would report their login.
            for sshd in running.freeze() {
                if !self.open_logins.borrow().contains(&sshd) {
                    sshd.kill_group();
                }
            }
            running.end(signal).await;
            while let Ok(report) = running.next_report().await {
                self.log(report);
            }
            let _ = self.record_file.remove();
        }
        *helper = None;
        self.state.replace(AcceptorState::Stopped);
    }

    fn settings<'a>(&self, offer: &'a Offer) -> Result<(&'a RescueNamespace, Acceptor)> {
        let rescue = offer.rescue.as_deref().context("there is no rescue namespace")?;
        let programs = &self.program.programs;
        let own = find_sshd().inspect_err(|error| _ = programs.fall_back(error));
        let kit = programs.kit();
        let acceptor = Acceptor {
            sshd: if kit.is_some() { "/bin/sshd".into() } else { own? },
            tools: kit.clone().or(programs.spare()),
            kit,
            keys: offer.login.keys.clone(),
            host_key: self.host_key()?,
            config: self.program.config.clone(),
            gate: offer.gate.clone(),
            spool: offer.login.record.then(|| self.reports.spool.clone()),
        };
        Ok((rescue, acceptor))
    }

    /// Returns the stored host key, or else generates and stores a new one. If the disk fails,
    /// there is a new key at each boot. Logins still work then, because the controller is told the
    /// current key.
    fn host_key(&self) -> Result<KeyPair> {
        let mut known = self.host_key.borrow_mut();
        let file = Sealed::durable(HOST_KEY, &self.program.dirs.state.join("host-key"));
        if let Some(key) = known.take().or_else(|| file.read().ok()?) {
            return Ok(known.insert(key).clone());
        }
        let key = known.insert(KeyPair::generate()?).clone();
        let stored = key.clone();
        self.program.writer.submit("host-key", move || file.write(&stored));
        Ok(key)
    }

    fn log(&self, report: AcceptorReport) {
        match report {
            AcceptorReport::LoggedIn(login) => self.note_login(login),
            AcceptorReport::LoggedOut { id, lasted } => self.reports.note_end(&id, lasted),
            AcceptorReport::RecordingFailed { id, reason } => {
                tracing::warn!("the recording of the login {id} is incomplete: {reason}");
                self.reports.note_recording_problem(&id, reason);
            }
            AcceptorReport::NoLogin { from, reason } => {
                tracing::info!("no rescue login from {}: {reason}", from.ip());
                let is_drill = self.last_drill.get().is_some_and(|(own, _)| own == from.ip());
                if !is_drill {
                    self.doubt.notify_one();
                }
            }
        }
    }

    /// Writes a login to the journal and, unless it is a drill's, tracks it and has it reported to
    /// the controller.
    fn note_login(&self, login: LoggedIn) {
        let LoggedIn { id, from, fingerprint, operator, sshd, started, is_recorded } = login;
        let from = from.ip();
        let state = self.state.borrow();
        let record = state.record();
        let mut keys = record.iter().flat_map(|record| record.acceptor.keys.iter());
        let owner = keys.find(|key| Some(key.fingerprint()) == fingerprint);
        let is_unlisted = owner.is_none() && operator.is_none();
        let is_drill = is_unlisted && self.last_drill.get() == Some((from, false));
        let comment = match owner {
            Some(key) => key.comment(),
            None if is_unlisted && self.last_drill.get() == Some((from, true)) => return,
            None if is_drill => "(a drill)",
            None => "",
        };
        let key = fingerprint.as_ref().map(|key| format!("{key} {comment}").trim_end().to_owned());
        let text = match (&key, operator) {
            (Some(key), _) => format!("rescue login from {from} with key {key}"),
            (None, who) => format!("rescue login through {from} by {}", who.unwrap_or_default()),
        };
        self.program.output.record(Entry::new(clock::wall(), Kind::Login, text));
        if is_drill {
            return;
        }
        if let Some(sshd) = sshd.clone() {
            self.open_logins.borrow_mut().add(OpenLogin { sshd, fingerprint });
        }
        // The one-time key of a drill that an earlier vsup ran also comes from the box itself.
        if !(is_unlisted && record.is_some_and(|record| record.address.ip() == from)) {
            self.reports.add(Pending::new(id, from, key, sshd, started, is_recorded));
        }
    }
}

/// Returns the ssh arguments for logging in as root at `address` and `port`, trusting only
/// `host_key`.
fn ssh_options(address: IpAddr, port: Port, host_key: &Key) -> Vec<String> {
    let target = [format!("-p{}", port.get()), format!("root@{address}")];
    trust_options(host_key).into_iter().chain(target).collect()
}

pub fn trust_options(host_key: &Key) -> [String; 5] {
    let trust = [
        format!("HostKeyAlias={HOST_KEY_ALIAS}"),
        format!("KnownHostsCommand=/bin/echo {HOST_KEY_ALIAS} {}", host_key.without_comment()),
        "StrictHostKeyChecking=yes".into(),
        "UserKnownHostsFile=/dev/null".into(),
        "GlobalKnownHostsFile=/dev/null".into(),
    ];
    trust.map(|option| format!("-o{option}"))
}

/// Opens the TCP socket that listens for rescue logins at `address`, on the management IP inside
/// the rescue namespace. Only the tunnel can reach that socket.
pub async fn listen(
    rescue: &RescueNamespace,
    address: SocketAddr,
) -> Result<std::net::TcpListener> {
    let bind = || -> std::io::Result<_> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        // Allow the bind while the management IP is not assigned, as happens between two tunnels.
        socket.set_freebind_v4(true)?;
        socket.bind(&address.into())?;
        socket.listen(128).map(|()| socket.into())
    };
    let listener =
        rescue.namespace.within(bind).with_context(|| format!("cannot listen on {address}"))?;
    rescue.keep_port(address.ip(), address.port()).await.map(|()| listener)
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(RECORD, AcceptorRecord);
    vsup_testing::assert_samples_open_whole!(HOST_KEY, KeyPair);
}
