//! Follows netlink events, and reports when the box gains a link, an address or a route.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use rtnetlink::MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link as Links};
use rtnetlink::packet_core::{NLM_F_REPLACE, NetlinkMessage, NetlinkPayload};
use rtnetlink::packet_route::link::InfoKind;
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use tokio::time::{Instant, sleep_until};

use super::netlink::{Address, Link};
use super::undo_log::Change;
use super::{Network, netlink};

/// How long to wait before reporting a new link, address or route. The three appear in quick
/// succession, and a retry between them would fail.
const GATHER: Duration = Duration::from_millis(200);

pub fn start(network: Rc<Network>, grew: impl Fn() + 'static) -> Result<()> {
    let groups = [Links, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route];
    let (connection, handle, mut messages) =
        rtnetlink::new_multicast_connection(&groups).context("cannot listen to netlink")?;
    tokio::spawn(connection);
    tokio::task::spawn_local(async move {
        let _keeps_the_connection = handle;
        let mut known = Known::read(&network).await;
        let mut report_at = None;
        loop {
            tokio::select! {
                message = messages.next() => {
                    let Some((message, _)) = message else { return };
                    let overrun = matches!(message.payload, NetlinkPayload::Overrun(_));
                    if overrun {
                        known = Known::read(&network).await;
                    }
                    let is_gain = match known.take_in(&network, message) {
                        Some(is_gain) => is_gain,
                        // Netlink events were lost, so assume that one of them announced a new
                        // link, address or route.
                        None if overrun => true,
                        None => continue,
                    };
                    network.changes.send_replace(());
                    if is_gain && report_at.is_none() {
                        report_at = Some(Instant::now() + GATHER);
                    }
                }
                () = sleep_until(report_at.unwrap_or_else(Instant::now)), if report_at.is_some() => {
                    report_at = None;
                    grew();
                }
            }
        }
    });
    Ok(())
}

/// The links and addresses that the box already has. The kernel announces these again when they are
/// renewed, and such an event must not count as something new.
struct Known {
    links: HashMap<u32, Link>,
    addresses: Vec<Address>,
}

impl Known {
    async fn read(network: &Network) -> Self {
        let links = network.netlink.links().await.unwrap_or_default();
        Self {
            links: links.into_iter().map(|link| (link.index, link)).collect(),
            addresses: network.netlink.addresses().await.unwrap_or_default(),
        }
    }

    /// Takes in one event. Returns `None` if nothing of interest changed, and otherwise whether the
    /// network has gained something that vsup did not add itself.
    fn take_in(&mut self, network: &Network, message: NetlinkMessage<Message>) -> Option<bool> {
        let NetlinkPayload::InnerMessage(change) = message.payload else { return None };
        let for_tunnel = |link: &Link| {
            let charons = link.kind == Some(InfoKind::Tun) && link.name.starts_with("ipsec");
            charons
                || link.name == network.tables.veth
                || (link.is_ppp && link.name.starts_with("vsup"))
                || network.undo_log.has_just_raised(&link.name)
        };
        Some(match change {
            Message::NewLink(message)
                if message.header.interface_family != AddressFamily::Bridge =>
            {
                let link = Link::from(&message);
                let before = self.links.insert(link.index, link.clone());
                before.is_none_or(|before| link.carrier && !before.carrier) && !for_tunnel(&link)
            }
            Message::DelLink(message)
                if message.header.interface_family != AddressFamily::Bridge =>
            {
                self.links.remove(&message.header.index);
                self.addresses.retain(|address| address.link != message.header.index);
                false
            }
            Message::NewAddress(message) => {
                let address = Address::from_message(&message)?;
                let is_known = self.addresses.iter().any(|known| {
                    known.usable && known.link == address.link && known.network == address.network
                });
                if !address.usable || is_known {
                    return None;
                }
                self.addresses.push(address);
                let link = self.links.get(&address.link)?;
                let host = address.network.prefix_len() == address.network.max_prefix_len();
                let added =
                    Change::Address { link: link.name.clone(), address: address.network.addr() };
                // Recognise the tunnel's own management IP. vsup puts it on the veth, or, if there
                // is no rescue namespace, charon puts it on the loopback interface.
                let management_ip = ["lo", network.tables.veth].contains(&&*link.name)
                    && network.undo_log.holds(&Change::Tables);
                let automatic = address.network.addr().is_ipv6()
                    || link.kind == Some(InfoKind::Tun)
                    || link.is_ppp;
                let is_added_by_vsup = host && (management_ip || network.undo_log.holds(&added));
                let is_side_effect = automatic && for_tunnel(link);
                !is_added_by_vsup && !is_side_effect
            }
            Message::DelAddress(message) => {
                let gone = Address::from_message(&message)?;
                self.addresses
                    .retain(|known| (known.link, known.network) != (gone.link, gone.network));
                false
            }
            Message::NewRoute(route) if netlink::is_default(&route) => {
                message.header.flags & NLM_F_REPLACE == 0
                    || route.header.address_family == AddressFamily::Inet
            }
            Message::DelRoute(route) if netlink::is_default(&route) => false,
            _ => return None,
        })
    }
}
