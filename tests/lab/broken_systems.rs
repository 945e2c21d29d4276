//! An appliance whose own system is broken, in a virtual machine with Debian's generic kernel. Each
//! story ends with a repair through a shell from the controller. `make test-vm-boot` runs them.

use serde_json::Value;

use crate::rig::*;

const LIBRARIES: &str = "/lib/x86_64-linux-gnu";
const ENTRY: &str = "/boot/loader/entries/a.conf";
const REBOOT: &str = "systemctl reboot";
const HARD_REBOOT: &str = "for key in s u b; do echo $key >/proc/sysrq-trigger; sleep 2; done";

/// Repairs the box from its initramfs, and sees it finish its boot with nothing left behind.
#[track_caller]
fn rescue_from_the_initramfs(appliance: &Appliance, cause: &str, repair: &str) {
    let before = appliance.controller.branches().remove(0);
    let alarm = appliance.until_alarm(cause);
    assert_eq!(alarm["login"]["host_key"], before["login"]["host_key"]);
    let history = appliance.controller.vsup("history B1 --json").succeeded();
    let history: Vec<Value> = serde_json::from_str(&history).unwrap();
    let raise = history.iter().rfind(|past| past["event"]["alarm"] == MAINTENANCE).unwrap();
    assert!(raise["output"].as_array().is_some_and(|lines| !lines.is_empty()), "{raise}");
    assert_eq!(appliance.sh("id -u; test -d /vsup"), "0\n");
    appliance.sh(repair);
    appliance.until_back();
    assert_eq!(appliance.sh("cat /run/left-behind"), "end\n");
    assert!(appliance.sh("vsup events").contains("this boot has waited in the initramfs"));
}

fn wrong_uuid(appliance: &Appliance, new_root: &str) {
    appliance.sh(&format!(
        "sed -i 's|root=/dev/vdb|root=UUID=0badc0de-0000-0000-0000-000000000000|' {ENTRY}"
    ));
    appliance.sh_afterwards(REBOOT);
    rescue_from_the_initramfs(
        appliance,
        "0badc0de",
        &format!("mount -r -t ext4 /dev/vdb {new_root}; vsup boot continue"),
    );
    appliance.sh(&format!("sed -i 's|root=UUID=[^ ]*|root=/dev/vdb|' {ENTRY}"));
}

fn damaged_superblock(appliance: &Appliance, cause: &str) {
    let harm = "dd if=/dev/zero of=/dev/vdb bs=1024 seek=1 count=1 conv=fsync";
    appliance.sh_afterwards(&format!(
        "sync; echo u >/proc/sysrq-trigger; sleep 3; {harm}; echo b >/proc/sysrq-trigger"
    ));
    let repair = "fsck.ext4 -y -b 32768 /dev/vdb || [ $? = 1 ]";
    rescue_from_the_initramfs(appliance, cause, repair);
}

fn deleted_init(appliance: &Appliance, new_root: &str) {
    appliance.sh("mv /lib/systemd/systemd /lib/systemd/gone");
    appliance.sh_afterwards(REBOOT);
    let repair =
        format!("mount -o remount,rw {new_root}; cd {new_root}/lib/systemd; mv gone systemd");
    rescue_from_the_initramfs(appliance, "that can be run", &repair);
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn destroyed_programs() {
    lab(|| {
        let appliance = Appliance::start();
        assert_eq!(appliance.sh("cat /run/left-behind"), "end\n");
        let libcrypto = &*format!("{LIBRARIES}/libcrypto.so.3");
        let all = [libcrypto, "/usr/sbin/charon-systemd", "/usr/sbin/sshd", "/usr/bin/vsup"];
        let causes = ["libcrypto", "charon", "sshd", "the kit's vsup runs"];
        let each = all.iter().map(std::slice::from_ref).zip(causes);
        for (files, cause) in each.chain([(
            &all[..],
            "the kit's vsup runs; mend it, and run `vsup upgrade`; the rescue runs from the kit",
        )]) {
            let mut harm = String::from("vsup maintenance enter; sleep 3\n");
            let mut repair = String::new();
            for file in files {
                harm += &format!("rm {file}; head -c 9999 /dev/urandom >{file}; chmod +x {file}\n");
                let name = file.rsplit('/').next().unwrap();
                let copy =
                    if name.starts_with("lib") { file.to_string() } else { format!("/bin/{name}") };
                repair += &format!("cp $VSUP_KIT{copy} {file}; ");
            }
            appliance.sh_afterwards(&format!("{harm}pkill -9 -x 'vsup|vsup-login|charon-systemd'"));
            appliance.until_alarm(cause);
            appliance.until_prints("id -u", "0");
            appliance.sh(&format!("{repair}vsup upgrade; vsup maintenance leave"));
            appliance.controller.vsup("summon B1 --for 0s").succeeded();
            appliance.until_listed("the tunnel to close", |listed| listed["connected"] == false);
            appliance.controller.vsup("summon B1 --for 15m").succeeded();
            appliance.until_back();
            appliance.sh("vsup boot check; readlink /proc/$(systemctl show --value -p MainPID vsup)/exe | grep -x /usr/bin/vsup");
        }
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn a_destroyed_libc() {
    lab(|| {
        let appliance = Appliance::start();
        let libc = format!("{LIBRARIES}/libc.so.6");
        let destroy =
            format!("echo junk >/tmp/junk; cp /tmp/junk {libc}.new; mv {libc}.new {libc}");
        appliance.sh(&format!("vsup maintenance enter; {destroy}"));
        appliance.until_prints(
            &format!("cp {libc} /box{libc}; chroot /box bash -c 'echo mended'"),
            "mended",
        );

        // No program starts without libc, so the timers of the reboot start first.
        appliance.sh_afterwards(&format!(
            "vsup maintenance leave; sleep 3
             press() {{ sleep $1; echo $2 >/proc/sysrq-trigger; }}
             press 6 s & press 9 u & press 12 b & sleep 2; {destroy}; wait"
        ));
        let repair = format!(
            "mount -o remount,rw /root; cp $VSUP_KIT{libc} /root{libc}; vsup boot continue"
        );
        rescue_from_the_initramfs(&appliance, "Attempted to kill init", &repair);
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn a_wrong_uuid_a_damaged_superblock_and_a_deleted_init() {
    lab(|| {
        let appliance = Appliance::start();
        wrong_uuid(&appliance, "/root");
        damaged_superblock(&appliance, "/dev/vdb");
        deleted_init(&appliance, "/root");
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn an_encrypted_root_that_waits_for_its_passphrase() {
    lab(|| {
        let mut appliance = Appliance::start();
        appliance.sh(&format!(
            "sed -i 's|root=/dev/vdb|root=/dev/mapper/root cryptopts=source=/dev/vdb,target=root,luks|' {ENTRY}
             sed -i 's|/dev/vdb|/dev/mapper/root|' /etc/fstab"
        ));
        appliance.sh_afterwards("systemctl poweroff");
        appliance.until_off();
        sh("cd /run/lab; qemu-img convert -O luks --object secret,id=key,data=sesame -o key-secret=key,iter-time=10 disk luks
            qemu-img create -qf qcow2 -F raw -b luks disk");
        appliance.power_on();
        rescue_from_the_initramfs(&appliance, "passphrase", "printf sesame | cryptroot-unlock");
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn a_power_cut_and_a_panic_at_each_boot() {
    lab(|| {
        let mut appliance = Appliance::start();
        appliance.cut_power();
        appliance.power_on();
        appliance.until_prints("vsup events", "with no shutdown, as at a power cut");
        assert!(appliance.sh("vsup status").contains("0 of 4 in"));

        let unit = "/etc/systemd/system/look.service";
        appliance.sh(&format!(
            "sed -i '/^ExecStart/i ExecStartPre=sh -c \"echo c >/proc/sysrq-trigger\"' {unit}"
        ));
        appliance.sh_afterwards(REBOOT);
        let repair =
            format!("mount -o remount,rw /root; sed -i /sysrq/d /root{unit}; vsup boot continue");
        let cause = "a kernel panic: sysrq triggered crash";
        rescue_from_the_initramfs(&appliance, &format!("3 boots have died, with {cause}"), &repair);
        assert_eq!(
            appliance
                .sh("vsup events")
                .matches(&format!("the last boot ended with {cause}"))
                .count(),
            3
        );
        assert!(appliance.sh("vsup status").contains("3 of 4 in"));
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn a_hang_that_only_the_watchdog_ends() {
    lab(|| {
        let appliance = Appliance::start();
        appliance.sh(
            "rm /sbin/init; printf '#!/bin/sh\\nexec sleep 1d\\n' >/sbin/init; chmod +x /sbin/init",
        );
        appliance.sh_afterwards(HARD_REBOOT);
        let repair = "mount -o remount,rw /root; ln -sf /lib/systemd/systemd /root/sbin/init; vsup boot continue";
        rescue_from_the_initramfs(&appliance, "with a reset by the watchdog", repair);
        assert!(
            appliance
                .sh("vsup events")
                .contains("the last boot ended with a reset by the watchdog")
        );
        assert!(appliance.sh("vsup status").contains("1 of 4 in"));
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn with_dracut() {
    lab(|| {
        let appliance = Appliance::start();
        appliance.sh("dpkg --purge --force-depends cryptsetup-initramfs initramfs-tools initramfs-tools-core");
        appliance.sh(&format!("sed -i 's|^options|& rd.retry=10 rd.emergency=reboot|' {ENTRY}"));
        appliance.sh("vsup boot enable");
        deleted_init(&appliance, "/sysroot");
        wrong_uuid(&appliance, "/sysroot");
        appliance.sh("ip link show enp0s2");
        damaged_superblock(&appliance, "sysroot.mount has failed");
    });
}

#[test]
#[ignore = "needs the package and the guest's image; `make test-vm-boot` runs it"]
fn systemd_boot_gives_up_an_entry_that_cannot_call_home_and_keeps_one_that_can() {
    lab(|| {
        let appliance = Appliance::start();
        let add_entry = |name: &str, option: &str| {
            appliance.sh(&format!(
                "sed 's|^options|& {option}|' {ENTRY} >/boot/loader/entries/{name}+1.conf"
            ));
            appliance.sh_afterwards(REBOOT);
        };
        appliance.sh("cd /etc/systemd/system; mkdir vsup-boot-check.service.d
                      printf '[Service]\\nEnvironment=WAIT=40s\\n' >vsup-boot-check.service.d/short.conf");
        add_entry("b", "module_blacklist=virtio_net");
        appliance.until_prints("ls /boot/loader/entries", "b+0-1.conf");
        assert!(!appliance.sh("cat /proc/cmdline").contains("blacklist"));
        add_entry("c", "loglevel=3");
        appliance.until_prints("ls /boot/loader/entries", "c.conf");

        appliance.sh("vsup boot disable");
        assert_eq!(
            appliance.sh("lsinitramfs /boot/initrd.img-$(uname -r) | grep -c vsup || true"),
            "0\n"
        );
        assert_eq!(
            appliance.sh("find /etc -name '*vsup*' | xargs grep -ls 'vsup boot enable' || true"),
            ""
        );
    });
}
