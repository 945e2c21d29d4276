//! `vsup controller ssh`, which logs in to a branch, and `ssh-config` and `known-host`, with which
//! plain OpenSSH does the same.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use vsup_host::cli::out;
use vsup_model::text::{printable, shell_word};
use vsup_rescue::login;

use super::client::{Client, Target};
use super::lists::all_branches;
use crate::enrolment::Branch;
use crate::operations::lists::{GetBranch, GetStatus, Status};
use crate::operations::logins::{PrepareLogin, Prepared};
use crate::operations::{Error, ErrorKind};
use crate::report::BranchReport;

/// The ending of the host names under which OpenSSH knows the branches.
const DOMAIN: &str = ".vsup";
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// Replaces this process with ssh, and so returns only on failure.
pub fn log_in(client: &Client, name: &str, arguments: &[OsString]) -> Result<()> {
    let status = await_tunnel(client, name)?;
    let branch = &client.call(GetBranch { name: name.into() })?;
    let address =
        branch.management_ip.with_context(|| format!("the address of {name} is not known"))?;
    let mut ssh = Command::new("ssh");
    ssh.args(proxy_option(client, &status, branch)?);
    if let Some(server) = &branch.login {
        ssh.args(login::trust_options(&server.host_key));
        ssh.arg(format!("-p{}", server.port.get()));
        ssh.arg(format!("root@{}", host_for_ssh(branch).unwrap_or(address.to_string())));
    } else {
        out::warnings(&[format!(
            "{name} has reported no rescue login; trying the box's own SSH server. To give it one, \
             set `login`, enrol it again and import that snapshot"
        )]);
        ssh.arg(address.to_string());
    }
    Err(anyhow!(ssh.args(arguments).exec()).context("cannot run ssh; install openssh-client"))
}

/// Returns once the branch has a tunnel. If it has to be summoned, says how long that will take.
pub fn await_tunnel(client: &Client, name: &str) -> Result<Status> {
    let status = client.call(GetStatus {})?;
    // A standalone controller's tunnels are known only while it runs. With a shared database,
    // another controller may have the branch's tunnel, so the login can go ahead without this one.
    if !status.is_running && !status.is_member {
        bail!(client.not_running());
    }
    let mut has_told = false;
    loop {
        let error = match client.call(PrepareLogin { name: name.into() }) {
            Ok(Prepared { is_ready: true, .. }) => return Ok(status),
            Ok(Prepared { notice, .. }) => {
                if let Some(notice) = notice.filter(|_| !has_told) {
                    out::problem(&printable(&notice));
                    has_told = true;
                }
                std::thread::sleep(ASK_AGAIN_AFTER);
                continue;
            }
            Err(error) => error,
        };
        match error.downcast_ref::<Error>().map(|error| error.kind) {
            // The wait for a check-in outlasts a reload of the controller.
            None if has_told && error.is::<reqwest::Error>() => std::thread::sleep(ASK_AGAIN_AFTER),
            Some(ErrorKind::NotFound) => {
                bail!("there is no branch {name}; `vsup controller branches` lists them")
            }
            _ => {
                client.warn(status.faults);
                return Err(error);
            }
        }
    }
}

/// The host name that ssh is given in place of the branch's address. Two hubs may use the same
/// addresses, and ssh would share one connection between two hosts of one address.
pub fn host_for_ssh(branch: &BranchReport) -> Option<String> {
    branch.via.as_ref().map(|_| Branch::slug(&branch.branch) + DOMAIN)
}

/// Returns the ssh option that routes the login through `vsup controller proxy`. Returns `None` if
/// ssh should connect directly, with a listed key, which needs nothing but the tunnel.
pub fn proxy_option(
    client: &Client,
    status: &Status,
    branch: &BranchReport,
) -> Result<Option<String>> {
    let takes_operators = branch.login.as_ref().is_none_or(|server| server.operators);
    let is_elsewhere = branch.controller.as_ref().is_some_and(|holder| *holder != status.address);
    let is_direct = matches!(client.target, Target::Local(_))
        && !(status.lets_operators_in && takes_operators)
        && !is_elsewhere
        && branch.via.is_none();
    // The name is in hex, since both a shell and Ansible's templates get to read the option.
    let command = own_command(client, &["proxy", "--hex", &hex::encode(&branch.branch)])?;
    Ok((!is_direct).then(|| format!("-oProxyCommand={command}")))
}

pub fn print_config(client: &Client) -> Result<()> {
    let proxy = own_command(client, &["proxy", "--"])?;
    let known_host = own_command(client, &["known-host", "--"])?;
    out::raw(&format!(
        "# From `vsup controller ssh-config`. Log in with `ssh BRANCH{DOMAIN}`.
Host *{DOMAIN}
    User root
    ProxyCommand {proxy} '%n'
    KnownHostsCommand {known_host} %n
    HostKeyAlias {}
    StrictHostKeyChecking yes
    UserKnownHostsFile /dev/null
    GlobalKnownHostsFile /dev/null
",
        login::HOST_KEY_ALIAS
    ))
    .map(drop)
}

pub fn print_known_host(client: &Client, host: &str) -> Result<()> {
    let name = branch_of_host(client, host)?;
    let server = client.call(GetBranch { name: name.clone() })?.login;
    let server = server.with_context(|| format!("{name} has reported no rescue login"))?;
    out::raw(&format!("{} {}\n", login::HOST_KEY_ALIAS, server.host_key.without_comment()))
        .map(drop)
}

/// Finds the branch that OpenSSH knows as `host`. A name that is no host name is spelled as in the
/// inventory.
pub fn branch_of_host(client: &Client, host: &str) -> Result<String> {
    let name = host.strip_suffix(DOMAIN).unwrap_or(host);
    let candidates = if name.contains('+') {
        all_branches(client, &Default::default(), false)?
    } else {
        Vec::new()
    };
    let spelled = candidates.into_iter().find(|report| Branch::slug(&report.branch) == name);
    Ok(spelled.map_or(name.into(), |report| report.branch))
}

/// A `vsup controller` command that asks the same controller as this one, for ssh to run.
fn own_command(client: &Client, arguments: &[&str]) -> Result<String> {
    let mut words = vec![vsup_host::process::installed_path()?.display().to_string()];
    if let Target::Local(local) = &client.target {
        words.extend(["--config".into(), local.config_path.display().to_string()]);
    }
    words.extend(["controller"].iter().chain(arguments).map(ToString::to_string));
    let words: Vec<_> = words.iter().map(|word| shell_word(word)).collect();
    // Double each `%`, since ssh expands `%` before it runs the command.
    Ok(words.join(" ").replace('%', "%%"))
}
