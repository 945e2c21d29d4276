//! A site that lets no UDP out.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SIGHUP, SIGKILL};
use serde_json::json;

use crate::rig::*;

const CLOSE_THE_BOX: &str = "nft 'add table inet box
    add chain inet box input { type filter hook input priority 0; policy drop; }
    add chain inet box output { type filter hook output priority 0; policy drop; }'";
const PROXY_WAN: &str = "wans: [{interface: wan0, address: 198.51.100.7/24, \
                         gateway: 198.51.100.1, proxy: '198.51.100.1:3128'}]";

struct Site {
    controller: Controller,
    branch: Branch,
    internet: Internet,
}

impl Site {
    /// `wans` is added to the snapshot.
    fn new(address: &str, wans: &str) -> Self {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        sh("ip addr add 2001:db8:a::7/64 dev wan0 nodad; ip route add default via 2001:db8:a::1");
        internet.router.sh("nft 'add table inet site
            add chain inet site out { type filter hook forward priority 0; }
            add rule inet site out meta l4proto udp drop'");
        let config = Controller::MAIN.replace("192.0.2.1", address) + &operator_login();
        let controller = Controller::started(internet.controller, &(config + "tls_port: 443\n"));
        until("the TLS port", || controller.host.sh("ss -Hltn").contains(":443 "));
        let branch = Branch::with_snapshot(Branch::APP, &(controller.enroll("B1") + wans));
        Self { controller, branch, internet }
    }

    #[track_caller]
    fn gets_a_shell(&self, carrier: &str, seen_from: &str) {
        self.branch.crash("app", 3);
        self.branch.running("app");
        let killed = Instant::now();
        self.branch.crash("app", 1);
        let listed =
            self.controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_eq!(finish(&mut self.controller.ssh("B1", "id -u")).succeeded(), "0\n");
        assert_within(5., killed, Instant::now());
        assert_eq!(self.branch.status().tunnel("carrier"), carrier);
        assert_eq!([&listed["carrier"], &listed["address"]], ["tls", seen_from]);
    }

    #[track_caller]
    fn copies_ten_megabytes_each_way(&self) {
        sh("head -c 10000000 /dev/urandom >/run/lab/sent");
        let mut ssh = self.controller.ssh("B1", "cat >/run/lab/there; cat /run/lab/there");
        ssh.stdin(std::fs::File::open(path("sent")).unwrap());
        let back = ssh.output().unwrap().stdout;
        assert!(back == std::fs::read(path("sent")).unwrap(), "{} bytes came back", back.len());
    }
}

#[test]
fn with_all_udp_dropped_there_is_a_shell_and_udp_is_used_again_once_it_passes() {
    lab(|| {
        let site = Site::new("192.0.2.1", "");
        site.internet.filter("meta length > 1280 meta length < 1600 drop");
        let before = network_state();
        site.gets_a_shell("tls", "198.51.100.7");
        site.copies_ten_megabytes_each_way();
        assert!(site.branch.vsup("status").out.contains("tls, from 198.51.100.7"));
        assert!(site.controller.vsup("branches").out.contains("yes, tls from 198.51.100.7"));
        site.branch.leave_maintenance();
        assert_eq!(network_state(), before);

        site.internet.heal();
        site.branch.vsup("maintenance enter").succeeded();
        site.controller.until_listed("B1", |listed| {
            listed["carrier"] == "udp" && listed["address"] == "198.51.100.7"
        });
    });
}

#[test]
fn with_the_boxs_firewall_closed_too() {
    lab(|| {
        let site = Site::new("192.0.2.1", "");
        sh(CLOSE_THE_BOX);
        site.gets_a_shell("tls-beside", "198.51.100.7");
        site.internet.filter("numgen random mod 500 0 drop");
        site.copies_ten_megabytes_each_way();
    });
}

#[test]
fn over_ipv6_from_a_box_that_would_reset_what_it_does_not_know() {
    lab(|| {
        let site = Site::new("2001:db8:c::1", "");
        sh("nft 'add table inet box; add chain inet box output { type filter hook output priority 0; }
                 add rule inet box output tcp flags & (syn | ack) == syn tcp dport 443 drop'");
        site.gets_a_shell("tls-beside", "2001:db8:a::7");
    });
}

#[test]
fn through_a_proxy_that_alone_can_resolve_the_controller() {
    lab(|| {
        let site = Site::new(CONTROLLER_NAME, PROXY_WAN);
        let _dns = site.internet.serve("198.51.100.50");
        site.internet.add_rule(
            "filter hook input priority 0",
            "in",
            "iifname port0 meta l4proto udp drop",
        );
        let _proxy = site.internet.start_proxy("ConnectPort 443");
        site.gets_a_shell("tls", "192.0.2.254");
        site.copies_ten_megabytes_each_way();
        assert_eq!(site.branch.status().tunnel("proxy"), "198.51.100.1:3128");
        assert!(read("branch/run/swanctl/swanctl.conf").contains(CONTROLLER_NAME));

        site.branch.leave_maintenance();
        sh(CLOSE_THE_BOX);
        site.gets_a_shell("tls-beside", "192.0.2.254");
    });
}

#[test]
fn a_proxy_that_refuses_is_named() {
    lab(|| {
        let site = Site::new("192.0.2.1", PROXY_WAN);
        let _proxy = site.internet.start_proxy("ConnectPort 8443");
        let drill = site.branch.vsup("drill");
        assert!(drill.out.contains("the proxy 198.51.100.1:3128: it answered 403"), "{drill:?}");
    });
}

#[test]
fn a_middlebox_with_an_expired_certificate_of_its_own_does_not_stop_it() {
    lab(|| {
        let site = Site::new("192.0.2.1", "");
        sh("cd /run/lab; pki --gen --outform pem >box.pem
            pki --self --in box.pem --dn CN=middlebox --outform pem --dateform %F \\
                --not-before 2020-01-01 --not-after 2021-01-01 >cert.pem");
        let listen = "OPENSSL-LISTEN:4443,fork,cert=/run/lab/cert.pem,key=/run/lab/box.pem,\
                      verify=0,max-version=TLS1.2";
        let mut socat = site.internet.router.command("socat");
        let _box = Process::start("box", socat.args([listen, "OPENSSL:192.0.2.1:443,verify=0"]));
        let redirect = "iifname port0 tcp dport 443 redirect to 4443";
        site.internet.add_rule("nat hook prerouting priority dstnat", "in", redirect);
        until("the middlebox", || site.internet.router.sh("ss -Hltn").contains(":4443 "));
        site.gets_a_shell("tls", "192.0.2.254");
    });
}

#[test]
fn a_login_outlasts_a_killed_vsup_and_a_reloaded_controller() {
    lab(|| {
        let mut site = Site::new("192.0.2.1", "");
        site.gets_a_shell("tls", "198.51.100.7");
        let mut login = Login::of(&mut site.controller.ssh("B1", "cat"));
        let charon = site.branch.charon_pid();
        site.branch.end(SIGKILL);
        login.assert_alive();
        site.branch.start();
        site.branch.until("the adoption", |status| status.tunnel("carrier") == "tls");
        assert_eq!(site.branch.charon_pid(), charon);

        signal(site.controller.pid(), SIGHUP);
        until("a new tunnel", || !is_alive(charon));
        login.assert_alive();
    });
}

#[test]
fn a_large_controller_gives_a_branch_on_tls_its_address_and_revokes_it() {
    lab(|| {
        let site = Site::new("192.0.2.1", "");
        site.controller.enroll_many(200);
        site.gets_a_shell("tls", "198.51.100.7");
        site.controller.vsup("revoke B1").succeeded();
        site.branch.blocked_by("authentication failed");
    });
}

#[test]
fn a_thousand_idle_and_garbage_connections_delay_no_branch() {
    lab(|| {
        let site = Site::new("192.0.2.1", "");
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        // The flood comes from the branch's own address, as from behind one NAT. Each kind of
        // connection but the last stays open.
        let kinds: [&[u8]; 4] =
            [b"", b"\x16\x03\x01\x3f\xffhalf a hello", b"\x16", b"GET / HTTP/1.0\r\n\r\n"];
        let flood = || -> Vec<_> {
            let call = |number: usize| {
                let mut stream = TcpStream::connect("192.0.2.1:443").unwrap();
                let _ = stream.write_all(kinds[number % 4]);
                stream
            };
            (0..1000).map(call).collect()
        };
        let open =
            || site.controller.host.sh("ss -Htn state established sport 443").lines().count();
        let first = flood();
        until("the surplus to be closed", || (500..=512).contains(&open()));
        site.gets_a_shell("tls", "198.51.100.7");

        let mut login = Login::of(&mut site.controller.ssh("B1", "cat"));
        let charon = site.branch.charon_pid();
        for mut stream in first.into_iter().chain(flood()) {
            stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            let ended = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
        }
        login.assert_alive();
        assert_eq!((open(), site.branch.charon_pid()), (1, charon));
    });
}

#[test]
fn udp_that_loses_the_rest_of_the_handshake_gives_way_to_tls() {
    lab(|| {
        let site = Site::new("192.0.2.1", "");
        site.internet.heal();
        // IKE_AUTH is exchange 35.
        site.internet.filter("udp dport 4500 @th,240,8 35 drop");
        site.branch.vsup("maintenance enter").succeeded();
        site.controller.until_listed("B1", |listed| listed["carrier"] == "tls");
    });
}
