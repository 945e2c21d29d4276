//! Every stored format that was ever released still opens whole.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use vsup_host::store::sealed::Format;
use vsup_host::sys::clock;
use vsup_model::alarm::AlarmState::{Cleared, Raised};
use vsup_model::alarm::{AlarmEvent, Posted};
use vsup_model::text::fingerprint;
use vsup_testing::samples::{assert_kept, in_project};

use super::{Host, NONE, application, check_in, check_in_with_heartbeat, event, posted};
use crate::enrolment::FORMAT;
use crate::enrolment::audit::AuditEntry;
use crate::operations::Role;
use crate::operations::enrol::{Enroll, Rotate};
use crate::operations::incidents::ListIncidents;
use crate::operations::join_keys::{CreateJoinKey, ListJoinKeys};
use crate::operations::lists::{ListAudit, ListBranches, ListHistory};
use crate::operations::logins::NoteLogin;
use crate::operations::mutes::CreateMute;
use crate::operations::orders::{Acknowledge, Summon};
use crate::operations::sessions::ListSessions;
use crate::operations::target::Target;
use crate::operations::tokens::{CreateToken, ListTokens};
use crate::policy::record::{BranchRecord, Latest};
use crate::policy::signs::{Caller, Outcome, Sign};
use crate::store::arrivals::{Arrival, Content};
use crate::store::deliveries::{Fate, Receipt};
use crate::store::logins::{Entrance, LoginNews, Visitor};
use crate::store::outbox::Entry;
use crate::store::sql::{Database, Journal};
use crate::store::{backups, deliveries, enrolment, members, mutes, released, schema};

const BOARD: Format = Format { kind: "board", version: 2 };
const CHANGES: Format = Format { kind: "board-changes", version: 1 };

/// A row of store format 1 or 2.
#[derive(Deserialize)]
struct Row {
    name: String,
    body: String,
}

fn sample(name: &str) -> PathBuf {
    in_project("tests/formats").join(name)
}

impl Host {
    fn copy_in(&self, name: &str, to: &str) {
        self.write(to, std::fs::read(sample(name)).unwrap());
    }

    /// Each consumer's queue.
    fn queues(&self) -> BTreeMap<String, Vec<Value>> {
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for delivery in self.read(deliveries::all) {
            queues.entry(delivery.consumer.0).or_default().push(json!(delivery.event));
        }
        queues
    }

    /// The entries about branches, the oldest first.
    fn audit_of_branches(&self) -> Value {
        let entries = self.run(ListAudit::default()).items.into_iter().rev();
        entries.filter(|entry| !entry.branch.is_empty()).map(|entry| json!(entry)).collect()
    }
}

/// The record in the form that the earlier releases stored.
fn as_released(record: &BranchRecord) -> Value {
    let mut released = json!(record);
    released["check_in"] = json!(record.check_in);
    for (alarm, Latest { event, since, ack, .. }) in &record.alarms {
        released["alarms"][alarm.to_string()] = json!({"event": event, "since": since, "ack": ack});
    }
    released
}

fn sealed_body(name: &str) -> Value {
    std::fs::read_to_string(sample(name)).unwrap().lines().nth(1).unwrap().parse().unwrap()
}

fn rows(store: &Database, table: &str) -> Vec<(String, Value)> {
    let select = format!("SELECT name, body FROM {table} ORDER BY number");
    let rows: Vec<Row> = store.read(|tx| tx.select(&select, ())).unwrap();
    rows.into_iter().map(|row| (row.name, row.body.parse().unwrap())).collect()
}

fn bodies(store: &Database, table: &str) -> Value {
    rows(store, table).into_iter().map(|(_, body)| body).collect()
}

fn edit_row(store: &Database, table: &str, name: &str, edit: impl FnOnce(&mut Value)) {
    let (_, mut body) = rows(store, table).into_iter().find(|row| row.0 == name).unwrap();
    edit(&mut body);
    let body = body.to_string();
    let checksum = fingerprint([name.as_bytes(), &[0; 8], body.as_bytes()].concat()).cast_signed();
    let update = format!("UPDATE {table} SET body = $2, checksum = $3 WHERE name = $1");
    store.write(|tx| tx.execute(&update, (name, body, checksum))).unwrap();
}

/// Asserts that `host` has all that is in a store of format 1 or 2, whose one branch is A.
fn assert_has_all_of(host: &Host, file: PathBuf, version: u8, is_backup: bool) {
    let stored = Database::memory(Some(&file)).unwrap();
    let enrolment = json!(host.enrolment());
    assert_kept(&bodies(&stored, "branches")[0], &enrolment["branches"]["a"], "branch");
    assert_eq!(enrolment["revoked"], bodies(&stored, "revoked"));
    assert_eq!(enrolment["highest"], "10.255.64.2");

    let mut record = bodies(&stored, "alarms")[0].take();
    record["is_restored"] = is_backup.into();
    assert_kept(&record, &as_released(&host.record("A")), "record");
    let (consumer, queued) = rows(&stored, "queues").remove(0);
    assert_kept(&json!([queued]), &json!(host.queues()[&consumer]), "queue");
    let history = host.run(ListHistory { name: "A".into() }).items;
    assert_kept(&bodies(&stored, "history"), &json!(history), "history");
    if version > 1 {
        assert_kept(&bodies(&stored, "audit"), &host.audit_of_branches(), "audit");
        assert_eq!((host.audit("A").len(), host.audit("GONE").len()), (3, 2));
    }
}

#[test]
fn the_backups_of_formats_1_and_2_open_whole() {
    for version in [1, 2] {
        let name = format!("store.{version}");
        let [copied, restored] = [Host::new(), Host::new()];
        copied.copy_in(&name, "state/store.a.sqlite");
        restored.copy_in(&name, "backup");
        restored.restore(restored.path("backup"));
        for host in [copied, restored] {
            host.copy_in(&name, "original");
            assert_has_all_of(&host, host.path("original"), version, true);
        }
    }
}

#[test]
fn the_stores_of_formats_1_and_2_migrate_whole_and_again_if_that_was_cut_off() {
    for version in [1, 2] {
        // The samples are backups with no acknowledgement, so make a store in use of each.
        let host = Host::new();
        host.copy_in(&format!("store.{version}"), "original");
        let original = Database::file(&host.path("original"), Journal::Rollback).unwrap();
        edit_row(&original, "meta", "stamp", |stamp| stamp["is_backup"] = false.into());
        edit_row(&original, "alarms", "A", |record| {
            let ack = json!({"who": "noc", "time": "2026-12-29T03:00:00.000Z", "note": "ticket 7"});
            record["alarms"]["branch-in-maintenance-mode"]["ack"] = ack;
        });
        for _ in 0..2 {
            host.write("state/store.a.sqlite", "no database");
            host.write("state/store.b.sqlite", host.bytes("original"));
            assert_has_all_of(&host, host.path("original"), version, false);
            assert!(!released::is_present(&host.config()));
            let kept = host.bytes("state/backups/before-upgrade/store.b.sqlite");
            assert!(kept == host.bytes("original"));
        }
    }
}

/// A host whose earlier release has revoked the A of `store.2`, and has enrolled `branches`.
fn having_revoked_a(branches: &Value) -> Host {
    let host = Host::new();
    host.copy_in("store.2", "backup");
    let backup = backups::open(&host.path("backup"), &host.config()).unwrap();
    let revoked = backup.read(enrolment::whole).unwrap().revoke("A").unwrap();
    let stored =
        json!({"branches": branches, "revoked": Vec::from_iter(revoked.key_fingerprints())});
    host.write("state/enrolment.a", FORMAT.seal(&stored).unwrap());
    host
}

#[test]
fn a_restore_keeps_a_box_out_that_an_earlier_release_has_revoked() {
    let host = having_revoked_a(&json!({}));
    host.restore(host.path("backup"));
    assert_eq!(host.names(), NONE);
}

#[test]
fn a_restore_passes_nothing_of_a_revoked_box_to_the_new_branch_of_its_name() {
    let new = json!({"name": "A", "chassis_id": "SN-NEW", "id": "a@example.net", "key": "00",
        "management_ip": "10.255.64.3"});
    let host = having_revoked_a(&json!({"a": new}));
    host.restore(host.path("backup"));
    assert_kept(&new, &json!(host.branch("A")), "branch");
    assert_eq!((host.alarms("A"), host.history("A")), (vec![], vec![]));
}

#[test]
fn the_first_releases_files_migrate_whole() {
    for board in ["board.1", "board.2"] {
        let host = Host::new();
        host.copy_in("enrolment.1", "state/enrolment.a");
        host.copy_in(board, "state/board.b");
        host.copy_in("board-changes.1", "state/board-changes.a");
        assert_kept(&sealed_body("enrolment.1"), &json!(host.enrolment()), "enrolment");
        let stored = &sealed_body(board)["board"];
        assert_kept(&stored["branches"]["SPOKE"], &as_released(&host.record("SPOKE")), board);
        let consumer = "webhook-f300cdf1933d8430";
        assert_kept(&stored["queues"][consumer]["owed"], &json!(host.queues()[consumer]), board);
        assert!(!released::is_present(&host.config()));
    }
}

#[test]
fn the_first_releases_unlogged_lines_reach_the_alarm_log() {
    let host = Host::new();
    host.copy_in("enrolment.1", "state/enrolment.a");
    host.copy_in("board.2", "state/board.a");
    host.open();
    let logged = String::from_utf8(host.bytes("log/alarms")).unwrap();
    assert_eq!(json!(Vec::from_iter(logged.lines())), sealed_body("board.2")["unlogged"]);
}

#[test]
fn the_first_releases_changes_are_applied_to_their_board() {
    let events = [event("HUB1", 1, Raised), event("DIRECT", 2, Raised)];
    let board =
        json!({"board": {"queues": {"noc": {"owed": []}}}, "unlogged": [], "generation": 7});
    let latest = json!({"event": events[1], "since": events[1].time});
    let record = json!({"seen": ["event-2"], "alarms": {"branch-in-maintenance-mode": latest}});
    let changes = [
        (7, 0, json!({"records": {"DIRECT": record}, "published": events, "delivered": []})),
        (6, 1, json!({"records": {"DIRECT": null}, "published": [], "delivered": []})),
        (7, 1, json!({"records": {}, "published": [], "delivered": [["noc", "event-1"]]})),
    ];
    let changes = changes.map(|(generation, number, board)| {
        let change = json!({"board": board, "unlogged": []});
        let numbered = json!({"generation": generation, "number": number, "change": change});
        CHANGES.seal(&numbered).unwrap()
    });
    let host = Host::new();
    host.copy_in("enrolment.1", "state/enrolment.a");
    host.write("state/board.a", BOARD.seal(&board).unwrap());
    host.write("state/board-changes.b", changes.concat());
    assert_eq!(json!(host.queues()), json!({"noc": [events[1]]}));
    assert_kept(&record, &as_released(&host.record("DIRECT")), "changes");
}

#[test]
fn format_3_opens_whole_as_a_store_and_as_a_backup() {
    open_as_store_and_as_backup("store.3");
}

#[test]
fn format_4_opens_whole_as_a_store_and_as_a_backup() {
    for host in open_as_store_and_as_backup("store.4") {
        assert_eq!(host.run(ListJoinKeys {}).items[0].labels.to_string(), "batch=7");
        let login = host.run(ListSessions::default()).items.remove(0);
        assert_eq!((&*login.branch, &*login.who, login.seconds), ("A", "noc", 61));
        assert_eq!(host.run(ListTokens {}).items[0].labels.to_string(), "site=Oslo");
    }
}

#[test]
fn format_5_opens_whole_as_a_store_and_as_a_backup() {
    for host in open_as_store_and_as_backup("store.5") {
        assert!(host.branch("A").boot_identity().unwrap().contains("+boot@"));
    }
}

#[test]
fn format_6_opens_whole_as_a_store_and_as_a_backup() {
    for host in open_as_store_and_as_backup("store.6") {
        assert_eq!(host.record("HUB").heartbeat(), "1m".parse().ok());
    }
}

#[test]
fn format_7_opens_whole_as_a_store_and_as_a_backup() {
    for host in open_as_store_and_as_backup("store.7") {
        let [mute] = &host.read(mutes::all)[..] else { panic!("not one mute") };
        assert_eq!((&*mute.note, &*mute.target), ("planned", "HUB"));
        assert!(host.record("HUB").mutes.contains(&mute.id));
        assert_eq!(json!(host.record("HUB").networks), json!(["198.51.0.0/16"]));
    }
}

fn open_as_store_and_as_backup(name: &str) -> [Host; 2] {
    let [in_place, restored] = [Host::new(), Host::new()];
    in_place.copy_in(name, "state/store.sqlite");
    restored.copy_in(name, "backup");
    let stored = Database::memory(Some(&restored.path("backup"))).unwrap();
    let select = |query: &str| json!(stored.read(|tx| tx.select::<Value>(query, ())).unwrap());
    let of_a = "WHERE branch_id = (SELECT id FROM branches WHERE name = 'A')";
    let status = "report, series, seen, last_drill, last_seen, summons, heard_at, got_in_at, boxes";
    let status = select(&format!("SELECT {status} FROM statuses {of_a}"));
    let alarms = select(&format!("SELECT event, since, ack FROM alarms {of_a}"));
    let history = select(&format!("SELECT time, text FROM history {of_a} ORDER BY time, id"));
    let audit = select("SELECT time, who, branch, what FROM audit WHERE branch <> '' ORDER BY id");
    restored.restore(restored.path("backup"));

    for host in [&in_place, &restored] {
        assert_eq!(host.names(), ["A", "HUB"]);
        assert!(host.enrolment().has_revoked("GONE", "SN-GONE"));
        let branch = host.branch("A");
        assert!(branch.next.is_some() && branch.labels.values().eq(["Oslo"]), "{branch:?}");
        let mut record = as_released(&host.record("A"));
        record["report"] = record["check_in"][1].clone();
        assert_kept(&status[0], &record, "status");
        assert_kept(&alarms[0], &record["alarms"]["branch-in-maintenance-mode"], "alarm");
        assert_kept(&history, &json!(host.run(ListHistory { name: "A".into() }).items), "history");
        assert_kept(&audit, &host.audit_of_branches(), "audit");
        assert_eq!(
            host.pages(),
            ["A", "SPOKE"].map(|name| format!("+branch-in-maintenance-mode {name}"))
        );
        assert_eq!(host.run(ListTokens {}).items[0].name, "monitor");
        let by_label = ListBranches { label: vec!["site=OSLO".into()], ..ListBranches::default() };
        assert_eq!(host.run(by_label).items[0].branch, "A");
        assert_eq!(host.run(ListIncidents::default()).items[0].branches, 2);
        let search = ListAudit { q: Some("revoked".into()), ..ListAudit::default() };
        assert_eq!(host.run(search).items[0].branch, "GONE");
    }
    [in_place, restored]
}

#[test]
fn an_outbox_of_format_1_opens_whole_and_is_replayed() {
    let host = Host::new();
    host.copy_in("store.3", "state/store.sqlite");
    host.copy_in("outbox.1", "state/outbox.sqlite");
    let store = host.open();
    let select = "SELECT arrival FROM outbox ORDER BY number";
    let stored: Vec<Value> = store.outbox.database.read(|tx| tx.select(select, ())).unwrap();
    let opened = store.outbox.after(0, 100).unwrap().into_iter().map(|entry| json!(entry.arrival));
    assert_kept(&json!(stored), &opened.collect(), "outbox");

    assert_eq!([store.replay().unwrap(), store.replay().unwrap()], [true, false]);
    assert_eq!((host.alarms("A"), host.alarms("SPOKE")), (vec![], vec![]));
    assert_eq!(host.run(ListAudit::default()).items[0].what, "exported every key");
}

/// If `VSUP_ADD_SAMPLES` is set, this test adds the samples that are missing.
#[test]
fn each_file_of_the_store_has_a_version_and_a_sample() {
    let host = Host::new();
    fill_store(&host);
    host.backup();
    fill_outbox(&host);
    let user_version = |name| {
        let file = Database::memory(Some(&host.path(name))).unwrap();
        file.read(|tx| tx.one::<i32>("PRAGMA user_version", ())).unwrap()
    };
    assert_eq!(user_version("backup"), host.read(schema::version));
    let terms = String::from_utf8(host.bytes("state/terms.a")).unwrap();
    for (name, file) in [
        (format!("store.{}", user_version("backup")), "backup"),
        (format!("outbox.{}", user_version("state/outbox.sqlite")), "state/outbox.sqlite"),
        (format!("terms.{}", terms.split(' ').nth(2).unwrap()), "state/terms.a"),
    ] {
        if std::env::var_os("VSUP_ADD_SAMPLES").is_some() && !sample(&name).exists() {
            std::fs::write(sample(&name), host.bytes(file)).unwrap();
        }
        assert!(sample(&name).exists(), "run this with VSUP_ADD_SAMPLES=1 to add {name}");
    }
}

fn caller() -> Option<Caller> {
    Some(Caller { instance: "boot 1".into(), tunnel: 1 })
}

fn relayed(event: AlarmEvent) -> Sign {
    Sign::Relayed { posted: Posted { event, output: vec!["a last line".into()] }, caller: caller() }
}

fn fill_store(host: &Host) {
    let store = host.open();
    store.database.write(|tx| members::join(tx, &store.config)).unwrap();
    host.label("A", "Oslo");
    host.run(Enroll { hub: true, ..application("HUB") });
    host.enrol("GONE");
    host.revoke("GONE");
    host.hear("A", check_in(caller()));
    host.hear("HUB", check_in_with_heartbeat());
    host.raise("A");
    host.hear("HUB", relayed(event("SPOKE", 1, Raised)));
    host.run(Acknowledge { name: "A".into(), note: "ticket 7".into() });
    host.run(Summon { name: "A".into(), length: None });
    host.give_boot_key("A");
    host.hear("HUB", Sign::Connected { carrier: None, address: "198.51.100.7".parse().ok() });
    let target = Target { names: vec!["HUB".into()], ..Target::default() };
    host.run(CreateMute {
        target,
        length: "1s".into(),
        from: None,
        note: "planned".into(),
        dry_run: false,
    });
    host.run(Rotate { name: "A".into() });
    host.run(NoteLogin { news: login_to(host, "A") });
    let labels = [("batch".into(), "7".into())].into();
    host.run(CreateJoinKey { name: "golden".into(), labels, expires: None, uses: None });
    host.run(CreateToken {
        name: "monitor".into(),
        role: Role::Viewer,
        labels: [("site".into(), "Oslo".into())].into(),
        expires: None,
    });
}

pub fn login_to(host: &Host, name: &str) -> LoginNews {
    let visitor =
        Visitor { entrance: Entrance::Operator, who: "noc".into(), origin: "198.51.100.7".into() };
    LoginNews {
        id: 7.into(),
        branch: host.branch(name).id,
        visitor: Some(visitor),
        started_at: clock::wall(),
        lasted_ms: 61_000,
        has_ended: true,
        recording_problem: Some("run_dir is nearly full".into()),
    }
}

/// Adds an entry of each kind.
fn fill_outbox(host: &Host) {
    let [branch, hub] = ["A", "HUB"].map(|name| host.branch(name));
    let store = host.open();
    let consumer = store.config.consumer_keys().remove(0);
    let contents = [
        Content::WentAlone,
        Content::sign(&branch, Sign::WrongKey),
        Content::sign(&branch, Sign::Connected { carrier: None, address: None }),
        Content::sign(&branch, Sign::HeardByPeer { at: clock::wall() }),
        Content::sign(&branch, posted(event("A", 2, Cleared))),
        Content::sign(&branch, check_in(caller())),
        Content::sign(&hub, relayed(event("SPOKE", 2, Cleared))),
        Content::OldKeyCalled {
            branch: host.enrolment().last_revoked("GONE").unwrap().id,
            identity: "gone@example.net".into(),
        },
        Content::Receipt(
            Receipt { consumer, event: event("A", 1, Raised), fate: Fate::SentAlone }.into(),
        ),
        Content::Login(login_to(host, "HUB").into()),
        Content::Audit(AuditEntry::about_fleet("noc", "exported every key".into())),
    ];
    let entries = contents.map(|content| Entry::new(Arrival::now(content), &Outcome::default()));
    store.outbox.add(&entries).unwrap();
}
