//! vsup: a process supervisor that calls home over IPsec when services keep crashing.
//!
//! Imports point one way, down these layers; `tests/layers.rs` holds them to it.

#![cfg_attr(feature = "fuzz", no_main, allow(dead_code))]

// entry
mod cli;
#[cfg(any(test, feature = "fuzz"))]
mod fuzz;
#[cfg(test)]
mod rotation_tests;
// programs
mod branch;
mod controller;
// outside things
mod alarm;
mod ipc;
mod ipsec;
mod login;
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
mod systemd;

fn main() -> std::process::ExitCode {
    (cli::main() as u8).into()
}
