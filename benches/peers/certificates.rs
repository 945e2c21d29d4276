//! A controller that is its own authority, with few branches and with many.

use nix::sys::signal::{SIGKILL, kill};
use nix::sys::wait::waitpid;

use crate::rig::Rig;
use crate::shell::{now, timed};
use crate::table::{Table, Target, figure, median_ms, verdict};
use crate::usage::{pss_mib, supervisor_processes};
use crate::vici::Vici;
use crate::{callers, crowd, strongswan};

pub fn few_and_many(rig: &Rig, table: &mut Table) {
    let measure = |count: usize| {
        rig.reset();
        strongswan::wire();
        crowd::enrol(rig, count, crowd::CERTIFICATES);
        let sample: Vec<_> = (1..=105).map(|step| step * count / 105).collect();
        let charon = callers::start(rig, &sample);
        let mut vici = Vici::to(&charon);
        let started = now();
        crowd::start_controller();
        let (early, late): (Vec<_>, Vec<_>) =
            (1..).zip(sample).partition(|(step, _)| step % 21 == 0);
        early.iter().for_each(|(_, branch)| callers::call(&mut vici, *branch));
        let serving = now() - started;
        let first: Vec<_> =
            late.iter().map(|(_, branch)| timed(|| callers::call(&mut vici, *branch))).collect();
        kill(charon.pid, SIGKILL).unwrap();
        waitpid(charon.pid, None).unwrap();
        (first, serving.as_secs_f64(), pss_mib(&supervisor_processes()))
    };
    let (few, many): (Vec<_>, Vec<_>) = (0..3).map(|_| (measure(500), measure(50_000))).unzip();
    let [few, many] = [few, many].map(|runs| {
        let slowest =
            runs.iter().map(|(_, seconds_to_serve, _)| *seconds_to_serve).fold(0., f64::max);
        (
            median_ms(runs.iter().flat_map(|(first_tunnels, ..)| first_tunnels.clone())),
            slowest,
            runs[0].2,
        )
    });
    let name = |measure| format!("50,000 with certificates: {measure}");
    let beside = |value| format!("at 500 enrolled {}", figure(value));
    table.beside(
        &name("a branch's first tunnel, median ms"),
        many.0,
        ("at 500 enrolled", few.0),
        Target::AtMost(1.2),
    );
    let start = name("controller start until any branch has its tunnel, worst s");
    let is_met = many.1 <= 2.;
    table.row([&start, &figure(many.1), &beside(few.1), "", &verdict("within 2", is_met)]);
    table.row([&name("memory with charon, MiB"), &figure(many.2), &beside(few.2), "", ""]);
}
