//! The rescue namespace, which holds charon and the management IP, and its veth to the box.
//!
//! What arrives for the management IP goes down the veth to the box's own ports, unless a rule
//! keeps it here. The box has the same address on its end, and a rule that leads back.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::rc::Rc;

use anyhow::{Context, Result};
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

/// The namespace's end of the veth.
const TO_BOX: &str = "box";
/// The source ports of connections from the namespace. They are above those that the box picks for
/// its own connections from the same address.
pub const OWN_PORTS: RangeInclusive<u16> = Port::MAX + 1..=65534;
/// The source and destination ports of a drill's SSH probe replies. The box's packets between these
/// ports stay in the rescue namespace, and do not enter the tunnel.
pub const PROBE_PORTS: (u16, u16) = (22, 847);
/// Marks vsup's own pings, since an answer has the type of service of its request. The value is one
/// for local use (RFC 2474).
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
    // The range lies within OWN_PORTS. The kernel logs a complaint if both ends are even.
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
        // Failures are ignored. A kernel without IPv6 lacks some of the settings, and with a
        // read-only /proc/sys the only loss is access to the box's own ports.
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

    /// Leads the tunnel's subnets to the kernel's IPsec policies.
    pub async fn route_into_kernel_esp(&self, address: IpAddr, subnets: &[IpNet]) -> Result<()> {
        // For IPv6, route over the veth. IPv6 does not forward by a route over loopback, so the
        // box's own ports would be unreachable.
        let veth = if address.is_ipv6() { self.veth().await.ok() } else { None };
        let link = veth.map_or(LOOPBACK, |(_, own_end)| own_end.index);
        let size = self.network.packet_size.get();
        let table = self.network.tables.charon;
        self.netlink.add_tunnel_routes(table, subnets, link, address, size).await
    }

    /// Lets nothing that comes from the box reach these services, or the relay's ports here.
    pub async fn keep_box_from(&self, services: &[TcpService]) -> Result<()> {
        let from_box = || Iifname(TO_BOX.into());
        // A socket that is bound to the veth can send to this namespace's loopback.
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

    /// Delivers the replies to vsup's own connections to this port inside the rescue namespace.
    pub async fn keep_answers_from(&self, address: IpAddr, port: u16) -> Result<()> {
        self.netlink.add_rule_for(KEPT, address, tcp(Some(port), OWN_PORTS)).await
    }

    /// Makes the box's own ports answer on `address`. Safe to repeat, and mends what is missing.
    pub async fn connect_box(&self, address: IpAddr, subnets: &[IpNet]) -> Result<()> {
        let Network { netlink, undo_log, tables, packet_size, .. } = &*self.network;
        let (box_end, own_end) = self.veth().await?;
        undo_log.record(Change::ManagementIp(address));
        let present = netlink.addresses().await?;
        if !present.iter().any(|own| own.link == box_end.index && own.network.addr() == address) {
            netlink.add_host_address(&box_end, address).await?;
        }
        // Only what the box itself sends from that address goes into the tunnel.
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
        self.netlink.delete_first_rule(address).await
    }

    /// Returns the two ends of the veth, the box's first. Makes the veth if it is not there.
    pub async fn veth(&self) -> Result<(Link, Link)> {
        let Network { netlink, undo_log, tables, .. } = &*self.network;
        if self.netlink.link_named(TO_BOX).await?.is_none() {
            let veth = Change::Veth { link: tables.veth.into() };
            self.network.undo(|change| *change == veth).await;
            undo_log.record(veth);
            netlink.add_veth(tables.veth, TO_BOX, self.namespace.file()).await?;
            // The box's own setting may be strict, or may turn IPv6 off.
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

    /// Removes the addresses and routes of a tunnel that has ended. Open logins wait for the next.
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
