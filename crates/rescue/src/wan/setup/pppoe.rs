//! Dials a PPPoE session with pppd, and finds the sessions that the box has dialled.
//!
//! pppd sees an empty `/etc`, so it reads none of the box's options, runs none of its scripts and
//! changes none of its files. Its options, with the password, come on its standard input.

use std::future::pending;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use tokio::time::Instant;
use vsup_host::process::find_program;
use vsup_host::store::off_loop;
use vsup_host::sys::proc;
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
/// The argument by which vsup's own pppd is known.
const OPTIONS_FILE: &str = "/proc/self/fd/0";
/// Outside a rescue, how long a pppd of the box's may try before vsup dials.
const HEAD_START: Duration = Duration::from_secs(45);
/// Outside a rescue, how long the box has the provider to itself after a session that led nowhere.
const REST: Duration = Duration::from_secs(10 * 60);

pub fn find_pppd() -> Result<Command> {
    let pppd = find_program("pppd").context("there is no pppd for PPPoE; install ppp")?;
    Ok(view::without_etc(&pppd.to_string_lossy()))
}

/// The link of each PPPoE session that the kernel carries.
fn session_links() -> Vec<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/pppoe").unwrap_or_default();
    table.lines().skip(1).filter_map(|line| Some(line.split_whitespace().nth(2)?.into())).collect()
}

/// The link of the kernel's PPPoE session, if it has just one.
pub fn only_session_link() -> Option<String> {
    let [link] = <[_; 1]>::try_from(session_links()).ok()?;
    Some(link)
}

/// The arguments of each process of this name.
fn processes(name: &str) -> Vec<Vec<String>> {
    let read =
        |pid, file| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let named = proc::all_pids().filter(|pid| read(*pid, "comm").trim_end() == name);
    named.map(|pid| read(pid, "cmdline").split('\0').map(String::from).collect()).collect()
}

pub fn has_pppoe_session(link: &str) -> bool {
    session_links().iter().any(|name| name == link)
}

pub struct Pppoe {
    network: Rc<Network>,
    wan: u32,
    pppd: Option<(Program, Instant)>,
    failure: Option<Failure>,
    /// Since when a pppd of the box's has been without a session.
    box_dials_since: Option<Instant>,
    gave_up: Option<Instant>,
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
        Self {
            network,
            wan,
            pppd: pppd.map(|pppd| (pppd, Instant::now())),
            failure: None,
            box_dials_since: None,
            gave_up: None,
        }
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
        (self.is_running() || self.box_dials_since.is_some()) && self.failure.is_none()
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
    /// which session, and does not list a session that the program `pppoe` carries.
    pub async fn links_of_box(&self, port: &str) -> Result<Vec<Link>> {
        let mut links = self.network.netlink.links().await?;
        links.retain(|link| link.is_ppp);
        let sessions = session_links();
        let on_port = sessions.iter().filter(|link| *link == port).count();
        let own = links.iter().filter(|link| link.name == self.link()).count();
        let is_on_port =
            |words: &Vec<String>| words.iter().any(|word| word.trim_start_matches("-I") == port);
        let may_be_here = on_port > own
            || (links.len() > sessions.len() && processes("pppoe").iter().any(is_on_port));
        links.retain(|link| may_be_here && link.up && !link.name.starts_with("vsup"));
        Ok(links)
    }

    /// Starts pppd, unless it runs, has just failed, or must leave the provider to the box.
    pub async fn keep_dialling(&mut self, port: &Link, account: &Account) -> Result<()> {
        if self.is_running() || self.failure.as_ref().is_some_and(Failure::is_recent) {
            return Ok(());
        }
        if !self.network.is_rescue.get() && self.yields_to_box().await? {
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
        command.arguments.extend(["file", OPTIONS_FILE].map(String::from));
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

    async fn yields_to_box(&mut self) -> Result<bool> {
        let links = self.network.netlink.links().await?;
        let sessions =
            links.iter().filter(|link| link.is_ppp && link.up && !link.name.starts_with("vsup"));
        let mut diallers = processes("pppd");
        diallers.retain(|words| !words.iter().any(|word| word == OPTIONS_FILE));
        let since = self.box_dials_since.take().unwrap_or_else(Instant::now);
        self.box_dials_since = (diallers.len() > sessions.count()).then_some(since);
        Ok(self.box_dials_since.is_some_and(|since| since.elapsed() < HEAD_START)
            || self.gave_up.is_some_and(|at| at.elapsed() < REST))
    }

    /// Notes that the box has a session, so that it gets its head start again if it loses that.
    pub fn note_session_of_box(&mut self) {
        self.box_dials_since = None;
    }

    /// Ends a session over which no controller answers.
    pub async fn give_up(&mut self) {
        self.gave_up = Some(Instant::now());
        self.hang_up().await;
    }

    async fn hang_up(&mut self) {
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
