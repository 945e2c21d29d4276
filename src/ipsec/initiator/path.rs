//! Finds the two addresses of an attempt, and routes between them.

use std::net::IpAddr;

use tokio::time::Instant;

use super::Context;
use crate::ipsec::swanctl::Ends;
use crate::model::endpoint::Host;
use crate::model::route::{Route, Step, StepError};
use crate::wan::Uplink;
use crate::wan::carrier::Path;

impl Context {
    /// `tries` moves through a name's addresses, so that a dead one is not the only one tried.
    pub(super) async fn find_path(
        &self,
        route: &Route,
        tries: usize,
        deadline: Instant,
    ) -> Result<Path, StepError> {
        let no_way = |error| Step::Wan.failed(error);
        let uplinks = match &route.wan {
            Some(wan) => self.wans.uplinks(wan, deadline).await.map_err(no_way)?,
            None => Vec::new(),
        };
        let mut targets = match &route.controller.address {
            Host::Address(address) => vec![*address],
            Host::Name(name) => {
                let servers = self.pin_servers(&uplinks).await;
                self.resolver.resolve(name, &servers).await.map_err(|it| Step::Dns.failed(it))?
            }
        };
        let count = targets.len().max(1);
        targets.rotate_left(tries % count);

        let mut problem = anyhow::anyhow!("the controller has no address");
        for remote in targets {
            let path = match (&route.wan, uplinks.iter().find(|uplink| uplink.reaches(remote))) {
                (None, _) if self.namespace().is_some() => {
                    self.network.any_path(remote, tries / count).await
                }
                (None, _) => self.network.chosen_path(remote).await,
                (Some(_), Some(uplink)) => self.pin(uplink, remote).await,
                (Some(wan), None) => Err(anyhow::anyhow!("{wan} has no gateway towards {remote}")),
            };
            match path {
                Ok(path) => return Ok(path),
                Err(error) => problem = error,
            }
        }
        Err(no_way(problem))
    }

    /// The kernel drops a link's routes when the link goes down, however briefly. `uplink` is the
    /// one last seen under the tunnel, and stands in while the WAN is being repaired.
    pub(super) async fn restore_path(
        &self,
        route: &Route,
        ends: Ends,
        uplink: &mut Option<Uplink>,
    ) -> anyhow::Result<()> {
        let Some(wan) = &route.wan else { return Ok(()) };
        let present = self.wans.uplinks(wan, Instant::now()).await.unwrap_or_default();
        let carries = |it: &Uplink| it.source() == ends.local && it.reaches(ends.remote);
        *uplink = present.into_iter().find(carries).or(uplink.take());
        let Some(uplink) = uplink else { return Ok(()) };
        self.pin(uplink, ends.remote).await.map(drop)
    }

    /// A relay needs no route, since it can send from beside the box.
    async fn pin(&self, uplink: &Uplink, target: IpAddr) -> anyhow::Result<Path> {
        match self.wans.pin(uplink, target).await {
            Err(error) if self.namespace().is_none() => Err(error),
            Ok(()) | Err(_) => Ok(uplink.path_to(target)),
        }
    }

    /// With no DNS server known, the gateway is the best guess.
    async fn pin_servers(&self, uplinks: &[Uplink]) -> Vec<Path> {
        let mut servers: Vec<Path> = Vec::new();
        for uplink in uplinks {
            let guess = uplink.gateway.filter(|_| uplink.dns.is_empty());
            for address in uplink.dns.iter().copied().chain(guess) {
                let is_known = servers.iter().any(|server| server.remote == address);
                if uplink.reaches(address) && !is_link_local(address) && !is_known {
                    servers.extend(self.pin(uplink, address).await);
                }
            }
        }
        servers
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
