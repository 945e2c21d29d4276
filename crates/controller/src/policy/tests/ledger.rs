//! Which of a branch's events change its ledger.

use vsup_model::alarm::AlarmEvent;
use vsup_model::alarm::AlarmState::{Cleared, Raised};
use vsup_model::login::{Key, Server};
use vsup_model::time::{Moment, Now, WallTime};
use vsup_policy::context::Context;

use crate::policy::ledger::{Ledger, Subject, Timing, Update};
use crate::policy::record::BranchRecord;
use crate::store::tests::event;

fn empty_ledger() -> Ledger {
    Ledger::new(Subject::default(), BranchRecord::default(), Default::default())
}

fn take(ledger: &mut Ledger, event: AlarmEvent, second: i64) -> Update {
    let now = Now { at: Moment(0), wall: WallTime(second * 1000) };
    ledger.take(&mut Context::new(now, &mut fastrand::Rng::with_seed(1)), event, Timing::Fresh)
}

/// For each event and its second of arrival, whether it is news for the consumers.
fn changes(arrivals: &[(&AlarmEvent, i64)]) -> Vec<bool> {
    let mut ledger = empty_ledger();
    let is_news = |&(event, second): &(&AlarmEvent, i64)| {
        take(&mut ledger, event.clone(), second) == Update::Alarm
    };
    arrivals.iter().map(is_news).collect()
}

#[test]
fn a_replayed_raise_is_ignored_unless_the_branch_keeps_sending_it() {
    let raise = &event("A", 1, Raised);
    let clear = &event("A", 2, Cleared);

    let replays = [(raise, 0), (clear, 1), (raise, 100), (clear, 101), (raise, 200), (clear, 201)];
    assert_eq!(changes(&replays), [true, true, false, false, false, false]);
    let forgot = [(raise, 0), (clear, 1), (raise, 100), (raise, 150), (raise, 200), (clear, 300)];
    assert_eq!(changes(&forgot), [true, true, false, true, false, true]);
}

#[test]
fn a_resent_raise_brings_a_new_login_and_a_replay_does_not() {
    let mut ledger = empty_ledger();
    let host_key: Key =
        format!("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI{}", "A".repeat(43)).parse().unwrap();
    let port_after = |(seq, state, port): (u64, _, u64)| {
        let login = Some(Server {
            port: port.try_into().unwrap(),
            host_key: host_key.clone(),
            operators: false,
        });
        take(&mut ledger, AlarmEvent { login, ..event("A", seq, state) }, 0);
        ledger.record.login.as_ref().unwrap().port.get()
    };
    let news = [(1, Raised, 1), (2, Cleared, 2), (3, Raised, 3), (3, Raised, 4)];
    let replays = [(1, Raised, 1), (2, Cleared, 2)];
    let ports: Vec<_> = news.into_iter().chain(replays).map(port_after).collect();
    assert_eq!(ports, [1, 2, 3, 4, 4, 4]);
}
