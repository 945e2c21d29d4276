//! `vsup check`, for a controller's config.

use anyhow::Result;
use vsup_host::cli::Session;
use vsup_host::cli::check_report::CheckReport;
use vsup_host::process::Reaper;
use vsup_host::sys;
use vsup_rescue::alarm;
use vsup_rescue::ipsec::usability;
use vsup_rescue::login::programs;

use crate::config::{Auth, ControllerConfig};
use crate::{fence, upstream};

pub fn examine(session: &Session) -> Result<CheckReport> {
    let path = &session.config;
    let config = ControllerConfig::load(path)?;
    let mut warnings: Vec<_> = config.alarms.iter().filter_map(alarm::unusable).collect();
    warnings.extend(crate::check(path, &config)?);
    warnings.extend(fence::check(&config));
    let upstream = upstream::read_snapshot(&config)?;
    let snapshots: Vec<_> =
        upstream.iter().map(|snapshot| ("upstream".to_owned(), snapshot)).collect();
    let uses_certificates = config.auth == Auth::Certificate;
    warnings.extend(usability::require_usable(
        path,
        &config.tunnel,
        &snapshots,
        uses_certificates,
    )?);
    if config.login.is_some() {
        // Operators may log in from other hosts, so the controller works without ssh.
        let ssh = sys::run_daemon(async { programs::require_ssh(&Reaper::start()?).await });
        warnings.extend(ssh.err().map(|error| format!("no `vsup controller ssh`: {error:#}")));
    }
    Ok(CheckReport { warnings, ..CheckReport::default() })
}
