//! Orders of events that the seeds draw too seldom, or cannot draw.

use vsup_model::alarm::Alarm;
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::alarm_queue::ConsumerKey;
use vsup_policy::context::Context;

use super::{Controller, Fleet, consumer, event};
use crate::policy::alarm_table::Subject;

type Step = fn(&mut Fleet, &mut Context);

const SETTLE: Step =
    |fleet, cx| (0..3).for_each(|at| (fleet.exchange(at), fleet.deliver(cx, at)).0);
/// Controller 0 takes a raise and the lock, and sends nothing yet.
const RAISE: Step = |fleet, cx| (fleet.take_next(cx, 0), fleet.exchange(0)).0;
const SHARE: Step = |fleet, _| (0..3).for_each(|at| fleet.exchange(at));

/// The states that a consumer which drops known ids gets about `BRANCH1`.
fn consumed(steps: &[Step]) -> Vec<String> {
    consumed_by(Fleet { drops: true, ..Fleet::new() }, steps)
}

fn consumed_by(mut fleet: Fleet, steps: &[Step]) -> Vec<String> {
    let mut rng = fastrand::Rng::with_seed(1);
    for (step, time) in [steps, &[SETTLE; 6]].concat().into_iter().zip(0..) {
        step(&mut fleet, &mut Context::new(Now { at: Moment(0), wall: WallTime(time) }, &mut rng));
    }
    fleet
        .consumed
        .iter()
        .filter(|it| it.branch == "BRANCH1")
        .map(|it| it.state.to_string())
        .collect()
}

#[test]
fn a_clear_that_went_out_ahead_of_its_raise_is_sent_again() {
    let was_shared_unknowingly = consumed(&[
        RAISE,
        |fleet, cx| fleet.take_next(cx, 1),
        |fleet, _| (fleet.exchange_unanswered(1), fleet.controllers[1].go_offline()).1,
        |fleet, cx| fleet.deliver(cx, 1),
    ]);
    let was_taken_twice = consumed(&[
        RAISE,
        |fleet, _| fleet.controllers.iter_mut().for_each(Controller::go_offline),
        |fleet, cx| (fleet.take_next(cx, 1), fleet.deliver(cx, 1)).0,
        |fleet, cx| fleet.deliver(cx, 0),
        |fleet, cx| (fleet.take(cx, 0, event(2, "cleared")), fleet.deliver(cx, 0)).0,
    ]);
    assert_eq!([was_shared_unknowingly, was_taken_twice], [["cleared", "raised", "cleared"]; 2]);
}

#[test]
fn a_slow_delivery_that_outlasts_the_lock_is_followed_by_the_latest_state() {
    let consumed = consumed_by(
        Fleet::new(),
        &[
            RAISE,
            |fleet, cx| (fleet.begin_delivery(cx, 0), fleet.controllers[0].go_offline()).1,
            |fleet, _| [1, 0].into_iter().for_each(|at| fleet.exchange(at)),
            |fleet, cx| (fleet.take_next(cx, 0), fleet.exchange(0), fleet.exchange(1)).0,
            |fleet, cx| (0..2).for_each(|_| fleet.deliver(cx, 1)),
            |fleet, cx| (fleet.end_delivery(cx, 0), fleet.exchange(1)).0,
        ],
    );
    assert_eq!(consumed, ["raised", "cleared", "raised", "cleared"]);
}

#[test]
fn a_clock_that_is_ahead_hides_no_late_raise() {
    let consumed = consumed(&[RAISE, |fleet, cx| {
        cx.wall = WallTime(1000);
        fleet.controllers[1].go_offline();
        fleet.take_next(cx, 1);
        fleet.deliver(cx, 1);
        fleet.exchange(1);
    }]);
    assert_eq!(consumed, ["cleared", "raised", "cleared"]);
}

#[test]
fn a_backlog_keeps_its_order_when_the_lock_is_handed_over() {
    let consumed = consumed(&[
        RAISE,
        |fleet, cx| (fleet.take_next(cx, 1), fleet.exchange(1)).0,
        |fleet, _| (fleet.controllers[0].has_lock = false, fleet.exchange(1)).1,
    ]);
    assert_eq!(consumed, ["raised", "cleared"]);
}

#[test]
fn a_raise_that_is_sent_alone_is_cleared_if_the_branch_has_lost_its_name_meanwhile() {
    let revoke: Step =
        |fleet, _| (fleet.is_revoked = true, fleet.controllers[0].table.forget("BRANCH1")).1;
    let rename: Step =
        |fleet, _| fleet.controllers.iter_mut().for_each(|it| it.table.rename("BRANCH1", "SHOP"));
    let sent_at_once: Step = |fleet, cx| fleet.deliver(cx, 1);
    for (loss, sending) in [(revoke, sent_at_once), (rename, sent_at_once), (revoke, |_, _| {})] {
        let consumed = consumed(&[
            SHARE,
            |fleet, cx| (fleet.controllers[1].go_offline(), fleet.take_next(cx, 1)).1,
            sending,
            loss,
        ]);
        assert_eq!(consumed, ["raised", "cleared"]);
    }
}

#[test]
fn a_late_raise_is_cleared_although_the_latest_clear_is_withheld() {
    fn raise(fleet: &mut Fleet, cx: &mut Context, at: usize, is_withheld: bool) {
        let labels = &Default::default();
        let about = Subject { name: "BRANCH1", chassis_id: "", management_ip: None, labels };
        fleet.controllers[at].table.raise(cx, about, Alarm::Silent, String::new(), is_withheld);
    }
    let consumed = consumed(&[
        SHARE,
        |fleet, cx| (raise(fleet, cx, 1, false), fleet.controllers[1].go_offline()).1,
        |fleet, cx| raise(fleet, cx, 0, true),
        |fleet, cx| _ = fleet.controllers[0].table.clear(cx, "BRANCH1", |_| true, "it is back"),
        |fleet, cx| fleet.deliver(cx, 1),
    ]);
    assert_eq!(consumed, ["raised", "cleared"]);
}

#[test]
fn a_returning_controller_corrects_to_no_state_that_is_over() {
    let consumed = consumed(&[
        RAISE,
        |fleet, cx| (fleet.take_next(cx, 0), fleet.exchange(0)).0,
        |fleet, cx| (fleet.deliver(cx, 0), fleet.controllers[0].go_offline()).1,
        |fleet, cx| (fleet.exchange(1), fleet.take_next(cx, 1)).0,
        |fleet, cx| (0..3).for_each(|_| fleet.deliver(cx, 1)),
        |fleet, _| fleet.exchange(1),
    ]);
    assert_eq!(consumed.iter().filter(|it| *it == "cleared").count(), 1, "{consumed:?}");
}

#[test]
fn only_the_consumer_that_had_an_outdated_event_gets_a_correction() {
    fn syslog() -> ConsumerKey {
        ConsumerKey("syslog".into())
    }
    let consumed = consumed(&[
        |fleet, _| fleet.controllers[0].table.set_consumers(&[consumer(), syslog()], &[]),
        |fleet, cx| (fleet.controllers[0].go_offline(), fleet.take_next(cx, 0)).1,
        |fleet, cx| fleet.take_next(cx, 0),
        |fleet, cx| (0..4).for_each(|_| fleet.deliver(cx, 0)),
        |fleet, _| assert_eq!(fleet.controllers[0].table.undelivered(&syslog()), 2),
    ]);
    assert_eq!(consumed, ["raised", "cleared", "cleared"]);
}
