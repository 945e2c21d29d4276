//! Three alarm tables share a model of the database, and are cut off from it at random.

mod corrections;

use std::collections::BTreeMap;

use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;

use super::alarm_table::event;
use crate::policy::alarm_table::AlarmTable;
use crate::policy::sharing::{Mirror, QueueChanges, SharedRecord, key};

#[derive(Clone, Copy, Default, PartialEq)]
enum Link {
    #[default]
    Up,
    /// The database has ended the connection, and the controller has yet to notice.
    Lost,
    Down,
}

#[derive(Default)]
struct Controller {
    table: AlarmTable,
    mirror: Mirror,
    revision: usize,
    link: Link,
    /// As it believes.
    has_lock: bool,
    in_flight: Option<AlarmEvent>,
}

#[derive(Default)]
struct Fleet {
    controllers: [Controller; 3],
    records: BTreeMap<String, (usize, SharedRecord)>,
    revision: usize,
    queue: Vec<AlarmEvent>,
    taken: Vec<AlarmEvent>,
    consumed: Vec<AlarmEvent>,
    /// The consumer gets active alarms again, as Alertmanager does.
    repeats: bool,
    /// It drops an id that it has seen.
    drops: bool,
    is_revoked: bool,
}

fn consumer() -> ConsumerKey {
    ConsumerKey("webhook".into())
}

impl Controller {
    fn go_offline(&mut self) {
        (self.link, self.has_lock) = (Link::Down, false);
        self.table.correct_merged();
    }
}

impl Fleet {
    fn new() -> Self {
        let mut fleet = Self::default();
        fleet.controllers.iter_mut().for_each(|it| it.table.set_consumers(&[consumer()], &[]));
        fleet
    }

    fn exchange(&mut self, at: usize) {
        let changes = self.exchange_unanswered(at);
        self.controllers[at].mirror.stored(&changes);
    }

    /// The steps of `fleet::session`, in its order, up to the commit.
    fn exchange_unanswered(&mut self, at: usize) -> QueueChanges {
        let is_free = !self.controllers.iter().any(|it| it.has_lock && it.link == Link::Up);
        let Controller { table, mirror, revision, link, has_lock, .. } = &mut self.controllers[at];
        if std::mem::take(link) != Link::Up {
            *has_lock = false;
            table.doubt(&consumer(), mirror);
            table.contest_unsettled([&*mirror].into_iter());
        }
        *has_lock |= is_free;
        let listed: Vec<_> = self.queue.iter().map(key).collect();
        let fetched =
            self.queue.iter().filter(|it| *has_lock && !mirror.has(key(it))).cloned().collect();
        for (name, (_, record)) in self.records.iter().filter(|(_, (it, _))| it > revision) {
            table.merge(name, record.clone(), !self.is_revoked);
        }
        table.follow_queue(&consumer(), mirror, &listed, fetched);
        table.correct_merged();
        let changes = table.queue_changes(&consumer(), mirror);
        self.revision += 1;
        *revision = self.revision;
        let records = table.take_unshared(WallTime(0)).into_iter();
        self.records.extend(records.map(|(name, it)| (name, (self.revision, it))));
        self.queue.retain(|it| !changes.removed.contains(&key(it)));
        self.queue.extend(changes.added.iter().filter(|it| !listed.contains(&key(it))).cloned());
        table.take_changes();
        changes
    }

    fn take(&mut self, cx: &mut Context, at: usize, event: AlarmEvent) {
        self.controllers[at].table.take(cx, event);
        self.controllers[at].table.take_changes();
    }

    fn take_next(&mut self, cx: &mut Context, at: usize) {
        let seq = self.taken.len() as u64 + 1;
        let event = event(seq, if seq % 2 == 1 { "raised" } else { "cleared" });
        self.taken.push(event.clone());
        self.take(cx, at, event);
    }

    fn begin_delivery(&mut self, cx: &mut Context, at: usize) {
        let Controller { table, link, has_lock, in_flight, .. } = &mut self.controllers[at];
        if in_flight.is_none() && (*has_lock || *link == Link::Down) {
            table.repeat_for(cx, &consumer(), |_| self.repeats);
            *in_flight = table.next_for(cx, &consumer());
        }
    }

    fn end_delivery(&mut self, cx: &mut Context, at: usize) {
        let Controller { table, has_lock, in_flight, .. } = &mut self.controllers[at];
        let Some(event) = in_flight.take() else { return };
        table.accepted(cx, &consumer(), &event, *has_lock);
        if !self.drops || self.consumed.iter().all(|it| it.id != event.id) {
            self.consumed.push(event);
        }
    }

    fn deliver(&mut self, cx: &mut Context, at: usize) {
        self.begin_delivery(cx, at);
        self.end_delivery(cx, at);
    }

    fn fault(&mut self, cx: &mut Context, at: usize) {
        let controller = &mut self.controllers[at];
        match cx.rng.u8(..7) {
            0 | 1 => controller.go_offline(),
            2 if controller.link == Link::Up => controller.link = Link::Lost,
            // It cannot reach the consumer, and leaves the lock to another.
            3 if controller.link == Link::Up && controller.in_flight.is_none() => {
                self.exchange(at);
                self.controllers[at].has_lock = false;
            }
            // An acknowledgement was lost, so the branch sends its event to another.
            4 => self.taken.last().cloned().into_iter().for_each(|event| self.take(cx, at, event)),
            // The database is slow, so an event is acknowledged before it is shared.
            5 => self.take_next(cx, at),
            6 => {
                self.exchange_unanswered(at);
                self.controllers[at].go_offline();
            }
            _ => {}
        }
    }
}

fn run(seed: u64, has_faults: bool) -> Fleet {
    let (repeats, drops) = (has_faults && seed % 3 == 2, has_faults && seed % 3 == 1);
    let (mut fleet, mut rng) =
        (Fleet { repeats, drops, ..Fleet::new() }, fastrand::Rng::with_seed(seed));
    // A fault near the end is the likeliest to leave the consumer wrong.
    let busy = rng.u64(10..60);
    let mut calm = 0;
    for step in 0..1000 {
        let (at, choice) = (rng.usize(..3), rng.u8(..12));
        let now = Now { at: Moment(step * 20_000), wall: WallTime(step as i64 * 20_000) };
        let cx = &mut Context::new(now, &mut rng);
        let is_up = fleet.controllers[at].link == Link::Up;
        match choice {
            _ if step >= busy => {
                let at = step as usize % 3;
                fleet.exchange(at);
                fleet.deliver(cx, at);
                let is_idle = |it: &Controller| it.table.undelivered(&consumer()) == 0;
                let is_calm = fleet.queue.is_empty() && fleet.controllers.iter().all(is_idle);
                calm = if is_calm { calm + 1 } else { 0 };
            }
            0 | 1 => {
                fleet.take_next(cx, at);
                // It is acknowledged only after that, and the branch sends no other until then.
                if is_up {
                    fleet.exchange(at);
                }
                if !has_faults {
                    (0..3).for_each(|at| fleet.exchange(at));
                }
            }
            2..5 if has_faults => fleet.fault(cx, at),
            5 => fleet.begin_delivery(cx, at),
            6..9 => fleet.deliver(cx, at),
            9 | 10 if !is_up => {}
            _ => fleet.exchange(at),
        }
        if calm == 9 {
            return fleet;
        }
    }
    panic!("seed {seed}: the queues never drain");
}

#[test]
fn with_no_fault_a_consumer_gets_each_event_once_and_in_order() {
    for seed in 0..200 {
        let Fleet { taken, consumed, .. } = run(seed, false);
        assert_eq!(consumed, taken, "seed {seed}");
    }
}

#[test]
fn after_any_cuts_each_event_has_arrived_and_all_agree_on_the_last() {
    for seed in vsup_testing::seeds(0..3000) {
        let Fleet { controllers, taken, consumed, .. } = run(seed, true);
        assert!(taken.iter().all(|it| consumed.contains(it)), "seed {seed}");
        assert_eq!(
            consumed.last().map(|it| it.state),
            taken.last().map(|it| it.state),
            "seed {seed}"
        );
        for controller in controllers {
            let newest = controller.table.branches().get("BRANCH1").and_then(|it| it.newest());
            assert_eq!(newest, taken.last(), "seed {seed}");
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

#[test]
fn a_consumer_that_asks_for_a_pause_is_not_handed_to_another_controller() {
    let (mut fleet, mut rng) = (Fleet::new(), fastrand::Rng::with_seed(1));
    let cx = &mut Context::new(Now { at: Moment(0), wall: WallTime(0) }, &mut rng);
    fleet.take_next(cx, 0);
    let table = &mut fleet.controllers[0].table;
    let pause = Delivery::Deferred("429".into(), std::time::Duration::from_secs(60));
    let is_failing = [pause, Delivery::Failed("refused".into())].map(|outcome| {
        table.reset_backoff(&consumer());
        let event = table.next_for(cx, &consumer()).unwrap();
        table.delivered(cx, &consumer(), &event.id, outcome);
        table.queues()[&consumer()].is_failing()
    });
    assert_eq!(is_failing, [false, true]);
}

#[test]
fn of_two_migrated_states_the_later_stands_whatever_their_ids() {
    // A store that was never shared has no `taken`, and a reboot starts a new epoch.
    let record = |seq, state, since| {
        let event = AlarmEvent { epoch: format!("boot {seq}"), ..event(seq, state) };
        let latest = serde_json::json!({"event": event, "since": WallTime(since)});
        let record =
            serde_json::json!({"kept": {"alarms": {"branch-in-maintenance-mode": latest}}});
        serde_json::from_value::<SharedRecord>(record).unwrap()
    };
    for (early, late) in [(1, 2), (2, 1)] {
        let mut table = AlarmTable::default();
        table.merge("BRANCH1", record(late, "cleared", 2000), true);
        table.merge("BRANCH1", record(early, "raised", 1000), true);
        assert_eq!(table.branches()["BRANCH1"].active().count(), 0);
    }
}
