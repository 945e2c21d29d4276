//! Damaged and lost files, and the daily backups.

use std::time::Duration;

use vsup_host::sys::clock;
use vsup_model::alarm::{Alarm, AlarmState};
use vsup_model::login_report::Piece;
use vsup_model::time::WallTime;

use super::{Host, event, posted};
use crate::enrolment::audit::AuditEntry;
use crate::enrolment::{Branch, Enrolment};
use crate::operations::lists::ListBranches;
use crate::operations::logins::NoteLogin;
use crate::operations::orders::Acknowledge;
use crate::operations::sessions::ListSessions;
use crate::operations::tokens::CreateToken;
use crate::operations::{ErrorKind, Role};
use crate::policy::signs::Outcome;
use crate::store::arrivals::{Arrival, Content};
use crate::store::outbox::Entry;
use crate::store::{Verify, backups, enrolment, recordings};

const STORE: &str = "state/store.sqlite";
const CACHE: &str = "state/cache.sqlite";

/// A host with A and B enrolled, and C revoked.
fn host() -> Host {
    let host = Host::new();
    for name in ["A", "B", "C"] {
        host.enrol(name);
    }
    host.revoke("C");
    host
}

fn enrolment_after_commands(host: &Host) -> anyhow::Result<Enrolment> {
    host.try_run(ListBranches::default())?;
    host.try_run(CreateToken {
        name: "monitor".into(),
        role: Role::Viewer,
        labels: Default::default(),
        expires: None,
    })?;
    // Alarms have no checksum, so the damage may have hidden this one.
    let acknowledged = host.try_run(Acknowledge { name: "A".into(), note: String::new() });
    if let Some(error) = acknowledged.err().filter(|error| error.kind != ErrorKind::Conflict) {
        return Err(error.into());
    }
    let store = host.try_open()?;
    store.fill_cache()?;
    store.database.read(enrolment::whole)
}

#[test]
fn damage_anywhere_in_one_file_loses_no_key_and_stops_no_command() {
    let host = host();
    host.raise("A");
    let essence = |all: Enrolment| {
        let key = |branch: Branch| (branch.name, branch.identity, branch.key, branch.management_ip);
        (Vec::from_iter(all.branches.into_values().map(key)), all.revoked)
    };
    let whole = essence(host.enrolment());
    let files = [STORE, CACHE].map(|name| (name, host.bytes(name)));
    let mut losses = Vec::new();
    for (name, sound) in &files {
        for seed in vsup_testing::seeds(0..100) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut damaged = sound.clone();
            // Most of a page is unused. Drawn in this way, a seed's place does not shift with the
            // random keys.
            let mut places = std::iter::repeat_with(|| rng.usize(..sound.len()));
            let at = places.find(|at| sound[*at] != 0).unwrap();
            if seed % 10 == 0 {
                damaged.truncate(at);
            } else {
                damaged[at] ^= 1 << rng.u8(..8);
            }
            std::fs::remove_dir_all(host.path("state")).unwrap();
            for (name, sound) in &files {
                host.write(name, sound);
            }
            host.write(name, damaged);
            match enrolment_after_commands(&host).map(essence) {
                Ok(found) if found == whole => {}
                Ok(_) => losses.push(format!("{name}, seed {seed}: the enrolment differs")),
                // An altered version number cannot be told from a later release's store.
                Err(error) if error.to_string().starts_with("a later vsup has taken") => {}
                Err(error) => losses.push(format!("{name}, seed {seed}: {error:#}")),
            }
        }
    }
    assert!(losses.is_empty(), "{losses:#?}");
}

#[test]
fn a_branch_that_a_damaged_index_hides_can_still_be_revoked() {
    let host = host();
    host.enrol("hidden");
    let root = "SELECT rootpage FROM sqlite_schema WHERE name = 'branches_by_name'";
    let page: usize = host.read(|tx| tx.one(root, ()));
    let mut bytes = host.bytes(STORE);
    let index = &mut bytes[(page - 1) * 4096..][..4096];
    let at = index.windows(6).position(|window| window == b"hidden").unwrap();
    index[at] = b'x';
    host.write(STORE, &bytes);
    let error = host.try_run(Acknowledge { name: "hidden".into(), note: String::new() }).err();
    assert_eq!(error.map(|error| error.kind), Some(ErrorKind::Conflict), "it has no alarm");
    host.write(STORE, &bytes);
    host.revoke("hidden");
    assert_eq!(host.names(), ["A", "B"]);
}

#[test]
fn damage_to_any_reference_or_check_in_the_schema_is_repaired() {
    let host = host();
    let sound = host.bytes(STORE);
    let cache = host.bytes(CACHE);
    for (word, offset) in [("REFERENCES branches", 14), (" IN ('", 0)] {
        let has_word = |at: &usize| sound[*at..].starts_with(word.as_bytes());
        let places: Vec<_> = (0..sound.len()).filter(has_word).collect();
        assert!(!places.is_empty());
        for at in places {
            let mut damaged = sound.clone();
            damaged[at + offset] ^= 4;
            std::fs::remove_dir_all(host.path("state")).unwrap();
            host.write(CACHE, &cache);
            host.write(STORE, damaged);
            assert_eq!(enrolment_after_commands(&host).unwrap().branches.len(), 2);
        }
    }
}

#[test]
fn a_file_that_is_damaged_and_then_deleted_under_a_controller_is_made_anew() {
    let entry = || {
        let audit = Content::Audit(AuditEntry::about_fleet("noc", "exported".into()));
        Entry::new(Arrival::now(audit), &Outcome::default())
    };
    for name in [STORE, CACHE, "state/outbox.sqlite"] {
        let host = host();
        let before = host.enrolment();
        let store = host.open();
        store.outbox.add(&[entry()]).unwrap();
        store.cache.write(|_| Ok(())).unwrap();
        store.database.write(|_| Ok(())).unwrap();
        host.write(name, &host.bytes(name)[..5000]);
        std::fs::remove_dir_all(host.path("state")).unwrap();
        store.connect(Verify::Everything).unwrap();
        store.outbox.add(&[entry()]).unwrap();
        assert!(host.path(name).exists(), "{name}");
        drop(store);
        assert_eq!(host.enrolment(), before, "{name}");
    }
}

#[test]
fn a_command_repairs_a_damaged_or_lost_file_from_the_other() {
    let host = host();
    host.raise("A");
    let state = || (host.audit("C"), host.enrolment(), host.alarms("A"), host.pages());
    let before = state();
    for name in [STORE, CACHE, STORE] {
        host.write(name, "no database");
        assert_eq!(state(), before, "{name} was damaged");
    }
    assert_eq!(host.bytes("state/store.sqlite.damaged"), b"no database");
    for name in [CACHE, STORE, CACHE] {
        std::fs::remove_file(host.path(name)).unwrap();
        assert_eq!(state(), before, "{name} was lost");
    }
}

#[test]
fn a_repair_takes_the_history_from_the_daily_backup_and_later_changes_from_the_cache() {
    let host = host();
    host.raise("A");
    backups::write_daily(&host.open().database, &host.config(), clock::wall()).unwrap();
    host.revoke("B");
    let history = host.history("A");
    host.write(STORE, "no database");
    assert_eq!((host.history("A"), host.alarms("A")), (history, vec![Alarm::Maintenance]));
    assert_eq!(host.names(), ["A"]);
}

#[test]
fn a_repair_keeps_the_history_logins_and_recordings_that_the_damage_has_spared() {
    let host = host();
    host.raise("A");
    let login = super::samples::login_to(&host, "A");
    let piece =
        Piece { id: login.id.clone(), offset: 0, lines: "[0.1, \"o\", \"hello\"]\n".into() };
    let branch = host.branch("A").id;
    host.run(NoteLogin { news: login });
    let store = host.open();
    store
        .database
        .write(|tx| recordings::append(tx, branch, &piece, clock::wall()))
        .unwrap()
        .unwrap();
    drop(store);
    let state = || {
        let recording = host.read(|tx| recordings::lines(tx, branch, &piece.id));
        (host.history("A"), host.run(ListSessions::default()).items.len(), recording)
    };
    let before = state();
    let page: usize =
        host.read(|tx| tx.one("SELECT rootpage FROM sqlite_schema WHERE name = 'branches'", ()));
    let mut bytes = host.bytes(STORE);
    bytes[(page - 1) * 4096..][..4096].fill(0xff);
    host.write(STORE, bytes);
    assert_eq!(state(), before);
    assert!(host.path("state/store.sqlite.damaged").exists() && before.2 == piece.lines);
}

#[test]
fn a_repair_keeps_the_queues_although_nothing_has_changed_since_the_daily_backup() {
    let host = host();
    host.raise("A");
    backups::write_daily(&host.open().database, &host.config(), clock::wall()).unwrap();
    host.write(STORE, "no database");
    assert_eq!(host.pages(), ["+branch-in-maintenance-mode A"]);
}

#[test]
fn a_repair_raises_no_alarm_that_was_cleared_before_its_branch_was_renamed() {
    let host = host();
    host.raise("A");
    backups::write_daily(&host.open().database, &host.config(), clock::wall()).unwrap();
    host.hear("A", posted(event("A", 2, AlarmState::Cleared)));
    host.rename("A", "NEW");
    host.write(STORE, "no database");
    assert_eq!(host.alarms("NEW"), []);
}

#[test]
fn a_cut_short_backup_in_the_earlier_releases_place_holds_no_change_up() {
    let host = host();
    host.backup();
    host.write("state/store.a.sqlite", &host.bytes("backup")[..10_000]);
    host.revoke("B");
    assert_eq!(host.names(), ["A"]);
}

#[test]
fn with_both_files_damaged_nothing_starts_empty_and_a_restore_mends_them() {
    let host = host();
    let backup = host.backup();
    host.write(STORE, "");
    host.write(CACHE, "");
    let error = host.try_open().err().unwrap();
    assert!(error.to_string().contains("vsup controller restore"), "{error:#}");
    host.restore(backup);
    assert_eq!(host.names(), ["A", "B"]);
}

#[test]
fn a_backup_that_is_copied_over_a_store_brings_no_revoked_box_back() {
    for name in [STORE, "state/store.a.sqlite"] {
        let host = host();
        host.backup();
        host.revoke("B");
        let audit = host.audit("B");
        host.write(name, host.bytes("backup"));
        assert_eq!((host.names(), host.audit("B")), (vec!["A".into()], audit), "{name}");
    }
}

#[test]
fn seven_daily_backups_are_kept_and_no_other_file_is_removed() {
    let host = host();
    host.write("state/backups/by-hand.sqlite", "an operator's");
    let store = host.open();
    let first: WallTime = serde_json::from_str("\"2026-01-01T01:00:00.000Z\"").unwrap();
    for half_days in 0..20 {
        let now = first + Duration::from_secs(half_days * 12 * 3600);
        backups::write_daily(&store.database, &store.config, now).unwrap();
    }
    let files = host.path("state/backups").read_dir().unwrap();
    let mut names: Vec<_> =
        files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    let daily = (4..=10).map(|day| format!("daily-2026-01-{day:02}.sqlite"));
    assert_eq!(names, Vec::from_iter(["by-hand.sqlite".into()].into_iter().chain(daily)));

    let restored = Host::new();
    restored.restore(backups::daily(&store.config).remove(0));
    assert_eq!(restored.enrolment(), host.enrolment());
}
