//! strongSwan: its settings, a private charon, and the branch's connection through it.

pub mod charon;
pub mod connection;
mod diagnosis;
pub mod rounds;
pub mod sa;
pub mod settings;
pub mod sockets;
pub mod swanctl;
pub mod vici;
pub mod xfrm;
