//! The controller's decisions. No I/O, no clock, no tokio.

pub mod alarm_table;

#[cfg(test)]
mod tests;
