//! Controllers that share a database, while all is well.

use std::collections::BTreeSet;
use std::time::Instant;

use nix::sys::signal::{SIGHUP, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

pub fn controllers_in(snapshot: &str) -> Vec<String> {
    let snapshot: Value = serde_yaml::from_str(snapshot).unwrap();
    snapshot["controllers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|controller| controller["address"].as_str().unwrap().into())
        .collect()
}

#[test]
fn an_alarm_on_one_controller_is_listed_and_acted_on_at_any_and_sent_once() {
    lab(|| {
        let fleet = Fleet::start(3, &operator_login());
        let branch = fleet.branch("B1", Host::BRANCH);
        branch.crash("app", 4);
        let holder = fleet.holder_of("B1");
        let other = &fleet.controllers[(holder + 1) % 3];
        let third = &fleet.controllers[(holder + 2) % 3];
        let address = format!("192.0.2.{}", holder + 1);
        fleet.until_all_list("B1", |listed| {
            listed["alarms"] == json!([MAINTENANCE]) && listed["controller"] == *address
        });
        assert!(
            other.vsup("branches").out.contains(&format!("yes to {address}, udp from 192.0.2.100"))
        );
        assert_eq!(finish(&mut other.ssh("B1", "id -u")).succeeded(), "0\n");
        let refusal =
            unsigned_request(&other.host, &address, json!({"forward": "10.255.64.1:8422"}));
        assert_eq!(refusal, json!({"Err": "it does not know this controller"}));

        other.vsup("ack B1 ticket 7").succeeded();
        fleet.until_all_list("B1", |listed| listed["ack"]["note"] == "ticket 7");
        third.vsup("rename B1 SHOP").succeeded();
        fleet.until_all_list("SHOP", |listed| listed["alarms"] == json!([MAINTENANCE]));
        until("the rename's events", || fleet.events().len() == 3);
        other.history_with("SHOP", "ticket 7");
        until("the page", || third.web("/branch?name=SHOP").contains("ticket 7"));

        other.vsup("revoke SHOP").succeeded();
        branch.blocked_by("refused this branch's key");
        fleet.sink.got_one("the revocation's clear", |event| {
            event["cause"]["reason"] == "it was revoked"
        });
        fleet.controllers.iter().for_each(Controller::until_in_step);
        let events = fleet.events().into_iter().filter(|event| event["alarm"] == MAINTENANCE);
        let mut events: Vec<_> =
            events.map(|event| json!([event["branch"], event["state"]])).collect();
        // Branches take turns in delivery, so only the order within one branch is fixed.
        events.sort_by_key(|event| event[0].to_string());
        assert_eq!(
            json!(events),
            json!([["B1", "raised"], ["B1", "cleared"], ["SHOP", "raised"], ["SHOP", "cleared"]])
        );
        let audit = fleet.controllers[holder].vsup("audit SHOP").succeeded();
        assert!(
            ["enrolled", "acknowledged", "B1 to SHOP", "revoked"]
                .iter()
                .all(|entry| audit.contains(entry)),
            "{audit}"
        );
    });
}

#[test]
fn a_host_with_no_controller_lists_the_alarms_in_the_database() {
    lab(|| {
        let fleet = Fleet::start(1, "");
        fleet.controllers[0].called_by("B1", Host::BRANCH);
        let idle = Controller::new(fleet.switch.host("two", 2), &Fleet::config(2, ""));
        assert_eq!(idle.branches()[0]["alarms"], json!([MAINTENANCE]));
    });
}

#[test]
fn ssh_follows_a_branch_that_has_moved_although_its_first_controller_is_reloaded() {
    lab(|| {
        let login = operator_login();
        let fleet = Fleet::start(2, &login);
        let branch = fleet.branch("B1", Host::BRANCH);
        branch.crash("app", 4);
        branch.vsup("maintenance hold 1h").succeeded();
        let first = fleet.holder_of("B1");
        let address = format!("192.0.2.{}", first + 1);
        let old = &fleet.controllers[first];
        old.host.sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0;
                           udp dport { 500, 4500 } drop; }'");
        kill(branch.charon_pid());
        fleet.until_all_list("B1", |listed| {
            listed["connected"] == true && listed["controller"] != address.as_str()
        });
        old.reload_with(&Fleet::config(first as u8 + 1, &login));
        old.until_in_step();
        for controller in &fleet.controllers {
            assert_eq!(finish(&mut controller.ssh("B1", "id -u")).succeeded(), "0\n");
        }
    });
}

#[test]
fn a_hubs_branch_is_reached_from_any_controller_with_a_rescue_login_or_without() {
    lab(|| {
        Login::prepare_server();
        sh("printf '%s\\n' 'IdentityFile /etc/ssh/operator' 'StrictHostKeyChecking no' \\
                'UserKnownHostsFile /dev/null' >/etc/ssh/ssh_config");
        let fleet = Fleet::start(2, "");
        write(
            "hub.yaml",
            fleet.controllers[0].vsup("enroll HUB1 --chassis-id H --hub").succeeded(),
        );
        let config = crate::several_controllers::HUB.to_owned() + &operator_login();
        let hub = Controller::started(fleet.switch.host("hub", 3), &config);
        let _new = hub.called_by("NEW", fleet.switch.host("new", 101));
        let mut snapshot: serde_yaml::Mapping = serde_yaml::from_str(&hub.enroll("OLD")).unwrap();
        snapshot.remove("login").unwrap();
        let old = Branch::with_snapshot(Branch::APP, &serde_yaml::to_string(&snapshot).unwrap());
        old.crash("app", 4);
        for host in [&hub.host, &Host::BRANCH] {
            host.sh("/usr/sbin/sshd -o PidFile=none");
        }
        for controller in &fleet.controllers {
            for name in ["NEW", "OLD"] {
                controller.until_listed(name, |listed| listed["connected"] == true);
            }
            assert_eq!(finish(&mut controller.ssh("NEW", "id -u")).succeeded(), "0\n");
            Login::of(&mut controller.command("ssh OLD -T"));
        }
    });
}

#[test]
fn a_summons_and_a_rotation_hold_on_all_and_only_one_says_that_a_branch_is_silent() {
    lab(|| {
        let fleet = Fleet::start(3, "check_in: 3s\n");
        let mut branch = fleet.branch("B1", Host::BRANCH);
        fleet.until_all_list("B1", |listed| listed["version"].is_string());
        fleet.controllers[1].vsup("rotate B1").succeeded();
        until("the new identity", || branch.vsup("snapshot show").out.contains("b1+"));
        fleet.until_all_list("B1", |listed| listed["rotating"] == false);
        fleet.controllers[2].vsup("summon B1").succeeded();
        until("the summons", || branch.vsup("events").out.contains("summoned by"));
        fleet.until_all_list("B1", |listed| {
            listed["summoned"] == false && listed["connected"] == true
        });

        fleet.controllers[0].vsup("summon B1 --for 0s").succeeded();
        until("its end", || branch.vsup("events").out.contains("the summons is over"));
        let before = fleet.events().len();
        branch.end(SIGTERM);
        fleet.until_all_list("B1", |listed| listed["alarms"] == json!(["branch-silent"]));
        branch.start();
        fleet.until_all_list("B1", |listed| listed["alarms"] == json!([]));
        until("the clear", || {
            fleet.events().last().is_some_and(|event| event["state"] == "cleared")
        });
        let states: Vec<_> =
            fleet.events()[before..].iter().map(|event| event["state"].clone()).collect();
        assert_eq!(states, ["raised", "cleared"]);
    });
}

#[test]
fn snapshots_spread_the_branches_over_the_members() {
    lab(|| {
        let mut fleet = Fleet::start(3, "");
        fleet.controllers[0].enroll_many(90);
        let lists: Vec<_> =
            (1..=90).map(|n| controllers_in(&read(&format!("out/B{n}.yaml")))).collect();
        assert!(lists.iter().all(|list| BTreeSet::from_iter(list).len() == 3));
        for address in ["192.0.2.1", "192.0.2.2", "192.0.2.3"] {
            assert!(
                (20..=40).contains(&lists.iter().filter(|list| list[0] == address).count()),
                "{address}"
            );
        }
        assert_eq!(fleet.controllers[2].enroll("B7"), read("out/B7.yaml"));

        fleet.controllers[0].vsup("retire 192.0.2.3").refused(1, "is running");
        fleet.controllers[2].end(SIGTERM);
        let first = &fleet.controllers[0];
        until("it to be gone", || first.vsup("members --json").out.contains("false"));
        first.vsup("retire 192.0.2.3").succeeded();
        let left: Vec<_> =
            lists[6].iter().filter(|address| *address != "192.0.2.3").cloned().collect();
        assert_eq!(controllers_in(&first.enroll("B7")), left);
    });
}

#[test]
fn one_command_moves_a_store_with_its_alarms_and_its_history() {
    lab(|| {
        let fleet = Fleet::start(0, "auth: certificate\n");
        let first = Controller::started(
            fleet.switch.host("one", 1),
            &format!("{}auth: certificate\n", Controller::MAIN),
        );
        let branch = first.called_by("B1", Host::BRANCH);
        first.enroll("GONE");
        first.vsup("revoke GONE").succeeded();
        let [history, audit] =
            ["history B1", "audit"].map(|command| first.vsup(command).succeeded());

        first.configure(&Fleet::config(1, ""));
        signal(first.pid(), SIGHUP);
        until("the refusal", || {
            first.vsup("branches").err.contains("run `vsup controller migrate`")
        });
        first.vsup("enroll B2 --chassis-id 2").refused(1, "migrate");
        for _ in 0..2 {
            assert!(first.vsup("migrate").succeeded().contains("1 branches"));
        }
        let second = Controller::started(fleet.switch.host("two", 2), &Fleet::config(2, ""));
        second.until_listed("B1", |listed| {
            listed["alarms"] == json!([MAINTENANCE]) && listed["controller"] == "192.0.2.1"
        });
        assert_eq!(second.vsup("history B1").succeeded(), history);
        let moved = second.vsup("audit").succeeded();
        let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words(&moved).starts_with(&words(&audit)), "{moved}");
        assert_eq!(moved.matches("moved the store").count(), 1, "{moved}");
        first.host.connect_to_branch(branch.tunnel_up());
        assert!(second.enroll("B2").contains("Management IP: 10.255.64.3."));
    });
}

#[test]
fn a_lost_database_is_filled_again_from_one_controller_with_its_members() {
    lab(|| {
        let mut fleet = Fleet::start(2, "");
        let branch = fleet.branch("B1", Host::BRANCH);
        branch.crash("app", 4);
        fleet.until_all_list("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        fleet.controllers.iter_mut().for_each(|controller| controller.end(SIGTERM));
        fleet.database.sql("DROP SCHEMA vsup CASCADE");

        fleet.controllers[0].vsup("enroll B2 --chassis-id 2").refused(1, "migrate");
        fleet.controllers[0].vsup("migrate").succeeded();
        assert_eq!(controllers_in(&fleet.controllers[0].enroll("B2")).len(), 2);
        let third = Controller::started(fleet.switch.host("three", 3), &Fleet::config(3, ""));
        third.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
    });
}

#[test]
fn the_servers_certificate_is_checked_and_no_password_shows() {
    lab(|| {
        let mut fleet = Fleet::start(0, "");
        sh("cd /run/lab/database; for name in ca other; do
                openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name -keyout $name.key -out $name.pem
            done
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db -CA ca.pem -CAkey ca.key \
                -addext subjectAltName=IP:192.0.2.50 -addext basicConstraints=CA:FALSE -keyout data/server.key -out data/server.crt
            chown 65534 data/server.*");
        fleet.database.stop();
        fleet.database.start("--ssl=on");
        let controller = Controller::new(fleet.switch.host("one", 1), "");
        let with_url = |url: String| {
            controller.configure(&format!("{}database: {url}\n", Controller::MAIN));
            let ran = controller.vsup("enroll B1 --chassis-id 1");
            assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
            ran
        };
        let url = format!("postgres://vsup:{PASSWORD}@192.0.2.50/vsup");
        let verified =
            |ca| format!("{url}?sslmode=verify-full&sslrootcert=/run/lab/database/{ca}.pem");
        with_url(verified("ca")).succeeded();
        with_url(format!("{url}?sslmode=require&channel_binding=require")).succeeded();
        with_url(verified("other")).refused(1, "certificate");
        with_url(verified("ca").replace("lab@", "other@"))
            .refused(1, "password authentication failed");
        with_url(url.replace("lab@", "l@b@")).refused(78, "%40");
        for mistyped in [
            url.replace('@', "/"),
            url.replace("postgres", "mysql"),
            format!("[{url}]"),
            format!("{{{url}}}"),
            url.replace("vsup:", "vsup: "),
            format!("{url}?{PASSWORD}=1"),
        ] {
            with_url(mistyped).refused(78, "controller.yaml:");
        }
    });
}

#[test]
#[ignore = "its limit needs a machine that is otherwise quiet"]
fn an_enrolment_and_a_revocation_hold_on_all_within_a_second() {
    lab(|| {
        let fleet = Fleet::start(3, "");
        let turn =
            |n| [(format!("enroll B{n} --chassis-id SN-{n}"), 1), (format!("revoke B{n}"), 0)];
        for (command, keys) in (1..=10).flat_map(turn) {
            let began = Instant::now();
            fleet.controllers[0].vsup(&command).succeeded();
            for controller in &fleet.controllers {
                until("its charon", || {
                    let loaded = controller.swanctl("--list-conns --raw");
                    loaded.matches("id=b").count() == keys
                });
            }
            assert_within(1., began, Instant::now());
            println!("{command}: {:?}", began.elapsed());
        }
    });
}

#[test]
#[ignore = "its limit needs a machine that is otherwise quiet"]
fn an_acknowledgement_a_summons_and_a_rotation_hold_on_all_within_a_second() {
    lab(|| {
        let fleet = Fleet::start(3, "check_in: 5s\n");
        let mut branch = fleet.branch("B1", Host::BRANCH);
        fleet.until_all_list("B1", |listed| listed["version"].is_string());
        branch.crash("app", 4);
        fleet.until_all_list("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        // Stop the branch, which would otherwise carry the orders out before the test saw them
        // listed.
        branch.end(SIGTERM);
        for (command, field, value) in [
            ("ack B1 mine", "/ack/note", json!("mine")),
            ("summon B1", "/summoned", json!(true)),
            ("rotate B1", "/rotating", json!(true)),
        ] {
            let began = Instant::now();
            fleet.controllers[0].vsup(command).succeeded();
            fleet.until_all_list("B1", |listed| listed.pointer(field) == Some(&value));
            assert_within(1., began, Instant::now());
            println!("{command}: {:?}", began.elapsed());
        }
    });
}

#[test]
fn the_database_has_a_version_and_a_sample() {
    lab(|| {
        let fleet = Fleet::start(
            1,
            "auth: certificate\ncheck_in: 1s\nlogin: {operators: true, record: true}\n",
        );
        fleet.sink.answer(503);
        let branch = fleet.branch("A", Host::BRANCH);
        let controller = &fleet.controllers[0];
        fleet.until_all_list("A", |listed| listed["version"].is_string());
        branch.crash("app", 4);
        fleet.until_all_list("A", |listed| listed["alarms"] == json!([MAINTENANCE]));
        controller.enroll("GONE");
        for command in ["revoke GONE", "ssh A -F none echo recorded", "rotate A", "ack A ticket 7"]
        {
            controller.vsup(command).succeeded();
        }
        until("the recording", || {
            fleet.database.sql("SELECT count(*) FROM vsup.recordings") != "0"
        });
        let version = fleet.database.sql("SELECT version FROM vsup.format");
        assert_has_sample(&format!("database.{version}"), fleet.database.dump());
    });
}

#[test]
fn a_controller_starts_from_the_sample_of_each_schema() {
    let samples = || [1, 3, 4, 5, 6, 7].map(|version| format!("database.{version}")).into();
    labs(samples, |name| {
        let fleet = Fleet::start(0, "");
        fleet.database.sql(&std::fs::read_to_string(sample(name)).unwrap());
        let controller = Controller::started(fleet.switch.host("one", 1), &Fleet::config(1, ""));
        controller.until_listed("A", |listed| {
            listed["ack"]["note"] == "ticket 7" && listed["rotating"] == true
        });
        fleet.sink.got(MAINTENANCE, "raised");
        assert!(controller.enroll("A").contains("BEGIN CERTIFICATE"));
        controller.history_with("A", "raised");
        assert!(controller.vsup("audit GONE").succeeded().contains("revoked"));
    });
}
