//! `vsup controller ssh`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use crate::cli::out;
use crate::controller::report::BranchReport;
use crate::login::{self, jump};

/// Becomes ssh, so it returns only on failure.
pub fn log_in(branches: &[BranchReport], name: &str, arguments: &[OsString]) -> Result<()> {
    let branch = branches.iter().find(|it| it.branch.to_lowercase() == name.to_lowercase());
    let branch = branch.with_context(|| {
        format!("there is no branch {name}; `vsup controller branches` lists them")
    })?;
    let address = branch.management_ip.filter(|_| branch.connected);
    let address = address
        .with_context(|| format!("{name} has no tunnel now; it opens one in maintenance mode"))?;
    let (mut ssh, hub) = (Command::new("ssh"), branch.via.as_ref().map(|via| via.address));
    if let Some(server) = &branch.login {
        ssh.args(hub.map(|hub| jump::option(hub, address)).transpose()?);
        ssh.args(login::ssh_options(address, server.port, &server.host_key));
    } else {
        out::warnings(&[format!(
            "{name} has reported no rescue login; trying the box's own SSH server"
        )]);
        ssh.args(hub.map(|hub| format!("-J{}", SocketAddr::new(hub, 22)))).arg(address.to_string());
    }
    Err(anyhow!(ssh.args(arguments).exec()).context("cannot run ssh; install openssh-client"))
}
