//! A seeded simulation: a random branch suffers random faults, and then must recover.
//!
//! `VSUP_SEEDS=17` replays one seed and prints every step. `VSUP_SEEDS=0..100000` runs a range.

mod change;
mod daemon;
mod faults;
mod network;
mod rules;
mod runs;
mod sabotage;
mod scenario;
mod schedule;
mod state_store;
mod story;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use daemon::Simulation;
use rules::{Rule, Verdict, Violation};
use sabotage::Sabotage;
use vsup_testing::seeds;

const SEEDS: Range<u64> = 0..2000;
const LINES_SHOWN: usize = 40;

fn play(simulation: &mut Simulation) -> Verdict {
    let panicked = |_| Err(Violation { rule: Rule::NoPanic, detail: "see above".into() });
    catch_unwind(AssertUnwindSafe(|| simulation.play())).unwrap_or_else(panicked)
}

/// Tracing is slow, so a seed is traced only when it is played again.
fn last_lines(seed: u64, count: usize) -> String {
    let mut simulation = Simulation::new(seed, None);
    simulation.trace = Some(Vec::new());
    let _ = play(&mut simulation);
    let lines = simulation.trace.unwrap_or_default();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

#[test]
fn every_seed_keeps_the_rules_and_recovers() {
    let seeds = seeds(SEEDS);
    let shown = if seeds.end - seeds.start == 1 { usize::MAX } else { LINES_SHOWN };
    let mut broken = BTreeMap::<Rule, Vec<(u64, String)>>::new();
    for seed in seeds.clone() {
        match play(&mut Simulation::new(seed, None)) {
            Err(Violation { rule, detail }) => broken.entry(rule).or_default().push((seed, detail)),
            Ok(()) if shown == usize::MAX => println!("{}", last_lines(seed, shown)),
            Ok(()) => {}
        }
    }
    for (rule, failures) in &broken {
        let (seed, detail) = &failures[0];
        println!("{}\nVSUP_SEEDS={seed} breaks {rule:?}: {detail}", last_lines(*seed, shown));
        let some: Vec<_> = failures.iter().take(10).map(|(seed, _)| seed).collect();
        println!("{} seeds break it, starting with {some:?}\n", failures.len());
    }
    assert!(broken.is_empty(), "seeds {seeds:?} break {:?}", broken.keys());
}

#[track_caller]
fn assert_keep_the_rules(seeds: &[u64]) {
    for &seed in seeds {
        let verdict = play(&mut Simulation::new(seed, None));
        assert!(verdict.is_ok(), "{}", last_lines(seed, LINES_SHOWN));
    }
}

#[test]
fn nothing_starts_on_a_need_that_stops_with_the_wans_owner() {
    assert_keep_the_rules(&[103_199, 394_733]);
}

#[test]
fn a_tunnel_that_is_being_adopted_leaves_the_wan_to_a_new_owner() {
    assert_keep_the_rules(&[33_568, 280_456, 301_170, 429_804]);
}

#[test]
fn a_service_that_a_reload_leaves_without_a_need_stops_first() {
    assert_keep_the_rules(&[37_693, 279_322]);
}

#[test]
fn a_refused_event_does_not_follow_a_later_one_that_has_another_branch_name() {
    assert_keep_the_rules(&[36_225, 191_418]);
}

#[test]
fn a_drill_that_waits_for_its_turn_still_clears_the_alarm() {
    assert_keep_the_rules(&[38_411, 165_219, 211_990]);
}

#[test]
fn a_seed_replays_step_for_step() {
    assert_eq!(last_lines(1, usize::MAX), last_lines(1, usize::MAX));
    assert_ne!(last_lines(1, usize::MAX), last_lines(2, usize::MAX));
}

#[test]
fn each_planted_fault_is_caught_by_its_rule() {
    let caught = |(sabotage, rule): &(Sabotage, Rule)| {
        SEEDS.into_iter().any(|seed| {
            play(&mut Simulation::new(seed, Some(*sabotage)))
                .is_err_and(|violation| violation.rule == *rule)
                && play(&mut Simulation::new(seed, None)).is_ok()
        })
    };
    let missed: Vec<_> = Sabotage::CAUGHT_BY.iter().filter(|planted| !caught(planted)).collect();
    assert!(missed.is_empty(), "not caught: {missed:?}");
}
