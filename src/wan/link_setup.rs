//! Brings one WAN up and keeps it up, changing no more than it must.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use rtnetlink::packet_route::link::InfoKind;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::Network;
use super::beside::NextHop;
use super::carrier::Path;
use super::dhcp::{Client, Lease};
use super::netlink::{Address, Link};
use super::undo_log::Change;
use crate::model::route::Way;
use crate::model::snapshot::{Wan, WanAddress};

/// How long a new WAN is waited for before a round moves on. It reports back when it is ready.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// Something else may be undoing vsup's changes as fast as they come.
const BETWEEN_REPAIRS: Duration = Duration::from_millis(50);

/// An address on a link, and the way out from there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub link: u32,
    pub network: IpNet,
    pub gateway: Option<IpAddr>,
    /// With no gateway, whether the link still leads everywhere, as a PPP link does.
    pub default: bool,
    pub dns: Vec<IpAddr>,
}

impl Uplink {
    pub fn source(&self) -> IpAddr {
        self.network.addr()
    }

    pub fn path_to(&self, remote: IpAddr) -> Path {
        let gateway = self.gateway.filter(|_| !self.network.contains(&remote));
        let next_hop = NextHop { link: self.link, address: gateway.unwrap_or(remote) };
        Path { local: self.source(), remote, next_hop: Some(next_hop), first: Way::Box }
    }

    pub fn reaches(&self, target: IpAddr) -> bool {
        self.network.contains(&target)
            || (self.default && self.source().is_ipv4() == target.is_ipv4())
    }
}

/// The uplinks so far, and what keeps the WAN from being as the snapshot describes it.
#[derive(Clone, Default, PartialEq)]
struct State {
    uplinks: Vec<Uplink>,
    problem: Option<String>,
}

pub struct LinkSetup {
    pub wan: Wan,
    started: Instant,
    state: watch::Sender<State>,
    timeouts: Cell<usize>,
    wake: Notify,
    task: Cell<Option<JoinHandle<()>>>,
}

impl LinkSetup {
    pub fn start(network: Rc<Network>, wan: Wan, on_ready: Rc<dyn Fn(&Wan)>) -> Rc<Self> {
        let pending = State { uplinks: Vec::new(), problem: Some(format!("{wan} is coming up")) };
        let setup = Rc::new(Self {
            wan,
            started: Instant::now(),
            state: watch::channel(pending).0,
            timeouts: Cell::new(0),
            wake: Notify::new(),
            task: Cell::new(None),
        });
        let work = Worker { network, setup: setup.clone(), client: None, lease: None, held: None };
        setup.task.set(Some(tokio::task::spawn_local(work.run(on_ready))));
        setup
    }

    pub async fn uplinks(&self, deadline: Instant) -> Result<Vec<Uplink>> {
        let mut states = self.state.subscribe();
        let complete = states.wait_for(|state| state.problem.is_none());
        let _ = timeout_at(deadline.min(self.started + FIRST_WAIT), complete).await;
        let State { mut uplinks, problem } = self.state.borrow().clone();
        ensure!(!uplinks.is_empty(), "{}", problem.unwrap_or_default());
        let turn = self.timeouts.get() % uplinks.len();
        uplinks.rotate_left(turn);
        Ok(uplinks)
    }

    pub fn report_timeout(&self) {
        self.timeouts.set(self.timeouts.get().wrapping_add(1));
        self.wake.notify_one();
    }

    pub async fn stop(&self) {
        if let Some(task) = self.task.take() {
            task.abort();
            let _ = task.await;
        }
    }
}

struct Worker {
    network: Rc<Network>,
    setup: Rc<LinkSetup>,
    client: Option<Client>,
    lease: Option<Lease>,
    /// The address of the last lease, which an earlier vsup may have taken.
    held: Option<IpAddr>,
}

impl Worker {
    async fn run(mut self, on_ready: Rc<dyn Fn(&Wan)>) {
        let mut changes = self.network.changes();
        loop {
            changes.mark_unchanged();
            let mut uplinks = Vec::new();
            let problem = self.repair(&mut uplinks).await.err().map(|error| format!("{error:#}"));
            let before = self.setup.state.send_replace(State { uplinks: uplinks.clone(), problem });
            if uplinks.iter().any(|uplink| !before.uplinks.contains(uplink)) {
                on_ready(&self.setup.wan);
            }
            let leased = async {
                match &mut self.client {
                    Some(client) => client.next().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                _ = changes.changed() => sleep(BETWEEN_REPAIRS).await,
                () = self.setup.wake.notified() => {}
                leased = leased => match leased {
                    Ok(lease) => self.take_lease(lease).await,
                    Err(error) => {
                        tracing::warn!("{}: {error:#}", self.setup.wan);
                        self.client = None;
                        sleep(Duration::from_secs(2)).await;
                    }
                },
            }
        }
    }

    /// Adds to `uplinks` as it goes, since what is found may work although the rest fails.
    async fn repair(&mut self, uplinks: &mut Vec<Uplink>) -> Result<()> {
        let link = self.raise().await?;
        ensure!(link.carrier, "{} has no carrier", link.name);
        let mut addresses = self.network.netlink.addresses().await?;
        addresses.retain(|address| address.link == link.index);
        *uplinks = self.found_on(&link, &addresses).await?;

        let wan = self.setup.wan.clone();
        let ipv4 = !matches!(wan.address, WanAddress::Static(IpNet::V6(_)));
        let works = uplinks.iter().any(|it| it.default && it.source().is_ipv4() == ipv4);
        let adopted = !self.own_addresses(&link).is_empty();
        if works && !adopted && self.client.is_none() && self.setup.timeouts.get() == 0 {
            return Ok(());
        }
        let (network, gateway, dns) = match (wan.address, &self.lease) {
            (WanAddress::Static(network), _) => (network, wan.gateway, wan.dns),
            (WanAddress::Dhcp, lease) => {
                let lease = lease.clone();
                self.run_client(&link).await?;
                let lease = lease.with_context(|| format!("{} has no DHCP lease", link.name))?;
                (lease.network, wan.gateway.or(lease.gateway), [wan.dns, lease.dns].concat())
            }
        };
        let address = network.addr();
        if !addresses.iter().any(|present| present.network.addr() == address) {
            self.network.undo_log.record(Change::Address { link: link.name.clone(), address });
            self.network.netlink.add_host_address(&link, address).await?;
        }
        let own = Uplink { link: link.index, network, gateway, default: gateway.is_some(), dns };
        uplinks.retain(|found| *found != own && (found.default || found.source() != address));
        uplinks.push(own);
        Ok(())
    }

    /// Raises the interface and its VLAN, and returns the link that addresses belong on.
    async fn raise(&self) -> Result<Link> {
        let Network { netlink, undo_log, .. } = &*self.network;
        let wan = &self.setup.wan;
        // Each iteration changes one thing: the port, its bridge, or its VLAN.
        for _ in 0..6 {
            let links = netlink.links().await?;
            let port = links.iter().find(|link| link.name == *wan.interface);
            let port = port.with_context(|| format!("there is no interface {}", wan.interface))?;
            let mut stack = vec![port];
            let above = |link: &Link| {
                let master = links.iter().find(|other| Some(other.index) == link.master);
                master.filter(|it| matches!(it.kind, Some(InfoKind::Bridge | InfoKind::Bond)))
            };
            let vlan_on = |link: &Link| {
                links.iter().find(|it| {
                    it.parent == Some(link.index) && it.vlan.is_some() && it.vlan == wan.vlan
                })
            };
            let base = above(port).filter(|_| vlan_on(port).is_none()).unwrap_or(port);
            stack.push(base);
            stack.extend(vlan_on(base));
            stack.extend(vlan_on(base).and_then(above));
            match (stack.iter().find(|link| !link.up), wan.vlan.filter(|_| vlan_on(base).is_none()))
            {
                (Some(down), _) => {
                    undo_log.record(Change::Raised { link: down.name.clone() });
                    netlink.set_up(down, true).await?;
                }
                (None, Some(vlan)) => {
                    // Not the usual name, which a service may want for its own.
                    let name = format!("vsup{}.{vlan}", base.index % 100_000);
                    undo_log.record(Change::Vlan { link: name.clone() });
                    netlink.add_vlan(&name, base, vlan).await?;
                }
                (None, None) => return stack.pop().cloned().ok_or_else(|| anyhow!("no link")),
            }
        }
        bail!("{wan} does not stay up")
    }

    /// The uplinks that others have set up.
    async fn found_on(&self, link: &Link, addresses: &[Address]) -> Result<Vec<Uplink>> {
        let routes = self.network.netlink.default_routes().await?;
        let own = self.own_addresses(link);
        let others = addresses.iter().filter(|it| it.usable);
        let others = others.filter(|it| !own.iter().any(|own| IpNet::from(*own) == it.network));
        let uplink = |address: &Address| {
            let ipv4 = address.network.addr().is_ipv4();
            let route = routes.iter().find(|route| route.link == link.index && route.ipv4 == ipv4);
            Uplink {
                link: link.index,
                network: address.network,
                gateway: route.and_then(|route| route.gateway),
                default: route.is_some(),
                dns: self.setup.wan.dns.clone(),
            }
        };
        Ok(others.map(uplink).collect())
    }

    fn own_addresses(&self, link: &Link) -> Vec<IpAddr> {
        let changes = self.network.undo_log.changes().into_iter();
        let own = changes.filter_map(|change| match change {
            Change::Address { link: name, address } if name == link.name => Some(address),
            _ => None,
        });
        own.collect()
    }

    async fn run_client(&mut self, link: &Link) -> Result<()> {
        // A dataplane that hands the port back may do so under a new index.
        if self.client.as_ref().is_some_and(|client| client.link.index == link.index) {
            return Ok(());
        }
        let on_link =
            |it: &Change| matches!(it, Change::DhcpClient { link: name, .. } if *name == link.name);
        self.client = None;
        if self.network.undo_log.changes().iter().any(on_link) {
            self.held = self.held.or(self.own_addresses(link).into_iter().rfind(IpAddr::is_ipv4));
        }
        self.network.undo(on_link).await;
        let (client, process) = Client::spawn(&self.network.reaper, link, self.held)?;
        self.network.undo_log.record(Change::DhcpClient { link: link.name.clone(), process });
        self.client = Some(client);
        Ok(())
    }

    async fn take_lease(&mut self, lease: Option<Lease>) {
        // Every client starts by reporting no lease. A tunnel may be running on the old one.
        if lease.is_none() && !self.client.as_ref().is_some_and(|client| client.has_been_bound) {
            return;
        }
        let kept = lease.as_ref().map(|lease| lease.network.addr());
        let before = std::mem::replace(&mut self.held, kept);
        self.lease = lease;
        if let (Some(client), Some(old)) = (&self.client, before.filter(|old| Some(*old) != kept)) {
            let lapsed = Change::Address { link: client.link.name.clone(), address: old };
            self.network.undo(|change| *change == lapsed).await;
        }
    }
}
