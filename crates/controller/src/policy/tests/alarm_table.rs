use vsup_model::alarm::AlarmEvent;
use vsup_model::login::{Key, Server};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::context::Context;

use crate::policy::alarm_table::{AlarmTable, Update};

/// For each event and its second of arrival, whether it changes the alarm table.
fn changes(arrivals: &[(&AlarmEvent, u64)]) -> Vec<bool> {
    let mut table = AlarmTable::default();
    let mut rng = fastrand::Rng::with_seed(1);
    let take = |&(event, second): &(&AlarmEvent, u64)| {
        let mut cx = Context::new(Now { at: Moment(second * 1000), wall: WallTime(0) }, &mut rng);
        matches!(table.take(&mut cx, event.clone()), Update::Alarm)
    };
    arrivals.iter().map(take).collect()
}

pub fn event(seq: u64, state: &str) -> AlarmEvent {
    let event = serde_json::json!({"id": seq.to_string(), "epoch": "e", "seq": seq,
        "alarm": "branch-in-maintenance-mode", "state": state, "severity": "critical",
        "branch": "BRANCH1", "chassis_id": "SN-0042", "time": WallTime(0), "text": ""});
    serde_json::from_value(event).unwrap()
}

#[test]
fn a_replayed_raise_is_ignored_unless_the_branch_keeps_sending_it() {
    let raise = &event(1, "raised");
    let clear = &event(2, "cleared");

    let replays = [(raise, 0), (clear, 1), (raise, 100), (clear, 101), (raise, 200), (clear, 201)];
    assert_eq!(changes(&replays), [true, true, false, false, false, false]);
    let forgot = [(raise, 0), (clear, 1), (raise, 100), (raise, 150), (raise, 200), (clear, 300)];
    assert_eq!(changes(&forgot), [true, true, false, true, false, true]);
}

#[test]
fn a_resent_raise_brings_a_new_login_and_a_replay_does_not() {
    let mut table = AlarmTable::default();
    let mut rng = fastrand::Rng::with_seed(1);
    let host_key: Key =
        format!("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI{}", "A".repeat(43)).parse().unwrap();
    let port_after = |(seq, state, port): (u64, &str, u64)| {
        let login = Some(Server { port: port.try_into().unwrap(), host_key: host_key.clone() });
        let mut cx = Context::new(Now { at: Moment(0), wall: WallTime(0) }, &mut rng);
        table.take(&mut cx, AlarmEvent { login, ..event(seq, state) });
        table.branches()["BRANCH1"].login.as_ref().unwrap().port.get()
    };
    let news = [(1, "raised", 1), (2, "cleared", 2), (3, "raised", 3), (3, "raised", 4)];
    let replays = [(1, "raised", 1), (2, "cleared", 2)];
    let ports: Vec<_> = news.into_iter().chain(replays).map(port_after).collect();
    assert_eq!(ports, [1, 2, 3, 4, 4, 4]);
}
