//! Brings a WAN's port, bridge, bond and VLAN up.

use anyhow::{Context, Result, anyhow, bail};
use rtnetlink::packet_route::link::InfoKind;
use vsup_model::wan::Wan;

use super::Claim;
use crate::wan::netlink::Link;
use crate::wan::undo_log::Change;
use crate::wan::{Network, udev};

impl Network {
    /// Brings up the WAN's interface and any bridge or bond above it, and creates its VLAN if
    /// needed. Returns the link to which the WAN's address should be assigned.
    pub(super) async fn raise(&self, wan: &Wan, claim: Claim) -> Result<Link> {
        let Network { netlink, undo_log, .. } = self;
        if let Some(port) = netlink.links().await?.iter().find(|link| link.name == *wan.interface) {
            udev::until_named(port).await;
        }
        // Each iteration changes one thing: the port, its bridge, or its VLAN.
        for _ in 0..6 {
            let links = netlink.links().await?;
            let port = links.iter().find(|link| link.name == *wan.interface);
            let port =
                port.with_context(|| format!("no link: there is no interface {}", wan.interface))?;
            let mut stack = vec![port];
            let bridge_or_bond_of = |link: &Link| {
                let master = links.iter().find(|other| Some(other.index) == link.master);
                master
                    .filter(|master| matches!(master.kind, Some(InfoKind::Bridge | InfoKind::Bond)))
            };
            let vlan_on = |link: &Link| {
                links.iter().find(|other| {
                    other.parent == Some(link.index)
                        && other.vlan.is_some()
                        && other.vlan == wan.vlan
                })
            };
            let base = match bridge_or_bond_of(port) {
                Some(master) if vlan_on(port).is_none() => master,
                Some(_) | None => port,
            };
            stack.push(base);
            stack.extend(vlan_on(base));
            stack.extend(vlan_on(base).and_then(bridge_or_bond_of));
            let first_down = stack.iter().find(|link| !link.up);
            let missing_vlan = if vlan_on(base).is_none() { wan.vlan } else { None };
            match (first_down, missing_vlan) {
                (Some(down), _) => {
                    let link = down.name.clone();
                    undo_log.record(match claim {
                        Claim::Named => Change::Raised { link },
                        Claim::Guessed => Change::RaisedOnAGuess { link },
                    });
                    netlink.set_up(down, true).await?;
                }
                (None, Some(vlan)) => {
                    // Avoid the usual VLAN name, such as `eth0.10`, which a service may want for
                    // its own VLAN.
                    let name = format!("vsup{}.{vlan}", base.index % 100_000);
                    undo_log.record(Change::Vlan { link: name.clone() });
                    netlink.add_vlan(&name, base, vlan).await?;
                }
                (None, None) => return stack.pop().cloned().ok_or_else(|| anyhow!("no link")),
            }
        }
        bail!("no link: {wan} does not stay up")
    }
}
