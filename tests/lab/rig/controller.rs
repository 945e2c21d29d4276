//! `vsup controller`, and a switch to plug controllers and branches into.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    Branch, DIR, Host, Process, Ran, TIMEOUT, finish, path, read, sh, until, until_ok, write,
};

pub struct Switch(Host);

impl Switch {
    /// A new switch, with the lab's own branch plugged in as 192.0.2.100.
    pub fn new() -> Self {
        let switch = Self(Host::new("switch"));
        switch.0.sh("ip link add br0 up type bridge");
        switch.plug(Host::BRANCH, 100);
        switch
    }

    /// A new host at 192.0.2.`number`.
    pub fn host(&self, name: &'static str, number: u8) -> Host {
        self.plug(Host::new(name), number)
    }

    fn plug(&self, host: Host, number: u8) -> Host {
        host.wire("wan0", &self.0, &format!("port{number}"));
        self.0.sh(&format!("ip link set port{number} master br0"));
        host.sh(&format!("ip addr add 192.0.2.{number}/24 dev wan0"));
        until("the port to forward", || {
            self.0.sh(&format!("bridge link show dev port{number}")).contains("forwarding")
        });
        host
    }
}

pub struct Controller {
    pub host: Host,
    process: Option<Process>,
}

impl Controller {
    pub const MAIN: &str = "id: staging@example.net\naddress: 192.0.2.1\n\
                            management: {address: 10.255.0.1, pool: 10.255.64.0/18}\n";

    pub const CHECK_IN: &str = "check_in: 2s\n";

    /// Starts two controllers that list each other as peers, with `more` in both configs.
    pub fn pair(more: &str) -> (Self, Self, Switch) {
        let (main, switch) = Self::main(&format!("peers: [192.0.2.2]\n{more}"));
        let config = Self::MAIN.replace("192.0.2.1", "192.0.2.2") + "peers: [192.0.2.1]\n" + more;
        (main, Self::started(switch.host("peer", 2), &config), switch)
    }

    /// A controller that is not yet started. Its files are in the lab's directory of the host's
    /// name.
    pub fn new(host: Host, config: &str) -> Self {
        let controller = Self { host, process: None };
        controller.configure(config);
        controller
    }

    pub fn started(host: Host, config: &str) -> Self {
        let mut controller = Self::new(host, config);
        controller.start();
        controller
    }

    /// Starts the usual controller on a new switch, with `more` in its config.
    pub fn main(more: &str) -> (Self, Switch) {
        let switch = Switch::new();
        (Self::started(switch.host("main", 1), &format!("{}{more}", Self::MAIN)), switch)
    }

    pub fn configure(&self, config: &str) {
        let home = format!("{DIR}/{}", self.host.name);
        let dirs = format!("state_dir: {home}/state\nrun_dir: {home}/run\nlog_dir: {home}/log\n");
        write(&format!("{}/controller.yaml", self.host.name), dirs + config);
    }

    /// Returns once the running controller has this config.
    #[track_caller]
    pub fn reload_with(&self, config: &str) {
        let starts = || read(&format!("{}.out", self.host.name)).matches(" is controller ").count();
        let before = starts();
        self.configure(config);
        super::signal(self.pid(), Signal::SIGHUP);
        until("the reload", || starts() > before);
    }

    /// `arguments` follow `vsup controller`, and are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.command(path("bin/vsup"));
        command.env("VSUP_CONFIG", format!("{DIR}/{}/controller.yaml", self.host.name));
        command.arg("controller").args(arguments.split(' '));
        command
    }

    pub fn vsup(&self, arguments: &str) -> Ran {
        finish(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn start(&mut self) {
        self.start_as(&mut self.command("run"));
    }

    #[track_caller]
    pub fn start_as(&mut self, command: &mut Command) {
        self.process = Some(Process::start(self.host.name, command));
        until("the controller", || !self.vsup("branches").err.contains("not running"));
    }

    pub fn pid(&self) -> i32 {
        self.process.as_ref().unwrap().pid()
    }

    #[track_caller]
    pub fn end(&mut self, signal: Signal) {
        self.process.take().unwrap().end(signal);
    }

    /// Enrols a branch, and returns its snapshot.
    #[track_caller]
    pub fn enroll(&self, name: &str) -> String {
        self.vsup(&format!("enroll {name} --chassis-id SN-{name}")).succeeded()
    }

    /// Enrols B1 and so on, with their snapshots in `out/`.
    #[track_caller]
    pub fn enroll_many(&self, count: usize) {
        let rows: String = (1..=count).map(|n| format!("B{n},SN-B{n}\n")).collect();
        write("all.csv", format!("branch,chassis_id\n{rows}"));
        self.vsup("enroll --csv /run/lab/all.csv --out /run/lab/out").succeeded();
    }

    /// Runs `swanctl` against the controller's charon. AppArmor confines `swanctl` by its path, so
    /// this runs a copy.
    #[track_caller]
    pub fn swanctl(&self, arguments: &str) -> String {
        let uri = format!("unix://{DIR}/{}/run/charon/vici", self.host.name);
        sh(&format!("cp -u /usr/sbin/swanctl {DIR}/bin; swanctl {arguments} --uri {uri}"))
    }

    /// Enrols a branch on `host`, and has it call home.
    #[track_caller]
    pub fn called_by(&self, name: &str, host: Host) -> Branch {
        let mut branch = Branch::on(host, Branch::APP);
        branch.import(&self.enroll(name));
        branch.start();
        branch.crash("app", 4);
        branch.running("app");
        self.until_listed(name, |listed| listed["alarms"] == json!([super::MAINTENANCE]));
        // An alarm is listed before it is on the disk, and acknowledged after.
        branch.until("the acknowledgement", |status| status.undelivered() == 0);
        branch
    }

    /// Enrols a healthy branch on `host`, and waits for its first check-in.
    #[track_caller]
    pub fn checked_in_by(&self, name: &str, host: Host) -> Branch {
        let mut branch = Branch::on(host, Branch::APP);
        branch.import(&self.enroll(name));
        branch.start();
        self.until_listed(name, |listed| listed["version"].is_string());
        branch
    }

    /// Waits for `count` more check-ins of the branch.
    #[track_caller]
    pub fn hear(&self, name: &str, count: usize) {
        let mut before = self.until_listed(name, |_| true);
        for _ in 0..count {
            before = self.until_listed(name, |listed| listed["last_seen"] != before["last_seen"]);
        }
    }

    pub fn export_to(&self, peer: &Self) {
        self.vsup("export /run/lab/export").succeeded();
        peer.vsup("import /run/lab/export").succeeded();
    }

    #[track_caller]
    pub fn branches(&self) -> Vec<Value> {
        serde_json::from_str(&self.vsup("branches --json").succeeded()).unwrap()
    }

    #[track_caller]
    pub fn until_listed(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until_ok(&format!("{name} in the list"), TIMEOUT, || {
            let branches = self.branches();
            branches
                .iter()
                .find(|listed| listed["branch"] == name && holds(listed))
                .cloned()
                .ok_or(branches)
        })
    }

    /// `vsup controller ssh` with the operator's key. `command` is one argument.
    pub fn ssh(&self, name: &str, command: &str) -> Command {
        let mut ssh = self.command(&format!("ssh {name} {}", super::OPERATOR));
        ssh.arg(command);
        ssh
    }

    /// Waits until the alarm log has `count` lines. The wait is needed because an event is listed
    /// and forwarded before its line is written.
    #[track_caller]
    pub fn alarm_lines(&self, count: usize) -> Vec<String> {
        until_ok(&format!("{count} lines in the alarm log"), TIMEOUT, || {
            let lines = self.alarm_log();
            if lines.len() == count { Ok(lines) } else { Err(lines) }
        })
    }

    /// Returns the branch's history once it has `text`. An event is listed before it is stored.
    #[track_caller]
    pub fn history_with(&self, name: &str, text: &str) -> String {
        until_ok(&format!("{text:?} in the history of {name}"), TIMEOUT, || {
            let history = self.vsup(&format!("history {name}"));
            if history.out.contains(text) { Ok(history.out) } else { Err(history) }
        })
    }

    pub fn alarm_log(&self) -> Vec<String> {
        read(&format!("{}/log/alarms", self.host.name)).lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn web(&self, page: &str) -> String {
        self.host.sh(&format!("curl -sSf --noproxy '*' http://127.0.0.1:8471{page}"))
    }
}
