//! A controller with many branches.

use std::fs;
use std::path::Path;

use nix::unistd::Pid;

use crate::callers::{self, CONTROLLER_ID};
use crate::rig::{CONFIG, PROJECT, Rig, VSUP, WORK};
use crate::shell::{command, sh, start, timed, until};
use crate::strongswan::{Charon, FAR, wire};
use crate::table::{Table, Target, median_ms};
use crate::vici::Vici;

/// How many branches call at once, the same in words, and how many runs there are of each side.
type Size = (usize, &'static str, usize);
const CROWD: Size = (2000, "2,000", 5);
const STORM: Size = (10_000, "10,000", 1);

pub const SETTINGS: &str = "id: staging@example.net\naddress: 192.0.2.1\ntunnel: {esp: userspace}
management: {address: 10.255.0.1, pool: 10.64.0.0/11}\n";
/// The settings that vsup gives its own responder.
const TUNING: &str = "ikesa_table_size = 1024\n ikesa_table_segments = 16
    block_threshold = 500\n cookie_threshold = 500\n cookie_threshold_ip = 100";

pub const CERTIFICATES: &str = "auth: certificate\n";

/// Enrols B1 and so on, with `more` in the config.
pub fn enrol(rig: &Rig, count: usize, more: &str) {
    rig.write("vsup.yaml", format!("{SETTINGS}{more}"));
    let rows: String = (1..=count).map(|n| format!("B{n},SN-{n}\n")).collect();
    let csv = rig.write("all.csv", format!("branch,chassis_id\n{rows}"));
    sh(&format!("{VSUP} controller enroll --csv {csv} --out {WORK}/snapshots --config {CONFIG}"));
}

pub fn start_controller() -> Pid {
    let pid = start(&mut command(&format!("{FAR} {VSUP} controller run --config {CONFIG}")));
    until("its charon", || Path::new("/run/vsup-controller/charon/vici").exists());
    pid
}

pub fn controller_log() -> String {
    fs::read_to_string("/var/log/vsup-controller/vsup.log").unwrap_or_default()
}

pub fn await_every_key() {
    until("every key", || controller_log().contains("charon has all"));
}

pub fn handshake(rig: &Rig, table: &mut Table) {
    let median = |count: usize| {
        rig.reset();
        wire();
        enrol(rig, count, "");
        start_controller();
        await_every_key();
        let sample: Vec<_> = (1..=100).map(|step| step * count / 100).collect();
        let mut vici = Vici::to(&callers::start(rig, &sample));
        sample
            .into_iter()
            .map(|branch| timed(|| callers::call(&mut vici, branch)))
            .collect::<Vec<_>>()
    };
    let (few, many): (Vec<_>, Vec<_>) = (0..3).map(|_| (median(500), median(5000))).unzip();
    let [few, many] = [few, many].map(|samples| median_ms(samples.concat()));
    let measure = "A branch's first tunnel at 5,000 enrolled, median ms";
    table.beside(measure, many, ("at 500 enrolled", few), Target::AtMost(1.5));
}

pub fn with_keys(rig: &Rig, table: &mut Table) {
    of_keys(rig, table, CROWD, Target::AtMost(1.5));
}

pub fn storm(rig: &Rig, table: &mut Table) {
    of_keys(rig, table, STORM, Target::AtMost(1.3));
}

fn of_keys(rig: &Rig, table: &mut Table, size: Size, target: Target) {
    let sample = fs::read_to_string(format!("{PROJECT}/swanctl/responder.conf")).unwrap();
    let shared =
        sample.split("secrets {").next().unwrap().replace("10.255.1.0/24", "10.254.0.0/16");
    let stock = |branches: &[usize]| {
        (callers::swanctl_dir(rig, "responder", &shared, branches), CONTROLLER_ID.into())
    };
    all_at_once((rig, table), size, "", stock, target);
}

/// The stock responder proves itself with the certificate of a branch that does not call.
pub fn with_certificates(rig: &Rig, table: &mut Table) {
    let sample = fs::read_to_string(format!("{PROJECT}/swanctl/responder.conf")).unwrap();
    let spare = CROWD.0 + 1;
    let shared =
        sample.split("secrets {").next().unwrap().replace("10.255.1.0/24", "10.254.0.0/16");
    let stock = |_: &[usize]| {
        let id = callers::id_of(spare);
        let shared = shared.replace("= psk", "= pubkey").replace("staging@example.net", &id);
        (callers::swanctl_dir(rig, "responder", &shared, &[spare]), id)
    };
    all_at_once((rig, table), CROWD, CERTIFICATES, stock, Target::AtMost(1.3));
}

/// `stock` gives the stock responder's file, and its identity.
fn all_at_once(
    (rig, table): (&Rig, &mut Table),
    (count, in_words, runs): Size,
    settings: &str,
    stock: impl Fn(&[usize]) -> (String, String),
    target: Target,
) {
    let branches: Vec<_> = (1..=count).collect();
    let prepare = || {
        rig.reset();
        wire();
        enrol(rig, count + 1, settings);
    };
    let time_to_call = |id: &str, then: fn(usize, std::net::Ipv4Addr)| {
        let charon = callers::start_for(rig, &branches, id);
        timed(|| eprintln!("{} calls", callers::call_all(&charon, &branches, then)))
    };
    let stock = || {
        prepare();
        let (file, id) = stock(&branches);
        Charon::start(rig, FAR, "responder", TUNING).swanctl(&format!("--load-all --file {file}"));
        time_to_call(&id, |_, _| {})
    };
    let own = || {
        prepare();
        start_controller();
        if settings.is_empty() {
            await_every_key();
        }
        let time = time_to_call(CONTROLLER_ID, |branch, _| callers::raise(branch));
        assert!(logged_branches() == branches, "alarms were lost or repeated");
        time
    };
    let (stock, own): (Vec<_>, Vec<_>) = (0..runs).map(|_| (stock(), own())).unzip();
    eprintln!("alone {stock:.1?}, vsup {own:.1?}");
    let [stock, own] = [stock, own].map(|times| median_ms(times) / 1000.);
    let stock = ("the tunnels alone, on one shared connection", stock);
    let with = if settings.is_empty() { "keys" } else { "certificates" };
    table.beside(
        &format!("{in_words} branches with {with} connect and raise, none lost, median s"),
        own,
        stock,
        target,
    );
}

fn logged_branches() -> Vec<usize> {
    let log = fs::read_to_string("/var/log/vsup-controller/alarms").unwrap();
    let named =
        log.lines().filter_map(|line| line.split("applianceName=B").nth(1)?.split(',').next());
    let mut logged: Vec<usize> = named.map(|number| number.parse().unwrap()).collect();
    logged.sort();
    logged
}
