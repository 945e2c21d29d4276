//! The policy on a fake clock.

mod alarms;
mod board;
mod retries;
mod simulation;
mod turns;
mod window;
mod world;
