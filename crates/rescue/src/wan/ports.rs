//! Identifies the box's Ethernet ports by MAC and bus address, as well as by name.

use rtnetlink::packet_route::link::InfoKind;
use serde::{Deserialize, Serialize};
use vsup_model::name::InterfaceName;

use super::netlink::{Address, Link};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub name: InterfaceName,
    mac: Option<String>,
    bus_address: Option<String>,
}

impl Port {
    /// Returns the Ethernet port that `link` is. `None` for a link that is stacked on other links,
    /// such as a VLAN or a bridge, or is not Ethernet.
    pub fn of(link: &Link) -> Option<Self> {
        let is_port = match &link.kind {
            // A veth counts as a port, as in a container, unless it is vsup's own veth to a rescue
            // namespace.
            Some(InfoKind::Veth) => !link.name.starts_with("vsup"),
            Some(InfoKind::Dsa) | None => true,
            Some(_) => false,
        };
        (is_port && link.is_ethernet).then_some(Self {
            name: link.name.parse().ok()?,
            mac: link.mac.as_ref().map(hex::encode),
            bus_address: link.bus_address.clone(),
        })
    }

    /// Finds this port among `links`, and returns its current name, or its old name if it is not
    /// found. Matches by MAC and bus address, then by MAC only, then by bus address only, which
    /// finds a replaced card. Several ports may share either value, so only a unique match counts.
    pub fn name_among(&self, links: &[Link]) -> InterfaceName {
        let ports: Vec<Self> = links.iter().filter_map(Self::of).collect();
        let has_mac = |port: &Self| self.mac.is_some() && port.mac == self.mac;
        let has_bus =
            |port: &Self| self.bus_address.is_some() && port.bus_address == self.bus_address;
        let only = |fits: &dyn Fn(&Self) -> bool| {
            let mut found = ports.iter().filter(|port| fits(port));
            let first = found.next()?;
            if found.next().is_some() { None } else { Some(first) }
        };
        let found =
            only(&|port| has_mac(port) && has_bus(port)).or(only(&has_mac)).or(only(&has_bus));
        found.unwrap_or(self).name.clone()
    }
}

/// Returns the Ethernet ports through which `link` sends, looking through bridges, bonds and VLANs.
/// Each port comes with the VLAN id that is used on it, if any.
pub fn beneath(link: &Link, links: &[Link]) -> Vec<(Port, Option<u16>)> {
    if let Some(port) = Port::of(link) {
        return vec![(port, None)];
    }
    let is_below = |other: &&Link| match link.vlan {
        Some(_) => Some(other.index) == link.parent && other.index != link.index,
        None => other.master == Some(link.index) && other.carrier,
    };
    let ports = links.iter().filter(is_below).flat_map(|below| beneath(below, links));
    ports.map(|(port, vlan)| (port, link.vlan.or(vlan))).collect()
}

/// The ports on which vsup can ask for a DHCP lease without disturbing the LAN. A port is left out
/// if bringing it up would join it to a bridge, or reactivate one of the box's addresses.
pub fn free_to_ask(links: &[Link], addresses: &[Address]) -> Vec<InterfaceName> {
    let is_free = |link: &&Link| match links.iter().find(|other| Some(other.index) == link.master) {
        // Use only the first port that is up in a bridge or bond.
        Some(master) if matches!(master.kind, Some(InfoKind::Bridge | InfoKind::Bond)) => {
            let mut members = links.iter().filter(|other| other.master == link.master && other.up);
            let first_port = members.find(|member| Port::of(member).is_some());
            master.up && first_port.is_some_and(|port| port.index == link.index)
        }
        Some(_) => link.up,
        None => link.up || !addresses.iter().any(|own| own.link == link.index && own.usable),
    };
    links.iter().filter(is_free).filter_map(Port::of).map(|port| port.name).collect()
}

#[test]
fn a_port_is_found_by_what_only_it_has() {
    let link = |(name, mac, bus): (&str, u8, &str)| Link {
        name: name.into(),
        is_ethernet: true,
        mac: Some(vec![mac]),
        bus_address: Some(bus.into()),
        ..Link::default()
    };
    let port = Port::of(&link(("eth0", 1, "a"))).unwrap();
    for (links, expected) in [
        ([("eth0", 2, "b"), ("swapped", 1, "a")], "swapped"),
        ([("in-its-slot", 2, "a"), ("moved", 1, "b")], "moved"),
        ([("eth1", 2, "b"), ("new-card", 3, "a")], "new-card"),
        ([("same-mac", 1, "b"), ("both", 1, "a")], "both"),
        ([("twin0", 2, "a"), ("twin1", 3, "a")], "eth0"),
    ] {
        assert_eq!(&*port.name_among(&links.map(link)), expected);
    }
}
