//! The controller's policy on a fake clock.

mod admission;
mod alarm_table;
mod presence;
mod sharing;
mod upstream;
