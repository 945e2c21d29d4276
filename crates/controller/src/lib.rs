//! The staging controller: a strongSwan responder, the alarm intake, and the fleet's store.
//!
//! ```text
//! cli, api, web --> operations --> store --> roster --> responder --> charon
//!                                   ^  \---> courier --> consumers
//! branches --> intake --> link -----+
//! ```
#![forbid(unsafe_code)]

mod api;
mod audit_syslog;
mod beats;
pub mod branch_state;
pub mod cli;
pub mod config;
mod control;
mod courier;
mod daemon;
mod disk_watch;
pub mod enrolment;
pub mod fence;
mod gossip;
mod http;
mod intake;
mod join_intake;
mod link;
mod logins;
pub mod operations;
mod peers;
pub mod policy;
pub mod report;
mod responder;
mod review;
mod roster;
pub mod store;
mod terminal_output;
pub mod terms;
mod udp_port;
mod upstream;
pub mod web;
mod work_metrics;

use std::time::Duration;

use anyhow::Result;
pub use control::Request;
pub use responder::dhcp::fuzz as fuzz_dhcp;
use vsup_host::sys::clock;
use vsup_model::time::{Moment, Now};
use vsup_policy::context::Context;

fn now() -> Now {
    Now { at: Moment(0) + clock::since_boot(), wall: clock::wall() }
}

/// Runs `rules`, a step of a policy state machine, at the present time. Returns the step's result,
/// the actions that it asked for, and the time until its next deadline.
fn decide<Action, T>(rules: impl FnOnce(&mut Context<Action>) -> T) -> (T, Vec<Action>, Duration) {
    let now = now();
    let mut rng = fastrand::Rng::new();
    let mut cx = Context::new(now, &mut rng);
    let outcome = rules(&mut cx);
    let wait = cx.deadline.map_or(Duration::MAX, |at| at.since(now.at));
    (outcome, cx.actions, wait)
}

/// Runs blocking `work` on another thread, and waits for its result with no timeout.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
