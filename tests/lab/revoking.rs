//! `revoke` while something else is broken.

use nix::sys::signal::{SIGHUP, SIGKILL};

use crate::rig::*;

#[test]
fn revoke_ends_the_tunnel_that_a_killed_controllers_charon_holds() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        controller.end(SIGKILL);
        assert!(controller.swanctl("--list-sas").contains("a@example.net"));
        controller.vsup("revoke A").succeeded();
        assert!(!controller.swanctl("--list-sas").contains("ESTABLISHED"));
        branch.blocked_by("refused this branch's key");
    });
}

#[test]
fn a_reload_cuts_no_revoke_off() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        controller.enroll_many(20);
        for number in 1..=20 {
            if number % 4 == 1 {
                signal(controller.pid(), SIGHUP);
            }
            controller.vsup(&format!("revoke B{number}")).succeeded();
        }
        assert_eq!(controller.branches().len(), 0);
    });
}

#[test]
fn a_revoke_on_a_read_only_store_changes_nothing_and_works_when_it_is_repeated() {
    lab(|| {
        let disk = Disk::at("main/state");
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        disk.lock("store.sqlite store.sqlite-wal", true);
        assert_eq!(controller.vsup("revoke A").code, 1);
        assert_eq!(controller.branches().len(), 1);
        disk.lock("store.sqlite store.sqlite-wal", false);
        until("the revocation", || controller.vsup("revoke A").code == 0);
        branch.blocked_by("refused this branch's key");
    });
}
