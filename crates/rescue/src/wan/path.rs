//! One way from the box to another host.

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

/// Where packets for one destination leave the box.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextHop {
    pub link: u32,
    /// The gateway, or the destination itself.
    pub address: IpAddr,
}
