//! The rescue kit: when it is written, and a rescue from it. `broken_systems` has the same on a whole system.

use serde_json::json;

use crate::rig::*;

const KIT: &str = "/run/lab/branch/state/kit";
const NOT_READY: &str = "branch-rescue-not-ready";
/// These tests wait for the tunnel to close. Check-ins that follow each other within seconds can
/// keep it open, since each tries a login.
const RARE_CHECK_INS: &str = "check_in: 1h\nheartbeat: 1s\n";

struct Site {
    controller: Controller,
    branch: Branch,
    _dhcp: Process,
}

impl Site {
    /// A branch that needs DHCP, and has made its kit.
    fn new(more: &str) -> Self {
        sh("cp /bin/sh $(find /usr/lib -name libcrypto.so.3 | head -n 1) /run/lab");
        let internet = Internet::new();
        let config =
            format!("{}login: {{operators: true, record: true}}\n{more}", Controller::MAIN);
        let controller = Controller::started(internet.controller, &config);
        let snapshot = format!("{}wans: [{DHCP_WAN}]\n", controller.enroll("B1"));
        let branch = Branch::with_snapshot(
            &format!("# rescue_kit is on by default\n{}", Branch::APP),
            &snapshot,
        );
        let site = Self { controller, branch, _dhcp: internet.serve("198.51.100.7") };
        assert!(!path("branch/state/kit").exists());
        site.drill_until_kit("current");
        site
    }

    #[track_caller]
    fn drill_until_kit(&self, state: &str) -> Status {
        self.branch.drill();
        self.branch.until("the kit", |status| {
            status.0["kit"]["state"] == state
                && status.tunnel("state") == "off"
                && pids_of("vsup-upkeep").is_empty()
        })
    }

    fn ssh(&self, command: &str) -> Ran {
        // The controller shares the branch's disk, so its ssh gets a shell and a library of its own.
        let mut ssh = self.controller.command("ssh B1 -F none -o BatchMode=yes");
        finish(ssh.env("SHELL", path("sh")).env("LD_LIBRARY_PATH", DIR).arg(command))
    }
}

/// Covers the file with `content`, until it is unmounted.
fn cover(file: &str, content: &str) {
    write("cover", content);
    sh(&format!(
        "chmod +x /run/lab/cover; mount --bind /run/lab/cover $(realpath {file}); rm /run/lab/cover"
    ));
}

fn inodes() -> String {
    sh(&format!("cd {KIT}; find . -type f ! -name 'S*' -printf '%p %i\\n' | sort"))
}

#[test]
fn a_kit_of_the_plain_charon_rescues_too() {
    lab(|| {
        sh("mount --bind /dev/null /usr/sbin/charon-systemd");
        let site = Site::new("");
        cover("/usr/lib/ipsec/charon", "junk");
        site.branch.crash("app", 4);
        let is_from_kit = |cause: &str| cause.contains("runs from the kit");
        site.controller
            .until_listed("B1", |listed| listed["cause"].as_str().is_some_and(is_from_kit));
        assert_eq!(site.ssh("id -u").succeeded(), "0\n");
    });
}

#[test]
fn a_rescue_runs_from_the_kit_while_the_boxs_programs_are_broken() {
    lab(|| {
        let site = Site::new("");
        let library =
            |name| sh(&format!("find /usr/lib -name {name} | head -n 1")).trim().to_owned();
        for (file, cause) in [
            (library("libcharon.so.0"), "libcharon.so.0"),
            (library("libstrongswan-nonce.so"), "nonce"),
            ("/usr/sbin/sshd".into(), "sshd"),
            ("/usr/bin/busybox".into(), "DHCP client"),
        ] {
            cover(&file, "junk");
            site.branch.crash("app", 4);
            site.controller.until_listed("B1", |listed| {
                let (_, why) = listed["cause"]
                    .as_str()
                    .unwrap_or_default()
                    .split_once("runs from the kit")
                    .unwrap_or_default();
                why.contains(cause)
            });
            assert_eq!(site.ssh(&format!("umount $(realpath {file}); id -u")).succeeded(), "0\n");
            site.branch.leave_maintenance();
            site.branch.until("a drill of the mended box", |status| {
                status.0["on_kit"].is_null() && status.tunnel("state") == "off"
            });
        }
        assert!(
            site.controller
                .alarm_log()
                .iter()
                .all(|line| !line.contains(NOT_READY) || line.contains("cleared"))
        );
    });
}

#[test]
fn a_healthy_box_that_needs_its_kit_says_so_and_can_be_summoned() {
    lab(|| {
        let site = Site::new(RARE_CHECK_INS);
        site.controller.until_listed("B1", |listed| listed["kit"] == json!({"state": "current"}));
        let before = inodes();
        // This sshd starts, and fails only when it is asked for a login.
        cover("/usr/sbin/sshd", "#!/bin/sh\necho OpenSSH_9\n");
        site.controller.vsup("summon B1 --for 0s").succeeded();
        let listed =
            site.controller.until_listed("B1", |listed| listed["alarms"] == json!([NOT_READY]));
        assert!(
            listed["cause"].as_str().unwrap().starts_with("the rescue works only from the kit"),
            "{listed}"
        );
        site.branch.vsup("boot check").refused(1, "only from the kit");
        site.ssh("umount /usr/sbin/sshd").succeeded();
        site.controller.vsup("summon B1 --for 0s").succeeded();
        site.branch.vsup("boot check --wait 60s").succeeded();
        site.controller.until_listed("B1", |listed| listed["alarms"] == json!([]));
        assert_eq!(inodes(), before);
    });
}

#[test]
fn the_kit_is_written_only_for_a_change_and_only_once_its_copy_has_passed() {
    lab(|| {
        let site = Site::new("");
        let is_whole = || {
            finish(
                std::process::Command::new("sha256sum").args(["-c", "SHA256SUMS"]).current_dir(KIT),
            )
            .code
                == 0
        };
        let drills =
            || site.controller.vsup("history B1").out.matches("a drill got through").count();
        assert!(is_whole());
        let first = inodes();
        assert_eq!(drills(), 2);
        site.drill_until_kit("current");
        assert_eq!((inodes(), drills()), (first.clone(), 3));

        sh(&format!("echo junk >>{KIT}/bin/ssh"));
        site.branch.drill();
        until("the damaged file to be replaced", is_whole);
        let second = inodes();
        let rewritten = Vec::from_iter(second.lines().filter(|line| !first.contains(line)));
        assert!(matches!(rewritten[..], [only] if only.starts_with("./bin/ssh ")), "{rewritten:?}");

        // This sshd works on the box, but needs a file that the kit knows nothing of.
        sh("mount -t tmpfs none /usr/local/lib; cp /usr/sbin/sshd /usr/local/lib");
        cover("/usr/sbin/sshd", "#!/bin/sh\nexec /usr/local/lib/sshd \"$@\"\n");
        site.branch.drill();
        site.branch.until("the new copy to fail", |status| {
            status.0["kit"]["problem"]
                .as_str()
                .is_some_and(|problem| problem.contains("failed at step login"))
        });
        assert_eq!(inodes(), second);
        assert!(!site.branch.status().is_raised(NOT_READY));

        site.branch.configure(Branch::APP);
        site.branch.vsup("reload").succeeded();
        site.drill_until_kit("off");
        until("the kit to be removed", || {
            sh("ls /run/lab/branch/state").lines().all(|name| !name.starts_with("kit"))
        });
    });
}

#[test]
fn the_kits_shell_serves_when_the_box_has_none() {
    lab(|| {
        let site = Site::new("");
        sh("mount -t tmpfs none /usr/local/sbin; cp /usr/bin/busybox /usr/local/sbin/udhcpc");
        site.branch.vsup("maintenance enter").succeeded();
        site.controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        write("junk", "junk");
        let mut cover = std::process::Command::new("sh");
        finish(cover.args([
            "-ec",
            "for shell in busybox bash dash; do mount --bind /run/lab/junk /usr/bin/$shell; done",
        ]))
        .succeeded();
        let ran = site.ssh("cat /box/usr/bin/bash");
        assert!(ran.err.contains("the kit's shell"), "{ran:?}");
        assert_eq!(ran.succeeded(), "junk");

        site.branch.vsup("maintenance leave").succeeded();
        site.branch.vsup("boot check --wait 5s").refused(1, "from the kit: the box has no bash");
    });
}

#[test]
fn a_rescue_that_is_under_way_moves_to_the_kit_when_all_its_processes_die() {
    lab(|| {
        let mut site = Site::new(RARE_CHECK_INS);
        site.branch.vsup("maintenance enter").succeeded();
        site.controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        cover("$(find /usr/lib -name libcrypto.so.3 | head -n 1)", "junk");
        site.branch.end(nix::sys::signal::SIGKILL);
        pids_of("vsup-login").into_iter().chain(pids_of("charon-systemd")).for_each(kill);
        site.branch.start();
        site.controller
            .until_listed("B1", |listed| listed["cause"].to_string().contains("libcrypto"));
        assert_eq!(site.ssh("id -u").succeeded(), "0\n");
    });
}

#[test]
fn a_kit_that_is_lost_or_turned_off_is_not_reported_as_of_use() {
    lab(|| {
        let site = Site::new("");
        cover("/usr/sbin/sshd", "junk");
        let drill = site.branch.vsup("drill");
        assert!(drill.code == 0 && drill.err.contains("only from the kit"), "{drill:?}");
        site.branch.until("the end of a drill from the kit", |status| {
            status.0["on_kit"].is_string() && status.tunnel("state") == "off"
        });
        sh(&format!("mv {KIT} {KIT}.gone"));
        assert_eq!(site.branch.vsup("drill").code, 1);
        let status = site.branch.vsup("status").out;
        assert!(status.contains("outdated: it is missing"), "{status}");

        site.branch.configure(Branch::APP);
        site.branch.vsup("reload").succeeded();
        site.branch.until("the kit to be out of use", |status| status.0["on_kit"].is_null());
    });
}
