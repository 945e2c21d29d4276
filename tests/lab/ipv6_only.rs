//! A WAN with no IPv4.

use std::net::{Ipv6Addr, SocketAddrV6};
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};

use crate::rig::*;

/// An appliance forwards packets, so its kernel ignores router advertisements.
const FORWARD: &str = "echo 1 >/proc/sys/net/ipv6/conf/all/forwarding";
const SLAAC: &str = "--dhcp-range=2001:db8:a::,ra-stateless";

#[test]
fn an_ipv4_controller_is_reached_through_the_nat64_that_dns_reveals() {
    lab(|| {
        let internet = Internet::new();
        let _nat64 = internet.start_nat64();
        let _router = internet.dnsmasq(&format!("{SLAAC} {DNS64}"));
        sh(FORWARD);
        let before = network_state();
        let site = RemoteSite::over(&internet, &[DHCP_WAN]);
        site.is_rescued();
        assert!(site.branch.status().tunnel("address").starts_with("2001:db8:a:"));
        assert_eq!(sh("ip -4 addr show wan0; ip -6 route show default"), "");
        site.branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

/// Advertises the router, with a prefix and a NAT64 and no DNS. Debian's daemons lack RFC 8781.
fn advertise_nat64(router: Host) {
    let octets = |address: &str| address.parse::<Ipv6Addr>().unwrap().octets();
    let an_hour = 3600_u32.to_be_bytes();
    let advertisement = [
        &[134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0][..],
        &[3, 4, 64, 0xc0],
        &an_hour,
        &an_hour,
        &[0; 4],
        &octets("2001:db8:a::"),
        &[38, 2, 7, 8],
        &octets(NAT64)[..12],
    ]
    .concat();
    let (socket, port) = router.within(|| {
        let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
        (socket, nix::net::if_::if_nametoindex("port0").unwrap())
    });
    socket.set_multicast_hops_v6(255).unwrap();
    let all_nodes = SocketAddrV6::new("ff02::1".parse().unwrap(), 0, 0, port);
    std::thread::spawn(move || {
        for _ in 0..1000 {
            let _ = socket.send_to(&advertisement, &all_nodes.into());
            std::thread::sleep(Duration::from_millis(200));
        }
    });
}

#[test]
fn the_routers_nat64_serves_a_box_that_has_turned_ipv6_off_and_closed_its_firewall() {
    lab(|| {
        let internet = Internet::new();
        let _nat64 = internet.start_nat64();
        advertise_nat64(internet.router);
        sh("echo 1 >/proc/sys/net/ipv6/conf/wan0/disable_ipv6; nft add table inet box");
        sh(crate::broken_box::DROP_INPUT);
        RemoteSite::over(&internet, &[DHCP_WAN]).is_rescued();
    });
}

#[test]
fn a_snapshot_with_no_wans_finds_the_nat64_on_the_hosts_routes() {
    lab(|| {
        let internet = Internet::new();
        let _nat64 = internet.start_nat64();
        advertise_nat64(internet.router);
        sh("ip link set wan0 up");
        until("the kernel's address", || sh("ip -6 addr show -tentative").contains("2001:db8:a:"));
        RemoteSite::over(&internet, &[]).is_rescued();
    });
}

#[test]
fn dhcpv6_gives_the_address_and_the_dns_server_and_a_missing_nat64_is_named() {
    lab(|| {
        let internet = Internet::new();
        let _router =
            internet.dnsmasq(&format!("{DHCPV6} --host-record={CONTROLLER_NAME},2001:db8:c::1"));
        sh(FORWARD);
        let mut site = RemoteSite::new(&internet, CONTROLLER_NAME, "", &[DHCP_WAN]);
        site.is_rescued();
        assert_eq!(site.branch.status().tunnel("address"), "2001:db8:a::50");
        assert!(read("leases").contains("2001:db8:a::50"));
        let charon = site.branch.charon_pid();
        site.branch.kill_and_start();
        site.has_shell();
        assert_eq!(site.branch.charon_pid(), charon);

        site.branch.leave_maintenance();
        site.branch.import(&site.snapshot.replace(CONTROLLER_NAME, "192.0.2.1"));
        site.branch.vsup("maintenance enter").succeeded();
        site.branch.blocked_by("its IPv6 has no NAT64");
    });
}
