use std::sync::Arc;

use vsup_model::alarm::{AlarmEvent, Delivery};
use vsup_model::route::Step;
use vsup_model::time::{Moment, Now, WallTime};

use crate::context::Context;
use crate::rounds::{AttemptId, Command, InitiatorReport, TunnelEvent};
use crate::upstream::{Action, Event, Upstream};

/// A hub with two controllers, 192.0.2.1 and 192.0.2.2.
struct Hub {
    policy: Upstream,
    attempt: AttemptId,
}

impl Hub {
    fn connected() -> Self {
        let controller = |address| {
            serde_json::json!({"address": address, "id": "staging@example.net",
                "subnets": ["10.255.0.0/24"], "alarm_url": "http://10.255.0.1/"})
        };
        let snapshot = serde_json::json!({
            "branch": "HUB1", "chassis_id": "SN-H", "id": "hub1@example.net", "wans": [],
            "credential": {"psk": "00"}, "proposals": {},
            "controllers": (["192.0.2.1", "192.0.2.2"].map(controller)),
        });
        let snapshot = Arc::new(serde_json::from_value(snapshot).unwrap());
        let mut hub = Self { policy: Upstream::default(), attempt: AttemptId::default() };
        hub.policy.configure("S".parse().unwrap(), snapshot, Vec::new());
        assert_eq!(hub.tell(0, Event::Tick), ["connect 192.0.2.1"]);
        assert_eq!(hub.up(0), ["resend 0"]);
        hub
    }

    fn tell(&mut self, second: u64, event: Event) -> Vec<String> {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut cx = Context::new(Now { at: Moment(second * 1000), wall: WallTime(0) }, &mut rng);
        self.policy.handle(&mut cx, event);
        let told = cx.actions.into_iter().filter_map(|action| match action {
            Action::Tunnel(Command::Connect(attempt)) => {
                let crate::rounds::Attempt { id, route, .. } = *attempt;
                self.attempt = id;
                Some(format!("connect {}", route.controller.address))
            }
            Action::Resend(clears) => Some(format!("resend {}", clears.len())),
            _ => None,
        });
        told.collect()
    }

    fn up(&mut self, second: u64) -> Vec<String> {
        let up = TunnelEvent::Up([10, 255, 64, 1].into());
        self.tell(second, Event::Initiator(InitiatorReport::Tunnel(self.attempt, up)))
    }

    fn relayed(&mut self, second: u64, state: &str, outcome: Delivery) -> Vec<String> {
        let event = serde_json::json!({"id": state, "epoch": "e", "seq": 1,
            "alarm": "branch-in-maintenance-mode", "state": state, "severity": "critical",
            "branch": "SPOKE", "chassis_id": "SN-S", "time": WallTime(0), "text": ""});
        let event: AlarmEvent = serde_json::from_value(event).unwrap();
        self.tell(second, Event::Relayed(Box::new(event), outcome))
    }
}

#[test]
fn a_hub_leaves_a_tunnel_that_carries_no_alarm_for_three_minutes() {
    let mut hub = Hub::connected();
    hub.relayed(100, "raised", Delivery::Failed("timed out".into()));
    assert_eq!(hub.tell(279, Event::Tick), [""; 0]);
    assert_eq!(hub.tell(280, Event::Tick), ["connect 192.0.2.2"]);
}

#[test]
fn a_hub_goes_back_to_a_controller_that_has_missed_a_clear() {
    let mut hub = Hub::connected();
    hub.relayed(1, "raised", Delivery::Accepted);
    let lost = InitiatorReport::Tunnel(hub.attempt, TunnelEvent::Down(Step::Tunnel.failed("lost")));
    assert_eq!(hub.tell(2, Event::Initiator(lost)), ["connect 192.0.2.2"]);
    hub.up(2);
    hub.relayed(3, "raised", Delivery::Accepted);
    assert_eq!(hub.tell(1000, Event::Tick), [""; 0]);
    assert_eq!(hub.relayed(1001, "cleared", Delivery::Accepted), ["connect 192.0.2.1"]);
    assert_eq!(hub.up(1001), ["resend 1"]);
    hub.relayed(1002, "cleared", Delivery::Accepted);
    assert_eq!(hub.tell(9000, Event::Tick), [""; 0]);
}
