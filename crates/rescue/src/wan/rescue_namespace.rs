//! The rescue namespace: the network namespace that holds charon and the management IP. A veth pair
//! joins it to the box's own namespace.
//!
//! Packets that arrive through the tunnel for the management IP are forwarded over the veth to the
//! box's own TCP and UDP ports, unless a routing rule keeps them in the rescue namespace. The box
//! has the same address on its end of the veth, and a rule that routes its replies back.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use rtnetlink::packet_route::IpProtocol;
use rtnetlink::packet_route::rule::RuleAttribute::{
    self, DestinationPortRange, Iifname, SourcePortRange,
};
use rtnetlink::packet_route::rule::RulePortRange;
use vsup_model::login::Port;

use super::Network;
use super::netlink::{LOOPBACK, Link, Netlink, Table, TcpService};
use super::undo_log::Change;
use crate::net::namespace::Namespace;

/// The name of the rescue namespace's end of the veth pair that leads to the box.
const TO_BOX: &str = "box";
/// The source ports of connections from the rescue namespace. The box uses the same management IP,
/// so these lie above the ports that it picks for its own connections, and replies can be told
/// apart.
pub const OWN_PORTS: RangeInclusive<u16> = Port::MAX + 1..=65534;
/// The source and destination ports of the replies when a drill probes the box's own SSH server.
/// The box's packets with these ports are delivered in the rescue namespace, and do not enter the
/// tunnel.
pub const PROBE_PORTS: (u16, u16) = (22, 847);
/// The type-of-service value of vsup's own pings. A reply has the same value as its request, so a
/// routing rule can keep the replies in the rescue namespace. The value is one that RFC 2474
/// reserves for local use.
pub const OWN_PING_TOS: u8 = 0x0c;

// The namespace's tables, in the order of their rules.
const PROBE: Table = Table { id: 8477, priority: 10 };
const REFUSED: Table = Table { id: 8479, priority: 15 };
const FROM_BOX: Table = Table { priority: 20, ..BOX };
const KEPT: Table = Table { priority: 30, ..LOCAL };
const BOX: Table = Table { id: 8478, priority: 40 };
const LOCAL: Table = Table { id: 255, priority: 100 };

const SETTINGS: [(&str, &str); 12] = [
    ("ipv4/ip_forward", "1"),
    ("ipv6/conf/all/forwarding", "1"),
    // Accept packets from the box, whose source address is also local in this namespace.
    ("ipv4/conf/all/accept_local", "1"),
    // Turn off reverse path filtering, which a new namespace inherits from the box.
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/conf/lo/rp_filter", "0"),
    ("ipv4/conf/all/disable_xfrm", "0"),
    // With kernel ESP, the tunnel runs over loopback, which is usually exempt from IPsec.
    ("ipv4/conf/lo/disable_xfrm", "0"),
    ("ipv4/conf/lo/disable_policy", "0"),
    ("ipv4/conf/all/route_localnet", "1"),
    ("ipv6/conf/all/disable_ipv6", "0"),
    // The range of ephemeral source ports, which lies within `OWN_PORTS`. It starts at an odd
    // number, because the kernel logs a complaint if both ends are even.
    ("ipv4/ip_local_port_range", "61001 65534"),
];

pub struct RescueNamespace {
    pub namespace: Namespace,
    pub netlink: Netlink,
    network: Rc<Network>,
}

impl RescueNamespace {
    pub async fn create(network: Rc<Network>) -> Result<Self> {
        let rescue = Self::adopt(network, Namespace::create()?)?;
        // Apply the sysctl settings, and ignore failures. A kernel without IPv6 lacks some of them,
        // and with a read-only /proc/sys the only loss is that the tunnel cannot reach the box's
        // own ports.
        rescue.namespace.within(|| {
            for (name, value) in SETTINGS {
                let _ = std::fs::write(format!("/proc/sys/net/{name}"), value);
            }
        });
        rescue.netlink.set_up(&rescue.netlink.loopback().await?, true).await?;
        Ok(rescue)
    }

    pub fn adopt(network: Rc<Network>, namespace: Namespace) -> Result<Self> {
        Ok(Self { netlink: namespace.within(Netlink::open)?, namespace, network })
    }

    /// Adds routes to the tunnel's subnets in the rescue namespace, so that packets for them reach
    /// the kernel's IPsec policies and are encrypted.
    pub async fn route_into_kernel_esp(&self, address: IpAddr, subnets: &[IpNet]) -> Result<()> {
        // For IPv6, route over the veth. IPv6 does not forward by a route over loopback, so the
        // box's own ports would be unreachable.
        let veth = if address.is_ipv6() { self.veth().await.ok() } else { None };
        let link = veth.map_or(LOOPBACK, |(_, own_end)| own_end.index);
        let size = self.network.packet_size.get();
        let table = self.network.tables.charon;
        self.netlink.add_tunnel_routes(table, subnets, link, address, size).await
    }

    /// Adds routing rules that stop packets from the box from reaching `services`, or the relay's
    /// ports on this namespace's loopback.
    pub async fn keep_box_from(&self, services: &[TcpService]) -> Result<()> {
        let from_box = || Iifname(TO_BOX.into());
        // Block the relay's loopback address explicitly, because a socket on the box that is bound
        // to the veth can send to this namespace's loopback.
        let relay = IpAddr::from(Ipv4Addr::LOCALHOST);
        let to_relay = vec![from_box(), RuleAttribute::Destination(relay)];
        self.netlink.add_unreachable(REFUSED, relay).await?;
        self.netlink.add_rule_for(REFUSED, relay, to_relay).await?;
        for service in services {
            self.netlink.add_unreachable(REFUSED, service.network.addr()).await?;
            self.netlink.add_rule_to(REFUSED, *service, vec![from_box()]).await?;
            // A routing rule cannot match the port of a fragment, so also keep the service's
            // replies from reaching the box.
            self.netlink.add_rule_from(KEPT, *service).await?;
        }
        Ok(())
    }

    /// Delivers connections to this port inside the rescue namespace, so that they never reach the
    /// box.
    pub async fn keep_port(&self, address: IpAddr, port: u16) -> Result<()> {
        self.netlink.add_rule_for(KEPT, address, tcp(None, port..=port)).await
    }

    /// Delivers the replies from `port` to vsup's own connections inside the rescue namespace,
    /// instead of forwarding them to the box.
    pub async fn keep_answers_from(&self, address: IpAddr, port: u16) -> Result<()> {
        self.netlink.add_rule_for(KEPT, address, tcp(Some(port), OWN_PORTS)).await
    }

    /// Makes the box's own servers reachable through the tunnel at the management IP `address`, by
    /// setting up the veth, the address and the routing rules. Safe to repeat, and restores any
    /// part that is missing.
    pub async fn connect_box(&self, address: IpAddr, subnets: &[IpNet]) -> Result<()> {
        let Network { netlink, undo_log, packet_size, .. } = &*self.network;
        let tables = self.network.leading_tables(address).await;
        let (box_end, own_end) = self.veth().await?;
        undo_log.record(Change::ManagementIp(address));
        let present = netlink.addresses().await?;
        if !present.iter().any(|own| own.link == box_end.index && own.network.addr() == address) {
            netlink.add_host_address(&box_end, address).await?;
        }
        // Route into the tunnel only the packets that the box itself sends from the management IP,
        // not those that it forwards.
        let size = packet_size.get();
        netlink.add_tunnel_routes(tables.charon, subnets, box_end.index, address, size).await?;
        let from_box = vec![Iifname("lo".into()), RuleAttribute::Source(address)];
        netlink.add_rule_for(tables.charon, address, from_box).await?;

        self.netlink.add_host_route(BOX, address, own_end.index, None).await?;
        self.netlink.add_rule_for_icmp(KEPT, address, OWN_PING_TOS).await?;
        self.netlink.add_catch_all(PROBE, address).await?;
        let (from, to) = PROBE_PORTS;
        for (table, selectors) in [
            (PROBE, [tcp(Some(from), to..=to), vec![Iifname(TO_BOX.into())]].concat()),
            // Packets from the box must not reach a port that the rescue namespace serves itself.
            (FROM_BOX, vec![Iifname(TO_BOX.into())]),
            (BOX, Vec::new()),
            (LOCAL, Vec::new()),
        ] {
            self.netlink.add_rule_for(table, address, selectors).await?;
        }
        self.netlink.delete_first_rule(address).await?;
        let is_first = netlink.first_foreign_priority(address).await != Some(0);
        ensure!(is_first, "another routing rule has priority 0, and may take their packets");
        Ok(())
    }

    /// Returns the two ends of the veth, the box's first. Makes the veth if it is not there.
    pub async fn veth(&self) -> Result<(Link, Link)> {
        let Network { netlink, undo_log, tables, .. } = &*self.network;
        if self.netlink.link_named(TO_BOX).await?.is_none() {
            let veth = Change::Veth { link: tables.veth.into() };
            self.network.undo(|change| *change == veth).await;
            undo_log.record(veth);
            netlink.add_veth(tables.veth, TO_BOX, self.namespace.file()).await?;
            // Set loose reverse path filtering and enable IPv6 on the box's end of the veth. The
            // box's defaults may be strict filtering, or IPv6 turned off.
            for (family, name, value) in [("ipv4", "rp_filter", "2"), ("ipv6", "disable_ipv6", "0")]
            {
                let _ = std::fs::write(
                    format!("/proc/sys/net/{family}/conf/{}/{name}", tables.veth),
                    value,
                );
            }
        }
        let raised = async |netlink: &Netlink, name| -> Result<_> {
            let link = netlink.link_named(name).await?.context("the veth is gone")?;
            if !link.up {
                netlink.set_up(&link, true).await?;
            }
            Ok(link)
        };
        Ok((raised(netlink, tables.veth).await?, raised(&self.netlink, TO_BOX).await?))
    }

    /// Removes the addresses and routes of a tunnel that has ended. Open logins are left alone, and
    /// can continue over the next tunnel.
    pub async fn clear(&self) -> Result<()> {
        let loopback = self.netlink.loopback().await?;
        for address in
            self.netlink.addresses().await?.iter().filter(|own| !own.network.addr().is_loopback())
        {
            self.netlink.delete_host_address(&loopback, address.network.addr()).await?;
        }
        self.netlink.flush_routes(&[self.network.tables.charon, BOX]).await
    }
}

fn tcp(from: Option<u16>, to: RangeInclusive<u16>) -> Vec<RuleAttribute> {
    let to = RulePortRange { start: *to.start(), end: *to.end() };
    let from = from.map(|port| SourcePortRange(RulePortRange { start: port, end: port }));
    [RuleAttribute::IpProtocol(IpProtocol::Tcp), DestinationPortRange(to)]
        .into_iter()
        .chain(from)
        .collect()
}
