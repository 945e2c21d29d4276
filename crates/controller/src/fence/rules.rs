//! Builds the `nft` scripts that load and remove the table which filters traffic from branches.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use vsup_model::alarm::INTAKE_PORT;

use crate::config::ControllerConfig;
use crate::config::allowed::{Allowed, Protocol};

pub const TABLE: &str = "vsup-controller";
const TEMPLATE: &str = include_str!("table.nft");

pub fn remove_table() -> String {
    // Add the table first, since deleting a table that does not exist is an error.
    format!("add table inet {TABLE}\ndelete table inet {TABLE}\n")
}

/// Returns an `nft` script that replaces the firewall table with one that filters traffic from the
/// networks in `branches`. Those networks must not overlap.
pub fn replace_table(config: &ControllerConfig, branches: &[IpNet]) -> String {
    let intake = Allowed {
        protocol: Protocol::Tcp,
        address: SocketAddr::new(config.management_address, INTAKE_PORT),
    };
    let mut script = remove_table() + &TEMPLATE.replace("$table", TABLE);
    for network in branches {
        let set = if network.addr().is_ipv4() { "branches4" } else { "branches6" };
        script += &format!("add element inet {TABLE} {set} {{ {network} }}\n");
    }
    for Allowed { protocol, address } in config.allowed.iter().chain([&intake]) {
        let set = match address.ip() {
            IpAddr::V4(_) => "allowed4",
            IpAddr::V6(_) => "allowed6",
        };
        let element = format!("{} . {protocol} . {}", address.ip(), address.port());
        script += &format!("add element inet {TABLE} {set} {{ {element} }}\n");
    }
    // A join tunnel leads to the intake alone. Each rule goes in front of the one before.
    let family = if config.management_address.is_ipv4() { "ip" } else { "ip6" };
    let from_joiner =
        format!("insert rule inet {TABLE} from_branch {family} saddr {}", config.join_pool());
    script += &format!("{from_joiner} counter drop\n");
    script
        + &format!(
            "{from_joiner} {family} daddr {} tcp dport {INTAKE_PORT} accept\n",
            config.management_address
        )
}
