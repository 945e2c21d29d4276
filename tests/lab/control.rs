//! An operator's commands, and who may give them.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use nix::sys::signal::{SIGHUP, SIGKILL, SIGTERM};
use serde_json::json;

use crate::rig::*;

#[test]
fn a_stop_lasts_until_start_or_a_reboot_and_counts_for_nothing() {
    lab(|| {
        let mut branch = Branch::started(&format!(
            "{}  web: {{command: [sleep, '600'], needs: app}}\n",
            Branch::APP
        ));
        branch.running("web");
        branch.vsup("stop app").succeeded();
        let status = branch.status();
        assert_eq!(
            ([status.state("app"), status.state("web")], pids_of("sleep")),
            (["stopped", "waiting"], vec![])
        );
        branch.vsup("reload").succeeded();
        branch.vsup("upgrade").succeeded();
        assert_eq!(branch.status().state("app"), "stopped");

        branch.vsup("start web").succeeded();
        let web = branch.running("web");
        branch.vsup("restart app").succeeded();
        assert_ne!(branch.running("web"), web);
        assert_eq!(branch.status().failures(), 0);
        branch.vsup("start nosuch").refused(1, "no service `nosuch`");

        branch.vsup("stop app").succeeded();
        branch.end(SIGTERM);
        sh("rm -r /run/lab/branch/run");
        branch.start();
        branch.running("web");
    });
}

#[test]
fn start_and_restart_act_at_once_in_backoff() {
    lab(|| {
        let branch = Branch::started(&Branch::APP.replace("20ms, max_delay: 200ms", "1h"));
        for command in ["start app", "restart app"] {
            while branch.status().state("app") != "backoff" {
                branch.crash("app", 1);
            }
            branch.vsup(command).succeeded();
            branch.running("app");
        }
    });
}

#[test]
fn a_reload_touches_only_what_changed() {
    lab(|| {
        let service =
            |name: &str, more: &str| format!("  {name}: {{command: [sleep, '600'], {more}}}\n");
        let before = [
            service("same", ""),
            service("tuned", ""),
            service("changed", ""),
            service("gone", ""),
        ];
        let branch = Branch::started(&format!("services:\n{}", before.concat()));
        let [same, tuned, changed, gone] =
            ["same", "tuned", "changed", "gone"].map(|name| branch.running(name));

        let after = [
            service("new", ""),
            service("same", ""),
            service("tuned", "critical: false"),
            service("changed", "env: {A: b}"),
        ];
        branch.configure(&format!("services:\n{}", after.concat()));
        let warning = "the critical service gone is gone from the config";
        assert_eq!(
            branch.json("reload"),
            json!({"added": ["new"], "restarted": ["changed"], "removed": ["gone"], "warnings": [warning]})
        );
        let status = branch.until("the changes", |status| {
            status.service("gone").is_null() && status.pid("changed") != Some(changed)
        });
        assert!(status.warns(warning) && !is_alive(gone) && status.failures() == 0);
        assert_eq!(["same", "tuned"].map(|name| branch.running(name)), [same, tuned]);
        assert!(["new", "changed"].iter().all(|name| branch.running(name) != changed));

        branch.configure("services: [");
        signal(branch.pid(), SIGHUP);
        branch.until("the refusal", |status| status.warns("the last reload was refused"));
        branch.configure(&format!("services:\n{}{}", after.concat(), service("late", "")));
        signal(branch.pid(), SIGHUP);
        branch.running("late");
        assert!(!branch.status().warns("refused") && is_alive(same));
    });
}

#[test]
fn status_can_wait_for_the_supervisor_and_for_health() {
    lab(|| {
        let mut branch =
            Branch::new(&format!("{}    ready: {{exec: [test, -e, /run/lab/go]}}\n", Branch::APP));
        branch.import(SNAPSHOT);
        let mut waiting = Process::start("waiting", &mut branch.command("status --wait 1m"));
        branch.start();
        assert_eq!(branch.vsup("status --wait 200ms").code, 1);
        write("go", "");
        assert!(waiting.wait(TIMEOUT).success() && read("waiting.out").contains("healthy"));
    });
}

#[test]
fn anyone_may_read_status_and_only_root_may_do_more() {
    lab(|| {
        let branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        let pid = branch.running("app");
        until("the note beside the config", || path("branch/.vsup.yaml.dirs").exists());
        sh("chmod 600 /run/lab/branch/vsup.yaml");
        let as_nobody = |command: &str| finish(branch.command(command).uid(65534).gid(65534));
        assert!(as_nobody("status").succeeded().contains("healthy"));
        for command in [
            "stop app",
            "reload",
            "upgrade",
            "tunnel",
            "drill",
            "maintenance enter",
            "logs app",
            "events",
            "snapshot show",
        ] {
            as_nobody(command).refused(77, "denied");
        }
        assert_eq!(branch.running("app"), pid);

        branch.vsup("restart app").succeeded();
        until("both to be logged", || {
            read("branch.out").contains("from uid 65534")
                && branch.vsup("events").out.contains("ran: restart app")
        });
    });
}

#[test]
fn idle_and_oversized_requests_starve_nobody() {
    lab(|| {
        let mut branch = Branch::started(Branch::APP);
        let connect = || UnixStream::connect(path("branch/run/control")).unwrap();
        let idle: Vec<_> = (0..400).map(|_| connect()).collect();
        // The oldest idle connection is closed at once to make room, well before its five seconds
        // are up.
        idle[0].set_read_timeout(Some(std::time::Duration::from_secs(3))).unwrap();
        assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
        branch.vsup("restart app").succeeded();

        let mut oversized = connect();
        let mut answer = String::new();
        oversized.write_all(&[b'x'; 64 << 10]).unwrap();
        oversized.read_to_string(&mut answer).unwrap();
        assert!(answer.contains("limit of 64 KiB"), "{answer}");

        branch.vsup("run").refused(
            1,
            &format!("already running in /run/lab/branch/run, as pid {}", branch.pid()),
        );
        branch.end(SIGKILL);
        branch.vsup("status").refused(3, "not running");
    });
}

#[test]
fn of_two_reloads_the_later_one_stays_in_force_although_it_is_read_first() {
    lab(|| {
        let branch = Branch::started(Branch::APP);
        let config = |service: &str| read("branch/vsup.yaml").replace("app:", service);
        let first = config("first:");
        let last = config("last:");
        until("the note, which spares commands the config", || {
            path("branch/.vsup.yaml.dirs").exists()
        });
        // A pipe in the config's place is as slow to read as the test wants.
        sh("cd /run/lab/branch; rm vsup.yaml; mkfifo vsup.yaml");
        let mut slow = Process::start("reload", &mut branch.command("reload"));
        let mut pipe = std::fs::File::create(path("branch/vsup.yaml")).unwrap();
        sh("rm /run/lab/branch/vsup.yaml");
        write("branch/vsup.yaml", last);
        signal(branch.pid(), nix::sys::signal::SIGHUP);
        let pid = branch.running("last");

        std::io::Write::write_all(&mut pipe, first.as_bytes()).unwrap();
        drop(pipe);
        assert!(slow.wait(TIMEOUT).success());
        let status = branch.status();
        assert!(status.pid("last") == Some(pid) && status.service("first").is_null(), "{status:?}");
    });
}
