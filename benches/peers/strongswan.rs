//! Two hosts on a wire, and stock strongSwan to run on them.

use std::path::Path;

use nix::unistd::Pid;

use crate::rig::Rig;
use crate::shell::{command, sh, start, until};

/// The prefix of a command that runs on the controller's host.
pub const FAR: &str = "nsenter --net=/run/netns/far";

/// This namespace is 192.0.2.2, and `far` is 192.0.2.1 with 10.255.0.1 behind it.
pub fn wire() {
    // A charon that was killed has left its rule, and AppArmor confines `swanctl` by its path.
    sh("cp /usr/sbin/swanctl /run/bench; ip rule delete table 220 || true
        ip netns add far; ip link add wan0 up type veth peer eth0 netns far
        ip addr add 192.0.2.2/24 dev wan0
        ip -n far link set lo up; ip -n far addr add 10.255.0.1 dev lo
        ip -n far link set eth0 up; ip -n far addr add 192.0.2.1/24 dev eth0");
    until("the link", || sh("ip -br link show wan0").contains(" UP "));
}

pub struct Charon {
    pub pid: Pid,
    pub socket: String,
}

impl Charon {
    /// Starts a charon, and returns once it listens. `tuning` is added to its settings.
    pub fn start(rig: &Rig, prefix: &str, name: &str, tuning: &str) -> Self {
        let socket = format!("/run/bench/{name}.vici");
        let _ = std::fs::remove_file(&socket);
        let settings = format!(
            "charon-systemd {{
                load = random nonce openssl aes sha1 sha2 hmac kdf gcm pem pkcs1 pkcs8 x509 pubkey \
                       kernel-libipsec kernel-netlink socket-default vici
                {tuning}
                journal {{\n default = -1\n }}
                plugins {{\n vici {{\n socket = unix://{socket}\n }}\n }}
            }}"
        );
        let settings = rig.write(&format!("{name}.conf"), settings);
        let pid =
            start(command(&format!("{prefix} charon-systemd")).env("STRONGSWAN_CONF", settings));
        until("charon", || Path::new(&socket).exists());
        Self { pid, socket }
    }

    pub fn swanctl(&self, arguments: &str) {
        let line = format!("/run/bench/swanctl {arguments} --uri unix://{}", self.socket);
        assert!(command(&line).status().unwrap().success(), "{line} failed");
    }
}
