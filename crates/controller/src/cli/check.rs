//! `vsup check`, for a controller's config.

use std::path::Path;

use anyhow::Result;
use vsup_host::cli::Session;
use vsup_host::cli::check_report::CheckReport;
use vsup_host::process::Reaper;
use vsup_host::sys;
use vsup_model::config::input::InvalidFile;
use vsup_rescue::alarm;
use vsup_rescue::ipsec::usability;
use vsup_rescue::login::programs;

use crate::config::web::SecureUrl;
use crate::config::{Auth, ControllerConfig};
use crate::policy::agreement;
use crate::policy::terms::counted;
use crate::store::{Store, enrolment, sql};
use crate::terms::Verdict;
use crate::web::{oidc, terminal, tls};
use crate::{fence, terms, upstream};

pub fn examine(session: &Session) -> Result<CheckReport> {
    let path = &session.config;
    let config = ControllerConfig::load(path)?;
    let mut warnings: Vec<_> = config.alarms.iter().filter_map(alarm::unusable).collect();
    warnings.extend(with_database(path, &config)?);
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
        // A missing ssh client is only a warning, because operators may log in to branches from
        // other hosts.
        let ssh = sys::run_daemon(async { programs::require_ssh(&Reaper::start()?).await });
        warnings.extend(ssh.err().map(|error| format!("no `vsup controller ssh`: {error:#}")));
    }
    warnings.extend(about_web(&config));
    Ok(CheckReport { warnings, ..CheckReport::default() })
}

fn about_web(config: &ControllerConfig) -> Vec<String> {
    let Some(address) = config.web else { return Vec::new() };
    let is_plain = config.web_tls.is_none() && config.web_proxy.is_none();
    // Without a proxy, people open `url` on the controller itself.
    let direct = config.url.as_ref().filter(|url| url.is_https() && config.web_proxy.is_none());
    let direct = direct.map(SecureUrl::parsed).filter(|_| config.web_tls.is_some());
    let findings = [
        (
            direct.is_some_and(|url| url.port_or_known_default() != Some(address.port())),
            "`url` has another port than `web`; unless something forwards that port, correct `url`",
        ),
        (
            direct.is_some_and(|url| url.path() != "/"),
            "`url` has a path, which works only behind a reverse proxy; remove the path",
        ),
        (
            direct.is_some() && address.ip().is_loopback(),
            "`web` listens only on loopback, so nobody else reaches `url`; set one like 0.0.0.0:8443",
        ),
        (
            config.login_rules.is_some() && config.login.is_none(),
            "`login` lets nobody in; list `keys`, or set `operators: true`",
        ),
        (
            is_plain && !address.ip().is_loopback(),
            "`web` is open to the network in plain HTTP, which shows it tokens and keys; set `web_tls`",
        ),
        (
            config.lets_operators_in()
                && config.operators.is_some()
                && terminal::emulator_directory().is_none(),
            terminal::NO_EMULATOR,
        ),
    ];
    findings.into_iter().filter(|(holds, _)| *holds).map(|(_, warning)| warning.into()).collect()
}

/// Checks the files that the config refers to, and whether the config would cut off enrolled
/// branches. Returns an error for anything that would make a reload fail, and warnings for the
/// rest.
pub fn validate(path: &Path, config: &ControllerConfig) -> Result<Vec<String>> {
    upstream::read_snapshot(config)?;
    config.web_tls.as_ref().map_or(Ok(()), tls::require_usable)?;
    for provider in config.operators.iter().flat_map(|operators| &operators.oidc) {
        oidc::client_secret(provider)?;
        provider.ca.as_ref().map(|ca| vsup_rescue::net::http::authorities(ca)).transpose()?;
    }
    for server in config.database.iter().flat_map(|database| &database.servers) {
        sql::tls::connector(server)?;
    }
    let verdict = Verdict::on(path, config)?;
    if let Some(refusal) = verdict.refusal() {
        return Err(InvalidFile::new(path, None, refusal).into());
    }
    let accepted = verdict.cut_offs.iter().map(|change| format!("as accepted, changing {change}"));
    let fits = Store::new(config.clone().into())?.read_local(|tx| enrolment::fits(tx, config))?;
    let moved = if fits { Vec::new() } else { terms::local_enrolment(config)?.fit_pool(config)? };
    Ok(accepted.chain(verdict.warnings).chain(moved).collect())
}

/// Like [`validate`], but if the config names a shared database, also warns about settings that
/// differ from the other controllers', and about branches in `state_dir` that the database lacks.
fn with_database(path: &Path, config: &ControllerConfig) -> Result<Vec<String>> {
    let mut warnings = validate(path, config)?;
    if config.database.is_none() {
        return Ok(warnings);
    }
    let store = Store::new(config.clone().into())?;
    let local = terms::local_enrolment(config)?;
    let shared = store.database.read(enrolment::whole_if_any).unwrap_or_else(|error| {
        warnings.push(format!("the members are compared as they last were: {error:#}"));
        local.clone()
    });
    warnings.extend(agreement::warnings(config, &shared.common));
    let unknown = terms::count_unknown(&local, &shared);
    if unknown > 0 {
        warnings.push(format!(
            "the database lacks {} of `state_dir`, which no other member would admit; run `vsup controller migrate`",
            counted(unknown)
        ));
    }
    Ok(warnings)
}
