//! `vsup controller ssh`, which logs in to a branch through its tunnel.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};
use vsup_host::cli::out;
use vsup_model::endpoint::Host;
use vsup_rescue::login;
use vsup_rescue::login::jump;

use super::client::{Client, Target};
use crate::operations::lists::{GetBranch, GetStatus, Status};
use crate::operations::orders::SignJump;
use crate::operations::{Error, ErrorKind};
use crate::report::BranchReport;

pub const SSH_PORT: u16 = 22;

/// Replaces this process with ssh, and so returns only on failure.
pub fn log_in(client: &Client, name: &str, arguments: &[OsString]) -> Result<()> {
    let status = client.call(GetStatus {})?;
    // A standalone controller's tunnels are known only while it runs. With a shared database,
    // another controller may have the branch's tunnel, so the login can go ahead without this one.
    if !status.is_running && !status.is_member {
        bail!(client.not_running());
    }
    let branch = &client.call(GetBranch { name: name.into() }).map_err(|error| {
        let is_unknown =
            error.downcast_ref::<Error>().is_some_and(|error| error.kind == ErrorKind::NotFound);
        if is_unknown {
            anyhow!("there is no branch {name}; `vsup controller branches` lists them")
        } else {
            error
        }
    })?;
    if branch.revoked_at.is_some() {
        bail!("there is no branch {name} any more; it was revoked");
    }
    let address = branch.management_ip.filter(|_| branch.connected);
    let Some(address) = address else {
        client.warn(status.faults);
        let hint = if status.is_member {
            ". A controller that works alone sees no other's tunnels"
        } else {
            ""
        };
        bail!("{name} has no tunnel now; it opens one in maintenance mode{hint}");
    };
    let mut ssh = Command::new("ssh");
    ssh.args(way_to(client, &status, branch)?);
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

/// Returns the ssh option that routes the login through the branch's hub, or through another
/// controller that has the tunnel. Returns `None` if ssh should connect directly.
pub fn way_to(client: &Client, status: &Status, branch: &BranchReport) -> Result<Option<String>> {
    let Some(address) = branch.management_ip else { return Ok(None) };
    let (config, is_own) = match &client.target {
        Target::Local(local) => {
            let config = vec!["--config".to_owned(), local.config_path.display().to_string()];
            (config, branch.controller.as_ref() == Some(&status.address))
        }
        // A standalone controller does not forward logins, so with such a controller, ssh connects
        // directly and this host needs its own route to the branch.
        Target::Remote(_) => (Vec::new(), !status.is_member),
    };
    let other = branch.controller.as_ref().filter(|_| !is_own);
    let through = |controller: &str, target: SocketAddr, beyond: Option<&str>| -> Result<String> {
        let program = std::env::current_exe()?.display().to_string();
        let target = target.to_string();
        let mut command = vec![&*program];
        command.extend(config.iter().map(String::as_str));
        command.extend(["controller", "jump", controller, &target].into_iter().chain(beyond));
        Ok(jump::proxy_option(&command))
    };
    Ok(Some(match (other, branch.via.as_ref().map(|via| via.address), &branch.login) {
        (None, None, _) => return Ok(None),
        (None, Some(hub), None) => format!("-oProxyJump={}", SocketAddr::new(hub, SSH_PORT)),
        (None, Some(hub), Some(_)) => jump::option(hub, address)?,
        (Some(other), None, login) => {
            let port = login.as_ref().map_or(SSH_PORT, |server| server.port.get());
            through(other, SocketAddr::new(address, port), None)?
        }
        // The branch is behind a hub whose tunnel is on another controller. Do what ProxyJump does
        // (`ssh -W` on the hub), but connect to the hub through that other controller.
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
    client: &Client,
    controller: &Host,
    target: SocketAddr,
    beyond: Option<IpAddr>,
) -> Result<()> {
    let sign = |challenge| {
        Ok(client
            .call(SignJump { challenge, management_ip: target.ip(), port: target.port() })?
            .signature)
    };
    let stream = crate::jump::connect(&controller.to_string(), target, sign);
    let context =
        || format!("cannot reach TCP port {} of {controller}, which has the tunnel", jump::PORT);
    jump::pass_standard_streams(stream.with_context(context)?, beyond)
}
