//! A branch answers the NOC, and opens only the intake and what `management.allow` lists.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Header, Icmpv4Type, PacketBuilder, TcpHeader};
use nix::sys::signal::{SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::json;
use socket2::{Domain, Protocol, Socket, Type};

use crate::rig::*;
use crate::several_controllers::HUB;

const NOT_ENFORCED: &str = "management.allow is not enforced";
const LIST: &str = "nft --stateless list ruleset";
/// The port that [`assert_fenced`] aims at. Nothing allows it.
const CLOSED: u16 = 5432;
const GRE: i32 = 47;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn with_management(more: &str) -> String {
    Controller::MAIN.replace("/18}", &format!("/18, {more}}}"))
}

fn socket(on: Host, kind: Type, protocol: i32, source: SocketAddr) -> Socket {
    let open = || Socket::new(Domain::for_address(source), kind, Some(Protocol::from(protocol)));
    let socket = on.within(open).unwrap();
    socket.bind(&source.into()).unwrap();
    socket
}

/// Opens a connection from the lab's branch to a new listener. Returns the branch's end first.
#[track_caller]
fn open_from_branch(source: IpAddr, host: Host, target: SocketAddr) -> (TcpStream, TcpStream) {
    let listener = host.within(|| TcpListener::bind(target)).unwrap();
    let client = socket(Host::BRANCH, Type::STREAM, libc::IPPROTO_TCP, (source, 0).into());
    client.connect_timeout(&target.into(), TIMEOUT).unwrap();
    let mut ends = (client.into(), listener.accept().unwrap().0);
    pass(&mut ends.0, &mut ends.1);
    ends
}

#[track_caller]
fn pass(from: &mut TcpStream, to: &mut TcpStream) {
    from.write_all(b"!").unwrap();
    to.set_read_timeout(Some(TIMEOUT)).unwrap();
    to.read_exact(&mut [0]).unwrap();
}

/// Counts the packets that match on either side of the fence, in a table of the test's own.
struct Counters(Host);

impl Counters {
    fn start(controller: Host, matching: &str) -> Self {
        controller.sh(&format!(
            "nft 'add table inet lab; delete table inet lab; table inet lab {{
                chain arrived {{ type filter hook prerouting priority -300; {matching} counter; }}
                chain passed {{ type filter hook prerouting priority 0; {matching} counter; }}
            }}'"
        ));
        Self(controller)
    }

    fn count(&self, chain: &str) -> usize {
        let script = format!(r"nft list chain inet lab {chain} | grep -oP 'packets \K\d+'");
        self.0.sh(&script).trim().parse().unwrap()
    }

    /// Waits until `sent` packets have arrived, and returns how many have passed the fence.
    #[track_caller]
    fn passed_of(&self, sent: usize) -> usize {
        until("the packets to reach the controller", || self.count("arrived") >= sent);
        self.count("passed")
    }
}

/// Sends packets of each kind from `source` on `sender`. Returns how many get past `controller`'s fence.
#[track_caller]
fn passed_from(sender: Host, source: IpAddr, controller: Host, target: IpAddr) -> usize {
    let (family, icmp, echo_request, echo_reply) = match source {
        IpAddr::V4(_) => ("ip", libc::IPPROTO_ICMP, 8, 0),
        IpAddr::V6(_) => ("ip6", libc::IPPROTO_ICMPV6, 128, 129),
    };
    // The branch's own traffic has another class of service.
    let counters = Counters::start(controller, &format!("{family} saddr {source} {family} dscp 1"));
    let mut packets = Vec::new();
    for source_port in [22, 8422, 8470, 40000] {
        for (syn, ack) in [(true, false), (false, true), (true, true), (false, false)] {
            let mut segment = TcpHeader::new(source_port, CLOSED, 1, 1000);
            segment.syn = syn;
            segment.ack = ack;
            let checksum = match (source, target) {
                (IpAddr::V4(from), IpAddr::V4(to)) => {
                    segment.calc_checksum_ipv4_raw(from.octets(), to.octets(), &[])
                }
                (IpAddr::V6(from), IpAddr::V6(to)) => {
                    segment.calc_checksum_ipv6_raw(from.octets(), to.octets(), &[])
                }
                _ => panic!("the families differ"),
            };
            segment.checksum = checksum.unwrap();
            packets.push((libc::IPPROTO_TCP, segment.to_bytes().to_vec()));
        }
        // The intake's port is open only to TCP.
        for port in [CLOSED, 8470] {
            let header = [source_port, port, 8, 0].map(u16::to_be_bytes);
            packets.push((libc::IPPROTO_UDP, header.concat()));
        }
    }
    for kind in [echo_request, echo_reply] {
        packets.push((icmp, vec![kind, 0, !kind, 0xff, 0, 0, 0, 0]));
    }
    packets.push((GRE, vec![0, 0, 8, 0]));
    for (protocol, packet) in &packets {
        let raw = socket(sender, Type::RAW, *protocol, (source, 0).into());
        match source {
            IpAddr::V4(_) => raw.set_tos_v4(4).unwrap(),
            IpAddr::V6(_) => raw.set_tclass_v6(4).unwrap(),
        }
        raw.send_to(packet, &SocketAddr::new(target, 0).into()).unwrap();
    }
    counters.passed_of(packets.len())
}

#[track_caller]
fn assert_fenced(source: IpAddr, controller: &Controller, target: &str) {
    assert_eq!(passed_from(Host::BRANCH, source, controller.host, ip(target)), 0);
}

fn reload(controller: &Controller, config: &str) {
    let starts = || read(&format!("{}.out", controller.host.name)).matches("is controller").count();
    let before = starts();
    controller.configure(config);
    signal(controller.pid(), SIGHUP);
    until("the reload", || starts() > before);
}

#[test]
fn a_branch_answers_the_noc_and_opens_only_what_is_allowed() {
    let families = || vec!["IPv4".into(), "IPv6".into()];
    labs(families, |family| {
        let [intake, pool, network, router, server] = match family {
            "IPv4" => ["10.255.0.1", "10.255.64.0/18", "10.1.1.0/24", "10.1.1.1", "10.1.1.5"],
            _ => [
                "2001:db8:f::1",
                "2001:db8:e::/64",
                "2001:db8:1::/64",
                "2001:db8:1::1",
                "2001:db8:1::5",
            ],
        };
        let switch = Switch::new();
        let host = switch.host("main", 1);
        let noc = Host::new("noc");
        host.wire("inside", &noc, "eth0");
        let length = if family == "IPv4" { "24" } else { "64 nodad" };
        host.sh(&format!(
            "ip addr add {router}/{length} dev inside
             sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1"
        ));
        noc.sh(&format!(
            "ip addr add {server}/{length} dev eth0; ip route add {pool} via {router}"
        ));
        let web = SocketAddr::new(ip(server), 443);
        let names = SocketAddr::new(ip(server), CLOSED + 1);
        let config = format!(
            "id: staging@example.net\naddress: 192.0.2.1\nmanagement: {{address: '{intake}', \
             pool: '{pool}', subnets: ['{network}'], allow: ['{web}', 'udp://{names}']}}\n"
        );
        let controller = Controller::started(host, &(config + &operator_login()));
        let branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();

        for target in [intake, router, server] {
            assert_fenced(address, &controller, target);
        }

        let (mut client, mut served) = open_from_branch(address, noc, web);
        pass(&mut served, &mut client);
        let resolver = noc.within(|| UdpSocket::bind(names)).unwrap();
        resolver.set_read_timeout(Some(TIMEOUT)).unwrap();
        let box_socket = UdpSocket::bind((address, 0)).unwrap();
        box_socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        box_socket.send_to(b"?", names).unwrap();
        resolver.recv(&mut [0]).unwrap();

        // An entry opens its port on one address, for one protocol.
        let counters = Counters::start(host, "udp dport { 443, 5433 }");
        box_socket.send_to(b"?", web).unwrap();
        box_socket.send_to(b"?", (ip(router), names.port())).unwrap();
        assert_eq!(counters.passed_of(2), 0);

        for caller in [noc, host] {
            caller.connect_to_branch(address);
            // A large IPv4 ping travels in fragments. The IPv6 ping stays small, since no IPv6
            // sender makes fragments as small as the tunnel needs.
            let size = if address.is_ipv4() { 3000 } else { 1000 };
            caller.sh(&format!("ping -c1 -w40 -M dont -s {size} {address}"));
            let poller = caller.within(|| UdpSocket::bind("[::]:0")).unwrap();
            poller.set_read_timeout(Some(TIMEOUT)).unwrap();
            poller.send_to(b"?", box_socket.local_addr().unwrap()).unwrap();
            box_socket.send_to(b"!", box_socket.recv_from(&mut [0]).unwrap().1).unwrap();
            poller.recv(&mut [0]).unwrap();
        }
        assert_eq!(finish(&mut controller.ssh("A", "id -u")).succeeded(), "0\n");
    });
}

#[test]
fn the_fence_stands_through_a_crash_and_reloads_and_goes_with_a_clean_stop() {
    lab(|| {
        let login = operator_login();
        let allowing = with_management("allow: 10.255.0.1:443") + &login;
        let switch = Switch::new();
        let mut controller = Controller::started(switch.host("main", 1), &allowing);
        let branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();
        let mut shell = Login::of(&mut controller.ssh("A", "cat"));
        let web = "10.255.0.1:443".parse().unwrap();
        let (mut client, _served) = open_from_branch(address, controller.host, web);

        let counters = Counters::start(controller.host, &format!("udp dport {CLOSED}"));
        let steady = format!(
            "while sleep 0.002; do echo; done | socat -u - UDP-SENDTO:10.255.0.1:{CLOSED},bind={address}"
        );
        let _sender = Process::start("sender", Host::BRANCH.command("sh").args(["-c", &steady]));
        let passed_of_more = || counters.passed_of(counters.count("arrived") + 50);
        controller.end(SIGKILL);
        assert_eq!(passed_of_more(), 0);
        controller.start();
        for _ in 0..3 {
            assert_eq!(passed_of_more(), 0);
            reload(&controller, &allowing);
        }

        // An entry that is taken out ends its open connections too.
        reload(&controller, &(Controller::MAIN.to_owned() + &login));
        until("the new fence", || !controller.host.sh(LIST).contains("443"));
        assert_eq!(passed_of_more(), 0);
        let counters = Counters::start(controller.host, "tcp dport 443");
        client.write_all(b"!").unwrap();
        assert_eq!(counters.passed_of(1), 0);
        shell.assert_alive();

        controller.end(SIGTERM);
        assert_eq!(controller.host.sh("nft list tables"), "table inet lab\n");
    });
}

#[test]
fn the_fence_comes_back_by_itself_and_cuts_what_was_opened_without_it() {
    lab(|| {
        let (controller, _switch) = Controller::main(&operator_login());
        let host = controller.host;
        let branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();
        let mut shell = Login::of(&mut controller.ssh("A", "cat"));
        let whole = host.sh(LIST);
        for damage in [
            "nft flush ruleset",
            "nft flush table inet vsup-controller",
            "nft flush set inet vsup-controller branches4",
            "nft insert rule inet vsup-controller from_branch accept",
            "nft 'add table inet vsup-controller { flags dormant; }'",
            "for _ in $(seq 40); do nft flush ruleset; done",
        ] {
            host.sh(damage);
            until(damage, || host.sh(LIST) == whole);
            shell.assert_alive();
        }
        assert_fenced(address, &controller, "10.255.0.1");

        // A change to the host's other tables is no reason to load the fence again.
        let loads = || read("main.out").matches("loading it again").count();
        let before = loads();
        host.sh("nft add table inet other; nft delete table inet other");
        controller.branches();
        assert_eq!(loads(), before);

        signal(controller.pid(), SIGSTOP);
        host.sh("nft flush ruleset");
        assert_eq!(passed_from(Host::BRANCH, address, host, ip("10.255.0.1")), 27);
        let sshd = "10.255.0.1:22".parse().unwrap();
        let (mut client, mut served) = open_from_branch(address, host, sshd);
        let (mut from_noc, mut on_branch) = host.connect_to_branch(address);
        signal(controller.pid(), SIGCONT);
        until("the fence", || host.sh(LIST).contains("from_branch"));

        // The server speaks first, which must not make it the caller.
        let counters = Counters::start(host, "tcp dport 22");
        served.write_all(b"!").unwrap();
        pass(&mut from_noc, &mut on_branch);
        pass(&mut on_branch, &mut from_noc);
        client.write_all(b"!").unwrap();
        assert_eq!(counters.passed_of(2), 0);
    });
}

#[test]
fn an_address_outside_the_pool_is_fenced_too() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        // The running controller has yet to read the pool that `enroll` uses.
        controller.configure(&Controller::MAIN.replace("64.0/18", "128.0/24"));
        let branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();
        assert_eq!(address, ip("10.255.128.1"));
        assert_fenced(address, &controller, "10.255.0.1");

        // The next controller has another pool, and cannot reach charon to end the old tunnel.
        controller.end(SIGKILL);
        sh("rm /run/lab/main/run/charon/vici");
        controller.configure(&Controller::MAIN.replace("64.0/18", "200.0/24"));
        controller.start();
        until("the new fence", || controller.host.sh(LIST).contains("10.255.200.0/24"));
        assert_fenced(address, &controller, "10.255.0.1");
    });
}

#[test]
fn a_hub_fences_its_branches_and_is_fenced_by_the_main_controller() {
    lab(|| {
        let (main, hub, branch, _switch) = spoke_behind_a_hub();
        assert_fenced(branch.tunnel_up(), &hub, "10.254.0.1");
        assert_eq!(passed_from(hub.host, ip("10.255.64.1"), main.host, ip("10.255.0.1")), 0);
        assert_eq!(finish(&mut main.ssh("SPOKE", "id -u")).succeeded(), "0\n");
    });
}

#[test]
fn a_login_through_a_hub_outlasts_an_error_in_accepting_the_next() {
    lab(|| {
        let (main, hub, _branch, _switch) = spoke_behind_a_hub();
        let mut open = Login::of(&mut main.ssh("SPOKE", "cat"));
        let limit_files =
            |count: u32| sh(&format!("prlimit --pid {} --nofile={count}:", hub.pid()));
        limit_files(3);
        let mut next = Process::start("next", &mut main.ssh("SPOKE", "true"));
        until("the error", || {
            let log = read("hub.out");
            log.lines().any(|line| line.contains("login") && line.contains("Too many open files"))
        });
        open.assert_alive();
        limit_files(1024);
        assert!(next.wait(TIMEOUT).success());
        open.assert_alive();
    });
}

fn spoke_behind_a_hub() -> (Controller, Controller, Branch, Switch) {
    let (main, switch) = Controller::main("");
    write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
    let hub = Controller::started(switch.host("hub", 3), &(HUB.to_owned() + &operator_login()));
    let branch = hub.called_by("SPOKE", Host::BRANCH);
    main.until_listed("SPOKE", |listed| listed["alarms"] == json!([MAINTENANCE]));
    (main, hub, branch, switch)
}

#[test]
fn without_nft_a_rescue_goes_on_and_the_controller_says_so_until_it_can_fence() {
    lab(|| {
        sh("mount --bind /dev/null /usr/sbin/nft");
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        controller.host.connect_to_branch(branch.tunnel_up());
        let check = || {
            let mut vsup = controller.host.command("vsup");
            finish(vsup.args(["check", "--config", "/run/lab/main/controller.yaml"])).err
        };
        for said in
            [read("main.out"), check(), controller.vsup("branches").err, controller.web("/")]
        {
            assert!(said.contains(NOT_ENFORCED) && said.contains("install nftables"), "{said}");
        }
        assert!(controller.web("/metrics").contains("vsup_controller_warnings 1\n"));

        // Put the real nft back, but without the right to change the firewall.
        sh("umount /usr/sbin/nft; cp /usr/sbin/nft /run/lab/nft
            printf '#!/bin/sh\\nexec setpriv --bounding-set -net_admin /run/lab/nft \"$@\"' >/run/lab/weak
            chmod +x /run/lab/weak; mount --bind /run/lab/weak /usr/sbin/nft");
        until("nft's own words", || controller.vsup("branches").err.contains("not permitted"));
        assert!(check().contains("not permitted"));

        sh("umount -l /usr/sbin/nft");
        until("the warning to end", || controller.vsup("branches").err.is_empty());
        assert!(!check().contains(NOT_ENFORCED));
        assert_fenced(branch.tunnel_up(), &controller, "10.255.0.1");
    });
}

#[test]
fn a_second_controller_on_the_host_leaves_the_fence_alone() {
    lab(|| {
        let (first, _switch) = Controller::main("");
        let branch = first.called_by("A", Host::BRANCH);
        let list = || first.host.sh("nft --stateless --handle list ruleset");
        let before = list();
        sh("ln -s main /run/netns/second");
        let config = Controller::MAIN.replace("10.255.0.1", "10.255.0.2") + "web: off\n";
        let mut second = Controller::started(Host { name: "second" }, &config);
        until("its complaint", || second.vsup("branches").err.contains("cannot use UDP port 500"));
        second.end(SIGTERM);
        assert_eq!(list(), before);
        assert_fenced(branch.tunnel_up(), &first, "10.255.0.1");
        first.host.connect_to_branch(branch.tunnel_up());
    });
}

#[test]
fn the_hosts_own_network_and_rules_work_beside_the_fence() {
    lab(|| {
        let (controller, switch) = Controller::main("");
        let host = controller.host;
        let branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();

        // A neighbour whose address is in the pool is no branch, unless a tunnel leads to that address.
        let neighbour = switch.host("neighbour", 66);
        neighbour.sh(&format!(
            "ip addr add 10.255.100.2/24 dev wan0; ip addr add {address} dev wan0
             ip route add 10.255.0.1 via 192.0.2.1"
        ));
        host.sh("ip addr add 10.255.100.1/24 dev wan0");
        neighbour.sh("ping -c1 -w40 10.255.100.1");
        assert_eq!(passed_from(neighbour, address, host, ip("10.255.0.1")), 0);

        host.sh("nft 'table inet host {
            chain in { type filter hook prerouting priority raw; notrack; }
            chain out { type filter hook output priority raw; notrack; }
        }'");
        host.connect_to_branch(address);
        host.sh(&format!("ping -c1 -w40 {address}"));
        let counters = Counters::start(host, "tcp dport 22");
        let client = socket(Host::BRANCH, Type::STREAM, libc::IPPROTO_TCP, (address, 0).into());
        let sshd: SocketAddr = "10.255.0.1:22".parse().unwrap();
        client.connect_timeout(&sshd.into(), Duration::from_millis(100)).unwrap_err();
        assert_eq!(counters.passed_of(1), 0);
    });
}

#[test]
fn a_branch_may_report_errors_only_about_what_was_sent_to_a_branch() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();
        let poller = controller.host.within(|| UdpSocket::bind("10.255.0.1:5000")).unwrap();
        let _listener = UdpSocket::bind("0.0.0.0:5001").unwrap();
        for (polled, passes) in [([192, 0, 2, 100], 0), ([10, 255, 64, 1], 1)] {
            poller.send_to(b"", SocketAddr::from((polled, 5001))).unwrap();
            let mut quoted = Vec::new();
            let datagram = PacketBuilder::ipv4([10, 255, 0, 1], polled, 64).udp(5000, 5001);
            datagram.write(&mut quoted, &[]).unwrap();
            let unreachable = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Host);
            let header = Icmpv4Header::with_checksum(unreachable, &quoted).to_bytes();
            let counters = Counters::start(controller.host, "icmp code host-unreachable");
            let raw = socket(Host::BRANCH, Type::RAW, libc::IPPROTO_ICMP, (address, 0).into());
            let target = SocketAddr::new(ip("10.255.0.1"), 0);
            raw.send_to(&[&header[..], &quoted].concat(), &target.into()).unwrap();
            assert_eq!(counters.passed_of(1), passes);
        }
    });
}

#[test]
fn an_entry_that_could_not_work_is_refused() {
    lab(|| {
        let controller = Controller::new(Host::BRANCH, "");
        for (entry, cause) in [
            ("198.51.100.7:443", "add its network to management.subnets"),
            ("'[2001:db8::7]:443'", "add its network to management.subnets"),
            ("10.255.64.9:22", "no tunnel leads to 10.255.64.9"),
            ("10.255.0.1", "not an IP address with a port"),
            ("10.255.0.1:0", "not an IP address with a port"),
            ("noc.example.net:443", "not an IP address with a port"),
            ("sctp://10.255.0.1:9", "not an IP address with a port"),
        ] {
            controller.configure(&with_management(&format!("allow: [{entry}]")));
            controller.vsup("branches").refused(78, cause);
        }
    });
}
