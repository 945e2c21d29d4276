//! What the tests of several crates share. No program links this.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

pub mod samples;
mod seeds;

pub use seeds::seeds;
