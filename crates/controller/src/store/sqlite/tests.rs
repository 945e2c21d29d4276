use std::path::PathBuf;

use serde_json::{Value, json};
use vsup_testing::samples::{assert_kept, in_project};

use super::*;
use crate::store::tests::{config_in, contents, enrol, event};

struct Fixture {
    store: Sqlite,
    directory: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        Self { store: Sqlite::new(&config_in(directory.path(), "")), directory }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn enrolment(&self) -> Enrolment {
        self.store.whole().unwrap()
    }
}

#[test]
fn damage_anywhere_in_one_copy_loses_no_key() {
    let fixture = Fixture::new();
    for name in ["A", "B", "C"] {
        enrol(&fixture.store, &fixture.store.config, name);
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
