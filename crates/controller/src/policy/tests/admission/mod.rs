//! Seeded runs of the admission policy against a model of charon.

mod charon;
mod fleet;

use fleet::Fleet;

use crate::policy::admission::Request;

/// Runs random faults, and checks the rules each time that all has come to rest.
fn run(seed: u64, is_lost: fn(&Request) -> bool) -> Result<(), String> {
    let mut fleet = Fleet::new(seed, is_lost);
    for _ in 0..4 {
        for _ in 0..25 {
            fleet.act_at_random();
        }
        fleet.come_to_rest();
        fleet.no_address_is_held_twice()?;
        fleet.no_revoked_key_holds_a_tunnel()?;
        fleet.every_enrolled_branch_gets_in()?;
    }
    Ok(())
}

#[test]
fn the_rules_of_admission_hold_under_seeded_faults() {
    for seed in vsup_testing::seeds(0..1500) {
        assert_eq!(run(seed, |_| false), Ok(()), "seed {seed}");
    }
}

#[test]
fn each_rule_notices_when_requests_to_charon_are_lost() {
    let breaks = |rule: &str, is_lost| {
        let broken =
            (0..2000).any(|seed| run(seed, is_lost).is_err_and(|problem| problem.contains(rule)));
        assert!(broken, "no run says {rule:?}");
    };
    breaks("held twice", |request| matches!(request, Request::Terminate(_)));
    breaks("revoked key", |request| matches!(request, Request::UnloadKey(_)));
    breaks("revoked key", |request| matches!(request, Request::ClearKeys));
    breaks("does not get in", |request| matches!(request, Request::LoadConnection(..)));
    breaks("does not get in", |request| matches!(request, Request::LoadAuthority(_)));
    breaks(
        "does not get in",
        |request| matches!(request, Request::LoadRevocations { ids, .. } if ids.is_empty()),
    );
}
