//! Incidents, searches, mutes and the orders for many, on SQLite and on PostgreSQL alike.

use std::time::Duration;

use serde_json::{Value, json};
use vsup_host::sys::clock;
use vsup_model::alarm::AlarmState::{Cleared, Raised};
use vsup_model::alarm::{Alarm, AlarmEvent, Cause, Posted};
use vsup_model::label::{Labels, Selector};

use super::both::{Fixture, on_both};
use super::{Host, NONE, application, check_in, event, posted};
use crate::branch_state::State;
use crate::operations::enrol::Enroll;
use crate::operations::{Actor, Error, Operations, Right, Role, table};
use crate::policy::gate::Gate;
use crate::policy::signs::Sign;
use crate::store::{branches, ledgers};

on_both!(
    alarms_with_one_cause_are_one_incident_that_says_what_they_share,
    an_order_for_an_incident_takes_only_its_alarms_and_only_those_that_were_counted,
    a_mute_covers_what_was_chosen_and_survives_a_restore_as_it_was_left,
    a_scope_limits_what_is_counted_muted_and_told,
    a_mute_by_name_keeps_its_note_from_the_branch_and_ends_when_the_branch_leaves_the_scope,
    what_a_hub_relays_is_muted_by_label_stays_acknowledged_and_passes_a_gate_only_when_new,
    each_state_selects_the_branches_that_report_it,
    a_search_ignores_accents_and_finds_causes_and_former_names
);

impl Host {
    fn ask_as(&self, actor: &Actor, operation: &str, input: Value) -> Result<Value, Error> {
        let operations = Operations::in_own_process(&self.path("config"))?;
        let entry = table::all().into_iter().find(|entry| entry.name == operation).unwrap();
        Ok((entry.run)(&operations, actor, input)?.parse().unwrap())
    }

    #[track_caller]
    fn ask(&self, operation: &str, input: Value) -> Value {
        self.ask_as(&Actor::root("noc".into()), operation, input).unwrap()
    }

    fn listed(&self, filters: Value) -> Vec<String> {
        let items = self.ask("list_branches", filters)["items"].take();
        items.as_array().unwrap().iter().map(|it| it["branch"].as_str().unwrap().into()).collect()
    }

    fn crash(&self, name: &str, exit: &str) {
        let cause =
            Cause { service: Some("frr".into()), exit: Some(exit.into()), ..Cause::default() };
        self.hear(
            name,
            posted(AlarmEvent { cause, release: Some("2.4".into()), ..event(name, 1, Raised) }),
        );
    }

    fn alarm(&self, name: &str, alarm: Alarm, seq: u64) {
        self.hear(name, posted(AlarmEvent { alarm, ..event(name, seq, Raised) }));
    }

    /// A1 to A3 in Oslo, and Z1 to Z3 in Zürich, each with a provider of its own. All have checked in.
    fn two_sites(&self) {
        for (letter, site, address) in
            [("A", "Oslo", "198.51.100.7"), ("Z", "Zürich", "203.0.113.7")]
        {
            for name in [1, 2, 3].map(|number| format!("{letter}{number}")) {
                self.label(&name, site);
                self.hear(&name, Sign::Connected { carrier: None, address: address.parse().ok() });
                self.hear(&name, check_in(None));
            }
        }
    }

    fn first_incident(&self) -> Value {
        self.ask("list_incidents", json!({}))["items"][0].take()
    }
}

fn maintenance_of(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| format!("+branch-in-maintenance-mode {name}")).collect()
}

fn alarms_with_one_cause_are_one_incident_that_says_what_they_share(
    Fixture { host, .. }: &Fixture,
) {
    host.two_sites();
    for name in ["A1", "A2", "A3"] {
        host.crash(name, "exit 1");
    }
    host.crash("Z1", "signal 9");
    let incidents = host.ask("list_incidents", json!({"limit": 1}));
    let first = &incidents["items"][0];
    assert_eq!(
        (&first["cause"], &first["examples"]),
        (&json!("frr, exit 1"), &json!(["A1", "A2", "A3"]))
    );
    let shared = |kind, value, others| json!({"kind": kind, "value": value, "branches": 3, "others": others, "of_others": 3});
    assert_eq!(
        first["shared"],
        json!([
            shared("network", "198.51.0.0/16", 0),
            shared("label", "site=Oslo", 0),
            shared("release", "2.4", 1)
        ])
    );
    assert_eq!(first["fell"].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>(), 3);
    let rest = host.ask("list_incidents", json!({"cursor": incidents["next"]}));
    assert_eq!((&rest["items"][0]["examples"], &rest["next"]), (&json!(["Z1"]), &Value::Null));
    assert_eq!(host.listed(json!({"incident": first["id"]})), ["A1", "A2", "A3"]);
    assert_eq!(host.listed(json!({"release": "2.4", "label": ["site=zürich"]})), ["Z1"]);
}

fn an_order_for_an_incident_takes_only_its_alarms_and_only_those_that_were_counted(
    Fixture { host, .. }: &Fixture,
) {
    host.two_sites();
    for name in ["A1", "A2"] {
        host.crash(name, "exit 1");
    }
    host.alarm("A1", Alarm::WanFailed, 2);
    let target = json!({"incident": host.first_incident()["id"]});
    let counted = host.ask("acknowledge_many", json!({"target": target, "dry_run": true}));
    assert_eq!((&counted["count"], &host.first_incident()["acknowledged"]), (&json!(2), &json!(0)));
    host.crash("A3", "exit 1");
    let done = host.ask(
        "acknowledge_many",
        json!({"target": target, "note": "on it", "as_of": counted["as_of"]}),
    );
    assert_eq!(done["examples"], json!(["A1", "A2"]));
    assert_eq!(host.listed(json!({"state": "acknowledged"})), ["A2"]);
    assert_eq!(host.listed(json!({"state": "attention"})), ["A1", "A3"]);

    host.ask("acknowledge_many", json!({"target": {"all": true}}));
    assert_eq!(host.ask("get_branch", json!({"name": "A1"}))["ack"]["note"], "on it");
    assert_eq!(host.ask("clear_many", json!({"target": target}))["count"], 3);
    assert_eq!(host.listed(json!({"state": "alarm"})), ["A1"]);
    assert_eq!(
        host.audit("A3")[1..],
        ["acknowledged branch-in-maintenance-mode", "cleared branch-in-maintenance-mode"]
    );
    assert_eq!(host.ask("summon_many", json!({"target": {"label": ["site=oslo"]}}))["count"], 3);
    let end_all = json!({"target": {"all": true}, "for": "0s"});
    assert_eq!(host.ask("summon_many", end_all.clone())["count"], 3);
    let again = host.ask_as(&Actor::root("noc".into()), "summon_many", end_all).unwrap_err();
    assert!(again.to_string().contains("no branch that matches is summoned"), "{again}");
    for target in [
        json!({}),
        json!({"q": " "}),
        json!({"q": "\u{200b}"}),
        json!({"label": ["site="]}),
        json!({"names": ["A1"], "all": true}),
    ] {
        let refused =
            host.ask_as(&Actor::root("noc".into()), "clear_many", json!({"target": target}));
        assert_eq!(refused.unwrap_err().kind, crate::operations::ErrorKind::Invalid, "{target}");
    }
}

fn a_mute_covers_what_was_chosen_and_survives_a_restore_as_it_was_left(
    Fixture { host, .. }: &Fixture,
) {
    host.two_sites();
    host.crash("A1", "exit 1");
    let mute = |target: Value| {
        host.ask("create_mute", json!({"target": target, "for": "1h"}))["id"].take()
    };
    mute(json!({"incident": host.first_incident()["id"]}));
    mute(json!({"names": ["Z1"]}));
    let by_label = mute(json!({"label": ["site=OSLO"]}));
    let backup = host.backup();
    host.ask("unmute", json!({"mute": by_label}));
    host.restore(backup);
    assert_eq!(host.ask("list_mutes", json!({}))["items"].as_array().unwrap().len(), 2);

    host.rename("Z1", "Z9");
    host.crash("Z9", "signal 9");
    host.crash("Z2", "exit 1");
    host.crash("A2", "signal 9");
    host.hear("Z2", posted(event("Z2", 2, Cleared)));
    let mut pages = host.pages();
    pages.dedup();
    assert_eq!(pages, maintenance_of(&["A1", "A2"]));
}

fn a_scope_limits_what_is_counted_muted_and_told(Fixture { host, .. }: &Fixture) {
    host.two_sites();
    for name in ["A1", "Z1", "Z2"] {
        host.crash(name, "exit 1");
    }
    let labels = Selector::new([("site".into(), "Oslo".into())]).unwrap();
    let oslo =
        Actor { rights: vec![Right { role: Role::Operator, labels }], ..Actor::root("ola".into()) };
    let ask = |operation, input| host.ask_as(&oslo, operation, input);
    let incident = ask("list_incidents", json!({})).unwrap()["items"][0].take();
    assert_eq!((&incident["branches"], &incident["examples"]), (&json!(1), &json!(["A1"])));
    let target = json!({"incident": incident["id"]});
    assert_eq!(ask("acknowledge_many", json!({"target": target})).unwrap()["count"], 1);
    for target in [target, json!({"all": true})] {
        ask("create_mute", json!({"target": target, "for": "1h"})).unwrap();
    }
    for name in ["A2", "Z3"] {
        host.crash(name, "exit 1");
    }
    assert_eq!(host.pages(), maintenance_of(&["A1", "Z1", "Z2", "Z3"]));

    let mixed = host.ask("create_mute", json!({"target": {"names": ["A3", "Z3"]}, "for": "1h"}));
    let told = ask("list_mutes", json!({})).unwrap();
    assert!(
        told["items"].as_array().unwrap().len() == 2 && !told.to_string().contains("Z3"),
        "{told}"
    );
    assert!(ask("unmute", json!({"mute": mixed["id"]})).unwrap_err().message.contains("no mute"));
    assert_eq!(told["items"][1]["target"], "every branch within site=Oslo");
}

fn a_mute_by_name_keeps_its_note_from_the_branch_and_ends_when_the_branch_leaves_the_scope(
    Fixture { host, .. }: &Fixture,
) {
    host.two_sites();
    let labels = Selector::new([("site".into(), "Oslo".into())]).unwrap();
    let oslo =
        Actor { rights: vec![Right { role: Role::Operator, labels }], ..Actor::root("ola".into()) };
    let mute = json!({"target": {"names": ["A1", "A2", "A3"]}, "for": "1h", "note": "private"});
    let id = host.ask_as(&oslo, "create_mute", mute).unwrap()["id"].take();
    host.label("A1", "Zürich");
    host.crash("A1", "exit 1");
    host.crash("A2", "exit 1");
    assert_eq!(host.pages(), maintenance_of(&["A1"]));
    host.ask_as(&oslo, "unmute", json!({"mute": id})).unwrap();
    let audit = host.audit("A3");
    assert_eq!(audit.last(), Some(&format!("unmuted {}", id.as_str().unwrap())));
    assert!(!audit.concat().contains("private"), "{audit:?}");

    let again = || host.ask_as(&oslo, "create_mute", json!({"target": {"all": true}, "for": "1h"}));
    assert_eq!((0..101).filter(|_| again().is_ok()).count(), 100);
    host.ask("create_mute", json!({"target": {"all": true}, "for": "1h"}));
}

fn what_a_hub_relays_is_muted_by_label_stays_acknowledged_and_passes_a_gate_only_when_new(
    Fixture { host, .. }: &Fixture,
) {
    host.run(Enroll { hub: true, ..application("HUB") });
    let relay = |event| {
        host.hear(
            "HUB",
            Sign::Relayed { posted: Posted { event, output: Vec::new() }, caller: None },
        )
    };
    let labels = Labels::from([("site".parse().unwrap(), "Oslo".into())]);
    let verdict = |age: Option<u64>| {
        let branch = json!({"branch": "H1", "chassis_id": "C1", "labels": {}, "rescuable": true,
            "version": "1", "is_healthy": true, "checked_in_ms_ago": age});
        let verdicts = serde_json::from_value(json!({"interval": "1h", "branches": [branch]}));
        host.hear("HUB", Sign::Verdicts(verdicts.unwrap()));
    };
    let since = clock::wall().minus(Duration::from_secs(10));
    let objection = || {
        let id = host.read(|tx| branches::ids(tx, "name = 'H1'", ()));
        let ledger = host.read(|tx| ledgers::load(tx, &id)).remove(0);
        Gate { since, now: crate::now(), interval: None }.objection(&ledger, None)
    };
    verdict(None);
    assert!(objection().unwrap().starts_with("its hub reports no check-in"));
    verdict(Some(60_000));
    let moved = AlarmEvent { alarm: Alarm::Moved, ..event("H1", 1, Raised) };
    relay(moved.clone());
    assert_eq!(objection().unwrap(), "it has not checked in since the gate began");
    verdict(Some(1000));
    assert_eq!(objection(), None);

    host.ask("acknowledge", json!({"name": "H1"}));
    relay(moved);
    host.label("A1", "Oslo");
    host.ask("create_mute", json!({"target": {"label": ["site=Oslo"]}, "for": "1h"}));
    let many = event("many branches of hub", 1, Raised);
    relay(AlarmEvent { alarm: Alarm::Silent, chassis_id: String::new(), labels, ..many });
    assert_eq!(host.pages(), ["+branch-moved H1", "-branch-moved H1"]);
}

fn each_state_selects_the_branches_that_report_it(Fixture { host, .. }: &Fixture) {
    host.two_sites();
    host.raise("A1");
    host.ask("acknowledge", json!({"name": "A1"}));
    host.alarm("A1", Alarm::CutOff, 2);
    host.alarm("A2", Alarm::RescueNotReady, 1);
    host.ask("acknowledge", json!({"name": "A2"}));
    host.alarm("A3", Alarm::Silent, 1);
    host.revoke("Z2");
    host.revoke("Z3");
    host.run(Enroll { hub: true, ..application("HUB") });
    host.enrol("NEW");
    let expected: [&[&str]; 11] = [
        &["A1"],
        &["A2"],
        &["A1"],
        &["A1"],
        &["A3"],
        &["A1", "A2", "A3"],
        &["A1", "A2", "A3"],
        &["NEW"],
        &["Z1"],
        &NONE,
        &["Z2", "Z3"],
    ];
    for (state, names) in State::all().iter().zip(expected) {
        assert_eq!(host.listed(json!({"state": state})), names, "{state}");
        let mut reporting = vec!["A1", "A2", "A3", "HUB", "NEW", "Z1", "Z2", "Z3"];
        reporting.retain(|name| {
            host.ask("get_branch", json!({"name": name}))["states"]
                .as_array()
                .unwrap()
                .contains(&json!(state))
        });
        assert_eq!(reporting, names, "{state}");
    }
    assert_eq!(host.ask("get_branch", json!({"name": "A1"}))["ack"], Value::Null);
}

fn a_search_ignores_accents_and_finds_causes_and_former_names(Fixture { host, .. }: &Fixture) {
    host.two_sites();
    let mut failed = check_in(None);
    if let Sign::CheckIn { check_in, .. } = &mut failed {
        check_in.report.problem = Some("the rescue login fails: sshd is not installed".into());
    }
    host.hear("A2", failed);
    host.rename("A3", "Tromsø");
    host.revoke("Z3");
    for (words, names) in [
        ("zurich", &["Z1", "Z2"][..]),
        ("ZU\u{308}RICH z2", &["Z2"]),
        ("sshd", &["A2"]),
        ("the rescue login fails: sshd is not installed oslo a2", &["A2"]),
        ("tromso a3", &["Tromsø"]),
        ("203.0.113.7", &["Z1", "Z2"]),
        ("%", &[]),
    ] {
        assert_eq!(host.listed(json!({"q": words})), names, "{words}");
    }
    let found = host.ask("list_audit", json!({"q": "REVOKED noc"}))["items"].take();
    assert_eq!((&found[0]["branch"], &found[1]), (&json!("Z3"), &Value::Null));
}
