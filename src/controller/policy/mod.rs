//! The controller's decisions. No I/O, no clock, no tokio.

pub mod admission;
pub mod alarm_table;
pub mod branch_table;
pub mod check_in;
pub mod correction;
pub mod presence;
pub mod rate_limit;
pub mod record;
pub mod sharing;
pub mod upstream;

#[cfg(test)]
mod tests;
