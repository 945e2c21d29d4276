//! The heartbeat, between real branches and controllers.

use std::net::UdpSocket;
use std::time::Duration;

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::{Value, json};
use vsup_model::heartbeat::{Beat, Key};

use crate::rig::*;

const SILENT: &str = "branch-silent";
pub const BEATING: &str = "check_in: 1h\nheartbeat: 1s\n";

/// Waits for `count` more beats of the branch.
#[track_caller]
fn hear_beats(controller: &Controller, name: &str, count: u32) {
    let second = |listed: &Value| listed["last_beat"].as_str().map(|time| time[..19].to_owned());
    let mut before = controller.until_listed(name, |listed| listed["last_beat"].is_string());
    for _ in 0..count {
        before = controller.until_listed(name, |listed| second(listed) > second(&before));
    }
}

fn drop_input(host: Host, rule: &str) {
    host.sh(&format!(
        "nft 'add table inet t; add chain inet t c {{ type filter hook input priority 0; }}; add rule inet t c {rule} drop'"
    ));
}

#[test]
fn a_beat_is_small_starts_nothing_and_writes_nothing_and_three_missed_are_silence() {
    lab(|| {
        let settings = operator_login() + BEATING;
        let (controller, _switch) = Controller::main(&settings);
        let branch = controller.checked_in_by("A", Host::BRANCH);
        hear_beats(&controller, "A", 5);
        controller.host.sh("nft 'add table ip t; add counter ip t both
            add chain ip t i { type filter hook input priority 0; iif wan0 counter name both; }
            add chain ip t o { type filter hook output priority 0; oif wan0 counter name both; }'");
        let traces = || {
            let files = "find /run/lab/branch/ /run/lab/main/state -type f ! -name '*-shm' -printf '%p %T@\\n'";
            (sh(files), controller.vsup("history A").succeeded())
        };
        let before = traces();
        hear_beats(&controller, "A", 5);
        assert_eq!(traces(), before);
        let counter = controller.host.sh("nft -j list counter ip t both");
        let counter = &serde_json::from_str::<Value>(&counter).unwrap()["nftables"][1]["counter"];
        let [packets, bytes] = ["packets", "bytes"].map(|field| counter[field].as_u64().unwrap());
        assert!(packets >= 8 && 2 * bytes / packets <= 180, "{counter}");
        assert_eq!(branch.status().0["heartbeat"]["carrier"], "udp");

        branch.vsup("stop app").succeeded();
        controller.until_listed("A", |listed| listed["healthy"] == false);
        branch.vsup("start app").succeeded();
        controller.until_listed("A", |listed| listed["healthy"] == true);

        signal(branch.pid(), SIGSTOP);
        // A reload must neither hide the silence nor forget the last beat.
        controller.reload_with(&(Controller::MAIN.to_owned() + &settings));
        let listed = controller.until_listed("A", |listed| listed["alarms"] == json!([SILENT]));
        assert_eq!(listed["cause"], "it has missed 3 heartbeats, due every 1s");
        assert!(listed["last_beat"].is_string() && listed["healthy"].is_null(), "{listed}");
        signal(branch.pid(), SIGCONT);
        controller.until_listed("A", |listed| {
            listed["alarms"] == json!([]) && listed["rescuable"] == true
        });
    });
}

#[test]
fn a_summons_an_offer_a_new_key_and_a_withdrawn_one_each_wait_only_for_a_beat() {
    lab(|| {
        let config =
            |login: &str| format!("{}{BEATING}auth: certificate\n{login}", Controller::MAIN);
        let switch = Switch::new();
        let controller = Controller::started(switch.host("main", 1), &config(&operator_login()));
        let branch = controller.checked_in_by("A", Host::BRANCH);
        branch.until("the end of the check-in", |status| status.tunnel("state") == "off");
        assert_eq!(finish(&mut controller.ssh("A", "id -u")).succeeded(), "0\n");
        controller.vsup("summon A --for 0s").succeeded();
        controller.until_listed("A", |listed| listed["connected"] == false);

        controller.vsup("rotate A").succeeded();
        controller.until_listed("A", |listed| listed["rotating"] == false);
        hear_beats(&controller, "A", 2);
        controller.reload_with(&config("login: {keys: []}\n").replace("1s", "2s"));
        controller.until_listed("A", |listed| {
            listed["login_keys"] == json!([]) && listed["heartbeat_seconds"] == 2
        });

        controller.reload_with(&config("").replace("heartbeat: 1s\n", ""));
        branch.until("no heartbeat", |status| status.0["heartbeat"].is_null());
        controller.until_listed("A", |listed| listed["heartbeat_seconds"].is_null());
        assert!(!controller.alarm_log().concat().contains(SILENT));
    });
}

#[test]
fn a_beat_that_is_replayed_or_forged_counts_for_nothing() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(BEATING);
        controller.host.sh("ip addr add 192.0.2.9/24 dev wan0");
        let snapshot: serde_yaml::Value = serde_yaml::from_str(&controller.enroll("A")).unwrap();
        let key = Key::new(snapshot["auth"]["psk"].as_str().unwrap().as_bytes());
        // A connected socket takes an answer only from the address that it has called.
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.connect("192.0.2.9:8470").unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let ask = |datagram: &[u8]| {
            until_ok("an answer", TIMEOUT, || {
                let mut buffer = [0; 200];
                let length = socket.send(datagram).and_then(|_| socket.recv(&mut buffer))?;
                assert!(length <= datagram.len());
                key.open_answer(datagram, &buffer[..length]).ok_or(std::io::Error::other("not its"))
            })
        };
        let beat = |cookie| Beat {
            every: "1s".parse().unwrap(),
            is_healthy: true,
            wants_check_in: false,
            failing_step: None,
            offer: Default::default(),
            cookie,
        };
        let first = ask(&key.seal_beat(&beat(Default::default())).unwrap());
        let counted = key.seal_beat(&beat(first.cookie)).unwrap();
        assert_eq!(first.advice, None);
        assert!(ask(&counted).advice.is_some());
        assert_eq!(ask(&counted).advice, None);

        let mut forged = counted.clone();
        forged[30] ^= 1;
        for datagram in [forged, Key::new(b"another").seal_beat(&beat(first.cookie)).unwrap()] {
            socket.send(&datagram).unwrap();
            assert!(socket.recv(&mut [0; 200]).is_err());
        }
        controller.end(SIGKILL);
        controller.start();
        assert_eq!(ask(&counted).advice, None);
    });
}

#[test]
fn where_udp_is_blocked_beats_go_by_tls_and_with_no_way_at_all_check_ins_stand_in() {
    lab(|| {
        let (controller, _switch) =
            Controller::main(&(operator_login() + "check_in: 1h\nheartbeat: 2s\ntls_port: 443\n"));
        let branch = controller.checked_in_by("A", Host::BRANCH);
        let goes_by = |carrier: &str| {
            branch.until(carrier, |status| status.0["heartbeat"]["carrier"] == carrier);
        };
        drop_input(Host::BRANCH, "iif wan0");
        goes_by("udp-beside");
        Host::BRANCH.sh("nft delete table inet t");
        drop_input(controller.host, "udp dport 8470");
        goes_by("tls");
        hear_beats(&controller, "A", 2);
        assert_eq!(controller.alarm_log(), [""; 0]);

        drop_input(controller.host, "tcp dport 443");
        let listed = controller.until_listed("A", |listed| listed["heartbeat_seconds"] == 30);
        let problem = "no controller answers its beats, on UDP port 8470 or by TLS";
        assert_eq!(listed["heartbeat_problem"], problem);
        assert!(branch.vsup("status").out.contains("check-ins stand in"));
        controller.host.sh("nft delete table inet t");
        controller.until_listed("A", |listed| listed["heartbeat_seconds"] == 2);
    });
}

#[test]
fn a_new_address_brings_a_check_in_and_a_branch_that_gets_no_tunnel_is_not_rescuable() {
    lab(|| {
        let (controller, _switch) = Controller::main(&(operator_login() + BEATING));
        let branch = controller.checked_in_by("A", Host::BRANCH);
        branch.until("the end of the check-in", |status| status.tunnel("state") == "off");
        hear_beats(&controller, "A", 2);
        drop_input(controller.host, "udp dport { 500, 4500 }");
        sh("ip addr flush dev wan0; ip addr add 192.0.2.77/24 dev wan0");
        let listed = until_ok("the alarm", 4 * TIMEOUT, || {
            let listed = controller.branches().remove(0);
            if listed["rescuable"] == false { Ok(listed) } else { Err(listed) }
        });
        assert_eq!(listed["alarms"], json!(["branch-rescue-not-ready"]));
        controller.host.sh("nft delete table inet t");
        controller.until_listed("A", |listed| {
            listed["rescuable"] == true && listed["alarms"] == json!([])
        });
    });
}

#[test]
fn a_killed_member_makes_no_branch_silent_and_one_that_dies_with_it_is_found() {
    lab(|| {
        let mut fleet = Fleet::start(2, "check_in: 1h\nheartbeat: 2s\n");
        let living = fleet.branch("LIVING", Host::BRANCH);
        let dying = fleet.branch("DYING", fleet.switch.host("dying", 101));
        for name in ["LIVING", "DYING"] {
            fleet.until_all_list(name, |listed| listed["healthy"] == true);
        }
        for branch in [&living, &dying] {
            branch.until("the end of the check-in", |status| status.tunnel("state") == "off");
        }
        let written = || fleet.database.sql("SELECT max(xmin::text::bigint) FROM vsup.statuses");
        hear_beats(&fleet.controllers[0], "LIVING", 2);
        let before = written();
        hear_beats(&fleet.controllers[1], "LIVING", 2);
        assert_eq!(written(), before);

        let is_at_first = living.status().0["heartbeat"]["controller"] == "192.0.2.1";
        signal(dying.pid(), SIGSTOP);
        fleet.controllers.remove(usize::from(!is_at_first)).end(SIGKILL);
        let other = &fleet.controllers[0];
        other.until_listed("DYING", |listed| listed["alarms"] == json!([SILENT]));
        hear_beats(other, "LIVING", 2);
        assert!(!other.vsup("history LIVING").succeeded().contains(SILENT));
    });
}

#[test]
fn members_that_cannot_tell_each_other_of_beats_say_so_and_find_no_branch_silent() {
    lab(|| {
        let fleet = Fleet::start(2, BEATING);
        let branch = fleet.branch("A", Host::BRANCH);
        fleet.until_all_list("A", |listed| listed["healthy"] == true);
        // The first to start is the leader. It loses both the gossip and the branch's own beats.
        drop_input(fleet.controllers[0].host, "udp dport 8470");
        until("the warning", || {
            fleet.controllers[0].vsup("branches").err.contains("open UDP port 8470 between")
        });
        assert_eq!(branch.status().0["heartbeat"]["controller"], "192.0.2.2");
        assert_eq!(fleet.controllers[0].branches()[0]["alarms"], json!([]));
    });
}

#[test]
fn a_peer_that_gets_no_beats_summons_the_branch_and_finds_it_silent_only_when_it_is() {
    lab(|| {
        let (main, peer, _switch) = Controller::pair(BEATING);
        let mut branch = Branch::on(Host::BRANCH, Branch::APP);
        branch.import(&main.enroll("A"));
        main.export_to(&peer);
        branch.start();
        peer.until_listed("A", |listed| listed["heartbeat_seconds"] == 1);
        hear_beats(&main, "A", 8);
        peer.vsup("summon A").succeeded();
        peer.until_listed("A", |listed| listed["connected"] == true && listed["summoned"] == false);
        assert_eq!(peer.alarm_log(), [""; 0]);
        signal(branch.pid(), SIGSTOP);
        peer.until_listed("A", |listed| listed["alarms"] == json!([SILENT]));
    });
}
