//! Follows systemd's units, and reads their output from its journal.

pub mod bus;
pub mod core_dumps;
pub mod environment;
pub mod journal;
mod message;
pub mod standing;
pub mod tracker;
