use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use vsup_model::heartbeat::{Advice, Answer};
use vsup_model::offer::OfferTag;
use vsup_model::route::Step;
use vsup_model::snapshot::Snapshot;

use super::world::*;
use crate::branch::{Event, Prerequisites};

const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(198, 51, 100, 7));

fn answer(advice: Advice) -> Answer {
    Answer {
        advice: Some(advice),
        cookie: Default::default(),
        offer: OfferTag::of(&1),
        summons: None,
    }
}

fn booted(snapshot: Snapshot, advice: Advice) -> World {
    let snapshot =
        Snapshot { check_in: "4h".parse().ok(), heartbeat: "1m".parse().ok(), ..snapshot };
    let mut world = World::unstarted(APP);
    world.beat_answer = Some((answer(advice), ADDRESS));
    let snapshots = vec![("BRANCH-POSTSTAGING".parse().unwrap(), Arc::new(snapshot))];
    world.tell(Event::Prerequisites(Prerequisites { snapshots, ..Prerequisites::default() }));
    world
}

fn plain(controllers: &[&str]) -> Snapshot {
    Snapshot::clone(&snapshot(controllers, &[]))
}

/// A branch whose check-ins have reached their full interval, and that has just had one.
fn settled() -> World {
    let mut world = booted(plain(&["192.0.2.1"]), Advice::WhenDue);
    world.wait(span("1d"));
    let next = world.status().countdowns.check_in.unwrap();
    world.wait(span(&format!("{}s", next + 1)));
    world
}

fn check_ins_in(world: &mut World, time: &str) -> usize {
    world.log.clear();
    world.wait(span(time));
    world.times("check in").len()
}

#[test]
fn an_idle_branch_beats_each_minute_and_stores_nothing() {
    let mut world = settled();
    let stored = world.supervisor.state().clone();
    world.beats.clear();
    assert_eq!(check_ins_in(&mut world, "3h"), 0);
    assert_eq!(world.beats.len(), 180);
    assert!(world.supervisor.state().is_stored_as(&stored));
    let (_, beat) = world.beats[0];
    assert_eq!((beat.is_healthy, beat.wants_check_in), (true, false));
    assert_eq!(beat.offer, OfferTag::of(&1));
}

#[test]
fn a_busy_controller_holds_the_first_check_in_back_but_no_summons_and_not_for_ever() {
    let mut world = booted(plain(&["192.0.2.1"]), Advice::Later);
    assert_eq!(check_ins_in(&mut world, "3h"), 0);
    assert!(world.beats.iter().all(|(_, beat)| beat.wants_check_in));
    assert_eq!(check_ins_in(&mut world, "62m"), 1);
    let summons = NonZeroU64::new(7);
    world.beat_answer = Some((Answer { summons, ..answer(Advice::Later) }, ADDRESS));
    assert_eq!(check_ins_in(&mut world, "1m"), 1);
}

#[test]
fn the_controller_that_answers_the_beats_is_called_first() {
    let mut world = booted(plain(&["192.0.2.1", "192.0.2.2"]), Advice::WhenDue);
    world.wait(span("1m"));
    let called = world.log.iter().filter_map(|(_, text)| text.strip_prefix("check in at "));
    assert_eq!(Vec::from_iter(called), ["192.0.2.2", "192.0.2.1"]);
}

#[test]
fn a_new_address_brings_one_check_in() {
    let mut world = settled();
    world.beat_answer = Some((answer(Advice::WhenDue), [203, 0, 113, 7].into()));
    assert_eq!(check_ins_in(&mut world, "1m"), 1);
    assert_eq!(check_ins_in(&mut world, "1h"), 0);
}

#[test]
fn check_ins_stand_in_for_beats_that_get_no_answer_and_one_lost_beat_changes_nothing() {
    let mut world = settled();
    let answered = world.beat_answer.take();
    assert_eq!(check_ins_in(&mut world, "1m"), 0);
    world.beat_answer = answered;
    assert_eq!(check_ins_in(&mut world, "10m"), 0);

    let promise = |world: &World| world.check_ins.last().unwrap().2.heartbeat;
    world.beat_answer = None;
    assert_eq!((check_ins_in(&mut world, "2m"), promise(&world)), (1, "15m".parse().ok()));
    assert!(matches!(check_ins_in(&mut world, "1h"), 4 | 5));
    world.beat_answer = answered;
    assert!(check_ins_in(&mut world, "1m") > 0);
    assert_eq!(promise(&world), "1m".parse().ok());
    assert_eq!(check_ins_in(&mut world, "2h"), 0);
}

#[test]
fn after_three_failed_check_ins_the_beats_say_so_until_one_passes() {
    let mut world = booted(plain(&["192.0.2.1"]), Advice::WhenDue);
    world.answers = |_| false;
    let failing_step = |world: &World| world.beats.last().unwrap().1.failing_step;
    world.wait(span("2m"));
    assert_eq!(failing_step(&world), None);
    world.wait(span("5m"));
    assert_eq!(failing_step(&world), Some(Step::Ike));
    world.wait(span("1h"));
    world.log.clear();
    world.wait(span("1h"));
    assert!(world.times("connect").len() < 20, "{:?}", world.log);
    world.answers = |_| true;
    world.wait(span("18m"));
    assert_eq!(failing_step(&world), None);
}

#[test]
fn beats_and_check_ins_share_a_budget() {
    let wan = serde_json::json!({"interface": "wwan0", "metered": "5MB"});
    let wans = vec![serde_json::from_value(wan).unwrap()];
    let mut world = booted(Snapshot { wans, ..plain(&["192.0.2.1"]) }, Advice::WhenDue);
    world.attempt_bytes = 30_000;
    world.wait(span("31d"));
    let spent = world.status().wans[0].month_bytes.unwrap();
    assert!((3_000_000..=5_000_000).contains(&spent), "{spent}");
    assert_eq!(world.check_ins.last().unwrap().2.heartbeat, "352s".parse().ok());
}

#[test]
fn news_that_a_check_in_does_not_bring_is_asked_for_again_less_and_less_often() {
    let usual = answer(Advice::WhenDue);
    let offered = Answer { offer: OfferTag::of(&2), ..usual };
    for news in [Answer { summons: NonZeroU64::new(7), ..usual }, offered] {
        let mut world = settled();
        world.beat_answer = Some((news, ADDRESS));
        assert_eq!(check_ins_in(&mut world, "1m"), 1);
        assert!(matches!(check_ins_in(&mut world, "20m"), 3 | 4), "{:?}", world.log);
        assert!(matches!(check_ins_in(&mut world, "1h"), 3 | 4), "{:?}", world.log);
        world.fetched = Some(news.offer);
        world.beat_answer = Some((Answer { summons: None, ..news }, ADDRESS));
        world.wait(span("17m"));
        assert_eq!(check_ins_in(&mut world, "2h"), 0);
    }
}

#[test]
fn routine_check_ins_leave_a_small_budgets_overdraft_to_a_summons() {
    let wan = serde_json::json!({"interface": "wwan0", "metered": "2MB"});
    let wans = vec![serde_json::from_value(wan).unwrap()];
    let mut world = booted(Snapshot { wans, ..plain(&["192.0.2.1"]) }, Advice::WhenDue);
    world.attempt_bytes = 30_000;
    for id in 1..=5 {
        world.beat_answer = Some((answer(Advice::WhenDue), ADDRESS));
        world.wait(span("9d"));
        let summons = NonZeroU64::new(id);
        world.beat_answer = Some((Answer { summons, ..answer(Advice::WhenDue) }, ADDRESS));
        assert!(check_ins_in(&mut world, "15m") > 0);
    }
}
