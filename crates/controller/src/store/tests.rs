//! What every store must do. Each test runs on SQLite and on PostgreSQL.

#[path = "../../../../tests/support/postgres.rs"]
mod cluster;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;

use cluster::Cluster;
use serde_json::{Value, json};
use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;

use super::*;
use crate::enrolment::Applicant;

struct Fixture {
    store: Arc<dyn Store>,
    /// The same store, as another process has it. With a database, that is on another controller.
    other: Arc<dyn Store>,
    config: ControllerConfig,
    cluster: Option<Cluster>,
    directory: tempfile::TempDir,
}

impl Fixture {
    fn sqlite() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let config = config_in(directory.path(), "");
        Self { store: open(&config), other: open(&config), config, cluster: None, directory }
    }

    fn postgres() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
        let cluster = Cluster::new(&directory.path().join("db"), &[]);
        let [config, other] =
            ["a", "b"].map(|it| config_in(&directory.path().join(it), &url_of(&cluster)));
        Self {
            store: open(&config),
            other: open(&other),
            config,
            cluster: Some(cluster),
            directory,
        }
    }

    fn enrol(&self, name: &str) -> String {
        enrol(&*self.store, &self.config, name)
    }

    fn change(&self, name: &str, change: impl Fn(&mut Enrolment) -> Result<()>) -> Result<()> {
        self.store.change("a test", Scope::Only(&[name], None), &mut |all| change(all)).map(drop)
    }

    fn commit(&self, table: &mut AlarmTable) {
        let commit =
            Commit { id: fastrand::u64(2..), changes: table.take_changes(), unlogged: Vec::new() };
        (0..2).for_each(|_| self.store.commit(&commit).unwrap());
    }

    fn seen_by_other(&self) -> Enrolment {
        self.other.refresh().unwrap();
        self.other.enrolment(&self.config).unwrap().0
    }
}

fn url_of(cluster: &Cluster) -> String {
    format!("database: postgres://vsup@/vsup?host={}", cluster.directory.display())
}

pub fn config_in(directory: &Path, more: &str) -> ControllerConfig {
    let text = format!(
        "state_dir: {}\nid: staging@example.net\naddress: 192.0.2.1\n\
         management: {{address: 10.255.0.1, pool: 10.255.64.0/29}}\n{more}",
        directory.display()
    );
    std::fs::create_dir_all(directory).unwrap();
    std::fs::write(directory.join("config"), text).unwrap();
    ControllerConfig::load(&directory.join("config")).unwrap()
}

/// Returns the last byte of its address.
pub fn enrol(store: &dyn Store, config: &ControllerConfig, name: &str) -> String {
    let mut address = String::new();
    let mut enrol = |all: &mut Enrolment| {
        let label = || name.parse().unwrap();
        let applicant = Applicant::new(label(), Some(label()));
        address = all.enrol(config, &mut all.free(config), applicant)?.management_ip.to_string();
        Ok(())
    };
    store.change("a test", Scope::Only(&[name], Some(name)), &mut enrol).unwrap();
    address.replace("10.255.64.", "")
}

pub fn event(branch: &str, seq: u64, is_raised: bool) -> AlarmEvent {
    serde_json::from_value(json!({
        "id": format!("event-{seq}"), "epoch": "e", "seq": seq, "branch": branch, "chassis_id": "SN",
        "alarm": "branch-in-maintenance-mode", "severity": "critical", "text": "",
        "state": if is_raised { "raised" } else { "cleared" }, "time": "2026-01-05T03:12:44.120Z",
    }))
    .unwrap()
}

pub fn contents(table: &AlarmTable) -> Value {
    let queues: BTreeMap<_, _> = table.queues().iter().map(|(key, it)| (&key.0, it)).collect();
    json!({"branches": table.branches(), "queues": queues})
}

macro_rules! on_both {
    ($($test:ident),*) => {$(
        mod $test {
            #[test]
            fn on_sqlite() {
                super::$test(&super::Fixture::sqlite());
            }

            #[test]
            fn on_postgres() {
                super::$test(&super::Fixture::postgres());
            }
        }
    )*};
}

on_both!(
    what_is_read_back_is_the_table,
    history_keeps_each_branchs_latest,
    an_address_is_used_again_only_when_no_other_is_left,
    changes_at_once_give_no_address_twice,
    a_change_that_fails_leaves_nothing,
    a_reader_gets_only_what_has_changed,
    a_rename_takes_the_history_and_the_audit_log_along,
    a_backup_has_every_key
);

fn what_is_read_back_is_the_table(fixture: &Fixture) {
    let (mut table, noc) = (AlarmTable::default(), ConsumerKey("noc".into()));
    for seed in 0..10 {
        let mut rng = fastrand::Rng::with_seed(seed);
        for seq in seed * 60..(seed + 1) * 60 {
            let (branch, choice) = (format!("B{}", rng.u8(..4)), rng.u8(..12));
            let cx =
                &mut Context::new(Now { at: Moment(seq * 60_000), wall: WallTime(0) }, &mut rng);
            table.set_consumers(if choice == 0 { &[] } else { std::slice::from_ref(&noc) }, &[]);
            match choice {
                1 => drop(table.clear(cx, &branch, |_| true, "test")),
                2 => table.forget(&branch),
                3..=5 => {
                    let outcome = if choice == 3 {
                        Delivery::Refused("400".into())
                    } else {
                        Delivery::Accepted
                    };
                    table.next_for(cx, &noc).map(|it| table.delivered(cx, &noc, &it.id, outcome));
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

fn history_keeps_each_branchs_latest(fixture: &Fixture) {
    let mut table = AlarmTable::default();
    table.note(WallTime(0), "quiet", "once");
    (0..HISTORY_LENGTH + 5).for_each(|number| table.note(WallTime(0), "busy", number.to_string()));
    fixture.commit(&mut table);
    let busy = fixture.store.history("busy").unwrap();
    assert_eq!((busy.len() as u64, &*busy[0].text), (HISTORY_LENGTH, "5"));
    assert_eq!(fixture.store.history("quiet").unwrap().len(), 1);
}

fn an_address_is_used_again_only_when_no_other_is_left(fixture: &Fixture) {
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

fn changes_at_once_give_no_address_twice(fixture: &Fixture) {
    let (stores, config) = ([&fixture.store, &fixture.other], &fixture.config);
    let addresses: BTreeSet<_> = std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3, 4, 5]
            .map(|n| scope.spawn(move || enrol(&**stores[n % 2], config, &format!("B{n}"))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    });
    assert_eq!((addresses.len(), fixture.seen_by_other().branches().len()), (6, 6));
}

fn a_change_that_fails_leaves_nothing(fixture: &Fixture) {
    fixture.enrol("A");
    let before = (fixture.seen_by_other(), fixture.store.audit(None, 9).unwrap());
    assert!(fixture.change("A", |all| all.revoke("A").and(Err(anyhow::anyhow!("no")))).is_err());
    assert_eq!((fixture.seen_by_other(), fixture.other.audit(None, 9).unwrap()), before);
}

fn a_reader_gets_only_what_has_changed(fixture: &Fixture) {
    assert_eq!(["A", "B"].map(|name| fixture.enrol(name)), ["1", "2"]);
    fixture.other.refresh().unwrap();
    let (_, cursor) = fixture.other.enrolment_since(None).unwrap();
    fixture.change("A", |all| all.revoke("A").map(drop)).unwrap();
    fixture.enrol("C");
    assert!(fixture.seen_by_other().has_revoked("A", "A"));
    let (Delta::Branches(changes, _), _) = fixture.other.enrolment_since(Some(cursor)).unwrap()
    else {
        panic!("it got all")
    };
    let present: BTreeMap<_, _> =
        changes.iter().map(|(name, it)| (&**name, it.is_some())).collect();
    assert_eq!(present, [("a", false), ("c", true)].into());
}

fn a_rename_takes_the_history_and_the_audit_log_along(fixture: &Fixture) {
    let mut table = AlarmTable::default();
    fixture.enrol("Old");
    table.audit(WallTime(1), "noc", "Old", "a NUL: \0".into());
    fixture.commit(&mut table);
    assert_eq!(fixture.store.history("Old").unwrap().len(), 1);
    fixture.change("Old", |all| all.rename("Old", &"Nëw".parse().unwrap()).map(drop)).unwrap();
    assert_eq!(fixture.other.history("Nëw").unwrap()[0].text, "a NUL: \0 (by noc)");
    let audit = fixture.other.audit(Some("NËW"), 2).unwrap();
    assert_eq!(
        audit.iter().map(|it| &*it.what).collect::<Vec<_>>(),
        ["a NUL: \0", "name: Old to Nëw"]
    );
}

fn a_backup_has_every_key(fixture: &Fixture) {
    fixture.enrol("A");
    let restored = config_in(&fixture.directory.path().join("restored"), "");
    fixture.store.backup(&restored.dirs.state.join("store.a.sqlite")).unwrap();
    assert_eq!(open(&restored).enrolment(&restored).unwrap().0, fixture.seen_by_other());
}

#[test]
fn a_later_schema_is_used_until_it_says_that_it_needs_a_later_reader() {
    let fixture = Fixture::postgres();
    let sql = |statement| {
        fixture.cluster.as_ref().unwrap().sql(&format!("SET search_path = vsup; {statement}"))
    };
    fixture.enrol("A");
    for table in ["fleet", "revisions", "branches", "revoked", "audit"] {
        sql(format!(
            "ALTER TABLE {table} ADD later integer NOT NULL DEFAULT 0; UPDATE format SET version = 2"
        ));
    }
    fixture.change("A", |all| all.revoke("A").map(drop)).unwrap();
    fixture.enrol("B");
    sql("UPDATE format SET oldest_reader = 2".into());
    let error = fixture.change("B", |all| all.revoke("B").map(drop)).unwrap_err();
    assert!(error.to_string().contains("upgrade this controller"), "{error}");
    assert!(fixture.store.enrolment(&fixture.config).unwrap().0.get("B").is_some());
}

#[test]
fn a_controller_with_another_pool_moves_no_address() {
    let fixture = Fixture::postgres();
    fixture.enrol("A");
    let mut config =
        config_in(&fixture.directory.path().join("c"), &url_of(fixture.cluster.as_ref().unwrap()));
    config.pool = "10.255.65.0/24".parse().unwrap();
    let error = open(&config).change("a test", Scope::All, &mut |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("the same management.pool"), "{error}");
    assert_eq!(fixture.enrol("A"), "1");
}
