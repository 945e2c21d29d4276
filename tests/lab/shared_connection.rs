//! A controller with too many branches to keep a connection loaded for each.

use std::net::UdpSocket;

use nix::sys::signal::{SIGHUP, SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

const ENROLLED: usize = 200;
const REFUSED: &str = "refused this branch's key";

fn large_controller(config: &str, prepare: impl FnOnce(&Host)) -> (Controller, Switch) {
    let switch = Switch::new();
    let mut controller = Controller::new(switch.host("main", 1), config);
    prepare(&controller.host);
    controller.enroll_many(ENROLLED);
    controller.start();
    (controller, switch)
}

/// The number of the IKE SA that carries this branch's tunnel. A new tunnel has another.
#[track_caller]
fn ike_sa(controller: &Controller, branch: &str) -> String {
    let id = format!("remote-id={}@", branch.to_lowercase());
    // In the middle of a rekeying, a listing can miss the SA, so ask until it shows.
    until_ok("its tunnel", TIMEOUT, || {
        let listed = controller.swanctl("--list-sas --raw");
        let line = listed.lines().find(|line| line.contains(&id) && line.contains("INSTALLED"));
        let number = line.and_then(|line| line.split("uniqueid=").nth(1)?.split(' ').next());
        number.map(String::from).ok_or(listed)
    })
}

#[test]
fn a_revocation_ends_that_tunnel_alone_even_after_new_keys_and_a_new_controller() {
    lab(|| {
        let (mut controller, switch) = large_controller(Controller::MAIN, |_| ());
        let kept = controller.called_by("B1", Host::BRANCH);
        let revoked = controller.called_by("B2", switch.host("other", 101));
        for name in ["B1", "B2"] {
            let old = ike_sa(&controller, name);
            controller.vsup(&format!("revoke {name}00")).succeeded();
            controller.swanctl(&format!("--rekey --ike-id {old}"));
            until("new keys", || ike_sa(&controller, name) != old);
        }
        let before = ["B1", "B2"].map(|name| ike_sa(&controller, name));

        controller.end(SIGKILL);
        controller.start();
        controller.until_listed("B2", |listed| listed["connected"] == true);
        signal(controller.pid(), SIGHUP);
        until("the reload", || read("main/log/vsup.log").matches("is controller").count() == 3);
        controller.until_listed("B2", |listed| listed["connected"] == true);
        assert_eq!(["B1", "B2"].map(|name| ike_sa(&controller, name)), before);

        controller.vsup("revoke B2").succeeded();
        revoked.blocked_by(REFUSED);
        controller.host.connect_to_branch(kept.tunnel_up());
        assert_eq!(ike_sa(&controller, "B1"), before[0]);
    });
}

#[test]
fn a_key_that_was_replaced_loses_its_tunnel_whether_or_not_a_controller_ran() {
    lab(|| {
        let (mut controller, switch) = large_controller(Controller::MAIN, |_| ());
        let branch = controller.called_by("B1", Host::BRANCH);
        let _bystander = controller.called_by("B2", switch.host("other", 101));
        let before = ike_sa(&controller, "B2");
        controller.end(SIGKILL);
        controller.vsup("revoke B1").succeeded();
        let snapshot = controller.enroll("B1");
        controller.start();
        branch.blocked_by(REFUSED);
        branch.import(&snapshot);
        controller.host.connect_to_branch(branch.tunnel_up());

        // An import replaces a key in one step.
        let peer = Controller::new(switch.host("peer", 2), Controller::MAIN);
        let snapshot = peer.enroll("B1");
        peer.vsup("export /run/lab/export").succeeded();
        controller.vsup("import /run/lab/export").succeeded();
        branch.blocked_by(REFUSED);
        branch.import(&snapshot);
        controller.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(ike_sa(&controller, "B2"), before);
    });
}

#[test]
fn a_handshake_that_waits_for_a_new_controller_gets_its_lease() {
    lab(|| {
        let (mut controller, switch) = large_controller(Controller::MAIN, |_| ());
        controller.enroll("B1");
        controller.end(SIGKILL);
        let branch = Branch::with_snapshot(Branch::APP, &read("out/B1.yaml"));
        branch.crash("app", 4);
        until("a handshake that waits", || controller.swanctl("--stats").contains("1 half-open"));
        controller.start();
        controller.host.connect_to_branch(branch.tunnel_up());
        controller.called_by("B2", switch.host("other", 101));
        until("its lease", || read("main/log/charon.log").contains("DHCP ACK for 10.255.64.2"));
        assert!(!read("main.out").contains("two handshakes"));
    });
}

#[test]
fn tunnels_last_while_the_controller_grows_large_and_small_again() {
    lab(|| {
        let (mut controller, switch) = Controller::main("");
        let host = controller.host;
        let has_rules = || host.sh("ip rule; ip -6 rule").contains("8473");
        let port_is_free = || host.within(|| UdpSocket::bind("0.0.0.0:67")).is_ok();
        let early = controller.called_by("EARLY", Host::BRANCH);
        assert!(port_is_free() && has_rules());
        controller.enroll_many(128);
        let late = controller.called_by("B1", switch.host("late", 101));
        assert!(!port_is_free());
        let before = ["EARLY", "B1"].map(|name| ike_sa(&controller, name));

        controller.vsup("revoke B2").succeeded();
        until("the port", port_is_free);
        controller.host.connect_to_branch(early.tunnel_up());
        assert_eq!(["EARLY", "B1"].map(|name| ike_sa(&controller, name)), before);
        controller.vsup("revoke B1").succeeded();
        late.blocked_by(REFUSED);

        // A killed charon leaves its rules.
        let is_charon = |pid: &i32| sh(&format!("cat /proc/{pid}/comm")) == "charon-systemd\n";
        kill(controller.host.pids().into_iter().find(is_charon).unwrap());
        until("the loss", || read("main.out").contains("no branch can connect"));
        controller.end(SIGTERM);
        assert!(!has_rules());
    });
}

fn gets_its_address_without_a_lease(controller: &Controller, address: &str, why: &str) -> Branch {
    let branch = Branch::with_snapshot(Branch::APP, &read("out/B7.yaml"));
    branch.crash("app", 4);
    controller.until_listed("B7", |listed| listed["alarms"] == json!([MAINTENANCE]));
    assert_eq!(branch.tunnel_up().to_string(), address);
    controller.host.connect_to_branch(branch.tunnel_up());
    let warning = format!("each branch needs two handshakes: {why}");
    assert!(read("main.out").contains(&warning));
    branch
}

#[test]
fn a_branch_gets_its_address_from_an_ipv6_pool() {
    lab(|| {
        let config = Controller::MAIN.replace("10.255.0.1", "'2001:db8:f::1'");
        let config = config.replace("10.255.64.0/18", "'2001:db8:e::/64'");
        let (controller, _switch) = large_controller(&config, |_| ());
        let _branch =
            gets_its_address_without_a_lease(&controller, "2001:db8:e::7", "the pool is IPv6");
        assert!(!read("branch.out").contains("cannot reach"), "it took a second round");

        // The tunnel goes on without its connection.
        until("only the shared connection to be left", || {
            controller.swanctl("--list-conns --raw").matches("list-conn event").count() == 1
        });
        let before = ike_sa(&controller, "B7");
        controller.swanctl(&format!("--rekey --ike-id {before}"));
        until("new keys", || ike_sa(&controller, "B7") != before);
        controller.host.connect_to_branch("2001:db8:e::7".parse().unwrap());
    });
}

#[test]
fn a_branch_gets_its_address_from_a_charon_without_the_plugin() {
    lab(|| {
        sh("mount --bind /dev/null /usr/lib/ipsec/plugins/libstrongswan-dhcp.so");
        let (controller, _switch) = large_controller(Controller::MAIN, |_| ());
        gets_its_address_without_a_lease(&controller, "10.255.64.7", "charon has no dhcp plugin");
    });
}

#[test]
fn a_branch_gets_its_address_beside_a_dhcp_server() {
    lab(|| {
        let mut server = None;
        let (controller, _switch) = large_controller(Controller::MAIN, |host| {
            server = Some(host.within(|| UdpSocket::bind("0.0.0.0:67")).unwrap());
        });
        gets_its_address_without_a_lease(&controller, "10.255.64.7", "cannot use UDP port 67");
    });
}

#[test]
fn a_branch_gets_its_address_past_a_firewall_on_loopback() {
    lab(|| {
        let (controller, _switch) = large_controller(Controller::MAIN, |host| {
            host.sh(
                "nft 'add table ip lab; add chain ip lab in { type filter hook input priority 0; }
                          add rule ip lab in udp dport 67 drop'",
            );
        });
        gets_its_address_without_a_lease(&controller, "10.255.64.7", "charon got no lease");
    });
}

#[test]
fn a_request_that_charon_refuses_costs_no_tunnel() {
    lab(|| {
        let (controller, _switch) = large_controller(Controller::MAIN, |_| ());
        let branch = controller.called_by("B1", Host::BRANCH);
        let before = (ike_sa(&controller, "B1"), read("main/run/responder"));
        assert_ne!(before.1, "");
        // The revocation then unloads a connection that charon no longer has.
        let other = write("other.conf", "connections {\n other {\n }\n}\n");
        controller.swanctl(&format!("--load-conns --file {}", other.display()));
        controller.vsup("revoke B2").succeeded();
        assert_eq!((ike_sa(&controller, "B1"), read("main/run/responder")), before);
        controller.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn a_caller_that_asks_for_no_address_leaves_the_others_their_one_handshake() {
    lab(|| {
        let (controller, switch) = large_controller(Controller::MAIN, |_| ());
        let snapshot: serde_json::Value = serde_yaml::from_str(&read("out/B9.yaml")).unwrap();
        let config = format!(
            "connections {{\n c {{\n remote_addrs = 192.0.2.1\n local {{\n auth = psk\n id = b9@example.net\n }}
                 remote {{\n auth = psk\n }}\n children {{\n c {{\n }}\n }}\n }}\n }}
             secrets {{\n ike {{\n secret = {}\n }}\n }}",
            snapshot["auth"]["psk"]
        );
        let caller = Responder::with(&switch.host("stock", 101), &config);
        // Nothing counts against leases in their first 15 s.
        let began = std::time::Instant::now();
        until("a call after that", || {
            let is_late = began.elapsed().as_secs() > 15;
            assert!(
                caller.swanctl(&["--initiate", "--child", "c"]).out.contains("FAILED_CP_REQUIRED")
            );
            caller.swanctl(&["--terminate", "--ike", "c"]);
            std::thread::sleep(std::time::Duration::from_secs(1));
            is_late
        });
        controller.called_by("B1", Host::BRANCH);
        until("its lease", || read("main/log/charon.log").contains("DHCP ACK for 10.255.64.1"));
        assert!(!read("main.out").contains("two handshakes"));
    });
}
