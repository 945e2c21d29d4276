//! A copy of an image starts afresh with its own snapshot, and the same box keeps what it has.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

/// Nothing listens at this webhook's address, so every alarm stays undelivered.
const CONSUMER: &str = "alarms: [{webhook: 'http://127.0.0.1:9/alarms'}]\n";
/// The address that the original has on its WAN.
const IMAGES_WAN: &str = "192.0.2.100";

/// The box that the image is taken from. The box has relapsed once, and is in maintenance.
struct Original {
    controller: Controller,
    branch: Branch,
    host_key: String,
    epoch: String,
    _switch: Switch,
}

impl Original {
    fn new(more: &str) -> Self {
        let (controller, switch) = Controller::main(&(operator_login() + more));
        let config = format!("{CONSUMER}{}", Branch::APP);
        let branch = Branch::with_snapshot(&config, &controller.enroll("A"));
        branch.running("app");
        for command in ["drill", "maintenance enter", "maintenance leave", "maintenance enter"] {
            until(command, || branch.vsup(command).code == 0);
        }
        let host_key = host_key_of(&controller, "A");
        until("the remembered WAN", || files_with(IMAGES_WAN).contains(".vsup.yaml.paths"));
        until("the relapse", || stored_state()["maintenance"]["relapses"] == 1);
        let epoch = stored_state()["alarms"]["epoch"].as_str().unwrap().to_owned();
        Self { controller, branch, host_key, epoch, _switch: switch }
    }

    fn power_off(&mut self) {
        self.branch.end(SIGTERM);
        sh("rm -r /run/lab/branch/run/*");
        new_boot_id();
    }

    /// The running box is now B, and has nothing of A.
    #[track_caller]
    fn assert_starts_afresh(&self) {
        let Self { controller, branch, .. } = self;
        let status = branch.until("no tunnel", |status| status.tunnel("state") == "off");
        assert!(!status.in_maintenance() && status.0["last_drill"].is_null(), "{status:?}");
        assert_eq!(status.undelivered(), 0, "{status:?}");
        until("the end of A's processes", || {
            pids_of("charon-systemd").is_empty() && pids_of("vsup-login").is_empty()
        });
        for trace in [&self.host_key, &self.epoch, IMAGES_WAN] {
            assert_eq!(files_with(trace), "", "{trace} is left");
        }
        branch.vsup("maintenance enter").succeeded();
        assert_ne!(host_key_of(controller, "B"), self.host_key);
        until("the stored mode", || stored_state()["maintenance"]["entered"].is_object());
        assert_eq!(stored_state()["maintenance"]["relapses"], 0);
    }

    #[track_caller]
    fn assert_is_unchanged(&self, name: &str) {
        let status = self.branch.status();
        assert!(status.in_maintenance() && status.undelivered() > 0, "{status:?}");
        assert_eq!(host_key_of(&self.controller, name), self.host_key);
        assert_eq!(stored_state()["alarms"]["epoch"], self.epoch.as_str());
    }
}

/// The key that the branch's sshd shows to a login that works.
#[track_caller]
fn host_key_of(controller: &Controller, name: &str) -> String {
    until("a login", || finish(&mut controller.ssh(name, "true")).code == 0);
    let listed = controller.until_listed(name, |_| true);
    let address = listed["management_ip"].as_str().unwrap();
    let scanned = controller.host.sh(&format!("ssh-keyscan -T 30 -t ed25519 -p 8422 {address}"));
    scanned.split_whitespace().last().unwrap().to_owned()
}

fn stored_state() -> Value {
    let sealed = read("branch/state/state.a");
    sealed.lines().nth(1).unwrap_or("{}").parse::<Value>().unwrap()["memory"].take()
}

/// Lists the branch's files that hold `text`, leaving out the logs.
fn files_with(text: &str) -> String {
    sh(&format!("cd /run/lab/branch; grep -rlsF -D skip --exclude-dir='log*' '{text}' . || true"))
}

#[test]
fn a_copy_that_imports_its_own_snapshot_starts_afresh() {
    let cases = ["removed, stopped", "removed, running", "stopped", "running", "killed"];
    labs(
        || cases.map(String::from).into(),
        |case| {
            let mut image = Original::new("");
            let app = image.branch.running("app");
            if case.ends_with("stopped") {
                image.power_off();
            } else if case == "killed" {
                image.branch.end(SIGKILL);
            }
            if case.starts_with("removed") {
                image.branch.vsup("snapshot remove").succeeded();
            }
            image.branch.import(&image.controller.enroll("B"));
            if !case.ends_with("running") {
                image.branch.start();
            }
            if !case.ends_with("stopped") {
                assert_eq!(image.branch.status().pid("app"), Some(app));
            }
            image.assert_starts_afresh();
        },
    );
}

#[test]
fn so_does_a_copy_of_an_image_that_names_no_owner() {
    labs(
        || ["removed", "kept"].map(String::from).into(),
        |case| {
            let mut image = Original::new("");
            image.power_off();
            if case == "removed" {
                image.branch.vsup("snapshot remove").succeeded();
            }
            sh("cd /run/lab/branch; rm -f state/owner.? .vsup.yaml.owner");
            image.branch.import(&image.controller.enroll("B"));
            image.branch.start();
            image.assert_starts_afresh();
        },
    );
}

#[test]
fn a_copy_takes_nothing_from_a_read_only_config_directory() {
    lab(|| {
        let mut image = Original::new("");
        image.power_off();
        sh("cd /run/lab; cp branch/state/state.a branch/.vsup.yaml.state.a");
        crate::snapshot_copies::make_config_directory_read_only();
        image.branch.import(&image.controller.enroll("B"));
        sh("ip addr flush wan0; ip addr add 192.0.2.78/24 dev wan0");
        for _ in 0..2 {
            image.branch.start();
            assert!(!image.branch.status().in_maintenance());
            image.branch.drill();
            image.power_off();
        }
        for trace in [&image.host_key, &image.epoch, IMAGES_WAN] {
            assert!(!files_with(trace).contains("./state/"), "{trace} is left");
        }
    });
}

#[test]
fn the_same_box_keeps_its_host_key_its_mode_and_its_undelivered_alarms() {
    lab(|| {
        let mut same = Original::new("");
        same.branch.import(&same.controller.enroll("A"));
        same.assert_is_unchanged("A");

        // A further snapshot that is tried later does not say which box this is.
        let generic = write("generic.yaml", SNAPSHOT);
        let import = format!("snapshot import {} --name BRANCH-PRESTAGING", generic.display());
        same.branch.vsup(&import).succeeded();
        same.assert_is_unchanged("A");
        same.branch.vsup("snapshot remove BRANCH-PRESTAGING").succeeded();

        same.power_off();
        same.branch.vsup("snapshot remove").succeeded();
        same.controller.vsup("rename A C").succeeded();
        same.branch.import(&same.controller.vsup("enroll C").succeeded());
        same.branch.start();
        same.assert_is_unchanged("C");

        same.branch.import(&same.controller.vsup("enroll C --chassis-id SN-MENDED").succeeded());
        same.assert_is_unchanged("C");
    });
}

#[test]
fn a_box_stays_itself_through_an_offer_with_a_new_name_chassis_id_and_key() {
    lab(|| {
        let mut same = Original::new(Controller::CHECK_IN);
        same.branch.vsup("maintenance leave").succeeded();
        same.power_off();
        for command in ["rename A C", "enroll C --chassis-id SN-MENDED", "rotate C"] {
            same.controller.vsup(command).succeeded();
        }
        same.branch.start();
        same.controller.until_listed("C", |listed| listed["rotating"] == false);
        assert_eq!(same.branch.json("snapshot list")[0]["chassis_id"], "SN-MENDED");
        same.power_off();
        same.branch.start();
        same.branch.vsup("maintenance enter").succeeded();
        same.assert_is_unchanged("C");
    });
}

#[test]
fn reset_leaves_no_key_and_no_trace_in_the_image() {
    lab(|| {
        let mut image = Original::new("");
        image.branch.vsup("reset").refused(1, "stop it first");
        write("edited", "");
        image.branch.vsup("change begin /run/lab/edited").succeeded();
        image.branch.end(SIGTERM);
        image.branch.vsup("reset").refused(1, "a change is open");
        image.branch.start();
        image.branch.vsup("change confirm").succeeded();
        image.branch.end(SIGTERM);
        image.branch.vsup("reset").succeeded();
        assert_eq!(image.branch.json("snapshot list"), json!([]));
        for trace in [&image.host_key, &image.epoch, IMAGES_WAN, "credential", "sn-a"] {
            assert_eq!(files_with(trace), "", "{trace} is left");
        }
        image.branch.start();
        image.branch.import(&image.controller.enroll("B"));
        image.assert_starts_afresh();
    });
}

#[test]
fn a_rescue_login_imports_another_boxs_snapshot_only_by_force() {
    lab(|| {
        let same = Original::new("");
        write("other.yaml", same.controller.enroll("B"));
        let import = "/run/lab/bin/vsup snapshot import /run/lab/other.yaml";
        finish(&mut same.controller.ssh("A", import)).refused(1, "add --force");
        same.assert_is_unchanged("A");
        let _login =
            Process::start("ssh", &mut same.controller.ssh("A", &format!("{import} --force")));
        until("the import", || same.branch.json("snapshot list")[0]["branch"] == "B");
    });
}
