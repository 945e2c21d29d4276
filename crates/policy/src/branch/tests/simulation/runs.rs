//! Simulated service processes, and the events that the daemon would report for them.

use std::collections::BTreeMap;

use vsup_model::failure::{Exit, Failure, Health};
use vsup_model::name::ServiceName;
use vsup_model::time::Moment;

use super::schedule::{Due, Part, SECOND, Schedule};
use crate::branch::ServiceEvent;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Ready(Moment),
    Ending,
}

#[derive(Default)]
pub struct Runs(BTreeMap<ServiceName, Stage>);

impl Runs {
    pub fn start(&mut self, schedule: &mut Schedule, name: &ServiceName) {
        self.0.insert(name.clone(), Stage::Starting);
        let ready_in = schedule.delay(5 * SECOND);
        if !schedule.is_out(Part::Startup(name.clone())) {
            schedule.after(ready_in, Due::Service(name.clone(), ServiceEvent::Ready));
        }
        if schedule.is_out(Part::Program(name.clone())) {
            let lifetime = 1 + schedule.delay(8 * SECOND);
            self.crash(schedule, name, lifetime, false);
        }
    }

    /// A process that hangs while stopping is killed after ten seconds.
    pub fn stop(&mut self, schedule: &mut Schedule, name: &ServiceName) {
        if self.is_alive(name) {
            let takes = if schedule.one_in(8) { 10 * SECOND } else { schedule.delay(SECOND) };
            self.end(schedule, name, takes);
        }
    }

    pub fn crash(
        &self,
        schedule: &mut Schedule,
        name: &ServiceName,
        delay: u64,
        need_was_down: bool,
    ) {
        if self.is_alive(name) {
            let failure = Failure::Exited(Exit::Signal(9));
            let failed = ServiceEvent::Failed { failure, need_was_down };
            schedule.after(delay, Due::Service(name.clone(), failed));
        }
    }

    /// A few missed health checks, and then a good one.
    pub fn miss_health_checks(&self, schedule: &mut Schedule, name: &ServiceName) {
        if matches!(self.0.get(name), Some(Stage::Ready(_))) {
            let misses = vec![Health::Miss("refused".into()); schedule.rng.usize(1..=4)];
            for (health, turn) in misses.into_iter().chain([Health::Good]).zip(0..) {
                let probed = Due::Service(name.clone(), ServiceEvent::Probed(health));
                schedule.after(turn * 10 * SECOND, probed);
            }
        }
    }

    pub fn happen(
        &mut self,
        schedule: &mut Schedule,
        now: Moment,
        name: &ServiceName,
        event: &ServiceEvent,
    ) {
        match event {
            ServiceEvent::Ready => drop(self.0.insert(name.clone(), Stage::Ready(now))),
            ServiceEvent::Failed { .. } => {
                let takes = schedule.delay(SECOND / 2);
                self.end(schedule, name, takes);
            }
            ServiceEvent::Gone => drop(self.0.remove(name)),
            _ => {}
        }
    }

    /// The processes that a restarted vsup finds, and when each became ready. Some have died while
    /// vsup was down.
    pub fn adopt(&mut self, schedule: &mut Schedule) -> Vec<(ServiceName, Option<Moment>)> {
        let mut found = Vec::new();
        for (name, stage) in self.0.clone() {
            let mut ready_since = None;
            let stage = if schedule.one_in(8) { Stage::Ending } else { stage };
            match stage {
                Stage::Starting => self.start(schedule, &name),
                Stage::Ready(since) => {
                    ready_since = Some(since);
                    schedule.after(0, Due::Service(name.clone(), ServiceEvent::Ready));
                    if schedule.is_out(Part::Program(name.clone())) {
                        self.crash(schedule, &name, SECOND, false);
                    }
                }
                Stage::Ending => {
                    let takes = schedule.delay(10 * SECOND);
                    self.end(schedule, &name, takes);
                }
            }
            found.push((name, ready_since));
        }
        found
    }

    pub fn stop_unknown(&mut self, schedule: &mut Schedule, name: &ServiceName) {
        self.0.remove(name);
        schedule.cancel(|due| matches!(due, Due::Service(other, _) if other == name));
    }

    fn is_alive(&self, name: &ServiceName) -> bool {
        self.0.get(name).is_some_and(|stage| *stage != Stage::Ending)
    }

    fn end(&mut self, schedule: &mut Schedule, name: &ServiceName, takes: u64) {
        self.stop_unknown(schedule, name);
        self.0.insert(name.clone(), Stage::Ending);
        schedule.after(takes, Due::Service(name.clone(), ServiceEvent::Gone));
    }
}
