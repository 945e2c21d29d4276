//! Crashes open a tunnel and raise the alarm; recovery undoes both.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

const CRASHING: &str =
    "restart: {delay: 20ms, max_delay: 200ms}\nservices:\n  app:\n    command: exit 3\n";

fn recovering_after(wait: &str) -> String {
    format!("maintenance: {{recover_after: {wait}}}\n{}", Branch::APP)
}

#[track_caller]
fn assert_still_retried(branch: &Branch) {
    let before = branch.status().restarts("app");
    branch.until("more retries", |status| status.restarts("app") >= before + 3);
}

#[test]
fn fourth_crash_in_window_opens_the_tunnel() {
    lab(|| {
        let (responder, sink) = staging();
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);

        branch.crash("app", 3);
        branch.running("app");
        let screen = branch.vsup("status").succeeded();
        assert!(screen.contains("3 of 4 in 15m"), "{screen}");
        assert_eq!(branch.status().tunnel("state"), "off");
        assert!(pids_of("charon-systemd").is_empty() && sink.posts().is_empty());

        branch.crash("app", 1);
        let post = sink.got(MAINTENANCE, "raised");
        let alarm = post.json();
        let lease = responder.leases()[0];
        assert_eq!((&alarm["management_ip"], post.from), (&json!(lease), lease));
        assert_eq!(post.headers["content-type"], "application/json");
        assert_eq!(alarm["text"], "Branch BRANCH1 is connected in maintenance mode");
        assert_eq!([&alarm["branch"], &alarm["chassis_id"]], ["BRANCH1", "SN-0042"]);
        assert_eq!([&alarm["cause"]["service"], &alarm["cause"]["exit"]], ["app", "signal 9"]);
        assert_eq!(
            (&alarm["cause"]["restarts"], &alarm["severity"]),
            (&json!(4), &json!("critical"))
        );
        responder.host.connect_to_branch(lease);

        assert_eq!(branch.tunnel_up(), lease);
        let screen = branch.vsup("status");
        assert!(screen.code == 2 && screen.out.contains(&lease.to_string()), "{screen:#?}");
        assert_eq!(sh("stat -c %a /run/lab/branch/run/swanctl/swanctl.conf"), "600\n");
    });
}

#[test]
fn recovery_clears_the_alarm_and_leaves_nothing_behind() {
    lab(|| {
        let (responder, sink) = staging();
        let before = network_state();
        let branch = Branch::with_snapshot(&recovering_after("3s"), SNAPSHOT);
        branch.crash("app", 4);
        let raised = sink.got(MAINTENANCE, "raised").json();

        let cleared = sink.got(MAINTENANCE, "cleared").json();
        assert!(cleared["seq"].as_u64() > raised["seq"].as_u64() && cleared["id"] != raised["id"]);
        assert_eq!(cleared["epoch"], raised["epoch"]);
        assert_eq!(branch.recovered().failures(), 0);
        assert_eq!(network_state(), before);
        assert_eq!(pids_of("charon-systemd"), [0; 0]);
        until("the controller to let go", || responder.leases().is_empty());
        branch.vsup("status").succeeded();
    });
}

#[test]
fn an_instant_exit_and_a_missing_binary_count() {
    lab(|| {
        for (command, exit) in
            [("[/bin/true]", "exit 0"), ("[/no/such]", "cannot run /no/such: No such")]
        {
            let mut branch = Branch::started(&CRASHING.replace("exit 3", command));
            let status = branch.until("maintenance", Status::in_maintenance);
            assert!(status.last_exit("app").starts_with(exit), "{status:?}");
            branch.end(SIGTERM);
            sh("rm -r /run/lab/branch");
        }
    });
}

#[test]
fn a_service_that_is_not_critical_never_counts() {
    lab(|| {
        let branch = Branch::started(&format!("{CRASHING}    critical: false\n"));
        let status = branch.until("many failures", |status| status.restarts("app") >= 6);
        assert_eq!((status.in_maintenance(), status.failures()), (false, 0));
    });
}

#[test]
fn with_no_snapshot_services_are_retried_and_an_import_opens_the_tunnel() {
    lab(|| {
        let (_responder, sink) = staging();
        let branch = Branch::started(CRASHING);
        assert!(branch.blocked_by("no snapshot").in_maintenance());
        assert_still_retried(&branch);
        branch.import(SNAPSHOT);
        sink.got(MAINTENANCE, "raised");
    });
}

#[test]
fn with_the_controller_silent_services_are_retried_and_the_alarm_comes_later() {
    lab(|| {
        let (responder, sink) = staging();
        responder.host.sh("nft add table ip lab
            nft add chain ip lab in '{ type filter hook input priority 0; policy drop; }'");
        let branch = Branch::with_snapshot(CRASHING, SNAPSHOT);
        let status = branch.blocked_by("192.0.2.1: no answer");
        assert_eq!((status.tunnel("state"), status.tunnel("management_ip")), ("connecting", ""));
        assert_still_retried(&branch);
        responder.host.sh("nft flush ruleset");
        sink.got(MAINTENANCE, "raised");
    });
}

#[test]
fn with_the_key_refused_services_are_retried_and_the_alarm_comes_later() {
    lab(|| {
        let (responder, sink) = staging();
        responder.load(&Responder::sample().replace(KEY, "another key"));
        let branch = Branch::with_snapshot(CRASHING, SNAPSHOT);
        branch.blocked_by("refused this branch's key");
        assert_still_retried(&branch);
        responder.load(&Responder::sample());
        sink.got(MAINTENANCE, "raised");
    });
}

#[test]
fn with_the_controller_absent_services_are_retried_and_the_alarm_comes_later() {
    lab(|| {
        let branch = Branch::with_snapshot(CRASHING, SNAPSHOT);
        branch.blocked_by("no route to 192.0.2.1");
        let host = controller_host();
        let sink = Sink::start(&host, "10.255.0.1:8470");
        branch.blocked_by("no answer");
        assert_still_retried(&branch);
        let _responder = Responder::start(&host);
        sink.got(MAINTENANCE, "raised");
    });
}

#[test]
fn each_refusal_by_the_controller_is_named() {
    lab(|| {
        let (responder, _sink) = staging();
        let branch = Branch::with_snapshot(CRASHING, &SNAPSHOT.replace("staging@", "other@"));
        for (from, to, cause) in [
            ("pools = management", "", "management IP"),
            (
                "local_ts = 10.255.0.0/24",
                "local_ts = 10.9.0.0/24",
                "refused the snapshot's subnets",
            ),
            ("version = 2", "proposals = aes128-sha1-modp1024", "no IKE proposal"),
            ("local_ts", "esp_proposals = aes192-sha1\nlocal_ts", "no ESP proposal"),
        ] {
            responder.load(&Responder::sample().replace(from, to));
            // A changed snapshot ends the backoff.
            branch.import(&SNAPSHOT.replace("SN-0042", &cause.replace('\'', "")));
            assert_ne!(branch.blocked_by(cause).tunnel("state"), "up");
        }
    });
}

#[test]
fn only_2xx_is_delivery_and_each_resend_has_the_same_id() {
    lab(|| {
        let host = controller_host();
        let _responder = Responder::start(&host);
        let branch = Branch::with_snapshot(CRASHING, SNAPSHOT);
        branch.tunnel_up();
        until("the cause on the screen", || {
            branch.vsup("status").out.contains("Connection refused")
        });
        assert_eq!(branch.status().undelivered(), 1);

        let sink = Sink::answering(&host, "10.255.0.1:8470", 307);
        until("a redirected attempt", || !sink.posts().is_empty());
        until("the redirect to go unfollowed", || {
            branch.vsup("status").out.contains("answered 307")
        });
        assert_eq!(branch.status().undelivered(), 1);
        sink.answer(200);
        assert_eq!(sink.got(MAINTENANCE, "raised").json()["id"], sink.posts()[0].json()["id"]);
        branch.until("delivery", |status| status.undelivered() == 0);
    });
}

#[test]
fn an_undelivered_clear_outlasts_a_reboot_and_reopens_the_tunnel() {
    lab(|| {
        let (responder, sink) = staging();
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.crash("app", 4);
        sink.got(MAINTENANCE, "raised");
        let host = responder.host;
        responder.stop();
        branch.vsup("maintenance leave --force").succeeded();

        branch.end(SIGTERM);
        sh("rm -r /run/lab/branch/run");
        let _responder = Responder::start(&host);
        branch.start();
        sink.got(MAINTENANCE, "cleared");
        branch.recovered();
    });
}

#[test]
fn the_window_and_the_mode_survive_a_restart() {
    lab(|| {
        let (responder, sink) = staging();
        let before = network_state();
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.crash("app", 2);
        assert!(branch.end(SIGTERM).success());
        branch.start();
        branch.crash("app", 1);
        until("the third failure to be kept", || {
            read("branch/run/state").contains("\"restarts\":3")
        });
        branch.end(SIGKILL);
        branch.start();
        assert_eq!(branch.status().failures(), 3);

        branch.crash("app", 1);
        sink.got(MAINTENANCE, "raised");
        assert!(branch.end(SIGTERM).success());
        assert_eq!((network_state(), pids_of("sleep")), (before, vec![]));
        sh("rm -r /run/lab/branch/run");
        branch.start();
        assert!(branch.status().in_maintenance());
        responder.host.connect_to_branch(branch.tunnel_up());
        assert!(sink.posts().iter().all(|post| post.json()["state"] == "raised"));
    });
}

#[test]
fn alarms_ignore_proxy_variables() {
    lab(|| {
        let (_responder, sink) = staging();
        let mut branch = Branch::new(CRASHING);
        branch.import(SNAPSHOT);
        let proxies =
            ["http_proxy", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name, "http://127.0.0.1:9"));
        branch.start_as(
            branch.command("run").envs(proxies).env_remove("no_proxy").env_remove("NO_PROXY"),
        );
        sink.got(MAINTENANCE, "raised");
    });
}
