//! A rescue from a root that holds only what `vsup boot enable` puts in an initramfs.
//! `broken_systems` has the same in a real boot.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::rig::*;

/// Fills the root as the hook does, and moves a shell into it.
const ENTER: &str = r#"
    root=/run/lab/initramfs state_dir=/run/lab/branch/state
    mkdir $root; mount -t tmpfs none $root; cd $root
    mkdir bin etc root tmp old
    . $state_dir/initramfs/common; copy_into $root
    cp /usr/bin/busybox bin; ln -s busybox bin/sh
    cp -L --parents $(ldd bin/busybox usr/bin/vsup | grep -o ' /[^ ]*\|^./[^ ]*' | sort -u) .
    for dir in dev proc sys; do mkdir $dir; mount --rbind /$dir $dir; done
    mkdir run; mount -t tmpfs -o noexec none run
    pivot_root . old
    exec /bin/busybox sh -c "busybox umount -l /old; $0""#;

const INIT: &str = r#"
    vsup initramfs start
    while vsup initramfs leave --console '' -- /root /sbin/init; [ $? = 75 ]; do
        vsup initramfs failed --console '' -- 'the disk is missing'
    done
    echo the boot goes on"#;

#[test]
fn a_failed_boot_gives_a_shell_and_a_mended_one_finds_nothing_left_behind() {
    lab(|| {
        // vsup must find no image of this machine to build.
        sh("[ ! -d /boot ] || mount -t tmpfs none /boot");
        let internet = Internet::new();
        let login = "login: {operators: true, record: true}";
        let config = format!("{}{}{login}\n", Controller::MAIN, Controller::CHECK_IN);
        let controller = Controller::started(internet.controller, &config);
        let _dhcp = internet.serve("198.51.100.7");
        let mut branch = Branch::new(&format!("# rescue_kit is on by default\n{}", Branch::APP));
        branch.import(&format!("{}wans: [{DHCP_WAN}]\n", controller.enroll("B1")));
        write("branch/.vsup.yaml.boot", "");
        branch.start();
        until("the payload", || path("branch/state/initramfs").exists());
        let before = controller.until_listed("B1", |listed| listed["rescuable"] == true);
        branch.end(SIGTERM);
        sh("ip link set wan0 down");
        let network = network_state();

        let mut unshare = Host::BRANCH.command("unshare");
        let mut init = Process::start("init", unshare.args(["--mount", "sh", "-ec", ENTER, INIT]));
        let alarm = controller.until_listed("B1", |listed| {
            listed["alarms"].as_array().unwrap().contains(&json!(MAINTENANCE))
        });
        assert!(alarm["cause"].as_str().unwrap().contains("the disk is missing"), "{alarm}");
        assert_eq!(alarm["login"]["host_key"], before["login"]["host_key"]);

        let ssh = |script: &str| {
            finish(controller.command("ssh B1 -F none -o BatchMode=yes").arg(script)).succeeded()
        };
        ssh("mount -t tmpfs none /root; setsid sleep 600 </dev/null >/dev/null 2>&1 &");
        ssh("vsup boot continue");
        controller.until_listed("B1", |listed| listed["cause"].to_string().contains("/sbin/init"));
        ssh("mkdir /root/sbin; cp /bin/busybox /root/sbin/init; vsup boot continue");
        assert!(init.wait(TIMEOUT).success());
        assert!(read("init.out").ends_with("the boot goes on\n"));
        assert_eq!(network_state(), network);
        for name in ["vsup", "charon-systemd", "sshd", "sleep", "udhcpc", "busybox"] {
            assert_eq!(pids_of(name), [0; 0], "{name}");
        }
    });
}
