//! Runs vsup's binary as a helper. vsup, udhcpc and sshd each start the binary with an
//! environment variable that names the job to do.

use anyhow::Result;
use vsup_host::cli::{Exit, out};
use vsup_host::process::helper::Job;

use crate::ipsec::relay::Relay;
use crate::kit::view;
use crate::login::{Acceptor, shell};
use crate::wan::dhcp;

/// If an environment variable names a helper job, does that job and returns its outcome. Returns
/// `None` if the process was started for an ordinary command.
pub fn run_if_asked() -> Option<Result<Exit>> {
    if let Err(error) = view::become_if_asked() {
        return Some(Err(error));
    }
    if let Some(lease) = dhcp::hook_output() {
        return Some(out::raw(&lease).map(|_| Exit::Success));
    }
    if let Some(went_well) = Relay::run_if_asked().or_else(Acceptor::run_if_asked) {
        return Some(Ok(if went_well { Exit::Success } else { Exit::Failure }));
    }
    shell::become_if_asked().err().map(Err)
}
