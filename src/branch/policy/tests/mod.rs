//! The policy on a fake clock.

mod alarms;
mod boot;
mod drills;
mod retries;
mod simulation;
mod turns;
mod window;
mod world;
