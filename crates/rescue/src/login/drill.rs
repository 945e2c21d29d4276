//! The last step of a drill (a test of the rescue path): gets a shell through the rescue login. If
//! no rescue login is offered, checks instead that the box's own SSH port answers.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use nix::fcntl::OFlag;
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncReadExt;
use tokio::net::TcpSocket;
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout};
use vsup_host::process::Launch;
use vsup_model::failure::Exit;
use vsup_model::login::Trial;

use super::acceptor::{CONFIG, DIRECTORY, DRILL_KEYS, write_private};
use super::key_pair::KeyPair;
use super::shell::NO_SHELL;
use super::{AcceptorState, Context, Offer, RescueLogin, Wanted, ssh_options};
use crate::kit::view;
use crate::net::namespace;
use crate::wan::rescue_namespace::{PROBE_PORTS, RescueNamespace};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const BANNER_TIMEOUT: Duration = Duration::from_secs(3);
/// The exit status that proves that the test login got a shell. The test key's forced command exits
/// with this status, which ssh does not use for its own errors.
const PROOF: i32 = 42;

impl RescueLogin {
    /// Tests that an engineer could log in at the management IP `address`: through the rescue login
    /// if it is offered, and otherwise by reading the banner of the box's own SSH server. `caller`
    /// is an address on the controller's side of the tunnel, from which the banner check appears to
    /// come.
    pub fn drill(
        &self,
        rescue: Option<Rc<RescueNamespace>>,
        address: IpAddr,
        caller: IpAddr,
        is_quiet: bool,
    ) -> impl Future<Output = Trial> + use<> {
        let wanted = self.wanted.borrow().clone();
        let context = self.context.clone();
        async move {
            let describe = |error| format!("{error:#}");
            if let Wanted::Serving(offer) = wanted {
                let tried = context.test_login(&offer, is_quiet).await;
                return tried
                    .map_or_else(|error| Trial::Failed(describe(error)), |()| Trial::Shell);
            }
            let tried =
                timeout(BANNER_TIMEOUT, read_banner(rescue.as_deref(), address, caller)).await;
            let tried = tried.unwrap_or_else(|_| Err(anyhow!("no answer; is it filtered?")));
            match tried {
                Ok(()) => Trial::BoxAnswers,
                Err(error) => Trial::BoxBlocked(describe(error)),
            }
        }
    }
}

/// A key file for one test login, in the acceptor's in-memory directory. The file is deleted when
/// this value is dropped.
struct Temporary(PathBuf);

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl Context {
    pub(super) async fn log_in_once(&self, offer: &Offer) -> Result<()> {
        let tried = timeout(LOGIN_TIMEOUT, self.log_in(offer)).await;
        let tried =
            tried.unwrap_or_else(|_| Err(anyhow!("no shell within {} s", LOGIN_TIMEOUT.as_secs())));
        let Err(error) = tried else { return Ok(()) };
        if self.program.programs.kit().is_some() {
            return Err(error);
        }
        // If sshd cannot run, ssh reports only a closed connection. Check both programs, to report a
        // more useful reason.
        Err(super::programs::require_both(&self.program.reaper).await.err().unwrap_or(error))
    }

    async fn log_in(&self, offer: &Offer) -> Result<()> {
        let (rescue, acceptor) = self.settings(offer)?;
        let directory = self.await_acceptor().await?;
        rescue.keep_answers_from(offer.address, offer.login.port.get()).await?;
        let key = KeyPair::generate()?;
        let address = offer.address;
        let [private, authorized] =
            ["drill", DRILL_KEYS].map(|name| Temporary(directory.join(name)));
        write_private(&private.0, key.private.reveal())?;
        write_private(
            &authorized.0,
            &format!("restrict,pty,from=\"{address}\",command=\"exit {PROOF}\" {}\n", key.public),
        )?;

        // Run ssh chrooted into the login helper's private root, which has its own `/etc/passwd`.
        // ssh needs a user account, and the box's accounts may be broken.
        let mut ssh = view::in_root(directory.ancestors().nth(2).context("no root")?, "ssh");
        let options =
            ["-Fnone", "-tt", "-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oLogLevel=error"];
        ssh.arguments.extend(options.map(String::from));
        ssh.arguments.push(format!("-i{DIRECTORY}/drill"));
        ssh.arguments.extend(ssh_options(address, offer.login.port, &acceptor.host_key.public));
        let (said, said_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        let mut launch = Launch::helper();
        launch.output = Some(Arc::new(said_end.into()));
        let exit =
            rescue.namespace.run(launch.run(&self.program.reaper, &ssh, LOGIN_TIMEOUT)).await?;
        drop(launch);
        let mut words = Vec::new();
        pipe::Receiver::from_owned_fd(said)?.take(1024).read_to_end(&mut words).await?;
        let words =
            String::from_utf8_lossy(&words).split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(exit == Exit::Code(PROOF), "ssh got no shell ({exit}): {words}");
        // The kit's shell does not show that the box's own programs work.
        ensure!(acceptor.kit.is_some() || !words.contains(NO_SHELL), NO_SHELL);
        Ok(())
    }

    /// Waits until the acceptor (the helper process that accepts logins) has written sshd's files.
    /// Returns their directory, as seen from this process.
    async fn await_acceptor(&self) -> Result<PathBuf> {
        loop {
            match &*self.state.borrow() {
                AcceptorState::Failed(why) => bail!("{why}"),
                AcceptorState::Stopped => {}
                AcceptorState::Running(record)
                    if record.acceptor.kit != self.program.programs.kit() => {}
                AcceptorState::Running(record) => {
                    let directory =
                        PathBuf::from(format!("/proc/{}/root{DIRECTORY}", record.process.pid));
                    if directory.join(CONFIG).exists() {
                        return Ok(directory);
                    }
                }
            }
            sleep(Duration::from_millis(5)).await;
        }
    }
}

/// Reads the banner of the box's own SSH server. The connection comes from the rescue namespace and
/// the caller's address, so that the box's firewall and routes treat it as they would an engineer.
async fn read_banner(
    rescue: Option<&RescueNamespace>,
    address: IpAddr,
    caller: IpAddr,
) -> Result<()> {
    let target = SocketAddr::new(address, PROBE_PORTS.0);
    let source = SocketAddr::new(caller, PROBE_PORTS.1);
    let open = || Socket::new(Domain::for_address(target), Type::STREAM.nonblocking(), None);
    let socket = namespace::within(rescue.map(|rescue| &rescue.namespace), open)?;
    if rescue.is_some() {
        socket.set_ip_transparent_v4(true)?;
        // Close with a reset, which leaves no TIME_WAIT state, since the next drill uses the same
        // ports.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.bind(&source.into())?;
    }
    let mut stream = TcpSocket::from_std_stream(socket.into()).connect(target).await?;
    let mut banner = [0; 4];
    stream.read_exact(&mut banner).await.context("it hangs up")?;
    ensure!(&banner == b"SSH-", "what answers is no SSH server");
    Ok(())
}
