//! A path from the box to another host: the two addresses, the next hop, and whether to send first
//! through the box's network stack or through a packet socket.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use vsup_model::route::Way;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub local: IpAddr,
    pub remote: IpAddr,
    /// The next hop, if known. Sending through a packet socket, past the box's routes, needs it.
    pub next_hop: Option<NextHop>,
    pub first: Way,
}

/// The link and the neighbour to which the box sends the packets for one destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextHop {
    pub link: u32,
    /// The gateway's address, or the destination's own address if it is directly on the link.
    pub address: IpAddr,
}
