//! `check`, `snapshot`, `status` and `events`, and what they do with bad input.

use nix::sys::signal::SIGTERM;

use crate::rig::*;

#[test]
fn a_snapshot_is_sealed_listed_shown_rendered_and_removed() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        branch.vsup("snapshot import /run/lab/snapshot.yaml --name BRANCH-PRESTAGING").succeeded();
        sh("rm /run/lab/snapshot.yaml");
        assert_eq!(
            sh("cd /run/lab/branch/state/snapshots; stat -c %a . * | xargs"),
            "700 600 600 600 600\n"
        );
        let listed = branch.json("snapshot list");
        assert_eq!(
            [&listed[0]["name"], &listed[1]["name"]],
            ["BRANCH-POSTSTAGING", "BRANCH-PRESTAGING"]
        );

        for (command, key) in [("show", KEY.to_owned()), ("render", hex::encode(KEY))] {
            for format in ["", " --json"] {
                let masked = branch.vsup(&format!("snapshot {command}{format}")).succeeded();
                assert!(
                    masked.contains("staging@example.net") && !masked.contains(&key),
                    "{masked}"
                );
                let shown = branch.vsup(&format!("snapshot {command} --show-secrets{format}"));
                assert!(shown.succeeded().contains(&key));
            }
        }

        branch.vsup("snapshot remove").refused(64, "name the snapshot");
        branch.vsup("snapshot remove BRANCH-POSTSTAGING").succeeded();
        branch.vsup("snapshot remove BRANCH-POSTSTAGING").refused(1, "there is no snapshot");
        assert_eq!(branch.json("snapshot list")[0]["name"], "BRANCH-PRESTAGING");
    });
}

#[test]
fn either_copy_of_a_snapshot_heals_the_other() {
    lab(|| {
        let branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        let copy = |suffix| format!("branch/state/snapshots/BRANCH-POSTSTAGING.{suffix}");
        let good = read(&copy("a"));
        for suffix in ["a", "b"] {
            write(&copy(suffix), good.replace("192.0.2.1", "192.0.2.9"));
            assert_eq!(branch.json("snapshot show")["controllers"][0]["address"], "192.0.2.1");
            assert_eq!(read(&copy(suffix)), good);
        }
        for suffix in ["a", "b"] {
            write(&copy(suffix), &good[..200]);
        }
        write("branch/.vsup.yaml.snapshots/BRANCH-POSTSTAGING.c", &good[..200]);
        branch.vsup("check").refused(78, "snapshot BRANCH-POSTSTAGING is damaged");
    });
}

#[test]
fn a_bad_file_gets_its_line_and_a_fix_and_changes_nothing() {
    lab(|| {
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        let pid = branch.running("app");
        let sealed = sh("cat /run/lab/branch/state/snapshots/*");

        write("bad.yaml", SNAPSHOT.replace("  psk:", "  psk: first\n  psk:"));
        let import = branch.vsup("snapshot import /run/lab/bad.yaml");
        assert!(!import.err.contains(KEY));
        import.refused(78, "/run/lab/bad.yaml:6: auth: duplicate key `psk`; keep one");

        branch.configure(&format!("{}    comand: [true]\n", Branch::APP));
        for command in ["check", "reload"] {
            let fix = "vsup.yaml:8: services.app: unknown key `comand`; did you mean `command`?";
            branch.vsup(command).refused(78, fix);
        }
        assert_eq!(sh("cat /run/lab/branch/state/snapshots/*"), sealed);
        assert_eq!(branch.running("app"), pid);
    });
}

#[test]
fn status_exits_by_the_state_of_the_branch() {
    lab(|| {
        let mut branch = Branch::new(Branch::APP);
        branch.vsup("status").refused(3, "not running");
        branch.vsup("status --wiat").refused(64, "--wait");
        branch.start();
        branch.running("app");
        let degraded = branch.vsup("status");
        assert!(degraded.code == 1 && degraded.out.contains("no snapshot"), "{degraded:#?}");
        branch.import(SNAPSHOT);
        branch.vsup("status").succeeded();

        branch.configure(&format!("tunnel: {{charon: /no/charon}}\n{}", Branch::APP));
        branch.vsup("reload").succeeded();
        branch.until("the missing charon", |status| status.warns("no charon"));
        assert_eq!(branch.vsup("status").code, 1);
        branch.end(SIGTERM);
        branch.vsup("status").refused(3, "not running");
    });
}

#[test]
fn status_has_colour_only_on_a_terminal() {
    lab(|| {
        let branch = Branch::started(Branch::APP);
        assert!(!branch.vsup("status").out.contains('\x1b'));
        let on_terminal = |environment: &str| {
            let status = "vsup status --config /run/lab/branch/vsup.yaml";
            sh(&format!("TERM=xterm {environment} script -qc '{status}' /dev/null"))
        };
        assert!(on_terminal("NO_COLOR=").contains("\x1b[1;33mnormal, degraded"));
        assert!(!on_terminal("NO_COLOR=1").contains('\x1b'));
    });
}

#[test]
fn events_show_each_failure_with_its_last_lines_and_the_mode_change() {
    lab(|| {
        let service =
            "services:\n  app:\n    command: echo opening; printf 'no disk' >&2; exit 7\n";
        let mut branch = Branch::started(&format!("maintenance: {{restarts: 1}}\n{service}"));
        branch.until("maintenance", Status::in_maintenance);
        branch.end(SIGTERM);

        let events = branch.json("events");
        let failure =
            events.as_array().unwrap().iter().find(|event| event["kind"] == "failure").unwrap();
        assert_eq!([&failure["last_lines"][0], &failure["last_lines"][1]], ["opening", "no disk"]);
        let text = branch.vsup("events").succeeded();
        for line in
            ["app failed: exit 7", "| no disk", "entered maintenance mode: 1 failure in 15m"]
        {
            assert!(text.contains(line), "{text}");
        }
        assert!(read("branch.out").contains("WARN app failed: exit 7"));
    });
}

#[test]
fn quit_returns_once_the_services_have_stopped() {
    lab(|| {
        let slow = "services:\n  app:\n    command: trap 'sleep 1; exit' TERM; touch /run/lab/up; while :; do sleep 0.1; done\n";
        let mut branch = Branch::new(slow);
        branch.start();
        let app = branch.running("app");
        until("its trap", || path("up").exists());
        assert_eq!(branch.vsup("quit").succeeded(), "Stopped\n");
        assert!(!is_alive(app) && !is_alive(branch.pid()));
        branch.vsup("quit").refused(3, "vsup is not running");
    });
}

#[test]
fn quit_signals_a_supervisor_that_hangs_and_claims_no_success() {
    lab(|| {
        let mut branch = Branch::new(Branch::APP);
        branch.start();
        let app = branch.running("app");
        signal(branch.pid(), nix::sys::signal::SIGSTOP);
        branch.vsup("quit").refused(3, "may not have stopped the services");
        assert!(is_alive(app));
        signal(branch.pid(), nix::sys::signal::SIGCONT);
        until("the late stop", || !is_alive(app) && !is_alive(branch.pid()));
    });
}
