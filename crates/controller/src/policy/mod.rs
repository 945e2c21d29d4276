//! The controller's decisions. No I/O, no clock, no tokio.

pub mod admission;
pub mod alarm_table;
pub mod branch_table;
pub mod calling_keys;
pub mod check_in;
pub mod correction;
pub mod old_key_alarm;
pub mod presence;
pub mod rate_limit;
pub mod record;
pub mod sharing;
pub mod terms;

#[cfg(test)]
mod tests;
