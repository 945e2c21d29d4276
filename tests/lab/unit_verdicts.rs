//! vsup respects what systemd, and an operator through systemd, has decided about a unit.

use nix::sys::signal::{SIGKILL, SIGTERM};

use crate::rig::*;

const SLEEPS: &str = "ExecStart=/bin/sleep 600";
const INSTALL: &str = "[Install]\nWantedBy=default.target";
const QUICK: &str = "restart: {delay: 20ms, max_delay: 200ms}\n";

fn config(more: &str) -> String {
    format!("{more}services:\n  app: {{unit: app}}\n")
}

fn note(status: &Status, service: &str) -> String {
    status.service(service)["note"].as_str().unwrap_or_default().to_owned()
}

#[track_caller]
fn until_idle(branch: &Branch) -> Status {
    branch.until("it to be idle", |status| note(status, "app").starts_with("idle until"))
}

fn runs() -> usize {
    read("runs").lines().count()
}

#[test]
fn a_stop_holds_whichever_state_it_finds_the_unit_in() {
    let cases = ["auto-restart", "failed", "dead", "stop-post", "start-pre"];
    labs(
        || cases.map(String::from).into(),
        |state| {
            let unit = match state {
                "auto-restart" => "Restart=always\nRestartSec=1h",
                "stop-post" => "ExecStopPost=/bin/sh -c 'test -e /run/lab/armed && sleep 2; :'",
                "start-pre" => "ExecStartPre=/bin/sh -c 'test -e /run/lab/slow && sleep 600; :'",
                _ => "",
            };
            let systemd = Systemd::start(&[("app", &format!("{SLEEPS}\n{unit}"))]);
            let settings = "restart: {delay: 3s}\nmaintenance: {unready_for: 6s}\n";
            let branch = Branch::started(&config(settings));
            // Only the second failure in a row has a backoff.
            if !["auto-restart", "start-pre"].contains(&state) {
                branch.crash("app", 1);
            }
            let pid = branch.running("app");
            sh("touch /run/lab/armed /run/lab/slow");
            signal(pid, if state == "dead" { SIGTERM } else { SIGKILL });
            until(state, || systemd.show("app", "SubState") == state);
            sh("systemctl stop app");
            branch.until("the stop", |status| status.state("app") == "stopped");

            let status = branch.until("maintenance", Status::in_maintenance);
            assert_eq!(
                status.0["reason"],
                "app (stopped by an operator) has not been ready for 6s"
            );
            assert_eq!((status.state("app"), &*systemd.show("app", "MainPID")), ("stopped", "0"));
            sh("rm /run/lab/slow");
            branch.vsup("start app").succeeded();
            branch.running("app");
        },
    );
}

#[test]
fn a_try_restart_of_a_failed_unit_is_no_stop() {
    lab(|| {
        let systemd = Systemd::start(&[("app", SLEEPS)]);
        let branch = Branch::started(&config("restart: {delay: 3s}\n"));
        branch.crash("app", 2);
        until("its failure", || systemd.show("app", "SubState") == "failed");
        sh("systemctl try-restart app");
        branch.running("app");
    });
}

#[test]
fn a_bound_unit_comes_back_after_its_partners_crash_but_not_after_its_stop() {
    let cases = ["unwatched", "watched", "unwatched, restarts itself", "watched, restarts itself"];
    labs(
        || cases.map(String::from).into(),
        |case| {
            let restart =
                if case.ends_with("itself") { "Restart=always\nRestartSec=1" } else { "" };
            let bound = format!("{SLEEPS}\n[Unit]\nBindsTo=base.service\nAfter=base.service");
            let systemd =
                Systemd::start(&[("app", &bound), ("base", &format!("{SLEEPS}\n{restart}"))]);
            let base = if case.starts_with("watched") { "  base: {unit: base}\n" } else { "" };
            let branch = Branch::started(&(config(QUICK) + base));
            let pid = branch.running("app");
            kill(systemd.new_main("base", 0));
            let status = branch.until("a new run", |status| {
                status.state("app") == "running" && status.pid("app") != Some(pid)
            });
            assert_eq!(status.failures(), 1);

            sh("systemctl stop base");
            branch.until("the stop", |status| status.state("app") == "stopped");
            assert_eq!(branch.status().failures(), 1);
        },
    );
}

#[test]
fn a_unit_comes_back_after_vsup_has_restarted_one_that_it_requires() {
    lab(|| {
        let requires = format!("{SLEEPS}\n[Unit]\nRequires=base.service\nAfter=base.service");
        let _systemd = Systemd::start(&[("app", &requires), ("base", SLEEPS)]);
        let branch = Branch::started(&(config(QUICK) + "  base: {unit: base}\n"));
        branch.running("app");
        branch.running("base");
        branch.vsup("stop base").succeeded();
        branch.until("the wait", |status| note(status, "app") == "waiting for base.service");
        branch.vsup("start base").succeeded();
        branch.running("app");
        assert_eq!(branch.status().failures(), 0);
    });
}

#[test]
fn a_unit_comes_back_after_a_crash_two_bindings_away() {
    lab(|| {
        let bound_to = |unit| format!("{SLEEPS}\n[Unit]\nBindsTo={unit}\nAfter={unit}");
        let systemd = Systemd::start(&[
            ("app", &bound_to("middle.service")),
            ("middle", &bound_to("base.service")),
            ("base", SLEEPS),
        ]);
        let branch = Branch::started(&config(QUICK));
        let pid = branch.running("app");
        kill(systemd.new_main("base", 0));
        branch.until("a new run", |status| {
            status.state("app") == "running" && status.pid("app") != Some(pid)
        });
    });
}

#[test]
fn a_restart_by_vsup_brings_back_the_unwatched_units_that_it_took_down() {
    lab(|| {
        let tied = |tie| format!("{SLEEPS}\n[Unit]\n{tie}=app.service\nAfter=app.service");
        let systemd = Systemd::start(&[
            ("app", SLEEPS),
            ("user", &tied("Requires")),
            ("part", &tied("PartOf")),
            ("unused", &tied("Requires")),
        ]);
        let branch = Branch::started(&config(QUICK));
        branch.running("app");
        sh("systemctl start user part");
        let dependents = ["user", "part"].map(|unit| (unit, systemd.new_main(unit, 0)));
        branch.vsup("restart app").succeeded();
        for (unit, pid) in dependents {
            systemd.new_main(unit, pid);
        }
        assert_eq!(systemd.show("unused", "MainPID"), "0");
    });
}

#[test]
fn a_unit_that_vsup_took_down_waits_for_each_unit_that_it_requires() {
    lab(|| {
        let user = format!("{SLEEPS}\n[Unit]\nRequires=app.service other.service");
        let systemd = Systemd::start(&[("app", SLEEPS), ("other", SLEEPS), ("user", &user)]);
        let branch = Branch::started(&(config(QUICK) + "  other: {unit: other}\n"));
        branch.running("app");
        branch.running("other");
        sh("systemctl start user");
        let first_run = systemd.new_main("user", 0);
        for order in ["stop app", "stop other", "start app"] {
            branch.vsup(order).succeeded();
        }
        branch.running("app");
        branch.vsup("restart app").succeeded();
        branch.running("app");
        assert_eq!(systemd.show("other", "MainPID"), "0");
        branch.vsup("start other").succeeded();
        systemd.new_main("user", first_run);
    });
}

#[test]
fn a_running_unit_that_is_disabled_is_kept_running() {
    labs(
        || ["by its alias", "with an unused socket"].map(String::from).into(),
        |case| {
            let unit = format!("{SLEEPS}\n{INSTALL}\nAlias=alias.service");
            let _systemd = Systemd::start(&[("real", &unit)]);
            let socket = format!("[Socket]\nListenStream=/run/lab/real.sock\n{INSTALL}");
            let name = if case == "by its alias" { "alias" } else { "real" };
            if name == "real" {
                write("units/real.socket", &socket);
            }
            sh("ln -s real.service /run/lab/units/alias.service; systemctl start real");
            let branch = Branch::started(&format!("{QUICK}services: {{app: {{unit: {name}}}}}"));
            branch.running("app");
            // Remove the alias by hand. `systemctl disable` would do so, but not in the lab's
            // directory of units.
            sh("rm /run/lab/units/alias.service; systemctl daemon-reload");
            branch.crash("app", 1);
            branch.running("app");
            assert_eq!(branch.status().failures(), 1);
        },
    );
}

#[test]
fn a_disabled_or_masked_unit_is_not_started_and_its_alarm_says_why() {
    labs(
        || ["disabled", "masked"].map(String::from).into(),
        |case| {
            let systemd = Systemd::start(&[("app", &format!("{SLEEPS}\n{INSTALL}"))]);
            if case == "masked" {
                sh("ln -sf /dev/null /run/lab/units/app.service");
            }
            let (_responder, sink) = staging();
            let settings = format!("{QUICK}maintenance: {{unready_for: 2s}}\n");
            let branch = Branch::with_snapshot(&config(&settings), SNAPSHOT);
            let cause = sink.got(MAINTENANCE, "raised").json()["cause"].clone();
            assert_eq!(
                cause["reason"],
                format!("app ({case} in systemd) has not been ready for 2s")
            );
            assert_eq!((branch.status().failures(), &*systemd.show("app", "MainPID")), (0, "0"));
            assert!(branch.vsup("check").err.contains(&format!("app.service is {case}")));

            let started = branch.vsup("start app").succeeded();
            if case == "disabled" {
                // An operator has started the disabled unit, so vsup keeps it running.
                branch.crash("app", 1);
                branch.running("app");
            } else {
                branch.until("the refusal", |status| note(status, "app") == "masked in systemd");
                assert_eq!(branch.status().failures(), 0, "{started}");
            }
        },
    );
}

#[test]
fn a_unit_whose_condition_is_false_is_skipped_and_holds_nothing_up() {
    let cases =
        ["[Unit]\nConditionPathExists=/run/lab/modem", "ExecCondition=/bin/ls /run/lab/modem"];
    labs(
        || cases.map(String::from).into(),
        |condition| {
            let _systemd = Systemd::start(&[("app", &format!("{SLEEPS}\n{condition}"))]);
            let web = "  web: {command: [sleep, '600'], needs: app}\n";
            let branch = Branch::started(&(config(QUICK) + web));
            branch.running("web");
            let status = branch.until("the skip", |status| note(status, "app").contains("skipped"));
            assert_eq!((status.state("app"), status.restarts("app")), ("done", 0));

            write("modem", "");
            sh("systemctl start app");
            branch.running("app");
        },
    );
}

#[test]
fn a_socket_activated_unit_is_healthy_while_idle_and_only_its_crashes_count() {
    lab(|| {
        // The service accepts one connection, and exits.
        let serve = "open L, '<&=3'; accept C, L; exit -e '/run/lab/bad' ? 3 : 0";
        write("serve.pl", serve);
        let unit =
            "ExecStart=/usr/bin/perl /run/lab/serve.pl\nStartLimitInterval=1h\nStartLimitBurst=7";
        let systemd = Systemd::start(&[("app", unit)]);
        write("units/app.socket", "[Socket]\nListenStream=/run/lab/app.sock\n");
        sh("systemctl start app.socket");
        let web = "  web: {command: [sleep, '600'], needs: app}\n";
        let branch = Branch::started(&(config(QUICK) + web));
        until_idle(&branch);
        let web = branch.running("web");
        let request = || {
            sh("socat -u UNIX-CONNECT:/run/lab/app.sock - || true");
            until("its exit", || systemd.show("app", "MainPID") == "0");
        };
        (0..6).for_each(|_| request());
        let status = until_idle(&branch);
        assert_eq!((status.failures(), status.pid("web")), (0, Some(web)));
        branch.vsup("status app").succeeded();

        write("bad", "");
        request();
        branch.until("the failure", |status| status.failures() == 1);
        until_idle(&branch);

        // At the start limit, systemd gives the socket up too.
        sh("rm /run/lab/bad");
        request();
        branch.until("the socket's failure", |status| {
            status.last_exit("app") == "app.socket has failed"
        });
        until("the socket", || systemd.show("app.socket", "ActiveState") == "active");
        until_idle(&branch);
    });
}

#[test]
fn a_timers_job_runs_only_when_its_timer_says() {
    lab(|| {
        let job = "Type=oneshot\nExecStart=/bin/sh -c 'echo >>/run/lab/runs; \
                   until test -e /run/lab/end; do sleep 0.1; done; exit 3'";
        let _systemd = Systemd::start(&[("app", job)]);
        write("units/app.timer", "[Timer]\nOnActiveSec=1h\n");
        let branch = Branch::started(&config(QUICK));
        branch.until("the timer", |status| note(status, "app").contains("app.timer, which is not"));
        sh("systemctl start app.timer");
        until_idle(&branch);
        assert_eq!(runs(), 0);

        sh("systemctl start --no-block app");
        branch.running("app");
        write("end", "");
        branch.until("the failure", |status| status.failures() == 1);
        until_idle(&branch);
        branch.vsup("upgrade").succeeded();
        until_idle(&branch);
        assert_eq!(runs(), 1);
    });
}

#[test]
fn the_death_of_an_init_scripts_daemon_is_a_failure() {
    lab(|| {
        let script = "Type=forking\nGuessMainPID=no\nRemainAfterExit=yes\nKillMode=process\n\
                      ExecStart=/bin/sh -c 'sleep 600 & echo $! >>/run/lab/runs'";
        let setup = "Type=oneshot\nRemainAfterExit=yes\nExecStart=/bin/true";
        let _systemd = Systemd::start(&[("app", script), ("setup", setup)]);
        let branch = Branch::started(&(config(QUICK) + "  setup: {unit: setup}\n"));
        branch.until("both", |status| {
            (status.state("app"), status.state("setup")) == ("running", "done")
        });
        kill(read("runs").trim().parse().unwrap());
        until("a new daemon", || runs() == 2);
        let status = branch.until("the run", |status| status.state("app") == "running");
        assert_eq!((status.failures(), status.last_exit("app")), (1, "its last process has ended"));
    });
}

#[test]
fn a_name_that_becomes_an_alias_is_followed_and_has_its_log() {
    lab(|| {
        let talks = "ExecStart=/bin/sh -c 'echo run $$$$; exec sleep 600'";
        let systemd = Systemd::start(&[("app", talks)]);
        let branch = Branch::started(&config(QUICK));
        let pid = branch.running("app");
        sh("cd /run/lab/units; mv app.service real.service; ln -s real.service app.service
            systemctl daemon-reload");
        sh("systemctl restart real");
        let pid = systemd.new_main("real", pid);
        branch.until("the new run", |status| status.pid("app") == Some(pid));
        branch.crash("app", 1);
        branch.until("the failure", |status| status.failures() == 1);
        let line = format!("run {}", branch.running("app"));
        until("its output", || branch.vsup("logs app").out.contains(&line));
    });
}
