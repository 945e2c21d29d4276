use vsup_model::alarm::AlarmState;
use vsup_model::login::{LoginState, Trial};
use vsup_model::route::Step;

use super::world::*;
use crate::branch::Order;

fn drilled(login: Option<Trial>) -> World {
    let mut world = World::new(APP);
    world.login = login;
    world.order(Order::Drill);
    world.wait(span("10s"));
    world
}

/// The step that failed, the state of the login, and whether there is a warning.
fn verdict(world: &World) -> (Option<Step>, LoginState, bool) {
    let report = world.status().last_drill.unwrap();
    (report.failure.map(|error| error.step), report.login.unwrap(), report.warning.is_some())
}

#[test]
fn only_a_rescue_login_that_fails_fails_the_drill() {
    for (trial, expected) in [
        (Trial::Shell, (None, LoginState::Proven, false)),
        (Trial::Failed("no shell".into()), (Some(Step::Login), LoginState::Blocked, false)),
        (Trial::BoxAnswers, (None, LoginState::Unproven, true)),
        (Trial::BoxBlocked("refused".into()), (None, LoginState::Blocked, true)),
    ] {
        assert_eq!(verdict(&drilled(Some(trial))), expected);
    }
}

#[test]
fn a_tunnel_that_is_lost_during_each_login_fails_the_drill() {
    let mut world = drilled(None);
    world.lose_tunnel();
    world.wait(span("10s"));
    assert_eq!(world.status().last_drill, None);
    world.lose_tunnel();
    assert_eq!(verdict(&world), (Some(Step::Tunnel), LoginState::Blocked, false));
}

#[test]
fn one_slow_login_fails_no_drill() {
    let mut world = drilled(None);
    world.login = Some(Trial::Shell);
    world.end_login(Trial::Failed("no shell within 20 s".into()));
    world.wait(span("10s"));
    assert_eq!(verdict(&world), (None, LoginState::Proven, false));
    assert!(world.sent.iter().all(|(_, event)| event.state == AlarmState::Cleared));
}
