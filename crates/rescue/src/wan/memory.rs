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
use vsup_model::snapshot::{ControllerKey, Snapshot};
use vsup_model::wan::{Proxy, Wan, WanAddress};

use super::netlink::{Address, Link, Netlink};
use super::ports;
use super::ports::Port;
use super::setup::only_session_link;
use super::uplink::Uplink;

const FORMAT: Format = Format { kind: "paths", version: 1 };
const MAX_WANS: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub winner: Option<Winner>,
    /// The address and port at which each controller last accepted a tunnel. Tunnels through a
    /// proxy are not recorded.
    pub controllers: BTreeMap<ControllerKey, Reached>,
    /// The Ethernet ports that snapshots name, with the MAC and bus address that each had when it
    /// was first seen or last used. These identify a port after it is renamed.
    named: Vec<Port>,
    /// The WANs that have carried a tunnel, the latest first.
    wans: Vec<Used>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reached {
    pub address: IpAddr,
    /// The controller's UDP port to which the first IKE packet went. `None` if the tunnel used TLS.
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

/// The files that store the remembered WANs and controller addresses: two copies in `STATE_DIR`,
/// and one beside the config. The last is for a boot that stops early, which leaves the box with
/// neither an IP address nor `/var`.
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

    /// Writes `memory` to all its files. A failure to write the copy beside the config is ignored,
    /// since the config's directory may be read-only.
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

    /// The name that a WAN on this link would have in a snapshot.
    pub fn wan_name(&self, link: &Link) -> String {
        let session = if link.is_ppp { only_session_link() } else { None };
        let link =
            self.links.iter().find(|port| Some(&port.name) == session.as_ref()).unwrap_or(link);
        self.dhcp_wans_of(link).first().map_or(link.name.clone(), Wan::to_string)
    }

    /// The WANs on which the box's own DHCP client holds a lease, which may lead nowhere.
    fn leased_wans(&self) -> Vec<Wan> {
        let is_leased = |link: &&Link| {
            let mut own = self.addresses.iter().filter(|own| own.link == link.index);
            own.any(|own| !own.permanent && own.network.addr().is_ipv4())
        };
        let leased = self.links.iter().filter(is_leased);
        leased.flat_map(|link| self.dhcp_wans_of(link).into_iter().take(1)).take(MAX_WANS).collect()
    }

    fn dhcp_wans_of(&self, link: &Link) -> Vec<Wan> {
        let ports = ports::beneath(link, &self.links).into_iter();
        ports.map(|(port, vlan)| Wan { vlan, ..Wan::dhcp_on(port.name) }).collect()
    }
}

impl Memory {
    /// Records the MAC and bus address of the Ethernet ports with these names, unless already
    /// known, so that the ports can still be found if they are renamed.
    pub fn learn_ports(&mut self, names: &[InterfaceName], now: &Survey) {
        for port in now.links.iter().filter_map(Port::of).filter(|port| names.contains(&port.name))
        {
            if !self.named.iter().any(|known| known.name == port.name) {
                self.named.push(port);
            }
        }
    }

    /// Notes that `uplink` has carried a tunnel. A routine tunnel changes nothing if the WAN is known
    /// as it is.
    pub fn learn_wan(
        &mut self,
        uplink: &Uplink,
        proxy: Option<&HostPort>,
        now: &Survey,
        is_routine: bool,
    ) {
        let Some(link) = now.links.iter().find(|link| link.index == uplink.link) else { return };
        let expires =
            now.addresses.iter().any(|own| own.network == uplink.network && !own.permanent);
        let was_lease =
            self.wans.iter().any(|used| used.is_lease && used.address == uplink.network);
        let is_lease = was_lease || uplink.is_leased || expires;
        for (port, vlan) in ports::beneath(link, &now.links).into_iter().take(MAX_WANS).rev() {
            for known in &mut self.named {
                if known.name == port.name {
                    known.clone_from(&port);
                }
            }
            let address = uplink.network;
            let gateway = uplink.gateway();
            let dns = uplink.dns.clone();
            let used = Used { port, vlan, address, is_lease, gateway, dns, proxy: proxy.cloned() };
            if is_routine && self.wans.contains(&used) {
                continue;
            }
            self.wans.retain(|earlier| {
                earlier.port.name_among(&now.links) != used.port.name || earlier.vlan != vlan
            });
            self.wans.insert(0, used);
        }
        self.wans.truncate(MAX_WANS);
    }

    /// What is remembered, less the parts that change in ordinary use: leases, the host part of
    /// IPv6 addresses, the order of the WANs and the controllers' addresses.
    pub fn lasting_part(&self) -> impl Serialize {
        let wans = self.wans.iter().map(|used| used.wan(used.is_lease, &Survey::default()));
        let mut wans: Vec<_> = wans.collect();
        for wan in &mut wans {
            if let WanAddress::Static(own @ IpNet::V6(_)) = &mut wan.address {
                *own = own.trunc();
            }
        }
        wans.sort_by_key(Wan::to_string);
        (&self.named, wans)
    }

    pub fn ports(&self, now: &Survey) -> Ports {
        let names = self.named.iter().map(|port| (port.name.clone(), port.name_among(&now.links)));
        let leases = self.wans.iter().filter(|used| used.is_lease);
        Ports {
            renamed: names.filter(|(then, now)| then != now).collect(),
            remembered: self.wans.iter().map(|used| used.wan(used.is_lease, now)).collect(),
            leased: now.leased_wans(),
            old_leases: leases.map(|used| used.wan(false, now)).collect(),
            ethernet: ports::free_to_ask(&now.links, &now.addresses),
            winner: self.winner.clone(),
        }
    }

    /// Returns a message for each way in which the snapshot's WANs no longer match the box: a port
    /// was renamed, is gone or has another address, or the last tunnel used a WAN that the snapshot
    /// lacks.
    pub fn misfits(&self, snapshot: &Snapshot, now: &Survey) -> Vec<String> {
        let renamed = self.ports(now).renamed;
        let mut misfits = Vec::new();
        for wan in &snapshot.wans {
            let link = now.links.iter().find(|link| link.name == *wan.interface);
            misfits.extend(match (renamed.get(&wan.interface), link) {
                (Some(name), _) => Some(format!("the port {} is now called {name}", wan.interface)),
                // Its `up` may make the interface.
                (None, None) if wan.commands.is_some() => None,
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
        // Report if the last tunnel used a WAN that the snapshot does not describe. The ports of
        // one bridge are remembered as separate WANs with the same address, and it is enough that
        // the snapshot describes one of them.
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

/// Returns a message if the WAN has a static address, and its port now has addresses but none in
/// that address's network.
fn readdressed(wan: &Wan, link: &Link, now: &Survey) -> Option<String> {
    let (WanAddress::Static(wanted), None) = (&wan.address, wan.vlan) else { return None };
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
        let proxy = self.proxy.clone().map(|address| Proxy { address, account: None });
        let dhcp = Wan { vlan: self.vlan, proxy, ..port };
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
