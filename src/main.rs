//! vsup: a process supervisor that calls home over IPsec when services keep crashing.
//!
//! Imports point one way, down these layers; `tests/layers.rs` holds them to it.
#![cfg_attr(all(target_env = "gnu", not(test)), no_main)]

// entry
mod cli;
// programs
mod branch;
mod controller;
// outside things
mod alarm;
mod ipc;
mod ipsec;
mod probe;
mod snapshot;
mod wan;
// machinery
mod logging;
mod net;
mod process;
mod store;
// base
mod config;
mod model;
mod sys;

sys::entry::entry_point!(cli::main);
