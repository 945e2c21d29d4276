//! Keeps a WAN's IPv4 and IPv6 leases, and asks anew for one that leads nowhere.

use std::future::pending;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;

use crate::wan::dhcp::{Client, Lease};
use crate::wan::netlink::Link;
use crate::wan::path::NextHop;
use crate::wan::undo_log::Change;
use crate::wan::uplink::Uplink;
use crate::wan::{Network, beside, ipv6};

/// How often a lease is asked for anew while no controller answers: if its gateway is silent too,
/// and if it is not.
const WITH_A_SILENT_GATEWAY: Duration = Duration::from_secs(5);
const WITH_A_GATEWAY: Duration = Duration::from_secs(60);
const RESTART_AFTER: Duration = Duration::from_secs(2);

pub struct Leases {
    network: Rc<Network>,
    client: Option<Client>,
    /// The undo log's entry for the last DHCP client that was started.
    last_client: Option<Change>,
    client_ended: Option<Instant>,
    ipv4: Option<Lease>,
    ipv6: Option<Uplink>,
    next_ipv6: Option<LocalBoxFuture<'static, (Uplink, Duration)>>,
    /// The index of the link that the clients run on.
    link: Option<u32>,
    /// The addresses that the WAN has held, and an earlier vsup's. One is removed from the box once
    /// a lease replaces it.
    held: Vec<IpAddr>,
    /// Whether DHCP has answered this vsup, so that the last IPv4 address in `held` is in doubt no more.
    has_answer: bool,
    asked_at: Instant,
}

impl Leases {
    pub fn new(network: Rc<Network>) -> Self {
        Self {
            network,
            client: None,
            last_client: None,
            client_ended: None,
            ipv4: None,
            ipv6: None,
            next_ipv6: None,
            link: None,
            held: Vec::new(),
            has_answer: false,
            asked_at: Instant::now(),
        }
    }

    pub fn is_asking(&self) -> bool {
        self.link.is_some()
    }

    pub fn ipv4(&self, link: &Link) -> Option<Uplink> {
        let Lease { network, routes, dns, server } = self.ipv4.clone()?;
        let uplink = Uplink::new(link.index, network);
        Some(Uplink { routes, dns, dhcp_server: server, is_leased: true, ..uplink })
    }

    pub fn ipv6(&self) -> Option<Uplink> {
        self.ipv6.clone()
    }

    /// A cable that comes back may lead to another router.
    pub fn note_carrier(&mut self, has_carrier: bool) {
        if !has_carrier {
            self.ask_anew();
        }
    }

    /// Has the clients start from the beginning. The present leases serve until others come.
    pub fn ask_anew(&mut self) {
        self.client.take_if(|client| client.has_been_bound);
        self.next_ipv6 = None;
        self.asked_at = Instant::now();
    }

    /// Asks anew if it is time to, given that no controller has answered `since`.
    pub async fn doubt(&mut self, since: Instant) {
        let waited = self.asked_at.max(since).elapsed();
        let Some(link) = self.link.filter(|_| waited >= WITH_A_SILENT_GATEWAY) else { return };
        let ipv4 = self.ipv4(&Link { index: link, ..Link::default() });
        for uplink in [ipv4, self.ipv6()].into_iter().flatten() {
            let gateway = uplink.gateway().map(|address| NextHop { link, address });
            let is_alive = match gateway {
                Some(gateway) => beside::answers(uplink.source(), gateway).await != Some(false),
                None => false,
            };
            if !is_alive || waited >= WITH_A_GATEWAY {
                return self.ask_anew();
            }
        }
    }

    /// Starts the clients that are not running, and removes the addresses whose lease has ended.
    pub async fn keep_asking(&mut self, link: &Link) -> Result<()> {
        // Compare indexes, not names, since a dataplane may hand the port back to the kernel under
        // a new interface index.
        if self.link.replace(link.index) != Some(link.index) {
            self.client = None;
            self.ipv6 = None;
            self.next_ipv6 = None;
            self.take_over(link).await;
        }
        self.remove_lapsed(link).await;
        if self.next_ipv6.is_none() {
            self.ask_for_ipv6(Duration::ZERO);
        }
        if self.client.is_some() || self.client_ended.is_some_and(|at| at.elapsed() < RESTART_AFTER)
        {
            return Ok(());
        }
        let last = self.last_client.take();
        self.network.undo(|change| Some(change) == last.as_ref()).await;
        let wish = self.held.iter().copied().rfind(IpAddr::is_ipv4);
        let (client, process) =
            Client::spawn(&self.network.reaper, &self.network.programs, link, wish)?;
        let started = Change::DhcpClient { link: link.name.clone(), process };
        self.network.undo_log.record(started.clone());
        self.client = Some(client);
        self.last_client = Some(started);
        Ok(())
    }

    /// Waits until a lease comes or ends, or the DHCP client does. Safe to cancel.
    pub async fn changed(&mut self) {
        let Self { client, next_ipv6, .. } = self;
        let ipv4 = async {
            let Some(client) = client else { return pending().await };
            loop {
                match client.next().await {
                    // Ignore "no lease" from a client that has never had one. Every new client
                    // reports that first, and a tunnel may still run on the previous lease.
                    Ok(None) if !client.has_been_bound => {}
                    report => return report,
                }
            }
        };
        tokio::select! {
            report = ipv4 => self.take_report(report),
            Some((uplink, renewal)) = async { Some(next_ipv6.as_mut()?.await) } => {
                self.ipv6 = Some(uplink);
                self.ask_for_ipv6(renewal);
            }
        }
    }

    fn take_report(&mut self, report: Result<Option<Lease>>) {
        match report {
            Ok(lease) => {
                self.ipv4 = lease;
                self.has_answer = true;
            }
            Err(error) => {
                tracing::warn!("{error:#}");
                // A client that has reported anything can run, and was ended from outside.
                let has_worked = self.client.take().is_some_and(|client| client.has_reported);
                if has_worked || !self.network.programs.fall_back(error) {
                    self.client_ended = Some(Instant::now());
                }
            }
        }
    }

    fn ask_for_ipv6(&mut self, pause: Duration) {
        let link = self.link;
        self.next_ipv6 = Some(
            async move {
                tokio::time::sleep(pause).await;
                match link.and_then(ipv6::Client::open) {
                    Some(client) => client.lease().await,
                    None => pending().await,
                }
            }
            .boxed_local(),
        );
    }

    /// Ends the clients that an earlier vsup left on `link`, and takes their addresses. Another WAN
    /// of this vsup may have a client on the same link, which stays.
    async fn take_over(&mut self, link: &Link) {
        let mut stale = self.network.undo_log.inherited();
        stale.retain(
            |change| matches!(change, Change::DhcpClient { link: name, .. } if *name == link.name),
        );
        if !stale.is_empty() {
            self.held.extend(self.network.own_addresses(link).into_iter().rfind(IpAddr::is_ipv4));
        }
        self.network.undo(|change| stale.contains(change)).await;
    }

    async fn remove_lapsed(&mut self, link: &Link) {
        let ipv4 = self.ipv4.as_ref().map(|lease| lease.network.addr());
        let mut present =
            Vec::from_iter(ipv4.into_iter().chain(self.ipv6().map(|own| own.source())));
        if !self.has_answer {
            present.extend(self.held.iter().copied().rfind(IpAddr::is_ipv4));
        }
        for address in std::mem::replace(&mut self.held, present) {
            if !self.held.contains(&address) {
                let lapsed = Change::Address { link: link.name.clone(), address };
                self.network.undo(|change| *change == lapsed).await;
            }
        }
    }
}
