//! Virtual machines boot one image file, and join.

use std::process::Command;

use serde_json::json;

use crate::rig::*;

/// A kind of machine, and the Debian that `tests/vm` has built for it.
struct Model {
    architecture: &'static str,
    image: &'static str,
    qemu: &'static str,
    processor: &'static str,
    console: &'static str,
    /// The options for the port that the guest's test writes to.
    second_port: &'static str,
}

const PC: Model = Model {
    architecture: "amd64",
    image: "image",
    qemu: "qemu-system-x86_64",
    processor: "-cpu qemu64,-svm",
    console: "ttyS0",
    second_port: "-serial file:/run/lab/install.out",
};
const ARM: Model = Model {
    architecture: "arm64",
    image: "arm-image",
    qemu: "qemu-system-aarch64",
    processor: "-machine virt -cpu cortex-a57",
    console: "ttyAMA0",
    second_port: "-chardev null,id=none -device pci-serial,chardev=none \
                  -chardev file,id=out,path=/run/lab/install.out -device pci-serial,chardev=out",
};

/// A machine whose disk is `NAME.qcow2`.
fn machine(model: &Model, host: &Host, name: &str) -> Command {
    let Model { image, console, .. } = model;
    let mut qemu = host.command(model.qemu);
    qemu.args(model.processor.split(' '));
    qemu.args("-accel tcg -m 512 -nodefaults -display none -device virtio-rng-pci".split(' '));
    qemu.args(["-kernel", &format!("{TARGET}/vm/{image}/kernel")]);
    qemu.args(["-initrd", &format!("{TARGET}/vm/{image}/initrd")]);
    qemu.args(["-append", &format!("root=/dev/vda rw console={console} quiet mitigations=off cryptomgr.notests systemd.mask=getty.target")]);
    qemu.args(["-drive", &format!("file={DIR}/{name}.qcow2,if=virtio"), "-serial", "stdio"]);
    qemu
}

fn make_golden_image(model: &Model, join_snapshot: &str) {
    let Model { architecture, image, .. } = model;
    write("parts/image.yaml", join_snapshot);
    write("parts/main", shipped("tests/vm/guest/golden"));
    sh(&format!(
        "cd {DIR}; chmod +x parts/main; cp '{TARGET}'/deb/vsup-branch_*_{architecture}.deb parts/vsup-branch.deb
         cp \"$(command -v busybox)\" parts/
         tar -cf parts.tar -C parts .; qemu-img create -qf qcow2 -F raw -b '{TARGET}/vm/{image}/disk' golden.qcow2"
    ));
    let mut qemu = machine(model, &Host::BRANCH, "golden");
    qemu.args(["-drive", "file=/run/lab/parts.tar,format=raw,if=virtio"]);
    qemu.args(model.second_port.split(' '));
    Process::start("golden", &mut qemu).wait(BOOT_TIME);
    assert!(read("install.out").contains("The end"));
}

/// Boots a copy of the disk `from`, on a cable to the controller's bridge.
fn boot(model: &Model, site: &Host, from: &str, serial: &str, number: u8) -> Process {
    sh(&format!("cp {DIR}/{from}.qcow2 {DIR}/{serial}.qcow2"));
    let mut qemu = machine(model, site, serial);
    qemu.args(["-smbios", &format!("type=1,serial={serial},product=Lab appliance")]);
    plug_in(site, &mut qemu, number);
    Process::start(serial, &mut qemu)
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-join` runs it"]
fn three_machines_boot_one_image() {
    lab(|| {
        let (controller, switch) = Controller::main(&format!(
            "{}check_in: 30s\nlogin: {{operators: true}}\n",
            noc_config()
        ));
        make_golden_image(&PC, &crate::joining::image(&controller, "golden"));
        let site = controller.host;
        let _dhcp = machine_lan(&site);
        let until_pending = |serial: &str| {
            controller.until_in_list("pending --json", |it| it["chassis_id"] == serial)
        };

        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let _listed = boot(&PC, &site, "golden", "SN-1", 1);
        let _unlisted = boot(&PC, &site, "golden", "SN-2", 2);
        let first = controller.until_rescuable("B1");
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
        let _clone = boot(&PC, &site, "SN-1", "SN-3", 3);
        assert_ne!(
            controller.until_rescuable("B2")["login"]["host_key"],
            first["login"]["host_key"]
        );

        assert_eq!(until_pending("SN-3")["disk_of"], "B1");
        for (name, serial) in [("B1", "SN-1\n"), ("B2", "SN-2\n")] {
            let ssh =
                format!("ssh {name} -F none -o BatchMode=yes cat /sys/class/dmi/id/product_serial");
            assert_eq!(controller.vsup(&ssh).succeeded(), serial);
        }
        assert_eq!(controller.until_rescuable("B1")["login"], first["login"]);
        assert_eq!(controller.alarm_log(), [""; 0]);
    });
}

#[test]
#[ignore = "needs the arm64 package and image; `make test-vm-arm64` runs it"]
fn an_arm64_machine_joins_and_is_rescued_by_a_confined_charon_beside_the_systems() {
    lab(|| {
        let (controller, _switch) =
            Controller::main(&format!("{}check_in: 30s\nheartbeat: 5s\n", operator_login()));
        make_golden_image(&ARM, &crate::joining::image(&controller, "golden"));
        let _dhcp = machine_lan(&controller.host);
        let _machine = boot(&ARM, &controller.host, "golden", "ARM", 1);
        // With no firmware, the machine has no serial.
        let waiting = controller.until_in_list("pending --json", |_| true);
        controller
            .vsup(&format!("approve {} B1", waiting["chassis_id"].as_str().unwrap()))
            .succeeded();
        controller.until_rescuable("B1");

        controller.assert_rescues_machine();
        assert_eq!(
            controller.on_machine("uname -m; systemctl is-active strongswan-starter"),
            "aarch64\nactive\n"
        );
        let confinements = controller
            .on_machine("for pid in $(pgrep -x charon); do cat /proc/$pid/attr/current; done");
        assert_eq!(confinements, "/usr/lib/ipsec/charon (enforce)\n".repeat(2));
        assert!(controller.on_machine("vsup logs charon -n 200").contains("established"));
    });
}
