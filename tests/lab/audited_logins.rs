//! What the controller knows of rescue logins: the audit log, syslog and the recordings.

use std::process::Command;

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

/// The logins that the controller lists, the latest first.
#[track_caller]
pub fn sessions(controller: &Controller) -> Vec<Value> {
    serde_json::from_str(&controller.vsup("sessions --json").succeeded()).unwrap()
}

#[track_caller]
pub fn until_session(controller: &Controller, holds: impl Fn(&Value) -> bool) -> Value {
    until_ok("the session", TIMEOUT, || {
        let sessions = sessions(controller);
        sessions.iter().find(|session| holds(session)).cloned().ok_or(sessions)
    })
}

fn replay(controller: &Controller, session: &Value) -> Ran {
    controller.vsup(&format!("replay {}", session["id"].as_str().unwrap()))
}

fn recorded_key_login() -> String {
    operator_login().replace("]}", "], operators: true, record: true}")
}

/// Plain ssh from the controller's host, with the listed key.
fn by_key(host: &Host, branch: &Branch, command: &str) -> Command {
    let mut ssh = host.command("ssh");
    ssh.args(OPERATOR.split(' '));
    ssh.args(["-p8422", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]);
    ssh.args([&format!("root@{}", branch.tunnel_up()), command]);
    ssh
}

#[test]
fn with_the_provider_and_the_database_down_a_key_gives_a_shell_that_is_audited_afterwards() {
    lab(|| {
        let mut fleet = Fleet::start(1, &(noc_config() + &recorded_key_login()));
        let branch = fleet.branch("B1", Host::BRANCH);
        fleet.database.stop();
        let controller = &fleet.controllers[0];
        controller.until_alone();
        Visitor::new(fleet.server).get(&format!("{NOC_URL}/signin")).refused(502, "cannot be used");
        branch.crash("app", 4);
        controller.until_listed("B1", |listed| listed["login"].is_object());
        let mut ssh = by_key(&controller.host, &branch, "sleep 1; echo mended-$((1+1))");
        assert_eq!(finish(&mut ssh).succeeded(), "mended-2\n");
        assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");

        fleet.database.start("");
        let session =
            until_session(controller, |it| it["entrance"] == "key" && it["ended_at"].is_string());
        let fingerprint = sh("ssh-keygen -lf /run/lab/operator.pub | cut -d' ' -f2");
        assert!(session["who"].as_str().unwrap().contains(fingerprint.trim()), "{session}");
        assert_eq!(session["from"], "10.255.0.1");
        assert!(session["seconds"].as_u64().unwrap() >= 1, "{session}");
        until("the recording", || replay(controller, &session).out.contains("mended-2"));
        until("both logins in the database", || {
            fleet
                .database
                .sql("SELECT count(*) FROM vsup.audit WHERE what LIKE 'logged out%'")
                .trim()
                == "2"
        });
        assert_eq!(sessions(controller).len(), 2);
    });
}

#[test]
fn a_login_while_the_controller_is_dead_is_audited_although_the_box_has_restarted_since() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(&recorded_key_login());
        let mut branch = controller.called_by("B1", Host::BRANCH);
        controller.end(SIGKILL);
        finish(&mut by_key(&controller.host, &branch, "true")).succeeded();
        branch.journal_with("rescue login from");
        branch.end(SIGTERM);
        branch.start();
        controller.start();
        until_session(&controller, |session| session["ended_at"].is_string());
        let history = controller.history_with("B1", "logged out");
        assert_eq!(history.matches("logged in").count(), 1, "{history}");
    });
}

#[test]
fn a_recording_that_fails_is_noted_and_blocks_no_shell() {
    lab(|| {
        let (controller, _switch) = Controller::main(&recorded_key_login());
        let _branch = controller.called_by("B1", Host::BRANCH);
        let flood = finish(&mut controller.ssh("B1", "head -c 9000000 /dev/zero | tr '\\0' x"));
        assert_eq!(flood.succeeded().len(), 9_000_000);
        let cut = until_session(&controller, |session| session["recording_problem"].is_string());
        assert!(cut["recorded_bytes"].as_u64().unwrap() <= 8 << 20, "{cut}");
        until("the spool to empty", || sh("ls /run/lab/branch/run/recordings").is_empty());

        sh("mount -t tmpfs -o ro none /run/lab/branch/run/recordings");
        assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");
        let failed = until_session(&controller, |session| {
            session["id"] != cut["id"] && session["recording_problem"].is_string()
        });
        replay(&controller, &failed).refused(1, "has no recording");
        assert_eq!(controller.vsup("audit").succeeded().matches("recording").count(), 2);
    });
}

#[test]
fn a_box_cannot_end_an_operators_login_in_the_audit_log() {
    lab(|| {
        let (controller, _switch) = Controller::main(&recorded_key_login());
        let _branch = controller.called_by("B1", Host::BRANCH);
        let _login = Login::of(&mut controller.ssh("B1", "cat"));
        let id = until_session(&controller, |_| true)["id"].clone();
        for key in [Value::Null, "of the box's choice".into()] {
            let report = json!({"id": id, "from": "10.255.0.1", "key": key, "lasted_ms": 1,
                                "started": "2026-01-01T00:00:00Z", "has_ended": true});
            write("report", report.to_string());
            let post = "curl -sSf --noproxy '*' --json @/run/lab/report 10.255.0.1:8470/v1/logins";
            crate::intake::as_vsup(&Host::BRANCH, || sh(post));
        }
        assert_eq!(sessions(&controller)[0]["ended_at"], Value::Null);
    });
}

#[test]
fn the_audit_log_goes_to_syslog_also_after_an_outage() {
    lab(|| {
        let config = format!("audit_syslog: tcp://192.0.2.100:601\n{}", recorded_key_login());
        let (controller, _switch) = Controller::main(&config);
        let _branch = controller.called_by("B1", Host::BRANCH);
        write(
            "rsyslog.conf",
            r#"module(load="imtcp") input(type="imtcp" port="601")
               template(name="fields" type="string" string="%app-name% %structured-data% %msg%\n")
               action(type="omfile" file="/run/lab/received" template="fields")"#,
        );
        // Run a copy of rsyslogd, since Ubuntu confines the installed one to the system's files.
        sh("cp /usr/sbin/rsyslogd /run/lab/bin");
        let mut rsyslog = Command::new("rsyslogd");
        let _rsyslog =
            Process::start("rsyslog", rsyslog.args(["-n", "-iNONE", "-f/run/lab/rsyslog.conf"]));
        finish(&mut controller.ssh("B1", "true")).succeeded();
        until("the login's end", || read("received").contains("logged out"));
        let received = read("received");
        for what in ["enrolled", "logged in", "logged out"] {
            let lines = received.lines().filter(|line| line.contains(what) && line.contains("B1"));
            assert_eq!(lines.count(), 1, "{what}: {received}");
        }
    });
}
