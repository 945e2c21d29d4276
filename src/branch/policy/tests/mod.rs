//! The policy on a fake clock.

mod alarms;
mod boot;
mod drills;
mod retries;
mod routes;
mod simulation;
mod turns;
mod window;
mod world;
