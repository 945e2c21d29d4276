//! Sets up and inspects the network that carries the tunnel: links, addresses, routes and DNS.

mod beside;
pub mod dhcp;
pub mod dns;
pub mod frames;
pub mod gauge;
pub mod host_routes;
pub mod ipv6;
pub mod memory;
pub mod monitor;
pub mod netlink;
pub mod path;
pub mod ports;
pub mod rescue_namespace;
mod setup;
pub mod tcp;
mod udev;
pub mod udp;
mod undo_log;
mod uplink;

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use ipnet::IpNet;
use memory::Survey;
use netlink::{Netlink, PacketSize, Table, TcpService};
use rtnetlink::packet_route::rule::{RuleAttribute, RuleUidRange};
pub use setup::{Claim, find_pppd};
use setup::{LinkSetup, RunningUp};
use tokio::sync::{Mutex, watch};
use tokio::time::Instant;
use undo_log::{Change, UndoLog};
pub use uplink::Uplink;
use vsup_host::process::{Identity, Reaper};
use vsup_model::route::{Step, StepError, Way};
use vsup_model::wan::Wan;

use crate::kit::Programs;

/// The routing tables of one tunnel. The kernel consults them in the order of these fields, and
/// before the table of any charon that the system itself runs.
#[derive(Clone, Copy)]
pub struct Tables {
    /// The table that routes from a WAN's address to the controller. Each further source address
    /// gets a copy of this table.
    wan: Table,
    pub charon: Table,
    /// The table with an unreachable route, which stops packets from the management IP from leaving
    /// outside the tunnel.
    reject: Table,
    /// The name of the box's end of the veth pair that leads to the rescue namespace.
    veth: &'static str,
}

impl Tables {
    pub const BRANCH: Self = Self::of([(8470, 208), (8471, 209), (8472, 210)], "vsup-rescue");
    pub const HUB: Self = Self::of([(8475, 207), (8474, 212), (8476, 213)], "vsup-upstream");

    const fn of([wan, charon, reject]: [(u32, u32); 3], veth: &'static str) -> Self {
        Self {
            veth,
            wan: Table { id: wan.0, priority: wan.1 },
            charon: Table { id: charon.0, priority: charon.1 },
            reject: Table { id: reject.0, priority: reject.1 },
        }
    }
}

/// The shared handle for reading and changing the box's network: the netlink connection, the log of
/// changes to undo, and the tunnel's routing tables.
pub struct Network {
    netlink: Netlink,
    undo_log: UndoLog,
    reaper: Reaper,
    programs: Rc<Programs>,
    tables: Tables,
    /// Wakes its receivers at each change of a link, an address or a default route.
    changes: watch::Sender<()>,
    /// The packet size on the routes that vsup adds into the tunnel.
    pub packet_size: Cell<PacketSize>,
    /// Whether the tunnel is for a rescue. Only then may vsup disturb a link that the box has dialled.
    pub is_rescue: Cell<bool>,
}

impl Network {
    pub fn open(
        run_dir: &Path,
        reaper: Reaper,
        programs: Rc<Programs>,
        tables: Tables,
    ) -> Result<Rc<Self>> {
        let netlink = Netlink::open()?;
        let undo_log = UndoLog::open(run_dir);
        let changes = watch::channel(()).0;
        let packet_size = Cell::default();
        Ok(Rc::new(Self {
            netlink,
            undo_log,
            reaper,
            programs,
            tables,
            changes,
            packet_size,
            is_rescue: Cell::new(false),
        }))
    }

    /// Sets the packet size (MTU and MSS) on the routes into the tunnel, in the box and in the
    /// `rescue` namespace.
    pub async fn resize_packets(&self, size: PacketSize, rescue: Option<&Netlink>) -> Result<()> {
        self.packet_size.set(size);
        for netlink in rescue.into_iter().chain([&self.netlink]) {
            netlink.resize_tunnel_routes(self.tables.charon, size).await?;
        }
        Ok(())
    }

    /// The tunnel's tables, with priorities that put their rules before any other program's. A rule
    /// that is added with no priority, as by many VPNs, lands before all that are there.
    async fn leading_tables(&self, like: IpAddr) -> Tables {
        let Tables { wan, charon, reject, veth } = self.tables;
        let first = self.netlink.first_foreign_priority(like).await.unwrap_or(u32::MAX);
        let lead = (reject.priority + 1).saturating_sub(first);
        let [wan, charon, reject] = [wan, charon, reject]
            .map(|table| Table { priority: table.priority.saturating_sub(lead), ..table });
        Tables { wan, charon, reject, veth }
    }

    pub async fn addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(self.netlink.addresses().await?.iter().map(|own| own.network.addr()).collect())
    }

    /// The links that a snapshot names, and that were down until vsup brought them up or dialled.
    pub fn raised_links(&self) -> Vec<String> {
        let raised = self.undo_log.changes().into_iter().filter_map(|change| match change {
            Change::Raised { link } | Change::Up(RunningUp { link, .. }) => Some(link),
            Change::Pppd { .. } => Some("a PPPoE session".into()),
            _ => None,
        });
        raised.collect()
    }

    /// Returns [`Self::raised_links`] when vsup next changes the network, and they are not none.
    pub async fn next_raised_links(&self) -> Vec<String> {
        loop {
            self.undo_log.recorded.notified().await;
            let links = self.raised_links();
            if !links.is_empty() {
                return links;
            }
        }
    }

    pub async fn survey(&self) -> Result<Survey> {
        Survey::take(&self.netlink).await
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }
}

/// Makes the network changes that a tunnel needs, such as bringing up WANs and adding routes, and
/// undoes them afterwards.
pub struct Wans {
    network: Rc<Network>,
    setups: RefCell<Vec<Rc<LinkSetup>>>,
    /// The source addresses for which vsup has added routes. An address's position in this list
    /// selects its routing table.
    sources: RefCell<Vec<IpAddr>>,
    on_ready: Rc<dyn Fn()>,
    /// Held while WANs are undone, so that no `down` runs twice.
    undoing: Mutex<()>,
}

impl Wans {
    pub fn new(network: Rc<Network>, on_ready: impl Fn() + 'static) -> Self {
        Self {
            network,
            setups: RefCell::default(),
            sources: RefCell::default(),
            on_ready: Rc::new(on_ready),
            undoing: Mutex::default(),
        }
    }

    /// Starts bringing this WAN up, and keeps it up until [`Wans::release`].
    pub fn keep(&self, wan: &Wan, claim: Claim) {
        if self.setup(wan).is_none() {
            let setup =
                LinkSetup::start(self.network.clone(), wan.clone(), claim, self.on_ready.clone());
            self.setups.borrow_mut().push(setup);
        }
    }

    /// Returns the uplinks (usable addresses with their routes) of a WAN that was passed to `keep`,
    /// the most promising first. Waits briefly for a WAN that is still coming up, but not past
    /// `deadline`.
    pub async fn uplinks(&self, wan: &Wan, deadline: Instant) -> Result<Vec<Uplink>, StepError> {
        let setup =
            self.setup(wan).ok_or_else(|| Step::Wan.failed("the WAN is not being brought up"));
        setup?.uplinks(deadline).await
    }

    /// Returns why a WAN that was passed to `keep` is not fully set up, such as having no carrier
    /// or no DHCP lease.
    pub fn problem(&self, wan: &Wan) -> Option<StepError> {
        self.setup(wan)?.problem()
    }

    /// Returns a future that completes when the WAN's state next changes, or `None` if the WAN was
    /// not passed to `keep`.
    pub fn changed(&self, wan: &Wan) -> Option<impl Future<Output = ()> + use<>> {
        Some(self.setup(wan)?.changed())
    }

    /// Whether a WAN uses this address only through a packet socket, without assigning it to the
    /// box.
    pub fn borrows(&self, address: IpAddr) -> bool {
        self.setups.borrow().iter().any(|setup| setup.borrows(address))
    }

    /// Tells the chosen WANs that no controller has answered. The settings that another program gave the
    /// WAN may be stale, so vsup then applies its own too.
    pub fn report_timeout(&self, chosen: impl Fn(&Wan) -> bool) {
        for setup in self.setups.borrow().iter().filter(|setup| chosen(&setup.wan)) {
            setup.report_timeout();
        }
    }

    /// Tells a WAN that a controller has answered over it.
    pub fn report_answer(&self, wan: &Wan) {
        if let Some(setup) = self.setup(wan) {
            setup.report_answer();
        }
    }

    /// Ends the sessions and commands of the dialled WANs, except for the wanted ones. Not safe to
    /// cancel.
    pub async fn hang_up(&self, is_wanted: impl Fn(&Wan) -> bool) {
        let _alone = self.undoing.lock().await;
        let is_spare = |setup: &mut Rc<LinkSetup>| setup.wan.is_dialled() && !is_wanted(&setup.wan);
        let spare = Vec::from_iter(self.setups.borrow_mut().extract_if(.., is_spare));
        for setup in &spare {
            setup.stop().await;
        }
        self.network.undo(|change| spare.iter().any(|setup| setup.has_dialled(change))).await;
    }

    /// Keeps the box from rejecting what `service` sends to vsup's own TCP. The kernel gets a copy of
    /// each packet, and a firewall's reset or ICMP error would end the connection.
    pub async fn hold_back_rejections(&self, local: IpAddr, service: SocketAddr) -> Result<()> {
        self.claim_tables();
        let netlink = &self.network.netlink;
        let Tables { wan, reject, .. } = self.network.leading_tables(local).await;
        // Come before the rule of `pin`, which would give the rejection a route.
        let table = Table { priority: wan.priority.saturating_sub(1), ..reject };
        netlink.add_unreachable(table, local).await?;
        netlink.add_rules_for_rejections(table, (local, tcp::BESIDE_PORTS), service).await
    }

    /// Routes packets from the uplink's address to `target` through that uplink, whatever the main
    /// table says.
    pub async fn pin(&self, uplink: &Uplink, target: IpAddr) -> Result<()> {
        if uplink.path_to(target).is_none_or(|path| path.first == Way::Beside) {
            return Ok(());
        }
        self.claim_tables();
        let netlink = &self.network.netlink;
        let table = self.table_of(uplink.source());
        // Add a route to the DHCP server as well as to `target`. Without it, reverse path filtering
        // would drop the server's replies when the lease is renewed.
        for remote in uplink.dhcp_server.into_iter().chain([target]) {
            let Some(path) = uplink.path_to(remote) else { continue };
            let gateway = path.next_hop.map(|hop| hop.address).filter(|hop| *hop != path.remote);
            // Reverse path filtering needs a route back to the gateway too, for its ARP requests.
            if let Some(gateway) = gateway.filter(IpAddr::is_ipv4) {
                netlink.add_host_route(table, gateway, uplink.link, None).await?;
            }
            netlink.add_host_route(table, path.remote, uplink.link, gateway).await?;
        }
        netlink.add_rule(table, uplink.source()).await
    }

    /// The routing table for one source address. WANs that are tried at the same time each need
    /// their own route to the same controller.
    fn table_of(&self, source: IpAddr) -> Table {
        let mut sources = self.sources.borrow_mut();
        let number = sources.iter().position(|known| *known == source).unwrap_or_else(|| {
            sources.push(source);
            sources.len() - 1
        });
        self.network.tables.wan.copy(number)
    }

    /// Adds routes to `networks` over the uplink, so that packets for them reach the kernel's IPsec
    /// policies, which only see packets that have a route. Any route would do, except one over the
    /// loopback interface, which is exempt from the policies.
    pub async fn lead_into_tunnel(
        &self,
        uplink: &Uplink,
        networks: &[IpNet],
        management_ip: IpAddr,
    ) -> Result<()> {
        let Network { netlink, tables, packet_size, .. } = &*self.network;
        let size = packet_size.get();
        netlink.add_tunnel_routes(tables.charon, networks, uplink.link, management_ip, size).await
    }

    /// Adds routing rules that make `services` unreachable for every user of the box but root.
    pub async fn refuse_users(&self, services: &[TcpService]) -> Result<()> {
        let users = RuleUidRange { start: 1, end: u32::MAX - 1 };
        self.refuse(services, RuleAttribute::UidRange(users)).await
    }

    /// Makes a connection from the box's management IP to these services fail at once. Without
    /// this, the rescue namespace would silently drop the packets, and the connection would hang.
    pub async fn refuse_from(&self, management_ip: IpAddr, services: &[TcpService]) -> Result<()> {
        self.refuse(services, RuleAttribute::Source(management_ip)).await
    }

    async fn refuse(&self, services: &[TcpService], sender: RuleAttribute) -> Result<()> {
        let netlink = &self.network.netlink;
        for service in services {
            let tables = self.network.leading_tables(service.network.addr()).await;
            let before_tunnel = Table { priority: tables.wan.priority, ..tables.reject };
            netlink.add_unreachable(before_tunnel, service.network.addr()).await?;
            netlink.add_rule_to(before_tunnel, *service, vec![sender.clone()]).await?;
        }
        Ok(())
    }

    pub async fn restore_charons_rule(&self, like: IpAddr) -> Result<()> {
        let table = self.network.leading_tables(like).await.charon;
        self.network.netlink.add_rule_for(table, like, Vec::new()).await
    }

    pub async fn lacks_charons_routes(&self) -> bool {
        self.network.netlink.is_empty(self.network.tables.charon).await.unwrap_or(false)
    }

    /// Records in the undo log that vsup's and charon's routing tables are about to be used, so
    /// that they are flushed when the attempt ends.
    pub fn claim_tables(&self) {
        self.network.undo_log.record(Change::Tables);
    }

    /// Records `process` in the undo log, so that it is killed when the attempt's changes are
    /// undone, even by a later vsup.
    pub fn claim_process(&self, process: Identity) {
        self.network.undo_log.record(Change::Process(process));
    }

    /// Adds a rule that stops packets from the management IP from leaving outside the tunnel. Also
    /// records the address, which charon installed, in the undo log, so that vsup removes it later.
    pub async fn confine(&self, management_ip: IpAddr) -> Result<()> {
        let Network { netlink, undo_log, .. } = &*self.network;
        let tables = self.network.leading_tables(management_ip).await;
        undo_log.record(Change::ManagementIp(management_ip));
        netlink.add_unreachable(tables.reject, management_ip).await?;
        netlink.add_rule(tables.reject, management_ip).await
    }

    /// Removes the management IPs, helper processes and routes that one attempt added. `stale`
    /// lists further management IPs to remove, which the attempt's charon left behind.
    pub async fn unpin(&self, stale: Vec<IpAddr>) {
        self.sources.take();
        for address in stale {
            self.network.undo_log.record(Change::ManagementIp(address));
        }
        self.network
            .undo(|change| matches!(change, Change::ManagementIp(_) | Change::Process(_)))
            .await;
        self.network.undo(|change| *change == Change::Tables).await;
    }

    pub fn has_claimed_tables(&self) -> bool {
        self.network.undo_log.holds(&Change::Tables)
    }

    /// Stops maintaining the WANs, and undoes every recorded network change, including those of an
    /// earlier vsup.
    pub async fn release(&self) {
        let _alone = self.undoing.lock().await;
        for setup in self.setups.take() {
            setup.stop().await;
        }
        self.network.undo(|_| true).await;
    }

    fn setup(&self, wan: &Wan) -> Option<Rc<LinkSetup>> {
        self.setups.borrow().iter().find(|setup| setup.wan == *wan).cloned()
    }
}
