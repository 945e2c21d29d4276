//! A WAN of a snapshot: a network port, and how vsup gets from it to a controller.

mod account;
mod budget;

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

pub use account::{Account, Proxy};
pub use budget::{Budget, usage};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::config::command::Command;
use crate::name::InterfaceName;
use crate::text::{MASK, Secret, serde_as_text};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "WanFields", into = "WanFields")]
pub struct Wan {
    pub interface: InterfaceName,
    pub vlan: Option<u16>,
    pub address: WanAddress,
    pub gateway: Option<IpAddr>,
    pub dns: Vec<IpAddr>,
    /// The HTTP proxy to go through when the tunnel's packets are carried over TLS on this WAN.
    pub proxy: Option<Proxy>,
    pub metered: Option<Budget>,
    pub commands: Option<LinkCommands>,
}

/// Where a WAN's address comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum WanAddress {
    /// DHCP, and for IPv6, router advertisements and DHCPv6.
    #[default]
    Dhcp,
    Static(IpNet),
    Pppoe(Account),
}

/// The commands that connect and disconnect a link such as a modem. They run as root, so they come
/// only from an import on the box.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkCommands {
    pub up: Command,
    pub down: Option<Command>,
}

/// A WAN as it is written in a file or sent.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WanFields {
    interface: InterfaceName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "crate::text::unquoted")]
    vlan: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<WanAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dns: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy: Option<Proxy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pppoe: Option<Account>,
    #[serde(skip_serializing_if = "Option::is_none")]
    metered: Option<Budget>,
    #[serde(skip_serializing_if = "Option::is_none")]
    up: Option<Command>,
    #[serde(skip_serializing_if = "Option::is_none")]
    down: Option<Command>,
}

impl Wan {
    pub fn dhcp_on(interface: InterfaceName) -> Self {
        Self {
            interface,
            vlan: None,
            address: WanAddress::Dhcp,
            gateway: None,
            dns: Vec::new(),
            proxy: None,
            metered: None,
            commands: None,
        }
    }

    pub fn is_on_port_of(&self, other: &Self) -> bool {
        (&self.interface, self.vlan) == (&other.interface, other.vlan)
    }

    /// Whether the two WANs need the same interface, VLAN, address and (if static) gateway.
    pub fn is_set_up_like(&self, other: &Self) -> bool {
        self.is_on_port_of(other)
            && match (&self.address, &other.address) {
                (WanAddress::Dhcp, WanAddress::Dhcp) => true,
                (WanAddress::Pppoe(own), WanAddress::Pppoe(other)) => own.user == other.user,
                (own, address) => own == address && self.gateway == other.gateway,
            }
    }

    /// Whether bringing this WAN up takes a PPPoE session or a command.
    pub fn is_dialled(&self) -> bool {
        self.commands.is_some() || matches!(self.address, WanAddress::Pppoe(_))
    }

    pub fn accounts(&self) -> impl Iterator<Item = &Account> {
        let pppoe = match &self.address {
            WanAddress::Pppoe(account) => Some(account),
            WanAddress::Dhcp | WanAddress::Static(_) => None,
        };
        pppoe.into_iter().chain(self.proxy.iter().flat_map(|proxy| &proxy.account))
    }

    /// This WAN with asterisks for its passwords.
    pub fn masked(&self) -> Self {
        self.with_passwords(|_| MASK.into())
    }

    pub(crate) fn with_passwords(&self, replacement: impl Fn(&Secret) -> String) -> Self {
        let mut wan = self.clone();
        let pppoe = match &mut wan.address {
            WanAddress::Pppoe(account) => Some(account),
            WanAddress::Dhcp | WanAddress::Static(_) => None,
        };
        let proxy = wan.proxy.as_mut().and_then(|proxy| proxy.account.as_mut());
        for account in pppoe.into_iter().chain(proxy) {
            account.password = Secret::new(replacement(&account.password));
        }
        wan
    }
}

/// The WAN's name, such as `wan0` or, with a VLAN, `wan0.7`.
impl fmt::Display for Wan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.vlan {
            Some(vlan) => write!(out, "{}.{vlan}", self.interface),
            None => self.interface.fmt(out),
        }
    }
}

impl TryFrom<WanFields> for Wan {
    type Error = &'static str;
    fn try_from(fields: WanFields) -> Result<Self, Self::Error> {
        let WanFields { interface, vlan, gateway, dns, proxy, metered, .. } = fields;
        let address = WanAddress::either(fields.address, fields.pppoe)?;
        let commands = match (fields.up, fields.down) {
            (Some(up), down) => Some(LinkCommands { up, down }),
            (None, Some(_)) => return Err("`down` needs an `up`; add it"),
            (None, None) => None,
        };
        Ok(Self { interface, vlan, address, gateway, dns, proxy, metered, commands })
    }
}

impl From<Wan> for WanFields {
    fn from(wan: Wan) -> Self {
        let Wan { interface, vlan, gateway, dns, proxy, metered, .. } = wan;
        let (address, pppoe) = match wan.address {
            WanAddress::Pppoe(account) => (None, Some(account)),
            address => (Some(address), None),
        };
        let (up, down) = wan.commands.map_or((None, None), |both| (Some(both.up), both.down));
        Self { interface, vlan, address, gateway, dns, proxy, pppoe, metered, up, down }
    }
}

impl WanAddress {
    /// Combines a WAN's settings `address` and `pppoe`, of which it may have one.
    pub fn either(address: Option<Self>, pppoe: Option<Account>) -> Result<Self, &'static str> {
        match (address, pppoe) {
            (Some(_), Some(_)) => Err("with PPPoE the provider gives the address; leave it out"),
            (None, Some(account)) => Ok(Self::Pppoe(account)),
            (address, None) => Ok(address.unwrap_or_default()),
        }
    }
}

impl FromStr for WanAddress {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("dhcp") {
            return Ok(Self::Dhcp);
        }
        if text.eq_ignore_ascii_case("pppoe") {
            return Err("for PPPoE, give its user and password in place of an address".into());
        }
        text.parse().map(Self::Static).map_err(|_| {
            format!("`{text}` is not a WAN address; write dhcp, or one like 198.51.100.7/24")
        })
    }
}

impl fmt::Display for WanAddress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Dhcp => out.write_str("dhcp"),
            Self::Static(address) => address.fmt(out),
            Self::Pppoe(account) => write!(out, "PPPoE as {}", account.user),
        }
    }
}

serde_as_text!(WanAddress);

/// How one of a snapshot's WANs is doing, in `vsup status` and in a check-in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WanReport {
    pub wan: String,
    /// How long ago a drill or a check-in over this WAN gave a shell.
    pub shell_seconds_ago: Option<u64>,
    /// Why the WAN's last turn failed, while another WAN reached the controller.
    pub problem: Option<String>,
    /// For a metered WAN, its monthly budget, and what vsup has sent and received on it in this
    /// calendar month.
    pub budget_bytes: Option<u64>,
    pub month_bytes: Option<u64>,
}
