//! A box whose firewall, routes or accounts are broken. Each story ends in a shell, while a host
//! behind the box goes on reaching the outside.

use std::process::Command;

use serde_json::json;

use crate::rig::*;

pub const DROP_INPUT: &str =
    "nft 'add chain inet box input { type filter hook input priority 0; policy drop; }'";
pub const DROP_OUTPUT: &str =
    "nft 'add chain inet box output { type filter hook output priority 0; policy drop; }'";
pub const BLACKHOLE_RULE: &str =
    "ip rule add priority 1 iif lo blackhole; ip -6 rule add priority 1 iif lo blackhole";
/// Nothing reports an error: the packets just go the wrong way.
pub const MISLEADING_RULE: &str =
    "ip route add default via 203.0.113.130 table 7; ip rule add priority 2 iif lo lookup 7";
pub const DAMAGED_SSHD: &str =
    "echo 'Nonsense yes' >/etc/ssh/sshd_config; rm -f /etc/ssh/ssh_host_*";
pub const DAMAGED_PAM: &str = "rm /etc/pam.d/*; echo 'auth required pam_deny.so' >/etc/pam.d/other; echo closed >/etc/nologin";
pub const BROKEN_ACCOUNTS: &str =
    "echo 'root:!:0:0::/nowhere:/no/shell' >/etc/passwd; : >/etc/group; : >/etc/shadow
                               echo 'exit 1' | tee /etc/profile >/etc/bash.bashrc";

struct Site {
    controller: Controller,
    branch: Branch,
    /// Pings the router through the box's NAT.
    customer: Process,
    internet: Internet,
}

impl Site {
    /// `wans` is added to the snapshot.
    fn new(controller_address: &str, wans: &str) -> Self {
        let internet = Internet::new();
        internet.configure_wan0("198.51.100.7");
        let lan = Host::new("lan");
        Host::BRANCH.wire("lan0", &lan, "eth0");
        sh("ip addr add 2001:db8:a::7/64 dev wan0 nodad; ip route add default via 2001:db8:a::1
            ip addr add 203.0.113.129/25 dev lan0; echo 1 >/proc/sys/net/ipv4/ip_forward
            nft 'add table inet box; add chain inet box nat { type nat hook postrouting priority 100; }
                 add rule inet box nat iifname lan0 masquerade'");
        lan.sh("ip addr add 203.0.113.130/25 dev eth0; ip route add default via 203.0.113.129");
        until("the LAN", || {
            finish(lan.command("ping").args(["-c1", "-W1", "198.51.100.1"])).code == 0
        });
        let config = Controller::MAIN.replace("192.0.2.1", controller_address) + &operator_login();
        let controller = Controller::started(internet.controller, &config);
        let branch = Branch::with_snapshot(Branch::APP, &(controller.enroll("B1") + wans));
        own_etc();
        let customer =
            Process::start("ping", lan.command("ping").args(["-n", "-i0.05", "198.51.100.1"]));
        Self { controller, branch, customer, internet }
    }

    fn rescue(&self) {
        self.branch.crash("app", 4);
        self.controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
    }

    fn ssh(&self, command: &str) -> Command {
        with_sound_etc(self.controller.ssh("B1", command))
    }

    fn assert_no_ping_was_lost(mut self) {
        self.customer.end(nix::sys::signal::SIGINT);
        let answers = read("ping.out");
        let numbers = answers.lines().filter(|line| line.contains("bytes from"));
        let numbers: Vec<usize> =
            numbers.map(|line| line.split(['=', ' ']).nth(5).unwrap().parse().unwrap()).collect();
        assert!(!numbers.is_empty() && numbers.iter().copied().eq(1..=numbers.len()), "{answers}");
        let sent: usize = answers
            .lines()
            .find_map(|line| line.split_once(" packets transmitted"))
            .unwrap()
            .0
            .parse()
            .unwrap();
        assert!(sent <= numbers.len() + 1, "{answers}");
    }
}

/// Runs `ssh` with the undamaged `/etc`, since only the box is broken and not the operator's
/// machine.
pub fn with_sound_etc(ssh: Command) -> Command {
    let mut apart = Command::new("unshare");
    apart.args(["--mount", "sh", "-c", "umount -l /etc; exec \"$@\"", "sh"]);
    apart.arg(ssh.get_program()).args(ssh.get_args());
    apart.envs(ssh.get_envs().map(|(name, value)| (name, value.unwrap())));
    apart
}

fn ends_in_a_shell(site: Site, breaks: &[&str], carrier: &str) {
    for script in breaks {
        sh(script);
    }
    let state = || (sh("nft list ruleset"), network_state());
    let before = state();
    site.rescue();
    assert_eq!(finish(&mut site.ssh("echo $EUID")).succeeded(), "0\n");
    assert_eq!(
        (state().0, &site.branch.json("tunnel")["carrier"]),
        (before.0.clone(), &json!(carrier))
    );
    site.branch.leave_maintenance();
    assert_eq!(site.branch.json("drill")["login"], "proven");
    site.branch.recovered();
    assert_eq!(state(), before);
    site.assert_no_ping_was_lost();
}

fn plain() -> Site {
    Site::new("192.0.2.1", "")
}

#[test]
fn an_input_policy_of_drop() {
    lab(|| ends_in_a_shell(plain(), &[DROP_INPUT], "udp"));
}

#[test]
fn an_output_policy_of_drop() {
    lab(|| ends_in_a_shell(plain(), &[DROP_OUTPUT], "udp-beside"));
}

#[test]
fn an_early_rule_that_leads_nowhere() {
    lab(|| ends_in_a_shell(plain(), &[BLACKHOLE_RULE], "udp-beside"));
}

#[test]
fn an_early_rule_that_leads_the_wrong_way() {
    lab(|| ends_in_a_shell(plain(), &[MISLEADING_RULE], "udp-beside"));
}

#[test]
fn the_same_rule_with_a_wan_in_the_snapshot() {
    lab(|| {
        ends_in_a_shell(
            Site::new("192.0.2.1", &format!("wans: [{STATIC_WAN}]")),
            &[MISLEADING_RULE],
            "udp-beside",
        )
    });
}

#[test]
fn damaged_sshd_files() {
    lab(|| ends_in_a_shell(plain(), &[DAMAGED_SSHD], "udp"));
}

#[test]
fn damaged_pam_files() {
    lab(|| ends_in_a_shell(plain(), &[DAMAGED_PAM], "udp"));
}

#[test]
fn a_locked_root_with_no_shell() {
    lab(|| ends_in_a_shell(plain(), &[BROKEN_ACCOUNTS], "udp"));
}

const ALL: [&str; 8] = [
    DROP_INPUT,
    DROP_OUTPUT,
    MISLEADING_RULE,
    BLACKHOLE_RULE,
    DAMAGED_SSHD,
    DAMAGED_PAM,
    BROKEN_ACCOUNTS,
    ": >/etc/passwd",
];

#[test]
fn all_at_once() {
    lab(|| {
        let site = Site::new(CONTROLLER_NAME, &format!("wans: [{STATIC_WAN}]"));
        let _dns = site.internet.serve("198.51.100.50");
        ends_in_a_shell(site, &ALL, "udp-beside");
    });
}

#[test]
fn all_at_once_over_ipv6_where_neighbour_discovery_is_dropped_too() {
    lab(|| {
        let site = Site::new("2001:db8:c::1", "");
        site.internet.router.sh("ip -6 neigh flush all");
        ends_in_a_shell(site, &[&ALL[..], &["ip -6 neigh flush all"]].concat(), "udp-beside");
    });
}

#[test]
fn an_open_login_goes_on_when_the_box_breaks_under_it() {
    lab(|| {
        let site = plain();
        site.rescue();
        let mut login = Login::of(&mut site.ssh("cat"));
        let charon = site.branch.charon_pid();
        for script in ALL {
            sh(script);
            login.assert_alive();
        }
        assert_eq!(site.branch.charon_pid(), charon);
        site.assert_no_ping_was_lost();
    });
}

#[test]
fn the_carrier_works_on_a_bridge_and_on_a_link_with_no_mac() {
    lab(|| {
        let (controller, _switch) = Controller::main(&operator_login());
        let branch = Branch::with_snapshot(Branch::APP, &controller.enroll("B1"));
        sh(&format!(
            "ip addr flush dev wan0; ip link add br0 up type bridge; ip link set wan0 master br0
             ip addr add 192.0.2.100/24 dev br0; nft add table inet box; {DROP_INPUT}; {DROP_OUTPUT}"
        ));
        until("the bridge", || sh("bridge link").contains("forwarding"));
        assert_eq!(branch.json("drill")["login"], "proven");
        branch.recovered();

        sh("ip link del br0");
        let end = |host: Host, address: &str, socket: &str| {
            let tun = format!("TUN:{address}/24,tun-name=ppp0,iff-up,iff-no-pi");
            let process = Process::start("tun", host.command("socat").args([socket, &tun]));
            until("the socket", || path("cable").exists());
            process
        };
        let _far = end(controller.host, "198.51.100.1", "UNIX-LISTEN:/run/lab/cable,type=5");
        let _near = end(Host::BRANCH, "198.51.100.7", "UNIX-CONNECT:/run/lab/cable,type=5");
        until("the link", || sh("ip route add default dev ppp0 && echo up || true") == "up\n");
        assert_eq!(branch.json("drill")["login"], "proven");
    });
}
