//! The task that repairs one WAN after each change of the network.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use tokio::time::sleep;
use vsup_model::route::Way;
use vsup_model::wan::{Account, LinkCommands, WanAddress};

use super::commands::Commands;
use super::leases::Leases;
use super::pppoe::Pppoe;
use super::silence::Silence;
use super::{Claim, LinkSetup, State, problem};
use crate::wan::netlink::{Address, Link};
use crate::wan::undo_log::Change;
use crate::wan::uplink::{Uplink, everywhere};
use crate::wan::{Network, beside};

/// The pause before a repair, since something else may be undoing vsup's changes as fast as they
/// come.
const BETWEEN_REPAIRS: Duration = Duration::from_millis(50);
/// How often a WAN that does not work is looked at, since it can change with no netlink event.
const RETRY_EVERY: Duration = Duration::from_secs(2);

pub struct Worker {
    network: Rc<Network>,
    setup: Rc<LinkSetup>,
    leases: Leases,
    commands: Commands,
    pppoe: Pppoe,
    silence: Silence,
}

impl Worker {
    pub fn new(network: Rc<Network>, setup: Rc<LinkSetup>) -> Self {
        Self {
            leases: Leases::new(network.clone()),
            commands: Commands::new(network.clone(), setup.id()),
            pppoe: Pppoe::new(network.clone(), setup.id()),
            silence: Silence::new(network.clone(), setup.clone()),
            network,
            setup,
        }
    }

    pub async fn run(mut self, on_ready: Rc<dyn Fn()>) {
        let mut changes = self.network.changes();
        loop {
            changes.mark_unchanged();
            let state = self.look().await;
            let before = self.setup.state.borrow().clone();
            if state.uplinks.iter().any(|uplink| !before.uplinks.contains(uplink)) {
                on_ready();
            }
            if state.uplinks.is_empty() {
                self.setup.note_silence();
            }
            let needs_watching = self.setup.silent_since.get().is_some();
            if state != before {
                self.setup.state.send_replace(state);
            }
            tokio::select! {
                _ = changes.changed() => sleep(BETWEEN_REPAIRS).await,
                () = self.setup.wake.notified() => {}
                () = sleep(RETRY_EVERY), if needs_watching => {}
                () = self.leases.changed() => {}
                () = self.commands.changed() => {}
                () = self.pppoe.changed() => {}
            }
        }
    }

    async fn look(&mut self) -> State {
        let mut uplinks = Vec::new();
        let repaired = Box::pin(self.repair(&mut uplinks)).await;
        let is_dialling = self.commands.is_up() || self.pppoe.is_dialling();
        let problem = repaired.err().map(|error| match self.commands.failure() {
            Some(failure) => problem(format!("no link: {}: {failure}", self.setup.wan), false),
            None if self.commands.is_running() => {
                problem(format!("{error}, and `up` is still running"), is_dialling)
            }
            None => problem(error, is_dialling),
        });
        State { uplinks, problem }
    }

    /// Brings the WAN's link up, and adds whatever address it lacks. Adds each uplink (a usable
    /// address with its routes) to `uplinks` as soon as it is found, since it may work even if a
    /// later step fails.
    async fn repair(&mut self, uplinks: &mut Vec<Uplink>) -> Result<()> {
        let wan = self.setup.wan.clone();
        if let Some(commands) = &wan.commands {
            self.connect(commands).await?;
        }
        let link = self.network.raise(&wan, self.setup.claim).await?;
        self.setup.link.replace(link.name.clone());
        self.leases.note_carrier(link.carrier);
        ensure!(link.carrier, "no link: {} has no carrier", link.name);
        match &wan.address {
            WanAddress::Pppoe(account) => self.dial(&link, account, uplinks).await,
            WanAddress::Static(network) => {
                if self.serves_as_it_is(&link, network.addr().is_ipv4(), uplinks).await? {
                    return Ok(());
                }
                self.assign(&link, Uplink::new(link.index, *network), uplinks).await
            }
            WanAddress::Dhcp => {
                if self.serves_as_it_is(&link, true, uplinks).await? {
                    return Ok(());
                }
                self.lease(&link, uplinks).await
            }
        }
    }

    /// Finds the uplinks that others have put on `link`. Returns whether vsup need add none.
    async fn serves_as_it_is(
        &self,
        link: &Link,
        ipv4: bool,
        uplinks: &mut Vec<Uplink>,
    ) -> Result<bool> {
        *uplinks = self.found_on(link).await?;
        let fits =
            |uplink: &Uplink| uplink.has_default_route() && uplink.source().is_ipv4() == ipv4;
        let has_begun = self.leases.is_asking() || !self.network.own_addresses(link).is_empty();
        Ok(uplinks.iter().any(fits) && !has_begun && !self.setup.is_doubted.get())
    }

    /// Runs `up`, unless the box has connected the link itself and that is not dead.
    async fn connect(&mut self, commands: &LinkCommands) -> Result<()> {
        let name = self.setup.link.borrow().clone();
        let link = self.network.netlink.link_named(&name).await?.filter(|link| link.carrier);
        let mut is_dead = self.silence.outlasts(self.commands.started());
        if !self.commands.is_up() {
            let found = match (&link, &self.setup.wan.address) {
                (Some(_), WanAddress::Pppoe(_)) => self.sessions_of_box(&name).await?,
                (Some(link), _) => self.found_on(link).await?,
                (None, _) => Vec::new(),
            };
            if !found.is_empty() && !self.silence.shows_dead(&found).await {
                return Ok(());
            }
            is_dead = !found.is_empty() && self.commands.failure().is_none();
        }
        if is_dead {
            tracing::info!("{} stays dead; taking it down and up again", self.setup.wan);
            self.commands.take_down(commands).await;
            self.leases.ask_anew();
        }
        self.commands.keep_up(commands, &name).await;
        Ok(())
    }

    /// Uses the box's PPPoE session while that works, and otherwise vsup's own.
    async fn dial(
        &mut self,
        port: &Link,
        account: &Account,
        uplinks: &mut Vec<Uplink>,
    ) -> Result<()> {
        *uplinks = self.sessions_of_box(&port.name).await?;
        if !self.pppoe.is_running()
            && !uplinks.is_empty()
            && !self.silence.shows_dead(uplinks).await
        {
            self.pppoe.note_session_of_box();
            return Ok(());
        }
        if self.silence.outlasts(self.pppoe.started()) {
            self.pppoe.give_up().await;
        }
        self.pppoe.keep_dialling(port, account).await?;
        let session = self.network.netlink.link_named(&self.pppoe.link()).await?;
        let found = match session.filter(|link| link.up) {
            Some(link) => {
                // The kernel adds a route to the provider's end, whose address may be a LAN host's.
                let _ = self.network.netlink.remove_main_routes(&link).await;
                self.found_on(&link).await?.pop()
            }
            None => None,
        };
        let mut own = found.with_context(|| self.pppoe.problem(port))?;
        own.dns.extend(self.pppoe.connected());
        uplinks.insert(0, own);
        Ok(())
    }

    async fn sessions_of_box(&self, port: &str) -> Result<Vec<Uplink>> {
        let mut uplinks = Vec::new();
        for link in self.pppoe.links_of_box(port).await? {
            uplinks.extend(self.found_on(&link).await?);
        }
        Ok(uplinks)
    }

    async fn lease(&mut self, link: &Link, uplinks: &mut Vec<Uplink>) -> Result<()> {
        if let Some(since) = self.setup.silent_since.get() {
            self.leases.doubt(since).await;
        }
        let asked = self.leases.keep_asking(link).await;
        if let Some(ipv6) = self.leases.ipv6() {
            self.assign(link, ipv6, uplinks).await?;
        }
        asked?;
        let lease = self.leases.ipv4(link);
        let lease =
            lease.with_context(|| format!("no address: {} has no DHCP lease", link.name))?;
        self.assign(link, lease, uplinks).await
    }

    /// Completes `own` from the WAN's settings, gives the box its address, and adds it to `uplinks`.
    async fn assign(&self, link: &Link, mut own: Uplink, uplinks: &mut Vec<Uplink>) -> Result<()> {
        let LinkSetup { wan, claim, .. } = &*self.setup;
        let address = own.source();
        let gateway = wan.gateway.filter(|gateway| gateway.is_ipv4() == address.is_ipv4());
        own.routes.extend(gateway.map(|gateway| (everywhere(address), Some(gateway))));
        if !link.is_ethernet && !own.has_default_route() {
            own.routes.push((everywhere(address), None));
        }
        own.dns.splice(..0, wan.dns.iter().copied());
        let addresses = self.network.netlink.addresses().await?;
        let is_here = |other: &Address| other.link == link.index && other.network.addr() == address;
        // If no snapshot names this WAN and its address lies in another of the box's networks, the
        // address may belong to a LAN host. Assigning it to the box would make that host
        // unreachable, so use it only through a packet socket.
        let overlaps =
            |other: &Address| other.link != link.index && other.network.contains(&address);
        if *claim == Claim::Guessed && addresses.iter().any(overlaps) {
            own.way = Way::Beside;
        } else if !addresses.iter().any(is_here) {
            let is_old = *claim == Claim::Guessed && !own.is_leased;
            ensure!(
                !(is_old && beside::is_taken(link.index, address).await),
                "no address: another host on {} has {address}",
                link.name
            );
            self.network.undo_log.record(Change::Address { link: link.name.clone(), address });
            let netlink = &self.network.netlink;
            let added = if own.is_leased {
                netlink.add_spare_address(link, address).await
            } else {
                netlink.add_host_address(link, address).await
            };
            match added {
                // The box may have turned IPv6 off on this link.
                Err(_) if address.is_ipv6() => own.way = Way::Beside,
                added => added?,
            }
        }
        uplinks.retain(|uplink| {
            let is_same = (uplink.network, &uplink.routes) == (own.network, &own.routes);
            !is_same && (uplink.has_default_route() || uplink.source() != address)
        });
        uplinks.push(own);
        Ok(())
    }

    /// Returns the addresses that other programs have configured on `link`, each as an uplink with
    /// the link's default route.
    async fn found_on(&self, link: &Link) -> Result<Vec<Uplink>> {
        let routes = self.network.netlink.default_routes().await?;
        let uplink = |address: Address| {
            let source: IpAddr = address.network.addr();
            let fitting =
                routes.iter().find(|hop| hop.link == link.index && hop.ipv4 == source.is_ipv4());
            // A link with no MACs, such as PPP or a modem's, has only its far end to send to.
            let gateway = fitting.map(|hop| hop.gateway).or((!link.is_ethernet).then_some(None));
            Uplink {
                routes: Vec::from_iter(gateway.map(|gateway| (everywhere(source), gateway))),
                dns: self.setup.wan.dns.clone(),
                ..Uplink::new(link.index, address.network)
            }
        };
        Ok(self.network.addresses_of_others(link).await?.into_iter().map(uplink).collect())
    }
}

impl Network {
    pub(super) fn own_addresses(&self, link: &Link) -> Vec<IpAddr> {
        let own = self.undo_log.changes().into_iter().filter_map(|change| match change {
            Change::Address { link: name, address } if name == link.name => Some(address),
            _ => None,
        });
        own.collect()
    }

    /// The usable addresses on `link` that vsup has not added.
    pub(super) async fn addresses_of_others(&self, link: &Link) -> Result<Vec<Address>> {
        let own = self.own_addresses(link);
        let mut addresses = self.netlink.addresses().await?;
        addresses.retain(|other| {
            let is_own = own.iter().any(|own| IpNet::from(*own) == other.network);
            other.link == link.index && other.usable && !is_own
        });
        Ok(addresses)
    }
}
