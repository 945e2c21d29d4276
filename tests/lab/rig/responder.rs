//! Stock strongSwan, configured with stock swanctl.

use std::net::IpAddr;
use std::path::Path;

use nix::sys::signal::SIGTERM;

use super::{DIR, Host, Process, Ran, finish, path, shipped, until, write};

pub const KEY: &str = "replace this example key";

/// Matches the shipped sample responder.
pub const SNAPSHOT: &str = "\
branch: BRANCH1
chassis_id: SN-0042
auth:
  id: branch1@example.net
  psk: replace this example key
controllers:
  - address: 192.0.2.1
    id: staging@example.net
    subnets: [10.255.0.0/24]
    alarm_url: http://10.255.0.1:8470/v1/alarms
";

pub struct Responder {
    pub host: Host,
    charon: Process,
    /// The directory of the lab that holds the responder's files.
    home: String,
}

impl Responder {
    pub fn sample() -> String {
        shipped("swanctl/responder.conf")
    }

    pub fn start(host: &Host) -> Self {
        Self::with(host, &Self::sample())
    }

    pub fn with(host: &Host, config: &str) -> Self {
        let responder = Self::unloaded(host);
        responder.load(config);
        responder
    }

    /// Starts a charon with no connection, on ports 500 and 4500. Its ESP is in userspace, so that
    /// any kernel will do.
    pub fn unloaded(host: &Host) -> Self {
        let home = format!("{}-charon", host.name);
        let settings = format!(
            "charon-systemd {{
                load = random nonce aes sha1 sha2 hmac kdf pem pkcs1 pkcs8 x509 pubkey openssl gcm \
                       kernel-libipsec kernel-netlink socket-default vici
                journal {{\n default = -1\n }}
                filelog {{\n stderr {{\n default = 1\n enc = 0\n flush_line = yes\n }}\n }}
                plugins {{\n vici {{\n socket = unix://{DIR}/{home}/vici\n }}\n }}
            }}"
        );
        let settings = write(&format!("{home}/strongswan.conf"), settings);
        // Debian's AppArmor profile ties the installed swanctl to the system's socket and files.
        if !path("bin/swanctl").exists() {
            std::fs::copy("/usr/sbin/swanctl", path("bin/swanctl"))
                .expect("install strongswan-swanctl");
        }
        let charon =
            Process::start(&home, host.command("charon-systemd").env("STRONGSWAN_CONF", settings));
        let responder = Self { host: *host, charon, home };
        until("charon to start", || responder.swanctl(&["--stats"]).code == 0);
        responder
    }

    #[track_caller]
    pub fn load(&self, config: &str) {
        self.load_file(&write(&format!("{}/swanctl.conf", self.home), config));
    }

    #[track_caller]
    pub fn load_file(&self, file: &Path) {
        let loaded = self.swanctl(&["--load-all", "--file", file.to_str().unwrap()]).succeeded();
        assert!(loaded.contains("loaded connection"), "{loaded}");
    }

    pub fn swanctl(&self, arguments: &[&str]) -> Ran {
        let uri = format!("unix://{DIR}/{}/vici", self.home);
        finish(
            std::process::Command::new(path("bin/swanctl")).args(arguments).args(["--uri", &uri]),
        )
    }

    pub fn sas(&self) -> String {
        self.swanctl(&["--list-sas", "--raw"]).succeeded()
    }

    /// The addresses that the responder has handed to live tunnels.
    pub fn leases(&self) -> Vec<IpAddr> {
        let sas = self.sas();
        let listed = sas.split("remote-vips=[").skip(1);
        listed.map(|rest| rest.split(']').next().unwrap().parse().unwrap()).collect()
    }

    pub fn stop(mut self) {
        self.charon.end(SIGTERM);
    }
}
