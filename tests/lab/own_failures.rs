//! vsup's own crashes, upgrades and bad configs, and the inits that it runs under.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use nix::sys::signal::{SIGKILL, SIGTERM};

use crate::rig::*;

const COUNTER: &str = "  counter:
    command: n=0; while :; do n=$((n + 1)); echo $n; echo $n >/run/lab/count; sleep 0.02; done
  once: {command: 'echo ran >>/run/lab/once', type: oneshot}
";

fn count() -> usize {
    until_ok("a count", TIMEOUT, || read("count").trim().parse())
}

/// `replace` returns with a new vsup in charge.
fn everything_runs_on_through(replace: impl Fn(&mut Branch)) {
    let (responder, sink) = staging();
    let before = network_state();
    let mut branch = Branch::with_snapshot(&format!("{}{COUNTER}", Branch::APP), SNAPSHOT);
    branch.crash("app", 4);
    let address = branch.tunnel_up();
    let raised = sink.got(MAINTENANCE, "raised").json();
    let pids = |branch: &Branch| {
        (branch.running("app"), branch.running("counter"), pids_of("charon-systemd"))
    };
    let running = pids(&branch);

    replace(&mut branch);
    assert_eq!((branch.tunnel_up(), pids(&branch)), (address, running));
    responder.host.connect_to_branch(address);
    let status = branch.status();
    assert_eq!((status.failures(), status.restarts("app"), status.state("once")), (4, 4, "done"));
    assert_eq!(read("once"), "ran\n");
    assert!(sink.posts().iter().all(|post| post.json()["id"] == raised["id"]));

    let so_far = count();
    let lines = until_ok("the output", TIMEOUT, || {
        let lines = branch.json("logs counter").as_array().unwrap().clone();
        if lines.len() > so_far { Ok(lines) } else { Err(lines.len()) }
    });
    assert!(
        lines.iter().zip(1..).all(|(line, number): (_, u32)| line["line"] == *number.to_string()),
        "{lines:?}"
    );

    branch.crash("app", 1);
    assert_eq!(branch.status().failures(), 5);
    assert!(branch.end(SIGTERM).success());
    assert_eq!((network_state(), pids_of("charon-systemd")), (before, vec![]));
}

#[test]
fn after_sigkill_the_same_processes_tunnel_and_output_run_on() {
    lab(|| {
        everything_runs_on_through(|branch| {
            // A line that vsup has read but not yet written dies with vsup. So pause the counter
            // until the log has caught up.
            let counter = nix::unistd::Pid::from_raw(branch.running("counter"));
            nix::sys::signal::killpg(counter, nix::sys::signal::SIGSTOP).unwrap();
            until("the log to catch up", || {
                let logged = branch.json("logs counter").as_array().unwrap().len();
                read("count").trim().parse().map_or(true, |count: usize| logged >= count)
            });
            branch.end(SIGKILL);
            nix::sys::signal::killpg(counter, nix::sys::signal::SIGCONT).unwrap();
            let unattended = count() + 10;
            until("output with nobody reading", || count() > unattended);
            branch.start();
        });
    });
}

#[test]
fn after_an_upgrade_the_same_processes_tunnel_and_output_run_on() {
    lab(|| {
        everything_runs_on_through(|branch| {
            sh("cd /run/lab; cp built-vsup new-vsup; ln -sf ../new-vsup bin/vsup");
            branch.vsup("upgrade").succeeded();
            assert_eq!(sh(&format!("readlink /proc/{}/exe", branch.pid())), "/run/lab/new-vsup\n");
        });
    });
}

#[test]
fn an_upgrade_to_a_binary_that_fails_its_check_changes_nothing() {
    lab(|| {
        let branch = Branch::started(Branch::APP);
        let pid = branch.running("app");
        write("broken", "#!/bin/sh\necho cannot read this config; exit 78\n");
        sh("cd /run/lab; chmod +x broken; ln -sf ../broken bin/vsup");
        let upgrade = ["upgrade", "--config", "/run/lab/branch/vsup.yaml"];
        finish(Command::new(path("built-vsup")).args(upgrade))
            .refused(1, "cannot read this config");
        sh("ln -sf ../built-vsup /run/lab/bin/vsup");
        assert_eq!(branch.running("app"), pid);
    });
}

#[test]
fn what_changed_or_died_while_vsup_was_away_is_restarted_uncounted() {
    lab(|| {
        let config =
            |seconds| format!("{}  changed: {{command: [sleep, {seconds}]}}\n", Branch::APP);
        let mut branch =
            Branch::started(&format!("{}  gone: {{command: [sleep, 600]}}\n", config(600)));
        let old = ["app", "changed", "gone"].map(|name| branch.running(name));
        branch.end(SIGKILL);
        kill(old[0]);
        until("the crash", || !is_alive(old[0]));
        branch.configure(&config(700));
        branch.start();
        until("only new processes", || {
            !old.into_iter().any(is_alive) && pids_of("sleep").len() == 2
        });
        assert_eq!(branch.status().failures(), 0);
    });
}

#[test]
fn the_last_good_config_stands_in_for_an_invalid_one() {
    lab(|| {
        let mut branch = Branch::started(Branch::APP);
        let whole = read("branch/vsup.yaml");
        for damaged in [&whole[..whole.len() - 9], ""] {
            branch.running("app");
            branch.end(SIGTERM);
            sh("rm -r /run/lab/branch/run");
            write("branch/vsup.yaml", damaged);
            branch.start();
            branch.running("app");
            assert!(branch.status().warns("running on the last good config"));
        }
    });
}

#[test]
fn with_no_good_config_ever_the_branch_calls_home_until_it_gets_one() {
    lab(|| {
        let (_responder, sink) = staging();
        let mut branch = Branch::new(Branch::APP);
        branch.import(SNAPSHOT);
        branch.configure("services:\n  app: {comand: x}\n");
        branch.start();
        let alarm = sink.got(MAINTENANCE, "raised").json();
        assert!(alarm["cause"]["reason"].as_str().unwrap().contains("vsup.yaml:5"), "{alarm}");

        branch.configure(&format!("maintenance: {{recover_after: 100ms}}\n{}", Branch::APP));
        branch.vsup("reload").succeeded();
        sink.got(MAINTENANCE, "cleared");
    });
}

#[test]
fn the_init_hears_ready_status_and_watchdog() {
    lab(|| {
        let init = UnixDatagram::bind(path("init")).unwrap();
        init.set_read_timeout(Some(TIMEOUT)).unwrap();
        let heard = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let kept = heard.clone();
        let mut message = [0; 256];
        std::thread::spawn(move || {
            while let Ok(length) = init.recv(&mut message) {
                kept.lock().unwrap().push(String::from_utf8_lossy(&message[..length]).into_owned());
            }
        });
        let hear = |text: &str, times| {
            until(text, || {
                heard.lock().unwrap().iter().filter(|notice| *notice == text).count() >= times
            })
        };

        let mut branch = Branch::new(Branch::APP);
        branch.start_as(
            branch.command("run").env("NOTIFY_SOCKET", path("init")).env("WATCHDOG_USEC", "150000"),
        );
        hear("READY=1", 1);
        hear("STATUS=normal", 1);
        hear("WATCHDOG=1", 4);
        assert!(
            !sh(&format!("cat /proc/{}/environ", branch.running("app"))).contains("NOTIFY_SOCKET")
        );
        branch.crash("app", 4);
        hear("STATUS=maintenance mode, no tunnel", 1);
        branch.end(SIGTERM);
        hear("STOPPING=1", 1);
    });
}

#[test]
fn as_pid_1_of_a_container_it_reaps_orphans_and_stops_in_order() {
    lab(|| {
        let services =
            [crate::services::noting("db", ""), crate::services::noting("app", "db")].concat();
        let orphans = "  orphans: {command: 'for n in 1 2 3; do (true &); done', type: oneshot}\n";
        let branch = Branch::new(&format!("services:\n{services}{orphans}"));
        sh("cd /run/lab; touch db.go app.go");
        let arguments = "--pid --fork --mount-proc vsup run --config /run/lab/branch/vsup.yaml";
        let mut container =
            Process::start("container", Command::new("unshare").args(arguments.split(' ')));
        branch.until("all to run", |status| {
            status.state("app") == "running" && status.state("orphans") == "done"
        });
        let init = sh(&format!("pgrep -P {}", container.pid())).trim().parse().unwrap();
        assert!(sh(&format!("grep NSpid /proc/{init}/status")).ends_with("\t1\n"));
        until("the orphans to be reaped", || {
            !sh(&format!("ps -o stat= --ppid {init}")).contains('Z')
        });

        signal(init, SIGTERM);
        assert!(container.wait(TIMEOUT).success());
        assert_eq!(read("order"), "+db\n+app\n-app\n-db\n");
    });
}

#[test]
fn an_upgrade_follows_the_path_runs_stop_hooks_and_refuses_new_directories() {
    lab(|| {
        let config = |seconds| {
            format!(
                "services:\n  app: {{command: [sleep, {seconds}], post_stop: [touch, /run/lab/hook]}}\n"
            )
        };
        let mut branch = Branch::new(&config(600));
        branch.start_as(Command::new("vsup").args([
            "run",
            "--config",
            "/run/lab/branch/vsup.yaml",
        ]));
        branch.running("app");
        write("branch/vsup.yaml", read("branch/vsup.yaml").replace("branch/run", "branch/moved"));
        until("the note beside the config", || path("branch/.vsup.yaml.dirs").exists());
        branch.vsup("upgrade").refused(1, "change only when vsup is restarted");

        branch.configure(&config(700));
        sh("cd /run/lab; cp built-vsup new-vsup; ln -sf ../new-vsup bin/vsup");
        branch.vsup("upgrade").succeeded();
        assert_eq!(sh(&format!("readlink /proc/{}/exe", branch.pid())), "/run/lab/new-vsup\n");
        until("the hook", || path("hook").exists());
    });
}

#[test]
fn a_config_cut_off_in_its_state_dir_does_not_lose_the_snapshots() {
    lab(|| {
        let mut branch = Branch::with_snapshot(Branch::APP, SNAPSHOT);
        branch.end(SIGTERM);
        write("branch/vsup.yaml", read("branch/vsup.yaml").replace("branch/state", "branch/st"));
        for _ in 0..2 {
            branch.start();
            branch.running("app");
            assert!(
                branch.vsup("status").succeeded().contains("/run/lab/branch/state stays in use")
            );
            branch.end(SIGTERM);
        }
    });
}

#[test]
fn a_ready_message_that_no_vsup_heard_costs_a_restart_but_does_not_count() {
    lab(|| {
        let mut branch = Branch::started(
            "services:
  app:
    command: cd /run/lab; until test -e go; do sleep 0.02; done; echo READY=1 | socat -u - UNIX-SENDTO:$NOTIFY_SOCKET; touch sent; exec sleep 600
    ready: notify
    start_timeout: 5s
",
        );
        branch.until("the start", |status| status.pid("app").is_some());
        branch.end(SIGKILL);
        write("go", "");
        until("the message", || path("sent").exists());
        branch.start();
        branch.running("app");
        assert_eq!(branch.status().failures(), 0);
    });
}

/// Deletes a running service's record, as when vsup is killed between the fork and the record.
fn an_unrecorded_run_is_replaced() {
    let app = "trap 'echo asked >/run/lab/end; exit' TERM; echo yes >/run/lab/set; while :; do sleep 1; done";
    let mut branch = Branch::started(&format!("services: {{app: {{command: \"{app}\"}}}}"));
    let first = branch.running("app");
    until("its trap", || !read("set").is_empty());
    branch.end(SIGKILL);
    sh("rm /run/lab/branch/run/processes/*");
    branch.start();
    let second = branch.running("app");
    assert!(second != first && !is_alive(first));
    assert_eq!((branch.status().failures(), read("end").as_str()), (0, "asked\n"));
}

#[test]
fn a_run_with_no_record_does_not_go_on_beside_a_new_one() {
    lab(an_unrecorded_run_is_replaced);
}

#[test]
fn a_run_with_no_record_is_found_without_cgroups() {
    lab(|| {
        sh("mount -t tmpfs none /sys/fs/cgroup");
        an_unrecorded_run_is_replaced();
    });
}

#[test]
fn closed_standard_streams_are_never_taken_for_files_of_its_own() {
    lab(|| {
        let mut branch = Branch::new(Branch::APP);
        let closed = "exec vsup run --config /run/lab/branch/vsup.yaml <&- >&- 2>&-";
        branch.start_as(Command::new("sh").args(["-c", closed]));
        branch.running("app");
        let streams = sh(&format!("cd /proc/{}/fd; readlink 0 1 2", branch.pid()));
        assert_eq!(streams, "/dev/null\n".repeat(3));
    });
}
