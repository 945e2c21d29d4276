//! What a daemon can say through sd_notify, beyond that it is ready.

use nix::sys::signal::SIGKILL;

use crate::rig::*;

/// Runs `script` as the service `app`. There, `say` sends its arguments as one message, and
/// `on NAME` waits for that file.
fn daemon(keys: &str, script: &str) -> Branch {
    let functions = "cd /run/lab
        say() { printf '%s\\n' \"$@\" | socat -u - UNIX-SENDTO:$NOTIFY_SOCKET; }
        on() { until test -e $1; do sleep 0.02; done; }";
    write("app.sh", format!("{functions}\n{script}\n"));
    Branch::started(&format!(
        "restart: {{delay: 1h}}\nservices:\n  app: {{command: [sh, /run/lab/app.sh], ready: notify, {keys}}}\n"
    ))
}

#[test]
fn the_child_that_a_daemon_names_is_its_main_process() {
    lab(|| {
        let script =
            "(on go; rm go; exit 5) & echo $! >child; say MAINPID=1; say READY=1 MAINPID=$!";
        let mut branch = daemon("", script);
        let is_followed = |branch: &Branch| {
            let pid = branch.running("app");
            assert_eq!(pid.to_string(), read("child").trim());
            until("its parent to exit", || pids_of("sh") == [pid]);
            pid
        };
        is_followed(&branch);
        assert_eq!(branch.status().failures(), 0);
        write("go", "");
        assert_eq!(
            branch.until("its exit", |status| status.failures() == 1).last_exit("app"),
            "exit 5"
        );

        let pid = is_followed(&branch);
        branch.end(SIGKILL);
        branch.start();
        assert_eq!(branch.running("app"), pid);
        branch.vsup("stop app").succeeded();
        assert!(!is_alive(pid));
    });
}

#[test]
fn a_daemon_that_stops_feeding_its_watchdog_is_restarted() {
    lab(|| {
        let script = "say READY=1 \"STATUS=fed every $WATCHDOG_USEC\"
            until test -e hang; do say WATCHDOG=1; sleep 0.1; done; rm hang
            say WATCHDOG_USEC=100000; exec sleep 600";
        let branch = daemon("watchdog: 3s", script);
        let status = branch.until("more than a period", |status| {
            status.service("app")["ready_seconds"].as_u64() > Some(3)
        });
        assert_eq!(status.failures(), 0);
        assert!(branch.vsup("status").out.contains("says \"fed every 3000000\""));
        write("hang", "");
        assert_eq!(
            branch.until("it", |status| status.failures() == 1).last_exit("app"),
            "its watchdog ran out"
        );
    });
}

#[test]
fn a_daemon_may_ask_for_more_time_to_start_and_to_stop() {
    lab(|| {
        let script = "trap 'say EXTEND_TIMEOUT_USEC=60000000; sleep 3; touch saved; exit' TERM
            say EXTEND_TIMEOUT_USEC=60000000; sleep 3; say READY=1; on never";
        let branch = daemon("start_timeout: 2s, stop: {timeout: 2s, kill: main}", script);
        branch.running("app");
        branch.vsup("stop app").succeeded();
        assert!(path("saved").exists() && branch.status().failures() == 0);
    });
}

#[test]
fn health_is_not_judged_during_a_reload_and_a_stop_must_end() {
    lab(|| {
        let script = "trap 'say RELOADING=1; on told; rm well; on reloaded; touch well; sleep 1; say READY=1' HUP
            touch well; say READY=1; on quit; rm quit; say STOPPING=1; exec sleep 600";
        let health =
            "{exec: 'echo >>/run/lab/probes; test -e /run/lab/well', every: 50ms, timeout: 20s}";
        let branch =
            daemon(&format!("reload: HUP, stop: {{timeout: 2s}}, health: {health}"), script);
        let pid = branch.running("app");
        branch.vsup("reload app").succeeded();
        branch.until("the reload", |status| status.service("app")["note"] == "reloading");
        write("told", "");
        until("it to be unwell", || !path("well").exists());
        let probes = read("probes").len();
        until("more misses than are allowed", || read("probes").len() > probes + 4);
        write("reloaded", "");
        let status = branch.until("its end", |status| status.service("app")["note"].is_null());
        assert_eq!((status.pid("app"), status.failures()), (Some(pid), 0));

        write("quit", "");
        branch.until("its word", |status| status.state("app") == "stopping");
        assert!(
            branch
                .until("the timeout", |status| status.failures() == 1)
                .last_exit("app")
                .contains("STOPPING=1")
        );
    });
}

#[test]
fn ready_counts_when_it_comes_with_descriptors() {
    use std::os::fd::AsRawFd;

    use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};
    lab(|| {
        let branch = Branch::started("services: {app: {command: [sleep, '600'], ready: notify}}");
        branch.until("its process", |status| status.pid("app").is_some());
        let stored = std::fs::File::open(write("stored", "")).unwrap();
        let socket = std::os::unix::net::UnixDatagram::unbound().unwrap();
        let address = UnixAddr::new(&path("branch/run/notify/app")).unwrap();
        let text = [std::io::IoSlice::new(b"READY=1\nFDSTORE=1")];
        let descriptors = [stored.as_raw_fd(); 3];
        let control = [ControlMessage::ScmRights(&descriptors)];
        sendmsg(socket.as_raw_fd(), &text, &control, MsgFlags::empty(), Some(&address)).unwrap();
        branch.running("app");
        assert!(!sh(&format!("ls -l /proc/{}/fd", branch.pid())).contains("/run/lab/stored"));
    });
}
