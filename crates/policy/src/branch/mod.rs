//! The decision logic of a branch's supervisor. The entry point is [`Supervisor`].

pub mod alarms;
mod call;
pub mod change;
mod check_in;
mod connections;
mod drill;
mod maintenance;
mod messages;
mod meter;
mod patience;
mod services;
mod supervisor;
mod turns;
mod wans;
mod window;

pub use check_in::Update;
pub use messages::*;
pub(crate) use meter::time_to_pay;
pub use services::History;
pub use supervisor::{State, Supervisor};

pub use crate::rounds::{Access, AttemptId, TunnelEvent};

type Context<'a> = crate::context::Context<'a, Action>;

#[cfg(test)]
mod tests;
