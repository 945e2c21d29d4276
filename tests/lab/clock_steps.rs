//! The wall clock steps under a running vsup. libfaketime steps it for that process alone.

use std::time::{Duration, Instant, SystemTime};

use crate::rig::*;

const YEAR: i64 = 365 * 86_400;

fn set_clock_off_by(seconds: i64) {
    std::fs::rename(write("clock.new", format!("{seconds:+}\n")), path("clock")).unwrap();
}

fn rescue_and_timers_go_on(step: i64, warning: &str) {
    let (responder, sink) = staging();
    let mut branch = Branch::new(&format!("maintenance: {{recover_after: 1s}}\n{}", Branch::APP));
    branch.import(SNAPSHOT);
    set_clock_off_by(0);
    branch.start_as(branch.command("run").envs([
        ("LD_PRELOAD", sh("ls /usr/lib/*/faketime/libfaketimeMT.so.1").trim()),
        ("FAKETIME_TIMESTAMP_FILE", "/run/lab/clock"),
        ("FAKETIME_NO_CACHE", "1"),
        ("DONT_FAKE_MONOTONIC", "1"),
    ]));
    branch.crash("app", 3);
    assert!(!branch.status().warns("clock"));

    set_clock_off_by(step);
    let status = branch.until("the warning", |status| status.warns(warning));
    assert_eq!(status.failures(), 3, "the window has moved");
    branch.crash("app", 1);
    branch.vsup("maintenance hold 1h").succeeded();
    let raised = sink.got(MAINTENANCE, "raised").json();
    responder.host.connect_to_branch(branch.tunnel_up());
    let year = sh(&format!("date -u -d '{step} seconds' +%Y"));
    assert!(raised["time"].as_str().unwrap().starts_with(year.trim()), "{raised}");

    set_clock_off_by(0);
    let status = branch.until("the warning to go", |status| !status.warns("clock"));
    let hold = status.0["countdowns"]["hold"].as_u64().unwrap();
    assert!((3400..=3600).contains(&hold), "{status:?}");

    // Nobody asks for status now, so only vsup's own timer can end this hold.
    let held = Instant::now();
    branch.vsup("maintenance hold 3s").succeeded();
    set_clock_off_by(step);
    let lasted = sink.got(MAINTENANCE, "cleared").at - held;
    assert!(lasted > Duration::from_millis(2990), "{lasted:?}");
    branch.recovered();
}

#[test]
fn a_clock_stepped_a_year_forward_disturbs_nothing() {
    lab(|| rescue_and_timers_go_on(YEAR, "the clock was stepped forward by"));
}

#[test]
fn a_clock_stepped_a_year_back_disturbs_nothing() {
    // Which warning the step causes depends on the year in which the test runs.
    lab(|| rescue_and_timers_go_on(-YEAR, "the clock "));
}

#[test]
fn a_clock_set_to_1970_disturbs_nothing() {
    lab(|| {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        rescue_and_timers_go_on(-now, "the clock says 1970-01-01");
    });
}
