//! Keeps `vsup run` running, as vsup.service has systemd do.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use vsup_host::process::notify::Listener;
use vsup_host::process::{Child, Reaper};
use vsup_host::store::off_loop;
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;

use super::{on_console, say};
use crate::kit::stand_in;

const NOTIFY_SOCKET: &str = "/run/vsup-init/notify";
/// Which process the supervisor is, for a process 1 that has started over.
const IDENTITY: &str = "/run/vsup-init/supervisor";
const INSTALLED: &str = "/usr/bin/vsup";
const OWN_BINARY: &str = "/proc/1/exe";
const RESTART_AFTER: Duration = Duration::from_secs(1);
const HUNG_AFTER: Duration = Duration::from_secs(30);
/// The supervisor's start reads from disks, which may be slow.
const START_TIMEOUT: Duration = Duration::from_secs(90);
/// The supervisor stops the services in order, and each may take its own stop timeout.
const STOP_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Supervisor {
    reaper: Reaper,
    child: Option<Child>,
}

impl Supervisor {
    /// Takes over the supervisor that this process had started before it started over.
    pub fn find(reaper: &Reaper) -> Self {
        let stored = std::fs::read(IDENTITY).unwrap_or_default();
        let identity = serde_json::from_slice(&stored).ok();
        Self { reaper: reaper.clone(), child: identity.and_then(|it| Child::adopt(reaper, &it)) }
    }

    pub async fn keep_running(&mut self) -> Infallible {
        let installed = Path::new(INSTALLED);
        loop {
            let ending = self.run_once(&stand_in::binary_for(installed)).await;
            if let Err(failure) = ending {
                let failure = format!("{failure:#}");
                say(&format!("the supervisor has failed: {failure}"));
                spawn_local(off_loop(move || {
                    stand_in::note_failure(installed, OWN_BINARY.as_ref(), &failure)
                }));
            }
            sleep(RESTART_AFTER).await;
        }
    }

    pub async fn stop(&mut self) {
        if let Some(child) = &mut self.child {
            child.end(Signal::SIGTERM, STOP_TIMEOUT).await;
        }
    }

    /// Fails unless the supervisor ends because it was told to.
    async fn run_once(&mut self, binary: &Path) -> Result<()> {
        // With a full `/run` the supervisor still runs, though nobody then notices if it hangs.
        let listener = Listener::bind(Path::new(NOTIFY_SOCKET)).ok();
        let mut executed = None;
        if !self.child.as_mut().is_some_and(Child::is_running) {
            let mut launch = on_console();
            launch.set("NOTIFY_SOCKET", NOTIFY_SOCKET);
            launch.set("WATCHDOG_USEC", &HUNG_AFTER.as_micros().to_string());
            let command = Command::new(binary.to_string_lossy(), &["run", "--at-boot"]);
            let (child, outcome) = launch.spawn(&self.reaper, &command)?;
            executed = Some(outcome);
            let _ = std::fs::write(IDENTITY, serde_json::to_vec(&child.identity())?);
            self.child = Some(child);
        }
        let child = self.child.as_mut().context("no supervisor")?;
        let pid = child.pid();
        let hang = async {
            let Some(listener) = listener else { return std::future::pending().await };
            let mut limit = START_TIMEOUT;
            while timeout(limit, listener.next(|sender| sender.pid() == pid)).await.is_ok() {
                limit = HUNG_AFTER;
            }
        };
        let exit = tokio::select! {
            exit = child.wait() => exit,
            () = hang => {
                child.kill().await;
                bail!("it has hung")
            }
        };
        if let Some(executed) = executed {
            executed.await?;
        }
        ensure!(exit == Exit::Code(0), "{exit}");
        Ok(())
    }
}
