//! The branch's program: a process supervisor that calls home over IPsec when services keep crashing.
#![forbid(unsafe_code)]

pub mod branch;
pub mod cli;
mod probe;
mod systemd;
