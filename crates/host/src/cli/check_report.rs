//! What `vsup check` prints, for a branch's config and for a controller's.

use anyhow::Result;
use serde::Serialize;

use super::{Session, out};

/// The results of checking a config that turned out to be valid.
#[derive(Default, Serialize)]
pub struct CheckReport {
    /// The number of services in a branch's config. Null for a controller's config.
    pub services: Option<usize>,
    pub snapshots: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
struct Printed<'a> {
    valid: bool,
    error: Option<String>,
    #[serde(flatten)]
    report: &'a CheckReport,
}

/// Prints the result of a config check. For an invalid config, returns the error, and with `--json`
/// also prints it as a report.
pub fn print(session: &Session, outcome: Result<CheckReport>) -> Result<()> {
    let report = outcome.inspect_err(|error| {
        let error = Some(format!("{error:#}"));
        let invalid = Printed { valid: false, error, report: &CheckReport::default() };
        let _ = session.report(&invalid, |_| String::new());
    })?;
    if !session.json {
        out::warnings(&report.warnings);
    }
    let path = session.config.display();
    session.report(&Printed { valid: true, error: None, report: &report }, |_| {
        let Some(services) = report.services else {
            return format!("{path} is valid, for a controller");
        };
        let services = counted(services, "service");
        let snapshots = counted(report.snapshots.len(), "snapshot");
        format!("{path} is valid: {services}, {snapshots}")
    })
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
