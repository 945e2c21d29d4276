//! Who is paged, and when: mutes, acknowledgements, a member that is down and a box that has moved.

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::rig::*;

#[test]
fn a_muted_branch_pages_nobody_until_it_outlasts_the_mute_and_an_ack_reaches_who_asks_for_it() {
    lab(|| {
        let consumers = "alarms: [{webhook: 'http://127.0.0.1:8000/'}, {webhook: 'http://127.0.0.1:8001/', acks: true}]\n";
        let (controller, _switch) = Controller::main(consumers);
        let [plain, asking] =
            ["127.0.0.1:8000", "127.0.0.1:8001"].map(|at| Sink::start(&controller.host, at));
        let noc = Caller::new(&controller, "noc --role operator");
        controller.vsup("enroll A --chassis-id SN-A --label customer=acme").succeeded();
        noc.vsup("mute --label customer=acne --for 1h").refused(1, "no branch matches");
        noc.vsup("mute A --for 1h --from 2020-01-01T00:00Z").refused(64, "has ended");
        noc.vsup("mute A --for 1h --from 22:00").refused(64, "with its zone");
        noc.vsup("mute --for 1h").refused(64, "choose the branches");
        let muted = noc.vsup("mute --label customer=ACME --for 1h --note upgrade");
        assert!(muted.err.contains("This will mute 1 branch: A"), "{muted:?}");
        let _branch = controller.called_by("A", Host::BRANCH);
        controller.alarm_lines(1);
        let incidents: Value = noc.vsup("incidents --json").succeeded().parse().unwrap();
        assert_eq!((&incidents[0]["service"], &incidents[0]["muted"]), (&json!("app"), &json!(1)));
        let release = sh(". /etc/os-release; printf '%s %s' $ID $VERSION_ID");
        assert_eq!(controller.branches()[0]["release"], release);
        assert!(noc.vsup("branches --state maintenance").succeeded().contains("(muted)"));
        assert!(plain.posts().is_empty() && asking.posts().is_empty());

        let mutes: Value = noc.vsup("mutes --json").succeeded().parse().unwrap();
        noc.vsup(&format!("unmute {}", mutes[0]["id"].as_str().unwrap())).succeeded();
        assert_eq!(plain.got(MAINTENANCE, "raised").json()["release"], release);
        let incident = incidents[0]["id"].as_str().unwrap();
        noc.vsup(&format!("ack --incident {incident} on it")).refused(64, "--note");
        assert_eq!(
            noc.vsup(&format!("ack --incident {incident} --dry-run")).succeeded(),
            "This would acknowledge the alarms of 1 branch: A\n"
        );
        noc.vsup(&format!("ack --incident {incident} --note mine")).succeeded();
        let told =
            asking.got_one("the acknowledgement", |event| event["ack"]["note"] == "mine").json();
        assert_eq!((&told["ack"]["who"], &told["state"]), (&json!("token noc"), &json!("raised")));
        let inventory: Value = noc.vsup("inventory").succeeded().parse().unwrap();
        assert_eq!(
            [&inventory["acknowledged"]["hosts"], &inventory["cut_off"]["hosts"]],
            [&json!(["A"]), &json!([])]
        );
        assert!(noc.vsup("ack A B").succeeded().ends_with(" of A, with the note: B\n"));
        noc.vsup("clear --all --alarm branch-silnet").refused(1, "has no alarm branch-silnet");
        noc.vsup("clear --state acknowledged").succeeded();
        plain.got(MAINTENANCE, "cleared");
        assert!(plain.posts().iter().all(|post| post.json()["ack"].is_null()));
    });
}

#[test]
fn a_dead_member_raises_controller_down_until_it_is_back_or_retired() {
    lab(|| {
        let mut fleet = Fleet::start(3, "");
        let event_about = |address: &str, state: &str| {
            let wanted = json!(["controller-down", address, state]);
            fleet.sink.got_one(&wanted.to_string(), |event| {
                json!([event["alarm"], event["branch"], event["state"]]) == wanted
            })
        };
        fleet.controllers[1].vsup("mute 192.0.2.3 --for 1h").succeeded();
        fleet.controllers[0].end(SIGKILL);
        fleet.controllers[2].end(SIGKILL);
        event_about("192.0.2.1", "raised");
        let survivor = &fleet.controllers[1];
        until("both in the metric", || {
            survivor.web("/metrics").contains("vsup_alarms{alarm=\"controller-down\"} 2")
        });
        assert!(survivor.web("/").contains("controller 192.0.2.1 has not been connected"));
        assert!(survivor.vsup("incidents").succeeded().contains("controller-down"));
        survivor.vsup("retire 192.0.2.3").succeeded();
        fleet.controllers[0].start();
        event_about("192.0.2.1", "cleared");
        until("no fault", || fleet.controllers[1].vsup("branches").err.is_empty());
        assert_eq!(fleet.events().len(), 2);
    });
}

#[test]
fn a_box_that_calls_from_another_network_has_moved_until_someone_has_seen_that() {
    lab(|| {
        let (controller, _switch) = Controller::main("check_in: 2s\nreport_moves: true\n");
        let _branch = controller.checked_in_by("A", Host::BRANCH);
        controller.host.sh("ip route add 203.0.113.0/24 dev wan0");
        sh(
            "ip addr add 203.0.113.9/24 dev wan0; ip addr del 192.0.2.100/24 dev wan0; ip route add 192.0.2.0/24 dev wan0",
        );
        let listed =
            controller.until_listed("A", |listed| listed["alarms"] == json!(["branch-moved"]));
        assert_eq!(
            listed["cause"],
            "it calls from 203.0.113.9, a new network; before, from 192.0.2.100"
        );
        controller.history_with("A", "calls from 192.0.2.100");
        controller.vsup("ack A").succeeded();
        controller.hear("A", 2);
        assert_eq!(controller.branches()[0]["alarms"], json!([]));
    });
}
