//! The fuzzer. `VSUP_FUZZ` names the target, and the current directory is its corpus.
#![no_main]

use std::sync::LazyLock;

use vsup_fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("VSUP_FUZZ").unwrap_or_default();
    let Some(target) = TARGETS.iter().find(|target| target.name == name) else {
        panic!("VSUP_FUZZ is none of {:?}", TARGETS.map(|target| target.name));
    };
    for (number, seed) in target.seeds.iter().enumerate() {
        assert!(std::fs::write(format!("seed-{number}"), seed).is_ok());
    }
    target
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&CHOSEN), |input: &[u8]| (CHOSEN.run)(input));
