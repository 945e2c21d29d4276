//! What a branch costs on its WAN, in bytes of IP, both ways.

use std::thread::sleep;
use std::time::Duration;

use crate::rescue::start_controller;
use crate::rig::{CONFIG, Rig, TINY, VSUP, WORK};
use crate::shell::{sh, until};
use crate::strongswan::FAR;
use crate::table::{Table, figure, verdict};

const CHECK_INS: u32 = 10;
const HOUR: Duration = Duration::from_secs(3600);
/// A third of 90 bytes a second.
const MOST_IN_AN_IDLE_HOUR: f64 = 108.;

pub fn of_a_check_in(rig: &Rig, table: &mut Table) {
    for (credential, setting) in [("a key", ""), ("a certificate", "auth: certificate\n")] {
        start_branch(rig, &format!("check_in: 3s\n{setting}"));
        let check_in = || {
            let before = kilobytes();
            until("a call", || kilobytes() > before + 1.);
            until("its end", || is_tunnel("off"));
            sleep(Duration::from_millis(200));
        };
        check_in();
        check_in();
        let before = kilobytes();
        (0..CHECK_INS).for_each(|_| check_in());
        let each = (kilobytes() - before) / f64::from(CHECK_INS);
        table.row([&format!("A check-in with {credential}, kB"), &figure(each), "", "", ""]);
        rig.reset();
    }
}

pub fn of_an_idle_hour(rig: &Rig, table: &mut Table) {
    start_branch(rig, "check_in: 15m\n");
    sh(&format!("{VSUP} maintenance enter --config {CONFIG}"));
    until("the tunnel", || is_tunnel("up"));
    sleep(Duration::from_secs(5));
    let before = kilobytes();
    sleep(HOUR);
    let spent = kilobytes() - before;
    assert!(is_tunnel("up"));
    let target = verdict(&format!("at most {MOST_IN_AN_IDLE_HOUR}"), spent <= MOST_IN_AN_IDLE_HOUR);
    table.row(["An idle hour in maintenance, kB", &figure(spent), "", "", &target]);
}

fn start_branch(rig: &Rig, controller_settings: &str) {
    start_controller(rig, controller_settings, "");
    sh(&format!(
        "{FAR} nft 'add table ip bench; add counter ip bench wan
            add chain ip bench in {{ type filter hook input priority 0; }}
            add chain ip bench out {{ type filter hook output priority 0; }}
            add rule ip bench in iif eth0 counter name wan
            add rule ip bench out oif eth0 counter name wan'"
    ));
    let settings = "maintenance: {recover_after: 24h}\nrescue_kit: false";
    rig.write("vsup.yaml", format!("{settings}\nservices:\n  s0: {{command: [{TINY}]}}\n"));
    sh(&format!("{VSUP} snapshot import {WORK}/snapshot.yaml --config {CONFIG}"));
    rig.start_vsup();
    sh(&format!("{VSUP} status --wait 30s --config {CONFIG}"));
}

fn is_tunnel(state: &str) -> bool {
    let status = sh(&format!("{VSUP} status --json --config {CONFIG} || true"));
    serde_json::from_str::<serde_json::Value>(&status).unwrap()["tunnel"]["state"] == state
}

fn kilobytes() -> f64 {
    let counter = sh(&format!("{FAR} nft list counter ip bench wan"));
    let mut words = counter.split_whitespace().skip_while(|word| *word != "bytes");
    words.nth(1).unwrap().parse::<f64>().unwrap() / 1000.
}
