//! Only vsup may speak as the branch, with or without a namespace.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::SIGKILL;
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::rescue_namespace::without_namespaces;
use crate::rig::*;
use crate::several_controllers::HUB;

const NOBODY: u32 = 65534;
const ROOT: u32 = 0;
const NO_NAMESPACE: &str = "no namespace";

fn both_ways() -> Vec<String> {
    vec!["a namespace".into(), NO_NAMESPACE.into()]
}

fn rescued(case: &str, snapshot: &str) -> Branch {
    let mut branch = Branch::new(Branch::APP);
    branch.import(snapshot);
    start(case, &mut branch);
    branch.vsup("maintenance enter").succeeded();
    branch
}

fn start(case: &str, branch: &mut Branch) {
    if case.contains(NO_NAMESPACE) {
        branch.start_as(&mut without_namespaces(branch, "run"));
    } else {
        branch.start();
    }
}

/// `options` are socat's.
fn connects(host: &Host, user: u32, target: SocketAddr, options: &str) -> bool {
    let mut socat = host.command("setpriv");
    socat.args([&format!("--reuid={user}"), "socat", "-u", "/dev/null"]);
    finish(socat.arg(format!("TCP:{target},connect-timeout=2{options}"))).code == 0
}

fn bound_to(address: IpAddr) -> String {
    format!(",bind={}", SocketAddr::new(address, 0))
}

/// The device by which the box's packets enter the tunnel.
fn tunnel_device() -> String {
    let names = sh("ip -br link | grep -oE '^(vsup-rescue|ipsec0)' || echo wan0");
    names.trim().to_owned()
}

#[track_caller]
fn assert_closed_to_all(address: IpAddr, intake: SocketAddr) {
    let bound = bound_to(address);
    // The kernel sends from such a socket even where its rules leave no route.
    let on_device = format!("{bound},so-bindtodevice={}", tunnel_device());
    for (user, options) in [(NOBODY, &bound), (ROOT, &bound), (NOBODY, &on_device)] {
        assert!(
            !connects(&Host::BRANCH, user, intake, options),
            "{user} reached {intake}{options}"
        );
    }
}

#[test]
fn a_local_users_check_in_is_refused_and_clears_no_alarm() {
    labs(both_ways, |case| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let branch = rescued(case, &controller.enroll("B1"));
        let address = branch.tunnel_up();
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));

        let report = json!({"version": "0", "interval": "2s", "services": {}, "login": "proven"});
        let check_in = json!({"report": report, "alarms": [], "epoch": "forged", "seq": 99, "is_trial": false});
        let mut curl = Host::BRANCH.command("curl");
        curl.args(["-sS", "--noproxy", "*", "-m", "5", "--interface", &address.to_string()]);
        curl.args(["-d", &check_in.to_string(), "http://10.255.0.1:8470/v1/check-ins"]);
        let posted = finish(curl.uid(NOBODY).gid(NOBODY));
        assert_eq!((posted.code, &*posted.out), (7, ""), "{posted:?}");

        controller.hear("B1", 1);
        assert!(!controller.alarm_log().concat().contains("alarmSeverity=cleared"));
    });
}

#[test]
fn every_intake_is_closed_to_the_box_and_all_else_stays_open() {
    let cases = || {
        let families = |way| [format!("IPv4, {way}"), format!("IPv6, {way}")];
        both_ways().into_iter().flat_map(families).collect()
    };
    labs(cases, |case| {
        let (prefix, subnet, pool) = if case.contains("IPv6") {
            ("2001:db8:f::", "2001:db8:f::/64", "2001:db8:e::/112")
        } else {
            ("10.255.0.", "10.255.0.0/24", "10.255.1.0/24")
        };
        let at = |host, port| SocketAddr::new(format!("{prefix}{host}").parse().unwrap(), port);
        let [own, peers, spares] = [at(1, 8470), at(2, 80), at(3, 9000)];
        let bystanders = [at(1, 80), at(4, 8470)];
        let host = controller_host();
        for number in 1..=4 {
            host.sh(&format!("ip addr replace {prefix}{number} dev lo"));
        }
        let config = Responder::sample().replace("10.255.0.0/24", subnet);
        let _responder = Responder::with(&host, &config.replace("10.255.1.0/24", pool));
        let sink = Sink::start(&host, &own.to_string());
        let listen = |address| host.within(|| TcpListener::bind(address)).unwrap();
        let _listeners = [peers, spares, bystanders[0], bystanders[1]].map(listen);

        let head = SNAPSHOT.split("  - address").next().unwrap();
        let entry = |number: u8, intake: SocketAddr| {
            format!(
                "  - {{address: 192.0.2.{number}, id: staging@example.net, subnets: ['{subnet}'], \
                 alarm_url: 'http://{intake}/v1/alarms'}}\n"
            )
        };
        let before = network_state();
        let mut branch = rescued(case, &format!("{head}{}{}", entry(1, own), entry(8, peers)));
        let address = sink.got(MAINTENANCE, "raised").from;
        write("spare.yaml", format!("{head}{}", entry(9, spares)));
        branch.vsup("snapshot import /run/lab/spare.yaml --name spare").succeeded();
        let bound = bound_to(address);
        until("the new intake to be closed", || !connects(&Host::BRANCH, ROOT, spares, &bound));

        // The kernel enforces the guard, so the guard must hold with vsup dead.
        branch.end(SIGKILL);
        for intake in [own, peers, spares] {
            assert_closed_to_all(address, intake);
        }
        for bystander in bystanders {
            assert!(connects(&Host::BRANCH, NOBODY, bystander, &bound), "{bystander}");
        }
        host.connect_to_branch(address);

        start(case, &mut branch);
        branch.leave_maintenance();
        sink.got(MAINTENANCE, "cleared");
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_controllers_intake_is_closed_although_the_snapshot_does_not_name_it() {
    labs(both_ways, |case| {
        let (responder, _sink) = staging();
        let branch = rescued(case, SNAPSHOT.split("    alarm_url").next().unwrap());
        responder.host.connect_to_branch(branch.tunnel_up());
        assert_closed_to_all(branch.tunnel_up(), "10.255.0.1:8470".parse().unwrap());
    });
}

#[test]
fn flushed_rules_or_policies_open_nothing_and_are_put_back() {
    labs(both_ways, |case| {
        let (_responder, sink) = staging();
        let mut branch = rescued(case, SNAPSHOT);
        let address = sink.got(MAINTENANCE, "raised").from;
        let intake = "10.255.0.1:8470".parse().unwrap();
        let guard = || sh("ip rule | grep dport; ip xfrm policy list action block");
        let whole = guard();

        let rules = "nft flush ruleset; ip rule del priority 208";
        for flush in [rules, "ip xfrm policy deleteall action block"] {
            branch.end(SIGKILL);
            sh(flush);
            assert!(!connects(&Host::BRANCH, NOBODY, intake, &bound_to(address)), "{flush}");
            if flush == rules {
                assert_closed_to_all(address, intake);
            }
            start(case, &mut branch);
            until("the guard", || sh("ip rule").contains("dport") && guard() == whole);
        }
    });
}

#[test]
fn there_is_no_gap_while_a_tunnel_comes_up_is_rebuilt_or_closes() {
    labs(both_ways, |case| {
        let (_responder, sink) = staging();
        let address = SocketAddr::from(([10, 255, 1, 1], 0));
        let intake = SocketAddr::from(([10, 255, 0, 1], 8470));
        let is_over = AtomicBool::new(false);
        let deadline = Instant::now() + 3 * TIMEOUT;
        // Returns how often it had the address, and how often it got through.
        let keep_trying = || {
            let mut tries = 0;
            let mut successes = 0;
            while !is_over.load(Ordering::SeqCst) && Instant::now() < deadline {
                let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
                if socket.bind(&address.into()).is_ok() {
                    let outcome = socket.connect_timeout(&intake.into(), Duration::from_millis(20));
                    tries += 1;
                    successes += usize::from(outcome.is_ok());
                }
                std::thread::sleep(Duration::from_micros(200));
            }
            (tries, successes)
        };
        std::thread::scope(|scope| {
            let trying = scope.spawn(keep_trying);
            let branch = rescued(case, SNAPSHOT);
            assert_eq!(sink.got(MAINTENANCE, "raised").from, address.ip());
            kill(branch.charon_pid());
            until("the loss", || branch.vsup("events").out.contains("tunnel lost"));
            branch.tunnel_up();
            branch.leave_maintenance();
            is_over.store(true, Ordering::SeqCst);
            let (tries, successes) = trying.join().unwrap();
            assert!(tries > 0 && successes == 0, "{successes} of {tries}");
        });
    });
}

#[test]
fn a_lan_that_the_box_masquerades_into_the_tunnel_does_not_reach_the_intake() {
    labs(both_ways, |case| {
        let (responder, sink) = staging();
        let _bystander = responder.host.within(|| TcpListener::bind("10.255.0.1:80")).unwrap();
        let lan = Host::new("lan");
        Host::BRANCH.wire("lan0", &lan, "eth0");
        lan.sh("ip addr add 203.0.113.9/24 dev eth0; ip route add default via 203.0.113.1");
        let _branch = rescued(case, SNAPSHOT);
        let address = sink.got(MAINTENANCE, "raised").from;
        sh(&format!(
            "ip addr add 203.0.113.1/24 dev lan0; echo 1 >/proc/sys/net/ipv4/ip_forward
             ip rule add iif lan0 lookup 8471 priority 100
             nft 'add table ip box; add chain ip box out {{ type nat hook postrouting priority 100; }}
                  add rule ip box out iifname lan0 snat to {address}'"
        ));
        until("the LAN's way in", || connects(&lan, ROOT, "10.255.0.1:80".parse().unwrap(), ""));
        assert!(!connects(&lan, ROOT, "10.255.0.1:8470".parse().unwrap(), ""));
    });
}

#[test]
fn a_user_on_a_hub_does_not_reach_the_main_controllers_intake() {
    lab(|| {
        let (main, switch) = Controller::main("");
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        let hub = Controller::started(switch.host("hub", 3), HUB);
        let _spoke = hub.called_by("SPOKE", Host::BRANCH);
        main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
        let intake = "10.255.0.1:8470".parse().unwrap();
        assert!(hub.host.sh("ip -br addr show vsup-upstream").contains("10.255.64.1/32"));
        for options in [",bind=10.255.64.1", ",bind=10.255.64.1,so-bindtodevice=vsup-upstream"] {
            assert!(!connects(&hub.host, NOBODY, intake, options), "{options}");
        }
    });
}

#[test]
fn a_local_user_takes_over_neither_the_login_nor_the_relay() {
    lab(|| {
        let (controller, _switch) = Controller::main(&operator_login());
        let squatter = TcpListener::bind("0.0.0.0:8422").unwrap();
        squatter.set_nonblocking(true).unwrap();
        let branch = controller.called_by("B1", Host::BRANCH);
        let inside = format!("nsenter --net --target {}", branch.charon_pid());
        sh(&format!(
            "{inside} nft 'add table ip lab; add chain ip lab in {{ type filter hook input priority 0; }}
                           add rule ip lab in iifname box udp dport 4500 counter'"
        ));
        // If this datagram arrived, the relay would take its sender for charon.
        let socket = Socket::from(UdpSocket::bind((branch.tunnel_up(), 0)).unwrap());
        socket.bind_device(Some(b"vsup-rescue")).unwrap();
        socket.send_to(b"hello", &SocketAddr::from(([127, 0, 0, 1], 4500)).into()).unwrap();

        assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");
        assert!(squatter.accept().is_err());
        assert!(sh(&format!("{inside} nft list table ip lab")).contains("packets 0 "));
    });
}
