//! A path that carries a handshake and an alarm, but drops full-size packets.

use std::io::{Read, Write};

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::rescue_namespace::without_namespaces;
use crate::rig::*;

const CAUSE: &str = "the path drops full-size packets";
const TLS: &str = "tls_port: 443\n";
const LARGE_UDP: &str = "meta l4proto udp meta length > 1100 drop";
const WAN1: &str = "{interface: wan1, address: 203.0.113.7/24, gateway: 203.0.113.1}";

struct Site {
    controller: Controller,
    branch: Branch,
    internet: Internet,
}

impl Site {
    /// The controller has `more` in its config and answers no ping. The router gets the `rule`.
    fn new(more: &str, rule: &str) -> Self {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        internet.filter(rule);
        // The router is to see TCP's segments one by one, as on a cable.
        sh("ip link set wan0 gso_max_segs 1");
        internet.controller.sh("ip link set eth0 gso_max_segs 1");
        ignore_pings(&internet.controller);
        let config = format!("{}{}{more}", Controller::MAIN, operator_login());
        let controller = Controller::started(internet.controller, &config);
        if more.contains(TLS) {
            until("the TLS port", || controller.host.sh("ss -Hltn").contains(":443 "));
        }
        let branch = Branch::with_snapshot(Branch::APP, &controller.enroll("B1"));
        Self { controller, branch, internet }
    }

    #[track_caller]
    fn rescue(&self) {
        self.branch.crash("app", 4);
        self.controller.until_listed("B1", |listed| {
            listed["alarms"].as_array().unwrap().contains(&json!(MAINTENANCE))
        });
    }

    #[track_caller]
    fn assert_shell_carries_bulk(&self) {
        sh("head -c 100000 /dev/urandom >/run/lab/sent");
        let mut ssh = self.controller.ssh("B1", "cat");
        ssh.stdin(std::fs::File::open(path("sent")).unwrap());
        assert!(ssh.output().unwrap().stdout == std::fs::read(path("sent")).unwrap());
    }
}

fn ignore_pings(host: &Host) {
    host.sh("echo 1 >/proc/sys/net/ipv4/icmp_echo_ignore_all");
}

/// Waits for a warning that starts with [`CAUSE`]. A failed drill's warning does not count, since
/// it has the same words further on.
#[track_caller]
fn until_packets_are_small(branch: &Branch) -> Status {
    branch.until("the warning", |status| {
        status.0["warnings"].to_string().contains(&format!("\"{CAUSE}"))
    })
}

fn directions() -> Vec<String> {
    ["iifname port0", "oifname port0"].map(|side| format!("{side} {LARGE_UDP}")).into()
}

#[track_caller]
fn assert_drill_names_the_path(branch: &Branch) {
    let drill = branch.vsup("drill --json");
    let report: Value = serde_json::from_str(&drill.out).unwrap();
    assert!(drill.code == 1 && report["login"] == "blocked", "{drill:?}");
    assert!(report["failure"]["cause"].as_str().unwrap().contains(CAUSE), "{drill:?}");
}

#[test]
fn a_drill_and_a_rescue_leave_a_narrow_path_for_tls() {
    let cases = || [directions(), vec!["meta length > 1100 drop".into()]].concat();
    labs(cases, |rule| {
        let site = Site::new(TLS, rule);
        let before = network_state();
        assert_eq!(site.branch.drill()["login"], "proven");
        assert_eq!(site.branch.journal_with("drill passed").matches("tunnel up").count(), 1);

        site.rescue();
        site.branch.until("TLS", |status| status.tunnel("carrier") == "tls");
        site.controller.until_listed("B1", |listed| listed["carrier"] == "tls");
        site.assert_shell_carries_bulk();
        site.branch.journal_with(CAUSE);
        site.branch.leave_maintenance();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_check_in_with_a_certificate_proves_its_shell_over_tls() {
    lab(|| {
        let site = Site::new(&format!("{TLS}auth: certificate\ncheck_in: 10s\n"), LARGE_UDP);
        site.internet.filter("meta l4proto tcp counter");
        site.controller.until_listed("B1", |listed| listed["rescuable"] == true);
        assert!(!site.internet.router.sh("nft list table ip lab").contains("packets 0 "));
        assert!(site.controller.alarm_log().is_empty());
    });
}

#[test]
fn a_handshake_that_stalls_gives_way_within_the_drill() {
    lab(|| {
        // IKE_AUTH is exchange 35.
        let site = Site::new(TLS, "udp dport 4500 @th,64,32 0 @th,240,8 35 drop");
        site.internet.filter("udp dport 500 drop");
        assert_eq!(site.branch.drill()["login"], "proven");
    });
}

#[test]
fn with_no_better_path_no_shell_is_proven_and_a_rescue_gets_one_with_small_packets() {
    labs(directions, |rule| {
        let mut site = Site::new("", rule);
        let before = network_state();
        assert_drill_names_the_path(&site.branch);
        site.controller.until_listed("B1", |listed| listed.to_string().contains(CAUSE));
        site.branch.until("the close", |status| status.tunnel("state") == "off");

        site.rescue();
        let charon = site.branch.charon_pid();
        until_packets_are_small(&site.branch);
        site.assert_shell_carries_bulk();
        let (mut operator, mut appliance) =
            site.controller.host.connect_to_branch(site.branch.tunnel_up());
        operator.write_all(&[1; 5000]).unwrap();
        appliance.read_exact(&mut [0; 5000]).unwrap();
        appliance.write_all(&[1; 5000]).unwrap();
        operator.read_exact(&mut [0; 5000]).unwrap();
        drop((operator, appliance));

        // The next vsup must not take the small packets for proof.
        site.branch.end(SIGKILL);
        site.branch.start();
        until_packets_are_small(&site.branch);
        assert_eq!(site.branch.charon_pid(), charon);

        site.branch.leave_maintenance();
        site.internet.heal();
        assert_eq!(site.branch.drill()["login"], "proven");
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_path_that_is_mended_under_its_tunnel_gets_full_size_packets_again() {
    lab(|| {
        let site = Site::new("", LARGE_UDP);
        site.rescue();
        until_packets_are_small(&site.branch);
        site.internet.heal();
        site.branch.until_within(4 * TIMEOUT, "the next probe", |status| !status.warns(CAUSE));
        assert!(!sh("ip route show table all").contains("576"));
    });
}

#[test]
fn a_check_in_over_a_narrow_path_says_that_the_branch_is_not_rescuable() {
    lab(|| {
        let site = Site::new("check_in: 20s\n", LARGE_UDP);
        let listed = site.controller.until_listed("B1", |listed| listed["version"].is_string());
        assert!(listed["rescuable"] == false && listed.to_string().contains(CAUSE), "{listed}");
    });
}

#[test]
fn a_stock_responder_shows_a_narrow_path_by_ping_or_by_its_intake() {
    let cases = || {
        let cases = ["out, by ping", "in, by ping", "out, by HTTP", "out, with no namespace"];
        cases.map(String::from).into()
    };
    labs(cases, |case| {
        let internet = Internet::new();
        let (_responder, sink) = internet.staging();
        if case.contains("HTTP") {
            ignore_pings(&internet.controller);
        }
        let mut branch = Branch::new(Branch::APP);
        branch.import(&snapshot_over(&[STATIC_WAN]));
        if case.contains("namespace") {
            branch.start_as(&mut without_namespaces(&branch, "run"));
        } else {
            branch.start();
        }
        branch.drill();
        internet.filter(&directions()[usize::from(case.starts_with("in"))]);
        assert_drill_names_the_path(&branch);
        assert!(sink.posts().iter().all(|post| post.json()["alarm"].is_string()));
    });
}

#[test]
fn a_narrow_wan_gives_way_to_another_with_ipv6_inside() {
    lab(|| {
        let internet = Internet::new();
        internet.controller.sh("ip addr add 2001:db8:f::1/128 dev lo nodad");
        let config = Responder::sample().replace("10.255.0.0/24", "2001:db8:f::/64");
        let config = config.replace("10.255.1.0/24", "2001:db8:e::/112");
        let _responder = Responder::with(&internet.controller, &config);
        let sink = Sink::start(&internet.controller, "[2001:db8:f::1]:8470");
        internet.filter(&directions()[1]);
        let snapshot = snapshot_over(&[STATIC_WAN, WAN1]).replace("10.255.0.1", "[2001:db8:f::1]");
        let branch =
            Branch::in_maintenance(&snapshot.replace("10.255.0.0/24", "'2001:db8:f::/64'"));
        sink.got(MAINTENANCE, "raised");
        branch.until("wan1", |status| {
            (status.tunnel("state"), status.tunnel("wan")) == ("up", "wan1")
        });
    });
}

#[test]
fn a_rescue_returns_to_its_narrow_path_when_the_other_refuses_it() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let _refusing =
            Responder::with(&internet.router, &Responder::sample().replace(KEY, "other"));
        internet.filter(LARGE_UDP);
        let other =
            "  - {address: 198.51.100.1, id: staging@example.net, subnets: [10.255.0.0/24]}\n";
        let branch = Branch::in_maintenance(&format!("{SNAPSHOT}{other}wans: [{STATIC_WAN}]"));
        sink.got(MAINTENANCE, "raised");
        let status = until_packets_are_small(&branch);
        assert_eq!(status.tunnel("controller"), "192.0.2.1");
        branch.journal_with("authentication failed");
        responder.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn a_dead_intake_is_not_taken_for_a_narrow_path() {
    let cases = || ["refuses", "hangs", "is filtered"].map(String::from).into();
    labs(cases, |case| {
        let host = controller_host();
        let _responder = Responder::start(&host);
        ignore_pings(&host);
        let listen = || host.within(|| std::net::TcpListener::bind("10.255.0.1:8470")).unwrap();
        let _listener = (case == "hangs").then(listen);
        if case == "is filtered" {
            host.sh(
                "nft 'add table ip lab; add chain ip lab in { type filter hook input priority 0; }
                          add rule ip lab in tcp dport 8470 drop'",
            );
        }
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        let drill = branch.vsup("drill");
        assert!(drill.out.ends_with("failed at step alarm\n"), "{drill:?}");
        assert!(!branch.status().warns(CAUSE) && !sh("ip route show table all").contains("576"));
    });
}
