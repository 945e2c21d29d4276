//! The controller's own alarms.

use std::time::Duration;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

fn watched() -> (Controller, Switch, Sink) {
    let (controller, switch) =
        Controller::main("check_in: 2s\nalarms: [{webhook: 'http://127.0.0.1:9000/'}]\n");
    let sink = Sink::start(&controller.host, "127.0.0.1:9000");
    (controller, switch, sink)
}

fn with_wrong_key(snapshot: &str) -> String {
    let mut snapshot: serde_yaml::Value = serde_yaml::from_str(snapshot).unwrap();
    snapshot["auth"]["psk"] = KEY.into();
    serde_yaml::to_string(&snapshot).unwrap()
}

#[test]
fn a_branch_is_silent_by_its_own_absence_and_not_by_the_controllers() {
    lab(|| {
        let (mut controller, _switch, sink) = watched();
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        controller.end(SIGTERM);
        std::thread::sleep(Duration::from_secs(10));
        controller.start();
        controller.hear("A", 1);
        assert_eq!(controller.alarm_log(), [""; 0]);

        branch.end(SIGTERM);
        sink.got("branch-silent", "raised");
        assert_eq!(controller.branches()[0]["rescuable"], false);
        branch.start();
        sink.got("branch-silent", "cleared");
        controller.alarm_lines(2);
    });
}

#[test]
fn a_branch_that_checks_in_with_a_peer_is_not_silent() {
    lab(|| {
        let (main, peer, _switch) = Controller::pair(Controller::CHECK_IN);
        main.enroll("A");
        main.export_to(&peer);
        let mut branch = main.checked_in_by("A", Host::BRANCH);
        peer.hear("A", 1);
        peer.host.sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; ip saddr 192.0.2.100 drop; }'");
        main.hear("A", 6);
        assert_eq!([main.alarm_log(), peer.alarm_log()], [[""; 0]; 2]);
        assert_eq!(peer.branches()[0]["rescuable"], json!(null));
        branch.end(SIGTERM);
        peer.until_listed("A", |listed| listed["alarms"] == json!(["branch-silent"]));
    });
}

#[test]
fn a_wrong_key_pages_only_while_the_branch_itself_does_not_get_in() {
    lab(|| {
        let (controller, switch, sink) = watched();
        let branch = controller.checked_in_by("A", Host::BRANCH);
        let mut stranger = Branch::on(switch.host("stranger", 101), Branch::APP);
        stranger.import(&with_wrong_key(&controller.enroll("A")));
        stranger.start();
        stranger.vsup("maintenance enter").succeeded();
        stranger.blocked_by("refused this branch's key");
        controller.hear("A", 3);
        stranger.end(SIGTERM);
        assert_eq!(controller.alarm_log(), [""; 0]);

        branch.import(&with_wrong_key(&controller.enroll("A")));
        sink.got("branch-auth-failed", "raised");
        branch.import(&controller.enroll("A"));
        sink.got("branch-auth-failed", "cleared");
    });
}

#[test]
fn a_wrong_key_that_was_tried_while_no_controller_ran_is_seen() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let mut branch = controller.called_by("A", Host::BRANCH);
        branch.end(SIGTERM);
        branch.import(&with_wrong_key(&controller.enroll("A")));
        controller.end(SIGKILL);
        branch.start();
        branch.blocked_by("refused this branch's key");
        branch.end(SIGTERM);
        controller.start();
        until("the alarm", || controller.alarm_log().concat().contains("branch-auth-failed"));
    });
}

#[test]
fn two_boxes_with_one_snapshot_are_a_duplicate_and_a_reboot_or_a_new_address_is_none() {
    lab(|| {
        let (controller, switch) = Controller::main("");
        let host = switch.host("first", 101);
        let mut first = controller.called_by("A", host);
        for (from, to) in [(101, 111), (111, 101), (101, 111)] {
            first.end(SIGTERM);
            host.sh(&format!(
                "ip addr del 192.0.2.{from}/24 dev wan0; ip addr add 192.0.2.{to}/24 dev wan0"
            ));
            first.start();
            first.tunnel_up();
            first.until("delivery", |status| status.undelivered() == 0);
        }
        assert!(!controller.alarm_log().concat().contains("branch-duplicate"));

        let second = Branch::with_snapshot(Branch::APP, &controller.enroll("A"));
        second.vsup("maintenance enter").succeeded();
        controller.until_listed("A", |listed| listed["cause"] == "an operator asked for it");
        // The first box would need half a minute to notice that its tunnel is gone. Killing its
        // charon makes it call again at once.
        kill(first.charon_pid());
        controller.until_listed("A", |listed| {
            listed["alarms"] == json!([MAINTENANCE, "branch-duplicate"])
        });
        assert_eq!(second.journal_with("tunnel up to").matches("tunnel up to").count(), 1);
    });
}

#[test]
#[ignore = "it runs five branches; `make test-long` runs it"]
fn many_that_fall_silent_at_once_reach_the_consumers_as_one_alarm() {
    lab(|| {
        let (controller, switch, sink) = watched();
        let hosts = ["a", "b", "c", "d", "e"].into_iter().zip(101..);
        let _branches: Vec<_> = hosts
            .map(|(name, number)| controller.checked_in_by(name, switch.host(name, number)))
            .collect();
        controller.host.sh("ip link set wan0 down");
        until("all to be silent", || {
            controller.branches().iter().all(|listed| {
                listed["rescuable"] == false && listed["alarms"][0] == "branch-silent"
            })
        });
        controller.host.sh("ip link set wan0 up");
        sink.got("branch-silent", "cleared");
        let about: Vec<_> = sink.posts().iter().map(|post| post.json()["branch"].clone()).collect();
        assert_eq!(about, ["many branches of staging@example.net"; 2]);
    });
}

#[test]
#[ignore = "it waits five minutes; `make test-long` runs it"]
fn a_branch_in_maintenance_that_loses_its_tunnel_is_cut_off() {
    lab(|| {
        let (controller, _switch, sink) = watched();
        let mut branch = controller.called_by("A", Host::BRANCH);
        branch.end(SIGTERM);
        let ended = std::time::Instant::now();
        until_ok("the alarm", Duration::from_secs(320), || {
            sink.posts()
                .iter()
                .find(|post| post.json()["alarm"] == "branch-cut-off")
                .map(drop)
                .ok_or(())
        });
        assert!(ended.elapsed().as_secs() > 290);
        branch.start();
        sink.got("branch-cut-off", "cleared");
    });
}
