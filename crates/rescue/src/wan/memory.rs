//! Remembers the WANs and controller addresses that have carried a tunnel, as a fallback for when
//! the snapshot's settings stop working.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vsup_host::store::sealed::{Format, Sealed};
use vsup_model::config::dirs::Dirs;
use vsup_model::endpoint::HostPort;
use vsup_model::name::InterfaceName;
use vsup_model::route::{Ports, Winner};
use vsup_model::snapshot::{ControllerKey, Snapshot, Wan, WanAddress};

use super::netlink::{Address, Link, Netlink};
use super::ports;
use super::ports::Port;
use super::uplink::Uplink;

const FORMAT: Format = Format { kind: "paths", version: 1 };
const MAX_WANS: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub winner: Option<Winner>,
    /// Where each controller last gave a tunnel, if not behind a proxy.
    pub controllers: BTreeMap<ControllerKey, Reached>,
    /// The ports that snapshots name, as they were first seen or last used.
    named: Vec<Port>,
    /// The WANs that have carried a tunnel, the latest first.
    wans: Vec<Used>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reached {
    pub address: IpAddr,
    /// The UDP port at which IKE began.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Used {
    port: Port,
    vlan: Option<u16>,
    address: IpNet,
    is_lease: bool,
    gateway: Option<IpAddr>,
    dns: Vec<IpAddr>,
    proxy: Option<HostPort>,
}

/// The box's links and addresses at one moment.
#[derive(Default)]
pub struct Survey {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
}

/// Where the memory is stored: twice in `STATE_DIR`, and once beside the config, since a boot that
/// stops early has neither an address nor `/var`.
#[derive(Clone)]
pub struct MemoryFile {
    main: Sealed,
    spare: Option<Sealed>,
}

impl MemoryFile {
    pub fn new(state_dir: &Path, config: Option<&Path>) -> Self {
        let spare = config.map(|config| Sealed::single(FORMAT, &Dirs::beside(config, "paths")));
        Self { main: Sealed::durable(FORMAT, &state_dir.join("paths")), spare }
    }

    pub fn read(&self) -> Memory {
        let read =
            |file: &Sealed| file.read().inspect_err(|error| tracing::warn!("{error:#}")).ok()?;
        [&self.main].into_iter().chain(&self.spare).find_map(read).unwrap_or_default()
    }

    /// A failure to write the spare is ignored, since the config's directory may be read-only.
    pub fn write(&self, memory: &Memory) -> Result<()> {
        if let Some(spare) = &self.spare {
            let _ = spare.write(memory);
        }
        self.main.write(memory)
    }
}

impl Survey {
    pub async fn take(netlink: &Netlink) -> Result<Self> {
        Ok(Self { links: netlink.links().await?, addresses: netlink.addresses().await? })
    }
}

impl Memory {
    /// Notes which ports have these names, before anything renames them.
    pub fn learn_ports(&mut self, names: &[InterfaceName], now: &Survey) {
        for port in now.links.iter().filter_map(Port::of).filter(|port| names.contains(&port.name))
        {
            if !self.named.iter().any(|known| known.name == port.name) {
                self.named.push(port);
            }
        }
    }

    /// Notes that `uplink` has carried a tunnel.
    pub fn learn_wan(&mut self, uplink: &Uplink, proxy: Option<&HostPort>, now: &Survey) {
        let Some(link) = now.links.iter().find(|link| link.index == uplink.link) else { return };
        let expires =
            now.addresses.iter().any(|own| own.network == uplink.network && !own.permanent);
        let was_lease =
            self.wans.iter().any(|used| used.is_lease && used.address == uplink.network);
        let is_lease =
            was_lease || uplink.dhcp_server.is_some() || (expires && uplink.source().is_ipv4());
        for (port, vlan) in ports::beneath(link, &now.links).into_iter().take(MAX_WANS).rev() {
            for known in &mut self.named {
                if known.name == port.name {
                    known.clone_from(&port);
                }
            }
            self.wans.retain(|earlier| {
                earlier.port.name_among(&now.links) != port.name || earlier.vlan != vlan
            });
            let address = uplink.network;
            let gateway = uplink.gateway();
            let dns = uplink.dns.clone();
            let used = Used { port, vlan, address, is_lease, gateway, dns, proxy: proxy.cloned() };
            self.wans.insert(0, used);
        }
        self.wans.truncate(MAX_WANS);
    }

    pub fn ports(&self, now: &Survey) -> Ports {
        let names = self.named.iter().map(|port| (port.name.clone(), port.name_among(&now.links)));
        let leases = self.wans.iter().filter(|used| used.is_lease);
        Ports {
            renamed: names.filter(|(then, now)| then != now).collect(),
            remembered: self.wans.iter().map(|used| used.wan(used.is_lease, now)).collect(),
            old_leases: leases.map(|used| used.wan(false, now)).collect(),
            ethernet: ports::free_to_ask(&now.links, &now.addresses),
            winner: self.winner.clone(),
        }
    }

    /// Where the snapshot's WANs no longer fit the box.
    pub fn misfits(&self, snapshot: &Snapshot, now: &Survey) -> Vec<String> {
        let renamed = self.ports(now).renamed;
        let mut misfits = Vec::new();
        for wan in &snapshot.wans {
            let link = now.links.iter().find(|link| link.name == *wan.interface);
            misfits.extend(match (renamed.get(&wan.interface), link) {
                (Some(name), _) => Some(format!("the port {} is now called {name}", wan.interface)),
                (None, None) => Some(format!("there is no interface {} now", wan.interface)),
                (None, Some(link)) => readdressed(wan, link, now),
            });
        }
        let describes = |used: &Used, wan: &Wan| {
            let name = renamed.get(&wan.interface).unwrap_or(&wan.interface);
            let is_named = *name == used.port.name_among(&now.links) && wan.vlan == used.vlan;
            is_named && (wan.address == WanAddress::Dhcp || wan.gateway == used.gateway)
        };
        let is_described = |used: &Used| snapshot.wans.iter().any(|wan| describes(used, wan));
        // The ports of one bridge share an address, and any of them will do.
        if !snapshot.wans.is_empty()
            && let Some(last) = self.wans.first()
            && !self.wans.iter().any(|used| used.address == last.address && is_described(used))
        {
            let wan = last.wan(last.is_lease, now);
            misfits.push(format!(
                "the last tunnel went over {wan} ({}), which none of its WANs describes",
                wan.address
            ));
        }
        misfits
    }
}

/// Describes the misfit if the port has addresses, but none in the WAN's network.
fn readdressed(wan: &Wan, link: &Link, now: &Survey) -> Option<String> {
    let (WanAddress::Static(wanted), None) = (wan.address, wan.vlan) else { return None };
    let present = now.addresses.iter().filter(|own| own.link == link.index && own.usable);
    let mut present = present.filter(|own| own.network.addr().is_ipv4() == wanted.addr().is_ipv4());
    let first = present.clone().next()?.network;
    if present.any(|own| wanted.contains(&own.network.addr())) {
        return None;
    }
    Some(format!("it gives {wan} the address {wanted}, but that port has {first}"))
}

impl Used {
    fn wan(&self, by_dhcp: bool, now: &Survey) -> Wan {
        let port = Wan::dhcp_on(self.port.name_among(&now.links));
        let dhcp = Wan { vlan: self.vlan, proxy: self.proxy.clone(), ..port };
        let address = WanAddress::Static(self.address);
        if by_dhcp {
            dhcp
        } else {
            Wan { address, gateway: self.gateway, dns: self.dns.clone(), ..dhcp }
        }
    }
}

#[test]
fn samples_open_whole() {
    vsup_testing::assert_samples_open_whole!(FORMAT, Memory);
}
