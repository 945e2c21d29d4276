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
use vsup_model::route::Way;
use vsup_model::snapshot::{Wan, WanAddress};

use super::dhcp::{Client, Lease};
use super::netlink::{Address, Link};
use super::undo_log::Change;
use super::uplink::{Uplink, everywhere};
use super::{Network, beside, udev};

/// How long an attempt waits for a new WAN before the next route is tried. A slower WAN reports
/// when it is ready.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// The pause before a repair, since something else may be undoing vsup's changes as fast as they
/// come.
const BETWEEN_REPAIRS: Duration = Duration::from_millis(50);
const RETRY_EVERY: Duration = Duration::from_secs(10);

/// Whether vsup sets up a WAN because a snapshot names it, or as a guess.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// A snapshot names this WAN.
    Named,
    /// No snapshot names this WAN, so its link may be on any network. vsup checks that the address
    /// is not in use there before assigning it.
    Guessed,
}

/// The progress of a WAN's setup: the uplinks (usable addresses with their routes) found so far,
/// and the problem, if any, that keeps the WAN from matching its settings.
#[derive(Clone, Default, PartialEq)]
struct State {
    uplinks: Vec<Uplink>,
    problem: Option<String>,
}

pub struct LinkSetup {
    pub wan: Wan,
    started: Instant,
    state: watch::Sender<State>,
    claim: Claim,
    /// Whether no controller has answered through the address and routes that another program gave
    /// this WAN. If so, vsup applies its own settings for the WAN too.
    is_doubted: Cell<bool>,
    wake: Notify,
    task: Cell<Option<JoinHandle<()>>>,
}

impl LinkSetup {
    pub fn start(network: Rc<Network>, wan: Wan, claim: Claim, on_ready: Rc<dyn Fn()>) -> Rc<Self> {
        let pending = State { uplinks: Vec::new(), problem: Some(format!("{wan} is coming up")) };
        let setup = Rc::new(Self {
            wan,
            started: Instant::now(),
            state: watch::channel(pending).0,
            claim,
            is_doubted: Cell::new(false),
            wake: Notify::new(),
            task: Cell::new(None),
        });
        let work = Worker {
            network,
            setup: setup.clone(),
            client: None,
            last_client: None,
            lease: None,
            held: None,
        };
        setup.task.set(Some(tokio::task::spawn_local(work.run(on_ready))));
        setup
    }

    pub async fn uplinks(&self, deadline: Instant) -> Result<Vec<Uplink>> {
        let mut states = self.state.subscribe();
        let complete = states.wait_for(|state| state.problem.is_none());
        let _ = timeout_at(deadline.min(self.started + FIRST_WAIT), complete).await;
        let State { uplinks, problem } = self.state.borrow().clone();
        ensure!(!uplinks.is_empty(), "{}", problem.unwrap_or_default());
        Ok(uplinks)
    }

    pub fn problem(&self) -> Option<String> {
        self.state.borrow().problem.clone()
    }

    pub fn borrows(&self, address: IpAddr) -> bool {
        self.state
            .borrow()
            .uplinks
            .iter()
            .any(|uplink| uplink.source() == address && uplink.way == Way::Beside)
    }

    /// Returns a future that completes when the WAN's uplinks or problem next change.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut states = self.state.subscribe();
        async move { _ = states.changed().await }
    }

    pub fn report_timeout(&self) {
        self.is_doubted.set(true);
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
    /// The undo log's entry for the last DHCP client that this worker started.
    last_client: Option<Change>,
    lease: Option<Lease>,
    /// The address of the last DHCP lease, which an earlier vsup may have obtained. A new DHCP
    /// client asks for this address again.
    held: Option<IpAddr>,
}

impl Worker {
    async fn run(mut self, on_ready: Rc<dyn Fn()>) {
        let mut changes = self.network.changes();
        loop {
            changes.mark_unchanged();
            let mut uplinks = Vec::new();
            let problem = self.repair(&mut uplinks).await.err().map(|error| format!("{error:#}"));
            let before = self.setup.state.borrow().clone();
            let state = State { uplinks, problem };
            if state.uplinks.iter().any(|uplink| !before.uplinks.contains(uplink)) {
                on_ready();
            }
            let has_problem = state.problem.is_some();
            if state != before {
                self.setup.state.send_replace(state);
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
                // Retry on a timer too, since a problem can go away without a netlink event, as
                // when another host stops using the address.
                () = sleep(RETRY_EVERY), if has_problem => {}
                leased = leased => match leased {
                    // Ignore "no lease" from a client that has never had one. Every new client
                    // reports that first, and a tunnel may still run on the previous lease.
                    Ok(None) if !self.client.as_ref().is_some_and(|client| client.has_been_bound) => {}
                    Ok(lease) => self.take_lease(lease).await,
                    Err(error) => {
                        tracing::warn!("{}: {error:#}", self.setup.wan);
                        // A client that has reported anything can run, and was ended from outside.
                        let has_worked = self.client.take().is_some_and(|client| client.has_reported);
                        if has_worked || !self.network.programs.fall_back(error) {
                            sleep(Duration::from_secs(2)).await;
                        }
                    }
                },
            }
        }
    }

    /// Brings the WAN's link up, and adds whatever address it lacks. Adds each uplink (a usable
    /// address with its routes) to `uplinks` as soon as it is found, since it may work even if a
    /// later step fails.
    async fn repair(&mut self, uplinks: &mut Vec<Uplink>) -> Result<()> {
        let link = self.raise().await?;
        ensure!(link.carrier, "no link: {} has no carrier", link.name);
        let addresses = self.network.netlink.addresses().await?.into_iter();
        let (addresses, elsewhere): (Vec<_>, Vec<_>) =
            addresses.partition(|address| address.link == link.index);
        *uplinks = self.found_on(&link, &addresses).await?;

        let wan = self.setup.wan.clone();
        let ipv4 = !matches!(wan.address, WanAddress::Static(IpNet::V6(_)));
        let works = uplinks
            .iter()
            .any(|uplink| uplink.has_default_route() && uplink.source().is_ipv4() == ipv4);
        let adopted = !self.own_addresses(&link).is_empty();
        if works && !adopted && self.client.is_none() && !self.setup.is_doubted.get() {
            return Ok(());
        }
        let Lease { network, mut routes, dns, server } = match wan.address {
            WanAddress::Static(network) => Lease { network, ..Lease::default() },
            WanAddress::Dhcp => {
                self.run_client(&link).await?;
                self.lease
                    .clone()
                    .with_context(|| format!("no address: {} has no DHCP lease", link.name))?
            }
        };
        let address = network.addr();
        routes.extend(wan.gateway.map(|gateway| (everywhere(address), Some(gateway))));
        // If no snapshot names this WAN and its address lies in another of the box's networks, the
        // address may belong to a LAN host. Assigning it to the box would make that host
        // unreachable, so use it only through a packet socket.
        let overlaps = elsewhere.iter().any(|other| other.network.contains(&address));
        let way =
            if overlaps && self.setup.claim == Claim::Guessed { Way::Beside } else { Way::Box };
        if way == Way::Box && !addresses.iter().any(|present| present.network.addr() == address) {
            let is_old = self.setup.claim == Claim::Guessed && wan.address != WanAddress::Dhcp;
            ensure!(
                !(is_old && beside::is_taken(link.index, address).await),
                "no address: another host on {} has {address}",
                link.name
            );
            self.network.undo_log.record(Change::Address { link: link.name.clone(), address });
            self.network.netlink.add_host_address(&link, address).await?;
        }
        let dns = [wan.dns, dns].concat();
        let own = Uplink { link: link.index, network, routes, dns, dhcp_server: server, way };
        uplinks.retain(|uplink| {
            *uplink != own && (uplink.has_default_route() || uplink.source() != address)
        });
        uplinks.push(own);
        Ok(())
    }

    /// Brings up the WAN's interface and any bridge or bond above it, and creates its VLAN if
    /// needed. Returns the link to which the WAN's address should be assigned.
    async fn raise(&self) -> Result<Link> {
        let Network { netlink, undo_log, .. } = &*self.network;
        let wan = &self.setup.wan;
        if let Some(port) = netlink.links().await?.iter().find(|link| link.name == *wan.interface) {
            udev::until_named(port).await;
        }
        // Each iteration changes one thing: the port, its bridge, or its VLAN.
        for _ in 0..6 {
            let links = netlink.links().await?;
            let port = links.iter().find(|link| link.name == *wan.interface);
            let port =
                port.with_context(|| format!("no link: there is no interface {}", wan.interface))?;
            let mut stack = vec![port];
            let bridge_or_bond_of = |link: &Link| {
                let master = links.iter().find(|other| Some(other.index) == link.master);
                master
                    .filter(|master| matches!(master.kind, Some(InfoKind::Bridge | InfoKind::Bond)))
            };
            let vlan_on = |link: &Link| {
                links.iter().find(|other| {
                    other.parent == Some(link.index)
                        && other.vlan.is_some()
                        && other.vlan == wan.vlan
                })
            };
            let base = match bridge_or_bond_of(port) {
                Some(master) if vlan_on(port).is_none() => master,
                Some(_) | None => port,
            };
            stack.push(base);
            stack.extend(vlan_on(base));
            stack.extend(vlan_on(base).and_then(bridge_or_bond_of));
            let first_down = stack.iter().find(|link| !link.up);
            let missing_vlan = if vlan_on(base).is_none() { wan.vlan } else { None };
            match (first_down, missing_vlan) {
                (Some(down), _) => {
                    let link = down.name.clone();
                    undo_log.record(match self.setup.claim {
                        Claim::Named => Change::Raised { link },
                        Claim::Guessed => Change::RaisedOnAGuess { link },
                    });
                    netlink.set_up(down, true).await?;
                }
                (None, Some(vlan)) => {
                    // Avoid the usual VLAN name, such as `eth0.10`, which a service may want for
                    // its own VLAN.
                    let name = format!("vsup{}.{vlan}", base.index % 100_000);
                    undo_log.record(Change::Vlan { link: name.clone() });
                    netlink.add_vlan(&name, base, vlan).await?;
                }
                (None, None) => return stack.pop().cloned().ok_or_else(|| anyhow!("no link")),
            }
        }
        bail!("no link: {wan} does not stay up")
    }

    /// Returns the addresses that other programs have configured on `link`, each as an uplink with
    /// the link's default route.
    async fn found_on(&self, link: &Link, addresses: &[Address]) -> Result<Vec<Uplink>> {
        let routes = self.network.netlink.default_routes().await?;
        let own = self.own_addresses(link);
        let others = addresses.iter().filter(|address| address.usable);
        let others =
            others.filter(|other| !own.iter().any(|own| IpNet::from(*own) == other.network));
        let uplink = |address: &Address| {
            let ipv4 = address.network.addr().is_ipv4();
            let route = routes.iter().find(|route| route.link == link.index && route.ipv4 == ipv4);
            let route = route.map(|hop| (everywhere(address.network.addr()), hop.gateway));
            Uplink {
                link: link.index,
                network: address.network,
                routes: route.into_iter().collect(),
                dns: self.setup.wan.dns.clone(),
                dhcp_server: None,
                way: Way::Box,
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
        // Keep the running DHCP client if it is on the same link. Compare indexes, not names, since
        // a dataplane may hand the port back to the kernel under a new interface index.
        if self.client.as_ref().is_some_and(|client| client.link.index == link.index) {
            return Ok(());
        }
        self.client = None;
        // End only the clients that an earlier vsup left, since another WAN of this vsup may have a
        // client on the same link.
        let inherited = self.network.undo_log.inherited().into_iter();
        let is_client_on_link = |change: &Change| match change {
            Change::DhcpClient { link: name, .. } => *name == link.name,
            _ => false,
        };
        let mut stale: Vec<_> = inherited.filter(is_client_on_link).collect();
        if !stale.is_empty() {
            self.held = self.held.or(self.own_addresses(link).into_iter().rfind(IpAddr::is_ipv4));
        }
        stale.extend(self.last_client.take());
        self.network.undo(|change| stale.contains(change)).await;
        let (client, process) =
            Client::spawn(&self.network.reaper, &self.network.programs, link, self.held)?;
        let started = Change::DhcpClient { link: link.name.clone(), process };
        self.network.undo_log.record(started.clone());
        self.client = Some(client);
        self.last_client = Some(started);
        Ok(())
    }

    async fn take_lease(&mut self, lease: Option<Lease>) {
        let kept = lease.as_ref().map(|lease| lease.network.addr());
        let before = std::mem::replace(&mut self.held, kept);
        self.lease = lease;
        if let Some(Change::DhcpClient { link, .. }) = &self.last_client
            && let Some(old) = before
            && before != kept
        {
            let lapsed = Change::Address { link: link.clone(), address: old };
            self.network.undo(|change| *change == lapsed).await;
        }
    }
}
