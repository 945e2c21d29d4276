//! Three alarm tables share a model of the database, and are cut off from it at random.

use std::collections::{BTreeMap, HashSet};

use super::alarm_table::event;
use crate::alarm::queue::ConsumerKey;
use crate::controller::policy::alarm_table::AlarmTable;
use crate::controller::policy::sharing::{Mirror, SharedRecord, key};
use crate::model::alarm::{AlarmEvent, Delivery};
use crate::model::policy::Context;
use crate::model::time::{Moment, Now, WallTime};

#[derive(Default)]
struct Controller {
    table: AlarmTable,
    mirror: Mirror,
    revision: usize,
    is_cut_off: bool,
}

#[derive(Default)]
struct Fleet {
    controllers: [Controller; 3],
    /// The one that has the consumer's lock.
    sender: usize,
    records: BTreeMap<String, (usize, SharedRecord)>,
    revision: usize,
    queue: Vec<AlarmEvent>,
    taken: Vec<AlarmEvent>,
    consumed: Vec<AlarmEvent>,
    /// The consumer gets active alarms again, as Alertmanager does. Others drop an id that they have seen.
    repeats: bool,
    dropped: usize,
}

fn consumer() -> ConsumerKey {
    ConsumerKey("webhook".into())
}

impl Fleet {
    fn exchange(&mut self, at: usize) {
        let Controller { table, mirror, revision, is_cut_off } = &mut self.controllers[at];
        if std::mem::take(is_cut_off) {
            table.doubt(&consumer(), mirror);
        }
        let listed: HashSet<_> = self.queue.iter().map(key).collect();
        let new = self.queue.iter().filter(|it| !mirror.has(key(it)));
        let fetched = (at == self.sender).then(|| new.cloned().collect());
        for (name, (_, record)) in self.records.iter().filter(|(_, (it, _))| it > revision) {
            table.merge(name, record.clone(), true);
        }
        table.follow_queue(&consumer(), mirror, &listed, fetched);
        let changes = table.queue_changes(&consumer(), mirror);
        self.revision += 1;
        *revision = self.revision;
        let records = table.take_unshared(WallTime(0)).into_iter();
        self.records.extend(records.map(|(name, it)| (name, (self.revision, it))));
        self.queue.retain(|it| !changes.removed.contains(&key(it)));
        self.queue.extend(changes.added.iter().filter(|it| !listed.contains(&key(it))).cloned());
        mirror.stored(&changes);
        table.take_changes();
    }

    fn deliver(&mut self, cx: &mut Context, at: usize) {
        let Controller { table, is_cut_off, .. } = &mut self.controllers[at];
        if (*is_cut_off || at == self.sender)
            && let Some(event) = (
                table.repeat_for(cx, &consumer(), |_| self.repeats),
                table.next_for(cx, &consumer()),
            )
                .1
        {
            table.delivered(cx, &consumer(), &event.id, Delivery::Accepted);
            table.note_sent(cx.wall, &event);
            if self.repeats || !self.consumed.contains(&event) {
                self.consumed.push(event);
            } else {
                self.dropped += 1;
            }
        }
    }
}

/// With `has_faults`, controllers are cut off or hear late, and the sender changes.
fn run(seed: u64, has_faults: bool) -> Fleet {
    let (mut fleet, mut rng) = (
        Fleet { repeats: has_faults && seed % 2 == 1, ..Fleet::default() },
        fastrand::Rng::with_seed(seed),
    );
    fleet.controllers.iter_mut().for_each(|it| it.table.set_consumers(&[consumer()], &[]));
    for step in 0..150 {
        let (at, choice) = (rng.usize(..3), rng.u8(..10));
        let now = Now { at: Moment(step * 20_000), wall: WallTime(step as i64 * 20_000) };
        let cx = &mut Context::new(now, &mut rng);
        match choice {
            _ if step >= 50 => (0..3).for_each(|at| (fleet.exchange(at), fleet.deliver(cx, at)).1),
            0 | 1 => {
                let seq = fleet.taken.len() as u64 + 1;
                fleet.taken.push(event(seq, if seq % 2 == 1 { "raised" } else { "cleared" }));
                fleet.controllers[at].table.take(cx, fleet.taken[seq as usize - 1].clone());
                fleet.controllers[at].table.take_changes();
                // It is acknowledged only after that, and the branch sends no other until then.
                if !fleet.controllers[at].is_cut_off {
                    fleet.exchange(at);
                }
                if !has_faults {
                    (0..3).for_each(|at| fleet.exchange(at));
                }
            }
            2 if has_faults => fleet.controllers[at].is_cut_off = true,
            3 if has_faults => {
                fleet.sender = at;
                fleet.exchange(at);
            }
            4..7 => fleet.deliver(cx, at),
            7 | 8 if fleet.controllers[at].is_cut_off => {}
            _ => fleet.exchange(at),
        }
    }
    fleet
}

#[test]
fn with_no_fault_a_consumer_gets_each_event_once_and_in_order() {
    for seed in 0..50 {
        let Fleet { taken, consumed, dropped, .. } = run(seed, false);
        assert_eq!((consumed, dropped), (taken, 0), "seed {seed}");
    }
}

#[test]
fn after_any_cuts_each_event_has_arrived_and_all_agree_on_the_last() {
    for seed in crate::model::tests::seeds(3000..4000) {
        let Fleet { controllers, taken, consumed, queue, .. } = run(seed, true);
        assert!(queue.is_empty() && taken.iter().all(|it| consumed.contains(it)), "seed {seed}");
        assert_eq!(
            consumed.last().map(|it| it.state),
            taken.last().map(|it| it.state),
            "seed {seed}"
        );
        for controller in controllers {
            assert_eq!(
                controller.table.branches()["BRANCH1"].newest(),
                taken.last(),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_rename_that_is_heard_late_spares_a_new_branch_of_the_old_name() {
    let (mut fleet, mut rng) = (Fleet::default(), fastrand::Rng::with_seed(1));
    let cx = &mut Context::new(Now { at: Moment(0), wall: WallTime(0) }, &mut rng);
    fleet.controllers[0].table.take(cx, event(2, "cleared"));
    fleet.controllers[1].table.take(cx, event(1, "raised"));
    fleet.exchange(1);
    fleet.controllers[0].table.rename("BRANCH1", "OLD");
    [0, 1].into_iter().for_each(|at| fleet.exchange(at));
    assert_eq!(fleet.controllers[1].table.branches()["BRANCH1"].active().count(), 1);
}
