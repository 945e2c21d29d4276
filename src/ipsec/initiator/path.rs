//! Finds the two addresses of an attempt, and routes between them.

use std::net::IpAddr;

use tokio::time::Instant;

use super::Context;
use crate::ipsec::charon::EspIn;
use crate::ipsec::connection;
use crate::ipsec::sa::Sa;
use crate::ipsec::swanctl::Ends;
use crate::model::endpoint::Host;
use crate::model::route::{Route, Step, StepError};
use crate::wan::dns::Server;
use crate::wan::{self, Uplink};

/// With kernel ESP, charon routes the tunnel's subnets by the WAN's gateway. The kernel refuses that
/// unless the main table leads to the gateway, which it does not on a WAN that vsup has set up.
pub(super) fn vsup_routes_subnets(route: &Route, esp: EspIn) -> bool {
    esp == EspIn::Kernel && route.wan.is_some()
}

impl Context {
    /// `tries` moves through a name's addresses, so that a dead one is not the only one tried.
    pub(super) async fn find_path(
        &self,
        route: &Route,
        tries: usize,
        deadline: Instant,
    ) -> Result<Ends, StepError> {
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
        let turn = tries % targets.len().max(1);
        targets.rotate_left(turn);

        let mut problem = anyhow::anyhow!("the controller has no address");
        for remote in targets {
            let local = match (&route.wan, uplinks.iter().find(|uplink| uplink.reaches(remote))) {
                (None, _) => wan::source_for(remote),
                (Some(_), Some(uplink)) => {
                    self.wans.pin(uplink, remote).await.map(|()| uplink.source())
                }
                (Some(wan), None) => Err(anyhow::anyhow!("{wan} has no gateway towards {remote}")),
            };
            match local {
                Ok(local) => return Ok(Ends { local, remote }),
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
        (esp, sa): (EspIn, &Sa),
        uplink: &mut Option<Uplink>,
    ) -> anyhow::Result<()> {
        let Some(wan) = &route.wan else { return Ok(()) };
        let present = self.wans.uplinks(wan, Instant::now()).await.unwrap_or_default();
        let carries = |it: &Uplink| it.source() == ends.local && it.reaches(ends.remote);
        *uplink = present.into_iter().find(carries).or(uplink.take());
        let Some(uplink) = uplink else { return Ok(()) };
        self.wans.pin(uplink, ends.remote).await?;
        if vsup_routes_subnets(route, esp) {
            self.wans.lead_into_tunnel(uplink, &connection::networks(sa), sa.virtual_ip).await?;
        }
        Ok(())
    }

    /// With no DNS server known, the gateway is the best guess.
    async fn pin_servers(&self, uplinks: &[Uplink]) -> Vec<Server> {
        let mut servers: Vec<Server> = Vec::new();
        for uplink in uplinks {
            let guess = uplink.gateway.filter(|_| uplink.dns.is_empty());
            for address in uplink.dns.iter().copied().chain(guess) {
                let known = |server: &Server| server.address == address;
                let usable = uplink.reaches(address)
                    && !is_link_local(address)
                    && !servers.iter().any(known);
                if usable && self.wans.pin(uplink, address).await.is_ok() {
                    servers.push(Server { address, source: uplink.source() });
                }
            }
        }
        servers
    }
}

fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}
