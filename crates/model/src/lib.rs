//! Validated types that every layer shares.

pub mod alarm;
pub mod backoff;
pub mod change;
pub mod check_in;
pub mod endpoint;
pub mod failure;
pub mod journal;
pub mod label;
pub mod login;
pub mod mask;
pub mod name;
pub mod notice;
pub mod offer;
pub mod policy;
pub mod retry_limiter;
pub mod route;
pub mod snapshot;
pub mod status;
pub mod text;
pub mod time;
pub mod unit;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[cfg(test)]
pub mod tests;
