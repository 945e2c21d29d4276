//! `vsup controller gate`, which waits until a ring of a rollout has come back.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use vsup_host::cli::Session;
use vsup_model::text::printable;
use vsup_model::time::brief;

use super::client::Client;
use super::order_args::{Filters, Gate};
use crate::operations::gate::{CheckGate, GateReport};
use crate::operations::target::Target;
use crate::operations::{Error, ErrorKind};

const ASK_EVERY: Duration = Duration::from_secs(1);

pub fn run(
    session: &Session,
    client: &Client,
    Gate { names, labels, wait, allow }: Gate,
) -> Result<()> {
    let deadline = Instant::now() + wait.0;
    let target = Target { names, ..Filters { labels, ..Filters::default() }.target() };
    let mut report = client.call(CheckGate { target: target.clone(), since: None, allow })?;
    if report.passed + report.failed.len() == 0 {
        session.report(&report, |_| String::new())?;
        bail!("no branch has these labels, and an empty group does not pass");
    }
    let check = CheckGate { target, since: Some(report.since), allow };
    let mut pause = ASK_EVERY;
    while !report.is_open && Instant::now() < deadline {
        std::thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
        let asked_at = Instant::now();
        match client.call(check.clone()) {
            Ok(latest) => report = latest,
            Err(error) if may_pass(&error) => client.warn(vec![format!("{error:#}")]),
            Err(error) => return Err(error),
        }
        pause = ASK_EVERY + 2 * asked_at.elapsed();
    }
    session.report(&report, describe)?;
    if !report.is_open {
        let failed = report.failed.len();
        bail!(
            "{failed} of {} branches have not passed within {}",
            failed + report.passed,
            brief(wait.0)
        );
    }
    Ok(())
}

/// Whether `error` may be over at the next try, as when the controller is being reloaded.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Error>().is_none_or(|error| error.kind == ErrorKind::Unavailable)
}

fn describe(report: &GateReport) -> String {
    let failed = report
        .failed
        .iter()
        .map(|it| printable(&format!("{}: {}", it.branch, it.why)).into_owned());
    let mut lines = Vec::from_iter(failed);
    if report.is_open {
        lines.push(format!(
            "Passed: {} of {} branches",
            report.passed,
            report.passed + report.failed.len()
        ));
    }
    lines.join("\n")
}
