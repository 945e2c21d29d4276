//! The vsup under test, driven as an operator drives it.

use std::net::IpAddr;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{DIR, Host, Process, Ran, TIMEOUT, finish, kill, path, until_ok, write};

pub struct Branch {
    host: Host,
    supervisor: Option<Process>,
}

/// The output of `vsup status --json`.
pub struct Status(pub Value);

impl Branch {
    /// A daemon that only waits, and retries that come quickly.
    pub const APP: &str = "restart: {delay: 20ms, max_delay: 200ms}\n\
                           services:\n  app:\n    command: [sleep, '600']\n";

    /// A branch that is not yet started. Its directories are `branch/state`, `branch/run` and
    /// `branch/log`.
    pub fn new(config: &str) -> Self {
        Self::on(Host::BRANCH, config)
    }

    /// A branch on `host` that is not yet started. Its files are in the lab's directory of the
    /// host's name.
    pub fn on(host: Host, config: &str) -> Self {
        let branch = Self { host, supervisor: None };
        branch.configure(config);
        branch
    }

    pub fn started(config: &str) -> Self {
        let mut branch = Self::new(config);
        branch.start();
        branch
    }

    pub fn with_snapshot(config: &str, snapshot: &str) -> Self {
        let mut branch = Self::new(config);
        branch.import(snapshot);
        branch.start();
        branch
    }

    /// Writes the config. The three directories take its first three lines, so `config` starts at
    /// line 4.
    pub fn configure(&self, config: &str) {
        let home = format!("{DIR}/{}", self.host.name);
        let dirs = format!("state_dir: {home}/state\nrun_dir: {home}/run\nlog_dir: {home}/log\n");
        // A kit would copy the large unoptimised binary, so only the tests that ask for one get it.
        // Neither a controller nor the released binary knows the key.
        let is_controller = config.lines().any(|line| line.starts_with("management:"));
        let has_a_say = config.contains("rescue_kit") || is_controller || path("released").exists();
        let no_kit = if has_a_say { "" } else { "\nrescue_kit: false\n" };
        write(&format!("{}/vsup.yaml", self.host.name), dirs + config + no_kit);
    }

    #[track_caller]
    pub fn import(&self, snapshot: &str) {
        let file = write("snapshot.yaml", snapshot);
        self.vsup(&format!("snapshot import {}", file.display())).succeeded();
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(path("bin/vsup"));
        command.env("VSUP_CONFIG", format!("{DIR}/{}/vsup.yaml", self.host.name));
        command.args(arguments.split(' '));
        command
    }

    pub fn vsup(&self, arguments: &str) -> Ran {
        finish(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.vsup(&format!("{arguments} --json")).succeeded()).unwrap()
    }

    /// Waits until the journal has `text`, and returns it. The wait is needed because a separate
    /// thread writes the journal, after the event.
    #[track_caller]
    pub fn journal_with(&self, text: &str) -> String {
        until_ok(&format!("{text:?} in the journal"), TIMEOUT, || {
            let journal = self.vsup("events").succeeded();
            if journal.contains(text) { Ok(journal) } else { Err(journal) }
        })
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.start_as(&mut self.command("run"));
    }

    #[track_caller]
    pub fn start_as(&mut self, command: &mut Command) {
        self.supervisor = Some(Process::start(self.host.name, command));
        self.until("vsup to answer", |_| true);
    }

    pub fn pid(&self) -> i32 {
        self.supervisor.as_ref().unwrap().pid()
    }

    #[track_caller]
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.supervisor.take().unwrap().end(signal)
    }

    /// Kills vsup and starts a new one. The old process is not reaped, since a frozen disk may keep
    /// it from ending.
    #[track_caller]
    pub fn kill_and_start(&mut self) {
        let pid = self.pid();
        kill(pid);
        std::mem::forget(self.supervisor.take());
        super::until("its main thread to end", || !super::is_alive(pid));
        self.start();
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.try_status().unwrap()
    }

    #[track_caller]
    pub fn until(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        self.until_within(TIMEOUT, what, holds)
    }

    #[track_caller]
    pub fn until_within(
        &self,
        limit: Duration,
        what: &str,
        holds: impl Fn(&Status) -> bool,
    ) -> Status {
        until_ok(what, limit, || match self.try_status() {
            Ok(status) if holds(&status) => Ok(status),
            Ok(status) => Err(format!("{status:?}")),
            Err(ran) => Err(format!("{ran:?}")),
        })
    }

    /// Waits for the service to be running, and returns its pid.
    #[track_caller]
    pub fn running(&self, service: &str) -> i32 {
        let status =
            self.until(&format!("{service} to run"), |status| status.state(service) == "running");
        status.pid(service).unwrap()
    }

    /// Kills the service, and waits each time until vsup has seen it.
    #[track_caller]
    pub fn crash(&self, service: &str, times: usize) {
        for _ in 0..times {
            let pid = self.running(service);
            kill(pid);
            self.until("the crash to be seen", |status| status.pid(service) != Some(pid));
        }
    }

    /// Waits for the tunnel, and returns the management IP.
    #[track_caller]
    pub fn tunnel_up(&self) -> IpAddr {
        let status = self.until("the tunnel", |status| status.tunnel("state") == "up");
        status.tunnel("management_ip").parse().unwrap()
    }

    #[track_caller]
    pub fn blocked_by(&self, cause: &str) -> Status {
        self.until(&format!("the tunnel error {cause:?}"), |status| {
            status.tunnel("error").contains(cause)
        })
    }

    /// Waits until the branch is back to normal, with the tunnel closed and nothing undelivered.
    #[track_caller]
    pub fn recovered(&self) -> Status {
        self.until("recovery", |status| {
            !status.in_maintenance() && status.tunnel("state") == "off" && status.undelivered() == 0
        })
    }

    /// Waits until none of vsup's threads has woken for `span`.
    #[track_caller]
    pub fn until_asleep_for(&self, span: Duration) {
        let sleeps = || super::sh(&format!("grep ^voluntary /proc/{}/task/*/status", self.pid()));
        super::until("vsup to stay asleep", || {
            let before = sleeps();
            (0..span.as_secs()).all(|_| {
                std::thread::sleep(Duration::from_secs(1));
                sleeps() == before
            })
        });
    }

    fn try_status(&self) -> Result<Status, Ran> {
        let ran = self.vsup("status --json");
        serde_json::from_str(&ran.out).map(Status).map_err(|_| ran)
    }
}

impl Status {
    pub fn in_maintenance(&self) -> bool {
        self.0["mode"] == "maintenance"
    }

    pub fn failures(&self) -> u64 {
        self.0["window"]["restarts"].as_u64().unwrap()
    }

    /// Null if there is no service of that name.
    pub fn service(&self, name: &str) -> &Value {
        let mut services = self.0["services"].as_array().unwrap().iter();
        services.find(|service| service["name"] == name).unwrap_or(&Value::Null)
    }

    pub fn state(&self, service: &str) -> &str {
        self.service(service)["state"].as_str().unwrap_or_default()
    }

    pub fn pid(&self, service: &str) -> Option<i32> {
        self.service(service)["pid"].as_i64().map(|pid| pid as i32)
    }

    pub fn restarts(&self, service: &str) -> u64 {
        self.service(service)["restarts"].as_u64().unwrap()
    }

    pub fn last_exit(&self, service: &str) -> &str {
        self.service(service)["last_exit"].as_str().unwrap_or_default()
    }

    /// Empty where the field is null.
    pub fn tunnel(&self, field: &str) -> &str {
        self.0["tunnel"][field].as_str().unwrap_or_default()
    }

    pub fn undelivered(&self) -> u64 {
        self.0["alarms"]["undelivered"].as_u64().unwrap()
    }

    pub fn is_raised(&self, alarm: &str) -> bool {
        self.0["alarms"]["active"].as_array().unwrap().iter().any(|active| active == alarm)
    }

    pub fn warns(&self, text: &str) -> bool {
        let warnings = self.0["warnings"].as_array().unwrap();
        warnings.iter().any(|warning| warning.as_str().unwrap().contains(text))
    }
}

impl std::fmt::Debug for Status {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}", self.0.to_string().replace('"', ""))
    }
}
