//! The controller's policy on a fake clock.

mod admission;
mod alarm_table;
mod old_key_alarm;
mod presence;
mod sharing;
