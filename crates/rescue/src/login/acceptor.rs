//! The acceptor: the helper process that accepts rescue login connections and hands each to
//! `sshd -i`. It runs in [a private mount namespace](super::private_root).

use std::fs::{self, File};
use std::io::Write;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use vsup_host::process::helper::Job;
use vsup_host::process::{Identity, Launch, Reaper};
use vsup_host::sys::clock;
use vsup_model::config::command::Command;
use vsup_model::login::Keys;
use vsup_model::login_report::LoginId;

use super::grant::{Gate, Grant};
use super::key_pair::KeyPair;
use super::{private_root, recording, shell};
use crate::kit::Kit;

/// The directory of sshd's files. It exists only in the helper's mount namespace.
pub const DIRECTORY: &str = "/etc/vsup-login";
pub const DRILL_KEYS: &str = "drill_keys";
pub const CONFIG: &str = "sshd_config";
/// How many connections may be waiting to authenticate. Others wait in the kernel's queue.
const MAX_STARTUPS: usize = 16;
/// How often, during a login, sshd's private `/run` gets links to new entries of the box's `/run`.
/// A forwarded connection can then reach a socket in a directory that was created after the login.
const REFRESH_EVERY: Duration = Duration::from_secs(1);
const SETTINGS: &str = include_str!("sshd_config");
/// The options with which sshd asks for no key. They are given only for a connection whose grant
/// has been checked.
const FOR_A_GRANT: [&str; 4] = [
    "-oAuthenticationMethods=any",
    "-oPermitRootLogin=yes",
    "-oPasswordAuthentication=yes",
    "-oPermitEmptyPasswords=yes",
];

/// The settings of the helper process that accepts rescue logins. The process gets the listening
/// socket as its standard input.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acceptor {
    pub sshd: PathBuf,
    pub keys: Keys,
    pub host_key: KeyPair,
    /// vsup's config file, for `vsup` commands in the shell.
    pub config: PathBuf,
    /// Set if the controller may let operators in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    /// The directory of the recordings, if shells are recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spool: Option<PathBuf>,
    /// The kit that `sshd` is in, if it is not the box's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kit: Option<Kit>,
    /// The kit that has a shell and tools, for when the box's do not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Kit>,
}

/// A login, as the acceptor reports it. The last release's acceptor, which a new vsup may adopt,
/// leaves out the fields that have a default.
#[derive(Serialize, Deserialize)]
pub struct LoggedIn {
    #[serde(default = "new_id")]
    pub id: LoginId,
    pub from: SocketAddr,
    /// The fingerprint of the listed key that was used.
    pub fingerprint: Option<String>,
    /// The operator whom the controller let in.
    #[serde(default)]
    pub operator: Option<String>,
    /// The login's sshd, which leads the process group of the login.
    #[serde(default)]
    pub sshd: Option<Identity>,
    /// When the login started, as the time since the box booted.
    #[serde(default = "clock::since_boot")]
    pub started: Duration,
    #[serde(default)]
    pub is_recorded: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AcceptorReport {
    LoggedIn(LoggedIn),
    LoggedOut {
        id: LoginId,
        lasted: Duration,
    },
    RecordingFailed {
        id: LoginId,
        reason: String,
    },
    /// A connection ended with no login. `reason` is the last thing that sshd said, or why sshd
    /// could not be run.
    NoLogin {
        from: SocketAddr,
        reason: String,
    },
}

impl Job for Acceptor {
    const NAME: &str = "vsup-login";
    const VARIABLE: &str = "VSUP_LOGIN";
    type Report = AcceptorReport;

    async fn run(self) -> Result<()> {
        let listener =
            TcpListener::from_std(std::io::stdin().as_fd().try_clone_to_owned()?.into())?;
        let reaper = Reaper::start()?;
        let mut terminate = signal(SignalKind::terminate())?;
        let box_mounts = File::open("/proc/self/ns/mnt")?;
        let box_root = File::open("/")?;
        let through_proc =
            |file: &File| format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        self.make_files().context("cannot make its own files")?;
        let mut options = Vec::new();
        // Offer SFTP, chrooted to the box's root directory. sshd's built-in SFTP server needs none
        // of the box's accounts or programs. Do so only if nobody but root can write to that
        // directory: otherwise sshd refuses the chroot, which would break shell logins too.
        if box_root.metadata().is_ok_and(|root| root.uid() == 0 && root.mode() & 0o022 == 0) {
            options.push(format!("-oChrootDirectory={}", through_proc(&box_root)));
            options.push("-oSubsystem=sftp internal-sftp".into());
        }
        let mut sshd = Command::new(
            self.sshd.to_string_lossy(),
            &["-i", "-e", "-f", &format!("{DIRECTORY}/{CONFIG}")],
        );
        sshd.arguments.extend(options);
        let mounts = through_proc(&box_mounts);
        let connections = Rc::new(Connections { acceptor: self, reaper, sshd, mounts });

        let startups = Arc::new(Semaphore::new(MAX_STARTUPS));
        let mut sessions = JoinSet::new();
        loop {
            let accepted =
                async { (startups.clone().acquire_owned().await, listener.accept().await) };
            let (startup, accepted) = tokio::select! {
                accepted = accepted => accepted,
                Some(()) = async { sessions.join_next().await.map(drop) } => continue,
                _ = terminate.recv() => break,
            };
            let Ok((stream, from)) = accepted else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let connections = connections.clone();
            sessions.spawn_local(async move {
                if let Err(error) = connections.serve(stream, from, startup).await {
                    Self::report(AcceptorReport::NoLogin { from, reason: format!("{error:#}") });
                }
            });
        }
        sessions.shutdown().await;
        Ok(())
    }
}

impl Acceptor {
    fn make_files(&self) -> Result<()> {
        if let Some(kit) = &self.kit {
            kit.enter()?;
        }
        private_root::enter()?;
        fs::create_dir(DIRECTORY)?;
        let shell = format!("/proc/{}/exe", std::process::id());
        // sshd lets root in without a key only if root's password is empty, and only with the
        // options of `FOR_A_GRANT`.
        let password = if self.gate.is_some() { "" } else { "*" };
        let keys: String = self.keys.iter().map(|key| key.without_comment() + "\n").collect();
        for (path, text) in [
            (
                "/etc/passwd".into(),
                &*format!("root:{password}:0:0::/root:{shell}\nsshd:*:65534:65534::/:/\n"),
            ),
            // Without this file, sshd complains on the user's terminal.
            ("/var/log/lastlog".into(), ""),
            ("/etc/group".into(), "root:*:0:\ntty:*:5:\n"),
            (format!("{DIRECTORY}/host_key"), self.host_key.private.reveal()),
            (format!("{DIRECTORY}/keys"), &keys),
            // Write sshd's config last, since a test login (a drill) takes its presence to mean
            // that all files are ready.
            (format!("{DIRECTORY}/{CONFIG}"), SETTINGS),
        ] {
            write_private(path, text)?;
        }
        Ok(())
    }
}

pub fn write_private(path: impl Into<PathBuf>, text: &str) -> std::io::Result<()> {
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path.into())?
        .write_all(text.as_bytes())
}

/// A login's TCP connection, which is shut down when this value is dropped, as when the helper is
/// told to stop. The shutdown also ends the connection for sshd, which has its own descriptor.
struct Connection(std::net::TcpStream);

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// What the acceptor needs to serve each connection.
struct Connections {
    acceptor: Acceptor,
    reaper: Reaper,
    sshd: Command,
    /// The path of the box's mount namespace.
    mounts: String,
}

impl Connections {
    /// Runs sshd for one connection, and reports a successful login and its end. Fails with sshd's
    /// last log line if nobody logged in. `startup` is this connection's slot among the limited
    /// number of unauthenticated ones, and is released once the client has authenticated.
    async fn serve(
        &self,
        mut stream: TcpStream,
        from: SocketAddr,
        startup: impl Sized,
    ) -> Result<()> {
        let grant = match &self.acceptor.gate {
            Some(gate) => gate.admit(&mut stream).await?,
            None => None,
        };
        let id = grant.as_ref().map_or_else(new_id, |grant| grant.id.clone());
        let started = clock::since_boot();
        let is_drill = from.ip() == stream.local_addr()?.ip();
        let spool = self.acceptor.spool.clone().filter(|_| !is_drill);
        let recording = spool.map(|directory| recording::Settings {
            id: id.clone(),
            directory,
            started,
            acceptor_pid: std::process::id(),
        });
        let sshd = self.sshd_for(grant.as_ref(), recording.as_ref())?;

        private_root::refresh().await;
        let connection = Connection(stream.into_std()?);
        connection.0.set_nonblocking(false)?;
        let (log, log_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        let mut launch = Launch::helper();
        launch.input = Some(Arc::new(std::os::fd::OwnedFd::from(connection.0.try_clone()?).into()));
        launch.output = launch.input.clone();
        launch.errors = Some(Arc::new(log_end.into()));
        let (mut child, executed) = launch.spawn(&self.reaper, &sshd)?;
        drop(launch);
        executed.await?;

        let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(log)?).split(b'\n');
        let mut startup = Some(startup);
        let mut last_words = String::new();
        let mut refreshes = tokio::time::interval(REFRESH_EVERY);
        loop {
            let line = tokio::select! {
                biased;
                Ok(Some(line)) = lines.next_segment() => String::from_utf8_lossy(&line).into_owned(),
                _ = child.wait() => break,
                _ = refreshes.tick() => {
                    private_root::refresh().await;
                    continue;
                }
            };
            // sshd reports a login only in this line, which has not changed since OpenSSH 6.3. For
            // a key, the line ends in the key's fingerprint.
            if line.starts_with("Accepted ") && startup.take().is_some() {
                let last_word = line.split_whitespace().next_back().map(String::from);
                Acceptor::report(AcceptorReport::LoggedIn(LoggedIn {
                    id: id.clone(),
                    from,
                    fingerprint: last_word.filter(|_| grant.is_none()),
                    operator: grant.as_ref().map(|grant| grant.who.clone()),
                    sshd: child.identity(),
                    started,
                    is_recorded: recording.is_some(),
                }));
            }
            last_words = line.trim().chars().take(200).collect();
        }
        anyhow::ensure!(startup.is_none(), last_words);
        if !is_drill {
            let lasted = clock::since_boot().saturating_sub(started);
            Acceptor::report(AcceptorReport::LoggedOut { id, lasted });
        }
        Ok(())
    }

    fn sshd_for(
        &self,
        grant: Option<&Grant>,
        recording: Option<&recording::Settings>,
    ) -> Result<Command> {
        let mut sshd = self.sshd.clone();
        let variables = shell::variables(
            &self.mounts,
            &self.acceptor.config,
            self.acceptor.tools.as_ref(),
            recording,
        )?;
        sshd.arguments.push(format!("-oSetEnv={variables}"));
        if grant.is_some() {
            sshd.arguments.extend(FOR_A_GRANT.map(String::from));
        }
        Ok(sshd)
    }
}

fn new_id() -> LoginId {
    fastrand::u64(..).into()
}
