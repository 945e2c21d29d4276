//! `rename`, `replace`, `ack`, labels, the audit log and the inventory, on real tunnels.

use nix::sys::signal::{SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::rig::*;

const WEBHOOK: &str = "alarms: [{webhook: 'http://127.0.0.1:8000/', labels: {team: noc}}]\n";
const PRINTED: &str = "its key was printed again";

fn audit(controller: &Controller, arguments: &str) -> Vec<String> {
    let entries: Vec<Value> =
        serde_json::from_str(&controller.vsup(&format!("audit {arguments}")).succeeded()).unwrap();
    entries.iter().map(|entry| entry["what"].as_str().unwrap().into()).collect()
}

#[test]
fn a_renamed_branch_keeps_its_tunnel_history_and_alarm_whether_or_not_the_controller_runs() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(WEBHOOK);
        let sink = Sink::start(&controller.host, "127.0.0.1:8000");
        let branch = controller.called_by("OLD", Host::BRANCH);
        let charon = branch.charon_pid();
        let first = controller.enroll("OLD");
        controller.vsup("export /run/lab/before").succeeded();
        for (old, new, is_running) in [("OLD", "MID", true), ("MID", "NEW", false)] {
            if !is_running {
                controller.end(SIGKILL);
            }
            controller.vsup(&format!("rename {old} {new}")).succeeded();
            if !is_running {
                controller.start();
            }
            sink.got_one("the old name's clear", |event| {
                event["branch"] == old && event["state"] == "cleared"
            });
            sink.got_one("the new name's raise", |event| {
                event["branch"] == new && event["state"] == "raised"
            });
            controller.until_listed(new, |listed| {
                listed["alarms"] == json!([MAINTENANCE]) && listed["connected"] == true
            });
            until("the history", || {
                controller.vsup(&format!("history {new}")).out.matches("raised").count() > 1
            });
        }
        assert_eq!(
            controller.vsup("enroll NEW").succeeded(),
            first.replace("branch: OLD", "branch: NEW")
        );
        controller.vsup("import /run/lab/before").succeeded();
        assert_eq!((controller.branches().len(), branch.charon_pid()), (1, charon));

        assert!(!controller.vsup("enroll OLD --chassis-id 2").succeeded().contains("id: old@"));
        controller.vsup("rename OLD new").refused(1, "enrolled already");
        branch.leave_maintenance();
        assert!(controller.branches().iter().all(|listed| listed["alarms"] == json!([])));
        branch.drill();
        let expected = [PRINTED, "name: OLD to MID", "name: MID to NEW", PRINTED];
        assert_eq!(audit(&controller, "NEW --json")[1..], expected);
    });
}

#[test]
fn a_replaced_box_is_out_and_its_successor_has_the_name_and_the_address() {
    lab(|| {
        let (controller, _switch) = Controller::main("");
        let mut branch = controller.called_by("A", Host::BRANCH);
        let address = branch.tunnel_up();
        let snapshot = controller.vsup("replace A --chassis-id SN-NEW").succeeded();
        assert_eq!(controller.vsup("replace A --chassis-id SN-NEW").succeeded(), snapshot);
        branch.blocked_by("authentication failed");
        controller.until_listed("A", |listed| listed["alarms"] == json!(["branch-auth-failed"]));

        branch.end(SIGTERM);
        sh("rm -r /run/lab/branch");
        let successor = Branch::in_maintenance(&snapshot);
        assert_eq!(successor.tunnel_up(), address);
        controller.until_listed("A", |listed| {
            listed["alarms"] == json!([MAINTENANCE]) && listed["chassis_id"] == "SN-NEW"
        });
        assert_eq!(audit(&controller, "--json")[1], "chassis id: SN-A to SN-NEW; has a new key");
    });
}

#[test]
fn an_ack_lasts_as_long_as_its_alarm_and_a_clear_has_the_labels_of_its_raise() {
    lab(|| {
        let (mut controller, _switch) = Controller::main(WEBHOOK);
        let sink = Sink::start(&controller.host, "127.0.0.1:8000");
        controller.vsup("enroll A --chassis-id SN-A --label region=north").succeeded();
        controller.vsup("ack A").refused(1, "no such active alarm");
        let branch = controller.called_by("A", Host::BRANCH);
        let labels = json!({"region": "north", "team": "noc"});
        assert_eq!(sink.got(MAINTENANCE, "raised").json()["labels"], labels);
        assert!(controller.alarm_lines(1)[0].contains(", label_region=north, "));

        finish(controller.command("ack a ticket 42").env("SUDO_USER", "noc")).succeeded();
        controller.end(SIGKILL);
        controller.start();
        let ack = &controller.branches()[0]["ack"];
        assert_eq!([&ack["who"], &ack["note"]], ["noc, as uid 0", "ticket 42"]);
        assert!(
            controller.vsup("branches").out.contains("ticket 42")
                && controller.web("/").contains("✓ noc")
        );

        controller.vsup("enroll A --label region=south").succeeded();
        branch.leave_maintenance();
        assert_eq!(sink.got(MAINTENANCE, "cleared").json()["labels"], labels);
        branch.vsup("maintenance enter").succeeded();
        sink.got_one("the new label", |event| event["labels"]["region"] == "south");
        assert_eq!(controller.branches()[0]["ack"], Value::Null);
        controller.vsup("revoke A").succeeded();
        let expected = [
            "enrolled: chassis SN-A, at 10.255.64.1",
            PRINTED,
            "acknowledged branch-in-maintenance-mode: ticket 42",
            "labels: region=north to region=south",
            PRINTED,
            "revoked; it was chassis SN-A",
        ];
        assert_eq!(audit(&controller, "--json"), expected);
    });
}

#[test]
fn ansible_reaches_a_branch_through_the_inventory_and_runs_no_template_in_it() {
    lab(|| {
        let (controller, _switch) = Controller::main(&operator_login());
        controller.vsup("enroll A --chassis-id SN-A --label region=north-east").succeeded();
        let hostile = "{{lookup('pipe','touch\u{a0}/run/lab/ran')}}";
        controller
            .vsup(&format!("enroll {hostile} --chassis-id {hostile} --label region={hostile}"))
            .succeeded();
        let _branch = controller.called_by("A", Host::BRANCH);
        controller.until_listed("A", |listed| listed["login"].is_object());
        let printed = controller.vsup("inventory --list").succeeded();
        let inventory: Value = printed.parse().unwrap();
        assert_eq!(inventory["region_north_east"], json!({"hosts": ["A"]}));
        let variables = &inventory["_meta"]["hostvars"]["A"];
        assert_eq!(
            [&variables["ansible_host"], &variables["ansible_port"]],
            [&json!("10.255.64.1"), &json!(8422)]
        );
        assert!(!printed.contains("{{"), "{printed}");

        write(
            "inventory",
            "#!/bin/sh\nexec vsup controller --config /run/lab/main/controller.yaml inventory \"$@\"\n",
        );
        let said = controller.host.sh(
            "cd /run/lab; chmod +x inventory; export HOME=/run/lab LC_ALL=C.UTF-8 ANSIBLE_REMOTE_TMP=/run/lab/remote
             export ANSIBLE_SSH_ARGS='-F none' ANSIBLE_PYTHON_INTERPRETER=/usr/bin/python3
             ansible -i inventory --private-key operator -m ping region_north_east </dev/null 2>&1 | cat",
        );
        assert!(said.contains("A | SUCCESS") && said.contains("pong"), "{said}");
    });
}

#[test]
fn an_import_follows_a_rename_and_loses_no_key_to_one() {
    lab(|| {
        let [one, other] =
            ["one", "other"].map(|name| Controller::new(Host::new(name), Controller::MAIN));
        let fleet = |controller: &Controller| {
            json!(
                controller
                    .branches()
                    .iter()
                    .map(|listed| json!([listed["branch"], listed["chassis_id"], listed["labels"]]))
                    .collect::<Vec<_>>()
            )
        };
        one.enroll("A");
        one.export_to(&other);
        one.vsup("rename A B").succeeded();
        one.vsup("enroll A --chassis-id 2").succeeded();
        other.vsup("enroll A --label region=north").succeeded();
        other.export_to(&one);
        one.export_to(&other);
        let both = json!([["A", "2", {}], ["B", "SN-A", {"region": "north"}]]);
        assert_eq!([fleet(&one), fleet(&other)], [both.clone(), both]);
        assert!(!audit(&one, "--json").concat().contains("revoked"));

        one.vsup("rename B C").succeeded();
        other.vsup("rename B D").succeeded();
        other.export_to(&one);
        assert_eq!((&fleet(&one)[1][0], one.branches().len()), (&json!("D"), 2));

        one.vsup("rename D E").succeeded();
        other.enroll("E");
        one.vsup("export /run/lab/export").succeeded();
        other
            .vsup("import /run/lab/export")
            .refused(1, "E is chassis SN-A in one store, and chassis SN-E in the other");
    });
}
