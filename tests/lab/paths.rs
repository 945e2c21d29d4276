//! The tunnel over awkward networks, and beside another strongSwan.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::rig::*;

#[track_caller]
fn transfer(mut from: &TcpStream, mut to: &TcpStream, length: usize) {
    let sent: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(length.div_ceil(251));
    let mut received = vec![0; sent.len()];
    from.set_write_timeout(Some(TIMEOUT)).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| from.write_all(&sent).unwrap());
        to.read_exact(&mut received).unwrap();
    });
    assert!(sent == received);
}

/// Makes the router drop packets over 1280 bytes, and all ICMP that would report the loss.
fn narrow_to_1280(internet: &Internet) {
    internet.filter("meta length > 1280 drop");
    internet.filter("ip protocol icmp drop");
}

#[test]
fn ten_megabytes_pass_a_nat_with_a_path_mtu_of_1280_and_no_icmp() {
    lab(|| {
        let internet = Internet::new();
        let (responder, _sink) = internet.staging();
        internet.add_rule("nat hook postrouting priority srcnat", "out", "masquerade random");
        narrow_to_1280(&internet);
        let branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        let (operator, appliance) = responder.host.connect_to_branch(branch.tunnel_up());
        assert!(responder.sas().contains("remote-host=192.0.2.254"));
        transfer(&operator, &appliance, 10_000_000);
        transfer(&appliance, &operator, 10_000_000);
    });
}

#[test]
fn a_controller_is_dialled_on_its_port() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let forward = "udp dport 14500 dnat to 192.0.2.1:4500";
        internet.add_rule("nat hook prerouting priority dstnat", "in", forward);
        internet.filter("ct status dnat accept");
        internet.filter("drop");
        let snapshot = snapshot_over(&[STATIC_WAN]);
        let branch = Branch::in_maintenance(
            &snapshot.replace("    subnets", "    port: 14500\n    subnets"),
        );
        sink.got(MAINTENANCE, "raised");
        responder.host.connect_to_branch(branch.tunnel_up());
        assert_eq!(branch.json("tunnel")["sa"]["remote"], "192.0.2.1 port 14500");
    });
}

#[test]
fn an_alarm_url_with_https_and_a_password_is_verified_and_gets_the_alarm() {
    lab(|| {
        let (responder, sink) = staging();
        sh("cd /run/lab; for name in ca other own; do pki --gen --type ecdsa --outform pem >$name.key; done
            for name in ca other; do pki --self --ca --in $name.key --dn CN=$name --outform pem >$name.pem; done
            pki --issue --cacert ca.pem --cakey ca.key --type priv --in own.key --dn CN=intake \
                --san 10.255.0.1 --flag serverAuth --outform pem >own.pem; cp other.pem trusted.pem");
        let listen = "OPENSSL-LISTEN:443,fork,verify=0,cert=/run/lab/own.pem,key=/run/lab/own.key";
        let _front = Process::start(
            "tls",
            responder.host.command("socat").args([listen, "TCP:10.255.0.1:8470"]),
        );
        let mut branch = Branch::new(Branch::APP);
        branch.import(&SNAPSHOT.replace("http://10.255.0.1:8470", "https://noc:p%40ss@10.255.0.1"));
        branch.start_as(branch.command("run").env("SSL_CERT_FILE", path("trusted.pem")));
        branch.vsup("maintenance enter").succeeded();
        branch.until("the refusal", |status| {
            status.0["alarms"].to_string().contains("UnknownIssuer")
        });

        sh("cp /run/lab/ca.pem /run/lab/trusted.pem");
        let headers = sink.got(MAINTENANCE, "raised").headers;
        assert_eq!(
            [&headers["authorization"], &headers["host"]],
            ["Basic bm9jOnBAc3M=", "10.255.0.1"]
        );
    });
}

fn call_home(outer_ipv6: bool, inner_ipv6: bool) {
    let internet = Internet::new();
    let mut config = Responder::sample();
    let mut intake = "10.255.0.1:8470";
    let mut snapshot = snapshot_over(&[STATIC_WAN]);
    if outer_ipv6 {
        let wan = "{interface: wan0, address: '2001:db8:a::7/64', gateway: '2001:db8:a::1'}";
        snapshot = snapshot_over(&[wan]).replace("192.0.2.1", "'2001:db8:c::1'");
    }
    if inner_ipv6 {
        internet.controller.sh("ip addr add 2001:db8:f::1/128 dev lo nodad");
        intake = "[2001:db8:f::1]:8470";
        config = config.replace("10.255.0.0/24", "2001:db8:f::/64");
        config = config.replace("10.255.1.0/24", "2001:db8:e::/112");
        snapshot = snapshot.replace("10.255.0.0/24", "'2001:db8:f::/64'");
        snapshot = snapshot.replace("10.255.0.1:8470", intake);
    }
    let responder = Responder::with(&internet.controller, &config);
    let sink = Sink::start(&internet.controller, intake);
    let before = network_state();

    let branch = Branch::in_maintenance(&snapshot);
    let address = branch.tunnel_up();
    assert_eq!((address.is_ipv6(), sink.got(MAINTENANCE, "raised").from), (inner_ipv6, address));
    let (operator, appliance) = responder.host.connect_to_branch(address);
    transfer(&operator, &appliance, 100_000);
    transfer(&appliance, &operator, 100_000);
    drop((operator, appliance));
    branch.leave_maintenance();
    assert_eq!(network_state(), before);
}

#[test]
fn ipv4_inside_ipv6() {
    lab(|| call_home(true, false));
}

#[test]
fn ipv6_inside_ipv4() {
    lab(|| call_home(false, true));
}

#[test]
fn ipv6_inside_ipv6() {
    lab(|| call_home(true, true));
}

#[test]
fn a_system_charon_on_ports_500_and_4500_keeps_its_own_tunnel() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        internet.configure_wan0("198.51.100.99");
        internet.router.sh("ip addr add 10.254.0.1/32 dev lo");
        let partner =
            Responder::with(&internet.router, &Responder::sample().replace("10.255.", "10.254."));
        let system = Responder::with(
            &Host::BRANCH,
            &format!(
                "connections {{\n office {{\n remote_addrs = 198.51.100.1\n vips = 0.0.0.0
                    local {{\n auth = psk\n id = branch1@example.net\n }}
                    remote {{\n auth = psk\n }}
                    children {{\n office {{\n remote_ts = 10.254.0.0/24\n }}\n }}\n }}\n }}
                 secrets {{\n ike {{\n secret = \"{KEY}\"\n }}\n }}"
            ),
        );
        system.swanctl(&["--initiate", "--child", "office"]).succeeded();
        let (office, appliance) = partner.host.connect_to_branch(partner.leases()[0]);
        let keys = || -> Vec<String> {
            system
                .sas()
                .split(' ')
                .filter(|field| field.contains("spi"))
                .map(String::from)
                .collect()
        };
        let before = (keys(), network_state());
        assert!(!before.0.is_empty() && sh("ss -Hlun").contains(":4500 "));

        let branch = Branch::in_maintenance(&snapshot_over(&[STATIC_WAN]));
        sink.got(MAINTENANCE, "raised");
        transfer(&office, &appliance, 1000);
        let first = branch.charon_pid();
        kill(first);
        branch.until("the loss", |_| branch.vsup("events").out.contains("tunnel lost"));
        responder.host.connect_to_branch(branch.tunnel_up());
        transfer(&appliance, &office, 1000);

        branch.leave_maintenance();
        transfer(&office, &appliance, 1000);
        assert_eq!((keys(), network_state()), before);
    });
}
