//! Branches follow the fleet's controllers as they come and go.

use nix::sys::signal::SIGTERM;
use serde_json::{Value, json};

use crate::rig::*;

fn join(fleet: &Fleet, name: &'static str, number: u8, more: &str) -> Controller {
    let member = Controller::started(fleet.switch.host(name, number), &Fleet::config(number, more));
    member.until_in_step();
    member
}

pub fn log_of(controller: &Controller) -> String {
    read(&format!("{}/log/vsup.log", controller.host.name))
}

pub fn check(controller: &Controller) -> Ran {
    let config = path(&format!("{}/controller.yaml", controller.host.name));
    finish(controller.host.command(path("bin/vsup")).args(["check", "--config"]).arg(config))
}

fn stored_controllers(branch: &Branch) -> Vec<Value> {
    branch.json("snapshot show")["controllers"].as_array().unwrap().clone()
}

fn addresses_of(branch: &Branch) -> Vec<String> {
    let address = |controller: &Value| controller["address"].as_str().unwrap().to_owned();
    let mut addresses: Vec<_> = stored_controllers(branch).iter().map(address).collect();
    addresses.sort();
    addresses
}

#[track_caller]
fn until_it_knows(branch: &Branch, wanted: &[&str]) {
    // After a call that a reload has cut off, a branch waits out a dead controller in full, for
    // about 20 s in each of two cycles.
    until_ok("the controllers in the snapshot", 3 * TIMEOUT, || {
        let known = addresses_of(branch);
        if known == wanted { Ok(()) } else { Err(known) }
    });
}

#[track_caller]
fn assert_rescued_by(controller: &Controller, branch: &Branch) {
    branch.crash("app", 4);
    controller.until_listed("B1", |listed| listed["alarms"][0] == MAINTENANCE);
    controller.host.connect_to_branch(branch.tunnel_up());
}

#[test]
fn a_member_that_joins_later_rescues_the_branch_when_the_first_is_dead() {
    lab(|| {
        let mut fleet = Fleet::start(1, Controller::CHECK_IN);
        let branch = fleet.controllers[0].checked_in_by("B1", Host::BRANCH);
        let second = join(&fleet, "two", 2, Controller::CHECK_IN);
        until_it_knows(&branch, &["192.0.2.1", "192.0.2.2"]);
        fleet.controllers[0].end(SIGTERM);
        assert_rescued_by(&second, &branch);
    });
}

#[test]
fn branches_follow_a_members_tls_port_its_new_address_and_its_retirement() {
    lab(|| {
        let mut fleet = Fleet::start(2, Controller::CHECK_IN);
        let branch = fleet.controllers[0].checked_in_by("B1", Host::BRANCH);
        // The branch takes the offer of its first controller, which must learn all from the database.
        let has_one_first = stored_controllers(&branch)[0]["address"] == "192.0.2.1";
        let (kept, changed) = if has_one_first { (1, 2) } else { (2, 1) };
        let mut member = fleet.controllers.remove(usize::from(changed) - 1);
        let other = &fleet.controllers[0];
        let kept = format!("192.0.2.{kept}");

        member.reload_with(&Fleet::config(changed, "check_in: 2s\ntls_port: 8443\n"));
        until("the TLS port", || stored_controllers(&branch)[1]["tls_port"] == 8443);

        member.host.sh(&format!(
            "ip addr del 192.0.2.{changed}/24 dev wan0; ip addr add 192.0.2.9/24 dev wan0"
        ));
        member.reload_with(&Fleet::config(9, Controller::CHECK_IN));
        until_it_knows(&branch, &["192.0.2.1", "192.0.2.2", "192.0.2.9"]);
        other.vsup(&format!("retire 192.0.2.{changed}")).succeeded();
        until_it_knows(&branch, &[&kept, "192.0.2.9"]);

        member.end(SIGTERM);
        until("the retirement", || other.vsup("retire 192.0.2.9").code == 0);
        until_it_knows(&branch, &[&kept]);
    });
}

#[test]
fn a_member_that_works_alone_takes_no_controller_from_a_snapshot() {
    lab(|| {
        let mut fleet = Fleet::start(1, Controller::CHECK_IN);
        let branch = fleet.controllers[0].checked_in_by("B1", Host::BRANCH);
        fleet.cut_off(0, true);
        fleet.controllers[0].until_alone();
        let mut second = join(&fleet, "two", 2, Controller::CHECK_IN);
        let snapshot = second.enroll("B1");
        second.end(SIGTERM);
        branch.import(&snapshot);

        // The rest of an offer still arrives, which shows that one was taken.
        fleet.controllers[0].reload_with(&Fleet::config(1, "check_in: 3s\n"));
        // Each check-in waits 20 s for the stopped member, and the reload may cut the first one off.
        until_ok("the new interval", 2 * TIMEOUT, || {
            let interval = branch.json("snapshot show")["check_in"].clone();
            if interval == "3s" { Ok(()) } else { Err(interval) }
        });
        assert_eq!(addresses_of(&branch), ["192.0.2.1", "192.0.2.2"]);
        fleet.controllers[0].end(SIGTERM);
        second.start();
        assert_rescued_by(&second, &branch);
    });
}

#[test]
fn a_running_member_queues_alarms_for_the_consumer_of_one_that_joins() {
    lab(|| {
        let fleet = Fleet::start(1, "");
        let branch = fleet.branch("B1", Host::BRANCH);
        let sink = Sink::start(&fleet.server, "192.0.2.50:8081");
        let config = Fleet::config(2, "").replace(":8080", ":8081");
        let second = Controller::started(fleet.switch.host("two", 2), &config);
        second.until_in_step();
        fleet.controllers[0].until_in_step();
        branch.crash("app", 4);
        sink.got(MAINTENANCE, "raised");
    });
}

#[test]
fn branches_follow_a_peer_that_is_added_and_removed() {
    lab(|| {
        let alone = [Controller::MAIN, Controller::CHECK_IN].concat();
        let (main, _switch) = Controller::main(Controller::CHECK_IN);
        let branch = main.checked_in_by("B1", Host::BRANCH);
        main.reload_with(&format!("{alone}peers: [192.0.2.2]\n"));
        until_it_knows(&branch, &["192.0.2.1", "192.0.2.2"]);
        main.reload_with(&alone);
        until_it_knows(&branch, &["192.0.2.1"]);
    });
}

#[test]
fn members_that_differ_name_each_other_and_the_key_until_both_are_changed() {
    lab(|| {
        let mut fleet = Fleet::start(2, &(operator_login() + Controller::CHECK_IN));
        sh("ssh-keygen -qt ed25519 -N '' -f /run/lab/next");
        let changed = |keys: [&str; 2]| {
            let keys = keys.map(|name| read(name).trim().to_owned());
            format!("login: {{keys: {keys:?}, port: 8500}}\ncheck_in: 5s\nauth: certificate\n")
        };
        let keys = ["auth", "check_in", "login.keys", "login.port"];
        let names = |text: &str, address: &str| {
            keys.iter().all(|key| text.contains(&format!("member {address} differs in `{key}`")))
        };
        assert!(!check(&fleet.controllers[0]).err.contains("differs"));

        fleet.controllers[0].reload_with(&Fleet::config(1, &changed(["operator.pub", "next.pub"])));
        for (member, other) in fleet.controllers.iter().zip(["192.0.2.2", "192.0.2.1"]) {
            until("`branches` to say so", || names(&member.vsup("branches").err, other));
            until("the log to say so", || names(&log_of(member), other));
            for ran in [check(member), member.vsup("members")] {
                assert!(ran.code == 0 && names(&ran.err, other), "{ran:?}");
            }
        }
        let members: Value = fleet.controllers[0].vsup("members --json").out.parse().unwrap();
        assert_eq!(
            [&members[0]["differs_in"], &members[1]["differs_in"]],
            [&json!([]), &json!(keys)]
        );
        fleet.controllers[1].end(SIGTERM);
        assert!(names(&fleet.controllers[1].vsup("branches").err, "192.0.2.1"));

        fleet.controllers[1].configure(&Fleet::config(2, &changed(["next.pub", "operator.pub"])));
        fleet.controllers[1].start();
        for member in &fleet.controllers {
            until("them to agree", || !member.vsup("branches").err.contains("differs"));
        }
    });
}
