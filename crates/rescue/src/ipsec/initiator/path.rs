//! Finds the candidate paths to a controller, and maintains the kernel routes for the path in use.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tokio::time::Instant;
use vsup_model::endpoint::{Host, HostPort};
use vsup_model::route::{Route, Step, StepError, Way};
use vsup_model::wan::Proxy;

use super::Context;
use super::gauges::ATTEMPT;
use crate::ipsec::carrier::{Candidate, IKE_PORT, NAT_T_PORT, Transport};
use crate::ipsec::swanctl::Ends;
use crate::wan::path::Path;
use crate::wan::{Uplink, dns};

/// The shorter timeout for a DNS lookup, used while no attempt has failed and there is an earlier
/// answer to fall back on.
const SHORT_LOOKUP: Duration = Duration::from_secs(1);
/// The timeout for a name that has never resolved, which leaves a slow WAN time to answer.
const LONG_LOOKUP: Duration = Duration::from_secs(9);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Search {
    /// Uses only the path that the box's routing rules choose, if there is one. This avoids reading
    /// every routing table, which takes seconds on a large router.
    Quick,
    Thorough,
}

impl Context {
    /// Returns the candidates (combinations of a path and a transport) that reach the route's
    /// controller without a proxy, the most promising first.
    pub(super) async fn direct_candidates(
        &self,
        route: &Route,
        search: Search,
    ) -> Result<Vec<Candidate>, StepError> {
        let controller = &route.controller;
        let reached = self.memory.borrow().controllers.get(&controller.key()).copied();
        let known = reached.map(|reached| reached.address);
        let paths = self.paths(route, &controller.address, known, search).await?;

        // Probe port 4500 by default. A tunnel needs that port anyway, so an answer from it proves
        // more than an answer from port 500.
        let mut transports = vec![Transport::Udp(controller.port.map_or(NAT_T_PORT, u16::from))];
        transports.extend(self.tls_to(route, None));
        if controller.port.is_none() {
            let won = reached.is_some_and(|reached| reached.port == Some(IKE_PORT));
            transports.insert(if won { 0 } else { transports.len() }, Transport::Udp(IKE_PORT));
        }
        Ok(candidates(&paths, &transports))
    }

    pub(super) async fn proxied_candidates(
        &self,
        route: &Route,
        proxy: &Proxy,
    ) -> Result<Vec<Candidate>, StepError> {
        let paths = self.paths(route, &proxy.address.host, None, Search::Thorough).await?;
        Ok(candidates(&paths, self.tls_to(route, Some(proxy)).as_slice()))
    }

    /// Returns the HTTP proxies to try for this route. A route with no WAN of its own uses the
    /// box's routing table, which may lead over any of the snapshot's WANs, so it gets the proxies
    /// of all of them.
    pub(super) fn proxies<'a>(&self, route: &'a Route) -> Vec<&'a Proxy> {
        if self.tls_to(route, None).is_none() {
            return Vec::new();
        }
        let wans = route.wan.as_ref().map_or(&route.snapshot.wans[..], std::slice::from_ref);
        wans.iter().filter_map(|wan| wan.proxy.as_ref()).collect()
    }

    /// Returns the TLS transport to the route's controller. `None` if the controller has no
    /// `tls_port`, or if there is no rescue namespace: only the relay process speaks TLS, and it
    /// runs only with that namespace.
    fn tls_to(&self, route: &Route, proxy: Option<&Proxy>) -> Option<Transport> {
        let port = route.controller.tls_port?.get();
        let controller = HostPort { host: route.controller.address.clone(), port };
        let has_relay = self.namespace().is_some();
        has_relay.then(|| Transport::Tls { controller, proxy: proxy.cloned() })
    }

    async fn paths(
        &self,
        route: &Route,
        host: &Host,
        reached: Option<IpAddr>,
        search: Search,
    ) -> Result<Vec<Path>, StepError> {
        let uplinks = match &route.wan {
            Some(wan) => self.wans.uplinks(wan, Instant::now() + ATTEMPT).await?,
            None => Vec::new(),
        };
        let targets = match host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => self.addresses_of(name, reached, route, &uplinks).await?,
        };
        let mut paths = Vec::new();
        let mut problem = format!("{host} has no address");
        for remote in &targets {
            match self.paths_to(*remote, route, &uplinks, search).await {
                Ok(found) => paths.extend(found),
                Err(error) => problem = format!("{error:#}"),
            }
        }
        if paths.is_empty() || !self.setbacks.borrow().is_empty() {
            match self.by_nat64(&targets, route, &uplinks).await {
                Ok(translated) => {
                    for remote in translated {
                        paths.extend(
                            self.paths_to(remote, route, &uplinks, search)
                                .await
                                .into_iter()
                                .flatten(),
                        );
                    }
                }
                Err(lack) => problem = format!("{problem}, and {lack}"),
            }
        }
        if self.namespace().is_none() {
            paths.retain(|path| path.first == Way::Box);
            for path in &mut paths {
                path.next_hop = None;
            }
        }
        if paths.is_empty() { Err(Step::Wan.failed(problem)) } else { Ok(paths) }
    }

    async fn paths_to(
        &self,
        remote: IpAddr,
        route: &Route,
        uplinks: &[Uplink],
        search: Search,
    ) -> Result<Vec<Path>> {
        let Some(wan) = &route.wan else {
            return match self.network.chosen_path(remote).await {
                Ok(path) if search == Search::Quick => Ok(vec![path]),
                chosen if self.namespace().is_none() => chosen.map(|path| vec![path]),
                Ok(_) | Err(_) => self.network.all_paths(remote).await,
            };
        };
        let mut found = Vec::new();
        for uplink in uplinks.iter().filter(|uplink| uplink.path_to(remote).is_some()) {
            found.push(self.pin(uplink, remote).await?);
        }
        ensure!(!found.is_empty(), "no gateway: {wan} has none towards {remote}");
        Ok(found)
    }

    /// Keeps the box's firewall from ending the candidate's TCP connection, if it has one that
    /// bypasses the box. Most firewalls only drop, so a failure is no reason not to try.
    pub(super) async fn hold_back_rejections(&self, candidate: &Candidate) {
        if let Some(service) = candidate.tcp_beside() {
            let _ = self.wans.hold_back_rejections(candidate.path.local, service).await;
        }
    }

    /// The addresses to try for `name`. `reached` is the address that last gave a tunnel, and is
    /// always included, since a DNS answer may be a captive portal's. It comes first unless DNS
    /// says that the controller has moved.
    async fn addresses_of(
        &self,
        name: &str,
        reached: Option<IpAddr>,
        route: &Route,
        uplinks: &[Uplink],
    ) -> Result<Vec<IpAddr>, StepError> {
        let servers = self.pin_servers(uplinks).await;
        let known = self.resolver.known(name);
        let limit = match (known.is_empty(), self.setbacks.borrow().is_empty()) {
            (true, _) => LONG_LOOKUP,
            (false, true) => SHORT_LOOKUP,
            (false, false) => dns::REPLY_TIMEOUT,
        };
        let mut found =
            self.resolver.resolve(name, &servers, limit, &self.gauge(route, None)).await;
        if found.is_empty() {
            found = known;
            found.extend(reached.filter(|address| !found.contains(address)));
        }
        found.sort_by_key(|address| Some(*address) != reached);
        found.extend(reached.filter(|address| !found.contains(address)));
        if found.is_empty() {
            // If the box has no link or no address, report that, since DNS is not what is broken.
            if let Some(lack) = self.network.lack(None).await
                && uplinks.is_empty()
            {
                return Err(Step::Wan.failed(format!("{lack}, so vsup cannot resolve {name}")));
            }
            return Err(Step::Dns.failed(format!("no DNS: cannot resolve {name}")));
        }
        Ok(found)
    }

    /// Re-adds the route to the controller over the route's WAN, because the kernel drops a link's
    /// routes when the link goes down, however briefly. `uplink` holds the link and address that
    /// the tunnel last used. It is updated here, or reused while the WAN is being repaired.
    pub(super) async fn restore_path(
        &self,
        route: &Route,
        ends: Ends,
        uplink: &mut Option<Uplink>,
    ) -> Result<()> {
        let Some(wan) = &route.wan else { return Ok(()) };
        let present = self.wans.uplinks(wan, Instant::now()).await.unwrap_or_default();
        let carries = |offered: &Uplink| {
            offered.source() == ends.local && offered.path_to(ends.remote).is_some()
        };
        *uplink = present.into_iter().find(carries).or(uplink.take());
        let Some(uplink) = uplink else { return Ok(()) };
        self.pin(uplink, ends.remote).await.map(drop)
    }

    /// Adds a route to `target` through `uplink`. A failure is ignored if there is a relay, since
    /// the relay can send through a packet socket, which needs no route.
    async fn pin(&self, uplink: &Uplink, target: IpAddr) -> Result<Path> {
        let path = uplink.path_to(target).context("there is no gateway")?;
        match self.wans.pin(uplink, target).await {
            Err(error) if self.namespace().is_none() => Err(error),
            Ok(()) | Err(_) => Ok(path),
        }
    }

    /// Adds a route to each DNS server of the uplinks, and returns the paths to those servers. If
    /// an uplink has no known DNS server, its gateway is tried as one.
    pub(super) async fn pin_servers(&self, uplinks: &[Uplink]) -> Vec<Path> {
        let mut servers: Vec<Path> = Vec::new();
        for uplink in uplinks {
            let guess = if uplink.dns.is_empty() { uplink.gateway() } else { None };
            for address in uplink.dns.iter().copied().chain(guess) {
                let is_known =
                    |server: &Path| (server.local, server.remote) == (uplink.source(), address);
                if !servers.iter().any(is_known) {
                    servers.extend(self.pin(uplink, address).await);
                }
            }
        }
        servers
    }
}

/// Combines each transport with each path, both through the box's network stack and bypassing it.
/// The result interleaves other paths with other transports, so that many paths do not delay trying
/// a second transport, or the reverse.
fn candidates(paths: &[Path], transports: &[Transport]) -> Vec<Candidate> {
    let mut ranked = Vec::new();
    for (path, path_rank) in paths.iter().zip(0..) {
        let has_two_ways = path.first == Way::Box && path.next_hop.is_some();
        let ways = [path.first].into_iter().chain(has_two_ways.then_some(Way::Beside));
        let variants =
            transports.iter().flat_map(|transport| ways.clone().map(move |way| (transport, way)));
        ranked.extend(variants.zip(0..).map(|((transport, first), rank)| {
            let candidate =
                Candidate { path: Path { first, ..*path }, transport: transport.clone() };
            ((path_rank + rank, rank), candidate)
        }));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, candidate)| candidate).collect()
}
