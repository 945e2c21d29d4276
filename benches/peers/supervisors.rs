//! Each supervisor, set up to run some tiny programs.

use std::time::Duration;

use crate::rig::{CONFIG, Measurements, Rig, TINY, VSUP, WORK};
use crate::shell::{command, now, sh, start};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supervisor {
    Vsup,
    Floor,
    Daemontools,
    Runit,
    S6,
    Supervisord,
    Monit,
}

pub const PEERS: [Supervisor; 5] = [
    Supervisor::Daemontools,
    Supervisor::Runit,
    Supervisor::S6,
    Supervisor::Supervisord,
    Supervisor::Monit,
];

/// Every failure counts and is stored, but none enters maintenance. As with the peers, a service
/// that ran for a second is restarted at once.
const VSUP_SETTINGS: &str = "maintenance: {restarts: 1000}\nrestart: {reset_after: 1s}";

pub struct Running {
    pub services: Vec<Measurements>,
    /// The time until the last service entered `main`.
    pub start_time: Duration,
}

impl Supervisor {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Whether the supervisor looks at its services only once a second. Such supervisors are slow
    /// to measure, and so are given fewer samples.
    pub fn polls(self) -> bool {
        matches!(self, Self::Supervisord | Self::Monit)
    }

    pub fn run(self, rig: &Rig, count: usize) -> Running {
        let lines = self.prepare(rig, count);
        sh(&format!("sync -f {WORK}"));
        let started = now();
        lines.iter().for_each(|line| _ = start(&mut command(line)));
        let services = rig.reports(count);
        Running {
            start_time: services.iter().map(|service| service.at).max().unwrap() - started,
            services,
        }
    }

    /// Ends whatever ran before.
    pub fn run_alone(self, rig: &Rig, count: usize) -> Running {
        rig.reset();
        self.run(rig, count)
    }

    fn prepare(self, rig: &Rig, count: usize) -> Vec<String> {
        let name = self.name();
        let dir = format!("{WORK}/{}", self.name());
        let each = |text: &dyn Fn(usize) -> String| (0..count).map(text).collect::<String>();
        // `run` is the program itself: a shell script would cost the peers a millisecond.
        let scan = |scanner: &str| {
            for n in 0..count {
                rig.write(&format!("{name}/s{n}/notification-fd"), "3\n");
                std::os::unix::fs::symlink(TINY, format!("{dir}/s{n}/run")).unwrap();
            }
            format!("/usr/bin/{scanner} {dir}")
        };
        vec![match self {
            Self::Floor => return vec![format!("{TINY} loop"); count],
            Self::Vsup => {
                rig.configure_vsup(VSUP_SETTINGS, count);
                format!("{VSUP} run --config {CONFIG}")
            }
            Self::Daemontools => scan("svscan"),
            Self::Runit => scan("runsvdir"),
            Self::S6 => scan("s6-svscan"),
            Self::Supervisord => {
                let own = format!(
                    "[supervisord]\nnodaemon=true\nminfds=4096\nchildlogdir={dir}\n\
                     logfile={dir}/log\npidfile={dir}/pid\n"
                );
                let programs =
                    each(&|n| format!("[program:s{n}]\ncommand={TINY}\nautorestart=true\n"));
                format!(
                    "/usr/bin/supervisord -c {}",
                    rig.write("supervisord/conf", own + &programs)
                )
            }
            Self::Monit => {
                let own = format!(
                    "set daemon 1\nset pidfile {dir}/pid\nset idfile {dir}/id\n\
                     set statefile {dir}/state\n"
                );
                let checks = each(&|n| {
                    let file = format!("{dir}/s{n}.pid");
                    format!("check process s{n} pidfile {file} start \"{TINY} detach {file}\"\n")
                });
                let file = rig.write("monit/conf", own + &checks);
                sh(&format!("chmod 600 {file}"));
                format!("/usr/bin/monit -I -c {file}")
            }
        }]
    }
}
