//! `vsup check`: what is invalid is an error, and what would hinder a rescue is a warning.

use anyhow::Result;
use serde::Serialize;

use super::{Session, out};
use crate::alarm;
use crate::config::Config;
use crate::config::controller::ControllerConfig;
use crate::config::input::InvalidFile;
use crate::config::service::Service;
use crate::ipsec::{charon, initiator};
use crate::login;
use crate::model::snapshot::{Credential, Snapshot, WanAddress};
use crate::net::namespace::Namespace;
use crate::process::Launch;
use crate::snapshot::{self, Store};
use crate::sys::{clock, proc};
use crate::wan::dhcp;

const SSH_SERVERS: [&str; 3] = ["sshd", "dropbear", "tinysshd"];

#[derive(Serialize)]
struct Report {
    valid: bool,
    error: Option<String>,
    /// Null for a controller.
    services: Option<usize>,
    snapshots: Vec<String>,
    warnings: Vec<String>,
}

pub fn run(session: &Session) -> Result<()> {
    let report = examine(session).inspect_err(|error| {
        let (error, none) = (Some(format!("{error:#}")), Vec::new);
        let report =
            Report { valid: false, error, services: None, snapshots: none(), warnings: none() };
        let _ = session.report(&report, |_| String::new());
    })?;
    if !session.json {
        out::warnings(&report.warnings);
    }
    session.report(&report, |report| {
        let Some(services) = report.services else {
            return format!("{} is valid, for a controller", session.config.display());
        };
        let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (services, snapshots) =
            (count(services, "service"), count(report.snapshots.len(), "snapshot"));
        format!("{} is valid: {services}, {snapshots}", session.config.display())
    })
}

fn examine(session: &Session) -> Result<Report> {
    if ControllerConfig::is_meant(&session.config) {
        let config = ControllerConfig::load(&session.config)?;
        let mut warnings: Vec<_> = config.alarms.iter().filter_map(alarm::unusable).collect();
        warnings.extend(charon::find(&config.tunnel).err().map(|error| format!("{error:#}")));
        warnings.extend(crate::controller::check(&config)?);
        return Ok(Report {
            valid: true,
            error: None,
            services: None,
            snapshots: Vec::new(),
            warnings,
        });
    }
    let config = Config::load(&session.config)?;
    let stored = Store::new(&config.dirs.state, &session.config).load()?;
    if let Some((name, why)) = stored.damaged.first() {
        let problem = format!("snapshot {name} is damaged; import it again: {why}");
        return Err(InvalidFile::new(&config.dirs.state, None, problem).into());
    }
    let mut warnings: Vec<String> =
        config.services.iter().filter_map(|it| unstartable(it)).collect();
    if stored.usable.is_empty() {
        warnings.push("no snapshot, so no rescue; run `vsup snapshot import FILE`".into());
    }
    warnings.extend(stored.warnings);
    for (name, snapshot) in &stored.usable {
        let found = snapshot::warnings(snapshot).into_iter().chain(unusable_here(snapshot));
        warnings.extend(found.map(|warning| format!("snapshot {name}: {warning}")));
    }
    warnings.extend(charon::find(&config.tunnel).err().map(|error| format!("{error:#}")));
    warnings.extend(config.alarms.iter().filter_map(alarm::unusable));
    let no_namespace = Namespace::create().err();
    warnings.extend(no_namespace.as_ref().map(initiator::without_namespace));
    let has_login = stored.usable.iter().any(|(_, it)| config.login.of(it).is_some());
    if has_login {
        login::find_sshd().map_err(|error| InvalidFile::new(&session.config, None, error))?;
    }
    if !has_login || no_namespace.is_some() {
        warnings.extend(no_ssh(&config));
    }
    warnings.extend(clock::warning());
    let snapshots = stored.usable.iter().map(|(name, _)| name.to_string()).collect();
    Ok(Report {
        valid: true,
        error: None,
        services: Some(config.services.len()),
        snapshots,
        warnings,
    })
}

fn unstartable(service: &Service) -> Option<String> {
    let problem = match Launch::resolve(&service.run.context) {
        Ok(launch) if launch.can_find(&service.run.command) => return None,
        Ok(_) => format!("{} is not an executable file", service.run.command.program),
        Err(error) => format!("{error:#}"),
    };
    Some(format!("{} would not start: {problem}", service.name))
}

fn unusable_here(snapshot: &Snapshot) -> Vec<String> {
    let mut problems = Vec::new();
    if snapshot.wans.iter().any(|wan| wan.address == WanAddress::Dhcp) {
        problems.extend(dhcp::find_client().err().map(|error| format!("{error:#}")));
    }
    let absent =
        snapshot.wans.iter().filter(|wan| nix::net::if_::if_nametoindex(&*wan.interface).is_err());
    problems.extend(absent.map(|wan| format!("there is no interface {} now", wan.interface)));
    if let Credential::Certificate(certificate) = &snapshot.credential {
        problems.extend(certificate.validity_warning(clock::wall()));
    }
    problems
}

/// A tunnel is of little use with nothing to log in to.
fn no_ssh(config: &Config) -> Option<String> {
    let is_server = |word: &str| SSH_SERVERS.contains(&word.rsplit('/').next().unwrap_or(word));
    let serves = |service: &Service| {
        let words =
            std::iter::once(&service.run.command.program).chain(&service.run.command.arguments);
        words.flat_map(|word| word.split_whitespace()).any(is_server)
    };
    let supervised: Vec<_> = config.services.iter().filter(|service| serves(service)).collect();
    let is_critical =
        |name| config.services.iter().any(|it| it.name == name && (it.critical || it.owns_wan));
    if let Some(first) = supervised.first() {
        let blocked = supervised.iter().all(|it| it.needs.iter().cloned().any(is_critical));
        return blocked.then(|| {
            format!(
                "no SSH server may answer in maintenance: {} needs a critical service",
                first.name
            )
        });
    }
    let named = |pid| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| is_server(it.trim()))
    };
    let elsewhere = crate::ipsec::sockets::listens_on(22) || proc::all_pids().any(named);
    (!elsewhere).then(|| {
        "no SSH server would answer in maintenance: none runs, and none is a service".into()
    })
}
