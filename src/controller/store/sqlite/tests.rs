use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;
use crate::controller::enrolment::Applicant;
use crate::model::alarm::{AlarmEvent, Delivery};
use crate::model::policy::Context;
use crate::model::time::{Moment, Now, WallTime};
use crate::store::samples::{assert_kept, in_project};

struct Fixture {
    store: Sqlite,
    directory: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let config = directory.path().join("config");
        let text = format!(
            "state_dir: {}\nid: staging@example.net\naddress: 192.0.2.1\n\
             management: {{address: 10.255.0.1, pool: 10.255.64.0/29}}",
            directory.path().display()
        );
        std::fs::write(&config, text).unwrap();
        Self { store: Sqlite::new(&ControllerConfig::load(&config).unwrap()), directory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns the last byte of its address.
    fn enrol(&self, name: &str) -> String {
        let (config, mut address) = (&self.store.config, String::new());
        let mut enrol = |all: &mut Enrolment| {
            let label = || name.parse().unwrap();
            let applicant = Applicant::new(label(), Some(label()));
            address =
                all.enrol(config, &mut all.free(config), applicant)?.management_ip.to_string();
            Ok(())
        };
        self.store.change("a test", Scope::Only(&[name], Some(name)), &mut enrol).unwrap();
        address.replace("10.255.64.", "")
    }

    fn enrolment(&self) -> Enrolment {
        self.store.read(whole_enrolment).unwrap()
    }

    fn commit(&self, table: &mut AlarmTable) {
        let commit =
            Commit { id: fastrand::u64(2..), changes: table.take_changes(), unlogged: Vec::new() };
        (0..2).for_each(|_| self.store.commit(&commit).unwrap());
    }
}

fn event(branch: &str, seq: u64, is_raised: bool) -> AlarmEvent {
    serde_json::from_value(json!({
        "id": format!("event-{seq}"), "epoch": "e", "seq": seq, "branch": branch, "chassis_id": "SN",
        "alarm": "branch-in-maintenance-mode", "severity": "critical", "text": "",
        "state": if is_raised { "raised" } else { "cleared" }, "time": "2026-01-05T03:12:44.120Z",
    }))
    .unwrap()
}

fn contents(table: &AlarmTable) -> Value {
    let queues: BTreeMap<_, _> = table.queues().iter().map(|(key, it)| (&key.0, it)).collect();
    json!({"branches": table.branches(), "queues": queues})
}

#[test]
fn what_is_read_back_is_the_table() {
    for seed in 0..10 {
        let (fixture, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(seed));
        let (mut table, noc) = (AlarmTable::default(), ConsumerKey("noc".into()));
        for seq in 0..60 {
            let (branch, choice) = (format!("B{}", rng.u8(..4)), rng.u8(..12));
            let cx =
                &mut Context::new(Now { at: Moment(seq * 60_000), wall: WallTime(0) }, &mut rng);
            table.set_consumers(if choice == 0 { &[] } else { std::slice::from_ref(&noc) });
            match choice {
                1 => drop(table.clear(cx, &branch, |_| true, "test")),
                2 => table.forget(&branch),
                3..=5 => {
                    let outcome = if choice == 3 {
                        Delivery::Refused("400".into())
                    } else {
                        Delivery::Accepted
                    };
                    table
                        .next_for(cx, &noc, false)
                        .map(|it| table.delivered(cx, &noc, &it.id, outcome));
                }
                _ => drop(table.take(cx, event(&branch, seq, seq % 3 > 0))),
            }
            fixture.commit(&mut table);
            assert_eq!(
                contents(&fixture.store.alarms().unwrap().table),
                contents(&table),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn history_keeps_each_branchs_latest() {
    let (fixture, mut table) = (Fixture::new(), AlarmTable::default());
    table.note(WallTime(0), "quiet", "once");
    (0..HISTORY_LENGTH + 5).for_each(|number| table.note(WallTime(0), "busy", number.to_string()));
    fixture.commit(&mut table);
    let busy = fixture.store.history("busy").unwrap();
    assert_eq!((busy.len() as u64, &*busy[0].text), (HISTORY_LENGTH, "5"));
    assert_eq!(fixture.store.history("quiet").unwrap().len(), 1);
}

#[test]
fn damage_anywhere_in_one_copy_loses_no_key() {
    let fixture = Fixture::new();
    for name in ["A", "B", "C"] {
        fixture.enrol(name);
    }
    let (whole, mut rng) = (fixture.enrolment(), fastrand::Rng::with_seed(1));
    for name in ["store.a.sqlite", "store.b.sqlite"] {
        let good = std::fs::read(fixture.path(name)).unwrap();
        // Most of a page is unused.
        let used: Vec<_> = (0..good.len()).filter(|at| good[*at] != 0).collect();
        for turn in 0..400 {
            let (mut damaged, at) = (good.clone(), *rng.choice(&used).unwrap());
            if turn % 10 == 0 {
                damaged.truncate(at)
            } else {
                damaged[at] ^= 1 << rng.u8(..8)
            }
            std::fs::write(fixture.path(name), damaged).unwrap();
            assert_eq!(fixture.enrolment(), whole, "{name}, byte {at}");
        }
        std::fs::remove_file(fixture.path(name)).unwrap();
        fixture.store.alarms().unwrap();
        assert!(fixture.path(name).exists());
    }
    for name in ["store.a.sqlite", "store.b.sqlite"] {
        std::fs::write(fixture.path(name), "").unwrap();
    }
    assert!(fixture.store.enrolment_since(None).is_err());
}

#[test]
fn an_address_is_used_again_only_when_no_other_is_left() {
    let fixture = Fixture::new();
    assert_eq!(["A", "B", "C"].map(|name| fixture.enrol(name)), ["1", "2", "3"]);
    for name in ["A", "C"] {
        fixture
            .store
            .change("a test", Scope::Only(&[name], None), &mut |all| all.revoke(name).map(drop))
            .unwrap();
    }
    assert_eq!(
        ["D", "E", "F", "G", "H"].map(|name| fixture.enrol(name)),
        ["4", "5", "6", "1", "3"]
    );
}

#[test]
fn the_first_releases_files_migrate_whole() {
    let sample =
        |name| std::fs::read_to_string(in_project(&format!("tests/formats/{name}"))).unwrap();
    let json_of = |text: &str| text.lines().nth(1).unwrap().parse::<Value>().unwrap();
    for board in ["board.1", "board.2"] {
        let fixture = Fixture::new();
        std::fs::write(fixture.path("enrolment.a"), sample("enrolment.1")).unwrap();
        std::fs::write(fixture.path("board.b"), sample(board)).unwrap();
        for has_migrated in [false, true] {
            assert_eq!(fixture.store.needs_migration(), !has_migrated);
            assert_kept(&json_of(&sample("enrolment.1")), &json!(fixture.enrolment()), "enrolment");
            assert_kept(
                &json_of(&sample(board))["board"],
                &contents(&fixture.store.alarms().unwrap().table),
                board,
            );
            drop(fixture.store.lock_to_write().unwrap());
        }
        assert_eq!(first_release::files(fixture.directory.path()), [""; 0].map(PathBuf::from));
    }
}

#[test]
fn the_first_releases_changes_are_applied_to_their_board() {
    let (fixture, events) = (Fixture::new(), [event("A", 1, true), event("B", 2, true)]);
    let board =
        json!({"board": {"queues": {"noc": {"owed": []}}}, "unlogged": [], "generation": 7});
    let records = json!({"A": {"seen": ["event-1"]}});
    let changes = [
        (7, 0, json!({"records": records, "published": events, "delivered": []})),
        (6, 1, json!({"records": {"A": null}, "published": [], "delivered": []})),
        (7, 1, json!({"records": {}, "published": [], "delivered": [["noc", "event-1"]]})),
    ];
    let sealed = changes.map(|(generation, number, board)| {
        let change = json!({"generation": generation, "number": number, "change": {"board": board, "unlogged": []}});
        first_release::CHANGES.seal(&change).unwrap()
    });
    std::fs::write(fixture.path("board.a"), first_release::WHOLE.seal(&board).unwrap()).unwrap();
    std::fs::write(fixture.path("board-changes.b"), sealed.concat()).unwrap();
    let migrated = contents(&fixture.store.alarms().unwrap().table);
    assert_eq!(migrated["queues"], json!({"noc": {"owed": [events[1]]}}));
    assert_kept(&records, &migrated["branches"], "changes");
}

#[test]
fn samples_open_whole() {
    (1..=rows::VERSION).for_each(assert_sample_opens_whole);
}

fn assert_sample_opens_whole(version: u32) {
    let fixture = Fixture::new();
    std::fs::copy(
        in_project(&format!("tests/formats/store.{version}")),
        fixture.path("store.a.sqlite"),
    )
    .unwrap();
    let raw = |table: rows::Table| fixture.store.read(|db| table.all::<Value>(db)).unwrap();
    let (enrolment, alarms) =
        (json!(fixture.enrolment()), contents(&fixture.store.alarms().unwrap().table));
    raw(BRANCHES)
        .iter()
        .for_each(|row| assert_kept(&row.value, &enrolment["branches"][&row.name], "branch"));
    raw(ALARMS)
        .iter()
        .for_each(|row| assert_kept(&row.value, &alarms["branches"][&row.name], "alarms"));
    let queued = raw(QUEUES);
    assert_kept(&queued[0].value, &alarms["queues"][&queued[0].name]["owed"][0], "queue");
    let past = &raw(HISTORY)[0];
    assert_kept(&past.value, &json!(fixture.store.history(&past.name).unwrap()[0]), "history");
    let mut audit = raw(AUDIT);
    audit.sort_by_key(|row| row.number);
    assert_eq!(audit.is_empty(), version == 1);
    assert_kept(
        &audit.into_iter().map(|row| row.value).collect(),
        &json!(fixture.store.audit(None, 100).unwrap()),
        "audit",
    );
    assert_eq!(raw(REVOKED).len(), enrolment["revoked"].as_array().unwrap().len());
}
