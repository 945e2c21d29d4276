//! The controller's policy on a fake clock.

mod admission;
mod heartbeats;
mod ledger;
mod old_key_alarm;
mod presence;
mod simulation;
