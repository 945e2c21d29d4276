//! The course of one seed: faults, perhaps a rescue, and the recovery.

use vsup_model::alarm::Alarm;
use vsup_model::route::Route;
use vsup_model::status::{Mode, ServiceState, TunnelState};

use super::daemon::Simulation;
use super::rules::{Rule, Verdict, require};
use super::scenario::pick;
use super::schedule::{Due, HOUR, MINUTE, Part};
use crate::branch::Order;

impl Simulation {
    pub fn play(&mut self) -> Verdict {
        self.start()?;
        for _ in 0..self.schedule.rng.u8(5..30) {
            let pause = self.schedule.delay(4 * MINUTE);
            self.run_until(pause, |_| false)?;
            self.inject_fault()?;
        }
        self.end_faults()?;
        if self.schedule.one_in(3) {
            self.await_rescue()?;
            self.end_faults()?;
        }
        self.await_recovery()
    }

    /// Repairs every fault, and cancels the operator's orders that never expire.
    fn end_faults(&mut self) -> Verdict {
        self.note(|| "== faults end".into());
        self.schedule.outages.clear();
        self.network.calm = true;
        self.network.only_route = None;
        self.schedule.after(0, Due::ProbeReachable);
        if self.damaged.take().is_some() || !self.configured {
            self.reload()?;
        }
        if !self.schedule.one_in(8) {
            self.order(Order::Release)?;
        }
        for name in self.rules.services.stopped_by_operator() {
            self.order(Order::Start(name))?;
        }
        Ok(())
    }

    /// Checks that the rescue succeeds when a critical service stays broken and only one route
    /// works.
    fn await_rescue(&mut self) -> Verdict {
        let Some(service) = self.config.services.iter().find(|service| service.critical) else {
            return Ok(());
        };
        let service = service.name.clone();
        let rng = &mut self.schedule.rng;
        let (name, snapshot) = pick(rng, &self.prerequisites.snapshots);
        let controller = pick(rng, &snapshot.controllers);
        let key = controller.key();
        let wan = rng.choice(&snapshot.wans).cloned();
        let route = Route { name, snapshot, controller, wan };
        self.note(|| format!("== {service} stays broken, and only {route} answers"));
        self.network.only_route = Some(route);
        self.network.notice_outages(&mut self.schedule);
        self.schedule.outages.insert(Part::Startup(service.clone()), u64::MAX);
        self.order(Order::Release)?;
        self.order(Order::Restart(service))?;
        let rescued = self.run_until(HOUR, |simulation| {
            let address = simulation.network.working_address(&simulation.schedule);
            address.is_some() && simulation.rules.alarms.login_address(&key) == address
        })?;
        require!(rescued, Rule::Rescue, "{} has no address to log in to", key.0);
        Ok(())
    }

    fn await_recovery(&mut self) -> Verdict {
        let settled = |simulation: &Self| {
            let status = &simulation.status;
            (status.mode, status.tunnel.state) == (Mode::Normal, TunnelState::Off)
                && simulation.rules.changes.is_over()
                && status.alarms.undelivered == 0
                && status.services.iter().all(|service| {
                    matches!(service.state, ServiceState::Running | ServiceState::Done)
                })
        };
        // Wait long enough for what was already on its way to happen.
        self.run_until(MINUTE, |_| false)?;
        self.run_until(3 * HOUR, settled)?;
        let is_ready =
            |simulation: &Self| !simulation.status.alarms.active.contains(&Alarm::RescueNotReady);
        if settled(self) && !is_ready(self) {
            // Only a drill that passes clears the alarm of one that failed.
            self.order(Order::Drill)?;
            self.run_until(3 * HOUR, |simulation| settled(simulation) && is_ready(simulation))?;
        }
        let mut lasting = Vec::new();
        if self.status.alarms.active.contains(&Alarm::RolledBack) {
            require!(self.rules.alarms.rollback_is_told, Rule::RollbackTold, "no controller knows");
            // A day of re-sends takes long to play, so only a few seeds wait for the clear.
            if self.schedule.one_in(30) {
                self.run_until(24 * HOUR, |simulation| simulation.status.alarms.active.is_empty())?;
                self.run_until(HOUR, settled)?;
            } else {
                lasting.push(Alarm::RolledBack);
            }
        }
        let status = &self.status;
        require!(settled(self) && status.alarms.active == lasting, Rule::Recovery, "{status:?}");
        self.rules.alarms.require_all_cleared(&lasting)
    }
}
