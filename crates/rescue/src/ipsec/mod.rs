//! strongSwan: its settings, a private charon, and the outgoing tunnel of a branch or a hub.

pub mod carrier;
pub mod charon;
pub mod connection;
pub mod diagnosis;
pub mod initiator;
mod packet_probe;
pub mod program;
pub mod relay;
mod revocation;
pub mod sa;
pub mod settings;
pub mod sockets;
pub mod stream;
pub mod swanctl;
pub mod usability;
pub mod vici;
pub mod xfrm;
