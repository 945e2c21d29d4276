//! One branch never costs another its alarm.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::intake::{event, post};
use crate::rig::*;
use crate::several_controllers::HUB;

#[test]
fn a_time_at_the_edge_of_the_calendar_loses_no_alarm() {
    lab(|| {
        let (mut controller, switch) = Controller::main("");
        let _a = controller.called_by("A", Host::BRANCH);
        for (seq, time) in [(1, "9999-12-31T23:59:59-12:00"), (2, "0000-01-01T00:00:00+14:00")] {
            let mut raise = event("A", "10.255.64.1", seq, "raised");
            raise["time"] = json!(time);
            assert_eq!(post(&Host::BRANCH, "", raise), 200);
        }
        controller.called_by("B", switch.host("b", 101)).end(SIGKILL);
        controller.end(SIGKILL);
        controller.start();
        assert!(controller.branches().iter().all(|listed| listed["alarms"][0] == MAINTENANCE));
        until("the history", || {
            controller.vsup("history A").succeeded().matches("raised").count() == 3
        });
    });
}

#[test]
fn an_event_that_the_main_controller_refuses_holds_up_no_other() {
    lab(|| {
        let (main, switch) = Controller::main("");
        main.enroll("TAKEN");
        write("hub.yaml", main.vsup("enroll HUB1 --chassis-id SN-H --hub").succeeded());
        let hub = Controller::started(switch.host("hub", 3), HUB);
        let _taken = hub.called_by("TAKEN", switch.host("taken", 101));
        until("the refusal", || read("hub/log/vsup.log").contains("answered 403"));
        // By now a backoff of the whole queue would last seconds.
        std::thread::sleep(Duration::from_secs(8));

        let _spoke = hub.called_by("SPOKE", Host::BRANCH);
        let listed = || {
            main.branches().into_iter().find(|listed| listed["branch"] == "SPOKE").ok_or("not yet")
        };
        until_ok("the next event", Duration::from_secs(4), listed);
    });
}

/// Starts a webhook that takes 200 ms over each event. The returned function gives the bodies that
/// it has received so far.
fn slow_webhook(host: &Host) -> impl Fn() -> Vec<String> + use<> {
    let listener = host.within(|| std::net::TcpListener::bind("127.0.0.1:9000")).unwrap();
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let taken = bodies.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut body = Vec::new();
            let _ = BufReader::new(&stream).read_until(b'}', &mut body);
            std::thread::sleep(Duration::from_millis(200));
            taken.lock().unwrap().push(String::from_utf8_lossy(&body).into_owned());
            let _ = stream.write_all(b"HTTP/1.1 204 Lab\r\nconnection: close\r\n\r\n");
        }
    });
    move || bodies.lock().unwrap().clone()
}

#[test]
fn a_flood_is_limited_takes_turns_with_others_and_ends_with_its_revocation() {
    lab(|| {
        let (controller, switch) =
            Controller::main("alarms: [{webhook: 'http://127.0.0.1:9000/'}]\n");
        let _a = controller.called_by("A", Host::BRANCH);
        let nth =
            |seq: u64| event("A", "10.255.64.1", seq, ["raised", "cleared"][seq as usize % 2]);
        let refused = (1..400).find(|seq| post(&Host::BRANCH, "", nth(*seq)) == 429);
        assert!(refused.is_some_and(|seq| seq >= 120), "{refused:?}");

        let _b = controller.called_by("B", switch.host("b", 101));
        let bodies = slow_webhook(&controller.host);
        until("three events", || bodies().len() >= 3);
        assert!(
            bodies()[..3].iter().any(|body| body.contains(r#""branch":"B""#)),
            "{:#?}",
            bodies()
        );

        controller.vsup("revoke A").succeeded();
        let before = bodies().len();
        until("the queue to empty", || {
            controller
                .web("/metrics")
                .lines()
                .any(|line| line.starts_with("vsup_undelivered") && line.ends_with(" 0"))
        });
        assert!(
            bodies().len() <= before + 3
                && bodies().last().unwrap().contains(r#""state":"cleared""#)
        );
    });
}

#[test]
fn an_alarm_of_a_later_release_is_kept_and_passed_on() {
    lab(|| {
        let (mut controller, _switch) =
            Controller::main("alarms: [{webhook: 'http://127.0.0.1:9000/'}]\n");
        let sink = Sink::start(&controller.host, "127.0.0.1:9000");
        let _a = controller.called_by("A", Host::BRANCH);
        let raise = |seq: u64, name: &str| {
            let mut raise = event("A", "10.255.64.1", seq, "raised");
            raise["alarm"] = json!(name);
            post(&Host::BRANCH, "", raise)
        };
        assert_eq!(
            [raise(1, "branch-on-fire"), raise(2, "No \"name\""), raise(3, "branch-silent")],
            [200, 400, 403]
        );
        sink.got("branch-on-fire", "raised");
        controller.end(SIGKILL);
        controller.start();
        assert_eq!(controller.branches()[0]["alarms"], json!([MAINTENANCE, "branch-on-fire"]));
        assert_eq!((4..30).find(|seq| raise(*seq, &format!("made-up-{seq}")) == 400), Some(19));
    });
}
