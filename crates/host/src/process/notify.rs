//! Both ends of the sd_notify protocol.

use std::cell::RefCell;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{self, ControlMessageOwned, MsgFlags, UnixCredentials, sockopt};
use tokio::io::Interest;
use tokio::net::UnixDatagram;
use vsup_model::notice::Notice;

use crate::store::atomic::Durability;
use crate::store::{atomic, held};

/// The most file descriptors that the kernel passes in one message.
const MAX_DESCRIPTORS: usize = 253;

/// The socket that receives one service's sd_notify messages.
pub struct Listener {
    path: PathBuf,
    socket: RefCell<Rc<UnixDatagram>>,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), socket: Rc::new(Self::socket_at(path)?).into() })
    }

    /// Binds a world-writable socket, because a daemon may drop privileges before it notifies.
    /// Access is controlled instead by checking the sender of each message.
    fn socket_at(path: &Path) -> Result<UnixDatagram> {
        if let Some(parent) = path.parent() {
            atomic::make_dir(parent, 0o755, Durability::ThisBoot)?;
        }
        let bind = || -> io::Result<UnixDatagram> {
            atomic::remove_if_present(path)?;
            let listener = UnixDatagram::bind(path)?;
            socket::setsockopt(&listener, sockopt::PassCred, &true)?;
            std::fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
            Ok(listener)
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// Waits for the next sd_notify message from a sender that `trusted` accepts, and returns the
    /// notices in it. Safe to cancel.
    pub async fn next(&self, trusted: impl Fn(UnixCredentials) -> bool) -> Vec<Notice> {
        let mut losses = held::run_dir_losses();
        loop {
            // Yield, so that a flood of messages cannot starve other tasks.
            tokio::task::yield_now().await;
            let socket = self.socket.borrow().clone();
            let received = tokio::select! {
                received = socket.async_io(Interest::READABLE, || self.receive(&trusted)) => received,
                _ = losses.changed() => {
                    if !self.path.exists() && let Ok(new) = Self::socket_at(&self.path) {
                        self.socket.replace(new.into());
                    }
                    continue;
                }
            };
            match received {
                Ok(notices) if notices.is_empty() => {}
                Ok(notices) => return notices,
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Reads one message, or fails if none is waiting. Closes any file descriptors sent with it,
    /// because vsup has no descriptor store.
    pub fn receive(&self, trusted: impl Fn(UnixCredentials) -> bool) -> io::Result<Vec<Notice>> {
        let mut text = [0; 4096];
        // Leave room for the most descriptors possible. If the control data were truncated, the
        // sender's credentials could not be read.
        let mut control = nix::cmsg_space!(UnixCredentials, [RawFd; MAX_DESCRIPTORS]);
        let mut parts = [IoSliceMut::new(&mut text)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let message = socket::recvmsg::<()>(
            self.socket.borrow().as_raw_fd(),
            &mut parts,
            Some(&mut control),
            flags,
        )?;
        let mut sender = None;
        for control in message.cmsgs().into_iter().flatten() {
            match control {
                ControlMessageOwned::ScmCredentials(credentials) => sender = Some(credentials),
                ControlMessageOwned::ScmRights(descriptors) => {
                    for fd in descriptors {
                        let _ = nix::unistd::close(fd);
                    }
                }
                _ => {}
            }
        }
        let length = message.bytes;
        Ok(if sender.is_some_and(trusted) { Notice::all_in(&text[..length]) } else { Vec::new() })
    }
}

/// The sd_notify socket of the init system that started vsup, if it provided one.
pub struct Init(Option<(std::os::unix::net::UnixDatagram, SocketAddr)>);

impl Init {
    pub fn from_environment() -> Self {
        let connect = || {
            let name = std::env::var("NOTIFY_SOCKET").ok()?;
            let address = match name.strip_prefix('@') {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(&name),
            };
            let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
            socket.set_nonblocking(true).ok()?;
            Some((socket, address.ok()?))
        };
        Self(connect())
    }

    pub fn listens(&self) -> bool {
        self.0.is_some()
    }

    pub fn tell(&self, message: &str) {
        if let Some((socket, address)) = &self.0 {
            let _ = socket.send_to_addr(message.as_bytes(), address);
        }
    }

    /// How often to send `WATCHDOG=1` to the init system. `None` if the watchdog is off.
    pub fn watchdog_period(&self) -> Option<Duration> {
        let variable = |name| std::env::var(name).ok()?.parse::<u64>().ok();
        let meant_for_us =
            variable("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let micros = variable("WATCHDOG_USEC").filter(|micros| *micros > 0 && meant_for_us)?;
        Some(Duration::from_micros(micros) / 3)
    }
}
