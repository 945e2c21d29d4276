//! A dataplane that takes the WAN port away from Linux, and the tunnel that needs the same port.

use std::net::TcpListener;
use std::time::Duration;

use crate::rig::*;

/// A dataplane that notes what it finds on the port, then takes the port. It crashes until the file
/// `fixed` exists, and forwards for the host unless the file `wedged` exists.
const DATAPLANE: &str = "cd /run/lab
echo \"start $(ip -o -4 addr show wan0)\" >>starts
ip link set wan0 netns dataplane
test -e fixed
test -e wedged || nsenter --net=/run/netns/dataplane sh -ec '
    ip link set wan0 up; ip addr add 198.51.100.7/24 dev wan0; ip route add default via 198.51.100.1'
exec sleep 600
";

/// The host's default route leads into the dataplane, whether that runs or not.
fn appliance(maintenance: &str) -> Branch {
    let dataplane = Host::new("dataplane");
    Host::BRANCH.wire("host0", &dataplane, "inside");
    dataplane.sh("ip addr add 10.0.0.1/24 dev inside; echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority srcnat; }
             add rule ip nat out oifname wan0 masquerade'");
    sh("ip addr add 10.0.0.2/24 dev host0; ip route add default via 10.0.0.1");
    write("dataplane.sh", DATAPLANE);
    let config = format!(
        "maintenance: {maintenance}
restart: {{delay: 20ms, max_delay: 200ms}}
services:
  dataplane:
    command: [sh, -e, /run/lab/dataplane.sh]
    owns_wan: true
    post_stop: nsenter --net=/run/netns/dataplane ip link set wan0 netns 1
"
    );
    Branch::with_snapshot(&config, &snapshot_over(&[STATIC_WAN]))
}

fn starts() -> usize {
    read("starts").lines().count()
}

#[test]
fn the_dataplane_and_the_tunnel_take_turns_until_it_recovers() {
    lab(|| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        let branch = appliance("{wan_turn: 2s, recover_after: 3s}");
        sink.got(MAINTENANCE, "raised");
        for _ in 0..2 {
            branch.until("the tunnel's turn", |status| {
                status.tunnel("state") == "up" && status.0["countdowns"]["wan_turn"].is_u64()
            });
            let so_far = starts();
            until("the dataplane's turn", || starts() > so_far);
        }

        write("fixed", "");
        sink.got(MAINTENANCE, "cleared");
        assert_eq!(branch.recovered().state("dataplane"), "running");
        assert!(read("starts").lines().all(|found| found == "start "), "{}", read("starts"));
        assert!(!network_state().contains("wan0"));

        let dataplane = branch.running("dataplane");
        branch.vsup("drill").succeeded();
        assert_eq!(branch.recovered().pid("dataplane"), Some(dataplane));
    });
}

#[test]
fn an_open_connection_holds_back_the_dataplanes_turn() {
    lab(|| {
        let internet = Internet::new();
        let (responder, _sink) = internet.staging();
        let _server = TcpListener::bind("0.0.0.0:22").unwrap();
        let branch = appliance("{wan_turn: 4s}");
        let login = until_ok("a login", TIMEOUT, || {
            let target = (branch.tunnel_up(), 22).into();
            responder.host.within(|| std::net::TcpStream::connect_timeout(&target, TIMEOUT / 20))
        });
        let so_far = starts();
        branch.until("the turn to run out", |status| status.0["countdowns"]["connection"].is_u64());
        std::thread::sleep(Duration::from_secs(3));
        assert_eq!((starts(), branch.status().tunnel("state")), (so_far, "up"));

        drop(login);
        until("the dataplane's turn", || starts() > so_far);
    });
}

#[test]
fn a_ready_dataplane_that_forwards_nothing_is_stopped_for_the_tunnel() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let _server = responder.host.within(|| TcpListener::bind("192.0.2.1:80")).unwrap();
        write("fixed", "");
        write("wedged", "");
        let branch =
            appliance("{reachable: {tcp: '192.0.2.1:80'}, unready_for: 3s, recover_after: 1s}");
        responder.host.connect_to_branch(sink.got(MAINTENANCE, "raised").from);
        assert_eq!(branch.status().pid("dataplane"), None);

        sh("rm /run/lab/wedged");
        branch.vsup("start dataplane").succeeded();
        sink.got(MAINTENANCE, "cleared");
        assert_eq!(branch.recovered().state("dataplane"), "running");
    });
}
