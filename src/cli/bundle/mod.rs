//! `vsup bundle`: what it takes to find a fault from afar, in one archive.

mod archive;
mod secrets;

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::logs::{OWN_LOGS, entry_text};
use super::{Misuse, Session, out, status};
use crate::branch::protocol::Request;
use crate::config::command::Command;
use crate::config::dirs::Dirs;
use crate::config::secrets::without_secrets;
use crate::logging::logs::{self, LogFile};
use crate::logging::{rotation, staging};
use crate::model::failure::Exit;
use crate::model::journal::Entry;
use crate::model::status::Status;
use crate::process::{Launch, Reaper};
use crate::snapshot::View;
use crate::store::if_present;
use archive::{Archive, PART_TIMEOUT, off_thread};
use secrets::Known;

const PART_BYTES: u64 = 1 << 20;
const SERVICE_BYTES: u64 = 256 << 10;

/// None of these prints a key, or a command line.
const COMMANDS: [(&str, &str); 17] = [
    ("network/addresses", "ip -details address"),
    ("network/links", "ip -statistics link"),
    ("network/neighbours", "ip neighbour"),
    ("network/routes", "ip -4 route show table all"),
    ("network/routes6", "ip -6 route show table all"),
    ("network/rules", "ip -4 rule"),
    ("network/rules6", "ip -6 rule"),
    ("network/nftables", "nft list ruleset"),
    ("network/iptables", "iptables-save"),
    ("network/ip6tables", "ip6tables-save"),
    ("system/kernel-messages", "dmesg"),
    ("system/kernel", "uname -a"),
    ("system/memory", "cat /proc/meminfo"),
    ("system/disk", "df -k"),
    ("system/inodes", "df -i"),
    ("system/processes", "ps -eo pid,ppid,user,stat,rss,time,wchan,comm"),
    ("system/failed-units", "systemctl --failed --no-pager"),
];

pub fn write(session: &Session, file: &Path) -> Result<()> {
    let is_stdout = file == Path::new("-");
    if is_stdout && io::stdout().is_terminal() {
        bail!(Misuse("the bundle is binary; redirect it to a file".into()));
    }
    let context = || format!("cannot write {}", file.display());
    let output = if is_stdout { stdout() } else { create(file) }.with_context(context)?;
    let archive = crate::sys::run_daemon(collect(session, Archive::new(output)))?;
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
        // Some file systems, such as a USB stick's, have no modes.
        let _ = file.set_permissions(Permissions::from_mode(0o600));
    }
    Ok(file)
}

/// The parts that matter most come first, since the archive's size and time are limited.
async fn collect(session: &Session, mut archive: Archive) -> Result<Archive> {
    let reaper = Reaper::start()?;
    let known = Known::find(session.config.clone()).await?;
    let Known { dirs, mask, .. } = &known;
    let asking = Session { config: session.config.clone(), json: false };
    let status = off_thread(move || asking.ask::<Status>(Request::Status, PART_TIMEOUT)).await;
    let json = status.as_ref().ok().map(serde_json::to_string_pretty).transpose()?;
    let screen = status.map_or_else(|error| format!("{error:#}\n"), |it| status::screen(&it));
    archive.add("status", async { Ok(mask.text(&screen)) }).await;
    if let Some(json) = json {
        archive.add("status.json", async { Ok(mask.text(&json)) }).await;
    }
    archive.add("events", events(&known)).await;
    for (name, text) in &known.texts {
        let masked = without_secrets(text, mask).context("it cannot be masked");
        archive.add(&format!("config/{name}"), async { masked }).await;
    }
    for (name, snapshot) in &known.snapshots {
        let yaml = serde_yaml::to_string(&View::new(snapshot, false))?;
        archive.add(&format!("snapshots/{name}.yaml"), async { Ok(mask.text(&yaml)) }).await;
    }
    for name in OWN_LOGS {
        let log =
            async { Ok(mask.text(&tail(dirs, logs::own_log(&dirs.log, name), PART_BYTES).await?)) };
        archive.add(&format!("logs/{name}"), log).await;
    }
    for (name, line) in COMMANDS {
        let words: Vec<_> = line.split(' ').collect();
        let output = async { Ok(mask.text(&output_of(&reaper, &words, PART_BYTES).await?)) };
        archive.add(name, output).await;
    }
    for service in &known.services {
        let output = async {
            let text = match service.unit() {
                None => {
                    tail(dirs, logs::service_log(&dirs.log, &service.name), SERVICE_BYTES).await?
                }
                Some(unit) => {
                    let words = ["journalctl", "--quiet", "--lines=2000", "--unit", unit.as_str()];
                    output_of(&reaper, &words, SERVICE_BYTES).await?
                }
            };
            Ok(mask.text(&text))
        };
        archive.add(&format!("logs/services/{}", service.name), output).await;
    }
    known.problems.iter().for_each(|problem| archive.note(mask.text(problem)));
    Ok(archive)
}

async fn events(known: &Known) -> Result<String> {
    let journal = tail(&known.dirs, logs::journal(&known.dirs.log), PART_BYTES).await?;
    let entries = journal.lines().flat_map(serde_json::from_str::<Entry>).map(|mut entry| {
        let can_mask = known.services.iter().any(|it| entry.service.as_ref() == Some(&it.name));
        entry.last_lines.retain(|_| can_mask);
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
            let (room, mut older) = (limit - bytes.len() as u64, Vec::new());
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(room)))?;
            file.take(room).read_to_end(&mut older)?;
            bytes.splice(..0, older);
        }
        Ok(from_a_line_start(String::from_utf8_lossy(&bytes).into_owned(), limit))
    })
    .await
}

/// Half a secret would not be recognised.
fn from_a_line_start(text: String, limit: u64) -> String {
    match text.len() as u64 >= limit {
        true => text.split_once('\n').map(|(_, rest)| rest.to_owned()).unwrap_or_default(),
        false => text,
    }
}
