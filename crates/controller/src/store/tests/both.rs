//! What the store must do on SQLite and on PostgreSQL alike, and what only PostgreSQL must.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, anyhow};
use vsup_model::alarm::AlarmState::{Cleared, Raised};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::context::Context;

use super::cluster::Cluster;
use super::{Host, MANAGEMENT, application, check_in, event, posted};
use crate::enrolment::Enrolment;
use crate::operations::enrol::Revoke;
use crate::operations::orders::Acknowledge;
use crate::policy::ledger::{Past, Timing};
use crate::policy::orders::Order;
use crate::policy::packed::unpack;
use crate::policy::signs::{self, Caller, Sign};
use crate::store::delta;
use crate::store::enrolment::Subset;
use crate::store::{enrolment, history, ledgers};

pub struct Fixture {
    pub host: Host,
    postgres: Option<Postgres>,
}

struct Postgres {
    /// The line of a config that names the database.
    setting: String,
    member: Host,
    cluster: Cluster,
    _directory: tempfile::TempDir,
}

impl Fixture {
    pub fn sqlite() -> Self {
        Self { host: Host::new(), postgres: None }
    }

    pub fn postgres() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();
        let cluster = Cluster::new(&directory.path().join("db"), &[]);
        let setting =
            format!("database: postgres://vsup@/vsup?host={}", cluster.directory.display());
        let [host, member] = [(); 2].map(|()| Host::with(MANAGEMENT, &setting));
        Self { host, postgres: Some(Postgres { setting, member, cluster, _directory: directory }) }
    }

    /// Another way to the same store. With PostgreSQL, that is on another controller.
    fn other(&self) -> &Host {
        self.postgres.as_ref().map_or(&self.host, |postgres| &postgres.member)
    }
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
pub(super) use on_both;

on_both!(
    what_is_read_back_is_the_ledger,
    history_keeps_each_branchs_latest,
    an_address_is_used_again_only_when_no_other_is_left,
    changes_at_once_give_no_address_twice,
    a_change_that_fails_leaves_nothing,
    a_reader_gets_only_what_has_changed,
    a_rename_takes_the_history_and_the_audit_log_along,
    a_backup_has_every_key,
    a_restore_keeps_a_revoked_box_out_and_its_audit_entry
);

/// Returns the last byte of the branch's address.
fn enrol(host: &Host, name: &str) -> String {
    host.enrol(name).management_ip.to_string().replace("10.255.64.", "")
}

fn what_is_read_back_is_the_ledger(Fixture { host, .. }: &Fixture) {
    host.enrol("A");
    let store = host.open();
    let load = || store.database.read(|tx| super::find(tx, "A")).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for seq in 0..200 {
        let mut ledger = load();
        let wall = WallTime(1_800_000_000_000 + seq * 60_001);
        let cx = &mut Context::new(Now { at: Moment(0), wall }, &mut rng);
        let sign = match cx.rng.u8(..6) {
            0 => check_in(Some(Caller { instance: cx.rng.u8(..3).to_string(), tunnel: seq })),
            1 => Sign::WrongKey,
            2 => posted(event("A", seq.unsigned_abs(), Cleared)),
            _ => posted(event("A", seq.unsigned_abs(), Raised)),
        };
        signs::take(cx, &mut ledger, &sign, &store.config, Timing::Fresh);
        match cx.rng.u8(..12) {
            0 => drop(Order::Clear(Default::default()).apply(cx, &mut ledger, "noc")),
            1 => {
                let order = Order::Acknowledge { alarms: Default::default(), note: "1".into() };
                order.apply(cx, &mut ledger, "noc");
            }
            2 => ledger.forget_box(cx, "a test"),
            _ => {}
        }
        let record = ledger.record.clone();
        store.database.write(|tx| ledgers::save(tx, &store.config, vec![ledger])).unwrap();
        assert_eq!(load().record, record, "step {seq}");
    }
}

fn history_keeps_each_branchs_latest(Fixture { host, .. }: &Fixture) {
    let [quiet, busy] = ["quiet", "busy"].map(|name| host.branch(&host.enrol(name).branch).id);
    let line = |text: String| Past { time: WallTime(0), text, event: None, output: Vec::new() };
    let mut lines = vec![(quiet, line("once".into()))];
    lines.extend((0..history::LENGTH + 5).map(|number| (busy, line(number.to_string()))));
    host.open().database.write(|tx| history::add(tx, lines)).unwrap();
    let kept = host.history("busy");
    assert_eq!((kept.len(), &*kept[0]), (history::LENGTH, "5"));
    assert_eq!(host.history("quiet"), ["once"]);
}

fn an_address_is_used_again_only_when_no_other_is_left(Fixture { host, .. }: &Fixture) {
    assert_eq!(["A", "B", "C"].map(|name| enrol(host, name)), ["1", "2", "3"]);
    host.revoke("A");
    host.revoke("C");
    assert_eq!(["D", "E", "F", "G", "H"].map(|name| enrol(host, name)), ["4", "5", "6", "1", "3"]);
}

fn changes_at_once_give_no_address_twice(fixture: &Fixture) {
    let hosts = [&fixture.host, fixture.other()];
    let addresses: BTreeSet<_> = std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3, 4, 5]
            .map(|number| scope.spawn(move || enrol(hosts[number % 2], &format!("B{number}"))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!((addresses.len(), fixture.other().names().len()), (6, 6));
}

fn a_change_that_fails_leaves_nothing(fixture: &Fixture) {
    fixture.host.enrol("A");
    fixture.host.raise("A");
    let other = fixture.other();
    let state = || (other.enrolment(), other.audit("A"), other.record("A"), other.pages());
    let before = state();
    let store = fixture.host.open();
    let failed: Result<()> = store.database.write(|tx| {
        let revoke = |all: &mut Enrolment| all.revoke("A");
        enrolment::change(tx, &store.config, "a test", Subset::Only(&["A"], None), revoke)?;
        Err(anyhow!("no"))
    });
    assert_eq!(failed.unwrap_err().to_string(), "no");
    assert_eq!(state(), before);
}

fn a_reader_gets_only_what_has_changed(fixture: &Fixture) {
    let host = &fixture.host;
    assert_eq!(["A", "B"].map(|name| enrol(host, name)), ["1", "2"]);
    let first = fixture.other().read(|tx| delta::since(tx, None));
    host.revoke("A");
    host.raise("B");
    host.enrol("C");
    let second = fixture.other().read(|tx| delta::since(tx, Some(first.position)));
    let live = second.live.iter().map(|branch| unpack(&branch.json).unwrap().name.to_string());
    assert_eq!((first.is_whole, second.is_whole), (true, false));
    assert_eq!(Vec::from_iter(live), ["C"]);
    assert_eq!(second.revoked, [host.enrolment().last_revoked("A").unwrap().id]);
}

fn a_rename_takes_the_history_and_the_audit_log_along(fixture: &Fixture) {
    let host = &fixture.host;
    host.enrol("Old");
    host.raise("Old");
    host.run(Acknowledge { name: "Old".into(), note: "a NUL: \0".into() });
    let before = host.history("Old");
    host.rename("Old", "Nëw");
    assert_eq!(fixture.other().history("Nëw")[..2], before);
    let acknowledged = "acknowledged branch-in-maintenance-mode: a NUL: \u{fffd}";
    assert_eq!(fixture.other().audit("NËW")[1..], [acknowledged, "name: Old to Nëw"]);
}

fn a_backup_has_every_key(Fixture { host, .. }: &Fixture) {
    host.enrol("A");
    host.enrol("B");
    host.revoke("B");
    let [restored, copied] = [Host::new(), Host::new()];
    restored.restore(host.backup());
    copied.write("state/store.a.sqlite", host.bytes("backup"));
    assert_eq!(restored.enrolment(), host.enrolment());
    assert_eq!(copied.enrolment(), host.enrolment());
}

fn a_restore_keeps_a_revoked_box_out_and_its_audit_entry(fixture: &Fixture) {
    let host = &fixture.host;
    host.label("KEPT", "before");
    host.enrol("STOLEN");
    host.raise("STOLEN");
    let backup = host.backup();
    host.revoke("STOLEN");
    host.label("KEPT", "after");
    host.enrol("LATER");
    let audit = host.audit("STOLEN");
    assert_eq!(audit.last().unwrap(), "revoked; it was chassis SN-STOLEN");

    host.restore(backup);
    let other = fixture.other();
    assert_eq!(other.names(), ["KEPT", "LATER"]);
    assert_eq!(Vec::from_iter(other.branch("KEPT").labels.into_values()), ["before"]);
    assert_eq!((other.audit("STOLEN"), other.alarms("STOLEN")), (audit, vec![]));
}

#[test]
fn a_later_schema_is_used_until_it_says_that_it_needs_a_later_reader() {
    let Fixture { host, postgres } = Fixture::postgres();
    let cluster = &postgres.as_ref().unwrap().cluster;
    let sql = |statement: &str| cluster.sql(&format!("SET search_path = vsup; {statement}"));
    host.enrol("A");
    for table in ["fleet", "revisions", "branches", "ended", "audit"] {
        sql(&format!("ALTER TABLE {table} ADD later integer NOT NULL DEFAULT 0"));
    }
    sql("UPDATE format SET version = version + 1");
    host.revoke("A");
    host.enrol("B");
    sql("UPDATE format SET oldest_reader = version");
    let error = host.try_run(Revoke { name: "B".into() }).err().unwrap();
    assert!(error.to_string().contains("upgrade this controller"), "{error}");
    let cached = crate::terms::local_enrolment(&host.config()).unwrap();
    assert_eq!(Vec::from_iter(cached.branches.into_keys()), ["b"]);
}

#[test]
fn a_controller_with_another_pool_moves_no_address() {
    let Fixture { host, postgres } = Fixture::postgres();
    let Postgres { member, setting, .. } = postgres.as_ref().unwrap();
    host.enrol("A");
    member.configure("{address: 10.255.0.1, pool: 10.255.65.0/24}", setting);
    let error = member.try_run(application("B")).err().unwrap();
    assert!(error.to_string().contains("the same management.pool"), "{error}");
    assert_eq!(enrol(&host, "A"), "1");
}
