//! Reads a systemd unit's output by running `journalctl`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use vsup_host::process::{Launch, Reaper};
use vsup_host::{process, sys};
use vsup_model::config::command::Command;
use vsup_model::failure::Exit;
use vsup_model::journal::LAST_BYTES;
use vsup_model::time::WallTime;
use vsup_model::unit::UnitName;

use super::bus::{Bus, Links};

/// The `journalctl` option that selects a unit's last lines of output. The count matches the number
/// of last lines that vsup keeps for a service that it runs itself.
const LAST_LINES: &str = "--lines=10";
/// The most journal entries to fetch on the first read of a unit's output, unless the caller gives
/// a count. The journal may reach back for years.
const MAX_LINES: usize = 10_000;
const NAME_TIMEOUT: Duration = Duration::from_secs(2);

/// The last lines that one run of a unit printed. Empty if `journalctl` takes longer than `limit`.
pub async fn last_lines(reaper: &Reaper, invocation: &str, limit: Duration) -> Vec<String> {
    let run = format!("_SYSTEMD_INVOCATION_ID={invocation}");
    let command = Command::new("journalctl", &["--quiet", "--output=cat", LAST_LINES, &run]);
    match Launch::default().output_of(reaper, &command, limit, LAST_BYTES as u64).await {
        Ok((Exit::Code(0), text)) => text.lines().map(String::from).collect(),
        Ok(_) | Err(_) => Vec::new(),
    }
}

/// Resolves a unit alias to the unit's real name, or else returns `unit` unchanged. Only root can
/// ask systemd for the real name.
pub async fn real_name(unit: &UnitName) -> String {
    let asking = async {
        let mut bus = Bus::connect().await.ok()?;
        let path = bus.load(unit.as_str()).await.ok()?;
        bus.properties::<Links>(&path).await.ok()?.id
    };
    let answer = tokio::time::timeout(NAME_TIMEOUT, asking).await;
    answer.ok().flatten().unwrap_or_else(|| unit.to_string())
}

/// `journalctl` filters for both the given name and the unit's real name. The journal does not
/// resolve aliases, and may have entries from before the given name became an alias.
pub async fn unit_filters(unit: &UnitName) -> [String; 2] {
    [unit.to_string(), real_name(unit).await].map(|name| format!("--unit={name}"))
}

#[derive(Deserialize)]
struct JournalRecord {
    #[serde(rename = "__CURSOR")]
    cursor: String,
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    micros: String,
    #[serde(rename = "MESSAGE")]
    message: Option<Text>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Text {
    Plain(String),
    /// A message that is not printable UTF-8.
    Bytes(Vec<u8>),
}

/// Reads a unit's last lines, and then whatever is added.
pub struct Journal {
    unit: UnitName,
    filters: Vec<String>,
    first_lines: usize,
    cursor: Option<String>,
}

impl Journal {
    pub fn new(unit: UnitName, first_lines: Option<usize>) -> Self {
        let filters = sys::run_daemon(async { Ok(unit_filters(&unit).await.into()) });
        let filters = filters.unwrap_or_else(|_| vec![format!("--unit={unit}")]);
        Self { unit, filters, first_lines: first_lines.unwrap_or(MAX_LINES), cursor: None }
    }

    pub fn new_lines(&mut self) -> Result<Vec<(WallTime, String)>> {
        let start = match &self.cursor {
            Some(cursor) => format!("--after-cursor={cursor}"),
            None => format!("--lines={}", self.first_lines.max(1)),
        };
        let mut child = std::process::Command::new("journalctl")
            .args(["--quiet", "--all", "--output=json", "--output-fields=MESSAGE", &start])
            .args(&self.filters)
            .env("PATH", process::PATH)
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot run journalctl")?;
        let mut lines = Vec::new();
        for json in
            child.stdout.take().into_iter().flat_map(|stdout| BufReader::new(stdout).lines())
        {
            let Ok(record) = serde_json::from_str::<JournalRecord>(&json?) else { continue };
            let text = match record.message {
                Some(Text::Plain(text)) => text,
                Some(Text::Bytes(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
                None => String::new(),
            };
            let time = WallTime(record.micros.parse::<i64>().unwrap_or_default() / 1000);
            lines.extend(text.lines().map(|line| (time, line.to_owned())));
            self.cursor = Some(record.cursor);
        }
        ensure!(child.wait()?.success(), "cannot read the journal of {}", self.unit);
        Ok(lines)
    }
}
