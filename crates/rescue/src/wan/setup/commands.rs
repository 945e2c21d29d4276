//! Runs a WAN's `up` and `down`. `up` may end once the link is connected, or stay in the foreground
//! for as long as the link is wanted.

use std::future::pending;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use vsup_host::process::{Child, Identity, Launch};
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;
use vsup_model::wan::LinkCommands;

use super::program::{Failure, Program};
use crate::wan::Network;
use crate::wan::netlink::Address;
use crate::wan::undo_log::Change;

const DOWN_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_GRACE: Duration = Duration::from_secs(2);

/// The undo log's entry for an `up` that vsup has run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunningUp {
    pub wan: u32,
    pub link: String,
    process: Identity,
    down: Option<Command>,
    /// The link's addresses before `up` ran, and once it had ended well. An address that `up` has
    /// not added shows that the box uses the link.
    before: Vec<IpAddr>,
    after: Option<Vec<IpAddr>>,
}

pub struct Commands {
    network: Rc<Network>,
    wan: u32,
    up: Option<(RunningUp, Instant)>,
    program: Option<Program>,
    failure: Option<Failure>,
}

impl Commands {
    /// Takes over the `up` of an earlier vsup, if there is one.
    pub fn new(network: Rc<Network>, wan: u32) -> Self {
        let up = network.undo_log.inherited().into_iter().find_map(|change| match change {
            Change::Up(up) if up.wan == wan => Some(up),
            _ => None,
        });
        let program =
            up.as_ref().and_then(|up| Program::adopt(&network.reaper, up.process.clone()));
        Self { network, wan, up: up.map(|up| (up, Instant::now())), program, failure: None }
    }

    pub fn started(&self) -> Option<Instant> {
        Some(self.up.as_ref()?.1)
    }

    /// Whether `up` runs or has ended well.
    pub fn is_up(&self) -> bool {
        let has_ended_badly = self.program.is_none() && self.failure.is_some();
        self.up.is_some() && !has_ended_badly
    }

    pub fn is_running(&self) -> bool {
        self.program.is_some()
    }

    pub fn failure(&self) -> Option<&str> {
        Some(&self.failure.as_ref()?.cause)
    }

    /// Runs `up` for the link of this name, unless it runs or has ended well.
    pub async fn keep_up(&mut self, commands: &LinkCommands, link: &str) {
        self.failure.take_if(|failure| failure.is_old());
        let addresses = self.network.lasting_addresses(link).await;
        match (&mut self.up, &self.program, &self.failure) {
            (Some((RunningUp { after: Some(_), .. }, _)), ..) | (Some(_), Some(_), _) => return,
            (Some((up, _)), None, None) => {
                self.network.undo_log.forget(&Change::Up(up.clone()));
                // An address with a lifetime is from a DHCP client of the box's.
                let own = addresses.iter().filter(|own| own.permanent);
                up.after = Some(own.map(|own| own.network.addr()).collect());
                return self.network.undo_log.record(Change::Up(up.clone()));
            }
            (_, _, Some(failure)) if failure.is_recent() => return,
            (Some(_), None, Some(_)) => self.take_down(commands).await,
            (None, ..) => {}
        }
        match Program::start(&self.network.reaper, &commands.up, "") {
            Ok(program) => {
                let up = RunningUp {
                    wan: self.wan,
                    link: link.into(),
                    process: program.process.clone(),
                    down: commands.down.clone(),
                    before: addresses.iter().map(|own| own.network.addr()).collect(),
                    after: None,
                };
                self.network.undo_log.record(Change::Up(up.clone()));
                self.up = Some((up, Instant::now()));
                self.program = Some(program);
            }
            Err(error) => self.failure = Failure::after(self.failure.take(), format!("{error:#}")),
        }
    }

    /// Runs `down` and ends `up`. Only a rescue does that under a box that uses the link.
    pub async fn take_down(&mut self, commands: &LinkCommands) {
        self.program = None;
        let up = self.up.take().map(|(up, _)| up);
        if self.network.is_rescue.get() {
            self.network.run_down(commands.down.as_ref()).await;
            if let Some(up) = &up {
                self.network.end_group(&up.process).await;
            }
        } else if let Some(up) = &up {
            self.network.undo_up(up).await;
        }
        if let Some(up) = up {
            self.network.undo_log.forget(&Change::Up(up));
        }
    }

    /// Waits until `up` ends. Safe to cancel.
    pub async fn changed(&mut self) {
        let Some(program) = &mut self.program else { return pending().await };
        let exit = program.wait().await;
        // Let the task that reports a program that cannot be run have its turn.
        tokio::task::yield_now().await;
        self.failure = match exit {
            Exit::Code(0) => None,
            _ => {
                Failure::after(self.failure.take(), format!("`up` ended, {}", program.ending(exit)))
            }
        };
        self.program = None;
    }
}

impl Network {
    /// Undoes an `up`. If the box has a use for the link, as when its service has recovered, `down`
    /// would cut the branch off, and is left out.
    pub(in crate::wan) async fn undo_up(&self, up: &RunningUp) {
        let added_by_up = |own: &Address| {
            let address = own.network.addr();
            !up.before.contains(&address)
                && up.after.as_ref().is_some_and(|after| after.contains(&address))
        };
        if self.lasting_addresses(&up.link).await.iter().all(added_by_up) {
            self.run_down(up.down.as_ref()).await;
        }
        self.end_group(&up.process).await;
    }

    async fn run_down(&self, down: Option<&Command>) {
        if let Some(down) = down
            && let Err(error) = Launch::helper().succeed(&self.reaper, down, DOWN_TIMEOUT).await
        {
            tracing::warn!("`down` has failed: {error:#}");
        }
    }

    async fn end_group(&self, process: &Identity) {
        let Some(mut child) = Child::adopt(&self.reaper, process) else { return };
        let _ = killpg(Pid::from_raw(child.pid()), Signal::SIGTERM);
        child.end(Signal::SIGTERM, STOP_GRACE).await;
    }

    /// The addresses that others have put on a link, less those that the kernel makes unasked.
    async fn lasting_addresses(&self, link: &str) -> Vec<Address> {
        let found = async || -> Result<_> {
            let Some(link) = self.netlink.link_named(link).await? else { return Ok(Vec::new()) };
            self.addresses_of_others(&link).await
        };
        found().await.unwrap_or_default().into_iter().filter(Address::is_deliberate).collect()
    }
}
