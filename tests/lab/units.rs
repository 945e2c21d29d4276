//! Services that systemd runs. The VM has the same with Debian's own units.

use std::time::Duration;

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::rig::*;

const ALWAYS: &str = "ExecStart=/bin/sleep 600\nRestart=always\nStartLimitInterval=0";
const NEVER: &str = "ExecStart=/bin/sleep 600";
const APP: &str =
    "restart: {delay: 20ms, max_delay: 200ms}\nservices:\n  app: {unit: app.service}\n";

fn with(keys: &str) -> String {
    APP.replace("app.service", &format!("app.service, {keys}"))
}

fn four_kills_bring_the_alarm(unit: &str) {
    let _systemd = Systemd::start(&[("app", unit)]);
    let (_responder, sink) = staging();
    let branch = Branch::with_snapshot(APP, SNAPSHOT);
    branch.crash("app", 3);
    branch.running("app");
    assert_eq!((branch.status().failures(), branch.status().in_maintenance()), (3, false));
    branch.crash("app", 1);
    let alarm = sink.got(MAINTENANCE, "raised").json();
    assert!(alarm["cause"]["reason"].as_str().unwrap().ends_with("app, signal 9"), "{alarm}");
    branch.running("app");
    assert_eq!(branch.status().failures(), 4);
}

#[test]
fn four_kills_of_a_unit_that_restarts_bring_the_alarm() {
    lab(|| four_kills_bring_the_alarm(ALWAYS));
}

#[test]
fn four_kills_of_a_unit_that_does_not_restart_bring_the_alarm() {
    lab(|| four_kills_bring_the_alarm(NEVER));
}

#[test]
fn each_quick_kill_counts_once_and_a_clean_exit_too() {
    lab(|| {
        let systemd = Systemd::start(&[("app", &format!("{ALWAYS}\nRestartSec=0"))]);
        let branch = Branch::started(APP);
        let mut pid = branch.running("app");
        for harm in [SIGKILL, SIGKILL, SIGTERM, SIGKILL, SIGTERM] {
            signal(pid, harm);
            pid = systemd.new_main("app", pid);
        }
        let status = branch.until("the last run", |status| status.pid("app") == Some(pid));
        assert_eq!((status.failures(), status.last_exit("app")), (5, "signal 15"));
        assert!(branch.vsup("status").out.contains("5 in 15m, past the limit of 4"));
    });
}

#[test]
fn what_an_operator_does_through_systemd_or_vsup_is_no_failure() {
    lab(|| {
        // The unit exits with an error when told to stop, as many daemons do.
        let grumpy = "ExecStart=/bin/sh -c 'trap \"exit 3\" TERM; trap \"echo >>/run/lab/reloads\" HUP; \
                      touch /run/lab/trapped; while :; do sleep 1 & wait; done'\n\
                      ExecStartPost=/bin/sh -c 'until rm /run/lab/trapped; do sleep 0.02; done'\n\
                      ExecReload=/bin/sh -c 'kill -HUP $MAINPID'\nRestart=always\nStartLimitInterval=0";
        let systemd = Systemd::start(&[("app", grumpy)]);
        let branch =
            Branch::started(&format!("{APP}  web: {{command: [sleep, '600'], needs: app}}\n"));
        let web = branch.running("web");
        let runs_as_systemd_says = || {
            let pid = systemd.new_main("app", 0);
            branch.until("app", |status| {
                status.state("app") == "running" && status.pid("app") == Some(pid)
            });
            pid
        };
        sh("systemctl restart app");
        let pid = runs_as_systemd_says();
        branch.until("web to follow", |status| status.pid("web").is_some_and(|pid| pid != web));
        sh("systemctl daemon-reload");
        branch.vsup("reload app").succeeded();
        until("the reload", || read("reloads") == "\n");
        assert_eq!(runs_as_systemd_says(), pid);

        sh("systemctl stop app");
        branch.until("the stop", |status| {
            status.state("app") == "stopped" && status.state("web") == "waiting"
        });
        sh("systemctl start app");
        let pid = runs_as_systemd_says();
        branch.vsup("restart app").succeeded();
        assert_ne!(runs_as_systemd_says(), pid);
        assert_eq!(branch.json("stop app")["state"], "stopped");
        assert_eq!(systemd.show("app", "MainPID"), "0");
        branch.vsup("start app").succeeded();
        runs_as_systemd_says();
        branch.running("web");
        assert_eq!((branch.status().failures(), branch.status().restarts("app")), (0, 0));
    });
}

#[test]
fn a_unit_at_its_start_limit_comes_back_and_shows_what_each_run_printed() {
    lab(|| {
        let unit = "ExecStart=/bin/sh -c 'echo run $$$$; test -e /run/lab/mended && exec sleep 600; sleep 0.1; exit 7'\n\
                    Restart=always\nRestartSec=0\nStartLimitInterval=1h\nStartLimitBurst=2";
        let _systemd = Systemd::start(&[("app", unit)]);
        let branch = Branch::started(APP);
        let status =
            branch.until("more runs than the limit allows", |status| status.restarts("app") > 4);
        assert_eq!(status.last_exit("app"), "exit 7");
        write("mended", "");
        let status =
            branch.until("a run that lasts", |status| status.service("app")["ready_seconds"] == 1);
        let printed =
            |entry: &serde_json::Value| entry["line"].as_str().unwrap().starts_with("run ");
        let logs = branch.json("logs app");
        let runs = logs.as_array().unwrap().iter().filter(|entry| printed(entry)).count();
        assert_eq!(runs as u64, status.restarts("app") + 1);
        let report = branch.json("status app");
        assert_eq!(report["unit"], "app.service");
        let lines = report["last_failures"][0]["last_lines"].as_array().unwrap();
        assert!(lines.len() == 1 && lines[0].as_str().unwrap().starts_with("run "), "{report}");
    });
}

#[test]
fn a_unit_that_cannot_start_is_named_and_retried() {
    lab(|| {
        let _systemd = Systemd::start(&[
            ("env", "ExecStart=/bin/sleep 600\nEnvironmentFile=/run/lab/later"),
            ("if", "ExecStart=/bin/sleep 600\n[Unit]\nAssertPathExists=/run/lab/later"),
            ("once", "Type=oneshot\nExecStart=/bin/sh -c 'echo >>/run/lab/once'"),
        ]);
        let branch = Branch::started(&format!(
            "{APP}  env: {{unit: env}}\n  if: {{unit: if}}\n  once: {{unit: once}}\n"
        ));
        let warnings = branch.vsup("check").err;
        assert_eq!(warnings.matches("would not start").count(), 1);
        assert!(warnings.contains("app would not start: app.service does not exist"), "{warnings}");
        for (name, cause) in [("app", "not found"), ("env", "resources"), ("if", "an assertion")] {
            branch.until(cause, |status| {
                status.last_exit(name).contains(cause) && status.restarts(name) > 1
            });
        }
        write("later", "");
        Systemd::write_unit("app", NEVER);
        sh("systemctl daemon-reload");
        for name in ["app", "env", "if"] {
            branch.running(name);
        }
        assert_eq!((branch.status().state("once"), &*read("once")), ("done", "\n"));
    });
}

#[test]
fn health_and_guards_work_on_a_unit() {
    lab(|| {
        let unit = "ExecStart=/bin/sh -c 'grep -q good /run/lab/app.conf && touch /run/lab/well && exec sleep 600'\n\
                    Restart=always\nRestartSec=1h";
        let _systemd = Systemd::start(&[("app", unit)]);
        write("app.conf", "good");
        let branch = Branch::started(&with(
            "restart: {reset_after: 100ms}, guard: [{file: /run/lab/app.conf}], \
             health: {exec: [test, -e, /run/lab/well], every: 200ms, timeout: 20s}",
        ));
        let pid = branch.running("app");
        until("a good copy", || {
            path("branch/state/guarded").read_dir().is_ok_and(|copies| copies.count() == 2)
        });
        sh("rm /run/lab/well");
        let status = branch
            .until("a new run", |status| status.pid("app").is_some_and(|current| current != pid));
        assert!(status.last_exit("app").starts_with("health check failed"), "{status:?}");

        branch
            .until("its health", |status| status.service("app")["probes"][0]["result"] == "passed");
        write("app.conf", "");
        branch.crash("app", 1);
        branch.running("app");
        assert_eq!((branch.status().failures(), &*read("app.conf")), (2, "good"));
    });
}

#[test]
fn a_hold_pauses_systemds_restarts_and_vsup_leaves_units_running_when_it_goes() {
    lab(|| {
        let slow = format!("{ALWAYS}\nRestartSec=1h");
        let systemd = Systemd::start(&[("app", &slow), ("other", ALWAYS)]);
        let mut branch = Branch::started(&format!(
            "{APP}  db: {{command: [sleep, '600']}}\n  other: {{unit: other, needs: db}}\n  \
             web: {{command: [sleep, '600'], needs: other}}\n"
        ));
        let pids = ["app", "other", "web"].map(|name| branch.running(name));
        branch.vsup("upgrade").succeeded();
        assert_eq!(["app", "other", "web"].map(|name| branch.running(name)), pids);

        branch.crash("app", 1);
        branch.until("systemd's wait", |status| {
            status.service("app")["note"] == "systemd restarts it"
        });
        branch.vsup("maintenance hold 1h").succeeded();
        branch.until("the pause", |status| status.service("app")["note"] == "paused by the hold");
        assert_ne!(systemd.show("app", "SubState"), "auto-restart");

        assert!(branch.end(SIGTERM).success());
        systemd.new_main("app", 0);
        assert_eq!([is_alive(pids[1]), is_alive(pids[2])], [true, false]);
    });
}

#[test]
fn a_unit_that_owns_the_wan_is_kept_down_for_the_tunnels_turn() {
    lab(|| {
        let systemd = Systemd::start(&[("app", &format!("{ALWAYS}\nRestartSec=300ms"))]);
        let (_responder, sink) = staging();
        let config = format!("maintenance: {{wan_turn: 3s}}\n{}", with("owns_wan: true"));
        let branch = Branch::with_snapshot(&config, SNAPSHOT);
        branch.crash("app", 4);
        sink.got(MAINTENANCE, "raised");
        branch
            .until("the turn", |status| status.service("app")["note"] == "the tunnel has the WAN");
        assert_eq!(systemd.show("app", "MainPID"), "0");
        branch.running("app");
        assert_eq!((branch.status().tunnel("state"), branch.status().failures()), ("off", 4));
    });
}

#[test]
fn failures_while_systemd_re_executes_are_counted_afterwards() {
    lab(|| {
        let systemd = Systemd::start(&[("app", ALWAYS)]);
        let branch = Branch::started(APP);
        let mut pid = branch.running("app");
        signal(branch.pid(), SIGSTOP);
        sh("systemctl daemon-reexec");
        until("it to answer", || sh("systemctl is-active app || true") == "active\n");
        for _ in 0..2 {
            kill(pid);
            pid = systemd.new_main("app", pid);
        }
        signal(branch.pid(), SIGCONT);
        let status = branch.until("the last run", |status| status.pid("app") == Some(pid));
        assert_eq!(status.failures(), 2);
        branch.crash("app", 1);
        branch
            .until("the next failure", |status| status.failures() == 3 && !status.warns("systemd"));
    });
}

#[test]
fn a_hung_systemd_blocks_no_rescue_and_ends_no_service() {
    lab(|| {
        let systemd = Systemd::start(&[("app", ALWAYS)]);
        let (_responder, sink) = staging();
        let config = with("owns_wan: true") + "  web: {command: [sleep, '600'], needs: app}\n";
        let mut branch = Branch::with_snapshot(&config, SNAPSHOT);
        let pids = [branch.running("app"), branch.running("web")];
        signal(systemd.pid(), SIGSTOP);
        branch.end(SIGKILL);
        branch.start();
        assert_eq!(branch.status().service("app")["note"], "systemd has not answered");
        branch.vsup("maintenance enter").succeeded();
        sink.got(MAINTENANCE, "raised");
        signal(systemd.pid(), SIGCONT);
        assert_eq!([branch.running("app"), branch.running("web")], pids);
    });
}

#[test]
fn a_reload_moves_a_service_to_systemd_and_back() {
    lab(|| {
        let systemd = Systemd::start(&[("app", NEVER)]);
        let branch = Branch::started(Branch::APP);
        let own = branch.running("app");
        branch.configure(APP);
        branch.vsup("reload").succeeded();
        let unit = systemd.new_main("app", 0);
        branch.until("the unit", |status| status.pid("app") == Some(unit));
        assert!(!is_alive(own));
        branch.configure(Branch::APP);
        branch.vsup("reload").succeeded();
        let status = branch
            .until("its own", |status| status.pid("app").is_some_and(|current| current != unit));
        assert!(is_alive(unit) && status.failures() == 0);
    });
}

#[test]
fn thirty_units_cause_no_wakeup() {
    lab(|| {
        let _systemd = Systemd::start(&[("app@", ALWAYS)]);
        let services: String = (0..30).map(|n| format!("  app{n}: {{unit: app@{n}}}\n")).collect();
        let branch = Branch::started(&format!("services:\n{services}"));
        for n in 0..30 {
            branch.running(&format!("app{n}"));
        }
        branch.until_asleep_for(Duration::from_secs(11));
    });
}

#[test]
fn an_env_file_gives_what_it_gives_a_unit() {
    lab(|| {
        write("app.env", shipped("tests/lab/data/app.env"));
        let _systemd = Systemd::start(&[(
            "app",
            &format!("{NEVER}\nType=exec\nEnvironmentFile=/run/lab/app.env"),
        )]);
        let branch = Branch::started(&format!(
            "{APP}  own: {{command: [sleep, '600'], env_file: /run/lab/app.env}}\n"
        ));
        let [theirs, ours] = ["app", "own"].map(|name| {
            sh(&format!(
                "grep -zE '^(T_|CACHE|WORKERS)' /proc/{}/environ | sort -z",
                branch.running(name)
            ))
        });
        assert_eq!(ours, theirs);
        let options =
            "CACHE_OPTS=--listen 127.0.0.1:8080   --origin 192.0.2.80:80   --memory 64m\0";
        assert!(ours.starts_with(options) && ours.matches('\0').count() == 17, "{ours:?}");
        assert!(branch.vsup("check").err.contains("app.env:8: this is not NAME=value"));
    });
}
