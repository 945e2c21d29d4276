//! Connects an operator to a branch's rescue login.
//!
//! ```text
//! ssh --> proxy --> this controller --> [the member with the tunnel] --> [hub] --> the box
//!         browser --^
//! ```
//!
//! `way` makes the connection, and `channel` is its step from one controller to the next.
//! `attended` keeps an operator's login audited, and ends it when the operator's right ends.

pub mod attended;
pub mod channel;
pub mod intake;
pub mod member;
pub mod upkeep;
pub mod way;
pub mod websocket;

use vsup_rescue::net::Stream;

/// The port of a box's own SSH server, which is tried if the box has no rescue login.
pub const SSH_PORT: u16 = 22;

pub type AnyStream = Box<dyn Stream + Send>;
