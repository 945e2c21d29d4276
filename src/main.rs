//! vsup: a process supervisor that calls home over IPsec when services keep crashing.
//!
//! Imports point one way, down these layers; `tests/layers.rs` holds them to it.

// entry
mod cli;
// wiring
mod controller;
mod daemon;
// effects
mod alarm;
mod control;
mod probe;
mod snapshot;
mod tunnel;
mod wan;
// machinery
mod net;
mod process;
mod store;
// decisions
mod policy;
// base
mod config;
mod model;
mod sys;

fn main() -> std::process::ExitCode {
    cli::main()
}
