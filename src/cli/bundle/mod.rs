//! `vsup bundle`: collects the logs and state needed for remote diagnosis into one archive.

mod archive;
mod secrets;

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use archive::{Archive, PART_TIMEOUT, off_thread};
use secrets::Known;
use serde_json::Value;
use vsup_host::cli::{Misuse, Session, out};
use vsup_host::logging::{LogFile, logs, rotation, staging};
use vsup_host::process::{Launch, Reaper};
use vsup_host::store::if_present;
use vsup_model::config::command::Command;
use vsup_model::config::dirs::Dirs;
use vsup_model::config::secrets::without_secrets;
use vsup_model::config::service::Service;
use vsup_model::failure::Exit;
use vsup_model::journal::Entry;
use vsup_model::mask::Mask;
use vsup_model::status::Status;
use vsup_rescue::snapshot::View;

use super::logs::{OWN_LOGS, entry_text};
use super::service::core_dumps_text;
use super::status;
use crate::branch::protocol::Request;
use crate::systemd::{core_dumps, journal};

const PART_BYTES: u64 = 1 << 20;
const SERVICE_BYTES: u64 = 256 << 10;

/// Commands that print kernel tables, each with its file name in the bundle. Their output holds no
/// service's secrets, so it is not masked. Masking could hide an ordinary word that happens to
/// equal a secret value.
const TABLES: [(&str, &str); 11] = [
    ("network/addresses", "ip -details address"),
    ("network/links", "ip -statistics link"),
    ("network/neighbours", "ip neighbour"),
    ("network/routes", "ip -4 route show table all"),
    ("network/routes6", "ip -6 route show table all"),
    ("network/rules", "ip -4 rule"),
    ("network/rules6", "ip -6 rule"),
    ("system/kernel", "uname -a"),
    ("system/memory", "cat /proc/meminfo"),
    ("system/disk", "df -k"),
    ("system/inodes", "df -i"),
];
/// Commands whose output may include text from a service, and so has secrets masked. Each is listed
/// with its file name in the bundle. None of them prints a key or a process's command line.
const COMMANDS: [(&str, &str); 6] = [
    ("network/nftables", "nft list ruleset"),
    ("network/iptables", "iptables-save"),
    ("network/ip6tables", "ip6tables-save"),
    ("system/kernel-messages", "dmesg"),
    ("system/processes", "ps -eo pid,ppid,user,stat,rss,time,wchan,comm"),
    ("system/failed-units", "systemctl --failed --no-pager"),
];
/// The status fields that are not masked, because they hold only vsup's own keywords or names from
/// the config.
const PLAIN_FIELDS: [&str; 6] = ["mode", "state", "name", "unit", "key", "carrier"];

pub fn write(session: &Session, file: &Path) -> Result<()> {
    let is_stdout = file == Path::new("-");
    if is_stdout && io::stdout().is_terminal() {
        bail!(Misuse("the bundle is binary; redirect it to a file".into()));
    }
    let context = || format!("cannot write {}", file.display());
    let output = if is_stdout { stdout() } else { create(file) }.with_context(context)?;
    let archive = vsup_host::sys::run_daemon(collect(session, Archive::new(output)))?;
    let missing = archive.finish().with_context(context)?;
    if is_stdout {
        return Ok(());
    }
    out::warnings(&missing);
    session.report(&serde_json::json!({"bundle": file, "missing": missing}), |_| {
        format!("Wrote {}", file.display())
    })
}

fn stdout() -> io::Result<File> {
    out::make_private();
    std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned().map(File::from)
}

fn create(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    if file.metadata()?.is_file() {
        // Ignore a failure, because some file systems, such as a USB stick's, have no file modes.
        let _ = file.set_permissions(Permissions::from_mode(0o600));
    }
    Ok(file)
}

/// Adds every part of the support bundle to `archive`. The parts that matter most come first,
/// because later ones are left out once the archive reaches its size or time limit.
async fn collect(session: &Session, mut archive: Archive) -> Result<Archive> {
    let reaper = Reaper::start()?;
    let known = Known::find(session.config.clone()).await?;
    let Known { dirs, mask, .. } = &known;
    let asking = Session { config: session.config.clone(), json: false };
    let status = off_thread(move || asking.ask::<Status>(Request::Status, PART_TIMEOUT)).await;
    let json = status.as_ref().ok().map(serde_json::to_value).transpose()?;
    let screen = match status {
        Ok(status) => status::screen(&status),
        Err(error) => format!("{error:#}\n"),
    };
    archive.add("status", async { Ok(mask.text(&screen)) }).await;
    if let Some(mut json) = json {
        mask_texts(&mut json, mask);
        archive.add("status.json", async { Ok(format!("{json:#}\n")) }).await;
    }
    archive.add("events", events(&known)).await;
    for (name, text) in &known.texts {
        let masked = without_secrets(text, mask).context("it cannot be masked");
        archive.add(&format!("config/{name}"), async { masked }).await;
    }
    for (name, snapshot) in &known.snapshots {
        let yaml = serde_yaml::to_string(&View::new(snapshot, false))?;
        let masked = without_secrets(&yaml, mask).context("it cannot be masked");
        archive.add(&format!("snapshots/{name}.yaml"), async { masked }).await;
    }
    for name in OWN_LOGS {
        let log = tail(dirs, logs::own_log(&dirs.log, name), PART_BYTES);
        archive.add(&format!("logs/{name}"), async { Ok(mask.log(&log.await?, own_stamp)) }).await;
    }
    for (parts, mask) in [(&TABLES[..], &Mask::default()), (&COMMANDS[..], mask)] {
        for (name, line) in parts {
            let words: Vec<_> = line.split(' ').collect();
            let output = async { Ok(mask.text(&output_of(&reaper, &words, PART_BYTES).await?)) };
            archive.add(name, output).await;
        }
    }
    let dumps = async { Ok(mask.text(&core_dumps_text(&core_dumps::latest(&reaper).await))) };
    archive.add("system/core-dumps", dumps).await;
    for service in &known.services {
        let name = format!("logs/services/{}", service.name);
        archive.add(&name, output_of_service(&reaper, &known, service)).await;
    }
    for problem in &known.problems {
        archive.note(mask.text(problem));
    }
    Ok(archive)
}

fn mask_texts(json: &mut Value, mask: &Mask) {
    match json {
        Value::String(text) => *text = mask.text(text),
        Value::Array(items) => {
            for item in items {
                mask_texts(item, mask);
            }
        }
        Value::Object(fields) => {
            for (name, value) in fields {
                if !PLAIN_FIELDS.contains(&name.as_str()) {
                    mask_texts(value, mask);
                }
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

async fn output_of_service(reaper: &Reaper, known: &Known, service: &Service) -> Result<String> {
    let Known { dirs, mask, .. } = known;
    let Some(unit) = service.unit() else {
        let log = tail(dirs, logs::service_log(&dirs.log, &service.name), SERVICE_BYTES).await?;
        return Ok(mask.log(&log, own_stamp));
    };
    let filters = journal::unit_filters(unit).await;
    let words = ["journalctl", "--quiet", "--all", "--lines=2000", &filters[0], &filters[1]];
    Ok(mask.log(&output_of(reaper, &words, SERVICE_BYTES).await?, journal_stamp))
}

fn own_stamp(line: &str) -> &str {
    line.split_once(' ').map_or("", |(time, _)| time)
}

/// Returns the prefix of a `journalctl` line, which is everything before `text` in
/// `Jan 05 03:12:44 box app[812]: text`. The continuation lines of an entry are indented and have
/// no prefix.
fn journal_stamp(line: &str) -> &str {
    if line.starts_with(' ') {
        return "";
    }
    line.find(": ").map_or("", |colon| &line[..=colon])
}

async fn events(known: &Known) -> Result<String> {
    let lines = tail(&known.dirs, logs::journal(&known.dirs.log), PART_BYTES).await?;
    let entries = lines.lines().flat_map(serde_json::from_str::<Entry>).map(|mut entry| {
        let can_mask =
            known.services.iter().any(|service| entry.service.as_ref() == Some(&service.name));
        if !can_mask {
            entry.last_lines.clear();
        }
        entry_text(&Entry { last_lines: known.mask.last_lines(&entry.last_lines), ..entry })
    });
    Ok(known.mask.text(&entries.collect::<String>()))
}

async fn output_of(reaper: &Reaper, words: &[&str], limit: u64) -> Result<String> {
    let command = Command::new(words[0], &words[1..]);
    let (exit, text) = Launch::default().output_of(reaper, &command, PART_TIMEOUT, limit).await?;
    let text = from_a_line_start(text, limit);
    Ok(if exit == Exit::Code(0) { text } else { format!("{text}\n{}: {exit}\n", words[0]) })
}

async fn tail(dirs: &Dirs, log: LogFile, limit: u64) -> Result<String> {
    let [first, second] = staging::places(dirs, &log);
    off_thread(move || {
        let mut bytes = Vec::new();
        for path in [&*log, &first, &second].into_iter().flat_map(rotation::generations).rev() {
            let Some(mut file) = if_present(File::open(path))? else { continue };
            let room = limit - bytes.len() as u64;
            let mut older = Vec::new();
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(room)))?;
            file.take(room).read_to_end(&mut older)?;
            bytes.splice(..0, older);
        }
        Ok(from_a_line_start(String::from_utf8_lossy(&bytes).into_owned(), limit))
    })
    .await
}

/// Drops the first line of a text that was cut at `limit`. That line may start with half a secret,
/// which the mask would not recognise.
fn from_a_line_start(text: String, limit: u64) -> String {
    if (text.len() as u64) < limit {
        return text;
    }
    text.split_once('\n').map(|(_, rest)| rest.to_owned()).unwrap_or_default()
}
