//! The controller's store: its addresses and its peers' exports.

use nix::sys::signal::SIGTERM;

use crate::rig::*;

#[test]
fn an_old_export_undoes_nothing_newer() {
    lab(|| {
        let (main, switch) = Controller::main("");
        let peer = Controller::new(switch.host("peer", 2), Controller::MAIN);
        main.enroll("A");
        main.vsup("export /run/lab/old").succeeded();
        peer.vsup("import /run/lab/old").succeeded();
        main.vsup("enroll A --chassis-id SN-NEW").succeeded();
        assert!(main.vsup("import /run/lab/old").err.contains("A was changed here since"));
        main.vsup("export /run/lab/new").succeeded();
        peer.vsup("import /run/lab/new").succeeded();
        assert_eq!(
            [&main, &peer].map(|controller| controller.branches()[0]["chassis_id"].clone()),
            ["SN-NEW"; 2]
        );
    });
}

#[test]
fn a_revoked_branchs_address_is_not_the_next_ones() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        controller.enroll("A");
        controller.vsup("revoke A").succeeded();
        assert_eq!(controller.called_by("B", Host::BRANCH).tunnel_up().to_string(), "10.255.64.2");
    });
}

#[test]
fn a_management_subnet_may_be_behind_a_router() {
    lab(|| {
        let switch = Switch::new();
        let host = switch.host("main", 1);
        let noc = Host::new("noc");
        host.wire("inside", &noc, "eth0");
        host.sh("ip addr add 203.0.113.1/30 dev inside; ip route add 10.1.0.0/16 via 203.0.113.2
                 sysctl -qw net.ipv4.ip_forward=1");
        noc.sh("ip addr add 203.0.113.2/30 dev eth0; ip addr add 10.1.1.5/32 dev lo
                ip route add 10.255.64.0/18 via 203.0.113.1 src 10.1.1.5");
        let addresses = || host.sh("ip -o -4 addr | awk '{print $4}'");
        let before = addresses();
        let config = Controller::MAIN.replace("/18}", "/18, subnets: [10.1.1.0/24, 10.1.2.9]}");
        let mut controller = Controller::started(host, &(config + "tunnel: {esp: userspace}"));
        let branch = controller.called_by("A", Host::BRANCH);
        noc.connect_to_branch(branch.tunnel_up());
        host.connect_to_branch(branch.tunnel_up());
        assert!(controller.vsup("branches").err.contains("no tunnel leads to 10.1.2.9/32"));
        controller.end(SIGTERM);
        assert_eq!(addresses(), before);
    });
}
