//! `vsup controller ssh`.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};
use vsup_host::cli::out;
use vsup_model::endpoint::Host;
use vsup_rescue::login;
use vsup_rescue::login::jump;

use super::ask;
use crate::config::ControllerConfig;
use crate::report::BranchReport;
use crate::{Request, fleet};

pub const SSH_PORT: u16 = 22;

/// Replaces this process with ssh, and so returns only on failure.
pub fn log_in(
    config: &ControllerConfig,
    config_path: &Path,
    name: &str,
    arguments: &[OsString],
) -> Result<()> {
    let branches: Vec<BranchReport> = ask(config, Request::Branches)?;
    let branch = branches.iter().find(|branch| branch.branch.to_lowercase() == name.to_lowercase());
    let branch = branch.with_context(|| {
        format!("there is no branch {name}; `vsup controller branches` lists them")
    })?;
    let address = branch.management_ip.filter(|_| branch.connected);
    let Some(address) = address else {
        out::warnings(&ask::<Vec<String>>(config, Request::Warnings).unwrap_or_default());
        let hint = if config.database.is_some() {
            ". A controller that works alone sees no other's tunnels"
        } else {
            ""
        };
        bail!("{name} has no tunnel now; it opens one in maintenance mode{hint}");
    };
    let mut ssh = Command::new("ssh");
    ssh.args(way_to(config, config_path, branch)?);
    if let Some(server) = &branch.login {
        ssh.args(login::ssh_options(address, server.port, &server.host_key));
    } else {
        out::warnings(&[format!(
            "{name} has reported no rescue login; trying the box's own SSH server"
        )]);
        ssh.arg(address.to_string());
    }
    Err(anyhow!(ssh.args(arguments).exec()).context("cannot run ssh; install openssh-client"))
}

/// The option that leads ssh through a hub, or through the controller that has the tunnel.
pub fn way_to(
    config: &ControllerConfig,
    config_path: &Path,
    branch: &BranchReport,
) -> Result<Option<String>> {
    let Some(address) = branch.management_ip else { return Ok(None) };
    let other =
        branch.controller.as_ref().filter(|address| **address != config.own.address.to_string());
    let through = |controller: &str, target: SocketAddr, beyond: Option<&str>| -> Result<String> {
        let [program, path] = [std::env::current_exe()?, std::path::absolute(config_path)?]
            .map(|path| path.display().to_string());
        let command =
            [&*program, "--config", &path, "controller", "jump", controller, &target.to_string()];
        Ok(jump::proxy_option(&[&command[..], beyond.as_slice()].concat()))
    };
    Ok(Some(match (other, branch.via.as_ref().map(|via| via.address), &branch.login) {
        (None, None, _) => return Ok(None),
        (None, Some(hub), None) => format!("-oProxyJump={}", SocketAddr::new(hub, SSH_PORT)),
        (None, Some(hub), Some(_)) => jump::option(hub, address)?,
        (Some(other), None, login) => {
            let port = login.as_ref().map_or(SSH_PORT, |server| server.port.get());
            through(other, SocketAddr::new(address, port), None)?
        }
        // Run the command that ProxyJump would, but reach the hub through the other controller.
        (Some(other), Some(hub), None) => {
            let to_hub = through(other, SocketAddr::new(hub, SSH_PORT), None)?;
            jump::proxy_option(&["ssh", &to_hub, &hub.to_string()]) + " -W '[%h]:%p'"
        }
        (Some(other), Some(hub), Some(_)) => {
            through(other, SocketAddr::new(hub, jump::PORT), Some(&address.to_string()))?
        }
    }))
}

pub fn pass_through(
    config: &ControllerConfig,
    controller: &Host,
    target: SocketAddr,
    beyond: Option<IpAddr>,
) -> Result<()> {
    let sign = |challenge| ask(config, Request::SignJump { challenge, target });
    let stream = fleet::jump::connect(&controller.to_string(), target, sign);
    let context =
        || format!("cannot reach TCP port {} of {controller}, which has the tunnel", jump::PORT);
    jump::pass_standard_streams(stream.with_context(context)?, beyond)
}
