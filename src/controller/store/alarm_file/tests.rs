use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;
use crate::alarm::queue::ConsumerKey;
use crate::model::alarm::{AlarmEvent, Delivery};
use crate::model::policy::Context;
use crate::model::time::{Moment, Now, WallTime};

struct Fixture {
    state: Stored,
    file: AlarmFile,
    position: Option<Position>,
    rng: fastrand::Rng,
    seq: u64,
    _directory: tempfile::TempDir,
}

fn consumer() -> ConsumerKey {
    ConsumerKey("noc".into())
}

impl Fixture {
    fn new(seed: u64) -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let file = AlarmFile::of(&Dirs { state: directory.path().into(), ..Dirs::controller() });
        let (mut state, rng) = (Stored::default(), fastrand::Rng::with_seed(seed));
        state.table.set_consumers(&[consumer()]);
        Self { state, file, position: None, rng, seq: 0, _directory: directory }
    }

    fn with<T>(&mut self, work: impl FnOnce(&mut AlarmTable, &mut Context) -> T) -> T {
        self.seq += 1;
        let now = Now { at: Moment(self.seq * 60_000), wall: WallTime(self.seq as _) };
        work(&mut self.state.table, &mut Context::new(now, &mut self.rng))
    }

    fn receive(&mut self, branch: &str, raised: bool, drill: bool) {
        let event: AlarmEvent = serde_json::from_value(json!({
            "id": format!("event-{}", self.seq), "epoch": "e", "seq": self.seq, "drill": drill,
            "alarm": "branch-in-maintenance-mode", "severity": "critical", "text": "",
            "state": if raised { "raised" } else { "cleared" },
            "branch": branch, "chassis_id": "SN", "time": "2026-01-05T03:12:44.120Z",
        }))
        .unwrap();
        self.with(|table, cx| table.take(cx, event));
    }

    fn deliver(&mut self, outcome: Delivery) {
        self.with(|table, cx| {
            let event = table.next_for(cx, &consumer(), false)?;
            Some(table.delivered(cx, &consumer(), &event.id, outcome))
        });
    }

    fn commit(&mut self) -> Commit {
        let commit = self.state.commit(self.position.take());
        self.position = Some(self.file.write(&commit).unwrap());
        commit
    }

    /// The table in memory and on disk, after one random step and a commit.
    fn step(&mut self, refusals: bool) -> [Value; 2] {
        for _ in 0..self.rng.usize(1..4) {
            let (branch, raised) = (format!("B{}", self.rng.u8(..4)), self.rng.bool());
            match self.rng.u8(..12) {
                0 => drop(self.with(|table, cx| table.clear(cx, &branch, None, "test"))),
                1 => self.state.table.forget(&branch),
                2 => self.receive(&branch, raised, true),
                3 => self.state.unlogged = vec![branch; usize::from(raised)],
                4 if refusals => self.deliver(Delivery::Refused("400".into())),
                4..=6 => self.deliver(Delivery::Accepted),
                _ => self.receive(&branch, raised, false),
            }
        }
        self.commit();
        let stored = self.file.read().unwrap().unwrap();
        [&self.state, &stored].map(|it| json!({"board": it.table, "unlogged": it.unlogged}))
    }
}

#[test]
fn what_is_read_back_is_the_table() {
    for seed in 0..10 {
        let mut fixture = Fixture::new(seed);
        for _ in 0..30 {
            let [live, stored] = fixture.step(false);
            assert_eq!(live, stored, "seed {seed}");
        }
    }
}

/// Refusals are not stored, so a dropped event may come back, but never after its replacement.
#[test]
fn after_refusals_a_consumer_still_gets_the_same_latest_events() {
    let latest_events = |all: Value| -> BTreeMap<_, _> {
        let queued = all["board"]["queues"]["noc"]["owed"].as_array().unwrap();
        queued.iter().map(|event| (event["branch"].to_string(), event["id"].to_string())).collect()
    };
    for seed in 0..10 {
        let mut fixture = Fixture::new(seed);
        for _ in 0..30 {
            let [live, stored] = fixture.step(true).map(latest_events);
            assert_eq!(live, stored, "seed {seed}");
        }
    }
}

#[test]
fn an_alarm_costs_the_same_bytes_however_many_came_before() {
    let mut fixture = Fixture::new(0);
    let mut bytes_for = |branches: std::ops::Range<usize>| {
        let (count, mut bytes, mut rewrites) = (branches.len(), 0, 0);
        for branch in branches {
            fixture.receive(&format!("B{branch}"), true, false);
            bytes += match fixture.commit() {
                Commit::Whole(stored) => WHOLE.seal(&stored).inspect(|_| rewrites += 1),
                Commit::Change(change, _) => CHANGES.seal(&change),
            }
            .unwrap()
            .len();
        }
        assert!(rewrites > 0, "the changes would grow for ever");
        bytes / count
    };
    let (early, late) = (bytes_for(0..500), bytes_for(500..3000));
    assert!(late < 2 * early, "{early} bytes each, then {late}");
}

#[test]
fn samples_open_whole() {
    WHOLE.assert_samples_open_whole::<Stored>();
    CHANGES.assert_samples_open_whole::<Numbered<Changed>>();
}
