//! What the simulations of both programs share.

use std::ops::Range;

/// `VSUP_SEEDS=17` replays one seed, and `VSUP_SEEDS=0..100000` runs a range.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("VSUP_SEEDS") else { return usual };
    let number = |text: &str| text.parse::<u64>().expect("VSUP_SEEDS is N or FROM..TO");
    let seeds = match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    };
    assert!(!seeds.is_empty(), "VSUP_SEEDS holds no seed");
    seeds
}
