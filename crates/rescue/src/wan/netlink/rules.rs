//! Routing rules.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use ipnet::IpNet;
use rtnetlink::IpVersion;
use rtnetlink::packet_route::IpProtocol;
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};

use super::{Netlink, OWN_TABLES, Table, cause, done, family_of, original_of};

const LOCAL_TABLE: u32 = 255;

/// A destination for TCP connections: one port, at any address in a network.
#[derive(Clone, Copy, Debug)]
pub struct TcpService {
    pub network: IpNet,
    pub port: u16,
}

impl From<SocketAddr> for TcpService {
    fn from(address: SocketAddr) -> Self {
        Self { network: address.ip().into(), port: address.port() }
    }
}

impl Netlink {
    pub async fn add_rule(&self, table: Table, source: IpAddr) -> Result<()> {
        self.add_rule_for(table, source, vec![RuleAttribute::Source(source)]).await
    }

    /// Adds a rule for packets that are sent to `service`, and fit the other selectors.
    pub async fn add_rule_to(
        &self,
        table: Table,
        service: TcpService,
        mut selectors: Vec<RuleAttribute>,
    ) -> Result<()> {
        let TcpService { network, port } = service;
        selectors.extend([
            RuleAttribute::Destination(network.addr()),
            RuleAttribute::IpProtocol(IpProtocol::Tcp),
            RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: port }),
        ]);
        self.add_rule_message(table, rule(network.addr().into(), network, selectors)).await
    }

    /// Adds a routing rule that looks up `table` for the replies from `service`.
    pub async fn add_rule_from(&self, table: Table, service: TcpService) -> Result<()> {
        let TcpService { network, port } = service;
        let selectors = vec![
            RuleAttribute::Source(network.addr()),
            RuleAttribute::IpProtocol(IpProtocol::Tcp),
            RuleAttribute::SourcePortRange(RulePortRange { start: port, end: port }),
        ];
        self.add_rule_message(table, rule(network, network, selectors)).await
    }

    /// Adds a rule for ICMP with this type of service, in the family of `like`.
    pub async fn add_rule_for_icmp(&self, table: Table, like: IpAddr, tos: u8) -> Result<()> {
        let mut rule = rule(like.into(), like.into(), vec![RuleAttribute::IpProtocol(icmp(like))]);
        rule.header.tos = tos;
        self.add_rule_message(table, rule).await
    }

    /// Adds a rule with these selectors, in the family of `like`.
    pub async fn add_rule_for(
        &self,
        table: Table,
        like: IpAddr,
        selectors: Vec<RuleAttribute>,
    ) -> Result<()> {
        self.add_rule_message(table, rule(like.into(), like.into(), selectors)).await
    }

    async fn add_rule_message(&self, table: Table, rule: RuleMessage) -> Result<()> {
        let mut request = self.handle.rule().add();
        *request.message_mut() = rule;
        let request = request.table_id(table.id).priority(table.priority);
        match request.action(RuleAction::ToTable).execute().await.map_err(cause) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            added => added.context("cannot add a routing rule"),
        }
    }

    /// Removes the kernel's built-in rule at priority 0, which looks up the local table, for the
    /// address family of `like`. While that rule exists, no other rule can come before it.
    pub async fn delete_first_rule(&self, like: IpAddr) -> Result<()> {
        let mut rule = RuleMessage::default();
        rule.header.family = family_of(like);
        rule.attributes = vec![RuleAttribute::Priority(0)];
        match self.handle.rule().del(rule).execute().await.map_err(cause) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            deleted => deleted.context("cannot remove a routing rule"),
        }
    }

    /// Removes the tables' routes, and the rules that lead to them.
    pub async fn flush(&self, tables: &[Table]) -> Result<()> {
        let is_flushed = |id: u32| tables.iter().any(|table| table.id == id);
        let leads_there = |attribute: &RuleAttribute| match attribute {
            RuleAttribute::Table(id) => is_flushed(original_of(*id)),
            _ => false,
        };
        for version in [IpVersion::V4, IpVersion::V6] {
            // Ignore a failure to list the rules, because a kernel without IPv6 refuses to list
            // IPv6 rules.
            let rules = self.list(|| self.handle.rule().get(version.clone()).execute()).await;
            for rule in
                rules.into_iter().flatten().filter(|rule| rule.attributes.iter().any(leads_there))
            {
                done(self.handle.rule().del(rule).execute(), "remove a rule").await?;
            }
        }
        self.flush_routes(tables).await
    }

    /// The priority of the first rule that is neither vsup's nor for the box's own addresses, in the
    /// family of `like`.
    pub async fn first_foreign_priority(&self, like: IpAddr) -> Option<u32> {
        let version = if like.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
        let rules = self.list(|| self.handle.rule().get(version.clone()).execute()).await.ok()?;
        let priority = |rule: &RuleMessage| {
            let mut priority = 0;
            for attribute in &rule.attributes {
                match attribute {
                    RuleAttribute::Table(LOCAL_TABLE) => return None,
                    RuleAttribute::Table(id) if OWN_TABLES.contains(&original_of(*id)) => {
                        return None;
                    }
                    RuleAttribute::Priority(own) => priority = *own,
                    _ => {}
                }
            }
            Some(priority)
        };
        rules.iter().filter_map(priority).min()
    }

    /// Adds rules for what a firewall's `reject` sends to `service`, for the connections to it from
    /// `local` and these ports: a TCP reset, or an ICMP "unreachable".
    pub async fn add_rules_for_rejections(
        &self,
        table: Table,
        (local, ports): (IpAddr, RangeInclusive<u16>),
        service: SocketAddr,
    ) -> Result<()> {
        let from = RuleAttribute::Source(local);
        let ports = RulePortRange { start: *ports.start(), end: *ports.end() };
        self.add_rule_to(table, service.into(), vec![from, RuleAttribute::SourcePortRange(ports)])
            .await?;
        // The kernel keeps an ICMP packet's type and code where it keeps a destination port.
        // IPv4's code 4, "fragmentation needed", is no rejection.
        let unreachable: &[_] =
            if local.is_ipv4() { &[(0x300, 0x303), (0x305, 0x3ff)] } else { &[(0x100, 0x1ff)] };
        for &(start, end) in unreachable {
            let selectors = vec![
                RuleAttribute::Destination(service.ip()),
                RuleAttribute::IpProtocol(icmp(local)),
                RuleAttribute::DestinationPortRange(RulePortRange { start, end }),
            ];
            self.add_rule_for(table, local, selectors).await?;
        }
        Ok(())
    }
}

fn icmp(like: IpAddr) -> IpProtocol {
    if like.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::from(libc::IPPROTO_ICMPV6 as u8) }
}

/// Builds a routing rule. A source selector gets the prefix length of `from`, and a destination
/// selector gets the prefix length of `to`.
fn rule(from: IpNet, to: IpNet, selectors: Vec<RuleAttribute>) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = family_of(from.addr());
    for selector in &selectors {
        match selector {
            RuleAttribute::Source(_) => rule.header.src_len = from.prefix_len(),
            RuleAttribute::Destination(_) => rule.header.dst_len = to.prefix_len(),
            _ => {}
        }
    }
    rule.attributes = selectors;
    rule
}
