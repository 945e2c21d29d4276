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

use crate::rig::{CONFIG, Measurements, PROJECT, Rig, TINY, VSUP, WORK};
use crate::shell::{command, sh, start, timed, until};
use crate::strongswan::{Charon, FAR, wire};
use crate::table::{Table, Target, figure, median_ms, verdict};

const OWN: &str = "  s0: {command: [TINY]}\n";
const SAMPLES: usize = 21;
const PAUSE: Duration = Duration::from_millis(100);

/// A stock responder, and what listens for alarms behind it.
fn stock_controller(rig: &Rig) -> TcpListener {
    wire();
    let responder = Charon::start(rig, FAR, "responder", "");
    responder.swanctl(&format!("--load-all --file {PROJECT}/swanctl/responder.conf"));
    let listen = || {
        setns(File::open("/run/netns/far").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        TcpListener::bind("10.255.0.1:8470").unwrap()
    };
    std::thread::spawn(listen).join().unwrap()
}

pub fn fourth_kill_to_alarm(rig: &Rig, table: &mut Table) {
    let intake = stock_controller(rig);
    let (own, stock): (Vec<_>, Vec<_>) =
        (0..SAMPLES).map(|_| (by_vsup(rig, &intake, OWN), by_swanctl(rig))).unzip();
    let stock = ("the tunnel alone with swanctl", median_ms(stock));
    let measure = "Fourth kill to alarm received, median ms";
    table.beside(measure, median_ms(own), stock, Target::AtMost(1.));
}

/// A user manager leaves the kernel's settings alone, and here has its socket where PID 1 would.
const START_SYSTEMD: &str = "env XDG_RUNTIME_DIR=/run HOME=/run SYSTEMD_UNIT_PATH=/run/units \
    SYSTEMD_GENERATOR_PATH=/run/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none \
    /lib/systemd/systemd --user";

pub fn fourth_kill_of_a_unit(rig: &Rig, table: &mut Table) {
    let intake = stock_controller(rig);
    sh(&format!(
        "mkdir -p /run/systemd/system /run/units; cd /run/units
        for target in default basic shutdown; do echo '[Unit]' >$target.target; done
        printf '[Service]\\nExecStart={TINY}\\n' >tiny.service
        printf '[Service]\\nExecStart=/bin/sleep infinity\\n' >idle@.service"
    ));
    start(&mut command(START_SYSTEMD));
    until("systemd", || fs::exists("/run/systemd/private").unwrap());
    let idle: String = (1..30).map(|n| format!("  s{n}: {{unit: idle@{n}}}\n")).collect();
    let by_unit = || {
        let time = by_vsup(rig, &intake, &format!("  s0: {{unit: tiny}}\n{idle}"));
        sh("systemctl stop tiny");
        time
    };
    let (unit, own): (Vec<_>, Vec<_>) =
        (0..SAMPLES).map(|_| (by_unit(), by_vsup(rig, &intake, OWN))).unzip();
    let unit = median_ms(unit);
    let own = median_ms(own);
    let measure = "Fourth kill of one of 30 units to alarm received, median ms";
    let beside = format!("a service of vsup's own {}", figure(own));
    table.row([
        measure,
        &figure(unit),
        &beside,
        "",
        &verdict("at most 100 more", unit <= own + 100.),
    ]);
}

const DROP_ALL: &str = "nft add table inet box; for hook in input output; do
    nft \"add chain inet box $hook { type filter hook $hook priority 0; policy drop; }\"; done";

/// Starts a controller, enrols a branch into `snapshot.yaml`, and returns the start of a `vsup
/// controller` command line. `more` is added to the config, and `login` to its `login`.
pub fn start_controller(rig: &Rig, more: &str, login: &str) -> String {
    wire();
    sh(&format!(
        "ip -n far addr flush to 10.255.0.1; rm -f {WORK}/noc; ssh-keygen -q -t ed25519 -N '' -f {WORK}/noc"
    ));
    let read = |path: String| fs::read_to_string(path).unwrap();
    let example = read(format!("{PROJECT}/config/controller.yaml"));
    let key = read(format!("{WORK}/noc.pub"));
    let config =
        rig.write("controller.yaml", format!("{example}{more}login:\n  keys:\n  - {key}{login}"));
    let controller = format!("{FAR} {VSUP} controller --config {config}");
    start(&mut command(&format!("{controller} run")));
    sh(&format!("{controller} enroll BRANCH1 --chassis-id SN-0042 >{WORK}/snapshot.yaml"));
    controller
}

pub fn each_carrier(rig: &Rig, table: &mut Table) {
    start_controller(rig, "tls_port: 443\n", "");
    let proxy = rig.write("tinyproxy.conf", "Port 3128\n");
    start(&mut command(&format!("{FAR} tinyproxy -d -c {proxy}")));
    let plain = fs::read_to_string(format!("{WORK}/snapshot.yaml")).unwrap();
    let dead = "controllers:\n- {address: 192.0.2.9, id: dead@example.net, subnets: 10.254.0.1}\n";
    let proxied = format!(
        "{plain}wans: [{{interface: wan0, address: 192.0.2.2/24, proxy: '192.0.2.1:3128'}}]\n"
    );
    let no_udp = "meta l4proto udp";
    let only_proxy = "meta l4proto {tcp, udp} th dport != 3128";
    for (name, snapshot, dropped, damage) in [
        ("udp", &plain, None, ""),
        ("udp-beside", &plain, None, DROP_ALL),
        ("tls", &plain, Some(no_udp), ""),
        ("tls-beside", &plain, Some(no_udp), DROP_ALL),
        ("tls through a proxy", &proxied, Some(only_proxy), ""),
        ("behind a dead first controller", &plain.replace("controllers:\n", dead), None, ""),
    ] {
        let rule = dropped.map_or(String::new(), |packets| {
            format!("add rule inet site in iif eth0 {packets} drop")
        });
        let chain =
            "add table inet site; add chain inet site in { type filter hook input priority 0; }";
        sh(&format!("{FAR} nft '{chain}; {rule}'\n{damage}"));
        let snapshot = rig.write("variant.yaml", snapshot);
        let time = median_ms((0..SAMPLES).map(|_| to_alarm_and(rig, &snapshot, || {})));
        let measure = format!("Fourth kill to alarm logged, {name}, median ms");
        table.row([&measure, &figure(time), "", "", &verdict("under 2000", time < 2000.)]);
        sh(&format!("nft flush ruleset; {FAR} nft flush ruleset"));
    }
}

pub fn fourth_kill_to_shell(rig: &Rig, table: &mut Table) {
    let controller = start_controller(rig, "", "");
    let snapshot = format!("{WORK}/snapshot.yaml");
    let log_in =
        || assert_eq!(sh(&format!("{controller} ssh BRANCH1 -F none -i {WORK}/noc id -u")), "0\n");
    for (state, damage, most) in [("a sound box", "", 1000.), ("all dropped", DROP_ALL, 5000.)] {
        sh(damage);
        let time = median_ms((0..SAMPLES).map(|_| to_alarm_and(rig, &snapshot, log_in)));
        let verdict = verdict(&format!("under {most}"), time < most);
        let measure = format!("Fourth kill to shell, {state}, median ms");
        table.row([&measure, &figure(time), "", "", &verdict]);
    }
    sh("nft flush ruleset");
}

pub fn shell_over_the_api(rig: &Rig, table: &mut Table) {
    sh(&format!(
        "cd {WORK}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=noc \
         -keyout web.key -out web.pem -addext subjectAltName=IP:192.0.2.1 -addext basicConstraints=CA:FALSE"
    ));
    let web =
        format!("web: 0.0.0.0:8443\nweb_tls: {{cert: {WORK}/web.pem, key: {WORK}/web.key}}\n");
    let controller = start_controller(rig, &web, "  operators: true\n  record: true\n");
    let token = sh(&format!("{controller} token create laptop --role operator"));
    let laptop = format!(
        "VSUP_URL=https://192.0.2.1:8443 VSUP_CA={WORK}/web.pem VSUP_TOKEN={} {VSUP} controller",
        token.trim()
    );
    let (vsup, mut service) = after_three_kills(rig, &format!("{WORK}/snapshot.yaml"), OWN);
    rig.replace(&mut service);
    until("the alarm", || sh(&format!("{controller} branches")).contains("maintenance"));
    let log_in = |from: &str| {
        sleep(PAUSE);
        timed(|| assert_eq!(sh(&format!("{from} ssh BRANCH1 -F none id -u")), "0\n"))
    };
    let (remote, local): (Vec<_>, Vec<_>) =
        (0..SAMPLES).map(|_| (log_in(&laptop), log_in(&controller))).unzip();
    let local = ("`controller ssh` on the controller", median_ms(local));
    let measure = "A recorded shell over the API, with TLS, median ms";
    table.beside(measure, median_ms(remote), local, Target::AtMost(1.5));
    end(vsup);
}

/// `next` follows as soon as the alarm is in the controller's log.
fn to_alarm_and(rig: &Rig, snapshot: &str, next: impl Fn()) -> Duration {
    let alarms = || fs::read("/var/log/vsup-controller/alarms").unwrap_or_default().len();
    let (vsup, mut service) = after_three_kills(rig, snapshot, OWN);
    let before = alarms();
    let time = timed(|| {
        rig.replace(&mut service);
        until("the alarm", || alarms() > before);
        next();
    });
    end(vsup);
    time
}

/// Starts a branch that has never called before, and kills its service three times.
fn after_three_kills(rig: &Rig, snapshot: &str, services: &str) -> (Pid, Measurements) {
    sh(&format!("rm -rf /run/vsup /run/bench/disk/lib/vsup {WORK}/.vsup.yaml.*"));
    let settings = "restart: {reset_after: 1ms}\ntunnel: {esp: userspace}";
    rig.write("vsup.yaml", format!("{settings}\nservices:\n{}", services.replace("TINY", TINY)));
    sh(&format!("{VSUP} snapshot import {snapshot} --config {CONFIG}"));
    let vsup = rig.start_vsup();
    let mut service = rig.report();
    for _ in 0..3 {
        sleep(PAUSE);
        rig.replace(&mut service);
    }
    sleep(PAUSE);
    (vsup, service)
}

fn by_vsup(rig: &Rig, intake: &TcpListener, services: &str) -> Duration {
    let (vsup, mut service) =
        after_three_kills(rig, &format!("{PROJECT}/config/snapshot.yaml"), services);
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
    let mut stream = intake.accept().unwrap().0;
    let mut post = Vec::new();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    BufReader::new(&stream).read_until(b'}', &mut post).unwrap();
    assert!(String::from_utf8_lossy(&post).contains("branch-in-maintenance-mode"));
    stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
}

/// Times stock swanctl bringing up the tunnel from the very file that vsup wrote.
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
