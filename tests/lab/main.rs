//! Stories told with the real binary, real strongSwan and real daemons, each in namespaces of its
//! own. `rig` is the lab that they share.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a test fails by panicking")]

mod rig;

mod bad_disks;
mod boot;
mod broken_box;
mod check_ins;
mod clock_steps;
mod commands;
mod consumers;
mod control;
mod controller;
mod credentials;
mod drills;
mod enrolment;
mod examples;
mod failover;
mod fair_intake;
mod field_failures;
mod footprint;
mod health;
mod holds;
mod input_limits;
mod intake;
mod main_job;
mod many_branches;
mod moved_cables;
mod output;
mod own_failures;
mod paths;
mod power_cuts;
mod presence;
mod process_limits;
mod racing;
mod releases;
mod rescue_login;
mod rescue_namespace;
mod responder_demands;
mod services;
mod several_controllers;
mod shared_connection;
mod snapshot_copies;
mod snapshot_updates;
mod stopping;
mod store;
mod stored_files;
mod swanctl_file;
mod tls_carrier;
mod tunnel_faults;
mod unusable_snapshots;
mod versa;
mod wan_owner;
mod wans;
