//! An uplink: one local address on a link, with the routes and DNS servers that can be used from
//! it.

use std::net::IpAddr;

use ipnet::IpNet;
use vsup_model::route::Way;

use super::ipv6::Nat64;
use super::path::{NextHop, Path};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub link: u32,
    pub network: IpNet,
    /// The routes, each as a destination network and an optional gateway. With no gateway, the
    /// network is reached directly on the link, as is always the case on a PPP link.
    pub routes: Vec<(IpNet, Option<IpAddr>)>,
    pub dns: Vec<IpAddr>,
    pub dhcp_server: Option<IpAddr>,
    /// Whether vsup has got the address by DHCP or from a router's advertisement.
    pub is_leased: bool,
    /// The NAT64 that the router has announced.
    pub nat64: Option<Nat64>,
    /// How to send from this address. [`Way::Beside`] means through a packet socket, and is used if
    /// the address is not assigned to the box.
    pub way: Way,
}

/// Returns the network of all addresses in the family of `like`: `0.0.0.0/0` or `::/0`.
pub fn everywhere(like: IpAddr) -> IpNet {
    IpNet::new_assert(like, 0).trunc()
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

impl Uplink {
    /// An uplink with no route and no DNS server.
    pub fn new(link: u32, network: IpNet) -> Self {
        Self {
            link,
            network,
            routes: Vec::new(),
            dns: Vec::new(),
            dhcp_server: None,
            is_leased: false,
            nat64: None,
            way: Way::Box,
        }
    }

    pub fn source(&self) -> IpAddr {
        self.network.addr()
    }

    pub fn has_default_route(&self) -> bool {
        self.routes.iter().any(|(network, _)| network.prefix_len() == 0)
    }

    /// Returns the gateway of the route with the shortest prefix, which is normally the default
    /// route.
    pub fn gateway(&self) -> Option<IpAddr> {
        self.routes.iter().rev().min_by_key(|(network, _)| network.prefix_len())?.1
    }

    pub fn path_to(&self, remote: IpAddr) -> Option<Path> {
        // A link-local address means nothing without its link, which only the packet socket has.
        if is_link_local(remote) && self.source().is_ipv6() {
            let next_hop = Some(NextHop { link: self.link, address: remote });
            return Some(Path { local: self.source(), remote, next_hop, first: Way::Beside });
        }
        let routes = self.routes.iter().copied().chain([(self.network, None)]);
        let covering = routes.filter(|(network, _)| network.contains(&remote));
        let (_, gateway) = covering.max_by_key(|(network, _)| network.prefix_len())?;
        let next_hop = NextHop { link: self.link, address: gateway.unwrap_or(remote) };
        Some(Path { local: self.source(), remote, next_hop: Some(next_hop), first: self.way })
    }
}
