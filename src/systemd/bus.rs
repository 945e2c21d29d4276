//! A D-Bus client that connects directly to systemd, over the socket that `systemctl` uses. It
//! needs no bus daemon, so it works early in the boot and when the bus daemon is broken.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;
use zbus::{DeserializeDict, OwnedObjectPath, Type};

use super::message;
use super::message::Message;

const SOCKET: &str = "/run/systemd/private";
const MANAGER: (&str, &str) = ("/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager");
const PROPERTIES: &str = "org.freedesktop.DBus.Properties";
/// The D-Bus interface common to all units. systemd announces one change of a service in two
/// signals: first for the `Service` interface, and last for this one.
const UNIT: &str = "org.freedesktop.systemd1.Unit";
/// How long to wait for a reply, which is as long as `systemctl` waits.
const REPLY_TIMEOUT: Duration = Duration::from_secs(25);

/// A unit's properties from one message. A property that the message lacks is `None`.
#[derive(Debug, DeserializeDict, Type)]
#[zbus(signature = "a{sv}", rename_all = "PascalCase")]
pub struct Update {
    pub active_state: Option<String>,
    pub sub_state: Option<String>,
    pub active_enter_timestamp_monotonic: Option<u64>,
    #[zbus(rename = "InvocationID")]
    pub invocation_id: Option<Vec<u8>>,
    pub job: Option<(u32, OwnedObjectPath)>,
    #[zbus(rename = "Type")]
    pub service_type: Option<String>,
    pub result: Option<String>,
    #[zbus(rename = "MainPID")]
    pub main_pid: Option<u32>,
    pub exec_main_code: Option<i32>,
    pub exec_main_status: Option<i32>,
    #[zbus(rename = "NRestarts")]
    pub restarts: Option<u32>,
    pub condition_result: Option<bool>,
    pub condition_timestamp_monotonic: Option<u64>,
}

impl Update {
    pub fn is_up(&self) -> bool {
        let is_down = ["inactive", "failed", "deactivating"].map(Some);
        let awaits_restart =
            self.sub_state.as_ref().is_some_and(|state| state.contains("auto-restart"));
        !is_down.contains(&self.active_state.as_deref()) && !awaits_restart
    }

    pub fn has_job(&self) -> bool {
        self.job.as_ref().is_some_and(|(id, _)| *id != 0)
    }
}

/// How a unit is installed, and its dependencies. systemd sends no signal when these change.
#[derive(DeserializeDict, Type)]
#[zbus(signature = "a{sv}", rename_all = "PascalCase")]
pub struct Links {
    pub id: Option<String>,
    pub load_state: Option<String>,
    pub unit_file_state: Option<String>,
    #[zbus(rename = "Type")]
    pub service_type: Option<String>,
    pub bus_name: Option<String>,
    pub wanted_by: Option<Vec<String>>,
    pub required_by: Option<Vec<String>>,
    pub triggers: Option<Vec<String>>,
    pub triggered_by: Option<Vec<String>>,
    pub binds_to: Option<Vec<String>>,
    pub requires: Option<Vec<String>>,
    pub requisite: Option<Vec<String>>,
    pub part_of: Option<Vec<String>>,
    pub bound_by: Option<Vec<String>>,
    pub requisite_of: Option<Vec<String>>,
    pub consists_of: Option<Vec<String>>,
}

impl Links {
    /// The units whose stop also stops this one.
    pub fn stops_with(&self) -> Vec<String> {
        let lists = [&self.binds_to, &self.requires, &self.requisite, &self.part_of];
        lists.into_iter().flatten().flatten().cloned().collect()
    }

    /// The units that a stop of this one also stops.
    pub fn takes_down(&self) -> Vec<String> {
        let lists = [&self.bound_by, &self.required_by, &self.requisite_of, &self.consists_of];
        lists.into_iter().flatten().flatten().cloned().collect()
    }
}

#[derive(DeserializeDict, Type)]
#[zbus(signature = "a{sv}", rename_all = "PascalCase")]
pub struct Environment {
    pub environment: Option<Vec<String>>,
    /// The path of each env file, and whether the file may be missing.
    pub environment_files: Option<Vec<(String, bool)>>,
}

pub enum Signal {
    Changed(Changed),
    /// systemd has loaded the unit into memory. systemd unloads an inactive unit that no other unit
    /// refers to, and loads it again on demand.
    Loaded {
        unit: String,
    },
    JobBegan {
        job: u32,
        unit: String,
    },
    JobEnded {
        job: u32,
        unit: String,
        result: String,
    },
    /// systemd has reloaded its configuration, so any unit's files may have changed.
    Reloaded,
}

impl Signal {
    fn of(message: Message) -> Option<Self> {
        Some(match &*message.member {
            "PropertiesChanged" => Self::Changed(Changed(message)),
            "UnitNew" => Self::Loaded { unit: message.body::<(String, OwnedObjectPath)>().ok()?.0 },
            "JobNew" => {
                let (job, _, unit): (_, OwnedObjectPath, _) = message.body().ok()?;
                Self::JobBegan { job, unit }
            }
            "JobRemoved" => {
                let (job, _, unit, result): (_, OwnedObjectPath, _, _) = message.body().ok()?;
                Self::JobEnded { job, unit, result }
            }
            // The signal's argument is true at the start of a reload, and false at its end.
            "Reloading" if !message.body::<bool>().ok()? => Self::Reloaded,
            _ => return None,
        })
    }
}

/// The signal that a unit's properties have changed.
pub struct Changed(Message);

impl Changed {
    pub fn path(&self) -> &str {
        &self.0.path
    }

    /// Returns the changed properties, and whether this is the last of the signals in which systemd
    /// announces the change. Until the last one, the unit's properties are only partly updated.
    pub fn update(&self) -> Result<(Update, bool)> {
        let (interface, update, _): (String, Update, Vec<String>) = self.0.body()?;
        Ok((update, interface == UNIT))
    }
}

/// An error reply from systemd. Any other error from the bus means that the connection is lost.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

pub struct Bus {
    socket: UnixStream,
    received: Vec<u8>,
    serial: u32,
    /// The signals that arrived while vsup waited for the reply to a call, and are not yet handled.
    /// They describe an older state than that reply does.
    pub earlier: VecDeque<Signal>,
}

impl Bus {
    pub async fn connect() -> Result<Self> {
        let socket = UnixStream::connect(SOCKET).await;
        let socket = socket.with_context(|| format!("cannot connect to {SOCKET}"))?;
        let mut bus = Self { socket, received: Vec::new(), serial: 0, earlier: VecDeque::new() };
        timeout(REPLY_TIMEOUT, bus.authenticate()).await.context("no answer")??;
        bus.call(MANAGER, "Subscribe", &[]).await?;
        Ok(bus)
    }

    /// Authenticates to systemd, and waits for its `OK` before returning. systemd ignores a method
    /// call that it reads together with `BEGIN`, the last line of the handshake.
    async fn authenticate(&mut self) -> Result<()> {
        let uid = hex::encode(nix::unistd::geteuid().to_string());
        self.socket.write_all(format!("\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n").as_bytes()).await?;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.received) {
                ensure!(self.received.starts_with(b"OK "), "it does not let this user in");
                self.received.drain(..=end);
                return Ok(());
            }
            self.receive().await?;
        }
    }

    /// Waits for the next signal from systemd. Cancelling the future loses no signal.
    pub async fn next_signal(&mut self) -> Result<Signal> {
        loop {
            if let Some(signal) = self.earlier.pop_front() {
                return Ok(signal);
            }
            let message = self.next_message().await?;
            self.earlier.extend(Signal::of(message));
        }
    }

    /// Has systemd load the unit, and returns the unit's D-Bus object path. systemd returns a path
    /// even for a unit that does not exist.
    pub async fn load(&mut self, unit: &str) -> Result<String> {
        let reply = self.call(MANAGER, "LoadUnit", &[unit]).await?;
        Ok(reply.body::<OwnedObjectPath>()?.to_string())
    }

    pub async fn properties<T: DeserializeOwned + Type>(&mut self, path: &str) -> Result<T> {
        self.call((path, PROPERTIES), "GetAll", &[""]).await?.body()
    }

    /// Asks systemd to start the unit, and returns once the job is queued. Resets the unit's failed
    /// state first, because systemd will not start a unit that has hit its start limit.
    pub async fn start(&mut self, unit: &str) -> Result<()> {
        // Go on if systemd refuses the reset. It refuses for a unit that is not loaded, and such a
        // unit has no failed state to reset.
        if let Err(error) = self.reset_failed(unit).await
            && !error.is::<Refused>()
        {
            return Err(error);
        }
        self.call(MANAGER, "StartUnit", &[unit, "replace"]).await.map(drop)
    }

    pub async fn reset_failed(&mut self, unit: &str) -> Result<()> {
        self.call(MANAGER, "ResetFailedUnit", &[unit]).await.map(drop)
    }

    pub async fn stop(&mut self, unit: &str) -> Result<()> {
        self.call(MANAGER, "StopUnit", &[unit, "replace"]).await.map(drop)
    }

    async fn call(&mut self, object: (&str, &str), method: &str, with: &[&str]) -> Result<Message> {
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        let call = message::call(self.serial, object, method, with)?;
        let asking = async {
            self.socket.write_all(&call).await?;
            loop {
                let message = self.next_message().await?;
                if message.reply_serial == Some(self.serial) {
                    return anyhow::Ok(message);
                }
                self.earlier.extend(Signal::of(message));
            }
        };
        let reply = timeout(REPLY_TIMEOUT, asking).await.context("no answer")??;
        if reply.is_error { Err(Refused(reply.body()?).into()) } else { Ok(reply) }
    }

    async fn next_message(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = Message::take_from(&mut self.received)? {
                return Ok(message);
            }
            self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<()> {
        self.received.reserve(8192);
        ensure!(self.socket.read_buf(&mut self.received).await? > 0, "it closed the connection");
        Ok(())
    }
}
