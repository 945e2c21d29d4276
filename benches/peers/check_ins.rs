//! A controller whose branches check in.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::rig::Rig;
use crate::shell::timed;
use crate::strongswan::Charon;
use crate::table::{Table, Target, figure, median_ms, verdict};
use crate::usage::{cpu_seconds, supervisor_processes};
use crate::vici::Vici;
use crate::{callers, crowd, strongswan};

const FLEET: usize = 5000;
/// Jitter makes `15m` 13.5 minutes on average.
const GAP: Duration = Duration::from_millis(810_000 / FLEET as u64);
const TURNS: usize = 3;
const CHECK_INS_A_TURN: usize = 120;
const ALARMS_A_TURN: usize = 20;

pub fn at_their_rate(rig: &Rig, table: &mut Table) {
    strongswan::wire();
    crowd::enrol(rig, FLEET, "check_in: 15m\n");
    crowd::start_controller();
    crowd::await_every_key();
    let controller = supervisor_processes();
    let fleet = (1..=FLEET).collect::<Vec<_>>();
    let charon = callers::start(rig, &fleet);
    let mut vici = Vici::to(&charon);
    // Every branch checks in once first, so that the controller has a record of each to watch.
    std::thread::scope(|threads| {
        // Each call that is waited for blocks one of the stock charon's threads. Only two callers
        // run at once, since more would take them all.
        for some in fleet.chunks(FLEET / 2) {
            threads.spawn(|| some.iter().for_each(|branch| check_in(&charon, *branch)));
        }
    });

    let mut checking_in = fleet.iter().step_by(2);
    let mut breaking = fleet.iter().skip(1).step_by(40);
    let mut alarms = |pause: Duration| {
        let time = |branch: &usize| {
            sleep(pause);
            timed(|| {
                callers::call(&mut vici, *branch);
                callers::raise(*branch);
            })
        };
        breaking.by_ref().take(ALARMS_A_TURN).map(time).collect::<Vec<_>>()
    };
    let mut idle = Vec::new();
    let mut busy = Vec::new();
    let mut cpu = 0.;
    let mut seconds = 0.;
    for _ in 0..TURNS {
        idle.extend(alarms(Duration::from_millis(200)));
        let began = Instant::now();
        let cpu_before = cpu_seconds(&controller);
        std::thread::scope(|threads| {
            for (at, branch) in (0..).zip(checking_in.by_ref().take(CHECK_INS_A_TURN)) {
                let charon = &charon;
                threads.spawn(move || {
                    sleep(GAP * at);
                    check_in(charon, *branch);
                });
            }
            busy.extend(alarms(GAP * 5));
        });
        cpu += cpu_seconds(&controller) - cpu_before;
        seconds += began.elapsed().as_secs_f64();
    }
    let measure = "5,000 branches check in at `15m`: controller and charon, cores";
    let cores = cpu / seconds;
    table.row([measure, &figure(cores), "", "", &verdict("under 0.25", cores < 0.25)]);
    let idle = ("on an idle controller", median_ms(idle));
    table.beside(
        "A tunnel and its alarm meanwhile, median ms",
        median_ms(busy),
        idle,
        Target::AtMost(2.),
    );
}

pub fn check_in(charon: &Charon, branch: usize) {
    let mut vici = Vici::to(charon);
    callers::call(&mut vici, branch);
    callers::check_in(branch);
    callers::hang_up(&mut vici, branch);
}
