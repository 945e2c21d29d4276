//! The controller's policy on a fake clock.

mod admission;
mod heartbeats;
mod ledger;
mod mutes;
mod old_key_alarm;
mod presence;
mod simulation;
