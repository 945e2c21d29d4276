//! The netlink requests with which vsup lists and changes links, addresses, routes and rules.

mod links;
mod rules;

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{TryStream, TryStreamExt};
use ipnet::IpNet;
pub use links::{Address, Link};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, CacheInfo};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteScope, RouteType,
};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, LinkVlan, RouteMessageBuilder};
pub use rules::TcpService;
use tokio::sync::Mutex;

/// The index of the loopback interface, which is the same in every namespace.
pub const LOOPBACK: u32 = 1;
const MAIN_TABLE: u32 = 254;
const OWN_TABLES: std::ops::Range<u32> = 8470..8480;
const COPY_STEP: u32 = 10_000;
const COPIES: u32 = 64;
const BUSY_PAUSE: Duration = Duration::from_millis(10);
const BUSY_RETRIES: usize = 500;

/// The largest size of the packets inside the tunnel. `Small` is for a path that drops large
/// packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PacketSize {
    /// The normal size, which matches the MTU that `swanctl/strongswan.conf.in` sets for charon's
    /// own routes.
    #[default]
    Full,
    Small,
}

impl PacketSize {
    pub const fn mtu(self) -> u32 {
        match self {
            Self::Full => 1150,
            Self::Small => 576,
        }
    }

    fn metrics(self) -> RouteAttribute {
        const IPV6_AND_TCP_HEADERS: u32 = 60;
        let mss = self.mtu() - IPV6_AND_TCP_HEADERS;
        RouteAttribute::Metrics(vec![RouteMetric::Mtu(self.mtu()), RouteMetric::Advmss(mss)])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub id: u32,
    /// The priority of the rules that lead to this table.
    pub priority: u32,
}

impl Table {
    /// Returns the id and priority for copy `number` of this routing table. Each copy has its own
    /// id but the same priority, and copy 0 is the table itself.
    pub fn copy(self, number: usize) -> Self {
        Self { id: self.id + COPY_STEP * (number as u32 % COPIES), ..self }
    }
}

fn original_of(table: u32) -> u32 {
    if table < COPY_STEP * COPIES { table % COPY_STEP } else { table }
}

#[derive(Clone, Copy, Debug)]
pub struct Hop {
    pub link: u32,
    pub ipv4: bool,
    pub gateway: Option<IpAddr>,
}

pub struct Netlink {
    handle: Handle,
    /// Held during a listing, since the kernel refuses a second dump on a socket until the first
    /// has been read.
    listing: Mutex<()>,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection().context("cannot open netlink")?;
        tokio::spawn(connection);
        Ok(Self { handle, listing: Mutex::default() })
    }

    pub async fn links(&self) -> Result<Vec<Link>> {
        let links = || self.handle.link().get().execute().map_ok(|message| Link::from(&message));
        self.list(links).await.context("cannot list links")
    }

    pub async fn loopback(&self) -> Result<Link> {
        self.link_named("lo").await?.context("there is no lo")
    }

    pub async fn link_named(&self, name: &str) -> Result<Option<Link>> {
        Ok(self.links().await?.into_iter().find(|link| link.name == name))
    }

    pub async fn addresses(&self) -> Result<Vec<Address>> {
        let messages = self.address_messages().await?;
        Ok(messages.iter().filter_map(Address::from_message).collect())
    }

    pub async fn default_routes(&self) -> Result<Vec<Hop>> {
        let routes = self.routes(is_default).await?;
        Ok(routes.iter().flat_map(next_hops).collect())
    }

    /// The route that the box's rules choose for `target`.
    pub async fn chosen_route(&self, target: IpAddr) -> Option<Hop> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(target, IpNet::from(target).prefix_len());
        let chosen =
            self.handle.route().get(route.ok()?.build()).execute().try_next().await.ok()??;
        next_hops(&chosen).pop()
    }

    /// The routes to `target` in every table, whatever the rules say, the most specific first.
    pub async fn routes_to(&self, target: IpAddr) -> Result<Vec<Hop>> {
        let covers = |route: &RouteMessage| {
            let network = route.attributes.iter().find_map(|attribute| match attribute {
                RouteAttribute::Destination(network) => ip_of(network),
                _ => None,
            });
            let network =
                IpNet::new(network.unwrap_or(target), route.header.destination_prefix_length);
            route.header.address_family == family_of(target)
                && network.is_ok_and(|network| network.contains(&target))
        };
        let mut routes = self.routes(|route| is_foreign(route) && covers(route)).await?;
        routes.sort_by_key(|route| std::cmp::Reverse(route.header.destination_prefix_length));
        Ok(routes.iter().flat_map(next_hops).collect())
    }

    pub async fn set_up(&self, link: &Link, up: bool) -> Result<()> {
        let message = LinkUnspec::new_with_index(link.index);
        let message = if up { message.up() } else { message.down() };
        done(
            self.handle.link().set(message.build()).execute(),
            format!("set {} {}", link.name, if up { "up" } else { "down" }),
        )
        .await
    }

    pub async fn add_vlan(&self, name: &str, parent: &Link, vlan: u16) -> Result<()> {
        let message = LinkVlan::new(name, parent.index, vlan).up().build();
        done(
            self.handle.link().add(message).execute(),
            format!("add VLAN {vlan} to {}", parent.name),
        )
        .await
    }

    /// Adds a veth pair. Both ends share one MAC and have ARP off, so neither needs a neighbour
    /// lookup.
    pub async fn add_veth(&self, name: &str, peer: &str, peer_namespace: &File) -> Result<()> {
        let mac = vec![0x02, 0x76, 0x73, 0x75, 0x70, 0x00];
        let peer = LinkUnspec::new_with_name(peer).setns_by_fd(peer_namespace.as_raw_fd());
        let peer = InfoData::Veth(InfoVeth::Peer(peer.address(mac.clone()).arp(false).build()));
        let veth = LinkVeth::new(name, "").address(mac).arp(false).set_info_data(peer);
        done(self.handle.link().add(veth.build()).execute(), format!("add the veth {name}")).await
    }

    pub async fn delete_link(&self, link: &Link) -> Result<()> {
        done(self.handle.link().del(link.index).execute(), format!("delete {}", link.name)).await
    }

    /// Adds the address as a /32 or /128. That puts no route in the main table, and leaves a
    /// recovering service free to add the same IPv4 address with its real prefix.
    pub async fn add_host_address(&self, link: &Link, address: IpAddr) -> Result<()> {
        self.add_address_with(link, address, None).await
    }

    /// Like [`Self::add_host_address`], but an IPv6 address is deprecated, so that the box does not
    /// choose it for connections of its own.
    pub async fn add_spare_address(&self, link: &Link, address: IpAddr) -> Result<()> {
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_valid = u32::MAX;
        self.add_address_with(link, address, Some(AddressAttribute::CacheInfo(lifetimes))).await
    }

    async fn add_address_with(
        &self,
        link: &Link,
        address: IpAddr,
        for_ipv6: Option<AddressAttribute>,
    ) -> Result<()> {
        let mut request =
            self.handle.address().add(link.index, address, IpNet::from(address).prefix_len());
        let flags = AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute);
        if address.is_ipv6() {
            request.message_mut().attributes.extend(for_ipv6.into_iter().chain([flags]));
        }
        done(request.execute(), format!("add {address} to {}", link.name)).await
    }

    pub async fn add_network(&self, link: &Link, own: IpNet) -> Result<()> {
        let request = self.handle.address().add(link.index, own.addr(), own.prefix_len());
        done(request.execute(), format!("add {own} to {}", link.name)).await
    }

    pub async fn delete_host_address(&self, link: &Link, address: IpAddr) -> Result<()> {
        for message in self.address_messages().await? {
            let found = Address::from_message(&message);
            if found
                .is_some_and(|own| own.link == link.index && own.network == IpNet::from(address))
            {
                done(
                    self.handle.address().del(message).execute(),
                    format!("remove {address} from {}", link.name),
                )
                .await?;
            }
        }
        Ok(())
    }

    pub async fn add_host_route(
        &self,
        table: Table,
        target: IpAddr,
        link: u32,
        gateway: Option<IpAddr>,
    ) -> Result<()> {
        let route = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(target, IpNet::from(target).prefix_len())?
            .table_id(table.id)
            .output_interface(link);
        let route = match gateway {
            Some(gateway) => route.gateway(gateway)?.onlink(),
            None => route.scope(RouteScope::Link),
        };
        self.add_route(route.build(), format!("add a route to {target}")).await
    }

    /// Adds a route to each of `networks` over `link`, with no gateway, for packets that should
    /// enter the tunnel. Networks of another address family than `source` are skipped.
    pub async fn add_tunnel_routes(
        &self,
        table: Table,
        networks: &[IpNet],
        link: u32,
        source: IpAddr,
        size: PacketSize,
    ) -> Result<()> {
        for network in
            networks.iter().filter(|network| network.addr().is_ipv4() == source.is_ipv4())
        {
            let route = RouteMessageBuilder::<IpAddr>::new()
                .destination_prefix(network.network(), network.prefix_len())?
                .pref_source(source)?;
            let mut route = route.table_id(table.id).output_interface(link).build();
            route.attributes.push(size.metrics());
            self.add_route(route, format!("route {network} into the tunnel")).await?;
        }
        Ok(())
    }

    /// Sets the MTU and MSS on each route in `table` that already has such metrics, whether vsup or
    /// charon added the route.
    pub async fn resize_tunnel_routes(&self, table: Table, size: PacketSize) -> Result<()> {
        let is_size = |attribute: &_| matches!(attribute, RouteAttribute::Metrics(_));
        let is_sized = |route: &RouteMessage| {
            table_of(route) == table.id && route.attributes.iter().any(is_size)
        };
        for mut route in self.routes(is_sized).await? {
            // Clear the route's flags before sending it back. The kernel reports status such as
            // "link down" in them, but refuses a request that has those flags set.
            route.header.flags = Default::default();
            route.attributes.retain(|attribute| !is_size(attribute));
            route.attributes.push(size.metrics());
            self.add_route(route, "change the size of the tunnel's packets").await?;
        }
        Ok(())
    }

    /// Adds an unreachable default route to `table`, for the address family of `like`.
    pub async fn add_unreachable(&self, table: Table, like: IpAddr) -> Result<()> {
        let route = RouteMessageBuilder::<IpAddr>::new().kind(RouteType::Unreachable);
        self.add_default_route(route.table_id(table.id).build(), like).await
    }

    /// Adds a default route to `table` that delivers every packet to local sockets, for the address
    /// family of `like`.
    pub async fn add_catch_all(&self, table: Table, like: IpAddr) -> Result<()> {
        let route =
            RouteMessageBuilder::<IpAddr>::new().kind(RouteType::Local).scope(RouteScope::Host);
        self.add_default_route(route.output_interface(LOOPBACK).table_id(table.id).build(), like)
            .await
    }

    pub async fn is_empty(&self, table: Table) -> Result<bool> {
        Ok(self.routes(|route| table_of(route) == table.id).await?.is_empty())
    }

    pub async fn flush_routes(&self, tables: &[Table]) -> Result<()> {
        self.remove_routes(|route| tables.iter().any(|table| table.id == table_of(route))).await
    }

    pub async fn remove_main_routes(&self, link: &Link) -> Result<()> {
        let is_over_link = |route: &_| next_hops(route).iter().any(|hop| hop.link == link.index);
        self.remove_routes(|route| table_of(route) == MAIN_TABLE && is_over_link(route)).await
    }

    async fn remove_routes(&self, chosen: impl Fn(&RouteMessage) -> bool) -> Result<()> {
        for mut route in self.routes(chosen).await? {
            // Clear the route's flags before sending it back. The kernel reports status such as
            // "link down" in them, but refuses a request that has those flags set.
            route.header.flags = Default::default();
            done(self.handle.route().del(route).execute(), "remove a route").await?;
        }
        Ok(())
    }

    async fn add_default_route(&self, mut route: RouteMessage, like: IpAddr) -> Result<()> {
        route.header.address_family = family_of(like);
        self.add_route(route, "add a route").await
    }

    async fn add_route(&self, route: RouteMessage, what: impl Display) -> Result<()> {
        done(self.handle.route().add(route).replace().execute(), what).await
    }

    async fn address_messages(&self) -> Result<Vec<AddressMessage>> {
        self.list(|| self.handle.address().get().execute()).await.context("cannot list addresses")
    }

    /// Lists the wanted routes. They are filtered while they are read, since a router's tables can
    /// be huge.
    async fn routes(&self, wanted: impl Fn(&RouteMessage) -> bool) -> Result<Vec<RouteMessage>> {
        let all = || self.handle.route().get(RouteMessage::default()).execute();
        let found = || all().try_filter(|route| std::future::ready(wanted(route)));
        self.list(found).await.context("cannot list routes")
    }

    async fn list<Items: TryStream<Error = rtnetlink::Error>>(
        &self,
        request: impl Fn() -> Items,
    ) -> io::Result<Vec<Items::Ok>> {
        let _alone = self.listing.lock().await;
        // Retry while the kernel answers "busy": it may still be sending an earlier listing whose
        // caller was cancelled.
        for _ in 0..BUSY_RETRIES {
            match request().try_collect().await.map_err(cause) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                    tokio::time::sleep(BUSY_PAUSE).await;
                }
                listed => return listed,
            }
        }
        request().try_collect().await.map_err(cause)
    }
}

async fn done(
    request: impl Future<Output = Result<(), rtnetlink::Error>>,
    what: impl Display,
) -> Result<()> {
    request.await.map_err(cause).with_context(|| format!("cannot {what}"))
}

fn cause(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(refusal) => refusal.to_io(),
        other => io::Error::other(other),
    }
}

fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn table_of(route: &RouteMessage) -> u32 {
    let table = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Table(id) => Some(*id),
        _ => None,
    });
    original_of(table.unwrap_or(route.header.table.into()))
}

/// Whether `route` is a unicast default route that is not in one of vsup's own routing tables.
pub fn is_default(route: &RouteMessage) -> bool {
    route.header.destination_prefix_length == 0 && is_foreign(route)
}

fn is_foreign(route: &RouteMessage) -> bool {
    route.header.kind == RouteType::Unicast && !OWN_TABLES.contains(&table_of(route))
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

fn next_hops(route: &RouteMessage) -> Vec<Hop> {
    let ipv4 = route.header.address_family == AddressFamily::Inet;
    let hop = |link: u32, attributes: &[RouteAttribute]| {
        let gateway = attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(address) => ip_of(address),
            _ => None,
        });
        Hop { link, ipv4, gateway }
    };
    let hops = route.attributes.iter().flat_map(|attribute| match attribute {
        RouteAttribute::Oif(link) => vec![hop(*link, &route.attributes)],
        RouteAttribute::MultiPath(paths) => {
            paths.iter().map(|path| hop(path.interface_index, &path.attributes)).collect()
        }
        _ => Vec::new(),
    });
    hops.collect()
}
