//! vsup sets up the snapshot's WANs itself, and undoes exactly that.

use std::time::{Duration, Instant};

use nix::sys::signal::{SIGKILL, SIGTERM};

use crate::rig::*;

#[track_caller]
fn assert_calls_from(branch: &Branch, address: &str) {
    branch.tunnel_up();
    let local = branch.json("tunnel")["sa"]["local"].to_string();
    assert!(local.starts_with(&format!("\"{address} ")), "{local}");
}

#[test]
fn static_and_dhcp_wans_come_up_from_a_link_that_is_down_and_are_undone() {
    lab(|| {
        let internet = Internet::new();
        let (responder, _sink) = internet.staging();
        let _dnsmasq = internet.serve("198.51.100.50");
        let before = network_state();
        for (wan, address) in [(STATIC_WAN, "198.51.100.7"), (DHCP_WAN, "198.51.100.50")] {
            let mut branch = Branch::in_maintenance(&snapshot_over(&[wan]));
            responder.host.connect_to_branch(branch.tunnel_up());
            assert_calls_from(&branch, address);
            assert_eq!(sh("ip -4 route show table main"), "");

            branch.leave_maintenance();
            assert_eq!(network_state(), before);
            assert_eq!(pids_of("udhcpc"), [0; 0]);
            assert!(branch.end(SIGTERM).success());
        }
    });
}

#[test]
fn with_late_dhcp_the_alarm_comes_within_two_seconds_of_the_lease() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        let branch = Branch::in_maintenance(&snapshot_over(&[DHCP_WAN]));
        branch.blocked_by("wan0 has no DHCP lease");
        branch.until_within(TIMEOUT * 2, "a long backoff after several rounds", |status| {
            status.0["tunnel"]["retry_in_seconds"].as_u64() >= Some(7)
        });

        let _dnsmasq = internet.serve("198.51.100.50");
        let alarm = sink.got(MAINTENANCE, "raised");
        let lease_age = path("leases").metadata().unwrap().modified().unwrap().elapsed().unwrap();
        let delay = alarm.at - (Instant::now() - lease_age);
        assert!(delay < Duration::from_secs(2), "{delay:?}");
    });
}

#[test]
fn after_sigkill_a_dhcp_wan_is_adopted_and_still_undone() {
    lab(|| {
        let internet = Internet::new();
        let (responder, _sink) = internet.staging();
        let _dnsmasq = internet.serve("198.51.100.50");
        let before = network_state();
        let mut branch = Branch::in_maintenance(&snapshot_over(&[DHCP_WAN]));
        let address = branch.tunnel_up();
        let charon = branch.charon_pid();
        let first_client = pids_of("udhcpc");

        branch.end(SIGKILL);
        branch.start();
        until("a new client to hold the lease", || {
            let clients = pids_of("udhcpc");
            let acks = read("dnsmasq.out").matches("DHCPACK").count();
            clients.len() == 1 && clients != first_client && acks > 1
        });
        assert_eq!((branch.tunnel_up(), branch.charon_pid()), (address, charon));
        responder.host.connect_to_branch(address);

        branch.leave_maintenance();
        assert_eq!(network_state(), before);
        assert_eq!(pids_of("udhcpc"), [0; 0]);
    });
}

#[test]
fn an_adopted_address_is_given_up_when_dhcp_hands_out_another() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let dnsmasq = internet.serve("198.51.100.50");
        let mut branch = Branch::in_maintenance(&snapshot_over(&[DHCP_WAN]));
        branch.tunnel_up();
        branch.end(SIGKILL);
        drop(dnsmasq);
        let _dnsmasq = internet.serve("198.51.100.60");

        branch.start();
        until("only the new address", || addresses_in("198.51.100.") == ["198.51.100.60"]);
        until("a tunnel from it", || branch.vsup("tunnel").out.contains("198.51.100.60"));
    });
}

#[test]
fn what_a_killed_vsup_and_its_killed_charon_left_is_undone_by_the_next() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let before = network_state();
        let mut branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        branch.tunnel_up();
        let charon = branch.charon_pid();
        branch.end(SIGKILL);
        kill(charon);
        until("charon to die", || !is_alive(charon));
        assert_ne!(network_state(), before);

        branch.start();
        branch.tunnel_up();
        assert_eq!(addresses_in("10.255.").len(), 1);
        branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_wan_that_already_works_is_used_as_it_is() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        internet.configure_wan0("198.51.100.99");
        let before = network_state();
        for wan in [STATIC_WAN, DHCP_WAN] {
            let mut branch = Branch::in_maintenance(&snapshot_over(&[wan]));
            assert_calls_from(&branch, "198.51.100.99");
            assert_eq!(addresses_in("198.51.100."), ["198.51.100.99"]);
            assert_eq!(pids_of("udhcpc"), [0; 0]);
            branch.leave_maintenance();
            assert_eq!(network_state(), before);
            branch.end(SIGTERM);
        }
    });
}

#[test]
fn a_wan_that_only_looks_as_if_it_works_gets_the_snapshots_settings() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        sh("ip link set wan0 up; ip addr add 10.9.9.2/24 dev wan0
            ip route add default via 10.9.9.1");
        until("the link", || sh("ip -br link show wan0").contains(" UP "));
        let before = network_state();
        let branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        assert_calls_from(&branch, "198.51.100.7");
        branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_link_that_a_recovered_service_has_built_on_stays_up() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        branch.tunnel_up();
        internet.configure_wan0("198.51.100.7");
        branch.leave_maintenance();
        assert_eq!(sh("ip -o -4 addr show wan0 | awk '{print $4}'"), "198.51.100.7/24\n");
        assert!(sh("ip route get 192.0.2.1").contains("via 198.51.100.1 dev wan0"));
    });
}

#[test]
fn a_wan_that_a_service_tears_down_is_set_up_again() {
    lab(|| {
        let internet = Internet::new();
        let (responder, _sink) = internet.staging();
        let branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        for damage in ["ip link set wan0 down", "ip addr flush dev wan0"] {
            branch.tunnel_up();
            sh(damage);
            // The limit of 25 s is too short for dead-peer detection, so vsup itself must notice.
            until_ok("traffic to pass again", Duration::from_secs(25), || {
                let status = branch.status();
                let Ok(address) = status.tunnel("management_ip").parse::<std::net::IpAddr>() else {
                    return Err(status);
                };
                let connect =
                    || std::net::TcpStream::connect_timeout(&(address, 9).into(), TIMEOUT / 40);
                let answer = responder.host.within(connect).unwrap_err().kind();
                (answer == std::io::ErrorKind::ConnectionRefused).then_some(()).ok_or(status)
            });
        }
    });
}

#[test]
fn stale_routes_and_a_dead_local_resolver_do_not_matter() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let _dnsmasq = internet.serve("198.51.100.50");
        let _hung_resolver = std::net::UdpSocket::bind("127.0.0.1:53").unwrap();
        sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
            ip link set wan1 up; ip addr add 10.9.9.2/24 dev wan1; ip route add default via 10.9.9.1
            ip route add blackhole 192.0.2.1; ip route add 198.51.100.0/24 via 10.9.9.1
            ip route add 10.255.0.1 via 10.9.9.1");
        until("the link", || sh("ip -br link show wan1").contains(" UP "));
        let before = network_state();

        let snapshot = snapshot_over(&[DHCP_WAN]).replace("192.0.2.1", CONTROLLER_NAME);
        let branch = Branch::in_maintenance(&snapshot);
        sink.got(MAINTENANCE, "raised");
        responder.host.connect_to_branch(branch.tunnel_up());
        branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn what_the_tunnel_adds_to_the_network_does_not_end_a_services_backoff() {
    lab(|| {
        let (_responder, sink) = staging();
        sh("ip addr flush dev wan0; ip link set wan0 down");
        let snapshot = format!("{SNAPSHOT}wans: [{{interface: wan0, address: 192.0.2.2/24}}]\n");
        let config = "maintenance: {restarts: 2}\nrestart: {delay: 1h}\nservices:\n  app: {command: exit 1}\n";
        let branch = Branch::with_snapshot(config, &snapshot);
        sink.got(MAINTENANCE, "raised");
        // By now, each change has long been reported.
        branch.until("a few seconds", |status| status.0["since_seconds"].as_u64() >= Some(3));
        assert_eq!(branch.status().restarts("app"), 2);
        sh("ip addr add 198.51.100.9/24 dev wan0");
        branch.until("someone else's address to count", |status| status.restarts("app") == 3);
    });
}

#[test]
fn a_lease_may_give_its_routes_only_in_option_121() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        for options in [
            "--dhcp-option=3 --dhcp-option=121,0.0.0.0/0,198.51.100.1",
            "--dhcp-option=3 --dhcp-option=249,0.0.0.0/0,198.51.100.1",
            "--dhcp-option=3,198.51.100.9 --dhcp-option=121,192.0.2.0/24,198.51.100.1",
        ] {
            let _dhcp =
                internet.dnsmasq(&format!("--dhcp-range=198.51.100.50,198.51.100.50 {options}"));
            let mut branch = Branch::with_snapshot(Branch::APP, &snapshot_over(&[DHCP_WAN]));
            branch.drill();
            branch.end(SIGTERM);
            sh("rm -r /run/lab/branch");
        }
    });
}

/// Starts a branch whose tunnel runs over a lease of two minutes, the least that dnsmasq gives. The
/// DHCP server is not the gateway.
fn leased_under_strict_rp_filter(internet: &Internet) -> (Process, Branch) {
    internet.router.sh("ip addr add 198.51.100.2/24 dev port0");
    let dhcp = internet
        .dnsmasq("--dhcp-range=198.51.100.50,198.51.100.50,2m --dhcp-option=3,198.51.100.2");
    sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter; nft add table inet box");
    let branch = Branch::in_maintenance(&snapshot_over(&[DHCP_WAN]));
    branch.tunnel_up();
    (dhcp, branch)
}

#[test]
fn a_lease_is_renewed_under_strict_rp_filter() {
    lab(|| {
        let internet = Internet::new();
        let _staging = internet.staging();
        let _leased = leased_under_strict_rp_filter(&internet);
        sh("nft 'add chain inet box in { type filter hook input priority 0; }
                 add rule inet box in ip daddr 198.51.100.50 udp dport 68 counter'");
        signal(pids_of("udhcpc")[0], nix::sys::signal::SIGUSR1);
        until("the answer to arrive", || !sh("nft list ruleset").contains("packets 0 "));
    });
}

#[test]
#[ignore = "outwaits a lease; `make test-long` runs it"]
fn a_lease_is_kept_behind_a_closed_firewall() {
    lab(|| {
        let internet = Internet::new();
        let (responder, _sink) = internet.staging();
        let (_dhcp, branch) = leased_under_strict_rp_filter(&internet);
        let charon = branch.charon_pid();
        sh("nft 'add chain inet box out { type filter hook output priority 0; }
                 add rule inet box out oifname wan0 drop'");
        branch.until_within(TIMEOUT * 4, "the first lease to be over", |status| {
            status.0["since_seconds"].as_u64() > Some(135)
        });
        responder.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(branch.charon_pid(), charon);
        assert_eq!(read("dnsmasq.out").matches("DHCPOFFER").count(), 1);
    });
}
