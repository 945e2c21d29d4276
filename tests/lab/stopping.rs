//! Stopping: the whole tree or only its root, and never for longer than the timeout.

use nix::sys::signal::{SIGKILL, SIGTERM};

use crate::rig::*;

/// The config of a service whose helper detaches in every way that a daemon can, and ignores
/// SIGTERM.
fn with_helper(name: &str, kill: &str) -> String {
    sh(&format!("cp /bin/sleep /run/lab/bin/{name}-helper"));
    format!(
        "  {name}:
    command: (setsid env -i --ignore-signal=TERM /run/lab/bin/{name}-helper 600 >/dev/null 2>&1 &); exec sleep 600
    stop: {{kill: {kill}, timeout: 300ms}}
"
    )
}

fn helper_of(name: &str) -> i32 {
    until_ok("one helper", TIMEOUT, || match pids_of(&format!("{name}-helper"))[..] {
        [only] => Ok(only),
        ref others => Err(others.to_vec()),
    })
}

fn kill_all_ends_the_tree(in_cgroup: bool) {
    let services =
        [with_helper("app", "all"), with_helper("other", "all"), with_helper("login", "main")];
    let mut branch = Branch::started(&format!("services:\n{}", services.concat()));
    let [first, other, login] = ["app", "other", "login"].map(helper_of);
    assert_eq!(sh(&format!("cat /proc/{first}/cgroup")).contains("/app.tree"), in_cgroup);

    branch.crash("app", 1);
    branch.running("app");
    assert!(!is_alive(first));

    // The tree is still known to a vsup that is no longer its ancestor.
    let second = helper_of("app");
    branch.end(SIGKILL);
    branch.start();
    branch.vsup("stop app").succeeded();
    branch.vsup("stop login").succeeded();
    assert_eq!([second, other, login].map(is_alive), [false, true, true]);
    assert!(branch.end(SIGTERM).success());
    assert_eq!([other, login].map(is_alive), [false, true]);
}

#[test]
fn kill_all_ends_the_tree_by_its_cgroup() {
    lab(|| {
        assert!(
            std::path::Path::new("/sys/fs/cgroup/cgroup.procs").exists(),
            "this test needs cgroup2"
        );
        kill_all_ends_the_tree(true);
    });
}

#[test]
fn kill_all_ends_the_tree_without_cgroups() {
    lab(|| {
        sh("mount -t tmpfs none /sys/fs/cgroup");
        kill_all_ends_the_tree(false);
    });
}

#[test]
fn without_cgroups_kill_all_follows_a_change_of_user() {
    lab(|| {
        sh("mount -t tmpfs none /sys/fs/cgroup");
        let command =
            "[runuser, -u, nobody, --, sh, -c, 'setsid sleep 600 & sleep 600 & exec sleep 600']";
        let branch = Branch::started(&format!("services:\n  app: {{command: {command}}}\n"));
        let all_three = || {
            until_ok("the tree", TIMEOUT, || {
                let pids = pids_of("sleep");
                if pids.len() == 3 { Ok(pids) } else { Err(()) }
            })
        };
        let first = all_three();
        branch.crash("app", 1);
        until("the first tree to end", || !first.iter().any(|pid| is_alive(*pid)));
        all_three();
        branch.vsup("stop app").succeeded();
        assert_eq!(pids_of("sleep"), [0; 0]);
    });
}

#[test]
fn the_stop_signal_reaches_the_service_and_is_no_failure() {
    lab(|| {
        let branch = Branch::started(
            "services:
  app:
    command: trap 'echo got >/run/lab/usr1; exit 1' USR1; touch /run/lab/up; while :; do sleep 1 & wait; done
    ready: {exec: [test, -e, /run/lab/up]}
    stop: {signal: USR1, timeout: 1m}
",
        );
        branch.running("app");
        branch.vsup("stop app").succeeded();
        assert_eq!((read("usr1"), branch.status().failures()), ("got\n".into(), 0));
    });
}

#[test]
fn a_hung_stop_hook_is_killed_and_does_not_block_an_upgrade() {
    lab(|| {
        let config = |version: &str| {
            format!(
                "services:
  app:
    command: [env, --ignore-signal=TERM, sleep, '60{version}']
    stop: {{timeout: 1s, command: \"trap '' TERM; touch /run/lab/hung; tail -f /dev/null\"}}
    post_stop: [env, --ignore-signal=TERM, tail, -f, /dev/null]
"
            )
        };
        let mut branch = Branch::started(&config("1"));
        let old = branch.running("app");
        branch.configure(&config("2"));
        branch.vsup("reload").succeeded();
        until("the hook to hang", || path("hung").exists());
        branch.vsup("upgrade").succeeded();

        let status = branch.until("the new version", |status| {
            status.state("app") == "running" && status.pid("app") != Some(old)
        });
        assert_eq!((is_alive(old), pids_of("tail"), status.failures()), (false, vec![], 0));
        assert!(branch.end(SIGTERM).success());
        assert_eq!((pids_of("tail"), pids_of("sleep")), (vec![], vec![]));
    });
}
