//! Decides which services start and stop, and which failures count towards maintenance mode.

mod report;
mod service;
mod unit;
mod unit_view;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use report::Obstacle;
pub use service::History;
use service::{Phase, Supervised};
use vsup_model::config::service::Service;
use vsup_model::failure::Failure;
use vsup_model::journal::{Entry, Kind};
use vsup_model::name::ServiceName;
use vsup_model::status::ServiceStatus;
use vsup_model::time::Moment;

use super::{Action, Context, ServiceEvent};

#[derive(Debug, Default)]
pub struct Services {
    /// Every service, each after the services that it needs. Services removed from the config come
    /// last.
    all: Vec<Supervised>,
    index: HashMap<ServiceName, usize>,
    booting: bool,
}

/// A service failure that counts towards entering maintenance mode.
#[derive(Debug)]
pub struct Counted {
    pub service: ServiceName,
    pub failure: Failure,
}

/// Conditions of the whole branch that may keep a service from starting: an operator's maintenance
/// hold, and the tunnel's use of the WAN.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gates {
    pub hold: bool,
    pub tunnel_has_wan: bool,
}

/// The combined state of the services that have `owns_wan` set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    None,
    Down {
        due: bool,
        urgent: bool,
    },
    /// At least one service that owns the WAN is starting or stopping, or systemd has not reported
    /// on it yet.
    Busy,
    Ready {
        since: Moment,
    },
}

impl Services {
    /// Applies a new list of services, and restarts only those that changed.
    pub fn configure(&mut self, specs: &[Arc<Service>]) {
        let mut old: Vec<_> = std::mem::take(&mut self.all).into_iter().map(Some).collect();
        self.all.reserve_exact(specs.len());
        for spec in specs {
            let known = self.index.get(&spec.name).and_then(|at| old.get_mut(*at)?.take());
            // If the service's config names a different systemd unit, or none, forget the old unit
            // without stopping it.
            let known = known
                .filter(|service| service.unit.is_none() || service.spec.unit() == spec.unit());
            let mut service =
                known.unwrap_or_else(|| Supervised::new(spec.clone(), History::default()));
            let has_changed = service.spec.run() != spec.run();
            service.spec = spec.clone();
            service.removed = false;
            if has_changed {
                service.request_stop();
                // Reset the backoff, because the new config may fix the service's failure.
                service.history.retry_at = None;
                service.history.streak = 0;
                if service.is_down() {
                    service.gone();
                }
            }
            self.all.push(service);
        }
        for mut service in old.into_iter().flatten() {
            if service.is_down() || service.unit.is_some() {
                continue;
            }
            service.removed = true;
            service.request_stop();
            self.all.push(service);
        }
        self.link();
        // After a config change, a running service may need one that is not ready. Ask such a
        // service to stop now, before one of its timers expires and counts as a failure.
        self.stop_dependents();
    }

    pub fn wait_for_boot(&mut self, booting: bool) {
        self.booting = booting;
    }

    pub fn restore(&mut self, name: &ServiceName, history: History) {
        if let Some(service) = self.find_mut(name) {
            service.history = history;
        }
    }

    pub fn adopt(
        &mut self,
        now: Moment,
        name: &ServiceName,
        ready_since: Option<Moment>,
        pid: Option<i32>,
    ) {
        if let Some(service) = self.find_mut(name) {
            service.pid = pid;
            service.has_run = true;
            service.may_have_missed_ready =
                ready_since.is_none() && service.spec.run().is_some_and(|run| run.notifies());
            // Clear the backoff only for a ready service. One that had failed and was being cleaned
            // up keeps its backoff.
            if ready_since.is_some() {
                service.history.retry_at = None;
            }
            service.phase = match ready_since {
                Some(since) => Phase::Ready { since, proven: false },
                None => Phase::Starting { since: now },
            };
            if service.history.stopped_by_operator {
                service.request_stop();
            }
        }
    }

    pub fn handle(
        &mut self,
        cx: &mut Context,
        name: &ServiceName,
        event: ServiceEvent,
    ) -> Option<Counted> {
        let at = *self.index.get(name)?;
        let service = self.all.get_mut(at)?;
        match event {
            ServiceEvent::Spawned(pid) => service.pid = Some(pid),
            ServiceEvent::Ready => service.became_ready(cx.now),
            ServiceEvent::Failed { failure, need_was_down } => {
                return self.fail(cx, at, failure, need_was_down);
            }
            ServiceEvent::Probed(health) => {
                let failure = service.probed(health)?;
                return self.fail(cx, at, failure, false);
            }
            ServiceEvent::Notified(notice) => service.notified(cx.now, notice),
            ServiceEvent::Unit(report) => {
                service.follow_unit(cx.now, report);
                self.stop_dependents();
            }
            ServiceEvent::Gone if service.removed => {
                self.all.remove(at);
                self.link();
            }
            ServiceEvent::Gone => {
                service.gone();
                self.stop_dependents();
            }
        }
        None
    }

    pub fn expire(&mut self, cx: &mut Context) -> Vec<Counted> {
        let mut counted = Vec::new();
        for at in 0..self.all.len() {
            if let Some(service) = self.all.get_mut(at)
                && let Some(failure) = service.expire(cx)
            {
                counted.extend(self.fail(cx, at, failure, false));
            }
        }
        counted
    }

    /// Stops each service whose stop is pending, once its dependents are down and no service
    /// ordered `after` it is still stopping.
    pub fn stop_pending(&mut self, cx: &mut Context) {
        self.stop_dependents();
        for at in 0..self.all.len() {
            let free = self.all.get(at).is_some_and(|service| {
                service.phase == Phase::StopPending
                    && self.at_indices(&service.dependents).all(Supervised::is_at_rest)
                    && !self.at_indices(&service.followers).any(Supervised::is_stopping)
            });
            if free && let Some(service) = self.all.get_mut(at) {
                service.stop(cx);
            }
        }
    }

    pub fn start_due(&mut self, cx: &mut Context, gates: Gates) {
        let awaited = self.awaited(gates);
        for at in 0..self.all.len() {
            let Some(service) = self.all.get(at) else { continue };
            let is_free = self.obstacle(service, gates, &awaited).is_none();
            // systemd's own restart would ignore vsup's holds, WAN sharing, dependencies and file
            // guards. If any of those applies, vsup stops the unit and restarts it itself.
            let takes_over = service.restarts_itself()
                && (!is_free
                    || service.urgent
                    || service.history.stopped_by_operator
                    || !service.spec.guards().is_empty());
            let is_due = self.is_due(cx, service) && is_free;
            match self.all.get_mut(at) {
                Some(service) if takes_over => service.stop(cx),
                Some(service) if is_due => service.start(cx),
                Some(_) | None => {}
            }
        }
    }

    /// Carries out an operator's order to start a service. Marks the service, and every service
    /// that it needs, to start without waiting for a backoff.
    pub fn order_start(&mut self, name: &ServiceName) -> Result<(), String> {
        let mut wanted = vec![false; self.all.len()];
        let target = self.position(name)?;
        for (at, service) in self.all.iter_mut().enumerate().rev() {
            let is_needed =
                service.dependents.iter().any(|dependent| wanted.get(*dependent) == Some(&true));
            if at == target || is_needed {
                service.history.stopped_by_operator = false;
                service.urgent = !service.is_live();
                if let Some(flag) = wanted.get_mut(at) {
                    *flag = true;
                }
            }
        }
        Ok(())
    }

    pub fn order_stop(&mut self, name: &ServiceName) -> Result<(), String> {
        self.position(name)?;
        if let Some(service) = self.find_mut(name) {
            service.stay_stopped();
            service.request_stop();
        }
        Ok(())
    }

    pub fn order_restart(&mut self, name: &ServiceName) -> Result<(), String> {
        self.order_stop(name)?;
        self.order_start(name)
    }

    /// Stops the services that vsup runs itself. systemd units are left running.
    pub fn stop_all(&mut self) {
        for service in &mut self.all {
            if service.unit.take().is_some() {
                service.phase = Phase::Unknown;
            }
            service.request_stop();
        }
    }

    /// Returns the named service's settings and main pid, or an error if the service is not ready.
    pub fn running(&self, name: &ServiceName) -> Result<(Arc<Service>, Option<i32>), String> {
        let service = self.all.get(self.position(name)?).filter(|service| service.is_ready());
        let service = service.ok_or_else(|| format!("{name} is not running"))?;
        Ok((service.spec.clone(), service.pid))
    }

    /// Whether a service with `owns_wan` is still waiting for systemd's first report on its unit.
    pub fn awaits_owner_report(&self) -> bool {
        self.all.iter().any(|service| service.spec.owns_wan && service.awaits_report())
    }

    pub fn stop_owners(&mut self) {
        for owner in self.all.iter_mut().filter(|service| service.spec.owns_wan) {
            owner.request_stop();
        }
        // Stop the dependents at once, so that no service starts while a dependency is about to
        // stop.
        self.stop_dependents();
    }

    pub fn end_backoff(&mut self, now: Moment) {
        for service in &mut self.all {
            service.history.retry_at = service.history.retry_at.map(|at| at.min(now));
            service.network_grew = matches!(service.phase, Phase::Starting { .. });
        }
    }

    pub fn critical(&self) -> impl Iterator<Item = &Supervised> {
        self.all.iter().filter(|service| service.counted)
    }

    pub fn unready_critical(&self) -> impl Iterator<Item = &Supervised> {
        self.critical().filter(|service| !service.is_ready())
    }

    /// The names of the services that are still starting, have failed recently, or miss health
    /// checks. Leaves out a service that an operator has stopped or that is turned off in systemd,
    /// and every service that needs such a one, directly or indirectly.
    pub fn failing(&self) -> Vec<ServiceName> {
        let mut is_held_back = Vec::new();
        let mut failing = Vec::new();
        for service in &self.all {
            let is_held = service.history.stopped_by_operator
                || service.off().is_some()
                || service.needs.iter().any(|at| is_held_back.get(*at) == Some(&true));
            let is_troubled = matches!(service.phase, Phase::Starting { .. })
                || service.run.misses > 0
                || service.history.streak > 0;
            if is_troubled && !service.removed && !is_held && !service.is_resting() {
                failing.push(service.spec.name.clone());
            }
            is_held_back.push(is_held);
        }
        failing
    }

    pub fn all_ready(&self) -> bool {
        self.all.iter().all(Supervised::is_ready)
    }

    pub fn all_down(&self) -> bool {
        self.all.iter().all(Supervised::is_at_rest)
    }

    /// Whether the service is stopping, or waiting to stop.
    pub fn is_changing(&self, name: &ServiceName) -> bool {
        self.index.get(name).and_then(|at| self.all.get(*at)).is_some_and(Supervised::is_stopping)
    }

    /// The main pids of the services that `name` depends on.
    pub fn needed_pids(&self, name: &ServiceName) -> Vec<i32> {
        let service = self.index.get(name).and_then(|at| self.all.get(*at));
        let needs = service.map_or(&[][..], |service| &service.needs);
        self.at_indices(needs).filter_map(|need| need.pid).collect()
    }

    pub fn owners(&self, cx: &mut Context) -> Owners {
        let mut owners = Owners::None;
        for owner in self.all.iter().filter(|service| service.spec.owns_wan) {
            let due = self.is_due(cx, owner);
            let urgent = due && owner.urgent;
            owners = match (owners, owner.phase) {
                (Owners::Busy, _) => Owners::Busy,
                _ if owner.awaits_report() => Owners::Busy,
                (_, Phase::Starting { .. } | Phase::StopPending | Phase::Stopping) => Owners::Busy,
                (Owners::Ready { since: other }, Phase::Ready { since, .. }) => {
                    Owners::Ready { since: since.max(other) }
                }
                (Owners::None | Owners::Down { .. }, Phase::Ready { since, .. })
                | (Owners::Ready { since }, Phase::Down | Phase::Unknown) => {
                    Owners::Ready { since }
                }
                (Owners::None, Phase::Down | Phase::Unknown) => Owners::Down { due, urgent },
                (
                    Owners::Down { due: any_due, urgent: any_urgent },
                    Phase::Down | Phase::Unknown,
                ) => Owners::Down { due: due || any_due, urgent: urgent || any_urgent },
            };
        }
        owners
    }

    pub fn histories(&self) -> BTreeMap<ServiceName, History> {
        let eventful = self.all.iter().filter(|service| service.history != History::default());
        eventful.map(|service| (service.spec.name.clone(), service.history.clone())).collect()
    }

    pub fn status(&self, now: Moment, gates: Gates) -> Vec<ServiceStatus> {
        let awaited = self.awaited(gates);
        self.all
            .iter()
            .map(|service| service.status(now, self.obstacle(service, gates, &awaited)))
            .collect()
    }

    fn fail(
        &mut self,
        cx: &mut Context,
        at: usize,
        failure: Failure,
        need_was_down: bool,
    ) -> Option<Counted> {
        let service = self.all.get_mut(at).filter(|service| service.is_live())?;
        service.fail(cx, &failure);
        let exemption = if need_was_down {
            Some("a need was down")
        } else if !service.counted {
            Some("not critical")
        } else if service.may_have_missed_ready && failure == Failure::StartTimeout {
            Some("vsup may have missed its READY=1")
        } else {
            None
        };
        let name = service.spec.name.clone();
        let text = match exemption {
            None => format!("{name} failed: {failure}"),
            Some(exemption) => format!("{name} failed: {failure} (not counted: {exemption})"),
        };
        let invocation = service.unit.as_ref().and_then(|unit| unit.invocation.clone());
        let entry = Entry::new(cx.wall, Kind::Failure, text).about(&name);
        cx.act(Action::Record(Entry { invocation, ..entry }));
        // Ask the services that need the failed one to stop at once. A service that has been asked
        // to stop cannot fail, so one fault is not counted several times.
        self.stop_dependents();
        exemption.is_none().then_some(Counted { service: name, failure })
    }

    fn stop_dependents(&mut self) {
        for at in 0..self.all.len() {
            // A dependency that systemd has not reported on yet (`Unknown`) does not count as down.
            let lacking = self.all.get(at).is_some_and(|service| {
                self.at_indices(&service.needs)
                    .any(|need| !need.is_ready() && need.phase != Phase::Unknown)
            });
            if lacking && let Some(service) = self.all.get_mut(at) {
                service.request_stop();
            }
        }
    }

    fn is_due(&self, cx: &mut Context, service: &Supervised) -> bool {
        service.is_down()
            && !service.restarts_itself()
            && !service.history.stopped_by_operator
            && (service.urgent || service.off().is_none())
            && !self.awaits_boot(service)
            && self.unready_need(service).is_none()
            && (service.urgent || service.history.retry_at.is_none_or(|at| cx.reached(at)))
    }

    fn obstacle<'a>(
        &'a self,
        service: &'a Supervised,
        gates: Gates,
        awaited: &[bool],
    ) -> Option<Obstacle<'a>> {
        if self.awaits_boot(service) {
            return Some(Obstacle::Boot);
        }
        if let Some(need) = self.unready_need(service) {
            return Some(Obstacle::Need(&need.spec.name));
        }
        if let Some(why) = Self::pause_reason(service, gates) {
            return Some(Obstacle::Pause(why));
        }
        if service.urgent {
            return None;
        }
        let earlier = service.after.iter().find(|at| awaited.get(**at) == Some(&true))?;
        Some(Obstacle::After(&self.all.get(*earlier)?.spec.name))
    }

    /// For each service, whether the services that list it under `after` should wait for it. They
    /// wait if it is not ready yet, is expected to become ready, and has not failed recently.
    fn awaited(&self, gates: Gates) -> Vec<bool> {
        let mut awaited = Vec::with_capacity(self.all.len());
        for service in &self.all {
            let is_coming = |at: &usize| {
                awaited.get(*at) == Some(&true)
                    || self.all.get(*at).is_some_and(|need| need.is_ready())
            };
            let is_awaited = match service.phase {
                Phase::Ready { .. } => false,
                Phase::Unknown => service.awaits_report(),
                Phase::Down if Self::pause_reason(service, gates).is_some() => false,
                Phase::Down | Phase::Starting { .. } | Phase::StopPending | Phase::Stopping => {
                    service.history.streak == 0
                        && !service.history.stopped_by_operator
                        && !service.restarts_itself()
                        && service.off().is_none()
                        && service.needs.iter().all(is_coming)
                }
            };
            awaited.push(is_awaited);
        }
        awaited
    }

    /// Whether the service's start must wait for the boot to finish. A start ordered by an operator
    /// does not wait, nor does a restart.
    fn awaits_boot(&self, service: &Supervised) -> bool {
        self.booting && !service.has_run && !service.urgent && !service.restarts_itself()
    }

    fn pause_reason(service: &Supervised, gates: Gates) -> Option<&'static str> {
        let retry = service.history.retry_at.is_some() && !service.urgent;
        if gates.hold && service.counted && retry {
            Some("paused by the hold")
        } else if gates.tunnel_has_wan && service.spec.owns_wan {
            Some("the tunnel has the WAN")
        } else {
            None
        }
    }

    fn unready_need<'a>(&'a self, service: &'a Supervised) -> Option<&'a Supervised> {
        self.at_indices(&service.needs).find(|need| !need.is_ready())
    }

    fn at_indices<'a>(&'a self, indices: &'a [usize]) -> impl Iterator<Item = &'a Supervised> {
        indices.iter().filter_map(|at| self.all.get(*at))
    }

    fn find_mut(&mut self, name: &ServiceName) -> Option<&mut Supervised> {
        self.all.get_mut(*self.index.get(name)?)
    }

    fn position(&self, name: &ServiceName) -> Result<usize, String> {
        let at = self.index.get(name).copied();
        at.filter(|at| self.all.get(*at).is_some_and(|service| !service.removed))
            .ok_or_else(|| format!("there is no service `{name}`; `vsup status` lists them"))
    }

    fn link(&mut self) {
        let names = self.all.iter().map(|service| service.spec.name.clone());
        self.index = names.zip(0..).collect();
        for service in &mut self.all {
            let find = |names: &[ServiceName]| {
                names.iter().filter_map(|name| self.index.get(name).copied()).collect()
            };
            service.needs = find(&service.spec.needs);
            service.after = find(&service.spec.after);
            service.dependents.clear();
            service.followers.clear();
            service.counted = service.spec.critical && !service.removed;
        }
        for at in (0..self.all.len()).rev() {
            let Some(service) = self.all.get(at) else { continue };
            let needs = service.needs.clone();
            let counted = service.counted;
            // Ignore `after` for a service removed from the config, because together with the new
            // config it could form an ordering cycle.
            let after = if service.removed { Vec::new() } else { service.after.clone() };
            for earlier in after {
                if let Some(earlier) = self.all.get_mut(earlier) {
                    earlier.followers.push(at);
                }
            }
            for need in needs {
                if let Some(need) = self.all.get_mut(need) {
                    need.dependents.push(at);
                    need.counted |= counted;
                }
            }
        }
    }
}
