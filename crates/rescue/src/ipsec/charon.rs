//! Runs vsup's own instance of strongSwan's IKE daemon, charon.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use vsup_host::process::{Child, Identity, Launch, Reaper};
use vsup_host::store::atomic;
use vsup_host::store::atomic::{Durability, PRIVATE};
use vsup_model::config::Esp;
use vsup_model::text::fingerprint;

use super::program::{Build, Program};
use super::settings::Section;
use super::vici::Vici;
use super::{vici, xfrm};
use crate::net::namespace::Namespace;
use crate::wan::netlink::Table;

const TEMPLATE: &str = include_str!("../../../../swanctl/strongswan.conf.in");
/// The plugins to load. charon skips a plugin that its build lacks, unless the name is marked with
/// `!`. x509 goes before openssl, whose parser leaves out a certificate's constraints.
pub const PLUGINS: &str = "random nonce x509 openssl aes sha1 sha2 hmac xcbc kdf gcm pem pkcs1 pkcs8 \
                       pubkey revocation constraints";
pub const NETWORK_PLUGINS: &str = "kernel-netlink socket-default! vici!";
/// How long a stopping charon gets to notify the controller, which then frees the branch's address
/// at once.
pub const STOP_GRACE: Duration = Duration::from_secs(2);
const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EspIn {
    Kernel,
    Userspace,
}

impl EspIn {
    pub async fn choose(esp: Esp, namespace: Option<&Namespace>) -> Self {
        match esp {
            Esp::Kernel => Self::Kernel,
            Esp::Userspace => Self::Userspace,
            Esp::Auto => xfrm::try_esp(namespace).await.map_or(Self::Userspace, |()| Self::Kernel),
        }
    }
}

/// The settings that differ between the charon instances that vsup starts for different purposes.
pub struct Profile {
    /// The IKE port and the NAT-T port. 0 means any free port.
    pub ports: (u16, u16),
    pub table: Table,
    pub installs_routes: bool,
    pub threads: u32,
    pub more_plugins: &'static [&'static str],
    /// Further settings for charon's section of strongswan.conf.
    pub extra: Section,
}

/// The stored details with which a later vsup process can take over a running charon.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CharonRecord {
    pub process: Identity,
    pub socket: PathBuf,
    pub esp: EspIn,
}

pub struct Charon {
    pub child: Child,
    pub record: CharonRecord,
}

/// A directory with a charon's config in it.
pub struct ConfigDir {
    directory: PathBuf,
    esp: EspIn,
    build: Build,
}

impl ConfigDir {
    /// Writes charon's config in a directory under `run_dir`. If that fails, uses the first of
    /// `/run`, `/dev/shm` and `/tmp` that is writable.
    pub fn prepare(run_dir: &Path, profile: &Profile, esp: EspIn, build: Build) -> Result<Self> {
        let first = Self { directory: run_dir.join("charon"), esp, build };
        let Err(error) = first.write(profile) else { return Ok(first) };
        let name = format!("vsup-{:016x}", fingerprint(run_dir.as_os_str().as_encoded_bytes()));
        Self::scratch(&name, profile, esp, build).map_err(|_| error)
    }

    pub fn scratch(name: &str, profile: &Profile, esp: EspIn, build: Build) -> Result<Self> {
        ["/run", "/dev/shm", "/tmp"]
            .into_iter()
            .map(|scratch| Self { directory: Path::new(scratch).join(name), esp, build })
            .find(|dir| dir.write(profile).is_ok())
            .context("no scratch directory takes a file")
    }

    fn write(&self, profile: &Profile) -> Result<()> {
        let directory = &self.directory;
        let socket = self.socket();
        ensure!(socket.as_os_str().len() <= MAX_SOCKET_PATH, "{} is too long", socket.display());
        atomic::make_dir(directory, 0o700, Durability::ThisBoot)?;
        // Check the owner and mode: under a shared parent, another user may have created the
        // directory first.
        let found = directory.symlink_metadata()?;
        let own = found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw();
        ensure!(own && found.mode() & 0o077 == 0, "{} is not private", directory.display());
        atomic::remove_if_present(&socket)?;
        // The plain charon does not start if another process has the number in this file by now.
        atomic::remove_if_present(&directory.join("charon.pid"))?;

        let libipsec = if self.esp == EspIn::Userspace { " kernel-libipsec!" } else { "" };
        let plugins = format!("{PLUGINS}{libipsec} {NETWORK_PLUGINS}");
        let values = [
            ("plugins", [&[&plugins[..]], profile.more_plugins].concat().join(" ")),
            ("port", profile.ports.0.to_string()),
            ("port_nat_t", profile.ports.1.to_string()),
            ("routing_table", profile.table.id.to_string()),
            ("routing_priority", profile.table.priority.to_string()),
            ("install_routes", if profile.installs_routes { "yes" } else { "no" }.to_owned()),
            ("threads", profile.threads.to_string()),
            (
                "socket",
                format!("unix://{}", self.as_charon_sees(socket_name(self.build)).display()),
            ),
        ];
        let mut settings = Section::from_template(TEMPLATE, &values.map(|(k, v)| (k, Some(v))))?
            .with_section("charon", profile.extra.clone());
        settings.0.iter_mut().for_each(|(name, _)| *name = self.build.name().into());
        atomic::replace(
            &directory.join(config_name(self.build)),
            settings.to_string().as_bytes(),
            PRIVATE,
            Durability::ThisBoot,
        )
    }

    pub fn remove(self) {
        let _ = std::fs::remove_dir_all(self.directory);
    }

    fn socket(&self) -> PathBuf {
        self.directory.join(socket_name(self.build))
    }

    fn as_charon_sees(&self, name: &str) -> PathBuf {
        match self.build {
            Build::Systemd => self.directory.join(name),
            Build::Plain => Path::new("/run").join(name),
        }
    }
}

fn config_name(build: Build) -> &'static str {
    match build {
        Build::Systemd => "strongswan.conf",
        Build::Plain => "charon.conf",
    }
}

fn socket_name(build: Build) -> &'static str {
    match build {
        Build::Systemd => "vici",
        Build::Plain => "charon.vici",
    }
}

impl Charon {
    pub fn spawn(
        reaper: &Reaper,
        launch: Launch,
        program: &Program,
        dir: &ConfigDir,
    ) -> Result<Self> {
        let mut launch = launch.with_sound_devices();
        launch
            .set("STRONGSWAN_CONF", &dir.as_charon_sees(config_name(dir.build)).to_string_lossy());
        let (child, _) = launch.spawn(reaper, &program.command(&dir.directory))?;
        let process = child.identity().context("cannot read /proc")?;
        Ok(Self { child, record: CharonRecord { process, socket: dir.socket(), esp: dir.esp } })
    }

    pub fn adopt(reaper: &Reaper, record: CharonRecord) -> Option<Self> {
        let mut child = Child::adopt(reaper, &record.process)?;
        // If charon's config was deleted, its VICI socket was deleted too, and vsup cannot control
        // that charon again. End the process.
        let has_config = |build| record.socket.with_file_name(config_name(build)).exists();
        if !has_config(Build::Systemd) && !has_config(Build::Plain) {
            child.signal(Signal::SIGTERM);
        }
        Some(Self { child, record })
    }

    /// Connects to charon's VICI control socket, and retries while charon is still starting. Fails
    /// if charon exits, or does not open the socket in time.
    pub async fn connect(&mut self) -> Result<Vici> {
        let listening = vici::within(vici::REPLY_TIMEOUT, async {
            loop {
                if let Ok(vici) = Vici::connect(&self.record.socket).await {
                    return Ok(vici);
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        });
        let needs = match self.record.esp {
            EspIn::Kernel => "it needs root",
            EspIn::Userspace => "it needs root, /dev/net/tun and libcharon-extra-plugins",
        };
        tokio::select! {
            vici = listening => vici,
            exit = self.child.wait() => {
                bail!("charon did not start ({exit}); {needs}; see `vsup logs charon`")
            }
        }
    }

    pub async fn stop(&mut self) {
        self.child.end(Signal::SIGTERM, STOP_GRACE).await;
    }
}
