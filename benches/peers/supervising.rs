//! Plain supervision, beside the peers. Where they can, they take turns, so that the machine's
//! changes of pace fall on all alike.

use std::thread::sleep;
use std::time::Duration;

use crate::rig::{CONFIG, Rig, TINY, VSUP, WORK};
use crate::shell::{command, sh, start, timed};
use crate::supervisors::{PEERS, Supervisor};
use crate::table::Target::{AtLeast, AtMost};
use crate::table::{Table, figure, median_ms, verdict};
use crate::usage::{private_mib, pss_mib, sleeps, supervisor_processes};

/// How long to wait after a start, since every peer delays the restart of a service that ran for
/// less than a second.
pub const SETTLE: Duration = Duration::from_secs(3);

type Figures = Vec<(Supervisor, f64)>;

fn vsup_and_peers() -> impl Iterator<Item = Supervisor> {
    [Supervisor::Vsup].into_iter().chain(PEERS)
}

fn listed(figures: &[(Supervisor, f64)]) -> String {
    let each = figures.iter().map(|(peer, value)| format!("{} {}", peer.name(), figure(*value)));
    each.collect::<Vec<_>>().join(", ")
}

/// `all` starts with vsup.
fn against_best(table: &mut Table, measure: &str, all: &Figures, most: f64) {
    let peers = all.iter().filter(|(supervisor, _)| PEERS.contains(supervisor));
    let best = peers.map(|(_, value)| *value).fold(f64::INFINITY, f64::min);
    table.compare(measure, all[0].1, (&listed(&all[1..]), best), AtMost(most));
}

pub fn restart(rig: &Rig, table: &mut Table) {
    let in_turns = |supervisors: &[Supervisor], services: usize, rounds: usize| -> Figures {
        rig.reset();
        let mut running: Vec<_> =
            supervisors.iter().map(|supervisor| supervisor.run(rig, 20).services).collect();
        let mut samples = vec![Vec::new(); supervisors.len()];
        sleep(SETTLE);
        for service in (0..services).cycle().take(services * rounds) {
            for (programs, samples) in running.iter_mut().zip(&mut samples) {
                samples.push(rig.replace(&mut programs[service]));
                sleep(Duration::from_millis(30));
            }
        }
        supervisors.iter().copied().zip(samples.into_iter().map(median_ms)).collect()
    };
    let all = [Supervisor::Vsup, Supervisor::Floor].into_iter().chain(PEERS);
    let (polling, prompt): (Vec<_>, Vec<_>) = all.partition(|supervisor| supervisor.polls());
    let mut figures = in_turns(&prompt, 20, 5);
    figures.extend(polling.into_iter().flat_map(|supervisor| in_turns(&[supervisor], 5, 1)));
    against_best(table, "SIGKILL to new process, median ms", &figures, 1.1);
}

pub fn idle(rig: &Rig, table: &mut Table) {
    let [mut few, mut many, mut few_pss, mut many_pss, mut wakeups] = [const { Figures::new() }; 5];
    for supervisor in vsup_and_peers() {
        supervisor.run_alone(rig, 30);
        sleep(SETTLE);
        let processes = supervisor_processes();
        let before = sleeps(&processes);
        sleep(Duration::from_secs(10));
        wakeups.push((supervisor, (sleeps(&processes) - before) as f64));
        few.push((supervisor, private_mib(&processes)));
        few_pss.push((supervisor, pss_mib(&processes)));

        supervisor.run_alone(rig, 200);
        sleep(SETTLE);
        many.push((supervisor, private_mib(&supervisor_processes())));
        many_pss.push((supervisor, pss_mib(&supervisor_processes())));
    }
    against_best(table, "Private memory at 30 services, MiB", &few, 0.5);
    against_best(table, "Private memory at 200 services, MiB", &many, 0.5);
    for (count, pss) in [(30, few_pss), (200, many_pss)] {
        let measure = format!("PSS at {count} services, MiB");
        table.row([&measure, &figure(pss[0].1), &listed(&pss[1..]), "", ""]);
    }
    let own = wakeups[0].1;
    let peers = listed(&wakeups[1..]);
    table.row(["Idle wakeups in 10 s", &figure(own), &peers, "", &verdict("0", own == 0.)]);
}

pub fn start_many(rig: &Rig, table: &mut Table) {
    let mut samples: Vec<_> = vsup_and_peers().map(|supervisor| (supervisor, Vec::new())).collect();

    for round in 0..7 {
        for (supervisor, times) in
            samples.iter_mut().filter(|(supervisor, _)| round == 0 || !supervisor.polls())
        {
            times.push(supervisor.run_alone(rig, 200).start_time);
        }
    }
    let best = samples
        .into_iter()
        .map(|(supervisor, times)| (supervisor, median_ms(times.into_iter().min())));
    against_best(table, "Start 200 services, best ms", &best.collect(), 1.);
}

pub fn status(rig: &Rig, table: &mut Table) {
    Supervisor::Vsup.run(rig, 20);
    Supervisor::Runit.run(rig, 20);
    sleep(SETTLE);
    let services: String = (0..20).map(|n| format!(" {WORK}/runit/s{n}")).collect();
    let mut commands = [
        command(&format!("{VSUP} status --config {CONFIG}")),
        command(&format!("/usr/bin/sv status{services}")),
    ];
    let mut ask = |which: usize| timed(|| assert!(commands[which].status().unwrap().success()));
    let (own, sv): (Vec<_>, Vec<_>) = (0..1000).map(|_| (ask(0), ask(1))).unzip();
    let own = median_ms(own);
    let sv = format!("`sv status` {}", figure(median_ms(sv)));
    let verdict = verdict("within 5", own <= 5.);
    table.row(["Status of 20 services, median ms", &figure(own), &sv, "", &verdict]);
}

pub fn logs(rig: &Rig, table: &mut Table) {
    const FLOOD_BYTES: f64 = 200e6;
    let flood_time = || {
        let began = rig.report().at;
        rig.report().at - began
    };
    let by_vsup = || {
        rig.reset();
        rig.write(
            "vsup.yaml",
            format!("services: {{s: {{command: [{TINY}, flood], type: oneshot}}}}"),
        );
        rig.start_vsup();
        let time = flood_time();
        let status = sh(&format!("{VSUP} status --json --config {CONFIG} || true"));
        assert!(status.contains("\"dropped_lines\": 0"), "vsup dropped lines: {status}");
        assert_eq!(sh("tail -n 1 /var/log/vsup/services/s.log.1 | tr -cd x").len(), 99);
        time
    };
    // svlogd stamps lines as vsup does. Its rotation is off, because it syncs at each one.
    let by_svlogd = || {
        rig.reset();
        rig.write("log/config", "s0\n");
        start(command("sh -c").arg(format!("{TINY} flood | svlogd -ttt -b 65536 {WORK}/log")));
        let time = flood_time();
        assert!(
            std::fs::metadata(format!("{WORK}/log/current")).unwrap().len() as f64 > FLOOD_BYTES
        );
        time
    };
    let (own, svlogd): (Vec<_>, Vec<_>) = (0..3).map(|_| (by_vsup(), by_svlogd())).unzip();
    let [own, svlogd] = [own, svlogd].map(|times| FLOOD_BYTES / 1000. / median_ms(times));
    table.beside("Log capture, MB/s", own, ("svlogd", svlogd), AtLeast(1.));
}
