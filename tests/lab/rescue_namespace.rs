//! The tunnel and the box's own traffic keep out of each other's way.

use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::SIGKILL;

use crate::rig::*;

const DELETE_FOREIGN_RULES_AND_ROUTES: &str = "ip rule | while IFS=: read -r priority rule; do
    case $priority in 2??) ip rule del priority $priority; ip route flush table ${rule##* } || true;; esac
done";

/// Runs vsup with no right to make a namespace, as in a container that has only the rights of a
/// network administrator.
pub fn without_namespaces(branch: &Branch, arguments: &str) -> Command {
    let vsup = branch.command(arguments);
    let mut command = Command::new("setpriv");
    command.arg("--bounding-set=-sys_admin").arg(vsup.get_program()).args(vsup.get_args());
    command.envs(vsup.get_envs().map(|(name, value)| (name, value.unwrap())));
    command
}

fn answers_again_within_seconds(responder: &Responder, branch: &Branch, harm: &str) {
    sh(harm);
    let start = Instant::now();
    until("the management IP", || {
        let ping = ["-c1", "-W0.2", &branch.tunnel_up().to_string()];
        finish(responder.host.command("ping").args(ping)).code == 0
    });
    assert!(start.elapsed() < Duration::from_secs(10), "{harm}: {:?}", start.elapsed());
}

#[test]
fn the_boxs_ports_see_the_true_caller_and_come_back_whatever_is_deleted() {
    lab(|| {
        let (responder, _sink) = staging();
        sh("echo 1 | tee /proc/sys/net/ipv4/conf/*/rp_filter");
        let branch = Branch::in_maintenance(SNAPSHOT);
        let (_, there) = responder.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(there.peer_addr().unwrap().ip(), IpAddr::from([10, 255, 0, 1]));

        let charon = branch.charon_pid();
        for harm in [
            DELETE_FOREIGN_RULES_AND_ROUTES,
            "ip addr flush dev vsup-rescue",
            "ip link set vsup-rescue down",
            "ip link del vsup-rescue",
        ] {
            answers_again_within_seconds(&responder, &branch, harm);
        }
        assert_eq!(branch.charon_pid(), charon);
    });
}

#[test]
fn a_lan_that_overlaps_the_management_subnets_works_beside_the_tunnel() {
    lab(|| {
        let (responder, sink) = staging();
        responder.host.sh("ip addr add 10.255.0.9/32 dev lo");
        let lan = Host::new("lan");
        Host::BRANCH.wire("lan0", &lan, "eth0");
        // The box has the controller's own address, and a host behind it has an engineer's.
        sh("ip addr add 10.255.0.1/24 dev lan0");
        lan.sh("ip addr add 10.255.0.9/24 dev eth0");
        let branch = Branch::in_maintenance(SNAPSHOT);
        let address = sink.got(MAINTENANCE, "raised").from;
        assert_eq!(address, branch.tunnel_up());

        lan.connect_to_branch([10, 255, 0, 1].into());
        responder.host.sh(&format!("ping -c1 -W5 -I 10.255.0.9 {address}"));
        lan.sh("ip link set eth0 down");
        assert_ne!(finish(Command::new("ping").args(["-c1", "-W1", "10.255.0.9"])).code, 0);
    });
}

#[test]
fn the_tunnel_does_not_pass_the_reachable_probe() {
    lab(|| {
        let (responder, sink) = staging();
        let maintenance = "maintenance:\n  unready_for: 200ms\n  recover_after: 100ms\n  \
                           reachable: {exec: [/run/lab/probe], every: 50ms, failures: 1}\n";
        write(
            "probe",
            "#!/bin/sh\nping -c1 -W1 10.255.0.1; s=$?; echo $s >>/run/lab/probes; exit $s\n",
        );
        sh("chmod +x /run/lab/probe");
        let branch = Branch::with_snapshot(&format!("{maintenance}{}", Branch::APP), SNAPSHOT);
        responder.host.connect_to_branch(sink.got(MAINTENANCE, "raised").from);
        let before = read("probes").lines().count();
        until("more probes", || read("probes").lines().count() > before + 10);
        assert!(!read("probes").contains('0') && branch.status().in_maintenance());

        sh("ip route add 10.255.0.1 via 192.0.2.1");
        sink.got(MAINTENANCE, "cleared");
    });
}

#[test]
fn what_a_killed_vsup_and_a_killed_charon_leave_is_undone() {
    lab(|| {
        let (_responder, _sink) = staging();
        let before = network_state();
        let mut branch = Branch::in_maintenance(SNAPSHOT);
        branch.tunnel_up();
        let charon = branch.charon_pid();
        let relay = pids_of("vsup-relay");
        branch.end(SIGKILL);
        kill(charon);
        branch.start();
        branch.tunnel_up();
        assert!(!is_alive(relay[0]));
        branch.leave_maintenance();
        assert_eq!((network_state(), pids_of("vsup-relay")), (before, vec![]));
    });
}

#[test]
fn with_no_right_to_make_a_namespace_charon_runs_in_the_boxs_and_is_adopted_from_there() {
    lab(|| {
        let (responder, sink) = staging();
        let before = network_state();
        let mut branch = Branch::new(Branch::APP);
        branch.import(&format!("{SNAPSHOT}{}", operator_login()));
        let loss = "there is no rescue login, and the box's own routes and firewall can block";
        assert!(finish(&mut without_namespaces(&branch, "check")).err.contains(loss));
        assert!(!branch.vsup("check").err.contains(loss));

        branch.start_as(&mut without_namespaces(&branch, "run"));
        branch.vsup("maintenance enter").succeeded();
        assert!(sink.got(MAINTENANCE, "raised").json()["login"].is_null());
        assert!(branch.status().warns(loss) && pids_of("vsup-relay").is_empty());
        answers_again_within_seconds(&responder, &branch, DELETE_FOREIGN_RULES_AND_ROUTES);

        let charon = branch.charon_pid();
        branch.end(SIGKILL);
        branch.start();
        responder.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(branch.charon_pid(), charon);
        branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
#[ignore = "takes five minutes; `make test-long` runs it"]
fn attempts_to_connect_do_not_keep_a_tunnel_that_carries_nothing_out() {
    lab(|| {
        let (responder, sink) = staging();
        let branch = Branch::in_maintenance(SNAPSHOT);
        let address = sink.got(MAINTENANCE, "raised").from;
        let _listener = std::net::TcpListener::bind((address, 22)).unwrap();
        let charon = branch.charon_pid();
        // IKE still passes, so only vsup can notice.
        responder
            .host
            .sh("nft 'add table ip lab; add chain ip lab in { type filter hook input priority 0; }
                                add rule ip lab in udp dport 4500 @th,64,32 != 0 drop'");
        let knock =
            format!("for n in $(seq 400); do socat -u TCP:{address}:22,connect-timeout=1 -; done");
        let _engineer = Process::start("knocks", responder.host.command("sh").args(["-c", &knock]));
        until_ok("a new tunnel", Duration::from_secs(400), || {
            (!is_alive(charon)).then_some(()).ok_or("the old one")
        });
    });
}
