//! A link and an address, as read from the kernel's messages.

use ipnet::IpNet;
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope,
};
use rtnetlink::packet_route::link::{
    InfoData, InfoKind, InfoVlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub up: bool,
    pub carrier: bool,
    pub kind: Option<InfoKind>,
    /// The bridge or bond that this link is a port of.
    pub master: Option<u32>,
    pub parent: Option<u32>,
    pub vlan: Option<u16>,
    pub is_ethernet: bool,
    pub is_ppp: bool,
    pub received_bytes: u64,
    /// The card's permanent MAC if the kernel knows it, and otherwise the link's current MAC.
    pub mac: Option<Vec<u8>>,
    /// Where the card sits on its bus, such as `0000:01:00.0`.
    pub bus_address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub link: u32,
    pub network: IpNet,
    /// Whether the address has global scope, and has passed duplicate address detection.
    pub usable: bool,
    /// Whether the address never expires, unlike one from DHCP or SLAAC.
    pub permanent: bool,
}

impl From<&LinkMessage> for Link {
    fn from(message: &LinkMessage) -> Self {
        let mut link = Self {
            index: message.header.index,
            up: message.header.flags.contains(LinkFlags::Up),
            carrier: message.header.flags.contains(LinkFlags::LowerUp),
            is_ethernet: message.header.link_layer_type == LinkLayerType::Ether,
            is_ppp: message.header.link_layer_type == LinkLayerType::Ppp,
            ..Self::default()
        };
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name.clone_from(name),
                LinkAttribute::Address(mac) => _ = link.mac.get_or_insert_with(|| mac.clone()),
                LinkAttribute::PermAddress(mac) => link.mac = Some(mac.clone()),
                LinkAttribute::ParentDevName(name) => link.bus_address = Some(name.clone()),
                LinkAttribute::Stats64(counts) => link.received_bytes = counts.rx_bytes,
                LinkAttribute::Controller(master) => link.master = Some(*master),
                LinkAttribute::Link(parent) => link.parent = Some(*parent),
                LinkAttribute::LinkInfo(infos) => {
                    for info in infos {
                        link.take_in(info);
                    }
                }
                _ => {}
            }
        }
        // Discard the parent index if it does not name a parent in this namespace. A veth reports
        // its peer in that field, and any link may report a link in another namespace.
        let is_elsewhere = |attribute: &_| matches!(attribute, LinkAttribute::LinkNetNsId(_));
        if link.kind == Some(InfoKind::Veth) || message.attributes.iter().any(is_elsewhere) {
            link.parent = None;
        }
        link
    }
}

impl Link {
    fn take_in(&mut self, info: &LinkInfo) {
        match info {
            LinkInfo::Kind(kind) => self.kind = Some(kind.clone()),
            LinkInfo::Data(InfoData::Vlan(settings)) => {
                self.vlan = settings.iter().find_map(|setting| match setting {
                    InfoVlan::Id(id) => Some(*id),
                    _ => None,
                });
            }
            _ => {}
        }
    }
}

impl Address {
    /// Whether a program has added the address. The kernel makes IPv6 addresses with a lifetime
    /// unasked, from router advertisements.
    pub fn is_deliberate(&self) -> bool {
        self.permanent || self.network.addr().is_ipv4()
    }

    pub fn from_message(message: &AddressMessage) -> Option<Self> {
        // Prefer the `Local` attribute to `Address`, because on a point-to-point link `Address` is
        // the far end's address.
        let own = message.attributes.iter().filter_map(|attribute| match attribute {
            AddressAttribute::Local(address) => Some((0, *address)),
            AddressAttribute::Address(address) => Some((1, *address)),
            _ => None,
        });
        let header = &message.header;
        Some(Self {
            link: header.index,
            network: IpNet::new(own.min()?.1, header.prefix_len).ok()?,
            permanent: header.flags.contains(AddressHeaderFlags::Permanent),
            usable: header.scope == AddressScope::Universe
                && !header
                    .flags
                    .intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed),
        })
    }
}
