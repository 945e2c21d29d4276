//! The background task that holds the supervisor's connection to systemd. It follows the state of
//! every watched unit, and asks systemd to start and stop them.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use vsup_model::failure::Failure;
use vsup_model::name::ServiceName;

use super::watched::Watched;
use super::{Order, Request};
use crate::branch::Shared;
use crate::systemd::bus::{Bus, Refused, Signal};
use crate::systemd::standing::{Standing, running_dependents};
use crate::systemd::tracker::Job;

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Watcher {
    shared: Rc<Shared>,
    inbox: mpsc::UnboundedReceiver<Request>,
    units: BTreeMap<ServiceName, Watched>,
    /// The real names of the watched units, with any alias resolved.
    ids: HashSet<String>,
    /// Unwatched units that vsup stopped and still has to start again.
    released: Vec<String>,
}

impl Watcher {
    pub fn new(shared: Rc<Shared>, inbox: mpsc::UnboundedReceiver<Request>) -> Self {
        Self { shared, inbox, units: BTreeMap::new(), ids: HashSet::new(), released: Vec::new() }
    }

    pub async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            while let Ok(request) = self.inbox.try_recv() {
                self.take(request);
            }
            if self.is_idle() {
                self.shared.warn("systemd", None);
                let Some(request) = self.inbox.recv().await else { return };
                self.take(request);
                continue;
            }
            let served = async { self.serve(Bus::connect().await?, &mut pause).await };
            if let Err(error) = served.await {
                let warning = format!("cannot follow the units, since systemd is away: {error:#}");
                self.shared.warn("systemd", Some(warning));
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
            for watched in self.units.values_mut() {
                watched.is_read = false;
                watched.tracker.lose_signals();
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.units.is_empty() && self.released.is_empty()
    }

    /// Handles requests and systemd's signals, until there is no unit left to watch.
    async fn serve(&mut self, mut bus: Bus, pause: &mut Duration) -> Result<()> {
        loop {
            while let Some(name) = self.next_due() {
                self.attend(&mut bus, &name).await?;
            }
            self.review().await;
            self.release(&mut bus).await?;
            *pause = SHORTEST_PAUSE;
            self.shared.warn("systemd", None);
            if self.is_idle() {
                return Ok(());
            }
            tokio::select! {
                Some(request) = self.inbox.recv() => self.take(request),
                signal = bus.next_signal() => self.hear(&signal?).await?,
            }
        }
    }

    async fn release(&mut self, bus: &mut Bus) -> Result<()> {
        for watched in self.units.values_mut().filter(|watched| !watched.is_awaited()) {
            self.released.append(&mut watched.taken_down);
        }
        while let Some(unit) = self.released.last() {
            // Starting a unit also starts the units that it requires. If one of those is watched
            // and still down, defer the start until it is back.
            let needs = Standing::read(bus, unit).await?.stops_with;
            let mut units = self.units.values_mut();
            match units.find(|other| other.is_awaited() && needs.contains(&other.standing.id)) {
                Some(awaited) => awaited.taken_down.push(unit.clone()),
                None => _ = refusal(bus.start(unit).await)?,
            }
            self.released.pop();
        }
        Ok(())
    }

    fn next_due(&self) -> Option<ServiceName> {
        let due = self.units.iter().find(|(_, unit)| !unit.is_read || unit.wanted.is_some());
        due.map(|(name, _)| name.clone())
    }

    fn take(&mut self, request: Request) {
        let (services, stopped) = match request {
            Request::Order(name, order) => {
                if let Some(watched) = self.units.get_mut(&name) {
                    watched.wanted = Some(order);
                }
                return;
            }
            Request::Watch(services, stopped) => (services, stopped),
        };
        let mut old = std::mem::take(&mut self.units);
        for service in services {
            let Some(unit) = service.unit().cloned() else { continue };
            let name = service.name.clone();
            let known = old.extract_if(&name..=&name, |_, watched| watched.unit == unit).next();
            let mut watched = match known {
                Some((_, watched)) => watched,
                None => Watched::new(service.clone(), unit),
            };
            let earlier = std::mem::replace(&mut watched.service, service);
            if earlier.health() != watched.service.health() {
                watched.probe(&self.shared);
            }
            self.units.insert(name, watched);
        }
        self.note_ids();
        old.retain(|name, watched| watched.stopped_by_vsup && !stopped.contains(name));
        for watched in old.into_values() {
            self.released.extend(watched.taken_down);
            self.released.push(watched.standing.id);
        }
    }

    /// Re-reads the unit's state, and asks systemd for the pending start or stop.
    async fn attend(&mut self, bus: &mut Bus, name: &ServiceName) -> Result<()> {
        self.read(bus, name, None).await?;
        match self.units.get(name).and_then(|watched| watched.wanted) {
            Some(Order::Start { is_ordered }) => self.start(bus, name, is_ordered).await,
            Some(Order::Stop) => self.stop(bus, name).await,
            None => Ok(()),
        }
    }

    async fn start(&mut self, bus: &mut Bus, name: &ServiceName, is_ordered: bool) -> Result<()> {
        self.review().await;
        let Some(watched) = self.units.get_mut(name) else { return Ok(()) };
        let mut queued = None;
        if !watched.may_start(is_ordered) {
            watched.tell_again();
        } else if let Some(trigger) = watched.standing.failed_trigger() {
            refusal(bus.reset_failed(&watched.standing.id).await)?;
            refusal(bus.start(trigger).await)?;
            watched.is_read = false;
            watched.tell_again();
        } else if let Some(Refused(why)) = refusal(bus.start(&watched.standing.id).await)? {
            watched.fail(&self.shared, Failure::Spawn(why), false).await;
            watched.tracker.start_was_refused();
            // Re-read the unit: it may have become an alias, or been masked, without a reload of
            // systemd.
            watched.is_read = false;
        } else {
            queued = Some(Job::Start);
        }
        watched.wanted = None;
        self.read(bus, name, queued).await
    }

    async fn stop(&mut self, bus: &mut Bus, name: &ServiceName) -> Result<()> {
        let Some(watched) = self.units.get_mut(name) else { return Ok(()) };
        watched.stopped_by_vsup = true;
        let dependents = running_dependents(bus, &watched.standing.path).await?;
        watched.taken_down.extend(dependents.into_iter().filter(|id| !self.ids.contains(id)));
        let is_queued = refusal(bus.stop(&watched.standing.id).await)?.is_none();
        watched.wanted = None;
        let id = watched.standing.id.clone();
        for other in self.units.values_mut() {
            if is_queued && other.standing.stops_with.contains(&id) {
                other.tracker.partner_fell(id.clone());
            }
        }
        self.read(bus, name, Some(Job::Stop)).await
    }

    /// Reads the unit's properties from systemd. `queued` is the job that systemd has just accepted
    /// for the unit, if any.
    async fn read(&mut self, bus: &mut Bus, name: &ServiceName, queued: Option<Job>) -> Result<()> {
        if let Some(job) = queued {
            self.catch_up(bus).await?;
            if let Some(watched) = self.units.get_mut(name) {
                watched.tracker.queued(job);
            }
        }
        if let Some(watched) = self.units.get_mut(name).filter(|watched| !watched.is_read) {
            let mut standing = Standing::read(bus, watched.unit.as_str()).await?;
            // Fall back to the unit's real name, because `systemctl disable` removes a unit's
            // aliases while the unit keeps running.
            if standing.is_missing && !watched.standing.id.is_empty() {
                standing = Standing::read(bus, &watched.standing.id).await?;
            }
            watched.take_standing(standing);
            self.note_ids();
        }
        let Some(watched) = self.units.get(name) else { return Ok(()) };
        let update = bus.properties(&watched.standing.path).await?;
        self.catch_up(bus).await?;
        if let Some(watched) = self.units.get_mut(name) {
            watched.tracker.update(update);
            watched.judge(&self.shared, &self.ids).await;
        }
        Ok(())
    }

    async fn catch_up(&mut self, bus: &mut Bus) -> Result<()> {
        while let Some(signal) = bus.earlier.pop_front() {
            self.hear(&signal).await?;
        }
        Ok(())
    }

    async fn hear(&mut self, signal: &Signal) -> Result<()> {
        for watched in self.units.values_mut() {
            let Standing { id, path, .. } = &watched.standing;
            match signal {
                Signal::Reloaded => watched.is_read = false,
                // Ignore the signal if the unit's properties have yet to be read in full. That read
                // will return newer values than the signal has.
                _ if !watched.tracker.is_following() => {}
                Signal::Loaded { unit } if unit == id => watched.tracker.loaded(),
                Signal::JobBegan { job, unit } if unit == id => watched.tracker.job_began(*job),
                Signal::JobEnded { job, unit, result } if unit == id => {
                    watched.tracker.job_ended(*job, result);
                }
                Signal::Changed(changed) if changed.path() == path => {
                    let (update, is_whole) = changed.update()?;
                    watched.tracker.update(update);
                    if is_whole {
                        watched.judge(&self.shared, &self.ids).await;
                    }
                }
                Signal::Changed(changed) if watched.standing.follows(changed.path()) => {
                    let (update, is_whole) = changed.update()?;
                    if is_whole
                        && let Some(partner) = watched.standing.hear(changed.path(), &update)
                    {
                        watched.tracker.partner_fell(partner);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn review(&mut self) {
        let awaited = self.units.values().filter(|watched| watched.is_awaited());
        let awaited = awaited.map(|watched| watched.standing.id.clone()).collect();
        for watched in self.units.values_mut() {
            watched.review(&self.shared, &awaited).await;
        }
    }

    fn note_ids(&mut self) {
        self.ids = self.units.values().map(|watched| watched.standing.id.clone()).collect();
    }
}

/// Separates the two ways in which a call to systemd can fail. Returns `Ok(Some(_))` if systemd
/// refused the call, and an error only if the connection was lost.
fn refusal(outcome: Result<()>) -> Result<Option<Refused>> {
    match outcome {
        Ok(()) => Ok(None),
        Err(error) => error.downcast::<Refused>().map(Some),
    }
}
