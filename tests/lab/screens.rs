//! What an operator reads.

use crate::rig::*;

#[test]
fn status_of_one_service_has_its_why_its_probes_and_the_lines_of_the_run_that_failed() {
    lab(|| {
        let branch = Branch::started(
            "services:
  app:
    command: echo run $$; printf 'waiting for a lock'; exec sleep 600
    ready: {exec: [test, -e, /run/lab/go]}
    health: {tcp: '127.0.0.1:9', every: 1h}
",
        );
        until("the open line", || branch.vsup("logs app").out.ends_with("waiting for a lock\n"));
        let ran = branch.vsup("status app");
        assert!(ran.code == 1 && ran.out.contains("starting, not ready: exit 1"), "{ran:?}");

        write("go", "");
        branch.vsup("status app --wait 40s").succeeded();
        branch.vsup("restart app").succeeded();
        let pid = branch.running("app");
        until("its lines", || branch.vsup("logs app").out.matches("a lock").count() == 2);
        branch.crash("app", 1);
        branch.running("app");
        until("the failure", || branch.json("status app")["last_failures"][0].is_object());
        let lines = &branch.json("status app")["last_failures"][0]["last_lines"];
        assert_eq!(*lines, serde_json::json!([format!("run {pid}"), "waiting for a lock"]));
        let screen = branch.vsup("status app").succeeded();
        for part in
            ["ready, exec test: passed", "tcp 127.0.0.1:9, every 1h", "signal 9", "Last lines"]
        {
            assert!(screen.contains(part), "{part}: {screen}");
        }
        branch.vsup("status nosuch").refused(1, "no service `nosuch`");
    });
}

#[test]
fn events_are_picked_by_time_and_by_service() {
    lab(|| {
        let branch =
            Branch::started(&format!("{}  db: {{command: [sleep, '600']}}\n", Branch::APP));
        let failures = |options: &str| {
            let mut events = branch.json(&format!("events {options}")).as_array().unwrap().clone();
            events.retain(|event| event["kind"] == "failure");
            events
        };
        let count = |options: &str| failures(options).len();
        branch.crash("app", 1);
        until("the first", || count("--since 1h") == 1);
        branch.crash("db", 2);
        until("the others", || count("--service db") == 2);
        let time = failures("--service db")[0]["time"].as_str().unwrap().to_owned();
        let counts = [
            &*format!("--since {time}"),
            "--since 2020-01-01",
            "--since 9999-01-01",
            "--service app",
        ];
        assert_eq!(counts.map(count), [2, 3, 0, 1]);
        branch.vsup("events --since soon").refused(64, "such as 2h");
        branch.vsup("events --service nosuch").refused(1, "no service `nosuch`");
    });
}

#[test]
fn a_branch_whose_reachable_fails_is_not_called_healthy() {
    lab(|| {
        let probe = "maintenance: {reachable: {exec: [test, -e, /run/lab/up], every: 50ms}}\n";
        let branch = Branch::with_snapshot(&(probe.to_owned() + Branch::APP), SNAPSHOT);
        branch.until("the probe", |status| {
            status.warns("`reachable` is failing") && status.state("app") == "running"
        });
        let ran = branch.vsup("status");
        assert!(ran.code == 1 && ran.out.contains("normal, degraded"), "{ran:?}");
        write("up", "");
        assert!(branch.vsup("status --wait 40s").succeeded().contains("normal, healthy"));
    });
}

#[test]
fn a_tunnel_over_the_hosts_routes_names_the_step_that_is_missing() {
    lab(|| {
        let _internet = Internet::new();
        let branch = Branch::in_maintenance(SNAPSHOT);
        branch.blocked_by("no link");
        for (mend, next) in [
            ("ip link set wan0 up", "no address"),
            ("ip addr add 198.51.100.7/24 dev wan0", "no gateway, so there is no route"),
            ("ip route add default via 198.51.100.9", "no gateway: 198.51.100.9 is silent on wan0"),
            ("ip route replace default via 198.51.100.1", "no answer from the controller"),
        ] {
            sh(mend);
            branch.blocked_by(next);
        }
    });
}
