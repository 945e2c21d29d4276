//! A real systemd and journald inside the lab.

use std::process::Command;

use super::{DIR, Process, finish, path, sh, until, write};

/// systemd runs as a user manager, which leaves the kernel's settings alone. Its runtime directory
/// is `/run`, which puts its socket where a system manager's is.
pub struct Systemd {
    manager: Process,
    _journald: Process,
}

impl Systemd {
    /// Each unit is a name, and the lines of its `[Service]`.
    pub fn start(units: &[(&str, &str)]) -> Self {
        for target in ["default", "basic", "shutdown"] {
            write(&format!("units/{target}.target"), "[Unit]\n");
        }
        units.iter().for_each(|(name, lines)| Self::write_unit(name, lines));
        sh("mkdir -p /run/systemd/system /run/systemd/journald.conf.d /run/lab/none
            printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n' >/run/systemd/journald.conf.d/lab.conf
            echo 0123456789abcdef0123456789abcdef >/run/lab/machine-id
            mount --bind /run/lab/machine-id /etc/machine-id
            mount -t tmpfs none /var/log");
        let journald =
            Process::start("journald", &mut Command::new("/lib/systemd/systemd-journald"));
        until("journald", || std::fs::exists("/run/systemd/journal/stdout").unwrap());
        let mut command = Command::new("/lib/systemd/systemd");
        command.args(["--user", "--log-target=console"]).env("HOME", DIR);
        command.env("XDG_RUNTIME_DIR", "/run").env("SYSTEMD_UNIT_PATH", path("units"));
        for generators in ["SYSTEMD_GENERATOR_PATH", "SYSTEMD_ENVIRONMENT_GENERATOR_PATH"] {
            command.env(generators, path("none"));
        }
        let manager = Process::start("systemd", &mut command);
        until("systemd", || {
            finish(Command::new("systemctl").args(["is-active", "default.target"])).code == 0
        });
        Self { manager, _journald: journald }
    }

    pub fn write_unit(name: &str, lines: &str) {
        write(
            &format!("units/{name}.service"),
            format!("[Service]\nStandardOutput=journal\n{lines}\n"),
        );
    }

    pub fn pid(&self) -> i32 {
        self.manager.pid()
    }

    pub fn show(&self, unit: &str, property: &str) -> String {
        sh(&format!("systemctl show --value --property {property} {unit}")).trim().to_owned()
    }

    /// Waits for a main process other than `old`.
    #[track_caller]
    pub fn new_main(&self, unit: &str, old: i32) -> i32 {
        let mut pid = 0;
        until("a new main process", || {
            pid = self.show(unit, "MainPID").parse().unwrap();
            ![0, old].contains(&pid)
        });
        pid
    }
}
