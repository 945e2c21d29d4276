//! A dead path costs a moment, and the one that won goes first next time.

use std::time::Instant;

use nix::sys::signal::SIGTERM;

use crate::rig::*;

const WAN1: &str = "{interface: wan1, address: 203.0.113.7/24, gateway: 203.0.113.1}";
/// The limit, in seconds, for a raced call. A silent path that is not raced costs 10 s, so this
/// tells the two apart and still allows for a busy machine.
const RACED: f64 = 5.;

#[track_caller]
fn calls_home_at_once(snapshot: &str, sink: &Sink) -> Branch {
    let branch = Branch::with_snapshot(Branch::APP, snapshot);
    let asked = Instant::now();
    branch.vsup("maintenance enter").succeeded();
    assert_within(RACED, asked, sink.got(MAINTENANCE, "raised").at);
    branch
}

fn packets_to(internet: &Internet, counter: &str) -> String {
    internet.router.sh(&format!("nft reset counter ip lab {counter} | grep -o 'packets [0-9]*'"))
}

#[test]
fn a_dead_first_controller_is_overtaken_and_not_tried_first_again() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        internet.router.sh("nft 'add table ip lab; add counter ip lab dead'");
        internet.filter("ip daddr 192.0.2.9 counter name dead drop");
        let dead = "  - {address: 192.0.2.9, id: dead@example.net, subnets: [10.254.0.0/24]}\n";
        let snapshot = snapshot_over(&[STATIC_WAN]).replace("rs:\n", &format!("rs:\n{dead}"));
        let mut branch = calls_home_at_once(&snapshot, &sink);
        assert_eq!(branch.status().tunnel("controller"), "192.0.2.1");
        branch.journal_with("cannot reach 192.0.2.9");
        assert_eq!((responder.leases().len(), pids_of("charon-systemd").len()), (1, 1));
        assert_ne!(packets_to(&internet, "dead"), "packets 0\n");

        branch.leave_maintenance();
        branch.end(SIGTERM);
        branch.start();
        branch.drill();
        assert_eq!(branch.journal_with("drill passed").matches("cannot reach").count(), 1);
    });
}

#[test]
fn a_missing_an_unplugged_and_a_silent_wan_are_all_overtaken() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        internet.filter("iifname port0 drop");
        sh(
            "ip link add unplugged type veth peer loose; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter",
        );
        let before = network_state();
        let wans = ["{interface: unplugged}", "{interface: missing}", STATIC_WAN, WAN1];
        let branch = calls_home_at_once(&snapshot_over(&wans), &sink);
        responder.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(branch.status().tunnel("wan"), "wan1");
        branch.journal_with("unplugged has no carrier");
        branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn with_port_500_blocked_ike_begins_at_4500() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        internet.filter("udp dport 500 drop");
        calls_home_at_once(&snapshot_over(&[STATIC_WAN]), &sink);
    });
}

#[test]
fn where_4500_takes_no_first_message_ike_begins_at_500() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        internet.router.sh("nft 'add table ip lab; add counter ip lab first'");
        // IKE_SA_INIT is exchange 34.
        internet.filter("udp dport 4500 @th,64,32 0 @th,240,8 34 counter name first drop");
        let branch = calls_home_at_once(&snapshot_over(&[STATIC_WAN]), &sink);
        branch.leave_maintenance();
        assert_ne!(packets_to(&internet, "first"), "packets 0\n");
        let before = read("controller-charon.out").len();
        branch.drill();
        let log = read("controller-charon.out").split_off(before);
        assert!(
            log.lines().find(|line| line.contains("received packet")).unwrap().contains("[500]"),
            "{log}"
        );
    });
}

#[test]
fn every_address_of_a_name_is_raced_in_both_families() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        internet.configure_wan0("198.51.100.7");
        sh("ip addr add 2001:db8:a::7/64 dev wan0 nodad; ip route add default via 2001:db8:a::1");
        let records = ["192.0.2.8", "192.0.2.9", "192.0.2.10", "2001:db8:c::1"];
        let _dns = internet.dnsmasq(
            &records.map(|address| format!("--host-record={CONTROLLER_NAME},{address}")).join(" "),
        );
        let snapshot = snapshot_over(&["{interface: wan0, dns: [198.51.100.1]}"]);
        let branch = calls_home_at_once(&snapshot.replace("192.0.2.1", CONTROLLER_NAME), &sink);
        assert_eq!(branch.status().tunnel("address"), "2001:db8:a::7");
    });
}

#[test]
fn a_quick_controller_that_refuses_does_not_shut_out_a_slow_one() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        let _wrong_key =
            Responder::with(&internet.router, &Responder::sample().replace(KEY, "other"));
        // Slow the right controller down: drop the probes, which are short, and two of every three
        // first messages.
        internet.filter("udp dport 4500 @th,64,32 0 @th,240,8 34 meta length < 300 drop");
        internet.filter("udp dport 500 drop");
        internet.filter("udp dport 4500 @th,64,32 0 @th,240,8 34 numgen inc mod 3 < 2 drop");
        let quick =
            "  - {address: 198.51.100.1, id: staging@example.net, subnets: [10.255.0.0/24]}\n";
        let branch = Branch::in_maintenance(&format!("{SNAPSHOT}{quick}wans: [{STATIC_WAN}]"));
        sink.got(MAINTENANCE, "raised");
        branch.journal_with("authentication failed");
    });
}

#[test]
fn the_address_that_gave_a_tunnel_outlasts_a_captive_portals_answer() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let dns = internet.serve("198.51.100.50");
        let snapshot = snapshot_over(&[STATIC_WAN]).replace("192.0.2.1", CONTROLLER_NAME);
        let mut branch = Branch::with_snapshot(Branch::APP, &snapshot);
        branch.drill();
        drop(dns);
        let portal = internet.dnsmasq("--address=/#/198.51.100.1");
        branch.drill();
        assert!(read("branch/state/names.a").contains("198.51.100.1"));
        drop(portal);
        branch.end(SIGTERM);
        branch.start();
        branch.drill();
    });
}
