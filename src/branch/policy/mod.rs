//! Every decision, as a pure state machine: an event and the time go in, actions and the next
//! deadline come out. No I/O, no clock, no tokio.

pub mod alarms;
mod attempts;
pub mod backoff;
pub mod board;
mod connections;
mod drill;
mod maintenance;
mod messages;
mod nudges;
pub mod pass;
mod services;
mod supervisor;
mod turns;
mod window;

pub use messages::*;
pub use services::History;
pub use supervisor::{Memory, Supervisor};

#[cfg(test)]
mod tests;
