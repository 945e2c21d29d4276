//! `vsup logs` and `vsup events`. Both read the log files directly, so they work with no supervisor
//! running.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use vsup_host::cli::{Session, out};
use vsup_host::logging::logs;
use vsup_host::store::if_present;
use vsup_model::config::Config;
use vsup_model::config::dirs::Dirs;
use vsup_model::journal::Entry;
use vsup_model::name::ServiceName;
use vsup_model::status::Status;
use vsup_model::text::printable;
use vsup_model::time::WallTime;
use vsup_model::unit::UnitName;

use super::tail::Tail;
use super::{args, status};
use crate::branch::protocol::Request;
use crate::systemd::journal::Journal;

pub const OWN_LOGS: [&str; 3] = ["vsup", "charon", "undo"];

#[derive(Serialize)]
pub struct Line {
    time: String,
    service: String,
    line: String,
}

impl Line {
    pub fn plain(&self) -> String {
        format!("{} {}\n", self.time, with_tabs(&self.line))
    }
}

/// A reader of one service's output, which is in either a log file or systemd's journal.
pub struct Source {
    name: ServiceName,
    place: Place,
}

enum Place {
    File(Tail),
    Journal(Journal),
}

impl Source {
    pub fn of_service(
        dirs: &Dirs,
        name: &ServiceName,
        unit: Option<&UnitName>,
        first_lines: Option<usize>,
    ) -> Self {
        let place = match unit {
            Some(unit) => Place::Journal(Journal::new(unit.clone(), first_lines)),
            None => Place::File(Tail::new(dirs, logs::service_log(&dirs.log, name))),
        };
        Self { name: name.clone(), place }
    }

    pub fn new_lines(&mut self) -> Result<Vec<Line>> {
        let line = |time: &str, line: &str| Line {
            time: time.into(),
            service: self.name.to_string(),
            line: line.into(),
        };
        Ok(match &mut self.place {
            Place::File(tail) => {
                let stamped = tail.new_lines()?;
                let parts = stamped
                    .iter()
                    .map(|stamped_line| stamped_line.split_once(' ').unwrap_or(("", stamped_line)));
                parts.map(|(time, text)| line(time, text)).collect()
            }
            Place::Journal(journal) => journal
                .new_lines()?
                .iter()
                .map(|(time, text)| line(&time.to_string(), text))
                .collect(),
        })
    }
}

pub fn no_service(name: &ServiceName) -> String {
    format!("there is no service `{name}`; `vsup status` lists them")
}

pub fn output(session: &Session, name: Option<ServiceName>, options: &args::Tail) -> Result<()> {
    let dirs = session.dirs();
    let known = services(session, &dirs.log)?;
    let of_service = |name: &ServiceName| {
        Source::of_service(&dirs, name, known.get(name).and_then(Option::as_ref), options.lines)
    };
    let mut sources: Vec<_> = match &name {
        None => known.keys().map(of_service).collect(),
        Some(name) if known.contains_key(name) => vec![of_service(name)],
        Some(name) if OWN_LOGS.contains(&&**name) => {
            let place = Place::File(Tail::new(&dirs, logs::own_log(&dirs.log, name)));
            vec![Source { name: name.clone(), place }]
        }
        Some(name) => bail!(no_service(name)),
    };
    let read = || {
        let mut lines = Vec::new();
        for source in &mut sources {
            lines.extend(source.new_lines()?);
        }
        if sources.len() > 1 {
            lines.sort_by(|one, other| one.time.cmp(&other.time));
        }
        Ok(lines)
    };
    show(session, options, read, |line| match name {
        Some(_) => line.plain(),
        None => format!("{} {}: {}\n", line.time, line.service, with_tabs(&line.line)),
    })
}

pub fn events(
    session: &Session,
    since: Option<WallTime>,
    service: Option<ServiceName>,
    options: &args::Tail,
) -> Result<()> {
    let dirs = session.dirs();
    let mut tail = journal(&dirs);
    if let Some(name) = &service {
        let is_known = services(session, &dirs.log)?.contains_key(name)
            || new_entries(&mut journal(&dirs))?.iter().any(|entry| entry.service == service);
        ensure!(is_known, no_service(name));
    }
    let is_wanted = |entry: &Entry| {
        Some(entry.time) >= since && (service.is_none() || entry.service == service)
    };
    let read = || Ok(new_entries(&mut tail)?.into_iter().filter(is_wanted).collect());
    show(session, options, read, entry_text)
}

pub fn journal(dirs: &Dirs) -> Tail {
    Tail::new(dirs, logs::journal(&dirs.log))
}

/// Returns the entries added to vsup's journal of events since the last call. A line that does not
/// parse is skipped, since a power cut may have left half a line.
pub fn new_entries(journal: &mut Tail) -> Result<Vec<Entry>> {
    Ok(journal.new_lines()?.iter().flat_map(|line| serde_json::from_str(line)).collect())
}

pub fn entry_text(entry: &Entry) -> String {
    let time = entry.time.plain();
    let kind = entry.kind.to_string();
    let mut text = format!("{time} {kind:<8} {}\n", printable(&entry.text));
    text.extend(entry.last_lines.iter().map(|line| format!("    | {}\n", with_tabs(line))));
    text
}

fn with_tabs(line: &str) -> String {
    line.split('\t').map(printable).collect::<Vec<_>>().join("\t")
}

/// Lists the services whose output can be shown: those in the config, each with its systemd unit if
/// it has one, and any others that have left a log file.
fn services(session: &Session, log_dir: &Path) -> Result<BTreeMap<ServiceName, Option<UnitName>>> {
    let entries = if_present(std::fs::read_dir(log_dir.join("services")));
    let entries = entries.with_context(|| format!("cannot read {}", log_dir.display()))?;
    let logged = entries.into_iter().flatten().flatten().filter_map(|entry| {
        Some((entry.file_name().to_str()?.strip_suffix(".log")?.parse().ok()?, None))
    });
    let mut names: BTreeMap<_, _> = logged.collect();
    match Config::load(&session.config) {
        Ok(config) => {
            for service in &config.services {
                names.insert(service.name.clone(), service.unit().cloned());
            }
        }
        // The config is invalid, so ask the supervisor, which runs on the last good config.
        Err(_) => {
            let running = session.ask::<Status>(Request::Status, status::REPLY_TIMEOUT);
            if let Ok(status) = running {
                for service in status.services {
                    names.insert(service.name, service.unit);
                }
            }
        }
    }
    Ok(names)
}

/// Prints the items that `read` returns, and with `--follow` keeps polling for more. JSON output is
/// one array, or one object per line with `--follow`.
fn show<T: Serialize>(
    session: &Session,
    options: &args::Tail,
    mut read: impl FnMut() -> Result<Vec<T>>,
    text: impl Fn(&T) -> String,
) -> Result<()> {
    let mut items = read()?;
    items.drain(..items.len().saturating_sub(options.lines.unwrap_or(usize::MAX)));
    if !options.follow {
        return session.report(&items, |items| items.iter().map(text).collect());
    }
    loop {
        for item in &items {
            let shown = if session.json { serde_json::to_string(item)? + "\n" } else { text(item) };
            if !out::raw(&shown)? {
                return Ok(());
            }
        }
        std::thread::sleep(Duration::from_millis(100));
        items = read()?;
    }
}
