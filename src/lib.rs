//! The program that runs on a branch appliance: a process supervisor that opens an IPsec tunnel to
//! a controller when services keep crashing.
#![forbid(unsafe_code)]

mod boot;
pub mod branch;
pub mod cli;
mod init;
mod kit;
mod probe;
mod programs;
mod stamp;
mod systemd;
