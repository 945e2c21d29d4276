//! An address on a link, and the ways out from there.

use std::net::IpAddr;

use ipnet::IpNet;
use vsup_model::route::Way;

use super::path::{NextHop, Path};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub link: u32,
    pub network: IpNet,
    /// Each route has a network and maybe a gateway. A route with no gateway is on the link, as all
    /// are on a PPP link.
    pub routes: Vec<(IpNet, Option<IpAddr>)>,
    pub dns: Vec<IpAddr>,
    pub dhcp_server: Option<IpAddr>,
    /// [`Way::Beside`] if the box itself does not have the address.
    pub way: Way,
}

/// The network of all addresses in this one's family.
pub fn everywhere(like: IpAddr) -> IpNet {
    IpNet::new_assert(like, 0).trunc()
}

impl Uplink {
    pub fn source(&self) -> IpAddr {
        self.network.addr()
    }

    pub fn has_default_route(&self) -> bool {
        self.routes.iter().any(|(network, _)| network.prefix_len() == 0)
    }

    /// The gateway of the widest route.
    pub fn gateway(&self) -> Option<IpAddr> {
        self.routes.iter().rev().min_by_key(|(network, _)| network.prefix_len())?.1
    }

    pub fn path_to(&self, remote: IpAddr) -> Option<Path> {
        let routes = self.routes.iter().copied().chain([(self.network, None)]);
        let covering = routes.filter(|(network, _)| network.contains(&remote));
        let (_, gateway) = covering.max_by_key(|(network, _)| network.prefix_len())?;
        let next_hop = NextHop { link: self.link, address: gateway.unwrap_or(remote) };
        Some(Path { local: self.source(), remote, next_hop: Some(next_hop), first: self.way })
    }
}
