//! The policy on a fake clock.

mod alarms;
mod beats;
mod boot;
mod changes;
mod check_ins;
mod drills;
mod retries;
mod routes;
mod simulation;
mod turns;
mod wans;
mod window;
mod world;
