//! A virtual machine that boots as an appliance does, at a site with a router, and its controller.
//!
//! With `VSUP_BEHIND_NAT=1`, the router translates addresses and lets no UDP through.

use std::fs::File;
use std::time::Duration;

use serde_json::Value;

use super::*;

const IMAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/vm/boot-image");
const PACKAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/deb");
/// The disks of an appliance that is set up, and its controller's store. Each story starts from them.
const PREPARED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/vm/prepared");
/// The processor is emulated, and some stories take several boots to reach their alarm.
const PATIENCE: Duration = Duration::from_secs(900);
const NAME: &str = "B1";

pub struct Appliance {
    pub controller: Controller,
    machine: Option<Process>,
    router: Host,
    _dhcp: Process,
}

impl Appliance {
    pub fn start() -> Self {
        let internet = Internet::new();
        let router = internet.router;
        router.sh("ip address flush dev port0; ip tuntap add lan mode tap
                   ip address add 198.51.100.1/24 dev lan; ip link set lan up");
        if setting("VSUP_BEHIND_NAT") == Some(1) {
            internet.filter("meta l4proto udp drop");
            internet.add_rule(
                "nat hook postrouting priority srcnat",
                "nat",
                "oifname core masquerade",
            );
        }
        let config = format!(
            "{}check_in: 30s\ntls_port: 443\nlogin: {{operators: true, record: true}}\n",
            Controller::MAIN
        );
        let controller = Controller::new(internet.controller, &config);
        let mut appliance =
            Self { controller, machine: None, router, _dhcp: internet.serve("198.51.100.7") };
        appliance.prepare_once();
        sh(&format!("cd {DIR}; cp -a '{PREPARED}/controller' .; cp '{PREPARED}/firmware' ."));
        for disk in ["esp", "disk"] {
            sh(&format!("qemu-img create -qf qcow2 -F qcow2 -b '{PREPARED}/{disk}' {DIR}/{disk}"));
        }
        appliance.controller.start();
        appliance.power_on();
        appliance.until_back();
        appliance
    }

    fn prepare_once(&mut self) {
        let lock = File::create(format!("{PREPARED}.lock")).unwrap();
        lock.lock().unwrap();
        let script = shipped("tests/vm/guest/appliance");
        let stamp =
            sh(&format!("cat '{PACKAGES}'/vsup-branch_*_amd64.deb '{IMAGE}/stamp' | sha256sum"))
                + &script;
        if std::fs::read_to_string(format!("{PREPARED}/stamp")).is_ok_and(|found| found == stamp) {
            return;
        }
        self.controller.start();
        write("parts/main", script);
        write(
            "parts/snapshot.yaml",
            self.controller.enroll(NAME) + "wans: [{interface: enp0s2, address: dhcp}]\n",
        );
        sh(&format!(
            "cd {DIR}; chmod +x parts/main; cp '{PACKAGES}'/vsup-branch_*_amd64.deb parts/vsup-branch.deb
             tar -cf parts.tar -C parts .; cp /usr/share/OVMF/OVMF_VARS_4M.fd firmware
             for disk in esp disk; do qemu-img create -qf qcow2 -F raw -b '{IMAGE}'/$disk $disk; done"
        ));
        self.boot(&["-drive", "file=/run/lab/parts.tar,format=raw,if=virtio"]);
        self.until_off();
        let console = read("console.out");
        for expected in ["warnings before: 1", "warnings after: 0", "The end"] {
            assert!(console.contains(expected), "no {expected:?}: {console}");
        }
        let kit_bytes = console.split("kit bytes: ").nth(1).unwrap().lines().next().unwrap();
        println!("the kit has {kit_bytes} bytes");
        assert!(kit_bytes.trim().parse::<u64>().unwrap() < 40_000_000);
        self.controller.end(nix::sys::signal::SIGTERM);
        sh(&format!(
            "rm -rf '{PREPARED}'; mkdir -p '{PREPARED}/controller'; cd {DIR}
             mv esp disk firmware '{PREPARED}'; mv controller/state '{PREPARED}/controller'; rm console.out"
        ));
        std::fs::write(format!("{PREPARED}/stamp"), stamp).unwrap();
    }

    pub fn power_on(&mut self) {
        self.boot(&[]);
    }

    fn boot(&mut self, more: &[&str]) {
        let options = format!(
            "-accel tcg -machine q35 -cpu qemu64,-svm -m 768 -nodefaults -display none -serial stdio \
             -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.fd \
             -drive if=pflash,format=raw,file={DIR}/firmware \
             -netdev tap,id=wan,ifname=lan,script=no,downscript=no \
             -device virtio-net-pci,netdev=wan,romfile=,addr=2 -device virtio-rng-pci -device i6300esb \
             -drive file={DIR}/esp,format=qcow2,if=virtio -drive file={DIR}/disk,format=qcow2,if=virtio"
        );
        let mut qemu = self.router.command("qemu-system-x86_64");
        self.machine = Some(Process::start("console", qemu.args(options.split(' ')).args(more)));
    }

    pub fn cut_power(&mut self) {
        self.machine = None;
    }

    pub fn until_off(&mut self) {
        self.machine.take().unwrap().wait(PATIENCE);
    }

    /// Runs a script through a shell from the controller.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).succeeded()
    }

    pub fn try_sh(&self, script: &str) -> Ran {
        let mut ssh = self
            .controller
            .command(&format!("ssh {NAME} -F none -o BatchMode=yes -o ServerAliveInterval=20"));
        finish(ssh.arg(format!("set -e; {script}")))
    }

    /// Runs a script that ends the login. It starts once the login has ended.
    #[track_caller]
    pub fn sh_afterwards(&self, script: &str) {
        self.sh(&format!(
            "cat >/run/afterwards <<'END'\nsleep 3\n{script}\nEND\nsystemd-run sh /run/afterwards"
        ));
    }

    #[track_caller]
    pub fn until_listed(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let listed = until_ok(what, PATIENCE, || {
            std::thread::sleep(Duration::from_secs(1));
            let listed = self.controller.branches().remove(0);
            if holds(&listed) { Ok(listed) } else { Err(listed.to_string()) }
        });
        println!("{what}: {}", listed["cause"]);
        listed
    }

    #[track_caller]
    pub fn until_alarm(&self, cause: &str) -> Value {
        let listed = self.until_listed(&format!("an alarm with {cause:?}"), |listed| {
            listed["alarms"][0] == MAINTENANCE
                && listed["connected"] == true
                && listed["cause"].as_str().is_some_and(|text| text.contains(cause))
        });
        let carrier = if setting("VSUP_BEHIND_NAT") == Some(1) { "tls" } else { "udp" };
        assert_eq!(listed["carrier"], carrier);
        listed
    }

    /// Waits for a new check-in that finds all in order.
    #[track_caller]
    pub fn until_back(&self) -> Value {
        let before = self.controller.branches().remove(0);
        self.until_listed("the box to be back", |listed| {
            listed["last_seen"] != before["last_seen"]
                && listed["alarms"] == serde_json::json!([])
                && listed["rescuable"] == true
                && listed["kit"]["state"] == "current"
                && listed["initramfs"]["state"] == "current"
        })
    }

    /// Waits until the system runs, and a script prints `wanted` there.
    #[track_caller]
    pub fn until_prints(&self, script: &str, wanted: &str) {
        until_ok(&format!("{script} to print {wanted:?}"), PATIENCE, || {
            std::thread::sleep(Duration::from_secs(3));
            let ran = self.try_sh(script);
            if ran.out.contains(wanted) { Ok(()) } else { Err(ran) }
        });
    }
}
