//! `vsup check`: what is invalid or rules a rescue out is an error, and what would hinder one is a
//! warning.

use anyhow::Result;
use serde::Serialize;

use super::{Session, out};
use crate::alarm;
use crate::config::controller::{Auth, ControllerConfig};
use crate::config::input::InvalidFile;
use crate::config::service::Service;
use crate::config::{Config, Tunnel};
use crate::ipsec::initiator;
use crate::ipsec::usability::{self, NeedsRoot};
use crate::login::programs;
use crate::model::snapshot::{Credential, Snapshot, WanAddress};
use crate::model::unit::UnitState;
use crate::net::namespace::Namespace;
use crate::process::{Launch, Reaper, env_file};
use crate::snapshot::{self, Store};
use crate::sys::{self, clock, proc};
use crate::systemd::bus::{Bus, Links};
use crate::systemd::standing::Standing;
use crate::wan::dhcp;
use crate::wan::memory::{MemoryFile, Survey};
use crate::wan::netlink::Netlink;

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
        warnings.extend(crate::controller::check(&session.config, &config)?);
        warnings.extend(crate::controller::fence::check(&config));
        let upstream = crate::controller::upstream_snapshot(&config)?;
        let snapshots: Vec<_> = upstream.iter().map(|it| ("upstream".to_owned(), it)).collect();
        let uses_certificates = config.auth == Auth::Certificate;
        warnings.extend(ask_strongswan(session, &config.tunnel, &snapshots, uses_certificates)?);
        if config.login.is_some() {
            // Operators may log in from other hosts, so the controller works without it.
            let ssh = sys::run_daemon(async { programs::require_ssh(&Reaper::start()?).await });
            warnings.extend(ssh.err().map(|error| format!("no `vsup controller ssh`: {error:#}")));
        }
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
    warnings.extend(config.services.iter().flat_map(|it| skipped_lines(it)));
    warnings.extend(unstartable_units(&config));
    if stored.usable.is_empty() {
        warnings.push("no snapshot, so no rescue; run `vsup snapshot import FILE`".into());
    }
    warnings.extend(stored.warnings);
    let memory = MemoryFile::new(&config.dirs.state, Some(&session.config)).read();
    let survey = sys::run_daemon(async { Survey::take(&Netlink::open()?).await });
    for (name, snapshot) in &stored.usable {
        let misfits = survey.iter().flat_map(|now| memory.misfits(snapshot, now));
        let found =
            snapshot::warnings(snapshot).into_iter().chain(unusable_here(snapshot, &config));
        warnings.extend(found.chain(misfits).map(|warning| format!("snapshot {name}: {warning}")));
    }
    let named = stored.usable.iter().map(|(name, it)| (format!("snapshot {name}"), &**it));
    warnings.extend(ask_strongswan(session, &config.tunnel, &named.collect::<Vec<_>>(), false)?);
    warnings.extend(config.alarms.iter().filter_map(alarm::unusable));
    let no_namespace = Namespace::create().err();
    warnings.extend(no_namespace.as_ref().map(initiator::without_namespace));
    let has_login = stored.usable.iter().any(|(_, it)| config.login.of(it).is_some());
    if has_login {
        sys::run_daemon(async { programs::require_both(&Reaper::start()?).await })
            .map_err(|error| InvalidFile::new(&session.config, None, format!("{error:#}")))?;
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

/// Fails if no tunnel can come up with one of them, or with any. Returns warnings.
fn ask_strongswan(
    session: &Session,
    settings: &Tunnel,
    snapshots: &[(String, &Snapshot)],
    uses_certificates: bool,
) -> Result<Vec<String>, InvalidFile> {
    let invalid = |why| InvalidFile::new(&session.config, None, why);
    let unnamed: Vec<_> = snapshots.iter().map(|(_, snapshot)| *snapshot).collect();
    let examined = sys::run_daemon(async {
        usability::examine_with(&Reaper::start()?, settings, &unnamed, uses_certificates).await
    });
    let findings = match examined {
        Ok(findings) => findings,
        Err(error) if error.is::<NeedsRoot>() => return Ok(vec![error.to_string()]),
        Err(error) => return Err(invalid(format!("no tunnel can come up: {error:#}"))),
    };
    let mut warnings = Vec::new();
    for ((name, _), verdict) in snapshots.iter().zip(findings.snapshots) {
        if let Some(why) = verdict.unusable {
            return Err(invalid(format!("{name} can never connect: {why}")));
        }
        warnings.extend(verdict.warnings.iter().map(|warning| format!("{name}: {warning}")));
    }
    findings
        .no_esp
        .map_or(Ok(warnings), |why| Err(invalid(format!("no tunnel can come up: {why}"))))
}

fn unstartable(service: &Service) -> Option<String> {
    let run = service.run()?;
    let problem = match Launch::resolve(&run.context) {
        Ok(launch) if launch.can_find(&run.command) => return None,
        Ok(_) => format!("{} is not an executable file", run.command.program),
        Err(error) => format!("{error:#}"),
    };
    Some(format!("{} would not start: {problem}", service.name))
}

fn skipped_lines(service: &Service) -> impl Iterator<Item = String> {
    service.run().into_iter().flat_map(|run| &run.context.env_files).filter_map(|file| {
        let line = env_file::read(file).ok()?.skipped?;
        Some(format!("{}:{line}: this is not NAME=value, and is skipped", file.path.display()))
    })
}

fn unstartable_units(config: &Config) -> Vec<String> {
    let units: Vec<_> =
        config.services.iter().filter_map(|it| Some((&it.name, it.unit()?))).collect();
    if units.is_empty() {
        return Vec::new();
    }
    let asked = sys::run_daemon(async {
        let (mut bus, mut warnings) = (Bus::connect().await?, Vec::new());
        for (name, unit) in units {
            let standing = Standing::read(&mut bus, unit.as_str()).await?;
            if let UnitState::Off(why) = standing.interpret(UnitState::Inactive) {
                warnings.push(format!("{name} would not start: {unit} is {why}"));
                continue;
            }
            let links: Links = bus.properties(&standing.path).await?;
            let problem = match links.load_state.as_deref() {
                Some("loaded") => continue,
                Some("not-found") => "does not exist",
                _ => "does not load; see `systemctl status`",
            };
            warnings.push(format!("{name} would not start: {unit} {problem}"));
        }
        Ok(warnings)
    });
    asked.unwrap_or_else(|error| vec![format!("cannot ask systemd about the units: {error:#}")])
}

fn unusable_here(snapshot: &Snapshot, config: &Config) -> Vec<String> {
    let mut problems = Vec::new();
    if config.tunnel.any_port || snapshot.wans.iter().any(|wan| wan.address == WanAddress::Dhcp) {
        problems.extend(dhcp::find_client().err().map(|error| format!("{error:#}")));
    }
    if let Credential::Certificate(certificate) = &snapshot.credential {
        problems.extend(certificate.validity_warning(clock::wall()));
    }
    problems
}

/// A tunnel is of little use with nothing to log in to.
fn no_ssh(config: &Config) -> Option<String> {
    let is_server = |word: &str| SSH_SERVERS.contains(&word.rsplit('/').next().unwrap_or(word));
    let serves = |service: &Service| {
        let commands = service.run().map(|run| &run.command).into_iter();
        let words = commands.flat_map(|it| std::iter::once(&it.program).chain(&it.arguments));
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
