//! Validated types for vsup's config files, network messages and stored files.
#![forbid(unsafe_code)]

pub mod alarm;
pub mod change;
pub mod check_in;
pub mod config;
pub mod endpoint;
pub mod failure;
pub mod fallback;
pub mod heartbeat;
pub mod hub;
pub mod join;
pub mod journal;
pub mod label;
pub mod login;
pub mod login_report;
pub mod mask;
pub mod name;
pub mod notice;
pub mod offer;
pub mod route;
pub mod snapshot;
pub mod status;
pub mod text;
pub mod time;
pub mod unit;
pub mod wan;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
