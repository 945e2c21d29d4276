//! When a service may start or stop, when it must, and which failures count.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use vsup_model::config::service::Service;
use vsup_model::failure::Health;
use vsup_model::name::ServiceName;
use vsup_model::time::Moment;

use super::{Facts, MINUTE, Rule, Verdict, require};
use crate::branch::{Action, ServiceEvent};

#[derive(Default)]
pub struct Services {
    all: BTreeMap<ServiceName, Watched>,
    network_events: Vec<Moment>,
}

struct Watched {
    spec: Arc<Service>,
    listed: bool,
    run: Option<Run>,
    stopped_by_operator: bool,
    /// An operator's `start` is still to be carried out.
    ordered: bool,
    streak: u32,
    retry: Option<Retry>,
}

struct Run {
    began: Moment,
    ready_at: Option<Moment>,
    misses: u32,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Wanted,
    Unwanted,
    Failed,
    Stopping,
}

#[derive(Clone, Copy, Debug)]
struct Retry {
    earliest: Moment,
    latest: Moment,
    /// The latest allowed retry if vsup restarts. A restarted vsup forgets a network change that
    /// the rate limit had delayed.
    latest_after_restart: Moment,
}

/// The services with `owns_wan`.
#[derive(Clone, Copy, Default)]
pub struct Owners {
    pub exist: bool,
    pub running: bool,
    pub ordered: bool,
}

impl Watched {
    fn wanted_run(&mut self) -> Option<&mut Run> {
        self.run.as_mut().filter(|run| run.fate == Fate::Wanted)
    }

    fn is_ready(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.fate == Fate::Wanted && run.ready_at.is_some())
    }

    fn give_up(&mut self) {
        if let Some(run) = self.wanted_run() {
            run.fate = Fate::Unwanted;
        }
    }

    fn forget_backoff(&mut self) {
        self.streak = 0;
        self.retry = None;
    }
}

impl Services {
    pub fn vsup_started(&mut self, specs: &[Arc<Service>], after_shutdown: bool) {
        self.network_events.clear();
        for service in self.all.values_mut() {
            service.run = None;
            service.ordered = false;
            if let Some(retry) = &mut service.retry {
                retry.latest = retry.latest_after_restart;
            }
            if after_shutdown {
                service.forget_backoff();
            }
        }
        self.configure(specs);
    }

    pub fn adopted(&mut self, now: Moment, name: &ServiceName, ready_at: Option<Moment>) {
        let service = self.all.get_mut(name).unwrap();
        service.run = Some(Run { began: now, ready_at, misses: 0, fate: Fate::Wanted });
        if service.stopped_by_operator {
            service.give_up();
        }
    }

    pub fn configure(&mut self, specs: &[Arc<Service>]) {
        for service in self.all.values_mut() {
            service.listed = false;
        }
        for spec in specs {
            let service = self.all.entry(spec.name.clone()).or_insert_with(|| Watched {
                spec: spec.clone(),
                listed: true,
                run: None,
                stopped_by_operator: false,
                ordered: false,
                streak: 0,
                retry: None,
            });
            if service.spec.manager != spec.manager {
                service.give_up();
                service.forget_backoff();
            }
            service.spec = spec.clone();
            service.listed = true;
        }
        self.all.retain(|_, service| service.listed || service.run.is_some());
        for service in self.all.values_mut().filter(|service| !service.listed) {
            service.give_up();
        }
        self.give_up_dependents();
    }

    /// Applies a service event to the model. Returns whether it is a failure that counts towards
    /// maintenance mode.
    pub fn hear(&mut self, now: Moment, name: &ServiceName, event: &ServiceEvent) -> bool {
        let Some(service) = self.all.get_mut(name) else { return false };
        let limit = service.spec.health().map(|check| check.failures);
        match (event, service.wanted_run()) {
            (ServiceEvent::Gone, _) => {
                service.run = None;
                self.all.retain(|_, service| service.listed || service.run.is_some());
                self.give_up_dependents();
            }
            (ServiceEvent::Ready, Some(run)) => drop(run.ready_at.get_or_insert(now)),
            (ServiceEvent::Failed { need_was_down, .. }, Some(_)) => {
                return self.fail(now, name) && !need_was_down;
            }
            (ServiceEvent::Probed(health), Some(run)) => {
                run.misses = if matches!(health, Health::Miss(_)) { run.misses + 1 } else { 0 };
                return Some(run.misses) == limit && self.fail(now, name);
            }
            _ => {}
        }
        false
    }

    pub fn network_grew(&mut self, now: Moment) {
        self.network_events.push(now);
        let recent = self.network_events.iter().filter(|at| now.since(**at) <= 2 * MINUTE);
        let within_limit = recent.count() <= 5;
        for retry in self.all.values_mut().filter_map(|service| service.retry.as_mut()) {
            retry.earliest = retry.earliest.min(now);
            retry.latest = retry.latest.min(if within_limit { now } else { now + MINUTE });
            if within_limit {
                retry.latest_after_restart = retry.latest;
            }
        }
    }

    pub fn shut_down(&mut self) {
        for service in self.all.values_mut() {
            service.give_up();
        }
    }

    pub fn order_start(&mut self, name: &ServiceName) -> bool {
        let Some(service) = self.all.get_mut(name).filter(|service| service.listed) else {
            return false;
        };
        service.stopped_by_operator = false;
        service.ordered = service.wanted_run().is_none();
        service.spec.clone().needs.iter().all(|need| self.order_start(need))
    }

    pub fn order_stop(&mut self, name: &ServiceName) -> bool {
        let Some(service) = self.all.get_mut(name).filter(|service| service.listed) else {
            return false;
        };
        service.stopped_by_operator = true;
        service.ordered = false;
        service.forget_backoff();
        service.give_up();
        self.give_up_dependents();
        true
    }

    /// Advances the timers. Returns how many missed `start_timeout`s count as failures.
    pub fn advance(&mut self, now: Moment) -> usize {
        let mut late = Vec::new();
        for (name, service) in &mut self.all {
            let timeout = service.spec.start_timeout;
            let restart = service.spec.restart;
            match service.wanted_run().map(|run| (run.began, run.ready_at)) {
                Some((began, None)) if now.since(began) >= timeout => late.push(name.clone()),
                Some((_, Some(at))) if now.since(at) >= restart.reset_after => service.streak = 0,
                Some(_) | None => {}
            }
        }
        late.iter().filter(|name| self.fail(now, name)).count()
    }

    pub fn see(&mut self, facts: Facts, action: &Action) -> Verdict {
        match action {
            Action::Start { service: spec, .. } => return self.started(facts, &spec.name),
            Action::Stop(name) => return self.stopped(name),
            Action::Record(entry) if entry.text.starts_with("stopping the WAN's owner") => {
                let allowed = facts.in_maintenance && facts.reachable_fails;
                require!(allowed, Rule::StoppedForAReason, "the owner is stopped");
                for service in self.all.values_mut().filter(|service| service.spec.owns_wan) {
                    service.give_up();
                }
                self.give_up_dependents();
            }
            Action::Exit => {
                let all_down = self.all.values().all(|service| service.run.is_none());
                require!(facts.shutting_down && all_down, Rule::Shutdown, "vsup exits too soon");
            }
            _ => {}
        }
        Ok(())
    }

    pub fn review(&self, facts: Facts, tunnel_is_off: bool) -> Verdict {
        for (name, service) in &self.all {
            let lingers = match service.run.as_ref().map(|run| run.fate) {
                Some(Fate::Failed) => true,
                Some(Fate::Unwanted) => !self.is_in_use(name),
                Some(Fate::Wanted | Fate::Stopping) | None => false,
            };
            require!(!lingers, Rule::StoppedForAReason, "{name} is not told to stop");
            let wan_is_free = tunnel_is_off && !(facts.in_maintenance && facts.can_connect);
            let overdue = service.run.is_none()
                && !(facts.shutting_down || service.stopped_by_operator)
                && (service.ordered || service.retry.is_none_or(|retry| retry.latest <= facts.now))
                && (wan_is_free || !service.spec.owns_wan)
                && self.has_needs(service)
                && !self.is_paused(facts, service);
            require!(!overdue, Rule::RetriedInTime, "{name} is not started: {:?}", service.retry);
        }
        Ok(())
    }

    pub fn unready_critical(&self) -> Vec<ServiceName> {
        let unready =
            self.all.iter().filter(|(_, service)| !service.is_ready() && self.counts(service));
        unready.map(|(name, _)| name.clone()).collect()
    }

    pub fn restart_failing(&mut self) {
        let failing = self.all.iter().filter(|(_, service)| {
            let is_troubled = service.run.as_ref().is_some_and(|run| {
                (run.misses > 0 && service.spec.health().is_some())
                    || (run.fate == Fate::Wanted && run.ready_at.is_none())
            });
            service.listed && (is_troubled || service.streak > 0) && !self.is_held_back(service)
        });
        for name in failing.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.order_stop(&name);
            self.order_start(&name);
        }
    }

    pub fn stopped_by_operator(&self) -> Vec<ServiceName> {
        let stopped =
            self.all.iter().filter(|(_, service)| service.listed && service.stopped_by_operator);
        stopped.map(|(name, _)| name.clone()).collect()
    }

    pub fn owners(&self) -> Owners {
        let mut owners = Owners::default();
        for owner in self.all.values().filter(|service| service.spec.owns_wan) {
            owners.exist = true;
            owners.running |= owner.run.is_some();
            owners.ordered |= owner.ordered;
        }
        owners
    }

    fn started(&mut self, facts: Facts, name: &ServiceName) -> Verdict {
        let service =
            self.all.get(name).filter(|service| service.listed && !service.stopped_by_operator);
        require!(service.is_some(), Rule::Orders, "{name} is removed or stopped, yet starts");
        let service = service.unwrap();
        require!(!facts.shutting_down, Rule::Shutdown, "{name} starts");
        require!(service.run.is_none(), Rule::OneRun, "{name} is still there");
        require!(self.has_needs(service), Rule::NeedsFirst, "{name} lacks a need");
        require!(!self.is_paused(facts, service), Rule::Hold, "{name} is retried in a hold");
        let waited =
            service.ordered || service.retry.is_none_or(|retry| retry.earliest <= facts.now);
        require!(waited, Rule::Backoff, "{name} starts before {:?}", service.retry);
        let service = self.all.get_mut(name).unwrap();
        service.run = Some(Run { began: facts.now, ready_at: None, misses: 0, fate: Fate::Wanted });
        service.ordered = false;
        service.retry = None;
        Ok(())
    }

    fn stopped(&mut self, name: &ServiceName) -> Verdict {
        let in_use = self.is_in_use(name);
        // A failure and the end of its run may come in one batch.
        let Some(run) = self.all.get_mut(name).and_then(|service| service.run.as_mut()) else {
            return Ok(());
        };
        require!(run.fate != Fate::Wanted, Rule::StoppedForAReason, "{name} is stopped");
        require!(run.fate != Fate::Unwanted || !in_use, Rule::DependentsStopFirst, "{name}");
        run.fate = Fate::Stopping;
        Ok(())
    }

    /// Says whether the service is one whose failures count.
    fn fail(&mut self, now: Moment, name: &ServiceName) -> bool {
        let service = self.all.get_mut(name).unwrap();
        let Some(run) = service.wanted_run() else { return false };
        run.fate = Fate::Failed;
        // A network event may be put off by a minute, and spares the start that it falls in.
        let began = run.began;
        let spared = self.network_events.last().is_some_and(|at| *at + MINUTE >= began);
        let restart = service.spec.restart;
        let nominal = match service.streak {
            0 => Duration::ZERO,
            streak => (restart.delay * 2_u32.pow((streak - 1).min(16))).min(restart.max_delay),
        };
        let shortest = (nominal * 4 / 5).saturating_sub(Duration::from_millis(1));
        let latest = now + (nominal * 6 / 5).min(restart.max_delay);
        service.retry = Some(Retry {
            earliest: if spared { now } else { now + shortest },
            latest,
            latest_after_restart: latest,
        });
        service.streak += 1;
        self.give_up_dependents();
        self.counts(&self.all[name])
    }

    /// Marks each service whose dependency is down as due to stop. One pass is enough, because
    /// dependencies sort before their dependents.
    fn give_up_dependents(&mut self) {
        for name in self.all.keys().cloned().collect::<Vec<_>>() {
            if !self.has_needs(&self.all[&name]) {
                self.all.get_mut(&name).unwrap().give_up();
            }
        }
    }

    fn is_held_back(&self, service: &Watched) -> bool {
        let mut needs = service.spec.needs.iter().filter_map(|need| self.all.get(need));
        service.stopped_by_operator || needs.any(|need| self.is_held_back(need))
    }

    fn has_needs(&self, service: &Watched) -> bool {
        service.spec.needs.iter().all(|need| self.all.get(need).is_some_and(Watched::is_ready))
    }

    fn dependents(&self, name: &ServiceName) -> impl Iterator<Item = &Watched> {
        self.all.values().filter(move |other| other.spec.needs.contains(name))
    }

    fn is_in_use(&self, name: &ServiceName) -> bool {
        self.dependents(name).any(|other| other.run.is_some())
    }

    fn counts(&self, service: &Watched) -> bool {
        service.listed
            && (service.spec.critical
                || self.dependents(&service.spec.name).any(|other| self.counts(other)))
    }

    fn is_paused(&self, facts: Facts, service: &Watched) -> bool {
        facts.held && service.retry.is_some() && !service.ordered && self.counts(service)
    }
}
