//! Failures from the field that must heal with nobody logged in, and Debian's own daemons.

use std::time::{Duration, Instant};

use nix::sys::signal::SIGTERM;

use crate::rig::*;

const GUARDED: &str = "restart: {reset_after: 200ms}
services:
  app:
    command: cd /run/lab; test -e generated || echo 'made anew;' >generated; grep -q ';$' peers && exec sleep 600
    guard:
      - {file: /run/lab/peers, check: [grep, -q, ';$', /run/lab/peers], on_bad: restore}
      - {file: /run/lab/generated, on_bad: remove}
";

#[test]
fn a_config_cut_off_by_a_power_cut_is_repaired_before_the_next_start() {
    lab(|| {
        write("peers", "peer 192.0.2.7;\n");
        sh("chown nobody /run/lab/peers; chmod 640 /run/lab/peers");
        let mut branch = Branch::started(GUARDED);
        until("the good copy", || {
            sh("ls /run/lab/branch/state/guarded 2>&1 || true").contains(".b\n")
        });
        branch.end(SIGTERM);
        sh("cd /run/lab; rm -r branch/run; printf 'peer 192.0' >peers; : >generated");

        branch.start();
        branch.running("app");
        until("the service to make its file anew", || read("generated") == "made anew;\n");
        assert_eq!([read("peers"), read("peers.rejected")], ["peer 192.0.2.7;\n", "peer 192.0"]);
        assert_eq!(
            sh("cd /run/lab; stat -c '%U %a' peers; wc -c <generated.rejected"),
            "nobody 640\n0\n"
        );
        assert_eq!(branch.status().failures(), 0);
        until("the event", || branch.vsup("events").out.contains("restored the last good copy"));
    });
}

#[test]
fn a_guard_whose_check_cannot_run_leaves_the_file_alone() {
    lab(|| {
        // No good copy exists yet, so only `remove` would act on a file that is taken for bad.
        for on_bad in ["restore", "remove"] {
            write("peers", "peer 192.0.2.7;\n");
            let config = GUARDED.replace("[grep,", "[/no/checker,").replace("restore", on_bad);
            let mut branch = Branch::started(&config);
            branch.running("app");
            assert_eq!(read("peers"), "peer 192.0.2.7;\n");
            until("the event", || branch.vsup("events").out.contains("its check did not run"));
            branch.end(SIGTERM);
            sh("rm -r /run/lab/branch");
        }
    });
}

#[test]
fn a_check_that_refuses_everything_does_not_cost_the_rejected_file() {
    lab(|| {
        write("peers", "first;\n");
        let branch = Branch::started(
            &GUARDED.replace("[grep, -q, ';$', /run/lab/peers]", "'! test -e /run/lab/broken'"),
        );
        until("the good copy", || {
            sh("ls /run/lab/branch/state/guarded 2>&1 || true").contains(".b\n")
        });
        sh("cd /run/lab; touch broken; echo 'second;' >peers");
        for _ in 0..2 {
            branch.vsup("restart app").succeeded();
            branch.running("app");
        }
        assert_eq!([read("peers"), read("peers.rejected")], ["first;\n", "second;\n"]);
    });
}

#[test]
fn a_oneshot_that_failed_in_an_outage_reruns_within_a_second_of_the_networks_return() {
    lab(|| {
        let branch = Branch::started(
            "restart: {delay: 1h}
services:
  bridge:
    type: oneshot
    command: ip link show wan0 && ip link add br0 type bridge && ip link set wan0 master br0
  dataplane: {command: [sleep, '600'], needs: [bridge]}
",
        );
        let status = branch.until("the long backoff", |status| {
            status.restarts("bridge") == 2 && status.state("bridge") == "backoff"
        });
        assert_eq!(status.state("dataplane"), "waiting");

        sh("ip link add wan0 type veth peer isp0");
        let returned = Instant::now();
        branch.until("the rerun", |status| status.state("bridge") != "backoff");
        assert!(returned.elapsed() < Duration::from_secs(1), "{:?}", returned.elapsed());
        branch.running("dataplane");
        assert!(sh("ip link show wan0").contains("master br0"));
    });
}

#[test]
fn debians_sshd_and_dnsmasq_run_from_the_shipped_example_with_no_syslog() {
    lab(|| {
        // /dev/log leads into /run, which is the lab's own.
        assert!(std::os::unix::net::UnixDatagram::unbound().unwrap().connect("/dev/log").is_err());
        Login::prepare_server();
        let mut branch = Branch::started(&shipped("config/appliance.yaml"));
        branch.running("dnsmasq");
        assert!(sh("getent hosts appliance.example.net").starts_with("192.0.2.2"));

        branch.running("sshd");
        let mut login = Login::open(&Host::BRANCH, "127.0.0.1".parse().unwrap());
        branch.crash("sshd", 1);
        branch.vsup("restart sshd").succeeded();
        branch.running("sshd");
        login.assert_alive();
        until("sshd's log", || branch.vsup("logs sshd").out.contains("Accepted publickey"));
        assert!(!branch.vsup("check").err.contains("SSH"));
        assert!(branch.end(SIGTERM).success());
        assert_eq!(pids_of("dnsmasq"), [0; 0]);
    });
}
