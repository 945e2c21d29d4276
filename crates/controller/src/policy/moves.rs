//! Remembers where a branch calls from, and raises `branch-moved` when that is a new network.

use std::collections::VecDeque;
use std::net::IpAddr;

use ipnet::IpNet;
use vsup_model::alarm::Alarm;
use vsup_policy::context::Context;

use super::ledger::Ledger;

const REMEMBERED_ADDRESSES: usize = 8;
const REMEMBERED_NETWORKS: usize = 64;

/// The provider's network, as far as an address alone can tell.
pub fn network_of(address: IpAddr) -> IpNet {
    let prefix = if address.is_ipv4() { 16 } else { 32 };
    IpNet::new(address, prefix).map_or(address.into(), |network| network.trunc())
}

/// Notes that the branch has opened a tunnel from `address`. A branch's WANs take turns, so only an
/// address that is not among its recent ones gets a line in the history.
pub fn saw_address(cx: &mut Context, ledger: &mut Ledger, address: IpAddr, reports_moves: bool) {
    let record = &mut ledger.record;
    let before = record.addresses.front().copied();
    let is_new_address = put_first(&mut record.addresses, address, REMEMBERED_ADDRESSES);
    let is_new_network = put_first(&mut record.networks, network_of(address), REMEMBERED_NETWORKS);
    if is_new_address {
        ledger.note(cx.wall, format!("calls from {address}"));
    }
    if let Some(before) = before.filter(|_| is_new_network && reports_moves) {
        let reason = format!("it calls from {address}, a new network; before, from {before}");
        ledger.raise(cx, Alarm::Moved, reason, false);
    }
}

/// Returns whether `item` is new to the list.
fn put_first<T: PartialEq>(list: &mut VecDeque<T>, item: T, most: usize) -> bool {
    let is_new = !list.contains(&item);
    list.retain(|other| *other != item);
    list.push_front(item);
    list.truncate(most);
    is_new
}
