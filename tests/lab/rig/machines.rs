//! Virtual machines that are cabled to a controller's host, and join its fleet.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;

pub const TARGET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target");
/// The processor is emulated, so a boot takes long.
pub const BOOT_TIME: Duration = Duration::from_secs(400);

/// Gives `site` the bridge `lan`, and returns its DHCP server.
pub fn machine_lan(site: &Host) -> Process {
    site.sh("ip link add lan up type bridge; ip address add 198.51.100.1/24 dev lan");
    let options =
        "-d -p0 -ilan -z -C/dev/null -F198.51.100.10,198.51.100.99 -l/run/lab/leases --no-ping";
    Process::start("dnsmasq", site.command("dnsmasq").args(options.split(' ')))
}

/// Gives the machine `qemu` a port on the bridge of `site`.
pub fn plug_in(site: &Host, qemu: &mut Command, number: u8) {
    site.sh(&format!("ip tuntap add tap{number} mode tap; ip link set tap{number} master lan up"));
    qemu.args(["-netdev", &format!("tap,id=wan,ifname=tap{number},script=no,downscript=no")]);
    qemu.args([
        "-device",
        &format!("virtio-net-pci,netdev=wan,romfile=,mac=02:00:00:00:00:0{number}"),
    ]);
}

impl Controller {
    #[track_caller]
    pub fn until_in_list(&self, command: &str, holds: impl Fn(&Value) -> bool) -> Value {
        until_ok(command, BOOT_TIME, || {
            std::thread::sleep(Duration::from_secs(1));
            let items: Vec<Value> = serde_json::from_str(&self.vsup(command).succeeded()).unwrap();
            items.iter().find(|item| holds(item)).cloned().ok_or(items)
        })
    }

    #[track_caller]
    pub fn until_rescuable(&self, name: &str) -> Value {
        self.until_in_list("branches --json", |it| it["branch"] == name && it["rescuable"] == true)
    }

    /// Runs `script` on the machine B1, as soon as that takes a login, and returns what it prints.
    #[track_caller]
    pub fn on_machine(&self, script: &str) -> String {
        let login = |script: &str| finish(&mut self.ssh("B1", script));
        until_ok("a login", BOOT_TIME, || {
            Some(login("true")).filter(|ran| ran.code == 0).ok_or(())
        });
        login(script).succeeded()
    }

    /// Kills the service `dataplane` of the machine B1 four times, and logs in through the rescue.
    #[track_caller]
    pub fn assert_rescues_machine(&self) {
        for _ in 0..4 {
            self.on_machine(
                "vsup status dataplane --wait 25s >/dev/null &&
                kill -9 $(vsup status dataplane --json | sed -n 's/^  \"pid\": \\([0-9]*\\).*/\\1/p')",
            );
        }
        self.until_in_list("branches --json", |it| it["alarms"] == json!([MAINTENANCE]));
        assert_eq!(self.on_machine("id -u"), "0\n");
        let tunnel: Value = serde_json::from_str(&self.on_machine("vsup tunnel --json")).unwrap();
        assert_eq!(tunnel["esp"], "kernel");
    }
}
