//! What an offer carries, and when a branch takes it.

use nix::sys::signal::{SIGCONT, SIGSTOP, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

/// Posts a check-in as root in the rescue namespace, and returns the offer.
fn offer_to(branch: &Branch) -> Value {
    let report = json!({"version": "1", "interval": "2s", "services": {}, "login": "proven"});
    let check_in = json!({"report": report, "alarms": [MAINTENANCE], "epoch": "e", "seq": 0, "is_trial": false});
    write("check-in.json", check_in.to_string());
    let answer = sh(&format!(
        "nsenter --net --target {} curl -sSf --noproxy '*' --interface 10.255.64.1 \
         --data @/run/lab/check-in.json http://10.255.0.1:8470/v1/check-ins",
        branch.charon_pid()
    ));
    serde_json::from_str::<Value>(&answer).unwrap()["snapshot"].take()
}

#[test]
fn an_offer_carries_no_key_that_the_branch_has() {
    labs(
        || vec!["psk".into(), "certificate".into()],
        |auth| {
            let (controller, _switch) = Controller::main(&format!("auth: {auth}\ncheck_in: 2s\n"));
            let branch = controller.called_by("A", Host::BRANCH);
            let stored = read("branch/state/snapshots/BRANCH-POSTSTAGING.a");
            let stored: Value = serde_json::from_str(stored.lines().nth(1).unwrap()).unwrap();
            let credential = &stored["credential"];
            let key = credential.get("psk").unwrap_or(&credential["certificate"]["key"]);
            assert!(key.is_string());

            let offer = offer_to(&branch);
            assert_eq!(offer["id"], stored["id"]);
            assert!(!offer.to_string().contains(&key.to_string()), "{offer}");

            // The branch still takes an offer that carries no key.
            branch.vsup("maintenance leave --force").succeeded();
            controller.reload_with(&format!("{}auth: {auth}\ncheck_in: 3s\n", Controller::MAIN));
            until("the new interval", || branch.json("snapshot show")["check_in"] == "3s");
        },
    );
}

#[test]
fn the_list_shows_a_change_until_it_has_landed() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        controller.enroll("SHELVED");
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        let is_current = |name| controller.until_listed(name, |_| true)["snapshot_current"].clone();
        assert_eq!([is_current("A"), is_current("SHELVED")], [json!(true), json!(null)]);

        let changes: [&dyn Fn(); 4] = [
            &|| controller.reload_with(&format!("{}check_in: 3s\n", Controller::MAIN)),
            &|| drop(controller.vsup("rotate A").succeeded()),
            &|| {
                drop(
                    controller
                        .vsup("enroll A --interface wan0 --address 192.0.2.100/24")
                        .succeeded(),
                )
            },
            &|| {
                controller
                    .reload_with(&format!("{}check_in: 3s\ntls_port: 443\n", Controller::MAIN))
            },
        ];
        for change in changes {
            branch.end(SIGTERM);
            change();
            assert_eq!(is_current("A"), false);
            assert!(controller.vsup("branches").succeeded().contains("outdated"));
            branch.start();
            controller.until_listed("A", |listed| listed["snapshot_current"] == true);
        }
        branch.journal_with("offered, with new WANs");
    });
}

#[test]
fn an_import_during_a_check_in_stands() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let other = controller.enroll("B");
        let branch = controller.checked_in_by("A", Host::BRANCH);
        // The controller's charon takes the next call, and the answer waits.
        signal(controller.pid(), SIGSTOP);
        until("a check-in that waits", || {
            let sockets = controller.host.sh("ss -Htn state established sport = :8470");
            sockets.lines().any(|socket| !socket.starts_with('0'))
        });
        branch.import(&other);
        signal(controller.pid(), SIGCONT);
        controller.hear("B", 3);
        assert_eq!(branch.json("snapshot show")["branch"], "B");
    });
}

#[test]
fn an_import_stands_while_a_summons_keeps_the_old_snapshots_tunnel() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        // The same box, under another name and key.
        let other = controller.enroll("B").replace("SN-B", "SN-A");
        let branch = controller.checked_in_by("A", Host::BRANCH);
        controller.vsup("summon A").succeeded();
        controller.until_listed("A", |listed| listed["summoned"] == false);
        branch.import(&other);
        controller.hear("A", 3);
        controller.vsup("summon A --for 0s").succeeded();
        controller.hear("B", 3);
        assert_eq!(branch.json("snapshot show")["branch"], "B");
    });
}

#[test]
fn an_interval_of_300_days_that_is_mended_leaves_no_branch_unwatched() {
    lab(|| {
        let config = format!("{}{}", Controller::MAIN, operator_login());
        let (controller, _switch) = Controller::main("");
        controller.reload_with(&format!("{config}check_in: 2s\n"));
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        for interval in ["300d", "2s"] {
            let before = branch.json("snapshot show");
            controller.reload_with(&format!("{config}check_in: {interval}\n"));
            controller.until_listed("A", |listed| listed["snapshot_current"] == true);
            assert_ne!(branch.json("snapshot show")["check_in"], before["check_in"]);
        }

        branch.end(SIGTERM);
        controller.until_listed("A", |listed| listed["alarms"] == json!(["branch-silent"]));
    });
}
