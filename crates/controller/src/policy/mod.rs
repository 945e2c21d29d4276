//! The controller's decision logic. It does no I/O, reads no clock and does not use tokio.

pub mod admission;
pub mod agreement;
pub mod branch_table;
mod catch_up;
pub mod check_in;
pub mod gate;
pub mod incident;
pub mod ledger;
pub mod load;
pub mod many_silent;
pub mod moves;
pub mod mute;
pub mod old_key_alarm;
pub mod orders;
pub mod packed;
pub mod presence;
pub mod publishing;
pub mod pulses;
pub mod rate_limit;
pub mod record;
pub mod signs;
pub mod terms;

#[cfg(test)]
mod tests;
