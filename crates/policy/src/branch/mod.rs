//! Every decision, as a pure state machine: an event and the time go in, actions and the next
//! deadline come out. No I/O, no clock, no tokio.

pub mod alarms;
pub mod change;
mod check_in;
mod connections;
mod drill;
mod maintenance;
mod messages;
mod patience;
mod services;
mod supervisor;
mod turns;
mod window;

pub use crate::ipsec::rounds::{Access, AttemptId, TunnelEvent};
pub use check_in::Update;
pub use messages::*;
pub use services::History;
pub use supervisor::{State, Supervisor};

type Context<'a> = crate::model::policy::Context<'a, Action>;

#[cfg(test)]
mod tests;
