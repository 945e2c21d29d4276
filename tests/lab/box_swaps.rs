//! A box takes the place of another: cloned and moved disks, spares, and approvals by mistake.

use nix::sys::signal::SIGTERM;
use serde_json::json;

use crate::joining::*;
use crate::rig::*;

#[test]
fn a_cloned_disk_asks_to_join_and_leaves_the_original_alone() {
    lab(|| {
        let (controller, switch) = Controller::main(CONFIG);
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let original = booted(Host::BRANCH, &image(&controller, "golden"), "SN-1");
        let host_key = until_rescuable(&controller, "B1")["login"]["host_key"].clone();
        let mut clone = hardware(switch.host("clone", 101), "SN-2");
        sh("cp -a /run/lab/branch/state /run/lab/clone/");
        clone.start();
        assert_eq!(until_pending(&controller, 1)[0]["disk_of"], "B1");
        assert_eq!(until_waiting_for(&clone, "approval")["disk_of"], "B1");
        assert_eq!(clone.json("snapshot list")[0]["branch"], "B1");
        controller.hear("B1", 3);
        assert!(!read("clone/log/charon.log").contains("'b1+"));

        controller.vsup("approve SN-2 B2").succeeded();
        assert_ne!(until_rescuable(&controller, "B2")["login"]["host_key"], host_key);
        assert_gives_a_shell(&controller, "B2", "192.0.2.101");
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
        assert_eq!(controller.alarm_log(), [""; 0]);
        assert_eq!(original.json("snapshot list")[0]["branch"], "B1");
    });
}

#[test]
fn a_disk_in_a_repaired_box_is_rescued_as_before_and_approved_under_its_old_name() {
    lab(|| {
        let (controller, _switch) = Controller::main(CONFIG);
        controller.vsup("enroll B1 --chassis-id SN-1 --join --label site=x").succeeded();
        let mut branch = booted(Host::BRANCH, &image(&controller, "golden"), "SN-1");
        let before = until_rescuable(&controller, "B1");
        branch.end(SIGTERM);
        write("branch.serial", "SN-2");
        branch.start();
        until_pending(&controller, 1);
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");

        // The approval ends the old key in the middle of the rescue.
        let approved = controller.vsup("approve SN-2 B1").succeeded();
        assert!(approved.contains("earlier box, SN-1, has ended"), "{approved}");
        let after = controller.until_listed("B1", |listed| listed["rescuable"] == true);
        for field in ["id", "management_ip", "labels"] {
            assert_eq!(after[field], before[field]);
        }
        assert_eq!(after["chassis_id"], "SN-2");
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
        assert!(controller.vsup("history B1").out.contains("raised branch-in-maintenance-mode"));
    });
}

#[test]
fn a_moved_disk_is_approved_under_its_name_only_once_the_old_box_has_missed_a_beat() {
    lab(|| {
        let (controller, switch) =
            Controller::main("check_in: 1h\nheartbeat: 2s\nlogin: {operators: true}\n");
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let mut original = booted(Host::BRANCH, &image(&controller, "golden"), "SN-1");
        until_rescuable(&controller, "B1");
        let mut spare = hardware(switch.host("spare", 101), "SN-2");
        sh("cp -a /run/lab/branch/state /run/lab/spare/");
        spare.start();
        assert_eq!(until_pending(&controller, 1)[0]["disk_of"], "B1");
        controller.until_listed("B1", |listed| listed["healthy"] == true);
        controller.vsup("approve SN-2 B1").refused(1, "SN-1, is alive");

        original.end(SIGTERM);
        until("the approval", || controller.vsup("approve SN-2 B1").code == 0);
        until_rescuable(&controller, "B1");
        assert_gives_a_shell(&controller, "B1", "192.0.2.101");
    });
}

#[test]
fn a_site_is_down_until_its_new_box_has_checked_in_and_a_second_claim_waits() {
    lab(|| {
        let (controller, switch) = Controller::main(CONFIG);
        let image = image(&controller, "golden");
        let _old = controller.called_by("B1", switch.host("old", 101));
        controller.vsup("replace B1 --chassis-id SN-2 --join").succeeded();
        let _other = controller.checked_in_by("OTHER", switch.host("other", 103));
        controller.hear("OTHER", 2);
        let listed = controller.until_listed("B1", |_| true);
        assert!(listed["alarms"].as_array().unwrap().contains(&json!("branch-silent")), "{listed}");
        assert_eq!(listed["rescuable"], false);

        let mut new = booted(Host::BRANCH, &image, "SN-2");
        until_rescuable(&controller, "B1");
        let _second = booted(switch.host("second", 102), &image, "SN-2");
        assert_eq!(until_pending(&controller, 1)[0]["serial_of"], "B1");

        new.end(SIGTERM);
        assert!(new.vsup("reset").succeeded().contains("BRANCH-PRESTAGING stays"));
        new.start();
        until_pending(&controller, 2);
        let fingerprint =
            until_waiting_for(&new, "approval")["fingerprint"].as_str().unwrap().to_owned();
        controller.vsup("approve SN-2 B1").refused(1, "2 boxes claim SN-2");
        controller
            .vsup(&format!("approve SN-2 B9 --fingerprint {fingerprint}"))
            .refused(1, "is the box of B1");
        controller.vsup(&format!("approve SN-2 B1 --fingerprint {fingerprint}")).succeeded();
        until_rescuable(&controller, "B1");
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
    });
}

#[test]
fn an_approval_spares_a_box_that_beats_and_a_revoked_box_waits_as_such() {
    lab(|| {
        let (controller, switch) =
            Controller::main("check_in: 1h\nheartbeat: 2s\nlogin: {operators: true}\n");
        write("sheet.csv", "branch,chassis_id\nB1,sn-1\n");
        controller.vsup("enroll --csv /run/lab/sheet.csv --join").succeeded();
        let image = image(&controller, "golden");
        let _right = booted(Host::BRANCH, &image, "SN-1");
        controller
            .until_listed("B1", |listed| listed["rescuable"] == true && listed["healthy"] == true);
        controller.vsup("enroll --csv /run/lab/sheet.csv --join").succeeded();
        assert_eq!(controller.vsup("enroll B1").succeeded(), "");

        let _wrong = booted(switch.host("wrong", 101), &image, "SN-2");
        until_pending(&controller, 1);
        controller.vsup("approve SN-2 B1").refused(1, "SN-1, is alive");
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");

        controller.vsup("revoke B1").succeeded();
        assert_eq!(until_pending(&controller, 2)[1]["revoked_as"], "B1");
        controller.vsup("approve SN-2 B1").succeeded();
        assert_gives_a_shell(&controller, "B1", "192.0.2.101");
    });
}

#[test]
fn a_mistaken_approval_is_taken_back_although_the_join_key_is_used_up() {
    lab(|| {
        let (controller, switch) = Controller::main(CONFIG);
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let _right = booted(Host::BRANCH, &image(&controller, "one --uses 1"), "SN-1");
        until_rescuable(&controller, "B1");
        let _wrong = booted(switch.host("wrong", 101), &image(&controller, "other"), "SN-2");
        until_pending(&controller, 1);
        controller.vsup("approve SN-2 B1").succeeded();
        assert_eq!(until_pending(&controller, 1)[0]["disk_of"], "B1");
        controller.vsup("approve SN-1 B1").succeeded();
        until_ok("the right box", 2 * TIMEOUT, || {
            let listed = controller.branches();
            (listed[0]["rescuable"] == true).then_some(()).ok_or(listed)
        });
        assert_gives_a_shell(&controller, "B1", "192.0.2.100");
    });
}

#[test]
fn a_clone_that_cannot_ask_to_join_takes_no_rotation() {
    lab(|| {
        let (controller, _switch) = Controller::main(CONFIG);
        controller.vsup("enroll B1 --chassis-id SN-1 --join").succeeded();
        let mut branch = booted(Host::BRANCH, &image(&controller, "golden"), "SN-1");
        until_rescuable(&controller, "B1");
        branch.end(SIGTERM);
        controller.vsup("join-key revoke golden").succeeded();
        controller.vsup("rotate B1").succeeded();
        write("branch.serial", "SN-2");
        branch.start();
        controller.hear("B1", 3);
        assert_eq!(controller.branches()[0]["rotating"], true);
    });
}
