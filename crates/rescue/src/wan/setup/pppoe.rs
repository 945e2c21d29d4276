//! Dials a PPPoE session with pppd, and finds the sessions that the box has dialled.
//!
//! pppd sees an empty `/etc`, so it reads none of the box's options, runs none of its scripts and
//! changes none of its files. Its options, with the password, come on its standard input.

use std::future::pending;
use std::net::IpAddr;
use std::rc::Rc;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use tokio::time::Instant;
use vsup_host::process::find_program;
use vsup_host::store::off_loop;
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;
use vsup_model::wan::Account;

use super::program::{Failure, Program};
use crate::kit::view;
use crate::wan::Network;
use crate::wan::netlink::Link;
use crate::wan::undo_log::Change;

const OPTIONS: &str = "nodetach noauth noipdefault nodefaultroute noipv6 noccp usepeerdns
    ipcp-accept-local ipcp-accept-remote mtu 1492 mru 1492 lcp-echo-interval 10 lcp-echo-failure 3
    pppoe-padi-timeout 1 pppoe-padi-attempts 3";
/// vsup's PPP units are numbered from here, which leaves `ppp0` to the box.
const FIRST_UNIT: u32 = 8000;
const UNITS: u32 = 1000;
const AUTHENTICATION_FAILED: Exit = Exit::Code(19);

pub fn find_pppd() -> Result<Command> {
    let pppd = find_program("pppd").context("there is no pppd for PPPoE; install ppp")?;
    Ok(view::without_etc(&pppd.to_string_lossy()))
}

/// The link of each PPPoE session that the kernel carries.
fn session_links() -> Vec<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/pppoe").unwrap_or_default();
    table.lines().skip(1).filter_map(|line| Some(line.split_whitespace().nth(2)?.into())).collect()
}

pub fn has_pppoe_session(link: &str) -> bool {
    session_links().iter().any(|name| name == link)
}

pub struct Pppoe {
    network: Rc<Network>,
    wan: u32,
    pppd: Option<(Program, Instant)>,
    failure: Option<Failure>,
}

impl Pppoe {
    /// Takes over the pppd of an earlier vsup, if there is one.
    pub fn new(network: Rc<Network>, wan: u32) -> Self {
        let pppd = network.undo_log.inherited().into_iter().find_map(|change| match change {
            Change::Pppd { wan: own, process } if own == wan => {
                Program::adopt(&network.reaper, process)
            }
            _ => None,
        });
        Self { network, wan, pppd: pppd.map(|pppd| (pppd, Instant::now())), failure: None }
    }

    /// The name of the link of vsup's own session.
    pub fn link(&self) -> String {
        format!("vsup-ppp{}", self.unit())
    }

    pub fn is_running(&self) -> bool {
        self.pppd.is_some()
    }

    pub fn started(&self) -> Option<Instant> {
        Some(self.pppd.as_ref()?.1)
    }

    pub fn is_dialling(&self) -> bool {
        self.is_running() && self.failure.is_none()
    }

    pub fn problem(&self, port: &Link) -> String {
        let cause = self.failure.as_ref().map_or("PPPoE is dialling", |failure| &failure.cause);
        format!("no session on {}: {cause}", port.name)
    }

    /// Notes that the session is up, and returns the DNS servers that the provider has named.
    pub fn connected(&mut self) -> Vec<IpAddr> {
        self.failure = None;
        let output = self.pppd.as_ref().map(|(pppd, _)| pppd.output()).unwrap_or_default();
        let servers = output.lines().filter_map(|line| line.split_once(" DNS address "));
        servers.filter_map(|(_, address)| address.trim().parse().ok()).collect()
    }

    /// The box's PPP links that may be sessions on `port`. The kernel does not say which PPP link is
    /// which session, and does not list a session that a program carries itself.
    pub async fn links_of_box(&self, port: &str) -> Result<Vec<Link>> {
        let mut links = self.network.netlink.links().await?;
        links.retain(|link| link.is_ppp);
        let sessions = session_links();
        let on_port = sessions.iter().filter(|link| *link == port).count();
        let own = links.iter().filter(|link| link.name == self.link()).count();
        let may_be_here = on_port > own || links.len() > sessions.len();
        links.retain(|link| may_be_here && link.up && !link.name.starts_with("vsup"));
        Ok(links)
    }

    /// Starts pppd, unless it runs or has just failed.
    pub async fn keep_dialling(&mut self, port: &Link, account: &Account) -> Result<()> {
        if self.is_running() || self.failure.as_ref().is_some_and(Failure::is_recent) {
            return Ok(());
        }
        self.hang_up().await;
        // This socket has the kernel load its drivers, which make `/dev/ppp`.
        let socket =
            off_loop(|| Ok(Socket::new(Domain::from(libc::AF_PPPOX), Type::STREAM, None)?));
        socket.await.context("no session: the kernel has no PPPoE")?;
        let programs = &self.network.programs;
        let own = find_pppd().inspect_err(|error| _ = programs.fall_back(error));
        let mut command = programs.kit().map_or(own, |kit| Ok(kit.command("pppd")))?;
        command.arguments.extend(["file", "/proc/self/fd/0"].map(String::from));
        // The plugin takes only the options that come before the port.
        let options = format!(
            "plugin pppoe.so {OPTIONS}\n{} unit {} ifname {} user {} password {}\n",
            escaped(&format!("nic-{}", port.name)),
            self.unit(),
            self.link(),
            escaped(&account.user),
            escaped(account.password.reveal()),
        );
        let pppd = Program::start(&self.network.reaper, &command, &options)?;
        self.network.undo_log.record(Change::Pppd { wan: self.wan, process: pppd.process.clone() });
        self.pppd = Some((pppd, Instant::now()));
        Ok(())
    }

    pub async fn hang_up(&mut self) {
        self.pppd = None;
        let is_own =
            |change: &Change| matches!(change, Change::Pppd { wan, .. } if *wan == self.wan);
        self.network.undo(is_own).await;
    }

    /// Waits until pppd ends. Safe to cancel.
    pub async fn changed(&mut self) {
        let Some((pppd, _)) = &mut self.pppd else { return pending().await };
        let exit = pppd.wait().await;
        let output = pppd.output();
        let cause = if exit == AUTHENTICATION_FAILED {
            "the provider has refused the PPPoE user or password".into()
        } else if output.contains("Timeout waiting for PADO") {
            "no PPPoE server offers one".into()
        } else {
            format!("PPPoE has failed: pppd ended, {}", pppd.ending(exit))
        };
        self.pppd = None;
        let can_run = output.contains("Plugin pppoe.so loaded");
        if can_run || !self.network.programs.fall_back(&cause) {
            self.failure = Failure::after(self.failure.take(), cause);
        }
    }

    fn unit(&self) -> u32 {
        FIRST_UNIT + self.wan % UNITS
    }
}

/// Writes `text` as one word of pppd's options, whatever it holds.
fn escaped(text: &str) -> String {
    text.bytes().map(|byte| format!("\\{byte:03o}")).collect()
}
