//! A box on which no process or thread can be started.

use std::os::unix::process::CommandExt;

use nix::sys::signal::SIGHUP;

use crate::rig::*;

/// The user that vsup runs as, since the kernel does not hold root to RLIMIT_NPROC.
const USER: u32 = 4243;

fn limit_processes(pid: i32, limit: &str) {
    sh(&format!(
        "setpriv --reuid {USER} --regid {USER} --clear-groups prlimit --pid {pid} --nproc={limit}:"
    ));
}

#[test]
fn with_no_process_to_spare_vsup_lives_and_restarts_the_service_when_it_can() {
    lab(|| {
        let sink = Sink::start(&Host::BRANCH, "127.0.0.1:8080");
        let mut branch = Branch::new(Branch::APP);
        sh(&format!("chown -R {USER} /run/lab/branch"));
        branch.start_as(branch.command("run").uid(USER).gid(USER));
        let first = branch.running("app");
        // A spare thread left over from the start would hide the fault, so wait until any has
        // ended.
        std::thread::sleep(std::time::Duration::from_secs(11));

        limit_processes(branch.pid(), "1");
        kill(first);
        // Give vsup work that could need a new thread: a reload, a probe's name lookup and an HTTP
        // client's name lookup.
        branch.configure(&format!(
            "maintenance: {{reachable: {{tcp: 'localhost:9', every: 50ms}}}}
alarms: [{{webhook: 'http://localhost:8080/'}}]\n{}",
            Branch::APP
        ));
        signal(branch.pid(), SIGHUP);
        sink.got("branch-rescue-not-ready", "raised");
        branch.until("a failed start and a failed probe", |status| {
            status.last_exit("app").contains("cannot run sleep")
                && status.warns("cannot connect to localhost:9")
        });

        limit_processes(branch.pid(), sh("bash -c 'ulimit -u'").trim());
        assert_ne!(branch.running("app"), first);
    });
}
