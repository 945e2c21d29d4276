//! Reads the crashes that systemd-coredump has logged. The core files themselves are not read.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use vsup_host::process::{Cgroups, Launch, Reaper};
use vsup_model::config::command::Command;
use vsup_model::name::ServiceName;
use vsup_model::time::WallTime;

const MESSAGE_ID: &str = "MESSAGE_ID=fc2e22bc6ee647b6b90729ab34a250b1";
/// The `journalctl` option that selects which fields of a core dump's entry to read. The other
/// fields include the process's environment and command line, which may hold secrets.
const FIELDS: &str = "--output-fields=MESSAGE,COREDUMP_PID,COREDUMP_SIGNAL_NAME,COREDUMP_EXE,\
                      COREDUMP_UNIT,COREDUMP_CGROUP";
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 4 << 20;

#[derive(Serialize)]
pub struct CoreDump {
    pub time: WallTime,
    pub pid: Option<i32>,
    pub signal: String,
    pub program: String,
    /// The backtrace of the thread that crashed. Empty where systemd-coredump has made none.
    pub backtrace: Vec<String>,
    #[serde(skip)]
    unit: String,
    #[serde(skip)]
    cgroup: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "SCREAMING_SNAKE_CASE")]
struct JournalEntry {
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    micros: String,
    message: String,
    coredump_pid: String,
    coredump_signal_name: String,
    coredump_exe: String,
    coredump_unit: String,
    coredump_cgroup: String,
}

/// The last 50 core dumps, the oldest first. A box with no journal has none.
pub async fn latest(reaper: &Reaper) -> Vec<CoreDump> {
    let arguments = ["--quiet", "--all", "--output=json", "--lines=50", FIELDS, MESSAGE_ID];
    let command = Command::new("journalctl", &arguments);
    let printed = Launch::default().output_of(reaper, &command, TIMEOUT, MAX_BYTES).await;
    let lines = printed.map(|(_, lines)| lines).unwrap_or_default();
    lines.lines().flat_map(serde_json::from_str).map(CoreDump::of).collect()
}

impl CoreDump {
    /// Whether this core dump came from `service`. If systemd runs the service, `unit` is the
    /// unit's real name, not an alias.
    pub fn is_of(&self, service: &ServiceName, unit: Option<&str>) -> bool {
        match unit {
            Some(unit) => self.unit == unit,
            None => self.cgroup.split('/').any(|part| part == Cgroups::name_of(service)),
        }
    }

    pub fn headline(&self) -> String {
        let pid = self.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
        format!("{} {} in {}{pid}", self.time.plain(), self.signal, self.program)
    }

    fn of(entry: JournalEntry) -> Self {
        let trace = entry.message.lines().skip_while(|line| !line.starts_with("Stack trace"));
        let frames = trace.skip(1).take_while(|line| line.starts_with('#'));
        Self {
            time: WallTime(entry.micros.parse::<i64>().unwrap_or_default() / 1000),
            pid: entry.coredump_pid.parse().ok(),
            backtrace: frames.map(String::from).collect(),
            signal: entry.coredump_signal_name,
            program: entry.coredump_exe,
            unit: entry.coredump_unit,
            cgroup: entry.coredump_cgroup,
        }
    }
}
