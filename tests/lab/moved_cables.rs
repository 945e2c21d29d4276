//! The box is no longer as its snapshot describes it.

use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use nix::sys::signal::SIGTERM;

use crate::rig::*;

fn any_port() -> String {
    format!("tunnel: {{any_port: true}}\n{}", Branch::APP)
}

/// Restarts vsup with `wan0` down and bare, as a boot leaves a box whose network service does not
/// start. The script `meanwhile` runs while vsup is stopped.
fn reboot_with_no_address(branch: &mut Branch, meanwhile: &str) {
    assert!(branch.end(SIGTERM).success());
    sh(&format!(
        "ip addr flush dev wan0; ip link set wan0 down; rm -r {DIR}/branch/run\n{meanwhile}"
    ));
    branch.start();
}

#[test]
fn with_no_wan_in_the_snapshot_one_drill_is_enough_for_a_boot_with_no_address() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let dns = internet.serve("198.51.100.50");
        internet.configure_wan0("198.51.100.7");
        write("resolv.conf", "nameserver 198.51.100.1\n");
        let mut branch =
            Branch::with_snapshot(Branch::APP, &SNAPSHOT.replace("192.0.2.1", CONTROLLER_NAME));
        let written =
            || path("branch/state/paths.b").metadata().map(|metadata| metadata.ino()).ok();
        branch.drill();
        until("the path to be stored", || written().is_some());
        let first = written();
        let stored = read("branch/state/paths.a");
        assert!(stored.contains(r#""gateway":"198.51.100.1","dns":["198.51.100.1"]"#), "{stored}");
        branch.drill();
        drop(dns);
        reboot_with_no_address(&mut branch, "");
        assert_eq!(written(), first);
        reboot_with_no_address(&mut branch, "rm -r /run/lab/branch/state");

        let before = network_state();
        branch.crash("app", 4);
        responder.host.connect_to_branch(sink.got(MAINTENANCE, "raised").from);
        assert_eq!(branch.status().tunnel("wan"), "wan0");
        branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_remembered_lease_is_asked_for_anew_and_reused_only_if_nobody_answers() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let dhcp = internet.serve("198.51.100.50");
        internet.configure_wan0("198.51.100.7");
        sh("ip addr change 198.51.100.7/24 dev wan0 valid_lft 3600 preferred_lft 3600");
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.drill();
        reboot_with_no_address(&mut branch, "");
        branch.vsup("maintenance enter").succeeded();
        branch.tunnel_up();
        assert_eq!(addresses_in("198.51.100."), ["198.51.100.50"]);

        branch.leave_maintenance();
        drop(dhcp);
        branch.vsup("maintenance enter").succeeded();
        branch.until("the old lease", |status| status.tunnel("address") == "198.51.100.50");
    });
}

#[test]
fn a_remembered_address_is_not_taken_from_the_host_that_has_it_now() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        internet.configure_wan0("198.51.100.7");
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.drill();
        reboot_with_no_address(&mut branch, "");
        internet.router.sh("ip addr add 198.51.100.7/24 dev port0");
        branch.vsup("maintenance enter").succeeded();
        branch.blocked_by("another host on wan0 has 198.51.100.7");
        assert_eq!(addresses_in("198.51.100."), [""; 0]);

        internet.router.sh("ip addr del 198.51.100.7/24 dev port0");
        branch.tunnel_up();
    });
}

#[test]
fn a_stale_snapshot_is_warned_of_and_what_worked_stands_in_for_it() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        internet.configure_wan0("198.51.100.7");
        let stale = snapshot_over(&["{interface: wan0, address: 10.9.9.2/24, gateway: 10.9.9.1}"]);
        let mut branch = Branch::with_snapshot(Branch::APP, &stale);
        assert!(branch.vsup("check").err.contains("but that port has 198.51.100.7/24"));
        branch.drill();
        reboot_with_no_address(&mut branch, "");
        assert!(branch.vsup("check").err.contains("went over wan0 (198.51.100.7/24), which none"));
        branch.crash("app", 4);
        sink.got(MAINTENANCE, "raised");

        branch.import(&snapshot_over(&[STATIC_WAN]));
        assert!(!branch.vsup("check").err.contains("wan0"));
    });
}

#[test]
fn a_port_that_is_renamed_or_swaps_names_is_still_used() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        internet.filter("iifname port1 drop");
        let mut branch = Branch::with_snapshot(Branch::APP, &snapshot_over(&[STATIC_WAN]));
        // No tunnel has come up yet.
        until("the port to be noted", || read("branch/state/paths.b").contains("wan0"));
        reboot_with_no_address(&mut branch, "ip link set wan0 name enp1s0");
        assert!(branch.vsup("check").err.contains("the port wan0 is now called enp1s0"));
        assert_eq!(branch.drill()["route"], "192.0.2.1 over enp1s0");

        sh("ip link set wan1 name wan0; ip link set enp1s0 name wan1");
        assert_eq!(branch.drill()["route"], "192.0.2.1 over wan1");
    });
}

/// `wan0` keeps its carrier but leads nowhere, which takes longer to detect than a lost carrier.
#[test]
fn with_the_cable_in_a_port_that_no_snapshot_names_the_alarm_comes_within_20_s() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let _dhcp = internet.serve("203.0.113.50");
        internet.filter("iifname port0 drop");
        let lan = Host::new("lan");
        Host::BRANCH.wire("lan0", &lan, "eth0");
        Host::BRANCH.wire("lan1", &lan, "eth1");
        sh("ip link add empty type veth peer loose netns lan; ip link add br0 up type bridge
            ip link set lan0 master br0; ip link set lan1 down master br0; ip addr add 10.1.0.1/24 dev br0");
        lan.sh("ip addr add 10.1.0.2/24 dev eth0");
        until("the LAN", || finish(lan.command("ping").args(["-c1", "-W1", "10.1.0.1"])).code == 0);
        let before = network_state();
        let branch = Branch::with_snapshot(&any_port(), &snapshot_over(&[STATIC_WAN]));
        assert_eq!((branch.vsup("drill").code, read("leases")), (1, String::new()));

        branch.crash("app", 4);
        let killed = Instant::now();
        let alarm = sink.got(MAINTENANCE, "raised");
        assert_within(20., killed, alarm.at);
        responder.host.connect_to_branch(alarm.from);
        assert!(branch.vsup("status").out.contains("up to 192.0.2.1 over wan1"));
        assert!(sh("ip -br link show lan1").contains(" DOWN "));
        lan.sh("ping -c1 -W5 10.1.0.1");
        branch.leave_maintenance();
        assert_eq!((network_state(), pids_of("udhcpc")), (before, vec![]));
    });
}

#[test]
fn a_phone_plugged_in_later_may_use_the_lans_own_addresses() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let lan = Host::new("lan");
        Host::BRANCH.wire("lan0", &lan, "eth0");
        sh("ip link del wan0; ip link del wan1; ip addr add 10.1.0.1/24 dev lan0");
        lan.sh("ip addr add 10.1.0.50/24 dev eth0");
        let branch = Branch::with_snapshot(&any_port(), &snapshot_over(&[STATIC_WAN]));
        branch.vsup("maintenance enter").succeeded();
        branch.until("a failed round", |status| !status.0["tunnel"]["retry_in_seconds"].is_null());

        sh("ip link add usb0 type veth peer phone netns router");
        internet.router.sh("ip link set phone up; ip addr add 10.1.0.1/24 dev phone");
        let _dhcp = internet.dnsmasq("--dhcp-range=10.1.0.50,10.1.0.50,1h --enable-ra --dhcp-range=::,constructor:phone,ra-only");
        internet.router.sh("ip addr add 2001:db8:b::1/64 dev phone nodad");
        responder.host.connect_to_branch(sink.got(MAINTENANCE, "raised").from);
        let status = branch.status();
        assert_eq!((status.tunnel("wan"), status.tunnel("address")), ("usb0", "10.1.0.50"));
        lan.sh("ping -c1 -W5 10.1.0.1");
        until("an address from the phone's router advertisement", || {
            !addresses_in("2001:db8:b").is_empty()
        });
        branch.leave_maintenance();
        assert!(sh("ip -br link show usb0").contains(" DOWN "));
    });
}
