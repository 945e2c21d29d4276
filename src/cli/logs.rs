//! `vsup logs` and `vsup events`. They read the files, so they work with no supervisor running.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use super::tail::Tail;
use super::{Session, args, out};
use crate::config::Config;
use crate::logging::logs;
use crate::model::journal::Entry;
use crate::model::name::ServiceName;
use crate::model::text::printable;
use crate::store::if_present;

const OWN_LOGS: [&str; 2] = ["vsup", "charon"];

#[derive(Serialize)]
struct Line {
    time: String,
    service: String,
    line: String,
}

pub fn output(session: &Session, name: Option<ServiceName>, options: &args::Tail) -> Result<()> {
    let log_dir = session.dirs().log;
    let known = services(session, &log_dir)?;
    let of_service =
        |name: &ServiceName| (name.clone(), Tail::new(logs::service_log(&log_dir, name)));
    let mut tails: Vec<_> = match &name {
        None => known.iter().map(of_service).collect(),
        Some(name) if known.contains(name) => vec![of_service(name)],
        Some(name) if OWN_LOGS.contains(&&**name) => {
            vec![(name.clone(), Tail::new(logs::own_log(&log_dir, name)))]
        }
        Some(name) => bail!("there is no service `{name}`; `vsup status` lists them"),
    };
    let read = || {
        let mut lines = Vec::new();
        for (service, tail) in &mut tails {
            for stamped in tail.new_lines()? {
                let (time, line) = stamped.split_once(' ').unwrap_or(("", &stamped));
                lines.push(Line {
                    time: time.into(),
                    service: service.to_string(),
                    line: line.into(),
                });
            }
        }
        if tails.len() > 1 {
            lines.sort_by(|one, other| one.time.cmp(&other.time));
        }
        Ok(lines)
    };
    show(session, options, read, |Line { time, service, line }| match name {
        Some(_) => format!("{time} {}\n", with_tabs(line)),
        None => format!("{time} {service}: {}\n", with_tabs(line)),
    })
}

pub fn events(session: &Session, options: &args::Tail) -> Result<()> {
    let mut tail = Tail::new(logs::journal(&session.dirs().log));
    // A power cut may have left half a line.
    let read =
        || Ok(tail.new_lines()?.iter().flat_map(|line| serde_json::from_str(line)).collect());
    show(session, options, read, |entry: &Entry| {
        let mut text = format!(
            "{} {:<8} {}\n",
            entry.time.plain(),
            entry.kind.to_string(),
            printable(&entry.text)
        );
        text.extend(entry.last_lines.iter().map(|line| format!("    | {}\n", with_tabs(line))));
        text
    })
}

fn with_tabs(line: &str) -> String {
    line.split('\t').map(printable).collect::<Vec<_>>().join("\t")
}

/// Those in the config, and those that have left a log.
fn services(session: &Session, log_dir: &Path) -> Result<BTreeSet<ServiceName>> {
    let configured =
        Config::load(&session.config).map(|config| config.services).unwrap_or_default();
    let mut names: BTreeSet<_> = configured.iter().map(|service| service.name.clone()).collect();
    let entries = if_present(std::fs::read_dir(log_dir.join("services")));
    let entries = entries.with_context(|| format!("cannot read {}", log_dir.display()))?;
    for entry in entries.into_iter().flatten().flatten() {
        let file = entry.file_name();
        names.extend(
            file.to_str().and_then(|it| it.strip_suffix(".log")?.parse::<ServiceName>().ok()),
        );
    }
    Ok(names)
}

/// JSON is one list, or one object a line when following.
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
            if !out::raw(&shown) {
                return Ok(());
            }
        }
        std::thread::sleep(Duration::from_millis(100));
        items = read()?;
    }
}
