//! What a provider or a landlord puts between a branch's `wan0` and the Internet.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::{DIR, Internet, Process, path, read, until, write};

/// The prefix of [`Internet::start_nat64`].
pub const NAT64: &str = "2001:db8:64::";
/// The dnsmasq options that announce that prefix, as a DNS64 does.
pub const DNS64: &str = "--host-record=ipv4only.arpa,192.0.0.170,2001:db8:64::c000:aa";
pub const DHCPV6: &str = "--enable-ra --dhcp-range=2001:db8:a::50,2001:db8:a::50,64,1h";
pub const PROXY_PASSWORD: &str = "open-sesame";
pub const PROXY: &str = "proxy: 'ann:open-sesame@198.51.100.1:3128'";
/// The `up` of the manual's recipe for wired 802.1X.
pub const SUPPLICANT: &str = "up: [wpa_supplicant, -D, wired, -i, wan0, -c, /run/lab/8021x.conf]";

impl Internet {
    /// Starts a NAT64, and takes IPv4 off `wan0`'s cable.
    pub fn start_nat64(&self) -> Process {
        let config = write(
            "tayga.conf",
            format!(
                "tun-device nat64\nipv4-addr 100.64.0.1\nprefix {NAT64}/96\ndynamic-pool 100.64.0.0/24\n"
            ),
        );
        let mut tayga = self.router.command("tayga");
        let tayga = Process::start("tayga", tayga.args(["--nodetach", "--config"]).arg(config));
        until("the NAT64", || self.router.sh("ip link").contains("nat64"));
        self.router.sh(&format!(
            "ip link set nat64 up; ip route add 100.64.0.0/24 dev nat64; ip route add {NAT64}/96 dev nat64"
        ));
        self.filter("iifname port0 drop");
        tayga
    }

    /// Starts a proxy on the router, with `settings` for tinyproxy, and lets nothing else out.
    pub fn start_proxy(&self, settings: &str) -> Process {
        self.filter("iifname port0 drop");
        let config = write("tinyproxy.conf", format!("Port 3128\n{settings}\n"));
        let mut proxy = self.router.command("tinyproxy");
        let proxy = Process::start("proxy", proxy.args(["-d", "-c"]).arg(config));
        until("the proxy", || self.router.sh("ss -Hltn").contains(":3128 "));
        proxy
    }

    /// Closes `wan0`'s port until hostapd has authenticated the box by 802.1X. Writes the
    /// supplicant's config from the manual. hostapd listens for DHCP, so a dnsmasq needs `--bind-dynamic`.
    pub fn start_authenticator(&self) -> [Process; 2] {
        let manual = super::shipped("docs/wans.md");
        let recipe =
            manual.split("```").find(|block| block.contains("key_mgmt=IEEE8021X")).unwrap();
        write("8021x.conf", recipe.replace("/etc/vsup/", &format!("{DIR}/")));
        write("eap_users", "* PEAP\n\"branch1\" MSCHAPV2 \"replace this\" [2]\n");
        let config = write(
            "hostapd.conf",
            format!(
                "interface=port0\ndriver=wired\nieee8021x=1\nuse_pae_group_addr=1\n\
                 eap_server=1\neap_user_file={DIR}/eap_users\nserver_cert={DIR}/radius-ca.pem\nprivate_key={DIR}/radius.key\n"
            ),
        );
        self.router.sh(&format!(
            "cd {DIR}
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=radius.example.net \
                -keyout radius.key -out radius-ca.pem
            nft 'add table netdev port
                 add chain netdev port in {{ type filter hook ingress device port0 priority 0; policy drop; }}
                 add rule netdev port in ether type 0x888e accept'"
        ));
        let hostapd = Process::start("hostapd", self.router.command("hostapd").arg(config));
        until("hostapd", || read("hostapd.out").contains("AP-ENABLED"));
        // Not hostapd_cli: it names its socket in /tmp by its pid, which other labs have too.
        let open = "grep -q AP-STA-CONNECTED <(tail -n +1 -f $0); nft delete table netdev port";
        let mut opener = self.router.command("bash");
        opener.args(["-c", open]).arg(path("hostapd.out"));
        [hostapd, Process::start("opener", &mut opener)]
    }

    /// Holds each IPv4 packet from `wan0`'s cable for `round_trip`. The kernel may lack netem.
    pub fn delay(&self, round_trip: Duration) {
        let device = self.router.within(|| vsup_host::sys::fd::tun("slow")).unwrap();
        self.router.sh("ip link set slow up; ip route add default dev slow table 9
            echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter
            ip rule add priority 9 iif port0 lookup 9");
        std::thread::spawn(move || {
            let mut held = VecDeque::new();
            let mut buffer = [0; 2000];
            while poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], 10_u8).is_ok() {
                while let Ok(length) = nix::unistd::read(&device, &mut buffer) {
                    held.push_back((Instant::now() + round_trip, buffer[..length].to_vec()));
                }
                while let Some((_, packet)) = held.pop_front_if(|(due, _)| *due <= Instant::now()) {
                    let _ = nix::unistd::write(&device, &packet);
                }
            }
        });
    }

    /// Starts counting the bytes of IPv4 that pass between the router's `port` and the controller.
    pub fn count_bytes(&self, port: &str) -> impl Fn() -> u64 + use<> {
        self.router.sh(&format!(
            "nft 'add table ip bill; add counter ip bill {port}
                  add chain ip bill passing {{ type filter hook forward priority -10; }}
                  add rule ip bill passing iifname {port} counter name {port}
                  add rule ip bill passing oifname {port} counter name {port}'"
        ));
        let router = self.router;
        let list = format!("nft list counter ip bill {port} | grep -oP 'bytes \\K\\d+'");
        move || router.sh(&list).trim().parse().unwrap()
    }
}
