//! WANs, charon, controllers and consumers: how attempts and deliveries turn out.

use std::net::IpAddr;

use vsup_model::alarm::Delivery;
use vsup_model::route::{Route, Step};

use super::schedule::{Due, Part, SECOND, Schedule};
use crate::branch::alarms::Destination;
use crate::branch::{Access, AttemptId, Event, TunnelEvent};
use crate::rounds;

pub struct Attempt {
    pub id: AttemptId,
    pub route: Route,
    pub access: Access,
    pub address: Option<IpAddr>,
}

#[derive(Default)]
pub struct Network {
    pub attempt: Option<Attempt>,
    /// If set, every other route is silent. The host's routes lead over this route's WAN.
    pub only_route: Option<Route>,
    /// Attempts do not hang, and answers are not lost.
    pub calm: bool,
}

impl Network {
    pub fn connect(&mut self, schedule: &mut Schedule, attempt: rounds::Attempt) {
        let rounds::Attempt { id, route, access, rivals, .. } = attempt;
        self.end_attempt(schedule);
        let wan_outage = route.wan.as_ref().map(|wan| Part::Wan(wan.to_string()));
        let wan_outage = wan_outage.and_then(|part| schedule.outage(&part));
        let rival = rivals.into_iter().find(|(_, rival)| self.answers(schedule, rival));
        if let Some(left) = wan_outage {
            schedule.after(left, Due::Plain(Event::WanReady));
        }
        // Even a working route may be slower than one tried in parallel. A parallel route may also
        // ignore probes.
        let is_silent = !self.answers(schedule, &route);
        let is_overtaken = if is_silent { !schedule.one_in(5) } else { schedule.one_in(10) };
        if is_overtaken && let Some((after, rival)) = rival {
            let event = TunnelEvent::Overtaken(rival.into(), Step::Ike.failed("no answer"));
            let takes = after.as_millis() as u64 + 250 + schedule.delay(3 * SECOND);
            schedule.after(takes, Due::Tunnel(event));
        } else {
            self.dial(schedule, &route);
        }
        self.attempt = Some(Attempt { id, route, access, address: None });
    }

    fn dial(&self, schedule: &mut Schedule, route: &Route) {
        let down = |step: Step| Due::Tunnel(TunnelEvent::Down(step.failed("no answer")));
        if route.wan.as_ref().is_some_and(|wan| schedule.is_out(Part::Wan(wan.to_string()))) {
            schedule.after(10 * SECOND, down(Step::Wan));
        } else if !self.answers(schedule, route) {
            let takes = if self.calm || !schedule.one_in(4) { 10 * SECOND } else { SECOND };
            schedule.after(takes, down(Step::Ike));
        } else if self.calm || !schedule.one_in(20) {
            let address = IpAddr::from([10, 255, 1, schedule.rng.u8(1..=2)]);
            let takes = 20 + schedule.delay(3 * SECOND);
            schedule.after(takes, Due::Tunnel(TunnelEvent::Up(address)));
        }
    }

    /// Ends the attempt, and cancels any delivery through its tunnel and any unfinished
    /// `Disconnect`.
    pub fn end_attempt(&mut self, schedule: &mut Schedule) {
        self.attempt = None;
        let cut_short = schedule.cancel(|due| {
            matches!(
                due,
                Due::Tunnel(_)
                    | Due::Plain(Event::Disconnected)
                    | Due::Plain(Event::Delivered { to: Destination::Controller(_), .. })
            )
        });
        for due in cut_short {
            if let Due::Plain(Event::Delivered { to, id, .. }) = due {
                let outcome = Delivery::Failed("the tunnel was lost".into());
                schedule.after(0, Due::Plain(Event::Delivered { to, id, outcome }));
            }
        }
    }

    pub fn disconnect(&mut self, schedule: &mut Schedule) {
        self.end_attempt(schedule);
        let takes = schedule.delay(3 * SECOND);
        schedule.after(takes, Due::Plain(Event::Disconnected));
    }

    pub fn lose_tunnel(&self, schedule: &mut Schedule, delay: u64) {
        if self.attempt.is_some() {
            schedule.after(delay, Due::Tunnel(TunnelEvent::Down(Step::Tunnel.failed("lost"))));
        }
    }

    /// Dead peer detection finds a tunnel whose path has gone.
    pub fn notice_outages(&self, schedule: &mut Schedule) {
        if self.attempt.as_ref().is_some_and(|attempt| !self.answers(schedule, &attempt.route)) {
            self.lose_tunnel(schedule, 45 * SECOND);
        }
    }

    pub fn happen(&mut self, schedule: &mut Schedule, event: TunnelEvent) -> Option<Event> {
        let attempt = self.attempt.as_mut()?;
        let id = attempt.id;
        match &event {
            TunnelEvent::Overtaken(winner, _) => {
                attempt.route = (**winner).clone();
                self.dial(schedule, winner);
            }
            TunnelEvent::Up(address) => attempt.address = Some(*address),
            TunnelEvent::Down(_) => self.end_attempt(schedule),
            TunnelEvent::Busy | TunnelEvent::HostWan(_) | TunnelEvent::Heard => {}
        }
        Some(Event::Tunnel(id, event))
    }

    /// Simulates a delivery. Returns whether the receiver accepted the event, which may differ from
    /// the answer that the branch gets.
    pub fn send(&self, schedule: &mut Schedule, to: &Destination, id: &str) -> bool {
        let (name, has_path) = match to {
            Destination::Consumer(key) => (&key.0, true),
            Destination::Controller(key) => (
                &key.0,
                self.working_address(schedule).is_some()
                    && !schedule.is_out(Part::Esp(key.0.clone())),
            ),
        };
        let quick = 1 + schedule.delay(SECOND);
        let timeout = 10 * SECOND;
        let failed = |why: &str| Delivery::Failed(why.into());
        let (taken, takes, outcome) = if !has_path {
            (false, timeout, failed("timed out"))
        } else if schedule.is_out(Part::Receiver(name.clone())) {
            if matches!(to, Destination::Controller(_)) {
                schedule.after(quick, Due::Tunnel(TunnelEvent::Heard));
            }
            let refuses = schedule.one_in(10);
            (false, quick, if refuses { Delivery::Refused("400".into()) } else { failed("503") })
        } else if !self.calm && schedule.one_in(10) {
            (true, timeout, failed("the answer was lost"))
        } else {
            (true, quick, Delivery::Accepted)
        };
        let answer = Event::Delivered { to: to.clone(), id: id.to_owned(), outcome };
        schedule.after(takes, Due::Plain(answer));
        taken
    }

    /// The management IP, if the tunnel's path is really there.
    pub fn working_address(&self, schedule: &Schedule) -> Option<IpAddr> {
        self.attempt.as_ref().filter(|attempt| self.answers(schedule, &attempt.route))?.address
    }

    fn answers(&self, schedule: &Schedule, route: &Route) -> bool {
        let chosen = self.only_route.as_ref().is_none_or(|only| {
            (&only.name, &only.controller) == (&route.name, &route.controller)
                && (route.wan.is_none() || route.wan == only.wan)
        });
        chosen
            && !schedule.is_out(Part::Controller(route.controller.key().0))
            && route.wan.as_ref().is_none_or(|wan| !schedule.is_out(Part::Wan(wan.to_string())))
    }
}
