//! Finds the way to an IPv4 host from a WAN that has only IPv6.

use std::net::{IpAddr, Ipv6Addr};

use futures_util::FutureExt;
use futures_util::future::select_ok;
use tokio::time::timeout;
use vsup_model::route::Route;

use super::Context;
use crate::wan::ipv6::{self, Nat64};
use crate::wan::{Uplink, dns, host_routes};

/// The usual prefix of a NAT64. It stands for any host that the default route leads to.
const FAR_AWAY: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);

impl Context {
    /// The IPv6 address of each IPv4 address among `targets`, if the route has IPv6. Fails if it
    /// has IPv6, but no NAT64.
    pub(super) async fn by_nat64(
        &self,
        targets: &[IpAddr],
        route: &Route,
        uplinks: &[Uplink],
    ) -> Result<Vec<IpAddr>, &'static str> {
        let targets = Vec::from_iter(targets.iter().filter_map(|target| match target {
            IpAddr::V4(target) => Some(*target),
            IpAddr::V6(_) => None,
        }));
        let uplink = match &route.wan {
            _ if targets.is_empty() => None,
            Some(_) => {
                let has_ipv6 = |uplink: &&Uplink| uplink.path_to(FAR_AWAY.into()).is_some();
                uplinks.iter().rfind(has_ipv6).cloned()
            }
            None => self.hosts_ipv6_uplink().await,
        };
        let Some(uplink) = uplink else { return Ok(Vec::new()) };
        let nat64 =
            Box::pin(self.find_nat64(route, &uplink)).await.ok_or("its IPv6 has no NAT64")?;
        Ok(targets.into_iter().map(|target| nat64.translate(target).into()).collect())
    }

    async fn hosts_ipv6_uplink(&self) -> Option<Uplink> {
        let path = self.network.chosen_path(FAR_AWAY.into()).await.ok()?;
        host_routes::uplink_under(&path, &self.network.survey().await.ok()?)
    }

    /// Asks the router (RFC 8781), the router's DNS servers and the uplink's (RFC 7050).
    async fn find_nat64(&self, route: &Route, uplink: &Uplink) -> Option<Nat64> {
        if uplink.nat64.is_some() {
            return uplink.nat64;
        }
        let by_dns = async |uplink: Uplink| {
            let servers = self.pin_servers(&[uplink]).await;
            dns::find_nat64(&servers, &self.gauge(route, servers.first())).await
        };
        let by_router = async {
            let mut client = ipv6::Client::open(uplink.link).filter(|_| !uplink.is_leased)?;
            let advert = client.solicit().await;
            let dns = advert.dns.into_iter().map(IpAddr::V6).collect();
            match advert.nat64 {
                Some(nat64) => Some(nat64),
                None => by_dns(Uplink { dns, ..uplink.clone() }).await,
            }
        };
        let ways = [by_router.boxed_local(), by_dns(uplink.clone()).boxed_local()];
        let first = select_ok(ways.map(|way| way.map(|found| found.ok_or(()))));
        Some(timeout(dns::REPLY_TIMEOUT, first).await.ok()?.ok()?.0)
    }
}
