//! DHCP through udhcpc, which configures nothing itself. udhcpc runs vsup's binary as its script,
//! and the script passes each lease to the supervisor.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use ipnet::{IpNet, Ipv4Net};
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Split};
use tokio::net::unix::pipe;
use vsup_host::process::{Identity, Launch, Reaper, find_program};
use vsup_model::config::command::Command;

use super::netlink::Link;
use crate::kit::Programs;

const HOOK_VARIABLE: &str = "VSUP_DHCP_HOOK";
const LEASE_PREFIX: &str = "vsup-lease ";
/// udhcpc's names for the DHCP options that carry classless static routes: 249 and 121 (RFC 3442).
const CLASSLESS_ROUTES: [&str; 2] = ["msstaticroutes", "staticroutes"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub network: IpNet,
    /// The lease's routes, each as a destination network and an optional gateway. If two routes are
    /// for the same network, the later one wins.
    pub routes: Vec<(IpNet, Option<IpAddr>)>,
    pub dns: Vec<IpAddr>,
    pub server: Option<IpAddr>,
}

impl Lease {
    /// Reads a lease from the variables that udhcpc gives its script.
    fn read(variable: impl Fn(&str) -> String) -> Option<Self> {
        let addresses =
            |name| -> Vec<Ipv4Addr> { variable(name).split(' ').flat_map(str::parse).collect() };
        let first = |name| addresses(name).first().copied();
        let mut routes = Vec::new();
        if let Some(router) = first("router") {
            routes.push((Ipv4Net::default().into(), Some(router.into())));
        }
        for option in CLASSLESS_ROUTES.map(&variable) {
            let words: Vec<_> = option.split_whitespace().collect();
            routes.extend(words.as_chunks().0.iter().filter_map(|[network, gateway]| {
                let gateway: IpAddr = gateway.parse().ok()?;
                Some((
                    network.parse().ok()?,
                    Some(gateway).filter(|gateway| !gateway.is_unspecified()),
                ))
            }));
        }
        let mask = first("subnet").unwrap_or(Ipv4Addr::BROADCAST);
        Some(Self {
            network: Ipv4Net::with_netmask(first("ip")?, mask).ok()?.into(),
            routes,
            dns: addresses("dns").into_iter().map(IpAddr::from).collect(),
            server: first("serverid").map(IpAddr::from),
        })
    }
}

pub fn find_client() -> Result<Command> {
    let alone = find_program("udhcpc").map(|path| Command::new(path.to_string_lossy(), &[]));
    let applet =
        || find_program("busybox").map(|path| Command::new(path.to_string_lossy(), &["udhcpc"]));
    alone.or_else(applet).context("there is no DHCP client; install udhcpc or busybox")
}

pub(super) struct Client {
    pub has_been_bound: bool,
    pub has_reported: bool,
    lines: Split<BufReader<pipe::Receiver>>,
}

impl Client {
    /// Starts udhcpc on `link`. `wish` is the address that an earlier DHCP client held, if any,
    /// which udhcpc asks the server for again.
    pub fn spawn(
        reaper: &Reaper,
        programs: &Programs,
        link: &Link,
        wish: Option<IpAddr>,
    ) -> Result<(Self, Identity)> {
        // Name vsup's binary through `/proc`, which works even after the file has been replaced.
        let script = format!("/proc/{}/exe", std::process::id());
        let own = find_client().inspect_err(|error| _ = programs.fall_back(error));
        let mut command = programs.kit().map_or(own, |kit| Ok(kit.command("udhcpc")))?;
        // Make udhcpc stay in the foreground, and ask for a lease every two seconds until it gets
        // one.
        let arguments = ["-f", "-t", "0", "-T", "2", "-A", "2", "-i", &link.name, "-s", &script];
        command.arguments.extend(arguments.map(String::from));
        for option in CLASSLESS_ROUTES {
            command.arguments.extend(["-O", option].map(String::from));
        }
        if let Some(address) = wish {
            command.arguments.extend(["-r".into(), address.to_string()]);
        }

        let (reading, writing) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        let mut launch = Launch::helper();
        launch.set(HOOK_VARIABLE, "1").output = Some(Arc::new(File::from(writing)));
        let lines = BufReader::new(pipe::Receiver::from_owned_fd(reading)?).split(b'\n');
        let (child, _) = launch.spawn(reaper, &command)?;
        Ok((
            Self { has_been_bound: false, has_reported: false, lines },
            child.identity().context("cannot read /proc")?,
        ))
    }

    /// Waits for udhcpc's next report. Returns the new or renewed lease, or `None` if udhcpc
    /// reports that it has no lease. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Lease>> {
        let mut last_words = Vec::new();
        while let Some(line) = self.lines.next_segment().await? {
            match line.strip_prefix(LEASE_PREFIX.as_bytes()) {
                Some(lease) => {
                    let lease: Option<Lease> = serde_json::from_slice(lease)?;
                    self.has_been_bound |= lease.is_some();
                    self.has_reported = true;
                    return Ok(lease);
                }
                None => last_words = line,
            }
        }
        bail!("the DHCP client ended: {}", String::from_utf8_lossy(&last_words))
    }
}

/// If udhcpc started this process as its script, returns the text to print, which passes the lease
/// to the supervisor. Returns `None` in any other process.
pub fn hook_output() -> Option<String> {
    std::env::var_os(HOOK_VARIABLE)?;
    let lease = match std::env::args().nth(1).as_deref() {
        Some("bound" | "renew") => Lease::read(|name| std::env::var(name).unwrap_or_default()),
        Some("deconfig") => None,
        _ => return Some(String::new()),
    };
    Some(format!("\n{LEASE_PREFIX}{}\n", serde_json::to_string(&lease).ok()?))
}

/// The `make fuzz` target for the lease parser. Panics if the parsed lease does not survive a round
/// trip through one line of JSON. The input is udhcpc's variables, one on each line.
pub fn fuzz(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let value =
        |name: &str| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    let lease = Lease::read(|name| value(name).unwrap_or_default().to_owned());
    let line = serde_json::to_string(&lease).unwrap_or_default();
    assert!(!line.contains('\n') && serde_json::from_str(&line).ok() == Some(lease));
}
