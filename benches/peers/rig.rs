//! What every measurement shares: the programs, a disk, and the tiny program's reports.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{SIGKILL, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::shell::{command, now, sh, start, until};
use crate::usage;

pub const TINY: &str = "/run/bench/disk/tiny";
pub const VSUP: &str = "/run/bench/disk/vsup";
/// The checkout's examples.
pub const PROJECT: &str = "/run/bench/project";
/// The scratch directory. Like `/var/lib` and `/var/log`, it is on the real disk and is emptied
/// between measurements.
pub const WORK: &str = "/run/bench/disk/work";
pub const CONFIG: &str = "/run/bench/disk/work/vsup.yaml";

pub struct Rig {
    reports: UnixDatagram,
}

/// Says that a tiny program has entered `main`.
#[derive(Clone, Copy)]
pub struct Measurements {
    pub pid: Pid,
    pub at: Duration,
}

impl Rig {
    pub fn new(binary: &str, scratch: &str) -> Self {
        fs::create_dir_all(scratch).unwrap();
        let mut furnish = command("sh -ec");
        // A binary that was just written is cached in larger pieces than one that is read at boot.
        let script = format!(
            r#"mkdir -p /run/bench/disk {PROJECT}; mount --bind "$1" /run/bench/disk; mount --bind "$2" {PROJECT}
            case $(findmnt -no FSTYPE -T /run/bench/disk) in tmpfs | ramfs) echo "$1 is not on a disk" >&2; exit 1; esac
            rm -f {VSUP}-controller; cp "$3-controller" {VSUP}-controller
            rm -f {VSUP}; cp "$3" {VSUP}; sync {VSUP}; dd if={VSUP} iflag=nocache count=0 status=none
            cc -O2 -Wall -Wextra -Werror -static -o {TINY} {PROJECT}/benches/peers/tiny.c
            for dir in lib log; do mkdir -p /run/bench/disk/$dir; mount --bind /run/bench/disk/$dir /var/$dir; done
            echo 1000 >/proc/sys/net/unix/max_dgram_qlen"#
        );
        furnish.args([&script, "furnish", scratch, env!("CARGO_MANIFEST_DIR"), binary]);
        assert!(furnish.stderr(std::io::stderr()).status().unwrap().success());
        let rig = Self { reports: UnixDatagram::bind("/run/bench/reports").unwrap() };
        rig.reports.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        rig.reset();
        rig
    }

    /// Ends all that was started, which in this pid namespace is everything else.
    pub fn reset(&self) {
        until("every process to end", || {
            while waitpid(None, Some(WaitPidFlag::WNOHANG))
                .is_ok_and(|status| status.pid().is_some())
            {}
            let others = usage::others();
            others.iter().for_each(|pid| _ = kill(*pid, SIGKILL));
            others.is_empty()
        });
        self.reports.set_nonblocking(true).unwrap();
        while self.reports.recv(&mut [0; 16]).is_ok() {}
        self.reports.set_nonblocking(false).unwrap();
        sh(&format!(
            "for link in wan0 lan0 lan1; do ! ip link show $link || ip link delete $link; done; ip -all netns delete
             find /sys/fs/cgroup -mindepth 1 -depth -type d -delete
             cd /run/bench/disk; rm -rf {WORK} /run/vsup* lib/* log/*; mkdir {WORK}; sync -f ."
        ));
    }

    /// Writes a file under [`WORK`], and returns its path.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        let path = format!("{WORK}/{name}");
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// Sets up a branch with a snapshot and `count` tiny services.
    pub fn configure_vsup(&self, settings: &str, count: usize) {
        let services: String =
            (0..count).map(|n| format!("  s{n}:\n    command: [{TINY}]\n")).collect();
        self.write("vsup.yaml", format!("{settings}\nservices:\n{services}"));
        sh(&format!("{VSUP} snapshot import {PROJECT}/config/snapshot.yaml --config {CONFIG}"));
    }

    pub fn start_vsup(&self) -> Pid {
        start(&mut command(&format!("{VSUP} run --config {CONFIG}")))
    }

    pub fn report(&self) -> Measurements {
        let mut message = [0; 16];
        self.reports.recv(&mut message).expect("no report from the tiny program");
        let [pid, nanos] = [0, 1].map(|at| u64::from_ne_bytes(message.as_chunks().0[at]));
        Measurements { pid: Pid::from_raw(pid as i32), at: Duration::from_nanos(nanos) }
    }

    pub fn reports(&self, count: usize) -> Vec<Measurements> {
        (0..count).map(|_| self.report()).collect()
    }

    /// Kills a tiny program, and times its replacement.
    pub fn replace(&self, program: &mut Measurements) -> Duration {
        let killed = now();
        program.kill();
        *program = self.report();
        program.at - killed
    }
}

impl Measurements {
    pub fn kill(&self) {
        kill(self.pid, SIGKILL).unwrap();
    }
}
