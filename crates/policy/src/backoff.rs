//! Exponential backoff, with jitter so that things that failed together do not retry together.

use std::time::Duration;

/// Returns `first` doubled `doublings` times, with 20% jitter either way, and at most `longest`.
pub fn wait(
    first: Duration,
    doublings: u32,
    longest: Duration,
    rng: &mut fastrand::Rng,
) -> Duration {
    // Start from at least 1 ms, because zero stays zero when doubled.
    let first = first.max(Duration::from_millis(1));
    let nominal = first.saturating_mul(2_u32.saturating_pow(doublings)).min(longest);
    let low = nominal.mul_f64(0.8);
    let high = nominal.mul_f64(1.2).min(longest);
    low + high.saturating_sub(low).mul_f64(rng.f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_still_spread_there() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (doublings, low, high) in [(0, 0.8, 1.2), (3, 6.4, 9.6), (6, 48., 60.), (999, 48., 60.)]
        {
            let mut draw = || wait(Duration::from_secs(1), doublings, MINUTE, &mut rng);
            let waits: Vec<f64> = (0..200).map(|_| draw().as_secs_f64()).collect();
            assert!(waits.iter().all(|wait| (low..=high).contains(wait)), "{waits:?}");
            let middle = (low + high) / 2.;
            assert!((60..140).contains(&waits.iter().filter(|wait| **wait < middle).count()));
        }
    }

    const MINUTE: Duration = Duration::from_secs(60);
}
