//! The controller's decision logic. It does no I/O, reads no clock and does not use tokio.

pub mod admission;
pub mod agreement;
pub mod branch_table;
pub mod check_in;
pub mod ledger;
pub mod load;
pub mod old_key_alarm;
pub mod packed;
pub mod presence;
pub mod pulses;
pub mod rate_limit;
pub mod record;
pub mod signs;
pub mod terms;

#[cfg(test)]
mod tests;
