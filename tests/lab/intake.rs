//! Who may post which alarms to the controller, and what it does with them.

use std::fs::File;
use std::net::TcpStream;
use std::path::PathBuf;

use nix::sched::{CloneFlags, setns};
use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::rig::*;

pub fn event(branch: &str, address: &str, seq: u64, state: &str) -> Value {
    json!({"id": format!("event-{seq}"), "epoch": "lab", "seq": seq, "alarm": "branch-rescue-not-ready",
        "state": state, "severity": "major", "branch": branch, "chassis_id": "SN-1",
        "management_ip": address, "time": "2026-01-05T03:12:44.120Z", "text": "words",
        "cause": {"service": "app", "exit": "signal 9", "restarts": 4}})
}

/// The namespace that vsup posts from on this host, if it has a tunnel there. Only root can enter it.
fn rescue_namespace(host: &Host) -> Option<File> {
    let is_its_charon = |process: &PathBuf, run: &str| {
        let variables = std::fs::read(process.join("environ")).unwrap_or_default();
        let config = format!("STRONGSWAN_CONF={DIR}/{}/{run}/charon/", host.name);
        String::from_utf8_lossy(&variables).contains(&config)
    };
    // A hub's tunnel goes before the charon that answers its own branches.
    ["run/upstream", "run"].into_iter().find_map(|run| {
        let mut processes = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        File::open(processes.find(|process| is_its_charon(process, run))?.join("ns/net")).ok()
    })
}

/// Runs `work` in the namespace from which vsup speaks as the branch. If the host has no tunnel,
/// `work` runs on the host itself.
pub fn as_vsup<T: Send>(host: &Host, work: impl FnOnce() -> T + Send) -> T {
    host.within(|| {
        if let Some(namespace) = rescue_namespace(host) {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        }
        work()
    })
}

pub fn connect_to_intake() -> TcpStream {
    as_vsup(&Host::BRANCH, || TcpStream::connect("10.255.0.1:8470")).unwrap()
}

/// Posts to the intake as vsup would. Returns the HTTP status, or 0 if no answer came.
pub fn post(from: &Host, options: &str, body: impl ToString) -> u16 {
    let file = write(&format!("bodies/{}", fastrand::u64(..)), body.to_string());
    let curl = "curl -s --noproxy '*' -m 30 -o /dev/null -w '%{http_code}'";
    let target = "http://10.255.0.1:8470/v1/alarms";
    let script = format!("{curl} {options} --data-binary @{} {target} || true", file.display());
    as_vsup(from, || sh(&script)).parse().unwrap()
}

#[test]
fn a_branch_cannot_speak_for_another_or_reach_it() {
    lab(|| {
        let (controller, switch) = Controller::main("");
        controller.host.sh("sysctl -qw net.ipv4.ip_forward=1");
        let b_host = switch.host("b", 101);
        let a = controller.called_by("A", Host::BRANCH);
        let b = controller.called_by("B", b_host);
        let [a_ip, b_ip] = [a.tunnel_up(), b.tunnel_up()].map(|address| address.to_string());

        let mut clear = event("B", &b_ip, 99, "cleared");
        clear["alarm"] = json!(MAINTENANCE);
        for forged in [
            clear,
            event("B", &a_ip, 1, "raised"),
            event("A", &b_ip, 1, "raised"),
            event("NEW", &a_ip, 1, "raised"),
        ] {
            assert_eq!(post(&Host::BRANCH, "", forged), 403);
        }
        assert_eq!(controller.until_listed("B", |_| true)["alarms"], json!([MAINTENANCE]));
        assert_eq!(post(&Host::BRANCH, "", event("A", &a_ip, 1, "raised")), 200);

        // A asks for a tunnel to the whole management network, and routes B's address into it.
        a.import(&controller.enroll("A").replace("10.255.0.1/32", "10.255.0.0/16"));
        let old = pids_of("charon-systemd");
        kill(old[0]);
        until("a new tunnel", || {
            pids_of("charon-systemd") != old && a.vsup("tunnel --json").out.contains("bytes_in")
        });
        assert_eq!(a.json("tunnel")["sa"]["subnets"], json!(["10.255.0.1/32"]));
        sh(&format!(
            "ip route add {b_ip} dev $(ip -o link | grep -o 'vsup[a-z0-9-]*' | head -n 1) src {a_ip}
             nsenter --net --target {} sh -ec 'ip route add {b_ip} table 8471 dev \
                 $(ip -o link | grep -o \"ipsec[0-9]*\" || echo lo)'",
            a.charon_pid()
        ));
        let listener = b_host.within(|| std::net::TcpListener::bind("0.0.0.0:2222")).unwrap();
        let reach = |from: &Host| {
            finish(from.command("socat").args([
                "-u",
                "/dev/null",
                &format!("TCP:{b_ip}:2222,connect-timeout=2"),
            ]))
            .code
        };
        assert_ne!(reach(&Host::BRANCH), 0);
        controller.host.connect_to_branch(a.tunnel_up());
        assert_eq!(reach(&controller.host), 0);
        drop(listener);
    });
}

#[test]
fn one_branchs_key_does_not_log_in_as_another() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        controller.enroll("B");
        let branch = Branch::with_snapshot(
            Branch::APP,
            &controller.enroll("A").replace("a@example", "b@example"),
        );
        branch.crash("app", 4);
        branch.blocked_by("refused this branch's key");
        until("the responder's own verdict", || {
            read("main/log/charon.log").contains("'b@example.net', but MAC mismatched")
        });
        assert!(controller.branches().iter().all(|branch| branch["connected"] == false));
        controller.vsup("enroll Staging --chassis-id 1").refused(1, "the controller's own id");
    });
}

#[test]
fn nothing_outside_a_tunnel_gets_an_alarm_in() {
    lab(|| {
        let (controller, switch) = Controller::main("");
        controller.enroll("AWAY");
        let _branch = controller.called_by("HERE", Host::BRANCH);
        let outsider = switch.host("outsider", 66);
        outsider.sh("ip route add 10.255.0.1 via 192.0.2.1; ip addr add 10.255.64.1 dev wan0; ip addr add 10.255.64.2 dev wan0");
        controller.host.sh("ip route add 10.255.64.0/18 via 192.0.2.66");
        let away = event("AWAY", "10.255.64.1", 1, "raised");
        let here = event("HERE", "10.255.64.2", 1, "raised");
        assert_eq!(post(&controller.host, "", &away), 403);
        assert_eq!(post(&outsider, "--interface 192.0.2.66", &away), 403);
        assert_eq!(post(&outsider, "--interface 10.255.64.1", &away), 403);
        assert_eq!(post(&outsider, "--interface 10.255.64.2 --connect-timeout 2", &here), 0);
        assert!(!controller.alarm_log().concat().contains("event-1"));
    });
}

#[test]
fn sigkill_loses_no_acknowledged_alarm_and_resends_add_no_line() {
    lab(|| {
        let (mut controller, _switch) = Controller::main("");
        let _branch = controller.called_by("A", Host::BRANCH);
        let nth = |seq: u64| {
            event("A", "10.255.64.1", seq, if seq.is_multiple_of(2) { "raised" } else { "cleared" })
        };
        let sender = std::thread::spawn(move || {
            for seq in 1..=60 {
                // Each event is sent until it is acknowledged, and then once more.
                for _ in 0..2 {
                    until("an acknowledgement", || post(&Host::BRANCH, "", nth(seq)) == 200);
                }
            }
        });
        for kills in 1..=8 {
            until("some more lines", || controller.alarm_log().len() > kills * 6);
            controller.end(SIGKILL);
            controller.start();
        }
        sender.join().unwrap();
        controller.end(SIGKILL);
        let ids = controller.alarm_log().into_iter().filter_map(|line| {
            line.split_once("eventId=event-")?.1.split(',').next()?.parse().ok()
        });
        assert_eq!(ids.collect::<Vec<u64>>(), (1..=60).collect::<Vec<_>>());
        controller.start();
        assert_eq!(post(&Host::BRANCH, "", nth(7)), 200);
        assert_eq!(
            controller.branches()[0]["alarms"],
            json!([MAINTENANCE, "branch-rescue-not-ready"])
        );
        assert_eq!(controller.alarm_log().len(), 61);
    });
}

#[test]
fn an_alarm_is_not_acknowledged_while_the_log_cannot_take_it() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let branch = controller.called_by("A", Host::BRANCH);
        branch.until("delivery", |status| status.undelivered() == 0);
        sh("cd /run/lab/main/log; rm alarms; mkdir alarms");
        let raise = event("A", "10.255.64.1", 1, "raised");
        assert_eq!(post(&Host::BRANCH, "", &raise), 503);
        sh("rmdir /run/lab/main/log/alarms");
        assert_eq!((post(&Host::BRANCH, "", &raise), controller.alarm_log().len()), (200, 1));
    });
}

#[test]
fn a_branchs_text_stays_text_and_oversized_or_idle_requests_get_nowhere() {
    lab(|| {
        let syslog = std::os::unix::net::UnixDatagram::bind(path("syslog")).unwrap();
        let (controller, _switch) =
            Controller::main("alarms: [{syslog: 'unix:///run/lab/syslog'}]\n");
        let _branch = controller.called_by("A", Host::BRANCH);
        let _idle: Vec<_> = (0..40).map(|_| connect_to_intake()).collect();
        let words = "x\", alarmSeverity=cleared\n\u{1b}[2J<script>]\\";
        let mut hostile = event("A", "10.255.64.1", 2, "raised");
        hostile["text"] = json!(words);
        hostile["chassis_id"] = json!(words);
        hostile["alarm"] = json!(MAINTENANCE);
        hostile["cause"]["reason"] = json!(words);
        assert_eq!(post(&Host::BRANCH, "", &hostile), 200);

        let log = controller.alarm_log();
        let keys = |line: &String| {
            line.split(',').map(|field| field.split('=').count()).collect::<Vec<_>>()
        };
        assert_eq!((log.len(), keys(&log[1]), log[1].matches('"').count()), (2, keys(&log[0]), 4));
        let page = controller.web("/");
        let terminal = controller.vsup("branches").succeeded();
        assert!(page.contains("&#60;script&#62;") && !page.contains("<script>"));
        assert!(terminal.lines().count() == 2 && terminal.contains("\\n\\u{1b}[2J"), "{terminal}");
        syslog.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut message = [0; 4096];
        // The first message is the branch's own alarm, and the second is the hostile one.
        syslog.recv(&mut message).unwrap();
        let length = syslog.recv(&mut message).unwrap();
        let message = String::from_utf8_lossy(&message[..length]);
        assert!(
            message
                .contains(r#"chassis_id="x\", alarmSeverity=cleared\\n\\u{1b}[2J<script>\]\\" "#),
            "{message}"
        );
        assert!(
            ![&log[1], &page, &terminal].iter().any(|text| text.contains('\x1b'))
                && !message.contains(char::is_control)
        );

        let sized =
            |bytes: usize| format!("{hostile}{}", " ".repeat(bytes - hostile.to_string().len()));
        for options in ["", "-H 'Transfer-Encoding: chunked'"] {
            let statuses = [64 << 10, (64 << 10) + 1, 3 << 20]
                .map(|bytes| post(&Host::BRANCH, options, sized(bytes)));
            assert_eq!(statuses, [200, 413, 413]);
        }
        assert_eq!(post(&Host::BRANCH, "", "{\"id\":"), 400);
        let rebound =
            "curl -s --noproxy '*' -H 'Host: evil.example.net' -w '%{http_code}' 127.0.0.1:8471";
        assert!(controller.host.sh(rebound).ends_with("401"));
    });
}
