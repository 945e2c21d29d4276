//! Starting: order, readiness, environment and hooks.

use nix::sys::signal::SIGTERM;

use crate::rig::*;

/// Notes its start and its stop in the file `order`, and is ready once the file NAME.go exists.
pub fn noting(name: &str, needs: &str) -> String {
    format!(
        "  {name}:
    command: trap 'sleep 0.1; echo -{name} >>order; exit' TERM; echo +{name} >>order; while :; do sleep 1 & wait; done
    directory: {DIR}
    ready: {{exec: 'test -e {name}.go && grep -q +{name} order'}}
    needs: [{needs}]
"
    )
}

fn order() -> String {
    read("order").replace('\n', " ")
}

#[test]
fn services_start_in_parallel_after_their_needs_and_stop_in_reverse() {
    lab(|| {
        let services = [
            noting("web", "app"),
            noting("app", "db, cache"),
            noting("db", ""),
            noting("cache", ""),
        ];
        let mut branch = Branch::started(&format!("services:\n{}", services.concat()));
        until("both needs to start, with neither ready", || order().len() == "+db +cache ".len());
        sh("cd /run/lab; touch db.go app.go web.go");
        let status = branch.until("db", |status| status.state("db") == "running");
        assert_eq!([status.state("cache"), status.state("app")], ["starting", "waiting"]);
        write("cache.go", "");
        branch.running("web");
        assert!(order().ends_with("+app +web "), "{}", order());

        write("order", "");
        assert!(branch.end(SIGTERM).success());
        assert!(order().starts_with("-web -app -") && order().contains("-db"), "{}", order());
    });
}

#[test]
fn the_main_process_gets_the_stop_signal_before_its_children_end() {
    lab(|| {
        const STOPS: usize = 30;
        let mut branch = Branch::new(&format!(
            "services:\n  app:
    command: trap 'echo >>handled; exit' TERM; sleep 600 & echo >>started; wait
    directory: {DIR}\n"
        ));
        write("started", "");
        branch.start();
        for count in 1..=STOPS {
            until("its trap", || read("started").len() == count);
            branch.vsup("restart app").succeeded();
        }
        assert_eq!(read("handled").len(), STOPS);
    });
}

#[test]
fn a_crash_restarts_what_needs_it_oneshots_too_and_counts_once() {
    lab(|| {
        let branch = Branch::started(
            "services:
  db: {command: [socat, 'TCP-LISTEN:5432,reuseaddr', PIPE], critical: false, ready: {exec: 'ss -ltn | grep -q 5432'}}
  schema: {command: 'echo ran >>/run/lab/schema', type: oneshot, needs: db}
  app: {command: [socat, -u, 'TCP:127.0.0.1:5432,shut-none', '-'], needs: [schema, db]}
",
        );
        for crashes in 1..=3 {
            let app = branch.running("app");
            until("app to connect", || sh("ss -tn state established").contains("5432"));
            // app ends the moment that db's socket closes, which may be before vsup hears of db.
            branch.crash("db", 1);
            let status = branch.until("a new app", |status| {
                status.state("app") == "running" && status.pid("app") != Some(app)
            });
            assert_eq!((status.failures(), status.state("schema")), (crashes, "done"));
            assert_eq!(read("schema").lines().count() as u64, crashes + 1);
        }
    });
}

#[test]
fn a_slow_start_kills_nothing_but_a_missed_start_timeout_counts() {
    lab(|| {
        let branch = Branch::started(
            "services:
  slow:
    command: until test -e /run/lab/go; do sleep 0.05; done; echo READY=1 | socat -u - UNIX-SENDTO:$NOTIFY_SOCKET; exec sleep 600
    user: nobody
    ready: notify
    health: {exec: [test, -e, /run/lab/go], every: 20ms, timeout: 20s, failures: 1}
  never: {command: [sleep, '600'], ready: notify, start_timeout: 300ms, restart: {delay: 1h}}
",
        );
        let pid = branch.until("a pid", |status| status.pid("slow").is_some()).pid("slow");
        // A message from another user is ignored.
        sh(
            "echo READY=1 | setpriv --reuid 4242 socat -u - UNIX-SENDTO:/run/lab/branch/run/notify/slow",
        );
        let status = branch.until("two timeouts", |status| {
            status.restarts("never") == 2 && status.state("never") == "backoff"
        });
        assert_eq!(
            (status.failures(), status.last_exit("never")),
            (2, "not ready within start_timeout")
        );
        assert_eq!(status.state("slow"), "starting");
        write("go", "");
        assert_eq!(Some(branch.running("slow")), pid);
        // The shell says that it is ready before it becomes `sleep`.
        until("only the slow one's process", || pids_of("sleep") == [pid.unwrap()]);
    });
}

#[test]
fn a_service_that_never_gets_ready_enters_maintenance_after_unready_for() {
    lab(|| {
        let config = "maintenance: {unready_for: 1s}\nservices:\n  app: {command: [sleep, '600'], ready: notify}\n";
        let status = Branch::started(config).until("maintenance", Status::in_maintenance);
        assert_eq!((status.failures(), status.state("app")), (0, "starting"));
        assert_eq!(status.0["reason"], "app has not been ready for 1s");
    });
}

#[test]
fn a_service_starts_as_configured_and_inherits_nothing() {
    lab(|| {
        write("app.env", "# comment\nFROM_FILE='a $b'\n");
        let mut branch = Branch::new(
            "services:
  app:
    command: [sleep, '600']
    user: nobody
    group: daemon
    env: {PIN: 0042}
    env_file: [/run/lab/app.env, -/run/lab/absent]
    directory: /usr
    runtime_dir: app
    limits: {nofile: 77, core: 0}
",
        );
        let untidy = "exec 7</etc/passwd; umask 077; exec env --ignore-signal=INT,QUIT --block-signal=USR1,TERM \
                      LEAK=1 vsup run --config /run/lab/branch/vsup.yaml";
        branch.start_as(std::process::Command::new("sh").args(["-c", untidy]));
        let pid = branch.running("app");
        let of = |script: &str| {
            sh(&format!("cd /proc/{pid}; {script}"))
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(
            of("tr '\\0' ' ' <environ"),
            "FROM_FILE=a $b HOME=/nonexistent LOGNAME=nobody \
             PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PIN=0042 \
             RUNTIME_DIRECTORY=/run/app SHELL=/usr/sbin/nologin USER=nobody"
        );
        assert_eq!(
            of("grep -E '^(Umask|Uid|Gid|Groups|NSsid|SigBlk|SigIgn)' status | cut -f2"),
            format!("0022 65534 1 1 {pid} 0000000000000000 0000000000000000")
        );
        assert_eq!(of("ls fd; readlink cwd fd/0"), "0 1 2 /usr /dev/null");
        assert_eq!(
            of("grep 'open files' limits; stat -c %U:%G /run/app"),
            "Max open files 77 77 files nobody:daemon"
        );
        assert!(!(branch.vsup("status --json").out + &read("branch.out")).contains("0042"));
        assert!(branch.end(SIGTERM).success());
    });
}

#[test]
fn whatever_keeps_a_service_from_starting_is_named() {
    lab(|| {
        write("bad.env", "A=b\nC=\"open\n");
        let cases = [
            ("user: nosuch", "no user `nosuch`"),
            ("directory: /no/dir", "cannot enter /no/dir: No such"),
            ("env_file: /run/lab/bad.env", "/run/lab/bad.env:2: this quote is not closed"),
            ("pre_start: exit 4", "pre_start failed: exit 4"),
            ("post_start: [/no/hook]", "post_start failed: cannot run /no/hook"),
            ("pre_start: [sleep, '600'], start_timeout: 100ms", "not ready within start_timeout"),
        ];
        let services = cases
            .iter()
            .zip(0..)
            .map(|((keys, _), n)| format!("  s{n}: {{command: [sleep, '600'], {keys}}}\n"));
        let branch = Branch::started(&format!(
            "restart: {{delay: 1h}}\nservices:\n{}",
            services.collect::<String>()
        ));
        for ((_, cause), name) in cases.iter().zip((0..).map(|n| format!("s{n}"))) {
            branch.until(cause, |status| {
                status.last_exit(&name).contains(cause) && status.restarts(&name) == 2
            });
        }
        until("no process to be left", || pids_of("sleep").is_empty());
    });
}

#[test]
fn hooks_run_in_order_around_the_service() {
    lab(|| {
        let branch = Branch::started(
            "services:
  app:
    command: echo main >>order; exec sleep 600
    directory: /run/lab
    ready: {exec: [grep, -q, main, order]}
    pre_start: echo pre_start >>order
    post_start: echo post_start $MAINPID >>order
    stop: {command: 'echo stop $MAINPID >>order', signal: INT}
    post_stop: echo post_stop >>order
",
        );
        let pid = branch.running("app");
        assert_eq!(branch.vsup("stop app").succeeded(), "app: stopped\n");
        assert_eq!(order(), format!("pre_start main post_start {pid} stop {pid} post_stop "));
    });
}

#[test]
fn fifty_services_that_crash_together_spread_their_later_retries() {
    lab(|| {
        let services: String =
            (0..50).map(|n| format!("  s{n}: {{command: [sleep, '600']}}\n")).collect();
        let branch = Branch::started(&format!(
            "restart: {{delay: 100s, max_delay: 200s}}\nservices:\n{services}"
        ));
        let all = |status: &Status, state: &str, restarts| {
            (0..50)
                .map(|n| format!("s{n}"))
                .all(|name| status.state(&name) == state && status.restarts(&name) == restarts)
        };
        for restarts in [0, 1] {
            branch.until("all to run", |status| all(status, "running", restarts));
            pids_of("sleep").into_iter().for_each(kill);
        }
        let status = branch.until("all to back off", |status| all(status, "backoff", 2));
        let wait = |n| status.service(&format!("s{n}"))["retry_in_seconds"].as_u64().unwrap();
        let waits: std::collections::BTreeSet<u64> = (0..50).map(wait).collect();
        assert!(
            waits.len() >= 15 && waits.iter().all(|wait| (60..=120).contains(wait)),
            "{waits:?}"
        );
    });
}

#[test]
fn after_orders_the_start_and_the_stop_and_ties_nothing_else() {
    lab(|| {
        let web = noting("web", "").replace("needs: []", "after: [db, broken, blocked]");
        let mut branch = Branch::started(&format!(
            "services:\n{web}{}  broken: {{command: exit 1, type: oneshot}}
  blocked: {{command: [sleep, '600'], needs: broken}}\n",
            noting("db", "")
        ));
        write("web.go", "");
        branch.until("web to wait", |status| status.service("web")["note"] == "starts after db");
        write("db.go", "");
        let pid = branch.running("web");
        assert_eq!(order(), "+db +web ");
        branch.crash("db", 1);
        branch.running("db");
        assert_eq!(branch.running("web"), pid);

        until("db's trap", || order().matches("+db").count() == 2);
        write("order", "");
        assert!(branch.end(SIGTERM).success());
        assert_eq!(order(), "-web -db ");
    });
}

#[test]
fn a_reload_runs_the_services_command_and_tells_how_it_went() {
    lab(|| {
        let reload = "{command: 'echo $MAINPID; test -e /run/lab/valid'}";
        let branch = Branch::started(&format!(
            "{}  web: {{command: [sleep, '600'], reload: {reload}}}\n",
            Branch::APP
        ));
        let pid = branch.running("web");
        branch.vsup("reload web").refused(1, &format!("failed (exit 1): {pid}"));
        write("valid", "");
        branch.vsup("reload web").succeeded();
        branch.running("app");
        branch.vsup("reload app").refused(1, "app has no `reload`");
        assert_eq!((branch.running("web"), branch.status().failures()), (pid, 0));
        branch.vsup("stop web").succeeded();
        branch.vsup("reload web").refused(1, "web is not running");
    });
}
