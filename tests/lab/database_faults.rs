//! Controllers that share a database, while it or one of them fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::json;

use crate::intake::{event, post};
use crate::rig::*;

const HOSTS: [&str; 6] = ["h1", "h2", "h3", "h4", "h5", "h6"];

/// Sets its flag when it is dropped, so that a failed check does not leave the crowd running.
struct EndOfCrowd<'a>(&'a AtomicBool);

impl Drop for EndOfCrowd<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Raises and clears in turn, each until it is acknowledged.
fn keep_raising(
    name: &str,
    address: &str,
    acknowledged: &Mutex<Vec<(String, u64)>>,
    is_over: &AtomicBool,
) {
    let host = Host { name: HOSTS.iter().find(|known| **known == name).unwrap() };
    let mut seq = 1;
    while !is_over.load(Ordering::SeqCst) && seq < 1000 {
        let mut event = event(name, address, seq, if seq % 2 == 1 { "raised" } else { "cleared" });
        event["alarm"] = json!("lab-crowd");
        if post(&host, "-m 3", event) == 200 {
            acknowledged.lock().unwrap().push((name.into(), seq));
            seq += 1;
        }
        std::thread::sleep(std::time::Duration::from_millis(300));
    }
}

#[test]
fn a_crowd_of_alarms_outlasts_a_killed_controller_a_stopped_database_and_a_cut() {
    lab(|| {
        let mut fleet = Fleet::start(3, "auth: certificate\n");
        let in_trouble = |(name, number)| {
            let branch = fleet.branch(name, fleet.switch.host(name, number));
            branch.crash("app", 4);
            branch.vsup("maintenance hold 1h").succeeded();
            branch
        };
        let branches: Vec<_> = HOSTS.into_iter().zip(101..).map(in_trouble).collect();
        let doomed = fleet.branch("DOOMED", Host::BRANCH);
        doomed.crash("app", 4);
        let cut = fleet.holder_of("DOOMED");
        let addresses =
            branches.iter().map(|branch| branch.tunnel_up().to_string()).collect::<Vec<_>>();
        let killed = (cut + 1) % 3;
        let spared = (cut + 2) % 3;
        let acknowledged = Mutex::default();
        let is_over = AtomicBool::new(false);
        let enrolled = Mutex::new(Vec::new());
        let enrol = ["one", "two", "three"].map(|name| format!("nsenter --net=/run/netns/{name} vsup --config /run/lab/{name}/controller.yaml controller enroll"));
        std::thread::scope(|threads| {
            let _end = EndOfCrowd(&is_over);
            let acknowledged = &acknowledged;
            let is_over = &is_over;
            let enrolled = &enrolled;
            for (name, address) in HOSTS.iter().zip(&addresses) {
                threads.spawn(move || keep_raising(name, address, acknowledged, is_over));
            }
            for (enrol, at) in enrol.iter().zip(0..) {
                threads.spawn(move || {
                    for name in (0..300)
                        .take_while(|_| !is_over.load(Ordering::SeqCst))
                        .map(|n| format!("N{at}-{n}"))
                    {
                        let snapshot =
                            sh(&format!("sleep 1; {enrol} {name} --chassis-id {name} || true"));
                        // A snapshot's fourth word is the management IP. A failed enrolment prints none.
                        if let Some(word) = snapshot.split(' ').nth(3) {
                            let address = word.trim_end_matches('.').to_owned();
                            enrolled.lock().unwrap().push((name, address));
                        }
                    }
                });
            }
            let all_get_through = |fleet: &Fleet, what: &str| {
                let before = acknowledged.lock().unwrap().len();
                until(what, || {
                    let events = fleet.events();
                    let later = acknowledged.lock().unwrap()[before..].to_vec();
                    let arrived = later.iter().filter(|(name, seq)| {
                        events.iter().any(|event| event["branch"] == **name && event["seq"] == *seq)
                    });
                    arrived.map(|(name, _)| name).collect::<BTreeSet<_>>().len() == HOSTS.len()
                });
            };
            all_get_through(&fleet, "alarms of a sound fleet");
            fleet.controllers[killed].end(SIGKILL);
            let before = acknowledged.lock().unwrap().clone();
            until("all that was acknowledged", || {
                let events = fleet.events();
                before.iter().all(|(name, seq)| {
                    events.iter().any(|event| event["branch"] == **name && event["seq"] == *seq)
                })
            });

            fleet.database.stop();
            fleet.controllers[killed].start();
            all_get_through(&fleet, "alarms with no database");
            fleet.controllers[spared].vsup("revoke DOOMED").refused(1, "cannot use the database");
            fleet.controllers[spared].vsup("ack DOOMED").refused(1, "cannot use the database");
            fleet.database.start("");
            fleet.controllers.iter().for_each(Controller::until_in_step);

            fleet.cut_off(cut, true);
            fleet.controllers[cut].until_alone();
            until("the revocation", || fleet.controllers[spared].vsup("revoke DOOMED").code == 0);
            all_get_through(&fleet, "alarms with one controller cut off");
            fleet.controllers[cut].host.connect_to_branch(doomed.tunnel_up());
            fleet.cut_off(cut, false);
            doomed.blocked_by("refused this branch's key");
            all_get_through(&fleet, "alarms of a mended fleet");
        });

        let acknowledged = acknowledged.into_inner().unwrap();
        let enrolled = enrolled.into_inner().unwrap();
        let log: Vec<_> = fleet.controllers.iter().flat_map(Controller::alarm_log).collect();
        for (name, seq) in &acknowledged {
            let is_logged = |line: &String| {
                line.contains(&format!("applianceName={name},"))
                    && line.contains(&format!("eventId=event-{seq},"))
            };
            assert!(log.iter().any(is_logged), "{name} {seq} is in no log");
            fleet.sink.got_one("each event", |event| {
                event["branch"] == **name && event["seq"] == *seq && event["alarm"] == "lab-crowd"
            });
        }
        until("empty queues", || fleet.database.sql("SELECT count(*) FROM vsup.deliveries") == "0");
        for name in HOSTS {
            until("the consumer and all three to agree", || {
                let last = fleet
                    .events()
                    .into_iter()
                    .rfind(|event| event["branch"] == name && event["alarm"] == "lab-crowd")
                    .unwrap();
                let lists = |controller: &Controller| {
                    controller.until_listed(name, |_| true)["alarms"]
                        .to_string()
                        .contains("lab-crowd")
                };
                fleet
                    .controllers
                    .iter()
                    .all(|controller| lists(controller) == (last["state"] == "raised"))
            });
        }
        for controller in &fleet.controllers {
            controller.until_in_step();
            let listed = controller.branches();
            let addresses: BTreeMap<_, _> = listed
                .iter()
                .map(|entry| (entry["management_ip"].as_str().unwrap(), &entry["branch"]))
                .collect();
            assert_eq!(addresses.len(), listed.len());
            assert!(
                enrolled.len() > 3
                    && enrolled.iter().all(|(name, address)| addresses[&**address] == name)
            );
            assert!(
                !json!(listed).to_string().contains("DOOMED")
                    && !controller.swanctl("--list-sas").contains("doomed")
            );
        }
        assert_eq!(
            sh(&format!(
                "grep -rl {PASSWORD} /run/lab/*.out /run/lab/*/log /run/lab/*/state || true"
            )),
            ""
        );
        println!(
            "{} acknowledged, {} sent, {} enrolled",
            acknowledged.len(),
            fleet.events().iter().filter(|event| event["alarm"] == "lab-crowd").count(),
            enrolled.len()
        );
    });
}

#[test]
fn a_controller_that_starts_beside_a_frozen_database_rescues_and_catches_up() {
    lab(|| {
        let mut fleet = Fleet::start(2, &operator_login());
        let branch = fleet.branch("B1", Host::BRANCH);
        fleet.controllers.iter_mut().for_each(|controller| controller.end(SIGTERM));
        let freeze = |how| {
            for pid in fleet.server.pids() {
                let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), how);
            }
        };
        freeze(SIGSTOP);
        fleet.controllers[1].start();
        branch.crash("app", 4);
        fleet.sink.got(MAINTENANCE, "raised");
        let second = &fleet.controllers[1];
        assert_eq!(finish(&mut second.ssh("B1", "id -u")).succeeded(), "0\n");
        second.alarm_lines(1);
        assert!(second.web("/branch?name=B1").contains(MAINTENANCE));
        second.vsup("enroll B2 --chassis-id 2").refused(1, "cannot use the database: no answer");

        freeze(SIGCONT);
        fleet.controllers[0].start();
        fleet.until_all_list("B1", |listed| {
            listed["alarms"] == json!([MAINTENANCE]) && listed["controller"] == "192.0.2.2"
        });
        fleet.controllers[0].history_with("B1", "raised");
    });
}

#[test]
fn another_controller_sends_what_one_that_has_died_or_cannot_reach_the_consumer_has_not() {
    lab(|| {
        let mut fleet = Fleet::start(3, "");
        let branch = fleet.branch("B1", Host::BRANCH);
        fleet.sink.answer(503);
        branch.crash("app", 4);
        branch.until("the acknowledgement", |status| {
            status.is_raised(MAINTENANCE) && status.undelivered() == 0
        });
        until("a try", || !fleet.sink.posts().is_empty());
        let sender = |post: &Post| usize::from(post.from.to_string().as_bytes()[8] - b'1');
        let first = sender(fleet.sink.posts().last().unwrap());
        fleet.controllers[first].end(SIGKILL);
        until("another's try", || sender(fleet.sink.posts().last().unwrap()) != first);
        let second = sender(fleet.sink.posts().last().unwrap());
        fleet.controllers[second].host.sh(
            "nft 'add table ip cut; add chain ip cut out { type filter hook output priority 0; }
                                                add rule ip cut out tcp dport 8080 reject'",
        );
        fleet.sink.answer(204);
        assert_eq!(sender(&fleet.sink.got(MAINTENANCE, "raised")), 3 - first - second);
    });
}

#[test]
fn a_standby_that_takes_over_gets_back_what_it_lacks() {
    lab(|| {
        let mut fleet = Fleet::start(0, "");
        let config =
            |number| Fleet::config(number, "").replace("@192.0.2.50", "@192.0.2.50,192.0.2.51");
        let controllers = [("one", 1), ("two", 2)]
            .map(|(name, n)| Controller::started(fleet.switch.host(name, n), &config(n)));
        controllers.iter().for_each(Controller::until_in_step);
        fleet.controllers.extend(controllers);
        fleet.controllers[0].enroll("OLD");
        fleet.switch.host("standby", 51);
        let standby =
            fleet.database.standby(&path("standby"), &["nsenter", "--net=/run/netns/standby"]);
        let branch = fleet.branch("B1", Host::BRANCH);
        fleet.controllers[1].vsup("revoke OLD").succeeded();
        branch.crash("app", 4);
        fleet.until_all_list("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));

        fleet.database.stop();
        fleet.controllers.iter().for_each(Controller::until_alone);
        assert_eq!(standby.sql("SELECT pg_promote()"), "t");
        let third = Controller::started(fleet.switch.host("three", 3), &config(3));
        third.until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        fleet.controllers.push(third);
        fleet.controllers.iter().for_each(Controller::until_in_step);
        assert!(fleet.controllers.iter().all(|controller| controller.branches().len() == 1));
        assert!(fleet.controllers[2].enroll("NEW").contains("Management IP: 10.255.64.3."));
    });
}

#[test]
fn a_stalled_synchronous_standby_leaves_no_backend_behind() {
    lab(|| {
        let fleet = Fleet::start(1, "");
        let controller = &fleet.controllers[0];
        let wait_for_standby = |name: &str| {
            fleet.database.sql(&format!("ALTER SYSTEM SET synchronous_standby_names = '{name}'"));
            fleet.database.sql("SELECT pg_reload_conf()");
            until("the setting", || fleet.database.sql("SHOW synchronous_standby_names") == name);
        };
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        wait_for_standby("stalled");
        for number in 0..2 {
            let mut enrolling =
                controller.command(&format!("enroll B{number} --chassis-id SN-{number}"));
            let mut enrolling = Process::start("enrolling", &mut enrolling);
            until("a commit that waits", || fleet.database.sql(waiting) == "1");
            assert_eq!(enrolling.wait(TIMEOUT).code(), Some(1));
            until("its backend to give up", || fleet.database.sql(waiting) == "0");
        }
        wait_for_standby("");
        controller.until_in_step();
        controller.enroll("A");
    });
}

#[test]
fn a_silent_host_in_the_url_holds_up_no_change() {
    lab(|| {
        let fleet = Fleet::start(0, "");
        let drop_all =
            "add table ip t; add chain ip t c { type filter hook input priority 0; drop; }";
        fleet.switch.host("silent", 51).sh(&format!("nft '{drop_all}'"));
        let config = Fleet::config(1, "").replace("@192.0.2.50", "@192.0.2.51,192.0.2.50");
        let controller = Controller::started(fleet.switch.host("one", 1), &config);
        controller.until_in_step();
        for number in 0..10 {
            let ran = controller.vsup(&format!("enroll B{number} --chassis-id SN-{number}"));
            assert!(ran.code == 0 && !ran.err.contains("alone"), "{ran:#?}");
        }
    });
}

#[test]
fn a_branch_that_only_a_cut_off_controller_hears_is_not_silent() {
    lab(|| {
        let mut fleet = Fleet::start(1, Controller::CHECK_IN);
        let second = Controller::started(
            fleet.switch.host("two", 2),
            &Fleet::config(2, Controller::CHECK_IN),
        );
        second.until_in_step();
        fleet.controllers.push(second);
        let mut branch = fleet.branch("B1", Host::BRANCH);
        fleet.until_all_list("B1", |listed| listed["version"].is_string());
        fleet.cut_off(1, true);
        fleet.controllers[1].until_alone();
        // The first controller leads. Block the branch there, so that the leader hears of it only
        // through the second controller.
        fleet.controllers[0].host.sh(
            "nft 'add table ip deaf; add chain ip deaf in { type filter hook input priority 0; }
                                      add rule ip deaf in ip saddr 192.0.2.100 reject'",
        );
        fleet.controllers[1].hear("B1", 6);
        assert!(!fleet.controllers[0].alarm_log().concat().contains("branch-silent"));
        branch.end(SIGTERM);
        fleet.sink.got("branch-silent", "raised");
    });
}

#[test]
fn a_raise_that_a_cut_off_controller_sends_late_is_followed_by_the_clear() {
    lab(|| {
        let mut fleet = Fleet::start(2, "");
        let mut branch = fleet.branch("B1", Host::BRANCH);
        fleet.controllers[1].end(SIGTERM);
        fleet.sink.answer(503);
        branch.crash("app", 4);
        fleet.controllers[0].until_listed("B1", |listed| listed["alarms"] == json!([MAINTENANCE]));
        branch.until("the acknowledgement", |status| status.undelivered() == 0);
        fleet.controllers[0].end(SIGTERM);
        fleet.sink.answer(204);
        fleet.controllers[1].start();
        fleet.controllers[1].until_listed("B1", |listed| listed["connected"] == true);
        // A clear that is sent alone is sent again later, which would hide the late raise.
        fleet.controllers[1].until_in_step();
        branch.vsup("maintenance leave").succeeded();
        let clear = fleet.sink.got(MAINTENANCE, "cleared").json();
        branch.end(SIGTERM);

        let last = || fleet.sink.posts().last().unwrap().json();
        fleet.cut_off(0, true);
        fleet.controllers[0].start();
        until("the late raise", || last()["state"] == "raised");
        fleet.controllers[0].vsup("ssh B1").refused(1, "works alone sees no other's tunnels");
        fleet.cut_off(0, false);
        until("the correction", || last()["state"] == "cleared");
        assert_ne!(last()["id"], clear["id"]);
        assert_eq!(last()["seq"], clear["seq"]);
    });
}

#[test]
fn a_new_leader_clears_the_alarm_about_many_branches() {
    lab(|| {
        let mut fleet = Fleet::start(1, "check_in: 2s\n");
        let started = |(name, number)| fleet.branch(name, fleet.switch.host(name, number));
        let second =
            Controller::started(fleet.switch.host("two", 2), &Fleet::config(2, "check_in: 2s\n"));
        second.until_in_step();
        let mut branches: Vec<_> = HOSTS.into_iter().zip(101..106).map(started).collect();
        HOSTS[..5]
            .iter()
            .for_each(|name| fleet.until_all_list(name, |listed| listed["version"].is_string()));
        branches.iter().for_each(|branch| signal(branch.pid(), SIGSTOP));
        assert_eq!(
            fleet.sink.got("branch-silent", "raised").json()["branch"],
            "many branches of the fleet"
        );
        until("it to be shared", || {
            fleet.database.sql("SELECT count(*) FROM vsup.branches WHERE kind = 'group'") == "1"
        });
        fleet.controllers[0].end(SIGKILL);
        branches.iter_mut().for_each(|branch| signal(branch.pid(), SIGCONT));
        fleet.sink.got_one("its clear", |event| {
            event["branch"] == "many branches of the fleet" && event["state"] == "cleared"
        });
    });
}

#[test]
fn a_branch_leaves_a_dead_controller_whose_charon_lives_on() {
    lab(|| {
        let mut fleet = Fleet::start(2, &operator_login());
        let branch = fleet.branch("B1", Host::BRANCH);
        let first =
            usize::from(crate::database::controllers_in(&read("snapshot.yaml"))[0] == "192.0.2.2");
        fleet.controllers[first].end(SIGKILL);
        branch.crash("app", 4);
        branch.tunnel_up();
        assert_eq!(branch.status().tunnel("controller"), format!("192.0.2.{}", first + 1));
        // The alarm about the dead member may come before the branch's.
        until_ok("the branch's alarm", 2 * TIMEOUT, || {
            let events = fleet.events();
            events.iter().any(|event| event["alarm"] == MAINTENANCE).then_some(()).ok_or(events)
        });
        let other = &fleet.controllers[1 - first];
        assert_eq!(finish(&mut other.ssh("B1", "id -u")).succeeded(), "0\n");
    });
}
