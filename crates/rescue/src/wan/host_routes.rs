//! Finds the paths to a host in the box's own routing tables.

use std::collections::BTreeSet;
use std::net::{IpAddr, UdpSocket};

use anyhow::{Context, Result};
use vsup_model::route::Way;

use super::memory::Survey;
use super::netlink::{Address, Hop, LOOPBACK, Link};
use super::path::{NextHop, Path};
use super::uplink::{Uplink, everywhere};
use super::{Network, beside};

impl Network {
    /// Returns the source address and next hop that the box's routing rules choose for `remote`.
    pub async fn chosen_path(&self, remote: IpAddr) -> Result<Path> {
        let source = || {
            let socket = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
            socket.connect((remote, 500))?;
            socket.local_addr()
        };
        let local = match source() {
            Ok(local) => local.ip(),
            Err(error) => {
                let lack = self.lack(Some(remote)).await.unwrap_or("no gateway");
                return Err(error).context(format!("{lack}, so there is no route to {remote}"));
            }
        };
        let next_hop = self.netlink.chosen_route(remote).await.map(|hop| next_hop(hop, remote));
        Ok(Path { local, remote, next_hop, first: Way::Box })
    }

    /// Returns "no link" if the box has no link with a carrier, "no address" if no such link has a
    /// usable address in the family of `like` (or in any family if `like` is `None`), and otherwise
    /// `None`. Gateways are not checked.
    pub async fn lack(&self, like: Option<IpAddr>) -> Option<&'static str> {
        let links = self.netlink.links().await.ok()?;
        let addresses = self.netlink.addresses().await.ok()?;
        let is_live =
            |link: &&Link| link.carrier && link.index != LOOPBACK && !link.name.starts_with("vsup");
        let live: Vec<u32> = links.iter().filter(is_live).map(|link| link.index).collect();
        let fits = |address: &Address| {
            address.usable
                && live.contains(&address.link)
                && like.is_none_or(|like| like.is_ipv4() == address.network.addr().is_ipv4())
        };
        if live.is_empty() {
            return Some("no link");
        }
        if !addresses.iter().any(fits) {
            return Some("no address");
        }
        None
    }

    /// Looks for a local reason why `path` got no answer, and describes it: the link has no
    /// carrier, or the gateway does not respond.
    pub async fn fault_on(&self, path: &Path) -> Option<String> {
        let next_hop = path.next_hop?;
        let links = self.netlink.links().await.ok()?;
        let link = links.into_iter().find(|link| link.index == next_hop.link)?;
        if !link.carrier {
            return Some(format!("no link: {} has no carrier", link.name));
        }
        let has_gateway = link.is_ethernet && next_hop.address != path.remote;
        if has_gateway && beside::answers(path.local, next_hop).await == Some(false) {
            return Some(format!("no gateway: {} is silent on {}", next_hop.address, link.name));
        }
        None
    }

    /// All paths to `remote`, beginning with the one that the box's rules choose. The routes of
    /// every table follow, since the rules may be wrong. A packet socket can use those routes
    /// whatever the rules say.
    pub async fn all_paths(&self, remote: IpAddr) -> Result<Vec<Path>> {
        let chosen = self.chosen_path(remote).await;
        let mut paths: Vec<Path> = chosen.iter().copied().collect();
        let addresses = self.netlink.addresses().await?;
        for hop in self.netlink.routes_to(remote).await? {
            let next_hop = next_hop(hop, remote);
            if paths.iter().any(|path| path.next_hop == Some(next_hop)) {
                continue;
            }
            let on_link = addresses.iter().filter(|own| {
                own.link == hop.link && own.usable && own.network.addr().is_ipv4() == hop.ipv4
            });
            // Prefer an address whose network holds the next hop.
            let best = on_link.min_by_key(|own| !own.network.contains(&next_hop.address));
            if let Some(own) = best {
                paths.push(Path {
                    local: own.network.addr(),
                    remote,
                    next_hop: Some(next_hop),
                    first: Way::Beside,
                });
            }
        }
        if paths.is_empty() { chosen.map(|path| vec![path]) } else { Ok(paths) }
    }
}

/// Describes the link, address and gateway that `path` uses, for a path that was found in the box's
/// own routing tables. `now` lists the box's current addresses.
pub fn uplink_under(path: &Path, now: &Survey) -> Option<Uplink> {
    let NextHop { link, address } = path.next_hop?;
    let own =
        now.addresses.iter().find(|own| (own.link, own.network.addr()) == (link, path.local))?;
    let mut routes = Vec::new();
    if address != path.remote {
        routes.push((everywhere(address), Some(address)));
    }
    Some(Uplink { routes, ..Uplink::new(link, own.network) })
}

/// Returns up to three of the host's DNS servers, leaving out loopback addresses. Reads files, so
/// it can block.
pub fn name_servers() -> Vec<IpAddr> {
    // If `/etc/resolv.conf` names only systemd-resolved's stub, the second file lists the real
    // servers.
    let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];
    let text = files.map(|file| std::fs::read_to_string(file).unwrap_or_default()).join("\n");
    let servers =
        text.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok());
    let servers: BTreeSet<IpAddr> =
        servers.filter(|server: &IpAddr| !server.is_loopback()).collect();
    servers.into_iter().take(3).collect()
}

fn next_hop(hop: Hop, remote: IpAddr) -> NextHop {
    NextHop { link: hop.link, address: hop.gateway.unwrap_or(remote) }
}
