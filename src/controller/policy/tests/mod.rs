//! The controller's policy on a fake clock.

mod alarm_table;
