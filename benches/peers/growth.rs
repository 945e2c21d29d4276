//! Ten times the usual size.

use std::thread::sleep;

use nix::sys::signal::{SIGHUP, SIGKILL, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::rig::{CONFIG, PROJECT, Rig, VSUP};
use crate::shell::{now, sh, timed, until};
use crate::supervising::SETTLE;
use crate::supervisors::Supervisor;
use crate::table::{Table, Target, figure, median_ms, ms, verdict};
use crate::usage::{pss_mib, supervisor_processes};
use crate::vici::Vici;
use crate::{callers, crowd, strongswan};

/// The most that a figure may grow: tenfold, plus 10% for noise. Without the margin, linear growth
/// would miss the target in every other run.
const BOUND: f64 = 11.;

/// `measure` gives one figure for each of `measures`, at a size.
fn tenfold<const N: usize>(
    (rig, table): (&Rig, &mut Table),
    usual: usize,
    measures: [&str; N],
    measure: impl Fn(usize) -> [f64; N],
) {
    let [small, large] = [usual, usual * 10].map(|size| {
        rig.reset();
        measure(size)
    });
    for (at, name) in measures.into_iter().enumerate() {
        table.beside(name, large[at], ("at a tenth", small[at]), Target::AtMost(BOUND));
    }
}

pub fn services(rig: &Rig, table: &mut Table) {
    let measures = ["300 services: start, median ms", "300 services: idle memory, MiB"];
    tenfold((rig, table), 30, measures, |count| {
        let time = median_ms((0..7).map(|_| Supervisor::Vsup.run_alone(rig, count).start_time));
        sleep(SETTLE);
        [time, pss_mib(&supervisor_processes())]
    });
}

pub fn enrolled(rig: &Rig, table: &mut Table) {
    let measures = [
        "50,000 enrolled: `enroll --csv`, best s",
        "50,000 enrolled: controller start until any branch has its tunnel, s",
        "50,000 enrolled: controller start until charon has every key, s",
        "50,000 enrolled: a branch's first tunnel, median ms",
        "50,000 enrolled: memory with charon, MiB",
    ];
    tenfold((rig, table), 5000, measures, |count| {
        let enrol_anew = |_| {
            rig.reset();
            timed(|| crowd::enrol(rig, count, ""))
        };
        let enrolling = (0..3).map(enrol_anew).min().unwrap();
        strongswan::wire();
        let sample: Vec<_> = (1..=30).map(|step| step * count / 30).collect();
        let (early, late) = sample.split_at(5);
        let charon = callers::start(rig, &sample);
        let mut vici = Vici::to(&charon);
        let started = now();
        let controller = crowd::start_controller();
        early.iter().for_each(|branch| callers::call(&mut vici, *branch));
        let serving = now() - started;
        crowd::await_every_key();
        let loaded = now() - started;
        let first_tunnel =
            median_ms(late.iter().map(|branch| timed(|| callers::call(&mut vici, *branch))));
        kill(charon.pid, SIGKILL).unwrap();
        waitpid(charon.pid, None).unwrap();
        let memory = pss_mib(&supervisor_processes());
        assert_reload_keeps_charon(controller);
        let [enrolling, serving, loaded] =
            [enrolling, serving, loaded].map(|time| time.as_secs_f64());
        [enrolling, serving, loaded, first_tunnel, memory]
    });
}

pub fn one_more(rig: &Rig, table: &mut Table) {
    let mut measure = |circumstance: &str, prefix: &str| {
        let enrol = |n| {
            format!(
                "{VSUP} controller enroll {prefix}{n} --chassis-id {prefix}{n} --config {CONFIG} 2>&1 >/dev/null"
            )
        };
        let time = median_ms((0..21).map(|n| timed(|| assert_eq!(sh(&enrol(n)), ""))));
        let measure = format!("One `enroll` among 50,000, {circumstance}, median ms");
        table.row([&measure, &figure(time), "", "", &verdict("under 100", time < 100.)]);
    };
    crowd::enrol(rig, 50_000, "");
    measure("with no controller running", "COLD");
    strongswan::wire();
    crowd::start_controller();
    crowd::await_every_key();
    measure("until a running controller's charon has the key", "LIVE");
}

fn assert_reload_keeps_charon(controller: Pid) {
    let processes = supervisor_processes();
    kill(controller, SIGHUP).unwrap();
    until("the reload", || crowd::controller_log().matches("is controller").count() == 2);
    // The command returns once the new controller has checked charon's keys.
    assert_eq!(sh(&format!("{VSUP} controller enroll B1 --config {CONFIG} 2>&1 >/dev/null")), "");
    assert_eq!(crowd::controller_log().matches("more keys").count(), 1);
    assert_eq!(supervisor_processes(), processes);
}

pub fn vendor_configuration(rig: &Rig, table: &mut Table) {
    let measures = [
        "50 MB vendor configuration: import, best ms",
        "50 MB vendor configuration: peak memory, MiB",
    ];
    tenfold((rig, table), 5_000_000, measures, |bytes| {
        let sample = std::fs::read_to_string(format!("{PROJECT}/config/versa.set")).unwrap();
        let line = |n| {
            format!(
                "set orgs org-services Example objects addresses h{n:07} ipv4-prefix 192.0.2.0/24\n"
            )
        };
        let filler: String = (0..bytes / line(0).len()).map(line).collect();
        let file = rig.write("versa.set", filler + &sample);
        rig.write("vsup.yaml", "services: {}");
        let import = format!(
            "/usr/bin/time -f %M {VSUP} snapshot import {file} --config {CONFIG} \
             --subnet 10.255.0.0/24 --host-routes 2>&1"
        );
        let mut said = String::new();
        let best = (0..5).map(|_| timed(|| said = sh(&import))).min().unwrap();
        [ms(best), said.lines().last().unwrap().parse::<f64>().unwrap() / 1024.]
    });
}

pub fn binary_size(_: &Rig, table: &mut Table) {
    let megabytes = std::fs::metadata(VSUP).unwrap().len() as f64 / 1e6;
    table.row(["Binary, MB", &figure(megabytes), "", "", &verdict("under 10", megabytes < 10.)]);
}
