//! The ways to a host that the box's own routing tables know.

use std::net::{IpAddr, UdpSocket};

use anyhow::{Context, Result};

use super::Network;
use super::beside::NextHop;
use super::carrier::Path;
use super::netlink::Hop;
use crate::model::route::Way;

impl Network {
    /// The path that the box's rules choose.
    pub async fn chosen_path(&self, remote: IpAddr) -> Result<Path> {
        let source = || {
            let socket = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
            socket.connect((remote, 500))?;
            socket.local_addr()
        };
        let local = source().with_context(|| format!("no route to {remote}"))?.ip();
        let next_hop = self.netlink.chosen_route(remote).await.map(|hop| next_hop(hop, remote));
        Ok(Path { local, remote, next_hop, first: Way::Box })
    }

    /// The rules may lead nowhere, or the wrong way. So after that path, `turn` goes through the
    /// routes of every table, which can be used from beside the box.
    pub async fn any_path(&self, remote: IpAddr, turn: usize) -> Result<Path> {
        let chosen = self.chosen_path(remote).await;
        if turn == 0 && chosen.is_ok() {
            return chosen;
        }
        let mut paths: Vec<Path> = chosen.iter().copied().collect();
        let addresses = self.netlink.addresses().await?;
        for hop in self.netlink.routes_to(remote).await? {
            let next_hop = next_hop(hop, remote);
            let own = addresses.iter().filter(|it| {
                it.link == hop.link && it.usable && it.network.addr().is_ipv4() == hop.ipv4
            });
            let own = own.min_by_key(|it| !it.network.contains(&next_hop.address));
            if let Some(own) = own.filter(|_| paths.iter().all(|it| it.next_hop != Some(next_hop)))
            {
                paths.push(Path {
                    local: own.network.addr(),
                    remote,
                    next_hop: Some(next_hop),
                    first: Way::Beside,
                });
            }
        }
        paths.get(turn % paths.len().max(1)).copied().map_or(chosen, Ok)
    }
}

fn next_hop(hop: Hop, remote: IpAddr) -> NextHop {
    NextHop { link: hop.link, address: hop.gateway.unwrap_or(remote) }
}
