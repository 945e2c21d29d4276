//! Paths that are slow, stale or hostile, but can carry a rescue.

use std::time::{Duration, Instant};

use etherparse::{ArpEthIpv4Packet, ArpOperation, PacketBuilder, VlanId};
use nix::sys::socket::{MsgFlags, sendto};
use socket2::{Domain, Socket, Type};

use crate::broken_box::DROP_INPUT;
use crate::rig::*;

pub const NO_UDP: &str = "meta l4proto udp drop";
/// ESP in UDP starts with its SPI, and IKE with four zeros.
pub const NO_ESP: &str = "udp dport 4500 @th,64,32 != 0 drop";

/// A firewall that ends in `reject`, both ways.
pub fn reject(with: &str) {
    sh(&format!(
        "nft 'add table inet box
            add chain inet box rejected_in {{ type filter hook input priority 0; }}
            add chain inet box rejected_out {{ type filter hook output priority 0; }}
            add rule inet box rejected_in iifname wan0 meta l4proto tcp reject with {with}
            add rule inet box rejected_out oifname wan0 tcp flags & (syn | ack) == syn reject'"
    ));
}

#[test]
fn a_lease_from_a_dead_router_is_asked_for_anew() {
    lab(|| {
        let internet = Internet::new();
        let old_router = internet.dnsmasq("--dhcp-range=198.51.100.50,198.51.100.50,12h");
        internet.filter("drop");
        let site = RemoteSite::over(&internet, &[DHCP_WAN]);
        site.branch.crash("app", 4);
        site.branch.blocked_by("no answer");
        assert_eq!(addresses_in("198.51.100."), ["198.51.100.50"]);

        drop(old_router);
        internet.router.sh("ip addr flush dev port0; ip addr add 198.18.0.1/24 dev port0");
        internet.heal();
        let _new_router = internet.dnsmasq("--dhcp-range=198.18.0.50,198.18.0.50,12h");
        assert_within(20., Instant::now(), site.has_alarm_within(TIMEOUT));
        assert_eq!(addresses_in("198."), ["198.18.0.50"]);
    });
}

#[test]
fn so_is_the_boxs_own_lease_with_no_wan_in_the_snapshot() {
    lab(|| {
        let internet = Internet::new();
        sh("ip link set wan0 up; ip addr add 198.18.0.50/24 dev wan0 valid_lft 43200 preferred_lft 43200
            ip route add default via 198.18.0.1");
        let _new_router = internet.serve("198.51.100.50");
        RemoteSite::over(&internet, &[]).is_rescued();
    });
}

#[test]
fn a_round_trip_of_seconds_gives_a_slow_shell() {
    labs(
        || vec!["3500 tls".into(), "5200 udp".into()],
        |case| {
            let (millis, carrier) = case.split_once(' ').unwrap();
            let internet = Internet::new();
            if carrier == "tls" {
                internet.filter(NO_UDP);
            }
            internet.delay(Duration::from_millis(millis.parse().unwrap()));
            let site = RemoteSite::over(&internet, &[STATIC_WAN]);
            site.branch.crash("app", 4);
            site.has_alarm_within(2 * TIMEOUT);
            let charon = site.branch.charon_pid();
            site.has_shell();
            let status =
                site.branch.until("the acknowledgement", |status| status.undelivered() == 0);
            assert!(status.tunnel("carrier").starts_with(carrier), "{status:?}");
            assert_eq!(site.branch.charon_pid(), charon);
        },
    );
}

#[test]
fn udp_that_passes_ike_but_no_esp_gives_way_to_tls() {
    lab(|| {
        let internet = Internet::new();
        internet.filter(NO_ESP);
        let site = RemoteSite::over(&internet, &[STATIC_WAN]);
        site.branch.crash("app", 4);
        assert_within(15., Instant::now(), site.has_alarm_within(TIMEOUT));
        assert_eq!(site.branch.status().tunnel("carrier"), "tls");
        site.branch.leave_maintenance();
        assert_eq!(site.branch.drill()["login"], "proven");
    });
}

#[test]
fn a_firewall_that_rejects_does_not_end_the_connection_beside_it() {
    for_each_rejection(|address, with| {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        sh("ip addr add 2001:db8:a::7/64 dev wan0 nodad; ip route add default via 2001:db8:a::1");
        internet.router.sh(&format!(
            "nft 'add table inet site; add chain inet site out {{ type filter hook forward priority 0; }}
                  add rule inet site out {NO_UDP}'"
        ));
        reject(with);
        let before = network_state();
        let wans = if address.contains(':') { &[][..] } else { &[STATIC_WAN] };
        let site = RemoteSite::new(&internet, address, "", wans);
        site.is_rescued();
        assert_eq!(site.branch.status().tunnel("carrier"), "tls-beside");
        site.branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

fn for_each_rejection(story: impl FnOnce(&str, &str)) {
    let cases = [
        "192.0.2.1 tcp reset",
        "2001:db8:c::1 tcp reset",
        "192.0.2.1 icmp host-unreachable",
        "2001:db8:c::1 icmpv6 no-route",
    ];
    labs(
        || cases.map(String::from).into(),
        |case| {
            let (address, with) = case.split_once(' ').unwrap();
            story(address, with);
        },
    );
}

#[test]
fn arp_from_another_vlan_does_not_move_the_gateway() {
    lab(|| {
        let internet = Internet::new();
        sh("nft add table inet box");
        sh(DROP_INPUT);
        sh(crate::broken_box::DROP_OUTPUT);
        let site = RemoteSite::over(&internet, &[STATIC_WAN]);
        site.is_rescued();
        let stranger = [2, 0, 0, 0, 0, 9];
        let claim = ArpEthIpv4Packet {
            operation: ArpOperation::REQUEST,
            sender_mac: stranger,
            sender_ipv4: [198, 51, 100, 1],
            target_mac: [0; 6],
            target_ipv4: [198, 51, 100, 7],
        };
        let tagged =
            PacketBuilder::ethernet2(stranger, [0xff; 6]).single_vlan(VlanId::try_new(20).unwrap());
        let mut frame = Vec::new();
        tagged.arp(claim.to_arp_packet()).write(&mut frame).unwrap();
        internet.router.sh(
            "nft 'add table netdev watch; add chain netdev watch in { type filter hook ingress device port0 priority 0; }
                  add rule netdev watch in ether daddr 02:00:00:00:00:09 counter'",
        );
        internet.router.within(|| {
            let socket = Socket::new(Domain::PACKET, Type::RAW, None).unwrap();
            let port = nix::net::if_::if_nametoindex("port0").unwrap();
            let to = vsup_host::sys::fd::link_address(port, 0x8100, [0xff; 6]).unwrap();
            sendto(std::os::fd::AsRawFd::as_raw_fd(&socket), &frame, &to, MsgFlags::empty())
                .unwrap();
        });
        site.has_shell();
        assert!(internet.router.sh("nft list table netdev watch").contains("packets 0 "));
    });
}

#[test]
fn the_boxs_ports_answer_behind_another_vpns_catch_all_rule() {
    lab(|| {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        sh(
            "ip route add default via 198.51.100.9 table 51820; ip rule add priority 100 lookup 51820",
        );
        let before = network_state();
        let site = RemoteSite::over(&internet, &[STATIC_WAN]);
        site.is_rescued();
        let address = site.branch.tunnel_up();
        internet.controller.connect_to_branch(address);

        // With no priority, a rule lands before all others.
        sh("ip rule add lookup 51820");
        internet.controller.connect_to_branch(address);
        sh("ip rule delete lookup 51820; ip rule add priority 0 lookup 51820");
        site.branch
            .until("a warning", |status| status.warns("another routing rule has priority 0"));
        sh("ip rule delete lookup 51820");
        site.branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}
