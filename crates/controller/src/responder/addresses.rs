//! Adds and removes the loopback addresses that the controller's host needs to serve tunnels.

use std::net::IpAddr;

use anyhow::Result;
use vsup_model::snapshot::Controller;
use vsup_rescue::ipsec::charon::EspIn;

use super::{Gateway, update_record};

/// Adds the management address to the loopback interface, unless the host already has the address.
pub async fn claim_management_address(gateway: &Gateway) -> Result<()> {
    let address = gateway.config.management_address;
    let mut outdated = None;
    update_record(gateway, |record| {
        outdated = record.added_address.take_if(|added| *added != address)
    });
    remove(gateway, outdated).await?;
    if !gateway.netlink.addresses().await?.iter().any(|present| present.network.addr() == address) {
        update_record(gateway, |record| record.added_address = Some(address));
        gateway.netlink.add_host_address(&gateway.netlink.loopback().await?, address).await?;
    }
    Ok(())
}

/// Returns the controller's settings, with only the subnets that it can serve.
///
/// With userspace ESP, charon refuses the whole tunnel unless its host has an address in each
/// subnet. For a subnet behind a router, the host therefore takes the network address, which
/// belongs to no other host.
pub async fn serve_subnets(gateway: &Gateway, esp: EspIn) -> Result<Controller> {
    let mut own = gateway.config.own.clone();
    let mut added = Vec::new();
    update_record(gateway, |record| added.clone_from(&record.subnet_addresses));
    let present: Vec<_> =
        gateway.netlink.addresses().await?.iter().map(|address| address.network.addr()).collect();
    let mut remote = Vec::new();
    if esp == EspIn::Userspace {
        remote.extend(own.subnets.iter().map(|subnet| subnet.0));
    }
    remote.retain(|subnet| {
        let is_local =
            present.iter().any(|address| subnet.contains(address) && !added.contains(address));
        subnet.prefix_len() > 0 && !is_local
    });
    let (small, large): (Vec<_>, Vec<_>) =
        remote.into_iter().partition(|subnet| subnet.prefix_len() + 2 > subnet.max_prefix_len());

    let wanted: Vec<_> = large.iter().map(|subnet| subnet.network()).collect();
    remove(gateway, added.into_iter().filter(|address| !wanted.contains(address))).await?;
    update_record(gateway, |record| record.subnet_addresses.clone_from(&wanted));
    for address in wanted.into_iter().filter(|address| !present.contains(address)) {
        gateway.netlink.add_host_address(&gateway.netlink.loopback().await?, address).await?;
    }
    own.subnets.retain(|subnet| !small.contains(&subnet.0));
    let warning = |subnet| {
        format!(
            "with userspace ESP no tunnel leads to {subnet}; list a network of 4 addresses or more"
        )
    };
    gateway.warnings.set("subnets", small.first().map(warning));
    Ok(own)
}

pub async fn release(gateway: &Gateway) -> Result<()> {
    let mut added = Vec::new();
    update_record(gateway, |record| {
        added.extend(record.subnet_addresses.drain(..).chain(record.added_address.take()))
    });
    remove(gateway, added).await
}

async fn remove(gateway: &Gateway, addresses: impl IntoIterator<Item = IpAddr>) -> Result<()> {
    for address in addresses {
        gateway.netlink.delete_host_address(&gateway.netlink.loopback().await?, address).await?;
    }
    Ok(())
}
