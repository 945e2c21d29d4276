//! From the fourth kill to the alarm, beside stock swanctl bringing up the tunnel alone, and on to
//! a shell.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::thread::sleep;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SIGTERM, kill};
use nix::unistd::Pid;

use crate::rig::{CONFIG, PROJECT, Report, Rig, VSUP, WORK};
use crate::shell::{command, sh, start, timed, until};
use crate::strongswan::{Charon, FAR, wire};
use crate::table::{Table, Target, figure, median_ms, verdict};

const SAMPLES: usize = 21;
const PAUSE: Duration = Duration::from_millis(100);

pub fn fourth_kill_to_alarm(rig: &Rig, table: &mut Table) {
    wire();
    let responder = Charon::start(rig, FAR, "responder", "");
    responder.swanctl(&format!("--load-all --file {PROJECT}/swanctl/responder.conf"));
    let listen = || {
        setns(File::open("/run/netns/far").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        TcpListener::bind("10.255.0.1:8470").unwrap()
    };
    let intake = std::thread::spawn(listen).join().unwrap();
    let (own, stock): (Vec<_>, Vec<_>) =
        (0..SAMPLES).map(|_| (by_vsup(rig, &intake), by_swanctl(rig))).unzip();
    let stock = ("the tunnel alone with swanctl", median_ms(stock));
    let measure = "Fourth kill to alarm received, median ms";
    table.beside(measure, median_ms(own), stock, Target::AtMost(1.));
}

pub fn fourth_kill_to_shell(rig: &Rig, table: &mut Table) {
    wire();
    sh(&format!(
        "ip -n far addr flush to 10.255.0.1; ssh-keygen -q -t ed25519 -N '' -f {WORK}/noc"
    ));
    let read = |path: String| fs::read_to_string(path).unwrap();
    let (example, key) =
        (read(format!("{PROJECT}/config/controller.yaml")), read(format!("{WORK}/noc.pub")));
    let config = rig.write("controller.yaml", format!("{example}login:\n  keys:\n  - {key}"));
    let controller = format!("{FAR} {VSUP} controller --config {config}");
    start(&mut command(&format!("{controller} run")));
    sh(&format!("{controller} enroll BRANCH1 --chassis-id SN-0042 >{WORK}/snapshot.yaml"));
    let drop_all = "nft add table inet box; for hook in input output; do
        nft \"add chain inet box $hook { type filter hook $hook priority 0; policy drop; }\"; done";
    for (state, damage, most) in [("a sound box", "", 1000.), ("all dropped", drop_all, 5000.)] {
        sh(damage);
        let time = median_ms((0..SAMPLES).map(|_| to_shell(rig, &controller)));
        let verdict = verdict(&format!("under {most}"), time < most);
        let measure = format!("Fourth kill to shell, {state}, median ms");
        table.row([&measure, &figure(time), "", "", &verdict]);
    }
    sh("nft flush ruleset");
}

/// The operator logs in as soon as the alarm is in the log.
fn to_shell(rig: &Rig, controller: &str) -> Duration {
    let alarms = || fs::read("/var/log/vsup-controller/alarms").unwrap_or_default().len();
    let (vsup, mut service) = after_three_kills(rig, &format!("{WORK}/snapshot.yaml"));
    let before = alarms();
    let time = timed(|| {
        rig.replace(&mut service);
        until("the alarm", || alarms() > before);
        assert_eq!(sh(&format!("{controller} ssh BRANCH1 -F none -i {WORK}/noc id -u")), "0\n");
    });
    end(vsup);
    time
}

/// A branch that has never called before.
fn after_three_kills(rig: &Rig, snapshot: &str) -> (Pid, Report) {
    sh(&format!("rm -rf /run/vsup /run/bench/disk/lib/vsup {WORK}/.vsup.yaml.*"));
    rig.configure_vsup("restart: {reset_after: 1ms}\ntunnel: {esp: userspace}", 1);
    sh(&format!("{VSUP} snapshot import {snapshot} --config {CONFIG}"));
    let (vsup, mut service) = (rig.start_vsup(), rig.report());
    for _ in 0..3 {
        sleep(PAUSE);
        rig.replace(&mut service);
    }
    sleep(PAUSE);
    (vsup, service)
}

fn by_vsup(rig: &Rig, intake: &TcpListener) -> Duration {
    let (vsup, mut service) = after_three_kills(rig, &format!("{PROJECT}/config/snapshot.yaml"));
    let time = timed(|| {
        rig.replace(&mut service);
        take_alarm(intake);
    });
    rig.write("swanctl.conf", fs::read("/run/vsup/swanctl/swanctl.conf").unwrap());
    end(vsup);
    time
}

fn take_alarm(intake: &TcpListener) {
    let called = poll(&mut [PollFd::new(intake.as_fd(), PollFlags::POLLIN)], 30_000_u16);
    assert_eq!(called, Ok(1), "no alarm came");
    let (mut stream, mut post) = (intake.accept().unwrap().0, Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    BufReader::new(&stream).read_until(b'}', &mut post).unwrap();
    assert!(String::from_utf8_lossy(&post).contains("branch-in-maintenance-mode"));
    stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
}

/// With the very file that vsup wrote.
fn by_swanctl(rig: &Rig) -> Duration {
    let written = fs::read_to_string(format!("{WORK}/swanctl.conf")).unwrap();
    let file = rig.write("swanctl.conf", written.replace("start_action = start", ""));
    sleep(PAUSE);
    let mut initiator = None;
    let time = timed(|| {
        let charon = initiator.insert(Charon::start(rig, "", "initiator", ""));
        charon.swanctl(&format!("--load-all --file {file}"));
        charon.swanctl("--initiate --child management");
    });
    end(initiator.unwrap().pid);
    time
}

fn end(pid: Pid) {
    kill(pid, SIGTERM).unwrap();
    nix::sys::wait::waitpid(pid, None).unwrap();
}
