//! Three virtual machines boot one image file, with serials that QEMU sets.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::*;

const TARGET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target");
/// The processor is emulated, so a boot takes long.
const PATIENCE: Duration = Duration::from_secs(400);

/// A machine whose disk is `NAME.qcow2`.
fn machine(host: &Host, name: &str) -> Command {
    let mut qemu = host.command("qemu-system-x86_64");
    qemu.args(
        "-accel tcg -cpu qemu64,-svm -m 512 -nodefaults -display none -device virtio-rng-pci"
            .split(' '),
    );
    qemu.args([
        "-kernel",
        &format!("{TARGET}/vm/image/kernel"),
        "-initrd",
        &format!("{TARGET}/vm/image/initrd"),
    ]);
    qemu.args(["-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off cryptomgr.notests systemd.mask=getty.target"]);
    qemu.args(["-drive", &format!("file={DIR}/{name}.qcow2,if=virtio"), "-serial", "stdio"]);
    qemu
}

fn make_golden_image(join_snapshot: &str) {
    write("parts/image.yaml", join_snapshot);
    write("parts/main", shipped("tests/vm/guest/golden"));
    sh(&format!(
        "cd {DIR}; chmod +x parts/main; cp '{TARGET}'/deb/vsup-branch_*.deb parts/vsup-branch.deb
         cp \"$(command -v busybox)\" parts/
         tar -cf parts.tar -C parts .; qemu-img create -qf qcow2 -F raw -b '{TARGET}/vm/image/disk' golden.qcow2"
    ));
    let mut qemu = machine(&Host::BRANCH, "golden");
    qemu.args([
        "-drive",
        "file=/run/lab/parts.tar,format=raw,if=virtio",
        "-serial",
        "file:/run/lab/install.out",
    ]);
    Process::start("golden", &mut qemu).wait(PATIENCE);
    assert!(read("install.out").contains("The end"));
}

/// Boots a copy of the disk `from`, on a cable to the controller's bridge.
fn boot(site: &Host, from: &str, serial: &str, number: u8) -> Process {
    sh(&format!("cp {DIR}/{from}.qcow2 {DIR}/{serial}.qcow2"));
    site.sh(&format!("ip tuntap add tap{number} mode tap; ip link set tap{number} master lan up"));
    let mut qemu = machine(site, serial);
    qemu.args(["-smbios", &format!("type=1,serial={serial},product=Lab appliance")]);
    qemu.args(["-netdev", &format!("tap,id=wan,ifname=tap{number},script=no,downscript=no")]);
    qemu.args([
        "-device",
        &format!("virtio-net-pci,netdev=wan,romfile=,mac=02:00:00:00:00:0{number}"),
    ]);
    Process::start(serial, &mut qemu)
}

#[track_caller]
fn until_in_list(controller: &Controller, command: &str, holds: impl Fn(&Value) -> bool) -> Value {
    until_ok(command, PATIENCE, || {
        std::thread::sleep(Duration::from_secs(1));
        let items: Vec<Value> =
            serde_json::from_str(&controller.vsup(command).succeeded()).unwrap();
        items.iter().find(|item| holds(item)).cloned().ok_or(items)
    })
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-join` runs it"]
fn three_machines_boot_one_image() {
    lab(|| {
        let (controller, switch) = Controller::main(&format!(
            "{}check_in: 30s\nlogin: {{operators: true}}\n",
            noc_config()
        ));
        make_golden_image(&crate::joining::image(&controller, "golden"));
        let site = controller.host;
        site.sh("ip link add lan up type bridge; ip address add 198.51.100.1/24 dev lan");
        let mut dnsmasq = site.command("dnsmasq");
        dnsmasq.args(
            "-d -p0 -ilan -z -C/dev/null -F198.51.100.10,198.51.100.99 -l/run/lab/leases --no-ping"
                .split(' '),
        );
        let _dhcp = Process::start("dnsmasq", &mut dnsmasq);
        let until_rescuable = |name: &str| {
            until_in_list(&controller, "branches --json", |it| {
                it["branch"] == name && it["rescuable"] == true
            })
        };
        let until_pending = |serial: &str| {
            until_in_list(&controller, "pending --json", |it| it["chassis_id"] == serial)
        };

        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let _listed = boot(&site, "golden", "SN-1", 1);
        let _unlisted = boot(&site, "golden", "SN-2", 2);
        let first = until_rescuable("B1");
        let waiting = until_pending("SN-2");
        assert_eq!(
            [&waiting["model"], &waiting["macs"]],
            [&json!("Lab appliance"), &json!(["02:00:00:00:00:02"])]
        );

        let _provider = Provider::start(&switch.host("server", 50));
        let browser = Browser::start(switch.host("laptop", 60), 1280, false);
        browser.open(&format!("{NOC_URL}/pending"));
        crate::terminal::sign_in(&browser, "boss");
        browser.until_text("#boxes", waiting["fingerprint"].as_str().unwrap());
        browser.click(".waiting [name=name]");
        browser.press(&format!("B2{}", Browser::ENTER));
        browser.until_text("h1", "B2");
        let _clone = boot(&site, "SN-1", "SN-3", 3);
        assert_ne!(until_rescuable("B2")["login"]["host_key"], first["login"]["host_key"]);

        assert_eq!(until_pending("SN-3")["disk_of"], "B1");
        for (name, serial) in [("B1", "SN-1\n"), ("B2", "SN-2\n")] {
            let ssh =
                format!("ssh {name} -F none -o BatchMode=yes cat /sys/class/dmi/id/product_serial");
            assert_eq!(controller.vsup(&ssh).succeeded(), serial);
        }
        assert_eq!(until_rescuable("B1")["login"], first["login"]);
        assert_eq!(controller.alarm_log(), [""; 0]);
    });
}
