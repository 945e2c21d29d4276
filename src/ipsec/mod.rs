//! strongSwan: its settings, a private charon, and the outgoing tunnel of a branch or a hub.

pub mod charon;
pub mod connection;
mod diagnosis;
pub mod initiator;
pub mod relay;
pub mod rounds;
pub mod sa;
pub mod settings;
pub mod sockets;
pub mod swanctl;
pub mod vici;
pub mod xfrm;
