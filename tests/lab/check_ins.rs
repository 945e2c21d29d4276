//! A healthy branch tells its controller that it could be rescued, and can be summoned.

use std::time::Duration;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

#[test]
fn a_check_in_proves_the_rescue_and_touches_no_service_and_no_flash() {
    lab(|| {
        let (controller, _switch) = Controller::main(&(operator_login() + Controller::CHECK_IN));
        controller.enroll("SHELVED");
        let branch = controller.checked_in_by("A", Host::BRANCH);
        let pid = branch.running("app");
        let listed =
            controller.until_listed("A", |listed| listed["services"] == json!({"app": "running"}));
        assert_eq!(
            [&listed["rescuable"], &listed["version"]],
            [&json!(true), &json!(env!("CARGO_PKG_VERSION"))]
        );
        assert_eq!(controller.branches()[1]["rescuable_reason"], "it has never checked in");
        let metrics = controller.web("/metrics");
        for line in [
            "vsup_rescuable{branch=\"A\"} 1",
            "vsup_last_seen_timestamp_seconds{",
            "vsup_branch_info{",
        ] {
            assert!(metrics.contains(line), "{metrics}");
        }

        controller.hear("A", 2);
        let flash = || sh("cd /run/lab/branch; find state log -printf '%p %C@ %s\\n'");
        let before = flash();
        controller.hear("A", 3);
        assert_eq!(flash(), before);
        assert_eq!((branch.running("app"), controller.alarm_log().len()), (pid, 0));
    });
}

#[test]
fn closed_tunnels_leave_no_timers_in_the_controllers_charon() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        controller.hear("A", 3);
        branch.end(SIGTERM);
        // The longest timer that a tunnel needs is the 30 s between liveness checks.
        until_ok("the last timer to end", Duration::from_secs(90), || {
            let stats = controller.swanctl("--stats");
            if stats.contains("jobs scheduled: 0\n") { Ok(()) } else { Err(stats) }
        });
    });
}

#[test]
fn a_branch_with_no_login_is_not_listed_as_rescuable() {
    lab(|| {
        let (controller, _switch) = Controller::main(Controller::CHECK_IN);
        let _branch = controller.checked_in_by("A", Host::BRANCH);
        let listed = &controller.branches()[0];
        assert!(listed["rescuable"] != true && listed["rescuable_reason"].is_string(), "{listed}");
    });
}

#[test]
fn a_drill_that_failed_is_reported_with_the_next_tunnel() {
    lab(|| {
        let (controller, _switch) = Controller::main(&(operator_login() + Controller::CHECK_IN));
        // Only new calls are cut off. A check-in that fails halfway has a tunnel for its alarm.
        controller.host.sh(
            "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; ct state established accept; }'",
        );
        let branch = controller.checked_in_by("A", Host::BRANCH);
        controller.host.sh("nft add rule ip t c iif wan0 meta l4proto udp drop");
        branch.until("a failed drill", |status| status.0["last_drill"]["failure"].is_object());
        controller.host.sh("nft delete table ip t");
        until("the report", || {
            controller.vsup("history A").succeeded().contains("a drill had failed")
        });
        // The failure was over by the time it could be told, so only the silence was an alarm.
        controller.hear("A", 2);
        let log = controller.alarm_log();
        assert!(log.iter().all(|line| line.contains("alarmType=branch-silent")), "{log:?}");
    });
}

#[test]
fn a_summoned_branch_keeps_its_tunnel_as_told_and_stops_no_service() {
    lab(|| {
        let (controller, _switch) = Controller::main(&(operator_login() + Controller::CHECK_IN));
        controller.enroll("SHELVED");
        controller.vsup("summon SHELVED").refused(1, "has never checked in");
        let mut branch = controller.checked_in_by("A", Host::BRANCH);
        let pid = branch.running("app");
        controller.vsup("summon a").succeeded();
        let status = branch
            .until("the summons", |status| status.0["countdowns"]["summons"].as_u64() > Some(3500));
        assert!(!status.in_maintenance());
        controller.until_listed("A", |listed| listed["summoned"] == false);
        let mut login = Login::of(&mut controller.ssh("A", "cat"));
        controller.hear("A", 2);
        branch.end(SIGKILL);
        branch.start();
        controller.hear("A", 2);
        login.assert_alive();
        drop(login);

        controller.vsup("summon A --for 0s").succeeded();
        controller.until_listed("A", |listed| listed["connected"] == false);
        assert_eq!((branch.running("app"), controller.alarm_log().len()), (pid, 0));
    });
}

#[test]
fn a_controller_that_is_restored_ends_with_its_branches_alarms_here_and_in_alertmanager() {
    lab(|| {
        let (mut controller, switch) =
            Controller::main("check_in: 2s\nalarms: [{alertmanager: http://127.0.0.1:9093}]\n");
        let _alertmanager =
            crate::consumers::alertmanager(&controller.host, 9093, "--cluster.listen-address=");
        let firing = |host: Host| {
            let alerts = host.sh("curl -s --noproxy '*' 127.0.0.1:9093/api/v2/alerts");
            let alerts: Vec<serde_json::Value> = serde_json::from_str(&alerts).unwrap();
            alerts
                .iter()
                .map(|alert| alert["labels"]["branch"].as_str().unwrap().to_owned())
                .collect::<Vec<_>>()
        };
        let host = controller.host;
        let recovers = controller.called_by("A", Host::BRANCH);
        let [breaks, forgotten] = [("b", 101), ("c", 102)]
            .map(|(name, number)| controller.checked_in_by(name, switch.host(name, number)));
        controller.vsup("backup /run/lab/backup").succeeded();
        recovers.vsup("maintenance leave --force").succeeded();
        for branch in [&breaks, &forgotten] {
            branch.vsup("maintenance enter").succeeded();
        }
        until("two other alerts", || {
            firing(host).len() == 2 && !firing(host).contains(&"A".into())
        });
        // The controller acknowledges c's clear but cannot pass it to Alertmanager. Restoring the
        // backup then loses that clear.
        host.sh("nft 'add table ip t; add chain ip t c { type filter hook output priority 0; tcp dport 9093 reject; }'");
        forgotten.vsup("maintenance leave --force").succeeded();
        controller.until_listed("c", |listed| listed["alarms"] == json!([]));

        controller.end(SIGTERM);
        host.sh("nft flush ruleset; cp /run/lab/backup /run/lab/main/state/store.a.sqlite");
        controller.start();
        let alarms = || {
            controller.branches().iter().map(|listed| listed["alarms"].clone()).collect::<Vec<_>>()
        };
        until("the branches' own alarms", || {
            alarms() == [json!([MAINTENANCE]), json!([]), json!([])]
        });
        until("the same in Alertmanager", || firing(host) == ["b"]);
    });
}
