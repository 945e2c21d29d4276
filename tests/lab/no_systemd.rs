//! A virtual machine with only a kernel, BusyBox, strongSwan, OpenSSH and vsup.

use crate::rig::*;

/// `dataplane` needs `store`, and each takes longer to stop than BusyBox's init would wait.
const CONFIG: &str = r#"
tunnel: {any_port: true}
rescue_kit: false
services:
  store:
    command: trap 'sleep 2; echo store >>/var/lib/stops; exit' TERM; while :; do sleep 1; done
  dataplane:
    command: trap 'sleep 3; echo dataplane >>/var/lib/stops; exit' TERM; while :; do sleep 1; done
    needs: [store]
"#;
const STORE_PID: &str = "vsup status store --json | grep '\"pid\"'";
const SUPERVISOR: &str = "$(ps -o pid,args | awk '$2 ~ /vsup$/ && $3 == \"run\" { print $1 }')";

struct SmallBox {
    controller: Controller,
    machine: Process,
    _dhcp: Process,
    _switch: Switch,
}

impl SmallBox {
    /// Boots with the process 1 that `install_init` puts in place, joins, and is rescued after four kills.
    fn rescued_under(install_init: &str) -> Self {
        let (controller, _switch) =
            Controller::main(&format!("{}check_in: 30s\nheartbeat: 3s\n", operator_login()));
        write("root/etc/vsup/image.yaml", crate::joining::image(&controller, "small"));
        write("root/etc/vsup/vsup.yaml", CONFIG);
        write("root/etc/vsup/rc.start", shipped("tests/vm/guest/small-start"));
        write("root/etc/inittab", shipped("config/inittab"));
        sh(&format!(
            "cd {DIR}/root; install -D etc/vsup/rc.start etc/init.d/rcS
             tar -xzf '{TARGET}'/deb/vsup-*-amd64.tar.gz --wildcards '*/bin/vsup' --transform 's,^[^/]*,usr,'
             mkdir usr/sbin; {install_init} usr/sbin/init
             find . | busybox cpio -o -H newc | cat '{TARGET}/vm/busybox-image/root.cpio' - >../initrd
             mkfs.ext4 -q ../disk 64M"
        ));
        let _dhcp = machine_lan(&controller.host);
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let mut qemu = controller.host.command("qemu-system-x86_64");
        qemu.args(
            "-accel tcg -cpu qemu64,-svm -m 384 -nodefaults -display none -serial stdio".split(' '),
        );
        qemu.args([
            "-kernel",
            &format!("{TARGET}/vm/busybox-image/kernel"),
            "-initrd",
            "/run/lab/initrd",
        ]);
        qemu.args([
            "-append",
            "rdinit=/sbin/init console=ttyS0 quiet mitigations=off cryptomgr.notests",
        ]);
        qemu.args([
            "-drive",
            "file=/run/lab/disk,format=raw,if=virtio",
            "-device",
            "virtio-rng-pci",
        ]);
        qemu.args(["-smbios", "type=1,serial=SN-1"]);
        plug_in(&controller.host, &mut qemu, 1);
        let machine = Process::start("machine", &mut qemu);
        controller.until_rescuable("B1");
        controller.assert_rescues_machine();
        Self { controller, machine, _dhcp, _switch }
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.controller.on_machine(script)
    }

    /// Runs a command that ends the login, once that is over.
    fn run_afterwards(&self, command: &str) {
        self.run(&format!("setsid sh -c 'sleep 2; {command}' </dev/null >/dev/null 2>&1 &"));
    }

    #[track_caller]
    fn assert_supervisor_returns_after(&self, signal: &str) {
        let store = self.run(STORE_PID);
        self.run(&format!("echo {SUPERVISOR} >/run/former; kill -{signal} $(cat /run/former)"));
        until_ok("another supervisor", BOOT_TIME, || {
            let pids = self.run(&format!("cat /run/former; echo {SUPERVISOR}"));
            let (former, present) = pids.split_once('\n').unwrap();
            (![former, ""].contains(&present.trim())).then_some(()).ok_or(pids.clone())
        });
        assert_eq!(
            self.run(&format!("vsup status store --wait 25s >/dev/null; {STORE_PID}")),
            store
        );
    }

    fn assert_reboots_and_powers_off_in_order(mut self) {
        let boot_id = || self.run("cat /proc/sys/kernel/random/boot_id");
        let first = boot_id();
        self.run("vsup status dataplane --wait 25s && rm -f /var/lib/stops");
        self.run_afterwards("reboot");
        until_ok("the reboot", BOOT_TIME, || {
            read("machine.out").contains("reboot: Restarting system").then_some(()).ok_or(())
        });
        assert_ne!(boot_id(), first);
        assert_eq!(self.run("cat /var/lib/stops"), "dataplane\nstore\n");
        self.run("vsup status dataplane --wait 25s");
        self.run_afterwards("poweroff");
        self.machine.wait(BOOT_TIME);
        assert_eq!(sh("debugfs -R 'cat stops' /run/lab/disk"), "dataplane\nstore\n".repeat(2));
        assert!(!sh("dumpe2fs -h /run/lab/disk").contains("needs_recovery"));
        assert!(!read("machine.out").contains("Kernel panic"));
    }
}

#[test]
#[ignore = "needs the tarball and the guest's image; `make test-vm-busybox` runs it"]
fn under_busyboxs_init() {
    lab(|| {
        let small = SmallBox::rescued_under("ln -s /bin/busybox");
        small.assert_supervisor_returns_after("KILL");
        small.assert_reboots_and_powers_off_in_order();
    });
}

#[test]
#[ignore = "needs the tarball and the guest's image; `make test-vm-busybox` runs it"]
fn with_vsup_as_process_1() {
    lab(|| {
        let small = SmallBox::rescued_under("cp usr/bin/vsup");
        let supervisor = small.run(&format!("echo {SUPERVISOR}"));
        small.run("kill -SEGV 1");
        until_ok("process 1 to start over", BOOT_TIME, || {
            read("machine.out").contains("has started over").then_some(()).ok_or(())
        });
        assert_eq!(small.run(&format!("echo {SUPERVISOR}")), supervisor);
        small.assert_supervisor_returns_after("KILL");
        // This takes longer than the watchdog's 8 s, so the box would have been reset.
        small.assert_supervisor_returns_after("STOP");
        assert_eq!(small.run("cat /sys/class/watchdog/watchdog0/state"), "active\n");
        assert_eq!(small.run("ps -o ppid,stat | awk '$1 == 1 && $2 ~ /Z/'"), "");

        small
            .run(&format!("mv /usr/bin/vsup /tmp; echo junk >/usr/bin/vsup; kill -9 {SUPERVISOR}"));
        until_ok("the stand-in", BOOT_TIME, || {
            let status = small.run("/tmp/vsup status || true");
            status.contains("the vsup of process 1 runs").then_some(()).ok_or(status)
        });
        assert!(read("machine.out").contains("cannot run /usr/bin/vsup: Permission denied"));
        small.run("mv /tmp/vsup /usr/bin; vsup upgrade; test ! -e /run/vsup-stand-in/vsup");
        small.assert_reboots_and_powers_off_in_order();
    });
}
