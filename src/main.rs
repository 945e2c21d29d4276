//! vsup: a process supervisor that calls home over IPsec when services keep crashing.
//!
//! Imports point one way, down these layers; `tests/layers.rs` holds them to it.
#![cfg_attr(all(target_env = "gnu", not(test)), no_main)]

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

sys::entry::entry_point!(cli::main);
