//! A provider's router between the branch and the controller.
//!
//! | Cable      | Router                          | Far end                   |
//! |------------|---------------------------------|---------------------------|
//! | `wan0`     | 198.51.100.1, 2001:db8:a::1     | down, with no address     |
//! | `wan1`     | 203.0.113.1                     | down, with no address     |
//! | controller | 192.0.2.254, 2001:db8:c::254    | 192.0.2.1, 2001:db8:c::1  |

use super::{DIR, Host, Process, Responder, SNAPSHOT, Sink, sh, until};

pub const STATIC_WAN: &str = "{interface: wan0, address: 198.51.100.7/24, gateway: 198.51.100.1}";
pub const DHCP_WAN: &str = "{interface: wan0, address: dhcp}";
/// Resolves to the controller, while [`Internet::serve`] runs.
pub const CONTROLLER_NAME: &str = "staging.example.net";

pub struct Internet {
    pub router: Host,
    pub controller: Host,
}

impl Internet {
    pub fn new() -> Self {
        let router = Host::new("router");
        let controller = Host::new("controller");
        Host::BRANCH.wire("wan0", &router, "port0");
        Host::BRANCH.wire("wan1", &router, "port1");
        controller.wire("eth0", &router, "core");
        sh("ip link set wan0 down; ip link set wan1 down");
        router.sh("echo 1 >/proc/sys/net/ipv4/ip_forward
            echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
            ip addr add 198.51.100.1/24 dev port0; ip addr add 2001:db8:a::1/64 dev port0 nodad
            ip addr add 203.0.113.1/24 dev port1
            ip addr add 192.0.2.254/24 dev core; ip addr add 2001:db8:c::254/64 dev core nodad");
        controller.sh(
            "ip addr add 192.0.2.1/24 dev eth0; ip addr add 2001:db8:c::1/64 dev eth0 nodad
             ip route add default via 192.0.2.254; ip route add default via 2001:db8:c::254
             ip addr add 10.255.0.1/32 dev lo",
        );
        Self { router, controller }
    }

    /// Stock strongSwan, and something that takes alarms.
    pub fn staging(&self) -> (Responder, Sink) {
        (Responder::start(&self.controller), Sink::start(&self.controller, "10.255.0.1:8470"))
    }

    /// What a healthy appliance would have done to `wan0`.
    pub fn configure_wan0(&self, address: &str) {
        sh(&format!(
            "ip link set wan0 up; ip addr add {address}/24 dev wan0
             ip route add default via 198.51.100.1"
        ));
        until("the link", || sh("ip -br link show wan0").contains(" UP "));
    }

    /// DNS, and DHCP on `wan0`'s cable with one address to give. Leases go to `leases`.
    pub fn serve(&self, lease: &str) -> Process {
        self.dnsmasq(&format!(
            "--dhcp-range={lease},{lease},1h --host-record={CONTROLLER_NAME},192.0.2.1"
        ))
    }

    /// `options` are split at spaces.
    pub fn dnsmasq(&self, options: &str) -> Process {
        let options = format!(
            "--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --no-ping \
             --dhcp-authoritative --dhcp-leasefile={DIR}/leases {options}"
        );
        sh(&format!("rm -f {DIR}/leases"));
        let dnsmasq =
            Process::start("dnsmasq", self.router.command("dnsmasq").args(options.split(' ')));
        until("dnsmasq", || self.router.sh("ss -Hlun").contains(":53 "));
        dnsmasq
    }

    /// Adds a rule for what the router forwards.
    pub fn filter(&self, rule: &str) {
        self.add_rule("filter hook forward priority filter", "passing", rule);
    }

    pub fn add_rule(&self, kind: &str, chain: &str, rule: &str) {
        self.router.sh(&format!(
            "nft 'add table ip lab; add chain ip lab {chain} {{ type {kind}; }}
                  add rule ip lab {chain} {rule}'"
        ));
    }

    pub fn heal(&self) {
        self.router.sh("nft flush ruleset");
    }
}

/// The usual snapshot, with these WANs.
pub fn snapshot_over(wans: &[&str]) -> String {
    format!("{SNAPSHOT}wans: [{}]\n", wans.join(", "))
}

/// Every address on the branch that starts with `prefix`.
pub fn addresses_in(prefix: &str) -> Vec<String> {
    let all = sh("ip -o addr | awk '{print $4}' | cut -d/ -f1");
    all.lines().filter(|address| address.starts_with(prefix)).map(String::from).collect()
}
