//! `vsup check`: validates the config and snapshots. Anything invalid, or anything that makes a
//! rescue impossible, is an error. Anything that would only hinder a rescue is a warning.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use vsup_host::cli::check_report::CheckReport;
use vsup_host::cli::{CONTROLLER_CONFIG, DEFAULT_CONFIG, Session, out};
use vsup_host::process::{Launch, Reaper, env_file};
use vsup_host::sys;
use vsup_host::sys::{clock, proc};
use vsup_model::config::Config;
use vsup_model::config::input::InvalidFile;
use vsup_model::config::service::Service;
use vsup_model::snapshot::{Credential, Snapshot};
use vsup_model::unit::UnitState;
use vsup_model::wan::WanAddress;
use vsup_rescue::alarm;
use vsup_rescue::ipsec::{initiator, usability};
use vsup_rescue::login::programs;
use vsup_rescue::net::namespace::Namespace;
use vsup_rescue::snapshot::Store;
use vsup_rescue::wan::memory::{MemoryFile, Survey};
use vsup_rescue::wan::netlink::Netlink;
use vsup_rescue::wan::{dhcp, find_pppd};

use crate::systemd::bus::{Bus, Links};
use crate::systemd::standing::Standing;

const SSH_SERVERS: [&str; 3] = ["sshd", "dropbear", "tinysshd"];

/// If this host also has a controller's config, prints a note that a plain `vsup check` checks only
/// the branch's config. The operator could otherwise think that the controller's was checked.
pub fn mention_controller_config(session: &Session) {
    if session.config == Path::new(DEFAULT_CONFIG) && Path::new(CONTROLLER_CONFIG).exists() {
        out::problem(&format!(
            "This checks {DEFAULT_CONFIG}. For the controller, add --config {CONTROLLER_CONFIG}"
        ));
    }
}

pub fn examine(session: &Session) -> Result<CheckReport> {
    let config = Config::load(&session.config)?;
    let stored = Store::new(&config.dirs.state, &session.config).load()?;
    if let Some((name, why)) = stored.damaged.first() {
        let problem = format!("snapshot {name} is damaged; import it again: {why}");
        return Err(InvalidFile::new(&config.dirs.state, None, problem).into());
    }
    let mut warnings: Vec<String> =
        config.services.iter().filter_map(|service| unstartable(service)).collect();
    warnings.extend(config.services.iter().flat_map(|service| skipped_lines(service)));
    warnings.extend(unstartable_units(&config));
    if stored.usable.is_empty() {
        warnings.push("no snapshot, so no rescue; run `vsup snapshot import FILE`".into());
    }
    warnings.extend(stored.warnings);
    let memory = MemoryFile::new(&config.dirs.state, Some(&session.config)).read();
    let survey = sys::run_daemon(async { Survey::take(&Netlink::open()?).await });
    for (name, snapshot) in &stored.usable {
        let misfits = survey.iter().flat_map(|now| memory.misfits(snapshot, now));
        let found = vsup_model::config::snapshot_rules::warnings(snapshot)
            .into_iter()
            .chain(unusable_here(snapshot, &config));
        warnings.extend(found.chain(misfits).map(|warning| format!("snapshot {name}: {warning}")));
    }
    let named =
        stored.usable.iter().map(|(name, snapshot)| (format!("snapshot {name}"), &**snapshot));
    warnings.extend(usability::require_usable(
        &session.config,
        &config.tunnel,
        &named.collect::<Vec<_>>(),
        false,
    )?);
    warnings.extend(config.alarms.iter().filter_map(alarm::unusable));
    let no_namespace = Namespace::create().err();
    warnings.extend(no_namespace.as_ref().map(initiator::without_namespace));
    let has_login = stored.usable.iter().any(|(_, snapshot)| config.login.of(snapshot).is_some());
    if has_login {
        sys::run_daemon(async { programs::require_both(&Reaper::start()?).await })
            .map_err(|error| InvalidFile::new(&session.config, None, format!("{error:#}")))?;
    }
    if !has_login || no_namespace.is_some() {
        warnings.extend(no_ssh(&config));
    }
    warnings.extend(clock::warning());
    warnings.extend(crate::boot::safeguards::warnings());
    let snapshots = stored.usable.iter().map(|(name, _)| name.to_string()).collect();
    Ok(CheckReport { services: Some(config.services.len()), snapshots, warnings })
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
    let units: Vec<_> = config
        .services
        .iter()
        .filter_map(|service| Some((&service.name, service.unit()?)))
        .collect();
    if units.is_empty() {
        return Vec::new();
    }
    let asked = sys::run_daemon(async {
        let mut bus = Bus::connect().await?;
        let mut warnings = Vec::new();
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
    problems.extend(missing_diallers(snapshot));
    if let Credential::Certificate(certificate) = &snapshot.credential {
        problems.extend(certificate.validity_warning(clock::wall()));
    }
    problems
}

/// Warns of each program that is to connect a WAN, and that this box cannot run.
pub fn missing_diallers(snapshot: &Snapshot) -> BTreeSet<String> {
    let mut problems = BTreeSet::new();
    for wan in &snapshot.wans {
        if matches!(wan.address, WanAddress::Pppoe(_)) {
            problems.extend(find_pppd().err().map(|error| format!("{error:#}")));
        }
        let commands =
            wan.commands.iter().flat_map(|both| [&both.up].into_iter().chain(&both.down));
        for command in commands.filter(|command| !Launch::helper().can_find(command)) {
            problems.insert(format!("{wan}: {} is missing, or not executable", command.program));
        }
    }
    problems
}

/// Returns a warning if no SSH server would be running in maintenance mode. The rescue tunnel is of
/// little use if an operator cannot log in through it.
fn no_ssh(config: &Config) -> Option<String> {
    let is_server = |word: &str| SSH_SERVERS.contains(&word.rsplit('/').next().unwrap_or(word));
    let serves = |service: &Service| {
        let commands = service.run().map(|run| &run.command).into_iter();
        let words = commands
            .flat_map(|command| std::iter::once(&command.program).chain(&command.arguments));
        words.flat_map(|word| word.split_whitespace()).any(is_server)
    };
    let supervised: Vec<_> = config.services.iter().filter(|service| serves(service)).collect();
    let is_critical = |name| {
        let mut named = config.services.iter().filter(|service| service.name == name);
        named.any(|service| service.critical || service.owns_wan)
    };
    if let Some(first) = supervised.first() {
        let blocked =
            supervised.iter().all(|service| service.needs.iter().cloned().any(is_critical));
        if !blocked {
            return None;
        }
        return Some(format!(
            "no SSH server may answer in maintenance: {} needs a critical service",
            first.name
        ));
    }
    let is_server_process = |pid| {
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm"));
        name.is_ok_and(|name| is_server(name.trim()))
    };
    if vsup_rescue::ipsec::sockets::listens_on(22) || proc::all_pids().any(is_server_process) {
        return None;
    }
    Some("no SSH server would answer in maintenance: none runs, and none is a service".into())
}
