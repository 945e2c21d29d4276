//! What keeps a branch in maintenance, or its tunnel open: orders, probes and logins.

use std::net::TcpListener;
use std::time::Duration;

use crate::rig::*;

fn countdown(status: &Status, name: &str) -> Option<u64> {
    status.0["countdowns"][name].as_u64()
}

#[test]
fn enter_holds_for_an_hour_and_release_lets_the_branch_recover() {
    lab(|| {
        let (_responder, sink) = staging();
        let config = format!("maintenance: {{recover_after: 200ms}}\n{}", Branch::APP);
        let branch = Branch::with_snapshot(&config, SNAPSHOT);
        let app = branch.running("app");
        branch.vsup("maintenance enter").succeeded();
        sink.got(MAINTENANCE, "raised");
        let held = branch.until("the hold to outlast recover_after", |status| {
            countdown(status, "hold").is_some_and(|left| (3500..3599).contains(&left))
        });
        assert!(held.in_maintenance() && branch.vsup("status").out.contains("Hold"));

        branch.vsup("maintenance release").succeeded();
        sink.got(MAINTENANCE, "cleared");
        assert_eq!(branch.recovered().pid("app"), Some(app));
    });
}

#[test]
fn a_hold_pauses_retries_until_it_expires_and_leave_needs_force_while_unready() {
    lab(|| {
        let _staging = staging();
        let branch = Branch::in_maintenance(SNAPSHOT);
        branch.crash("app", 1);
        branch.tunnel_up();
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(branch.status().pid("app"), None);
        branch.vsup("maintenance leave").refused(1, "--force");

        branch.vsup("start app").succeeded();
        branch.crash("app", 1);
        branch.vsup("maintenance hold 1s").succeeded();
        branch.running("app");
        assert_eq!(countdown(&branch.status(), "hold"), None);

        branch.vsup("stop app").succeeded();
        branch.vsup("maintenance leave --force").succeeded();
        assert_eq!(branch.recovered().state("app"), "stopped");
    });
}

#[test]
fn a_failing_reachable_probe_enters_maintenance_and_a_passing_one_leaves() {
    lab(|| {
        let (responder, sink) = staging();
        let settings = "{reachable: {tcp: '192.0.2.1:80'}, unready_for: 2s, recover_after: 1s}";
        let branch =
            Branch::with_snapshot(&format!("maintenance: {settings}\n{}", Branch::APP), SNAPSHOT);
        let app = branch.running("app");
        let alarm = sink.got(MAINTENANCE, "raised").json();
        assert!(alarm["cause"]["reason"].as_str().unwrap().contains("reachable"), "{alarm}");
        branch.vsup("maintenance leave").refused(1, "reachable");

        let _server = responder.host.within(|| TcpListener::bind("192.0.2.1:80")).unwrap();
        sink.got(MAINTENANCE, "cleared");
        assert_eq!(branch.recovered().pid("app"), Some(app));
    });
}

#[test]
fn an_ssh_login_lives_through_retries_an_upgrade_and_recovery() {
    lab(|| {
        let internet = Internet::new();
        let (responder, sink) = internet.staging();
        let _dnsmasq = internet.serve("198.51.100.50");
        Login::prepare_server();
        let before = network_state();
        let config = "maintenance: {recover_after: 2s}
restart: {delay: 20ms, max_delay: 300ms}
services:
  app: {command: test -e /run/lab/fixed && exec sleep 600}
  sshd: {command: [/usr/sbin/sshd, -D, -e], critical: false, ready: {tcp: '127.0.0.1:22'}}
";
        let branch = Branch::with_snapshot(config, &snapshot_over(&[DHCP_WAN]));
        branch.running("sshd");
        let mut login = Login::open(&responder.host, sink.got(MAINTENANCE, "raised").from);
        let retries = branch.status().restarts("app");
        let charon = branch.charon_pid();
        branch.until("more retries", |status| status.restarts("app") >= retries + 3);
        login.assert_alive();
        branch.vsup("upgrade").succeeded();
        login.assert_alive();

        write("fixed", "");
        sink.got(MAINTENANCE, "cleared");
        let kept = branch.until("the login to keep the tunnel", |status| {
            !status.in_maintenance() && countdown(status, "connection").is_some()
        });
        assert!(countdown(&kept, "connection") > Some(11 * 3600), "{kept:?}");
        login.assert_alive();
        branch.vsup("upgrade").succeeded();
        branch.until("the login to be found again", |status| {
            countdown(status, "connection").is_some()
        });
        login.assert_alive();
        assert_eq!(branch.charon_pid(), charon);

        drop(login);
        branch.recovered();
        assert_eq!(network_state(), before);
    });
}

#[test]
fn check_warns_when_no_ssh_server_would_answer() {
    lab(|| {
        let warnings = |more: &str| {
            let checked = Branch::new(&format!("{}{more}", Branch::APP)).json("check");
            checked["warnings"].to_string()
        };
        assert!(warnings("").contains("no SSH server would answer"));
        let dependent = warnings("  sshd: {command: [/usr/sbin/sshd, -D], needs: [app]}\n");
        assert!(dependent.contains("sshd needs a critical service"), "{dependent}");
        assert!(!warnings("  sshd: {command: [/usr/sbin/sshd, -D]}\n").contains("SSH"));
        let _unsupervised = TcpListener::bind("0.0.0.0:22").unwrap();
        assert!(!warnings("").contains("SSH"));
    });
}
