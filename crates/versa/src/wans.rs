//! Finds the WANs for an imported snapshot: the one that the vpn-profile uses, and any further ones
//! that `--interface` names.

use std::net::IpAddr;

use ipnet::IpNet;
use vsup_model::config::snapshot_rules::check_wan;
use vsup_model::endpoint::Host;
use vsup_model::wan::{Wan, WanAddress};

use super::facts::{Device, Profile, Unit};
use super::findings::{Findings, Setting, some_of};
use super::supplied::{PortName, Supplied};

pub struct Wans<'a> {
    pub device: &'a Device,
    pub profile: &'a Profile,
    pub supplied: &'a Supplied,
    pub controllers: &'a [Host],
}

type Named<'a> = (&'a str, &'a Unit);

fn port_of(unit: &str) -> &str {
    unit.split_once('.').map_or(unit, |(port, _)| port)
}

fn names(name: &str, unit: &str) -> bool {
    name == unit || name == port_of(unit)
}

impl<'a> Wans<'a> {
    /// Returns a WAN for each `--interface` flag, starting with those that the vpn-profile uses.
    pub fn find(&self, findings: &mut Findings) -> Vec<Wan> {
        let flags = &self.supplied.interfaces;
        if self.supplied.host_routes {
            return Vec::new();
        }
        if flags.is_empty() && self.units().next().is_none() {
            findings.warn("the configuration has no WAN; the host's routes are used as they are");
            return Vec::new();
        }
        let own = self.of_profile();
        let is_own = |flag: &&PortName| own.iter().any(|(unit, _)| names(&flag.vendor, unit));
        let (first, further): (Vec<_>, Vec<_>) = flags.iter().partition(is_own);
        if first.is_empty() && (flags.is_empty() || !own.is_empty()) {
            let candidates = if own.is_empty() { self.units().collect() } else { own.clone() };
            let port = candidates.first().map_or("vni-0/0", |(unit, _)| port_of(unit));
            findings.refuse::<()>(format!(
                "the WAN ({}) has no Linux name; give --interface {port}=NAME, or --host-routes",
                some_of(candidates.iter().map(|(unit, _)| unit))
            ));
        }
        first.into_iter().chain(further).filter_map(|flag| self.wan(flag, &own, findings)).collect()
    }

    fn units(&self) -> impl Iterator<Item = Named<'a>> + use<'a> {
        let addressed = self.device.units.iter().filter(|(_, unit)| !unit.addresses.0.is_empty());
        addressed.map(|(name, unit)| (name.as_str(), unit))
    }

    /// The logical interfaces (units) that the vpn-profile uses. They are matched by the profile's
    /// interface name, or failing that by its local address, or failing that by its routing
    /// instance.
    fn of_profile(&self) -> Vec<Named<'a>> {
        let profile = self.profile;
        let by_name = |(name, _): &Named| {
            profile.local_interface.texts().any(|interface| names(interface, name))
        };
        let by_address = |(_, unit): &Named| {
            let mut hosts = unit.addresses.texts().filter_map(|address| address.split('/').next());
            hosts.any(|host| profile.local_address.has(host))
        };
        let by_instance = |(name, _): &Named| {
            let instances = profile.routing_instance.texts();
            instances
                .filter_map(|instance_name| self.device.instances.get(instance_name))
                .any(|instance| instance.interfaces.has(name))
        };
        let clues: [&dyn Fn(&Named) -> bool; 3] = [&by_name, &by_address, &by_instance];
        let mut found = clues.iter().map(|clue| self.units().filter(clue).collect::<Vec<_>>());
        found.find(|units| !units.is_empty()).unwrap_or_default()
    }

    fn wan(&self, flag: &PortName, own: &[Named<'a>], findings: &mut Findings) -> Option<Wan> {
        let is_named = |(unit, _): &Named| names(&flag.vendor, unit);
        let mut units: Vec<Named> = own.iter().copied().filter(is_named).collect();
        let is_own = !units.is_empty();
        if !is_own {
            units.extend(self.units().filter(is_named));
        }
        let (name, unit) = match units.as_slice() {
            [only] => *only,
            [] => {
                let known = some_of(self.units().map(|(name, _)| name));
                let port = &flag.vendor;
                return findings
                    .refuse(format!("--interface {port}: it has no address; these have: {known}"));
            }
            [(first, _), ..] => {
                return findings.refuse(format!(
                    "{} has several units ({}); give one, as in --interface {first}={}",
                    flag.vendor,
                    some_of(units.iter().map(|(name, _)| name)),
                    flag.linux
                ));
            }
        };
        let vlan = if unit.vlan.0.is_empty() {
            Some(0)
        } else {
            findings.one(Setting(&format!("{name} vlan-id"), "--host-routes"), &unit.vlan)
        };
        let address = self.address(name, unit, findings)?;
        let gateway = match address {
            WanAddress::Dhcp | WanAddress::Pppoe(_) => None,
            WanAddress::Static(network) => self.gateway(name, network, is_own, findings),
        };
        let vlan = vlan.filter(|vlan| *vlan != 0);
        let wan = Wan { vlan, address, gateway, ..Wan::dhcp_on(flag.linux.clone()) };
        match check_wan(&wan) {
            Ok(()) => Some(wan),
            Err(mistake) => findings.refuse(format!("{name}: {mistake}")),
        }
    }

    /// Picks the WAN address of a logical interface. If it has several, prefers the one that the
    /// vpn-profile names, and then one of the same IP version as the first controller.
    fn address(&self, name: &str, unit: &Unit, findings: &mut Findings) -> Option<WanAddress> {
        let wants_ipv6 = matches!(self.controllers, [Host::Address(IpAddr::V6(_)), ..]);
        let best = unit.addresses.0.iter().min_by_key(|value| {
            let host = value.text.split('/').next().unwrap_or_default();
            (!self.profile.local_address.has(host), host.contains(':') != wants_ipv6)
        })?;
        findings.parsed(Setting(&format!("{name} address"), "--host-routes"), best)
    }

    fn gateway(
        &self,
        unit: &str,
        network: IpNet,
        is_own: bool,
        findings: &mut Findings,
    ) -> Option<IpAddr> {
        let on_link = |address: &IpAddr| network.contains(address);
        if let Some(given) = self.supplied.gateways.iter().copied().find(on_link) {
            return Some(given);
        }
        let all = &self.device.instances;
        let of_unit = all.iter().filter(|(name, instance)| {
            instance.interfaces.has(unit) || (is_own && self.profile.routing_instance.has(name))
        });
        let mut instances: Vec<_> = of_unit.map(|(_, instance)| instance).collect();
        if instances.is_empty() {
            instances.extend(all.values());
        }
        let hops = instances.iter().flat_map(|instance| instance.gateways.texts());
        let mut gateways: Vec<IpAddr> =
            hops.filter_map(|hop| hop.parse().ok()).filter(on_link).collect();
        gateways.sort();
        gateways.dedup();
        let is_near = |host: &Host| matches!(host, Host::Address(address) if on_link(address));
        let problem = match gateways.as_slice() {
            [only] => return Some(*only),
            [] if self.controllers.iter().all(is_near) => return None,
            [] => format!("no default route within {}", network.trunc()),
            several => format!("several default routes ({})", some_of(several.iter())),
        };
        findings.refuse(format!("{unit} has {problem}; give --gateway"))
    }
}
