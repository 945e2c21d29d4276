//! The random faults and operator's orders that a branch gets.

use std::time::Duration;

use vsup_model::change::Plan;
use vsup_model::name::ServiceName;

use super::daemon::Simulation;
use super::rules::{Rule, Verdict, require};
use super::scenario;
use super::scenario::{CONSUMERS, CONTROLLERS, WANS, pick};
use super::schedule::{Due, MINUTE, Part, SECOND};
use crate::branch::{ChangeOrder, Event, Order};

impl Simulation {
    pub fn inject_fault(&mut self) -> Verdict {
        let rng = &mut self.schedule.rng;
        let service = pick(rng, &self.config.services).name.clone();
        // Prefer the controller in use, since faults of the others change little.
        let in_use = self.network.attempt.as_ref().map(|attempt| attempt.route.controller.key().0);
        let controller = in_use.unwrap_or_else(|| pick(rng, &CONTROLLERS).into());
        let wan = pick(rng, &WANS).into();
        let consumer = pick(rng, &CONSUMERS).into();
        match rng.u8(..106) {
            0..8 => {
                let need_was_down = self.schedule.one_in(8);
                self.runs.crash(&mut self.schedule, &service, 0, need_was_down);
            }
            8..16 => self.break_service(Part::Program(service.clone()), &service),
            16..19 => self.break_service(Part::Startup(service.clone()), &service),
            19..22 => self.runs.miss_health_checks(&mut self.schedule, &service),
            22..28 => self.put_out(Part::Controller(controller), 10 * MINUTE),
            28..32 => self.put_out(Part::Esp(controller), 15 * MINUTE),
            32..36 => self.put_out(Part::Receiver(controller), 10 * MINUTE),
            36..39 => self.put_out(Part::Receiver(consumer), 10 * MINUTE),
            39..43 => self.put_out(Part::Wan(wan), 10 * MINUTE),
            43..47 => {
                self.put_out(Part::Reachable, 20 * MINUTE);
                self.schedule.after(0, Due::ProbeReachable);
            }
            47..50 => {
                self.keep();
                self.rules.disk_failed();
                self.put_out(Part::Disk, 20 * MINUTE);
            }
            50..53 => self.put_out(Part::Login, 5 * MINUTE),
            53..57 => self.network.lose_tunnel(&mut self.schedule, 0),
            57..60 => {
                for _ in 0..self.schedule.rng.u8(1..=8) {
                    let delay = self.schedule.delay(20 * SECOND);
                    self.schedule.after(delay, Due::Plain(Event::NetworkGrew));
                }
            }
            60..65 => {
                scenario::edit_config(rng, &mut self.config);
                return self.reload();
            }
            65..70 => return self.change_prerequisites(),
            70..90 => return self.give_order(),
            90..100 => return self.restart_vsup(),
            100.. => {
                let part =
                    pick(rng, &[Part::Program(service.clone()), Part::Wan(wan), Part::Reachable]);
                return self.make_change(part, &service);
            }
        }
        Ok(())
    }

    pub fn reload(&mut self) -> Verdict {
        self.configured = true;
        self.schedule.after(10, Due::ProbeReachable);
        self.tell(vec![Event::Configured(Box::new(self.config.clone()))])?;
        self.tell(vec![self.prerequisites()])
    }

    /// Most changes break something, until they are undone.
    fn make_change(&mut self, part: Part, service: &ServiceName) -> Verdict {
        let within = Duration::from_millis(10 * SECOND + self.schedule.rng.u64(..15 * MINUTE));
        let auto = self.schedule.one_in(2);
        let is_bad = !self.schedule.one_in(3);
        let plan = Plan { paths: Vec::new(), within, undo: None, auto };
        self.order(Order::Change(ChangeOrder::Begin(plan)))?;
        self.change.is_touched =
            self.run_until(MINUTE, |simulation| simulation.rules.changes.is_open())?;
        if self.change.is_touched && is_bad {
            self.change.broken = Some(part.clone());
            self.break_service(part, service);
            self.schedule.after(0, Due::ProbeReachable);
        }
        Ok(())
    }

    fn put_out(&mut self, part: Part, longest: u64) {
        let lasts = SECOND + self.schedule.delay(longest);
        self.note(|| format!("== {part:?} for {lasts} ms"));
        self.schedule.outages.insert(part, self.schedule.now + lasts);
        self.network.notice_outages(&mut self.schedule);
    }

    fn break_service(&mut self, part: Part, service: &ServiceName) {
        self.put_out(part, 15 * MINUTE);
        self.runs.crash(&mut self.schedule, service, 0, false);
    }

    fn change_prerequisites(&mut self) -> Verdict {
        let rng = &mut self.schedule.rng;
        match self.damaged.take() {
            Some(_) => {}
            None if rng.bool() => self.prerequisites = scenario::draw_prerequisites(rng),
            None => self.damaged = Some(scenario::damage(rng, &self.prerequisites)),
        }
        self.tell(vec![self.prerequisites()])
    }

    fn give_order(&mut self) -> Verdict {
        let hold = Duration::from_millis(SECOND + self.schedule.delay(20 * MINUTE));
        let rng = &mut self.schedule.rng;
        let name = scenario::service_name(rng);
        let force = rng.bool();
        let orders = [
            Order::Start(name.clone()),
            Order::Stop(name.clone()),
            Order::Restart(name),
            Order::Enter,
            Order::Leave { force },
            Order::Leave { force },
            Order::Hold(hold),
            Order::Release,
            Order::Drill,
            Order::Change(if force { ChangeOrder::Confirm } else { ChangeOrder::Undo }),
        ];
        let order = pick(rng, &orders);
        self.order(order)
    }

    /// A crash or an upgrade, a power cut, or an orderly stop with or without a reboot.
    fn restart_vsup(&mut self) -> Verdict {
        let orderly = self.schedule.one_in(4);
        let reboot = self.schedule.one_in(2);
        self.keep();
        if orderly {
            self.tell(vec![Event::Shutdown])?;
            let exited = self.run_until(2 * MINUTE, |simulation| simulation.exited)?;
            require!(exited, Rule::Shutdown, "vsup is still running");
            let now = self.now();
            let disk_works = self.disk_works();
            self.state_store.flush(&self.supervisor, now, disk_works);
        }
        self.note(|| format!("== vsup ends; orderly {orderly}, reboot {reboot}"));
        if reboot {
            self.reboot()?;
            self.configured &= !self.schedule.one_in(10);
        } else {
            self.schedule.now += self.schedule.delay(5 * SECOND);
        }
        self.start()
    }
}
