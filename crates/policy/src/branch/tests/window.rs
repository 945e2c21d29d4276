use std::time::Duration;

use proptest::prelude::*;
use vsup_model::alarm::AlarmState::{Cleared, Raised};

use super::world::{APP, World, span};

#[test]
fn failures_at_minutes_0_13_14_16_and_17_enter_at_17() {
    let mut world = World::new(APP);
    for (gap, count, entered) in
        [("0m", 1, false), ("13m", 2, false), ("1m", 3, false), ("2m", 3, false), ("1m", 4, true)]
    {
        world.wait(span(gap));
        world.crash("app");
        assert_eq!((world.status().window.restarts, world.in_maintenance()), (count, entered));
    }
}

#[test]
fn a_failure_as_old_as_the_window_has_expired() {
    for (last_gap, entered) in [("4m 59s 999ms", true), ("5m", false)] {
        let mut world = World::new(APP);
        for gap in ["0m", "5m", "5m", last_gap] {
            world.wait(span(gap));
            world.crash("app");
        }
        assert_eq!(world.in_maintenance(), entered);
    }
}

#[test]
fn each_reentry_within_an_hour_doubles_the_time_to_recover_up_to_an_hour() {
    let mut world = World::new(&format!("maintenance: {{restarts: 1}}\n{APP}"));
    for (calm, recovery) in [
        ("0s", "5m"),
        ("59m", "10m"),
        ("2m", "20m"),
        ("2m", "40m"),
        ("2m", "1h"),
        ("2m", "1h"),
        ("1h", "5m"),
    ] {
        world.wait(span(calm));
        world.crash("app");
        world.wait(span(recovery) - Duration::from_millis(1));
        assert_eq!(world.sent.last().unwrap().1.state, Raised, "before {recovery}");
        world.wait(Duration::from_millis(1));
        assert_eq!(world.sent.last().unwrap().1.state, Cleared, "after {recovery}");
        assert_eq!((world.in_maintenance(), world.status().window.restarts), (false, 0));
    }
}

proptest! {
    #[test]
    fn the_window_agrees_with_counting_all_failures_anew(
        limit in 1..8_usize,
        // Whole minutes land on the window's edge often.
        gaps in prop::collection::vec(prop_oneof![(1..16_u64).prop_map(|m| m * 60_000), 2..900_000_u64], 1..40),
    ) {
        let settings = format!("maintenance: {{restarts: {limit}}}\nrestart: {{max_delay: 1ms}}\n");
        let mut world = World::new(&(settings + APP));
        let mut failures = Vec::new();
        for gap in gaps {
            world.wait(Duration::from_millis(gap));
            world.crash("app");
            failures.push(world.now.0);
            let recent = failures.iter().filter(|at| world.now.0 - **at < 900_000).count();
            prop_assert_eq!(world.status().window.restarts, recent);
            prop_assert_eq!(world.in_maintenance(), recent >= limit);
            if world.in_maintenance() {
                break;
            }
        }
    }
}
