//! Stories told with the real binary, real strongSwan and real daemons, each in namespaces of its
//! own. `rig` is the lab that they share.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

mod rig;

mod commands;
mod consumers;
mod control;
mod controller;
mod credentials;
mod drills;
mod enrolment;
mod examples;
mod failover;
mod field_failures;
mod health;
mod holds;
mod intake;
mod main_job;
mod output;
mod own_failures;
mod paths;
mod services;
mod several_controllers;
mod stopping;
mod swanctl_file;
mod tunnel_faults;
mod versa;
mod wan_owner;
mod wans;
