//! Stories told with the real binary, real strongSwan and real daemons, each in namespaces of its
//! own. `rig` is the lab that they share.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

mod rig;

mod commands;
mod control;
mod credentials;
mod drills;
mod failover;
mod field_failures;
mod health;
mod holds;
mod main_job;
mod output;
mod own_failures;
mod paths;
mod services;
mod stopping;
mod swanctl_file;
mod tunnel_faults;
mod versa;
mod wan_owner;
mod wans;
